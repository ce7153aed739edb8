"""Each step of the choice of a model, through the webhook."""

from collections import Counter

import pytest

from tests.controller.webhook.cluster import (
    NAMES,
    TEAM,
    UNSCHEDULABLE,
    Cluster,
    Refused,
    account,
    asks,
    container,
    full,
    model_of,
    new_pod,
)

RESERVED = {"key": "reserved", "effect": "NoSchedule"}


def in_zone(zone):
    return {"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]}


def prefers(zone):
    terms = [{"weight": 10, "preference": in_zone(zone)}]
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}


def requires(zone):
    terms = {"nodeSelectorTerms": [in_zone(zone)]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}


@pytest.mark.parametrize(
    ("pod", "model", "why"),
    [
        (new_pod(), "t4", "added nvidia.com/gpu-t4 beside nvidia.com/gpu"),
        (new_pod(nodeSelector={"zone": "b"}), "a100", "node selector and affinity (zone=b)"),
        (new_pod(affinity=requires("b")), "a100", "node selector and affinity"),
        (new_pod({"gpu": 1, "cpu": 16}), "a100", "has as much cpu as it asks for"),
        (new_pod(affinity=prefers("b")), "a100", "suits its preferred node affinity less"),
        (new_pod(models="gpu-a100, gpu-t4"), "a100", "the quota gpus added"),
        (new_pod(models='["GPU-A100"]'), "a100", "the quota gpus added"),
        (new_pod(models="gpu-t4, gpu-a100", affinity=prefers("b")), "t4", "the quota gpus added"),
        (new_pod(models="gpu-h100, gpu-a100"), "a100", "the quota gpus added"),
    ],
)
def test_pod_gets_the_first_model_that_suits_it_and_is_told_why(cluster, pod, model, why):
    given = cluster.dry(pod)
    assert asks(given) == {"gpu": 1, f"gpu-{model}": 1}
    assert why in account(given)


def test_lasting_taint_keeps_a_pod_off_unless_it_is_tolerated(cluster):
    cluster.node("small", "t4=4", taints=[RESERVED])
    assert "reserved" in account(cluster.dry(new_pod()))
    assert model_of(cluster.dry(new_pod())) == "a100"
    assert model_of(cluster.dry(new_pod(tolerations=[{"key": "reserved", "operator": "Exists"}]))) == "t4"


def test_drained_node_is_passed_over_but_still_reachable(cluster):
    cluster.node("small", "t4=4", {"zone": "a"}, unschedulable=True)
    assert model_of(cluster.dry(new_pod())) == "a100"
    assert model_of(cluster.dry(new_pod(nodeSelector={"zone": "a"}))) == "t4"


def test_pod_gets_a_model_in_its_volumes_zone(cluster):
    affinity = {"required": {"nodeSelectorTerms": [in_zone("b")]}}
    cluster.store("persistentvolumes", {"metadata": {"name": "disk"}, "spec": {"nodeAffinity": affinity}})
    claim = {"metadata": {"namespace": TEAM, "name": "data"}, "spec": {"volumeName": "disk"}}
    cluster.store("persistentvolumeclaims", claim)
    given = cluster.dry(new_pod(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]))
    assert (model_of(given), "can mount its volume data" in account(given)) == ("a100", True)


def test_pod_that_no_model_can_run_is_refused_with_each_reason(cluster):
    with pytest.raises(Refused, match=r"gpu-t4 has 5 of them; the most is 4.*gpu-a100 has 5 of them"):
        cluster.dry(new_pod({"gpu": 5}))
    with pytest.raises(Refused, match=r"assigns nvidia.com/gpu-t4, nvidia.com/gpu-a100, and not .*h100"):
        cluster.dry(new_pod(models="gpu-h100"))


def test_model_of_no_node_comes_last_but_may_be_scaled_from_zero(cluster):
    cluster.quota("gpu-h100=8 gpu-t4=4")
    cluster.fill("small", "t4", 4)
    assert model_of(cluster.dry(new_pod())) == "t4"
    assert model_of(cluster.dry(new_pod({"gpu": 8}))) == "h100"


def test_busy_model_is_passed_over_and_with_nothing_free_the_pod_waits(cluster):
    cluster.fill("small", "t4", 4)
    assert "gpu-t4 has no node with room for it now" in account(cluster.dry(new_pod()))
    assert model_of(cluster.dry(new_pod())) == "a100"
    cluster.fill("large", "a100", 4)
    assert model_of(cluster.dry(new_pod())) == "t4"


