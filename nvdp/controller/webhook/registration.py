"""This module keeps the webhook's Secret and its MutatingWebhookConfiguration up to date.

The chart renders neither a certificate nor a caBundle, so that it is the same each time and holds no secret.
Every replica runs this job. They agree, because each writes only over the version that it has read.
"""

import json
import logging
from base64 import b64encode
from collections.abc import Callable, Collection
from datetime import UTC, datetime

import msgspec

from nvdp.controller.webhook import certificates
from nvdp.controller.webhook.certificates import Certificate
from nvdp.kube.client.api import Api, ApiFailure, ApiObject, Kind, NotFound
from nvdp.kube.client.watch import Watch
from nvdp.kube.objects import Object
from nvdp.support.pacing import Backoff
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)

_VARIABLES_WEBHOOK = "variables.nvdp.local"
_CONDITION = "closed-namespaces"
_KEY = "v1-{}.pem"  # with the format's version
_TRUSTED_SECONDS = 20.0  # by then every API server has the new caBundle
_LOOK_SECONDS = 20.0
_LONGEST_CONDITION = 90_000  # the API server refuses an expression of 100,000 characters
_LOST_RACE = ("Conflict", "AlreadyExists")


class _Secret(Object, frozen=True):
    data: dict[str, bytes] = msgspec.field(default_factory=dict)


class _ClientConfig(msgspec.Struct, frozen=True, rename="camel"):
    ca_bundle: bytes = b""


class _Hook(msgspec.Struct, frozen=True, rename="camel"):
    name: str
    client_config: _ClientConfig = _ClientConfig()
    match_conditions: tuple[dict[str, str], ...] = ()


class _Configuration(Object, frozen=True):
    webhooks: tuple[_Hook, ...] = ()


SECRETS = Kind("Secret", "secrets", _Secret)
CONFIGURATIONS = Kind(
    "MutatingWebhookConfiguration",
    "mutatingwebhookconfigurations",
    _Configuration,
    "admissionregistration.k8s.io",
    namespaced=False,
)


class Registration:
    def __init__(
        self,
        api: Api,
        workers: Workers,
        namespace: str,
        name: str,
        new_metadata: Callable[[], ApiObject],
        serve: Callable[[bytes], None],
        closed_namespaces: Callable[[], Collection[str] | None],
    ) -> None:
        """`closed_namespaces` gives None until the quotas have been read."""
        self.is_registered = False
        self.served: Certificate | None = None
        self._api = api
        self._namespace = namespace
        self._name = name
        self._host = f"{name}.{namespace}.svc"
        self._new_metadata = new_metadata
        self._serve = serve
        self._closed_namespaces = closed_namespaces
        self._trusted_since: dict[Certificate, float] = {}
        self._job = workers.side_job("registration", self._step, Backoff(0.5, 5.0))
        own = f"metadata.name={name}"
        Watch(api, CONFIGURATIONS, lambda listed: self.wake(*listed), self.wake, fields=own).start(workers)

    def wake(self, *_: object) -> None:
        self._job.wake(skip_backoff=True)

    def _step(self, now: float) -> float:
        try:
            valid = self._store()
            long_trusted = (each for each, at in self._trusted_since.items() if now >= at + _TRUSTED_SECONDS)
            if (chosen := certificates.to_serve(valid, long_trusted)) != self.served:
                self._serve(chosen.whole)
                self.served = chosen
                log.info("serving a certificate that is valid until %s", chosen.expires.date())
            is_settled = self._register(b"".join(each.public for each in valid))
        except ApiFailure as failure:
            if failure.answer.reason not in _LOST_RACE:
                raise
            return now + 0.2
        self._trusted_since = {each: self._trusted_since.get(each, now) for each in valid}
        self.is_registered = True
        return now + (_LOOK_SECONDS if is_settled else 0.5)

    def _store(self) -> list[Certificate]:
        """A Secret that was deleted or spoilt gets back the certificates that are in use."""
        try:
            secret = self._api.get(SECRETS, self._namespace, self._name, expect=("NotFound",))
        except NotFound:
            secret = None
        stored = certificates.read(secret.data.values() if secret else (), self._host)
        valid = certificates.renewed(stored or list(self._trusted_since), self._host, datetime.now(UTC))
        if valid != stored:
            data = {_KEY.format(n): b64encode(each.whole).decode() for n, each in enumerate(valid)}
            body: ApiObject = {"metadata": self._new_metadata(), "data": data}
            if secret:
                body["metadata"]["resourceVersion"] = secret.metadata.resource_version
            (self._api.update if secret else self._api.create)(
                SECRETS, self._namespace, body, expect=_LOST_RACE
            )
        return valid

    def _register(self, bundle: bytes) -> bool:
        """Says False while the namespaces are not known."""
        configuration = self._api.get(CONFIGURATIONS, None, self._name)
        namespaces = self._closed_namespaces()
        changes = []
        for hook in configuration.webhooks:
            change: ApiObject = {}
            if hook.client_config.ca_bundle != bundle:
                change["clientConfig"] = {"caBundle": b64encode(bundle).decode()}
            if hook.name == _VARIABLES_WEBHOOK and namespaces is not None:
                condition = {"name": _CONDITION, "expression": _only_in(namespaces)}
                change |= {} if condition in hook.match_conditions else {"matchConditions": [condition]}
            if change:
                changes.append({"name": hook.name, **change})
        if changes:
            patch = {
                "metadata": {"resourceVersion": configuration.metadata.resource_version},
                "webhooks": changes,
            }
            self._api.patch(CONFIGURATIONS, self._name, patch, expect=_LOST_RACE)
        return namespaces is not None


def _only_in(namespaces: Collection[str]) -> str:
    """No selector can choose namespaces by their quotas, and other pods should not depend on the webhook."""
    expression = f"request.namespace in {json.dumps(sorted(namespaces))}" if namespaces else "false"
    return expression if len(expression) < _LONGEST_CONDITION else "true"
