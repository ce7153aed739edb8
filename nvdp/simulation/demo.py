"""The demo runs the real daemon on two simulated nodes, and waits for each thing that it reports."""

import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

from nvdp.config.reader import Override
from nvdp.daemon.daemon import Daemon
from nvdp.daemon.serve_options import Options
from nvdp.fleet.top.document import Top
from nvdp.fleet.top.top import top
from nvdp.hardware import catalog
from nvdp.hardware.use.samples import Owner, ProcessSample
from nvdp.kubelet.paths import KubeletPaths
from nvdp.model import DEFAULT_DOMAIN, Event, Reading
from nvdp.reporting import status_document
from nvdp.reporting.json_formats import DeviceEntry, StatusDocument
from nvdp.simulation.kubelet import EmbeddedKubelet
from nvdp.simulation.node import SimulatedNode
from nvdp.simulation.scheduler import SimulatedScheduler
from nvdp.support.errors import MachineError
from nvdp.support.files import replace_file
from nvdp.support.workers import NEVER, Workers

RenderStatus = Callable[[StatusDocument], str]
RenderTop = Callable[[Top], str]
_ALIASES = """\
version: v1
resources:
  aliases: ["gpu-{model}", {name: gpu-40gb, minMemory: 40GB}]
"""
_BY_MODEL = 'version: v1\nresources: {aliases: ["gpu-{model}"]}\n'
_NAMING_RULE = """\
version: v1
resources:
  gpus:
  - {pattern: "*RTX*4090*", name: NAME}
sharing:
  timeSlicing:
    resources:
    - {name: nvidia.com/NAME, replicas: 10}
    - {name: nvidia.com/gpu, replicas: 20}
"""
_PATIENCE_SECONDS = 20.0


def run(render_status: RenderStatus, render_top: RenderTop) -> None:
    _say("1. A node of a fleet has eight A100s and no config. Its workloads all say nvidia.com/gpu.")
    with _running("8xa100", "version: v1", render_status) as node:
        _add_aliases(node)
        _find_the_idle(node, render_top)
    _say("6. A workstation has an RTX 3090 and an RTX 4090. With --mixed-aliases it keeps nvidia.com/gpu.")
    _show(_BY_MODEL)
    with _running("workstation", _BY_MODEL, render_status) as node:
        _name_one_card(node)
    _say("8. A naming rule replaces nvidia.com/gpu instead, here with each card shared in its own way:")
    _show(_NAMING_RULE.replace("NAME", "rtx4090"))
    with _running("workstation", _NAMING_RULE.replace("NAME", "rtx4090"), render_status) as node:
        _rename_under_a_pod(node)
        _fail_and_recover(node)
    _say("Try your own config: nvdp plan --node 8xa100 --config-file FILE")


def _add_aliases(node: "_DemoNode") -> None:
    node.expect({"gpu": 8})
    node.start_pod("old-job", "gpu")
    _say("2. One line of config gives the same cards their model's name and a size. old-job runs on.")
    _show(_ALIASES)
    node.configure(_ALIASES)
    node.expect({"gpu": 8, "gpu-40gb": 8, "gpu-a100": 8})
    _say("3. A new pod asks for an A100 beside nvidia.com/gpu, and an unchanged one asks as it always did.")
    node.start_pod("new-job", "gpu", "gpu-a100")
    node.start_pod("other-old-job", "gpu")
    _say("4. The chart's policy adds nvidia.com/gpu to a pod that names the alias alone. Without the policy:")
    node.start_pod("forgetful", "gpu-a100")


def _find_the_idle(node: "_DemoNode", render_top: RenderTop) -> None:
    _say(
        "5. Two pods compute, and old-job only sits on its card. The simulated driver lists their processes."
    )
    node.kubelet.end("forgetful")
    node.run_process("old-job", mib=1200, work=0)
    node.run_process("new-job", mib=31000, work=97)
    node.run_process("other-old-job", mib=9000, work=40)
    _show(f"\n$ nvdp top\n{render_top(node.top_once_idle(2))}")


def _name_one_card(node: "_DemoNode") -> None:
    node.expect({"gpu": 2, "gpu-rtx3090": 1, "gpu-rtx4090": 1})
    _say("7. One pod gets the 4090 by name. An unchanged one takes what is left, and the 3090's token goes.")
    node.start_pod("render", "gpu", "gpu-rtx4090")
    node.start_pod("old-job", "gpu")
    node.expect({"gpu": 2, "gpu-rtx4090": 1})


def _rename_under_a_pod(node: "_DemoNode") -> None:
    node.expect({"gpu": 20, "rtx4090": 10})
    node.start_pod("train", "rtx4090")
    _say("9. The config renames the 4090 to gpu-ada while train still has it. The new name waits.")
    node.configure(_NAMING_RULE.replace("NAME", "gpu-ada"))
    node.expect({"gpu": 20})
    node.show_status(lambda device: "default/train" in (device.holders or ()) and device.code == "HeldByPod")
    _say("10. train ends, and the GPU is handed over.")
    node.kubelet.end("train")
    node.expect({"gpu": 20, "gpu-ada": 10})
    node.start_pod("infer", "gpu-ada")