def test_card_that_a_pod_with_no_alias_holds_is_not_free(cluster):
    cluster.namespace("others")
    cluster.create(new_pod({"gpu": 4}), "small", "others")
    assert model_of(cluster.dry(new_pod())) == "a100"


def test_burst_counts_the_pods_that_no_watch_has_shown_until_they_turn_out_refused(cluster):
    cluster.quota("gpu-t4=100 gpu-a100=100")
    assert Counter(model_of(cluster.review(new_pod())) for _ in range(8)) == {"t4": 4, "a100": 4}
    cluster.after(4)
    assert [model_of(cluster.review(new_pod())) for _ in range(5)] == ["t4"] * 4 + ["a100"]


def test_pod_counts_once_when_its_watch_shows_it(cluster):
    assert [model_of(cluster.create(new_pod())) for _ in range(5)] == ["t4"] * 4 + ["a100"]


def test_dry_run_takes_no_card(cluster):
    assert {model_of(cluster.dry(new_pod())) for _ in range(6)} == {"t4"}


def test_every_quota_that_counts_the_pod_must_have_room(cluster):
    hard = {"requests.nvidia.com/gpu-t4": "1"}
    cluster.store("resourcequotas", {"metadata": {"namespace": TEAM, "name": "cap"}, "spec": {"hard": hard}})
    assert [model_of(cluster.create(new_pod())) for _ in range(3)] == ["t4", "a100", "a100"]


def test_quota_with_a_scope_assigns_only_to_the_pods_that_it_counts(cluster):
    def scope(name):
        return {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": [name]}]}

    cluster.quota("gpu-t4=4", scopeSelector=scope("low"))
    cluster.quota("gpu-a100=4", name="urgent", scopeSelector=scope("high"))
    assert model_of(cluster.dry(new_pod(priorityClassName="low"))) == "t4"
    assert model_of(cluster.dry(new_pod(priorityClassName="high"))) == "a100"
    assert asks(cluster.dry(new_pod())) == {"gpu": 1}


def test_job_gets_one_model_that_has_room_for_all_its_pods(cluster):
    cluster.fill("small", "t4", 2)
    cluster.job("train", 3)
    assert {model_of(cluster.create(new_pod(owner="Job/train"))) for _ in range(3)} == {"a100"}
    assert model_of(cluster.dry(new_pod(owner="ReplicaSet/web"))) == "t4"


def test_job_keeps_its_model_when_that_has_filled(cluster):
    cluster.job("train", 2)
    assert model_of(cluster.create(new_pod(owner="Job/train"), "small")) == "t4"
    cluster.fill("small", "t4", 3)
    assert model_of(cluster.dry(new_pod(owner="Job/train"))) == "t4"


def test_job_that_must_wait_takes_the_shorter_queue_since_it_gets_no_second_try(cluster):
    cluster.fill("small", "t4", 4)
    cluster.fill("large", "a100", 4)
    cluster.job("train", 1)
    assert model_of(cluster.dry(new_pod(owner="Job/train"))) == "t4"
    cluster.create(new_pod(), status=UNSCHEDULABLE)
    given = cluster.dry(new_pod(owner="Job/train"))
    assert (model_of(given), "more pods wait for it" in account(given)) == ("a100", True)
    assert model_of(cluster.dry(new_pod(owner="Job/train", models="gpu-t4 gpu-a100"))) == "t4"
    assert model_of(cluster.dry(new_pod(owner="ReplicaSet/web"))) == "t4"


def test_jobs_of_one_job_set_share_a_model(cluster):
    labels = {"jobset.sigs.k8s.io/jobset-name": "big"}
    leader = cluster.create(new_pod(owner="Job/leader", labels=labels, nodeSelector={"zone": "b"}))
    assert model_of(leader) == model_of(cluster.dry(new_pod(owner="Job/workers", labels=labels))) == "a100"


def test_pod_of_a_daemon_set_gets_the_model_of_its_node(cluster):
    pinned = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["large"]}]}
    affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [pinned]}}
    assert (
        model_of(cluster.dry(new_pod(owner="DaemonSet/burn", affinity={"nodeAffinity": affinity}))) == "a100"
    )


