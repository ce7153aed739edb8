"""This module foresees what one config would make of one kind of node, without asking the node.

Its status or its labels are turned into hardware for the daemon's own plan(), so a preflight cannot drift
from what the daemon does. Whatever they leave open is either a stated assumption or a refusal to judge.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle
from math import ceil
from typing import NamedTuple

from nvdp.config.selectors import Address, pci_address
from nvdp.config.settings import Settings
from nvdp.fleet.census.node_gpus import SLICES_UNLABELLED, DeviceGroup, Inventory, UnknownHardware
from nvdp.model import Claim, Gpu, MigProfile, Node, Offer, Plan, Slice, Unit
from nvdp.planning.facts import Facts, Holders
from nvdp.planning.mig import geometry
from nvdp.planning.plan import plan
from nvdp.planning.steps import partitioning
from nvdp.support.reasons import Reason, ReasonType

_CHECK_BY_CAPTURE = "To be sure, run `nvdp capture` on such a node, and give the file to `nvdp plan --node`."
PARTITIONING_UNFORESEEABLE = ReasonType(
    "PartitioningUnforeseeable",
    "the config has MIG layouts, and the labels do not say {missing}",
    _CHECK_BY_CAPTURE,
)
MEMORY_UNKNOWN = ReasonType(
    "MemoryUnknown",
    "the config has an alias by minMemory, and nothing says how much memory these GPUs have",
    _CHECK_BY_CAPTURE,
)
ASSUMED_FROM_LABELS_ALONE = ReasonType(
    "AssumedFromLabelsAlone",
    "no plugin offers these GPUs now, so nothing confirms that the labels list them all",
    _CHECK_BY_CAPTURE,
)
ASSUMED_LEFT_OUT = ReasonType(
    "AssumedLeftOut",
    "{cards} of its GPUs are not on offer now, so no label describes them; this assumes that they stay out",
    _CHECK_BY_CAPTURE,
)
ASSUMED_CARDS = ReasonType(
    "AssumedCards",
    "the labels do not say which card has which slices; this spreads them evenly over {cards} of {product}",
    _CHECK_BY_CAPTURE,
)
ASSUMED_USUAL_PROFILES = ReasonType(
    "AssumedUsualProfiles",
    "the labels do not list the MIG profiles of {product}; this assumes the usual ones",
    _CHECK_BY_CAPTURE,
)
ASSUMED_ADDRESSES_ELSEWHERE = ReasonType(
    "AssumedAddressesElsewhere",
    "the config selects {addresses}, which labels do not show; this assumes that they are on other nodes",
    _CHECK_BY_CAPTURE,
)
ASSUMED_ORDER = ReasonType(
    "AssumedOrder",
    "the config selects GPUs by index, and the labels do not give their order; this assumes {order}",
    _CHECK_BY_CAPTURE,
)


class Forecast(NamedTuple):
    plan: Plan  # once the node is idle, and its MIG layouts are in place
    successors: dict[str, set[str]]  # for each present name, the names that its cards would stand behind
    waits: dict[str, bool]  # the names whose holders hold up a hand-over; True if every holder does
    assumptions: list[Reason]


def forecast(inventory: Inventory, settings: Settings) -> Forecast:
    """Raises UnknownHardware if the result would rest on something that the labels do not say."""
    node, groups = _hardware(inventory)
    if any(rule.min_memory_bytes for rule in settings.naming.aliases) and not all(
        group.memory_mib for group in inventory.groups
    ):
        raise UnknownHardware(MEMORY_UNKNOWN())
    if settings.partitions and all(group.mig_capable is None for group in inventory.groups):
        raise UnknownHardware(PARTITIONING_UNFORESEEABLE(missing="whether the GPUs can do MIG"))
    if settings.partitions and any(gpu.mig is not None and not gpu.memory_mib for gpu in node.gpus):
        raise UnknownHardware(PARTITIONING_UNFORESEEABLE(missing="how much memory a whole card has"))
    if (
        settings.flags.mig_strategy != "none"
        and not settings.partitions
        and any(not layout for group in inventory.groups for layout in group.layouts)
    ):
        raise UnknownHardware(SLICES_UNLABELLED())
    future, _ = partitioning.foreseen(settings, node)
    settled = plan(Facts(settings, future))
    return Forecast(
        plan=settled,
        successors=_successors(node, groups, settled),
        waits=_waits(node, groups, settings),
        assumptions=list(dict.fromkeys(_assumptions(inventory, node, settings))),
    )


def _hardware(inventory: Inventory) -> tuple[Node, dict[str, DeviceGroup]]:
    """A node that would get these labels, and the group of each device on offer, by its made-up UUID."""
    gpus: list[Gpu] = []
    groups = {}
    sliced = defaultdict(list)
    for group in inventory.groups:
        if group.profile:
            sliced[group.product].append(group)
            continue
        for layout in (*group.layouts, *[None] * (group.devices - len(group.layouts))):
            index = len(gpus)
            parts = (
                Slice(_made_up_uuid(f"MIG-{index}-{n}"), n, name, n) for n, name in enumerate(layout or ())
            )
            mig = layout is not None if group.mig_capable else None
            gpus.append(_card(index, group, group.memory_mib, mig=mig, slices=tuple(parts)))
            groups[gpus[-1].uuid] = group

    for product, members in sliced.items():
        marketed = re.search(r"([0-9]{1,4})GB", product)
        memory_mib = members[0].card_mib or (int(marketed[1]) * 1024 if marketed else None)
        count = members[0].cut_cards or _fewest_cards(members, _profiles(product, memory_mib))
        slices: dict[int, list[Slice]] = {len(gpus) + offset: [] for offset in range(count)}
        indices = cycle(slices)
        for group in members:
            for _ in range(group.devices):
                index = next(indices)
                position = len(slices[index])
                uuid = _made_up_uuid(f"MIG-{index}-{position}")
                slices[index].append(Slice(uuid, position, group.profile or "", position, group.memory_mib))
                groups[uuid] = group
        gpus += [
            _card(index, members[0], memory_mib, mig=True, slices=tuple(parts))
            for index, parts in slices.items()
        ]
    return Node(tuple(gpus), control_nodes=("/dev/nvidiactl",), nodes_on_host=True), groups


def _made_up_uuid(start: str) -> str:
    """As long as a real one, since the size of the kubelet's device list depends on that."""
    return f"{start}-unknown".ljust(40, "-")


