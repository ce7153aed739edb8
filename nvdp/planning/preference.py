"""This module chooses which of the free devices a container should get, when the kubelet asks.

Whole GPUs are chosen by their links, and replicas and slices by how much each GPU is used. The kubelet admits
no other pod meanwhile, so a Chooser works out what it can when the plan is made, and makes as few passes over
a request as it can.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heapreplace
from operator import itemgetter

from nvdp.model import Offer, Resource, State, uuid_of
from nvdp.planning import links


class Chooser:
    """Answers for one resource of one plan."""

    def __init__(self, resource: Resource, *, packed: bool = False) -> None:
        self._resource = resource
        self._packed = packed
        self._offered = {offer.unit.uuid: offer for offer in resource.offers if offer.state is State.OFFERED}
        self._parents = {offer.unit.uuid: offer.unit.parent for offer in resource.offers}
        # A request may list thousands of replicas, and a slice is far quicker than a search for "::".
        lengths = set(map(len, self._parents))
        self._uuid_of: Callable[[str], str] = itemgetter(slice(*lengths)) if len(lengths) == 1 else uuid_of
        self._ranking: links.Ranking | None = None
        if len(resource.offers) <= links.MOST_RANKED and all(map(_is_whole, resource.offers)):
            self._ranking = links.ranking(links.links_between([offer.unit for offer in resource.offers]))
        self._bits = {uuid: 1 << position for position, uuid in enumerate(self._parents)}
        self._offered_bits = {uuid: self._bits[uuid] for uuid in self._offered}

    def choose(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Never raises: an error would fail the pod, whereas the kubelet fills up a short answer."""
        chosen = list(dict.fromkeys(required))
        if len(chosen) >= size:
            return chosen
        if chosen:
            taken = set(chosen)
            available = [device_id for device_id in available if device_id not in taken]
        if self._ranking:
            chosen += self._by_ranking(self._ranking, available, chosen, size - len(chosen))
        else:
            chosen += self._by_search_or_load(available, chosen, size - len(chosen))
        if len(chosen) < size:
            # The kubelet's list is older than the plan. Allocate will say what is wrong with these.
            chosen = list(dict.fromkeys([*chosen, *available]))[:size]
        return chosen

    def _by_ranking(
        self, ranking: links.Ranking, available: Sequence[str], required: list[str], count: int
    ) -> list[str]:
        free = 0
        for device_id in available:
            free |= self._offered_bits.get(device_id, 0)
        held = 0
        for device_id in required:
            held |= self._bits.get(device_id, 0)
        group = ranking.best(free, held, count) if count < free.bit_count() else free
        return [uuid for uuid, bit in self._offered_bits.items() if bit & group]

    def _by_search_or_load(self, available: Sequence[str], required: list[str], count: int) -> list[str]:
        free = Counter(map(self._uuid_of, available))
        offers = [offer for uuid, offer in self._offered.items() if uuid in free]
        held = [uuid for uuid in map(uuid_of, required) if uuid in self._parents]
        if not all(map(_is_whole, offers)):
            picks = self._by_load(free, held, count)
        elif count < len(offers):
            held_units = [self._resource.by_uuid[uuid].unit for uuid in held]
            best = links.search([offer.unit for offer in offers], held_units, count)
            picks = [offers[position].unit.uuid for position in best]
        else:
            picks = [offer.unit.uuid for offer in offers]
        return self._first_devices(picks, available)

    def _first_devices(self, picks: list[str], available: Sequence[str]) -> list[str]:
        """A device of each picked unit, in their order. It reads no more of a long list than it must."""
        places: dict[str, list[int]] = {}
        for place, uuid in enumerate(picks):
            places.setdefault(uuid, []).append(place)
        chosen: dict[str, int] = {}
        for device_id in available:
            left = places.get(uuid := self._uuid_of(device_id))
            # Just after an edit, the kubelet may still list replicas that no longer exist.
            if left and device_id not in chosen and self._offered[uuid].has(device_id):
                chosen[device_id] = left.pop(0)
                if len(chosen) == len(picks):
                    break
        return sorted(chosen, key=chosen.__getitem__)

    def _by_load(self, free: Counter[str], held: list[str], count: int) -> list[str]:
        """The unit for each device in turn: the least used, or the most used when packing.

        Slices tie by their GPU's use. After that, the unit of which this container has least comes first.
        """
        step = -1 if self._packed else 1
        gpu_loads = dict.fromkeys(self._parents.values(), 0)
        left: dict[str, int] = {}
        queues: dict[str, list[tuple[int, int, int, str]]] = {}  # of each GPU's units
        for order, (uuid, offer) in enumerate(self._resource.by_uuid.items()):
            gpu = self._parents[uuid]
            left[uuid] = free.get(uuid, 0)
            load = step * (offer.replicas - left[uuid])
            gpu_loads[gpu] += load
            if left[uuid] and uuid in self._offered:
                queues.setdefault(gpu, []).append((load, held.count(uuid), order, uuid))

        def rank(gpu: str) -> tuple[int, int, int, int, str]:
            load, own, order, _ = queues[gpu][0]
            return load, gpu_loads[gpu], own, order, gpu

        for queue in queues.values():
            heapify(queue)
        gpus = sorted(map(rank, queues))
        picks: list[str] = []
        while gpus and len(picks) < count:
            *_, gpu = gpus[0]
            queue = queues[gpu]
            load, own, order, uuid = queue[0]
            picks.append(uuid)
            gpu_loads[gpu] += step
            left[uuid] -= 1
            if left[uuid]:
                heapreplace(queue, (load + step, own + 1, order, uuid))
            else:
                heappop(queue)
            if queue:
                heapreplace(gpus, rank(gpu))
            else:
                heappop(gpus)
        return picks


def _is_whole(offer: Offer) -> bool:
    return offer.replicas == 1 and not offer.unit.slice
