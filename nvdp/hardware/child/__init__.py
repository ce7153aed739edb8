"""This package is the program that loads NVML, so that the daemon does not have to.

It asks the driver and passes on the answers; the daemon interprets them. It runs for as long as the daemon
does, and each import costs memory on every node. So apart from `repartition`, which is loaded on demand, it
imports nothing of nvdp's model, config or planning, and no library but pynvml.
"""
