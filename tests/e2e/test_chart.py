"""What the chart renders from values as people write them."""

import json
import re

import pytest
import yaml

from nvdp.config import reader
from nvdp.config.files import envelope
from nvdp.config.name_table import NameTable
from nvdp.config.settings import Settings
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.kube.objects import Metadata, Object
from tests import PROJECT
from tests.e2e.charts import CHART, FULL_NAME, helm, rendered, with_config
from tests.e2e.rig import Refused, get, kubectl, run
from tests.support.configs import domains, named, partitioned, shared, text_of
from tests.support.plugin import nvdp


@pytest.fixture
def plugin():
    """These tests start nothing, so there is nothing to clear up."""


def pods(values, *flags):
    return [
        manifest["spec"]["template"]
        for manifest in rendered(values, *flags)
        if manifest["kind"] == "DaemonSet"
    ]


def main_container(values):
    return pods(values)[0]["spec"]["containers"][0]


def env_of(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def host_folders(pod):
    """By path in the first container: the path on the host, and whether it is writable."""
    hosts = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["spec"]["volumes"]}
    mounts = pod["spec"]["containers"][0]["volumeMounts"]
    return {mount["mountPath"]: (hosts[mount["name"]], not mount.get("readOnly")) for mount in mounts}


def kinds(values, *flags):
    return [manifest["kind"] for manifest in rendered(values, *flags)]


def aliased(*aliases):
    return text_of({"resources": {"aliases": aliases}})


def test_static_manifest_is_the_charts_and_is_accepted():
    static = PROJECT / "deployments/static/nvdp.yaml"
    assert static.read_text() == run(PROJECT / "scripts/render-static"), "run `make static`"
    assert "daemonset.apps" in kubectl("apply", "--dry-run=server", "-f", static.parent)


def test_single_config_needs_no_capability_and_no_api_access():
    objects = rendered(with_config(shared(gpu=2)))
    assert [manifest["kind"] for manifest in objects] == ["ConfigMap", "DaemonSet"]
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
        ({"namespace": "a", "namespaceOverride": "b"}, "keep namespaceOverride"),
        ({"legacyDaemonsetAPI": True}, "set legacyDaemonsetAPI=false"),
        ({"args": ["--fail-on-init-error=false"]}, "`args`.*failOnInitError.*extraEnv"),
        (shared(gpu=2), "`sharing`.*config.map"),
        (named(t4="*T4"), "`resources.gpus`.*config.map"),
        ({"config": {"data": {"a": ""}}}, "use config.map"),
        ({"mps": None}, "`mps` is null"),
        ({"affinity": ["a"]}, "affinity"),
        ({"aliases": ["gpu-{modle}"]}, "aliases"),
        (with_config("flags: ["), "config.map.only is not a config"),
        (with_config("v\0e\0r\0"), "save the file as UTF-8"),
        ({"fence": {"enabled": True}, "serviceAccount": {"create": False}}, "set serviceAccount.name"),
        ({"mixedAliases": {"enabled": True}}, "set fence.enabled=true"),
        ({"config": {"name": "a"}, "admission": {"aliases": {"enabled": True}}}, "admission.aliases.names"),
        ({"aliases": ["gpu"]}, "nvidia.com/gpu is an alias in aliases and a real name"),
        ({"aliases": ["gpu-{model}"], "defaultGpuName": "gpu-{Model}"}, "a real name in defaultGpuName"),
        (
            {"config": {"map": {"default": aliased("t4"), "b": "Resources: {GPUs: {Name: nvidia.com/t4}}"}}},
            "nvidia.com/t4 is an alias in config.map.default and a real name in config.map.b",
        ),
        (
            {"aliases": ["a"], "admission": {"aliases": {"enabled": True}}}
            | with_config(aliased({"name": "a", "of": "gpu.shared"})),
            "cannot tell which to add",
        ),
    ],
)
def test_value_that_cannot_be_honoured_fails_with_the_reason(values, words):
    with pytest.raises(Refused, match=words):
        rendered(values)


def test_values_of_old_stock_releases_and_of_parent_charts_are_taken():
    values = {
        "legacyDaemonsetAPI": False,
        "namespace": "gpu",
        "enabled": True,
        "global": {"a": 1},
        "args": [],
    }
    values |= {
        key: [] for key in ("affinity", "nodeSelector", "resources", "podAnnotations", "updateStrategy")
    }
    values |= {"tolerations": {}, "migStrategy": "", "config": {"map": []}, "gfd": {"sleepInterval": "60s"}}
    (daemon_set,) = rendered(values)
    assert daemon_set["metadata"]["namespace"] == "gpu"
    assert not {"affinity", "nodeSelector", "tolerations"} & set(daemon_set["spec"]["template"]["spec"])