def _fail_and_recover(node: "_DemoNode") -> None:
    uuid = node.hardware.node.gpus[0].uuid
    _say("11. The 3090 falls off the bus (XID 79). All its replicas go; the 4090 serves on.")
    node.hardware.readings = {uuid: Reading(lost=True)}
    node.hardware.raise_event(Event(uuid, 79))
    node.expect({"gpu-ada": 10})
    node.show_status(lambda device: device.code == "GpuFault")
    _say("12. It answers again, and returns after a hold-down (1 s here, 10 s on a real node).")
    node.hardware.readings = {}
    node.expect({"gpu": 20, "gpu-ada": 10})


@contextmanager
def _running(name: str, config: str, render_status: RenderStatus) -> Iterator["_DemoNode"]:
    # TMPDIR may be too long for sockets.
    with tempfile.TemporaryDirectory(prefix="nvdp-", dir="/tmp") as folder:
        node = _DemoNode(Path(folder), name, render_status)
        node.configure(config)
        node.kubelet.start()
        job = node.workers.essential_job("daemon", node.run_daemon)
        try:
            yield node
        finally:
            node.daemon.stop()
            job.has_ended.wait()
            node.kubelet.stop()


class _DemoNode:
    def __init__(self, folder: Path, name: str, render_status: RenderStatus) -> None:
        self._config = folder / "config.yaml"
        self._render_status = render_status
        daemon_workers = Workers()
        self.workers = Workers()
        self.hardware = SimulatedNode(catalog.load(name), daemon_workers.wake)
        self.kubelet = EmbeddedKubelet(KubeletPaths.of(str(folder / "device-plugins/kubelet.sock")))
        self._scheduler = SimulatedScheduler()
        self._cards: dict[str, str] = {}  # each pod's UUID
        self._processes: dict[str, list[ProcessSample]] = {}  # by card
        switch = {"mixed_aliases": Override("--mixed-aliases", "true")}
        options = Options(
            self.kubelet.paths, folder / "state", self._config, overrides=switch, hold_down_seconds=1.0
        )
        self.daemon = Daemon(options, daemon_workers, self.hardware, self.hardware, self._scheduler)

    def run_daemon(self, _now: float) -> float:
        self.daemon.run()
        self.workers.stop()
        return NEVER

    def configure(self, text: str) -> None:
        replace_file(self._config, text)

    def start_pod(self, pod: str, *names: str) -> None:
        envs: dict[str, str] = {}
        self._scheduler.bind(pod, [DEFAULT_DOMAIN + name for name in names])
        for name in names:
            response = self.kubelet.admit(pod, DEFAULT_DOMAIN + name)
            if response is None:
                raise MachineError(f"the demo's kubelet had no free {name}")
            envs.update(response.envs)
        try:
            self.kubelet.start_container(pod)
        except grpc.RpcError as refusal:
            _show(textwrap.fill(f"The pod {pod} does not start: {refusal.details()}", 100))
            return
        gpu = next(gpu for gpu in self.hardware.node.gpus if gpu.uuid == envs["NVIDIA_VISIBLE_DEVICES"])
        _show(f"The pod {pod} ({' + '.join(names)}) runs on {gpu}.")
        self._cards[pod] = gpu.uuid

    def run_process(self, pod: str, *, mib: int, work: int) -> None:
        process = ProcessSample(Owner(f"uid-of-{pod}", "main"), mib << 20, work)
        self._processes.setdefault(self._cards[pod], []).append(process)

    def top_once_idle(self, seconds: int) -> Top:
        def has_idle_holder() -> bool:
            self.hardware.send_sample(self._processes)
            return bool(top([self.daemon.view().use.measured], idle_seconds=seconds).containers)

        self._await(has_idle_holder, "an idle holder")
        return top([self.daemon.view().use.measured])

    def expect(self, counts: dict[str, int]) -> None:
        wanted = {DEFAULT_DOMAIN + name: count for name, count in counts.items()}
        self._await(lambda: self.kubelet.allocatable() == wanted, f"the kubelet to have {wanted}")
        _show(
            "The kubelet has " + ", ".join(f"{name}: {n}" for name, n in self.kubelet.allocatable().items())
        )

    def show_status(self, is_awaited: Callable[[DeviceEntry], bool]) -> None:
        def document() -> StatusDocument:
            return status_document.describe(self.daemon.view())

        self._await(lambda: any(map(is_awaited, document().devices)), "the status to change")
        _show(f"\n$ nvdp status\n{self._render_status(document())}")

    def _await(self, is_done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not is_done():
            if time.monotonic() > deadline:
                raise MachineError(f"the demo gave up waiting for {what}")
            self.hardware.poll_now()
            self.workers.wait(0.05)


def _say(text: str) -> None:
    print(f"\n{text}", flush=True)


def _show(text: str) -> None:
    print(textwrap.indent(text, "   "), flush=True)
