"""Which GPUs need another MIG layout, and which of them may get it now."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate

from nvdp.config import names
from nvdp.config.selectors import Pattern
from nvdp.config.settings import PartitionRule, Settings
from nvdp.model import Gpu, Layout, MigChange, Node, Unit
from nvdp.planning import geometry, placement
from nvdp.planning.draft import Draft
from nvdp.planning.facts import Facts, MigFailure, Outcome
from nvdp.planning.naming import is_ignored

PRIVILEGE = (
    "nvdp lacks the privilege to configure MIG; run it as root with SYS_ADMIN (chart: partitioning.enabled)"
)
_BUSY_RETRY_SECONDS = 2.0
_FAILED_RETRY_SECONDS = 30.0
_LONGEST_RETRY_SECONDS = 1800.0


@dataclass
class Work:
    due: list[MigChange] = field(default_factory=list)  # to be made once the GPU is idle
    withdrawn: dict[str, str] = field(default_factory=dict)  # the reason, by GPU UUID
    resets_needed: list[Gpu] = field(default_factory=list)


def rule_for(gpu: Gpu, settings: Settings) -> PartitionRule | None:
    if is_ignored(Unit.whole(gpu), settings):
        return None
    return next((rule for rule in settings.partitions if _key_matches(rule.key, gpu)), None)


def _key_matches(key: str, gpu: Gpu) -> bool:
    found = re.fullmatch(r"([a-z][a-z0-9]*)\.([0-9]{1,5})gb", key.lower())
    if not found:
        return Pattern(key).matches(gpu.product)
    model, gigabytes = found[1], int(found[2])
    if model not in accumulate(names.model_name(gpu.product).split("-")):
        return False
    if gpu.memory_mib is None:
        return f"{gigabytes}gb" in names.product_name(gpu.product).split("-")
    # The size on the box is not what the driver reports: a B200 "180GB" has 179 GiB.
    return abs(gpu.memory_mib / 1024 - gigabytes) <= 0.05 * gigabytes


def survey(draft: Draft, facts: Facts) -> Work:
    work = Work(withdrawn=dict.fromkeys(facts.changing, "its MIG layout is being changed"))
    for gpu in facts.node.gpus:
        rule, setback = rule_for(gpu, facts.settings), facts.setbacks.get(gpu.uuid)
        if rule is None or gpu.uuid in facts.changing:
            continue
        try:
            if _in_place(gpu, rule.layout, facts.settings) and not gpu.mig_pending:
                continue
        except placement.DoesNotFit as problem:
            draft.warn(f"{rule.where}: refused for {gpu}, which keeps what it has: {problem}")
            continue
        if gpu.mig_pending and gpu.mig != rule.layout.mig:
            work.withdrawn[gpu.uuid] = "its MIG mode changes at the next GPU reset or reboot"
            work.resets_needed.append(gpu)
            draft.warn(f"{gpu}: {work.withdrawn[gpu.uuid]}; nvdp does neither")
            continue
        if setback and setback.layout != str(rule.layout):
            setback = None
        if setback and setback.outcome is not Outcome.BUSY:
            draft.warn(f"{rule.where}: {gpu} did not get the layout {rule.layout}: {setback.reason}")
        due = setback is None or facts.now >= _retry_at(setback)
        if due:
            work.due.append(MigChange(gpu, rule.layout))
        if due or (setback and setback.outcome in (Outcome.BUSY, Outcome.BROKEN)):
            because = f": {setback.reason}" if setback else ""
            work.withdrawn[gpu.uuid] = f"withdrawn for the layout {rule.layout}{because}"
    return work


def _retry_at(setback: MigFailure) -> float:
    if setback.outcome is Outcome.REFUSED:
        return float("inf")
    if setback.outcome is Outcome.BUSY:
        return setback.at + _BUSY_RETRY_SECONDS
    return setback.at + min(_FAILED_RETRY_SECONDS * 2.0 ** min(setback.tries - 1, 20), _LONGEST_RETRY_SECONDS)


def _in_place(gpu: Gpu, layout: Layout, settings: Settings) -> bool:
    """Raises DoesNotFit for a layout that this GPU can never have."""
    if not layout.mig:
        return not gpu.mig
    if gpu.mig is None:
        raise placement.DoesNotFit("it has no MIG")
    if settings.flags.mig_strategy == "none":
        raise placement.DoesNotFit("migStrategy none would offer no slice; set it to single or mixed")
    present = Counter(part.profile for part in gpu.slices)
    if gpu.profiles:
        return present == Counter(placed.profile.name for placed in placement.solve(layout, gpu.profiles))
    if not gpu.mig:
        return False  # some drivers name their profiles only once MIG is on
    equal = len(present) == 1 and (layout.fill in present or layout.count == len(gpu.slices))
    if equal or (layout.parts and present == Counter(dict(layout.parts))):
        return True
    raise placement.DoesNotFit(PRIVILEGE)


def foreseen(settings: Settings, node: Node) -> tuple[Node, list[Gpu]]:
    """The node once every layout that fits is in place, and the GPUs whose profiles had to be assumed."""
    assumed = [
        replace(gpu, profiles=geometry.seven_slice_profiles(gpu.memory_mib))
        for gpu in node.gpus
        if gpu.mig is False and gpu.memory_mib and not gpu.profiles and rule_for(gpu, settings)
    ]
    gpus = {gpu.uuid: gpu for gpu in (*node.gpus, *assumed)}
    for gpu in list(gpus.values()):
        rule = rule_for(gpu, settings)
        try:
            if rule and not _in_place(gpu, rule.layout, settings) and (gpu.profiles or not rule.layout.mig):
                placements = placement.solve(rule.layout, gpu.profiles) if rule.layout.mig else None
                gpus[gpu.uuid] = geometry.cut(gpu, placements)
        except placement.DoesNotFit:
            continue  # plan() reports it
    return replace(node, gpus=tuple(gpus.values())), assumed
