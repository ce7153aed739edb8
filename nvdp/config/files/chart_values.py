"""This module tells chart values from a config, and works out the variables that the chart would set.

Most users keep their settings in values: the stock plugin's, the GPU Operator's or nvdp's own, perhaps under
a subchart's key. `nvdp plan` must show what would really run.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from nvdp.config import advice
from nvdp.config.document import (
    Entry,
    Mapping,
    Scalar,
    Sequence,
    Value,
    elements,
    entries,
    get,
    is_null,
    items,
    text_at,
)
from nvdp.config.fields import BOOLEANS
from nvdp.config.files import chart_refusals, chart_schema
from nvdp.config.files.chart_refusals import UNREAD_VALUE
from nvdp.config.settings import FLAG_KEYS, SECTIONS
from nvdp.support.errors import InputError, closest, quoted
from nvdp.support.reasons import Reason, ReasonType

NEEDS_FEATURE_DISCOVERY = ReasonType(
    "NodeFeatureDiscoveryNotInstalled",
    "{where}: with the stock chart, {value} also installs Node Feature Discovery (nfd); nvdp's chart does "
    "not, and without its labels the DaemonSet has 0 pods; install Node Feature Discovery on its own, or "
    "label the GPU nodes nvidia.com/gpu.present=true, and then set nfd.enabled=false",
    "The chart places its pods by Node Feature Discovery's labels, and removing the stock release removes "
    "the copy that came with it. Install it on its own first, or label the GPU nodes yourself.",
)
PLUGIN_OFF = ReasonType(
    "PluginTurnedOff",
    "{where}: {value} is false, so these values run no device plugin, and offer nothing",
    "Plan the values of the release that runs the plugin, or set the value to true.",
)
SEVERAL_CHARTS = ReasonType(
    "SeveralCharts",
    "{where}: found values for several GPU charts ({names}); give those of one alone",
    "The file sets up the device plugin more than once. Plan each release on its own.",
)

CHART_NAME = re.compile(r"(?i)nvidia.?(k8s.?)?device.?plugin|k8s.?device.?plugin|nvdp|gpu.?operator")
_OPERATOR_NAME = re.compile(r"(?i)gpu.?operator")
_PLUGIN_VALUES = [spelling for key in FLAG_KEYS for spelling in key.chart.split()]
# Values that only the GPU charts have, so that one of them is enough to know the file by.
_OPERATOR_ONLY = (
    *("devicePlugin.config", "devicePlugin.env", "devicePlugin.version", "mig.strategy", "migManager"),
    *("toolkit", "dcgmExporter", "dcgm", "validator", "sandboxWorkloads", "vgpuManager", "vfioManager"),
    *("driver.enabled", "driver.version", "driver.rdma", "operator.defaultRuntime", "daemonsets"),
)
_TELLING = (
    *("config.map", "devicePlugin", "gfd.enabled", "gpuOperator", "legacyDaemonsetAPI"),
    *(value for value in _PLUGIN_VALUES if value != "aliases"),
    *_OPERATOR_ONLY,
)
# Values that any chart may have. They count where they make up most of the file.
_ORDINARY = {
    *(key.lower() for key in chart_schema.VALUES["properties"]),
    *("driver", "operator", "platform", "psa", "psp", "node-feature-discovery", "hostpaths", "args", "env"),
}
# What is under these is the chart's own, or a config's, however much it looks like a subchart's values.
_NEVER_A_SUBCHART = {
    *(key.lower() for key in (*chart_schema.VALUES["properties"], *chart_schema.FOREIGN, *SECTIONS)),
    "plugin",
    "resource",  # of Terraform's JSON
}
# Charts and configs both have `resources`, `partitioning` and `imex`, but only charts have these in them.
_CHART_SUBKEYS = {"limits", "requests", "claims", "enabled", "createchannels"}
_CONFIG_SUBKEYS = ("name", "map", "default", "fallbackStrategies", "create", "data")
_DEEPEST_SUBCHART = 3
_MOST_WARNINGS = 100


class Variable(NamedTuple):
    source: str  # the value that sets it
    value: Value


class ChartValues(NamedTuple):
    root: Value
    is_operator: bool
    release_warnings: tuple[Reason, ...] = ()
    parents: tuple[Value, ...] = ()  # the mappings around a subchart's values

    @property
    def config(self) -> Value | None:
        return get(self.root, "devicePlugin.config" if self.is_operator else "config")

    @property
    def off_switch(self) -> str | None:
        """The value that turns the plugin off. Only a parent chart heeds `enabled`."""
        switches = ("enabled", "devicePlugin.enabled") if self.parents else ("devicePlugin.enabled",)
        return next((path for path in switches if _switch(self.root, path) is False), None)

    def variables(self) -> dict[str, Variable]:
        """What the chart sets, by the key's attribute."""
        variables = {}
        if self.is_operator:
            strategy = get(self.root, "mig.strategy") or Scalar(self.root.line, "single")
            if text_at(strategy):
                variables["mig_strategy"] = Variable(
                    "the Operator's mig.strategy (single by default)", strategy
                )
            always = Scalar(self.root.line, "true")
            variables["pass_device_specs"] = Variable("the Operator's PASS_DEVICE_SPECS", always)
        list_name = "devicePlugin.env" if self.is_operator else "extraEnv"
        environment = {text_at(item, "name"): item for item in elements(get(self.root, list_name))}
        for key in FLAG_KEYS:
            spellings = [] if self.is_operator else key.chart.split()
            weakest_first = [(spelling, get(self.root, spelling)) for spelling in spellings]
            for name in reversed(key.variable.split()):
                weakest_first.append((f"{name} in {list_name}", get(environment.get(name), "value")))
            for source, value in weakest_first:
                if value and elements(value):
                    variables[key.attribute] = Variable(source, Sequence(value.line, elements(value)))
                elif value and (entries(value) or text_at(value)):
                    variables[key.attribute] = Variable(source, value)
        return variables

    def warnings(self, file: str) -> Iterator[Reason]:
        yield from self.release_warnings
        # The stock chart's dependency has the condition "nfd.enabled,gfd.enabled". The first one set counts.
        switch = "gfd.enabled" if _switch(self.root, "nfd.enabled") is None else "nfd.enabled"
        if not self.is_operator and _switch(self.root, switch) and (value := get(self.root, switch)):
            yield NEEDS_FEATURE_DISCOVERY(where=f"{file}:{value.line}", value=switch)
        if self.off_switch and (value := get(self.root, self.off_switch)):
            yield PLUGIN_OFF(where=f"{file}:{value.line}", value=self.off_switch)
        for entry, fix in islice(self._unread(), _MOST_WARNINGS):
            yield UNREAD_VALUE(where=f"{file}:{entry.line}", key=quoted(entry.key), advice=fix)
        if not self.is_operator:
            yield from islice(chart_refusals.refusals(file, self.root), _MOST_WARNINGS)

    def _unread(self) -> Iterator[tuple[Entry, str]]:
        """What no chart refuses: settings beside a subchart's key, and strays in the Operator's values."""
        home = "a config under " + ("devicePlugin.config.data" if self.is_operator else "config.map")
        for parent in self.parents:
            for entry in entries(parent):
                if entry.key in ("flags", "sharing", "timeSlicing") and entries(entry.value):
                    yield entry, f"it belongs in {home}, below the subchart's key"
        if not self.is_operator:
            return
        known = {*_ORDINARY, *(value.lower().partition(".")[0] for value in _TELLING)}
        for entry in entries(self.root)[:_MOST_WARNINGS]:
            if is_null(entry.value) or entry.key == "version":
                continue
            if entry.key == "config":
                yield entry, "the Operator takes its configs under devicePlugin.config"
            elif entry.key in _PLUGIN_VALUES or (entry.key in ("args", "env") and elements(entry.value)):
                yield entry, "the Operator takes mig.strategy, and variables under devicePlugin.env"
            elif entry.key.lower() not in known and advice.home_of(entry.key):
                yield entry, f"it belongs in {home}"
        for entry in entries(self.config)[:_MOST_WARNINGS]:
            if entry.key.lower() not in map(str.lower, _CONFIG_SUBKEYS):
                guess = closest(entry.key, _CONFIG_SUBKEYS)
                yield entry, f'did you mean "{guess}"?' if guess else f"it belongs in {home}"
            elif entry.key == "data" and entries(entry.value) and _switch(self.config, "create") is False:
                yield entry, "set create: true, as this plan assumes"


