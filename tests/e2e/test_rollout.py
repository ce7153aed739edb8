"""The chart and the real image on three nodes: a plain install, an upgrade under load, and faults."""

from collections import Counter

import pytest

from tests.e2e.charts import CONTROLLER, FULL_NAME, helm, refusal, with_config
from tests.e2e.rig import Pod, Refused, get, kubectl, refused_at_admission, run, stream_of_pods
from tests.support.configs import shared
from tests.support.gpu_node import A100, RTX3090, RTX4090, T4
from tests.support.plugin import nvdp
from tests.support.served import fetch
from tests.support.waiting import eventually

OFFER = {
    "node-1": {"gpu": 400, "gpu-t4": 400},
    "node-2": {"gpu": 400, "gpu-a100": 400},
    "node-3": {"gpu": 200, "gpu-rtx3090": 100, "gpu-rtx4090": 100},
}
TWO_CONTROLLERS = {"controller": {"replicas": 2}}  # as the chart has by default


def pods_in_default():
    return get("pods")["items"]


def ready_controllers():
    """The nodes of the pods that answer the webhook."""
    (endpoints,) = get("-n", "kube-system", "endpointslices")["items"]
    return sorted(each["nodeName"] for each in endpoints["endpoints"] or () if each["conditions"]["ready"])


def test_install_with_no_values_gives_model_names_reports_a_fault_and_leaves_nothing_behind(fleet):
    fleet.install(TWO_CONTROLLERS)
    plain = {node: {name: count // 100 for name, count in offer.items()} for node, offer in OFFER.items()}
    eventually(fleet.allocatable, plain, 60)
    first, second = ready_controllers()
    assert first != second

    pods = [Pod(name, {name: 1}) for name in ("gpu-t4", "gpu-a100", "gpu-rtx4090")]
    held = [gpu for pod in pods for gpu in fleet.gpus_of(pod.running())]
    assert [gpu.card for gpu in held] == [T4, A100, RTX4090]
    on_mixed = Pod("old", {"gpu": 1}, nodeSelector={"kubernetes.io/hostname": fleet.mixed.name})
    assert fleet.gpus_of(on_mixed.running())[0].card == RTX3090

    assert nvdp("cordon", "3", "--reason=loud", "--on", fleet.t4.name).returncode == 0
    fleet.a100.xid(held[1].index, 79)
    for name in (fleet.a100.name, "gpu-a100"):
        events = ("get", "events", f"--field-selector=involvedObject.name={name}")
        eventually(lambda events=events: "XID 79" in kubectl(*events), True, 30)
    eventually(lambda: "3 GPU nodes: 3 reporting" in nvdp("status", "--cluster").stdout)
    assert [pod.main() for pod in pods] == [("running", 0)] * 3

    # Replicas that cannot all have a node must not hold up their own replacement.
    crowded = {"controller": {"nodeSelector": {"kubernetes.io/hostname": first}}}
    helm("upgrade", crowded, "--reuse-values", "--no-hooks")
    revisions = ("-n", "kube-system", "replicasets", "--sort-by=.metadata.creationTimestamp")
    eventually(
        lambda: [each["status"].get("readyReplicas") for each in get(*revisions)["items"]], [None, 1], 60
    )

    run("helm", "uninstall", "gpus", "-n", "kube-system")
    assert refusal({"gpu": 1}) == ""
    eventually(lambda: CONTROLLER in kubectl("get", "secrets,leases", "-n", "kube-system"), False, 30)
    assert [pod.main() for pod in pods] == [("running", 0)] * 3


def test_rolling_upgrade_under_load_fails_no_pod_and_each_node_recovers_alone(fleet):
    def plugins():
        """Each node's pod, and how often it has restarted."""
        return {
            node: (pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"])
            for node, pod in fleet.plugin_pods().items()
        }

    values = with_config(shared(gpu=100)) | TWO_CONTROLLERS
    fleet.install(values)
    eventually(fleet.allocatable, OFFER, 60)
    holders = [
        Pod("t4", {"gpu-t4": 1}),
        Pod("a100", {"gpu-a100": 1}),
        Pod("mixed", {"gpu": 1}, nodeSelector={"kubernetes.io/hostname": fleet.mixed.name}),
    ]
    held = [gpu for pod in holders for gpu in fleet.gpus_of(pod.running())]
    assert [gpu.node for gpu in held] == fleet.nodes
    assert [gpu.card for gpu in held] in ([T4, A100, RTX3090], [T4, A100, RTX4090])

    before = plugins()
    with pytest.raises(Refused, match=r"(?s)resoruces.*resources.*pre-upgrade hooks failed"):
        fleet.install(values | with_config({"resoruces": {"defaultGpuName": "a"}}))
    assert "resoruces" not in kubectl(
        "-n", "kube-system", "get", f"configmap/{FULL_NAME}-configs", "-o", "yaml"
    )
    assert plugins() == before

    # A pod for a model has one node to go to, so it must wait while that node's plugin is replaced.
    with stream_of_pods({"gpu-t4": 1}, {"gpu-a100": 1}, {"gpu": 1}, most=240, pause=0.5) as stream:
        fleet.install(values | {"logFormat": "json"})
    assert 15 < len(stream) < 240
    assert not plugins().items() & before.items()
    eventually(lambda: [pod for pod in pods_in_default() if "startTime" not in pod["status"]], [], 60)
    assert refused_at_admission() == 0
    assert "Failed" not in [pod["status"]["phase"] for pod in pods_in_default()]
    placed = Counter(pod["spec"]["nodeName"] for pod in pods_in_default())
    assert min(placed[node.name] for node in fleet.nodes) > 2
    assert [pod.main() for pod in holders] == [("running", 0)] * 3
    # A pod that names no model takes a token from the alias of its card.
    taken = Counter(gpu.card for gpu in held[2:])
    kubectl("delete", *(pod.ref[-1] for pod in stream))
    tokens = {"gpu-rtx3090": 100 - taken[RTX3090], "gpu-rtx4090": 100 - taken[RTX4090]}
    offer = OFFER | {"node-3": {"gpu": 200} | tokens}
    eventually(fleet.allocatable, offer, 60)

    # Neither the rights nor the policy turned a request of nvdp's away.
    for pod in fleet.plugin_pods().values():
        metrics = fetch(f"http://{pod['status']['podIP']}:9835/metrics")[1]
        assert "nvdp_api_errors_total" in metrics
        assert 'nvdp_api_errors_total{code="403"}' not in metrics

    fleet.t4.restart_kubelet()
    fleet.a100.xid(held[1].index, 79)
    eventually(fleet.allocatable, offer | {"node-2": {"gpu": 300, "gpu-a100": 300}}, 60)
    events = ("get", "events", "--field-selector=involvedObject.kind=Node,involvedObject.name=node-2")
    eventually(lambda: "XID 79" in kubectl(*events))
    eventually(
        lambda: ["XID 79" in str(n["status"]["conditions"]) for n in get("nodes")["items"]],
        [False, True, False],
    )
    fleet.a100.reboot()
    eventually(fleet.allocatable, offer, 120)
    after = Pod("after", {"gpu-a100": 1})
    assert fleet.gpus_of(after.running())[0].card == A100
    assert [holders[0].main(), holders[2].main()] == [("running", 0)] * 2
