"""This package is the program that loads NVML, so that the daemon does not have to.

It asks the driver and passes on the answers; the daemon interprets them.
"""
