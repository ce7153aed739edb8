"""Reports of a made-up node, by way of the real plan()."""

from nvdp.config.reader import read_text
from nvdp.features.status.node_report import report_of
from nvdp.model import Check, Claim, FailedCheck, Gpu, Node, Slice
from nvdp.planning.facts import Facts, Holders
from nvdp.planning.faults.fault import Cause, Fault, Kind
from nvdp.planning.plan import plan
from nvdp.reporting.view import ConfigStatus, View
from nvdp.support.reasons import Reason
from tests.support.configs import text_of
from tests.support.gpu_node import pci, uuid

GPU = "nvidia.com/gpu"


def whole(index):
    return Gpu(uuid(index), index, "Tesla T4", pci(index))


def cut(index, count):
    slices = tuple(Slice(f"MIG-{index}-{n}", n, "1g.5gb", gpu_instance=n) for n in range(count))
    return Gpu(uuid(index), index, "NVIDIA A100-SXM4-40GB", mig=True, slices=slices)


def held(index, pod, replica=None):
    device_id = uuid(index) if replica is None else f"{uuid(index)}::{replica}"
    return Claim(GPU, device_id, f"default/{pod}", "main", listed=True)


def report(config=(), *, boot="boot", gpus=None, unreadable=(), claims=(), problems=(), view=(), **facts):
    gpus = (whole(0), whole(1)) if gpus is None else tuple(gpus)
    node = Node(gpus=gpus, skipped=dict.fromkeys(unreadable, "no answer"), unreadable=unreadable)
    settings = read_text(text_of(dict(config)))
    worded = facts.get("faults", {}).items()
    facts["faults"] = {uuid: Fault((Cause(Kind.CHECK, problem=str(words)),)) for uuid, words in worded}
    made = plan(Facts(settings, node, holders=Holders(tuple(claims)), **facts))
    status = ConfigStatus(hash="0123456789ab", problems=tuple(problems))
    return report_of(View(plan=made, config=status, faults=facts["faults"], **dict(view)), boot)


def failing(check, index, problem, withdraws=False):
    """The part of a view for one failed check."""
    gpu = "" if check == "missingGpu" else uuid(index)
    failed = FailedCheck(Check(check), Reason(problem, "Failed"), pci(index), gpu, problem, withdraws)
    return {"failed_checks": (failed,)}
