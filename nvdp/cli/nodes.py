"""The hardware that a command works on: this node's, or the one that --node names."""

from collections.abc import Iterable

from nvdp.cli.arguments import warn
from nvdp.config.settings import Flags
from nvdp.hardware import catalog
from nvdp.hardware.machine import Machine, Survey
from nvdp.hardware.real import RealMachine
from nvdp.hardware.simulated import SimulatedMachine
from nvdp.model import Notice

NODE_HELP = (
    f"a simulated node in place of this one: a file from `nvdp capture`, or {', '.join(catalog.NAMES)}"
)


def machine_for(node: str | None) -> Machine:
    return SimulatedMachine(catalog.load(node)) if node else RealMachine(probing=False)


def survey_once(machine: Machine, flags: Flags) -> Survey:
    try:
        survey = machine.survey(flags, frozenset())
    finally:
        machine.close()
    tell(survey.notices)
    return survey


def tell(notices: Iterable[Notice]) -> None:
    for notice in notices:
        if notice.level == "warning":
            warn(notice.text)
