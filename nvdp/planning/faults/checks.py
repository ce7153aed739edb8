"""This module judges the checks for faults that raise no XID, as one pure step over readings and time.

Each sign has a harmless look-alike, so a check that cannot tell says nothing. Only the checks that the config
chooses withdraw a GPU. A check is a name in `Check` and a row of `_RULES`, at the end of this file.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nvdp.model import Check, CheckReading, FailedCheck, Gpu, Node, Reading
from nvdp.planning.faults.fault import Cause, Kind, Standing
from nvdp.support.reasons import ReasonType

ROW_REMAP_FAILED = ReasonType(
    "RowRemapFailed",
    "{gpu}: {problem}",
    "The GPU could not replace a bad row of its memory, and neither a reset nor a reboot mends that. Have "
    "the card replaced. To use it meanwhile, take `rowRemapFailure` out of `health.withdrawFor`.",
)
GPU_MISSING = ReasonType(
    "GpuMissing",
    "GPU {pci}: {problem}",
    "The card has probably failed to start. Look for its address in the kernel's log, and reboot the node. "
    "If it is kept from the driver on purpose, add `missingGpu` to `health.ignoreChecks`.",
)
FABRIC_NOT_READY = ReasonType(
    "FabricNotReady",
    "{gpu}: {problem}",
    "CUDA fails with error 802 on a GPU that has not joined its fabric, and jobs that span GPUs fail or "
    "slow down on a degraded one. Check that nvidia-fabricmanager runs and has the driver's version, and "
    "read its log and `nvidia-smi -q`.",
)
NVLINK_DOWN = ReasonType(
    "NvlinkDown",
    "{gpu}: {problem}",
    "Jobs that span GPUs run slowly. Compare with `nvidia-smi nvlink --status`, and reset the GPU or reseat "
    "its bridge. If this is as it should be, `nvdp health clear` accepts it until the next reboot.",
)
PCIE_LINK_NARROW = ReasonType(
    "PcieLinkNarrow",
    "{gpu}: {problem}",
    "Copies to and from the GPU are slow. Compare with `lspci -vv`, and reseat the card or its riser. If "
    "this is as it should be, `nvdp health clear` accepts it until the next reboot.",
)

LASTING_SECONDS = 60.0  # links train and GPUs join their fabric for a while after a boot or a reset

# NVML's fabric states. A GPU with no fabric has none of them.
_NOT_STARTED, _IN_PROGRESS, _COMPLETED = 1, 2, 3
_SUCCESS, _NOT_SUPPORTED = 0, 3  # its statuses
# The health mask has two bits for each of these, where 1 is true and 2 is false, and then four for the setup.
_FABRIC_FLAWS = ("low bandwidth", "a route in recovery", "a bad route", "an access timeout")


@dataclass(frozen=True)
class CheckRecord:
    """One check of one GPU. The fields' names are those of health.json."""

    problem: str = ""
    since: float = 0.0  # when the problem began
    has_lasted: bool = False
    best: int = 0  # the most NVLinks or PCIe lanes that the GPU has had
    is_accepted: bool = False  # an operator has said that it need not be like its twins


CheckRecords = dict[str, dict[str, CheckRecord]]  # by GPU UUID, and then by check


class _Observed(NamedTuple):
    gpu: Gpu
    reading: CheckReading
    records: dict[str, CheckRecord]
    has_mig_twin: bool

    def record(self, check: Check) -> CheckRecord:
        return self.records.get(check, _NO_RECORD)

    def best(self, check: Check) -> int:
        links = _RULES[check].links
        return max(self.record(check).best, links(self.reading) or 0) if links else 0


_NO_RECORD = CheckRecord()


def step(records: CheckRecords, node: Node, readings: dict[str, Reading], now: float) -> CheckRecords:
    """`readings` must be from a new poll, since a problem lasts only by being seen again."""
    in_mig_mode = {gpu.product for gpu in node.gpus if gpu.mig}
    observed = [
        _Observed(
            gpu,
            readings.get(gpu.uuid, Reading()).checks,
            records.get(gpu.uuid, {}),
            has_mig_twin=gpu.product in in_mig_mode,
        )
        for gpu in node.gpus
    ]
    judged = {}
    for own in observed:
        twins = [other for other in observed if other is not own and other.gpu.product == own.gpu.product]
        judged[own.gpu.uuid] = {
            check.value: record
            for check in _RULES
            if (record := _next_record(check, own, twins, now)) != _NO_RECORD
        }
    return records | judged


def has_problem(records: CheckRecords) -> bool:
    """Until there is one, the same readings give the same records at any time."""
    return any(record.problem for by_check in records.values() for record in by_check.values())


def report_times(records: CheckRecords) -> list[float]:
    """When each problem will have lasted, if a poll then still finds it."""
    found = ((rule, own.get(check, _NO_RECORD)) for own in records.values() for check, rule in _RULES.items())
    return [record.since + rule.seconds for rule, record in found if record.problem and not record.has_lasted]


def failed(
    records: CheckRecords,
    node: Node,
    missing: Iterable[str],
    withdrawing: Collection[str],
    ignored: Collection[str],
) -> Iterator[FailedCheck]:
    """What there is to report. `missing` has PCI addresses."""
    for gpu in node.gpus:
        own = records.get(gpu.uuid, {})
        for check, rule in _RULES.items():
            record = own.get(check, _NO_RECORD)
            if not record.problem or check in ignored:
                continue
            withdraws = check in withdrawing
            if record.has_lasted or (rule.holds_back and withdraws):
                reason = rule.reason(gpu=str(gpu), problem=record.problem)
                yield FailedCheck(
                    check, reason, gpu.pci, gpu.uuid, record.problem, withdraws, record.has_lasted
                )
    if Check.MISSING_GPU not in ignored:
        problem = "it is on the PCI bus, but the driver cannot use it"
        for pci in missing:
            yield FailedCheck(Check.MISSING_GPU, GPU_MISSING(pci=pci, problem=problem), pci, problem=problem)


