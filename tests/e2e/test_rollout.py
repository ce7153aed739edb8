"""The chart and the real image on three nodes, through an upgrade under load, a fault and a reboot."""

from collections import Counter

import pytest

from tests.e2e.charts import FULL_NAME, with_config
from tests.e2e.rig import Pod, Refused, get, kubectl, refused_at_admission, stream_of_pods
from tests.e2e.three_nodes import FLEET_VALUES
from tests.support.configs import shared
from tests.support.gpu_node import A100, RTX3090, RTX4090, T4
from tests.support.served import fetch
from tests.support.waiting import eventually

OFFER = {
    "node-1": {"gpu": 400, "gpu-t4": 400},
    "node-2": {"gpu": 400, "gpu-a100": 400},
    "node-3": {"gpu": 200},  # two models, so no alias
}


def pods_in_default():
    return get("pods")["items"]


def test_rolling_upgrade_under_load_fails_no_pod_and_each_node_recovers_alone(fleet):
    def plugins():
        """Each node's pod, and how often it has restarted."""
        return {
            node: (pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"])
            for node, pod in fleet.plugin_pods().items()
        }

    values = with_config(shared(gpu=100))
    fleet.install(values, *FLEET_VALUES)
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
        fleet.install(values | with_config({"resoruces": {"defaultGpuName": "a"}}), *FLEET_VALUES)
    assert "resoruces" not in kubectl(
        "-n", "kube-system", "get", f"configmap/{FULL_NAME}-configs", "-o", "yaml"
    )
    assert plugins() == before

    # A pod for a model has one node to go to, so it must wait while that node's plugin is replaced.
    with stream_of_pods({"gpu-t4": 1}, {"gpu-a100": 1}, {"gpu": 1}, most=240, pause=0.5) as stream:
        fleet.install(values | {"logFormat": "json"}, *FLEET_VALUES)
    assert 15 < len(stream) < 240
    assert not plugins().items() & before.items()
    eventually(lambda: [pod for pod in pods_in_default() if "startTime" not in pod["status"]], [], 60)
    assert refused_at_admission() == 0
    assert "Failed" not in [pod["status"]["phase"] for pod in pods_in_default()]
    placed = Counter(pod["spec"]["nodeName"] for pod in pods_in_default())
    assert min(placed[node.name] for node in fleet.nodes) > 2
    assert [pod.main() for pod in holders] == [("running", 0)] * 3
    eventually(fleet.allocatable, OFFER, 60)

    # Neither the rights nor the policy turned a request of nvdp's away.
    for pod in fleet.plugin_pods().values():
        metrics = fetch(f"http://{pod['status']['podIP']}:9835/metrics")[1]
        assert "nvdp_api_errors_total" in metrics
        assert 'nvdp_api_errors_total{code="403"}' not in metrics

    fleet.t4.restart_kubelet()
    fleet.a100.xid(held[1].index, 79)
    eventually(fleet.allocatable, OFFER | {"node-2": {"gpu": 300, "gpu-a100": 300}}, 60)
    events = ("get", "events", "--field-selector=involvedObject.kind=Node,involvedObject.name=node-2")
    eventually(lambda: "XID 79" in kubectl(*events))
    eventually(
        lambda: ["XID 79" in str(n["status"]["conditions"]) for n in get("nodes")["items"]],
        [False, True, False],
    )
    fleet.a100.reboot()
    eventually(fleet.allocatable, OFFER, 120)
    after = Pod("after", {"gpu-a100": 1})
    assert fleet.gpus_of(after.running())[0].card == A100
    assert [holders[0].main(), holders[2].main()] == [("running", 0)] * 2
