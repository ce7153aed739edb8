import json

import pytest

from nvdp.hardware import catalog
from nvdp.model import Claim
from nvdp.planning.facts import Holders
from nvdp.planning.matching import NO_CARD_FITS
from nvdp.planning.tokens import WRONG_CARD
from tests.fleet.fleets import (
    ALIASES,
    BY_MODEL,
    MIXED_ALIASES,
    ago,
    closed,
    controller,
    edited,
    holding,
    json_of,
    lease,
    owned,
    policy,
    served_node,
    stock_node,
    unpublished,
    wanting,
    with_health,
)
from tests.support.api_server import node, pod, quota
from tests.support.configs import shared

RTX3090, RTX4090 = (gpu.uuid for gpu in catalog.load("workstation").gpus)
ONE_4090 = {"gpu-rtx4090": 1}


def workstation(**facts):
    return served_node("desk", BY_MODEL, "workstation", **facts)


def pending(limits, **spec):
    return pod("team", None, wanting(limits), phase="Pending", name="mine", **spec)


@pytest.fixture
def explain(api, command):
    """Gives each reason's message by its code."""

    def run(subject, *nodes, others=(), target="mine"):
        api.objects["nodes"] = list(nodes)
        api.objects["pods"] = [*filter(None, [subject]), *others]
        reasons = json_of(command, "explain", "-n", "team", target)["reasons"]
        assert all(reason["fix"] for reason in reasons)
        return {reason["code"]: reason["message"] for reason in reasons}

    return run


def test_misspelt_name_gets_the_nearest_one(explain, command):
    explain(pending({"gpu-rtx4900": 1}), workstation())
    assert command("explain", "team/mine")[1].startswith("""\
Pod team/mine is Pending, and asks for 1 of nvidia.com/gpu-rtx4900.

NameNotOffered: no node offers nvidia.com/gpu-rtx4900; the nearest name is nvidia.com/gpu-rtx4090
  Ask for a name that is offered""")


def test_hand_over_names_the_node_and_the_holder(explain):
    holders = Holders((Claim("nvidia.com/gpu", RTX4090, "other/long-job", listed=True),))
    reasons = explain(pending(ONE_4090), workstation(holders=holders))
    assert list(reasons) == ["WaitsForHandover"]
    assert "GPU 1 of desk" in reasons["WaitsForHandover"]
    assert "other/long-job" in reasons["WaitsForHandover"]


@pytest.mark.parametrize(("fact", "code"), [("faults", "BlockedByFault"), ("cordons", "BlockedByCordon")])
def test_gpu_that_is_out_is_named_with_its_cause_and_other_gpus_are_not(explain, fact, code):
    reasons = explain(pending(ONE_4090), workstation(**{fact: {RTX4090: "the cause", RTX3090: "unrelated"}}))
    assert list(reasons) == [code]
    assert "the cause" in reasons[code]
    assert "unrelated" not in reasons[code]


def test_fault_is_found_behind_an_alias(explain):
    faults = {catalog.load("8xa100").gpus[0].uuid: "XID 48"}
    reasons = explain(pending({"gpu": 8, "gpu-a100": 8}), served_node("n", ALIASES, "8xa100", faults=faults))
    assert list(reasons) == ["BlockedByFault"]


def test_full_cluster_counts_only_pods_that_still_hold_a_gpu(explain):
    holder = pod("other", "desk", wanting(ONE_4090))
    assert "1 of 1 are in use" in explain(pending(ONE_4090), workstation(), others=[holder])["ClusterFull"]
    holder["status"]["phase"] = "Succeeded"
    assert list(explain(pending(ONE_4090), workstation(), others=[holder])) == ["GpusAreFree"]


def test_request_that_no_single_node_can_meet(explain):
    nodes = node("a", t4=4), node("b", t4=2, l4=0), node("c", l4=1)
    assert "the largest node has 4" in explain(pending({"t4": 5}), *nodes)["TooManyForOneNode"]
    assert list(explain(pending({"t4": 1, "l4": 1}), *nodes)) == ["NamesApart"]


def test_alias_without_its_base_says_what_to_write(explain):
    placed = pod("team", "n", wanting({"gpu-a100": 2}), phase="Pending", name="mine")
    reasons = explain(placed, served_node("n", ALIASES, "8xa100"))
    assert "write nvidia.com/gpu: 2" in reasons["AliasWithoutBase"]


