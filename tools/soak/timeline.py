"""This module decides whether a failed pod is nvdp's fault, from what was done to its node at the time.

Unplanned trouble excuses the pods that fail during it and shortly after. Any other failed pod is a finding.
"""

import re
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from math import inf
from typing import NamedTuple

from tests.e2e.rig import cluster_file

# The scheduler may not learn of unplanned trouble before the kubelet's next status update.
AFTERMATH_SECONDS = 12.0
EVERY_NODE = "fleet"
# In these nvdp cannot act, so it can evict no pod either.
KILLED_NVDP, STOPPED_API_SERVER, REBOOT = OUTAGES = ("a killed nvdp", "a stopped API server", "a reboot")
KILLED_CONTROLLER = "a killed controller"  # it excuses no pod that a kubelet fails
_DENIAL = re.compile(
    r'^I(?P<at>\d{4} [\d:.]+) .*"Pod admission denied".* pod="[\w-]+/(?P<name>[^"]+)" (?P<why>.*)', re.M
)


class FailedPod(NamedTuple):
    node: str
    name: str
    at: float
    why: str

    def __str__(self):
        return f"{self.name} on {self.node} at {clock(self.at)} ({self.why})"


class Action(NamedTuple):
    node: str
    name: str
    at: float


@dataclass
class Excuse:
    node: str
    cause: str
    start: float
    end: float = inf


def failed_pods(node):
    """From the kubelet's log, which has the time, and which outlasts the pods."""
    log = cluster_file(f"{node}/kubelet.log").read_text(errors="replace")
    denials = list(_DENIAL.finditer(log))
    assert len(denials) == log.count("admission denied"), "the kubelet's log has changed its form"
    year = datetime.now().year
    first_denials = {denial["name"]: denial for denial in reversed(denials)}
    return [
        FailedPod(
            node,
            name,
            datetime.strptime(f"{year}{denial['at']}", "%Y%m%d %H:%M:%S.%f").timestamp(),
            denial["why"],
        )
        for name, denial in reversed(first_denials.items())
    ]


def clock(at):
    return datetime.fromtimestamp(at).strftime("%H:%M:%S.%f")[:-3]


class Timeline:
    def __init__(self):
        self._actions = []
        self._excuses = []

    def record(self, node, name, at):
        self._actions.append(Action(node, name, at))
        with cluster_file("actions.log").open("a") as log:
            print(clock(at), "to", clock(time.time()), node, name, file=log)

    @contextmanager
    def trouble(self, node, cause, aftermath=AFTERMATH_SECONDS):
        excuse = Excuse(node, cause, time.time())
        self._excuses.append(excuse)
        try:
            yield
        finally:
            excuse.end = time.time() + aftermath

    def excuses_at(self, node, at):
        """The causes that hold at that time, the latest first."""
        own = (excuse for excuse in reversed(self._excuses) if excuse.node in (node, EVERY_NODE))
        causes = (excuse.cause for excuse in own if excuse.start <= at <= excuse.end)
        return [cause for cause in causes if cause != KILLED_CONTROLLER]

    def may_lack_controller(self, at):
        """After a reboot the API server still sends some pods to the replica that was on that node."""
        causes = (KILLED_CONTROLLER, STOPPED_API_SERVER, REBOOT)
        return any(each.cause in causes and each.start <= at <= each.end for each in self._excuses)

    def outlast_excuses(self):
        time.sleep(max([0, *(excuse.end - time.time() for excuse in self._excuses)]))

    def actions_before(self, node, at):
        own = [action for action in self._actions if action.at <= at and action.node in (node, EVERY_NODE)]
        latest = sorted(own, key=lambda action: action.at)[-3:]
        return ", ".join(f"{action.name} at {clock(action.at)}" for action in latest)

    def action_counts(self):
        return Counter(action.name.partition(" ")[0] for action in self._actions)
