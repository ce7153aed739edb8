"""Finding, for each GPU and slice, a CDI name that the runtime can turn into a working container."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nvdp.config.settings import Flags
from nvdp.hardware import ctk
from nvdp.model import Node, Unit
from nvdp.planning.facts import Cdi
from nvdp.support.errors import MachineError
from nvdp.support.files import replace_file

STATIC_DIR, DYNAMIC_DIR = Path("/etc/cdi"), Path("/var/run/cdi")
_VENDORS = (ctk.VENDOR, "nvidia.com", "k8s.device-plugin.nvidia.com")


class Entry(NamedTuple):
    nodes: frozenset[str]
    mounts: frozenset[str]


def resolve(flags: Flags, node: Node, folder: Path, *, generate: bool) -> Cdi:
    extras = [
        kind for kind, on in (("gdrcopy", flags.gdrcopy), ("gds", flags.gds), ("mofed", flags.mofed)) if on
    ]
    problem = Cdi().problem
    if generate:
        why = (
            _generate(flags, node, folder, extras)
            or "nvidia-ctk left it out; check that `nvidia-smi -L` shows it"
        )
        problem = f"no current CDI spec in {STATIC_DIR} or {folder} gives it with libcuda, and {why}"
    entries = _entries(STATIC_DIR) | _entries(folder)
    names = {unit.uuid: _gpu_name(unit, flags, node, entries) for unit in node.units()}
    names |= {Unit.channel(n).uuid: _any_name("imex-channel", str(n), entries) for n in flags.imex_channels}
    extra_names = (_any_name(kind, "all", entries) for kind in extras)
    return Cdi(
        {uuid: name for uuid, name in names.items() if name}, tuple(filter(None, extra_names)), problem
    )


def _generate(flags: Flags, node: Node, folder: Path, extras: list[str]) -> str | None:
    """Write nvdp's own specs. Returns what went wrong, with the cure."""
    program = ctk.find(flags)
    if program is None:
        return ctk.ABSENT

    def write(kind: str, *device_ids: str) -> None:
        replace_file(folder / f"{ctk.VENDOR}-{kind}.json", ctk.generate(program, flags, kind, device_ids))

    try:
        for kind in extras:
            with suppress(MachineError):  # the node has no such device
                write(kind)
        try:
            write("gpu")
        except MachineError:
            # One dead GPU fails the listing of all of them.
            write("gpu", *(unit.index for unit in node.units() if unit.runs_work))
    except MachineError as error:
        return f"{error}; mend the toolkit or nvidiaDriverRoot"
    except OSError as error:
        return f"nvdp cannot write one ({error}); mount {folder} and /tmp writable"
    return None


def _gpu_name(unit: Unit, flags: Flags, node: Node, entries: dict[str, Entry | None]) -> str | None:
    for vendor in _VENDORS:
        # WSL2 and Tegra specs know their one device as "all".
        ids = [unit.uuid, unit.index] if unit.uuid.startswith(("GPU-", "MIG-")) else ["all"]
        for device in reversed(ids) if flags.id_strategy == "index" else ids:
            entry = entries.get(name := f"{vendor}/gpu={device}")
            # An index proves nothing by itself: the spec may be from before the last boot.
            identified = device != unit.index or unit.nodes
            if entry and identified and entry.nodes >= set(unit.nodes) and _has_libcuda(entry, node.driver):
                return name
    return None


def _has_libcuda(entry: Entry, driver: str | None) -> bool:
    versions = {
        found[1] for mount in entry.mounts if (found := re.search(r"/libcuda\.so\.?([\d.]*)$", mount))
    }
    releases = {version for version in versions if re.match(r"\d{3}", version)}
    return driver in releases if driver and releases else bool(versions)


def _any_name(kind: str, device: str, entries: dict[str, Entry | None]) -> str | None:
    return next((name for vendor in _VENDORS if entries.get(name := f"{vendor}/{kind}={device}")), None)


def _entries(folder: Path) -> dict[str, Entry | None]:
    """By qualified name. A name that two files of one folder define resolves to nothing."""
    found: list[tuple[str, Entry]] = []
    for path in (*folder.glob("*.json"), *folder.glob("*.yaml")):
        # Runtimes skip a broken spec, too.
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            text = path.read_bytes()
            spec = json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.BaseLoader)
            found += list(_devices(spec))
    times = Counter(name for name, _ in found)
    return {name: entry if times[name] == 1 else None for name, entry in found}


def _devices(spec: Any) -> Iterator[tuple[str, Entry]]:
    for device in spec["devices"] if spec["cdiVersion"] else ():
        edits = (spec.get("containerEdits") or {}, device["containerEdits"])
        nodes = frozenset(str(node["path"]) for edit in edits for node in edit.get("deviceNodes") or ())
        mounts = frozenset(str(mount["hostPath"]) for edit in edits for mount in edit.get("mounts") or ())
        yield f"{spec['kind']}={device['name']}", Entry(nodes, mounts)
