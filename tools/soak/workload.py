"""Pods arrive from a thread of their own, so that they keep coming while a change is under way."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import inf

from tests.e2e.rig import Pod, Refused, allocatable, container, get, kubectl

BASE_OF_ALIAS = {"gpu-any": "gpu", "gpu-small": "t4"}
_MOST_PODS = 16
_GRACE_SECONDS = 8


class Workload:
    def __init__(self, observer, timeline, seed):
        self._observer = observer
        self._timeline = timeline
        self._random = random.Random(f"pods {seed}")
        self._names = []  # as the scheduler last saw them, which a fence does not hide from those who submit
        self._deleted_at = {}
        self.pods_made = 0
        self.pods_with_alias = 0

    @contextmanager
    def arriving(self):
        over = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            submitting = pool.submit(self._submit_until, over)
            try:
                yield
            finally:
                over.set()
            submitting.result()

    def live_pods(self):
        """Oldest first."""
        pods = sorted(get("pods")["items"], key=lambda pod: pod["metadata"]["creationTimestamp"])
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def delete(self, names, *flags):
        self._observer.deleted.update(names)
        self._deleted_at = dict.fromkeys(names, time.time()) | self._deleted_at
        if names:
            kubectl("delete", "pod", "--wait=false", "--ignore-not-found", *flags, *names)

    def delete_all(self):
        self.delete([_name(pod) for pod in self.live_pods()])

    def was_deleted(self, name, by):
        return self._deleted_at.get(name, inf) <= by

    def _submit_until(self, over):
        while not over.wait(self._random.uniform(0.1, 0.5)):
            started_at = time.time()
            try:
                self._submit(random.Random(self._random.random()))
            except Refused:
                if not self._timeline.excuse_at(started_at) and not self._timeline.excuse_at(time.time()):
                    raise

    def _submit(self, draw):
        if self.pods_made % 4 == 0:
            self._sweep()
        self._names = sorted(allocatable()) or self._names
        self.pods_made += 1
        name = f"pod-{self.pods_made}"
        wanted = draw.choice(self._names)
        resource = BASE_OF_ALIAS.get(wanted, wanted)
        self.pods_with_alias += wanted != resource
        seconds = draw.choice([1, 2, 2, 5, 10, 20])
        # A container need not use its GPU, and then the driver cannot tell nvdp that it is held.
        facts = {"POD": name, "SECONDS": seconds, "RESOURCE": resource, "USES_CUDA": draw.choice([0, 1])}
        env = [{"name": f"SOAK_{key}", "value": str(value)} for key, value in facts.items()]
        env.append({"name": "SOAK_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}})
        # It ignores SIGTERM, as PID 1 does, so that a deleted pod runs out its grace period.
        work = [container("work", {wanted: 1, resource: 1}, env=env, command=["sleep", str(seconds)])]
        as_init = {"initContainers": work, "containers": [container("main", {}, command=["sleep", "1"])]}
        containers = draw.choice([{"containers": work}] * 3 + [as_init])
        Pod(name, {}, restartPolicy="Never", terminationGracePeriodSeconds=_GRACE_SECONDS, **containers)

    def _sweep(self):
        """Finished pods, and the oldest of those that wait for a name which may never return."""
        pods = self.live_pods()
        finished = [pod for pod in pods if pod["status"]["phase"] in ("Succeeded", "Failed")]
        unscheduled = [pod for pod in pods if "nodeName" not in pod["spec"]]
        surplus = max(len(pods) - len(finished) - _MOST_PODS, 0)
        self.delete([_name(pod) for pod in finished + unscheduled[:surplus]])


def _name(pod):
    return pod["metadata"]["name"]
