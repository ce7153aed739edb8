"""This module works out a node's GPUs: from the status that nvdp publishes there, or else from its labels.

GPU Feature Discovery and nvdp write the same keys, once for each resource. The former names one model even
where a node has two, so the labels are believed only if they add up to what the node offers.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nvdp.config.name_table import SHARED, STOCK_NAME
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.kube import annotation
from nvdp.kube.objects import ApiNode
from nvdp.kube.published import NodeStatus
from nvdp.support.reasons import Reason, ReasonType

_PRESENCE_LABELS = ("nvidia.com/gpu.present", "feature.node.kubernetes.io/pci-10de.present")
_PRODUCT = re.compile(r"(?P<product>.*?)(-MIG-(?P<profile>.+?))?(-SHARED)?")
_PROFILE = re.compile(r"([0-9]c\.)?[1-8]g\.[0-9]+gb.*")
_MOST_DEVICES = 1024  # far above any node; a label is free text

_PLAN_BY_CAPTURE = "Run `nvdp capture` on such a node, and give the file to `nvdp plan --node`."
NO_GPU_LABELS = ReasonType(
    "NoGpuLabels",
    "no labels describe the GPUs behind {name}",
    "Where nvdp runs already, its chart has `status.enabled` off. Otherwise install GPU Feature Discovery. "
    + _PLAN_BY_CAPTURE,
)
SEVERAL_MODELS = ReasonType(
    "SeveralModels",
    "the labels of {name} name no product, as when several models share that name",
    _PLAN_BY_CAPTURE,
)
LABELS_DISAGREE = ReasonType(
    "LabelsDisagree",
    "the labels account for {labelled} of {name}, and the node has {capacity}: it may have several models, "
    "a lost GPU, or sharing that the labels do not show",
    _PLAN_BY_CAPTURE,
)
SLICES_UNLABELLED = ReasonType(
    "SlicesUnlabelled",
    "its GPUs are in MIG mode, and the labels do not list their slices",
    _PLAN_BY_CAPTURE,
)


class UnknownHardware(Exception):
    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class DeviceGroup(NamedTuple):
    """Equal GPUs, or equal slices, under one name."""

    resource: str
    product: str
    profile: str | None
    devices: int
    memory_mib: int | None
    replicas: int
    mps: bool
    compute: tuple[int, ...]
    mig_capable: bool | None = None  # None: nothing says
    cut_cards: int | None = None  # for slices: on how many cards this product's slices are, if that is known
    card_mib: int | None = None  # for slices: the memory of such a card
    reserved_mib: int | None = None
    numa: tuple[int, ...] = ()
    layouts: tuple[tuple[str, ...], ...] = ()  # for whole cards: the slices of each that is in MIG mode


class Inventory(NamedTuple):
    """Equal for nodes that any config treats alike."""

    groups: tuple[DeviceGroup, ...]
    left_out: int  # the cards that the node's status counts, and that no name stands for
    confirmed: bool  # a plugin offers as many devices as the labels describe

    def cards(self) -> dict[str, int | None]:
        """By product."""
        whole: Counter[str] = Counter()
        for group in self.groups:
            whole[group.product] += 0 if group.profile else group.devices
        cards: dict[str, int | None] = dict(whole)
        for group in self.groups:
            if group.profile:
                cards[group.product] = whole[group.product] + group.cut_cards if group.cut_cards else None
        return cards


def has_gpus(node: ApiNode, names: ResourceNames) -> bool:
    labels = node.metadata.labels
    if f"{STOCK_NAME}.product" in labels or any(labels.get(key) == "true" for key in _PRESENCE_LABELS):
        return True
    return any(names.is_gpu(name) for name in node.status.capacity if "/" in name)


def offered(node: ApiNode, names: ResourceNames) -> dict[str, int]:
    """The capacity of each GPU name, aliases included."""
    capacity = node.status.capacity
    return {name: int(capacity[name]) for name in sorted(capacity) if capacity[name] and names.is_gpu(name)}


def is_channel(name: str, status: NodeStatus | None) -> bool:
    """An IMEX domain is offered beside the GPUs, and has no card behind it."""
    if status and name in status.resources:
        return not (status.resources[name].cards or status.resources[name].base)
    return "imex" in name


def read(node: ApiNode, names: ResourceNames) -> Inventory:
    """Raises UnknownHardware rather than guess."""
    status = annotation.read(node).current
    if status and (inventory := _from_devices(status)):
        return inventory
    return _from_labels(node, status, names)


def _from_devices(status: NodeStatus) -> Inventory | None:
    groups = tuple(
        DeviceGroup(
            resource=kind.resource,
            product=kind.product,
            profile=kind.profile,
            devices=kind.count,
            memory_mib=kind.memory_mib,
            replicas=kind.replicas,
            mps=kind.mps,
            compute=kind.compute,
            mig_capable=kind.mig_capable,
            cut_cards=kind.cut_cards,
            card_mib=kind.card_mib,
            reserved_mib=kind.reserved_mib,
            numa=kind.numa or (),
        )
        for kind in status.devices
    )
    if not _are_plausible(groups):
        return None
    if not any(group.profile for group in groups):  # as under migStrategy none
        groups = tuple(_with_layouts(groups, list(map(_profiles_in, status.mig.values()))))
    cards = sum(count or 0 for count in Inventory(groups, 0, confirmed=True).cards().values())
    return Inventory(groups, left_out=max(sum(status.models.values()) - cards, 0), confirmed=True)


def _profiles_in(layout: str) -> tuple[str, ...]:
    """The status writes a layout as "2 x 1g.5gb + 1 x 3g.20gb"."""
    parts = re.findall(r"\b([1-8]) x (\S+)", layout)[:8]
    return tuple(name for count, name in parts if _PROFILE.fullmatch(name) for _ in range(int(count)))


def _with_layouts(groups: Iterable[DeviceGroup], layouts: list[tuple[str, ...]]) -> Iterator[DeviceGroup]:
    for group in groups:
        count = group.devices if group.mig_capable else 0
        yield group._replace(layouts=tuple(layouts[:count]))
        layouts = layouts[count:]


def _are_plausible(groups: tuple[DeviceGroup, ...]) -> bool:
    """An annotation is free text too."""
    return 0 < sum(group.devices for group in groups) <= _MOST_DEVICES and all(
        group.devices > 0
        and group.replicas > 0
        and 0 <= (group.cut_cards or 0) <= _MOST_DEVICES
        and all(0 <= (size or 0) < 10**9 for size in (group.memory_mib, group.card_mib, group.reserved_mib))
        and _PROFILE.fullmatch(group.profile or "1g.5gb")
        for group in groups
    )


def _from_labels(node: ApiNode, status: NodeStatus | None, names: ResourceNames) -> Inventory:
    labels = node.metadata.labels
    capacity = {
        name: count
        for name, count in offered(node, names).items()
        if not (_is_alias(name, labels, names) or is_channel(name, status))
    }
    if labels.get(f"{STOCK_NAME}.product", "").endswith("-MIG-INVALID"):
        raise UnknownHardware(SLICES_UNLABELLED())
    groups = [_labelled_group(name, labels) for name in capacity or _labelled_names(labels)]
    sliced_products = {group.product for group in groups if group.profile}
    # GPU Feature Discovery gives a GPU in MIG mode no replicas.
    if labels.get(f"{STOCK_NAME}.replicas") == "0" and not sliced_products:
        raise UnknownHardware(SLICES_UNLABELLED())

    if capacity:
        groups = [_confirmed(group, capacity[group.resource], sliced_products, status) for group in groups]
    elif any(not group.profile and group.product in sliced_products for group in groups):
        raise UnknownHardware(SLICES_UNLABELLED())  # only the capacity tells whole cards from cut ones
    whole = sum(group.devices for group in groups if not group.profile)

    # Under migStrategy mixed, the gpu.* labels count every card of the product, cut or whole.
    mig_cards = None
    mig_card_mib = None
    if sliced_products == {labels.get(f"{STOCK_NAME}.product", "").removesuffix("-SHARED")}:
        mig_cards = max((_number(labels, f"{STOCK_NAME}.count") or 0) - whole, 0) or None
        mig_card_mib = _number(labels, f"{STOCK_NAME}.memory")
    elif not sliced_products and _counts_a_card_twice(groups, labels):
        raise UnknownHardware(NO_GPU_LABELS(name=groups[-1].resource))
    if status and len(sliced_products) == 1:
        mig_cards = max(sum(status.models.values()) - whole, 0) or mig_cards
    capable = {"true": True, "false": False}.get(labels.get("nvidia.com/mig.capable", ""))
    # Under migStrategy none, only the MIG manager's labels tell that the cards are cut, and not into what.
    is_all_cut = (
        not sliced_products
        and labels.get("nvidia.com/mig.config.state") == "success"
        and bool(re.fullmatch(r"all-(enabled|balanced|[1-8]g\..*)", labels.get("nvidia.com/mig.config", "")))
    )
    one_product = len({group.product for group in groups}) == 1

    def with_mig(group: DeviceGroup) -> DeviceGroup:
        if group.profile:
            cut_cards = mig_cards if mig_cards and mig_cards <= _MOST_DEVICES else None
            return group._replace(mig_capable=True, cut_cards=cut_cards, card_mib=mig_card_mib)
        # The label is the node's. Among several models, MIG came with the A100 and A30, then with Hopper.
        is_likely = one_product or group.compute == (8, 0) or group.compute >= (9,)
        layouts = ((),) * group.devices if is_all_cut and capable and is_likely else ()
        return group._replace(mig_capable=capable and is_likely, layouts=layouts)

    return Inventory(
        groups=tuple(map(with_mig, groups)),
        left_out=max(sum(status.models.values()) - whole, 0) if status and not sliced_products else 0,
        confirmed=bool(capacity),
    )


def _is_alias(name: str, labels: dict[str, str], names: ResourceNames) -> bool:
    """The node's own labels come first: during a rollout, a name can be an alias on some nodes alone."""
    return f"{name}.alias-of" in labels or (f"{name}.count" not in labels and bool(names.base_of(name)))


