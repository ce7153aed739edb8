"""This module finds the declarations of the config's keys, and reads a mapping by them.

A key is declared once, as an annotation on the attribute that holds its value in settings.py. The flags, the
JSON Schema, the advice on unknown keys and the reference page are made from the same declarations.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, get_type_hints

from nvdp.config.document import Mapping, is_null
from nvdp.config.fields import Field
from nvdp.support.reasons import ReasonType

MISSING_KEY = ReasonType(
    "MissingKey", '{where}: "{key}" is missing; add it', "An entry lacks a key that it cannot do without."
)

# Newer stock releases add keys to these sections, so an unknown key there is only a warning.
OPEN_SECTIONS = ("", "flags", "flags.plugin", "flags.gfd")

Schema = dict[str, Any]
Values = dict[str, Any]  # by attribute; None where the value given was wrong or means the default


@dataclass(frozen=True, eq=False)
class ValueType:
    """What a key takes. `parse` raises Invalid."""

    parse: Callable[[Field], Any]
    schema: Schema  # the usual spelling, for editors; `parse` may take more
    summary: str  # for the reference page
    choices: tuple[str, ...] = ()
    is_list: bool = False
    keys: tuple["Key", ...] = ()  # of a mapping, or of each entry of a list

    def __call__(self, field: Field) -> Any:
        return self.parse(field)


@dataclass(frozen=True, eq=False)
class Key:
    path: str  # dotted, from the mapping that the class stands for; "" if the file cannot give it
    type: ValueType
    help: str
    flag: str = ""  # this and the next three take several words, with spaces between
    variable: str = ""
    chart: str = ""  # the chart values that become the variable
    mistaken_as: str = ""  # what people write in its place
    required: bool = False
    adds: bool = False  # its values add to the attribute's list, instead of replacing it
    unset: str = ""  # the default in words, where its value does not say it
    # The last two come from the attribute itself.
    attribute: str = ""
    default: object = None


@cache
def keys_of(owner: type) -> tuple[Key, ...]:
    """The keys that the attributes of a dataclass or NamedTuple declare."""
    defaults = getattr(owner, "_field_defaults", None) or dict(inspect.getmembers(owner))
    return tuple(
        replace(key, attribute=attribute, default=defaults.get(attribute))
        for attribute, hint in get_type_hints(owner, include_extras=True).items()
        for key in getattr(hint, "__metadata__", ())
    )


@cache
def sections_of(keys: tuple[Key, ...]) -> dict[str, Key | tuple[Key, ...]]:
    """The names in a mapping. Each is a key, or a section with its keys' paths made relative to it."""
    children: dict[str, Any] = {}
    for key in keys:
        name, _, rest = key.path.partition(".")
        if rest:
            children[name] = (*children.get(name, ()), replace(key, path=rest))
        elif name:
            children[name] = key
    return children


def locate(field: Field, keys: tuple[Key, ...]) -> Iterator[tuple[Key, Field]]:
    """Each key that a mapping gives, with its field."""
    children = sections_of(keys)
    allowed = {
        name: tuple(child.mistaken_as.split()) if isinstance(child, Key) else ()
        for name, child in children.items()
    }
    for name, inner in field.section(allowed).items():
        child = children[name]
        if not isinstance(child, Key):
            yield from locate(inner, child)
        elif not is_null(inner.value):
            yield child, inner
        elif child.required and isinstance(field.value, Mapping):
            field.error(MISSING_KEY, key=name)


def schema_of(keys: tuple[Key, ...], section: str | None = None) -> Schema:
    """`section` is the mapping's path from the top of the file, unless it lies inside a key's value."""
    properties = {}
    for name, child in sections_of(keys).items():
        if isinstance(child, Key):
            schema = child.type.schema if child.required else {"anyOf": [child.type.schema, {"type": "null"}]}
            properties[name] = {"description": child.help, **schema}
        else:
            properties[name] = schema_of(child, None if section is None else f"{section}.{name}".lstrip("."))
    required = [key.path for key in keys if key.required]
    return {
        "type": ["object", "null"],
        "properties": properties,
        "additionalProperties": section in OPEN_SECTIONS,
        **({"required": required} if required else {}),
    }


def walk(keys: tuple[Key, ...], prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Every key of the file with its whole path, in which `[]` stands for any entry of a list."""
    for key in keys:
        if key.path:
            path = prefix + key.path
            yield path, key
            yield from walk(key.type.keys, f"{path}[]." if key.type.is_list else f"{path}.")


def given(values: Values) -> Values:
    return {attribute: value for attribute, value in values.items() if value is not None}


def mapping_of(declaring: type, build: Callable[[Field, Values], Any] | None = None) -> ValueType:
    """A mapping with the keys that a class declares. Unless `build` is given, it becomes that class."""
    keys = keys_of(declaring)

    def parse(field: Field) -> Any:
        values = {key.attribute: inner.read(key.type) for key, inner in locate(field, keys)}
        if any(key.required and values.get(key.attribute) is None for key in keys):
            return None
        return build(field, values) if build else declaring(**given(values), where=field.where)

    return ValueType(parse, schema_of(keys), "mapping", keys=keys)