def test_values_reused_from_the_first_release_lack_the_newer_keys_and_still_render():
    newer = ["aliases", "fence", "status", "preflight", "viewerRole", "serviceAccount", "resourceNames"]
    newer += ["extraVolumes", "extraVolumeMounts", "networkResources"]
    values = dict.fromkeys(newer) | {"metrics": dict.fromkeys(["rules", "dashboard"])}
    values["admission"] = dict.fromkeys(["aliases", "closedQuotas", "ownNode"])
    assert rendered(values) == rendered({})
    assert kinds(values | {"fence": {"enabled": True, "timeoutSeconds": None}}) == kinds(
        {"fence": {"enabled": True}}
    )


def test_extra_variable_replaces_the_charts_in_every_container():
    extra = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": value} for value in ("0", "0,1")]
    extra += [{"name": "NODE_NAME", "value": "a"}, {"name": "COUNT", "value": 1000000}]
    for pod in pods({"extraEnv": extra, "mps": {"enabled": True}, "fence": {"enabled": True}}):
        container = pod["spec"]["containers"][0]
        assert len(env_of(container)) == len(container["env"])
        assert container["env"][-3:] == [*extra[1:3], {"name": "COUNT", "value": "1000000"}]


def test_users_account_gets_the_rights_and_users_volumes_are_mounted():
    values = {"serviceAccount": {"name": "mine"}, "fence": {"enabled": True}}
    values["extraVolumes"] = [{"name": "certs", "hostPath": {"path": "/etc/pki"}}]
    values["extraVolumeMounts"] = [{"name": "certs", "mountPath": "/certs", "readOnly": True}]
    by_kind = {manifest["kind"]: manifest for manifest in rendered(values)}
    pod = by_kind["DaemonSet"]["spec"]["template"]
    assert "ServiceAccount" not in by_kind
    assert pod["spec"]["serviceAccountName"] == by_kind["ClusterRoleBinding"]["subjects"][0]["name"] == "mine"
    assert "kube-system:mine" in str(by_kind["ValidatingAdmissionPolicy"]["spec"]["matchConditions"])
    assert host_folders(pod)["/certs"] == ("/etc/pki", False)


@pytest.mark.parametrize(
    ("values", "rights"),
    [
        ({"config": {"name": "a"}}, {"nodes": "get watch"}),
        ({"fence": {"enabled": True}}, {"nodes": "get watch", "nodes/status": "patch", "pods": "list watch"}),
        (
            {"status": {"enabled": True}},
            {"nodes": "get", "nodes/status": "patch", "pods": "list watch", "events": "create patch"},
        ),
        (
            {"recovery": {"evict": True}},
            {"nodes": "get watch", "pods": "list watch", "pods/eviction": "create", "events": "create patch"},
        ),
        ({"recovery": {"deleteRejected": True}}, {"nodes": "get", "pods": "list watch delete"}),
        ({"remoteCommands": {"enabled": True}}, {"nodes": "get watch", "nodes/status": "patch"}),
    ],
)
def test_each_switch_brings_only_the_rights_that_it_needs(values, rights):
    roles = {role["metadata"]["name"]: role for role in rendered(values) if role["kind"] == "ClusterRole"}
    rules = roles[FULL_NAME]["rules"]
    assert {resource: " ".join(rule["verbs"]) for rule in rules for resource in rule["resources"]} == rights


@pytest.mark.parametrize(
    ("values", "variable", "policies"),
    [
        ({"recovery": {"evict": True}}, "EVICT_ON_FAULT", {"own-node", "evict", "evict-label"}),
        ({"recovery": {"deleteRejected": True}}, "DELETE_REJECTED_PODS", {"own-node", "delete"}),
        ({"remoteCommands": {"enabled": True}}, "REMOTE_COMMANDS", {"own-node"}),
    ],
)
def test_each_recovery_switch_alone_brings_its_variable_and_its_policies(values, variable, policies):
    manifests = rendered(values)
    (daemons,) = [manifest for manifest in manifests if manifest["kind"] == "DaemonSet"]
    assert env_of(daemons["spec"]["template"]["spec"]["containers"][0]).keys() >= {variable, "NODE_NAME"}
    bound = {m["spec"]["policyName"] for m in manifests if m["kind"] == "ValidatingAdmissionPolicyBinding"}
    assert bound == {f"{FULL_NAME}-{policy}" for policy in policies}


def test_config_in_another_configmap_makes_no_folder_in_the_hosts_etc_unless_it_needs_cdi():
    def below_etc(values):
        (pod,) = pods({"config": {"name": "mine"}} | values)
        return [host for host, _ in host_folders(pod).values() if str(host).startswith("/etc")]

    assert (below_etc({}), below_etc({"cdi": {"enabled": True}})) == ([], ["/etc/cdi"])


