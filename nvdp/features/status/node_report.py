"""This module turns the daemon's view into what it publishes: the annotation and the two Node conditions.

A change in the report costs a write to the API server. So the report leaves out whatever changes while all
is well, above all which pods hold a GPU that is on offer.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from nvdp import __version__
from nvdp.config.settings import Flags
from nvdp.features.status.broken_gpus import Breakage, breakages
from nvdp.features.status.node_events import FAULT
from nvdp.features.status.report import ApplicationXid, Condition, NodeReport, PodNotice
from nvdp.kube.bound_pods import is_held_by
from nvdp.kube.objects import Pod
from nvdp.kube.published import (
    CONFIG_CONDITION,
    HEALTHY_CONDITION,
    VERSION,
    BrokenCard,
    NodeStatus,
    OverShare,
    PublishedConfig,
    PublishedDevices,
    PublishedResource,
    PublishedWarning,
    WithheldDevice,
    summary,
)
from nvdp.model import Claim, Gpu, Offer, Plan, Resource, Sharing, State, uuid_of
from nvdp.reporting.status_document import faults_of_checks, index_of, warnings_of
from nvdp.reporting.view import View
from nvdp.support.errors import one_line

_MOST_MESSAGE_BYTES = 400
_MOST_FAULT_BYTES = 160
_MOST_CONDITION_BYTES = 1024
_MOST_PROBLEMS = 5
_MOST_PODS = 10
# Publishing that the API server was unavailable would only add writes while it is in trouble.
_UNPUBLISHED_CODES = frozenset({"ApiUnavailable"})
# The annotation is cut from the end, so what matters most comes first.
_STATES_BY_URGENCY = (State.UNHEALTHY, State.UNAVAILABLE, State.WAITING, State.CORDONED, State.LEFT_OUT)


def report_of(
    view: View, boot_id: str, flags: Flags | None = None, pods: Sequence[Pod] | None = None
) -> NodeReport:
    """`pods` are the node's, where they are known."""
    plan = view.plan or Plan()
    flags = flags or Flags()
    broken = list(breakages(plan.node, view))
    config = view.config
    status = NodeStatus(
        version=VERSION,
        nvdp=__version__,
        boot_id=boot_id,
        config=PublishedConfig(
            hash=config.hash,
            key=config.key and _text(config.key),
            problems=tuple(map(_text, config.problems[:_MOST_PROBLEMS])),
        ),
        resources={
            name: _resource(resource, plan) for name, resource in plan.resources.items() if resource.capacity
        },
        withheld=_withheld(plan, view),
        warnings=_warnings(view),
        mig={str(gpu.index): _layout(gpu) for gpu in plan.node.gpus if gpu.mig},
        models=dict(Counter(_text(gpu.product) for gpu in plan.node.gpus)),
        released=view.released_until is not None,
        failing=_failing(plan, view),
        devices=_devices(plan),
        default_alias=flags.default_alias,
        mixed_aliases=str(flags.mixed_aliases or "").lower(),
        broken=_broken_cards(broken),
        on_broken={uid: each.card for each in broken for uid in _uids(each.claims, pods)},
        over_share=tuple(
            OverShare(each.pod_uid, each.container, each.gpu_index, each.share_mib)
            for each in view.use.over_share
        ),
    )
    present = frozenset(name for unit in plan.node.units() for name in (unit.uuid, unit.index))
    present |= {gpu.pci for gpu in plan.node.gpus if gpu.pci}
    return NodeReport(
        status=status,
        conditions=(_health_condition(status, view), _config_condition(status, view)),
        notices=(*_fault_notices(plan, view), *_mps_notices(plan), *_use_notices(view)),
        application_xids=tuple(_application_xids(plan, view)),
        present=present if view.plan else None,
    )


def _text(text: str, most_bytes: int = _MOST_MESSAGE_BYTES) -> str:
    """Text from a config, an operator or the driver, as one line of bounded length."""
    encoded = one_line(text[: most_bytes + 1]).encode()
    if len(encoded) <= most_bytes:
        return encoded.decode()
    return encoded[: most_bytes - 3].decode(errors="ignore") + "..."


def _resource(resource: Resource, plan: Plan) -> PublishedResource:
    cards = {offer.unit.parent for offer in resource.offers if offer.unit.gpu}
    return PublishedResource(
        capacity=resource.capacity,
        healthy=resource.healthy,
        cards=len(cards),
        base=resource.base,
        carriers=tuple(index_of(offer.unit) for offer in plan.offers if offer.unit.uuid in resource.carriers),
    )


