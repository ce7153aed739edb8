"""This module gives a node's commands their way to the daemon: its control socket, or the Node with --on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nvdp.cli import options
from nvdp.config.fields import Field, Invalid
from nvdp.daemon import control_socket
from nvdp.daemon.control_socket import Channel, R, Request
from nvdp.support.errors import quoted

if TYPE_CHECKING:
    from nvdp.kube.client.api import Api


def _node_name(field: Field) -> str:
    """`kubectl get nodes -o name` puts "node/" in front."""
    name = field.text().removeprefix("node/")
    if not re.fullmatch(r"[a-z0-9][-.a-z0-9]{0,252}", name):
        raise Invalid(f"{quoted(field.text())} is not a Node's name; `kubectl get nodes` lists them")
    return name


class DaemonAddress(NamedTuple):
    state_dir: Path
    node: str | None
    kubeconfig: str | None
    context: str | None

    @property
    def flag(self) -> str:
        """What a command that nvdp suggests needs, to reach the same daemon."""
        return f" --on {self.node}" if self.node else ""

    def ask(self, request: Request) -> dict[str, Any]:
        with self._connected() as channel:
            return control_socket.ask(channel, request)

    def ask_for(self, kind: type[R], request: Request) -> R:
        with self._connected() as channel:
            return control_socket.ask_for(kind, channel, request)

    @contextmanager
    def with_api(self) -> Iterator[tuple[Channel, "Api"]]:
        from nvdp.features.remote import remote_client
        from nvdp.kube.client import api

        with api.connect(self.kubeconfig, self.context, writes=True) as cluster:
            yield (
                partial(remote_client.exchange, cluster, self.node) if self.node else self.state_dir,
                cluster,
            )

    @contextmanager
    def _connected(self) -> Iterator[Channel]:
        if self.node:
            with self.with_api() as (channel, _):
                yield channel
        else:
            yield self.state_dir


def flags(callback: options.Callback) -> options.Callback:
    """Gives the command `daemon: DaemonAddress`."""

    @options.flag(
        "--on", "ask that node's daemon through the API server; it needs --remote-commands", _node_name
    )
    @options.state_dir
    @options.kubeconfig
    @wraps(callback)
    def with_daemon(
        on: str | None, state_dir: Path, kubeconfig: str | None, context: str | None, **others: Any
    ) -> None:
        callback(daemon=DaemonAddress(state_dir, on, kubeconfig, context), **others)

    return with_daemon
