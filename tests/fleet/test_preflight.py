import json

import pytest
import yaml

from nvdp.hardware import catalog
from tests.fleet.fleets import (
    ALIASES,
    BY_MODEL,
    MIXED_ALIASES,
    controller,
    edited,
    json_of,
    owned,
    policy,
    served_node,
    settled,
    stock_node,
    unlabelled,
    unpublished,
    wanting,
)
from tests.support.api_server import node, pod, quota
from tests.support.configs import named, partitioned, shared, short, text_of

A100 = "NVIDIA-A100-SXM4-40GB"
CONFIG_LABEL = "nvidia.com/device-plugin.config"


@pytest.fixture
def fleet(api):
    api.objects["nodes"] = [
        stock_node("a", A100, 8, 40960, pool="big"),
        stock_node("b", A100, 8, 40960),
        stock_node("c", "Tesla-T4-SHARED", 4, replicas=2),
        node("no-gpus"),
    ]
    return api


@pytest.fixture
def arguments(tmp_path):
    def of(config, *flags):
        (tmp_path / "config.yaml").write_text(text_of(config))
        return "plan", "--cluster", f"--config-file={tmp_path}/config.yaml", *flags

    return of


@pytest.fixture
def preflight(command, arguments):
    return lambda config, *flags: json_of(command, *arguments(config, *flags))


def capacities(resources):
    return short({name: entry["capacity"] for name, entry in resources.items()})


def codes(entries, key="name"):
    return {str(entry[key]): entry["code"] for entry in entries}


def config_map(**configs):
    return yaml.safe_dump(
        {"kind": "ConfigMap", "data": {key: text_of(text) for key, text in configs.items()}}
    )


def test_equal_nodes_are_grouped_and_names_are_shown_before_and_after(fleet, preflight, command):
    document = preflight(BY_MODEL)
    assert [group["nodes"] for group in document["groups"]] == [["a", "b"], ["c"]]
    assert capacities(document["before"]) == {"gpu": 24}
    assert capacities(document["resources"]) == {"gpu-a100": 16, "gpu-t4": 4}
    offline = json_of(command, "plan", "--node=8xa100")["resources"]["nvidia.com/gpu"]
    assert document["resources"]["nvidia.com/gpu-a100"].keys() == offline.keys()


CONFIGS = [
    {},
    ALIASES,
    MIXED_ALIASES,
    BY_MODEL,
    shared(gpu=3),
    shared(rename=True, gpu=2),
    partitioned(7),
    partitioned(2, "single"),
]


@pytest.mark.parametrize("source", [unlabelled, unpublished])
@pytest.mark.parametrize("hardware", catalog.NAMES)
def test_forecast_from_nvdps_status_or_labels_is_what_the_daemon_would_offer(
    api, preflight, hardware, source
):
    """Every present config against every new one."""
    excuses = {
        "workstation": {"SeveralModels"},
        "a100-t4": {"SeveralModels"},
        "gb200": {"PartitioningUnforeseeable"},  # once it is cut, nothing gives a whole card's memory
    }
    present = [config for config in CONFIGS if not settled(config, hardware).errors]
    api.objects["nodes"] = [source(served_node(str(n), config, hardware)) for n, config in enumerate(present)]
    if source is unlabelled:
        excuses = {}
    for config in CONFIGS:
        document = preflight(config)
        for group in document["groups"]:
            now = settled(present[int(group["nodes"][0])], hardware).node
            real = settled(config, now)
            expected = short({name: resource.healthy for name, resource in real.resources.items()})
            assert (short(group["after"]), real.errors) == (expected, ()), group
        for name in {name for entry in document["refused"] for name in entry["nodes"]}:
            assert settled(config, settled(present[int(name)], hardware).node).errors
        assert {entry["code"] for entry in document["unjudged"]} <= excuses.get(hardware, set())
        assert document["groups"] or document["refused"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (shared(gpu=5000) | {"resources": {"aliases": [f"a{n}" for n in range(100)]}}, "4040000 devices"),
        (shared(gpu=9000), "limit of 4 MiB"),
    ],
    ids=["all lists", "one list"],
)
def test_only_the_nodes_that_would_list_too_many_devices_refuse(fleet, preflight, config, words):
    document = preflight(config)
    (refused,) = document["refused"]
    assert (refused["nodes"], [group["nodes"] for group in document["groups"]]) == (["a", "b"], [["c"]])
    assert words in refused["message"]


