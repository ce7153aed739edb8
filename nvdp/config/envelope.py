"""Finding the config in what a user supplied: a plain file, a ConfigMap or its folder, or chart values."""

import re
from typing import NamedTuple

from nvdp.config import document, keys
from nvdp.config.document import Mapping, Scalar, Sequence, Value
from nvdp.config.fields import Field, Report
from nvdp.model import EMPTY
from nvdp.support.errors import InputError, quoted

FALLBACKS = ("named", "single", "empty")
# Chart values that the charts turn into variables, by the attribute of Flags that they set.
_CHART_FLAGS = {
    "mig_strategy": ("migStrategy", "mig.strategy"),
    "fail_on_init_error": ("failOnInitError",),
    "pass_device_specs": ("compatWithCPUManager",),
    "list_strategies": ("deviceListStrategy",),
    "id_strategy": ("deviceIDStrategy",),
    "driver_root": ("nvidiaDriverRoot",),
    "dev_root": ("nvidiaDevRoot",),
    "discovery": ("deviceDiscoveryStrategy",),
    "gdrcopy": ("gdrcopyEnabled",),
    "gds": ("gdsEnabled",),
    "mofed": ("mofedEnabled",),
    "default_gpu_name": ("defaultGpuName",),
}


class Selection(NamedTuple):
    """What picks one of several configs: the node's label, then the default, then the fallbacks."""

    label: str | None = None
    default: str | None = None
    fallbacks: tuple[str, ...] | None = None


class Choices(NamedTuple):
    file: str
    configs: dict[str, Value | bytes]  # a plain file has the one key ""
    selection: Selection = Selection()
    flags: dict[str, tuple[str, Value]] = EMPTY

    def pick(self, selection: Selection) -> str | None:
        """The key to use, or None for the default config."""
        if "" in self.configs:
            return ""
        present = f"the keys are {', '.join(map(quoted, self.configs))}" if self.configs else "there is none"
        default = selection.default or self.selection.default
        for wanted, role in ((selection.label, "the node's label"), (default, "the default config")):
            if wanted in self.configs:
                return wanted
            if wanted:
                raise InputError(f"{self.file}: {role} names {quoted(wanted)}, which is no key; {present}")
        for fallback in selection.fallbacks or self.selection.fallbacks or ("named", "single"):
            if fallback == "named" and "default" in self.configs:
                return "default"
            if fallback == "single" and len(self.configs) == 1:
                return next(iter(self.configs))
            if fallback == "empty":
                return None
        fix = 'name one with --default-config, call one "default", or label the node'
        raise InputError(f"{self.file}: nothing says which config to use ({present}); {fix}")

    def depends_on_label(self, selection: Selection) -> bool:
        try:
            return [self.pick(selection._replace(label=None))] != list(self.configs)
        except InputError:
            return bool(self.configs)

    def open(self, key: str | None, report: Report) -> Field:
        """The document under `key`."""
        file, config = self.file, self.configs.get(key, b"") if key is not None else b""
        if isinstance(config, bytes):
            file = f"{file}/{key}"
            config = _only(document.parse(document.decode(config, file), file), file)
        elif key and isinstance(config, Scalar):
            config = _only(document.parse(config.text or "", file, config.line + config.block), file)
        return Field(config, file, report)


def of_folder(path: str, files: dict[str, bytes]) -> Choices:
    return Choices(path, dict(sorted(files.items())))


def of_file(path: str, data: bytes) -> Choices:
    documents = document.parse(document.decode(data, path), path)
    objects = [item for doc in documents for item in _items(doc) if _text(_get(item, "kind"))]
    if objects:
        return _of_config_map(path, objects)
    root = _only(documents, path)
    return _of_values(path, root) or Choices(path, {"": root})


def _of_config_map(path: str, objects: list[Value]) -> Choices:
    maps = [item for item in objects if (_text(_get(item, "kind")) or "").lower() == "configmap"]
    if len(maps) > 1:
        maps = [item for item in maps if _holds_config(_get(item, "data"))] or maps
    if len(maps) != 1:
        found = ", ".join(quoted(_text(_get(item, "metadata.name")) or "") for item in maps)
        problem = f"several ConfigMaps ({found})" if maps else "Kubernetes objects, but no ConfigMap"
        raise InputError(f"{path}:{objects[0].line}: found {problem}; give the plugin's ConfigMap alone")
    return Choices(path, _configs(path, _get(maps[0], "data")))


def _holds_config(data: Value | None) -> bool:
    top_key = rf"(?im)^\W*({'|'.join(keys.TOP[1:])})\W*:|^\W*version\W*v1\b"
    entries = data.entries if isinstance(data, Mapping) else ()
    return any(re.search(top_key, (_text(entry.value) or "")[:4096]) for entry in entries)


def _of_values(path: str, root: Value) -> Choices | None:
    if any(_get(root, key) for key in ("version", "flags", "sharing")):
        return None
    config = _get(root, "devicePlugin.config") or _get(root, "config")
    if not isinstance(config, Mapping):
        return None
    configs = _configs(path, _get(config, "map") or _get(config, "data"))
    if not configs and (name := _text(_get(config, "name"))):
        problem = f"these values only point to the ConfigMap {quoted(name)}; give that ConfigMap instead"
        raise InputError(f"{path}:{config.line}: {problem}")
    listed = _get(config, "fallbackStrategies")
    fallbacks = tuple(_text(item) or "" for item in listed.items) if isinstance(listed, Sequence) else None
    flags = {
        attribute: (key, value)
        for attribute, spellings in _CHART_FLAGS.items()
        for key in spellings
        if (value := _get(root, key))
    }
    selection = Selection(None, _text(_get(config, "default")), fallbacks if configs else ("empty",))
    return Choices(path, configs, selection, flags)


def _configs(path: str, data: Value | None) -> dict[str, Value | bytes]:
    configs: dict[str, Value | bytes] = {}
    for line, key, value in data.entries if isinstance(data, Mapping) else ():
        if key in configs or not key:
            raise InputError(f"{path}:{line}: empty or duplicate key {quoted(key)}; name each config once")
        configs[key] = value
    return configs


def _only(documents: list[Value], file: str) -> Value:
    if len(documents) > 1:
        raise InputError(f"{file}:{documents[1].line}: a second document starts here; merge the two")
    return documents[0] if documents else Scalar(1, None)


def _items(value: Value) -> tuple[Value, ...]:
    """`kubectl get -o yaml` wraps several objects in a List."""
    items = _get(value, "items")
    return items.items if isinstance(items, Sequence) else (value,)


def _get(value: Value | None, path: str) -> Value | None:
    for key in path.lower().split("."):
        entries = value.entries if isinstance(value, Mapping) else ()
        value = next((entry.value for entry in entries if entry.key.lower() == key), None)
    return value


def _text(value: Value | None) -> str | None:
    return value.text if isinstance(value, Scalar) else None
