"""This package asks the driver and the kernel what the GPUs' processes use, and what can limit that."""
