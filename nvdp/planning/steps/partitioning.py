"""This module decides which GPUs need another MIG layout, and when a change that failed is tried again.

It changes nothing itself: the plan withdraws those GPUs, and the driver process cuts each once it is idle.
"""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from math import ceil, inf

from nvdp.config import names, selectors
from nvdp.config.fields import Invalid
from nvdp.config.selectors import Address, Pattern
from nvdp.config.settings import PartitionRule, Settings
from nvdp.model import Gpu, Layout, MigChange, Node, Unit
from nvdp.planning.facts import Facts, MigFailure, Outcome
from nvdp.planning.mig import geometry, placement
from nvdp.planning.steps.draft import Draft
from nvdp.planning.steps.naming import is_ignored
from nvdp.support.errors import quoted
from nvdp.support.reasons import Reason, ReasonType

MIG_CHANGE_PENDING = ReasonType(
    "MigChangePending",
    "withdrawn for the layout {layout}{detail}",
    "The GPU gets its new MIG layout once no pod, process or MPS daemon uses it. Nothing is evicted: "
    "let the holders end, or delete them.",
)
MIG_CHANGE_RUNNING = ReasonType(
    "MigChangeRunning",
    "its MIG layout is being changed",
    "The new slices are offered as soon as the driver has made them.",
)
RESET_REQUIRED = ReasonType(
    "ResetRequired",
    "its MIG mode changes at the next GPU reset or reboot",
    "An A100 or A30 that has other clients changes its MIG mode only at a reset, which nvdp never makes. "
    "Run `nvdp release` and `nvidia-smi --gpu-reset`, or reboot the node.",
)
LAYOUT_REFUSED = ReasonType(
    "MigLayoutRefused",
    "{where}: refused for {gpu}, which keeps what it has: {problem}",
    "The GPU cannot have this layout, and serves on as it is. The message says what would fit.",
)
LAYOUT_FAILED = ReasonType(
    "MigLayoutFailed",
    "{where}: {gpu} did not get the layout {layout}: {problem}",
    "The driver failed during the change. Where that can help, nvdp tries again after 30 seconds, "
    "doubling up to 30 minutes.",
)
OTHER_MEMORY = ReasonType(
    "PartitionKeyOtherMemory",
    "{where}: the key {key} does not match {gpu}, which has another amount of memory; "
    "if that GPU is meant, write {suggestion} or {model}",
    "A key such as `a100.40gb` selects only the cards of that size. The bare model selects every size.",
)
KEY_SHADOWED = ReasonType(
    "PartitionKeyShadowed",
    "{where}: not applied to {gpu}, because {other} comes first and matches it too; move this key up",
    "Among patterns and keys with a memory size, the first that matches wins. Put the narrower key first.",
)
KEY_IS_A_SLICE = ReasonType(
    "PartitionKeyIsASlice",
    "{where}: the key {key} is a slice, and a layout is for a whole GPU; write the GPU's index or UUID",
    "A partitioning key selects whole GPUs.",
)
PROFILES_ASSUMED = ReasonType(
    "MigProfilesAssumed",
    "{gpu} names its MIG profiles only once MIG is on; this assumes the usual {slices} slices",
    "Some drivers list no MIG profiles while MIG is off, so `nvdp plan` uses those that the model is known "
    "to have. The daemon reads the real ones before it cuts the GPU.",
)

PRIVILEGE = (
    "nvdp lacks the privilege to configure MIG; run it as root with SYS_ADMIN (chart: partitioning.enabled)"
)
_NO_HOST_PID = (
    "nvdp cannot see whether a process of the host uses it; give nvdp's pod hostPID "
    "(chart: partitioning.enabled)"
)
_BUSY_RETRY_SECONDS = 2.0
_FAILED_RETRY_SECONDS = 30.0
_LONGEST_RETRY_SECONDS = 1800.0
_MODEL_AND_MEMORY = re.compile(r"(?P<model>[a-z][a-z0-9]*)\.(?P<gigabytes>[0-9]{1,5})gb")


@dataclass
class Repartitioning:
    due: list[MigChange] = field(default_factory=list)  # to be made once the GPU is idle
    withdrawn: dict[str, Reason] = field(default_factory=dict)  # by GPU UUID
    resets_needed: list[Gpu] = field(default_factory=list)


class _Match(IntEnum):
    """How a key selects a GPU, from the least specific way to the most."""

    NONE = 0
    ALL = 1
    MODEL = 2
    PRODUCT = 3  # a pattern, or a model with its memory
    INDEX = 4
    PCI = 5
    UUID = 6


