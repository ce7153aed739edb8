import json
import re
import shlex

import pytest
import yaml

from tests.fleet.fleets import (
    ALIASES,
    MIXED_ALIASES,
    closed,
    controller,
    json_of,
    lease,
    owned,
    policy,
    served_node,
    stock_node,
    wanting,
)
from tests.support.api_server import node, pod, quota
from tests.support.configs import partitioned, text_of

OFFLINE = ("quota", "-n", "team-a", "--node=a100-t4", "--node=workstation", "--default-gpu-name={model}")
LIMITS = {
    "nvidia.com/a100": 1,
    "nvidia.com/gpu": 0,
    "nvidia.com/rtx3090": 0,
    "nvidia.com/rtx4090": 0,
    "nvidia.com/t4": 5,
}


def manifests(command, *arguments):
    return list(yaml.safe_load_all(command(*OFFLINE, *arguments)[1]))


def test_every_other_name_gets_zero(command):
    (made,) = manifests(command, "a100=1", "nvidia.com/t4=5")
    assert (made["kind"], made["metadata"]["namespace"]) == ("ResourceQuota", "team-a")
    assert made["spec"]["hard"] == {f"requests.{name}": str(count) for name, count in LIMITS.items()}


def test_names_come_from_the_cluster_even_those_at_zero(api, command):
    api.objects["nodes"] = [node("a", a100=4, gpu=0), node("b", t4=2, rdma_shared=9)]
    hard = json.loads(command("quota", "-n", "a", "t4=1", "-o", "json")[1])["spec"]["hard"]
    assert {name.partition("/")[2]: count for name, count in hard.items()} == {
        "a100": "0",
        "gpu": "0",
        "t4": "1",
    }


def test_kueue_queue_has_the_same_limits_and_covers_cpu_and_memory(command):
    flavor, queue, local = manifests(command, "a100=1", "t4=5", "--format=kueue")
    (group,) = queue["spec"]["resourceGroups"]
    quotas = {each["name"]: each["nominalQuota"] for each in group["flavors"][0]["resources"]}
    assert quotas.items() > LIMITS.items()
    assert list(quotas) == group["coveredResources"] == ["cpu", "memory", "ephemeral-storage", *LIMITS]
    assert group["flavors"][0]["name"] == flavor["metadata"]["name"]
    assert local["spec"]["clusterQueue"] == queue["metadata"]["name"]


def test_yunikorn_annotation_has_the_same_limits_and_is_never_all_zero(api, command):
    def annotation(*limits):
        (made,) = manifests(command, *limits, "--format=yunikorn")
        return json.loads(made["metadata"]["annotations"]["yunikorn.apache.org/namespace.quota"])

    assert annotation("a100=1", "t4=5") == {name: str(count) for name, count in LIMITS.items()}
    assert annotation() == dict.fromkeys(LIMITS, "0") | {"memory": "1Ei"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a10=1"], "nothing offers nvidia.com/a10; did you mean a100?"),
        (["a100"], "is not NAME=COUNT"),
        (["a100=1", "a100=2"], "given twice"),
        (["a b=1", "--force"], "is not a resource name"),
        (["-n", "a\nkind: Pod"], "is not a Kubernetes name"),
    ],
)
def test_wrong_request_prints_no_manifest(command, arguments, words):
    status, output, errors = command(*OFFLINE, *arguments)
    assert (status, output, words in errors) == (2, "", True)


def test_force_accepts_a_name_that_nothing_offers(command):
    assert manifests(command, "h100=2", "--force")[0]["spec"]["hard"]["requests.nvidia.com/h100"] == "2"


def hard_limits(manifest):
    return {key.partition("/")[2]: int(count) for key, count in manifest["spec"]["hard"].items()}


