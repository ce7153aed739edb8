"""Which pods leave a faulty GPU and when, from the real plan() to the API server, in virtual time."""

import pytest

from nvdp.config.reader import read_text
from nvdp.daemon.api_features import fault_report
from nvdp.features.recovery.evictor import Evictor
from nvdp.model import Claim, Event, Node, Reading
from nvdp.planning.facts import Facts, Holders, ServedAs
from nvdp.planning.faults import health
from nvdp.planning.plan import plan
from nvdp.reporting.view import View
from tests.features.views import GPU, cut, held, uuid, whole
from tests.support.api_node import container, controlled_by, pod
from tests.support.api_server import DOWN
from tests.support.configs import named, shared, text_of
from tests.support.virtual_time import VirtualWorkers

EVICT = "create pods/eviction"
WELL, LOST, HUNG = Reading(), Reading(lost=True), Reading(lost=True, hung=True)
XID_48 = [Event(uuid(1), 48)]


def view_of(
    claims, events=(), readings=(WELL, WELL), config=(), *, node=None, forms=(), cordons=(), **fields
):
    settings = read_text(text_of(dict(config)))
    node = node or Node(tuple(map(whole, range(len(readings)))))
    polled = dict(zip((gpu.uuid for gpu in node.gpus), readings, strict=True))
    faults = health.faults(health.step({}, settings, node, events, polled, now=0.0))
    holders = Holders(tuple(claims), dict(forms))
    made = plan(Facts(settings, node, faults, holders, cordons=dict(cordons)))
    return View(made, faults=faults, readings=polled, holders=holders)._replace(**fields)


def hit(view):
    return sorted(claim.holder.removeprefix("default/") for claim in fault_report(view).claims)


BOTH = (held(0, "a"), held(1, "b"))


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        pytest.param(view_of(BOTH, XID_48), ["b"], id="a fatal XID"),
        pytest.param(view_of(BOTH, [Event(uuid(1), 31)]), [], id="an application's own XID"),
        pytest.param(view_of(BOTH, cordons={uuid(1): "fan"}), [], id="a cordon"),
        pytest.param(view_of(BOTH, XID_48, cordons={uuid(1): "fan"}), ["b"], id="a fault of a cordoned GPU"),
        pytest.param(view_of(BOTH, XID_48, config=named(t4="*T4")), ["b"], id="held under an old name"),
        pytest.param(view_of(BOTH, XID_48, config={"resources": {"ignore": ["1"]}}), ["b"], id="ignored now"),
        pytest.param(view_of(BOTH, readings=(WELL, LOST)), ["b"], id="a GPU that has vanished"),
        pytest.param(view_of(BOTH, readings=(WELL, HUNG)), ["b"], id="a GPU that hangs"),
        pytest.param(view_of(BOTH[:1], readings=(LOST,)), ["a"], id="the only GPU has vanished"),
        pytest.param(view_of(BOTH, readings=(LOST, LOST)), [], id="every GPU is silent"),
        pytest.param(view_of(BOTH[:1], readings=(LOST,), driver_problem="gone"), [], id="the driver is gone"),
        pytest.param(
            view_of(BOTH, [Event(uuid(1), 79)], (LOST, LOST), driver_problem="gone"),
            ["b"],
            id="an XID before the driver went",
        ),
        pytest.param(view_of(BOTH, readings=(WELL, LOST), released_until=1.0), [], id="a release"),
        pytest.param(view_of(BOTH, readings=(WELL, HUNG))._replace(readings={}), [], id="the driver stalls"),
        pytest.param(
            view_of(BOTH, readings=(LOST, LOST))._replace(readings={uuid(0): WELL, uuid(1): WELL}),
            [],
            id="the hold-down after the driver's return",
        ),
        pytest.param(
            view_of(BOTH, readings=(WELL,), node=Node((whole(0),), {"1": "no answer"}, unreadable=("1",))),
            ["b"],
            id="a GPU that vanished before nvdp's start",
        ),
        pytest.param(view_of(BOTH, readings=(WELL,)), [], id="a GPU that nvdp's pod may not see"),
    ],
)
def test_only_a_fault_of_the_pods_own_gpu_counts(view, expected):
    assert hit(view) == expected


def test_fault_of_a_slice_hits_its_pod_and_a_fault_of_the_card_all():
    claims = [Claim("nvidia.com/mig-1g.5gb", f"MIG-0-{n}", f"default/s{n}", listed=True) for n in range(3)]
    unlisted = {"MIG-0-2": ServedAs(claims[2].resource, "MIG-0-2", uuid(0), 2)}

    def hit_by(event, strategy="mixed"):
        config = {"flags": {"migStrategy": strategy}}
        return hit(view_of(claims, [event], (WELL,), config, node=Node((cut(0, 2),)), forms=unlisted))

    assert hit_by(Event(uuid(0), 48, gpu_instance=1)) == ["s1"]
    assert hit_by(Event(uuid(0), 48, gpu_instance=1), "none") == ["s1"]
    assert hit_by(Event(uuid(0), 79)) == ["s0", "s1", "s2"]


def running(name, kind="ReplicaSet", limits=None, **metadata):
    owned = controlled_by(kind) if kind else {}
    return pod(name, container(**limits or {"gpu": 1}), metadata=owned | metadata, phase="Running")


