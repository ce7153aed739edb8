"""CdiResolver is part of nvdp.hardware.runtime, and can also be imported from here."""

from nvdp.hardware.runtime import CdiResolver

__all__ = ["CdiResolver"]
