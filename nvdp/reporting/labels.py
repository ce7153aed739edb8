"""This module gives the node's labels, in a file that Node Feature Discovery puts on the Node.

They have GPU Feature Discovery's keys, once for each resource, so that existing selectors keep working
and follow nvdp's config.
"""

import re
import time
from pathlib import Path

from nvdp.config.name_table import SHARED
from nvdp.config.settings import Flags
from nvdp.model import DEFAULT_DOMAIN, Node, Offer, Plan, Sharing, Unit
from nvdp.support.files import read_text, replace_file

Labels = dict[str, object]

_LONGEST = 63
_TIMESTAMP = f"{DEFAULT_DOMAIN}gfd.timestamp="
# By the first compute capability of each family.
_FAMILIES = {
    (1, 0): "tesla",
    (2, 0): "fermi",
    (3, 0): "kepler",
    (5, 0): "maxwell",
    (6, 0): "pascal",
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 9): "ada-lovelace",
    (9, 0): "hopper",
    (10, 0): "blackwell",
    (13, 0): "rubin",
    (14, 0): "undefined",
}


def labels(plan: Plan, flags: Flags) -> dict[str, str]:
    """Health and waits do not count, so the labels move only when the config or the hardware does."""
    values = {DEFAULT_DOMAIN + key: value for key, value in _node_labels(plan, flags).items()}
    values |= _alias_labels(plan)
    for name, offers in _offers_by_name(plan).items():
        values |= {f"{name}.{key}": value for key, value in _common_labels(offers).items()}
    if flags.mig_strategy == "mixed":
        values |= _cut_gpu_labels(plan, values)
    return {
        key: text
        for key, value in sorted(values.items())
        if value is not None and len(key.partition("/")[2]) <= _LONGEST and (text := _label_value(value))
    }


def write(path: Path, plan: Plan, flags: Flags) -> None:
    """Only on change, also across restarts: the timestamp is that of the last change."""
    lines = [f"{key}={value}" for key, value in labels(plan, flags).items()]
    present = (read_text(path) or "").splitlines()
    stamps = [line for line in present if line.startswith(_TIMESTAMP)]
    if not stamps or present != lines + stamps:
        stamps = [f"{_TIMESTAMP}{int(time.time())}"]
    replace_file(path, "".join(f"{line}\n" for line in lines + ([] if flags.no_timestamp else stamps)))


def _label_value(value: object, room: int = _LONGEST) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", text).split())[:room].strip("-_.")


def _offers_by_name(plan: Plan) -> dict[str, list[Offer]]:
    by_name = {
        name: list(resource.offers)
        for name, resource in plan.resources.items()
        if resource.offers and resource.offers[0].unit.gpu
    }
    # Selectors written for GPU Feature Discovery use the name before `.shared`, and `gpu`.
    for name, offers in list(by_name.items()):
        by_name.setdefault(name.removesuffix(SHARED), offers)
    if whole := [
        offer for offer in plan.offers if offer.resource and offer.unit.gpu and not offer.unit.slice
    ]:
        by_name.setdefault(f"{DEFAULT_DOMAIN}gpu", whole)
    return by_name


def _cut_gpu_labels(plan: Plan, values: Labels) -> Labels:
    """Under `mixed`, GPU Feature Discovery also describes and counts the GPUs that are cut, as `gpu`."""
    name = f"{DEFAULT_DOMAIN}gpu"
    gpus = {offer.unit.parent: offer.unit.gpu for offer in plan.offers if offer.resource and offer.unit.slice}
    cut = [Offer(Unit.whole(gpu), None, replicas=0) for gpu in gpus.values() if gpu]
    if not cut:
        return {}
    if f"{name}.count" not in values:
        return {f"{name}.{key}": value for key, value in _common_labels(cut).items()}
    product = str(values.get(f"{name}.product")).removesuffix("-SHARED")
    alike = sum(_offer_labels(offer)["product"] == product for offer in cut)
    return {f"{name}.count": int(str(values[f"{name}.count"])) + alike}


def _alias_labels(plan: Plan) -> Labels:
    """An alias gets no `count` or `product`, so that whoever adds those up counts no GPU twice."""
    values: Labels = {}
    for name, resource in plan.resources.items():
        if not (resource.base and resource.capacity):
            continue
        domain, _, base = resource.base.partition("/")
        if f"{domain}/" != DEFAULT_DOMAIN:
            domain_key = f"{name}.alias-of-domain"
            # The base's name without its domain would point at another resource.
            if max(len(domain), len(domain_key.partition("/")[2])) > _LONGEST:
                continue
            values[domain_key] = domain
        # A selector on `alias-of` must pick only nodes on which every device carries the alias.
        values[f"{name}.partial-alias-of" if resource.carriers else f"{name}.alias-of"] = base
    return values


def _common_labels(offers: list[Offer]) -> Labels:
    """Where the GPUs under one name differ, no value would be true of them all, so that label is left out."""
    first, *others = map(_offer_labels, offers)
    common = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    return common | {"count": len(offers)}


def _offer_labels(offer: Offer) -> Labels:
    unit = offer.unit
    gpu = unit.gpu
    assert gpu
    ending = f"-MIG-{_label_value(unit.profile.replace('+', '.'))}" if unit.slice else ""
    ending += "-SHARED" if offer.replicas > 1 and not offer.renamed else ""
    values: Labels = {
        "product": _label_value(gpu.product, _LONGEST - len(ending)) + ending,
        "memory": unit.memory_mib,
        "replicas": offer.replicas,
        "sharing-strategy": offer.sharing.value,
    }
    if len(gpu.compute) == 2:
        values |= zip(("compute.major", "compute.minor"), gpu.compute, strict=True)
        values["family"] = next(
            (_FAMILIES[first] for first in reversed(_FAMILIES) if gpu.compute >= first), None
        )
    return values | dict(unit.slice.attributes if unit.slice else {})


def _node_labels(plan: Plan, flags: Flags) -> Labels:
    node = plan.node
    if not node.gpus:
        return {}
    modes = {gpu.mode for gpu in node.gpus}
    cliques = {gpu.clique for gpu in node.gpus} - {None}
    return _version_labels(node) | {
        "gpu.machine": node.machine or "unknown",
        "gpu.mode": modes.pop() if len(modes) == 1 else "unknown",
        "gpu.clique": cliques.pop() if len(cliques) == 1 else None,
        "mig.capable": any(gpu.mig is not None for gpu in node.gpus),
        "mig.strategy": flags.mig_strategy,
        # It places the MPS pod, which must stay while an old daemon has clients.
        "mps.capable": bool(plan.mps_daemons) or any(offer.sharing is Sharing.MPS for offer in plan.offers),
    }


def _version_labels(node: Node) -> Labels:
    values: Labels = {"cuda.driver-version.full": node.driver, "cuda.runtime-version.full": node.cuda}
    for prefix, parts, version in (
        ("cuda.driver-version", ("major", "minor", "revision"), node.driver),
        ("cuda.driver", ("major", "minor", "rev"), node.driver),
        ("cuda.runtime-version", ("major", "minor"), node.cuda),
        ("cuda.runtime", ("major", "minor"), node.cuda),
    ):
        numbers = (version or "").split(".")
        values |= {f"{prefix}.{part}": number for part, number in zip(parts, numbers, strict=False)}
    return values