@pytest.mark.parametrize("source", ["status", "labels", "policy", "flag"])
def test_quota_by_alias_covers_the_base_whichever_source_knows_the_alias(api, command, source):
    served = served_node("n", ALIASES, "8xa100")
    for part, needed_by in (("annotations", "status"), ("labels", "labels")):
        if source != needed_by:
            served["metadata"][part] = {}
    api.objects["nodes"] = [served]
    api.objects["validatingadmissionpolicies"] = [policy()] if source == "policy" else []
    flags = ["--alias", "gpu-{model}"] if source == "flag" else []
    made = json_of(command, "quota", "-n", "a", "gpu-a100=1", *flags)
    assert hard_limits(made) == {"gpu": 1, "gpu-a100": 1}
    assert made["metadata"]["labels"] == {"nvdp.local/closed": "true"}
    assert made["metadata"]["annotations"] == {
        "nvdp.local/only-with-alias": "nvidia.com/gpu=nvidia.com/gpu-a100"
    }


def test_name_that_may_be_an_alias_gets_a_warning(api, command):
    api.objects["nodes"] = [node("n", **{"gpu": 8, "gpu-a100": 8})]
    assert (
        "if it is an alias, add --alias nvidia.com/gpu-a100" in command("quota", "-n", "a", "gpu-a100=1")[2]
    )


@pytest.fixture
def aliased(api):
    api.objects["nodes"] = [served_node("a", ALIASES, "8xa100"), served_node("h", ALIASES, "8xh100")]
    return api


def test_base_gets_the_sum_of_its_aliases_unless_it_has_a_count_of_its_own(aliased, command):
    summed = json_of(command, "quota", "-n", "a", "gpu-a100=1", "gpu-h100=2")
    assert hard_limits(summed) == {"gpu": 3, "gpu-a100": 1, "gpu-h100": 2}
    given = json_of(command, "quota", "-n", "a", "gpu-a100=1", "gpu=4")
    assert hard_limits(given) == {"gpu": 4, "gpu-a100": 1, "gpu-h100": 0}
    assert "annotations" not in given["metadata"]
    assert "gpu-a100=2 cannot be reached" in command("quota", "-n", "a", "gpu-a100=2", "gpu=1")[2]


def test_way_around_a_quota_by_alias_is_named_until_a_policy_closes_it(aliased, command):
    assert "admission.closedQuotas, which this cluster lacks" in command("quota", "-n", "a", "gpu-a100=1")[2]
    aliased.objects["validatingadmissionpolicies"] = [policy(closes_quotas=True)]
    assert command("quota", "-n", "a", "gpu-a100=1")[2] == ""


def test_kueue_and_yunikorn_give_the_base_room_for_its_alias(aliased, command):
    expected = {"nvidia.com/gpu": 2, "nvidia.com/gpu-a100": 2, "nvidia.com/gpu-h100": 0}
    _, output, errors = command("quota", "-n", "a", "gpu-a100=2", "--format=kueue")
    _, queue, _ = yaml.safe_load_all(output)
    resources = queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"]
    assert {entry["name"]: entry["nominalQuota"] for entry in resources}.items() > expected.items()
    assert "names no model only to nvidia.com/gpu=2, on any model" in errors
    assert "transformation" not in errors
    made = json_of(command, "quota", "-n", "a", "gpu-a100=2", "--format=yunikorn")
    (annotation,) = made["metadata"]["annotations"].values()
    assert json.loads(annotation) == {name: str(count) for name, count in expected.items()}


def test_config_file_gives_the_aliases_even_of_hardware_that_is_not_named(command, tmp_path):
    (tmp_path / "config").write_text(text_of(ALIASES))
    offline = ("quota", "-n", "a", "--node=8xa100", "--config-file", tmp_path / "config")
    assert hard_limits(json_of(command, *offline, "gpu-a100=1")) == {"gpu": 1, "gpu-a100": 1}
    forced = json_of(command, *offline, "--force", "gpu-b200=2")
    assert hard_limits(forced) == {"gpu": 2, "gpu-a100": 0, "gpu-b200": 2}


def namespace(name, **labels):
    return {"metadata": {"name": name, "labels": labels}}


