"""This module defines the kinds of value that keys take, each with its parser beside its JSON Schema."""

import re
from dataclasses import replace
from decimal import Decimal

from nvdp.config import names, selectors
from nvdp.config.document import Mapping, Scalar, is_null
from nvdp.config.fields import BOOLEANS, INVALID_VALUE, Field, Invalid, read_all
from nvdp.config.keys import ValueType
from nvdp.config.selectors import Address
from nvdp.model import Layout
from nvdp.support.errors import quoted
from nvdp.support.reasons import ReasonType

UNKNOWN_HEALTH_CHECK = ReasonType(
    "UnknownHealthCheck",
    "{where}: {check} is ignored; use XID numbers, xids or all",
    "A list of health checks has a word that names none. Correct it or remove it.",
)
FEATURE_DISCOVERY_KEY = ReasonType(
    "FeatureDiscoveryKey",
    "{where}: only GPU Feature Discovery reads this; nvdp writes its labels to --labels-file",
    "The key does nothing in nvdp. Remove it, unless GPU Feature Discovery reads the same file.",
)
TOO_MANY_RULES = ReasonType(
    "TooManyRules",
    "{where}: {count} entries are past the limit of {limit}; use patterns or placeholders in their place",
    "A list of rules is far longer than any node needs. One pattern or placeholder covers many models.",
)

MOST_RULES = 1000
_MOST_SLICES = 8
_MOST_DEVICES = 1000
_MOST_PATTERNS = 100  # of one alias
_OR_AUTO = ("true", "false", "auto")
_PROFILE = r"[1-9]g\.[0-9]{1,4}gb([+-][a-z.]+)?"
_ADDRESS = (
    r"[0-9]{1,3}(:[0-9]{1,3})?|(GPU|MIG)-(GPU-)?[0-9a-fA-F][0-9a-fA-F/-]*"
    r"|([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]"
)
_MEMORY = r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?([kKmMgGtT])([iI]?)[bB]?"


def one_of(*choices: str) -> ValueType:
    summary = ", ".join(f"`{choice}`" for choice in choices)
    return ValueType(lambda field: field.choice(*choices), {"enum": list(choices)}, summary, choices)


def integer(least: int, most: int) -> ValueType:
    schema = {"type": "integer", "minimum": least, "maximum": most}
    return ValueType(lambda field: field.integer(least, most), schema, f"{least} to {most}")


def name(*placeholders: str) -> ValueType:
    schema = {"type": "string", "pattern": names.template_pattern(*placeholders)}
    summary = "name" + " with " * bool(placeholders) + ", ".join(f"`{{{word}}}`" for word in placeholders)
    return ValueType(lambda field: names.template(field.text(), *placeholders), schema, summary)


def list_of(item: ValueType, limit: int = MOST_RULES, *, empty_is_unset: bool = False) -> ValueType:
    """A list without repeats, which may also be written as one text with commas."""

    def parse(field: Field) -> tuple[object, ...] | None:
        words = field.words()
        values = tuple(dict.fromkeys(read_all(words, item))) if within_limit(field, len(words), limit) else ()
        return None if empty_is_unset and not values else values

    schema = {"anyOf": [{"type": "array", "items": item.schema, "maxItems": limit}, item.schema]}
    return ValueType(parse, schema, f"list of {item.summary}", item.choices, is_list=True)


def rules_of(rule: ValueType, limit: int = MOST_RULES, *, commas: bool = False) -> ValueType:
    def parse(field: Field) -> tuple[object, ...]:
        entries = field.words() if commas else field.items()
        return read_all(entries, rule) if within_limit(field, len(entries), limit) else ()

    schema = {"type": "array", "items": rule.schema, "maxItems": limit}
    return ValueType(parse, schema, f"list of up to {limit} entries", is_list=True, keys=rule.keys)


def within_limit(field: Field, count: int, limit: int = MOST_RULES) -> bool:
    if count > limit:
        field.error(TOO_MANY_RULES, count=count, limit=limit)
    return count <= limit


def _absolute_path(field: Field) -> str | None:
    text = field.text()
    if text and not (text.startswith("/") and text.isprintable()):
        raise Invalid(f"{quoted(text)} is not an absolute path")
    return text or None


def _auto_on_off(field: Field) -> str:
    """Helm turns a bare on or off into true or false."""
    is_on = BOOLEANS.get(field.text().lower())
    return field.choice("auto", "on", "off") if is_on is None else "on" if is_on else "off"


def _health_check(field: Field) -> str | None:
    text = field.text().lower()
    if re.fullmatch(r"all|xids|[0-9]{1,9}", text):
        return text.lstrip("0") or "0"
    field.warn(UNKNOWN_HEALTH_CHECK, check=quoted(text))
    return None


def _memory_bytes(field: Field) -> int:
    match = re.fullmatch(_MEMORY, field.text())
    if not match:
        fix = "write a number and a unit, such as 40GB, 40GiB or 40960Mi"
        raise Invalid(f"{quoted(field.text())} is not a memory size; {fix}")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))


def _name_or_pattern(field: Field) -> str:
    text = field.text()
    if "*" not in text:
        return names.template(text)
    pattern = selectors.pattern(text).text
    return pattern if pattern == "*" else names.with_domain(pattern)


