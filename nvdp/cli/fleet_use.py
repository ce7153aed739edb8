"""This module asks every node's daemon what it has measured, through the API server's proxy to its pod.

That writes to no object, and a node that does not answer holds up only its own thread.
"""

from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

import msgspec

from nvdp.cli.census import Census
from nvdp.fleet.census import node_gpus
from nvdp.fleet.top.document import Unanswered
from nvdp.fleet.top.node_use import IS_OFF, WEB_PATH, NodeUse
from nvdp.kube.annotation import PLUGIN_SELECTORS
from nvdp.kube.client.api import Api, Kind
from nvdp.kube.client.failures import ApiFailure, Forbidden, NotFound
from nvdp.kube.objects import Metadata
from nvdp.support.errors import MachineError

_THREADS = 64
_ANSWER_SECONDS = 4.0
_BAR_CHARACTERS = 30


class _Port(msgspec.Struct, rename="camel"):
    container_port: int
    name: str = ""


class _Container(msgspec.Struct):
    name: str
    ports: tuple[_Port, ...] = ()


class _Spec(msgspec.Struct, rename="camel"):
    containers: tuple[_Container, ...]
    node_name: str = ""


class _Pod(msgspec.Struct):
    metadata: Metadata
    spec: _Spec


class _Daemon(NamedTuple):
    pod: Metadata
    port: int


_PODS = Kind("Pod", "pods", _Pod)


def ask_all(census: Census, selector: str | None) -> tuple[list[NodeUse], list[Unanswered]]:
    """Raises MachineError if no daemon answers, so that an empty table never passes for an idle fleet."""
    nodes = census.nodes(selector)
    daemons = _daemons(census.api)
    silent = {}
    for node in nodes:
        if node.name in daemons and node.is_down:
            silent[node.name] = "the node is not ready"
        elif node.name not in daemons and node_gpus.has_gpus(node, census.names):
            silent[node.name] = "no pod of nvdp's chart runs there; for a daemon outside it, use --on"
    asked = {node.name: daemons[node.name] for node in nodes if node.name in daemons and not node.is_down}
    answers = []
    pool = ThreadPoolExecutor(_THREADS)
    try:
        futures = {pool.submit(_ask, census.api, daemon): name for name, daemon in asked.items()}
        for done, future in enumerate(as_completed(futures), 1):
            if isinstance(answer := future.result(), str):
                silent[futures[future]] = answer
            else:
                answers.append(msgspec.structs.replace(answer, node=futures[future]))
            bar = "#" * (_BAR_CHARACTERS * done // len(futures))
            census.api.progress(f"asking the nodes: [{bar:{_BAR_CHARACTERS}}] {done:,} of {len(futures):,}")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        census.api.progress("")
    if not answers and silent:
        name, why = min(silent.items())
        raise MachineError(f"no node has answered; {name}, for one: {why}")
    return answers, [Unanswered(node, why) for node, why in silent.items()]


def _daemons(api: Api) -> dict[str, _Daemon]:
    """By node. During a rollout a node has two pods, of which the one that is ending comes second."""
    pods = [pod for selector in PLUGIN_SELECTORS for pod in api.list(_PODS, selector=selector, cached=True)]
    daemons: dict[str, _Daemon] = {}
    for pod in sorted(
        pods, key=lambda pod: (bool(pod.metadata.deletion_timestamp), pod.metadata.creation_timestamp)
    ):
        ports = (
            port for container in pod.spec.containers if container.name == "nvdp" for port in container.ports
        )
        if port := next((port.container_port for port in ports if port.name == "metrics"), None):
            daemons.setdefault(pod.spec.node_name, _Daemon(pod.metadata, port))
    return daemons


def _ask(api: Api, daemon: _Daemon) -> NodeUse | str:
    """Or else why there is no answer, in the same words for every node with that cause."""
    try:
        page = api.pod_page(daemon.pod.namespace, daemon.pod.name, daemon.port, WEB_PATH, _ANSWER_SECONDS)
        answer = msgspec.json.decode(page, type=NodeUse)
    except Forbidden:
        raise
    except NotFound:
        return "nvdp's pod there has just gone, or is too old to measure; upgrade it"
    except ApiFailure:
        return (
            f"the API server cannot reach port {daemon.port} of nvdp's pod; "
            "check that the pod runs and that no firewall is between, or use --on"
        )
    except (msgspec.DecodeError, RecursionError):
        return "the daemon's answer cannot be read; use the nvdp of its own version"
    return IS_OFF if answer.is_off else answer
