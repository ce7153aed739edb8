import random
from bisect import bisect
from itertools import accumulate
from statistics import median, quantiles

import pytest

from nvdp.features.fence.status_updates import seconds_until_clear_of_update


@pytest.mark.parametrize(
    ("heartbeat_age", "zero_age", "seconds"),
    [
        (-30, 1, 0),
        (2, 1, 0),
        (9.5, 1, 2.13),
        (12, 1, 0),
        (59.5, 1, 0),
        (60, 1, 3.36),
        (280, 1, 0),
        (284, 1, 5.56),
        (284, 11.4, 0),
        (3600, 1, 10.4),
    ],
)
def test_withdrawal_waits_only_while_an_update_may_be_due(heartbeat_age, zero_age, seconds):
    assert seconds_until_clear_of_update(heartbeat_age, zero_age) == pytest.approx(seconds, abs=0.01)


def fence(draw, closed_at, *, is_rounded):
    """In the model's time: how long it takes, and how long after it the kubelet's next update comes."""
    work = draw.uniform(0, 0.03)
    pauses = (10 * draw.uniform(1, 1.04) + work for _ in range(35))
    updates = list(accumulate(pauses, initial=0))
    heartbeat = -draw.random() if is_rounded else 0
    zero_since = closed_at
    now = closed_at + 1
    while True:
        update = updates[bisect(updates, zero_since)]
        if update <= now:
            heartbeat = zero_since = update
            now = update + 1
        elif (wait := seconds_until_clear_of_update(now - heartbeat, now - zero_since)) > 1e-6:
            now += wait
        else:
            return now - closed_at, update - now


@pytest.mark.parametrize("is_rounded", [False, True])
def test_withdrawal_keeps_clear_of_the_status_updates_of_a_quiet_node(is_rounded):
    draw = random.Random(1)
    fences = [fence(draw, draw.uniform(0, 300), is_rounded=is_rounded) for _ in range(10_000)]
    lengths, gaps = zip(*fences, strict=True)
    assert min(gaps) > 0.2
    assert median(lengths) < 2
    assert max(lengths) < 9


def test_fence_is_short_a_minute_after_a_heartbeat():
    draw = random.Random(1)
    lengths = [fence(draw, draw.uniform(55, 65), is_rounded=False)[0] for _ in range(10_000)]
    assert median(lengths) == pytest.approx(1)
    assert quantiles(lengths, n=1000)[-1] < 4
