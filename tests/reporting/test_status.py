"""The documents of `plan` and `status`, their tables, and the metrics, all from one view with no daemon."""

import json

from prometheus_client.parser import text_string_to_metric_families

from nvdp.cli.render import node_tables
from nvdp.config import reader
from nvdp.hardware import catalog
from nvdp.model import Claim
from nvdp.planning.facts import Facts, Holders
from nvdp.planning.plan import plan
from nvdp.reporting import metrics, status_document
from nvdp.reporting.calls import Calls
from nvdp.reporting.changes import describe_changes
from nvdp.reporting.view import FenceStatus, View
from tests.support.configs import MIXED_ALIASES, named, plan_of, text_of
from tests.support.faults import xid_fault

GPU = "nvidia.com/gpu"
ALIAS = "nvidia.com/gpu-a100"
NODE = catalog.load("8xa100")
FIRST, SECOND = (gpu.uuid for gpu in NODE.gpus[:2])
ALIASES = {"resources": {"aliases": ["gpu-{model}", {"name": "gpu-80gb", "minMemory": "80GB"}]}}
HOLDERS = Holders(
    (
        Claim(GPU, FIRST, "team/job", "main", listed=True),
        Claim(ALIAS, "alias-token-5", "team/job", "main", listed=True, base=GPU),
    )
)
CORDON = 'bad "fan"\n\x1b[2J'
VIEW = View(plan_of(ALIASES, NODE, holders=HOLDERS, cordons={SECOND: CORDON}), registered=frozenset({GPU}))


def document_of(view):
    return json.loads(node_tables.as_json(status_document.describe(view)))


def rows_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def series(view, name):
    families = text_string_to_metric_families(metrics.render(view, Calls()).decode())
    samples = [sample for family in families for sample in family.samples if sample.name == f"nvdp_{name}"]
    return {" ".join(sample.labels.values()): sample.value for sample in samples}


def test_document_shows_aliases_and_counts_no_gpu_twice():
    document = document_of(VIEW)
    assert document["resources"][ALIAS] == {
        "aliasOf": GPU,
        "capacity": 8,
        "healthy": 7,
        "devices": [],
        "registered": False,
    }
    assert len(document["devices"]) == 8
    (unoffered,) = document["unofferedAliases"]
    assert (unoffered["code"], unoffered["facts"]["alias"]) == ("AliasNotOffered", "nvidia.com/gpu-80gb")
    assert document["warnings"] == []


def test_each_reason_and_warning_has_its_code_beside_its_text():
    config = {"resources": {"ignore": [0, "T4"]}, "flags": {"unheardOf": 1}}
    document = document_of(View(plan_of(config, "a100-t4", faults={SECOND: xid_fault(79)})))
    assert [(device["code"], device["reason"]) for device in document["devices"][:3]] == [
        ("Ignored", "in resources.ignore"),
        ("GpuFault", "XID 79"),
        ("", ""),
    ]
    details = document["warningDetails"]
    assert [detail["code"] for detail in details] == ["IgnoredKey", "PatternNearMiss"]
    assert [detail["message"] for detail in details] == document["warnings"]


def test_tables_show_aliases_and_keep_a_cordons_text_on_its_line():
    document = document_of(VIEW)
    rows = rows_of(node_tables.status_tables(status_document.describe(VIEW)))
    assert f"{ALIAS} {GPU} 8 7 no" in rows
    assert f"nvidia.com/gpu-80gb {GPU} no device of {GPU} meets its conditions" in rows
    assert f'1 {SECOND} bad "fan"\\n\\x1b[2J' in rows
    assert all(row.isprintable() for row in rows)
    assert document["cordons"] == [{"index": "1", "uuid": SECOND, "reason": CORDON}]
    assert f"{ALIAS} {GPU} 8" in rows_of(node_tables.plan_tables(status_document.describe_plan(VIEW.plan)))


def test_status_says_when_health_is_not_watched_and_what_the_fence_holds():
    view = VIEW._replace(released_until=0.0, fence=FenceStatus(frozenset({GPU})))
    document = document_of(view)
    text = node_tables.status_tables(status_document.describe(view))
    assert {device["health"] for device in document["devices"]} == {"unmonitored"}
    assert "health is not being watched" in text
    assert f"Fence: holding {GPU} at 0" in text


def test_change_of_aliases_alone_waits_for_nothing():
    before = plan_of({}, NODE)
    (change, *_) = describe_changes(before, plan_of(ALIASES, NODE), None)
    assert (change.aliases_before, change.aliases_after, change.waits_for) == ([], [ALIAS], [])
    (change, *_) = describe_changes(before, plan_of(named(a100="*"), NODE), None)
    assert change.waits_for is None


def test_aliases_have_series_of_their_own():
    assert series(VIEW, "resource_capacity") == {GPU: 8}
    assert series(VIEW, "resource_allocated") == {f"team {GPU}": 1}
    assert series(VIEW, "alias_capacity") == {f"{ALIAS} {GPU}": 8}
    assert series(VIEW, "alias_healthy") == {f"{ALIAS} {GPU}": 7}
    assert series(VIEW, "alias_allocated") == {f"{ALIAS} {GPU} team": 1}
    assert series(VIEW, "alias_offered") == {f"{ALIAS} {GPU}": 1, f"nvidia.com/gpu-80gb {GPU}": 0}


def test_token_of_a_removed_alias_is_still_no_gpu():
    view = View(plan_of({}, NODE, holders=HOLDERS))
    assert series(view, "resource_allocated") == {f"team {GPU}": 1}
    assert series(view, "alias_allocated") == {f"{ALIAS} {GPU} team": 1}


def test_cordon_is_no_fault_in_the_metrics():
    assert [uuid for uuid, value in series(VIEW, "gpu_cordoned").items() if value] == [SECOND]
    assert set(series(VIEW, "gpu_healthy").values()) == {1}


def test_fence_and_api_errors_have_series_once_they_are_on():
    assert series(VIEW, "fence_closed") | series(VIEW, "fences_total") == {}
    view = VIEW._replace(fence=FenceStatus(frozenset({GPU}), {"timeout": 2}), api_errors={"429": 3})
    assert series(view, "fence_closed") == {GPU: 1, ALIAS: 0}
    assert series(view, "fences_total") == {"drained": 0, "timeout": 2, "unreachable": 0}
    assert series(view, "api_errors_total") == {"429": 3}


def test_partial_alias_whose_cards_are_taken_is_healthy_and_in_use():
    node = catalog.load("a100-t4")
    claims = tuple(Claim(GPU, gpu.uuid, f"team/plain-{gpu.index}", listed=True) for gpu in node.gpus[:2])
    settings = reader.read_text(text_of({"resources": {"aliases": ["gpu-{model}"]}}), MIXED_ALIASES)

    def entry(**facts):
        made = plan(Facts(settings, node, holders=Holders(claims), **facts))
        found = document_of(View(made))["resources"][ALIAS]
        return made.resources[ALIAS].healthy, found["healthy"], found["taken"]

    assert entry() == (0, 2, 2)
    assert entry(faults={FIRST: xid_fault(79)}) == (0, 1, 1)
