"""The controller's servers, on real sockets."""

import socket
import ssl
from datetime import UTC, datetime

import httpx2
import pytest
from prometheus_client import CollectorRegistry

from nvdp.controller.web import Servers
from nvdp.controller.webhook import certificates, review
from nvdp.support.errors import MachineError
from nvdp.support.workers import Workers


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_webhook_answers_under_its_newest_certificate_and_refuses_what_is_no_review():
    async def answer(body):
        return review.encode(review.read(body)[0], review.Answer())

    def post(certificate, body):
        trust = ssl.create_default_context(cadata=certificate.public.decode())
        return httpx2.post(f"https://localhost:{port}/mutate", content=body, verify=trust, trust_env=False)

    servers, port = Servers(), free_port()
    servers.serve_webhook(port, answer)
    servers.start(Workers())
    old, new = (certificates.new("localhost", datetime.now(UTC)) for _ in range(2))
    for certificate in (old, new):
        servers.use_certificate(certificate.whole)
        assert post(certificate, b'{"request": {"uid": "1"}}').json()["response"]["allowed"]
    assert [post(new, body).status_code for body in (b"{", b" " * (5 << 20))] == [400, 413]
    with pytest.raises(httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        post(old, b"{}")


def test_only_readiness_waits_for_the_cluster_and_a_taken_port_names_its_flag():
    servers, port = Servers(), free_port()
    pages = ("127.0.0.1", port, CollectorRegistry(), lambda: "waiting")
    servers.serve_pages(*pages)
    servers.start(Workers())
    urls = (f"http://127.0.0.1:{port}/{page}" for page in ("healthz", "readyz", "metrics"))
    assert [httpx2.get(url, trust_env=False).status_code for url in urls] == [200, 503, 200]
    with pytest.raises(MachineError, match="--metrics-address"):
        Servers().serve_pages(*pages)
