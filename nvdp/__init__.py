"""nvdp is a Kubernetes device plugin that offers NVIDIA GPUs under per-model resource names."""

__version__ = "0.3.0"
