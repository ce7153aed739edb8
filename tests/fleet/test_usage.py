import json
import sys

import pytest
import yaml

from nvdp.hardware import catalog
from nvdp.kube.client.api import parse_amount
from nvdp.planning.facts import Holders
from tests.fleet.fleets import (
    ALIASES,
    MIXED_ALIASES,
    closed,
    decoded_pod,
    holding,
    json_of,
    policy,
    served_node,
    stock_node,
    unlabelled,
    unpublished,
    wanting,
)
from tests.support.api_server import asking, node, pod, quota
from tests.support.configs import partitioned, shared


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        ([], 3),
        ([asking(t4=5), asking(t4=4)], 5),
        ([asking("Always", t4=1)], 4),
        ([asking("Always", t4=2), asking(t4=4)], 6),
        ([asking(t4=4), asking("Always", t4=2)], 5),
    ],
)
def test_pod_counts_as_the_scheduler_counts_it(init, expected):
    decoded = decoded_pod(pod("a", "n", asking(t4=1), asking(t4=2), init=init))
    assert decoded.spec.requests() == {"nvidia.com/t4": expected}


def test_quantities_have_suffixes():
    assert list(map(parse_amount, ["8", "1k", "2Ki", "1e3", "4", "3000m"])) == [8, 1000, 2048, 1000, 4, 3]


@pytest.fixture
def cluster(api):
    cordoned = node("c", t4=2) | {"spec": {"unschedulable": True}}
    api.objects["nodes"] = [node("a", a100=4, hostdev=9), node("b", sick=1, t4=6), cordoned]
    api.objects["pods"] = [
        pod("team-a", "a", asking(a100=1)),
        pod("team-a", "a", asking(a100=2), phase="Succeeded"),
        pod("team-a", None, asking(t4=7), phase="Pending"),
        *[pod("other", "b", asking())] * 1100,
        pod("team-b", "b", asking(t4=2)),
    ]
    api.objects["resourcequotas"] = [quota("team-a", a100=9), quota("team-a", a100=4)]
    return api


def test_tables_show_models_then_namespaces_and_mark_what_nothing_limits(cluster, command):
    assert command("usage") == (
        0,
        """\
RESOURCE          NODES   CAPACITY   HEALTHY   REQUESTED   FREE   PENDING
nvidia.com/a100   1       4          4         1           3      0
nvidia.com/t4     2       8          7         2           3      7

NAMESPACE   RESOURCE          QUOTA       USED   LEFT
team-a      nvidia.com/a100   4           1      3
team-a      nvidia.com/t4     unlimited   7      unlimited
team-b      nvidia.com/a100   unlimited   0      unlimited
team-b      nvidia.com/t4     unlimited   2      unlimited
""",
        "",
    )
    assert len(cluster.made("list pods")) == 3


