"""Aliases on a node with two models, in virtual time."""

import random

import pytest

from nvdp.features.steering.steering import Steering
from nvdp.model import Event, Gpu, Node
from tests.support.api_model import bound_pod, container
from tests.support.configs import shared
from tests.support.scheduled import GPU, Scheduled

BY_MODEL = {
    "resources": {"aliases": [{"name": "t4", "patterns": ["*T4"]}, {"name": "l4", "patterns": ["*L4"]}]}
}
PAIR = {"gpu": 2, "t4": 1, "l4": 1}
PATCH = "patch nodes/status"


def node_of(*models):
    return Node(tuple(Gpu(f"GPU-{n}", n, f"Tesla {model}") for n, model in enumerate(models)))


def start(folder, *models, config=(), seed=1):
    node = Scheduled(folder, node_of(*models or ("T4", "L4")), random.Random(seed))
    return node.start(BY_MODEL | dict(config)).step(1)


def asking(model=None, count=1, name="main", **more):
    return container(name, gpu=count, **({model: count} if model else {}), **more)


def pod(name, model=None, count=1):
    return bound_pod(name, asking(model, count))


def test_named_pod_gets_its_card_with_no_wait_and_no_write(tmp_path):
    node = start(tmp_path)
    node.api.requests.clear()
    node.submit(pod("named", "l4")).step(0.2)
    assert (node.models_of("named"), node.offered(), node.api.requests) == (["L4"], PAIR, [])


def test_plain_pod_takes_a_token_until_it_ends(tmp_path):
    node = start(tmp_path).submit(pod("plain")).step(3)
    assert (node.models_of("plain"), node.api.offered()) == (["L4"], {"gpu": 2, "t4": 1})
    assert 1 <= node.seconds["plain"] < 1.3
    assert node.submit(pod("named", "l4")).step(5).pending
    node.end("plain")
    assert node.step(1.5).models_of("named") == ["L4"]


def test_card_with_no_alias_is_taken_first_and_needs_no_wait(tmp_path):
    assert start(tmp_path, "T4", "L4", "V100").submit(pod("plain")).step(0.2).models_of("plain") == ["V100"]


@pytest.mark.parametrize("delay", [0.05, 0.3, 0.45])
def test_named_pod_that_slips_in_behind_a_plain_one_keeps_its_card(tmp_path, delay):
    node = start(tmp_path).submit(pod("plain")).step(delay).submit(pod("named", "l4")).step(3)
    assert (node.models_of("plain"), node.models_of("named"), node.rejected) == (["T4"], ["L4"], {})


def test_one_wait_covers_a_burst(tmp_path):
    node = start(tmp_path, "T4", "T4", "L4", "L4").submit(*(pod(f"p{n}") for n in range(4))).step(3)
    assert (len(node.seconds), node.api.offered()) == (4, {"gpu": 4})
    assert max(node.seconds.values()) < 2


def test_kubelets_update_during_the_wait_offers_no_token_that_no_pod_needs(tmp_path):
    node = start(tmp_path).submit(pod("plain")).step(0.7)
    node.update_node()
    assert node.api.offered() == {"gpu": 2}


def test_fault_is_not_delayed_by_the_wait_and_its_card_is_not_chosen(tmp_path):
    node = start(tmp_path).submit(pod("plain")).step(0.3)
    node.driver.raise_event(Event("GPU-1", 79))
    assert node.step().offered() == {"gpu": 1}
    assert node.step(2).models_of("plain") == ["T4"]


@pytest.mark.parametrize(("status", "least", "most"), [(409, 5, 5.3), (None, 0.8, 2.3)], ids=["busy", "down"])
def test_wait_ends_when_the_node_cannot_be_written(tmp_path, caplog, status, least, most):
    node = start(tmp_path)
    node.api.refusals = {PATCH: status}
    assert least <= node.submit(pod("plain")).step(6).seconds["plain"] <= most
    assert "the pod gets its card anyway" in caplog.text


