"""This module reckons when the kubelet will next update its Node's status, so a withdrawal can avoid that.

An update restores the counts for a moment, and a pod that the scheduler sends then fails if its device is
just going. An update that changes nothing is not written, so on a quiet node the last one that can be seen,
the heartbeat, is up to five minutes old.
"""

from math import sqrt

# By default the kubelet pauses 10 s between updates, plus a jitter that is uniform up to 4%.
_PAUSE_SECONDS = 10.0
_JITTER_SECONDS = 0.4
_MEAN_PERIOD_SECONDS = _PAUSE_SECONDS + _JITTER_SECONDS / 2
_UNWRITTEN_UPDATE_SECONDS = 0.03  # at most; the pause starts when an update ends
_WITHDRAWAL_SECONDS = 0.4  # from the verdict until the kubelet has the new list
_WRITE_SECONDS = 1.0  # a heartbeat is rounded down to a second, and an update takes time to show
_LONGEST_PERIOD_SECONDS = _PAUSE_SECONDS + _JITTER_SECONDS + _WRITE_SECONDS


def seconds_until_clear_of_update(heartbeat_age: float, zero_age: float) -> float:
    """How long a withdrawal must wait so that no update coincides with it.

    While a count is held at 0 every update writes, which makes the heartbeat new and ends the wait. If none
    has come for a whole period, the kubelet is down or has other timings, and waiting gains nothing.
    """
    periods = max(int(heartbeat_age // _MEAN_PERIOD_SECONDS), 1)
    windows = map(_window, (periods, periods + 1))
    end = max((last for first, last in windows if first <= heartbeat_age), default=heartbeat_age)
    return max(min(end - heartbeat_age, _LONGEST_PERIOD_SECONDS - zero_age), 0.0)


def _window(periods: int) -> tuple[float, float]:
    """The heartbeat's ages between which a withdrawal may meet the update that many periods later."""
    expected = periods * _MEAN_PERIOD_SECONDS
    # Jitters are independent, so their sum spreads with the square root. This is 3.5 standard deviations.
    spread = _JITTER_SECONDS * sqrt(periods)
    delay = periods * _UNWRITTEN_UPDATE_SECONDS + _WRITE_SECONDS
    return expected - spread - _WITHDRAWAL_SECONDS, expected + spread + delay
