"""This module declares what the daemon hands to a feature that a switch turns on, and when it calls one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from nvdp.config.settings import Flags
from nvdp.reporting.view import View
from nvdp.support.workers import Workers

if TYPE_CHECKING:
    from nvdp.kube.client.own_node import OwnNode


class Host(NamedTuple):
    own_node: "OwnNode"
    workers: Workers
    boot_id: str
    flags: Flags  # only those about aliases are set
    fence_seconds: float


class Responder(NamedTuple):
    """Both give the reply as the control socket would send it."""

    answer: Callable[[bytes], str]
    refuse: Callable[[str], str]


class Feature:
    """Only `stop` may block."""

    def __init__(self, host: Host) -> None:
        self.host = host

    def take_commands(self, responder: Responder) -> None:
        """The daemon can now answer an operator."""

    def follow(self, view: View) -> None:
        """A pass has ended."""

    def stop(self, seconds: float) -> None:
        """The daemon ends, and waits that long at most."""
