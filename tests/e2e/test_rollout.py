"""The chart and the real image on three nodes, through an upgrade under load, a fault and a reboot."""

from collections import Counter

from tests.e2e.charts import with_config
from tests.e2e.rig import Pod, get, refused_at_admission, stream_of_pods
from tests.e2e.three_nodes import FLEET_VALUES
from tests.support.configs import shared
from tests.support.gpu_node import A100, RTX3090, RTX4090, T4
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
        return {node: pod["metadata"]["uid"] for node, pod in fleet.plugin_pods().items()}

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

    # A pod for a model has one node to go to, so it must wait while that node's plugin is replaced.
    before = plugins()
    with stream_of_pods({"gpu-t4": 1}, {"gpu-a100": 1}, {"gpu": 1}, most=240, pause=0.5) as stream:
        fleet.install(values | {"logFormat": "json"}, *FLEET_VALUES)
    assert len(stream) < 240, "the stream ended before the upgrade"
    assert not plugins().items() & before.items()
    eventually(lambda: [pod for pod in pods_in_default() if "startTime" not in pod["status"]], [], 60)
    assert refused_at_admission() == 0
    assert "Failed" not in [pod["status"]["phase"] for pod in pods_in_default()]
    placed = Counter(pod["spec"]["nodeName"] for pod in pods_in_default())
    assert min(placed[node.name] for node in fleet.nodes) > 2
    assert [pod.main() for pod in holders] == [("running", 0)] * 3
    eventually(fleet.allocatable, OFFER, 60)

    fleet.t4.restart_kubelet()
    fleet.a100.xid(held[1].index, 79)
    eventually(fleet.allocatable, OFFER | {"node-2": {"gpu": 300, "gpu-a100": 300}}, 60)
    fleet.a100.reboot()
    eventually(fleet.allocatable, OFFER, 120)
    after = Pod("after", {"gpu-a100": 1})
    assert fleet.gpus_of(after.running())[0].card == A100
    assert [holders[0].main(), holders[2].main()] == [("running", 0)] * 2
