"""This package is the daemon's side of the NVIDIA driver, which it reaches through the NVML child."""