def _devices(plan: Plan) -> tuple[PublishedDevices, ...]:
    named = [(offer, gpu) for offer in plan.offers if offer.resource and (gpu := offer.unit.gpu)]
    cut_cards = Counter({gpu.uuid: gpu.product for offer, gpu in named if offer.unit.slice}.values())
    kinds: dict[PublishedDevices, list[Offer]] = {}
    for offer, gpu in named:
        kind = PublishedDevices(
            resource=offer.resource or "",
            product=_text(gpu.product),
            count=0,
            profile=offer.unit.profile or None,
            memory_mib=offer.unit.memory_mib,
            replicas=offer.replicas,
            mps=offer.sharing is Sharing.MPS,
            compute=gpu.compute,
            mig_capable=gpu.mig is not None,
            cut_cards=cut_cards[gpu.product] if offer.unit.slice else None,
            reserved_mib=gpu.reserved_mib,
            card_mib=gpu.memory_mib if offer.unit.slice else None,
        )
        kinds.setdefault(kind, []).append(offer)
    return tuple(
        replace(kind, count=len(offers), numa=tuple(sorted({n for offer in offers for n in offer.unit.numa})))
        for kind, offers in kinds.items()
    )


def _broken_cards(broken: list[Breakage]) -> tuple[BrokenCard, ...]:
    """A card is described by one of its faulty devices, and by one that a pod holds if there is any."""
    described = {each.card: each for each in sorted(broken, key=lambda each: bool(each.claims))}
    return tuple(
        BrokenCard(
            index=card,
            causes=tuple(dict.fromkeys(cause.kind.value for cause in each.causes)),
            message=_text(
                f"{each.device} has a fault: {', '.join(map(str, each.causes))}", _MOST_FAULT_BYTES
            ),
        )
        for card, each in sorted(described.items())
    )


def _uids(claims: Sequence[Claim], pods: Sequence[Pod] | None) -> list[str]:
    """Never a name, which a StatefulSet's next pod would have too. The kubelet's records outlive pods."""
    if pods is None:
        return sorted({claim.pod_uid for claim in claims if claim.pod_uid})
    holding = (pod for pod in pods if any(is_held_by(claim, pod) for claim in claims))
    return sorted(pod.metadata.uid for pod in holding if not pod.has_ended)


def _fault(offer: Offer, view: View) -> str | None:
    """Also of a GPU that is withheld for another reason, since pods may still run on that."""
    if offer.state is State.UNHEALTHY:
        return offer.reason.message
    fault = view.faults.get(offer.unit.uuid) or view.faults.get(offer.unit.parent)
    return None if fault is None else str(fault)


def _withheld(plan: Plan, view: View) -> tuple[WithheldDevice, ...]:
    devices = [_withheld_offer(offer, view) for offer in plan.offers if offer.state is not State.OFFERED]
    for index, problem in plan.node.skipped.items():
        state = State.UNHEALTHY if index in plan.node.unreadable else State.LEFT_OUT
        devices.append(WithheldDevice(index, state.value, plan.skipped[index].code, _text(problem)))
    return tuple(sorted(devices, key=lambda device: _STATES_BY_URGENCY.index(State(device.state))))


def _withheld_offer(offer: Offer, view: View) -> WithheldDevice:
    unit = offer.unit
    awaited = (offer.blockers or offer.holders) if offer.state is State.WAITING else ()
    return WithheldDevice(
        index=index_of(unit),
        state=offer.state.value,
        code=offer.reason.code,
        message=_text(offer.reason.message),
        uuid=unit.uuid,
        resource=offer.resource,
        waits_for=_pods(awaited),
        pods=_pods(offer.holders if _fault(offer, view) else ()),
    )


def _pods(claims: Iterable[Claim]) -> tuple[str, ...]:
    return tuple(sorted({claim.holder for claim in claims if claim.listed})[:_MOST_PODS])


def _failing(plan: Plan, view: View) -> tuple[WithheldDevice, ...]:
    """As with any fault, a GPU that the config leaves out does not count."""
    gpus = (offer.unit.gpu for offer in plan.offers if offer.state is not State.LEFT_OUT)
    indices = {gpu.uuid: str(gpu.index) for gpu in gpus if gpu}
    return tuple(
        WithheldDevice(index, State.UNHEALTHY.value, failed.reason.code, failed.problem, failed.uuid or None)
        for failed in faults_of_checks(view)
        if (index := indices.get(failed.uuid) if failed.uuid else failed.pci)
    )


