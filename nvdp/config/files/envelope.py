"""This module finds the configs in a file or folder, and picks the one that a node uses.

Users hand over whatever holds their settings: a config, a ConfigMap or its folder, values or a release.
"""

import re
from typing import NamedTuple

from nvdp.config import syntax
from nvdp.config.document import Mapping, Scalar, Value, entries, get, items, text_at
from nvdp.config.fields import Field, Findings
from nvdp.config.files import chart_values, other_formats, pointers, releases, unplanned
from nvdp.config.files.chart_values import ChartValues, Variable
from nvdp.config.settings import SECTIONS
from nvdp.config.value_types import list_of, one_of
from nvdp.model import EMPTY
from nvdp.support.errors import InputError, one_line, quoted
from nvdp.support.reasons import Reason, ReasonType

NO_SUCH_KEY = ReasonType(
    "NoSuchConfigKey",
    "{where}: {role} names {key}, which is no key; {keys}",
    "The node's label or the default config names a key that the ConfigMap lacks. nvdp never falls back "
    "from a wrong name. Correct the name, or add the key.",
)
NO_KEY_CHOSEN = ReasonType(
    "NoConfigChosen",
    "{where}: nothing says which config to use ({keys}); "
    'name one with --default-config, call one "default", or label the node',
    "The ConfigMap has several keys or none, the node has no label, and no fallback strategy applies.",
)
NO_CONFIG_FOUND = ReasonType(
    "NoConfigFound",
    "{where}: {problem}",
    "The file holds Kubernetes objects or chart values, but not one clear set of configs. Give the "
    "ConfigMap, the values or the release that has them.",
)

FALLBACKS = list_of(one_of("named", "single", "empty"), empty_is_unset=True)
_MOST_KEYS_SHOWN = 20


class Selection(NamedTuple):
    """What picks one of several configs: the node's label, then the default, then the fallbacks."""

    label: str | None = None
    default: str | None = None
    fallbacks: tuple[str, ...] | None = None


class Choices(NamedTuple):
    file: str
    configs: dict[str, Value | bytes]  # a plain file has the one key ""
    selection: Selection = Selection()
    variables: dict[str, Variable] = EMPTY  # those that a chart sets, by the key's attribute
    warnings: tuple[Reason, ...] = ()

    def pick(self, selection: Selection) -> str | None:
        """The key to use, or None for the default config."""
        if "" in self.configs:
            return ""
        default = selection.default or self.selection.default
        for wanted, role in ((selection.label, "the node's label"), (default, "the default config")):
            if wanted:
                self.require(wanted, role)
                return wanted
        for fallback in selection.fallbacks or self.selection.fallbacks or ("named", "single"):
            if fallback == "named" and "default" in self.configs:
                return "default"
            if fallback == "single" and len(self.configs) == 1:
                return next(iter(self.configs))
            if fallback == "empty":
                return None
        raise InputError(NO_KEY_CHOSEN(where=self.file, keys=self._keys()))

    def beneath(self, source: str, **texts: str) -> "Choices":
        """The same, with variables that hold where the file's own values set none, by the key's attribute."""
        weaker = {name: Variable(source, Scalar(0, text)) for name, text in texts.items() if text}
        return self._replace(variables=weaker | self.variables)

    def require(self, key: str, role: str) -> None:
        if key not in self.configs:
            raise InputError(NO_SUCH_KEY(where=self.file, role=role, key=quoted(key), keys=self._keys()))

    def depends_on_label(self, selection: Selection) -> bool:
        try:
            return [self.pick(selection._replace(label=None))] != list(self.configs)
        except InputError:
            return bool(self.configs)

    def open(self, key: str | None, report: Findings, budget: syntax.Budget | None = None) -> Field:
        """The document under `key`."""
        config = Scalar(1, None) if key is None else self.configs[key]
        if isinstance(config, bytes):
            file = f"{self.file}/{one_line(key or '')}"
            documents = syntax.parse(syntax.decode(config, file), file, budget=budget)
            return Field(syntax.only_document(documents, file), file, report)
        return Field(syntax.embedded(config, self.file, budget) if key else config, self.file, report)

    def describe(self, key: str | None) -> str:
        if key is None:
            return "a node with no config"
        return f"the key {quoted(key)}" if key else "this config"

    def _keys(self) -> str:
        shown = [quoted(key) for key in list(self.configs)[:_MOST_KEYS_SHOWN]]
        more = " and more" if len(self.configs) > len(shown) else ""
        return f"the keys are {', '.join(shown)}{more}" if shown else "there is none"


