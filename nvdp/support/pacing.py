"""This module spaces out retries and writes, since every node of a fleet runs the same daemon."""

import random


class Backoff:
    def __init__(self, first_seconds: float, longest_seconds: float) -> None:
        self._first_seconds = first_seconds
        self._longest_seconds = longest_seconds
        self._ceiling = first_seconds

    def next_delay(self) -> float:
        """Between half of the ceiling and all of it. The ceiling doubles with each call."""
        delay = random.uniform(self._ceiling / 2, self._ceiling)
        self._ceiling = min(2 * self._ceiling, self._longest_seconds)
        return delay

    def delay(self, failures: int) -> float:
        """Between half of the ceiling and all of it. The ceiling doubles with each failure in a row."""
        ceiling = min(self._first_seconds * 2.0 ** min(failures - 1, 32), self._longest_seconds)
        return random.uniform(ceiling / 2, ceiling)

    def reset(self) -> None:
        self._ceiling = self._first_seconds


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