def _warnings(view: View) -> tuple[PublishedWarning, ...]:
    # The daemon's own come first, since the annotation is cut from the end.
    reasons = sorted(warnings_of(view), key=lambda reason: reason not in view.warnings)
    # That the default alias gives way is no warning on the node, but `explain` and `quota` must say it.
    unoffered = view.plan.unoffered_aliases if view.plan else ()
    reasons += [
        each for each in unoffered if each.facts["cause"] in ("mixed", "overlap") and each not in reasons
    ]
    return tuple(
        PublishedWarning(
            reason.code,
            _text(reason.message),
            alias=reason.facts.get("alias"),
            cause=reason.facts.get("cause", "") if "alias" in reason.facts else "",
        )
        for reason in reasons
        if reason.code not in _UNPUBLISHED_CODES
    )


def _layout(gpu: Gpu) -> str:
    profiles = Counter(part.profile for part in gpu.slices)
    return _text(" + ".join(f"{count} x {name}" for name, count in sorted(profiles.items())) or "no slices")


def _holders(claims: Iterable[Claim]) -> list[str]:
    return sorted({claim.pod_uid or claim.holder for claim in claims if claim.pod_uid or claim.listed})


def _fault_notices(plan: Plan, view: View) -> Iterator[PodNotice]:
    for offer in plan.offers:
        if fault := _fault(offer, view):
            message = _text(f"{offer.unit}, which this pod uses, has a fault: {fault}")
            yield from (PodNotice(pod, FAULT, message, offer.unit.uuid) for pod in _holders(offer.holders))


def _mps_notices(plan: Plan) -> Iterator[PodNotice]:
    """These pods hang or fail, though their GPU has no fault."""
    for offer in plan.offers:
        if offer.reason.code in ("MpsClientWaits", "MpsServerFault"):
            message = _text(f"{offer.unit}, which this pod uses: {offer.reason}")
            yield from (PodNotice(pod, offer.reason.code, message) for pod in _holders(offer.holders))


def _use_notices(view: View) -> Iterator[PodNotice]:
    for warning in view.use.pod_warnings:
        yield PodNotice(warning.pod_uid, warning.reason.code, _text(warning.reason.message))


def _application_xids(plan: Plan, view: View) -> Iterator[ApplicationXid]:
    """An XID that names no slice may be of any pod on the card."""
    for (uuid, xid), times in view.application_xids.items():
        notices = []
        for unit in plan.node.units():
            if uuid in (unit.uuid, unit.parent):
                message = _text(
                    f"a program on {unit}, which this pod uses, has caused XID {xid}. That is an error of "
                    "the program, such as a bad memory access, and the GPU stays in service"
                )
                claims = (claim for claim in view.holders.claims if uuid_of(claim.device_id) == unit.uuid)
                notices += [PodNotice(pod, "GpuApplicationError", message) for pod in _holders(claims)]
        yield ApplicationXid(uuid, xid, times, tuple(notices))


def _in_state(status: NodeStatus, state: State) -> list[WithheldDevice]:
    return [device for device in status.withheld if device.state == state]


def _condition(kind: str, verdict: str, reason: str, parts: Iterable[str]) -> Condition:
    return Condition(kind, verdict, reason, _text("; ".join(parts), _MOST_CONDITION_BYTES))


def _health_condition(status: NodeStatus, view: View) -> Condition:
    faults = summary(status.faults())
    cordons = summary(_in_state(status, State.CORDONED))
    if faults:
        return _condition(HEALTHY_CONDITION, "False", "GpuFault", faults + cordons)
    if view.released_until is not None:
        message = "nvdp has released the driver, and does not watch health meanwhile"
        return _condition(HEALTHY_CONDITION, "Unknown", "DriverReleased", [message, *cordons])
    if view.driver_problem:
        return _condition(HEALTHY_CONDITION, "False", "DriverUnavailable", [view.driver_problem])
    if view.plan is None:
        return _condition(HEALTHY_CONDITION, "Unknown", "Starting", [view.why_not_ready() or ""])
    if not view.plan.node.gpus:
        return _condition(HEALTHY_CONDITION, "Unknown", "NoGpus", ["the driver shows no GPU"])
    return _condition(HEALTHY_CONDITION, "True", "NoFault", ["no GPU has a fault", *cordons])


def _config_condition(status: NodeStatus, view: View) -> Condition:
    config = status.config
    if config.problems:
        return _condition(CONFIG_CONDITION, "False", "ConfigRejected", config.problems)
    if view.plan is None:
        return _condition(CONFIG_CONDITION, "Unknown", "Starting", [view.why_not_ready() or ""])
    in_force = f"config {config.hash} is in force" + (f" (key {config.key})" if config.key else "")
    pending = summary(_in_state(status, State.WAITING) + _in_state(status, State.UNAVAILABLE))
    return _condition(CONFIG_CONDITION, "True", "GpusWaiting" if pending else "Applied", [in_force, *pending])
