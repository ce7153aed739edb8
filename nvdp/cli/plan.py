"""`nvdp plan`"""

import json
from argparse import Namespace

from nvdp.cli import arguments, nodes
from nvdp.config.settings import Settings
from nvdp.hardware import ctk
from nvdp.hardware.runtime import RuntimeFiles
from nvdp.kubelet.paths import KubeletPaths
from nvdp.model import Node, Plan
from nvdp.planning import allocation_state, imex, partitioning
from nvdp.planning.facts import Facts, OtherPlugins
from nvdp.planning.plan import plan
from nvdp.reporting import changes, status
from nvdp.support.errors import InputError


def parser() -> arguments.Parser:
    parser = arguments.Parser("plan", "Show what a config would offer and why. Changes nothing.")
    parser.flag("--node", nodes.NODE_HELP)
    parser.flag("--from", "an older config: show the difference, and which pods it waits for", arguments.path)
    parser.output_flag()
    parser.config_flags()
    parser.kubelet_flags()
    return parser


def main(argv: list[str]) -> None:
    found = parser().read(argv)
    settings, old_file = arguments.settings_of(found, found.config_file), getattr(found, "from")
    old_settings = arguments.settings_of(found, old_file) if old_file else None
    node, machine = nodes.read_node(found.node, settings.flags)

    after = settled_plan(settings, node, machine)
    nodes.tell(after.notices)
    document = status.describe_plan(after)
    sections = [status.plan_tables(document)]
    before = plan(Facts(old_settings, partitioning.foreseen(old_settings, node)[0])) if old_settings else None
    document["migLayouts"] = changes.describe_layouts(before.node if before else node, after.node)
    if document["migLayouts"]:
        sections.append(changes.layouts_table(document["migLayouts"]))
    if before:
        busy = None if found.node else _with_holders(found, settings, node)
        document["changes"] = changes.describe_changes(before, after, busy)
        sections.append(changes.changes_table(document["changes"]))
    print(json.dumps(document, indent=2) if found.output == "json" else "\n\n".join(sections))


def settled_plan(settings: Settings, node: Node, machine: RuntimeFiles) -> Plan:
    """The plan once the node is idle and its MIG layouts are in place."""
    flags = settings.flags
    future, assumed = partitioning.foreseen(settings, node)
    for gpu in assumed:
        arguments.warn(
            f"{gpu} names its MIG profiles only once MIG is on; this assumes the usual seven slices"
        )
    missing = machine.missing_channels(flags, imex.channels_wanted(settings), create=False)
    cdi = None
    if flags.uses_cdi and future == node and ctk.find(flags) is None:
        cdi = machine.resolve_cdi(flags, node, generate=False)._replace(
            problem=f"no CDI spec gives it, and {ctk.ABSENT}",
        )
    result = plan(Facts(settings, future, missing_channels=missing, cdi=cdi))
    if result.errors:
        raise InputError(*result.errors)
    return result


def _with_holders(found: Namespace, settings: Settings, node: Node) -> Plan | None:
    from nvdp.kubelet.watcher import KubeletReader  # gRPC is slow to load, and only --from needs it

    look = KubeletReader(KubeletPaths.of(found.kubelet_socket, found.pod_resources_socket)).look()
    if look.blind_spot:
        arguments.warn(look.blind_spot)
    if look.listing is None and look.checkpoint is None:
        return None
    holders = allocation_state.holders(allocation_state.observe(None, look), {}, {})
    return plan(Facts(settings, node, holders=holders._replace(others=OtherPlugins())))
