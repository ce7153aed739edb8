"""The controller's Deployment, webhook and rights."""

import json
import re

import pytest

from tests.e2e.charts import CHART, CONTROLLER, FULL_NAME, rendered
from tests.e2e.rendering.manifests import (
    controller_of,
    env_of,
    one,
    rights_of,
)


def test_controller_needs_no_gpu_and_nothing_of_its_node_whatever_the_plugin_needs():
    values = {
        "tolerations": [{"operator": "Exists"}, {"key": "gpu", "operator": "Exists"}],
        "nodeSelector": {"a": "b"},
    }
    pod = controller_of(
        rendered(values, "-f", CHART / "values-gpu-operator.yaml", "-f", CHART / "values-hardened.yaml")
    )
    assert not {"runtimeClassName", "hostPID", "initContainers"} & pod.keys()
    assert (pod["nodeSelector"], pod["tolerations"]) == (
        {"kubernetes.io/os": "linux"},
        values["tolerations"][1:],
    )
    assert "hostPath" not in json.dumps(pod)
    assert env_of(pod["containers"][0])["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert pod["containers"][0]["securityContext"]["runAsNonRoot"] is True


def test_on_openshift_the_platform_picks_the_controllers_user():
    pod = controller_of(rendered({}, "--api-versions=security.openshift.io/v1"))
    assert "runAsUser" not in pod["containers"][0]["securityContext"]


def test_each_selector_finds_only_its_own_pods():
    manifests = rendered({"mps": {"enabled": True}, "metrics": {"podMonitor": {"enabled": True}}})
    owners = [each for each in manifests if "template" in each.get("spec", {})]
    for each in manifests:
        if selector := each.get("spec", {}).get("selector"):
            wanted = selector.get("matchLabels", selector).items()
            found = [
                owner for owner in owners if wanted <= owner["spec"]["template"]["metadata"]["labels"].items()
            ]
            assert [owner["metadata"]["name"] for owner in found] == [each["metadata"]["name"]]


@pytest.mark.parametrize("name", ["1st.gpus", "g" * 63])
def test_service_has_a_valid_name_whatever_the_release_is_called(name):
    (service,) = (each for each in rendered({"fullnameOverride": name}) if each["kind"] == "Service")
    assert re.fullmatch("[a-z][-a-z0-9]{0,62}", service["metadata"]["name"])


def test_recovery_is_the_controllers_alone_and_brings_its_right_to_evict():
    assert "pods/eviction" not in rights_of(rendered({}), CONTROLLER)
    manifests = rendered(
        {"recovery": {"evictOverShare": True, "graceSeconds": 0}}, "-f", CHART / "values-fleet.yaml"
    )
    assert env_of(controller_of(manifests)["containers"][0]).items() > {
        *((name, "true") for name in ("EVICT_ON_FAULT", "DELETE_REJECTED_PODS", "EVICT_OVER_SHARE")),
        ("EVICT_GRACE_SECONDS", "0"),
    }
    assert rights_of(manifests, CONTROLLER)["pods/eviction"] == "create"
    assert rights_of(manifests, FULL_NAME) == rights_of(rendered({}), FULL_NAME)
    assert "EVICT" not in json.dumps(one(manifests, "DaemonSet", FULL_NAME))


def test_controller_can_read_no_secret_and_change_no_webhook_but_its_own():
    manifests = rendered({})
    rights = rights_of(manifests, CONTROLLER) | rights_of(manifests, CONTROLLER, "Role")
    assert (rights["secrets"], rights["leases"]) == ("create", "create")
    assert "mutatingwebhookconfigurations" not in rights
    assert "patch" in rights[f"mutatingwebhookconfigurations/{CONTROLLER}"]


def test_switches_that_are_off_reach_the_controller_and_the_commands_alike():
    manifests = rendered({"admission": {"aliases": {"addBase": False}, "closedQuotas": {"assign": False}}})
    assert not {"--add-base", "--assign"} & set(controller_of(manifests)["containers"][0]["args"])
    labels = {key: value for each in manifests for key, value in each["metadata"]["labels"].items()}
    assert (labels["nvdp.local/adds-base"], labels["nvdp.local/assigns"]) == ("false", "false")


def test_pods_with_no_gpu_reach_the_webhook_only_where_quotas_can_be_closed():
    def webhooks(values):
        return [
            hook["name"]
            for hook in one(rendered(values), "MutatingWebhookConfiguration", CONTROLLER)["webhooks"]
        ]

    assert webhooks({}) == ["gpus.nvdp.local", "variables.nvdp.local"]
    assert webhooks({"admission": {"closedQuotas": {"enabled": False}}}) == ["gpus.nvdp.local"]
