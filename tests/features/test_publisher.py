import time

import pytest

from nvdp.features.status.node_report import report_of
from nvdp.features.status.publisher import StatusPublisher
from nvdp.fleet.top.node_use import OverShare, PodWarning, UseReport
from nvdp.kube.client.failures import ApiFailure, Status
from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.published import ANNOTATION
from nvdp.model import Claim
from nvdp.planning.facts import Holders
from nvdp.reporting.view import View
from nvdp.support.reasons import Reason
from tests.features.views import GPU, cut, failing, held, report, uuid, whole
from tests.support.api_node import NODE, pod
from tests.support.api_server import DOWN
from tests.support.configs import named, shared
from tests.support.virtual_time import VirtualWorkers

XID_48 = {uuid(1): "XID 48"}
MIXED = {"flags": {"migStrategy": "mixed"}}


class Publishing:
    """A publisher as a new daemon would have it, in virtual time."""

    def __init__(self, node_api):
        self.workers = VirtualWorkers()
        self._publisher = StatusPublisher(node_api.own_node(self.workers), self.workers)

    def publish(self, report, seconds=1.0):
        self._publisher.publish(report)
        return self.wait(seconds)

    def wait(self, seconds):
        self.workers.advance(seconds)
        assert self.workers.failures() == []
        return self

    def stop(self):
        self._publisher.stop(0)
        self.wait(0)


def start(node_api, first_report):
    return Publishing(node_api).publish(first_report)


def events_on(node_api, name=NODE):
    return [(event["reason"], event["count"]) for event in node_api.events_on(name)]


def test_status_is_written_once_and_beside_the_kubelets_conditions(node_api):
    publisher = start(node_api, report())
    assert [c["type"] for c in node_api.node["status"]["conditions"]] == [
        "Ready",
        "GPUsHealthy",
        "GPUConfigInForce",
    ]
    assert node_api.annotation()["resources"] == {GPU: {"capacity": 2, "healthy": 2, "cards": 2}}
    publisher.publish(report(claims=[held(0, "job")]))
    publisher.wait(5)
    assert [request.right for request in node_api.requests] == ["get nodes", "patch nodes/status"]


def test_fault_reaches_the_node_and_the_pods_that_it_hits_and_repeats_fold(node_api):
    node_api.objects["pods"] = [pod("hit"), pod("init-only"), pod("spared"), pod("done", phase="Succeeded")]
    claims = [held(1, "hit", 0), held(1, "done", 1), held(0, "spared", 0)]
    claims.append(Claim(GPU, f"{uuid(1)}::2", "the pod with UID uid-init-only", pod_uid="uid-init-only"))
    well = report(shared(gpu=3), claims=claims)
    faulty = report(shared(gpu=3), claims=claims, faults=XID_48)
    publisher = start(node_api, well)
    publisher.publish(faulty)
    assert node_api.condition("GPUsHealthy")["status"] == "False"
    for name in (NODE, "hit", "init-only"):
        assert events_on(node_api, name) == [("GpuFault", 1)]
        (event,) = node_api.events_on(name)
        assert event["type"] == "Warning"
        assert "XID 48" in event["message"]
        assert event["involvedObject"]["uid"] == (NODE if name == NODE else f"uid-{name}")

    # The checkpoint comes to give the UID of a pod that has been told already.
    known = [claims[0]._replace(pod_uid="uid-hit"), *claims[1:]]
    publisher.publish(report(shared(gpu=3), claims=known, faults=XID_48))
    publisher.wait(5)
    assert events_on(node_api, "hit") == [("GpuFault", 1)]
    publisher.publish(well)
    publisher.publish(faulty)
    assert events_on(node_api) == [("GpuFault", 2), ("GpuRecovered", 1)]
    assert events_on(node_api, "hit") == [("GpuFault", 2)]
    assert node_api.events_on("spared") == node_api.events_on("done") == []


