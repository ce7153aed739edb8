"""The commands that still use argparse import `one_of` from here."""

from nvdp.config.value_types import one_of

__all__ = ["one_of"]
