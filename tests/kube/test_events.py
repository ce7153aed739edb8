import pytest

from nvdp.kube.client.events import EventQueue, Target
from nvdp.kube.purpose import Purpose
from tests.support.api_server import refusal
from tests.support.virtual_time import VirtualWorkers

JOB = Target("batch/v1", "Job", "train", "uid-train", "team")


@pytest.fixture
def workers():
    return VirtualWorkers()


@pytest.fixture
def events(node_api, workers):
    api = node_api.client(workers).api(Purpose("publish Events", "status.enabled=true"))
    return EventQueue(api, workers, "controller-1", burst=100, interval_seconds=0.1)


def test_event_on_any_object_lies_in_its_namespace_and_repeats_fold(node_api, workers, events):
    for _ in range(2):
        events.add(JOB, "Moved", "x" * 5000, warning=False)
        events.add(JOB, "Moved", "x" * 5000, warning=False)
        workers.advance()
    (event,) = node_api.objects["events"]
    assert (event["metadata"]["namespace"], event["involvedObject"]["apiVersion"]) == ("team", "batch/v1")
    assert (event["count"], event["type"], len(event["message"])) == (4, "Normal", 1000)
    assert len(node_api.writes()) == 2


def test_noisy_target_spends_its_own_budget_alone(node_api, workers, events):
    for n in range(50):
        events.add(Target.node("noisy"), "GpuFault", f"XID {n}")
    events.add(Target.node("quiet"), "GpuFault", "XID 48")
    workers.advance(1)
    assert (len(node_api.events_on("noisy")), len(node_api.events_on("quiet"))) == (20, 1)
    workers.advance(900)
    assert len(node_api.events_on("noisy")) == 50


def test_event_that_a_policy_refuses_holds_up_no_other(node_api, workers, events):
    create = node_api._create
    node_api._create = lambda request, _: refusal(403) if request.namespace == "team" else create(request, _)
    for n in range(10):
        events.add(JOB._replace(uid=str(n)), "Moved", "refused")
    events.add(Target.node("n"), "GpuFault", "XID 48")
    workers.advance(10)
    assert len(node_api.events_on("n")) == 1
