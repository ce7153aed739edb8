"""This module reads the node's CDI specs as a runtime does, and picks a name for every GPU and slice.

A pod that is given a name which the runtime cannot resolve never starts. So the name's entry must have that
device's nodes and the running driver's libcuda. The module also has nvdp's own specs written.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from nvdp.config.settings import Flags
from nvdp.hardware import device_nodes
from nvdp.hardware.cdi import ctk
from nvdp.model import Node, Unit
from nvdp.planning.facts import Cdi
from nvdp.support.errors import MachineError
from nvdp.support.files import replace_file

STATIC_DIR = Path("/etc/cdi")
DYNAMIC_DIR = Path("/var/run/cdi")
_VENDORS = (ctk.VENDOR, "nvidia.com", "k8s.device-plugin.nvidia.com")


class _SpecEntry(NamedTuple):
    nodes: frozenset[str]
    mounts: frozenset[str]


_Entries = dict[str, _SpecEntry | None]  # by qualified name; None where the runtime would refuse it


def resolve(flags: Flags, node: Node, folder: Path) -> Cdi:
    entries = _read_entries(STATIC_DIR) | _read_entries(folder)
    names = {unit.uuid: _gpu_name(unit, flags, node, entries) for unit in node.units()}
    for channel in flags.imex_channels:
        names[Unit.channel(channel).uuid] = _first_name("imex-channel", str(channel), entries)
    extras = (_first_name(device_class, "all", entries) for device_class in _extra_classes(flags))
    return Cdi({uuid: name for uuid, name in names.items() if name}, tuple(filter(None, extras)))


def write_specs(flags: Flags, node: Node, folder: Path) -> str:
    """Write nvdp's own specs, or else leave the earlier ones. Returns why a device may still lack a name."""
    slices = [mig_slice for gpu in node.gpus for mig_slice in gpu.slices]
    cause = device_nodes.make_capability_nodes(flags, slices)
    try:
        for device_class, spec in _generate_specs(flags, node):
            replace_file(folder / f"{ctk.VENDOR}-{device_class}.json", spec)
    except ctk.NotInstalled as error:
        cause = str(error)
    except MachineError as error:
        cause = cause or f"{error}; mend the toolkit or nvidiaDriverRoot"
    except OSError as error:
        cause = f"nvdp cannot write one ({error}); mount {folder} and /tmp writable"
    cause = cause or "nvidia-ctk left it out; check that `nvidia-smi -L` shows it"
    return f"no current CDI spec in {STATIC_DIR} or {folder} gives it with libcuda, and {cause}"


def _generate_specs(flags: Flags, node: Node) -> Iterator[tuple[str, str]]:
    toolkit = ctk.Toolkit(flags)
    for device_class in _extra_classes(flags):
        with suppress(MachineError):  # the node has no such device
            yield device_class, toolkit.generate(device_class)
    # One dead GPU fails the listing of all of them, or hangs it, so then the others are named.
    working = [unit.driver_index for unit in node.units() if unit.runs_work]
    yield "gpu", toolkit.generate("gpu", working if node.unreadable else ())


def _extra_classes(flags: Flags) -> list[str]:
    switches = {"gdrcopy": flags.gdrcopy, "gds": flags.gds, "mofed": flags.mofed}
    return [device_class for device_class, enabled in switches.items() if enabled]


def _gpu_name(unit: Unit, flags: Flags, node: Node, entries: _Entries) -> str | None:
    if not unit.uuid.startswith(("GPU-", "MIG-")):
        devices = ["all"]  # what WSL2 and Tegra specs call their one device
    elif not unit.nodes:
        devices = [unit.uuid]  # an index proves nothing by itself: the spec may be from before the last boot
    elif flags.id_strategy == "index":
        devices = [unit.driver_index, unit.uuid, unit.index]
    else:
        devices = [unit.uuid, unit.driver_index, unit.index]
    for name in (f"{vendor}/gpu={device}" for vendor in _VENDORS for device in devices):
        entry = entries.get(name)
        if entry and entry.nodes >= set(unit.nodes) and _has_libcuda(entry, node.driver):
            return name
    return None


def _has_libcuda(entry: _SpecEntry, driver: str | None) -> bool:
    matches = (re.search(r"/libcuda\.so\.?([\d.]*)$", mount) for mount in entry.mounts)
    versions = {match[1] for match in matches if match}
    releases = {version for version in versions if re.match(r"\d{3}", version)}
    return driver in releases if driver and releases else bool(versions)


def _first_name(device_class: str, device: str, entries: _Entries) -> str | None:
    names = (f"{vendor}/{device_class}={device}" for vendor in _VENDORS)
    return next((name for name in names if entries.get(name)), None)


def _read_entries(folder: Path) -> _Entries:
    """A name that two files of one folder define resolves to nothing."""
    named_entries: list[tuple[str, _SpecEntry]] = []
    for path in (*folder.glob("*.json"), *folder.glob("*.yaml")):
        # Runtimes skip a broken spec, too.
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            text = path.read_bytes()
            # BaseLoader keeps the device name 1:0 from becoming the number 60.
            spec = msgspec.json.decode(text) if path.suffix == ".json" else yaml.load(text, yaml.BaseLoader)
            named_entries += list(_entries_of(spec))
    definitions = Counter(name for name, _ in named_entries)
    return {name: entry if definitions[name] == 1 else None for name, entry in named_entries}


def _entries_of(spec: Any) -> Iterator[tuple[str, _SpecEntry]]:
    for device in spec["devices"] if spec["cdiVersion"] else ():
        edits = (spec.get("containerEdits") or {}, device["containerEdits"])
        nodes = frozenset(str(node["path"]) for edit in edits for node in edit.get("deviceNodes") or ())
        mounts = frozenset(str(mount["hostPath"]) for edit in edits for mount in edit.get("mounts") or ())
        yield f"{spec['kind']}={device['name']}", _SpecEntry(nodes, mounts)