def test_each_node_gets_the_key_that_its_label_picks(fleet, preflight):
    fleet.objects["nodes"][1]["metadata"]["labels"][CONFIG_LABEL] = "shared"
    fleet.objects["nodes"][2]["metadata"]["labels"][CONFIG_LABEL] = "absent"
    fleet.objects["nodes"].append(stock_node("d", A100, 1, **{CONFIG_LABEL: "broken"}))
    document = preflight(config_map(default={}, shared=shared(gpu=2), broken=shared(gpu=-1)))
    assert {group["configKey"]: short(group["after"]) for group in document["groups"]} == {
        "default": {"gpu": 8},
        "shared": {"gpu": 16},
    }
    refused = {node: entry["message"] for entry in document["refused"] for node in entry["nodes"]}
    assert list(refused) == ["c", "d"]
    assert '"absent", which is no key' in refused["c"]
    assert "replicas" in refused["d"]


def test_mistake_in_the_only_config_is_refused_before_any_request(fleet, command, arguments):
    status, output, errors = command(*arguments(shared(gpu=-1)))
    assert (status, output, "replicas" in errors, fleet.requests) == (2, "", True, [])


def test_layout_that_does_not_fit_gets_the_daemons_warning_on_those_nodes_alone(fleet, preflight):
    fleet.objects["nodes"] = [served_node("a100", {}, "8xa100"), served_node("h100", {}, "8xh100")]
    document = preflight(partitioned("1g.5gb"))
    assert {node for entry in document["warningDetails"] for node in entry["nodes"]} == {"h100"}
    assert capacities(document["resources"]) == {"mig-1g.5gb": 56, "gpu": 8}
    assert "AssumedUsualProfiles" in {entry["code"] for entry in document["assumptions"]}


def test_config_that_does_not_fit_a_node_is_refused_there(fleet, preflight):
    fleet.objects["nodes"].append(stock_node("cut", f"{A100}-MIG-7g.40gb", 1))
    document = preflight(shared("mps", gpu=2), "--mig-strategy=single")
    assert [entry["nodes"] for entry in document["refused"]] == [["cut"]]
    assert capacities(document["resources"]) == {"gpu": 40}


def test_gpus_that_a_node_leaves_out_now_are_a_stated_assumption(api, preflight):
    api.objects["nodes"] = [served_node("a", {"resources": {"ignore": ["*T4"]}}, "a100-t4")]
    (assumption,) = preflight(ALIASES)["assumptions"]
    assert (assumption["code"], assumption["facts"]) == ("AssumedLeftOut", {"cards": 6})


def test_every_kind_of_workload_is_found_once_whether_or_not_it_has_pods(fleet, preflight):
    def gpu_controller(name, **others):
        return controller("team", name, {"gpu": 1}, **others)

    ended = gpu_controller("done") | {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}
    cron = gpu_controller("nightly")
    cron["spec"] = {"jobTemplate": {"spec": cron["spec"]}}
    fleet.objects |= {
        "deployments": [gpu_controller("idle", replicas=0), controller("team", "cpu", {})],
        "replicasets": [owned(gpu_controller("idle-1"), "Deployment", "idle")],
        "statefulsets": [gpu_controller("db")],
        "daemonsets": [gpu_controller("agent")],
        "cronjobs": [cron],
        "jobs": [ended, gpu_controller("train")],
        "pods": [
            pod("team", None, wanting({"gpu": 1}), phase="Pending", name="waits"),
            pod("team", "a", wanting({"gpu": 1}), name="runs"),
            owned(pod("team", "a", wanting({"gpu": 1})), "RayCluster", "ray"),
        ],
    }
    stranded = codes(preflight(BY_MODEL)["stranded"])
    assert stranded == dict.fromkeys(
        ["idle", "db", "agent", "nightly", "train", "waits", "ray"], "NameWouldGo"
    )
    assert preflight(ALIASES)["stranded"] == []


