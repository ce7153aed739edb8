"""This module holds what the questions' documents share. `-o json` prints one, and tables are drawn from it.

Scripts read these, so a field that was released keeps its name and meaning. One that is UNSET is left out.
A reason stands as `code`, `message` and `facts`.
"""

from typing import Any

import msgspec

ReasonFacts = dict[str, Any]


class Output(msgspec.Struct, rename="camel"):
    pass


def as_builtins(document: object) -> Any:
    # msgspec takes no subclass of str or int, which a reason and a quantity are.
    return msgspec.to_builtins(document, enc_hook=lambda v: int(v) if isinstance(v, int) else str(v))


class WarningDetail(Output):
    code: str
    message: str
    facts: ReasonFacts
