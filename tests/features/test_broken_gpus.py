"""Which pods a node names to the controller, from the real health step and plan()."""

import pytest

from nvdp.config.reader import read_text
from nvdp.features.status.node_report import report_of
from nvdp.kube import published
from nvdp.model import Claim, Event, Node, Reading
from nvdp.planning.facts import Facts, Holders, ServedAs
from nvdp.planning.faults import health
from nvdp.planning.plan import plan
from nvdp.reporting.view import View
from tests.features.views import GPU, cut, held, uuid, whole
from tests.support.api_model import bound_pod
from tests.support.configs import named, shared, text_of

WELL, LOST, HUNG = Reading(), Reading(lost=True), Reading(lost=True, hung=True)
NEEDS_NOTHING = Reading(recovery_action=0)
XID_48 = [Event(uuid(1), 48)]


def view_of(
    claims, events=(), readings=(WELL, WELL), config=(), *, node=None, forms=(), cordons=(), **fields
):
    settings = read_text(text_of(dict(config)))
    node = node or Node(tuple(map(whole, range(len(readings)))))
    polled = dict(zip((gpu.uuid for gpu in node.gpus), readings, strict=True))
    faults = health.faults(health.step({}, settings, node, events, polled, now=0.0), polled)
    holders = Holders(tuple(claims), dict(forms))
    made = plan(Facts(settings, node, faults, holders, cordons=dict(cordons)))
    return View(made, faults=faults, readings=polled, holders=holders)._replace(**fields)


def hit(view):
    pods = [bound_pod(claim.holder.removeprefix("default/")) for claim in view.holders.claims]
    named = report_of(view, "boot", pods=pods).status.on_broken
    return sorted(uid.removeprefix("uid-default/") for uid in named)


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
        pytest.param(view_of(BOTH, readings=(LOST, LOST)), ["a", "b"], id="the driver calls every GPU lost"),
        pytest.param(view_of(BOTH, readings=(HUNG, HUNG)), [], id="every GPU is silent"),
        pytest.param(view_of(BOTH[:1], readings=(HUNG,)), [], id="the only GPU is silent"),
        pytest.param(
            view_of(BOTH, [Event(uuid(1), 79)], (HUNG, HUNG)), ["b"], id="an XID before the silence"
        ),
        pytest.param(view_of(BOTH, [Event(uuid(1), 9999)], (WELL, NEEDS_NOTHING)), [], id="ended"),
        pytest.param(
            view_of(BOTH, readings=(WELL, Reading(ecc_errors=1))), [], id="an ECC count found at start"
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


@pytest.mark.parametrize(
    "other",
    [bound_pod("b", phase="Succeeded"), bound_pod("b", namespace="other")],
    ids=["it has ended", "another pod"],
)
def test_kubelets_record_of_a_pod_that_is_gone_names_nobody(other):
    view = view_of([held(1, "b")._replace(pod_uid="uid-default/b")], XID_48)
    assert report_of(view, "boot", pods=[other]).status.on_broken == {}


def test_pod_is_named_only_by_its_uid_while_the_nodes_pods_are_unknown():
    view = view_of([held(1, "a", 0), held(1, "b", 1)._replace(pod_uid="b")], XID_48, config=shared(gpu=2))
    assert report_of(view, "boot").status.on_broken == {"b": "1"}


def test_status_that_is_cut_short_keeps_every_broken_card():
    claims = [Claim(GPU, f"{uuid(n % 16)}::{n}", "", pod_uid=f"{n:036}") for n in range(250)]
    events = [Event(uuid(n), 48) for n in range(16)]
    view = view_of(claims, events, [WELL] * 16, shared(gpu=250))
    status = published.decode(published.encode(report_of(view, "boot").status))
    assert (len(status.broken), len(status.on_broken) > 20) == (16, True)
