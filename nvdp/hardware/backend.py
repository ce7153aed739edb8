"""The real node. Remembers each GPU across NVML sessions, so that one can be let go and not forgotten."""

import time
from dataclasses import replace

from nvdp.config.settings import Flags
from nvdp.hardware import host, nvml
from nvdp.hardware.driver import GpuInventory
from nvdp.hardware.probe import Findings, Prober
from nvdp.hardware.repartition import Repartition
from nvdp.hardware.session import Session
from nvdp.model import Event, Gpu, MigChange, MigProfile, Node, Notice, Reading
from nvdp.planning.facts import MigFailure, Outcome
from nvdp.support.errors import MachineError
from nvdp.support.reasons import Reason

_DISPLAY_ONLY = ("DGX Display", "NVIDIA DGX Display")
_INTEGRATED = ("(nvgpu)", "NVIDIA Thor")


class NeedsRestart(MachineError):
    """This process cannot reach the driver again: it cannot unload a library, or regain device nodes."""


class GpuBackend:
    def __init__(self, *, probing: bool = True) -> None:
        self._prober = Prober() if probing else None
        self._session: Session | None = None
        self._opened_for: object = None
        self._known: dict[int, Gpu] = {}
        self._profiles: dict[str, tuple[MigProfile, ...]] = {}  # by product
        self._count = self._most_count = 0
        self._pending: list[Event] = []
        self._is_wsl = host.is_wsl()

    def survey(self, flags: Flags, released: frozenset[str]) -> GpuInventory:
        if flags.discovery == "tegra":
            return _lone_device("tegra", "tegra")
        try:
            survey = self._survey(flags, released)
        except nvml.NoDriver as error:
            # After a driver upgrade, or once a cgroup update has taken the container's devices away.
            if error.code in (nvml.VERSION_MISMATCH, nvml.UNKNOWN) and self._most_count:
                raise NeedsRestart(
                    f"exiting, since only a new process can use the driver now: {error}"
                ) from None
            if error.code == nvml.NO_LIBRARY and flags.discovery == "auto" and host.is_tegra():
                return _lone_device("tegra", "tegra")
            raise
        products = [gpu.product for gpu in survey.node.gpus]
        if self._is_wsl and products:
            return _lone_device("all", products[0], "/dev/dxg")
        integrated = [product for product in products if any(mark in product for mark in _INTEGRATED)]
        return _lone_device("tegra", integrated[0]) if integrated and flags.discovery == "auto" else survey

    def _survey(self, flags: Flags, released: frozenset[str]) -> GpuInventory:
        if self._session is None or self._opened_for != (flags, released) or not self._session.is_current():
            self._open(flags, released)
        session = self._session
        assert session
        problems, readings = dict(session.unreadable), {}
        for index, each in session.attached.items():
            try:
                readings[each.gpu.uuid] = session.poll(each)
                self._remember(each.gpu)
            except nvml.Failure as failure:
                problems[index] = str(failure)
        for index, gpu in self._known.items():
            if index in problems:
                readings[gpu.uuid] = Reading(lost=True)
        absent = [index for index in range(session.count) if index not in session.attached]
        if findings := self._probe(flags, absent):
            readings |= self._learn(findings, released)

        gpus = tuple(self._with_profiles(gpu) for _, gpu in sorted(self._known.items()))
        skipped = {
            str(index): f"it does not answer ({why})"
            for index, why in problems.items()
            if index not in self._known
        }
        notices = [
            Notice("warning", Reason(f"GPU {index} is not offered: {why}")) for index, why in skipped.items()
        ]
        skipped |= {
            str(gpu.index): "it only drives a display" for gpu in gpus if gpu.product in _DISPLAY_ONLY
        }
        gpus = tuple(gpu for gpu in gpus if str(gpu.index) not in skipped)
        node = Node(
            gpus,
            skipped,
            session.driver,
            session.cuda,
            machine=host.read("/sys/class/dmi/id/product_name") or None,
            control_nodes=host.control_nodes(flags),
            nodes_on_host=host.has_nodes(flags, gpus),
            imex_channel_count=host.imex_channel_count(),
        )
        unmonitored = [each.gpu for each in session.attached.values() if not each.monitored]
        notices += [notice for each in session.attached.values() for notice in each.notices]
        notices += [
            Notice("warning", Reason(f"{gpu} sends no XID events; it is offered unmonitored"))
            for gpu in unmonitored
        ]
        return GpuInventory(node, readings, frozenset(gpu.uuid for gpu in unmonitored), tuple(notices))

    def _open(self, flags: Flags, released: frozenset[str]) -> None:
        self._close_session()
        session = self._session = Session(flags)
        if session.count != self._count:
            self._known = {}  # the indices may have moved
        self._count, self._most_count = session.count, max(session.count, self._most_count)
        let_go = {index for index, gpu in self._known.items() if gpu.uuid in released}
        session.attach([index for index in range(session.count) if index not in let_go])
        attached = {each.gpu.uuid for each in session.attached.values()}
        self._opened_for = None if attached & released else (flags, released)

    def _remember(self, gpu: Gpu) -> None:
        before = self._known.get(gpu.index)
        if before != gpu:
            self._known = {index: old for index, old in self._known.items() if old.uuid != gpu.uuid}
            self._known[gpu.index] = gpu
        if gpu.profiles:
            self._profiles[gpu.product] = gpu.profiles

    def _with_profiles(self, gpu: Gpu) -> Gpu:
        """A GPU that hides its profiles until MIG is on has those of its model."""
        hidden = gpu.mig is False and not gpu.profiles and gpu.product in self._profiles
        return replace(gpu, profiles=self._profiles[gpu.product]) if hidden else gpu

    def _probe(self, flags: Flags, absent: list[int]) -> Findings | None:
        if self._prober is None:
            return None
        if not absent and self._count == self._most_count:
            self._prober.cancel()
            return None
        return self._prober.findings((flags.container_driver_root, flags.driver_root), absent)

    def _learn(self, findings: Findings, released: frozenset[str]) -> dict[str, Reading]:
        if findings.count not in (None, self._count):
            self._opened_for = None
            return {}
        readings = {}
        for index, answer in findings.answers.items():
            gpu = self._known.get(int(index))
            if gpu and answer.uuid in (None, gpu.uuid):
                readings[gpu.uuid] = answer.reading
            if answer.uuid is None:
                continue
            if gpu and gpu.uuid == answer.uuid and gpu.uuid in released:
                slices = gpu.slices if answer.mig else ()
                self._known[gpu.index] = replace(
                    gpu, mig=answer.mig, mig_pending=answer.mig_pending, slices=slices
                )
            else:
                self._known.pop(int(index), None)
                self._opened_for = None
        return readings

    def wait(self, seconds: float) -> tuple[list[Event], bool]:
        pending, self._pending = self._pending, []
        if pending:
            return pending, True
        if self._session is None:
            time.sleep(seconds)
            return [], False
        return self._session.wait(seconds)

    def repartition(self, change: MigChange, flags: Flags, released: frozenset[str]) -> MigFailure | None:
        try:
            self._open(flags, released | {change.gpu.uuid})  # an event set on the GPU could block its reset
        except nvml.NoDriver as error:
            return MigFailure(str(change.layout), Outcome.RESTORED, str(error))
        job = Repartition(change)
        setback = job.run()
        if job.profiles:
            self._profiles[change.gpu.product] = job.profiles
        self._known.pop(change.gpu.index, None)  # never offer what it looked like before
        return setback

    def close(self) -> None:
        self._close_session()
        if self._prober:
            self._prober.cancel()

    def _close_session(self) -> None:
        session, self._session = self._session, None
        if session:
            self._pending += session.wait(0)[0]
            session.close()


def _lone_device(uuid: str, product: str, *nodes: str) -> GpuInventory:
    """WSL2 and Tegra cannot tell GPUs apart in a container, so all of them are one device."""
    return GpuInventory(Node((Gpu(uuid, 0, product, nodes=nodes),)), unmonitored=frozenset({uuid}))
