"""This module makes the node's inventory from the child's reports, and remembers each GPU between them.

A GPU that stops answering or leaves the driver's list stays in the inventory as it was last seen, with a
reading that says so. That way its fault changes no other GPU's index or name.
"""

from dataclasses import dataclass, field, replace

from nvdp.config.selectors import pci_address
from nvdp.config.settings import Flags
from nvdp.hardware import host, pci_bus
from nvdp.hardware.driver import discovery, indices, mig_names
from nvdp.hardware.driver.interface import GpuInventory
from nvdp.hardware.driver.messages import Answer, GpuState, InstanceProfile, NoDriver, PollReport
from nvdp.hardware.use import memory_limits
from nvdp.model import CheckReading, Gpu, MigProfile, Node, Notice, Reading
from nvdp.planning.faults import missing_gpus, xids
from nvdp.planning.plan import GPU_UNREADABLE
from nvdp.support.reasons import Reason, ReasonType

UNMONITORED = ReasonType(
    "GpuUnmonitored",
    "{gpu} sends no XID events; it is offered unmonitored",
    "Some GPUs and virtual GPUs have no events. nvdp still withdraws one that stops answering.",
)
IMEX_DOMAIN_DOWN = ReasonType(
    "ImexDomainDown",
    "the driver asks to recover the IMEX domain of GPU {indices}; restart nvidia-imex",
    "The IMEX daemon ended while memory was exported. Only memory that is shared between nodes is "
    "disabled, so the GPUs stay on offer.",
)
RENUMBERED = ReasonType(
    "GpusRenumbered",
    "the driver's list of GPUs has changed, and nvdp keeps its indices until a reboot: {changes}",
    "The config and nvdp's commands go on using the old indices, and `nvidia-smi` uses the new ones. "
    "Give `nvidia-smi` a UUID to be sure of the card.",
)

_DISPLAY_ONLY = ("DGX Display", "NVIDIA DGX Display")
_INTEGRATED = ("(nvgpu)", "NVIDIA Thor")
_HUNG = "its calls hang or crash"
_NOT_LISTED = "it has left the driver's list"
_NEVER_LISTED = "the kernel has more GPUs than the driver lists"


@dataclass(frozen=True)
class KnownGpus:
    """gpus.json"""

    boot: str
    gpus: tuple[Gpu, ...] = ()
    unreadable: frozenset[int] = frozenset()  # the indices of those that have never answered


@dataclass
class _Findings:
    """What one report says, apart from the GPUs themselves."""

    readings: dict[str, Reading] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # by index
    never_listed: range = range(0)  # the indices that such GPUs would get
    unmonitored: set[str] = field(default_factory=set)
    processes: dict[str, frozenset[int]] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)


