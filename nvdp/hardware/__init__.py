"""This package holds everything that touches the GPUs, their driver and the container runtime's files.

A call to NVML on a sick GPU can hang or crash, and only an exit closes the GPUs again. So the daemon never
loads that library. The `child` package does, in a process of its own, and `client` is the daemon's side.
"""
