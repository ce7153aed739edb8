"""`nvdp serve`"""

import logging
import signal

from nvdp.cli import arguments, nodes
from nvdp.daemon.daemon import Daemon
from nvdp.daemon.options import NODE_LABEL, Options
from nvdp.hardware import catalog, cdi
from nvdp.kubelet.paths import KubeletPaths
from nvdp.reporting import logs
from nvdp.simulation.node import SimulatedNode
from nvdp.support.errors import NvdpError
from nvdp.support.threads import Workers

log = logging.getLogger(__name__)


def parser() -> arguments.Parser:
    parser = arguments.Parser("serve", "Run the device plugin. SIGHUP reads the config again.")
    parser.config_flags()
    parser.flag("--node-name", "this node; with it, the node's label picks one of several configs")
    parser.flag("--node-label", "that label", default=NODE_LABEL)
    parser.kubelet_flags()
    parser.state_dir_flag()
    parser.flag("--metrics-address", "HOST:PORT for /metrics, /healthz and /readyz; off unless given")
    parser.flag("--labels-file", "write node labels here for Node Feature Discovery", arguments.path)
    text = "exists while a MIG mode change needs a reset (default: reboot-required in the state folder)"
    parser.flag("--reboot-marker-file", text, arguments.path)
    parser.flag("--cdi-dir", "where CDI specs are written", arguments.path, cdi.DYNAMIC_DIR)
    parser.flag("--node", nodes.NODE_HELP)
    parser.log_flags()
    return parser


def main(argv: list[str]) -> None:
    found = parser().read(argv)
    logs.set_up(found.log_format, found.log_level)
    options = Options(
        KubeletPaths.of(found.kubelet_socket, found.pod_resources_socket),
        found.state_dir,
        found.config_file,
        arguments.selection_of(found),
        found.overrides,
        found.node_name or None,
        found.node_label,
        found.metrics_address,
        found.labels_file,
        found.reboot_marker_file,
        found.cdi_dir,
    )
    if found.node:
        log.warning("serving the simulated node %s: pods get no real GPU", found.node)
    workers = Workers()
    simulated = SimulatedNode(catalog.load(found.node), workers.wake) if found.node else None
    daemon = Daemon(options, workers, simulated, simulated)
    for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(ending, lambda *_: daemon.stop())
    signal.signal(signal.SIGHUP, lambda *_: daemon.reload())
    try:
        daemon.run()
    except NvdpError as error:
        for problem in str(error).splitlines():
            log.error("%s", problem)
        raise SystemExit(error.exit_status) from None
