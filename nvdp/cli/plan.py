"""`nvdp plan`"""

import json
from pathlib import Path

from nvdp.cli import nodes, options, render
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


@options.command("Show what a config would offer and why. Changes nothing.")
@options.flag("--node", nodes.NODE_HELP, parameter="node_name")
@options.flag(
    "--from",
    "an older config: show the difference, and which pods it waits for",
    options.path,
    parameter="old_file",
)
@options.output
@options.config
@options.kubelet
def command(
    node_name: str | None,
    old_file: Path | None,
    output: str,
    config: options.ConfigOptions,
    kubelet: KubeletPaths,
) -> None:
    settings = config.settings()
    old_settings = config._replace(file=old_file).settings() if old_file else None
    node, machine = nodes.read_node(node_name, settings.flags)

    after = settled_plan(settings, node, machine)
    nodes.tell(after.notices)
    document = status.describe_plan(after)
    sections = [render.plan_tables(document)]
    before = plan(Facts(old_settings, partitioning.foreseen(old_settings, node)[0])) if old_settings else None
    document["migLayouts"] = changes.describe_layouts(before.node if before else node, after.node)
    if document["migLayouts"]:
        sections.append(render.layouts_table(document["migLayouts"]))
    if before:
        busy = None if node_name else _with_holders(kubelet, settings, node)
        document["changes"] = changes.describe_changes(before, after, busy)
        sections.append(render.changes_table(document["changes"]))
    print(json.dumps(document, indent=2) if output == "json" else "\n\n".join(sections))


def settled_plan(settings: Settings, node: Node, machine: RuntimeFiles) -> Plan:
    """The plan once the node is idle and its MIG layouts are in place."""
    flags = settings.flags
    future, assumed = partitioning.foreseen(settings, node)
    for gpu in assumed:
        options.warn(f"{gpu} names its MIG profiles only once MIG is on; this assumes the usual seven slices")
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


def _with_holders(kubelet: KubeletPaths, settings: Settings, node: Node) -> Plan | None:
    from nvdp.kubelet.watcher import KubeletReader  # gRPC is slow to load, and only --from needs it

    snapshot = KubeletReader(kubelet).read()
    if snapshot.blind_spot:
        options.warn(snapshot.blind_spot)
    if snapshot.listing is None and snapshot.checkpoint is None:
        return None
    holders = allocation_state.holders(allocation_state.observe(None, snapshot), {}, {})
    return plan(Facts(settings, node, holders=holders._replace(others=OtherPlugins())))
