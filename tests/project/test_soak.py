"""Each of the soak's checks can fail, and holds its peace where it should."""

import pytest

from tests.support.gpu_node import A100, RTX3090, RTX4090
from tools.soak.judge import Holder, Judge, Observation, SeenGpu, SeenPod, Slot
from tools.soak.release import TEAM, TEAM_LIMITS
from tools.soak.top import disagreements

CARDS = (RTX3090, RTX4090, A100)
OLD, NEW, LARGE = (Slot("node", index) for index in range(3))


def holder(pod, slot, **fields):
    return Holder(pod, slot, f"GPU-{slot.index}", **fields)


def seen(at, pods, holders=(), dead=(), **fields):
    gpus = {
        slot: SeenGpu(card, [f"GPU-{slot.index}"], is_dead=slot in dead)
        for slot, card in zip((OLD, NEW, LARGE), CARDS, strict=True)
    }
    return Observation(at, gpus, list(holders), {pod.name: pod for pod in pods}, **fields)


def problems(*observations, judge=None):
    judge = judge or Judge()
    for observation in observations:
        judge.see(observation)
    return [problem for problem, _ in judge.findings]


@pytest.mark.parametrize(
    ("alias", "slot", "expected"),
    [
        ("gpu-rtx4090", OLD, ["on a card that lacks gpu-rtx4090"]),
        ("gpu-rtx4090", NEW, []),
        ("gpu-any", OLD, []),
    ],
)
def test_container_must_be_on_a_card_with_its_alias(alias, slot, expected):
    pod = SeenPod("a", names=frozenset({"gpu", alias}))
    assert problems(seen(0, [pod], [holder("a", slot)])) == expected


def test_namespace_is_held_to_each_limit_by_the_cards_that_it_really_has():
    def team(count, slot, **last):
        pods = [SeenPod(f"p{n}", TEAM) for n in range(count)]
        pods[-1] = pods[-1]._replace(**last)
        judge = Judge()
        judge.deleted_by_soak = {pods[-1].name}
        judge.quotas.append((100, {A100: 1}))
        holders = [holder(pod.name, slot, device_id=f"x::{pod.name}") for pod in pods]
        return problems(seen(200, pods, holders), judge=judge)

    limit = TEAM_LIMITS[A100]
    assert team(limit, LARGE) == []
    assert team(limit + 1, LARGE) == team(limit, LARGE, created_at=150) == [f"over the limit for {A100.name}"]
    assert team(1, OLD) == [f"over the limit for {RTX3090.name}"]
    assert team(limit + 1, LARGE, namespace="default") == team(limit + 1, LARGE, is_leaving=True) == []


def test_only_a_fault_or_a_drain_of_its_own_gpu_excuses_an_eviction():
    pod = SeenPod("a", owner="web")

    def evicted(at, dead=(), drained=None):
        judge = Judge()
        judge.drained_until = drained or {}
        after = seen(at, [pod._replace(is_leaving=True, is_evicted=True)])
        return problems(seen(0, [pod], [holder("a", NEW)], dead), after, judge=judge)

    wrong = ["evicted from a healthy GPU"]
    assert evicted(6) == evicted(6, dead=[OLD]) == evicted(90, dead=[NEW]) == wrong
    assert evicted(6, drained={OLD: 9}) == evicted(12, drained={NEW: 9}) == wrong
    assert evicted(6, dead=[NEW]) == evicted(6, drained={NEW: 9}) == []


def test_pod_that_is_evicted_before_it_starts_is_placed_by_its_booking():
    pod = SeenPod("a", is_leaving=True, is_evicted=True)
    assert problems(seen(0, [pod], dead=[NEW], bookings={"a": NEW})) == []
    assert problems(seen(0, [pod], dead=[NEW], bookings={"a": OLD})) == ["evicted from a healthy GPU"]


def test_controllers_pod_must_leave_a_dead_gpu_within_a_minute():
    def stays(until, outages=frozenset(), **fields):
        pods, holders = [SeenPod("a", owner="web")._replace(**fields)], [holder("a", NEW)]
        first, last = (seen(at, pods, holders, [NEW]) for at in (0, until))
        return problems(first, first._replace(at=30, outages=outages), last)

    assert stays(61) == ["still on a dead GPU"]
    assert stays(59) == stays(61, outages={"node"}) == []
    assert stays(61, has_budget=True) == stays(61, owner=None) == []
    assert "still on a dead GPU" not in stays(61, is_leaving=True)


def test_gpu_is_shared_only_as_distinct_replicas_of_one_name():
    def both(first, **second):
        holders = [holder("a", NEW, device_id=first), holder("b", NEW, **second)]
        return problems(seen(0, [SeenPod("a"), SeenPod("b")], holders))

    assert both("x::0", device_id="x::1") == []
    assert both("x", device_id="x") == both("x::0", device_id="x::0") == ["booked twice"]
    assert both("x::0", device_id="x::1", resource="gpu.shared") == ["booked twice"]


def test_container_keeps_its_device_until_it_ends_or_is_deleted():
    pod, running = SeenPod("a"), holder("a", LARGE, ends_at=20)
    start = seen(0, [pod], [running])
    assert problems(start, seen(5, [pod])) == ["ended early"]
    assert problems(start, seen(19, [pod])) == []
    assert "ended early" not in problems(start, seen(5, [pod._replace(is_leaving=True)]))
    assert problems(seen(0, [pod], [running._replace(uuid="MIG-0")])) == ["repartitioned under a container"]


def test_only_a_rejected_or_waiting_pod_with_an_owner_may_be_deleted():
    def deleted(**fields):
        return problems(seen(0, [SeenPod("a", TEAM, is_leaving=True, **fields)]))

    assert deleted(owner="web") == deleted(owner="web", node="node", is_rejected=True) == []
    assert (
        deleted(owner="web", node="node") == deleted() == deleted(is_rejected=True) == ["deleted by no rule"]
    )


def test_movable_pod_must_not_wait_beside_a_free_card_that_its_quota_has_room_for():
    def waits(until, *others, free=1, **fields):
        pods = [SeenPod("a", TEAM, frozenset({"gpu", "gpu-t4"}), "web"), *others]
        allocatable = {"node": {"gpu": free, "gpu-rtx4090": free}}
        return problems(*(seen(at, pods, allocatable=allocatable, **fields) for at in (0, until)))

    on_the_card = SeenPod("b", names=frozenset({"gpu"}), node="node")
    with_the_quota = SeenPod("b", TEAM, frozenset({"gpu", "gpu-rtx4090"}), node="other")
    assert waits(31) == waits(31, on_the_card, free=2) == ["waited beside a free card"]
    assert waits(29) == waits(31, on_the_card) == waits(31, with_the_quota) == []
    assert waits(31, has_controller=False) == []


def test_top_must_give_each_holder_its_memory_and_nobody_else_any():
    told = holder("a", NEW, uses_cuda=True)

    def found(sick=(), **mib):
        rows = [
            {"pod": pod, "node": "node", "gpus": ["1"], "memoryUsedBytes": n << 20} for pod, n in mib.items()
        ]
        return len(disagreements({"containers": rows, "unanswered": []}, [told], set(sick)))

    assert found(a=told.mib) == found(a=told.mib, b=0) == found([NEW]) == 0
    assert found() == found(a=1) == found(a=told.mib, b=1) == 1
