"""The daemon's own settings: those that hold for its whole life, unlike the config."""

from dataclasses import dataclass, field
from pathlib import Path

from nvdp.config.envelope import Selection
from nvdp.config.reader import Overrides
from nvdp.hardware.monitor import POLL_SECONDS
from nvdp.kubelet.paths import KubeletPaths
from nvdp.planning.health import HOLD_DOWN_SECONDS


@dataclass(frozen=True)
class Options:
    kubelet: KubeletPaths
    state_dir: Path
    config_path: Path | None = None
    selection: Selection = field(default_factory=Selection)
    overrides: Overrides = field(default_factory=dict)
    node_name: str | None = None
    node_label: str = "nvidia.com/device-plugin.config"
    metrics_address: str | None = None
    labels_file: Path | None = None
    reboot_marker: Path | None = None
    hold_down_seconds: float = HOLD_DOWN_SECONDS
    poll_seconds: float = POLL_SECONDS
    stall_seconds: float = 30.0
