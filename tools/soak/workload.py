"""Pods arrive from a thread of their own, so that they keep coming while a change is under way.

Some run a container, which shows who is on which GPU. The rest are only admitted and then deleted, which is
cheap enough to keep the scheduler sending several pods a second. So is one connection in place of kubectl.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from math import inf

from lightkube import KubeConfig
from lightkube.config import client_adapter

from tests.e2e.rig import container
from tests.support.configs import short

BASE_OF_ALIAS = {"gpu-any": "gpu", "gpu-small": "t4"}
_PODS = "/api/v1/namespaces/default/pods"
_MOST_UNSCHEDULED = 10
_SHARE_THAT_RUNS = 0.2
_GRACE_SECONDS = 8
_REQUEST_SECONDS = 60  # longer than the API server is ever stopped


class Workload:
    def __init__(self, observer, seed):
        self._observer = observer
        self._random = random.Random(f"pods {seed}")
        self._api = client_adapter.Client(KubeConfig.from_env().get(), client_adapter.ConnectionParams())
        self._api.timeout = _REQUEST_SECONDS
        self._names = []  # as the scheduler last saw them, which a fence does not hide from those who submit
        self._deleted_at = {}
        self.pods_made = 0
        self.pods_with_alias = 0
        self.pods_scheduled = set()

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

    def delete(self, name, **options):
        self._observer.deleted.add(name)
        self._deleted_at.setdefault(name, time.time())
        response = self._api.delete(f"{_PODS}/{name}", params=options)
        if response.status_code != HTTPStatus.NOT_FOUND:
            response.raise_for_status()

    def delete_all(self):
        for pod in self._live_pods():
            self.delete(_name(pod))

    def was_deleted(self, name, by):
        return self._deleted_at.get(name, inf) <= by

    def _get(self, path):
        return self._api.get(path).raise_for_status().json()

    def _live_pods(self):
        """Oldest first."""
        pods = sorted(self._get(_PODS)["items"], key=lambda pod: pod["metadata"]["creationTimestamp"])
        self.pods_scheduled.update(_name(pod) for pod in pods if "nodeName" in pod["spec"])
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def _submit_until(self, over):
        while not over.wait(self._random.uniform(0.05, 0.35)):
            self._sweep()
            self._submit(random.Random(self._random.random()))

    def _submit(self, draw):
        counts = self._get("/api/v1/nodes/node-1")["status"]["allocatable"]
        offered = short({name: int(count) for name, count in counts.items() if "/" in name})
        self._names = sorted(offered) or self._names
        self.pods_made += 1
        name = f"pod-{self.pods_made}"
        wanted = draw.choice(self._names)
        resource = BASE_OF_ALIAS.get(wanted, wanted)
        self.pods_with_alias += wanted != resource
        limits = {wanted: 1, resource: 1}
        runs = draw.random() < _SHARE_THAT_RUNS
        spec = _running_spec(name, resource, limits, draw) if runs else _parked_spec(limits)
        spec |= {"hostNetwork": True, "restartPolicy": "Never"}
        self._api.post(_PODS, json={"metadata": {"name": name}, "spec": spec}).raise_for_status()

    def _sweep(self):
        """Pods that have done their job, and the oldest of those that wait for a name that is gone."""
        pods = self._live_pods()
        unscheduled = [pod for pod in pods if "nodeName" not in pod["spec"]]
        for pod in [*filter(_is_done, pods), *unscheduled[:-_MOST_UNSCHEDULED]]:
            self.delete(_name(pod))


def _running_spec(name, resource, limits, draw):
    seconds = draw.choice([1, 2, 2, 5, 10, 20])
    # A container need not use its GPU, and then the driver cannot tell nvdp that it is held.
    facts = {"POD": name, "SECONDS": seconds, "RESOURCE": resource, "USES_CUDA": draw.choice([0, 1])}
    env = [{"name": f"SOAK_{key}", "value": str(value)} for key, value in facts.items()]
    env.append({"name": "SOAK_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}})
    # It ignores SIGTERM, as PID 1 does, so that a deleted pod runs out its grace period.
    work = [container("work", limits, env=env, command=["sleep", str(seconds)])]
    as_init = {"initContainers": work, "containers": [container("main", {}, command=["sleep", "1"])]}
    containers = draw.choice([{"containers": work}] * 3 + [as_init])
    return containers | {"terminationGracePeriodSeconds": _GRACE_SECONDS}


def _parked_spec(limits):
    """It waits for a volume for ever."""
    return {
        "containers": [
            container("parked", limits, volumeMounts=[{"name": "absent", "mountPath": "/absent"}])
        ],
        "volumes": [{"name": "absent", "hostPath": {"path": "/absent", "type": "File"}}],
        "terminationGracePeriodSeconds": 1,
    }


def _is_done(pod):
    is_parked = pod["spec"]["containers"][0]["name"] == "parked"
    return pod["status"]["phase"] in ("Succeeded", "Failed") or (is_parked and "startTime" in pod["status"])


def _name(pod):
    return pod["metadata"]["name"]