def test_each_kind_of_change_gets_one_event(node_api):
    publisher = start(node_api, report(MIXED, gpus=[whole(0), cut(1, 7)]))
    gpus = [whole(0), cut(1, 2)]
    publisher.publish(report(MIXED, gpus=gpus))
    publisher.publish(report(MIXED, gpus=gpus, cordons={uuid(1): "fan rattles"}))
    publisher.publish(report(MIXED, gpus=gpus, problems=["line 3: oops"]))
    publisher.publish(report(MIXED, gpus=gpus))
    reasons = ["MigLayoutChanged", "GpuCordoned", "GpuUncordoned", "GpuConfigRejected", "GpuConfigAccepted"]
    assert events_on(node_api) == [(reason, 1) for reason in reasons]
    messages = [event["message"] for event in node_api.events_on(NODE)]
    assert messages[0] == "GPU 1: the layout is now 2 x 1g.5gb"
    assert messages[1].startswith("GPU 1:0, 1:1: ")
    assert "fan rattles" in messages[1]
    assert "line 3: oops" in messages[3]


def test_only_a_lasting_wait_gets_an_event_and_none_as_its_pods_end(node_api):
    publisher = start(node_api, report())
    renamed = named(t4="*T4")
    publisher.publish(report(renamed, claims=[held(0, "brief")]))
    publisher.publish(report(renamed, claims=[held(1, "long", 0), held(1, "short", 1)]), 4)
    assert events_on(node_api) == [("GpuWaiting", 1)]
    assert "default/long" in node_api.events_on(NODE)[0]["message"]
    publisher.publish(report(renamed, claims=[held(1, "long", 0)]))
    assert node_api.annotation()["withheld"][0]["waitsFor"] == ["default/long"]
    publisher.wait(5)
    assert events_on(node_api) == [("GpuWaiting", 1)]


def test_gpu_that_vanishes_with_the_driver_has_not_recovered(node_api):
    publisher = start(node_api, report(faults=XID_48))
    publisher.publish(report(gpus=[], view={"driver_problem": "the driver is not loaded"}))
    assert node_api.condition("GPUsHealthy")["reason"] == "DriverUnavailable"
    assert events_on(node_api) == [("GpuFault", 1)]
    publisher.wait(5)
    assert events_on(node_api) == [("GpuFault", 1)]


def test_restart_repeats_no_event_and_keeps_the_conditions_times(node_api):
    node_api.objects["pods"] = [pod("hit")]
    troubled = report(
        named(t4="*T4"), faults=XID_48, claims=[held(1, "hit"), held(0, "long")], problems=["line 3: oops"]
    )
    publisher = start(node_api, troubled).wait(3)
    assert len(node_api.objects["events"]) == 4
    publisher.stop()
    assert node_api.annotation()["stopped"] is True
    node_api.node["status"]["conditions"][1]["lastTransitionTime"] = "2020-01-01T00:00:00Z"
    node_api.requests.clear()

    publisher = start(node_api, report_of(View(), "boot"))
    publisher.wait(5)
    assert node_api.writes() == []
    publisher.publish(troubled)
    assert "stopped" not in node_api.annotation()
    publisher.wait(5)
    assert [list(write.body) for write in node_api.writes()] == [["metadata"]]

    publisher.publish(report(faults={uuid(1): "XID 48, XID 79"}, claims=[held(1, "hit")]))
    assert "XID 79" in node_api.condition("GPUsHealthy")["message"]
    assert node_api.condition("GPUsHealthy")["lastTransitionTime"] == "2020-01-01T00:00:00Z"
    assert len(node_api.events_on("hit")) == 2


def test_repeat_folds_into_an_earlier_daemons_event_and_outlives_its_expiry(node_api):
    publisher = start(node_api, report(faults=XID_48))
    assert events_on(node_api) == [("GpuFault", 1)]
    publisher.stop()
    publisher = start(node_api, report())
    publisher.publish(report(faults=XID_48))
    assert events_on(node_api) == [("GpuFault", 2), ("GpuRecovered", 1)]
    node_api.objects["events"].clear()
    publisher.publish(report())
    assert events_on(node_api) == [("GpuRecovered", 1)]


