"""`nvdp top` shows what each container really uses of its GPUs, on one node or in the whole cluster."""

import json
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from nvdp.cli import cluster_access, daemon_access, options
from nvdp.cli.daemon_access import DaemonAddress
from nvdp.cli.render import top_tables
from nvdp.config.fields import Field, Invalid
from nvdp.daemon import control_socket
from nvdp.fleet import documents
from nvdp.fleet.top.document import Top, Unanswered
from nvdp.fleet.top.node_use import IS_OFF, NodeUse
from nvdp.fleet.top.top import top
from nvdp.support.errors import InputError, MachineError, quoted

_WATCH_SECONDS = 6.0  # the daemons have nothing new any sooner
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]+)?)([dhms])"
_CLEAR_SCREEN = "\033[H\033[2J"

Read = Callable[[], tuple[list[NodeUse], list[Unanswered]]]


def _duration(field: Field) -> float:
    if not re.fullmatch(f"(?:{_DURATION_PART})+", field.text()):
        raise Invalid(
            f"expected a time with its unit, such as 30m, 2h or 3d, but found {quoted(field.text())}"
        )
    return sum(float(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(_DURATION_PART, field.text()))


@options.command("Show each container's GPU memory, work and time idle, as the driver measures them.")
@options.output
@daemon_access.flags
@options.switch("--cluster", "ask every node's daemon, through the API server")
@options.flag("--selector -l", "with --cluster, only the nodes that have these labels")
@options.flag("--namespace -n", "show this namespace's containers alone", options.object_name)
@options.flag("--idle", "only the holders that have done no work for this long, such as 2h", _duration)
@options.switch("--watch -w", "show it anew every few seconds; as JSON, one document to a line")
def command(
    output: str,
    daemon: DaemonAddress,
    cluster: bool,
    selector: str | None,
    namespace: str | None,
    idle: float | None,
    watch: bool,
) -> None:
    cluster = cluster and not daemon.node  # under kubectl, --cluster is the default
    if selector and not cluster:
        fix = "leave out --on" if daemon.node else "add --cluster"
        raise InputError(f"--selector chooses among the cluster's nodes; {fix}")

    def look(read: Read) -> Top:
        nodes, unanswered = read()
        document = top(nodes, unanswered, namespace, idle)
        if not cluster:
            document.gpus = list(nodes[0].devices.values())
        return document

    with _cluster_reader(daemon, selector) if cluster else _node_reader(daemon) as read:
        if watch:
            _watch(partial(look, read), output)
        else:
            cluster_access.show(look(read), output, _sections)


def _sections(document: Top) -> Iterator[str]:
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else 0
    return top_tables.sections(document, max(columns, top_tables.WIDTH))


def _watch(look: Callable[[], Top], output: str) -> None:
    """Only a first failure ends it, since a later one may be a daemon that restarts."""
    document = look()
    while True:
        if output == "json":
            print(json.dumps(documents.as_builtins(document)), flush=True)
        else:
            start = _CLEAR_SCREEN if sys.stdout.isatty() else ""
            print(start + "\n\n".join(_sections(document)), end="\n\n", flush=True)
        while True:
            time.sleep(_WATCH_SECONDS)
            try:
                document = look()
                break
            except MachineError as error:
                options.warn(str(error))


@contextmanager
def _node_reader(daemon: DaemonAddress) -> Iterator[Read]:
    def read(channel: control_socket.Channel) -> tuple[list[NodeUse], list[Unanswered]]:
        measured = control_socket.ask_for(NodeUse, channel, control_socket.Top())
        if measured.is_off:
            raise MachineError(IS_OFF)
        return [measured], []

    if daemon.node:
        with daemon.with_api() as (channel, _):
            yield partial(read, channel)
    else:
        yield partial(read, daemon.state_dir)


@contextmanager
def _cluster_reader(daemon: DaemonAddress, selector: str | None) -> Iterator[Read]:
    from nvdp.cli import fleet_use  # it needs the optional client

    with cluster_access.census(daemon.kubeconfig, daemon.context, ()) as census:
        yield partial(fleet_use.ask_all, census, selector)
