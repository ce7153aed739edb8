"""This module elects the one replica that evicts and deletes, through a Lease.

No two clocks are compared. A replica takes over a Lease that it has itself seen unchanged for its whole
duration, and the holder stops acting well before that.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from math import inf

import msgspec

from nvdp.kube.client.api import Api, ApiFailure, ApiObject, Kind, NotFound
from nvdp.kube.objects import Object
from nvdp.support.pacing import Backoff
from nvdp.support.workers import NEVER, Workers

log = logging.getLogger(__name__)

_DURATION_SECONDS = 15
_ACTING_SECONDS = 10.0
_RENEW_SECONDS = 2.0


class _LeaseSpec(msgspec.Struct, frozen=True, rename="camel"):
    holder_identity: str = ""


class _Lease(Object, frozen=True):
    spec: _LeaseSpec = _LeaseSpec()


LEASES = Kind("Lease", "leases", _Lease, "coordination.k8s.io")


class Election:
    def __init__(
        self,
        api: Api,
        workers: Workers,
        identity: str,
        namespace: str,
        name: str,
        new: Callable[[], ApiObject],
    ) -> None:
        """`new` gives the metadata of a Lease that has to be created."""
        self._api = api
        self._clock = workers.clock
        self._identity = identity
        self._namespace = namespace
        self._name = name
        self._new = new
        self._seen = "", -inf  # the Lease's version, and since when
        self._leads_until = -inf
        self._is_resigning = False
        self._job = workers.side_job("lease", self._step, Backoff(0.5, _RENEW_SECONDS))

    @property
    def is_leader(self) -> bool:
        return self._clock() < self._leads_until and not self._is_resigning

    def resign(self) -> None:
        """Lets another replica take over at once."""
        was_leader, self._is_resigning = self.is_leader, True
        self._job.stop()
        self._job.has_ended.wait(1)
        if was_leader:
            with suppress(ApiFailure):
                self._write(self._seen[0], {"holderIdentity": ""})

    def _step(self, now: float) -> float:
        if self._is_resigning:
            return NEVER
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "renewTime": stamp,
        }
        try:
            written = self._take(spec, now)
        except ApiFailure as failure:
            if failure.answer.reason not in ("Conflict", "AlreadyExists"):
                raise
            written = None
        if written and not self.is_leader:
            log.info("this replica now holds the Lease %s/%s", self._namespace, self._name)
        if written:
            self._seen = written.metadata.resource_version, now
        self._leads_until = now + _ACTING_SECONDS if written else -inf
        return now + _RENEW_SECONDS

    def _take(self, spec: ApiObject, now: float) -> _Lease | None:
        try:
            lease = self._api.get(LEASES, self._namespace, self._name, expect=("NotFound",))
        except NotFound:
            body = {"metadata": self._new(), "spec": spec}
            return self._api.create(LEASES, self._namespace, body, expect=("AlreadyExists",))
        version = lease.metadata.resource_version
        if version != self._seen[0]:
            self._seen = version, self._clock()
        is_free = (
            lease.spec.holder_identity in ("", self._identity) or now >= self._seen[1] + _DURATION_SECONDS
        )
        return self._write(version, spec) if is_free else None

    def _write(self, version: str, spec: ApiObject) -> _Lease:
        patch = {"metadata": {"resourceVersion": version}, "spec": spec}
        return self._api.patch(LEASES, self._name, patch, namespace=self._namespace, expect=("Conflict",))
