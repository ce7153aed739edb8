"""This module takes chart values out of the objects in which GitOps tools keep them.

It knows Flux's HelmRelease, Argo CD's Application and ApplicationSet, Kustomize's helmCharts, the HelmChart
of k3s and RKE2, and the GPU Operator's ClusterPolicy, and merges their values in the order that each does.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nvdp.config import syntax
from nvdp.config.document import (
    Entry,
    Mapping,
    Scalar,
    Sequence,
    Value,
    entries,
    get,
    is_null,
    items,
    text_at,
)
from nvdp.config.files import chart_values, unplanned
from nvdp.config.files.chart_values import ChartValues
from nvdp.support.errors import InputError, one_line, quoted
from nvdp.support.reasons import ReasonType

VALUES_ELSEWHERE = ReasonType(
    "ValuesElsewhere",
    "{where}: the release also takes values from {sources}, which this file lacks; plan those values, or "
    "the output of `helm get values`",
    "A release names values files, Secrets or ConfigMaps that are not in the file. With no values of its own "
    "it is refused; otherwise the plan shows only the values that are there.",
)

_DEEPEST_PARAMETER = 20
_KUSTOMIZE_PATCHES = ("patches", "patchesStrategicMerge", "patchesJson6902", "replacements", "components")
# Where the charts lie in their own repositories. One in another folder has a values.yaml of its owner's.
_UPSTREAM_CHART = re.compile(r"deployments/(helm/nvidia-device-plugin|helm/nvdp|gpu-operator)/?$")


class _Release(NamedTuple):
    name: str
    chart: str
    line: int
    layers: list[Value]  # the weakest first
    elsewhere: list[str]
    patches: tuple[tuple[str, Value], ...] = ()  # what changes the chart's output, each with its key


def kind_of(item: Value) -> str:
    """A kustomization.yaml may leave its kind out, and a Chart.yaml has none."""
    if kind := text_at(item, "kind"):
        return kind
    files = [text_at(path) for key in ("resources", "bases") for path in items(get(item, key))]
    if items(get(item, "helmCharts")) or (any(files) and not get(item, "version")):
        return "Kustomization"
    return "Chart" if all(text_at(item, key) for key in ("apiVersion", "name", "version")) else ""


def sources_of(application: Value) -> tuple[Value | None, ...]:
    """Those of Argo CD's Application or ApplicationSet."""
    spec = get(application, "spec.template.spec") or get(application, "spec")
    return items(get(spec, "sources")) or (get(spec, "source"),)


def values_of(file: str, objects: list[Value], config_maps: list[Value]) -> ChartValues | None:
    """The values of the one release among `objects` that sets up the device plugin, if there is one."""
    data_by_name = {text_at(item, "metadata.name"): get(item, "data") for item in config_maps}
    budget = syntax.Budget()
    releases = [release for item in objects for release in _releases(file, item, data_by_name, budget)]
    if not releases:  # Flux's valuesFrom names a ConfigMap of this shape
        for name, data in data_by_name.items():
            if text := _under(data, "values.yaml"):
                releases.append(_Release(name, "", text.line, [syntax.embedded(text, file, budget)], []))
    by_name = {}
    for release in releases:
        root = _merge(release.layers) if release.layers else Mapping(release.line, ())
        if values := chart_values.find(file, root, release.chart):
            fix = "plan the ConfigMap that results, with its DaemonSet"
            warnings = [
                unplanned.left_out(file, patch, key, "may change what the chart renders", fix)
                for key, patch in release.patches
            ]
            if release.elsewhere:
                reason = VALUES_ELSEWHERE(where=f"{file}:{release.line}", sources=release.elsewhere)
                if not entries(root):
                    raise InputError(reason)
                warnings.append(reason)
            values = values._replace(release_warnings=tuple(warnings))
            by_name[f"{release.name} on line {release.line}"] = values
    return chart_values.only_one(file, by_name) if by_name else None


