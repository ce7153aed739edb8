import pytest

from tests.controller.webhook.cluster import UNSCHEDULABLE, model_of, new_pod


@pytest.fixture
def a100_holder(cluster):
    """Every card is taken, and this pod has the A100s."""
    cluster.fill("small", "t4", 4)
    return cluster.fill("large", "a100", 4)


def waiting(cluster, owner="ReplicaSet/web", status=UNSCHEDULABLE):
    return cluster.create(new_pod(owner=owner), status=status)["metadata"]["name"]


def deleted(cluster):
    return [request.name for request in cluster.made("delete pods")]


@pytest.mark.parametrize("owner", ["ReplicaSet/web", "StatefulSet/web"])
def test_waiting_pod_is_deleted_once_another_model_has_been_free_for_a_while(cluster, a100_holder, owner):
    name = waiting(cluster, owner)
    cluster.after(600)
    cluster.remove("pods", a100_holder)
    cluster.after(4)
    assert deleted(cluster) == []
    cluster.after(5)
    assert deleted(cluster) == [name]
    assert model_of(cluster.dry(new_pod(owner=owner))) == "a100"
    for told in (name, "web"):
        (event,) = cluster.events_on(told)
        assert (event["reason"], "nvidia.com/gpu-a100 is free" in event["message"]) == (
            "GpuModelRetried",
            True,
        )


@pytest.mark.parametrize(
    ("owner", "status"),
    [
        ("Job/train", UNSCHEDULABLE),
        ("DaemonSet/burn", UNSCHEDULABLE),
        (None, UNSCHEDULABLE),
        ("ReplicaSet/web", {"phase": "Pending"}),
        ("ReplicaSet/web", UNSCHEDULABLE | {"nominatedNodeName": "small"}),
    ],
)
def test_other_pods_are_never_deleted(cluster, a100_holder, owner, status):
    waiting(cluster, owner, status)
    cluster.remove("pods", a100_holder)
    cluster.after(600)
    assert deleted(cluster) == []


def test_pod_that_is_bound_behind_the_watchs_back_is_kept(cluster, a100_holder):
    name = waiting(cluster)
    cluster.remove("pods", a100_holder)
    cluster.silent.add("pods")
    cluster.merge("pods", name, {"spec": {"nodeName": "small"}})
    cluster.after(10)
    assert (deleted(cluster), name in cluster.pod_names()) == ([name], True)


def test_no_more_pods_are_deleted_than_cards_are_free(cluster, a100_holder):
    cluster.quota("gpu-t4=8 gpu-a100=8")
    names = [waiting(cluster) for _ in range(4)]
    cluster.remove("pods", a100_holder)
    cluster.fill("large", "a100", 2)
    cluster.after(9)
    assert deleted(cluster) == names[:2]


def test_pod_stays_while_the_free_model_has_no_quota(cluster, a100_holder):
    cluster.quota("gpu-t4=4 gpu-a100=0")
    waiting(cluster)
    cluster.remove("pods", a100_holder)
    cluster.after(600)
    assert deleted(cluster) == []


def test_nothing_is_deleted_while_a_watch_is_down(cluster, a100_holder):
    waiting(cluster)
    cluster.remove("pods", a100_holder)
    cluster.send_to_watches(None, "nodes")
    cluster.after(600)
    assert deleted(cluster) == []


def test_only_the_leader_deletes(cluster, a100_holder):
    cluster.replica()
    name = waiting(cluster)
    cluster.remove("pods", a100_holder)
    cluster.after(60)
    assert deleted(cluster) == [name]
    assert [replica.metric("second_tries_total") for replica in cluster.replicas] == [1, 0]


def test_pod_that_the_scheduler_keeps_off_free_cards_tries_each_model_and_then_rests(cluster):
    """As one does whose affinity to other pods no node meets."""
    tried = []
    for _ in range(120):
        if not cluster.objects["pods"]:
            tried.append(model_of(cluster.find("pods", waiting(cluster))))
        cluster.after(2)
    assert tried == ["t4", "a100"]
