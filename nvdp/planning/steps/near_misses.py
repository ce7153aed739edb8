"""This module warns of patterns that nearly match, such as "T4" where the product is "Tesla T4".

One config serves a fleet, so a pattern for a model that this node lacks is normal, and stays quiet.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from nvdp.config.selectors import Pattern
from nvdp.config.settings import Settings
from nvdp.model import Node, Unit
from nvdp.planning.steps import partitioning, sharing
from nvdp.planning.steps.draft import Draft
from nvdp.support.errors import quoted
from nvdp.support.reasons import Reason, ReasonType

PATTERN_NEAR_MISS = ReasonType(
    "PatternNearMiss",
    "{where}: the pattern {pattern} matches nothing here, but nearly matches {unit}; "
    "if that is meant, write {suggestion}",
    "A pattern must match the whole product name, and only `*` is special in it. "
    "Write the pattern that the message gives.",
)
SHARING_NAMES_A_PRODUCT = ReasonType(
    "SharingNamesAProduct",
    "{where}: {pattern} matches no resource name here, but nearly matches the product of {unit}; "
    'name that GPU with the pattern {suggestion} under resources.gpus, or list it in "devices"',
    "A sharing rule selects by resource name, not by product. Give the GPU a name first, and share that.",
)

_BRANDS = frozenset({"nvidia", "tesla", "geforce"})  # not Quadro, whose numbers later models use again
_VARIANTS = frozenset({"ti", "super", "laptop", "me", "gfx"})  # each makes another model or profile


def warn_of_near_misses(draft: Draft, settings: Settings, node: Node) -> None:
    """Runs before sharing, whose rules refer to the names that the offers have now."""
    kinds = {unit.product: unit for unit in reversed(node.units())}
    units = list(reversed(kinds.values()))
    gpus = [unit for unit in units if not unit.slice]
    slices = [unit for unit in units if unit.slice]
    reasons: list[Reason | None] = []
    for where, pattern in _product_patterns(settings, node):
        if not any(map(pattern.selects, gpus)):
            reasons.append(_near_gpu(PATTERN_NEAR_MISS, where, pattern.text, gpus))
    for rule in settings.naming.mig:
        if not any(map(rule.pattern.selects_slice, slices)):
            reasons.append(_near_slice(rule.where, rule.pattern.text, slices))
    for alias in settings.naming.aliases:
        for pattern in alias.patterns:
            if not any(pattern.selects(unit) or pattern.selects_slice(unit) for unit in units):
                near_gpu = _near_gpu(PATTERN_NEAR_MISS, alias.where, pattern.text, gpus)
                reasons.append(near_gpu or _near_slice(alias.where, pattern.text, slices))
    resources = {offer.resource for offer in draft.offers if offer.resource}
    for shared in settings.sharing:
        if "*" in shared.name and not any(sharing.refers_to(shared, resource) for resource in resources):
            text = shared.name.rpartition("/")[2]
            reasons.append(_near_gpu(SHARING_NAMES_A_PRODUCT, shared.where, text, gpus))
    for reason in filter(None, reasons):
        draft.warn(reason)


def _product_patterns(settings: Settings, node: Node) -> Iterator[tuple[str, Pattern]]:
    for selector in settings.naming.ignore:
        if isinstance(selector, Pattern):
            yield "resources.ignore", selector
    for rule in settings.naming.gpus:
        yield rule.where, rule.pattern
    for partition in partitioning.unmatched_patterns(settings, node):
        yield partition.where, Pattern(partition.key)


def _near_gpu(reason: ReasonType, where: str, text: str, gpus: list[Unit]) -> Reason | None:
    for unit in gpus:
        if _nearly_matches(text, unit.product):
            return reason(where=where, pattern=quoted(text), unit=str(unit), suggestion=quoted(unit.product))
    return None


def _near_slice(where: str, text: str, slices: list[Unit]) -> Reason | None:
    for unit in slices:
        assert unit.gpu
        suggestions = {
            f"MIG {unit.profile}": unit.profile,
            unit.gpu.product: f"{unit.gpu.product} MIG *",
            unit.product: unit.product,
        }
        for name, suggestion in suggestions.items():
            if _nearly_matches(text, name):
                return PATTERN_NEAR_MISS(
                    where=where, pattern=quoted(text), unit=str(unit), suggestion=quoted(suggestion)
                )
    return None


@lru_cache(maxsize=4096)
def _nearly_matches(text: str, name: str) -> bool:
    """Whether the name has every word of the pattern. Whole words count, so "A10" is not near "A100"."""
    words = _words(name)
    wanted = set(_words(text))
    if "*" not in text and _VARIANTS.intersection(words) - wanted:
        return False
    # "rtx4090" is near "RTX 4090".
    runs = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
    if wanted and (wanted - _BRANDS or wanted) <= runs:
        return True
    return Pattern(f"* {text}").matches(name)  # only the start of the name is missing, as in "RTX 40*"


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())
