"""This module serves the controller's pages, and its webhook over TLS, from one event loop."""

import asyncio
import os
import ssl
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from nvdp.support.errors import MachineError, one_line
from nvdp.support.workers import NEVER, Workers

_MOST_REQUEST_BYTES = 4 << 20  # the API server itself takes no more than 3 MiB
_READ_SECONDS = 3.0


class Servers:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)

    def serve_pages(
        self, host: str, port: int, metrics: CollectorRegistry, why_not_ready: Callable[[], str | None]
    ) -> None:
        async def page(request: web.Request) -> web.Response:
            if request.path == "/metrics":
                return web.Response(
                    body=generate_latest(metrics), headers={"Content-Type": CONTENT_TYPE_LATEST}
                )
            problem = why_not_ready() if request.path == "/readyz" else None
            return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")

        routes = [web.get(path, page) for path in ("/metrics", "/healthz", "/readyz")]
        self._listen(routes, host, port, None, "--metrics-address")

    def serve_webhook(self, port: int, answer: Callable[[bytes], Awaitable[bytes]]) -> None:
        """`answer` raises ValueError for a request that is no AdmissionReview."""

        async def mutate(request: web.Request) -> web.Response:
            try:
                body = await asyncio.wait_for(request.read(), _READ_SECONDS)
                return web.Response(body=await answer(body), content_type="application/json")
            except (TimeoutError, ConnectionError):
                raise web.HTTPRequestTimeout from None
            except ValueError as error:
                raise web.HTTPBadRequest(text=f"not an AdmissionReview: {one_line(str(error))}\n") from None

        self._listen([web.post("/mutate", mutate)], "", port, self._tls, "--webhook-port")

    def start(self, workers: Workers) -> None:
        def run(_now: float) -> float:
            self._loop.run_forever()
            return NEVER

        workers.essential_job("web", run)

    def use_certificate(self, pem: bytes) -> None:
        """For new connections. `pem` has the key too, and never reaches a disk."""

        async def load() -> None:
            with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
                file.write(pem)
                self._tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}")

        asyncio.run_coroutine_threadsafe(load(), self._loop).result()

    def _listen(
        self, routes: list[web.RouteDef], host: str, port: int, tls: ssl.SSLContext | None, flag: str
    ) -> None:
        async def listen() -> None:
            application = web.Application(client_max_size=_MOST_REQUEST_BYTES)
            application.add_routes(routes)
            runner = web.AppRunner(application, access_log=None, auto_decompress=False)
            await runner.setup()
            await web.TCPSite(runner, host or None, port, ssl_context=tls, backlog=1024).start()

        try:
            self._loop.run_until_complete(listen())
        except OSError as error:
            raise MachineError(f"cannot listen on {host}:{port}: {error}; choose another {flag}") from None