def _patterns(field: Field) -> object:
    if not field.words():
        raise Invalid("the list is empty, so nothing would match; add a pattern, or remove the key")
    return _ANY_PATTERNS(field)


def _devices_or_count(field: Field) -> tuple[Address, ...] | int | None:
    if isinstance(field.value, Scalar):
        if field.text().lower() == "all":
            return None
        if field.plain() == "0":
            raise Invalid("a lone number is a count, and 0 takes nothing; for GPU 0 write [0]")
        if field.plain().isdigit():
            return field.integer(1, _MOST_DEVICES)
    if not field.words():
        raise Invalid("the list is empty; name a device, or write all")
    return read_all(field.words(), lambda item: selectors.address(item.plain()))


def _devices(field: Field) -> tuple[Address, ...] | None:
    devices = _devices_or_count(field)
    if isinstance(devices, int):
        raise Invalid(f"a count cannot narrow a name; for GPU {devices} write [{devices}]")
    return devices


def read_layout(field: Field) -> Layout | None:
    if is_null(field.value):
        problem = 'the layout is missing; give a count, a profile, profiles with counts, or "none"'
        field.error(INVALID_VALUE, problem=problem)
    return field.read(_layout)


def _layout(field: Field) -> Layout:
    if isinstance(field.value, Mapping):
        counts = {_profile(member.key): member.field.integer(0, _MOST_SLICES) for member in field.members()}
        if not any(counts.values()):
            raise Invalid('the layout has no slices; "none" turns MIG off')
        return Layout(parts=tuple(sorted((profile, count) for profile, count in counts.items() if count)))
    text = field.plain().lower()
    if text == "none":
        return Layout()
    return Layout(count=field.integer(1, _MOST_SLICES)) if text.isdigit() else Layout(fill=_profile(text))


def _profile(text: str) -> str:
    if not re.fullmatch(_PROFILE, text.lower()):
        raise Invalid(f'{quoted(text)} is not a MIG profile such as 1g.10gb, a count such as 7, or "none"')
    return text.lower()


TEXT = ValueType(Field.text, {"type": "string"}, "text")
BOOLEAN = ValueType(Field.boolean, {"type": "boolean"}, "`true`, `false`", ("true", "false"))
BOOLEAN_OR_AUTO = ValueType(
    lambda field: BOOLEANS[word] if (word := field.text().lower()) in BOOLEANS else field.choice(*_OR_AUTO),
    {"enum": [True, False, "auto"]},
    "`true`, `false`, `auto`",
    _OR_AUTO,
)
AUTO_ON_OFF = replace(one_of("auto", "on", "off"), parse=_auto_on_off)
PATH = ValueType(_absolute_path, {"type": "string", "pattern": "^(/|$)"}, "absolute path")
CHANNEL = integer(0, (1 << 20) - 1)
REPLICAS = integer(1, 1_000_000)
XID = integer(0, 9999)
HEALTH_CHECK = ValueType(_health_check, {"type": "string"}, "XID, `xids` or `all`")
MEMORY = ValueType(_memory_bytes, {"type": "string", "pattern": f"^{_MEMORY}$"}, "size, such as `40GB`")
FOR_FEATURE_DISCOVERY = ValueType(lambda field: field.warn(FEATURE_DISCOVERY_KEY), {}, "anything")

GPU_NAME = name("product", "model")
MIG_NAME = name("product", "model", "profile")
NAME_OR_PATTERN = ValueType(
    _name_or_pattern, {"anyOf": [name().schema, {"type": "string", "pattern": r"\*"}]}, "name or pattern"
)
PATTERN = ValueType(
    lambda field: selectors.pattern(field.text()),
    {"type": "string", "minLength": 1, "maxLength": selectors.LONGEST_PATTERN},
    "pattern",
)

_ANY_PATTERNS = list_of(PATTERN, _MOST_PATTERNS)
PATTERNS = replace(_ANY_PATTERNS, parse=_patterns)

_INDEX_SCHEMA = integer(0, selectors.HIGHEST_INDEX).schema
_ADDRESS_SCHEMA = {"anyOf": [_INDEX_SCHEMA, {"type": "string", "pattern": f"^({_ADDRESS})$"}]}
ADDRESS_OR_PATTERN = ValueType(
    lambda field: selectors.address_or_pattern(field.plain()),
    {"anyOf": [_INDEX_SCHEMA, PATTERN.schema]},
    "address or pattern",
)
DEVICES = ValueType(
    _devices,
    {"anyOf": [{"const": "all"}, {"type": "array", "minItems": 1, "items": _ADDRESS_SCHEMA}]},
    "`all`, or a list of addresses",
)
DEVICES_OR_COUNT = replace(
    DEVICES,
    parse=_devices_or_count,
    schema={"anyOf": [*DEVICES.schema["anyOf"], integer(1, _MOST_DEVICES).schema]},
    summary="`all`, a count, or a list of addresses",
)
LAYOUT_SCHEMA = {
    "anyOf": [
        integer(1, _MOST_SLICES).schema,
        {"type": "string", "pattern": f"^([1-{_MOST_SLICES}]|none|{_PROFILE})$"},
        {
            "type": "object",
            "minProperties": 1,
            "propertyNames": {"pattern": f"^{_PROFILE}$"},
            "additionalProperties": integer(0, _MOST_SLICES).schema,
        },
    ]
}
