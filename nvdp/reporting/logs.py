"""This module sets up the log, and words what changed from one plan to the next.

The log has one line for each event, so a state that lasts is logged only when it begins.
"""

import json
import logging
import sys
import time
from collections.abc import Iterator

from nvdp.model import Notice, Plan, State
from nvdp.support.errors import one_line
from nvdp.support.reasons import Reason

log = logging.getLogger(__name__)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        at = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03d}Z"
        level = record.levelname.lower()
        message = record.getMessage()
        if record.exc_info:
            message += f": {self.formatException(record.exc_info)}"
        if self._as_json:
            code = getattr(record, "code", "")
            return json.dumps(
                {"time": at, "level": level, "message": message} | ({"code": code} if code else {})
            )
        return f"{at} {level} {one_line(message)}"


def set_up(log_format: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("nvdp").setLevel(level.upper())


class Once:
    """Logs each notice when it starts to hold, and again only if it has stopped holding in between."""

    def __init__(self) -> None:
        self._said: set[Notice] = set()

    def say(self, *notices: Notice) -> None:
        for notice in dict.fromkeys(notices):
            if notice not in self._said:
                level = logging.getLevelNamesMapping()[notice.level.upper()]
                log.log(level, "%s", notice.text, extra={"code": notice.text.code})
        self._said = set(notices)


def notices_of(plan: Plan) -> Iterator[Notice]:
    """Everything about a plan that an operator should hear of once."""
    yield from plan.notices
    yield from (Notice("error", error) for error in plan.errors)
    for offer in plan.offers:
        if offer.state is not State.OFFERED:
            level = "warning" if offer.state in (State.UNHEALTHY, State.UNAVAILABLE) else "info"
            under = f" as {offer.resource}" if offer.resource else ""
            message = f"{offer.unit} is not offered{under} ({offer.state}): {offer.reason}"
            yield Notice(level, Reason(message, offer.reason.code, offer.reason.facts))
    for resource in plan.resources.values():
        yield Notice("info", Reason(f"{resource.name}: offering {resource.healthy} of {resource.capacity}"))


def changes_between(before: Plan, after: Plan) -> Iterator[str]:
    old = _summaries(before)
    new = _summaries(after)
    for subject in old | new:
        if old.get(subject) != new.get(subject):
            yield f"{subject}: {old.get(subject, 'absent')} -> {new.get(subject, 'absent')}"


def _summaries(plan: Plan) -> dict[str, str]:
    summaries = {
        name: f"{resource.healthy} of {resource.capacity}" for name, resource in plan.resources.items()
    }
    for offer in plan.offers:
        state = " ".join(filter(None, (offer.state, offer.reason.code)))
        summaries[str(offer.unit)] = (
            f"{offer.replicas} x {offer.resource} ({state}, {len(offer.holders)} held)"
        )
    return summaries