def assess(draft: Draft, facts: Facts) -> Repartitioning:
    settings = facts.settings
    repartitioning = Repartitioning(withdrawn=dict.fromkeys(facts.changing, MIG_CHANGE_RUNNING()))
    for gpu in facts.node.gpus:
        rule = rule_for(gpu, settings)
        if rule and gpu.uuid not in facts.changing:
            _assess_gpu(gpu, rule, repartitioning, draft, facts)
    # After these outcomes the old layout serves between the tries, so it is not on its way out.
    returning = {
        uuid
        for uuid, failure in facts.mig_failures.items()
        if failure.outcome in (Outcome.RESTORED, Outcome.REFUSED)
    }
    draft.outgoing = frozenset(repartitioning.withdrawn.keys() - returning)
    _warn_of_keys(draft, settings, facts.node)
    return repartitioning


def _assess_gpu(
    gpu: Gpu, rule: PartitionRule, repartitioning: Repartitioning, draft: Draft, facts: Facts
) -> None:
    layout = rule.layout
    if problem := _why_never(gpu, layout, facts.settings):
        draft.warn(LAYOUT_REFUSED(where=rule.where, gpu=str(gpu), problem=problem))
        return
    if has_layout(gpu, layout) and not gpu.mig_pending:
        return
    if gpu.mig_pending and gpu.mig != layout.mig:
        reason = RESET_REQUIRED(gpu=str(gpu))
        repartitioning.withdrawn[gpu.uuid] = reason
        repartitioning.resets_needed.append(gpu)
        draft.warn(Reason(f"{gpu}: {reason}; nvdp does neither", reason.code, reason.facts))
        return
    if not facts.sees_host_processes:
        draft.warn(LAYOUT_REFUSED(where=rule.where, gpu=str(gpu), problem=_NO_HOST_PID))
        return
    failure = facts.mig_failures.get(gpu.uuid)
    if failure and failure.layout != str(layout):
        failure = None
    if failure and failure.outcome is not Outcome.BUSY:
        draft.warn(LAYOUT_FAILED(where=rule.where, gpu=str(gpu), layout=str(layout), problem=failure.reason))
    due = failure is None or facts.now >= retry_at(failure)
    if due:
        repartitioning.due.append(MigChange(gpu, layout))
    if due or (failure and failure.outcome in (Outcome.BUSY, Outcome.BROKEN)):
        detail = f": {failure.reason}" if failure else ""
        repartitioning.withdrawn[gpu.uuid] = MIG_CHANGE_PENDING(layout=str(layout), detail=detail)


def retry_at(failure: MigFailure) -> float:
    """When the change is due again, by the clock of `failure.at`. Infinite if trying again cannot help."""
    if failure.outcome is Outcome.REFUSED:
        return inf
    if failure.outcome is Outcome.BUSY:
        return failure.at + _BUSY_RETRY_SECONDS
    doublings = min(failure.tries - 1, 20)
    return failure.at + min(_FAILED_RETRY_SECONDS * 2.0**doublings, _LONGEST_RETRY_SECONDS)


def has_layout(gpu: Gpu, layout: Layout) -> bool:
    """Whether the GPU's present mode and slices are these. A mode that waits for a reset does not count."""
    if not (layout.mig and gpu.mig):
        return bool(gpu.mig) == layout.mig
    present = Counter(part.profile for part in gpu.slices)
    if not gpu.profiles:  # only the privileged may list them
        equal = len(present) == 1 and (layout.fill in present or layout.count == len(gpu.slices))
        return equal or (bool(layout.parts) and present == Counter(dict(layout.parts)))
    try:
        return present == Counter(placed.profile.name for placed in placement.solve(layout, gpu.profiles))
    except placement.DoesNotFit:
        return False


def _why_never(gpu: Gpu, layout: Layout, settings: Settings) -> str | None:
    """Why this GPU cannot get this layout, however long it waits."""
    if not layout.mig:
        return None
    if gpu.mig is None:
        return "it has no MIG"
    if settings.flags.mig_strategy == "none":
        return "migStrategy none would offer no slice; set it to single or mixed"
    if not gpu.profiles:
        # While MIG is off, some drivers name no profiles even to the privileged.
        return PRIVILEGE if gpu.mig and not has_layout(gpu, layout) else None
    try:
        placement.solve(layout, gpu.profiles)
    except placement.DoesNotFit as problem:
        return str(problem)
    return None


def foreseen(settings: Settings, node: Node) -> tuple[Node, list[Gpu]]:
    """The node once every layout that fits is in place, and the GPUs whose profiles had to be assumed."""
    gpus: list[Gpu] = []
    assumed: list[Gpu] = []
    for gpu in node.gpus:
        rule = rule_for(gpu, settings)
        if rule and rule.layout.mig and gpu.mig is False and gpu.memory_mib and not gpu.profiles:
            gpu = replace(gpu, profiles=geometry.usual_profiles(gpu.product, gpu.memory_mib))
            assumed.append(gpu)
        if rule and not _why_never(gpu, rule.layout, settings) and not has_layout(gpu, rule.layout):
            if not rule.layout.mig:
                gpu = geometry.cut(gpu, None)
            elif gpu.profiles:
                gpu = geometry.cut(gpu, placement.solve(rule.layout, gpu.profiles))
        gpus.append(gpu)
    return replace(node, gpus=tuple(gpus)), assumed


