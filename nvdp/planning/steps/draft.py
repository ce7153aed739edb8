"""This module defines the Draft, the unfinished plan that the steps of plan() hand on to each other.

Its methods are the only ways to hold an offer back, and each takes a reason, so no GPU goes missing
in silence.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from nvdp.model import Notice, Offer, State, Unit
from nvdp.support.reasons import Reason


@dataclass
class Draft:
    offers: list[Offer] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    errors: list[Reason] = field(default_factory=list)
    outgoing: frozenset[str] = frozenset()  # GPUs that will not be offered again in their present MIG layout

    def warn(self, reason: Reason) -> None:
        self.notices.append(Notice("warning", reason))

    def withhold(self, state: State, reason_for: Callable[[Offer], Reason | None]) -> None:
        """Hold back each offer that has a reason. The first reason given for an offer stands."""
        for position, offer in enumerate(self.offers):
            if offer.state is State.OFFERED and (reason := reason_for(offer)):
                self.offers[position] = offer._replace(state=state, reason=reason)

    def refuse(self, position: int, error: Reason) -> None:
        """The config cannot be applied to this offer. In a running daemon that costs this offer alone."""
        unit = self.offers[position].unit
        self.offers[position] = left_out(unit, error)
        # The config is not at fault for a layout that it asks to have replaced.
        if unit.parent not in self.outgoing:
            self.errors.append(error)


def left_out(unit: Unit, reason: Reason) -> Offer:
    return Offer(unit, None, state=State.LEFT_OUT, reason=reason)