def test_grace_of_no_seconds_is_passed_on():
    (pod,) = pods({"recovery": {"evict": True, "graceSeconds": 0}})
    assert env_of(pod["spec"]["containers"][0])["EVICT_GRACE_SECONDS"] == "0"


def test_grace_period_outlasts_the_fence():
    (pod,) = pods({"fence": {"enabled": True, "timeoutSeconds": 60}})
    assert env_of(pod["spec"]["containers"][0])["FENCE_TIMEOUT"] == "60"
    assert pod["spec"]["terminationGracePeriodSeconds"] == 75


def test_plugin_sees_the_hosts_processes_only_if_asked():
    assert "hostPID" not in pods({})[0]["spec"]
    assert pods({"devicePlugin": {"enableHostPID": True}})[0]["spec"]["hostPID"] is True


def test_old_api_server_is_told_what_it_lacks():
    with pytest.raises(Refused, match=r"admission\.ownNode\.enabled=false"):
        rendered({"fence": {"enabled": True}}, "--kube-version=1.29.3-eks")
    fleet = ["-f", CHART / "values-fleet.yaml"]
    assert "MutatingAdmissionPolicy" not in kinds({}, *fleet, "--kube-version=1.30.0")
    stable = "--api-versions=admissionregistration.k8s.io/v1/MutatingAdmissionPolicy"
    assert kinds({}, *fleet, stable).count("MutatingAdmissionPolicy") == 2
    told = {"admission": {"aliases": {"addBase": True}}}
    assert kinds(told, *fleet).count("MutatingAdmissionPolicy") == 2
    told["admission"]["closedQuotas"] = {"assign": False}
    assert kinds(told, *fleet).count("MutatingAdmissionPolicy") == 1


def test_labels_without_node_feature_discovery_bring_a_warning_with_the_cure():
    cure = "Install Node Feature Discovery from its own chart"
    notes = helm("install", {"gfd": {"enabled": True}}, "--dry-run=client").partition("NOTES:")[2]
    assert cure in notes
    assert cure in helm("template", {"gfd": {"enabled": True}})
    assert cure not in helm("template", {"gfd": {"enabled": True}, "nfd": {"enabled": False}})


