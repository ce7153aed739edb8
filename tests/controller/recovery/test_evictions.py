import pytest

from nvdp.features.switches import EVICT_ON_FAULT, EVICT_OVER_SHARE
from nvdp.kube.published import ANNOTATION, OverShare, PublishedResource
from tests.controller.recovery.cluster import GPU, Cluster
from tests.support.api_node import container
from tests.support.api_server import DOWN

EVICT = "create pods/eviction"
BRAKE = "nvdp_controller_eviction_brake"


@pytest.fixture
def cluster():
    return Cluster(n1=8, n2=8).run("a", "n1").run("b", "n1")


def test_pod_goes_after_the_grace_and_its_neighbour_stays(cluster):
    metrics = cluster.replica().metrics
    cluster.fault("n1", 1, "b")
    assert (cluster.after(4.9), cluster.after(0.2)) == (["a", "b"], ["a"])
    assert (cluster.told("a"), cluster.told("b")) == ([], [("GpuEvicted", 1)])
    assert cluster.message("b") == "nvdp has evicted this pod. Its GPU 1 has a fault: XID 48"
    assert metrics.get_sample_value("nvdp_controller_evictions_total", {"cause": "fault"}) == 1


def test_pod_stays_until_the_scheduler_has_seen_the_lower_count_of_each_of_its_names(cluster):
    cluster.run("b", "n1", asks=container(gpu=1, t4=1, hostdev=1)).replica(grace=0)
    cluster.merge(
        "nodes", "n1", {"status": {"allocatable": {"nvidia.com/t4": "8", "nvidia.com/hostdev": "9"}}}
    )
    cluster.fault("n1", 1, "b", resources=dict.fromkeys((GPU, "nvidia.com/t4"), PublishedResource(8, 7)))
    assert cluster.after(60) == ["a", "b"]
    cluster.merge("nodes", "n1", {"status": {"allocatable": {"nvidia.com/t4": "7"}}})
    assert (cluster.after(0.9), cluster.after(0.2)) == (["a", "b"], ["a"])


def test_cause_that_ends_within_the_grace_evicts_nobody_and_the_next_starts_anew(cluster):
    cluster.replica()
    for _ in range(3):
        cluster.fault("n1", 1, "b").after(4)
        cluster.heal("n1").after(0.5)
    assert (cluster.after(60), cluster.writes()) == (["a", "b"], [])


