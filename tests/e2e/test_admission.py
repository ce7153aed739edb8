"""The chart's admission policies, on the real API server. No pod here is stored."""

import json
from functools import partial

import pytest

from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.choice.admission import Admission, default_model
from nvdp.fleet.quota import limits as quota_limits
from nvdp.fleet.quota import manifests
from nvdp.kube.client import api
from tests.e2e.charts import FULL_NAME, installed, only_policies, refusal, rendered, stored_pod, with_config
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
SIDECAR = {"restartPolicy": "Always"}


@pytest.fixture
def plugin():
    """These tests start no plugin."""


def counts(stored_container):
    """Its limits, which its requests must equal."""
    resources = stored_container["resources"]
    assert resources.get("limits") == resources.get("requests")
    return {name.removeprefix("nvidia.com/"): int(n) for name, n in resources.get("limits", {}).items()}


def granted(limits, namespace="default", **spec):
    return counts(stored_pod(limits, namespace, **spec)["spec"]["containers"][0])


def gains(name, limits, namespace="default"):
    """For waits. Each policy takes effect at its own moment, so a pod can be refused in between."""
    try:
        return name in granted(limits, namespace)
    except Refused:
        return False


def tolerates_gpu_taint(pod):
    return "nvidia.com/gpu" in [toleration.get("key") for toleration in pod["spec"]["tolerations"]]


def namespace_with_default(model):
    name = namespace(f"default-{model}")
    kubectl("label", "namespace", name, f"nvidia.com/default-gpu={model}")
    eventually(lambda: gains(model, {"gpu": 1}, name))
    return name


def close_quota(team, hard, only_with_alias=""):
    metadata = {"name": "gpus", "labels": {"nvdp.local/closed": "true"}}
    if only_with_alias:
        metadata["annotations"] = {"nvdp.local/only-with-alias": only_with_alias}
    spec = {"hard": {f"requests.nvidia.com/{name}": str(count) for name, count in hard.items()}}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": spec}
    kubectl("apply", "-n", team, "-f", "-", stdin=json.dumps(quota))
    eventually(lambda: "used" in get("-n", team, "quota/gpus")["status"])
    eventually(lambda: "does not list" in refusal({"gpu-b200": 1}, team))


def asking_for(limits):
    """For names with another domain."""
    return {"containers": [{"name": "main", "image": "x", "resources": {"limits": limits}}]}


def affinity(key, operator, *values):
    term = {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"affinity": {"nodeAffinity": required}}


def selecting(**labels):
    return {
        "nodeSelector": {key if key == "pool" else f"nvidia.com/gpu.{key}": v for key, v in labels.items()}
    }


ASSIGNED = {"gpu-l40": 2, "gpu-a100": 4, "gpu-shared-l40": 3}
NODE_LABELS = """gpu-l40=nvidia.com/gpu.family=ada-lovelace gpu-a100=nvidia.com/gpu.family=ampere
    gpu-l40=nvidia.com/gpu.memory=46068 gpu-a100=nvidia.com/gpu.memory=81920 gpu-l40=pool=- gpu-a100=pool=big
    other=pool=old"""
