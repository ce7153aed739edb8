"""Prometheus metrics, built from the view at each scrape, so that what is gone has no series."""

import platform
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from nvdp import __version__
from nvdp.model import Plan, State
from nvdp.reporting.calls import BUCKETS, Calls
from nvdp.reporting.view import View

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
Rows = Iterable[tuple[Sequence[object], float]]


def render(view: View, calls: Calls) -> bytes:
    class Snapshot(Collector):
        def collect(self) -> Iterable[Metric]:
            plan = view.plan or Plan()
            return [*_of_resources(plan, view), *_of_gpus(plan, view), *_of_daemon(view), *_of_calls(calls)]

    return generate_latest(Snapshot())


def _family(name: str, text: str, labels: str, rows: Rows) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"nvdp_{name}", text, labels=labels.split())
    for values, value in rows:
        family.add_metric(["" if each is None else str(each) for each in values], value)
    return family


def _of_resources(plan: Plan, view: View) -> Iterator[Metric]:
    resources = plan.resources.values()
    held = {claim for offer in plan.offers for claim in offer.holders} | set(plan.old_claims)
    devices = {(c.resource, c.holder.partition("/")[0], c.device_id) for c in held if c.listed}
    allocated = Counter((resource, namespace) for resource, namespace, _ in devices)
    rows = (([r.name], r.capacity) for r in resources)
    yield _family("resource_capacity", "Devices that the config gives this resource.", "resource", rows)
    rows = (([r.name], r.healthy) for r in resources)
    yield _family(
        "resource_healthy", "Devices that the kubelet may hand out, held or free.", "resource", rows
    )
    yield _family(
        "resource_allocated", "Devices that pods hold.", "resource namespace", sorted(allocated.items())
    )
    rows = (([r.name], r.name in view.registered) for r in resources)
    yield _family("resource_registered", "1 while the kubelet watches this resource.", "resource", rows)


def _of_gpus(plan: Plan, view: View) -> Iterator[Metric]:
    # UUID is spelt as dcgm-exporter spells it, and is the physical GPU's there too.
    offers = [((o.unit.parent, o.unit.uuid), o) for o in plan.offers if o.unit.gpu]
    key = "UUID device"
    info = [((*ids, o.unit.index, o.unit.product, o.resource, o.sharing, o.state), 1) for ids, o in offers]
    yield _family("gpu_info", "Each GPU or MIG slice.", f"{key} index product resource sharing state", info)
    reasons = [
        (ids, o.reason if o.state is State.UNHEALTHY else view.faults.get(o.unit.uuid)) for ids, o in offers
    ]
    health = [((*ids, reason), not reason) for ids, reason in reasons]
    yield _family("gpu_healthy", "0 while a fault withdraws it.", f"{key} reason", health)
    watched = [([gpu.uuid], gpu.uuid not in view.unmonitored) for gpu in plan.node.gpus]
    yield _family("gpu_monitored", "0 if the driver sends no XID events for it.", "UUID", watched)
    silent = [([index], 1) for index, why in plan.node.skipped.items() if "answer" in why]
    yield _family("gpu_unreadable", "A GPU that has never answered, so has no known UUID.", "index", silent)
    waiting = [((*ids, o.resource), o.state is State.WAITING) for ids, o in offers if o.resource]
    yield _family("gpu_waiting", "1 while it waits for a hand-over.", f"{key} resource", waiting)
    holders = Counter(
        (*ids, claim.resource, *claim.holder.split("/", 1), claim.container)
        for ids, offer in offers
        for claim in offer.holders
        if claim.listed
    )
    labels = f"{key} resource namespace pod container"
    yield _family(
        "gpu_holder", "Devices of this GPU or slice that a container holds.", labels, holders.items()
    )
    yield _family(
        "gpu_xid_errors_total", "XID events, harmless ones too.", "UUID xid", view.xid_counts.items()
    )
    resets = [([gpu.uuid], gpu in plan.resets_needed) for gpu in plan.node.gpus if gpu.mig is not None]
    yield _family("gpu_reset_required", "1 while a MIG mode change waits for a reset.", "UUID", resets)


def _of_daemon(view: View) -> Iterator[Metric]:
    config = view.config
    build = [([__version__, platform.python_version()], 1)]
    yield _family("build_info", "The running version.", "version python", build)
    yield _family(
        "driver_up", "1 while NVML answers.", "", [([], view.plan is not None and not view.driver_problem)]
    )
    yield _family("config_info", "The config in force.", "hash key", [([config.hash, config.key], 1)])
    yield _family("config_stale", "1 if the file on disk is not in force.", "", [([], bool(config.problems))])
    reloads = [(["applied"], config.applied), (["rejected"], config.rejected)]
    yield _family("config_reloads_total", "Readings of a changed config.", "result", reloads)


def _of_calls(calls: Calls) -> Iterator[Metric]:
    tallies = calls.tallies()
    counts = [((*key, code), count) for key, tally in tallies.items() for code, count in tally.codes.items()]
    yield _family("grpc_calls_total", "Calls from the kubelet.", "resource method code", counts)
    name, text = "nvdp_grpc_call_duration_seconds", "Time spent in answering the kubelet."
    histogram = HistogramMetricFamily(name, text, labels=["resource", "method"])
    for key, tally in tallies.items():
        bounds = (*map(str, BUCKETS), "+Inf")
        histogram.add_metric(key, list(zip(bounds, accumulate(tally.buckets), strict=True)), tally.seconds)
    yield histogram
