import pytest

from nvdp.kube.bound_pods import awaited_resources
from nvdp.model import Claim
from tests.support.api_model import bound_pod, container

GPU = "nvidia.com/gpu"
ALIAS = "nvidia.com/gpu-t4"


def pod(*containers, **state):
    inits = [each for each in containers if each.name == "prepare"]
    return bound_pod("job", *containers[len(inits) :], init=inits, namespace="team", **state)


def asks(name, count=1, resource=GPU):
    return container(name, **{resource.removeprefix("nvidia.com/"): count})


init = asks


def listed(container, device, resource=GPU, holder="team/job", uid=""):
    return Claim(resource, device, holder, container, listed=True, pod_uid=uid)


def recorded(container, device, uid="uid-team/job"):
    return Claim(GPU, device, f"the pod with UID {uid}", container, pod_uid=uid)


CASES = {
    "not admitted yet": (pod(asks("main")), [], False),
    "has its device": (pod(asks("main")), [listed("main", "a")], True),
    "has one of two devices": (pod(asks("main", 2)), [listed("main", "a")], False),
    "one of two containers": (pod(asks("main"), asks("other")), [listed("main", "a")], False),
    "asks for another name": (pod(asks("main", resource=ALIAS)), [], True),
    "asks for none": (pod(asks("main", 0)), [], True),
    "has only its token": (pod(asks("main")), [listed("main", "token", ALIAS)], False),
    "same name in another namespace": (pod(asks("main")), [listed("main", "a", holder="other/job")], False),
    "an earlier pod of the same name": (pod(asks("main")), [listed("main", "a", uid="uid-0")], False),
    "an allocation that names no pod": (pod(asks("main")), [Claim(GPU, "a", "a pod being admitted")], False),
    "init container not admitted": (pod(init("prepare")), [], False),
    "init container in the checkpoint": (pod(init("prepare")), [recorded("prepare", "a")], True),
    "init container of another pod": (pod(init("prepare")), [recorded("prepare", "a", "uid-0")], False),
    "only the init container so far": (pod(init("prepare"), asks("main")), [recorded("prepare", "a")], False),
    "init container's device reused": (pod(init("prepare"), asks("main")), [listed("main", "a")], True),
    "init container asks for more": (pod(init("prepare", 2), asks("main")), [listed("main", "a")], False),
    "finished or failed": (pod(asks("main"), phase="Failed"), [], True),
    "being deleted": (pod(asks("main"), deleted_at="now"), [], True),
    "admitted, but the checkpoint is lost": (pod(asks("main"), start_time="now"), [], True),
}


@pytest.mark.parametrize(("bound", "claims", "is_drained"), CASES.values(), ids=CASES)
def test_name_is_drained_once_no_bound_pod_awaits_it(bound, claims, is_drained):
    assert (GPU not in awaited_resources(bound, claims)) == is_drained