def test_workload_is_stranded_by_its_selector_or_its_size_though_the_name_stays(fleet, preflight):
    fleet.objects["deployments"] = [
        controller("team", "anywhere", {"gpu": 1}),
        controller("team", "pinned", {"gpu": 1}, nodeSelector={"pool": "big"}),
        controller("team", "large", {"gpu": 8}),
        controller("team", "many", {"gpu": 1}, replicas=10),
        controller("team", "never-fitted", {"gpu": 9}),
    ]
    fleet.objects["daemonsets"] = [controller("team", "agent", {"gpu": 1})]
    stranded = preflight(named(a100="*A100*"))["stranded"]
    assert [entry["message"] for entry in stranded if entry["code"] == "FewerPodsWouldFit"] == [
        "only 1 of its 3 pods would fit",
        "only 4 of its 10 pods would fit",
    ]
    assert codes(stranded) == {
        "agent": "FewerPodsWouldFit",
        "pinned": "NoNodeWouldFit",
        "large": "NoNodeWouldFit",
        "many": "FewerPodsWouldFit",
    }
    one_each = shared(gpu=2)
    one_each["sharing"]["timeSlicing"]["failRequestsGreaterThanOne"] = True
    assert codes(preflight(one_each)["stranded"]) == {"large": "OneReplicaPerContainer"}


def test_name_that_becomes_an_alias_strands_those_who_ask_for_it_alone(api, preflight):
    api.objects["nodes"] = [served_node("a", BY_MODEL, "8xa100")]
    api.objects["deployments"] = [controller("team", "web", {"gpu-a100": 1})]
    assert codes(preflight(ALIASES)["stranded"]) == {"web": "NameWouldBecomeAlias"}


def test_default_model_of_a_namespace_is_a_stated_assumption(fleet, preflight):
    fleet.objects["namespaces"] = [
        {"metadata": {"name": "team", "labels": {"nvidia.com/default-gpu": "gpu-t4"}}}
    ]
    fleet.objects["deployments"] = [controller("team", "web", {"gpu": 1})]
    document = preflight(BY_MODEL)
    assert document["stranded"] == []
    assert [entry["code"] for entry in document["assumptions"]] == ["AssumedDefaultModel"]


def test_quota_stops_limiting_unless_it_lists_the_new_names(fleet, preflight):
    fleet.objects["resourcequotas"] = [
        quota("old", gpu=2),
        quota("ready", **{"gpu": 2, "gpu-a100": 1, "gpu-t4": 0}),
    ]
    assert codes(preflight(BY_MODEL)["quotas"], "namespace") == {"old": "QuotaWouldNotLimit"}
    assert preflight(ALIASES)["quotas"] == []


def test_hand_over_waits_only_for_pods_whose_gpus_change(fleet, preflight):
    def waits(config):
        return {entry["pod"]: entry["certain"] for entry in preflight(config)["handovers"]}

    fleet.objects["pods"] = [
        pod("team", "a", wanting({"gpu": 1}), name="on-a100"),
        pod("team", "c", wanting({"gpu": 1}), name="on-t4"),
        pod("team", "a", wanting({"gpu": 1}), name="ended", phase="Succeeded"),
    ]
    assert waits(BY_MODEL) == {"on-a100": True, "on-t4": True}
    assert waits(ALIASES) == {"on-t4": True}  # that config no longer shares the T4s
    assert waits(shared(gpu=2)) == {"on-a100": True}


def relabelled(labelled, **labels):
    labelled["metadata"]["labels"] |= {f"nvidia.com/gpu.{key}": value for key, value in labels.items()}
    return labelled


@pytest.mark.parametrize(
    ("unknown", "code"),
    [
        (node("n", gpu=4), "NoGpuLabels"),
        (node("n", {"feature.node.kubernetes.io/pci-10de.present": "true"}), "NoGpuLabels"),
        (relabelled(stock_node("n", A100, 8), count="2"), "LabelsDisagree"),
        (relabelled(stock_node("n", A100, 8), count="many"), "NoGpuLabels"),
        (stock_node("n", f"{A100}-MIG-INVALID", 1), "SlicesUnlabelled"),
        (unpublished(served_node("n", {}, "a100-t4")), "SeveralModels"),
    ],
)
def test_node_that_cannot_be_judged_is_named_and_fails_strict(
    api, preflight, command, arguments, unknown, code
):
    api.objects["nodes"] = [unknown]
    document = preflight(ALIASES)
    assert (codes(document["unjudged"], "nodes"), document["resources"]) == ({"['n']": code}, {})
    assert command(*arguments(ALIASES, "--strict"))[::2] == (
        2,
        "error: --strict: 1 node could not be judged\n",
    )


