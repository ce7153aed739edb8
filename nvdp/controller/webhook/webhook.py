"""This module connects the webhook's decisions to the watches, the HTTPS server and the API server."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from prometheus_client import Counter, Gauge, Histogram

from nvdp.controller.controller_options import ControllerOptions
from nvdp.controller.parts import ControllerParts
from nvdp.controller.web import Servers
from nvdp.controller.webhook import review, second_try
from nvdp.controller.webhook.cluster_state import ClusterState
from nvdp.controller.webhook.registration import Registration
from nvdp.controller.webhook.review import Answer, ReviewRequest
from nvdp.controller.webhook.second_try import Line, Move, Wait
from nvdp.fleet.census.resource_names import POLICY_LABEL, ResourceNames
from nvdp.kube import objects
from nvdp.kube.client.api import CONTROLLERS, NODES, PODS, QUOTAS, ApiObject, Kind
from nvdp.kube.client.events import Target
from nvdp.kube.objects import Metadata, Object, Pod
from nvdp.kube.purpose import Purpose
from nvdp.support.errors import InputError

log = logging.getLogger(__name__)

_NAMESPACES = Kind("Namespace", "namespaces", Object, namespaced=False)
_LIMIT_RANGES = Kind("LimitRange", "limitranges", objects.LimitRange)
_CLAIMS = Kind("PersistentVolumeClaim", "persistentvolumeclaims", objects.VolumeClaim)
_VOLUMES = Kind("PersistentVolume", "persistentvolumes", objects.PersistentVolume, namespaced=False)
_LAG_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.2)  # the pauses for a Job or a volume that was made just before
_ROUND_SECONDS = 2.0
_MOST_DELETIONS = 10  # in a round
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2)


class Webhook:
    def __init__(
        self, parts: ControllerParts, servers: Servers, metadata_of: Callable[[str], ApiObject]
    ) -> None:
        options, watches = parts.options, parts.watches
        assert options.webhook_service
        self._parts = parts
        self._state = state = ClusterState(_names(options))
        self._waits: dict[Line, Wait] = {}
        self._deleter = parts.client.api(
            Purpose("give a waiting pod a second try", "controller.enabled=true")
        )
        watches.follow(NODES, state.put_node)
        watches.follow(PODS, state.put_pod)
        watches.follow(QUOTAS, state.put_quota)
        watches.follow(CONTROLLERS["Job"], state.put_job)
        watches.follow(_NAMESPACES, state.put_namespace)
        watches.follow(_LIMIT_RANGES, state.put_limit_range)
        watches.follow(_CLAIMS, state.put_claim)
        watches.follow(_VOLUMES, state.put_volume)
        self._add_metrics()
        servers.serve_webhook(options.webhook_port, self.answer)
        self._registration = Registration(
            parts.client.api(Purpose("register the webhook", "controller.enabled=true")),
            parts.workers,
            parts.namespace,
            options.webhook_service,
            partial(metadata_of, options.webhook_service),
            servers.use_certificate,
            self._closed_namespaces,
        )
        state.on_closed_change = self._registration.wake
        parts.workers.side_job("second-try", self._try_again)

    def why_not_ready(self) -> str | None:
        return None if self._registration.is_registered else "waiting to register the webhook's certificate"

    async def answer(self, body: bytes) -> bytes:
        """Raises ValueError for a malformed request. After any other failure the pod passes unchanged."""
        with self._seconds.time():
            request, pod = review.read(body)
            try:
                answer = await self._answer(request, pod) if pod else Answer()
                outcome = answer.outcome
            except Exception:
                log.exception(
                    "cannot judge a pod of the namespace %s, which passes unchanged", request.namespace
                )
                answer, outcome = Answer(), "failed"
            self._reviews.labels(outcome).inc()
            return review.encode(request, answer)

    async def _answer(self, request: ReviewRequest, pod: Pod) -> Answer:
        parts = self._parts
        if parts.watches.unread():
            return Answer()
        for seconds in _LAG_SECONDS if pod.spec.requests() else ():
            if self._state.lags_behind(pod):
                await asyncio.sleep(seconds)
        with parts.watches.lock:
            answer = review.answer(request, pod, self._state, parts.namespace, parts.workers.clock())
            # A pod may list any name, and each would be a series.
            offered = list(filter(self._state.ledger.supply.offers, answer.models))
        for model in () if request.dry_run else offered:
            self._given.labels(model).inc()
        return answer

    def _closed_namespaces(self) -> list[str] | None:
        with self._parts.watches.lock:
            return (
                None if QUOTAS.plural in self._parts.watches.unread() else list(self._state.closed_namespaces)
            )

    def _try_again(self, now: float) -> float:
        """Every replica keeps the times, so that a new leader need not start again."""
        parts, state = self._parts, self._state
        with parts.watches.lock:
            second_try.forget(state, now)
            waiting = list(state.waiting.values()) if parts.watches.is_current else []
        most = _MOST_DELETIONS if parts.election.is_leader else 0
        waits = {}
        moves: list[Move] = []
        for line, pods in second_try.lines(waiting).items():
            with parts.watches.lock:  # for one line at a time, since new pods wait for it
                wait = self._waits.get(line, Wait())
                waits[line], more = second_try.step(
                    state, pods, wait, most - len(moves), parts.workers.clock()
                )
            moves += more
        self._waits = waits
        with parts.watches.lock:
            second_try.release(state, moves)
        spent = parts.workers.clock() - now
        for move in moves:
            self._delete(move)
        return parts.workers.clock() + max(_ROUND_SECONDS, 4 * spent)

    def _delete(self, move: Move) -> None:
        """Only the very version that was judged, so never a pod that has been bound since."""
        metadata = move.pod.metadata
        if self._parts.election.is_leader and self._deleter.delete(PODS, metadata, if_unchanged=True):
            message = f"deleted the pod {metadata.name}, which waited for {move.old}; {move.new} is free"
            log.info("%s: %s", metadata.namespace, message)
            self._second_tries.inc()
            owner = metadata.controller
            assert owner
            of_owner = Target(owner.api_version, owner.kind, owner.name, owner.uid, metadata.namespace)
            for target in (Target.of(PODS, metadata), of_owner):
                self._parts.events.add(target, "GpuModelRetried", message, warning=False)

    def _add_metrics(self) -> None:
        registry = self._parts.metrics
        counter = partial(Counter, namespace="nvdp_controller", registry=registry)
        gauge = partial(Gauge, namespace="nvdp_controller", registry=registry)
        self._reviews = counter("reviews", "The webhook's answers.", ["outcome"])
        self._given = counter("models_given", "Pods that were given a model.", ["resource"])
        self._second_tries = counter("second_tries", "Waiting pods that were deleted, to get a free model.")
        about = "The time to answer a review."
        self._seconds = Histogram(
            "nvdp_controller_review_seconds", about, buckets=_BUCKETS, registry=registry
        )
        gauge("waiting_pods", "Pods that may get a second try.").set_function(
            lambda: len(self._state.waiting)
        )
        expiry = gauge("certificate_expiry_timestamp_seconds", "When the webhook's certificate expires.")
        expiry.set_function(
            lambda: served.expires.timestamp() if (served := self._registration.served) else 0
        )


def _names(options: ControllerOptions) -> ResourceNames:
    """The flags say what the chart's policies tell the commands."""
    names = ResourceNames()
    text = options.names or '{"version": 1, "defaultModelLabel": ""}'
    names.add_policy(Object(Metadata("--names", annotations={POLICY_LABEL: text})))
    if problems := names.doubts():
        raise InputError(f"--names: {problems[0].facts['problem']}; give the JSON that the chart renders")
    names.has_seen_policies = True
    names.adds_base, names.assigns, names.closes_quotas = (
        options.add_base,
        options.assign,
        options.closed_quotas,
    )
    return names
