"""This module gives the daemon's Prometheus metrics.

They are built from the view at each scrape, so that a pod or a resource that is gone has no series.
Aliases have series of their own, so that no sum over resources counts a GPU twice.
"""

import platform
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from nvdp import __version__
from nvdp.fleet.top.node_use import ContainerUse, DeviceUse, NodeUse
from nvdp.model import Claim, Gpu, Offer, Plan, State, Unit, uuid_of
from nvdp.planning.faults.fault import faults_of
from nvdp.reporting.calls import BUCKETS, Calls
from nvdp.reporting.status_document import warnings_of
from nvdp.reporting.view import View

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
Samples = Iterable[tuple[Sequence[object], float]]  # the values of the labels, and the value

_FENCE_OUTCOMES = ("drained", "timeout", "unreachable")


def render(view: View, calls: Calls) -> bytes:
    plan = view.plan or Plan()

    class Snapshot(Collector):
        def collect(self) -> Iterator[Metric]:
            yield from _resource_metrics(plan, view)
            yield from _alias_metrics(plan)
            yield from _offer_metrics(plan, view)
            yield from _gpu_metrics(plan, view)
            yield from _device_use_metrics(plan, view.use.measured)
            yield from _container_use_metrics(view.use.measured)
            yield from _daemon_metrics(view)
            yield from _api_metrics(view)
            yield from _call_metrics(calls)

    return generate_latest(Snapshot())


def _family(name: str, description: str, labels: str, samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"nvdp_{name}", description, labels=labels.split())
    for label_values, value in samples:
        family.add_metric(["" if label is None else str(label) for label in label_values], value)
    return family


def _namespace(claim: Claim) -> str:
    return claim.holder.partition("/")[0]


def _resource_metrics(plan: Plan, view: View) -> Iterator[Metric]:
    real = [resource for resource in plan.resources.values() if not resource.base]
    claims = {claim for offer in plan.offers for claim in offer.holders} | set(plan.old_claims)
    held = {claim.key: claim for claim in claims - set(plan.token_claims) if claim.listed}
    allocated = Counter((claim.resource, _namespace(claim)) for claim in held.values())
    yield _family(
        "resource_capacity",
        "Devices that the config gives this resource.",
        "resource",
        (([resource.name], resource.capacity) for resource in real),
    )
    yield _family(
        "resource_healthy",
        "Devices that the kubelet may hand out, held or free.",
        "resource",
        (([resource.name], resource.healthy) for resource in real),
    )
    yield _family(
        "resource_allocated", "Devices that pods hold.", "resource namespace", sorted(allocated.items())
    )
    yield _family(
        "resource_registered",
        "1 while the kubelet watches this resource or alias.",
        "resource",
        (([name], name in view.registered) for name in plan.resources),
    )


def _alias_metrics(plan: Plan) -> Iterator[Metric]:
    aliases = [resource for resource in plan.resources.values() if resource.base]
    offered = {(reason.facts["alias"], reason.facts["base"]): False for reason in plan.unoffered_aliases}
    offered |= {(alias.name, alias.base): alias.capacity > 0 for alias in aliases}
    allocated = Counter(
        (claim.resource, plan.resources[claim.resource].base or claim.base, _namespace(claim))
        for claim in plan.token_claims
        if claim.listed
    )
    yield _family(
        "alias_capacity",
        "Tokens of this alias: one for each device of its base that it fits.",
        "alias base",
        (([alias.name, alias.base], alias.capacity) for alias in aliases),
    )
    yield _family(
        "alias_healthy",
        "Tokens that the kubelet may hand out, held or free.",
        "alias base",
        (([alias.name, alias.base], alias.healthy) for alias in aliases),
    )
    yield _family("alias_allocated", "Tokens that pods hold.", "alias base namespace", allocated.items())
    taken = {
        (alias.name, alias.base): sum(uuid_of(claim.device_id) in alias.carriers for claim in plan.taken)
        for alias in aliases
        if alias.carriers
    }
    yield _family(
        "alias_taken", "Devices of a partial alias that pods hold without it.", "alias base", taken.items()
    )
    yield _family("alias_offered", "0 if this node does not offer the alias.", "alias base", offered.items())


