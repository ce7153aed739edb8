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
from nvdp.config.files import chart_schema, unplanned
from nvdp.config.files.unplanned import PLUGIN_VALUES, switch
from nvdp.config.settings import FLAG_KEYS, SECTIONS
from nvdp.support.errors import InputError, quoted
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
_PLUGIN_SECTIONS = {key.lower() for key in chart_schema.VALUES["properties"]}
_OPERATOR_SECTIONS = {
    *("driver", "toolkit", "operator", "daemonsets", "validator", "mig", "migmanager", "dcgm"),
    *("gds", "gdrcopy", "sandboxworkloads", "sandboxdeviceplugin", "vgpumanager", "vgpudevicemanager"),
    *("vfiomanager", "katamanager", "ccmanager", "nodestatusexporter", "platform", "psa", "psp", "hostpaths"),
    *("dcgmexporter", "node-feature-discovery", "clusterpolicy", "gpucluster", "dradriver"),
}
_NVDP_SECTIONS = {
    *("aliases", "defaultalias", "defaultgpuname", "mixedaliases", "memorylimits", "fence", "status"),
    *("recovery", "remotecommands", "preflight", "admission", "controller", "gpuoperator", "resourcenames"),
}
_NVDP_NAME = re.compile(r"(.*/)?nvdp(-[0-9.]+\.tgz)?/?")
_OPERATOR_PLUGIN_KEYS = ("config", "env", "args", "repository", "version", "mps")
# The Operator's values that become the plugin's variables, by the key's attribute.
_OPERATOR_VALUES = {
    "mig_strategy": "mig.strategy",
    "mps_root": "devicePlugin.mps.root",
    "gds": "gds.enabled",
    "mofed": "gds.enabled",
    "gdrcopy": "gdrcopy.enabled",
}
# Values that only the GPU charts have, so that one of them is enough to know the file by.
_OPERATOR_ONLY = (
    *("devicePlugin.config", "devicePlugin.env", "devicePlugin.version", "mig.strategy", "migManager"),
    *("toolkit", "dcgmExporter", "dcgm", "validator", "sandboxWorkloads", "vgpuManager", "vfioManager"),
    *("driver.enabled", "driver.version", "driver.rdma", "operator.defaultRuntime", "daemonsets"),
)
_TELLING = (
    *("config.map", "devicePlugin", "gfd.enabled", "gpuOperator", "legacyDaemonsetAPI"),
    *(value for value in PLUGIN_VALUES if value != "aliases"),
    *_OPERATOR_ONLY,
)
# Values that any chart may have. They count where they make up most of the file.
_ORDINARY = {
    *_PLUGIN_SECTIONS,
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
_DEEPEST_SUBCHART = 3
_MOST_WARNINGS = 100


class Variable(NamedTuple):
    source: str  # the value that sets it
    value: Value


class ChartValues(NamedTuple):
    root: Value
    is_operator: bool
    is_nvdp: bool = False  # other values are planned as the stock chart runs them, with no default alias
    release_warnings: tuple[Reason, ...] = ()
    parents: tuple[Value, ...] = ()  # the mappings around a subchart's values

    @property
    def config(self) -> Value | None:
        return get(self.root, "devicePlugin.config" if self.is_operator else "config")

    @property
    def off_switch(self) -> str | None:
        """The value that turns the plugin off. Only a parent chart heeds `enabled`."""
        switches = ["enabled"] * bool(self.parents) + ["devicePlugin.enabled"]
        switches += ["clusterPolicy.deployCR"] * self.is_operator
        return next((path for path in switches if switch(self.root, path) is False), None)

    def variables(self) -> dict[str, Variable]:
        """What the chart sets, by the key's attribute."""
        variables = self._defaults()
        list_name = "devicePlugin.env" if self.is_operator else "extraEnv"
        environment = {text_at(item, "name"): item for item in elements(get(self.root, list_name))}
        for key in FLAG_KEYS:
            spellings = (_OPERATOR_VALUES.get(key.attribute, "") if self.is_operator else key.chart).split()
            weakest_first = [(spelling, get(self.root, spelling)) for spelling in spellings]
            for name in reversed(key.variable.split()):
                weakest_first.append((f"{name} in {list_name}", get(environment.get(name), "value")))
            for source, value in weakest_first:
                if self.is_operator and source.endswith(".enabled") and not switch(value, ""):
                    continue  # the Operator then sets no variable
                if value and elements(value):
                    variables[key.attribute] = Variable(source, Sequence(value.line, elements(value)))
                elif value and (entries(value) or text_at(value)):
                    variables[key.attribute] = Variable(source, value)
        return variables

    def _defaults(self) -> dict[str, Variable]:
        def default(source: str, text: str | None) -> Variable:
            return Variable(source, Scalar(self.root.line, text))

        if self.is_operator:
            return {
                "mig_strategy": default("the Operator's mig.strategy (single by default)", "single"),
                "pass_device_specs": default("the Operator's PASS_DEVICE_SPECS", "true"),
            }
        if not self.is_nvdp:
            return {}
        lacks_account = switch(self.root, "serviceAccount.create") is False
        lacks_account &= not text_at(self.root, "serviceAccount.name")
        is_fenced = switch(self.root, "fence.enabled") is not False and not lacks_account
        has_own_default = any(entry.key == "defaultAlias" for entry in entries(self.root))
        return {
            "default_alias": default("defaultAlias", None if has_own_default else "gpu-{model}"),
            "mixed_aliases": default("mixedAliases.enabled", "auto" if is_fenced else "false"),
        }

    def warnings(self, file: str) -> Iterator[Reason]:
        yield from self.release_warnings
        # The stock chart's dependency has the condition "nfd.enabled,gfd.enabled". The first one set counts.
        path = "gfd.enabled" if switch(self.root, "nfd.enabled") is None else "nfd.enabled"
        if not self.is_operator and switch(self.root, path) and (value := get(self.root, path)):
            yield NEEDS_FEATURE_DISCOVERY(where=f"{file}:{value.line}", value=path)
        if self.off_switch and (value := get(self.root, self.off_switch)):
            yield PLUGIN_OFF(where=f"{file}:{value.line}", value=self.off_switch)
        yield from islice(self._unplanned(file), _MOST_WARNINGS)

    def _unplanned(self, file: str) -> Iterator[Reason]:
        home = "a config under " + ("devicePlugin.config.data" if self.is_operator else "config.map")
        for parent in self.parents:
            yield from unplanned.beside_subchart(file, parent, home)
        if self.is_operator:
            yield from unplanned.in_operator_values(file, self.root, {*_ORDINARY, *_OPERATOR_SECTIONS})
        else:
            yield from unplanned.in_plugin_values(file, self.root)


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
    keys = {entry.key.lower() for entry in entries(root)}
    names = (chart, text_at(root, "image.repository"))
    is_nvdp = bool(keys & _NVDP_SECTIONS) or any(map(_NVDP_NAME.fullmatch, names))
    if CHART_NAME.search(chart):
        return ChartValues(root, bool(_OPERATOR_NAME.search(chart)), is_nvdp)
    # The chart that alone reads more of the keys is the one, so that one stray key decides nothing.
    for_operator = len(keys & _OPERATOR_SECTIONS)
    for_operator += sum(bool(get(root, f"devicePlugin.{key}")) for key in _OPERATOR_PLUGIN_KEYS)
    for_plugin = len(keys & _PLUGIN_SECTIONS - {"deviceplugin", "gfd", "nfd", "cdi", "enabled", "global"})
    return ChartValues(root, for_operator > for_plugin or for_operator == for_plugin > 1, is_nvdp)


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