def cause_of(failed: FailedCheck) -> Cause:
    standing = Standing.CONFIRMED if failed.has_lasted else Standing.UNCONFIRMED
    return Cause(Kind.CHECK, standing, check=failed.check, problem=failed.problem)


def accepted(records: CheckRecords, uuids: Collection[str]) -> CheckRecords:
    """Takes the links that these GPUs have now as normal. The other checks are the driver's own word."""
    return records | {
        uuid: {
            check: CheckRecord(is_accepted=True) if check in LINK_CHECKS and record.problem else record
            for check, record in records[uuid].items()
        }
        for uuid in records.keys() & uuids
    }


def _next_record(check: Check, own: _Observed, twins: list[_Observed], now: float) -> CheckRecord:
    before = own.record(check)
    rule = _RULES[check]
    problem = rule.judge(own, [] if before.is_accepted else twins)
    if problem is None:
        return before
    best = own.best(check)
    if not problem:
        return CheckRecord(best=best, is_accepted=before.is_accepted)
    since = before.since if before.problem else now
    return replace(before, problem=problem, since=since, has_lasted=now >= since + rule.seconds, best=best)


# Each rule gives the problem, or "" if there is none, or None if the reading does not tell.


def _row_remapping(own: _Observed, _: list[_Observed]) -> str | None:
    if own.reading.remap_failed is None:  # as with MIG instances, so an earlier failure stands
        return None
    return "a bad row of its memory could not be remapped" if own.reading.remap_failed else ""


def _fabric(own: _Observed, _: list[_Observed]) -> str | None:
    state, status, mask = own.reading.fabric_state, own.reading.fabric_status, own.reading.fabric_health
    if own.gpu.mig:  # the driver then stops joining the fabric, and slices work without it
        return ""
    if state in (_NOT_STARTED, _IN_PROGRESS):
        return "it has not joined the NVLink fabric"
    if state != _COMPLETED:
        return None if state is None else ""
    if status == _NOT_SUPPORTED:
        return "the driver has left it out of the NVLink fabric, as it does a degraded GPU"
    if status != _SUCCESS:
        return f"it failed to join the NVLink fabric, with NVML error {status}"
    flaws = [flaw for place, flaw in enumerate(_FABRIC_FLAWS) if mask >> 2 * place & 3 == 1]
    flaws += ["a wrong configuration"] if mask >> 8 & 15 > 1 else []
    return f"its NVLink fabric is degraded by {' and '.join(flaws)}" if flaws else ""


def _nvlinks(own: _Observed, twins: list[_Observed]) -> str | None:
    count = own.reading.nvlinks
    switched = [twin for twin in twins if twin.reading.has_nvswitch]
    is_direct = not (own.reading.has_nvswitch or switched)
    # MIG mode turns a GPU's links off, and so those that lead straight to it.
    if own.gpu.mig or (is_direct and own.has_mig_twin):
        return ""
    if count is None:
        return None
    if is_direct:
        # A card may have no bridge, and a part of a mesh is uneven, so only the worst linked twin counts.
        linked = filter(None, (twin.best(Check.NVLINK_DOWN) for twin in twins))
        of_twins = min(linked, default=0) if count else 0
    else:
        of_twins = max((twin.best(Check.NVLINK_DOWN) for twin in switched), default=0)
    expected = max(own.best(Check.NVLINK_DOWN), of_twins)
    return f"only {count} of {expected} NVLinks are up" if count < expected else ""


def _pcie_width(own: _Observed, twins: list[_Observed]) -> str | None:
    width = own.reading.pcie_width
    if own.reading.is_virtual:  # a host may give a guest fewer lanes, or make the number up
        return ""
    if not width:
        return None
    of_twins = max((twin.best(Check.PCIE_WIDTH) for twin in twins), default=0)
    expected = max(own.best(Check.PCIE_WIDTH), min(of_twins, own.reading.slot_width or 0))
    if width >= expected:
        return ""
    # An idle GPU may narrow its link to save power.
    return None if own.reading.is_idle else f"its PCIe link is x{width}, and should be x{expected}"


class _Rule(NamedTuple):
    reason: ReasonType
    judge: Callable[[_Observed, list[_Observed]], str | None]  # of a GPU and its twins
    seconds: float = LASTING_SECONDS  # how long the problem must last before it is reported
    holds_back: bool = False  # where the check withdraws, it does so before that
    links: Callable[[CheckReading], int | None] | None = None  # with fewer the GPU works, only slowly


_RULES = {
    Check.ROW_REMAP_FAILURE: _Rule(ROW_REMAP_FAILED, _row_remapping, seconds=0),
    Check.FABRIC: _Rule(FABRIC_NOT_READY, _fabric, holds_back=True),
    Check.NVLINK_DOWN: _Rule(NVLINK_DOWN, _nvlinks, links=lambda reading: reading.nvlinks),
    Check.PCIE_WIDTH: _Rule(PCIE_LINK_NARROW, _pcie_width, links=lambda reading: reading.pcie_width),
}
LINK_CHECKS = frozenset(check for check, rule in _RULES.items() if rule.links)