def _labelled_names(labels: dict[str, str]) -> list[str]:
    """The names that GPU Feature Discovery describes, for a node on which no plugin runs."""
    keys = sorted(key for key in labels if re.fullmatch(r"nvidia\.com/mig-.*\.count", key))
    slices = [key.removesuffix(".count") for key in keys]
    return slices if slices and labels.get(f"{STOCK_NAME}.replicas") == "0" else [STOCK_NAME, *slices]


def _labelled_group(name: str, labels: dict[str, str]) -> DeviceGroup:
    # GPU Feature Discovery knows nothing of a name that nvdp has given, nor of `.shared`.
    prefixes = (name, name.removesuffix(SHARED), STOCK_NAME)
    prefix = next((prefix for prefix in prefixes if f"{prefix}.count" in labels), name)
    count = _number(labels, f"{prefix}.count")
    if not count or count > _MOST_DEVICES:
        raise UnknownHardware(NO_GPU_LABELS(name=name))
    parts = _PRODUCT.fullmatch(labels.get(f"{prefix}.product", ""))
    if not parts or not parts["product"]:
        raise UnknownHardware(SEVERAL_MODELS(name=name))
    profile = parts["profile"]
    if (profile and not _PROFILE.fullmatch(profile)) or (not profile and "/mig-" in name):
        raise UnknownHardware(SLICES_UNLABELLED())
    compute = (_number(labels, f"{prefix}.compute.{part}") for part in ("major", "minor"))
    return DeviceGroup(
        resource=name,
        product=parts["product"],
        profile=profile and re.sub(r"gb\.?(?=[a-z])", "gb+", profile),  # a label cannot hold the "+"
        devices=count,
        memory_mib=_number(labels, f"{prefix}.memory") or None,
        replicas=_number(labels, f"{prefix}.replicas") or 1,
        mps=labels.get(f"{prefix}.sharing-strategy") == "mps",
        compute=tuple(part for part in compute if part is not None),
    )


