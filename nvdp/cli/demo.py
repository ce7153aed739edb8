"""`nvdp demo`: the real daemon, on a simulated node and an embedded kubelet."""

import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

from nvdp.cli import arguments
from nvdp.daemon.daemon import Daemon
from nvdp.daemon.options import Options
from nvdp.hardware import catalog
from nvdp.kubelet.paths import KubeletPaths
from nvdp.model import Event, Reading
from nvdp.reporting import logs, status
from nvdp.simulation.kubelet import EmbeddedKubelet
from nvdp.simulation.node import SimulatedNode
from nvdp.support.errors import MachineError
from nvdp.support.files import replace_file
from nvdp.support.threads import Workers

_CONFIG = """\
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


def parser() -> arguments.Parser:
    return arguments.Parser(
        "demo", "Run the real daemon on a simulated node and an embedded kubelet, and narrate."
    )


def main(argv: list[str]) -> None:
    parser().read(argv)
    logs.set_up("text", "error")
    with tempfile.TemporaryDirectory(
        prefix="nvdp-", dir="/tmp"
    ) as folder:  # TMPDIR may be too long for sockets
        _Demo(Path(folder)).run()


class _Demo:
    def __init__(self, folder: Path) -> None:
        paths = KubeletPaths.of(str(folder / "device-plugins/kubelet.sock"))
        self._config, self._workers = folder / "config.yaml", Workers()
        daemon_workers = Workers()
        self._machine = SimulatedNode(catalog.load("workstation"), daemon_workers.wake)
        self._kubelet = EmbeddedKubelet(paths)
        options = Options(paths, folder / "state", self._config, hold_down_seconds=1.0, poll_seconds=0.2)
        self._daemon = Daemon(options, daemon_workers, self._machine, self._machine)

    def run(self) -> None:
        self._kubelet.start()
        _say("1. A simulated node has an RTX 3090 and an RTX 4090, and this config:")
        print(textwrap.indent(self._configure("rtx4090"), "   "))
        thread = self._workers.start("daemon", self._daemon.run)
        try:
            self._offer_by_model()
            self._rename_under_a_pod()
            self._fail_and_recover()
        finally:
            self._daemon.stop()
            thread.join()
            self._kubelet.stop()
        _say("Try your own config: nvdp plan --node workstation --config-file FILE")

    def _offer_by_model(self) -> None:
        self._expect({"gpu": 20, "rtx4090": 10})
        _say("2. The pod train asks for nvidia.com/rtx4090: 1.")
        self._start_pod("train", "nvidia.com/rtx4090")

    def _rename_under_a_pod(self) -> None:
        _say("3. The config renames the 4090 to gpu-ada while train still has it. The new name waits.")
        self._configure("gpu-ada")
        self._expect({"gpu": 20})
        self._show_status("default/train as")
        _say("4. train ends, and the GPU is handed over.")
        self._kubelet.end("train")
        self._expect({"gpu": 20, "gpu-ada": 10})
        self._start_pod("infer", "nvidia.com/gpu-ada")

    def _fail_and_recover(self) -> None:
        gpu = self._machine.node.gpus[0].uuid
        _say("5. The 3090 falls off the bus (XID 79). All its replicas go; the 4090 serves on.")
        self._machine.readings = {gpu: Reading(lost=True)}
        self._machine.raise_event(Event(gpu, 79))
        self._expect({"gpu-ada": 10})
        self._show_status("does not answer")
        _say("6. It answers again, and returns after a hold-down (1 s here, 10 s on a real node).")
        self._machine.readings = {}
        self._expect({"gpu": 20, "gpu-ada": 10})

    def _configure(self, name: str) -> str:
        text = _CONFIG.replace("NAME", name)
        replace_file(self._config, text)
        return text

    def _start_pod(self, pod: str, resource: str) -> None:
        answer = self._kubelet.admit(pod, resource)
        if answer is None:
            raise MachineError(f"the demo's kubelet had no free {resource}")
        uuid = answer.envs["NVIDIA_VISIBLE_DEVICES"]
        product = next(gpu.product for gpu in self._machine.node.gpus if gpu.uuid == uuid)
        print(f"   The pod {pod} runs with the {product}: NVIDIA_VISIBLE_DEVICES={uuid}")

    def _expect(self, counts: dict[str, int]) -> None:
        wanted = {f"nvidia.com/{name}": count for name, count in counts.items()}
        self._await(lambda: self._kubelet.allocatable() == wanted, f"the kubelet to have {wanted}")
        print(
            "   The kubelet has "
            + ", ".join(f"{name}: {n}" for name, n in self._kubelet.allocatable().items())
        )

    def _show_status(self, words: str) -> None:
        def gpu_table() -> str:
            return status.status_tables(status.describe(self._daemon.view())).split("\n\n")[2]

        self._await(lambda: words in gpu_table(), f"the status to say {words}")
        print(textwrap.indent(f"\n$ nvdp status\n{gpu_table()}", "   "))

    def _await(self, done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not done():
            if time.monotonic() > deadline:
                raise MachineError(f"the demo gave up waiting for {what}")
            self._machine.poll_now()
            self._workers.wait(0.02)


def _say(text: str) -> None:
    print(f"\n{text}", flush=True)
