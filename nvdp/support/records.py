"""Frozen dataclasses to and from JSON, checked against their annotations.

Every stored format goes through here and carries a version. A field that a file lacks takes its
default and a field that the class lacks is skipped, so adding one needs no new version.
"""

import json
from dataclasses import MISSING, asdict, fields, is_dataclass
from types import MappingProxyType, NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

T = TypeVar("T")
EMPTY: Any = MappingProxyType({})  # a default that every record can share


def dumps(record: Any, version: int) -> str:
    return json.dumps({"version": version, **asdict(record)}, indent=1) + "\n"


def loads(kind: type[T], text: str | bytes, version: int) -> T:
    """Raises ValueError with the place and cause of what does not fit."""
    try:
        data = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    found = data.get("version") if isinstance(data, dict) else None
    if found != version:
        raise ValueError(f"its format version is {found!r}, and this nvdp reads version {version}")
    return cast(T, _build(kind, data, ""))


def _build(kind: Any, data: object, path: str) -> object:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        (other,) = (option for option in arguments if option is not NoneType)
        return None if data is None else _build(other, data, path)
    if origin is tuple and isinstance(data, list):
        return tuple(_build(arguments[0], item, f"{path}[{n}]") for n, item in enumerate(data))
    if origin is dict and isinstance(data, dict):
        return {key: _build(arguments[1], item, f"{path}.{key}") for key, item in data.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        values = {}
        for field in fields(kind):
            if field.name in data:
                values[field.name] = _build(field.type, data[field.name], f"{path}.{field.name}")
            elif field.default is MISSING and field.default_factory is MISSING:
                raise ValueError(f"{path}.{field.name} is missing".lstrip("."))
        return kind(**values)
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    raise ValueError(f"{path.lstrip('.')} has the wrong type")
