"""Node labels for Node Feature Discovery: GPU Feature Discovery's keys, once for each resource."""

import re
import time
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.model import DEFAULT_DOMAIN, Node, Offer, Plan, Sharing
from nvdp.support.files import read_text, replace_file

_LONGEST = 63
_TIMESTAMP = f"{DEFAULT_DOMAIN}gfd.timestamp="
# The first compute capability of each family.
_FAMILIES = (
    *(((1, 0), "tesla"), ((2, 0), "fermi"), ((3, 0), "kepler"), ((5, 0), "maxwell"), ((6, 0), "pascal")),
    *(((7, 0), "volta"), ((7, 5), "turing"), ((8, 0), "ampere"), ((8, 9), "ada-lovelace")),
    *(((9, 0), "hopper"), ((10, 0), "blackwell"), ((13, 0), "rubin"), ((14, 0), "undefined")),
)


def labels(plan: Plan, flags: Flags) -> dict[str, str]:
    """Health and waits do not count, so the labels move only when the config or the hardware does."""
    groups = {name: list(r.offers) for name, r in plan.resources.items() if r.offers and r.offers[0].unit.gpu}
    # Selectors written for GPU Feature Discovery use the name before `.shared`, and `gpu`.
    for name, offers in list(groups.items()):
        groups.setdefault(name.removesuffix(".shared"), offers)
    if whole := [o for o in plan.offers if o.resource and o.unit.gpu and not o.unit.slice]:
        groups.setdefault(f"{DEFAULT_DOMAIN}gpu", whole)
    found: dict[str, object] = {DEFAULT_DOMAIN + key: value for key, value in _of_node(plan, flags).items()}
    for name, offers in groups.items():
        first, *others = map(_of_offer, offers)
        # Where the GPUs under one name differ, no value would be true of them all.
        agreed = {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}
        found |= {f"{name}.{key}": value for key, value in (agreed | {"count": len(offers)}).items()}
    return {
        key: text
        for key, value in sorted(found.items())
        if value is not None and len(key.partition("/")[2]) <= _LONGEST and (text := _value(value))
    }


def _value(value: object, room: int = _LONGEST) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", text).split())[:room].strip("-_.")


def _of_offer(offer: Offer) -> dict[str, object]:
    gpu, part = offer.unit.gpu, offer.unit.slice
    assert gpu
    ending = f"-MIG-{_value(part.profile.replace('+', '.'))}" if part else ""
    ending += "-SHARED" if offer.replicas > 1 and not offer.renamed else ""
    found: dict[str, object] = {
        "product": _value(gpu.product, _LONGEST - len(ending)) + ending,
        "memory": offer.unit.memory_mib,
        "replicas": offer.replicas,
        "sharing-strategy": offer.sharing.value,
    }
    if len(gpu.compute) == 2:
        found["compute.major"], found["compute.minor"] = gpu.compute
        found["family"] = next((name for first, name in reversed(_FAMILIES) if gpu.compute >= first), None)
    return found | dict(part.attributes if part else {})


def _of_node(plan: Plan, flags: Flags) -> dict[str, object]:
    node = plan.node
    if not node.gpus:
        return {}
    modes, cliques = {gpu.mode for gpu in node.gpus}, {gpu.clique for gpu in node.gpus} - {None}
    return _versions(node) | {
        "gpu.machine": node.machine or "unknown",
        "gpu.mode": modes.pop() if len(modes) == 1 else "unknown",
        "gpu.clique": cliques.pop() if len(cliques) == 1 else None,
        "mig.capable": any(gpu.mig is not None for gpu in node.gpus),
        "mig.strategy": flags.mig_strategy,
        # It places the MPS pod, which must stay while an old daemon has clients.
        "mps.capable": bool(plan.mps_daemons) or any(offer.sharing is Sharing.MPS for offer in plan.offers),
    }


def _versions(node: Node) -> dict[str, object]:
    found: dict[str, object] = {
        "cuda.driver-version.full": node.driver,
        "cuda.runtime-version.full": node.cuda,
    }
    for prefix, parts, version in (
        ("cuda.driver-version", ("major", "minor", "revision"), node.driver),
        ("cuda.driver", ("major", "minor", "rev"), node.driver),
        ("cuda.runtime-version", ("major", "minor"), node.cuda),
        ("cuda.runtime", ("major", "minor"), node.cuda),
    ):
        found |= {f"{prefix}.{part}": n for part, n in zip(parts, (version or "").split("."), strict=False)}
    return found


def write(path: Path, plan: Plan, flags: Flags) -> None:
    """Only on change, also across restarts: the timestamp is that of the last change."""
    lines = [f"{key}={value}" for key, value in labels(plan, flags).items()]
    present = (read_text(path) or "").splitlines()
    stamps = [line for line in present if line.startswith(_TIMESTAMP)]
    if not stamps or present != lines + stamps:
        stamps = [f"{_TIMESTAMP}{int(time.time())}"]
    replace_file(path, "".join(f"{line}\n" for line in lines + ([] if flags.no_timestamp else stamps)))