def test_without_the_watch_free_tokens_go_and_plain_pods_are_served_as_ever(tmp_path):
    node = start(tmp_path, "T4", "T4", "L4").submit(pod("named", "t4")).step(1)
    node.api.break_pod_watch()
    assert node.step(2).offered() == {"gpu": 3, "t4": 2, "l4": 1}
    assert (node.step(4).offered(), node.warning_codes()) == ({"gpu": 3, "t4": 1}, ["PodsUnseen"])
    assert node.submit(pod("plain")).step(1).seconds["plain"] < 0.2
    node.api.watches_pods = True
    node.api.bind(*node.bound.values())
    assert (node.step(1).offered(), node.warning_codes()) == ({"gpu": 3, "t4": 2}, [])


def test_static_pod_counts_as_a_plain_one(tmp_path):
    node = start(tmp_path)
    node.queue.append(pod("static"))
    assert (node.step(4).models_of("static"), node.offered()) == (["L4"], {"gpu": 2, "t4": 1})


def test_card_that_the_kubelet_wrongly_lists_as_available_is_not_chosen(tmp_path):
    node = start(tmp_path, "T4", "T4", "L4").submit(pod("holder", "t4")).step(1)
    node.bind(late := pod("late", "t4"))
    node.kubelet.pods[late.metadata.path] = late
    with pytest.raises(StopIteration) as answer:
        next(node.parts.steering.steer(GPU, ["GPU-0", "GPU-1", "GPU-2"], [], 1))
    assert answer.value.value == ["GPU-1"]


@pytest.mark.parametrize("ends_after", [0, 0.3, 0.9], ids=["before", "early in the wait", "late in it"])
def test_card_that_is_freed_just_before_a_burst_is_promised_to_one_pod_only(tmp_path, ends_after):
    node = start(tmp_path, "T4", "T4", "L4", "L4").submit(pod("old-0", "l4"), pod("old-1", "l4")).step(3)
    node.submit(pod("plain-0"), pod("plain-1"), pod("named-0", "l4"), pod("named-1", "l4"))
    node.step(ends_after).end("old-0")
    node.end("old-1")
    assert (node.step(6).rejected, len(node.bound) >= 3) == ({}, True)


def test_tokens_of_ended_pods_do_not_stand_for_a_card_that_a_plain_pod_has_taken(tmp_path):
    node = start(tmp_path, "T4", "L4").submit(pod("old", "l4"), pod("other", "t4")).step(3)
    node.end("old")
    node.submit(pod("plain"))
    while "plain" not in node.seconds:
        node.step()
    assert "l4" not in node.step().api.offered()


def test_pod_that_ends_during_anothers_wait_does_not_fail_it_under_the_fence(tmp_path):
    node = start(tmp_path, config=shared(gpu=3)).submit(pod("old", "l4")).step(3)
    node.bind(pod("plain"))
    node.step(0.2).edit(BY_MODEL | shared(gpu=2), 0).end("old")
    assert (node.step(4).rejected, node.api.offered()["gpu"]) == ({}, 4)


def test_pod_that_was_gone_before_nvdp_saw_it_keeps_no_token_from_a_bound_pod(tmp_path):
    node = start(tmp_path, "T4", "L4", "L4")
    node.parts.plans.allocate(GPU, [["GPU-2"]])
    node.edit(BY_MODEL, 1).submit(bound_pod("two", asking(name="any"), asking("l4")), pod("named", "t4"))
    assert (node.step(4).rejected, len(node.seconds)) == ({}, 2)


@pytest.mark.parametrize(
    ("refusals", "has_watch", "cause"),
    [
        ({PATCH: None}, False, "no watch"),
        ({PATCH: 403}, False, "no watch"),
        ({PATCH: 403}, True, "cannot write"),
    ],
    ids=["down", "refused", "only the write refused"],
)
def test_node_with_no_api_access_from_the_start_serves_its_real_names_and_says_why(
    tmp_path, refusals, has_watch, cause
):
    node = Scheduled(tmp_path, node_of("T4", "L4"), random.Random(1))
    node.api.refusals, node.api.watches_pods = refusals, has_watch
    assert node.start(BY_MODEL, 0.1).offered()["gpu"] == 2
    assert node.run(8).offered() == {"gpu": 2}
    assert [cause in warning for warning in node.status()["warnings"]] == [True]
    node.update_node()
    node.submit(pod("a"), pod("b")).step(2)
    assert (node.rejected, len(node.seconds), max(node.seconds.values()) < 0.3) == ({}, 2, True)
    node.end("a")
    node.end("b")
    node.api.refusals, node.api.watches_pods = {}, True
    node.api.bind()
    assert (node.run(35).api.offered(), node.warning_codes()) == (PAIR, [])


