"""This module follows every pod of the cluster, since a list would miss one that is evicted and soon gone."""

import json
import threading
import time
from datetime import datetime
from typing import NamedTuple

from lightkube import KubeConfig
from lightkube.config import client_adapter

from tests.support.configs import short
from tools.soak.judge import SeenPod

GUARDED = "guarded"  # the app that has a disruption budget


class PluginEnd(NamedTuple):
    node: str
    at: float
    status: int
    was_asked: bool


def connect():
    """One connection is far cheaper than kubectl. It waits for as long as the API server is stopped."""
    api = client_adapter.Client(KubeConfig.from_env().get(), client_adapter.ConnectionParams())
    api.timeout = None
    return api


def _was_cut_off(end):
    """The runtime gives up a container if the kubelet is killed while it starts, so nvdp never ran."""
    return end.get("reason") == "StartError" and "context canceled" in end.get("message", "")


class PodWatch(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.present = {}  # the workload's pods by name, oldest first
        self.seen = {}  # likewise, with those that are gone
        self.names = {}  # by UID
        self.scheduled = set()
        self.plugin_ends = {}  # by container

    def run(self):
        with connect().stream("GET", "/api/v1/pods?watch=1&timeoutSeconds=86400") as events:
            for event in map(json.loads, events.iter_lines()):
                pod = event["object"]
                if pod["metadata"]["namespace"] == "kube-system":
                    self._note_ends(pod)
                else:
                    self._note(pod, is_gone=event["type"] == "DELETED")

    def _note(self, pod, is_gone):
        metadata, spec = pod["metadata"], pod["spec"]
        name = metadata["name"]
        containers = spec["containers"] + spec.get("initContainers", [])
        reasons = [condition.get("reason") for condition in pod["status"].get("conditions", ())]
        self.seen[name] = SeenPod(
            name,
            metadata["namespace"],
            names=frozenset().union(*(short(entry["resources"].get("limits", {})) for entry in containers)),
            owner=metadata["ownerReferences"][0]["uid"] if "ownerReferences" in metadata else None,
            has_budget=metadata.get("labels", {}).get("app") == GUARDED,
            is_leaving=is_gone or "deletionTimestamp" in metadata,
            is_evicted="EvictionByEvictionAPI" in reasons,
            node=spec.get("nodeName"),
            created_at=self.seen[name].created_at if name in self.seen else time.time(),
            is_rejected=pod["status"].get("reason", "").startswith(("UnexpectedAdmissionError", "OutOf")),
            is_over=is_gone or pod["status"]["phase"] in ("Succeeded", "Failed"),
        )
        self.names[metadata["uid"]] = name
        if "nodeName" in spec:
            self.scheduled.add(name)
        self.present[name] = pod
        if is_gone:
            del self.present[name]

    def _note_ends(self, pod):
        for status in pod["status"].get("containerStatuses", ()):
            for end in (status[key].get("terminated") for key in ("state", "lastState")):
                if (
                    status["name"] in ("nvdp", "mps")
                    and end
                    and end.get("finishedAt")
                    and "containerID" in end
                    and not _was_cut_off(end)
                ):
                    at = datetime.fromisoformat(end["finishedAt"].replace("Z", "+00:00")).timestamp()
                    was_asked = "deletionTimestamp" in pod["metadata"]
                    found = PluginEnd(pod["spec"]["nodeName"], at, end["exitCode"], was_asked)
                    self.plugin_ends.setdefault(end["containerID"], found)