def test_storm_of_faults_costs_a_bounded_number_of_writes(node_api):
    node_api.objects["pods"] = [pod(f"p{n}") for n in range(60)]
    claims = [held(1, f"p{n}", n) for n in range(60)]
    publisher = start(node_api, report())
    for xid in range(50):
        publisher.publish(report(shared(gpu=60), claims=claims, faults={uuid(1): f"XID {xid}"}), 0.01)
    publisher.wait(1)
    assert len(node_api.objects["events"]) >= 45
    assert len(node_api.events_on(NODE)) == 20
    assert len(node_api.objects["events"]) <= 47
    assert len(node_api.made("patch nodes/status")) <= 6
    publisher.wait(3600)
    assert len(node_api.objects["events"]) <= 50 + 25 + 60
    assert all("XID 49" in node_api.events_on(f"p{n}")[-1]["message"] for n in range(60))


def test_what_happens_in_an_outage_is_published_after_it(node_api):
    publisher = start(node_api, report())
    node_api.fail(DOWN)
    node_api.requests.clear()
    for _ in range(3):
        publisher.publish(report(faults=XID_48))
        publisher.publish(report())
    publisher.publish(report(problems=["line 3: oops"]))
    assert bool(node_api.made("create events") and node_api.made("patch nodes/status"))
    node_api.recover()
    publisher.wait(60)
    assert events_on(node_api) == [("GpuFault", 3), ("GpuRecovered", 3), ("GpuConfigRejected", 1)]
    assert node_api.condition("GPUConfigInForce")["status"] == "False"


def test_refused_events_do_not_hold_up_the_conditions(node_api):
    node_api.fail(403, only="create events")
    publisher = start(node_api, report(cordons={uuid(0): "noisy"}))
    assert bool(node_api.made("create events"))
    publisher.publish(report(faults=XID_48))
    assert node_api.condition("GPUsHealthy")["status"] == "False"


def test_pod_in_a_namespace_that_is_ending_does_not_block_the_others(node_api):
    node_api.ending_namespaces = {"a-team"}
    node_api.objects["pods"] = [pod("going", metadata={"namespace": "a-team"}), pod("hit")]
    claims = [held(1, "going", 0)._replace(holder="a-team/going"), held(1, "hit", 1)]
    start(node_api, report(shared(gpu=2), claims=claims, faults=XID_48))
    assert events_on(node_api, "hit") == [("GpuFault", 1)]


def test_status_that_someone_removed_or_spoilt_comes_back(node_api):
    publisher = start(node_api, report())
    written = node_api.annotation()
    node_api.patch_node({"metadata": {"annotations": {ANNOTATION: "[]"}}})
    publisher.wait(451)
    assert node_api.annotation() == written


def messages(node_api):
    return [(event["reason"], event["message"]) for event in node_api.events_on(NODE)]


@pytest.mark.parametrize("status", [403, 422, 500])
def test_faults_reach_the_condition_at_once_while_the_annotation_is_refused(node_api, monkeypatch, status):
    patch_status = OwnNode.patch_status

    def refuse_annotations(self, feature, patch):
        if "metadata" in patch:
            raise ApiFailure("metadata.annotations: Too long", Status(code=status))
        return patch_status(self, feature, patch)

    with monkeypatch.context() as patched:
        patched.setattr(OwnNode, "patch_status", refuse_annotations)
        publisher = start(node_api, report()).wait(300)
        assert node_api.condition("GPUsHealthy")["status"] == "True"
        publisher.publish(report(faults=XID_48))
        assert (node_api.condition("GPUsHealthy")["message"], node_api.annotation()) == ("GPU 1: XID 48", {})
        assert len(node_api.made("patch nodes/status")) == 2
    publisher.wait(90)
    assert node_api.annotation()["withheld"][0]["message"] == "XID 48"


