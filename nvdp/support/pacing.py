"""This module spaces out retries and writes, since every node of a fleet runs the same daemon."""

import random
from typing import NamedTuple


class Backoff(NamedTuple):
    first_seconds: float
    longest_seconds: float

    def delay(self, failures: int) -> float:
        """Between half of the ceiling and all of it. The ceiling doubles with each failure in a row."""
        ceiling = min(self.first_seconds * 2.0 ** min(failures - 1, 32), self.longest_seconds)
        return random.uniform(ceiling / 2, ceiling)


class RateLimit:
    """A token bucket: `burst` writes at once, and then one in each interval."""

    def __init__(self, burst: int, interval_seconds: float) -> None:
        self._burst = burst
        self._interval_seconds = interval_seconds
        self._full_at = float("-inf")

    @property
    def allowed_at(self) -> float:
        return self._full_at - (self._burst - 1) * self._interval_seconds

    def spend(self, now: float) -> None:
        self._full_at = max(self._full_at, now) + self._interval_seconds