def of_folder(path: str, files: dict[str, bytes]) -> Choices:
    return Choices(path, dict(sorted(files.items())))


def of_file(path: str, data: bytes) -> Choices:
    text = syntax.decode(data, path)
    try:
        documents = syntax.parse(text, path)
    except InputError:
        other_formats.refuse_if_known(text, path)
        raise
    # `kubectl get -o yaml` wraps several objects in a List.
    unwrapped = (item for document in documents for item in items(get(document, "items")) or [document])
    if objects := [item for item in unwrapped if releases.kind_of(item)]:
        return _of_objects(path, objects)
    root = syntax.only_document(documents, path)
    if values := chart_values.find(path, root):
        return _of_values(path, values, [])
    if not any(get(root, section) for section in SECTIONS):
        other_formats.refuse_if_known(text, path)
    return Choices(path, {"": root})


def _of_objects(path: str, objects: list[Value]) -> Choices:
    config_maps = [item for item in objects if text_at(item, "kind").lower() == "configmap"]
    if values := releases.values_of(path, objects, config_maps):
        return _of_values(path, values, config_maps)
    if len(config_maps) > 1:
        config_maps = list(filter(_holds_config, config_maps)) or config_maps
    if len(config_maps) == 1:
        warnings = [reason for item in objects for reason in unplanned.in_workload(path, item)]
        configs = _configs(path, get(config_maps[0], "data"))
        return Choices(path, configs, warnings=tuple(warnings[:_MOST_KEYS_SHOWN]))
    names = ", ".join(quoted(text_at(item, "metadata.name")) for item in config_maps[:_MOST_KEYS_SHOWN])
    problem = f"found several ConfigMaps ({names}); give the plugin's ConfigMap alone"
    if not config_maps:
        problem = pointers.what_to_give(objects)
    raise InputError(NO_CONFIG_FOUND(where=f"{path}:{objects[0].line}", problem=problem))


def _holds_config(config_map: Value) -> bool:
    sections = "|".join(section for section in SECTIONS if section != "version")
    top_key = rf"(?im)^\W{{0,40}}({sections})\W*:|^\W{{0,40}}version\W*v1\b"
    return any(re.search(top_key, text_at(entry.value)[:4096]) for entry in entries(get(config_map, "data")))


def _of_values(path: str, values: ChartValues, config_maps: list[Value]) -> Choices:
    """`config_maps` are those in the same file, one of which the values may name."""
    config = values.config or Scalar(values.root.line, None)
    configs = _configs(path, get(config, "map") if entries(get(config, "map")) else get(config, "data"))
    if not configs and not values.off_switch and (name := text_at(config, "name")):
        config_maps = [*config_maps, *items(get(values.root, "extraObjects"))]
        named = next((item for item in config_maps if text_at(item, "metadata.name") == name), None)
        if named is None:
            problem = f"these values only point to the ConfigMap {quoted(name)}; give that ConfigMap instead"
            if values.is_operator:
                problem += ", with the Operator's defaults: --mig-strategy=single --fallback-strategies=empty"
            raise InputError(NO_CONFIG_FOUND(where=f"{path}:{config.line}", problem=problem))
        configs = _configs(path, get(named, "data"))

    report = Findings()
    fallbacks = Field(config, path, report, "config").at("fallbackStrategies").read(FALLBACKS)
    if report.errors:
        raise InputError(*report.errors)
    selection = Selection(
        default=text_at(config, "default") or None, fallbacks=("empty",) if values.is_operator else fallbacks
    )
    # With no config the chart mounts none, and so no label matters.
    configs = configs or {"": Mapping(values.root.line, ())}
    return Choices(path, configs, selection, values.variables(), tuple(values.warnings(path)))


def _configs(path: str, data: Value | None) -> dict[str, Value | bytes]:
    configs: dict[str, Value | bytes] = {}
    for line, key, value in entries(data):
        if key in configs or not key:
            problem = f"empty or duplicate key {quoted(key)}; name each config once"
            raise InputError(NO_CONFIG_FOUND(where=f"{path}:{line}", problem=problem))
        configs[key] = value
    return configs
