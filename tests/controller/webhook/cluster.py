"""The whole controller on the fake API server, in virtual time, with a stand-in for its HTTPS server."""

import asyncio
import copy
import json
from base64 import b64decode
from itertools import count
from unittest import mock

from nvdp.controller import program
from nvdp.controller.controller_options import ControllerOptions
from nvdp.fleet.choice import pod_marks
from nvdp.kube.client.watch import Watch
from tests.support.api_node import controlled_by
from tests.support.api_server import FakeApi
from tests.support.virtual_time import VirtualWorkers

TEAM = "team"
SERVICE = "nvdp-controller"
GPU = "nvidia.com/gpu"
NAMES = {"version": 1, "aliases": [{"name": "nvidia.com/gpu-{model}", "of": GPU}], "defaultModelLabel": ""}
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


class Refused(Exception):
    pass


def full(counts):
    return {
        name if "/" in name or name in ("cpu", "memory") else f"nvidia.com/{name}": str(n)
        for name, n in counts.items()
    }


def container(name="main", limits=(("gpu", 1),), **fields):
    amounts = full(dict(limits))
    return {"name": name, "resources": {"limits": amounts, "requests": dict(amounts)}, **fields}


def new_pod(limits=(("gpu", 1),), *, models=None, owner=None, labels=None, **spec):
    """`owner` is as "Job/train"."""
    metadata = {"generateName": "pod-", "labels": labels or {}}
    if owner:
        kind, _, name = owner.partition("/")
        metadata |= controlled_by(kind, name=name)
    if models is not None:
        metadata["annotations"] = {pod_marks.MODELS: models}
    return {"metadata": metadata, "spec": {"containers": [container(limits=limits)]} | spec}


def asks(pod, kind="containers", index=0):
    resources = pod["spec"][kind][index]["resources"]
    assert resources["limits"].items() <= resources["requests"].items()
    return {
        name.removeprefix("nvidia.com/"): int(n) for name, n in resources["limits"].items() if "/" in name
    }


def model_of(pod):
    (model,) = asks(pod).keys() - {"gpu"}
    return model.removeprefix("gpu-")


def account(pod):
    return pod["metadata"]["annotations"][pod_marks.ACCOUNT]


def patched(pod, patch):
    """As the API server does it: an `add` below a field that is not there refuses the pod."""
    pod = copy.deepcopy(pod)
    for operation in patch:
        assert operation["op"] == "add"
        *parents, field = operation["path"].split("/")[1:]
        target = pod
        for key in parents:
            target = target[int(key) if isinstance(target, list) else key]
        assert isinstance(target, dict)
        target[field] = operation["value"]
    return pod


class Replica:
    """It stands where the controller has its servers."""

    certificate = None

    def serve_webhook(self, _port, answer):
        self.answer = answer

    def use_certificate(self, pem):
        self.certificate = pem

    def serve_pages(self, _host, _port, metrics, why_not_ready):
        self.why_not_ready = why_not_ready
        self.metric = lambda name, **labels: metrics.get_sample_value(f"nvdp_controller_{name}", labels)

    def start(self, _workers):
        pass