def test_sidecar_adds_to_the_size_and_an_init_container_does_not(cluster):
    cluster.fill("small", "t4", 2)
    first = container("first", {"gpu": 2})
    given = cluster.dry(new_pod(initContainers=[first]))
    assert (asks(given), asks(given, "initContainers")) == ({"gpu": 1, "gpu-t4": 1}, {"gpu": 2, "gpu-t4": 2})
    assert model_of(cluster.dry(new_pod(initContainers=[first | {"restartPolicy": "Always"}]))) == "a100"


def test_node_with_two_models_counts_each_apart(cluster):
    cluster.node("desk", "rtx3090=1 rtx4090=2")
    cluster.quota("gpu-rtx3090=4 gpu-rtx4090=4")
    assert model_of(cluster.dry(new_pod({"gpu": 2}))) == "rtx4090"
    cluster.fill("desk", "rtx3090", 1)
    assert model_of(cluster.dry(new_pod())) == "rtx4090"


def test_pod_that_names_a_model_keeps_it_and_gets_its_base(cluster):
    pod = new_pod({"gpu-a100": 2}, initContainers=[container("first")])
    given = cluster.dry(pod)
    assert asks(given) == {"gpu": 2, "gpu-a100": 2}
    assert asks(given, "initContainers") == {"gpu": 1, "gpu-a100": 1}


def test_second_review_changes_nothing(cluster):
    given = cluster.review(new_pod(initContainers=[container("setup", {"cpu": 1})]))
    assert cluster.review(given) == given


def test_list_of_models_needs_no_quota(cluster):
    cluster.namespace("open")
    assert cluster.dry(new_pod(), "open") == new_pod()
    assert model_of(cluster.dry(new_pod(models="gpu-a100 gpu-t4"), "open")) == "a100"
    cluster.fill("large", "a100", 4)
    assert model_of(cluster.dry(new_pod(models="gpu-a100 gpu-t4"), "open")) == "t4"
    with pytest.raises(Refused, match="/a100 is no model that this cluster knows"):
        cluster.dry(new_pod(models="a100"), "open")


@pytest.mark.parametrize("base", ["gpu.shared", "mig-1g.5gb"])
def test_alias_of_another_base_serves_pods_that_ask_for_that_base_or_for_a_gpu(base):
    cluster = Cluster()
    cluster.replica(NAMES | {"aliases": [{"name": "nvidia.com/part", "of": f"nvidia.com/{base}"}]})
    cluster.node("cut", {base: 7, "part": 7})
    cluster.quota("part=4", base=base)
    assert asks(cluster.dry(new_pod({base: 1}))) == asks(cluster.dry(new_pod())) == {base: 1, "part": 1}


def test_real_name_replaces_the_stock_one_even_where_a_limit_range_would_put_that_back():
    cluster = Cluster()
    cluster.node("desk", {"rtx4090": 1})
    cluster.quota("rtx4090=1", base=None)
    assert asks(cluster.dry(new_pod())) == {"rtx4090": 1}
    limits = [{"type": "Container", "default": full({"gpu": 1})}]
    cluster.store("limitranges", {"metadata": {"namespace": TEAM, "name": "one"}, "spec": {"limits": limits}})
    assert asks(cluster.dry(new_pod())) == {"gpu": 0, "rtx4090": 1}


def test_default_model_yields_to_a_quota_and_to_a_pod_that_could_not_run_on_it(cluster):
    cluster.replica(NAMES | {"defaultModelLabel": "default"})
    cluster.namespace("open", default="gpu-a100")
    cluster.namespace(TEAM, default="gpu-a100")
    given = cluster.dry(new_pod(), "open")
    assert (model_of(given), given["spec"]["tolerations"][0]["key"]) == ("a100", "nvidia.com/gpu")
    assert asks(cluster.dry(new_pod(nodeSelector={"zone": "a"}), "open")) == {"gpu": 1}
    assert model_of(cluster.dry(new_pod())) == "t4"


def test_switches_that_are_off_change_no_pod(cluster):
    cluster.replica(add_base=False, assign=False, closed_quotas=False)
    for pod in (new_pod(), new_pod({"gpu-t4": 1}), new_pod({"cpu": 1})):
        assert cluster.dry(pod) == pod
