"""This module defines a reason: a message with a stable code and the facts behind it.

Reasons are data, so that scripts, Events and nvdp itself can act on one without reading its message.

A module declares each reason that it can give as a ReasonType, and calls that with the facts of the case.
`make reference` gathers the declarations into the manual.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True, order=True, slots=True)
class Reason:
    message: str
    code: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict, compare=False)  # values that JSON can hold

    def __str__(self) -> str:
        return self.message

    def as_dict(self) -> dict[str, Any]:
        return {"code": self.code, "message": self.message, "facts": dict(self.facts)}


class ReasonType(NamedTuple):
    code: str  # in CamelCase, as Kubernetes writes reasons; it never changes once released
    template: str  # for str.format; a list is joined with commas
    advice: str  # whole sentences for the manual: what it means, and what to do

    def __call__(self, **facts: Any) -> Reason:
        words = {
            name: ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
            for name, value in facts.items()
        }
        return Reason(self.template.format_map(words), self.code, facts)


NO_REASON = Reason("")