class Cluster(FakeApi):
    def __init__(self):
        self.workers = VirtualWorkers()
        super().__init__(self.workers.clock)
        self.replicas = []
        self._numbers = count()
        hooks = [{"name": "gpus.nvdp.local"}, {"name": "variables.nvdp.local"}]
        self.store("mutatingwebhookconfigurations", {"metadata": {"name": SERVICE}, "webhooks": hooks})
        self.store("services", {"metadata": {"namespace": "nvdp", "name": SERVICE, "uid": "uid-service"}})
        self.namespace(TEAM)

    def replica(self, names=NAMES, **options):
        defaults = {"add_base": True, "assign": True, "closed_quotas": True, "metrics_address": ":0"}
        options = ControllerOptions(
            pod_namespace="nvdp", webhook_service=SERVICE, names=json.dumps(names), **defaults | options
        )
        replica = Replica()
        jobs_before = set(self.workers._jobs)
        with (
            mock.patch.object(program, "Client", lambda workers, *_: self.client(workers)),
            mock.patch.object(program, "Servers", lambda: replica),
            mock.patch.object(Watch, "start", lambda watch, _: self.attach(watch)),
        ):
            replica.controller = program.FleetController(options, self.workers)
        jobs = set(self.workers._jobs) - jobs_before
        replica.kill = lambda: [job.stop() for job in jobs]
        self.replicas.append(replica)
        self.after(0)
        return replica

    def after(self, seconds):
        self.workers.advance(seconds)
        assert self.workers.failures() == []

    def namespace(self, name, **labels):
        self.store("namespaces", {"metadata": {"name": name, "labels": labels}})

    def node(self, name, counts, labels=(), cpu=64, **spec):
        """`counts` is as "t4=4", for cards with that alias, or a dict of names."""
        if isinstance(counts, str):
            cards = {f"gpu-{model}": int(n) for model, n in (each.split("=") for each in counts.split())}
            counts = cards | {"gpu": sum(cards.values())}
        amounts = full(counts | {"cpu": cpu, "memory": "256Gi"}) | {"pods": "110"}
        status = {"capacity": amounts, "allocatable": amounts}
        status["conditions"] = [{"type": "Ready", "status": "True"}]
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **dict(labels)}}
        self.store("nodes", {"metadata": metadata, "spec": spec, "status": status})

    def quota(self, counts, name="gpus", base="gpu", **spec):
        """As `nvdp quota --assign` of 0.2.0 writes it. `counts` is as "gpu-t4=2 gpu-a100=1"."""
        hard = full(dict(each.split("=") for each in counts.split()))
        annotations = {"nvdp.local/assign": " ".join(hard)}
        if base:
            annotations["nvdp.local/only-with-alias"] = " ".join(f"nvidia.com/{base}={each}" for each in hard)
            hard |= full({base: sum(map(int, hard.values()))})
        metadata = {"namespace": TEAM, "name": name, "labels": {"nvdp.local/closed": "true"}}
        spec["hard"] = {f"requests.{name}": n for name, n in hard.items()}
        self.store("resourcequotas", {"metadata": metadata | {"annotations": annotations}, "spec": spec})

    def job(self, name, parallelism):
        metadata = {"namespace": TEAM, "name": name, "uid": f"uid-{name}"}
        self.store("jobs", {"metadata": metadata, "spec": {"parallelism": parallelism}})

    def review(self, pod, namespace=TEAM, **fields):
        """The pod as the webhook leaves it."""
        request = {"uid": f"request-{next(self._numbers)}", "namespace": namespace, "operation": "CREATE"}
        request |= {"resource": {"resource": "pods"}, "object": pod} | fields
        replica = self.replicas[-1] if self.replicas else self.replica()
        with mock.patch.object(asyncio, "sleep", mock.AsyncMock()):
            answer = asyncio.run(replica.answer(json.dumps({"request": request}).encode()))
        response = json.loads(answer)["response"]
        assert (response["uid"], replica.metric("reviews_total", outcome="failed")) == (request["uid"], None)
        if not response["allowed"]:
            raise Refused(response["status"]["message"])
        return patched(pod, json.loads(b64decode(response.get("patch", "W10="))))

    def dry(self, pod, namespace=TEAM):
        return self.review(pod, namespace, dryRun=True)

    def create(self, pod, on=None, namespace=TEAM, status=None):
        """It is admitted and stored, and then bound if a node is given."""
        pod = self.review(pod, namespace)
        name = f"pod-{next(self._numbers):03}"
        pod["metadata"] |= {"namespace": namespace, "name": name, "uid": f"uid-{name}"}
        pod["spec"] |= {"nodeName": on} if on else {}
        return self.store("pods", pod | {"status": status or {"phase": "Pending"}})

    def fill(self, node, model, cards):
        """With another team's pod."""
        self.namespace("others")
        return self.create(new_pod({"gpu": cards, f"gpu-{model}": cards}), node, "others")
