"""This module says when so many GPUs have failed together that evicting their pods would only do harm.

Such faults have one cause, such as a bad driver, and the pods have nowhere to go. The answer rests on the
Nodes alone, which date each fault, so a controller that has just started gives the same one.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from nvdp.controller.recovery.facts import NodeFacts

_WINDOW_SECONDS = 300


class Outbreak(NamedTuple):
    cards: int
    nodes: int
    fleet_cards: int

    def __str__(self) -> str:
        return (
            f"{self.cards} of the fleet's {self.fleet_cards} GPUs, on {self.nodes} nodes, "
            "have failed within five minutes"
        )


def outbreak(nodes: Mapping[str, NodeFacts], fleet_cards: int) -> Outbreak | None:
    """The largest, among the faults that still last."""
    faults = sorted((card.since, name) for name, facts in nodes.items() for card in facts.broken)
    by_node: Counter[str] = Counter()
    first = 0
    found = []
    for last, (since, name) in enumerate(faults):
        by_node[name] += 1
        while faults[first][0] < since - _WINDOW_SECONDS:
            earliest = faults[first][1]
            by_node[earliest] -= 1
            if not by_node[earliest]:
                del by_node[earliest]
            first += 1
        cards = last - first + 1
        if len(by_node) > 1 and 3 * cards > fleet_cards:
            found.append(Outbreak(cards, len(by_node), fleet_cards))
    return max(found, default=None)
