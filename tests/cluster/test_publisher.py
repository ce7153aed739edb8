import time

import pytest

from nvdp.cluster import publisher as publisher_module
from nvdp.cluster.own_node import OwnNode
from nvdp.cluster.publisher import StatusPublisher
from nvdp.fleet.published import ANNOTATION
from nvdp.model import Claim
from nvdp.reporting.node_report import report_of
from nvdp.reporting.view import View
from tests.cluster.node_api import DOWN, NODE, pod
from tests.cluster.views import GPU, cut, held, report, uuid, whole
from tests.support.configs import named, shared
from tests.support.waiting import eventually, steadily

XID_48 = {uuid(1): "XID 48"}
MIXED = {"flags": {"migStrategy": "mixed"}}


@pytest.fixture
def start(node_api, workers, monkeypatch):
    """Starts a publisher, as a new daemon would, and waits until it has written its first report."""
    monkeypatch.setattr(publisher_module, "_GATHER_SECONDS", 0.02)
    monkeypatch.setattr(publisher_module, "_LASTING_WAIT_SECONDS", 0.3)
    own_nodes = []

    def start(first_report):
        for earlier in own_nodes:
            earlier.stop()
        own_nodes.append(OwnNode(NODE, workers))
        publisher = StatusPublisher(own_nodes[-1], workers)
        publisher.publish(first_report)
        if first_report.present is not None:
            eventually(lambda: bool(node_api.annotation()) and "stopped" not in node_api.annotation())
        return publisher

    yield start
    own_nodes[-1].stop()


def events_on(node_api, name=NODE):
    return lambda: [(event["reason"], event["count"]) for event in node_api.events_on(name)]


def test_status_is_written_once_and_beside_the_kubelets_conditions(node_api, start):
    publisher = start(report())
    assert [c["type"] for c in node_api.node["status"]["conditions"]] == [
        "Ready",
        "GPUsHealthy",
        "GPUConfigInForce",
    ]
    assert node_api.annotation()["resources"] == {GPU: {"capacity": 2, "healthy": 2, "cards": 2}}
    publisher.publish(report(claims=[held(0, "job")]))
    steadily(
        lambda: [request.right for request in node_api.requests], ["get nodes", "patch nodes/status"], 0.3
    )


def test_fault_reaches_the_node_and_the_pods_that_it_hits_and_repeats_fold(node_api, start):
    node_api.pods = [pod("hit"), pod("init-only"), pod("spared"), pod("done", phase="Succeeded")]
    claims = [held(1, "hit", 0), held(1, "done", 1), held(0, "spared", 0)]
    claims.append(Claim(GPU, f"{uuid(1)}::2", "the pod with UID uid-init-only", pod_uid="uid-init-only"))
    well = report(shared(gpu=3), claims=claims)
    faulty = report(shared(gpu=3), claims=claims, faults=XID_48)
    publisher = start(well)
    publisher.publish(faulty)
    eventually(lambda: node_api.condition("GPUsHealthy")["status"], "False")
    for name in (NODE, "hit", "init-only"):
        eventually(events_on(node_api, name), [("GpuFault", 1)])
        (event,) = node_api.events_on(name)
        assert event["type"] == "Warning"
        assert "XID 48" in event["message"]
        assert event["involvedObject"]["uid"] == (NODE if name == NODE else f"uid-{name}")

    # The checkpoint comes to give the UID of a pod that has been told already.
    known = [claims[0]._replace(pod_uid="uid-hit"), *claims[1:]]
    publisher.publish(report(shared(gpu=3), claims=known, faults=XID_48))
    steadily(events_on(node_api, "hit"), [("GpuFault", 1)], 0.2)
    publisher.publish(well)
    publisher.publish(faulty)
    eventually(events_on(node_api), [("GpuFault", 2), ("GpuRecovered", 1)])
    eventually(events_on(node_api, "hit"), [("GpuFault", 2)])
    assert node_api.events_on("spared") == node_api.events_on("done") == []


def test_each_kind_of_change_gets_one_event(node_api, start):
    publisher = start(report(MIXED, gpus=[whole(0), cut(1, 7)]))
    gpus = [whole(0), cut(1, 2)]
    publisher.publish(report(MIXED, gpus=gpus))
    publisher.publish(report(MIXED, gpus=gpus, cordons={uuid(1): "fan rattles"}))
    publisher.publish(report(MIXED, gpus=gpus, problems=["line 3: oops"]))
    publisher.publish(report(MIXED, gpus=gpus))
    reasons = ["MigLayoutChanged", "GpuCordoned", "GpuUncordoned", "GpuConfigRejected", "GpuConfigAccepted"]
    eventually(events_on(node_api), [(reason, 1) for reason in reasons])
    messages = [event["message"] for event in node_api.events_on(NODE)]
    assert messages[0] == "GPU 1: the layout is now 2 x 1g.5gb"
    assert messages[1].startswith("GPU 1:0, 1:1: ")
    assert "fan rattles" in messages[1]
    assert "line 3: oops" in messages[3]


