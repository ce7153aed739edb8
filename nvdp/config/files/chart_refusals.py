"""This module finds the values that nvdp's chart would refuse, so that `nvdp plan` warns before Helm fails.

Keys and types come from chart_schema.py, as the chart's do. The rules between values follow the chart's
validation.yaml, and a test renders a case of each. Rules that depend on the cluster are left to Helm.
"""

import re
from collections.abc import Iterator
from itertools import chain

from nvdp.config import advice
from nvdp.config.document import Mapping, Scalar, Value, elements, entries, get, is_null, text_at
from nvdp.config.files import chart_schema
from nvdp.config.files.chart_schema import Schema
from nvdp.support.errors import closest, one_line, quoted
from nvdp.support.reasons import Reason, ReasonType

UNREAD_VALUE = ReasonType(
    "UnreadChartValue",
    "{where}: the chart does not read {key}; {advice}",
    "The value never reaches the plugin. The stock chart and the GPU Operator pass over it, and nvdp's chart "
    "refuses it. Correct, move or remove it.",
)
REFUSED_VALUE = ReasonType(
    "RefusedChartValue",
    "{where}: nvdp's chart refuses {key}: {problem}",
    "Helm would not install nvdp's chart with these values. The plan shows what they would offer otherwise.",
)

# Helm reads YAML 1.1.
_TRUE = re.compile("y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON")
_FALSE = re.compile("n|N|no|No|NO|false|False|FALSE|off|Off|OFF")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_IN_WORDS = {
    "boolean": "true or false with no quotes",
    "integer": "a whole number with no quotes",
    "number": "a number",
    "string": "text",
    "array": "a list",
    "object": "keys with values",
}
_EMPTY_ONLY = {"string": "maxLength", "array": "maxItems", "object": "maxProperties"}
_NEED_THE_API = (
    *("fence.enabled", "status.enabled", "remoteCommands.enabled", "recovery.evict"),
    *("recovery.deleteRejected", "config.name"),
)


def refusals(file: str, root: Value) -> Iterator[Reason]:
    for line, path, fix in _unread_keys(root):
        yield UNREAD_VALUE(where=f"{file}:{line}", key=quoted(path), advice=f"nvdp's chart refuses it: {fix}")
    for line, path, problem in chain(_wrong_values(root, chart_schema.VALUES, ""), _contradictions(root)):
        yield REFUSED_VALUE(where=f"{file}:{line}", key=quoted(path), problem=problem)


def _unread_keys(root: Value) -> Iterator[tuple[int, str, str]]:
    for path, fix in chart_schema.FOREIGN.items():
        section, _, key = path.rpartition(".")
        for entry in entries(get(root, section)):
            if entry.key == key and _is_set(entry.value):
                yield entry.line, path, fix
    for section, known in chart_schema.closed_sections():
        for entry in entries(get(root, section)):
            path = f"{section}.{entry.key}" if section else entry.key
            if entry.key in known or path in chart_schema.FOREIGN or _is_empty(entry.value):
                continue
            guess = closest(entry.key, known)
            is_miscased = entry.key.lower() == (guess or "").lower()
            if section in ("", "config") and advice.home_of(entry.key) and not is_miscased:
                yield entry.line, path, "it belongs in a config under config.map"
            else:
                yield entry.line, path, f'did you mean "{guess}"?' if guess else "remove it"


def _wrong_values(value: Value, schema: Schema, path: str) -> Iterator[tuple[int, str, str]]:
    if problem := _problem(value, schema):
        yield value.line, path, problem
    elif _type_of(value) == "array":
        for number, item in enumerate(elements(value)):
            yield from _wrong_values(item, schema.get("items", {}), f"{path}[{number}]")
    else:
        for line, key, inner in entries(value):
            inner_path = f"{path}.{key}" if path else key
            inner_schema = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
            if inner_schema is False:
                yield line, inner_path, f"the keys here are {', '.join(schema['properties'])}"
            elif is_null(inner) and inner_path in chart_schema.NEVER_NULL:
                yield line, inner_path, "it is null, which takes the defaults away; remove that line"
            elif isinstance(inner_schema, dict) and not is_null(inner):
                yield from _wrong_values(inner, inner_schema, inner_path)


