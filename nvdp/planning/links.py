"""This module finds the best-linked group among the free GPUs, since a pod's GPUs work together.

The best group has the highest sum of links, on the stock plugin's scale. Among equals it is the one that
cuts the fewest strong links to the GPUs that stay free, so that good groups remain for later pods.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations, groupby
from math import comb
from operator import add

from nvdp.model import Unit

Links = tuple[tuple[int, ...], ...]  # between each two GPUs, by their positions

MOST_RANKED = 16  # GPUs, which have 65,536 groups
_MOST_SEARCHED = 13_000  # groups; past it the search is greedy


def links_between(units: Sequence[Unit]) -> Links:
    rows = [unit.gpu.links if unit.gpu else {} for unit in units]
    return tuple(tuple(row.get(other.uuid, 0) for other in units) for row in rows)


def _strength(link: int) -> int:
    """What it costs to cut a link. One strong link outweighs many weak ones."""
    return link**4


class Ranking:
    """Every group of a few GPUs, best linked first, so that a request need only find one that is free.

    A group is a bit mask of positions.
    """

    def __init__(self, links: Links) -> None:
        self._strengths = _sums_within([[_strength(link) for link in row] for row in links])
        score = _sums_within(links).__getitem__
        bits = [1 << position for position in range(len(links))]
        self._tiers_by_size: list[list[Sequence[int]]] = []  # the groups of a tier have one score
        for size in range(len(links) + 1):
            groups = sorted(map(sum, combinations(bits, size)), key=score, reverse=True)
            self._tiers_by_size.append([array("H", tier) for _, tier in groupby(groups, score)])

    def best(self, free: int, held: int, count: int) -> int:
        """The `count` GPUs of `free` to add to `held`. There must be that many."""
        fixed = ~free
        for tier in self._tiers_by_size[held.bit_count() + count]:
            if additions := [group ^ held for group in tier if group & fixed == held]:
                break
        # Each link among the free GPUs is within the addition, within the rest, or cut.
        strengths = self._strengths
        uncut = [strengths[addition] + strengths[free ^ addition] for addition in additions]
        return additions[uncut.index(max(uncut))]


@lru_cache(maxsize=8)
def ranking(links: Links) -> Ranking:
    """Plans come often and links seldom change, so the plans of a node share their rankings."""
    return Ranking(links)


def _sums_within(weights: Sequence[Sequence[int]]) -> Sequence[float]:
    """By bit mask, the sum of the weights between each two of its members."""
    sums = array("d", [0])
    for position, row in enumerate(weights):
        to_newcomer = array("d", [0])
        for weight in row[:position]:
            to_newcomer.extend(map(float(weight).__add__, to_newcomer[:]))
        sums.extend(map(add, sums[:], to_newcomer))
    return sums


def search(free: Sequence[Unit], held: Sequence[Unit], count: int) -> Iterable[int]:
    """The positions of the `count` best of `free`, for a resource that has no ranking."""
    rows = links_between([*free, *held])[: len(free)]
    links = [row[: len(free)] for row in rows]
    to_held = [sum(row[len(free) :]) for row in rows]
    cuts = [sum(map(_strength, row)) for row in links]
    scale = 1 + sum(cuts)  # so that no cut outweighs one point of link
    own = [scale * link - cut for link, cut in zip(to_held, cuts, strict=True)]
    pair = [[scale * link + 2 * _strength(link) for link in row] for row in links]
    return (_exhaustive if comb(len(free), count) <= _MOST_SEARCHED else _greedy)(own, pair, count)


def _exhaustive(own: list[int], pair: list[list[int]], count: int) -> tuple[int, ...]:
    def best(first: int, gains: list[int], wanted: int) -> tuple[int, tuple[int, ...]]:
        """`gains[n]` is what member `first + n` would add to the members chosen so far."""
        if wanted == 1:
            top = max(gains)
            return top, (first + gains.index(top),)
        winner_score = None
        winner: tuple[int, ...] = ()
        for offset in range(len(gains) - wanted + 1):
            member = first + offset
            later = list(map(add, gains[offset + 1 :], pair[member][member + 1 :]))
            score, rest = best(member + 1, later, wanted - 1)
            if winner_score is None or score + gains[offset] > winner_score:
                winner_score = score + gains[offset]
                winner = (member, *rest)
        assert winner_score is not None
        return winner_score, winner

    _, group = best(0, own, count)
    return group


def _greedy(own: list[int], pair: list[list[int]], count: int) -> tuple[int, ...]:
    """Grows a group from each GPU in turn, and takes the best of those."""
    scores: dict[tuple[int, ...], int] = {}
    for first in range(len(own)):
        gains = dict(enumerate(own))
        group: list[int] = []
        score = 0
        while len(group) < count:
            member = max(gains, key=gains.__getitem__) if group else first
            group.append(member)
            score += gains.pop(member)
            gains = {other: gain + pair[member][other] for other, gain in gains.items()}
        scores[tuple(group)] = score
    return max(scores, key=scores.__getitem__)
