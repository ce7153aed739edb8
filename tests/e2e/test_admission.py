"""What the chart's validating policies refuse on the real API server, with no controller to help a pod."""

import json
from functools import partial

import pytest

from tests.e2e.charts import FULL_NAME, helm, installed, only_policies, refusal, stored_pod, with_config
from tests.e2e.rig import Pod, Refused, container, get, kubectl, namespace
from tests.support.waiting import eventually

CONFIG = {
    "resources": {
        "gpus": [{"pattern": "*T4", "name": "gpu-t4"}, {"pattern": "*L4", "name": "example.com/{model}"}],
        "aliases": [
            "gpu-{model}",
            {"name": "gpu-large", "patterns": ["*A100*"]},
            {"name": "gpu-shared-{model}", "of": "gpu.shared"},
            {"name": "slice-{profile}"},
        ],
    },
    "imex": {"domains": [{"name": "imex-a", "channel": 1}]},
}
A100 = {"gpu": 1, "gpu-a100": 1}
ONLY_A100 = "nvidia.com/gpu=nvidia.com/gpu-a100"
EVERY_GPU = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]


@pytest.fixture
def plugin():
    """These tests start no plugin."""


def create_quota(team, hard, only_with_alias="", name="gpus", **scopes):
    metadata = {"name": name, "labels": {"nvdp.local/closed": "true"}}
    if only_with_alias:
        metadata["annotations"] = {"nvdp.local/only-with-alias": only_with_alias}
    spec = {"hard": {f"requests.nvidia.com/{name}": str(count) for name, count in hard.items()}} | scopes
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": spec}
    kubectl("apply", "-n", team, "-f", "-", stdin=json.dumps(quota))
    eventually(lambda: "used" in get("-n", team, f"quota/{name}")["status"])


def close_quota(team, hard, only_with_alias=""):
    create_quota(team, hard, only_with_alias)
    eventually(lambda: "does not list" in refusal({"b200": 1}, team))


def asking_for(limits):
    """For names with another domain."""
    return {"containers": [{"name": "main", "image": "x", "resources": {"limits": limits}}]}


def scope(name, operator, *values):
    return {
        "scopeSelector": {"matchExpressions": [{"scopeName": name, "operator": operator, "values": values}]}
    }


NEAR = {"topologyKey": "zone", "labelSelector": {}}
SCOPED_PODS = [
    {},
    {"priorityClassName": "high"},
    {"priorityClassName": "low"},
    {"activeDeadlineSeconds": 60},
    {"activeDeadlineSeconds": 60, "priorityClassName": "high"},
    {"initContainers": [{"name": "first", "image": "x", "resources": {"requests": {"cpu": "1"}}}]},
    {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [NEAR]}}},
    {
        "affinity": {
            "podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [NEAR | {"namespaces": ["a"]}]}
        }
    },
    {
        "affinity": {
            "podAntiAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [
                    {"weight": 1, "podAffinityTerm": NEAR | {"namespaceSelector": {}}}
                ]
            }
        }
    },
]
SCOPES = [
    *({"scopes": [name]} for name in ("Terminating", "NotTerminating", "BestEffort", "NotBestEffort")),
    *({"scopes": [name]} for name in ("PriorityClass", "CrossNamespacePodAffinity")),
    scope("PriorityClass", "In", "high"),
    scope("PriorityClass", "NotIn", "high"),
    scope("PriorityClass", "DoesNotExist"),
    scope("Terminating", "Exists"),
    scope("PriorityClass", "In", "high", "low") | {"scopes": ["NotTerminating"]},
]