def _card(
    index: int,
    group: DeviceGroup,
    memory_mib: int | None,
    *,
    mig: bool | None,
    slices: tuple[Slice, ...] = (),
) -> Gpu:
    return Gpu(
        uuid=_made_up_uuid(f"GPU-{index}"),
        index=index,
        product=group.product,
        memory_mib=memory_mib,
        reserved_mib=group.reserved_mib,
        compute=group.compute,
        numa=(group.numa[index % len(group.numa)],) if group.numa else (),
        nodes=(f"/dev/nvidia{index}",),
        mig=mig,
        slices=slices,
        profiles=() if mig is None else _profiles(group.product, memory_mib),
    )


def _profiles(product: str, memory_mib: int | None) -> tuple[MigProfile, ...]:
    return geometry.usual_profiles(product, memory_mib) if memory_mib else ()


def _fewest_cards(groups: list[DeviceGroup], profiles: tuple[MigProfile, ...]) -> int:
    most = {profile.name: profile.most for profile in profiles}
    if len(groups) == 1 and groups[0].profile in most:
        return ceil(groups[0].devices / most[groups[0].profile])
    per_card = max((profile.slices for profile in profiles), default=7)
    # A profile's name starts with its compute slices, as in 3g.20gb and 1c.3g.20gb.
    return ceil(sum(int((group.profile or "1")[0]) * group.devices for group in groups) / per_card)


def _successors(node: Node, groups: dict[str, DeviceGroup], settled: Plan) -> dict[str, set[str]]:
    successors: dict[str, set[str]] = defaultdict(set)
    by_uuid = {offer.unit.uuid: offer for offer in settled.offers}
    for unit in node.units():
        if unit.uuid in groups:
            kept = by_uuid.get(unit.uuid)
            recut = (offer for offer in settled.offers if offer.unit.parent == unit.parent)
            offers = [kept] if kept and kept.resource else recut
            successors[groups[unit.uuid].resource] |= {offer.resource for offer in offers if offer.resource}
    return successors


def _waits(node: Node, groups: dict[str, DeviceGroup], settings: Settings) -> dict[str, bool]:
    """The API server does not say which device a pod has, so the first and the last replica are tried."""
    outcomes = defaultdict(list)
    for is_last in (False, True):
        claims = tuple(
            _claim(unit, groups[unit.uuid], is_last=is_last) for unit in node.units() if unit.uuid in groups
        )
        outdated = set(plan(Facts(settings, node, holders=Holders(claims))).old_claims)
        for claim in claims:
            outcomes[claim.resource].append(claim in outdated)
    return {name: all(results) for name, results in outcomes.items() if any(results)}


def _claim(unit: Unit, group: DeviceGroup, *, is_last: bool) -> Claim:
    device_id = Offer(unit, group.resource, group.replicas).device_id(group.replicas - 1 if is_last else 0)
    return Claim(group.resource, device_id, holder="a pod", listed=True, mps=group.mps)


def _assumptions(inventory: Inventory, node: Node, settings: Settings) -> Iterator[Reason]:
    if not inventory.confirmed:
        yield ASSUMED_FROM_LABELS_ALONE()
    if inventory.left_out:
        yield ASSUMED_LEFT_OUT(cards=inventory.left_out)
    addresses = set(_addresses(settings))
    indices = {text for text in addresses if re.fullmatch(r"[0-9]+(:[0-9]+)?", text)}
    if addresses - indices:
        yield ASSUMED_ADDRESSES_ELSEWHERE(addresses=sorted(addresses - indices))
    if indices and len(inventory.groups) > 1:
        order = dict.fromkeys(gpu.product + (" in MIG mode" if gpu.mig else "") for gpu in node.gpus)
        yield ASSUMED_ORDER(order=list(order))
    cut = [gpu for gpu in node.gpus if gpu.mig]
    is_certain = all(group.cut_cards == 1 for group in inventory.groups if group.profile)
    if cut and not is_certain and (indices or settings.partitions or _needs_equal_slices(cut, settings)):
        yield ASSUMED_CARDS(cards=len(cut), product=cut[0].product)
    for gpu in node.gpus:
        if gpu.profiles and (rule := partitioning.rule_for(gpu, settings)) and rule.layout.mig:
            yield ASSUMED_USUAL_PROFILES(product=gpu.product)


def _needs_equal_slices(gpus: list[Gpu], settings: Settings) -> bool:
    profiles = {part.profile for gpu in gpus for part in gpu.slices}
    return settings.flags.mig_strategy == "single" and len(profiles) > 1


def _addresses(settings: Settings) -> Iterator[str]:
    naming = settings.naming
    yield from (selector.text for selector in naming.ignore if isinstance(selector, Address))
    for devices in [rule.devices for rule in naming.gpus + naming.mig] + [
        r.devices for r in settings.sharing
    ]:
        if isinstance(devices, tuple):
            yield from (address.text for address in devices)
    for rule in settings.partitions:
        if re.fullmatch(r"(?i)[0-9]+|gpu-[-0-9a-f]+", rule.key) or pci_address(rule.key):
            yield rule.key
