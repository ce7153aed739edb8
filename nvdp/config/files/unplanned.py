"""This module warns of chart values that a plan leaves out, since a preview must not skip one in silence.

Some have no effect in the chart either. Others do change the plugin, in a way that no plan can show. Whether
the values are valid is for Helm to judge.
"""

import re
from collections.abc import Iterator

from nvdp.config import advice
from nvdp.config.document import Value, elements, entries, get, is_null, text_at
from nvdp.config.fields import BOOLEANS
from nvdp.config.files import chart_schema
from nvdp.config.settings import FLAG_KEYS
from nvdp.support.errors import closest, quoted
from nvdp.support.reasons import Reason, ReasonType

UNREAD_VALUE = ReasonType(
    "UnreadChartValue",
    "{where}: the chart does not read {key}; {advice}",
    "The value never reaches the plugin. The stock chart and the GPU Operator pass over it, and nvdp's chart "
    "refuses it. Correct, move or remove it.",
)
NOT_PLANNED = ReasonType(
    "NotPlanned",
    "{where}: this plan leaves out {key}, which {effect}; {advice}",
    "Something in the file changes the plugin or its GPUs in a way that `nvdp plan` does not apply, so a "
    "node may offer something else. The message says how to plan with it.",
)

PLUGIN_VALUES = [spelling for key in FLAG_KEYS for spelling in key.chart.split()]
_VARIABLES = {name for key in FLAG_KEYS for name in key.variable.split()}
_CONFIG_VARIABLES = {"CONFIG_FILE", "CONFIG_FILE_SRCDIR", "DEFAULT_CONFIG", "FALLBACK_STRATEGIES"}
_OPERATOR_CONFIG_KEYS = ("name", "default", "create", "data")
_PLUGIN_IMAGE = re.compile(r"(k8s|nvidia|nvidia-gpu)-device-plugin|nvdp")
_AS_FLAGS = "give `nvdp plan` the same as flags"


def switch(root: Value | None, path: str) -> bool | None:
    return BOOLEANS.get(text_at(root, path).lower())


def beside_subchart(file: str, parent: Value, home: str) -> Iterator[Reason]:
    for entry in entries(parent):
        if entry.key in ("flags", "sharing", "timeSlicing") and entries(entry.value):
            yield _unread(file, entry.line, entry.key, f"it belongs in {home}, below the subchart's key")


def in_plugin_values(file: str, root: Value) -> Iterator[Reason]:
    """For the stock chart's values and nvdp's."""

    def refused(line: int, path: str, fix: str) -> Reason:
        return _unread(file, line, path, f"nvdp's chart refuses it: {fix}")

    for path, fix in chart_schema.FOREIGN.items():
        section, _, key = path.rpartition(".")
        for entry in entries(get(root, section)):
            if entry.key == key and not _is_empty(entry.value) and switch(entry.value, "") is not False:
                yield refused(entry.line, path, fix)
    for section, known in chart_schema.closed_sections():
        for entry in entries(get(root, section)):
            path = f"{section}.{entry.key}" if section else entry.key
            if entry.key in known or path in chart_schema.FOREIGN or _is_empty(entry.value):
                continue
            guess = closest(entry.key, known)
            is_miscased = entry.key.lower() == (guess or "").lower()
            if section in ("devicePlugin", "mps") and entry.key in chart_schema.VALUES["properties"]:
                yield refused(entry.line, path, f"set {entry.key} at the top level")
            elif section in ("", "config") and advice.home_of(entry.key) and not is_miscased:
                yield refused(entry.line, path, "it belongs in a config under config.map")
            else:
                yield refused(entry.line, path, f'did you mean "{guess}"?' if guess else "remove it")
    yield from _in_variables(file, root, "extraEnv")


