"""Each target takes bytes as one of nvdp's readers would, and then uses what was read.

A target lets through only the refusal that its caller in nvdp handles. Nothing here runs a command, opens a
socket or needs a driver. The tests run every seed, so a target cannot fall behind the code.
"""

import io
import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec
import yaml

from nvdp.cli import main, preview
from nvdp.cli.render import node_tables
from nvdp.config import reader
from nvdp.config.files import envelope
from nvdp.config.files.envelope import Selection
from nvdp.config.reader import Override
from nvdp.config.settings import FLAG_KEYS, Flags, Settings
from nvdp.daemon import control_socket
from nvdp.daemon.config.config_store import SavedConfig
from nvdp.daemon.cordons import SavedCordons
from nvdp.daemon.health_tracker import SavedHealth
from nvdp.daemon.history_files import SavedHolders, SavedServing
from nvdp.fleet.census.quotas import Quotas
from nvdp.fleet.census.resource_names import POLICY_LABEL, ResourceNames
from nvdp.fleet.documents import as_builtins
from nvdp.fleet.explain.controllers import explain_template
from nvdp.fleet.explain.pods import explain_pod
from nvdp.fleet.explain.view import ClusterView, requested_by_node
from nvdp.fleet.preflight.impact import Candidate, Preflight
from nvdp.fleet.quota import audit, limits
from nvdp.fleet.status import summary
from nvdp.fleet.usage.totals import Usage
from nvdp.hardware import catalog, gpu_operator
from nvdp.hardware.cdi import ctk, specs
from nvdp.hardware.driver import messages
from nvdp.hardware.driver.inventory import InventoryBuilder, KnownGpus
from nvdp.kube import published
from nvdp.kube.client import api
from nvdp.kubelet import checkpoint
from nvdp.model import Check, MpsDaemon, Node
from nvdp.mps import control_daemon as mps_control
from nvdp.mps import shared_files as mps_files
from nvdp.planning.facts import Facts, Holders
from nvdp.planning.faults import checks
from nvdp.planning.plan import plan
from nvdp.simulation.node import SimulatedNode
from nvdp.support import stored
from nvdp.support.errors import InputError, MachineError
from nvdp.support.reasons import Reason
from tests import PROJECT
from tests.support.configs import ALL_KEYS

FIXTURES = PROJECT / "tests/fixtures"
SEEDS = json.loads(json.dumps(yaml.safe_load((Path(__file__).parent / "seeds.yaml").read_bytes())))
NODE = catalog.load("a100-t4")
CONFIG = b"""\
flags: {migStrategy: mixed}
resources: {gpus: [{pattern: "*T4*", name: t4}], aliases: ["gpu-{model}", {name: big, minMemory: 40GB}]}
sharing: {timeSlicing: {resources: [{name: t4, replicas: 2}]}}
partitioning: {mig: {0: 3}}
"""
SETTINGS = reader.read_text(CONFIG)
WORDS = [*ALL_KEYS, *(word for key in FLAG_KEYS for word in f"{key.flag} {key.variable} {key.chart}".split())]
STORED_TYPES = (SavedConfig, SavedCordons, SavedHealth, SavedHolders, SavedServing, KnownGpus)
_SCRATCH = tempfile.TemporaryDirectory(prefix="nvdp-fuzz-files-")


class Target(NamedTuple):
    read: Callable[[bytes], None]
    seeds: Sequence[bytes]