def assumption(gpu: Gpu) -> Reason:
    """What to say of a GPU whose profiles `foreseen` had to assume."""
    slices = geometry.slice_count(gpu)
    return PROFILES_ASSUMED(gpu=str(gpu), slices={2: "two", 4: "four", 7: "seven"}[slices])


def rule_for(gpu: Gpu, settings: Settings) -> PartitionRule | None:
    """The rule with the most specific key, and among equals the first."""
    matches = [(rule, match) for rule in settings.partitions if (match := _match(rule.key, gpu))]
    if not matches or is_ignored(Unit.whole(gpu), settings):
        return None
    # "*" ranks as any other pattern, but it says less than a bare model.
    if any(match is _Match.MODEL for _, match in matches):
        matches = [(rule, match) for rule, match in matches if rule.key.strip("*")]
    rule, _ = max(matches, key=lambda matched: matched[1])
    return rule


def _match(key: str, gpu: Gpu) -> _Match:
    if address := _address(key):
        if not address.selects(Unit.whole(gpu)):
            return _Match.NONE
        return {str(gpu.index): _Match.INDEX, gpu.pci: _Match.PCI}.get(address.text, _Match.UUID)
    if key.lower() == "all":
        return _Match.NONE if gpu.mig is None else _Match.ALL
    if sized := _MODEL_AND_MEMORY.fullmatch(key.lower()):
        fits = _is_model(sized["model"], gpu.product) and _has_memory(gpu, int(sized["gigabytes"]))
        return _Match.PRODUCT if fits else _Match.NONE
    if Pattern(key).matches(gpu.product):
        return _Match.PRODUCT
    has_number = any(character.isdigit() for character in key)  # "rtx" alone is no model
    return _Match.MODEL if has_number and _is_model(key, gpu.product) else _Match.NONE


@lru_cache(maxsize=4096)
def _address(key: str) -> Address | None:
    try:
        return selectors.address(key)
    except Invalid:
        return None


@lru_cache(maxsize=4096)
def _is_model(model: str, product: str) -> bool:
    """Both "rtxpro6000" and "rtx-pro-6000" are the model of an "RTX PRO 6000 Blackwell"."""
    return re.sub(r"[-_ ]", "", model.lower()) in accumulate(names.model_name(product).split("-"))


def _has_memory(gpu: Gpu, gigabytes: int) -> bool:
    if gpu.memory_mib is None:
        return f"{gigabytes}gb" in names.product_name(gpu.product).split("-")
    # The size on the box is not what the driver reports: a B200 "180GB" has 179 GiB.
    return abs(gpu.memory_mib / 1024 - gigabytes) <= 0.05 * gigabytes


def unmatched_patterns(settings: Settings, node: Node) -> list[PartitionRule]:
    """The rules whose key is a pattern or a bare model, and selects no GPU here."""
    return [
        rule
        for rule in settings.partitions
        if not (
            _address(rule.key) or rule.key.lower() == "all" or _MODEL_AND_MEMORY.fullmatch(rule.key.lower())
        )
        and not any(_match(rule.key, gpu) for gpu in node.gpus)
    ]


def _warn_of_keys(draft: Draft, settings: Settings, node: Node) -> None:
    """A key for a model that the node lacks is normal. These are the keys that look meant for this node."""
    winners = [
        (gpu, rule_for(gpu, settings)) for gpu in node.gpus if not is_ignored(Unit.whole(gpu), settings)
    ]
    for rule in settings.partitions:
        address = _address(rule.key)
        if address and re.fullmatch(r"\d+:\d+|mig-.*", address.text):
            draft.warn(KEY_IS_A_SLICE(where=rule.where, key=quoted(rule.key)))
        sized = _MODEL_AND_MEMORY.fullmatch(rule.key.lower())
        if not sized:
            continue
        selected = [(gpu, winner) for gpu, winner in winners if _match(rule.key, gpu)]
        shadowed = [(gpu, winner) for gpu, winner in selected if winner and "*" in winner.key]
        for gpu, winner in shadowed[:1]:
            draft.warn(KEY_SHADOWED(where=rule.where, gpu=str(gpu), other=quoted(winner.key)))
        if selected:
            continue
        for gpu, in_force in winners:
            has_own_key = in_force and in_force.key.strip("*").lower() not in ("", "all")
            if _is_model(sized["model"], gpu.product) and not has_own_key:
                draft.warn(_other_memory(rule, sized["model"], gpu))
                break


def _other_memory(rule: PartitionRule, model: str, gpu: Gpu) -> Reason:
    suggestion = f"{model}.{ceil(gpu.memory_mib / 1024)}gb" if gpu.memory_mib else quoted(gpu.product)
    return OTHER_MEMORY(
        where=rule.where, key=quoted(rule.key), gpu=str(gpu), suggestion=suggestion, model=model
    )