class TestAliasesAndClosedQuotas:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def policies(cls):
        values = only_policies("aliases", "closedQuotas") | with_config(CONFIG)
        with installed(values | {"networkResources": ["fabric-*"]}):
            eventually(lambda: bool(refusal({"gpu-a100": 1, "gpu": 2})))
            yield

    @pytest.mark.parametrize(
        ("asked", "base"),
        [
            ({"gpu-a100": 2}, {"gpu": 2}),
            ({"gpu-a100": 2, "gpu-large": 2}, {"gpu": 2}),
            ({"gpu-shared-a100": 3}, {"gpu.shared": 3}),
            ({"gpu-shared-a100": 3, "gpu-h100": 1}, {"gpu.shared": 3, "gpu": 1}),
            ({"slice-1g.5gb": 1}, {"gpu": 1}),
            ({"gpu-t4": 1}, {}),
            ({"gpu-t4.shared": 1}, {}),
            ({"slice-1g.5gb.shared": 1}, {}),
            ({"gpu-a100": 0, "gpu": 1}, {}),
        ],
        ids=str,
    )
    def test_alias_needs_its_base_and_a_real_name_needs_nothing(self, asked, base):
        assert ("the same GPUs" in refusal(asked), refusal(asked | base)) == (bool(base), "")

    @pytest.mark.parametrize("kind", ["containers", "initContainers"])
    @pytest.mark.parametrize("asked", [{"gpu-a100": 1, "gpu": 2}, {"gpu-a100": 1, "gpu": 0}], ids=str)
    def test_unequal_counts_are_refused_with_what_to_write(self, kind, asked):
        message = refusal({}, **{kind: [container("odd", asked)]})
        assert 'container "odd"' in message
        assert 'write "nvidia.com/gpu-a100: 1" and "nvidia.com/gpu: 1"' in message

    def test_two_aliases_with_different_counts_are_refused(self):
        assert "the same GPUs" in refusal(A100 | {"gpu-large": 2})

    def test_policies_tell_the_cluster_commands_the_aliases(self):
        policies = get("validatingadmissionpolicies", "-l", "nvdp.local/aliases=true")["items"]
        names = [policy["metadata"]["name"] for policy in policies]
        assert names == [f"{FULL_NAME}-aliases", f"{FULL_NAME}-closed-quotas"]
        for policy in policies:
            told = json.loads(policy["metadata"]["annotations"]["nvdp.local/aliases"])
            assert {"name": "nvidia.com/gpu-shared-{model}", "of": "nvidia.com/gpu.shared"} in told["aliases"]
            assert "nvidia.com/gpu-t4" in told["notAliases"]

    def test_closed_quota_refuses_every_gpu_name_that_it_does_not_list(self):
        team = namespace("closed")
        close_quota(team, A100, ONLY_A100)
        assert refusal(A100, team) == ""
        assert "kubernetes.io/hostname: node-1" in refusal(A100, team, nodeName="node-1")
        for name in ("gpu-h100", "mig-1g.5gb", "gpu.shared", "rtx6090"):
            message = refusal(A100 | {name: 1}, team)
            assert f"does not list nvidia.com/{name}," in message
            assert "nvidia.com/gpu-a100" in message
        assert "does not list" in refusal({}, team, initContainers=[container("first", {"mig-1g.5gb": 1})])
        assert "does not list example.com/l4" in refusal({}, team, **asking_for({"example.com/l4": 1}))
        assert "add the same number of: nvidia.com/gpu-a100" in refusal({"gpu": 1}, team)
        assert "only together" in refusal(A100, team, initContainers=[container("first", {"gpu": 1})])

        for limits in ({}, {"gpu-h100": 0}, {"hostdev": 1, "mlnxnics": 1, "sriov_rdma": 1, "fabric-a": 1}):
            assert refusal(limits, team) == ""
        assert refusal({}, team, **asking_for({"amd.com/gpu": 1, "rdma/hca": 1})) == ""
        assert refusal({"gpu": 1, "gpu-h100": 1}) == ""

    def test_scoped_quota_is_closed_to_exactly_the_pods_that_kubernetes_counts_against_it(self):
        for name in ("high", "low"):
            kubectl("create", "priorityclass", name, "--value=1")
        teams = [namespace(f"scoped-{number}") for number in range(len(SCOPES))]
        for team, scopes in zip(teams, SCOPES, strict=True):
            create_quota(team, {"gpu": 0}, **scopes)
        for team, scopes in zip(teams, SCOPES, strict=True):
            counted = ["exceeded quota" in refusal({"gpu": 1}, team, **pod) for pod in SCOPED_PODS]
            closed = ["does not list" in refusal({"gpu-t4": 1}, team, **pod) for pod in SCOPED_PODS]
            assert closed == counted, scopes
            assert set(counted) == {True, False}, scopes

    def test_under_a_closed_quota_only_a_privileged_container_may_name_its_own_gpus(self):
        def said(team, kind="containers", **fields):
            return refusal({}, team, **{kind: [container("own", {}, **fields)]})

        team = namespace("variables")
        assert said(team, env=EVERY_GPU) == ""
        close_quota(team, {"gpu": 1})
        eventually(lambda: "may not set NVIDIA_VISIBLE_DEVICES" in said(team, env=EVERY_GPU))
        assert "may not set" in said(team, "initContainers", env=EVERY_GPU)
        by_name = {
            "name": "NVIDIA_VISIBLE_DEVICES",
            "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}},
        }
        assert "may not set" in said(team, env=[by_name])
        assert said(team, env=EVERY_GPU, securityContext={"privileged": True}) == ""
        assert said(team, env=[EVERY_GPU[0] | {"value": "void"}]) == ""

        Pod("a", {}, team, schedulerName="none")
        debug = ("debug", "-n", team, "a", "--image=x", "--profile=general")
        kubectl(*debug)
        with pytest.raises(Refused, match="may not set"):
            kubectl(*debug, "--env=NVIDIA_VISIBLE_DEVICES=all")
        kubectl("delete", "-n", team, "pod/a")

    def test_tenant_may_not_bind_a_pod_past_the_scheduler_under_a_quota_by_model(self):
        team = namespace("binding")
        kubectl("-n", team, "create", "role", "all", "--verb=*", "--resource=pods,bindings,pods/binding")
        kubectl("-n", team, "create", "rolebinding", "all", "--role=all", "--user=tenant")
        close_quota(team, A100, ONLY_A100)
        Pod("own", A100, team, schedulerName="none")
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "own"}}
        binding = json.dumps(binding | {"target": {"name": "node-1"}})
        for path in ("bindings", "pods/own/binding"):
            url = f"/api/v1/namespaces/{team}/{path}?dryRun=All"
            with pytest.raises(Refused, match="only a scheduler of the whole cluster"):
                kubectl("create", "--as=tenant", "--raw", url, "-f", "-", stdin=binding)
            assert "Success" in kubectl(
                "create", "--as=system:kube-scheduler", "--raw", url, "-f", "-", stdin=binding
            )
        kubectl("delete", "-n", team, "pod/own")

    def test_base_with_a_count_of_its_own_may_be_asked_for_alone(self):
        team = namespace("counted")
        close_quota(team, {"gpu": 4, "gpu-a100": 1})
        assert refusal({"gpu": 3}, team) == ""
        kubectl("label", "-n", team, "quota/gpus", "nvdp.local/closed-")
        eventually(lambda: refusal({"gpu-t4": 1}, team), "")


