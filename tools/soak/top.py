"""This module compares `nvdp top --cluster` with what the stand-in driver was told. It does no I/O."""

from tools.soak.judge import Slot


def disagreements(top, holders, sick):
    """A sick GPU may not be sampled, so its holders are left out."""
    told = {holder.pod: holder.mib << 20 for holder in holders if holder.slot not in sick}
    shown = {
        row["pod"]: row["memoryUsedBytes"] or 0
        for row in top["containers"]
        if sick.isdisjoint(Slot(row["node"], int(index.partition(":")[0])) for index in row["gpus"])
    }
    found = [f"{entry['node']} did not answer: {entry['message']}" for entry in top["unanswered"]]
    for pod in sorted(told.keys() | shown.keys()):
        if shown.get(pod, 0) != told.get(pod, 0):
            found.append(f"{pod} has {shown.get(pod)} bytes, not {told.get(pod)}")
    return found
