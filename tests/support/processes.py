"""This module reads from /proc what a process takes up."""

import os
from contextlib import suppress
from pathlib import Path


def children(pid):
    pids = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text():
                pids.append(int(status.parent.name))
    return pids


def resident_mib(pid):
    """With its children."""
    total = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    for child in children(pid):
        with suppress(OSError):
            total += resident_mib(child)
    return total


def count(pid, kind):
    """Of "task" (threads) or "fd" (descriptors)."""
    return len(os.listdir(f"/proc/{pid}/{kind}"))