def test_one_namespace_as_json_with_progress_on_a_terminal(cluster, command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, output, progress = command("usage", "-n", "team-b", "-o", "json")
    (rows,) = json.loads(output)["namespaces"].values()
    assert rows["nvidia.com/t4"] == {"quota": None, "used": 2, "left": None}
    assert "reading pods: 1,000" in progress


def cells(output):
    return [" ".join(line.split()) for line in output.splitlines()]


@pytest.fixture
def fleet(api):
    api.objects["nodes"] = [
        served_node("whole", ALIASES, "8xa100"),
        served_node("cut", partitioned(7), "8xa100"),
        served_node("shared", shared(gpu=2), "8xh100"),
        stock_node("stock", "Tesla-T4-SHARED", 4, replicas=3, pool="old"),
    ]
    api.objects["pods"] = [
        pod("a", "whole", wanting({"gpu": 2, "gpu-a100": 2})),
        pod("a", "whole", wanting({"gpu": 5})),
        pod("b", "stock", wanting({"gpu": 1})),
    ]
    return api


def test_view_by_model_counts_each_card_once_and_tells_the_units_apart(fleet, command):
    assert cells(command("usage", "--by", "model")[1]) == [
        "MODEL NODES CARDS RESOURCE CAPACITY HEALTHY REQUESTED FREE UNIT",
        "a100-sxm4-40gb 2 16 nvidia.com/gpu 8 8 7 1 cards",
        "a100-sxm4-40gb - - nvidia.com/gpu-a100 8 8 2 1 alias of nvidia.com/gpu",
        "a100-sxm4-40gb - - nvidia.com/mig-1g.5gb 56 56 0 56 slices",
        "h100-80gb-hbm3 1 8 nvidia.com/gpu 16 16 0 16 replicas",
        "tesla-t4 1 4 nvidia.com/gpu 12 12 1 11 replicas",
    ]


def test_view_by_node_takes_a_selector(fleet, command):
    assert cells(command("usage", "--by", "node", "-l", "pool=old")[1])[1:] == [
        "stock tesla-t4 nvidia.com/gpu 12 12 1 11 replicas"
    ]
    totals = json_of(command, "usage", "-l", "pool=old")["resources"]["nvidia.com/gpu"]
    assert (totals["capacity"], totals["requested"]) == (12, 1)


def test_kubectls_flags_and_formats(fleet, command):
    everything = json_of(command, "usage")
    assert json_of(command, "usage", "-n", "a", "-A") == everything
    assert yaml.safe_load(command("usage", "-o", "yaml")[1]) == everything
    headers = [section.split()[0] for section in command("usage", "-o", "wide")[1].split("\n\n")]
    assert headers == ["MODEL", "NODE", "RESOURCE", "NAMESPACE"]


def test_what_is_left_of_an_alias_is_bounded_by_its_base(fleet, command):
    fleet.objects["resourcequotas"] = [quota("a", **{"gpu": 8, "gpu-a100": 6})]
    share = json_of(command, "usage")["namespaces"]["a"]["nvidia.com/gpu-a100"]
    assert share == {
        "quota": 6,
        "used": 2,
        "left": 1,
        "aliasOf": "nvidia.com/gpu",
        "held": 7,
        "overLimit": True,
    }
    assert "a nvidia.com/gpu-a100 6 2 1 7 (over the limit)" in cells(command("usage")[1])


def test_closed_quota_leaves_nothing_unlimited_but_only_with_its_policy(fleet, command):
    def limit():
        return json_of(command, "usage")["namespaces"]["a"]["nvidia.com/mig-1g.5gb"]["quota"]

    fleet.objects["resourcequotas"] = [closed(quota("a", gpu=8))]
    assert limit() is None
    fleet.objects["validatingadmissionpolicies"] = [policy(closes_quotas=True)]
    assert limit() == 0


def test_scoped_quota_is_shown_with_its_scope(cluster, command):
    scoped = quota("team-b", t4=2) | {"status": {"used": {"requests.nvidia.com/t4": "2"}}}
    low = {"scopeName": "PriorityClass", "operator": "In", "values": ["low"]}
    scoped["spec"] |= {"scopes": ["NotTerminating"], "scopeSelector": {"matchExpressions": [low]}}
    cluster.objects["resourcequotas"] = [scoped]
    assert cells(command("usage", "-n", "team-b")[1])[-2:] == [
        "team-b nvidia.com/t4 2 2 0 NotTerminating, PriorityClass In (low)",
        "team-b nvidia.com/t4 unlimited 2 unlimited any pod",
    ]


@pytest.mark.parametrize("key", ["limits.nvidia.com/gpu", "nvidia.com/gpu"])
def test_key_that_counts_nothing_is_named_even_where_no_pod_is(api, command, key):
    api.objects["resourcequotas"] = [quota("idle") | {"spec": {"hard": {key: "1", "count/pods": "3"}}}]
    assert command("usage")[2] == (
        f"warning: the quota idle/gpus has the key {key}, which counts nothing; "
        "write requests.nvidia.com/gpu\n"
    )


def test_tenant_sees_its_own_namespace(cluster, command):
    cluster.forbidden = {"nodes", "pods", "resourcequotas"}
    assert "look at one namespace with -n" in command("usage")[2]
    status, output, errors = command("usage", "-n", "team-a")
    assert (status, cells(output)[1]) == (0, "team-a nvidia.com/a100 4 1 3")
    assert "not allowed to list nodes" in errors
    assert json_of(command, "usage", "-n", "team-a")["resources"] is None


def held_by(command, namespace):
    shares = json_of(command, "usage")["namespaces"][namespace].items()
    return {
        name.removeprefix("nvidia.com/"): (share["held"], share.get("heldAtMost"), share.get("overLimit"))
        for name, share in shares
        if "aliasOf" in share
    }


def test_held_counts_the_cards_of_scheduled_pods_whatever_they_asked_for(api, command):
    api.objects["nodes"] = [
        served_node("a", ALIASES, "8xa100"),
        served_node("h", ALIASES, "8xh100"),
        stock_node("not-switched", "NVIDIA-A100-SXM4-40GB", 8),
    ]
    api.objects["pods"] = [
        pod("team", "a", wanting({"gpu": 4, "gpu-h100": 4})),  # past the scheduler
        pod("team", "not-switched", wanting({"gpu": 2})),
        pod("team", None, wanting({"gpu": 1, "gpu-h100": 1}), phase="Pending"),
        pod("team", "h", wanting({"gpu": 1}), phase="Succeeded"),
    ]
    assert held_by(command, "team") == {"gpu-a100": (6, None, None), "gpu-h100": (0, None, None)}
    for counts, is_over in (["gpu-h100=9"], True), (["gpu=9"], None), (["gpu-a100=6"], None):
        api.objects["resourcequotas"] = [json_of(command, "quota", "-n", "team", *counts)]
        assert held_by(command, "team")["gpu-a100"] == (6, None, is_over)


def test_zero_for_a_wider_alias_does_not_put_its_namespace_over_the_limit(api, command):
    api.objects["nodes"] = [served_node("a", {"resources": {"aliases": ["gpu-{model}", "large"]}}, "8xa100")]
    api.objects["pods"] = [pod("team", "a", wanting({"gpu": 1, "gpu-a100": 1}))]
    api.objects["resourcequotas"] = [json_of(command, "quota", "-n", "team", "gpu-a100=1")]
    assert held_by(command, "team") == {"gpu-a100": (1, None, None), "large": (1, None, None)}


def test_held_is_a_range_on_a_node_with_two_models(api, command):
    mixed = served_node("mixed", ALIASES, "a100-t4")
    api.objects["nodes"] = [mixed, served_node("a", ALIASES, "8xa100"), served_node("h", ALIASES, "8xh100")]
    api.objects["validatingadmissionpolicies"] = [policy()]
    api.objects["pods"] = [pod("team", "mixed", wanting({"gpu": 2})), pod("team", "a", wanting({"gpu": 1}))]
    expected = {"gpu-a100": (1, 3, None), "gpu-h100": (0, None, None), "gpu-t4": (0, 2, None)}
    assert held_by(command, "team") == expected
    _, output, errors = command("usage")
    assert "1, or up to 3" in output
    assert "cannot tell the model of 2 of nvidia.com/gpu that team holds on mixed" in errors

    api.objects["nodes"][0] = served_node("mixed", MIXED_ALIASES, "a100-t4")
    api.objects["pods"].append(pod("team", "mixed", wanting({"gpu": 4, "gpu-t4": 4})))
    assert held_by(command, "team") == expected | {"gpu-t4": (4, 6, None)}


def test_no_row_adds_cards_to_replicas(api, command):
    api.objects["nodes"] = [
        served_node("a", ALIASES, "8xa100"),
        served_node("s", ALIASES | shared(gpu=4), "8xa100"),
    ]
    api.objects["pods"] = [pod("team", "a", wanting({"gpu": 1})), pod("team", "s", wanting({"gpu": 3}))]
    assert cells(command("usage")[1]) == [
        "RESOURCE NODES CAPACITY HEALTHY REQUESTED FREE PENDING UNIT",
        "nvidia.com/gpu 1 8 8 1 7 0 cards",
        "nvidia.com/gpu 1 32 32 3 29 - replicas",
        "nvidia.com/gpu-a100 1 8 8 0 7 0 alias of nvidia.com/gpu, in cards",
        "nvidia.com/gpu-a100 1 32 32 0 29 - alias of nvidia.com/gpu, in replicas",
        "",
        "NAMESPACE RESOURCE QUOTA USED LEFT HELD",
        "team nvidia.com/gpu unlimited 4 unlimited -",
        "team nvidia.com/gpu-a100 unlimited 0 unlimited 1 cards, 3 replicas",
    ]
    (model,) = json_of(command, "usage")["models"].values()
    assert [entry["capacity"] for entry in model["resources"]] == [8, 32, 8, 32]


def test_held_needs_only_the_nodes_and_is_left_out_without_them(fleet, command):
    def share(*flags):
        return json_of(command, "usage", "-n", "a", "--alias=gpu-{model}", *flags)["namespaces"]["a"][
            "nvidia.com/gpu-a100"
        ]

    assert share("-l", "pool=old")["held"] == 7
    fleet.forbidden = {"pods"}
    assert share()["held"] == 7
    fleet.forbidden = {"pods", "nodes"}
    assert "held" not in share()


def test_held_is_exact_where_a_partial_aliass_tokens_show_which_card_was_taken(api, command):
    rtx3090, rtx4090 = (gpu.uuid for gpu in catalog.load("workstation").gpus)
    unknown = {"gpu-rtx3090": (0, 1, None), "gpu-rtx4090": (0, 1, None)}
    desk = served_node("desk", MIXED_ALIASES, "workstation", holders=holding("team/job", rtx4090))
    plain = pod("team", "desk", wanting({"gpu": 1}))
    api.objects.update(nodes=[desk], pods=[plain])
    assert held_by(command, "team") == {"gpu-rtx3090": (0, None, None), "gpu-rtx4090": (1, None, None)}
    assert command("usage")[2] == ""

    desk["status"]["allocatable"] |= {"nvidia.com/gpu-rtx3090": "0", "nvidia.com/gpu-rtx4090": "1"}
    assert held_by(command, "team") == unknown  # the kubelet and nvdp disagree
    both = Holders(holding("team/job", rtx4090).claims + holding("other/job", rtx3090).claims)
    api.objects["nodes"] = [served_node("desk", MIXED_ALIASES, "workstation", holders=both)]
    assert held_by(command, "team") == unknown  # one token too many is missing
    api.objects["pods"].append(pod("other", "desk", wanting({"gpu": 1})))
    assert held_by(command, "team") == unknown
    assert "cannot tell the model of 1 of nvidia.com/gpu that team holds on desk" in command("usage")[2]
    api.objects["pods"][1]["metadata"]["namespace"] = "team"
    assert held_by(command, "team") == {"gpu-rtx3090": (1, None, None), "gpu-rtx4090": (1, None, None)}


def test_partial_alias_has_its_own_model_and_is_known_by_its_label_alone(api, command):
    desk = served_node("desk", MIXED_ALIASES, "workstation")
    api.objects["nodes"] = [desk]
    resources = json_of(command, "usage")["nodes"]["desk"]["resources"]
    assert [entry["model"] for entry in resources.values()] == [
        "mixed",
        "geforce-rtx-3090",
        "geforce-rtx-4090",
    ]
    unpublished(desk)
    assert json_of(command, "usage")["resources"]["nvidia.com/gpu-rtx4090"]["aliasOf"] == "nvidia.com/gpu"
    hard = json_of(command, "quota", "-n", "team", "--assign", "gpu-rtx4090=1")["spec"]["hard"]
    assert list(hard.values()) == ["1", "0", "1"]


@pytest.mark.parametrize("strategy", ["mps", "timeSlicing"])
@pytest.mark.parametrize("prepared", [lambda served: served, unpublished], ids=["status", "labels"])
def test_name_by_memory_counts_replicas_though_a_card_gives_one(api, command, strategy, prepared):
    config = {"sharing": {strategy: {"resources": [{"name": "gpu", "memory": "15GB", "rename": "gpu-16gb"}]}}}
    api.objects["nodes"] = [prepared(served_node("n", config, "a100-t4")), served_node("a", config, "8xa100")]
    api.objects["validatingadmissionpolicies"] = [policy()]
    assert cells(command("usage")[1])[1] == "nvidia.com/gpu-16gb 2 26 26 0 26 0 replicas"


def test_misspelt_name_in_a_quota_is_no_allowance(fleet, command):
    fleet.objects["resourcequotas"] = [quota("a", **{"gpu": 8, "gpu-a10O": 2, "gpu-retired": 0})]
    _, output, errors = command("usage", "-n", "a")
    assert "a nvidia.com/gpu-a10O 2 0 no node offers it -" in cells(output)
    assert errors.endswith("gpu-a10O, which no node offers; the nearest name is nvidia.com/gpu-a100\n")
    assert "gpu-retired" not in errors
    assert "which no node offers" in command("quota", "--check")[2]


@pytest.mark.parametrize("hardware", ["8xa100", "a100-t4"])
def test_pods_within_a_class_alias_and_a_model_alias_are_within_both_limits(api, command, hardware):
    cards = [gpu.uuid for gpu in catalog.load(hardware).gpus]
    config = MIXED_ALIASES.replace('"gpu-{model}"', '"gpu-{model}", "large"')
    taken = Holders(holding("team/a", cards[0]).claims + holding("team/b", cards[1]).claims)
    api.objects["nodes"] = [served_node("n", config, hardware, holders=taken)]
    api.objects["pods"] = [pod("team", "n", wanting({"gpu": 2, "large": 2}))]
    for counts in (["large=2"], ["large=2", "gpu-a100=1"]):
        api.objects["resourcequotas"] = [json_of(command, "quota", "-n", "team", *counts)]
        assert held_by(command, "team")["gpu-a100"] == (2, None, None)
    api.objects["resourcequotas"] = [json_of(command, "quota", "-n", "team", "large=1")]
    assert held_by(command, "team")["large"] == (2, None, True)


def test_alias_that_the_status_does_not_list_yet_is_still_an_alias(api, command):
    served = unlabelled(served_node("n", {}, "8xa100"))
    for part in ("capacity", "allocatable"):
        served["status"][part]["nvidia.com/gpu-a100"] = "8"
    api.objects |= {"nodes": [served], "validatingadmissionpolicies": [policy()]}
    assert json_of(command, "usage")["resources"]["nvidia.com/gpu-a100"]["aliasOf"] == "nvidia.com/gpu"


def test_other_plugins_name_is_no_alias_though_it_matches_the_pattern(api, command):
    served = served_node("n", ALIASES, "8xa100")
    for part in ("capacity", "allocatable"):
        served["status"][part]["nvidia.com/gpu-memory"] = "8"
    api.objects |= {"nodes": [served], "validatingadmissionpolicies": [policy()]}
    document = json_of(command, "usage")
    assert "aliasOf" not in document["resources"]["nvidia.com/gpu-memory"]
    assert document["warningDetails"] == []
