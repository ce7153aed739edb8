"""This module stores what nvdp has served, and to whom, so that a restart cannot book a GPU twice."""

from dataclasses import dataclass, field
from pathlib import Path

from nvdp.kubelet.plan_store import History
from nvdp.model import Claim
from nvdp.planning.facts import ServedAs
from nvdp.planning.holders.allocation_state import AdmittedPod
from nvdp.planning.holders.processes import DeviceUse
from nvdp.support.reasons import Reason
from nvdp.support.state_file import StateFile


@dataclass(frozen=True)
class SavedServing:
    """served.json"""

    boot: str
    kubelet: str  # its socket
    forms: dict[str, ServedAs] = field(default_factory=dict)
    names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class SavedHolders:
    """holders.json"""

    boot: str
    kubelet: str
    pods: dict[str, AdmittedPod] = field(default_factory=dict)
    uses: dict[str, DeviceUse] = field(default_factory=dict)
    overridden: frozenset[Claim] = frozenset()


class HistoryFiles:
    """What nvdp knows of holders counts only within one boot, and for one kubelet."""

    def __init__(self, state_dir: Path, boot: str, kubelet_socket: Path) -> None:
        self._boot = boot
        self._kubelet = str(kubelet_socket)
        self._serving = StateFile(state_dir / "served.json", SavedServing)
        self._holders = StateFile(state_dir / "holders.json", SavedHolders)

    def load(self) -> tuple[History, dict[str, AdmittedPod]]:
        serving = self._serving.load()
        if serving is None or (serving.boot, serving.kubelet) != (self._boot, self._kubelet):
            serving = SavedServing(self._boot, self._kubelet)
        holders = self._holders.load()
        if holders is None or (holders.boot, holders.kubelet) != (self._boot, self._kubelet):
            holders = SavedHolders(self._boot, self._kubelet)
        return History(serving.forms, holders.uses, holders.overridden, serving.names), holders.pods

    def save(self, history: History, pods: dict[str, AdmittedPod]) -> list[Reason]:
        self._serving.save(SavedServing(self._boot, self._kubelet, history.served, history.names))
        self._holders.save(SavedHolders(self._boot, self._kubelet, pods, history.uses, history.overridden))
        return [file.problem for file in (self._serving, self._holders) if file.problem]