def _releases(
    file: str, item: Value, data_by_name: dict[str, Value | None], budget: syntax.Budget
) -> Iterator[_Release]:
    kind = kind_of(item).lower()
    name = text_at(item, "metadata.name")
    spec = get(item, "spec")

    def release(chart: str, layers: list[Value | None], elsewhere: list[str], *patches: str) -> _Release:
        """`patches` are paths from the top of the object."""
        present = [syntax.embedded(layer, file, budget) for layer in layers if layer]
        patching = tuple((path, found[0]) for path in patches if (found := _parts(get(item, path))))
        return _Release(name, chart or name or kind, item.line, present, elsewhere, patching)

    if kind == "helmrelease":
        layers: list[Value | None] = []
        targeted: list[Value | None] = []
        elsewhere = []
        for source in items(get(spec, "valuesFrom")):
            data = data_by_name.get(text_at(source, "name")) if text_at(source, "kind") != "Secret" else None
            text = _under(data, text_at(source, "valuesKey") or "values.yaml")
            if text is None:
                elsewhere.append(
                    f"the {one_line(text_at(source, 'kind')[:20])} {quoted(text_at(source, 'name'))}"
                )
            elif target := text_at(source, "targetPath"):
                targeted.append(_parameter(target, text))
            else:
                layers.append(text)
        chart = text_at(spec, "chart.spec.chart") or text_at(spec, "chartRef.name")
        elsewhere += (quoted(text_at(path)) for path in items(get(spec, "chart.spec.valuesFiles")))
        if text_at(spec, "chart.spec.sourceRef.kind") in ("GitRepository", "Bucket"):
            elsewhere = elsewhere or _own_values(chart)
        yield release(chart, [*layers, get(spec, "values"), *targeted], elsewhere, "spec.postRenderers")
    elif kind in ("application", "applicationset"):
        for origin in sources_of(item):
            helm = get(origin, "helm")
            chart = text_at(origin, "chart") or text_at(origin, "path")
            if not (helm or text_at(origin, "chart")):
                continue
            inline = get(helm, "valuesObject") if entries(get(helm, "valuesObject")) else get(helm, "values")
            parameters = [
                _parameter(text_at(parameter, "name"), get(parameter, "value"))
                for parameter in items(get(helm, "parameters"))
            ]
            files = (
                *items(get(helm, "valueFiles")),
                *(get(p, "path") for p in items(get(helm, "fileParameters"))),
            )
            elsewhere = [quoted(text_at(path)) for path in files] or _own_values(text_at(origin, "path"))
            yield release(chart, [inline, *parameters], elsewhere, "spec.templatePatch")
    elif kind in ("helmchart", "helmchartconfig"):
        parameters = [_parameter(entry.key, entry.value) for entry in entries(get(spec, "set"))]
        secrets = [
            f"the Secret {quoted(text_at(each, 'name'))}" for each in items(get(spec, "valuesSecrets"))
        ]
        layers = [get(spec, "valuesContent"), get(spec, "values"), *parameters]
        yield release(text_at(spec, "chart"), layers, secrets)
    elif kind in ("kustomization", "component", "helmchartinflationgenerator"):
        for listed in [item] if kind.endswith("generator") else items(get(item, "helmCharts")):
            chart = text_at(listed, "name")
            paths = (get(listed, "valuesFile"), *items(get(listed, "additionalValuesFiles")))
            elsewhere = [quoted(text_at(path)) for path in paths if text_at(path)]
            found = release(chart, [get(listed, "valuesInline")], elsewhere, *_KUSTOMIZE_PATCHES)
            yield found._replace(name=text_at(listed, "releaseName") or chart, line=listed.line)
    elif kind == "clusterpolicy" and text_at(item, "apiVersion").startswith("nvidia.com/"):
        yield release("gpu-operator", [spec], [])


def _own_values(folder: str) -> list[str]:
    """The values file of a chart that a repository holds as a folder."""
    is_own = folder and not _UPSTREAM_CHART.search(folder)
    return [quoted(f"{folder.rstrip('/')}/values.yaml")] if is_own else []


def _parts(value: Value | None) -> tuple[Value, ...]:
    return items(value) or ((value,) if value and text_at(value) else ())


def _under(data: Value | None, key: str) -> Value | None:
    return next((entry.value for entry in entries(data) if entry.key == key), None)


def _parameter(path: str, value: Value | None) -> Value | None:
    """What Helm's `--set path=value` gives."""
    if value is None:
        return None
    if listed := re.fullmatch(r"\{([-\w{},.]*)\}", text_at(value)):
        line = value.line
        value = Sequence(line, tuple(Scalar(line, word) for word in listed[1].split(",") if word))
    keys = re.split(r"(?<!\\)\.|\[", path.replace("]", ""), maxsplit=_DEEPEST_PARAMETER)
    for key in reversed(keys):
        value = Mapping(value.line, (Entry(value.line, key.replace("\\.", "."), value),))
    return value


def _merge(layers: list[Value]) -> Value:
    """As Helm does: mappings are merged, and anything else is replaced by the later layer."""
    if len(layers) == 1:
        return layers[0]
    mappings: list[Value] = []
    for layer in layers:
        if isinstance(layer, Mapping):
            mappings.append(layer)
        elif not is_null(layer):
            mappings.clear()
    if not mappings:
        return layers[-1]
    by_key: dict[str, list[Entry]] = {}
    for mapping in mappings:
        for entry in entries(mapping):
            by_key.setdefault(entry.key, []).append(entry)
    merged = (same[-1]._replace(value=_merge([entry.value for entry in same])) for same in by_key.values())
    return Mapping(mappings[0].line, tuple(merged))