def test_rules_and_dashboard_are_installed_as_they_are_at_their_released_paths():
    values = {"metrics": {"rules": {"enabled": True}, "dashboard": {"enabled": True}}}
    by_kind = {manifest["kind"]: manifest for manifest in rendered(values)}
    monitoring = PROJECT / "deployments/monitoring"
    assert by_kind["PrometheusRule"]["spec"] == yaml.safe_load((monitoring / "rules.yaml").read_text())
    assert by_kind["ConfigMap"]["data"] == {"nvdp.json": (monitoring / "dashboard.json").read_text()}
    assert by_kind["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"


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


def test_every_part_at_once_is_valid_and_text_stays_text():
    config = text_of(shared("mps", gpu=2)) + '\n# "{{ .Release.Name }}"\n---\n'
    values = {"config": {"map": {"default": config, "1": {"version": "v1"}}}, "gfd": {"enabled": True}}
    values |= {"metrics": {"podMonitor": {"enabled": True}}, "admission": {"defaultModel": {"enabled": True}}}
    files = [f"--values={CHART}/values-{name}.yaml" for name in ("hardened", "gpu-operator", "fleet")]
    version = get("node/node-1")["status"]["nodeInfo"]["kubeletVersion"]
    objects = rendered(values, *files, "--no-hooks", f"--kube-version={version}")
    by_kind = {manifest["kind"]: manifest for manifest in objects}
    assert by_kind["ConfigMap"]["data"] == {"default": config, "1": "version: v1"}
    assert by_kind["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["honorLabels"] is True
    assert by_kind["DaemonSet"]["spec"]["template"]["spec"]["containers"][0]["command"] == [
        "nvdp",
        "mps-daemon",
    ]
    listed = {
        "apiVersion": "v1",
        "kind": "List",
        "items": [manifest for manifest in objects if manifest["kind"] != "PodMonitor"],
    }
    assert (
        kubectl("apply", "--dry-run=server", "-f", "-", stdin=json.dumps(listed)).count("created")
        == len(objects) - 1
    )


def keys(**configs):
    return {"config": {"map": {key: text_of(config) for key, config in configs.items()}}}


BY_MODEL = {"resources": {"defaultGpuName": "gpu-{model}"}}
SHARE_ALL = {"sharing": {"mps": {"renameByDefault": True, "replicas": 2}}}
NAME_CORPUS = {
    **{path.name: with_config(path.read_text()) for path in sorted(PROJECT.glob("config/*.yaml"))},
    "no config": {"aliases": ["gpu-{model}"], "migStrategy": "mixed"},
    "letters of RoCE": with_config(named(**{"gpu-preprocess": "*T4", "a100-rdma": "*A100*"})),
    "bare placeholder": keys(default=aliased("{model}", "example.com/{product}", "slice-{profile}")),
    "word beside a placeholder": keys(default=BY_MODEL, large=aliased("gpu-large")),
    "base after =": keys(default=aliased("shared-{model}=gpu.shared", "gpu-{Model}")),
    "commas": keys(default="resources: {aliases: 'a, b = gpu.shared'}"),
    "more fixed text": keys(default=aliased("gpu-{model}", "gpu-shared-{model}=gpu.shared")),
    "everything shared": keys(default=BY_MODEL | SHARE_ALL | domains(team=1), b=shared(rename=True, t4=2)),
    "value outranks": keys(default=BY_MODEL) | {"defaultGpuName": "card", "aliases": ["gpu-a100=card"]},
    "slices under single": {"migStrategy": "single", "aliases": ["mig-{profile}"]},
    "clash of a TITAN": keys(default=BY_MODEL, desk=aliased("gpu-titan-rtx")),
    "clash of a model": keys(default=BY_MODEL, big=aliased("gpu-rtx6000-ada")),
    "clash of a slice": keys(default={"flags": {"migStrategy": "mixed"}}, b=aliased("mig-1g.5gb")),
    "clash of replicas": keys(default=shared(rename=True, gpu=2), b=aliased("gpu.shared")),
    "clash of a base": keys(default=aliased("a", "b=a")),
    "clash of bases": keys(default=aliased("a"), b=aliased("a=gpu.shared")),
}
PROBES = """gpu gpu.shared gpu-a100 gpu-a100.shared gpu-large gpu-80gb gpu-shared-a100 shared-a100 a100 a b t4
    t4.shared card team mig-1g.5gb mig-1g.10gb.me slice-1g.5gb slice-1g.5gb.shared gpu-preprocess
    gpu-preprocess.shared preprocess gpu-rdma a100-rdma a100-rdma.shared ipoib hostdev roce_gdr my_rdma bf3-p0
    example.com/l4 example.com/l4.shared amd.com/gpu rdma/hca""".split()  # noqa: SIM905


def what_the_policy_decides(policy, name):
    """Whether the name is nvdp's own, and its base, from the tables that the policy's CEL looks it up in."""
    variables = {variable["name"]: variable["expression"] for variable in policy["spec"]["variables"]}
    own = re.search(r'matches\((".*")\)\s+\? name in (\[.*\])\s+: .*matches\((".*")\)', variables["unlisted"])
    network, spelled_out, listed = map(json.loads, own.groups())
    if re.search(network, name):
        is_own = name in spelled_out
    else:
        is_own = name.startswith("nvidia.com/") or bool(re.search(listed, name))
    fitting = (
        row["base"] for row in json.loads(variables["baseByPattern"]) if re.search(row["pattern"], name)
    )
    return is_own, json.loads(variables["baseByName"]).get(name, next(fitting)) or None


@pytest.mark.parametrize("case", NAME_CORPUS)
def test_chart_daemon_and_commands_agree_on_what_each_name_is(case):
    values = NAME_CORPUS[case] | {
        "admission": {"closedQuotas": {"enabled": True}, "aliases": {"enabled": True}}
    }
    configs = reader.read_all(envelope.of_file("values.yaml", json.dumps(values).encode()), {}).values()
    assert all(isinstance(config, Settings) for config in configs) != case.startswith("clash")
    if case.startswith("clash"):
        with pytest.raises(Refused, match="rename one"):
            rendered(values)
        return
    table = NameTable.of(configs)
    (policy,) = (m for m in rendered(values) if "nvdp.local/closed-quotas" in m["metadata"].get("labels", {}))
    told = json.loads(policy["metadata"]["annotations"]["nvdp.local/aliases"])
    assert set(told["notAliases"]) == table.real
    assert {alias["name"]: alias["of"] for alias in told["aliases"]} == table.aliases
    commands = ResourceNames()
    commands.add_policy(Object(Metadata(annotations=policy["metadata"]["annotations"])))
    for name in (probe if "/" in probe else f"nvidia.com/{probe}" for probe in PROBES):
        expected = table.is_own(name), table.base_of(name)
        assert what_the_policy_decides(policy, name) == expected, name
        assert (commands.is_gpu(name), commands.base_of(name)) == expected, name