def test_slices_as_gpu_feature_discovery_labels_them(api, preflight):
    mixed = stock_node("mixed", A100, 2, 40960, replicas=0, **{"nvidia.com/mig.capable": "true"})
    values = {"count": "14", "product": f"{A100}-MIG-1g.5gb", "memory": "4864", "replicas": "1"}
    mixed["metadata"]["labels"] |= {f"nvidia.com/mig-1g.5gb.{key}": value for key, value in values.items()}
    mixed["status"] = node("", **{"mig-1g.5gb": 14})["status"]
    api.objects["nodes"] = [mixed, stock_node("single", f"{A100}-MIG-3g.20gb", 4, 19968)]
    assert capacities(preflight({}, "--mig-strategy=mixed")["resources"]) == {
        "mig-1g.5gb": 14,
        "mig-3g.20gb": 4,
    }
    assert capacities(preflight(partitioned("none"))["resources"]) == {"gpu": 4}


def test_selector_tries_the_config_on_some_nodes_and_workloads_may_use_the_rest(
    fleet, preflight, command, arguments
):
    fleet.objects["deployments"] = [controller("team", "web", {"gpu": 1})]
    document = preflight(BY_MODEL, "-l", "pool=big")
    assert (capacities(document["resources"]), document["stranded"]) == ({"gpu-a100": 8}, [])
    assert "no node has the labels" in command(*arguments(BY_MODEL, "-l", "pool=none"))[2]


def test_strict_exits_2_only_if_something_would_break(fleet, command, arguments):
    fleet.objects["deployments"] = [controller("team", "old-chart", {"gpu": 1})]
    fleet.objects["resourcequotas"] = [quota("team", gpu=2)]
    status, output, _ = command(*arguments(BY_MODEL))
    assert (status, "old-chart" in output) == (0, True)
    status, output, errors = command(*arguments(BY_MODEL, "--strict", "-o", "json"))
    assert (status, len(json.loads(output)["stranded"])) == (2, 1)
    assert errors == "error: --strict: 1 workload would be stranded; 1 quota would stop limiting\n"
    status, output, _ = command(*arguments(ALIASES, "--strict"))
    assert (status, output.splitlines()[-1]) == (0, "Nothing would break.")


def test_strict_does_not_pass_on_what_it_could_not_see(fleet, command, arguments):
    fleet.forbidden = {"cronjobs"}
    status, output, _ = command(*arguments(ALIASES, "--strict"))
    assert (status, "not allowed to list cronjobs" in output) == (2, True)
    fleet.forbidden = set()
    fleet.objects["nodes"] = []
    assert command(*arguments(ALIASES, "--strict"))[::2] == (2, "error: --strict: no GPU node was found\n")


def test_alias_by_memory_is_not_judged_where_nothing_gives_the_memory(api, preflight):
    api.objects["nodes"] = [stock_node("n", A100, 8, memory="")]
    assert capacities(preflight(BY_MODEL)["resources"]) == {"gpu-a100": 8}
    by_memory = {"resources": {"aliases": [{"name": "large", "minMemory": "40GB"}]}}
    assert [entry["code"] for entry in preflight(by_memory)["unjudged"]] == ["MemoryUnknown"]


@pytest.mark.parametrize(("kind", "group"), [("Job", "batch.volcano.sh"), ("StatefulSet", "apps.kruise.io")])
def test_pods_of_a_kind_that_is_named_like_a_built_in_one_fail_strict(
    fleet, preflight, command, arguments, kind, group
):
    fleet.objects["pods"] = [owned(pod("team", "a", wanting({"gpu": 1})), kind, "train", group)]
    assert codes(preflight(BY_MODEL)["stranded"], "kind") == {f"{kind}.{group}": "NameWouldGo"}
    assert command(*arguments(BY_MODEL, "--strict"))[0] == 2


