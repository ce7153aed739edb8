"""This module measures the controller: its answers on a large fleet, and what it costs a large Deployment."""

import random
import time
from collections import Counter
from statistics import median, quantiles

from tests.e2e import node_objects
from tests.e2e.charts import installed, only_policies, refusal, with_controller
from tests.e2e.rig import ask, create_workload, kubectl, namespace
from tests.support.plugin import nvdp
from tests.support.processes import resident_mib
from tests.support.waiting import eventually
from tools.bench.large_fleet import drawn_pod, large_fleet
from tools.bench.rows import row

_REVIEWS = 1000  # in a round
_PAUSE_SECONDS = 0.01
_REPLICAS = 1000
_ALIASES = {"aliases": ["gpu-{model}"]}
_MODELS = ("t4", "a100")


def webhook(bench):
    figures = {}
    for size in (500, 5000):
        with large_fleet(size) as fleet:
            time.sleep(2)
            times = []
            for _ in range(_REVIEWS * bench.rounds):
                times.append(fleet.create(drawn_pod(random)))
                time.sleep(_PAUSE_SECONDS)
            figures[size] = {
                "The webhook's answer, median (ms)": (median(times), 5),
                "The webhook's answer, 99th percentile (ms)": (quantiles(times, n=100)[-1], 25),
                "The controller is ready (s)": (fleet.process.ready_seconds, 30),
                "The controller's memory (MiB)": (resident_mib(fleet.process.pid), 300),
            }
    for work, (figure, most) in figures[5000].items():
        yield row(f"{work}, 5,000 nodes and 50,000 GPU pods", figure, most=most, is_ratio=False)
        yield row("The same, against a tenth of that", figure, figures[500][work][0], 10)


def _seconds_until_bound(team, deployments):
    """Each model's quota and nodes hold just half of the pods, so one that is sent wrong is stranded."""
    counts = (f"gpu-{model}={_REPLICAS // 2}" for model in _MODELS)
    kubectl("apply", "-f", "-", stdin=nvdp("quota", "-n", namespace(team), "--assign", *counts).stdout)
    eventually(lambda: refusal(next(iter(deployments.values())), team), "", 60)
    pods = f"namespaces/{team}/pods"
    began = time.perf_counter()
    for name, limits in deployments.items():
        count = _REPLICAS // len(deployments)
        create_workload(
            "Deployment", name, count, limits, team, terminationGracePeriodSeconds=0, hostNetwork=False
        )

    def is_all_bound():
        used = ask(f"namespaces/{team}/resourcequotas/gpus")["status"]["used"]["requests.nvidia.com/gpu"]
        return used == "1k" and not ask(f"{pods}?fieldSelector=spec.nodeName%3D&limit=1")["items"]

    eventually(is_all_bound, True, 600)
    seconds = time.perf_counter() - began
    bound = Counter(pod["spec"]["nodeName"].partition("-")[0] for pod in ask(pods)["items"])
    assert bound == dict.fromkeys(_MODELS, _REPLICAS // 2)
    kubectl("delete", "-n", team, "deployments,replicasets", "--all")
    ask(pods, method="DELETE")
    return seconds


def deployment(_):
    nodes = [node_objects.node_object(f"{model}-{n}", model, 10) for model in _MODELS for n in range(50)]
    by_hand = {model: {"gpu": 1, f"gpu-{model}": 1} for model in _MODELS}
    with node_objects.ready(nodes):
        with installed(only_policies("aliases", "closedQuotas") | _ALIASES):
            written = _seconds_until_bound("by-hand", by_hand)
        with installed(with_controller("aliases", "closedQuotas") | _ALIASES):
            assigned = _seconds_until_bound("assigned", {"web": {"gpu": 1}})
    yield row(f"{_REPLICAS:,} pods are bound, against aliases written by hand (s)", assigned, written, 1.2)