def find(file: str, root: Value, chart: str = "") -> ChartValues | None:
    """The GPU chart's values in a document, or None if it is a config or something else.

    `chart` is the chart's name, where a release gives it.
    """
    if not chart and _is_config(root):
        return None
    if _is_telling(root) or isinstance(get(root, "config.name"), Scalar):
        return _values(root, chart)
    if subcharts := dict(_subcharts(root)):
        return only_one(file, subcharts)
    keys = [entry.key.lower() for entry in entries(root)]
    is_ordinary = 2 * sum(key in _ORDINARY for key in keys) > len(keys)
    return _values(root, chart) if CHART_NAME.search(chart) or (is_ordinary and not chart) else None


def only_one(file: str, by_name: dict[str, ChartValues]) -> ChartValues:
    """An Operator whose own plugin is off may stand beside the plugin's chart."""
    running = {name: values for name, values in by_name.items() if not values.off_switch} or by_name
    first, *others = running.values()
    if others:
        names = [quoted(name) for name in running]
        raise InputError(SEVERAL_CHARTS(where=f"{file}:{others[0].root.line}", names=names))
    return first


def _values(root: Value, chart: str) -> ChartValues:
    if get(root, "devicePlugin.config") or _OPERATOR_NAME.search(chart):
        return ChartValues(root, is_operator=True)
    is_plugin = CHART_NAME.search(chart) or get(root, "config.map") or get(root, "config.name")
    return ChartValues(root, not is_plugin and any(get(root, value) for value in _OPERATOR_ONLY))


