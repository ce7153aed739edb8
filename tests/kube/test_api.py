from types import SimpleNamespace

import pytest

from nvdp.kube.client import api as api_module
from nvdp.kube.client.api import PODS, ApiFailure, Kind, NotFound
from nvdp.kube.objects import Object
from nvdp.kube.purpose import Purpose
from tests.support.api_node import pod
from tests.support.virtual_time import VirtualWorkers

LEASES = Kind("Lease", "leases", Object, "coordination.k8s.io")


@pytest.fixture
def client(node_api):
    return node_api.client(VirtualWorkers())


@pytest.fixture
def cluster(client):
    return client.api(Purpose("do the job", "job.enabled=true"))


def test_any_kind_is_written_and_an_expected_failure_is_no_problem(cluster, client):
    with pytest.raises(NotFound):
        cluster.get(LEASES, "team", "a", expect=["NotFound"])
    first = cluster.create(LEASES, "team", {"metadata": {"name": "a"}}).metadata
    body = {"metadata": {"name": "a", "resourceVersion": first.resource_version, "labels": {"turn": "1"}}}
    assert cluster.update(LEASES, "team", body).metadata.labels == {"turn": "1"}
    with pytest.raises(ApiFailure) as late:
        cluster.update(LEASES, "team", body, expect=["Conflict"])
    assert (late.value.status, cluster.delete(LEASES, first, if_unchanged=True)) == (409, False)
    assert [cluster.delete(LEASES, first) for _ in range(2)] == [True, False]
    assert (client.problems(), client.error_counts()) == ((), {})


def test_later_pod_of_the_same_name_is_neither_evicted_nor_deleted(node_api, cluster):
    node_api.objects["pods"] = [pod("web")]
    old = cluster.get(PODS, "default", "web")
    node_api.objects["pods"] = [pod("web", metadata={"uid": "new"})]
    assert (cluster.evict(old), cluster.delete(PODS, old.metadata)) == (None, False)
    assert node_api.pod_names() == ["web"]


def test_budget_of_one_pod_does_not_pause_the_eviction_of_another(node_api, cluster, client):
    node_api.objects["pods"] = [pod("a"), pod("b")]
    node_api.budgeted = {"a"}
    refusals = [cluster.evict(each) for each in cluster.list(PODS)]
    assert (refusals, client.problems()) == (["The disruption budget web needs 1 healthy pods", None], ())


def test_name_stays_one_step_of_the_path():
    assert LEASES.path("a/b", "../c?") == "/apis/coordination.k8s.io/v1/namespaces/a%2Fb/leases/..%2Fc%3F"


@pytest.mark.parametrize(("busy_times", "status", "pauses"), [(3, 0, 3), (99, 1, 10)])
def test_command_obeys_retry_after_and_goes_on(node_server, command, monkeypatch, busy_times, status, pauses):
    slept = []

    def sleep(seconds):
        slept.append(seconds)
        if len(slept) == busy_times:
            node_server.recover()

    monkeypatch.setattr(api_module, "time", SimpleNamespace(sleep=sleep))
    node_server.fail(429, only="list pods", retry_after=7)
    seen, _, errors = command("cleanup", "--dry-run")
    assert (seen, slept, "is busy" in errors) == (status, [7] * pauses, bool(status))
    assert len(node_server.made("list nodes")) == 1