def _problem(value: Value, schema: Schema) -> str | None:
    found, text = _type_of(value), text_at(value)
    if "enum" in schema:
        is_listed = found == "string" and text in schema["enum"]
        return None if is_listed else f"write one of {', '.join(filter(None, schema['enum']))}"
    types = [name for name in schema.get("type", ()) if schema.get(_EMPTY_ONLY.get(name, "")) != 0]
    if types and not {found, found.replace("integer", "number")} & {*types}:
        if _is_empty(value) and found in schema["type"]:
            return None
        wanted = " or ".join(_IN_WORDS[name] for name in types if name != "null")
        return f"write {wanted}" + (" in quotes" if wanted == "text" and text else "")
    if found == "string" and not re.search(schema.get("pattern", ""), text):
        return f"{quoted(text)} does not match {one_line(schema['pattern'])}"
    if "minimum" in schema and not schema["minimum"] <= float(text) <= schema["maximum"]:
        return f"write a number from {schema['minimum']} to {schema['maximum']}"
    if found == "object" and (missing := [key for key in schema.get("required", ()) if not get(value, key)]):
        return f"add {', '.join(missing)}"
    return None


def _contradictions(root: Value) -> Iterator[tuple[int, str, str]]:
    def has(path: str) -> bool:
        return _is_set(get(root, path))

    def is_off(path: str) -> bool:
        return get(root, path) is not None and not has(path)

    old_namespace, namespace = text_at(root, "namespace"), text_at(root, "namespaceOverride")
    image = f"{text_at(root, 'image.repository') or 'localhost/nvdp'}:{text_at(root, 'image.tag')}"
    surge = "updateStrategy.rollingUpdate.maxSurge"
    configs = len(entries(get(root, "config.map")))
    falls_to_empty = "empty" in map(text_at, elements(get(root, "config.fallbackStrategies")))
    needs_api = any(map(has, _NEED_THE_API)) or configs > 1 or (configs and falls_to_empty)
    account = text_at(root, "serviceAccount.name") or ("default" if is_off("serviceAccount.create") else "")
    rules = {
        "namespace": (
            namespace and old_namespace not in ("", namespace),
            "it differs from namespaceOverride; keep namespaceOverride",
        ),
        "namespaceOverride": (
            (namespace or old_namespace) == "default" and not has("allowDefaultNamespace"),
            "name another namespace than default, or set allowDefaultNamespace=true",
        ),
        "image": (
            re.search(chart_schema.STOCK_IMAGE, image),
            "it names the stock plugin; set image.repository and image.tag to your build of nvdp",
        ),
        surge: (
            has(surge) and text_at(root, surge) not in ("0", "0%"),
            "two plugins on a node fail pods; set it to 0, and raise maxUnavailable",
        ),
        "config.name": (has("config.name") and configs, "config.map is set too; keep one"),
        "admission.aliases.enabled": (
            has("admission.aliases.enabled")
            and has("config.name")
            and not (has("aliases") or has("admission.aliases.names")),
            "it cannot read the ConfigMap of config.name; list the aliases in admission.aliases.names",
        ),
        "serviceAccount": (
            needs_api and account == "default" and not is_off("devicePlugin.enabled"),
            "the default account must get no rights; set serviceAccount.name, or serviceAccount.create=true",
        ),
        "mixedAliases.enabled": (
            has("mixedAliases.enabled") and not has("fence.enabled"),
            "it needs fence.enabled=true",
        ),
        "gfd.enabled": (
            has("gfd.enabled") and is_off("devicePlugin.enabled"),
            "it needs devicePlugin.enabled=true",
        ),
    }
    for path, (is_broken, problem) in rules.items():
        if is_broken:
            yield (get(root, path) or root).line, path, problem


def _type_of(value: Value) -> str:
    """The type that Helm gives it, by JSON Schema's name."""
    if not isinstance(value, Scalar):
        return "object" if isinstance(value, Mapping) and not elements(value) else "array"
    if value.text is None:
        return "null"
    if value.quoted:
        return "string"
    if _TRUE.fullmatch(value.text) or _FALSE.fullmatch(value.text):
        return "boolean"
    if _NUMBER.fullmatch(value.text):
        return "integer" if float(value.text).is_integer() else "number"
    return "string"


def _is_empty(value: Value | None) -> bool:
    return not (entries(value) or elements(value) or text_at(value))


def _is_set(value: Value | None) -> bool:
    """Whether a template takes it as true."""
    if value is None or _is_empty(value):
        return False
    is_word = _type_of(value) == "string"
    return is_word or not (_FALSE.fullmatch(text_at(value)) or text_at(value) == "0")
