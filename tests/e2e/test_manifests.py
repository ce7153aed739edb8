"""The rendered chart and the static manifest, as the real API server takes them. No pod here runs."""

import json

import pytest
import yaml

from tests import PROJECT
from tests.e2e.charts import CHART, helm, refusal, rendered
from tests.e2e.rig import get, kubectl, namespace
from tests.support.configs import shared, text_of


@pytest.fixture
def plugin():
    """These tests start no plugin."""


def test_static_manifest_is_accepted():
    assert "daemonset.apps" in kubectl("apply", "--dry-run=server", "-f", PROJECT / "deployments/static")


def test_every_part_at_once_is_valid_and_applies_again_after_an_edit_and_text_stays_text():
    config = text_of(shared("mps", gpu=2)) + '\n# "{{ .Release.Name }}"\n---\n'
    values = {"config": {"map": {"default": config, "1": {"version": "v1"}}}, "gfd": {"enabled": True}}
    values["admission"] = {"defaultModel": {"enabled": True}}
    files = [f"--values={CHART}/values-{name}.yaml" for name in ("hardened", "gpu-operator", "fleet")]
    for strategy in ("none", "mixed"):
        manifests = helm("template", values | {"migStrategy": strategy}, *files)
        kubectl("apply", "-f", "-", stdin=manifests)
    stored = get("-n", "kube-system", "configmap/gpus-nvidia-device-plugin-configs")
    assert stored["data"] == {"default": config, "1": "version: v1"}
    kubectl("delete", "-f", "-", stdin=manifests)


def test_controller_and_preflight_meet_the_restricted_pod_security_standard():
    team = namespace("restricted")
    kubectl("label", "namespace", team, "pod-security.kubernetes.io/enforce=restricted")
    specs = [
        each["spec"]["template"]["spec"] for each in rendered({}) if each["kind"] in ("Deployment", "Job")
    ]
    assert len(specs) == 2
    for spec in specs:
        assert refusal({}, team, **spec | {"serviceAccountName": "default"}) == ""


def test_pods_keep_the_pull_secrets_of_the_account_that_they_had_before():
    team = namespace("private")
    secrets = [{"name": "registry"}]
    kubectl("-n", team, "patch", "serviceaccount/default", "-p", json.dumps({"imagePullSecrets": secrets}))
    release = json.loads(helm("install", {"namespaceOverride": team}, "--dry-run=server", "-o", "json"))
    pods = [
        each["spec"]["template"]["spec"]
        for each in yaml.safe_load_all(release["manifest"])
        if "template" in each.get("spec", {})
    ]
    assert [pod["imagePullSecrets"] for pod in pods] == [secrets] * 2