def test_alias_that_a_mixed_node_withholds(explain):
    config = {"resources": {"aliases": [{"name": "gpu-large", "patterns": ["*A100*"]}]}}
    reasons = explain(pending({"gpu": 1, "gpu-large": 1}), served_node("mixed", config, "a100-t4"))
    assert list(reasons) == ["NameNotOffered", "AliasWithheld"]


def affinity(operator, *values):
    terms = [{"matchExpressions": [{"key": "size", "operator": operator, "values": values}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}}


TAINTED = {"taints": [{"key": "team", "value": "x", "effect": "NoSchedule"}]}


@pytest.mark.parametrize(
    ("node_spec", "pod_spec", "code"),
    [
        (TAINTED, {}, "TaintNotTolerated"),
        (TAINTED, {"tolerations": [{"key": "team", "value": "y"}]}, "TaintNotTolerated"),
        (TAINTED, {"tolerations": [{"key": "team", "value": "x"}]}, "GpusAreFree"),
        (TAINTED, {"tolerations": [{"operator": "Exists"}]}, "GpusAreFree"),
        ({"taints": [{"key": "team", "effect": "PreferNoSchedule"}]}, {}, "GpusAreFree"),
        ({"unschedulable": True}, {}, "NodeUnschedulable"),
        ({}, {"nodeSelector": {"size": "9"}}, "SelectorExcludesNodes"),
        ({}, affinity("NotIn", "8"), "SelectorExcludesNodes"),
        ({}, affinity("DoesNotExist"), "SelectorExcludesNodes"),
        ({}, affinity("Gt", "8"), "SelectorExcludesNodes"),
        ({}, affinity("Lt", "10"), "GpusAreFree"),
    ],
)
def test_taints_and_selectors_follow_the_scheduler(explain, node_spec, pod_spec, code):
    assert list(
        explain(pending({"t4": 1}, **pod_spec), node("a", {"size": "8"}, t4=1) | {"spec": node_spec})
    ) == [code]


def test_pod_that_failed_admission_gets_the_kubelets_words_and_the_nodes_trouble(explain):
    failed = pod("team", "desk", wanting(ONE_4090), name="mine")
    failed["status"] = {
        "phase": "Failed",
        "reason": "UnexpectedAdmissionError",
        "message": "no healthy devices",
    }
    reasons = explain(failed, workstation(faults={RTX4090: "XID 79"}))
    assert list(reasons) == ["AdmissionFailed", "BlockedByFault"]
    assert "no healthy devices" in reasons["AdmissionFailed"]


@pytest.mark.parametrize(
    ("subject", "code"),
    [
        (pending({}), "NoGpuRequested"),
        (pod("team", "a", wanting({"t4": 1}), name="mine"), "GpusGranted"),
        (pod("team", "a", wanting({"t4": 1}), name="mine", phase="Pending"), "ContainerWaiting"),
        (pod("team", "a", wanting({"t4": 1}), name="mine", phase="Succeeded"), "PodEnded"),
        (pending({"t4": 1}, schedulingGates=[{"name": "kueue"}]), "SchedulingGated"),
    ],
)
def test_pod_that_does_not_wait_for_a_gpu(explain, subject, code):
    assert next(iter(explain(subject, node("a", t4=1)))) == code


def test_quota_is_explained_through_the_controller_whose_pod_it_refuses(api, explain, command):
    api.objects["deployments"] = [controller("team", "web", {"t4": 2})]
    full = quota("team", t4=3) | {"status": {"used": {"requests.nvidia.com/t4": "2"}}}
    api.objects["resourcequotas"] = [full]
    assert "2 of 3 are used" in explain(None, node("a", t4=8), target="deploy/web")["QuotaExceeded"]
    full["spec"]["scopes"] = ["Terminating"]
    assert list(explain(None, node("a", t4=8), target="Deployment.apps/web")) == ["GpusAreFree"]
    status, _, errors = command("explain", "team/web-0")
    assert (status, "name its controller, as in deployment/NAME" in errors) == (2, True)


@pytest.mark.parametrize(
    ("limits", "words"),
    [({"gpu": 1}, "only beside nvidia.com/gpu-a100"), ({"gpu-h100": 1}, "gpu-h100"), ({"gpu-a100": 1}, None)],
)
def test_closed_quota_is_judged_as_admission_judges_it(api, explain, command, limits, words):
    nodes = api.objects["nodes"] = [served_node("n", ALIASES, "8xa100")]
    api.objects["validatingadmissionpolicies"] = [policy(closes_quotas=True, adds_base=True)]
    api.objects["resourcequotas"] = [closed(json_of(command, "quota", "-n", "team", "gpu-a100=1"))]
    api.objects |= {"jobs": [controller("team", "train", limits)], "leases": [lease()]}
    reasons = explain(None, *nodes, target="job/train")
    assert words in reasons["QuotaClosed"] if words else list(reasons) == ["GpusAreFree"]


def test_tenant_is_told_what_could_not_be_seen(api, explain, command):
    subject = pending(ONE_4090)
    subject["status"]["conditions"] = [{"type": "PodScheduled", "status": "False", "message": "Insufficient"}]
    api.forbidden = {"pods"}
    assert list(explain(subject, workstation())) == ["GpusMayBeInUse"]
    output = command("explain", "team/mine")[1]
    assert "The scheduler says: Insufficient" in output
    assert "not allowed to list pods across the cluster" in output
    api.forbidden = {"pods", "nodes", "validatingadmissionpolicies"}
    status, output, _ = command("explain", "team/mine")
    assert status == 0
    assert "at its last try: Insufficient" in output
    assert "not allowed to list nodes" in output


@pytest.mark.parametrize("name", ["../secrets/x", "a?watch=1", "a/b/c", "", "Mine"])
def test_name_that_no_pod_can_have_reaches_no_server(api, command, name):
    status, _, errors = command("explain", name)
    assert (status, "is not a pod's name" in errors, api.requests) == (2, True, [])


@pytest.fixture
def two_models(api):
    api.objects["validatingadmissionpolicies"] = [policy(closes_quotas=True, assigns=True)]
    api.objects["leases"] = [lease()]
    api.objects["deployments"] = [controller("team", "web", {"gpu": 1})]
    api.objects["nodes"] = [served_node("a", ALIASES, "8xa100"), served_node("h", ALIASES, "8xh100")]
    return api.objects["nodes"]


def test_template_is_judged_with_the_model_that_its_quota_assigns(api, explain, command, two_models):
    def with_used(**used):
        made["status"] = {
            "used": quota("", **{name.replace("_", "-"): n for name, n in used.items()})["spec"]["hard"]
        }
        return explain(None, *two_models, target="deployment/web")

    made = json_of(command, "quota", "-n", "team", "--assign", "gpu-a100=1", "gpu-h100=1")
    api.objects["resourcequotas"] = [made]
    reasons = with_used(gpu=1, gpu_a100=1)
    assert ("gpu-h100" in reasons["ModelGiven"], reasons["GpusAreFree"][-4:]) == (True, "on h")
    assert list(with_used(gpu=2, gpu_a100=1, gpu_h100=1)) == ["QuotaExceeded"]
    api.forbidden = {"validatingadmissionpolicies"}
    assert "gpu-a100" in with_used()["ModelGiven"]


def test_template_is_judged_with_its_namespaces_default_model(api, explain, command, two_models):
    api.objects["namespaces"] = [{"metadata": {"name": "team", "labels": {"model": "gpu-h100"}}}]
    api.objects["resourcequotas"] = [json_of(command, "quota", "-n", "team", "gpu-h100=1")]
    for label, code in (("model", "ModelGiven"), ("", "QuotaClosed")):
        api.objects["validatingadmissionpolicies"] = [policy(closes_quotas=True, defaultModelLabel=label)]
        assert next(iter(explain(None, *two_models, target="deployment/web"))) == code


@pytest.mark.parametrize(
    ("labels", "code"), [({"kueue.x-k8s.io/queue-name": "gpus"}, "SuspendedByKueue"), ({}, "JobSuspended")]
)
def test_suspended_job_names_kueue_if_it_has_a_queue(api, explain, labels, code):
    job = controller("team", "train", ONE_4090)
    job["spec"]["suspend"] = True
    job["metadata"]["labels"] = labels
    api.objects["jobs"] = [job]
    assert list(explain(None, workstation(), target="job/train")) == [code, "GpusAreFree"]


def test_pod_on_a_node_that_lacks_its_model_is_told_so(explain, two_models):
    pinned = pod("team", "a", wanting({"gpu": 1, "gpu-h100": 1}), name="mine")
    assert "does not offer nvidia.com/gpu-h100" in explain(pinned, *two_models)["NameNotOnNode"]


def test_model_that_is_in_use_is_named_though_its_node_has_free_gpus_of_another(explain):
    holder = pod("other", "n", wanting({"gpu": 2, "gpu-a100": 2}))
    mixed = served_node("n", MIXED_ALIASES, "a100-t4")
    full = explain(pending({"gpu": 1, "gpu-a100": 1}), mixed, others=[holder])["ClusterFull"]
    assert "1 of nvidia.com/gpu-a100 on one node; on n, 2 of 2 are in use" in full


def placed(limits=ONE_4090, on="desk", name="mine", **status):
    made = pod("team", on, wanting(limits), name=name)
    made["metadata"]["uid"] = name
    made["status"] |= status
    return made


def event(reason, message="", seconds_ago=5, uid="mine", kind="Warning"):
    fields = {"reason": reason, "message": message, "type": kind, "lastTimestamp": ago(seconds_ago)}
    return {"metadata": {"namespace": "team"}, "involvedObject": {"uid": uid}, **fields}


def running_since(seconds):
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": ago(seconds)}
    return placed(conditions=[ready], containerStatuses=[{"state": {"running": {"startedAt": ago(seconds)}}}])


def test_running_pod_is_told_of_a_fault_of_its_own_gpu_alone(api, explain):
    def faulty(holder):
        holders = holding(holder, RTX4090, "nvidia.com/gpu-rtx4090")
        return workstation(faults={RTX4090: "XID 48"}, holders=holders)

    assert explain(placed(), faulty("team/mine")) == {"PodOnFaultyGpu": "on desk, it holds GPU 1: XID 48"}
    assert list(explain(placed(), faulty("team/other"))) == ["GpusGranted"]
    api.objects["events"] = [event("GpuFault", "XID 48")]
    api.forbidden = {"nodes"}
    assert list(explain(placed())) == ["PodOnFaultyGpu"]


def test_events_count_until_the_pod_has_got_over_them(api, explain, command):
    api.objects["events"] = [event("GpuFault", "XID 48", 50), event("Unhealthy", "probe", 50)]
    api.objects["events"] += [event("GpuFault", "of an earlier pod with this name", uid="other")]
    assert list(explain(running_since(100), workstation())) == ["PodOnFaultyGpu", "WarningEvent"]
    assert list(explain(running_since(20), workstation())) == ["GpusGranted"]
    api.forbidden_everywhere = {"events"}
    assert "not allowed to list events in the namespace team" in command("explain", "team/mine")[1]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda n: with_health(n, "DriverReleased"), "GpuHealthUnknown"),
        (lambda n: with_health(n, "DriverUnavailable"), "GpuHealthUnknown"),
        (lambda n: with_health(n, "GpuFault"), "PodMayBeOnFaultyGpu"),
        (lambda n: edited(n, failing=[{"index": "1", "state": "unhealthy"}]), "PodMayBeOnFaultyGpu"),
        (lambda n: edited(n, stopped=True), "GpuHealthUnknown"),
        (
            lambda n: n["status"].update(conditions=[{"type": "Ready", "status": "Unknown"}]),
            "GpuHealthUnknown",
        ),
        (lambda n: unpublished(n)["status"].update(allocatable={}), "GpuHealthUnknown"),
        (lambda n: unpublished(n)["status"].update(capacity={}, allocatable={}), "NameNotOnNode"),
    ],
)
def test_running_pod_is_not_reassured_on_a_node_in_trouble(explain, change, code):
    change(served := workstation())
    reasons = explain(placed(), served)
    assert (next(iter(reasons)), "GpusGranted" in reasons) == (code, False)