def _confirmed(
    group: DeviceGroup, capacity: int, sliced_products: set[str], status: NodeStatus | None
) -> DeviceGroup:
    labelled = group.devices * group.replicas
    published = status.resources.get(group.resource) if status and len(status.models) == 1 else None
    if published and published.cards and not sliced_products and capacity % published.cards == 0:
        return group._replace(devices=published.cards, replicas=capacity // published.cards)
    if capacity == labelled:
        return group
    some_are_cut = not group.profile and group.product in sliced_products
    if some_are_cut and capacity < labelled and capacity % group.replicas == 0:
        return group._replace(devices=capacity // group.replicas)
    raise UnknownHardware(LABELS_DISAGREE(name=group.resource, labelled=labelled, capacity=capacity))


def _counts_a_card_twice(groups: list[DeviceGroup], labels: dict[str, str]) -> bool:
    """Whether several names have each taken the gpu.* labels for their own."""
    borrowed = [
        group for group in groups if group.resource == STOCK_NAME or f"{group.resource}.count" not in labels
    ]
    total = _number(labels, f"{STOCK_NAME}.count") or 0
    return len(borrowed) > 1 and sum(group.devices for group in borrowed) > total


def _number(labels: dict[str, str], key: str) -> int | None:
    text = labels.get(key, "")
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None