def test_alias_is_needed_by_a_default_model_and_by_a_quota_that_assigns_it(api, command, preflight):
    api.objects |= {
        "nodes": [served_node("a", ALIASES, "8xa100"), served_node("h", ALIASES, "8xh100")],
        "validatingadmissionpolicies": [policy(closes_quotas=True, assigns=True)],
        "namespaces": [{"metadata": {"name": "old", "labels": {"nvidia.com/default-gpu": "gpu-h100"}}}],
        "deployments": [controller(name, f"in-{name}", {"gpu": 1}) for name in ("old", "team", "free")],
    }
    api.objects["resourcequotas"] = [
        json_of(command, "quota", "-n", "team", "--assign", "gpu-a100=1", "gpu-h100=1")
    ]
    assert preflight(ALIASES)["stranded"] == []
    only_a100 = {"resources": {"aliases": [{"name": "gpu-a100", "patterns": ["*A100*"]}]}}
    gone = dict.fromkeys(["old", "in-old", "gpus"], "NameWouldGo")
    assert codes(preflight(only_a100)["stranded"]) == gone  # the team's pod would get the other model
    api.objects["deployments"][1]["spec"]["replicas"] = 2
    listing = api.objects["deployments"][2]["spec"]["template"]
    listing["metadata"] = {"annotations": {"nvdp.local/models": "gpu-h100"}}
    assert codes(preflight(only_a100)["stranded"]) == gone | {
        "in-team": "FewerPodsWouldFit",
        "in-free": "NameWouldGo",
    }


def test_workload_whose_gpu_comes_from_a_limit_range_is_judged(fleet, preflight):
    default = {"type": "Container", "default": {"nvidia.com/gpu": "1"}}
    fleet.objects["limitranges"] = [{"metadata": {"namespace": "team"}, "spec": {"limits": [default]}}]
    fleet.objects["deployments"] = [controller("team", "web", {}), controller("other", "cpu", {})]
    assert codes(preflight(BY_MODEL)["stranded"]) == {"web": "NameWouldGo"}


def test_sharing_under_a_name_that_quotas_count_as_cards_is_warned_of(api, preflight):
    def warned(config):
        details = preflight(config)["warningDetails"]
        return [(w["facts"]["name"], w["nodes"]) for w in details if w["code"] == "QuotaWouldCountReplicas"]

    api.objects["nodes"] = [served_node("a", ALIASES, "8xa100"), served_node("s", shared(gpu=2), "8xa100")]
    api.objects["resourcequotas"] = [quota("team", **{"gpu": 2, "gpu-a100": 2})]
    assert warned(ALIASES | shared(gpu=4)) == [("nvidia.com/gpu", ["a"]), ("nvidia.com/gpu-a100", ["a"])]
    assert warned(ALIASES | shared(rename=True, gpu=4)) == []


def warned(document, code):
    return [(each["nodes"], each["message"]) for each in document["warningDetails"] if each["code"] == code]


def test_name_that_a_driver_upgrade_would_not_evict_is_warned_of_where_the_operator_runs(api, preflight):
    api.objects["nodes"] = [
        stock_node("operator", "Tesla-T4", 4, **{"nvidia.com/gpu.deploy.driver": "true"}),
        stock_node("host-driver", "Tesla-T4", 4, **{"nvidia.com/gpu.deploy.driver": "pre-installed"}),
        stock_node("plain", "Tesla-T4", 4),
    ]
    ((nodes, message),) = warned(preflight(named(t4="*T4")), "DriverUpgradeSkipsName")
    assert (nodes, "hold nvidia.com/t4," in message) == (["operator"], True)
    for harmless in (preflight(BY_MODEL), preflight(shared(rename=True, gpu=2)), preflight({}, "--alias=t4")):
        assert not warned(harmless, "DriverUpgradeSkipsName")


def test_aliases_and_new_names_are_warned_of_under_karpenter_even_while_it_has_no_gpu_node(fleet, preflight):
    assert not warned(preflight(ALIASES), "KarpenterLacksName")
    fleet.objects["nodes"].append(node("scaled", {"karpenter.sh/nodepool": "general"}))
    assert not warned(preflight({}), "KarpenterLacksName")
    for config in (ALIASES, BY_MODEL):
        ((nodes, message),) = warned(preflight(config, "--strict"), "KarpenterLacksName")
        assert (nodes, "asks for nvidia.com/gpu-a100, nvidia.com/gpu-t4," in message) == (["scaled"], True)