def waiting(message, **others):
    return [{"name": "main", "state": {"waiting": {"reason": "Error", "message": str(message)}}, **others}]


def refused(reason, message):
    return {"phase": "Failed", "reason": reason, "message": f"Pod was rejected: {message}"}


OOM = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
NO_DEVICES = refused("UnexpectedAdmissionError", "Allocate failed due to no healthy devices present")
WRONG = WRONG_CARD(container="main", alias="gpu-rtx4090", device="GPU-0")
ONLY_ONE = "nvidia.com/gpu is shared and failRequestsGreaterThanOne is on: ask for 1, not 2"
STOCK_ONLY_ONE = "request for 'nvidia.com/gpu: 2' too large: maximum request size for shared resources is 1"
NO_CARD = NO_CARD_FITS(base="gpu", why="0 are free")


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (refused("TopologyAffinityError", "no locality"), "TopologyRefused", "TopologyAffinityError: Pod"),
        (refused("OutOfcpu", "too little"), "PodRejected", "OutOfcpu"),
        (refused("SomethingNew", "no"), "PodRejected", "SomethingNew"),
        (refused("OutOfnvidia.com/gpu-rtx4090", "too little"), "AdmissionFailed", "too little"),
        (refused("UnexpectedAdmissionError", ONLY_ONE), "SeveralReplicasRefused", "ask for 1, not 2"),
        (refused("UnexpectedAdmissionError", STOCK_ONLY_ONE), "SeveralReplicasRefused", "more than 1"),
        (refused("UnexpectedAdmissionError", NO_CARD), "NoCardFits", "0 are free"),
        (refused("UnexpectedAdmissionError", "previously allocated devices"), "FailedByReboot", "reboot"),
        ({"phase": "Failed", "reason": "Evicted", "message": "low on disk"}, "PodFailed", "Evicted: low on"),
        ({"phase": "Failed", "containerStatuses": [{"state": OOM}]}, "PodFailed", "137 (OOMKilled)"),
        ({"phase": "Pending", "containerStatuses": waiting(WRONG)}, "WrongCard", "GPU-0"),
        ({"containerStatuses": waiting(WRONG)}, "WrongCard", "GPU-0"),
        ({"containerStatuses": waiting("back-off", lastState=OOM)}, "ContainerDown", "OOMKilled"),
        ({"conditions": [{"type": "Ready", "status": "False", "message": "probe"}]}, "PodNotReady", "probe"),
        ({"phase": "Unknown"}, "PodNotReady", "does not answer"),
    ],
)
def test_pods_own_status_leads_the_answer(explain, status, code, words):
    reasons = explain(placed(**status), workstation())
    assert (next(iter(reasons)), words in reasons[code], "GpusGranted" in reasons) == (code, True, False)