@pytest.mark.parametrize(
    "silence",
    [
        lambda cluster: cluster.publish("n1", stopped=True),
        lambda cluster: cluster.merge("nodes", "n1", {"status": {"nodeInfo": {"bootID": "next"}}}),
        lambda cluster: cluster.merge("nodes", "n1", {"status": {"allocatable": {GPU: "0"}}}),
        lambda cluster: cluster.merge(
            "nodes", "n1", {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
        ),
        lambda cluster: cluster.merge("nodes", "n1", {"metadata": {"annotations": {ANNOTATION: "[" * 9999}}}),
        lambda cluster: cluster.remove("nodes", cluster.find("nodes", "n1")),
    ],
    ids=["stopped", "rebooted", "crashed", "cut off", "spoilt", "deleted"],
)
def test_node_that_could_not_say_that_the_cause_has_ended_is_not_believed(cluster, silence):
    cluster.replica()
    cluster.fault("n1", 1, "b").after(3)
    silence(cluster)
    assert cluster.after(60) == ["a", "b"]


def test_node_is_believed_only_about_gpu_pods_that_are_bound_to_it(cluster):
    cluster.run("no-gpu", "n2", asks=container()).replica()
    cluster.fault("n2", 0, "a", "no-gpu", "absent", over_share=(OverShare("uid-b", "main", "0", 1),))
    assert (cluster.after(60), cluster.writes()) == (["a", "b", "no-gpu"], [])


def test_next_pod_of_the_same_name_is_not_taken_for_the_named_one(cluster):
    cluster.replica()
    cluster.fault("n1", 1, "b").after(3)
    assert cluster.run("b", "n1", uid="next").after(60) == ["a", "b"]


def test_budget_holds_back_its_own_pod_alone_and_is_no_failure(cluster):
    client = cluster.replica().client
    cluster.budgeted = {"a"}
    assert cluster.fault("n1", 1, "a", "b").after(66) == ["a"]
    assert (len(cluster.made(EVICT)), client.problems()) == (14, ())
    cluster.budgeted = set()
    assert cluster.after(5) == []
    assert cluster.told("a") == [("GpuEvictionBlocked", 1), ("GpuEvicted", 1)]
    assert "budget web needs 1" in cluster.events_on("a")[0]["message"]


@pytest.mark.parametrize(
    ("spared", "words"),
    [
        ({"kind": None}, "no controller would replace it"),
        ({"kind": "Node"}, "static pod"),
        ({"annotations": {"nvdp.local/evict": "False"}}, "nvdp.local/evict"),
    ],
)
def test_spared_pod_is_told_why_once(cluster, spared, words):
    cluster.run("b", "n1", **spared).replica()
    cluster.fault("n1", 1, "b").after(60)
    assert (cluster.fault("n1", 2).after(60), cluster.told("b")) == (["a", "b"], [("GpuEvictionSkipped", 1)])
    assert words in cluster.message("b")


def test_missing_right_is_named_and_only_delays(cluster):
    client = cluster.replica().client
    cluster.fail(403, only=EVICT)
    assert cluster.fault("n1", 1, "b").after(30) == ["a", "b"]
    assert "create pods/eviction; set the chart value recovery.evict=true" in client.problems()[0].message
    cluster.fail(403, only="create events")
    assert cluster.after(6) == ["a"]


def test_grace_starts_anew_after_the_watches_were_down(cluster):
    parts = cluster.replica()
    cluster.fault("n1", 1, "b").after(3)
    cluster.fail(DOWN)
    cluster.after(60)
    cluster.recover()
    cluster.open_watches(parts)
    assert (cluster.after(4.9), cluster.after(1.2)) == (["a", "b"], ["a"])


def test_new_leader_goes_on_at_once_and_evicts_nobody_twice(cluster):
    old, new = cluster.replica(), cluster.replica(leads=False)
    cluster.remove = lambda _, pod: cluster.merge(
        "pods", pod["metadata"]["name"], {"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}}
    )
    cluster.fault("n1", 0, "a").after(4)
    cluster.fault("n1", 1, "b").after(2)
    old.election.is_leader = False
    cluster.after(20)
    assert [request.name for request in cluster.made(EVICT)] == ["a"]
    new.election.is_leader = True
    cluster.after(1)
    assert [request.name for request in cluster.made(EVICT)] == ["a", "b"]


def test_pod_that_the_watch_still_shows_is_not_evicted_again(cluster):
    cluster.replica()
    cluster.silent = {"pods"}
    cluster.fault("n1", 1, "b").after(10)
    assert (cluster.fault("n1", 2).after(60), len(cluster.made(EVICT))) == (["a"], 1)


@pytest.mark.parametrize(
    ("switch", "left"), [(EVICT_ON_FAULT, "a"), (EVICT_OVER_SHARE, "b")], ids=["fault", "share"]
)
def test_each_switch_evicts_on_its_own_ground_alone(cluster, switch, left):
    cluster.replica(switch)
    cluster.fault("n1", 1, "b", over_share=(OverShare("uid-a", "main", "0", 3814),))
    assert cluster.after(60) == [left]


def test_pod_over_its_share_goes_at_once_however_often_its_workload_does_that(cluster):
    cluster.replica()
    for name in "cdef":
        cluster.run(name, "n1").publish("n1", over_share=(OverShare(f"uid-{name}", "main", "0", 3814),))
        assert cluster.after(1) == ["a", "b"]
    assert "container main uses more than its share of GPU 0, which is 3814 MiB" in cluster.message("f")


def fleet_of_nine():
    cluster = Cluster(n1=4, n2=4, n3=1)
    for node in ("n1", "n2"):
        for index in range(4):
            cluster.run(f"{node}-{index}", node)
    return cluster


def break_cards(cluster, **counts):
    for node, count in counts.items():
        for index in range(count):
            cluster.fault(node, index, f"{node}-{index}")
    return cluster


@pytest.mark.parametrize(
    ("first", "seconds", "second", "left"),
    [
        pytest.param({"n1": 2}, 0, {"n2": 2}, 8, id="over a third on two nodes"),
        pytest.param({"n1": 2}, 0, {"n2": 1}, 5, id="just a third"),
        pytest.param({"n1": 4}, 0, {}, 4, id="all of one node"),
        pytest.param({"n1": 2}, 299, {"n2": 2}, 6, id="within five minutes"),
        pytest.param({"n1": 2}, 302, {"n2": 2}, 4, id="old faults"),
    ],
)
def test_brake_needs_new_faults_on_two_nodes_and_over_a_third_of_the_gpus(first, seconds, second, left):
    cluster = fleet_of_nine()
    cluster.replica()
    break_cards(cluster, **first).after(seconds)
    assert len(break_cards(cluster, **second).after(60)) == left


def test_brake_outlives_every_replica_and_a_daemons_stop_and_lifts_once_fewer_are_faulty():
    cluster = fleet_of_nine()
    first = cluster.replica()
    assert len(break_cards(cluster, n1=3, n2=2).after(3600)) == 8
    assert cluster.told("n2-0") == [("GpuEvictionHeld", 1)]
    assert "5 of the fleet's 9 GPUs, on 2 nodes" in cluster.message("n2-0")

    first.election.is_leader = False
    cluster.publish("n1", stopped=True)
    metrics = cluster.replica().metrics
    assert (len(cluster.after(3600)), metrics.get_sample_value(BRAKE)) == (8, 1)
    assert len(cluster.heal("n1").after(16)) == 6
    assert metrics.get_sample_value(BRAKE) == 0


def test_nodes_that_recover_a_few_seconds_apart_lose_no_pod():
    cluster = fleet_of_nine()
    cluster.replica()
    break_cards(cluster, n1=4, n2=2).after(30)
    cluster.heal("n1").after(10)
    assert len(cluster.heal("n2").after(60)) == 8


def meet_faults(cluster, *ages, owner="bad"):
    """Each pod replaces the one before, and meets a fault at that age. Gives those that stay."""
    for age in ages:
        index = len(cluster.made(EVICT))
        cluster.run(name := f"{owner}-{index}", "n2", owner=owner).after(age)
        cluster.fault("n2", index, name).after(6)
    return [name for name in cluster.pod_names() if name.startswith(owner)]


def test_third_pod_in_a_row_that_meets_a_fault_stays_also_under_a_new_leader(cluster):
    old, new = cluster.replica(), cluster.replica(leads=False)
    assert meet_faults(cluster, 86400, 30) == []
    old.election.is_leader, new.election.is_leader = False, True
    assert meet_faults(cluster, 30) == ["bad-2"]
    assert ("bad-2" in cluster.after(86400), cluster.told("bad-2")) == (True, [("GpuEvictionSkipped", 1)])
    assert "3 pods of ReplicaSet bad in a row" in cluster.message("bad-2")
    assert "the workload may be the cause" in cluster.message("bad-2")


def test_pod_that_ran_for_long_or_has_another_owner_breaks_the_row(cluster):
    cluster.replica()
    assert meet_faults(cluster, 30, 30, 3600, 30) == meet_faults(cluster, 30, owner="other") == []


def test_young_replicas_that_meet_faults_one_after_another_are_no_row(cluster):
    cluster.replica()
    for name in "cd":
        cluster.run(name, "n1")
    for index, name in enumerate("abcd"):
        cluster.after(10)
        cluster.fault("n1", index, name)
    assert cluster.after(10) == []