class TestDenyDeviceVariables:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def policy(cls):
        with installed(only_policies("denyDeviceVariables")):
            eventually(lambda: bool(refusal({}, containers=[container("own", {}, env=EVERY_GPU)])))
            yield

    @pytest.mark.parametrize(
        "fields",
        [
            {"env": EVERY_GPU},
            {
                "env": [
                    {
                        "name": "NVIDIA_VISIBLE_DEVICES",
                        "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}},
                    }
                ]
            },
            {"env": [{"name": "NVIDIA_IMEX_CHANNELS", "value": "1"}]},
            {"volumeMounts": [{"name": "v", "mountPath": "/var/run/nvidia-container-devices/all"}]},
        ],
    )
    @pytest.mark.parametrize("kind", ["containers", "initContainers"])
    def test_pod_may_not_name_its_own_devices_outside_system_namespaces(self, kind, fields):
        spec = {kind: [container("own", {}, **fields)], "volumes": [{"name": "v", "emptyDir": {}}]}
        assert "ask for the resource" in refusal({}, **spec)
        assert stored_pod({}, "kube-system", **spec)["spec"][kind][0]["name"] == "own"

    @pytest.mark.parametrize("value", ["void", "none"])
    def test_pod_may_hide_the_gpus_from_itself(self, value):
        env = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": value}]
        assert refusal({}, containers=[container("own", {}, env=env)]) == ""

    def test_debug_container_may_not_name_its_own_devices_either(self):
        pod = Pod("a", {}).running()
        with pytest.raises(Refused, match="ask for the resource"):
            kubectl("debug", "a", "--image=x", "--profile=general", "--env=NVIDIA_VISIBLE_DEVICES=all")
        pod.delete()


DEVICE_ANNOTATIONS = [
    *("cdi.k8s.io/gpu", "nvidia.cdi.k8s.io/container.main", "cdi-devices.nri.io/pod", "cdi.nri.io/pod"),
    *("devices.nri.io", "cdi-devices.noderesource.dev/container.main", "devices.gke.io/container.main"),
]