def test_reboot_is_told_from_a_refusal_on_arrival_also_once_the_events_have_expired(api, explain, command):
    failed = placed(**NO_DEVICES, startTime=ago(9000))
    failed["metadata"]["managedFields"] = [{"manager": "kubelet", "time": ago(8999)}]
    assert list(explain(failed, workstation())) == ["AdmissionFailed"]
    assert "fence" not in command("explain", "team/mine")[1]
    api.objects["events"] = [event("Started", kind="Normal")]
    assert list(explain(failed, workstation())) == ["FailedByReboot"]
    api.objects["events"] = []
    failed["metadata"]["managedFields"][0]["time"] = ago(7000)
    assert list(explain(failed, workstation())) == ["FailedByReboot"]


def test_schedulers_refusal_comes_before_free_gpus(explain):
    subject = pending(ONE_4090)
    subject["status"]["conditions"] = [{"type": "PodScheduled", "status": "False", "message": "no cpu"}]
    assert list(explain(subject, workstation())) == ["NotScheduled", "GpusAreFree"]


def test_job_that_has_ended_says_how(api, explain):
    job = controller("team", "train", ONE_4090)
    api.objects["jobs"] = [job]
    last = owned(placed(name="train-x", phase="Failed", containerStatuses=[{"state": OOM}]), "Job", "train")
    job["status"] = {"conditions": [{"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded"}]}
    reasons = explain(last, workstation(), target="job/train")
    assert list(reasons) == ["JobFailed", "PodFailed"]
    assert "BackoffLimitExceeded" in reasons["JobFailed"]
    assert reasons["PodFailed"].startswith("pod train-x: ")
    job["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
    assert list(explain(last, workstation(), target="job/train")) == ["JobComplete"]


def test_controller_is_told_of_its_own_present_pods_and_events(api, explain):
    def made(name, owner, seconds_ago, **status):
        result = owned(placed({"t4": 1}, "a", name, **status), "ReplicaSet", owner)
        result["metadata"]["creationTimestamp"] = ago(seconds_ago)
        return result

    def codes(*pods):
        return list(explain(None, node("a", t4=8), others=pods, target="deploy/web"))

    web = controller("team", "web", {"t4": 1})
    web["metadata"]["uid"] = "web"
    api.objects["deployments"] = [web]
    failed, fine = made("old", "web-5d8", 100, **NO_DEVICES), made("new", "web-5d8", 50)
    assert codes(failed) == ["AdmissionFailed"]
    lookalike = owned(made("foreign", "web-5d8", 2, **NO_DEVICES), "ReplicaSet", "web-5d8", "example.com")
    assert codes(failed, fine, lookalike, made("not-its", "web-two-5d8", 1, **NO_DEVICES)) == ["GpusGranted"]
    for uid, reason, code in (("new", "GpuFault", "PodOnFaultyGpu"), ("web", "FailedCreate", "WarningEvent")):
        api.objects["events"] = [event(reason, uid=uid)]
        assert codes(fine) == [code]
    api.objects["events"] = [event("FailedCreate", uid="web", seconds_ago=70)]
    web["status"] = {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": "no account"}]}
    assert codes(fine) == ["ControllerStuck"]


@pytest.mark.parametrize("layout", [7, "1g.5gb", {"1g.5gb": 2, "3g.20gb": 1}])
def test_profile_of_a_layout_that_waits_is_no_wrong_name(explain, layout):
    config = {"flags": {"migStrategy": "mixed"}, "partitioning": {"mig": {"0": layout}}}
    hardware = catalog.load("8xa100")
    served = served_node("n", config, hardware, is_cut=False, holders=holding("x/job", hardware.gpus[0].uuid))
    reasons = explain(pending({"mig-1g.5gb": 1}), served)
    assert list(reasons) == ["WaitsForLayout"]
    assert "will come with the new MIG layout of GPU 0 of n" in reasons["WaitsForLayout"]
    assert list(explain(pending({"mig-2g.10gb": 1}), served)) == ["NameNotOffered"]


def test_gpu_node_without_a_plugin_is_named(explain):
    bare = node("bare", {"nvidia.com/gpu.present": "true"})
    assert list(explain(pending({"gpu": 1}), bare)) == ["NoPluginOnNode"]
    assert list(explain(pending({"gpu-t4": 1}), bare)) == ["NameNotOffered", "NoPluginOnNode"]
    holder = pod("other", "full", wanting({"gpu": 1}))
    reasons = explain(pending({"gpu": 1}), bare, stock_node("full", "Tesla-T4", 1), others=[holder])
    assert list(reasons) == ["ClusterFull", "NoPluginOnNode"]
    reasons = explain(pending({"gpu": 99}), bare, stock_node("small", "Tesla-T4", 1))
    assert list(reasons) == ["TooManyForOneNode", "NoPluginOnNode"]
    stopped = edited(workstation(), stopped=True)
    stopped["status"]["allocatable"] = {}
    assert "nvdp has stopped" in explain(pending(ONE_4090), stopped)["NoPluginOnNode"]


def test_partial_alias_is_explained_by_its_own_card(explain):
    def codes(*others, prepared=lambda served: served, **facts):
        desk = prepared(served_node("desk", MIXED_ALIASES, "workstation", **facts))
        return list(explain(pending({"gpu": 1, "gpu-rtx4090": 1}), desk, others=others))

    plain, taken = pod("other", "desk", wanting({"gpu": 1})), holding("other/job", RTX4090)
    assert codes(plain, holders=taken) == ["AliasCardTaken"]
    assert codes(plain, holders=taken, prepared=unpublished) == ["AliasCardTaken"]
    assert codes(plain, holders=holding("other/job", RTX3090)) == ["GpusAreFree"]
    assert codes(faults={RTX4090: "XID 79"}) == ["BlockedByFault"]
    assert codes(plain, holders=taken, faults={RTX3090: "XID 79"})[:2] == ["BlockedByFault", "AliasCardTaken"]
    unseen = [{"code": "PodsUnseen", "message": "the API server is down"}]
    assert codes(holders=taken, prepared=lambda served: edited(served, warnings=unseen)) == ["AliasPaused"]


def test_fault_of_another_model_is_not_blamed_for_a_partial_alias(explain):
    faults = {catalog.load("a100-t4").gpus[7].uuid: "XID 79"}
    both = {"gpu": 2, "gpu-a100": 2}
    mixed = served_node("n", MIXED_ALIASES, "a100-t4", faults=faults)
    assert list(explain(pending(both), mixed, others=[pod("other", "n", wanting(both))])) == ["ClusterFull"]


def of_web(name, revision, on, seconds_ago):
    made = owned(
        placed({"t4": 1}, on, name, phase="Running" if on else "Pending"), "ReplicaSet", f"web-{revision}"
    )
    made["metadata"] |= {"labels": {"pod-template-hash": revision}, "creationTimestamp": ago(seconds_ago)}
    return made


@pytest.fixture
def web(api):
    """A Deployment of one pod, with the strategy that the API server gives it."""
    made = controller("team", "web", {"t4": 1})
    made["spec"]["strategy"] = {"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}}
    made["status"] = {"replicas": 1, "updatedReplicas": 1}
    api.objects["deployments"] = [made]
    return made


@pytest.mark.parametrize("target", ["deployment/web", "new"])
def test_update_that_waits_for_its_own_gpu_is_told_which_strategy_ends(api, explain, command, web, target):
    def codes(gpus=1, *others):
        return list(explain(None, node("a", t4=gpus), others=[old, new, *others], target=target))

    old, new = of_web("old", "1", "a", 100), of_web("new", "2", None, 10)
    web["status"]["replicas"] = 2
    assert codes() == ["UpdateWaitsForItself", "ClusterFull"]
    assert "`type: Recreate`" in command("explain", "-n", "team", target)[1]
    assert codes(2) == ["GpusAreFree"]
    new["spec"]["containers"] = [wanting({"t4": 2})]  # the old pod's GPU would not be enough
    assert codes(2, pod("other", "a", wanting({"t4": 1}))) == ["ClusterFull"]

    new["spec"]["containers"] = old["spec"]["containers"]
    unscheduled = {"type": "PodScheduled", "status": "False", "message": "1 Insufficient nvidia.com/t4."}
    new["status"]["conditions"] = [unscheduled]
    api.forbidden = {"nodes", "pods"}
    assert codes()[0] == "UpdateWaitsForItself"
    web["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] = 1
    assert "UpdateWaitsForItself" not in codes()


def test_deployment_that_fills_its_quota_is_fine_until_it_needs_another_pod(api, explain, web):
    def codes():
        return list(explain(of_web("old", "1", "a", 100), node("a", t4=8), target="deployment/web"))

    api.objects["resourcequotas"] = [
        quota("team", t4=1) | {"status": {"used": {"requests.nvidia.com/t4": "1"}}}
    ]
    assert codes() == ["GpusGranted"]
    web["status"]["updatedReplicas"] = 0
    assert codes() == ["UpdateWaitsForItself"]
    web["status"]["updatedReplicas"], web["spec"]["replicas"] = 1, 2
    assert codes() == ["QuotaExceeded", "GpusAreFree"]


def test_job_that_runs_its_last_pod_lacks_none(api, explain):
    job = controller("team", "train", {"t4": 1}, replicas=None)
    job["spec"] |= {"parallelism": 4, "completions": 9}
    api.objects["jobs"] = [job | {"status": {"succeeded": 8}}]
    last = owned(placed({"t4": 1}, "a"), "Job", "train")
    assert list(explain(last, node("a", t4=1), target="job/train")) == ["GpusGranted"]


@pytest.mark.parametrize(
    ("limits", "source", "words"),
    [
        ({"t4": 1}, {"value": "all"}, 'to "all", so it may be on GPUs that it was not given'),
        ({"t4": 1}, {"value": "void"}, "may see no GPU"),
        ({}, {"valueFrom": {"configMapKeyRef": {"key": "devices"}}}, "another object's value"),
        ({}, {"value": "void"}, None),
    ],
)
def test_containers_own_device_variable_is_named(explain, limits, source, words):
    subject = placed(limits, "a")
    subject["spec"]["containers"][0]["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES"} | source]
    reasons = explain(subject, node("a", t4=1))
    assert words in reasons["OwnDeviceVariable"] if words else list(reasons) == ["NoGpuRequested"]
    assert "GpusGranted" not in reasons


@pytest.mark.parametrize(("strategy", "code"), [("mps", "OwnSharedMemory"), ("timeSlicing", "GpusGranted")])
def test_own_shared_memory_is_named_only_under_mps(explain, strategy, code):
    subject = placed({"gpu": 1}, "n")
    subject["spec"]["containers"][0]["volumeMounts"] = [{"mountPath": "/dev/shm"}]
    assert list(explain(subject, served_node("n", shared(strategy, gpu=2), "8xa100"))) == [code]


def test_gpu_that_a_limit_range_gave_a_sidecar_is_named(explain):
    subject = pod(
        "team", None, wanting({"t4": 1}), wanting({"t4": 1}) | {"name": "proxy"}, phase="Pending", name="mine"
    )
    record = "LimitRanger plugin set: nvidia.com/t4 request for container proxy; "
    record += "cpu, nvidia.com/t4, x.io/y limit for container proxy"
    subject["metadata"]["annotations"] = {"kubernetes.io/limit-ranger": record}
    reasons = explain(subject, node("a", t4=1))
    assert list(reasons) == ["TooManyForOneNode", "GpuFromLimitRange"]
    assert "gives nvidia.com/t4 to proxy, which" in reasons["GpuFromLimitRange"]


def test_template_is_judged_with_the_gpus_of_its_limit_range(api, explain, command):
    default = {"type": "Container", "default": {"nvidia.com/t4": "2"}}
    api.objects["limitranges"] = [{"metadata": {"namespace": "team"}, "spec": {"limits": [default]}}]
    api.objects["deployments"] = [controller("team", "web", {})]
    assert list(explain(None, node("a", t4=1), target="deploy/web")) == [
        "TooManyForOneNode",
        "GpuFromLimitRange",
    ]
    assert "asks for 2 of nvidia.com/t4" in command("explain", "-n", "team", "deploy/web")[1]


@pytest.fixture
def assigning(api, command, two_models):
    made = json_of(command, "quota", "-n", "team", "--assign", "gpu-a100=8", "gpu-h100=8")
    api.objects["resourcequotas"] = [made]
    return made


def all_of(model, on):
    return pod("other", on, wanting({"gpu": 8, model: 8}))


def test_assigned_pod_is_told_its_model_and_what_else_its_quota_permits(api, explain, two_models, assigning):
    def reasons(*others):
        return explain(waiting, *two_models, others=[all_of("gpu-a100", "a"), *others])

    waiting = pending({"gpu": 1, "gpu-a100": 1})
    record = {"version": 1, "models": {"nvidia.com/gpu-a100": "nvidia.com/gpu"}}
    waiting["metadata"]["annotations"] = {"nvdp.local/given": json.dumps(record)}
    assert list(reasons()) == ["WaitsForModel", "ClusterFull"]
    assert reasons()["WaitsForModel"] == (
        "it was given nvidia.com/gpu-a100, and waits for that; "
        "its quota permits nvidia.com/gpu-h100 (free now)"
    )
    assert "has no node with room for it now" in reasons(all_of("gpu-h100", "h"))["WaitsForModel"]
    api.objects["leases"] = [lease(seconds_ago=300)]
    assert "gets no other model" in reasons()["ControllerNotAnswering"]
    api.forbidden = {"nodes", "pods", "leases", "validatingadmissionpolicies"}
    assert reasons()["WaitsForModel"].endswith("its quota permits nvidia.com/gpu-h100")


def test_template_gets_the_model_that_is_free_and_that_can_mount_its_volume(
    api, explain, two_models, assigning
):
    def given(*others):
        return explain(None, *two_models, others=others, target="deploy/web")["ModelGiven"].split()[5]

    assert (given(), given(all_of("gpu-a100", "a"))) == ("nvidia.com/gpu-a100,", "nvidia.com/gpu-h100,")
    on_h = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["h"]}]}
    volume = {"nodeAffinity": {"required": {"nodeSelectorTerms": [on_h]}}}
    api.objects |= {
        "deployments": [
            controller("team", "web", {"gpu": 1}, volumes=[{"persistentVolumeClaim": {"claimName": "c"}}])
        ],
        "persistentvolumeclaims": [
            {"metadata": {"namespace": "team", "name": "c"}, "spec": {"volumeName": "v"}}
        ],
        "persistentvolumes": [{"metadata": {"name": "v"}, "spec": volume}],
    }
    assert given() == "nvidia.com/gpu-h100,"


def test_controller_that_does_not_answer_is_named_by_its_lease_or_by_a_refusal(
    api, explain, two_models, assigning
):
    def first():
        return next(iter(explain(None, *two_models, target="deploy/web")))

    api.objects["leases"] = []
    assert first() == "ControllerNotAnswering"
    api.forbidden = {"nodes", "pods", "leases", "validatingadmissionpolicies"}
    assert first() == "ModelGiven"
    refusal = "denied request: the quota allows nvidia.com/gpu only together with an alias"
    failure = {"type": "ReplicaFailure", "status": "True", "message": refusal}
    api.objects["deployments"][0]["status"] = {"conditions": [failure]}
    assert first() == "ControllerNotAnswering"