class InventoryBuilder:
    def __init__(self, known: KnownGpus) -> None:
        self.known = known
        self._profiles: dict[str, tuple[MigProfile, ...]] = {}  # by product
        self._report: PollReport | None = None
        self._flags = Flags()
        self._inventory = GpuInventory()
        self._findings = _Findings()
        self._converted: dict[str, tuple[object, Gpu]] = {}  # by UUID, with what each was made from
        self._is_wsl = host.is_wsl()
        self._bus: list[str] = []  # the GPUs' PCI addresses
        self._bus_read_for: object = None

    @property
    def gpu_count(self) -> int:
        """How many GPUs the driver would list if all were well."""
        return len(self.known.gpus) + len(self.known.unreadable) + len(self._findings.never_listed)

    def from_report(self, report: PollReport, flags: Flags, *, reads_files: bool = True) -> GpuInventory:
        """Without `reads_files`, the same report and flags give the last inventory."""
        if reads_files or report is not self._report or flags != self._flags:
            self._inventory = self._build(report, flags)
            self._flags = flags
        return self._inventory

    def without_driver(self, flags: Flags) -> GpuInventory:
        """Every GPU that was seen in this boot is lost."""
        node = self.remembered(flags).node
        return GpuInventory(node, {gpu.uuid: Reading(lost=True, has_no_driver=True) for gpu in node.gpus})

    def remembered(self, flags: Flags) -> GpuInventory:
        """The GPUs as they were last seen in this boot, with no readings."""
        return self.from_report(self._report, flags) if self._report else GpuInventory(self._node(flags))

    def learn_profiles(self, gpu: Gpu, profiles: tuple[InstanceProfile, ...]) -> None:
        """They were read while MIG was on for a change, and may be hidden again now."""
        self._profiles[gpu.product] = mig_names.named_profiles(profiles, gpu.memory_mib)

    def _build(self, report: PollReport, flags: Flags) -> GpuInventory:
        if report is not self._report:
            self._read(report)
        findings = self._findings
        node = self._node(flags)
        products = [gpu.product for gpu in node.gpus]
        if self._is_wsl and products:
            return lone_device("all", products[0], "/dev/dxg")
        integrated = [product for product in products if any(mark in product for mark in _INTEGRATED)]
        if integrated and flags.discovery == "auto":
            return lone_device("tegra", integrated[0])
        unmonitored = frozenset(findings.unmonitored)
        notices = (*findings.notices, *(_unreadable_notice(node, index) for index in node.unreadable))
        missing = self._missing(report, flags)
        return GpuInventory(
            node, findings.readings, unmonitored, notices, findings.processes, missing=missing
        )

    def _missing(self, report: PollReport, flags: Flags) -> tuple[str, ...]:
        known = {gpu.pci or "" for gpu in self.known.gpus}
        excluded = {pci_address(bus_id) or "" for bus_id in report.excluded}
        # Reading the whole bus is slow, so it waits for a sign that the GPUs have changed.
        if (signs := (known, len(report.answers), host.bound_gpus())) != self._bus_read_for:
            self._bus = pci_bus.gpu_addresses()
            self._bus_read_for = signs
        # A GPU that gave no address could be any of them.
        if "" in known | excluded or known.issuperset(self._bus):
            return ()
        bus = filter(None, map(pci_bus.gpu_at, self._bus))
        return missing_gpus.missing(bus, known, excluded, host.given_gpu_count(flags))

    def _read(self, report: PollReport) -> None:
        gpus = {gpu.index: gpu for gpu in self.known.gpus}
        uuids: dict[int, str | None] = dict.fromkeys(self.known.unreadable)
        uuids |= {index: gpu.uuid for index, gpu in gpus.items()}
        answers = _without_twins(report.answers)
        listed = indices.assign(uuids, [answer.state and answer.state.description.uuid for answer in answers])
        by_index = dict(zip(listed, answers, strict=True))
        states = {index: answer.state for index, answer in by_index.items() if answer.state}

        findings = _Findings()
        for index, state in states.items():
            gpus[index] = gpu = self._convert(state, index)
            _note_state(findings, gpu, state)
        for index, gpu in gpus.items():
            position = listed.index(index) if index in by_index else index
            gpus[index] = replace(
                gpu,
                driver_index=None if position == index else position,
                links=self._links(gpu, states),
            )
        unreadable = frozenset((uuids.keys() | by_index.keys()) - gpus.keys())
        for index in (gpus.keys() | unreadable) - states.keys():
            answer = by_index.get(index, Answer(error=_NOT_LISTED))
            findings.errors[index] = answer.error or _HUNG
            if index in gpus:
                findings.readings[gpus[index].uuid] = Reading(lost=True, hung=answer.error is None)

        # From release 550 on, the driver leaves out a GPU that it cannot open, even at boot.
        findings.never_listed = range(
            len(gpus) + len(unreadable), host.reachable_gpu_count() - len(report.excluded)
        )
        findings.errors |= dict.fromkeys(findings.never_listed, _NEVER_LISTED)

        self.known = KnownGpus(self.known.boot, tuple(gpus[index] for index in sorted(gpus)), unreadable)
        findings.notices += _node_notices(self.known.gpus, findings.readings)
        self._findings = findings
        self._report = report

    def _convert(self, state: GpuState, index: int) -> Gpu:
        """A report is new whenever a process comes or goes, which is no reason to read sysfs again."""
        uuid = state.description.uuid
        source = (state.description, state.mig, state.clique)
        last_source, gpu = self._converted.get(uuid, (None, None))
        if gpu is None or last_source != source:
            gpu = discovery.as_gpu(state, index)
            self._converted[uuid] = source, gpu
        if gpu.profiles:
            self._profiles[gpu.product] = gpu.profiles
        return gpu

    def _links(self, gpu: Gpu, states: dict[int, GpuState]) -> dict[str, int]:
        if gpu.index not in states:
            return gpu.links
        own = states[gpu.index].description
        others = [state.description for index, state in states.items() if index != gpu.index]
        return {other.uuid: discovery.link_score(own, other) for other in others}

    def _node(self, flags: Flags) -> Node:
        gpus = tuple(self._with_profiles(gpu) for gpu in self.known.gpus if gpu.product not in _DISPLAY_ONLY)
        errors = self._findings.errors
        unreadable = {
            str(index): f"it does not answer ({errors.get(index, _HUNG)})"
            for index in (*sorted(self.known.unreadable), *self._findings.never_listed)
        }
        display_only = [str(gpu.index) for gpu in self.known.gpus if gpu.product in _DISPLAY_ONLY]
        cuda = self._report and self._report.cuda
        return Node(
            gpus,
            skipped=unreadable | dict.fromkeys(display_only, "it only drives a display"),
            driver=self._report.driver if self._report else None,
            cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
            machine=host.read("/sys/class/dmi/id/product_name") or None,
            control_nodes=host.control_nodes(flags),
            nodes_on_host=host.has_nodes(flags, tuple(gpu for gpu in gpus if gpu.index not in errors)),
            imex_channel_count=host.imex_channel_count(),
            limits_memory=memory_limits.are_supported(self._report.driver if self._report else None),
            unreadable=tuple(unreadable),
        )

    def _with_profiles(self, gpu: Gpu) -> Gpu:
        """A GPU that hides its profiles until MIG is on has those of its model."""
        is_hidden = gpu.mig is False and not gpu.profiles and gpu.product in self._profiles
        return replace(gpu, profiles=self._profiles[gpu.product]) if is_hidden else gpu