def _offer_metrics(plan: Plan, view: View) -> Iterator[Metric]:
    def ids(offer: Offer) -> tuple[str, str]:
        # UUID is spelt as dcgm-exporter spells it, and is the physical GPU's there too.
        return offer.unit.parent, offer.unit.uuid

    def fault(offer: Offer) -> str:
        return str(offer.reason if offer.state is State.UNHEALTHY else view.faults.get(offer.unit.uuid, ""))

    offers = [offer for offer in plan.offers if offer.unit.gpu]
    holders = Counter(
        (*ids(offer), claim.resource, *claim.holder.split("/", 1), claim.container)
        for offer in offers
        for claim in offer.holders
        if claim.listed
    )
    yield _family(
        "gpu_info",
        "Each GPU or MIG slice.",
        "UUID device index product resource sharing state",
        (
            (
                [
                    *ids(offer),
                    offer.unit.index,
                    offer.unit.product,
                    offer.resource,
                    offer.sharing,
                    offer.state,
                ],
                1,
            )
            for offer in offers
        ),
    )
    yield _family(
        "gpu_healthy",
        "0 while a fault withdraws it.",
        "UUID device reason",
        (([*ids(offer), fault(offer)], not fault(offer)) for offer in offers),
    )
    yield _family(
        "gpu_waiting",
        "1 while it waits for a hand-over.",
        "UUID device resource",
        (([*ids(offer), offer.resource], offer.state is State.WAITING) for offer in offers if offer.resource),
    )
    yield _family(
        "gpu_holder",
        "Devices of this GPU or slice that a container holds.",
        "UUID device resource namespace pod container",
        holders.items(),
    )


def _gpu_metrics(plan: Plan, view: View) -> Iterator[Metric]:
    def needs_reset(gpu: Gpu) -> bool:
        return any(fault.needs_reset for fault in faults_of(Unit.whole(gpu), view.faults))

    gpus = plan.node.gpus
    yield _family(
        "gpu_monitored",
        "0 if the driver sends no XID events for it.",
        "UUID",
        (([gpu.uuid], gpu.uuid not in view.unmonitored) for gpu in gpus),
    )
    yield _family(
        "gpu_cordoned",
        "1 while an operator keeps it out of service.",
        "UUID",
        (([gpu.uuid], gpu.uuid in plan.cordons) for gpu in gpus),
    )
    yield _family(
        "gpu_unreadable",
        "A GPU that has never answered, so has no known UUID.",
        "index",
        (([index], 1) for index in plan.node.unreadable),
    )
    yield _family(
        "gpu_check_failed",
        "A check for a fault without an XID that this GPU fails.",
        "check UUID pci",
        (([failed.check, failed.uuid, failed.pci], 1) for failed in view.failed_checks),
    )
    yield _family(
        "gpu_xid_errors_total", "XID events, harmless ones too.", "UUID xid", view.xid_counts.items()
    )
    yield _family(
        "gpu_reset_required",
        "1 while the driver asks for a reset, or a MIG mode change waits for one.",
        "UUID",
        (([gpu.uuid], gpu in plan.resets_needed or needs_reset(gpu)) for gpu in gpus),
    )


def _device_use_metrics(plan: Plan, use: NodeUse) -> Iterator[Metric]:
    def family(name: str, description: str, value: Callable[[DeviceUse], float | None]) -> Metric:
        values = (([device.gpu, uuid, device.model], value(device)) for uuid, device in use.devices.items())
        return _family(f"gpu_{name}", description, "UUID device model", _known(values))

    named = {offer.unit.uuid for offer in plan.offers if offer.resource}
    yield _family(
        "gpu_cards",
        "1 for a GPU that has a resource's name, and for such a slice its part of the card.",
        "UUID device model",
        (([d.gpu, uuid, d.model], d.cards) for uuid, d in use.devices.items() if uuid in named),
    )
    yield family(
        "utilization_ratio", "The part of the time that it was at work.", lambda d: d.utilization_ratio
    )
    yield family(
        "memory_used_bytes", "Memory in use, without the driver's reserve.", lambda d: d.memory_used_bytes
    )
    yield family("memory_total_bytes", "The card's memory.", lambda d: d.memory_total_bytes)
    yield family("power_watts", "The power that the card draws.", lambda d: d.power_watts)
    yield family("temperature_celsius", "The temperature of the chip.", lambda d: d.celsius)
    yield _family(
        "gpu_throttled",
        "1 while this cause slows the card down.",
        "UUID device model cause",
        (
            ([device.gpu, uuid, device.model, cause], is_on)
            for uuid, device in use.devices.items()
            for cause, is_on in device.throttles.items()
        ),
    )


