"""This module says which file to give, in place of objects that hold none of the plugin's settings.

Most objects of a GitOps repository only point to other files. Their owner needs to hear where they point.
"""

from collections.abc import Iterator

from nvdp.config.document import Value, get, items, text_at
from nvdp.config.files import releases, unplanned
from nvdp.support.errors import quoted

_MOST_SHOWN = 5
_WANTED = "the plugin's ConfigMap, values or release"
_KUSTOMIZE_LISTS = ("resources", "bases", "components", "generators", "patchesStrategicMerge")


def what_to_give(objects: list[Value]) -> str:
    hints = list(dict.fromkeys(hint for item in objects for hint in _hints(item)))
    if hints:
        return "; ".join(hints[:_MOST_SHOWN])
    kinds = _listed([releases.kind_of(item) for item in objects])
    return f"nothing here sets up the plugin (the kinds are {kinds}); give {_WANTED}"


def _hints(item: Value) -> Iterator[str]:
    kind = releases.kind_of(item)
    if kind in ("Application", "ApplicationSet"):
        origins = releases.sources_of(item)
        generators = items(get(item, "spec.generators"))
        folders = [text_at(each, "path") for one in generators for each in items(get(one, "git.directories"))]
        if paths := _listed([*folders, *(text_at(origin, "path") for origin in origins)]):
            yield (
                f"the {kind} only points to {paths} in its repository; give {_WANTED} from there, or the "
                "output of `argocd app manifests`"
            )
    elif kind == "Kustomization" and get(item, "spec.sourceRef"):
        folder = quoted(text_at(item, "spec.path") or ".")
        yield (
            f"Flux's Kustomization only points to {folder} in its repository; give {_WANTED} from there, or "
            "the output of `flux build kustomization`"
        )
    elif kind in ("Kustomization", "Component"):
        generated = items(get(item, "configMapGenerator"))
        files = [
            *(text_at(path).rpartition("=")[2] for each in generated for path in items(get(each, "files"))),
            *(text_at(path) for key in _KUSTOMIZE_LISTS for path in items(get(item, key))),
            *(text_at(patch, "path") for patch in items(get(item, "patches"))),
        ]
        paths = _listed([path for path in files if "\n" not in path])
        found = f"only lists other files ({paths})" if paths else "has no GPU chart under helmCharts"
        yield f"the {kind} {found}; give the output of `kustomize build`"
    elif kind in ("HelmRepository", "OCIRepository", "GitRepository"):
        yield f"the {kind} only says where files come from; give the HelmRelease that uses it"
    elif kind == "Chart":
        yield "a Chart.yaml holds no values; give the values.yaml beside it"
    for container in unplanned.plugin_containers(item):
        volumes = items(get(item, "spec.template.spec.volumes"))
        config_maps = _listed([text_at(volume, "configMap.name") for volume in volumes])
        fix = f"give its ConfigMap {config_maps}" if config_maps else "it has no ConfigMap, so give no file"
        if given := unplanned.settings_of(container):
            fix += f", and give `nvdp plan` its settings as flags or variables: {', '.join(given)}"
        yield f"nvdp does not read a {quoted(kind)}; {fix}"


def _listed(texts: list[str]) -> str:
    distinct = list(dict.fromkeys(filter(None, texts)))
    return ", ".join(map(quoted, distinct[:_MOST_SHOWN])) + " and more" * (len(distinct) > _MOST_SHOWN)
