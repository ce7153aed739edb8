"""This module decides whether a failed pod is nvdp's fault, from what was done to the node at the time.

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
_DENIAL = re.compile(
    r'^I(?P<at>\d{4} [\d:.]+) .*"Pod admission denied".* pod="\w+/(?P<name>[^"]+)" (?P<why>.*)', re.M
)


class FailedPod(NamedTuple):
    name: str
    at: float
    why: str

    def __str__(self):
        return f"{self.name} at {_clock(self.at)} ({self.why})"


class Action(NamedTuple):
    name: str
    at: float


@dataclass
class Excuse:
    cause: str
    start: float
    end: float = inf


def failed_pods():
    """From the kubelet's log, which has the time, and which outlasts the pods."""
    log = cluster_file("kubelet.log").read_text()
    denials = list(_DENIAL.finditer(log))
    assert len(denials) == log.count("admission denied"), "the kubelet's log has changed its form"
    year = datetime.now().year
    first_denials = {denial["name"]: denial for denial in reversed(denials)}
    return [
        FailedPod(
            name, datetime.strptime(f"{year}{denial['at']}", "%Y%m%d %H:%M:%S.%f").timestamp(), denial["why"]
        )
        for name, denial in reversed(first_denials.items())
    ]


def _clock(at):
    return datetime.fromtimestamp(at).strftime("%H:%M:%S.%f")[:-3]


class Timeline:
    def __init__(self):
        self._actions = []
        self._excuses = []

    def record(self, name, at):
        self._actions.append(Action(name, at))
        with cluster_file("actions.log").open("a") as log:
            print(_clock(at), name, file=log)

    @contextmanager
    def trouble(self, cause, aftermath=AFTERMATH_SECONDS):
        excuse = Excuse(cause, time.time())
        self._excuses.append(excuse)
        yield
        excuse.end = time.time() + aftermath

    def excuse_at(self, at):
        """The cause that began last, of those that hold at that time."""
        return next((e.cause for e in reversed(self._excuses) if e.start <= at <= e.end), None)

    def outlast_excuses(self):
        time.sleep(max([0, *(excuse.end - time.time() for excuse in self._excuses)]))

    def actions_before(self, at):
        latest = [action for action in self._actions if action.at <= at][-3:]
        return ", ".join(f"{action.name} at {_clock(action.at)}" for action in latest)

    def action_counts(self):
        return Counter(action.name for action in self._actions)