def test_selector_writes_a_quota_for_each_namespace(aliased, command):
    aliased.objects["namespaces"] = [namespace("a", team="ml"), namespace("b"), namespace("c", team="ml")]
    items = json_of(command, "quota", "-l", "team=ml", "gpu=1")["items"]
    assert [item["metadata"]["namespace"] for item in items] == ["a", "c"]
    kinds = [item["kind"] for item in json_of(command, "quota", "-l", "team=ml", "--format=kueue")["items"]]
    assert kinds == ["ResourceFlavor", *["ClusterQueue", "LocalQueue"] * 2]
    assert "no namespace has the labels" in command("quota", "-l", "team=none")[2]


def test_namespace_comes_from_the_context_only_if_that_names_one(aliased, command):
    assert "--namespace is required" in command("quota", "gpu=1")[2]
    assert "--namespace is required" in command("quota", "--node=8xa100")[2]
    config = json.loads(aliased.kubeconfig.read_text())
    config["contexts"][0]["context"]["namespace"] = "mine"
    aliased.kubeconfig.write_text(json.dumps(config))
    assert json_of(command, "quota", "gpu=1")["metadata"]["namespace"] == "mine"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-A", "gpu=1"], "-A works with --check"),
        (["--check", "gpu=1"], "leave out counts"),
        (["-n", "a", "-l", "x=y"], "give one"),
        (["--check", "--assign"], "leave out counts, --assign"),
        (["-n", "a", "--assign", "--format=kueue", "gpu-a100=1"], "only a ResourceQuota can assign"),
        (["-n", "a", "--node=8xa100", "--assign", "gpu=1"], "needs a count above 0 for a name other"),
        (["-n", "a", "--node=8xa100", "--force", "--assign", "gpu=1", "t4=1"], "would go unused"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(command, arguments, words):
    status, output, errors = command("quota", *arguments)
    assert (status, output, words in errors) == (2, "", True)


def test_check_lists_each_namespace_that_leaves_a_name_open(api, command):
    def with_hard(name, hard, **spec):
        return quota(name) | {"spec": {"hard": hard, **spec}}

    def open_names(*flags):
        status, output, _ = command("quota", "--check", "-o", "json", *flags)
        listed = {entry["namespace"]: entry["names"] for entry in json.loads(output)["open"]}
        assert status == (2 if listed else 0)
        return {name: [text.partition("/")[2] for text in names] for name, names in listed.items()}

    api.objects["nodes"] = [stock_node("old", "Tesla-T4", 4), node("new", h100=8)]
    every_name = quota("", gpu=1, h100=0)["spec"]["hard"]
    api.objects["resourcequotas"] = [
        with_hard("whole", every_name),
        quota("outdated", gpu=1),
        closed(quota("closed", gpu=1)),
        with_hard("scoped", every_name, scopes=["Terminating"]),
        with_hard("wrong-key", {"limits.nvidia.com/gpu": "1"}),
        with_hard("cpu-only", {"requests.cpu": "4"}),
        with_hard("kube-system", {"pods": "1G"}),
    ]
    expected = {
        "outdated": ["h100"],
        **{name: ["gpu", "h100"] for name in ("scoped", "wrong-key", "cpu-only")},
    }
    assert open_names() == expected | {"closed": ["h100"]}
    api.objects["validatingadmissionpolicies"] = [policy(closes_quotas=True)]
    assert open_names("-A") == expected
    assert open_names("-n", "whole") == {}
    assert open_names("-n", "no-quota") == {"no-quota": ["gpu", "h100"]}
    assert (
        command("quota", "--check", "-n", "whole")[1] == "Checked 2 GPU names in 1 namespace: none is open.\n"
    )
    assert "gpus (scope: Terminating)" in command("quota", "--check")[1]


def test_alias_whose_base_is_at_zero_is_not_open(aliased, command):
    aliased.objects["resourcequotas"] = [quota("a", gpu=0)]
    assert command("quota", "--check")[0] == 0


@pytest.fixture
def assigning(aliased):
    aliased.objects["validatingadmissionpolicies"] = [
        policy(closes_quotas=True, adds_base=True, assigns=True)
    ]
    aliased.objects["leases"] = [lease()]
    return aliased


def test_assigning_quota_keeps_the_order_and_is_the_same_offline(assigning, command):
    counts = ("quota", "-n", "a", "--assign", "gpu-h100=2", "gpu-a100=1", "gpu=2")
    made = json_of(command, *counts)
    annotations = {
        key.partition("/")[2]: text.replace("nvidia.com/", "")
        for key, text in made["metadata"]["annotations"].items()
    }
    # The base's count only caps the total.
    assert annotations == {"assign": "gpu-h100 gpu-a100", "only-with-alias": "gpu=gpu-a100 gpu=gpu-h100"}
    assert hard_limits(made) == {"gpu": 2, "gpu-a100": 1, "gpu-h100": 2}
    _, output, errors = command(*counts, "--alias=gpu-{model}", "--node=8xa100", "--node=8xh100")
    assert (yaml.safe_load(output), errors) == (made, "")


SHARES = {"sharing": {"timeSlicing": {"resources": [{"name": "gpu", "replicas": 2, "rename": "gpu-shared"}]}}}
SLICES = partitioned(7) | {"resources": {"aliases": [{"name": "small", "of": "mig-1g.5gb"}]}}


@pytest.mark.parametrize(
    ("config", "name", "others"),
    [(SHARES, "gpu-shared", {}), (SLICES, "mig-1g.5gb", {"small": 0}), (SLICES, "small", {"mig-1g.5gb": 4})],
)
def test_shares_and_slices_are_assigned_to_pods_that_name_no_model(assigning, command, config, name, others):
    assigning.objects["nodes"] = [served_node("n", config, "8xa100"), served_node("whole", {}, "8xa100")]
    assigning.objects["deployments"] = [controller("a", "web", {"gpu": 1}, replicas=5)]
    _, output, errors = command("quota", "-n", "a", "--assign", f"{name}=4")
    assigning.objects["resourcequotas"] = [made := yaml.safe_load(output)]
    assert hard_limits(made) == {"gpu": 0, name: 4} | others
    assert "web in a would get 4 of its 5 pods" in errors
    assert re.search(
        rf"is given .*{name}(?s:.*)free GPUs for it on n\n", command("explain", "-na", "deploy/web")[1]
    )
    assert command("quota", "--check")[0] == 0


def test_pods_of_a_job_are_held_to_one_model_and_a_deployments_are_not(assigning, command):
    job = controller("a", "train", {"gpu": 1}, replicas=None)
    job["spec"]["parallelism"] = 4
    assigning.objects["jobs"] = [job]
    assigning.objects["deployments"] = [controller("a", "web", {"gpu": 1}, replicas=4)]
    errors = command("quota", "-n", "a", "--assign", "gpu-a100=2", "gpu-h100=3")[2]
    assert re.findall(r"(\S+) in a would get (\d)", errors) == [("train", "3")]


def test_quotas_by_priority_class_are_closed_only_if_they_count_every_pod(assigning, command):
    def scoped(operator, count):
        made = json_of(command, "quota", "-n", "a", "--assign", count, "--name", operator.lower())
        rule = {"scopeName": "PriorityClass", "operator": operator, "values": ["high"]}
        made["spec"]["scopeSelector"] = {"matchExpressions": [rule]}
        return made

    assigning.objects["resourcequotas"] = [scoped("In", "gpu-h100=1")]
    assert command("quota", "--check")[0] == 2
    assert json_of(command, "usage", "-n", "a")["namespaces"]["a"]["nvidia.com/gpu-a100"]["quota"] is None
    assigning.objects["resourcequotas"].append(scoped("NotIn", "gpu-a100=1"))
    assert command("quota", "--check")[0] == 0
    for priority, model in (("high", "gpu-h100"), ("low", "gpu-a100")):
        assigning.objects["jobs"] = [controller("a", "j", {"gpu": 1}, priorityClassName=priority)]
        assert f"is given nvidia.com/{model}," in command("explain", "-n", "a", "job/j")[1]


@pytest.mark.parametrize(
    ("policies", "words"),
    [
        ([policy(closes_quotas=True)], "needs nvdp's controller, and no installed chart.*is refused"),
        ([], "needs nvdp's controller, and no installed chart.*is given none"),
    ],
)
def test_cluster_that_cannot_assign_is_named_with_what_is_left(aliased, command, policies, words):
    aliased.objects["validatingadmissionpolicies"] = policies
    status, output, errors = command("quota", "-n", "a", "--assign", "gpu-a100=1")
    assert (status, "nvdp.local/assign" in output, bool(re.search(words, errors))) == (0, True, True)


def test_each_workload_whose_next_pod_would_be_refused_is_named(assigning, command):
    def warned(*arguments):
        status, _, errors = command("quota", "-n", "a", *arguments)
        assert status == 0
        return dict(re.findall(r"warning: \S+ (\S+) in a (.*)", errors))

    on_h100 = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
    assigning.objects |= {
        "deployments": [
            controller("a", "web", {"gpu": 1}, replicas=2),
            controller("a", "cpu", {}),
            controller("b", "elsewhere", {"gpu": 1}),
        ],
        "replicasets": [owned(controller("a", "web-1", {"gpu": 1}), "Deployment", "web")],
        "statefulsets": [controller("a", "picky", {"gpu": 1}, nodeSelector=on_h100)],
        "jobs": [
            controller("a", "pinned", {"gpu-a100": 1}, nodeName="a"),
            controller("a", "huge", {"gpu": 9}),
        ],
        "pods": [
            *[owned(pod("a", "a", wanting({"gpu": 1})), "ReplicaSet", "web-1")] * 2,
            owned(pod("a", "h", wanting({"gpu": 1, "gpu-h100": 1})), "Job", "ray", "batch.volcano.sh"),
        ],
    }
    assert "only beside nvidia.com/gpu-a100" in warned("gpu-a100=3")["web"]
    found = warned("--assign", "gpu-a100=3")
    assert found.keys() == {"picky", "pinned", "huge", "ray"}  # its own pods leave room for web's next
    assert "no model of the quota" in found["picky"]
    assert "sets nodeName" in found["pinned"]
    assert warned("--assign", "gpu-a100=2")["web"].startswith("would get 1 of its 2 pods")
    found = warned("--assign", "gpu-a100=20", "gpu-h100=2")
    assert found.keys() == {"pinned", "huge"}
    assert "no node with nvidia.com/gpu-a100 has 9 of them" in found["huge"]


@pytest.mark.parametrize(
    ("counts", "closes_quotas", "passable"),
    [
        (["gpu-a100=1", "gpu-h100=3", "gpu=3"], True, ["gpu-a100"]),
        (["gpu-a100=0", "gpu=3"], True, ["gpu-a100", "gpu-h100"]),
        (["gpu-a100=1", "gpu-h100=2"], False, ["gpu-a100", "gpu-h100"]),
        (["gpu-a100=1", "gpu-h100=2"], True, []),
        (["--assign", "gpu-a100=1", "gpu=3"], True, []),
        (["gpu=3"], True, []),
    ],
)
def test_check_calls_a_quota_open_if_the_base_can_pass_a_models_limit(
    aliased, command, counts, closes_quotas, passable
):
    aliased.objects["validatingadmissionpolicies"] = [policy(closes_quotas=closes_quotas)]
    aliased.objects["resourcequotas"] = [json_of(command, "quota", "-n", "a", *counts)]
    status, output, _ = command("quota", "--check", "-o", "json")
    listed = [name.partition("/")[2] for entry in json.loads(output)["open"] for name in entry["names"]]
    assert (status, listed) == (2 if passable else 0, passable)


def test_aliases_that_share_gpus_are_warned_of(assigning, command):
    assigning.objects["nodes"] = [
        served_node("a", {"resources": {"aliases": ["gpu-{model}", "large"]}}, "8xa100")
    ]
    _, output, errors = command("quota", "-n", "a", "gpu-a100=1", "large=4")
    assigning.objects["resourcequotas"] = [yaml.safe_load(output)]
    words = "through nvidia.com/large=4 a namespace can hold more than nvidia.com/gpu-a100=1"
    assert words in errors and words in command("quota", "--check")[2]


def test_yunikorn_manifest_repeats_what_was_applied_to_the_namespace_and_nothing_else(aliased, command):
    live = namespace("a", level="restricted", served="1", by_hand="1")
    applied = {"metadata": {"labels": {"level": "baseline", "removed": "1"}, "annotations": {"owner": "x"}}}
    live["metadata"] |= {
        "annotations": {
            "owner": "x",
            "kubectl.kubernetes.io/last-applied-configuration": json.dumps(applied),
        },
        "managedFields": [
            {
                "manager": "kubectl",
                "operation": "Apply",
                "fieldsV1": {"f:metadata": {"f:labels": {"f:served": {}}}},
            }
        ],
    }
    aliased.objects["namespaces"] = [live]
    arguments = ("quota", "-n", "a", "gpu=1", "--format=yunikorn")
    metadata = json_of(command, *arguments)["metadata"]
    assert metadata["labels"] == {"level": "restricted", "served": "1"}
    assert list(metadata["annotations"]) == ["owner", "yunikorn.apache.org/namespace.quota"]
    assert command(*arguments)[2] == ""

    aliased.forbidden = {"namespaces"}
    *safe, annotation = shlex.split(command(*arguments)[2].partition("This is safe: ")[2])
    assert safe == ["kubectl", "annotate", "--overwrite", "namespace", "a"]
    assert annotation == "=".join(list(metadata["annotations"].items())[1])


def test_product_label_of_a_node_with_two_models_is_not_taken_for_both(assigning, command):
    mixed = served_node("n", MIXED_ALIASES, "a100-t4")
    mixed["metadata"]["labels"]["nvidia.com/gpu.product"] = product = "NVIDIA-A100-SXM4-40GB"
    assigning.objects["nodes"] = [mixed]
    assigning.objects["jobs"] = [
        controller("a", "j", {"gpu": 1}, nodeSelector={"nvidia.com/gpu.product": product})
    ]
    assigning.objects["resourcequotas"] = [
        json_of(command, "quota", "-n", "a", "--assign", "gpu-t4=1", "gpu-a100=1")
    ]
    assert "is given nvidia.com/gpu-a100," in command("explain", "-n", "a", "job/j")[1]


def test_assignment_warns_on_a_cluster_with_karpenter(api, command):
    api.objects["nodes"] = [served_node("a", ALIASES, "8xa100")]
    arguments = ("quota", "-n", "team", "--assign", "gpu-a100=1")
    assert "Karpenter" not in command(*arguments)[2]
    api.objects["nodes"].append(node("no-gpus", {"karpenter.sh/nodepool": "cpu"}))
    assert "Karpenter adds no node for a pod that asks for nvidia.com/gpu-a100" in command(*arguments)[2]


@pytest.mark.parametrize("offline", [[], ["--node=a100-t4", "--alias=gpu-{model}"]])
def test_alias_that_a_node_with_two_models_withholds_is_refused_with_that_reason(api, command, offline):
    api.objects["nodes"] = [served_node("n", ALIASES, "a100-t4")]
    status, _, errors = command("quota", "-n", "a", "gpu-a100=1", *offline)
    assert (status, "--force" in errors) == (2, False)
    assert re.search("on .*, the alias nvidia.com/gpu-a100 is not offered: .* may get GPU 2", errors)