def test_pod_that_no_card_can_serve_is_rejected_with_the_reason(tmp_path):
    impossible = bound_pod("both", asking("t4"), init=[asking("l4", name="prepare")])
    node = start(tmp_path).submit(impossible).step(1)
    assert "needs cards that are nvidia.com/l4 and nvidia.com/t4" in node.rejected["both"]
    assert node.step(15).api.offered() == PAIR


KINDS = [
    lambda name, model: pod(name),
    pod,
    lambda name, model: pod(name, count=2),
    lambda name, model: bound_pod(name, asking(model), asking(name="other")),
    lambda name, model: bound_pod(name, asking(name="other"), asking(model)),
    lambda name, model: bound_pod(name, asking(model), init=[asking(name="prepare")]),
    lambda name, model: bound_pod(name, container(), init=[asking(name="prepare")]),
    lambda name, model: bound_pod(name, asking(model), init=[asking(name="sidecar", restart="Always")]),
]


def churn(folder, seed):
    """Pods of every kind come and go, among the kubelet's updates, cordons, edits and upgrades."""
    replicas = 1 + seed % 2
    node = start(folder, "T4", "T4", "L4", "L4", config=shared(gpu=replicas), seed=seed)
    chance = node.chance
    for turn in range(240):
        if len(node.pending) < 3 and chance.random() < 0.4:
            node.submit(chance.choice(KINDS)(f"p{turn}", chance.choice(["t4", "l4"])))
        running = [each.metadata.name for each in node.bound.values() if each.status.start_time]
        # A card that is freed during a call cannot be chosen in it, which is a limit that the manual gives.
        if running and not node.queue and chance.random() < 0.4:
            node.end(chance.choice(running))
        if turn % 50 == 49:
            node.update_node()
        if turn == 60:
            node.operator().cordons.cordon("GPU-0", "a fan")
        if turn == 110:
            node.operator().cordons.uncordon("GPU-0")
            node.edit({"resources": {"aliases": ["any", "{model}"]}} | shared(gpu=replicas), seconds=0)
        if turn == 170:
            node.begin_stop()
        if node.reconciler.may_exit:
            node.start({"resources": {"aliases": ["{model}"]}} | shared(gpu=replicas), seconds=0)
        for _ in range(4):
            if not node.reconciler.may_exit:
                node.step()
        assert node.rejected == {}, "a pod failed"
        holders = {(claim.key, claim.holder) for claim in node.kubelet.claims if claim.holder in node.bound}
        assert len(holders) == len(dict(holders)), "booked twice"
        for each in node.bound.values():
            for named in each.spec.all_containers if each.status.start_time else ():
                for model in {"t4", "l4"} & {name.partition("/")[2] for name in named.requests()}:
                    assert node.models_of(each.metadata.name, named.name) == [model.upper()], "a wrong card"
    return node


@pytest.mark.parametrize("seed", range(4))
def test_no_pod_fails_or_gets_a_wrong_card_and_every_token_returns(tmp_path, seed):
    node = churn(tmp_path, seed)
    assert len(node.seconds) >= 15
    node.pending = []
    for each in list(node.step(8).bound.values()):
        node.end(each.metadata.name)
    replicas = 1 + seed % 2
    assert node.step(3).api.offered() == {"gpu": 4 * replicas, "t4": 2 * replicas, "l4": 2 * replicas}


def test_the_churn_catches_a_plugin_that_does_not_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(Steering, "_stop_scheduler", lambda *_: iter(()))
    with pytest.raises(AssertionError, match="a pod failed"):
        [churn(tmp_path / str(seed), seed) for seed in range(4)]
