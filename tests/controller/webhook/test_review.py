"""What the webhook makes of any request, and of NVIDIA_VISIBLE_DEVICES."""

import asyncio
import json
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nvdp.controller.webhook import review
from tests.controller.webhook.cluster import Refused, container, full, new_pod
from tests.fleet.fleets import served_node
from tests.support.configs import named

ALL = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}
VOID = ALL | {"value": "void"}
OTHER = {"name": "HOME", "value": "/"}


@pytest.mark.parametrize(
    ("limits", "fields", "env"),
    [
        ({"gpu": 1}, {"env": [ALL, OTHER]}, [OTHER]),
        ({"gpu": 1}, {"env": [{"name": ALL["name"], "valueFrom": {}}]}, []),
        ({"gpu": 1}, {}, None),
        ({"cpu": 1}, {}, [VOID]),
        ({"cpu": 1}, {"env": [ALL, OTHER, ALL]}, [OTHER, VOID]),
        ({"gpu": 0}, {}, [VOID]),
        ({"imex-a": 1}, {}, [VOID]),
        ({"imex-a": 1, "gpu": 1}, {}, None),
        ({"cpu": 1}, {"env": [ALL], "securityContext": {"privileged": True}}, [ALL]),
    ],
)
def test_under_a_closed_quota_a_container_sees_only_what_it_is_given(cluster, limits, fields, env):
    pod = new_pod(containers=[container(limits=limits, **fields)])
    assert cluster.dry(pod)["spec"]["containers"][0].get("env") == env
    cluster.namespace("open")
    assert cluster.dry(pod, "open") == pod


def test_imex_domain_is_told_from_a_gpu_by_its_node_whatever_their_names(cluster):
    config = named(**{"gpu-imex": "*"}) | {"imex": {"domains": [{"name": "fabric", "channel": 1}]}}
    cluster.store("nodes", served_node("rack", config, "gb200"))
    pod = new_pod(containers=[container(name, {name: 1}) for name in ("fabric", "gpu-imex")])
    assert [each.get("env") for each in cluster.dry(pod)["spec"]["containers"]] == [[VOID], None]


def test_under_a_closed_quota_a_new_debug_container_sees_no_gpu_and_nothing_else_changes(cluster):
    def debugged(namespace):
        update = {"operation": "UPDATE", "subResource": "ephemeralcontainers", "oldObject": old}
        return cluster.review(new_pod(ephemeralContainers=[earlier, plain, own, root]), namespace, **update)

    earlier, plain, own = {"name": "earlier"}, {"name": "plain"}, {"name": "own", "env": [ALL, OTHER]}
    root = {"name": "root", "securityContext": {"privileged": True}}
    old = new_pod(ephemeralContainers=[earlier])
    confined = [earlier, plain | {"env": [VOID]}, own | {"env": [OTHER, VOID]}, root]
    assert debugged("team") == new_pod(ephemeralContainers=confined)
    cluster.namespace("open")
    assert debugged("open") == new_pod(ephemeralContainers=[earlier, plain, own, root])


amounts = st.dictionaries(st.sampled_from(["gpu", "gpu-t4", "gpu-a100", "cpu"]), st.integers(0, 2)).map(full)
resources = st.fixed_dictionaries({}, optional={"limits": amounts, "requests": amounts})
containers = st.lists(
    st.fixed_dictionaries({"name": st.just("c")}, optional={"resources": resources, "env": st.just([ALL])}),
    min_size=1,
    max_size=2,
)
annotations = st.dictionaries(st.sampled_from(["nvdp.local/models", "nvdp.local/given", "a/~b"]), st.text())
pods = st.fixed_dictionaries(
    {
        "metadata": st.fixed_dictionaries({}, optional={"annotations": annotations}),
        "spec": st.fixed_dictionaries(
            {"containers": containers},
            optional={"initContainers": containers, "nodeName": st.just("small"), "tolerations": st.just([])},
        ),
    }
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(pods)
def test_patch_applies_whichever_fields_a_pod_lacks(cluster, pod):
    with suppress(Refused):
        assert len(cluster.dry(pod)["spec"]["containers"]) == len(pod["spec"]["containers"])


@pytest.mark.parametrize("body", [b"", b"{}", b"\xff", b'{"request": []}', b"[" * 100_000])
def test_malformed_request_is_no_review(cluster, body):
    with pytest.raises(ValueError):
        asyncio.run(cluster.replica().answer(body))


@pytest.mark.parametrize(
    "fields", [{"operation": "UPDATE"}, {"subResource": "binding"}, {"resource": {"resource": "nodes"}}]
)
def test_only_a_new_pod_is_changed(cluster, fields):
    assert cluster.review(new_pod(), **fields) == new_pod()


def test_pod_passes_unchanged_when_the_choice_fails(cluster):
    replica = cluster.replica()
    request = {"uid": "1", "operation": "CREATE", "resource": {"resource": "pods"}, "object": new_pod({})}
    with mock.patch.object(review, "answer", side_effect=KeyError):
        answer = asyncio.run(replica.answer(json.dumps({"request": request}).encode()))
    assert json.loads(answer)["response"] == {"uid": "1", "allowed": True}
    assert replica.metric("reviews_total", outcome="failed") == 1


def test_name_that_a_pod_makes_up_is_no_series(cluster):
    replica = cluster.replica()
    cluster.namespace("open")
    for model in ("gpu-madeup", "gpu-t4"):
        cluster.review(new_pod(models=model), "open")
    assert replica.metric("models_given_total", resource="nvidia.com/gpu-t4") == 1
    assert replica.metric("models_given_total", resource="nvidia.com/gpu-madeup") is None
