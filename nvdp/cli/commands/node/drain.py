"""`nvdp drain` empties one card, where `kubectl drain` would empty the whole node."""

import re
import time
from math import inf

import click

from nvdp.cli import daemon_access, options
from nvdp.cli.commands.node.cordon import print_cordon
from nvdp.cli.daemon_access import DaemonAddress
from nvdp.config.fields import Field, Invalid
from nvdp.daemon.control_socket import Cordon, CordonReply, ask_for
from nvdp.support.errors import quoted


def _duration(field: Field) -> float:
    """In seconds, from a bare number or from kubectl's spelling."""
    number = r"([0-9]{1,6}(?:\.[0-9]+)?)"
    match = re.fullmatch(f"(?:{number}h)?(?:{number}m)?(?:{number}s?)?", field.text())
    if not match:
        raise Invalid(f"expected a time such as 90s, 5m or 1h30m, but found {quoted(field.text())}")
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True))


@options.command(
    "Cordon one GPU, evict its pods with your own rights, and wait until they are gone. Disruption budgets "
    "are obeyed. GPU is an index, a UUID or a PCI address."
)
@click.argument("gpu")
@options.flag("--reason", "why, for whoever reads `nvdp status` (required)")
@options.switch("--force", "also evict pods that no controller would replace")
@options.flag("--timeout", "give up after this long, such as 90s or 5m; without it, wait for ever", _duration)
@options.switch("--dry-run", "only show what would be done")
@daemon_access.flags
def command(
    gpu: str, reason: str | None, force: bool, timeout: float | None, dry_run: bool, daemon: DaemonAddress
) -> None:
    from nvdp.cli.commands.node.gpu_drain import GpuDrain  # it needs the `cluster` extra, and --help does not

    if not reason:
        raise click.UsageError("--reason is required, so that others know why the GPU is out")
    cordon = Cordon(gpu, reason)
    with daemon.with_api() as (channel, api):
        drain = GpuDrain(
            channel, api, gpu, daemon.node, force=force, deadline=time.monotonic() + (timeout or inf)
        )
        pods = drain.pods()  # first, so that a missing right or a wrong name changes nothing
        if dry_run:
            print(f"{drain.name} would be cordoned.")
            drain.check_evictable(pods)
            for pod in pods:
                print(f"{pod.metadata.path} would be evicted.")
            return
        print_cordon(ask_for(CordonReply, channel, cordon), daemon)
        drain.run()
