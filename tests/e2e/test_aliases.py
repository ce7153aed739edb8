"""Aliases on the real kubelet. The chart's policies for them are tested in test_admission.py."""

import json

from tests.e2e.rig import Pod, allocatable, container, get, refused_at_admission, restart_kubelet
from tests.support.gpu_node import A100, uuid
from tests.support.waiting import eventually, steadily

BY_MODEL = {"resources": {"aliases": ["gpu-{model}"]}}
BOTH = {"gpu": 1, "gpu-a100": 1}
UNTIL_TOLD = ["sh", "-c", "trap exit TERM; until [ -f /done ]; do sleep 0.2; done"]


def test_burst_under_both_names_fails_no_pod_and_doubles_no_gpu(node, plugin, default_timings, tmp_path):
    node.plug(A100, A100, A100)
    refused_before = refused_at_admission()
    # mkdir fails if another container has the same GPU, or if this one has none.
    script = "mkdir /held/$NVIDIA_VISIBLE_DEVICES && sleep 1 && rmdir /held/$NVIDIA_VISIBLE_DEVICES"
    mounts = [{"name": "held", "mountPath": "/held"}]
    for number in range(8):
        limits = BOTH if number % 2 else {"gpu": 1}
        Pod(
            f"burst-{number}",
            {},
            containers=[container("main", limits, command=["sh", "-c", script], volumeMounts=mounts)],
            volumes=[{"name": "held", "hostPath": {"path": str(tmp_path)}}],
            restartPolicy="Never",
        )
    plugin.start(BY_MODEL)

    def phases():
        phases = {pod["status"]["phase"] for pod in get("pods")["items"]}
        assert "Failed" not in phases
        return phases

    eventually(phases, {"Succeeded"}, 90)
    assert refused_at_admission() == refused_before


def test_holder_of_an_alias_outlives_a_fault_restarts_and_the_aliass_removal(node, plugin):
    node.plug(A100, A100, A100)
    plugin.start(BY_MODEL)
    eventually(allocatable, {"gpu": 3, "gpu-a100": 3})
    first = container("first", BOTH, command=["true"])
    sidecar = container("sidecar", BOTH, restartPolicy="Always")
    main = container("main", BOTH, command=UNTIL_TOLD)
    pod = Pod("holder", {}, initContainers=[first, sidecar], containers=[main]).running()
    held = {device["uuid"] for device in plugin.status()["devices"] if device["holders"]}
    (idle,) = [index for index in range(3) if uuid(index) not in held]

    node.xid(idle, 79)
    eventually(allocatable, {"gpu": 2, "gpu-a100": 2})
    plugin.kill()
    plugin.start({})
    eventually(lambda: plugin.log().count("nvidia.com/gpu-a100: registered"), 2)
    restart_kubelet()
    eventually(allocatable, {"gpu": 2})
    steadily(pod.phase, "Running", 2)
    pod.sh("touch /done")
    eventually(pod.main, ("running", 1), 30)
    assert pod.visible() in held


def test_container_that_asks_for_an_alias_alone_never_starts_and_is_told_what_to_add(node, plugin):
    node.plug(A100)
    plugin.start(BY_MODEL)
    eventually(allocatable, BOTH)
    pod = Pod("alone", {"gpu-a100": 1})
    eventually(lambda: "write `nvidia.com/gpu: 1`" in json.dumps(pod.status()))
    assert pod.main() == ("waiting", 0)
