import pytest

from nvdp.features.switches import DELETE_REJECTED_PODS, EVICT_ON_FAULT
from nvdp.kube.published import PublishedResource
from tests.controller.recovery.cluster import Cluster
from tests.support.api_node import NODE, container, controlled_by, pod


def rejected(name="web", kind="ReplicaSet", asks=None, reason="UnexpectedAdmissionError", **metadata):
    owned = controlled_by(kind) if kind else {}
    return pod(name, asks or container(gpu=1), metadata=owned | metadata, phase="Failed", reason=reason)


@pytest.fixture
def cluster():
    return Cluster(**{NODE: 2}).publish(NODE, resources={"example.com/t4": PublishedResource(2, 2)})


@pytest.mark.parametrize(
    ("candidate", "goes"),
    [
        pytest.param(rejected(), True, id="a Deployment's"),
        pytest.param(rejected(kind="Job"), True, id="counted by its Job"),
        pytest.param(
            rejected(kind="Job", finalizers=["batch.kubernetes.io/job-tracking"]), False, id="not yet"
        ),
        pytest.param(
            rejected(**controlled_by("Job", "batch.volcano.sh/v1alpha1")), False, id="a Volcano Job"
        ),
        pytest.param(rejected(kind=None), False, id="no controller"),
        pytest.param(rejected(kind="Workflow"), False, id="an unknown controller"),
        pytest.param(rejected(kind="DaemonSet"), False, id="a controller that deletes its own"),
        pytest.param(rejected(reason="Evicted"), False, id="failed otherwise"),
        pytest.param(rejected(reason="OutOfnvidia.com/gpu"), True, id="too few GPUs"),
        pytest.param(rejected(reason="OutOfcpu"), False, id="too little of something else"),
        pytest.param(rejected(asks=container()), False, id="no GPU"),
        pytest.param(rejected(asks=container(hostdev=1)), False, id="a network device"),
        pytest.param(
            rejected(asks={"resources": {"limits": {"example.com/t4": "1"}}}), True, id="own domain"
        ),
        pytest.param(
            rejected(asks={"resources": {"limits": {"amd.com/gpu": "1"}}}), False, id="another plugin's"
        ),
    ],
)
def test_only_a_rejected_gpu_pod_that_is_accounted_for_goes(cluster, candidate, goes):
    cluster.replica(DELETE_REJECTED_PODS)
    cluster.store("pods", candidate)
    assert cluster.after(1) == ([] if goes else ["web"])


def test_only_the_leader_deletes_and_only_with_the_switch(cluster):
    cluster.store("pods", rejected())
    cluster.replica(EVICT_ON_FAULT)
    follower = cluster.replica(leads=False)
    assert cluster.after(60) == ["web"]
    follower.election.is_leader = True
    assert cluster.after(1) == []


def test_refusal_is_named_and_tried_again_and_a_lagging_watch_costs_no_second_request(cluster):
    cluster.objects["pods"] = [rejected("a"), rejected("b")]
    cluster.fail(403, only="delete pods")
    client = cluster.replica().client
    assert cluster.after(10) == ["a", "b"]
    assert "set the chart value recovery.deleteRejected=true" in client.problems()[0].message
    cluster.recover()
    cluster.requests.clear()
    cluster.silent = {"pods"}
    cluster.after(60)
    assert (cluster.publish(NODE).after(60), len(cluster.made("delete pods"))) == ([], 2)
