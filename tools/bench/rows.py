"""This module gives every part of the benchmark rows of one shape, so that one table judges them all."""

from typing import NamedTuple


class Row(NamedTuple):
    work: str
    nvdp: str
    against: str | None
    ratio: str | None
    target: str | None
    verdict: str | None


def row(work, own, other=None, most=None, *, is_ratio=True):
    """`most` limits the ratio of `own` to `other`, or else `own` itself."""
    ratio = own / other if other else None
    judged = ratio if is_ratio else own
    target = None if most is None else f"{'ratio ' if is_ratio else ''}<= {most}"
    verdict = None
    if most is not None and judged is not None:
        verdict = "met" if judged <= most else "MISSED"
    return Row(work, _figure(own), _figure(other), _figure(ratio), target, verdict)


def _figure(value):
    if value is None:
        return None
    return f"{value:.3g}" if abs(value) < 999 else f"{value:,.0f}"