FIRST = [container("first", {"gpu": 2})]
SIDE = [container("side", {"gpu": 1}, **SIDECAR)]
# A pod, and the aliases that it is given, or the words and the code of its refusal.
ASSIGNMENTS = [
    ({"gpu": 2}, {}, ["gpu-l40"]),
    ({"gpu": 3}, {}, ["gpu-a100"]),
    ({"gpu": 5}, {}, ("exceeded quota", "QuotaExceeded")),
    ({"gpu": 1, "gpu-l40": 0}, {}, ["gpu-l40"]),
    ({"gpu.shared": 3}, {}, ["gpu-shared-l40"]),
    ({"gpu": 1, "gpu.shared": 1}, {}, ["gpu-l40", "gpu-shared-l40"]),
    ({"gpu-a100": 1}, {}, ["gpu-a100"]),
    ({"gpu-h100": 1}, {}, ("does not list", "QuotaClosed")),
    ({"gpu": 2}, {"initContainers": FIRST}, ["gpu-l40"]),
    ({"gpu": 2}, {"initContainers": SIDE}, ["gpu-a100"]),
    ({}, {"initContainers": SIDE + FIRST}, ["gpu-a100"]),
    ({}, {"initContainers": FIRST + SIDE}, ["gpu-l40"]),
    ({"gpu": 1, "gpu-a100": 1}, {"initContainers": FIRST}, ["gpu-a100"]),
    ({"gpu": 1}, selecting(product="NVIDIA-A100-SXM4-80GB"), ["gpu-a100"]),
    ({"gpu": 3}, selecting(product="NVIDIA-L40"), ("exceeded quota", "QuotaExceeded")),
    ({"gpu": 1}, selecting(product="NVIDIA-L40S"), ("has no model", "QuotaLacksModel")),
    ({"gpu.shared": 1}, selecting(product="NVIDIA-L40-SHARED"), ["gpu-shared-l40"]),
    ({"gpu": 1}, selecting(family="ampere"), ["gpu-a100"]),
    ({"gpu": 1}, selecting(family="hopper"), ("has no model", "QuotaLacksModel")),
    ({"gpu": 1}, selecting(pool="big"), ["gpu-a100"]),
    ({"gpu": 1}, selecting(pool="new"), ["gpu-l40"]),
    ({"gpu": 1}, selecting(pool="old"), ("has no model", "QuotaLacksModel")),
    ({"gpu": 1}, affinity("pool", "Exists"), ["gpu-a100"]),
    ({"gpu": 1}, affinity("nvidia.com/gpu.memory", "Gt", "50000"), ["gpu-a100"]),
    ({"gpu": 1}, affinity("nvidia.com/gpu.product", "NotIn", "NVIDIA-L40"), ["gpu-a100"]),
    ({"gpu": 1}, affinity("nvidia.com/gpu.family", "NotIn", "ada-lovelace"), ["gpu-a100"]),
    ({"gpu": 3}, affinity("nvidia.com/gpu.product", "In", "NVIDIA-L40", "A100-PCIE-40GB"), ["gpu-a100"]),
    ({"gpu": 1}, {"nodeName": "node-1"}, ("kubernetes.io/hostname: node-1", "QuotaRefusesNodeName")),
    ({"gpu-l40": 1}, {"nodeName": "node-1"}, ("kubernetes.io/hostname: node-1", "QuotaRefusesNodeName")),
]


def assign_quota(team):
    def base_of(name):
        return "nvidia.com/gpu.shared" if "shared-" in name else "nvidia.com/gpu"

    wanted = quota_limits.parse(f"{name}={count}" for name, count in ASSIGNED.items())
    labels = tuple(word if "other" in word else f"nvidia.com/{word}" for word in NODE_LABELS.split())
    limits = quota_limits.complete(wanted, wanted, base_of, force=False, assign=True)
    (manifest,) = manifests.resource_quota(manifests.Target(team, node_labels=labels), "gpus", limits)
    kubectl("apply", "-f", "-", stdin=json.dumps(manifest))
    eventually(lambda: "used" in get("-n", team, "quota/gpus")["status"])
    eventually(lambda: gains("gpu-l40", {"gpu": 1}, team))


def decoded(item, kind):
    return api._decode(json.dumps(item).encode(), kind)


def foreseen_admission(team):
    """What the commands make of the cluster's own objects."""
    names = ResourceNames()
    for policy in get("validatingadmissionpolicies", "-l", "nvdp.local/aliases=true")["items"]:
        names.add_policy(decoded(policy, api.POLICIES))
    default = default_model(decoded(get(f"namespace/{team}"), api.NAMESPACES), names)
    return Admission(names, [decoded(get("-n", team, "quota/gpus"), api.QUOTAS)], default)