@pytest.mark.parametrize(
    ("faulty", "gpu"),
    [
        (report(faults=XID_48), "1"),
        (report(MIXED, gpus=[whole(0), cut(1, 2)], faults={"MIG-1-1": "XID 48"}), "1:1"),
        (report(view=failing("fabric", 1, "XID 48")), "1"),
        (report(gpus=[whole(0)], view=failing("missingGpu", 1, "XID 48")), "0000:a1:00.0"),
    ],
    ids=["gpu", "slice", "check", "missing"],
)
@pytest.mark.parametrize("false_starts", [0, 2])
def test_fault_that_a_reboot_clears_gets_its_event_once_the_driver_shows_it(
    node_api, faulty, gpu, false_starts
):
    start(node_api, faulty).stop()
    for _ in range(false_starts):
        start(node_api, report_of(View(), "next boot")).stop()
    publisher = start(
        node_api, report(boot="next boot", gpus=[], view={"driver_problem": "not loaded"})
    ).wait(5)
    assert messages(node_api) == [("GpuFault", f"GPU {gpu}: XID 48")]
    assert node_api.condition("GPUsHealthy")["reason"] == "DriverUnavailable"
    publisher.publish(report(boot="next boot"))
    assert messages(node_api)[1] == ("GpuRecovered", f"GPU {gpu}: the fault is gone")
    assert "earlierFaults" not in node_api.annotation()
    assert events_on(node_api)[:2] == [("GpuFault", 1), ("GpuRecovered", 1)]


def test_slice_whose_fault_has_passed_to_its_gpu_has_not_recovered(node_api):
    publisher = start(node_api, report(MIXED, gpus=[cut(1, 2)], faults={"MIG-1-1": "XID 48"}))
    publisher.publish(report(MIXED, gpus=[cut(1, 1)], faults=XID_48))
    assert [reason for reason, _ in messages(node_api)] == ["GpuFault", "GpuFault", "MigLayoutChanged"]


def test_applications_xid_is_told_each_time_to_the_pods_that_then_hold_its_gpu(node_api):
    node_api.objects["pods"] = [pod("culprit"), pod("elsewhere"), pod("later")]
    claims = [held(1, "culprit", 0), held(0, "elsewhere", 0)]

    def after(times, *more):
        view = {"application_xids": {(uuid(1), 31): times}, "holders": Holders((*claims, *more))}
        return report(shared(gpu=2), view=view)

    start(node_api, after(1)).publish(after(2)).publish(after(2, held(1, "later", 1)), 60)
    assert events_on(node_api, "culprit") == [("GpuApplicationError", 2)]
    assert len(node_api.objects["events"]) == 1
    assert (
        "GPU 1 (Tesla T4), which this pod uses, has caused XID 31" in node_api.objects["events"][0]["message"]
    )
    assert len(node_api.made("patch nodes/status")) == 1


def test_pod_over_its_share_is_published_and_warned_once_each_time(node_api):
    node_api.objects["pods"] = [pod("greedy")]
    use = UseReport(
        over_share=(OverShare("uid-greedy", "default/greedy", "main", "0", 3814),),
        pod_warnings=(PodWarning("uid-greedy", Reason("too much", "GpuOverShare")),),
    )
    publisher = start(node_api, report(view={"use": use}))
    publisher.publish(report(view={"use": use}, cordons={uuid(1): "fan"}))
    (published,) = node_api.annotation()["overShare"]
    assert published == {"podUid": "uid-greedy", "container": "main", "index": "0", "shareMib": 3814}
    assert events_on(node_api, "greedy") == [("GpuOverShare", 1)]
    publisher.publish(report()).publish(report(view={"use": use}))
    assert events_on(node_api, "greedy") == [("GpuOverShare", 2)]


def test_end_of_a_cause_is_published_at_once_though_other_writes_have_spent_the_budget(node_api):
    publisher = start(node_api, report(faults=XID_48))
    for n in range(20):
        publisher.publish(report(faults=XID_48, cordons={uuid(0): str(n)}), 0.5)
    publisher.publish(report(), 0.5)
    assert "broken" not in node_api.annotation()


@pytest.mark.parametrize(("boot", "since"), [("boot", 100), ("next boot", 200)])
def test_broken_card_keeps_its_date_through_a_restart_but_not_a_reboot(node_api, monkeypatch, boot, since):
    monkeypatch.setattr(time, "time", lambda: 100)
    start(node_api, report(faults=XID_48)).stop()
    monkeypatch.setattr(time, "time", lambda: 200)
    publisher = start(node_api, report_of(View(), boot)).wait(60)
    assert ("broken" in node_api.annotation()) == (boot == "boot")
    publisher.publish(report(boot=boot, faults=XID_48))
    assert [card["since"] for card in node_api.annotation()["broken"]] == [since]
