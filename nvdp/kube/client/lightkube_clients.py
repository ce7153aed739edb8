"""This module makes lightkube behave as kubectl does, towards an old cluster's CA and a busy API server.

It also keeps lightkube from decoding objects, since nvdp reads few of their fields and a fleet has many.
"""

import ssl
import time
from http import HTTPStatus
from typing import Any

import httpx2
import msgspec
from lightkube import Client, SingleConfig
from lightkube.config.client_adapter import ConnectionParams
from lightkube.core.generic_client import BasicRequest, GenericSyncClient

from nvdp.kube.client.eviction_request import BUDGET_CAUSE

_MOST_RETRIES = 10  # as for kubectl
_LONGEST_PAUSE_SECONDS = 60


class LenientParams(ConnectionParams):
    """Python 3.13 refuses a CA with no keyUsage, as older clusters have. The chain is still verified."""

    def httpx_params(self, config: SingleConfig) -> dict[str, Any]:
        params = super().httpx_params(config)
        params["verify"].verify_flags &= ~ssl.VERIFY_X509_STRICT
        return params


class _PageMetadata(msgspec.Struct):
    next_page: str = msgspec.field(name="continue", default="")


class _Page(msgspec.Struct):
    items: list[msgspec.Raw] | None
    metadata: _PageMetadata = msgspec.field(default_factory=_PageMetadata)


class _PatientSender(GenericSyncClient):
    def handle_response(self, method: str, resp: httpx2.Response, br: BasicRequest) -> Any:
        """Each object stays JSON."""
        if not resp.is_success:
            return super().handle_response(method, resp, br)  # it raises
        if method != "list":
            return resp.content
        page = msgspec.json.decode(resp.content, type=_Page)
        br.params["continue"] = page.metadata.next_page
        return bool(page.metadata.next_page), None, page.items or []

    def send(self, req: httpx2.Request, stream: bool = False) -> httpx2.Response:
        response: httpx2.Response = super().send(req, stream)
        for _ in range(_MOST_RETRIES):
            if (
                response.status_code != HTTPStatus.TOO_MANY_REQUESTS
                or BUDGET_CAUSE.encode() in response.read()
            ):
                break
            asked = response.headers.get("Retry-After", "")
            time.sleep(min(int(asked), _LONGEST_PAUSE_SECONDS) if asked.isdecimal() else 1)
            response = super().send(req, stream)
        return response


class PatientClient(Client):
    """It waits out a 429 and repeats that one request, so a long list goes on from its page."""

    def __init__(self, config: SingleConfig, params: LenientParams) -> None:
        self._client = _PatientSender(params, config)
