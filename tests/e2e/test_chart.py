import json

import pytest

from tests import PROJECT
from tests.e2e.charts import CHART, rendered
from tests.e2e.rig import Refused, kubectl, run
from tests.support.configs import partitioned, shared, text_of
from tests.support.plugin import nvdp


@pytest.fixture
def plugin():
    """These tests start nothing, so there is nothing to clear up."""


def pods(values, *flags):
    return [each["spec"]["template"] for each in rendered(values, *flags) if each["kind"] == "DaemonSet"]


def main_container(values):
    return pods(values)[0]["spec"]["containers"][0]


def env_of(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def with_config(config):
    return {"config": {"map": {"only": text_of(config)}}}


def test_static_manifest_is_the_charts_and_is_accepted():
    static = PROJECT / "deployments/static/nvdp.yaml"
    assert static.read_text() == run(PROJECT / "scripts/render-static"), "run `make static`"
    assert "daemonset.apps" in kubectl("apply", "--dry-run=server", "-f", static)


def test_single_config_needs_no_capability_and_no_api_access():
    objects = rendered(with_config(shared(gpu=2)))
    assert [each["kind"] for each in objects] == ["ConfigMap", "DaemonSet"]
    spec = objects[1]["spec"]["template"]["spec"]
    assert spec["automountServiceAccountToken"] is False
    assert spec["containers"][0]["securityContext"] == {
        "runAsUser": 0,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }


@pytest.mark.parametrize(
    ("values", "added", "privileged"),
    [
        ({"migStrategy": "mixed"}, ["SYS_ADMIN"], None),
        (with_config({"flags": {"migStrategy": "single"}}), ["SYS_ADMIN"], None),
        (with_config("version: v1\n# partitioning: later"), None, None),
        ({"config": {"name": "mine"}}, ["SYS_ADMIN"], None),
        ({"config": {"name": "mine"}, "migStrategy": "none"}, None, None),
        ({"imex": {"createChannels": True}}, ["MKNOD"], None),
        (with_config(partitioned(7)), None, True),
        ({"compatWithCPUManager": True}, None, True),
    ],
)
def test_privilege_is_added_only_where_needed(values, added, privileged):
    context = main_container(values)["securityContext"]
    assert (context.get("capabilities", {}).get("add"), context.get("privileged")) == (added, privileged)


def test_stock_values_reach_the_daemon_as_it_reads_them():
    values = {"migStrategy": "single", "failOnInitError": False, "deviceListStrategy": "envvar,cdi-cri"}
    values |= {"deviceIDStrategy": "index", "gdsEnabled": True, "defaultGpuName": "gpu-{model}"}
    env = env_of(main_container(values))
    assert (env["FAIL_ON_INIT_ERROR"], env["GDS_ENABLED"], env["DEVICE_ID_STRATEGY"]) == (
        "false",
        "true",
        "index",
    )
    planned = json.loads(nvdp("plan", "--node=workstation", "-o", "json", **env).stdout)
    assert list(planned["resources"]) == ["nvidia.com/gpu-rtx3090", "nvidia.com/gpu-rtx4090"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"migStrategy": "both"}, "migStrategy"),
        ({"migStratgy": "none"}, "migStratgy"),
        ({"image": {"repository": "mirror.example/nvidia/k8s-device-plugin"}}, "names the stock plugin"),
        ({"config": {"name": "a", "map": {"b": ""}}}, "keep one"),
        ({"config": {"map": {"a": "", "b": ""}}}, "set config.default"),
        ({"updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}, "maxSurge must be 0"),
        ({"nfd": {"enabled": True}}, "no Node Feature Discovery"),
        ({"gfd": {"enabled": True}, "devicePlugin": {"enabled": False}}, "needs devicePlugin"),
        ({"namespaceOverride": "default"}, "allowDefaultNamespace"),
    ],
)
def test_value_that_cannot_be_honoured_fails_with_the_reason(values, words):
    with pytest.raises(Refused, match=words):
        rendered(values)


def test_operator_mode_follows_the_pause_label_and_has_the_pod_label():
    (pod,) = pods({}, "-f", CHART / "values-gpu-operator.yaml")
    assert pod["metadata"]["labels"]["app"] == "nvidia-device-plugin-daemonset"
    assert pod["spec"]["nodeSelector"] == {"nvidia.com/gpu.deploy.device-plugin": "true"}


def test_kubelet_root_moves_both_folders():
    paths = [v["hostPath"]["path"] for v in pods({"kubelet": {"root": "/k0s/"}})[0]["spec"]["volumes"][1:3]]
    assert paths == ["/k0s/device-plugins", "/k0s/pod-resources"]


def test_every_part_at_once_is_valid_and_text_stays_text():
    config = text_of(shared("mps", gpu=2)) + '\n# "{{ .Release.Name }}"\n---\n'
    values = {"config": {"map": {"default": config, "1": {"version": "v1"}}}, "gfd": {"enabled": True}}
    values |= {"metrics": {"podMonitor": {"enabled": True}}, "admission": {"defaultModel": {"enabled": True}}}
    objects = rendered(values, "-f", CHART / "values-hardened.yaml", "-f", CHART / "values-gpu-operator.yaml")
    by_kind = {each["kind"]: each for each in objects}
    assert by_kind["ConfigMap"]["data"] == {"default": config, "1": "version: v1"}
    assert by_kind["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["honorLabels"] is True
    assert by_kind["DaemonSet"]["spec"]["template"]["spec"]["containers"][0]["command"] == [
        "nvdp",
        "mps-daemon",
    ]
    listed = {
        "apiVersion": "v1",
        "kind": "List",
        "items": [each for each in objects if each["kind"] != "PodMonitor"],
    }
    assert (
        kubectl("apply", "--dry-run=server", "-f", "-", stdin=json.dumps(listed)).count("created")
        == len(objects) - 1
    )
