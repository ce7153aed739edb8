"""This module refuses more devices than the kubelet can be told of, under one name or under all together.

It only counts, so a refusal costs the same however many devices the config asks for.
"""

from collections import Counter, defaultdict

from nvdp.config.settings import Settings, SharingRule
from nvdp.model import TOKEN_PREFIX, Offer, Unit
from nvdp.planning.steps import aliases
from nvdp.planning.steps.draft import Draft
from nvdp.support.reasons import ReasonType

DEVICE_LIST_TOO_LONG = ReasonType(
    "DeviceListTooLong",
    "{where}: the device list of {resource} would pass the kubelet's limit of 4 MiB; "
    "use at most {most} replicas",
    "The kubelet drops a plugin whose device list is too large for one message. Use fewer replicas.",
)
TOO_MANY_DEVICES = ReasonType(
    "TooManyDevices",
    "{where}: this node would list {total} devices and alias tokens, and the limit is {limit}; {resource} "
    "has the most, with {devices} devices and {tokens} tokens, so use fewer {fewer}",
    "Each alias lists a token for every device that it fits. The kubelet writes all of a node's lists to its "
    "checkpoint for each change and each allocation, so this many take it gigabytes and keep pods from "
    "starting. Use fewer replicas, a larger `memory` for each, or fewer aliases.",
)

_KUBELET_MESSAGE_BYTES = 4 << 20
# A real kubelet still started a pod with about this many, in 36 s and 3 GiB. With twice as many it did not.
_MOST_DEVICES_AND_TOKENS = 2_100_000


def refuse_oversized_lists(draft: Draft, rules: dict[str, SharingRule], settings: Settings) -> None:
    where = {uuid: rule.where for uuid, rule in rules.items()}
    where |= {Unit.channel(domain.channel).uuid: domain.where for domain in settings.domains}
    _limit_each_list(draft, where, settings)
    _limit_all_lists(draft, where, settings)


def _limit_each_list(draft: Draft, where: dict[str, str], settings: Settings) -> None:
    list_bytes: dict[str | None, int] = defaultdict(int)
    for offer in draft.offers:
        list_bytes[offer.resource] += offer.replicas * _entry_bytes(offer, bool(settings.naming.aliases))
    for position, offer in enumerate(draft.offers):
        if offer.replicas > 1 and list_bytes[offer.resource] > _KUBELET_MESSAGE_BYTES:
            most = offer.replicas * _KUBELET_MESSAGE_BYTES // list_bytes[offer.resource]
            error = DEVICE_LIST_TOO_LONG(where=where[offer.unit.uuid], resource=offer.resource, most=most)
            draft.refuse(position, error)


def _entry_bytes(offer: Offer, aliased: bool) -> int:
    """The most that one replica adds to a ListAndWatch message, its own or an alias's."""
    id_bytes = len(offer.device_id(offer.replicas - 1))
    if aliased and offer.unit.gpu:
        id_bytes = max(id_bytes, len(f"{TOKEN_PREFIX}999999"))
    field_headers = 3 * 2
    topology = 2 + 5 * len(offer.unit.numa) if offer.unit.numa else 0
    return field_headers + id_bytes + len("Unhealthy") + topology


def _limit_all_lists(draft: Draft, where: dict[str, str], settings: Settings) -> None:
    """Refuses the largest names until the rest fit, so that a running daemon keeps its other names."""
    devices: Counter[str] = Counter()
    shared: dict[str, list[int]] = defaultdict(list)
    for position, offer in enumerate(draft.offers):
        if offer.resource:
            devices[offer.resource] += offer.replicas
            if offer.replicas > 1:
                shared[offer.resource].append(position)
    # A rule gives a device one alias at most, so a usual node is spared choosing its aliases twice.
    if devices.total() * (1 + len(settings.naming.aliases)) <= _MOST_DEVICES_AND_TOKENS:
        return
    tokens = aliases.tokens_by_base(draft, settings)
    listed = devices + tokens
    excess = listed.total() - _MOST_DEVICES_AND_TOKENS
    if excess <= 0 or not shared:
        return

    by_size = sorted(shared, key=lambda name: -listed[name])
    largest = by_size[0]
    most_shared = max((draft.offers[position] for position in shared[largest]), key=lambda o: o.replicas)
    error = TOO_MANY_DEVICES(
        where=where[most_shared.unit.uuid],
        total=listed.total(),
        limit=_MOST_DEVICES_AND_TOKENS,
        resource=largest,
        devices=devices[largest],
        tokens=tokens[largest],
        fewer="replicas or aliases" if tokens[largest] else "replicas",
    )
    for name in by_size:
        for position in shared[name]:
            draft.refuse(position, error)
        excess -= listed[name]
        if excess <= 0:
            break