def _subcharts(*parents: Value) -> Iterator[tuple[str, ChartValues]]:
    """Those in the last of `parents`, each of which is inside the one before."""
    for entry in entries(parents[-1]) if len(parents) <= _DEEPEST_SUBCHART else ():
        if not isinstance(entry.value, Mapping):
            continue
        if entry.key.lower() in _NEVER_A_SUBCHART and not get(entry.value, "config.map"):
            continue
        is_telling = _is_telling(entry.value)
        if not is_telling and (deeper := list(_subcharts(*parents, entry.value))):
            yield from deeper
        elif is_telling or CHART_NAME.search(entry.key):
            yield entry.key, _values(entry.value, entry.key)._replace(parents=parents)


def _is_telling(root: Value) -> bool:
    keys = {entry.key.lower() for entry in entries(root)}
    return any(value.partition(".")[0].lower() in keys and get(root, value) for value in _TELLING)


def _is_config(root: Value) -> bool:
    """When in doubt a file is a config, where a mistake is refused instead of passed over."""
    if entries(get(root, "config.map")) or entries(get(root, "devicePlugin.config")):
        return False
    version = text_at(root, "version")
    if get(root, "flags") or get(root, "sharing") or (version and not re.match(r"v?\d+\.\d", version)):
        return True
    if entries(get(root, "config")):
        return False
    for entry in entries(root):
        if entry.key.lower() in ("resources", "partitioning", "imex", "health"):
            if any(inner.key.lower() not in _CHART_SUBKEYS for inner in entries(entry.value)):
                return True
            if items(entry.value) or text_at(entry.value):
                return True
        elif entry.key.lower() not in _ORDINARY and advice.misspelt_section(entry.key):
            return True
    return all(is_null(entry.value) for entry in entries(root))


def _switch(root: Value | None, path: str) -> bool | None:
    return BOOLEANS.get(text_at(root, path).lower())
