"""This module writes the answer of `nvdp explain` for people."""

from collections.abc import Iterator

from nvdp.fleet.explain.document import ExplainDocument
from nvdp.fleet.explain.pods import NOT_SCHEDULED
from nvdp.support.errors import one_line


def sections(document: ExplainDocument) -> Iterator[str]:
    state = f" is {document.phase}, and" if document.phase else ""
    asked = " and ".join(f"{count} of {name}" for name, count in document.requests.items())
    subject = f"{document.kind} {document.namespace}/{document.name}"
    yield f"{subject}{state} asks for {asked or 'no GPU'}."
    for reason in document.reasons:
        yield f"{reason.code}: {one_line(reason.message)}\n  {reason.fix}"
    if document.scheduler_message and all(r.code != NOT_SCHEDULED.code for r in document.reasons):
        yield f"The scheduler says: {one_line(document.scheduler_message)}"
    if document.not_seen:
        lacks = "".join(f"\n  {lack}" for lack in document.not_seen)
        yield f"The answer may be incomplete, because you are:{lacks}\nThe chart's viewer role grants these."
