"""This is the table of switches: the optional features of the daemon and of the controller.

Each row gives a program its flag, starts the feature, and words the warning about a missing right. A test
holds the chart's variables and rights to it. So a new switch is one folder, one row and its chart value.
"""

from typing import NamedTuple

from nvdp.kube.purpose import Purpose


class Switch(NamedTuple):
    flag: str
    description: str
    chart_value: str
    rights: tuple[str, ...]
    needs: tuple[str, ...] = ()  # flags of `nvdp serve`
    feature: str = ""  # the daemon's Feature, as "module:class", which is imported only if it is wanted

    @property
    def variable(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_").upper()

    def purpose(self, job: str) -> Purpose:
        """`job` completes "cannot ..."."""
        return Purpose(job, f"{self.chart_value}=true")


_WRITE_NODE = ("get nodes", "patch nodes/status")
_SEE_PODS = ("list pods", "watch pods")
_SEND_EVENTS = ("create events", "patch events")

FENCE = Switch(
    "--fence",
    "set a name to 0 on the Node before a planned change takes its devices",
    chart_value="fence.enabled",
    rights=(*_WRITE_NODE, "watch nodes", *_SEE_PODS),
    needs=("--node-name",),
    feature="nvdp.features.fence.node_fence:FenceFeature",
)
STATUS = Switch(
    "--publish-status",
    "show the GPUs' state as Node conditions, Events and an annotation",
    chart_value="status.enabled",
    rights=(*_WRITE_NODE, *_SEE_PODS, *_SEND_EVENTS),
    needs=("--node-name",),
    feature="nvdp.features.status.publisher:StatusFeature",
)
REMOTE_COMMANDS = Switch(
    "--remote-commands",
    "take the commands that are sent with --on through the Node",
    chart_value="remoteCommands.enabled",
    rights=(*_WRITE_NODE, "watch nodes"),
    needs=("--node-name",),
    feature="nvdp.features.remote.remote_commands:RemoteFeature",
)
EVICT_ON_FAULT = Switch(
    "--evict-on-fault",
    "evict the pods of a faulty GPU, within their disruption budgets",
    chart_value="recovery.evict",
    rights=("create pods/eviction", *_SEND_EVENTS),
    needs=(STATUS.flag,),
)
EVICT_OVER_SHARE = Switch(
    "--evict-over-share",
    "evict a pod that has used more than its share of a GPU's memory for 30 s",
    chart_value="recovery.evictOverShare",
    rights=("create pods/eviction", *_SEND_EVENTS),
    needs=(STATUS.flag,),
)
DELETE_REJECTED_PODS = Switch(
    "--delete-rejected-pods",
    "delete the GPU pods that a kubelet has rejected, as after a reboot",
    chart_value="recovery.deleteRejected",
    rights=("delete pods",),
)

OF_DAEMON = (FENCE, STATUS, REMOTE_COMMANDS)
OF_CONTROLLER = (EVICT_ON_FAULT, EVICT_OVER_SHARE, DELETE_REJECTED_PODS)
