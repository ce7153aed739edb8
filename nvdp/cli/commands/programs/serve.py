"""`nvdp serve` runs the daemon, and turns signals into its requests to stop and to reload."""

import gc
import logging
import os
import signal
from contextlib import suppress
from pathlib import Path

import click

from nvdp.cli import nodes, options, switch_flags
from nvdp.config.fields import BOOLEANS
from nvdp.daemon.daemon import Daemon
from nvdp.daemon.serve_options import FENCE_SECONDS, NODE_LABEL, SAMPLE_SECONDS, Options
from nvdp.features.switches import FENCE, OF_CONTROLLER, OF_DAEMON, Switch
from nvdp.hardware import catalog
from nvdp.hardware.cdi import specs
from nvdp.kubelet.paths import KubeletPaths
from nvdp.reporting import logs
from nvdp.simulation.node import SimulatedNode
from nvdp.support.errors import NvdpError
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)
TERMINATION_LOG = Path("/dev/termination-log")


class _ServeCommand(options.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A daemon that skipped one of the controller's switches would leave its user unprotected."""
        typed = {"--" + word.partition("=")[0].lstrip("-") for word in args if word.startswith("-")}
        for switch in () if ctx.resilient_parsing else OF_CONTROLLER:
            is_set = BOOLEANS.get(os.environ.get(switch.variable, "").lower())
            if is_set or switch.flag in typed:
                needs = "".join(f", and keep {flag} here" for flag in switch.needs)
                ctx.fail(
                    f"{switch.flag} (${switch.variable}) belongs to the controller: set the chart value "
                    f"{switch.chart_value}=true, or run `nvdp controller {switch.flag}`{needs}"
                )
        return super().parse_args(ctx, args)


@click.command(
    cls=_ServeCommand, help="Run the device plugin. SIGHUP reads the config again.", options_metavar="[FLAGS]"
)
@options.config
@options.flag("--node-name", "this node; with it, the node's label picks one of several configs")
@options.flag("--node-label", "that label", default=NODE_LABEL)
@switch_flags.of(OF_DAEMON)
@options.flag(
    "--fence-timeout", "the seconds after which a fenced change goes ahead", options.seconds, FENCE_SECONDS
)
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
    switches: frozenset[Switch],
    fence_timeout: float,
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
    daemon_options = Options(
        kubelet=kubelet,
        state_dir=state_dir,
        config_path=config.file,
        selection=config.selection,
        overrides=config.overrides,
        node_name=node_name or None,
        node_label=node_label,
        switches=switches,
        fence_seconds=fence_timeout,
        sample_seconds=sample_seconds,
        metrics_address=metrics_address,
        labels_file=labels_file,
        reboot_marker=reboot_marker_file,
        cdi_dir=cdi_dir,
    )
    _check_needs(daemon_options)
    logs.set_up(log_format, log_level)
    workers = Workers()
    simulated = SimulatedNode(catalog.load(node), workers.wake) if node else None
    if simulated:
        log.warning("serving the simulated node %s: pods get no real GPU", node)
    _run(Daemon(daemon_options, workers, simulated, simulated))


def _check_needs(chosen: Options) -> None:
    given = {switch.flag for switch in chosen.switches} | ({"--node-name"} if chosen.node_name else set())
    needs = {switch.flag: switch.needs for switch in sorted(chosen.switches)}
    if chosen.alias_flags.mixed_aliases:
        needs["--mixed-aliases"] = (FENCE.flag,)
    for flag, needed in needs.items():
        if missing := [other for other in needed if other not in given]:
            raise click.UsageError(f"{flag} needs {' and '.join(missing)}")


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
