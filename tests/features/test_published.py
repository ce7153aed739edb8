"""The report and the annotation's format, with no API server."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from nvdp.config.reader import Override, read_text
from nvdp.kube import published
from nvdp.kube.published import NodeStatus, PublishedConfig, PublishedResource, WithheldDevice
from nvdp.model import Gpu, Node
from nvdp.planning.facts import Facts
from nvdp.planning.plan import plan
from nvdp.reporting.view import View
from nvdp.support.reasons import Reason
from tests.features.views import GPU, cut, failing, held, report, report_of, uuid, whole
from tests.support.configs import named, shared, text_of

FIXTURE = Path(__file__).parents[1] / "fixtures/v1/node-status.json"


def verdicts(node_report):
    return [(condition.status, condition.reason) for condition in node_report.conditions]


def test_healthy_node_lists_its_names_and_cards():
    healthy = report(shared(gpu=3))
    assert healthy.status.resources == {GPU: PublishedResource(capacity=6, healthy=6, cards=2)}
    assert healthy.status.models == {"Tesla T4": 2}
    assert healthy.status.withheld == ()
    assert verdicts(healthy) == [("True", "NoFault"), ("True", "Applied")]


@pytest.mark.parametrize("trouble", [{}, {"faults": {uuid(1): "XID 48"}}, {"cordons": {uuid(0): "noisy"}}])
def test_pod_on_a_healthy_gpu_changes_nothing(trouble):
    assert report(claims=[held(0, "job")], **trouble) == report(**trouble)


def test_fault_names_the_gpu_and_only_the_pods_on_it():
    faulty = report(faults={uuid(1): "XID 48"}, claims=[held(0, "spared"), held(1, "hit")])
    assert verdicts(faulty)[0] == ("False", "GpuFault")
    assert faulty.conditions[0].message.startswith("GPU 1: ")
    assert "XID 48" in faulty.conditions[0].message
    (hit,) = faulty.notices
    assert hit.pod == "default/hit"
    assert "XID 48" in hit.message


def test_fault_hits_a_pod_that_holds_the_gpu_under_its_old_name():
    faulty = report(named(t4="*T4"), faults={uuid(1): "XID 48"}, claims=[held(1, "old")])
    assert [hit.pod for hit in faulty.notices] == ["default/old"]
    assert verdicts(faulty)[0] == ("False", "GpuFault")


def test_gpu_that_has_never_answered_is_a_fault():
    lost = report(unreadable=("2",))
    assert lost.status.withheld == (WithheldDevice("2", "unhealthy", "GpuUnreadable", "no answer"),)
    assert verdicts(lost)[0] == ("False", "GpuFault")


def test_alias_names_its_base_or_says_why_it_is_withheld():
    aliases = {"resources": {"aliases": ["gpu-any", {"name": "gpu-small", "patterns": ["*T4"]}]}}
    status = report(aliases, gpus=[whole(0), Gpu(uuid(1), 1, "NVIDIA L4")]).status
    assert status.resources["nvidia.com/gpu-any"] == PublishedResource(capacity=2, healthy=2, base=GPU)
    assert [(w.code, w.alias) for w in status.warnings] == [("AliasNotOffered", "nvidia.com/gpu-small")]


def test_wait_says_for_whom():
    waiting = report(named(t4="*T4"), claims=[held(1, "long-job")])
    (device,) = waiting.status.withheld
    assert (device.index, device.state, device.resource) == ("1", "waiting", "nvidia.com/t4")
    assert device.waits_for == ("default/long-job",)
    assert verdicts(waiting) == [("True", "NoFault"), ("True", "GpusWaiting")]


def test_cordon_is_no_fault_but_shows_in_the_condition_as_text():
    cordoned = report(cordons={uuid(0): "fan\x1b[2J\nrattles"})
    assert verdicts(cordoned)[0] == ("True", "NoFault")
    assert "rattles" in cordoned.conditions[0].message
    assert cordoned.conditions[0].message.isprintable()


def test_conditions_do_not_claim_what_nvdp_cannot_know():
    assert verdicts(report_of(View(), "boot")) == [("Unknown", "Starting"), ("Unknown", "Starting")]
    assert verdicts(report(view={"released_until": 1.0}))[0] == ("Unknown", "DriverReleased")
    assert verdicts(report(gpus=[], view={"driver_problem": "none"}))[0] == ("False", "DriverUnavailable")
    assert verdicts(report(gpus=[]))[0] == ("Unknown", "NoGpus")
    assert verdicts(report(problems=["line 3: oops"]))[1] == ("False", "ConfigRejected")


def test_outage_of_the_api_server_is_not_published_but_a_missing_right_is():
    warnings = (Reason("down", "ApiUnavailable"), Reason("no right", "ApiForbidden"))
    assert [w.code for w in report(view={"warnings": warnings}).status.warnings] == ["ApiForbidden"]


def test_annotation_keeps_within_its_limit_and_keeps_the_faults():
    gpus = [cut(index, 7) for index in range(16)]
    huge = report(
        {"flags": {"migStrategy": "mixed"}},
        gpus=gpus,
        faults={uuid(15): "XID 79"},
        cordons={uuid(index): '"\U0001f4a5' * 5000 for index in range(15)},
        problems=["\\" * 100_000] * 50,
        view={"warnings": tuple(Reason(f"{n} " * 500, "Any") for n in range(50))},
    )
    text = published.encode(huge.status)
    assert len(text.encode()) <= published.MOST_BYTES
    kept = published.decode(text)
    assert kept.withheld[0].state == "unhealthy"
    dropped = len(huge.status.withheld + huge.status.warnings) - len(kept.withheld + kept.warnings)
    assert kept.omitted == dropped > 0
    assert all(len(condition.message.encode()) <= 1024 for condition in huge.conditions)


def test_version_1_annotation_opens_whole():
    text = FIXTURE.read_text().strip()
    status = published.decode(text)
    assert status.config == PublishedConfig("0123456789ab", "training", ("line 3: unknown key",))
    assert status.resources["nvidia.com/gpu-a100"] == PublishedResource(2, 1, base=GPU)
    assert status.withheld[1] == WithheldDevice(
        "2:0", "waiting", "HeldByPod", "held by team/job", "MIG-2", "nvidia.com/mig-7g.40gb", ("team/job",)
    )
    assert published.encode(status) == text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version":2,"nvdp":[]}', "format version is 2"),
        ('{"version":1,"nvdp":"1","withheld":3}', "withheld"),
        ("", "truncated"),
        ("[" * 100_000, "Expected `object`"),
        ('{"version":' + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_unreadable_annotation_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        published.decode(text)


def test_field_of_a_later_release_is_skipped():
    assert published.decode('{"version":1,"nvdp":"9","new":{}}') == NodeStatus(version=1, nvdp="9")


def test_reader_tells_a_stale_status():
    status = report().status
    assert published.staleness(status, "boot", {GPU: 1}) is None
    assert published.staleness(status, "another boot", {GPU: 2}).code == "StatusBeforeReboot"
    assert published.staleness(replace(status, stopped=True), "boot", {GPU: 2}).code == "StatusStopped"
    assert published.staleness(status, "boot", {GPU: 0}).code == "StatusNotServed"
    all_faulty = report(faults={uuid(0): "XID 79", uuid(1): "XID 79"}).status
    assert published.staleness(all_faulty, "boot", {GPU: 0}) is None


def test_annotation_names_the_live_pods_of_a_faulty_gpu_and_of_no_other():
    claims = [
        held(0, "spared", 0),
        held(1, "b", 0),
        held(1, "a", 1),
        held(1, "gone", 2)._replace(listed=False),
    ]
    faulty = report(shared(gpu=3), claims=claims, faults={uuid(1): "XID 48"}, cordons={uuid(0): "noisy"})
    status = published.decode(published.encode(faulty.status))
    assert [(device.index, device.pods) for device in status.withheld] == [
        ("1", ("default/a", "default/b")),
        ("0", ()),
    ]


def test_annotation_shows_a_released_driver():
    assert (report().status.released, report(view={"released_until": 1.0}).status.released) == (False, True)


def test_partial_alias_lists_the_devices_that_it_fits():
    aliases = {"resources": {"aliases": ["gpu-any", {"name": "gpu-small", "patterns": ["*T4"]}]}}
    settings = read_text(text_of(aliases), {"mixed_aliases": Override("mixed_aliases", "true")})
    node = Node((whole(0), Gpu(uuid(1), 1, "NVIDIA L4"), whole(2)))
    resources = report_of(View(plan(Facts(settings, node))), "boot").status.resources
    assert [resources[f"{GPU}{name}"].carriers for name in ("", "-any", "-small")] == [(), (), ("0", "2")]


@pytest.mark.parametrize(
    ("config", "check", "message"),
    [
        ({}, "fabric", "GPU 1: trouble"),
        ({}, "rowRemapFailure", "GPU 1: trouble"),
        ({}, "missingGpu", "GPU 0000:a1:00.0: trouble"),
        ({}, "nvlinkDown", None),
        ({}, "pcieWidth", None),
        ({"resources": {"ignore": [1]}}, "fabric", None),
    ],
)
def test_check_that_withdraws_nothing_sets_the_condition_unless_the_gpu_is_only_slow(config, check, message):
    condition = report(config, view=failing(check, 1, "trouble")).conditions[0]
    assert (condition.status, condition.message) == (
        ("False", message) if message else ("True", "no GPU has a fault")
    )


def test_check_that_withdraws_its_gpu_is_told_once():
    withdrawn = report(faults={uuid(1): "trouble"}, view=failing("fabric", 1, "trouble", withdraws=True))
    assert withdrawn.conditions[0].message == "GPU 1: trouble"
