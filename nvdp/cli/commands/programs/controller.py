"""`nvdp controller` runs the fleet's controller, and turns signals into its request to stop."""

import signal
from typing import Any

from nvdp.cli import options, switch_flags
from nvdp.controller.controller_options import EVICT_GRACE_SECONDS, WEBHOOK_PORT, ControllerOptions
from nvdp.features.switches import OF_CONTROLLER
from nvdp.reporting import logs
from nvdp.support.workers import Workers


@options.command(
    "Run the controller, which sees the whole cluster. With --webhook-service it gives each new pod a model "
    "that it can run on. Of several replicas, only the holder of a Lease evicts or deletes pods."
)
@options.flag(
    "--webhook-service",
    "serve the webhook behind this Service; its Secret and MutatingWebhookConfiguration have the same name",
    options.object_name,
)
@options.flag("--webhook-port", "the webhook's HTTPS port", options.integer(1, 65535), WEBHOOK_PORT)
@options.flag("--names", "the aliases and the default model's label, as JSON from the chart")
@options.switch("--add-base", "add its base to an alias that is asked for alone")
@options.switch("--assign", "give a pod one of the models of a quota from `nvdp quota --assign`")
@options.switch("--closed-quotas", "under a closed quota, let a container see only the GPUs that it is given")
@switch_flags.of(OF_CONTROLLER)
@options.flag(
    "--evict-grace-seconds",
    "how long a fault must last before an eviction",
    options.seconds,
    EVICT_GRACE_SECONDS,
)
@options.flag(
    "--pod-namespace", "that of the Service and the Lease (default: the context's)", options.object_name
)
@options.flag("--lease", "its name (default: the Service's, or nvdp-controller)", options.object_name)
@options.flag("--metrics-address", "HOST:PORT for /metrics, /healthz and /readyz; off unless given")
@options.kubeconfig
@options.log
def command(log_format: str, log_level: str, **given: Any) -> None:
    from nvdp.controller.program import FleetController  # --help must work without the `cluster` extra

    logs.set_up(log_format, log_level)
    controller = FleetController(ControllerOptions(**given), Workers())
    for ending in (signal.SIGTERM, signal.SIGINT):
        signal.signal(ending, lambda *_: controller.stop())
    controller.run()
