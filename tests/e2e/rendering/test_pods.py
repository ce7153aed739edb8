"""What the plugin's pod and the MPS pod get, and no more."""

import pytest
import yaml

from tests.e2e.charts import CHART, FULL_NAME, MINIMAL_VALUES, rendered, with_config
from tests.e2e.rendering.manifests import (
    env_of,
    host_folders,
    main_container,
    pods,
    rights_of,
)
from tests.support.configs import partitioned, shared


@pytest.mark.parametrize(
    ("values", "added", "privileged"),
    [
        ({"migStrategy": "mixed"}, ["SYS_ADMIN"], None),
        (with_config({"flags": {"migStrategy": "single"}}), ["SYS_ADMIN"], None),
        (with_config("version: v1\n# partitioning: later"), None, None),
        ({"config": {"name": "mine"}}, ["SYS_ADMIN"], None),
        ({"config": {"name": "mine"}, "migStrategy": "none"}, None, None),
        (with_config("flags: {migStrategy: &strategy mixed}"), ["SYS_ADMIN"], None),
        (with_config("\ufeffFLAGS:\r\n  MigStrategy: Mixed\r\n"), ["SYS_ADMIN"], None),
        (with_config('{\n\t"flags": {\n\t\t"migStrategy": "single"\n\t}\n}'), ["SYS_ADMIN"], None),
        (with_config("---\n---\nflags:\n\xa0\xa0migStrategy: single\n...\n"), ["SYS_ADMIN"], None),
        (with_config("a: &a {migStrategy: single}\nflags: {<<: *a}"), ["SYS_ADMIN"], None),
        (with_config("flags:\nsharing:\npartitioning: {mig: {}}"), None, None),
        (with_config(""), None, None),
        ({"imex": {"createChannels": True}}, ["MKNOD"], None),
        (with_config(partitioned(7)), None, True),
        ({"compatWithCPUManager": True}, None, True),
    ],
)
def test_privilege_is_added_only_where_needed(values, added, privileged):
    context = main_container(values)["securityContext"]
    assert (context.get("capabilities", {}).get("add"), context.get("privileged")) == (added, privileged)


@pytest.mark.parametrize(
    ("config", "daemon_sets"),
    [
        ("sharing: {mps: {}, timeSlicing: {replicas: 2}}", 1),
        ("sharing: {mps: {resources: []}}", 1),
        ("sharing: {MPS: {replicas: 2}}", 2),
        ("sharing: {mps: {resources: {name: gpu, replicas: 2}}}", 2),
    ],
)
def test_mps_daemon_runs_only_for_a_config_that_shares_with_mps(config, daemon_sets):
    assert len(pods(with_config(config))) == daemon_sets


def test_config_in_another_configmap_makes_no_folder_in_the_hosts_etc_unless_it_needs_cdi():
    def below_etc(values):
        (pod,) = pods({"config": {"name": "mine"}} | values)
        return [host for host, _ in host_folders(pod).values() if str(host).startswith("/etc")]

    assert (below_etc({}), below_etc({"cdi": {"enabled": True}})) == ([], ["/etc/cdi"])


def test_grace_period_outlasts_the_fence():
    (pod,) = pods({"fence": {"enabled": True, "timeoutSeconds": 60}})
    assert env_of(pod["spec"]["containers"][0])["FENCE_TIMEOUT"] == "60"
    assert pod["spec"]["terminationGracePeriodSeconds"] == 75


def test_operator_mode_finds_the_driver_and_waits_for_the_toolkit_in_both_pods():
    plugin, mps = pods({"mps": {"enabled": True}}, "-f", CHART / "values-gpu-operator.yaml")
    for pod in (plugin, mps):
        assert "toolkit-ready" in pod["spec"]["initContainers"][0]["command"][-1]
        assert env_of(pod["spec"]["containers"][0])["DRIVER_READY_FILE"] == "/validations/driver-ready"
        assert host_folders(pod)["/host"] == ("/", False)
        assert host_folders(pod)["/validations"] == ("/run/nvidia/validations", False)
    assert host_folders(plugin)["/usr/local/nvidia/toolkit"] == ("/usr/local/nvidia/toolkit", False)
    assert env_of(mps["spec"]["containers"][0])["MPS_SHM_SIZE"] == "50%"

    (pod,) = pods({"gpuOperator": {"enabled": True}, "nvidiaDriverRoot": "/opt/driver"})
    assert "DRIVER_READY_FILE" not in env_of(pod["spec"]["containers"][0])
    assert "/host" not in host_folders(pod)


def test_operator_mode_has_the_operators_defaults():
    (pod,) = pods(with_config(shared(gpu=2)), "-f", CHART / "values-gpu-operator.yaml")
    env = env_of(pod["spec"]["containers"][0])
    assert (env["MIG_STRATEGY"], env["FALLBACK_STRATEGIES"], env["PASS_DEVICE_SPECS"]) == (
        "single",
        "empty",
        "true",
    )
    assert "NODE_NAME" in env


@pytest.mark.parametrize(
    ("values", "dev"),
    [
        ({}, "/dev"),
        ({"nvidiaDriverRoot": "/driver"}, "/driver/dev"),
        ({"gpuOperator": {"enabled": True}}, "/dev"),
    ],
)
def test_partitioning_can_make_the_device_nodes_of_its_slices(values, dev):
    (pod,) = pods(values | with_config(partitioned(7)))
    assert host_folders(pod)["/host/dev"] == (dev, True)


def test_operator_mode_follows_the_pause_label_and_has_the_pod_label():
    (pod,) = pods({}, "-f", CHART / "values-gpu-operator.yaml")
    assert pod["metadata"]["labels"]["app"] == "nvidia-device-plugin-daemonset"
    assert pod["spec"]["nodeSelector"] == {"nvidia.com/gpu.deploy.device-plugin": "true"}


def test_kubelet_root_moves_both_folders():
    paths = [v["hostPath"]["path"] for v in pods({"kubelet": {"root": "/k0s/"}})[0]["spec"]["volumes"][1:3]]
    assert paths == ["/k0s/device-plugins", "/k0s/pod-resources"]


def test_partitioning_sees_the_hosts_processes_even_where_they_are_otherwise_hidden():
    assert "hostPID" not in pods({}, *MINIMAL_VALUES)[0]["spec"]
    assert pods(with_config(partitioned(7)), *MINIMAL_VALUES)[0]["spec"]["hostPID"] is True


@pytest.mark.parametrize(
    ("values", "rights"),
    [
        ({"config": {"name": "a"}}, {"nodes": "get watch"}),
        ({"fence": {"enabled": True}}, {"nodes": "get watch", "nodes/status": "patch", "pods": "list watch"}),
        (
            {"status": {"enabled": True}},
            {"nodes": "get", "nodes/status": "patch", "pods": "list watch", "events": "create patch"},
        ),
        ({"remoteCommands": {"enabled": True}}, {"nodes": "get watch", "nodes/status": "patch"}),
    ],
)
def test_each_switch_brings_only_the_rights_that_it_needs(values, rights):
    minimal = yaml.safe_load(MINIMAL_VALUES[1].read_text())
    assert rights_of(rendered(minimal | values), FULL_NAME) == rights
