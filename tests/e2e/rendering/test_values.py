"""What the chart makes of values as people write them."""

import json

import pytest
import yaml

from tests import PROJECT
from tests.e2e.charts import CONTROLLER, FULL_NAME, helm, rendered, with_config
from tests.e2e.rendering.manifests import (
    aliased,
    env_of,
    host_folders,
    main_container,
    one,
    pods,
)
from tests.e2e.rig import Refused, run
from tests.support.configs import named, shared
from tests.support.plugin import nvdp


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
        ({"mixedAliases": {"enabled": True}, "fence": {"enabled": False}}, "set fence.enabled=true"),
        (
            {"controller": {"enabled": False}, "recovery": {"evict": True}},
            "recovery.evict is the controller's",
        ),
        (
            {"controller": {"enabled": False}, "admission": {"defaultModel": {"enabled": True}}},
            "set controller.enabled=true",
        ),
        ({"devicePlugin": {"env": [{"name": "A"}]}}, "`devicePlugin.env`.*use extraEnv"),
        ({"devicePlugin": {"config": {"name": "a"}}}, "config.name"),
        ({"devicePlugin": {"migStrategy": "mixed"}}, "set migStrategy at the top level"),
        ({"existingConfigMap": "a"}, "use config.name"),
        ({"runtimeClassname": "nvidia"}, "write runtimeClassName"),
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
    daemon_set = one(rendered(values), "DaemonSet", FULL_NAME)
    assert daemon_set["metadata"]["namespace"] == "gpu"
    assert not {"affinity", "nodeSelector", "tolerations"} & set(daemon_set["spec"]["template"]["spec"])


def test_values_reused_from_the_first_release_lack_the_newer_keys_and_still_render():
    newer = ["aliases", "fence", "status", "preflight", "viewerRole", "serviceAccount", "resourceNames"]
    newer += ["extraVolumes", "extraVolumeMounts", "networkResources", "controller", "recovery"]
    values = dict.fromkeys(newer) | {"metrics": dict.fromkeys(["rules", "dashboard"])}
    values["admission"] = dict.fromkeys(["aliases", "closedQuotas", "ownNode"])
    assert rendered(values) == rendered({})
    assert rendered(values | {"fence": {"enabled": True, "timeoutSeconds": None}}) == rendered({})


def test_extra_variable_replaces_the_charts_in_every_container():
    extra = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": value} for value in ("0", "0,1")]
    extra += [{"name": "NODE_NAME", "value": "a"}, {"name": "COUNT", "value": 1000000}]
    for pod in pods({"extraEnv": extra, "mps": {"enabled": True}, "fence": {"enabled": True}}):
        container = pod["spec"]["containers"][0]
        assert len(env_of(container)) == len(container["env"])
        assert container["env"][-3:] == [*extra[1:3], {"name": "COUNT", "value": "1000000"}]


def test_users_account_gets_the_rights_and_users_volumes_are_mounted():
    values = {"serviceAccount": {"name": "mine"}}
    values["extraVolumes"] = [{"name": "certs", "hostPath": {"path": "/etc/pki"}}]
    values["extraVolumeMounts"] = [{"name": "certs", "mountPath": "/certs", "readOnly": True}]
    manifests = rendered(values)
    pod = one(manifests, "DaemonSet", FULL_NAME)["spec"]["template"]
    assert [each["metadata"]["name"] for each in manifests if each["kind"] == "ServiceAccount"] == [
        CONTROLLER
    ]
    (subject,) = one(manifests, "ClusterRoleBinding", FULL_NAME)["subjects"]
    assert pod["spec"]["serviceAccountName"] == subject["name"] == "mine"
    assert "kube-system:mine" in str(one(manifests, "ValidatingAdmissionPolicy", f"{FULL_NAME}-own-node"))
    assert host_folders(pod)["/certs"] == ("/etc/pki", False)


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


def test_static_manifest_is_the_charts():
    static = PROJECT / "deployments/static/nvdp.yaml"
    assert static.read_text() == run(PROJECT / "scripts/render-static"), "run `make static`"


@pytest.mark.parametrize(("given", "passed"), [(True, "on"), (False, "off"), ("auto", "auto"), (None, None)])
def test_memory_limits_may_be_a_bare_on_or_off(given, passed):
    assert env_of(main_container({"memoryLimits": given})).get("MEMORY_LIMITS") == passed
