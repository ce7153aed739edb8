"""This module counts and times the kubelet's calls, because prometheus_client would slow admission down."""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field

BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 1.0)


@dataclass
class Tally:
    codes: Counter[str] = field(default_factory=Counter)
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0.0


class Calls:
    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str], Tally] = {}
        self._lock = threading.Lock()

    def record(self, resource: str, method: str, code: str, seconds: float) -> None:
        with self._lock:
            if (tally := self._tallies.get((resource, method))) is None:
                tally = Tally()
                self._tallies[resource, method] = tally
            tally.codes[code] += 1
            tally.buckets[bisect_left(BUCKETS, seconds)] += 1
            tally.seconds += seconds

    def keep(self, resources: Collection[str]) -> None:
        with self._lock:
            self._tallies = {key: tally for key, tally in self._tallies.items() if key[0] in resources}

    def tallies(self) -> dict[tuple[str, str], Tally]:
        with self._lock:
            return deepcopy(self._tallies)