def test_node_with_two_models_is_judged_before_and_after_mixed_aliases_are_on(api, preflight):
    def plan(*flags):
        return preflight({}, "--alias=gpu-{model}", *flags)

    both = {"gpu": 2, "gpu-rtx3090": 1, "gpu-rtx4090": 1}
    api.objects["nodes"] = [unlabelled(served_node("n", ALIASES, "workstation"))]
    assert capacities(plan()["resources"]) == {"gpu": 2}
    switching = plan("--mixed-aliases", "--strict")
    assert (capacities(switching["before"]), capacities(switching["resources"])) == ({"gpu": 2}, both)

    api.objects["nodes"] = [unlabelled(served_node("n", MIXED_ALIASES, "workstation"))]
    api.objects["deployments"] = [controller("ml", "train", {"gpu": 1, "gpu-rtx4090": 1})]
    api.objects["pods"] = [pod("ml", "n", wanting({"gpu": 1, "gpu-rtx4090": 1}))]
    staying = plan("--mixed-aliases", "--strict")
    assert (capacities(staying["before"]), capacities(staying["resources"])) == (both, both)
    assert (staying["handovers"], staying["warnings"]) == ([], [])
    assert codes(plan()["stranded"]) == {"train": "NameWouldGo"}


def test_rollback_to_a_config_map_that_lacks_a_nodes_key_has_the_daemons_outcome(api, preflight):
    labelled = served_node("n", shared(rename=True, gpu=2), "8xa100")
    labelled["metadata"]["labels"][CONFIG_LABEL] = "shared"
    api.objects["nodes"] = [labelled]
    api.objects["deployments"] = [controller("team", "web", {"gpu.shared": 1})]
    only_key = preflight(config_map(default={}))  # the daemon does not ask for the label
    assert (only_key["refused"], capacities(only_key["resources"])) == ([], {"gpu": 8})
    assert codes(only_key["stranded"]) == {"web": "NameWouldGo"}

    api.objects["nodes"].append(served_node("other", shared(rename=True, gpu=2), "8xa100"))
    several = preflight(config_map(default={}, mig=partitioned(7)))  # it keeps its last good config
    assert ([entry["nodes"] for entry in several["refused"]], several["stranded"]) == ([["n"]], [])


def test_config_alone_keeps_the_aliases_that_each_daemon_has_by_default(api, preflight):
    both = {"gpu": 2, "gpu-rtx3090": 1, "gpu-rtx4090": 1}
    served = served_node("n", MIXED_ALIASES, "workstation")
    api.objects["nodes"] = [edited(served, defaultAlias="nvidia.com/gpu-{model}", mixedAliases="auto")]
    api.objects["deployments"] = [controller("ml", "train", {"gpu": 1, "gpu-rtx4090": 1})]
    assert capacities(preflight({"version": "v1"}, "--strict")["resources"]) == both
    assert codes(preflight({"version": "v1"}, "--default-alias=")["stranded"]) == {"train": "NameWouldGo"}
    assert codes(preflight(named(ada="*4090"))["stranded"]) == {"train": "NameWouldGo"}

    devices = json.loads(served["metadata"]["annotations"]["nvdp.local/status"])["devices"]
    api.objects["nodes"] = [edited(served, devices=[each | {"numa": [n]} for n, each in enumerate(devices)])]
    assert capacities(preflight({"version": "v1"})["resources"]) == {"gpu": 2}


@pytest.mark.parametrize("source", ["slices", "status", "MIG manager"])
def test_cut_cards_are_foreseen_to_be_withheld_under_the_strategy_none(api, preflight, source):
    cut = {"nvidia.com/mig.capable": "true", "nvidia.com/mig.config": "all-3g.20gb"}
    whole = served_node("n", {}, "8xa100")
    api.objects["nodes"] = [
        {
            "slices": served_node("n", partitioned(2, "single"), "8xa100"),
            "status": edited(whole, mig={str(index): "2 x 3g.20gb" for index in range(8)}),
            "MIG manager": stock_node(
                "n", A100, 8, 40960, **cut, **{"nvidia.com/mig.config.state": "success"}
            ),
        }[source]
    ]
    api.objects["deployments"] = [controller("ml", "train", {"gpu": 1})]
    document = preflight({"flags": {"migStrategy": "none"}})
    assert (codes(document["stranded"]), "migStrategy" in str(document["warnings"])) == (
        {"train": "NameWouldGo"},
        True,
    )
    mixed = preflight({"flags": {"migStrategy": "mixed"}})
    if source == "MIG manager":
        assert codes(mixed["unjudged"], "nodes") == {"['n']": "SlicesUnlabelled"}
    else:
        assert capacities(mixed["resources"]) == {"mig-3g.20gb": 16}
