"""`nvdp demo` lets someone with no GPU and no cluster watch the real daemon work."""

from nvdp.cli import options
from nvdp.cli.render import node_tables, top_tables
from nvdp.reporting import logs
from nvdp.simulation import demo


@options.command("Run the real daemon on simulated nodes and an embedded kubelet, and narrate.")
def command() -> None:
    logs.set_up("text", "error")
    demo.run(node_tables.status_tables, lambda top: "\n\n".join(top_tables.sections(top)))