def is_tegra(flags: Flags, no_driver: NoDriver | None) -> bool:
    """Whether the node has an integrated GPU that NVML does not show."""
    lacks_library = bool(no_driver and no_driver.library_missing)
    return flags.discovery == "tegra" or (flags.discovery == "auto" and lacks_library and host.is_tegra())


def lone_device(uuid: str, product: str, *nodes: str) -> GpuInventory:
    """WSL2 and Tegra cannot tell GPUs apart in a container, so all of them are one device."""
    return GpuInventory(Node((Gpu(uuid, 0, product, nodes=nodes),)), unmonitored=frozenset({uuid}))


def _without_twins(answers: tuple[Answer, ...]) -> list[Answer]:
    """Two devices with one ID could be booked as one, so only the first counts."""
    uuids = [answer.state and answer.state.description.uuid for answer in answers]
    return [
        Answer(error="it gives another GPU's UUID") if uuid and uuid in uuids[:position] else answer
        for position, (uuid, answer) in enumerate(zip(uuids, answers, strict=True))
    ]


def _note_state(findings: _Findings, gpu: Gpu, state: GpuState) -> None:
    findings.readings[gpu.uuid] = Reading(
        ecc_errors=state.ecc_errors, recovery_action=state.recovery_action, checks=_in_slot(state.checks, gpu)
    )
    findings.processes |= {uuid: frozenset(pids) for uuid, pids in state.processes.items()}
    findings.notices += discovery.notices_of(state.description, gpu)
    if not state.sends_xids:
        findings.unmonitored.add(gpu.uuid)
        findings.notices.append(Notice("warning", UNMONITORED(gpu=str(gpu))))


def _in_slot(reading: CheckReading, gpu: Gpu) -> CheckReading:
    width, most = reading.pcie_width, reading.slot_width
    if width and most and width < most and (port := pci_bus.port_width(gpu.pci)):
        return reading._replace(slot_width=min(most, port))
    return reading


def _unreadable_notice(node: Node, index: str) -> Notice:
    """Such a GPU has no offer in the plan, so nothing else would log it."""
    reason = GPU_UNREADABLE(index=index, problem=node.skipped[index])
    return Notice("warning", Reason(f"GPU {index} is not offered: {reason}", reason.code, reason.facts))


def _node_notices(gpus: tuple[Gpu, ...], readings: dict[str, Reading]) -> list[Notice]:
    notices = []
    if no_imex := [gpu.index for gpu in gpus if readings[gpu.uuid].recovery_action == xids.RECOVER_IMEX]:
        notices.append(Notice("warning", IMEX_DOMAIN_DOWN(indices=no_imex)))
    if moved := [gpu for gpu in gpus if gpu.driver_index is not None]:
        changes = [f"GPU {gpu.index} is {gpu.driver_index} in nvidia-smi" for gpu in moved]
        notices.append(Notice("warning", RENUMBERED(changes=changes)))
    return notices
