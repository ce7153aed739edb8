"""This module chooses a container's devices on a base that has partial aliases.

The scheduler has counted on a card for every pod that it has bound, so a choice must leave them theirs.
Partial aliases share no device, which makes that a matter of counting.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from nvdp.model import uuid_of
from nvdp.support.reasons import Reason, ReasonType

NO_CARD_FITS = ReasonType(
    "NoCardFits",
    "no free {base} fits this pod: {why}",
    "The kubelet rejects the pod, and its controller replaces it. If the replacement fails too, its "
    "containers ask for models that no card can be at once. They reuse the cards of the init containers.",
)

Choose = Callable[[Sequence[str], Sequence[str], int], list[str]]  # available, required, size


class Need(NamedTuple):
    """The devices that one container takes, beyond those that it reuses from an init container."""

    container: str
    size: int
    aliases: frozenset[str] = frozenset()  # the partial aliases that each of them must carry
    tokens: int = 0  # for this many of them the pod has a token


class NoCardFits(Exception):
    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)


class Cards(NamedTuple):
    """One base, as one call of the kubelet finds it."""

    base: str
    carriers: Mapping[str, frozenset[str]]  # the UUIDs of each partial alias
    free: Sequence[str]
    required: Sequence[str] = ()  # reused from an init container

    def alias_of(self, device_id: str) -> str | None:
        uuid = uuid_of(device_id)
        return next((alias for alias, uuids in self.carriers.items() if uuid in uuids), None)


def match(cards: Cards, need: Need, others: Iterable[Need], choose: Choose) -> list[str]:
    """The new devices for `need`. `choose` picks among devices that are equally good here.

    If the others cannot all be served, this container still is, since the kubelet admits it first.
    """
    free: dict[str | None, list[str]] = {alias: [] for alias in (None, *cards.carriers)}
    for device_id in cards.free:
        free[cards.alias_of(device_id)].append(device_id)
    if len(need.aliases) > 1:
        why = f"the container {need.container} needs cards that are {' and '.join(sorted(need.aliases))}"
        raise NoCardFits(NO_CARD_FITS(base=cards.base, why=why))

    shares: Counter[str | None] = Counter()
    if need.aliases:
        (alias,) = need.aliases
        shares[alias] = min(need.size, len(free[alias]))
    else:
        awaited = Counter(alias for other in others for alias in other.aliases for _ in range(other.size))
        spare = {alias: len(free[alias]) - awaited[alias] for alias in cards.carriers}
        # Cards with no alias come first, and then the model with most to spare, so that a job gets one model.
        rooms = [(None, len(free[None])), *sorted(spare.items(), key=lambda item: -item[1])]
        for kind, room in (*rooms, *((alias, len(free[alias])) for alias in cards.carriers)):
            shares[kind] += max(min(room - shares[kind], need.size - shares.total()), 0)
    if shares.total() < need.size:
        what = next(iter(need.aliases), cards.base)
        why = f"the container {need.container} needs {need.size} of {what}, and {shares.total()} are free"
        raise NoCardFits(NO_CARD_FITS(base=cards.base, why=why))

    chosen = list(cards.required)
    for kind, count in (+shares).items():
        chosen = choose([*chosen, *free[kind]], chosen, len(chosen) + count)
    return [device_id for device_id in chosen if device_id not in cards.required]