def test_only_a_lasting_wait_gets_an_event_and_none_as_its_pods_end(node_api, start):
    publisher = start(report())
    renamed = named(t4="*T4")
    publisher.publish(report(renamed, claims=[held(0, "brief")]))
    publisher.publish(report(renamed, claims=[held(1, "long", 0), held(1, "short", 1)]))
    eventually(events_on(node_api), [("GpuWaiting", 1)])
    assert "default/long" in node_api.events_on(NODE)[0]["message"]
    publisher.publish(report(renamed, claims=[held(1, "long", 0)]))
    eventually(lambda: node_api.annotation()["withheld"][0]["waitsFor"], ["default/long"])
    steadily(events_on(node_api), [("GpuWaiting", 1)], 0.5)


def test_gpu_that_vanishes_with_the_driver_has_not_recovered(node_api, start):
    publisher = start(report(faults=XID_48))
    publisher.publish(report(gpus=[], view={"driver_problem": "the driver is not loaded"}))
    eventually(lambda: node_api.condition("GPUsHealthy")["reason"], "DriverUnavailable")
    eventually(events_on(node_api), [("GpuFault", 1)])
    steadily(events_on(node_api), [("GpuFault", 1)], 0.2)


def test_restart_repeats_no_event_and_keeps_the_conditions_times(node_api, start):
    node_api.pods = [pod("hit")]
    troubled = report(
        named(t4="*T4"), faults=XID_48, claims=[held(1, "hit"), held(0, "long")], problems=["line 3: oops"]
    )
    publisher = start(troubled)
    eventually(lambda: len(node_api.events), 4)
    publisher.stop(10)
    assert node_api.annotation()["stopped"] is True
    node_api.node["status"]["conditions"][1]["lastTransitionTime"] = "2020-01-01T00:00:00Z"
    node_api.requests.clear()

    publisher = start(report_of(View(), "boot"))
    steadily(node_api.writes, [], 0.2)
    publisher.publish(troubled)
    eventually(lambda: "stopped" in node_api.annotation(), False)
    steadily(lambda: [list(write.body) for write in node_api.writes()], [["metadata"]], 0.5)

    publisher.publish(report(faults={uuid(1): "XID 48, XID 79"}, claims=[held(1, "hit")]))
    eventually(lambda: "XID 79" in node_api.condition("GPUsHealthy")["message"])
    assert node_api.condition("GPUsHealthy")["lastTransitionTime"] == "2020-01-01T00:00:00Z"
    eventually(lambda: len(node_api.events_on("hit")), 2)


def test_repeat_folds_into_an_earlier_daemons_event_and_outlives_its_expiry(node_api, start):
    publisher = start(report(faults=XID_48))
    eventually(events_on(node_api), [("GpuFault", 1)])
    publisher.stop(10)
    publisher = start(report())
    publisher.publish(report(faults=XID_48))
    eventually(events_on(node_api), [("GpuFault", 2), ("GpuRecovered", 1)])
    node_api.events.clear()
    publisher.publish(report())
    eventually(events_on(node_api), [("GpuRecovered", 1)])


def test_storm_of_faults_costs_a_bounded_number_of_writes(node_api, start):
    node_api.pods = [pod(f"p{n}") for n in range(60)]
    claims = [held(1, f"p{n}", n) for n in range(60)]
    publisher = start(report())
    for xid in range(50):
        publisher.publish(report(shared(gpu=60), claims=claims, faults={uuid(1): f"XID {xid}"}))
        time.sleep(0.01)
    eventually(lambda: len(node_api.events) >= 45)
    time.sleep(0.3)
    assert len(node_api.events_on(NODE)) == 20
    assert len(node_api.events) <= 47
    assert len(node_api.made("patch nodes/status")) <= 6
    assert len(node_api.made("list pods")) <= 27


def test_what_happens_in_an_outage_is_published_after_it(node_api, start):
    publisher = start(report())
    node_api.fail(DOWN)
    node_api.requests.clear()
    for _ in range(3):
        publisher.publish(report(faults=XID_48))
        publisher.publish(report())
    publisher.publish(report(problems=["line 3: oops"]))
    eventually(lambda: bool(node_api.made("create events") and node_api.made("patch nodes/status")))
    node_api.recover()
    eventually(events_on(node_api), [("GpuFault", 3), ("GpuRecovered", 3), ("GpuConfigRejected", 1)])
    eventually(lambda: node_api.condition("GPUConfigInForce")["status"], "False")


def test_refused_events_do_not_hold_up_the_conditions(node_api, start):
    node_api.fail(403, only="create events")
    publisher = start(report(cordons={uuid(0): "noisy"}))
    eventually(lambda: bool(node_api.made("create events")))
    publisher.publish(report(faults=XID_48))
    eventually(lambda: node_api.condition("GPUsHealthy")["status"], "False")


def test_pod_in_a_namespace_that_is_ending_does_not_block_the_others(node_api, start):
    node_api.ending_namespaces = {"a-team"}
    node_api.pods = [pod("going", metadata={"namespace": "a-team"}), pod("hit")]
    claims = [held(1, "going", 0)._replace(holder="a-team/going"), held(1, "hit", 1)]
    start(report(shared(gpu=2), claims=claims, faults=XID_48))
    eventually(events_on(node_api, "hit"), [("GpuFault", 1)])


def test_status_that_someone_removed_or_spoilt_comes_back(node_api, start, monkeypatch):
    monkeypatch.setattr(publisher_module, "_REREAD_SECONDS", 0.1)
    start(report())
    written = node_api.annotation()
    node_api.patch_node({"metadata": {"annotations": {ANNOTATION: "[]"}}})
    eventually(node_api.annotation, written)