def _container_use_metrics(use: NodeUse) -> Iterator[Metric]:
    def family(name: str, description: str, value: Callable[[ContainerUse], float | None]) -> Metric:
        # For a moment, a pod and the one that replaces it under the same name may both be there.
        values = {
            (c.namespace, c.pod, c.container, device.gpu, c.device, device.model): value(c)
            for c in use.containers
            if (device := use.devices[c.device])
        }
        labels = "namespace pod container UUID device model"
        return _family(f"container_gpu_{name}", description, labels, _known(values.items()))

    yield family("held_cards", "The part of a card that it holds.", lambda c: c.held_cards or None)
    yield family("memory_used_bytes", "The memory that its processes use.", lambda c: c.memory_used_bytes)
    yield family("memory_share_bytes", "The memory that it was given.", lambda c: c.memory_share_bytes)
    yield family(
        "utilization_ratio",
        "The part of the time that it kept the device at work.",
        lambda c: c.utilization_ratio,
    )
    yield family("idle_seconds", "For how long it has done no work.", lambda c: c.idle_seconds)
    yield family("over_share", "1 while it uses more than its share of one size.", lambda c: c.over_share)
    yield family("unclaimed", "1 while it is on a GPU that it was not given.", lambda c: c.unclaimed or None)


def _known(samples: Iterable[tuple[Sequence[object], float | None]]) -> Samples:
    """What cannot be known has no series."""
    return ((labels, value) for labels, value in samples if value is not None)


def _daemon_metrics(view: View) -> Iterator[Metric]:
    config = view.config
    driver_up = view.plan is not None and not view.driver_problem
    released = view.released_until is not None
    build = [([__version__, platform.python_version()], 1)]
    reloads = [(["applied"], config.applied), (["rejected"], config.rejected)]
    warnings = Counter((warning.code,) for warning in warnings_of(view))
    yield _family("build_info", "The running version.", "version python", build)
    yield _family("driver_up", "1 while NVML answers.", "", [([], driver_up)])
    yield _family("driver_released", "1 while `nvdp release` keeps the driver closed.", "", [([], released)])
    yield _family("config_info", "The config in force.", "hash key", [([config.hash, config.key], 1)])
    yield _family("config_stale", "1 if the file on disk is not in force.", "", [([], bool(config.problems))])
    yield _family("config_reloads_total", "Readings of a changed config.", "result", reloads)
    yield _family("warning", "Warnings that `nvdp status` shows now.", "code", warnings.items())


def _api_metrics(view: View) -> Iterator[Metric]:
    fence = view.fence
    closed: dict[tuple[str], bool] = {}
    outcomes: dict[tuple[str], int] = {}
    if fence:
        names = sorted(fence.closed.union(view.plan.resources if view.plan else ()))
        closed = {(name,): name in fence.closed for name in names}
        # A counter that first appears at 1 shows no increase, so each outcome starts at 0.
        outcomes = {(outcome,): fence.outcomes.get(outcome, 0) for outcome in _FENCE_OUTCOMES}
    yield _family("fence_closed", "1 while the fence holds this name at 0.", "resource", closed.items())
    yield _family("fences_total", "Fences that have ended.", "outcome", outcomes.items())
    yield _family(
        "api_errors_total",
        "Calls to the API server that failed.",
        "code",
        (([code], count) for code, count in view.api_errors.items()),
    )


def _call_metrics(calls: Calls) -> Iterator[Metric]:
    tallies = calls.tallies()
    counts = [((*key, code), count) for key, tally in tallies.items() for code, count in tally.codes.items()]
    yield _family("grpc_calls_total", "Calls from the kubelet.", "resource method code", counts)
    histogram = HistogramMetricFamily(
        "nvdp_grpc_call_duration_seconds",
        "Time spent in answering the kubelet.",
        labels=["resource", "method"],
    )
    bounds = (*map(str, BUCKETS), "+Inf")
    for key, tally in tallies.items():
        histogram.add_metric(key, list(zip(bounds, accumulate(tally.buckets), strict=True)), tally.seconds)
    yield histogram
