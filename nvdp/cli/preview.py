"""This module works out what one config would do on one node, for `nvdp plan` and `nvdp quota`.

The daemon reaches its plan in steps, as pods end and GPUs are repartitioned. A preview shows where it ends.
"""

from dataclasses import replace

from msgspec.structs import asdict

from nvdp.cli.options import warn
from nvdp.config.files.chart_values import PLUGIN_OFF
from nvdp.config.settings import Settings
from nvdp.hardware.cdi import ctk
from nvdp.hardware.runtime import RuntimeFiles
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.watcher import KubeletReader
from nvdp.model import Gpu, Node, Notice, Plan, Unit
from nvdp.planning.facts import Facts, OtherPlugins
from nvdp.planning.holders import allocation_state
from nvdp.planning.plan import plan
from nvdp.planning.steps import imex, list_limits, partitioning
from nvdp.planning.steps.draft import left_out
from nvdp.reporting import changes, status_document
from nvdp.reporting.json_formats import PreviewDocument
from nvdp.support.errors import InputError
from nvdp.support.reasons import Reason

# Its UUID is as long as a real one, since the size of the kubelet's device list depends on that.
_ANY_GPU = Gpu("GPU-00000000-0000-0000-0000-000000000000", 0, "any model")


def settled_plan(settings: Settings, node: Node, machine: RuntimeFiles) -> Plan:
    """The plan once the node is idle and its MIG layouts are in place."""
    if without_plugin := _without_plugin(settings, node):
        return without_plugin
    flags = settings.flags
    future, assumed = partitioning.foreseen(settings, node)
    missing = machine.missing_channels(flags, imex.channels_wanted(settings), create=False)
    cdi = None
    if flags.uses_cdi and future == node and ctk.find(flags) is None:
        cdi = machine.resolve_cdi(flags, node, generate=False)._replace(
            problem=f"no CDI spec gives it, and {ctk.ABSENT}",
        )
    result = plan(Facts(settings, future, missing_channels=missing, cdi=cdi))
    if result.errors:
        raise InputError(*result.errors)
    assumptions = (Notice("warning", partitioning.assumption(gpu)) for gpu in assumed)
    return result._replace(notices=(*assumptions, *result.notices))


def describe(
    settings: Settings,
    node: Node,
    machine: RuntimeFiles,
    old_settings: Settings | None,
    kubelet: KubeletPaths | None,
) -> PreviewDocument:
    """With `old_settings` it also says what changes, and with `kubelet` which pods each change waits for."""
    after = settled_plan(settings, node, machine)
    planned = asdict(status_document.describe_plan(after))
    if old_settings is None:
        return PreviewDocument(**planned, mig_layouts=changes.describe_layouts(node, after.node))
    old_node, _ = partitioning.foreseen(old_settings, node)
    before = _without_plugin(old_settings, node) or plan(Facts(old_settings, old_node))
    busy = _with_holders(kubelet, settings, node) if kubelet else None
    return PreviewDocument(
        **planned,
        mig_layouts=changes.describe_layouts(before.node, after.node),
        changes=changes.describe_changes(before, after, busy),
    )


def errors_on_any_node(settings: Settings) -> list[Reason]:
    """What can be refused with no hardware to look at: rules that not even one GPU alone could follow."""
    errors = list(plan(Facts(settings, Node(()))).errors)
    for rule in {(rule.strategy, rule.replicas): rule for rule in settings.sharing}.values():
        alone = Settings(sharing=(replace(rule, name="*", devices=None),))
        errors += plan(Facts(alone, Node((_ANY_GPU,)))).errors
    # The whole config's other errors may be due to that GPU's model.
    on_one_gpu = plan(Facts(settings, Node((_ANY_GPU,)))).errors
    too_many = list_limits.TOO_MANY_DEVICES.code
    return errors or [error for error in on_one_gpu if error.code == too_many]


def _without_plugin(settings: Settings, node: Node) -> Plan | None:
    """The plan of chart values that turn the plugin off, or None for any others."""
    off = next((warning for warning in settings.warnings if warning.code == PLUGIN_OFF.code), None)
    if off is None:
        return None
    offers = tuple(left_out(Unit.whole(gpu), off) for gpu in node.gpus)
    return Plan(node, offers, notices=tuple(Notice("warning", warning) for warning in settings.warnings))


def _with_holders(kubelet: KubeletPaths, settings: Settings, node: Node) -> Plan | None:
    snapshot = KubeletReader(kubelet).read()
    if snapshot.blind_spot:
        warn(snapshot.blind_spot)
    if snapshot.listing is None and snapshot.checkpoint is None:
        return None
    holders = allocation_state.holders(allocation_state.observe(None, snapshot), {}, {})
    return plan(Facts(settings, node, holders=holders._replace(others=OtherPlugins())))