class TestEveryPolicyTogether:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def policies(cls):
        values = only_policies("aliases", "closedQuotas", "defaultModel", "denyDeviceVariables")
        with installed(values | with_config(CONFIG) | {"networkResources": ["fabric-*"]}):
            eventually(lambda: gains("gpu", {"gpu-a100": 1}))
            eventually(lambda: bool(refusal({"gpu-a100": 1, "gpu": 2})))
            yield

    @pytest.fixture(scope="class")
    @classmethod
    def alias_team(cls):
        return namespace_with_default("gpu-a100")

    @pytest.fixture(scope="class")
    @classmethod
    def renamed_team(cls):
        return namespace_with_default("a100")

    @pytest.mark.parametrize(
        ("asked", "added"),
        [
            ({"gpu-a100": 2}, {"gpu": 2}),
            ({"gpu-a100": 2, "gpu-large": 2}, {"gpu": 2}),
            ({"gpu-a100": 1, "gpu": 1}, {}),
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
    def test_alias_gains_its_base_and_a_real_name_gains_nothing(self, asked, added):
        assert granted(asked) == asked | added

    def test_init_containers_and_sidecars_gain_the_base_too(self):
        first = [container("first", {"gpu-a100": 4}), container("sidecar", {"gpu-large": 1}, **SIDECAR)]
        containers = [{"name": "plain", "image": "x"}, container("main", {"gpu-a100": 2})]
        spec = stored_pod({}, initContainers=first, containers=containers)["spec"]
        assert [counts(one).get("gpu") for one in spec["initContainers"] + spec["containers"]] == [
            4,
            1,
            None,
            2,
        ]

    @pytest.mark.parametrize("kind", ["containers", "initContainers"])
    @pytest.mark.parametrize("asked", [{"gpu-a100": 1, "gpu": 2}, {"gpu-a100": 1, "gpu": 0}], ids=str)
    def test_unequal_counts_are_refused_with_what_to_write(self, kind, asked):
        message = refusal({}, **{kind: [container("odd", asked)]})
        assert 'container "odd"' in message
        assert 'write "nvidia.com/gpu-a100: 1" and "nvidia.com/gpu: 1"' in message

    def test_two_aliases_with_different_counts_are_refused(self):
        assert "the same GPUs" in refusal({"gpu-a100": 1, "gpu-large": 2})

    def test_policies_tell_the_cluster_commands_the_aliases(self):
        policies = get("validatingadmissionpolicies", "-l", "nvdp.local/aliases=true")["items"]
        names = [policy["metadata"]["name"] for policy in policies]
        assert names == [f"{FULL_NAME}-aliases", f"{FULL_NAME}-closed-quotas"]
        for policy in policies:
            told = json.loads(policy["metadata"]["annotations"]["nvdp.local/aliases"])
            assert {"name": "nvidia.com/gpu-shared-{model}", "of": "nvidia.com/gpu.shared"} in told["aliases"]
            assert "nvidia.com/gpu-t4" in told["notAliases"]

    def test_old_name_becomes_the_namespaces_model_in_every_container(self, renamed_team):
        containers = [{"name": "plain", "image": "x"}, container("both", {"gpu": 1, "a100": 2, "t4": 1})]
        pod = stored_pod(
            {}, renamed_team, containers=containers, initContainers=[container("first", {"gpu": 4})]
        )
        assert counts(pod["spec"]["initContainers"][0]) == {"a100": 4}
        assert counts(pod["spec"]["containers"][1]) == {"a100": 3, "t4": 1}
        assert pod["metadata"]["annotations"] == {
            "nvdp.local/default-gpu": "replaced nvidia.com/gpu with nvidia.com/a100, "
            "as the pod asks elsewhere"
        }
        assert tolerates_gpu_taint(pod)
        assert granted({"gpu": 1}) == {"gpu": 1}
        assert "annotations" not in stored_pod({"gpu": 1})["metadata"]
        assert tolerates_gpu_taint(stored_pod({"t4": 1}))
        assert not tolerates_gpu_taint(stored_pod({}, renamed_team))

    def test_default_that_is_an_alias_is_added_and_the_base_stays(self, alias_team):
        pod = stored_pod({"gpu": 2, "imex-a": 1}, alias_team, initContainers=[container("first", {"gpu": 1})])
        assert counts(pod["spec"]["containers"][0]) == {"gpu": 2, "gpu-a100": 2, "imex-a": 1}
        assert counts(pod["spec"]["initContainers"][0]) == {"gpu": 1, "gpu-a100": 1}
        assert pod["metadata"]["annotations"] == {
            "nvdp.local/default-gpu": "added nvidia.com/gpu-a100 beside nvidia.com/gpu"
        }

    def test_default_alias_of_another_base_brings_that_base(self):
        team = namespace_with_default("gpu-shared-a100")
        assert granted({"gpu": 1}, team) == {"gpu.shared": 1, "gpu-shared-a100": 1}
        assert granted({"gpu.shared": 2}, team) == {"gpu.shared": 2, "gpu-shared-a100": 2}

    @pytest.mark.parametrize(
        "choice",
        [
            {"nodeSelector": {"nvidia.com/gpu.product": "Tesla-T4"}},
            {"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-RTX-A1000"}},
            {"nodeSelector": {"cloud.google.com/gke-accelerator": "nvidia-l4"}},
            affinity("nvidia.com/gpu.product", "In", "Tesla-T4", "NVIDIA-L4"),
            affinity("nvidia.com/gpu.product", "NotIn", "NVIDIA-A100-SXM4-40GB"),
            affinity("nvidia.com/gpu.memory", "Gt", "80000"),
            {"initContainers": [container("first", {"gpu-h100": 1})]},
            {"initContainers": [container("first", {"gpu-t4": 1})]},
        ],
    )
    def test_pod_that_chose_a_model_is_left_alone(self, alias_team, renamed_team, choice):
        for team in (alias_team, renamed_team):
            pod = stored_pod({"gpu": 1}, team, **choice)
            assert counts(pod["spec"]["containers"][0]) == {"gpu": 1}
            assert "annotations" not in pod["metadata"]

    @pytest.mark.parametrize(
        "choice",
        [
            {"nodeSelector": {"nvidia.com/gpu.present": "true", "topology.kubernetes.io/zone": "a"}},
            {"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}},
            affinity("nvidia.com/gpu.product", "NotIn", "Tesla-T4"),
            affinity("nvidia.com/gpu.product", "Exists"),
        ],
    )
    def test_selector_that_allows_the_default_still_gets_it(self, renamed_team, choice):
        assert granted({"gpu": 1}, renamed_team, **choice) == {"a100": 1}

    def test_closed_quota_refuses_every_gpu_name_that_it_does_not_list(self):
        team = namespace("closed")
        close_quota(team, {"gpu": 1, "gpu-a100": 1}, "nvidia.com/gpu=nvidia.com/gpu-a100")
        assert granted({"gpu-a100": 1}, team) == {"gpu": 1, "gpu-a100": 1}
        for name in ("gpu-h100", "mig-1g.5gb", "gpu.shared", "rtx6090"):
            message = refusal({name: 1}, team)
            assert f"does not list nvidia.com/{name}," in message
            assert "nvidia.com/gpu-a100" in message
        assert "does not list" in refusal({}, team, initContainers=[container("first", {"mig-1g.5gb": 1})])
        assert "does not list example.com/l4" in refusal({}, team, **asking_for({"example.com/l4": 1}))
        assert "add the same number of: nvidia.com/gpu-a100" in refusal({"gpu": 1}, team)
        assert "only together" in refusal(
            {"gpu-a100": 1}, team, initContainers=[container("first", {"gpu": 1})]
        )

        for limits in ({}, {"gpu-h100": 0}, {"hostdev": 1, "mlnxnics": 1, "sriov_rdma": 1, "fabric-a": 1}):
            assert refusal(limits, team) == ""
        assert refusal({}, team, **asking_for({"amd.com/gpu": 1, "rdma/hca": 1})) == ""
        assert refusal({"gpu-h100": 1}) == ""

        kubectl("label", "namespace", team, "nvidia.com/default-gpu=gpu-a100")
        eventually(lambda: refusal({"gpu": 1}, team), "")
        assert "only together" in refusal(
            {"gpu": 1}, team, nodeSelector={"nvidia.com/gpu.product": "Tesla-T4"}
        )

    def test_quota_assigns_a_model_and_the_commands_foresee_it(self):
        team = namespace("assigning")
        assign_quota(team)
        foreseen = foreseen_admission(team)
        for limits, spec, expected in ASSIGNMENTS:
            written = decoded({"spec": {"containers": [container("main", limits)]} | spec}, api.PODS).spec
            codes = [reason.code for reason in foreseen.refusals(written)]
            if isinstance(expected, tuple):
                assert expected[0] in refusal(limits, team, **spec), (limits, spec)
                assert codes[0] == expected[1], (limits, spec)
                continue
            stored = decoded(stored_pod(limits, team, **spec), api.PODS).spec
            given = sorted(name.removeprefix("nvidia.com/") for name in stored.requests() if "-" in name)
            assert (given, codes) == (expected, []), (limits, spec)
            assert [one.requests() for one in foreseen.completed(written).all_containers] == [
                one.requests() for one in stored.all_containers
            ]

    @pytest.mark.parametrize("default", ["gpu-a100", "a100", "gpu-shared-a100"])
    def test_assignment_outranks_the_default_model_whichever_policy_runs_first(self, default):
        team = namespace(f"outranked-{default}")
        kubectl("label", "namespace", team, f"nvidia.com/default-gpu={default}")
        eventually(lambda: gains(default, {"gpu": 1}, team))
        defaulted = stored_pod({"gpu": 1}, team)
        assign_quota(team)
        # The first is as the assignment finds it when the default model has run before it.
        again = kubectl("create", "--dry-run=server", "-o=json", "-f", "-", stdin=json.dumps(defaulted))
        for pod in (json.loads(again), stored_pod({"gpu": 1}, team)):
            assert counts(pod["spec"]["containers"][0]) == {"gpu": 1, "gpu-l40": 1}
            assert pod["metadata"]["annotations"] == {
                "nvdp.local/default-gpu": "the quota gpus added nvidia.com/gpu-l40 beside nvidia.com/gpu"
            }
        named = granted({"gpu": 1, "gpu-a100": 1}, team, initContainers=FIRST)
        assert named == {"gpu": 1, "gpu-a100": 1}

    def test_tenant_may_not_bind_a_pod_past_the_scheduler_under_a_quota_by_model(self):
        team = namespace("binding")
        kubectl("-n", team, "create", "role", "all", "--verb=*", "--resource=pods,bindings,pods/binding")
        kubectl("-n", team, "create", "rolebinding", "all", "--role=all", "--user=tenant")
        assign_quota(team)
        Pod("own", {"gpu": 1}, team, schedulerName="none")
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
        assert granted({"gpu": 3}, team) == {"gpu": 3}
        kubectl("label", "-n", team, "quota/gpus", "nvdp.local/closed-")
        eventually(lambda: refusal({"gpu-h100": 1}, team), "")

    @pytest.mark.parametrize(
        "fields",
        [
            {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]},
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


@pytest.mark.parametrize(
    ("release", "served", "written"),
    [
        ("1.36.0", ["v1", "v1beta1"], "v1"),
        ("1.36.1-eks-1", [], "v1"),
        ("1.35.2", ["v1beta1"], "v1beta1"),
        ("1.34.3", [], "v1beta1"),
    ],
)
def test_mutating_policies_are_written_in_the_newest_version_that_the_server_has(release, served, written):
    values = only_policies("aliases", "closedQuotas", "defaultModel") | {"aliases": ["gpu-{model}"]}
    values["admission"]["aliases"]["addBase"] = True
    group = "admissionregistration.k8s.io"
    kinds = [f"--api-versions={group}/{version}/MutatingAdmissionPolicy" for version in served]
    manifests = rendered(values, f"--kube-version={release}", *kinds)
    versions = [manifest["apiVersion"] for manifest in manifests if manifest["kind"].startswith("Mutating")]
    assert versions == [f"{group}/{written}"] * 6


def test_quotas_close_again_when_the_policy_comes_back():
    """The API server stops watching a policy's parameters when the policy goes."""
    for round_number in (1, 2):
        team = namespace(f"round-{round_number}")
        with installed(only_policies("closedQuotas")):
            close_quota(team, {"gpu": 1})
            assign_quota(namespace(f"assigning-{round_number}"))
        eventually(lambda team=team: refusal({"gpu-b200": 1}, team), "")


def test_without_the_mutating_policy_the_refusal_says_what_to_write():
    values = only_policies() | {"config": {"name": "theirs"}, "resourceNames": ["t4"]}
    values["admission"]["aliases"] = {"enabled": True, "addBase": False, "names": ["{model}"]}
    with installed(values):
        eventually(lambda: 'write "nvidia.com/a100: 2" and "nvidia.com/gpu: 2"' in refusal({"a100": 2}))
        for limits in ({"a100": 2, "gpu": 2}, {"gpu": 1}, {"t4": 1}, {"hostdev": 1}, {"mig-1g.5gb": 1}):
            assert granted(limits) == limits
