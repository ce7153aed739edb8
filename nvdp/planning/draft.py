"""A plan in the making: each step of plan() narrows the offers and says why."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nvdp.model import Notice, Offer, State


@dataclass
class Draft:
    offers: list[Offer] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def warn(self, text: str) -> None:
        self.notices.append(Notice("warning", text))

    def withhold(self, state: State, reason_for: Callable[[Offer], str | None]) -> None:
        """Hold back each offer that has a reason. The first reason found for an offer stands."""
        for position, offer in enumerate(self.offers):
            if offer.state is State.OFFERED and (reason := reason_for(offer)):
                self.offers[position] = offer._replace(state=state, reason=reason)

    def refuse(self, position: int, error: str) -> None:
        """The config cannot be applied to this offer. In a running daemon that costs this offer alone."""
        self.offers[position] = left_out(self.offers[position], error)
        self.errors.append(error)


def left_out(offer: Offer, reason: str) -> Offer:
    return Offer(offer.unit, None, state=State.LEFT_OUT, reason=reason)
