import json

import pytest
import yaml

from tests.support.api_server import node

OFFLINE = ("quota", "-n", "team-a", "--node=a100-t4", "--node=workstation", "--default-gpu-name={model}")
LIMITS = {"nvidia.com/a100": 1, "nvidia.com/rtx3090": 0, "nvidia.com/rtx4090": 0, "nvidia.com/t4": 5}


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


def test_yunikorn_annotation_has_the_same_limits_and_is_never_all_zero(command):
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
