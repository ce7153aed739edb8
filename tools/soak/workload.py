"""Pods arrive from a thread of their own, so that they keep coming while a change is under way.

Some run a container, which shows who is on which GPU. The rest are only admitted and then deleted, which is
cheaper. Beside them run Deployments, whose pods nvdp may evict.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from itertools import count
from math import inf

from tests.e2e.rig import container, kubectl
from tests.support.configs import short
from tools.soak.pod_watch import GUARDED, connect
from tools.soak.release import ALIAS_OF_CARD, BASE_OF_ALIAS, PARTIAL_ALIASES, TEAM, TEAM_LIMITS

_MOST_UNSCHEDULED = 8
_SHARE_THAT_RUNS = 0.25
_SHARE_OF_TEAM = 0.3
_GRACE_SECONDS = 8
_DAY_SECONDS = 86400
# Each with its namespace, the name that it asks for, and its replicas.
_DEPLOYMENTS = {
    "web": ("default", "gpu", 2),
    GUARDED: ("default", "gpu-t4", 1),
    "assigned": (TEAM, "gpu", 2),
}
_TEAM_NAMES = ["gpu"] * 3 + [ALIAS_OF_CARD[card] for card in TEAM_LIMITS]


class Workload:
    def __init__(self, pods, judge, seed):
        self._pods = pods
        self._judge = judge
        self._random = random.Random(f"pods {seed}")
        self._api = connect()
        self._names = {}  # by node; as last offered, which a fence does not hide from those who submit
        self._deleted_at = {}
        self._numbers = count(1)
        self.refused_by_quota = 0
        self.refused_unchanged = []  # from when until when, and why; the controller had not answered
        kubectl("create", "pdb", GUARDED, f"--selector=app={GUARDED}", "--min-available=1")

    def deploy(self):
        for app, (namespace, wanted, replicas) in _DEPLOYMENTS.items():
            labels = {"app": app}
            pod = _running_spec(wanted, _DAY_SECONDS, self._random, as_init=False) | {"hostNetwork": True}
            template = {"metadata": {"labels": labels}, "spec": pod}
            spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
            path = f"/apis/apps/v1/namespaces/{namespace}/deployments"
            self._api.post(path, json={"metadata": {"name": app}, "spec": spec}).raise_for_status()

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
        self._deleted_at.setdefault(name, time.time())
        self._judge.deleted_by_soak.add(name)
        response = self._api.delete(f"{_pods_in(self._pods.seen[name].namespace)}/{name}", params=options)
        if response.status_code != HTTPStatus.NOT_FOUND:
            response.raise_for_status()

    def burst(self, node, draw):
        """Pods with and without a model, all at once, for one node."""
        names = [draw.choice(["gpu", "gpu", *sorted(PARTIAL_ALIASES)]) for _ in range(6)]
        pinned = {"nodeSelector": {"kubernetes.io/hostname": node}}
        specs = [_running_spec(name, 1, draw, as_init=False) | pinned for name in names]
        with ThreadPoolExecutor(len(specs)) as pool:
            list(pool.map(lambda spec: self._create("default", spec), specs))

    def delete_all(self):
        self._judge.deleted_by_soak |= {pod.owner for pod in self._pods.seen.copy().values()} - {None}
        for namespace in ("default", TEAM):
            kubectl("delete", "-n", namespace, "deployments", "--all")
        for pod in self._bare_pods():
            self.delete(_name(pod))

    def was_deleted(self, name, by):
        return self._deleted_at.get(name, inf) <= by

    def _bare_pods(self):
        """Oldest first."""
        pods = self._pods.present.copy().values()
        return [pod for pod in pods if not pod["metadata"].keys() & {"deletionTimestamp", "ownerReferences"}]

    def _submit_until(self, over):
        while not over.wait(self._random.uniform(0.2, 0.8)):
            self._sweep()
            self._submit(random.Random(self._random.random()))

    def _submit(self, draw):
        for node in self._api.get("/api/v1/nodes").raise_for_status().json()["items"]:
            counts = node["status"]["allocatable"]
            if offered := short({name: int(n) for name, n in counts.items() if "/" in name}):
                self._names[_name(node)] = sorted(offered)
        namespace = TEAM if draw.random() < _SHARE_OF_TEAM else "default"
        wanted = draw.choice(_TEAM_NAMES if namespace == TEAM else draw.choice(list(self._names.values())))
        # Only a container shows a wrong card, and few pods fit the one node where it could get one.
        if draw.random() < _SHARE_THAT_RUNS or wanted in PARTIAL_ALIASES:
            seconds = draw.choice([1, 2, 2, 5, 10, 20])
            spec = _running_spec(wanted, seconds, draw, as_init=draw.random() < 0.25)
        else:
            spec = _parked_spec({wanted: 1})
        self._create(namespace, spec)

    def _create(self, namespace, spec):
        spec |= {"hostNetwork": True, "restartPolicy": "Never"}
        pod = {"metadata": {"name": f"pod-{next(self._numbers)}"}, "spec": spec}
        began = time.time()
        response = self._api.post(_pods_in(namespace), json=pod)
        if response.is_success:
            return
        message = response.json()["message"]
        if "ValidatingAdmissionPolicy" in message:
            self.refused_unchanged.append((began, time.time(), message))
        else:
            assert (namespace, "quota" in message) == (TEAM, True), message
            self.refused_by_quota += 1

    def _sweep(self):
        """Pods that have done their job, and the oldest of those that wait for a name that is gone."""
        pods = self._bare_pods()
        unscheduled = [pod for pod in pods if "nodeName" not in pod["spec"]]
        for pod in [*filter(_is_done, pods), *unscheduled[:-_MOST_UNSCHEDULED]]:
            self.delete(_name(pod))


def _running_spec(wanted, seconds, draw, *, as_init):
    # A container need not use its GPU, and then the driver cannot tell nvdp that it is held.
    facts = {
        "SECONDS": seconds,
        "RESOURCE": BASE_OF_ALIAS.get(wanted, wanted),
        "USES_CUDA": draw.choice([0, 1]),
    }
    env = [{"name": f"SOAK_{key}", "value": str(value)} for key, value in facts.items()]
    for key, field in {"POD": "metadata.name", "NODE": "spec.nodeName"}.items():
        env.append({"name": f"SOAK_{key}", "valueFrom": {"fieldRef": {"fieldPath": field}}})
    # It ignores SIGTERM, as PID 1 does, so that a deleted pod runs out its grace period.
    work = [container("work", {wanted: 1}, env=env, command=["sleep", str(seconds)])]
    after = [container("main", {}, command=["sleep", "1"])]
    containers = {"initContainers": work, "containers": after} if as_init else {"containers": work}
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


def _pods_in(namespace):
    return f"/api/v1/namespaces/{namespace}/pods"