def _as_file(name: str, data: bytes) -> Path:
    path = Path(_SCRATCH.name, name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


def _check_reasons(reasons: Sequence[str]) -> None:
    for reason in reasons:
        assert isinstance(reason, Reason) and reason.code and reason.message.isprintable(), repr(reason)
        json.dumps(reason.as_dict())


def _preview(settings: Settings, node: Node) -> None:
    try:
        document = preview.describe(settings, node, SimulatedNode(node), SETTINGS, None)
    except InputError as refusal:
        assert all(reason.code for reason in refusal.reasons), refusal.problems
    else:
        node_tables.as_json(document)
        node_tables.preview_tables(document)


def read_config(data: bytes) -> None:
    try:
        choices = envelope.of_file("config.yaml", data)
        results = reader.read_all(choices, {})
        choices.depends_on_label(Selection())
    except InputError as refusal:
        results = {"": refusal}
    for result in results.values():
        _check_reasons(result.warnings if isinstance(result, Settings) else result.reasons)
        if isinstance(result, Settings):
            _preview(result, NODE)
            preview.errors_on_any_node(result)


def read_command_line(data: bytes) -> None:
    """The first byte picks the command. Its flags are parsed, and it is not run."""
    names = list(main.COMMANDS)
    name = names[int.from_bytes(data[:1]) % len(names)]
    command = main.nvdp.get_command(click.Context(main.nvdp), name)
    assert command
    words = data[1:].replace(b"\0", b"").decode(errors="surrogateescape").split(" ")
    with suppress(InputError, click.UsageError, click.exceptions.Exit), redirect_stdout(io.StringIO()):
        values = command.make_context(name, words, **main.nvdp.context_settings).params
        reader.read_text("", {key: value for key, value in values.items() if isinstance(value, Override)})
    with suppress(InputError):
        limits.parse(words)
    with suppress(InputError):
        ResourceNames(words, words).base_of("nvidia.com/gpu-a100")


def read_capture(data: bytes) -> None:
    with suppress(InputError):
        _preview(SETTINGS, catalog.load(str(_as_file("capture.json", data))))


def read_stored_file(data: bytes) -> None:
    for kind in STORED_TYPES:
        try:
            saved = stored.decode(kind, data, 1)
        except ValueError:
            continue
        assert stored.decode(kind, stored.encode(saved, 1), 1) == saved
        if isinstance(saved, SavedConfig):
            with suppress(InputError):
                reader.read(saved.source.choices(), saved.key, {}, lenient=True)
    mps_files.read_orders(_as_file(mps_files.ORDERS, data).parent)
    mps_files.read_report(_as_file(mps_files.REPORT, data).parent, 0.0)


def read_control_request(data: bytes) -> None:
    with suppress(InputError):
        control_socket._parse(data)


def read_checkpoint(data: bytes) -> None:
    if claims := checkpoint.parse(data):
        plan(Facts(SETTINGS, NODE, holders=Holders(claims=claims)))


def read_cdi_spec(data: bytes) -> None:
    for suffix in ("json", "yaml"):
        folder = _as_file(f"{suffix}/spec.{suffix}", data).parent
        specs.resolve(Flags(gds=True), NODE, folder)


def read_toolkit_spec(data: bytes) -> None:
    with suppress(MachineError):
        read_cdi_spec(ctk.spec_for_host(data, Flags(driver_root="/run/nvidia/driver"), "/usr").encode())


def read_mps_reply(data: bytes) -> None:
    order = MpsDaemon(("GPU-0",), (15360,), replicas=2)
    for limit in (mps_control._thread_limit(order), *mps_control._memory_limits(order)):
        limit.is_shown_by(data.decode(errors="replace"))


def read_driver_report(data: bytes) -> None:
    """The NVML child's message. Its shape is nvdp's own, but its texts and numbers are the driver's."""
    try:
        report = msgspec.json.decode(data, type=messages.PollReport)
    except ValueError:
        return
    inventory = InventoryBuilder(KnownGpus("boot")).from_report(report, Flags())
    records = checks.step({}, inventory.node, inventory.readings, 0.0)
    list(checks.failed(records, inventory.node, inventory.missing, tuple(Check), ()))
    with suppress(InputError):
        plan(Facts(SETTINGS, inventory.node))


def read_driver_ready(data: bytes) -> None:
    gpu_operator._read_roots.cache_clear()
    with suppress(MachineError):
        gpu_operator.apply_driver_ready(Flags(driver_ready_file=str(_as_file("driver-ready", data))))


def read_cluster(data: bytes) -> None:
    """Lists of objects by kind. An annotation may be written as JSON, so that its own fields get changed."""

    def listed(kind: api.Kind[Any]) -> list[Any]:
        for item in lists.get(kind.plural, ()):
            annotations = item.get("metadata", {}).get("annotations", {})
            for key in annotations.keys() & {published.ANNOTATION, POLICY_LABEL}:
                annotations[key] = json.dumps(annotations[key])
        return [api._decode(msgspec.json.encode(item), kind) for item in lists.get(kind.plural, ())]

    try:
        lists = msgspec.json.decode(data, type=dict[str, list[dict[str, Any]]])
        kinds = (api.NODES, api.PODS, api.QUOTAS, api.POLICIES, api.NAMESPACES, api.CONTROLLERS["Deployment"])
        nodes, pods, resource_quotas, policies, namespaces, deployments = map(listed, kinds)
    except (ValueError, AttributeError, RecursionError):  # the API server holds no object of the wrong shape
        return
    names = ResourceNames()
    for node in nodes:
        names.add_node(node)
    for policy in policies:
        names.add_policy(policy)
    quotas = Quotas(resource_quotas, names)

    usage = Usage(nodes, names)
    usage.add_pods(pods)
    candidate = Candidate(envelope.of_file("config.yaml", CONFIG), Selection(), {}, "config")
    preflight = Preflight(candidate, nodes, names, {node.name for node in nodes})
    view = ClusterView(names, quotas, nodes, requested_by_node(pods))
    for namespace in namespaces:
        preflight.add_namespace(namespace)
    for deployment in deployments:
        preflight.add_controller("Deployment", deployment)
        explain_template(deployment.metadata.namespace, deployment.pod_spec, view)
    for pod in pods:
        preflight.add_pod(pod)
        explain_pod(pod, view)
    preflight.add_quotas(quotas)
    audit.open_namespaces(quotas, audit.limited_namespaces(quotas))
    views = (usage.by_resource(), usage.by_model(), usage.by_node(), usage.by_namespace(quotas))
    status = summary.describe(nodes, names, {node.name: list(pods) for node in nodes})
    json.dumps(as_builtins([*views, preflight.describe(), status]))


def _json(documents: Sequence[object]) -> list[bytes]:
    return [json.dumps(document).encode() for document in documents]


def _config_seeds() -> list[bytes]:
    texts = [
        path.read_bytes() for path in (*sorted(PROJECT.glob("config/*.yaml")), FIXTURES / "every-key.yaml")
    ]
    return [*texts, *_json([*map(yaml.safe_load, texts), *SEEDS["config"]]), b"a: &a {b: 1}\nflags: {<<: *a}"]


def _command_line_seeds() -> list[bytes]:
    commands = list(main.COMMANDS)
    return [bytes([commands.index(name)]) + line.encode() for name, line in SEEDS["command-line"].items()]


def _cluster_seeds() -> list[bytes]:
    with_status = json.loads(json.dumps(SEEDS["cluster"]))
    annotation = json.loads((FIXTURES / "v1/node-status.json").read_bytes())
    with_status["nodes"][0]["metadata"]["annotations"] = {published.ANNOTATION: annotation}
    with_status["nodes"][0]["status"]["nodeInfo"] = {"bootID": annotation["bootId"]}
    return _json([SEEDS["cluster"], with_status])


TARGETS = {
    "config": Target(read_config, _config_seeds()),
    "command-line": Target(read_command_line, _command_line_seeds()),
    "capture": Target(read_capture, [(FIXTURES / "v1/capture.json").read_bytes()]),
    "stored-files": Target(
        read_stored_file, [path.read_bytes() for path in sorted(FIXTURES.glob("v1/**/*.json"))]
    ),
    "control": Target(read_control_request, _json(SEEDS["control"])),
    "checkpoint": Target(read_checkpoint, _json([SEEDS["checkpoint"]])),
    "cdi": Target(read_cdi_spec, _json([SEEDS["cdi"]])),
    "toolkit-spec": Target(read_toolkit_spec, _json([SEEDS["cdi"]])),
    "mps-reply": Target(read_mps_reply, [b"50.0", b"7G", b"960M", b"Cannot send command"]),
    "driver-report": Target(read_driver_report, _json([SEEDS["driver-report"]])),
    "driver-ready": Target(
        read_driver_ready, [b"NVIDIA_DRIVER_ROOT=/run/nvidia/driver\nNVIDIA_DEV_ROOT=/\n"]
    ),
    "cluster": Target(read_cluster, _cluster_seeds()),
}
