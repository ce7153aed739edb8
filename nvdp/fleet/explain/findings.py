"""This module holds one answer of `nvdp explain`: a reason, with its advice as the cure."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from nvdp.support.reasons import Reason, ReasonType

_MOST_LISTED = 5


class Finding(NamedTuple):
    reason: Reason
    fix: str


def finding(reason_type: ReasonType, **facts: Any) -> Finding:
    return Finding(reason_type(**facts), reason_type.advice)


def listed(items: Iterable[str]) -> list[str]:
    """Short on a fleet of any size."""
    ordered = sorted(items)
    more = len(ordered) - _MOST_LISTED
    return [*ordered[:_MOST_LISTED], f"and {more:,} more"] if more > 0 else ordered
