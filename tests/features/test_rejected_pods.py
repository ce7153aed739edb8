import pytest

from nvdp.features.recovery.rejected_pods import RejectedPods
from tests.support.api_node import container, controlled_by, pod
from tests.support.virtual_time import VirtualWorkers


def rejected(name="web", kind="ReplicaSet", asks=None, reason="UnexpectedAdmissionError", **metadata):
    owned = controlled_by(kind) if kind else {}
    return pod(name, asks or container(gpu=1), metadata=owned | metadata, phase="Failed", reason=reason)


def start(node_api, *pods):
    node_api.objects["pods"] = list(pods)
    workers = VirtualWorkers()
    watches = node_api.own_node(workers)
    RejectedPods(watches, workers).follow(frozenset({"example.com/t4"}))
    workers.advance(1)
    return workers, watches


@pytest.mark.parametrize(
    ("candidate", "goes"),
    [
        pytest.param(rejected(), True, id="a Deployment's"),
        pytest.param(rejected(kind="Job"), True, id="counted by its Job"),
        pytest.param(
            rejected(kind="Job", finalizers=["batch.kubernetes.io/job-tracking"]), False, id="not yet"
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
def test_only_a_rejected_gpu_pod_that_is_accounted_for_goes(node_api, candidate, goes):
    start(node_api, candidate)
    assert node_api.pod_names() == ([] if goes else ["web"])
