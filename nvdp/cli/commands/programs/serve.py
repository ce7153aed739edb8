"""`nvdp serve` runs the daemon, and turns signals into its requests to stop and to reload."""

import gc
import logging
import signal
from contextlib import suppress
from pathlib import Path

import click

from nvdp.cli import nodes, options
from nvdp.config import reader
from nvdp.daemon.daemon import Daemon
from nvdp.daemon.serve_options import EVICT_GRACE_SECONDS, FENCE_SECONDS, NODE_LABEL, SAMPLE_SECONDS, Options
from nvdp.hardware import catalog
from nvdp.hardware.cdi import specs
from nvdp.kubelet.paths import KubeletPaths
from nvdp.reporting import logs
from nvdp.simulation.node import SimulatedNode
from nvdp.support.errors import NvdpError
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)
TERMINATION_LOG = Path("/dev/termination-log")


@options.command("Run the device plugin. SIGHUP reads the config again.")
@options.config
@options.flag("--node-name", "this node; with it, the node's label picks one of several configs")
@options.flag("--node-label", "that label", default=NODE_LABEL)
@options.switch("--fence", "set a name to 0 on the Node before a planned change takes its devices")
@options.flag(
    "--fence-timeout", "the seconds after which the change goes ahead", options.seconds, FENCE_SECONDS
)
@options.switch("--publish-status", "show the GPUs' state as Node conditions, Events and an annotation")
@options.switch("--evict-on-fault", "evict the pods of a faulty GPU, within their disruption budgets")
@options.flag(
    "--evict-grace-seconds", "how long a fault must last before that", options.seconds, EVICT_GRACE_SECONDS
)
@options.switch(
    "--delete-rejected-pods", "delete the GPU pods that the kubelet has rejected, as after a reboot"
)
@options.switch("--remote-commands", "take the commands that are sent with --on through the Node")
@options.flag(
    "--sample-seconds",
    "how often GPU use is measured; 0 turns that off",
    options.seconds,
    SAMPLE_SECONDS,
)
@options.kubelet
@options.state_dir
@options.flag("--metrics-address", "HOST:PORT for /metrics, /healthz and /readyz; off unless given")
@options.flag("--labels-file", "write node labels here for Node Feature Discovery", options.path)
@options.flag(
    "--reboot-marker-file",
    "exists while a MIG mode change needs a reset (default: reboot-required in the state folder)",
    options.path,
)
@options.flag("--cdi-dir", "where CDI specs are written", options.path, specs.DYNAMIC_DIR)
@options.flag("--node", nodes.NODE_HELP)
@options.log
def command(
    config: options.ConfigOptions,
    node_name: str | None,
    node_label: str,
    fence: bool,
    fence_timeout: float,
    publish_status: bool,
    evict_on_fault: bool,
    evict_grace_seconds: float,
    delete_rejected_pods: bool,
    remote_commands: bool,
    sample_seconds: float,
    kubelet: KubeletPaths,
    state_dir: Path,
    metrics_address: str | None,
    labels_file: Path | None,
    reboot_marker_file: Path | None,
    cdi_dir: Path,
    node: str | None,
    log_format: str,
    log_level: str,
) -> None:
    api_switches = {
        "--fence": fence,
        "--publish-status": publish_status,
        "--evict-on-fault": evict_on_fault,
        "--delete-rejected-pods": delete_rejected_pods,
        "--remote-commands": remote_commands,
    }
    for name, is_on in api_switches.items():
        if is_on and not node_name:
            raise click.UsageError(f"{name} needs --node-name")
    switch = {name: given for name, given in config.overrides.items() if name == "mixed_aliases"}
    if reader.read_text("", switch).flags.mixed_aliases and not fence:
        raise click.UsageError("--mixed-aliases needs --fence")
    logs.set_up(log_format, log_level)
    daemon_options = Options(
        kubelet=kubelet,
        state_dir=state_dir,
        config_path=config.file,
        selection=config.selection,
        overrides=config.overrides,
        node_name=node_name or None,
        node_label=node_label,
        fence=fence,
        fence_seconds=fence_timeout,
        publish_status=publish_status,
        evict_on_fault=evict_on_fault,
        evict_grace_seconds=evict_grace_seconds,
        delete_rejected_pods=delete_rejected_pods,
        remote_commands=remote_commands,
        sample_seconds=sample_seconds,
        metrics_address=metrics_address,
        labels_file=labels_file,
        reboot_marker=reboot_marker_file,
        cdi_dir=cdi_dir,
    )
    workers = Workers()
    simulated = SimulatedNode(catalog.load(node), workers.wake) if node else None
    if simulated:
        log.warning("serving the simulated node %s: pods get no real GPU", node)
    _run(Daemon(daemon_options, workers, simulated, simulated))


def _run(daemon: Daemon) -> None:
    for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(ending, lambda *_: daemon.stop())
    signal.signal(signal.SIGHUP, lambda *_: daemon.reload())
    gc.freeze()  # a full collection holds up admission, and would mostly walk the imported modules
    try:
        daemon.run()
    except NvdpError as error:
        for problem in str(error).splitlines():
            log.error("%s", problem)
        # The kubelet makes this file in a pod, and shows its text in the container's status.
        with suppress(OSError), TERMINATION_LOG.open("r+", errors="backslashreplace") as file:
            file.write(f"{error}\n")
        raise SystemExit(error.exit_status) from None