def in_operator_values(file: str, root: Value, known: set[str]) -> Iterator[Reason]:
    """`known` has the top-level keys, in lower case, that are no mistake."""
    home = "it belongs in a config under devicePlugin.config.data"
    for line, key, value in entries(root):
        if is_null(value) or key == "version":
            continue
        if key == "config":
            yield _unread(file, line, key, "the Operator takes its configs under devicePlugin.config")
        elif key in PLUGIN_VALUES or (key in ("args", "env", "extraEnv") and elements(value)):
            fix = "the Operator takes mig.strategy, and variables under devicePlugin.env"
            yield _unread(file, line, key, fix)
        elif key.lower() not in known and advice.home_of(key):
            yield _unread(file, line, key, home)
    for line, key, value in entries(get(root, "devicePlugin")):
        if not _is_empty(value) and key.lower() not in ("resources", "mps", "name") and advice.home_of(key):
            yield _unread(file, line, f"devicePlugin.{key}", home)

    config = get(root, "devicePlugin.config")
    for line, key, value in entries(config):
        if key.lower() not in _OPERATOR_CONFIG_KEYS:
            guess = "data" if key == "map" else closest(key, _OPERATOR_CONFIG_KEYS)
            yield _unread(file, line, key, f'did you mean "{guess}"?' if guess else home)
        elif key == "data" and entries(value) and not switch(config, "create"):
            yield _unread(file, line, key, "set create: true, as this plan assumes")
        elif key == "data" and entries(value) and not text_at(config, "name"):
            yield _unread(file, line, key, "give the ConfigMap a name, as this plan assumes")

    yield from _in_variables(file, root, "devicePlugin.env")
    if arguments := elements(get(root, "devicePlugin.args")):
        yield left_out(file, arguments[0], "devicePlugin.args", "sets the plugin's flags", _AS_FLAGS)
    workload = get(root, "sandboxWorkloads.defaultWorkload")
    if workload and switch(root, "sandboxWorkloads.enabled") and text_at(workload) not in ("", "container"):
        fix = "the plan holds only for nodes with the label nvidia.com/gpu.workload.config=container"
        yield left_out(
            file, workload, "sandboxWorkloads.defaultWorkload", "gives GPUs to virtual machines", fix
        )
    layout = get(root, "migManager.config.default")
    cuts = text_at(layout) not in ("", "all-disabled") and switch(root, "migManager.enabled") is not False
    if layout and cuts:
        fix = "plan on a node that is cut already, with --cluster or with --node and its capture"
        yield left_out(file, layout, "migManager.config.default", "cuts GPUs into MIG slices", fix)


def in_workload(file: str, workload: Value) -> Iterator[Reason]:
    """For the plugin's DaemonSet, beside the ConfigMap that is planned."""
    for container in plugin_containers(workload):
        if given := settings_of(container):
            effect = f"sets {', '.join(given)}"
            yield left_out(file, container, text_at(workload, "kind"), effect, _AS_FLAGS)


def plugin_containers(workload: Value) -> list[Value]:
    containers = elements(get(workload, "spec.template.spec.containers") or get(workload, "spec.containers"))
    return [container for container in containers if _PLUGIN_IMAGE.search(text_at(container, "image"))]


def settings_of(container: Value) -> list[str]:
    """The variables and flags by which a container of the plugin overrides its config, each in quotes."""
    flags = {name.lstrip("-") for key in FLAG_KEYS for name in key.flag.split()}
    variables = [item for item in elements(get(container, "env")) if _changes_the_plugin(item)]
    words = [text_at(word) for key in ("command", "args") for word in elements(get(container, key))]
    return [
        *(quoted(f"{text_at(item, 'name')}={text_at(item, 'value')}") for item in variables),
        *(quoted(word) for word in words if word.lstrip("-").partition("=")[0] in flags),
    ][:20]


def left_out(file: str, value: Value, key: str, effect: str, fix: str) -> Reason:
    return NOT_PLANNED(where=f"{file}:{value.line}", key=quoted(key), effect=effect, advice=fix)


def _in_variables(file: str, root: Value, path: str) -> Iterator[Reason]:
    for item in elements(get(root, path)):
        name = text_at(item, "name")
        key = f"{name} in {path}"
        if _hides_gpus(item):
            yield left_out(file, item, key, "hides GPUs from the plugin", "list those in resources.ignore")
        elif name in _CONFIG_VARIABLES:
            yield left_out(file, item, key, "chooses the plugin's config", "plan that config itself")
        elif name in _VARIABLES and get(item, "valueFrom"):
            yield left_out(file, item, key, "takes its value from elsewhere", "give that value as a flag")


def _changes_the_plugin(variable: Value) -> bool:
    return text_at(variable, "name") in _VARIABLES or _hides_gpus(variable)


def _hides_gpus(variable: Value) -> bool:
    is_some = text_at(variable, "value") not in ("all", "void", "")  # with void, CDI brings them all in
    return text_at(variable, "name") == "NVIDIA_VISIBLE_DEVICES" and is_some


def _unread(file: str, line: int, key: str, fix: str) -> Reason:
    return UNREAD_VALUE(where=f"{file}:{line}", key=quoted(key), advice=fix)


def _is_empty(value: Value | None) -> bool:
    return not (entries(value) or elements(value) or text_at(value))
