"""This module gives a program its flags from the table of switches."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

from nvdp.cli import options
from nvdp.features.switches import Switch


def of(table: Sequence[Switch]) -> options.Decorator:
    """Gives the command `switches: frozenset[Switch]`, which holds those that are on."""

    def decorate(callback: options.Callback) -> options.Callback:
        @wraps(callback)
        def with_switches(**given: Any) -> None:
            switches = frozenset(switch for switch in table if given.pop(switch.variable.lower()))
            callback(switches=switches, **given)

        decorated: options.Callback = with_switches
        for switch in reversed(table):
            decorated = options.switch(switch.flag, switch.description)(decorated)
        return decorated

    return decorate