class Evicting:
    """With no watch, the evictor lists the pods."""

    def __init__(self, node_api, *pods, grace=5):
        node_api.objects["pods"] = list(pods)
        self._api = node_api
        self._workers = VirtualWorkers()
        self._watches = node_api.own_node(self._workers)
        self._evictor = Evictor(self._watches, self._workers, grace)

    def node_offers(self, **counts):
        allocatable = {f"nvidia.com/{name}": str(count) for name, count in counts.items()}
        self._api.patch_node({"status": {"allocatable": allocatable}})
        return self

    def sees(self, view):
        self._evictor.follow(fault_report(view))
        return self

    def after(self, seconds):
        """The pods that are left."""
        self._workers.advance(seconds)
        assert self._workers.failures() == []
        return self._api.pod_names()

    def problems(self):
        return self._watches.client.problems()


def told(node_api, name):
    return [(event["reason"], event["count"]) for event in node_api.events_on(name)]


def test_pod_goes_after_the_grace_period_and_its_neighbour_stays(node_api):
    evicting = Evicting(node_api, running("a"), running("b")).node_offers(gpu=1).sees(view_of(BOTH, XID_48))
    assert evicting.after(4.9) == ["a", "b"]
    assert evicting.after(0.2) == ["a"]
    assert evicting.after(60) == ["a"]
    (eviction,) = node_api.made(EVICT)
    assert eviction.body["metadata"]["labels"] == {"nvdp.local/eviction": "true"}
    assert (told(node_api, "a"), told(node_api, "b")) == ([], [("GpuEvicted", 1)])
    assert "GPU 1 (Tesla T4) has a fault: XID 48" in node_api.events_on("b")[0]["message"]


def test_pod_stays_until_the_scheduler_has_seen_the_lower_count_of_each_of_its_names(node_api):
    evicting = Evicting(node_api, running("b", limits={"gpu": 1, "any": 1}), grace=0).node_offers(gpu=2)
    assert evicting.sees(view_of(BOTH, XID_48, config={"resources": {"aliases": ["any"]}})).after(60) == ["b"]
    assert evicting.node_offers(gpu=1, any=2).after(60) == ["b"]
    assert evicting.node_offers(any=1).after(0.9) == ["b"]
    assert evicting.node_offers(gpu=2).after(5) == ["b"]  # the kubelet has written its old count
    assert evicting.node_offers(gpu=1).after(0.9) == ["b"]
    assert evicting.after(0.2) == []


def test_fault_that_ends_within_the_grace_period_evicts_nobody_and_the_next_starts_anew(node_api):
    evicting = Evicting(node_api, running("b")).node_offers(gpu=1)
    for _ in range(3):
        evicting.sees(view_of(BOTH, XID_48)).after(4)
        evicting.sees(view_of(BOTH)).after(4)
    assert (node_api.made(EVICT), node_api.objects["events"]) == ([], [])


def test_budget_holds_back_its_own_pod_alone_and_is_no_failure(node_api):
    node_api.budgeted = {"a"}
    view = view_of([held(1, "a", 0), held(1, "b", 1)], XID_48, config=shared(gpu=2))
    evicting = Evicting(node_api, running("a"), running("b")).node_offers(gpu=2).sees(view)
    assert evicting.after(5) == ["a"]
    assert evicting.after(60) == ["a"]
    assert len(node_api.made(EVICT)) == 14
    assert evicting.problems() == ()
    node_api.budgeted = set()
    assert evicting.after(5) == []
    assert told(node_api, "a") == [("GpuEvictionBlocked", 1), ("GpuEvicted", 1)]
    assert "budget web needs 1" in node_api.events_on("a")[0]["message"]


@pytest.mark.parametrize(
    ("spared", "words"),
    [
        (running("b", kind=None), "no controller"),
        (running("b", kind="Node"), "a static pod"),
        (running("b", annotations={"nvdp.local/evict": "false"}), "nvdp.local/evict"),
        (running("b", annotations={"nvdp.local/evict": "False"}), "nvdp.local/evict"),
    ],
)
def test_spared_pod_is_told_why_once(node_api, spared, words):
    evicting = Evicting(node_api, spared).sees(view_of(BOTH, XID_48))
    evicting.after(10)
    assert evicting.node_offers(gpu=1).after(60) == ["b"]
    assert told(node_api, "b") == [("GpuEvictionSkipped", 1)]
    assert words in node_api.events_on("b")[0]["message"]


@pytest.mark.parametrize(
    "other",
    [
        running("b", uid="a later pod of that name"),
        running("b", deletionTimestamp="2026-01-01T00:00:00Z"),
        running("b") | {"status": {"phase": "Succeeded"}},
    ],
)
def test_kubelets_record_of_a_pod_that_is_gone_or_going_evicts_nobody(node_api, other):
    claim = Claim(GPU, uuid(1), "default/b", listed=True, pod_uid="uid-b")
    assert Evicting(node_api, other).node_offers(gpu=1).sees(view_of([claim], XID_48)).after(60) == ["b"]
    assert node_api.writes() == []


def test_missing_right_is_named_and_an_outage_only_delays(node_api):
    node_api.fail(403, only=EVICT)
    evicting = Evicting(node_api, running("b")).node_offers(gpu=1).sees(view_of(BOTH, XID_48))
    assert evicting.after(6) == ["b"]
    assert "set the chart value recovery.evict=true" in evicting.problems()[0].message
    node_api.fail(DOWN)
    assert evicting.after(60) == ["b"]
    node_api.fail(403, only="create events")
    assert evicting.after(31) == []
    node_api.recover()
    evicting.after(31)
    assert told(node_api, "b") == [("GpuEvictionBlocked", 1), ("GpuEvicted", 1)]
