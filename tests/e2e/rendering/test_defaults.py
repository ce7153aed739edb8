"""What an install gets with no values, and where a default steps back."""

import json
import re

import pytest

from tests.e2e.charts import CHART, FULL_NAME, MINIMAL_VALUES, helm, rendered, with_config
from tests.e2e.rendering.manifests import (
    aliased,
    controller_of,
    env_of,
    kinds,
    one,
)
from tests.e2e.rig import Refused
from tests.support.configs import shared

SWITCHES = {"NVDP_FENCE", "PUBLISH_STATUS", "REMOTE_COMMANDS", "MIXED_ALIASES"}
POLICY = "ValidatingAdmissionPolicy"
OFF = {"enabled": False}
# What `--reuse-values` hands the chart after an install of 0.2.0: that release's defaults, and no newer key.
REUSED = {
    **dict.fromkeys(["fence", "status", "remoteCommands", "preflight", "mixedAliases"], OFF),
    **dict.fromkeys(["controller", "defaultAlias"]),
    "admission": {"aliases": OFF, "closedQuotas": OFF},
    "devicePlugin": {"enableHostPID": False},
    "recovery": {"evictOverShare": None},
}


def names_of(manifests, kind):
    return {each["metadata"]["name"].removeprefix(FULL_NAME) for each in manifests if each["kind"] == kind}


def plugin_of(manifests):
    return one(manifests, "DaemonSet", FULL_NAME)["spec"]["template"]["spec"]


def switches_of(manifests):
    return SWITCHES & env_of(plugin_of(manifests)["containers"][0]).keys()


def test_plain_install_has_every_promise_on_and_removes_no_pod():
    manifests = rendered({})
    env = env_of(plugin_of(manifests)["containers"][0])
    assert (env["DEFAULT_ALIAS"], env["MIXED_ALIASES"], switches_of(manifests)) == (
        "gpu-{model}",
        "auto",
        SWITCHES,
    )
    assert plugin_of(manifests)["hostPID"] is True
    assert (
        names_of(manifests, POLICY)
        == names_of(manifests, f"{POLICY}Binding")
        == {
            *("-aliases", "-closed-quotas", "-bindings", "-visible-devices"),
            *("-own-node", "-own-events", "-own-pod-events"),
        }
    )
    (controller,) = controller_of(manifests)["containers"]
    assert {"--add-base", "--assign", "--closed-quotas"} < set(controller["args"])
    assert env_of(controller).keys() == {"LOG_FORMAT", "NVIDIA_VISIBLE_DEVICES"}
    assert len(names_of(manifests, "Job")) == 1


def test_render_is_the_same_each_time_with_no_secret_and_no_policy_that_can_crash_a_server():
    files = [f"--values={CHART}/values-{name}.yaml" for name in ("hardened", "fleet")]
    manifests = rendered({}, *files, "--kube-version=1.30.0")
    assert manifests == rendered({}, *files, "--kube-version=1.36.0")
    assert not {"Secret", "MutatingAdmissionPolicy"} & {each["kind"] for each in manifests}
    assert not [each for each in manifests if each["kind"] == POLICY and "variables" in each["spec"]]
    assert "caBundle" not in json.dumps(manifests)


def test_minimal_values_give_one_pod_with_no_capability_and_no_api_access():
    objects = rendered(with_config(shared(gpu=2)), *MINIMAL_VALUES)
    assert [manifest["kind"] for manifest in objects] == ["ConfigMap", "DaemonSet"]
    spec = plugin_of(objects)
    assert spec["automountServiceAccountToken"] is False
    assert not {"DEFAULT_ALIAS", *SWITCHES} & env_of(spec["containers"][0]).keys()
    assert spec["containers"][0]["securityContext"] == {
        "runAsUser": 0,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }


def test_reused_values_stay_minimal_and_bring_the_controller_only_for_work_that_it_took_over():
    assert rendered(REUSED) == rendered({}, *MINIMAL_VALUES)
    aliases = rendered(REUSED | {"admission": {"aliases": {"enabled": True}, "closedQuotas": OFF}})
    assert "--add-base" in controller_of(aliases)["containers"][0]["args"]
    evicts = rendered(REUSED | {"recovery": {"evict": True}})
    assert "EVICT_ON_FAULT" in env_of(controller_of(evicts)["containers"][0])
    assert switches_of(evicts) == {"PUBLISH_STATUS"}


def test_before_1_30_the_defaults_that_need_a_policy_step_back_and_say_so():
    old = "--kube-version=1.29.3-eks"
    manifests = rendered({}, old)
    assert (names_of(manifests, POLICY), switches_of(manifests)) == (set(), set())
    assert controller_of(manifests)["containers"][0]["args"][-1] == "--add-base"
    assert re.search("(?s)ownNode.enabled=false.*no quota is closed", helm("template", {}, old))
    assert switches_of(rendered({"admission": {"ownNode": OFF}}, old)) == SWITCHES
    with pytest.raises(Refused, match=r"admission\.ownNode\.enabled=false"):
        rendered({"fence": {"enabled": True}}, old)
    with pytest.raises(Refused, match="admission policies need"):
        rendered({"admission": {"closedQuotas": {"enabled": True}}}, old)

    assert "Deployment" not in kinds({}, "--kube-version=1.27.0")
    assert "webhook needs Kubernetes 1.28" in helm("template", {}, "--kube-version=1.27.0")


@pytest.mark.parametrize(
    ("values", "note", "absent"),
    [
        ({"serviceAccount": {"create": False}}, "set serviceAccount.name", "NVDP_FENCE"),
        ({"aliases": ["a"]} | with_config(aliased("a=gpu.shared")), "is an alias of", "--add-base"),
    ],
)
def test_values_that_an_earlier_release_took_turn_a_default_off_and_do_not_fail(values, note, absent):
    assert note in helm("install", values, "--dry-run=client").partition("NOTES:")[2]
    assert absent not in helm("template", values)


def preflight(values):
    (job,) = (each for each in rendered(values) if each["kind"] == "Job")
    return job


def test_preflight_is_another_job_whenever_it_would_check_something_else():
    changes = [
        {},
        {"migStrategy": "mixed"},
        {"image": {"tag": "new"}},
        *(with_config(shared(gpu=n)) for n in (2, 3)),
    ]
    assert len({preflight(values)["metadata"]["name"] for values in changes}) == len(changes)


def test_default_preflight_waits_for_nothing_that_the_release_may_be_about_to_create():
    values = {"config": {"name": "theirs"}, "serviceAccount": {"name": "theirs"}}
    values["extraEnv"] = [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "theirs", "key": "a"}}}]
    assert "theirs" not in json.dumps(preflight(values))
    assert "--all-keys" in json.dumps(preflight(values | {"preflight": {"enabled": True}}))
