"""This module encodes and decodes the files that nvdp stores, each as JSON with a format version.

A field that a file lacks takes its default and a field that the class lacks is skipped, so adding one
needs no new version.
"""

from typing import TypeVar

import msgspec

T = TypeVar("T")


class _Header(msgspec.Struct):
    version: object = None


def encode(record: object, version: int) -> str:
    document = {"version": version, **msgspec.to_builtins(record)}
    return msgspec.json.format(msgspec.json.encode(document), indent=1).decode() + "\n"


def decode(kind: type[T], text: str | bytes, version: int) -> T:
    """Raises ValueError with the place and cause of what does not fit."""
    try:
        stored_version = msgspec.json.decode(text, type=_Header).version
        if stored_version != version:
            raise ValueError(
                f"its format version is {stored_version!r}, and this nvdp reads version {version}"
            )
        return msgspec.json.decode(text, type=kind)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
