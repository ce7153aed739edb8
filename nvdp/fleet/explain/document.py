"""This module types what `nvdp explain` prints."""

from nvdp.fleet.documents import Output, ReasonFacts


class ExplainedReason(Output):
    code: str
    message: str
    facts: ReasonFacts
    fix: str


class ExplainDocument(Output):
    kind: str
    namespace: str
    name: str
    phase: str | None
    requests: dict[str, int]
    reasons: list[ExplainedReason]
    scheduler_message: str | None
    not_seen: list[str]
