"""`nvdp status` shows the daemon's account of its node, or with --cluster what every node has published."""

import json

from nvdp.cli import daemon_access, options
from nvdp.cli.commands.fleet import cluster_status
from nvdp.cli.daemon_access import DaemonAddress
from nvdp.cli.render import node_tables
from nvdp.daemon import control_socket
from nvdp.reporting.json_formats import StatusDocument
from nvdp.support.errors import InputError


@options.command("Ask the running daemon what it offers, who holds it and what waits.")
@options.output
@daemon_access.flags
@options.switch("--cluster", "ask the API server about every node instead; the daemons need --publish-status")
@options.flag("--selector -l", "with --cluster, only the nodes that have these labels")
@options.switch(
    "--strict", "with --cluster, exit with 2 if any node has a problem", variables="NVDP_STATUS_STRICT"
)
@options.resources
def command(
    output: str,
    daemon: DaemonAddress,
    cluster: bool,
    selector: str | None,
    strict: bool,
    resource: tuple[str, ...],
) -> None:
    if cluster and not daemon.node:  # under kubectl, --cluster is the default
        cluster_status.show(
            kubeconfig=daemon.kubeconfig,
            context=daemon.context,
            output=output,
            selector=selector,
            resources=resource,
            strict=strict,
        )
        return
    if selector or strict:
        fix = "leave out --on" if daemon.node else "add --cluster"
        raise InputError(f"{'--selector' if selector else '--strict'} is about the cluster's nodes; {fix}")
    if output == "json":  # as it came, since a newer daemon may send keys that are unknown here
        print(json.dumps(daemon.ask(control_socket.Status()), indent=2))
    else:
        print(node_tables.status_tables(daemon.ask_for(StatusDocument, control_socket.Status())))
