"""`nvdp status` shows the daemon's account of its node, or with --cluster what every node has published."""

import json
from pathlib import Path

from nvdp.cli import cluster_status, options, render
from nvdp.daemon import control_socket
from nvdp.reporting.json_formats import StatusDocument
from nvdp.support.errors import InputError


@options.command("Ask the running daemon what it offers, who holds it and what waits.")
@options.output
@options.state_dir
@options.switch("--cluster", "ask the API server about every node instead; the daemons need --publish-status")
@options.flag("--selector -l", "with --cluster, only the nodes that have these labels")
@options.cluster
def command(
    output: str,
    state_dir: Path,
    cluster: bool,
    selector: str | None,
    kubeconfig: str | None,
    context: str | None,
    resource: tuple[str, ...],
) -> None:
    if cluster:
        cluster_status.show(
            kubeconfig=kubeconfig, context=context, output=output, selector=selector, resources=resource
        )
        return
    if selector:
        raise InputError("--selector chooses among the cluster's nodes; add --cluster")
    if output == "json":  # as it came, since a newer daemon may send keys that are unknown here
        print(json.dumps(control_socket.ask(state_dir, control_socket.Status()), indent=2))
    else:
        print(
            render.status_tables(control_socket.ask_for(StatusDocument, state_dir, control_socket.Status()))
        )
