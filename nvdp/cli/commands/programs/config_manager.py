"""`nvdp config-manager` keeps a link to the ConfigMap's key that the node's label picks.

`nvdp serve` picks its key itself, but the GPU Operator gives its plugin one file, and runs `config-manager`
from the plugin's image to provide it. It does so in the pod of GPU Feature Discovery too, which reads its
config again only on a signal.
"""

import logging
import os
import signal
from contextlib import suppress
from pathlib import Path

import click

from nvdp.cli import options
from nvdp.config.fields import Field
from nvdp.config.files import envelope
from nvdp.config.files.envelope import Selection
from nvdp.daemon.config.config_files import OnDisk, Source
from nvdp.daemon.config.config_watch import ConfigWatch
from nvdp.daemon.serve_options import NODE_LABEL
from nvdp.reporting import logs
from nvdp.support.errors import InputError, MachineError
from nvdp.support.files import replace_file
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)


@options.command(
    "Link one key of a mounted ConfigMap to a file, by the node's label. The GPU Operator runs this where "
    "nvdp's image is its device plugin, with the variables of the stock plugin's program of this name."
)
@options.switch("--oneshot", "make the link and end, as an init container", variables="ONESHOT")
@options.flag("--node-name", "this node")
@options.flag("--node-label", "the label that picks the key", default=NODE_LABEL)
@options.flag("--config-file-srcdir", "the mounted ConfigMap's folder", options.path)
@options.flag("--config-file-dst", "the link", options.path)
@options.flag("--default-config", "which key to use where the node has no label")
@options.flag(
    "--fallback-strategies",
    "what to try after that, of named, single and empty (default: named,single)",
    envelope.FALLBACKS,
    repeats=True,
)
@options.flag("--send-signal", "signal a process when the link changes", Field.boolean, True)
@options.flag(
    "--signal",
    "that signal's number",
    options.integer(1, signal.NSIG - 1),
    int(signal.SIGHUP),
    variables="SIGNAL",
    parameter="signal_number",
)
@options.flag("--process-to-signal", "the first word of its command line", default="nvidia-device-plugin")
@options.log
def command(
    oneshot: bool,
    node_name: str | None,
    node_label: str,
    config_file_srcdir: Path | None,
    config_file_dst: Path | None,
    default_config: str | None,
    fallback_strategies: tuple[str, ...] | None,
    send_signal: bool,
    signal_number: int,
    process_to_signal: str,
    log_format: str,
    log_level: str,
) -> None:
    if not (node_name and config_file_srcdir and config_file_dst):
        raise click.UsageError("give --node-name, --config-file-srcdir and --config-file-dst")
    from nvdp.features.node_label import NodeLabel
    from nvdp.kube.client.own_node import OwnNode

    logs.set_up(log_format, log_level)
    workers = Workers()
    for ending in (signal.SIGTERM, signal.SIGINT):
        signal.signal(ending, lambda *_: workers.wake("stop"))
    label = NodeLabel(OwnNode(node_name, workers), node_label, workers)
    configs = ConfigWatch(config_file_srcdir, workers)
    considered = None
    while "stop" not in workers.wait(configs.due - workers.clock()):
        configs.poll()
        on_disk, selection = configs.settled(), Selection(label.value(), default_config, fallback_strategies)
        if selection.label is None or considered == (on_disk, selection):
            continue
        considered = on_disk, selection
        try:
            if _link(config_file_dst, _chosen_file(on_disk, selection)) and send_signal:
                _signal(process_to_signal, signal_number)
        except InputError as error:
            if oneshot:
                raise
            log.error("the config stays as it is: %s", "; ".join(error.problems))
        if oneshot:
            return
    if oneshot:
        raise MachineError("stopped before the API server gave the node's label")


def _chosen_file(on_disk: OnDisk, selection: Selection) -> Path | None:
    """None stands for the defaults."""
    if not isinstance(on_disk, Source):
        raise InputError(*on_disk)
    if "" in on_disk.files:
        raise InputError(f"{on_disk.path} is a file; give --config-file-srcdir the ConfigMap's folder")
    key = on_disk.choices().pick(selection)
    return Path(on_disk.path, key).absolute() if key else None


def _link(link: Path, target: Path | None) -> bool:
    """Says whether the link has changed. A reader finds the old one or the new one, never neither."""
    try:
        if target is None:
            # Not /dev/null: the daemon takes a config that turns empty for a mistake, and keeps its last.
            target = link.with_name(".defaults").absolute()
            replace_file(target, "version: v1\n")
        if link.is_symlink() and link.readlink() == target:
            return False
        new = link.with_name(".new-link")
        new.unlink(missing_ok=True)
        new.symlink_to(target)
        new.replace(link)
    except OSError as error:
        raise MachineError(f"cannot link {link}: {error.strerror}; mount its folder writable") from error
    log.info("%s is now %s", link, target)
    return True


def _signal(program: str, number: int) -> None:
    """Finding none is no fault: a program reads the link as it starts, and nvdp sees it change."""
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if command_line.read_bytes().partition(b"\0")[0] == os.fsencode(program):
                os.kill(int(command_line.parent.name), number)
                log.info("sent signal %d to %s", number, program)
                return
