"""What real containers use, on three nodes through the real chart: `nvdp top`, Events and the dashboard."""

import json

from tests.e2e.charts import FULL_NAME, with_config
from tests.e2e.prometheus import panel_queries, prometheus, query, rule_queries
from tests.e2e.rig import Pod, container, get, kubectl, namespace
from tests.support.nvml_use import POWER_BRAKE
from tests.support.plugin import nvdp
from tests.support.waiting import eventually

MIB = 1 << 20
CONFIG = {
    "resources": {"gpus": [{"pattern": "*T4", "name": "t4"}], "aliases": ["gpu-{model}"]},
    "sharing": {"timeSlicing": {"resources": [{"name": "nvidia.com/t4", "memory": "4Gi"}]}},
}
# test_monitoring.py brings these about, since they take a change of the config.
QUIET_PANELS = {"Waiting for a hand-over", "Aliases that a node does not offer"}


def pid_of(node, pod, name="main"):
    """The container's first process, as its node numbers it."""
    (status,) = (status for status in pod.status()["containerStatuses"] if status["name"] == name)
    tasks = node.run("ctr", "-n", "k8s.io", "tasks", "list").splitlines()
    return next(
        int(task.split()[1]) for task in tasks if task.startswith(status["containerID"].split("//")[1])
    )


def top(*flags):
    done = nvdp("top", *flags, "-o", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def figures(*flags):
    return {
        f"{row['pod']}/{row['container']}": (row["memoryUsedBytes"] // MIB, row["utilizationRatio"])
        for row in top(*flags)["containers"]
        if row["memoryUsedBytes"] is not None
    }


def warnings():
    events = get("events", "-A", "--field-selector=type=Warning")["items"]
    return {
        (event["involvedObject"]["name"], event["reason"]) for event in events if "Gpu" in event["reason"]
    }


def test_use_of_a_fleet_reaches_top_the_events_and_every_panel(fleet, tmp_path):
    t4, a100, _ = fleet.nodes
    fleet.install(with_config(CONFIG) | {"controller": {"nodeSelector": {"kubernetes.io/hostname": t4.name}}})
    eventually(lambda: (t4.allocatable().get("t4"), a100.allocatable().get("gpu-a100")), (12, 4), 60)
    on_a100 = {"gpu": 1, "gpu-a100": 1}
    trainer, notebook = (Pod(name, on_a100, namespace(f"team-{name}")) for name in ("trainer", "notebook"))
    pair = Pod("pair", {}, containers=[container(name, {"t4": 1}) for name in ("main", "greedy")])
    stowaway = Pod("stowaway", {}, nodeName=t4.name)
    for pod in (trainer, notebook, pair, stowaway):
        pod.running()
    busy, idle = (fleet.gpus_of(pod)[0].index for pod in (trainer, notebook))
    a100.gpus[busy].use.run(pid_of(a100, trainer), 30000, 95)
    a100.gpus[idle].use.run(pid_of(a100, notebook), 1024)
    for name, mib in (("main", 3000), ("greedy", 9000)):
        card = kubectl(
            "exec", *pair.ref, "-c", name, "--", "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES"
        ).strip()
        t4.gpus[t4.card_uuids().index(card)].use.run(pid_of(t4, pair, name), mib, 20)
    t4.gpus[3].use.run(pid_of(t4, stowaway), 512, 10)
    a100.gpus[busy].use.clock_events = POWER_BRAKE
    fleet.mixed.xid(0, 79)
    assert nvdp("cordon", "2", "--reason=noisy", "--on", t4.name).returncode == 0

    with prometheus(tmp_path, {node.name: node.address for node in fleet.nodes}, f"{t4.address}:9836"):
        on_t4 = {"pair/main": (3000, 0.2), "pair/greedy": (9000, 0.2), "stowaway/main": (512, 0.1)}
        everywhere = on_t4 | {"trainer/main": (30000, 0.95), "notebook/main": (1024, 0)}
        eventually(lambda: figures("--cluster"), everywhere, 60)
        assert figures("--on", t4.name) == on_t4
        eventually(lambda: warnings() >= {("pair", "GpuOverShare"), ("stowaway", "GpuUnclaimed")}, True, 60)

        panels, rules = panel_queries(), rule_queries()
        expected = panels | {name: rule for name, rule in rules.items() if "card" in name or "Share" in name}
        expected |= {name: rules[name] for name in ("NvdpUnclaimedUse", "NvdpGpuThrottled")}
        # The hours are summed on the minute.
        eventually(
            lambda: {name for name, text in expected.items() if not query(text)} - QUIET_PANELS, set(), 90
        )
        assert query(panels["Cards by model"], "model") == {"t4": 4, "a100": 4, "rtx3090": 1, "rtx4090": 1}
        assert query(panels["Held by model"], "model")["a100"] == 2
        assert query(panels["Free by model"], "model")["rtx3090"] == 0
        assert list(query(panels["Idle holders"], "pod")) == ["notebook"]
        assert query("nvdp_controller_build_info")
        assert not query(rules["NvdpControllerAbsent"])

    def idle_holders():
        return {row["pod"]: row["idleSeconds"] for row in top("--cluster", "--idle=1s")["containers"]}

    before = idle_holders()["notebook"]
    kubectl("-n", "kube-system", "delete", "pod", fleet.plugin_pods()[a100.name]["metadata"]["name"])
    kubectl("-n", "kube-system", "rollout", "status", f"daemonset/{FULL_NAME}", "--timeout=2m")
    fleet.mixed.power_off()
    eventually(lambda: list(idle_holders()), ["notebook"], 60)
    assert idle_holders()["notebook"] > before
    assert [entry["node"] for entry in top("--cluster")["unanswered"]] == [fleet.mixed.name]