def test_device_annotation_is_refused_by_every_route_and_an_older_pod_can_still_be_changed():
    team = namespace("annotating")
    waiting = {"schedulerName": "none", "containers": [container("main", {})]}
    every_gpu = "nvidia.com/gpu=all"
    kept, unused = "nvidia.cdi.k8s.io/container.main", "nvidia.cdi.k8s.io/container.later"

    def create(name, annotations):
        metadata = {"name": name, "annotations": annotations}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": waiting}
        kubectl("create", "-n", team, "-f", "-", stdin=json.dumps(pod))

    def patch(name, change, *flags):
        kubectl("patch", "-n", team, f"pod/{name}", *flags, "-p", json.dumps(change))

    def annotate(name, annotations, *flags):
        patch(name, {"metadata": {"annotations": annotations}}, *flags)

    def bind(name, annotations, path):
        binding = {"apiVersion": "v1", "kind": "Binding", "target": {"name": "elsewhere"}}
        binding["metadata"] = {"name": name, "annotations": annotations}
        url = f"/api/v1/namespaces/{team}/{path}"
        kubectl("create", "--raw", url, "-f", "-", stdin=json.dumps(binding))

    def debug(name, container_name, *flags):
        kubectl("debug", "-n", team, name, "--image=x", "--profile=general", "-c", container_name, *flags)

    def is_guarded():
        own_devices = [container("own", {}, env=[{"name": "NVIDIA_IMEX_CHANNELS", "value": "1"}])]
        return bool(refusal({}, team, containers=own_devices))

    # With no policy, each of these routes does put the annotation on the pod.
    eventually(lambda: not is_guarded())
    create("older", {kept: "nvidia.com/gpu=0"})
    debug("older", "first", "--env=NVIDIA_VISIBLE_DEVICES=all")
    annotate("older", {unused: every_gpu}, "--subresource=status")
    create("bound", {})
    bind("bound", {kept: every_gpu}, "bindings")
    assert get("-n", team, "pod/older")["metadata"]["annotations"][unused] == every_gpu
    assert get("-n", team, "pod/bound")["metadata"]["annotations"][kept] == every_gpu
    create("clean", {})

    with installed(only_policies("denyDeviceVariables")):
        eventually(is_guarded)
        for attempt in (
            *(partial(annotate, "clean", {key: every_gpu}) for key in DEVICE_ANNOTATIONS),
            partial(create, "new", {kept: every_gpu}),
            partial(annotate, "clean", {kept: every_gpu}, "--subresource=status"),
            partial(bind, "clean", {kept: every_gpu}, "bindings"),
            partial(bind, "clean", {kept: every_gpu}, "pods/clean/binding"),
            partial(annotate, "older", {kept: every_gpu}),
            partial(debug, "older", "second", "--env=NVIDIA_VISIBLE_DEVICES=all"),
        ):
            with pytest.raises(Refused, match="ask for the resource"):
                attempt()
        with pytest.raises(Refused, match="names the new container"):
            debug("older", "later")

        # These two subresources drop a change of the metadata.
        annotate("clean", {kept: every_gpu}, "--subresource=resize")
        url = f"/api/v1/namespaces/{team}/pods/clean/ephemeralcontainers"
        pod = get("-n", team, "pod/clean")
        pod["metadata"]["annotations"] = {kept: every_gpu}
        kubectl("replace", "--raw", url, "-f", "-", stdin=json.dumps(pod))
        assert "annotations" not in get("-n", team, "pod/clean")["metadata"]

        patch("older", {"metadata": {"labels": {"a": "b"}, "annotations": {"netdevices.nri.io/pod": "b"}}})
        patch("older", {"status": {"message": "seen"}}, "--subresource=status")
        debug("older", "second")
        annotate("older", {kept: None})
        bind("clean", {"note": "a"}, "pods/clean/binding")
        assert [one["name"] for one in get("-n", team, "pod/older")["spec"]["ephemeralContainers"]] == [
            "first",
            "second",
        ]
        kubectl("delete", "-n", team, "pods", "--all", "--force")


def test_quotas_close_again_when_the_policy_comes_back():
    """The API server stops watching a policy's parameters when the policy goes."""
    for round_number in (1, 2):
        team = namespace(f"round-{round_number}")
        with installed(only_policies("closedQuotas")):
            close_quota(team, {"gpu": 1})
        eventually(lambda team=team: refusal({"b200": 1}, team), "")


def test_aliases_of_a_configmap_that_the_chart_cannot_read_can_be_listed():
    values = only_policies() | {"config": {"name": "theirs"}, "resourceNames": ["t4"]}
    values["admission"]["aliases"] = {"enabled": True, "names": ["{model}"]}
    with installed(values):
        eventually(lambda: 'write "nvidia.com/a100: 2" and "nvidia.com/gpu: 2"' in refusal({"a100": 2}))
        for limits in ({"a100": 2, "gpu": 2}, {"gpu": 1}, {"t4": 1}, {"hostdev": 1}, {"mig-1g.5gb": 1}):
            assert refusal(limits) == ""


def test_default_policies_refuse_no_name_that_may_be_real():
    no_pods = {"nodeSelector": {"example.com/none": "true"}, "controller": {"enabled": False}}
    with installed(no_pods, "--no-hooks"):
        # For a moment the API server may still apply the policy of the test before, and then none.
        eventually(lambda: not refusal({"gpu-shared": 1}) and "the same GPUs" in refusal({"gpu-a100": 1}))
        for limits in (A100, {"gpu-shared": 1}, {"gpu-memory": 4, "gpu": 1}, {"gpu-a100.shared": 1}):
            assert refusal(limits) == ""
        assert refusal({"gpu": 1}, nodeName="node-1", containers=[container("own", {}, env=EVERY_GPU)]) == ""

        helm("upgrade", no_pods | {"config": {"name": "theirs"}}, "--no-hooks")
        eventually(lambda: refusal({"gpu-a100": 1}), "")
