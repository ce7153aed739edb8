"""Which of the free devices a request should get. The kubelet admits no other pod meanwhile."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import comb

from nvdp.model import Offer, Plan, Resource, State, uuid_of

# Enough for any request on 16 GPUs. Past it the search is greedy.
_MOST_GROUPS = 13_000


def prefer(plan: Plan, name: str, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
    """Never raises: an error would fail the pod, whereas the kubelet fills up a short answer."""
    resource = plan.resources.get(name) or Resource(name)
    chosen = list(dict.fromkeys(required))
    taken = set(chosen)
    free: dict[str, list[str]] = defaultdict(list)
    for device_id in dict.fromkeys(available):
        if device_id not in taken:
            free[uuid_of(device_id)].append(device_id)
    offers = [offer for offer in resource.offers if offer.state is State.OFFERED and offer.unit.uuid in free]
    if all(offer.replicas == 1 and not offer.unit.slice for offer in offers):
        held = [resource.by_uuid[uuid] for uuid in map(uuid_of, chosen) if uuid in resource.by_uuid]
        chosen += [free[offer.unit.uuid][0] for offer in _best_linked(offers, held, size - len(chosen))]
    else:
        chosen += _by_load(resource, offers, free, size - len(chosen), packed=plan.delivery.packed)
    if len(chosen) < size:
        taken = set(chosen)
        chosen += [i for ids in free.values() for i in ids if i not in taken][: size - len(chosen)]
    return chosen


def _by_load(
    resource: Resource, offers: list[Offer], free: dict[str, list[str]], count: int, *, packed: bool
) -> list[str]:
    """Least used first, or most used when packing. A slice ties by its parent's use."""
    sign = -1 if packed else 1
    used = {offer.unit.uuid: offer.replicas - len(free.get(offer.unit.uuid, ())) for offer in resource.offers}
    parent_used: Counter[str] = Counter()
    for offer in resource.offers:
        parent_used[offer.unit.parent] += used[offer.unit.uuid]
    queues: dict[str, list[tuple[int, int, int, str]]] = defaultdict(list)
    for order, offer in enumerate(offers):
        heapq.heappush(queues[offer.unit.parent], (sign * used[offer.unit.uuid], 0, order, offer.unit.uuid))

    def rank(parent: str) -> tuple[int, int, int, int, str]:
        load, picked, order, _ = queues[parent][0]
        return load, sign * parent_used[parent], picked, order, parent

    parents = sorted(map(rank, queues))
    chosen: list[str] = []
    while parents and len(chosen) < count:
        parent = heapq.heappop(parents)[-1]
        load, picked, order, uuid = heapq.heappop(queues[parent])
        chosen.append(free[uuid].pop())
        parent_used[parent] += 1
        if free[uuid]:
            heapq.heappush(queues[parent], (load + sign, picked + 1, order, uuid))
        if queues[parent]:
            heapq.heappush(parents, rank(parent))
    return chosen


def _best_linked(offers: list[Offer], held: list[Offer], count: int) -> list[Offer]:
    """The group with the highest sum of links. Among equals, the one that cuts the fewest strong links
    to the GPUs that stay free, so that good groups remain."""
    if count <= 0 or count >= len(offers):
        return offers[: max(count, 0)]
    rows = [offer.unit.gpu.links if offer.unit.gpu else {} for offer in offers]
    links = [[row.get(other.unit.uuid, 0) for other in offers] for row in rows]
    cuts = [[link**4 for link in row] for row in links]
    scale = 1 + sum(map(sum, cuts))  # so that no cut outweighs one point of link
    own = [
        scale * sum(row.get(other.unit.uuid, 0) for other in held) - sum(cut)
        for row, cut in zip(rows, cuts, strict=True)
    ]
    pair = [[scale * link + 2 * link**4 for link in row] for row in links]
    search = _exhaustive if comb(len(offers), count) <= _MOST_GROUPS else _greedy
    return [offers[member] for member in search(own, pair, count)]


def _exhaustive(own: list[int], pair: list[list[int]], count: int) -> tuple[int, ...]:
    def best(first: int, gains: list[int], wanted: int) -> tuple[int, tuple[int, ...]]:
        """`gains[n]` is what member `first + n` would add to the members chosen so far."""
        if wanted == 1:
            top = max(gains)
            return top, (first + gains.index(top),)
        winner: tuple[int, tuple[int, ...]] | None = None
        for n in range(len(gains) - wanted + 1):
            member = first + n
            later = [a + b for a, b in zip(gains[n + 1 :], pair[member][member + 1 :], strict=True)]
            score, rest = best(member + 1, later, wanted - 1)
            if winner is None or score + gains[n] > winner[0]:
                winner = score + gains[n], (member, *rest)
        assert winner
        return winner

    return best(0, own, count)[1]


def _greedy(own: list[int], pair: list[list[int]], count: int) -> tuple[int, ...]:
    def grow(member: int) -> tuple[int, tuple[int, ...]]:
        gains, score, group = dict(enumerate(own)), 0, []
        for _ in range(count):
            group.append(member)
            score += gains.pop(member)
            gains = {other: gain + pair[member][other] for other, gain in gains.items()}
            member = max(gains, key=gains.__getitem__)
        return score, tuple(group)

    return max(map(grow, range(len(own))), key=lambda grown: grown[0])[1]
