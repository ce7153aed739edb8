"""The daemon's own settings: those that hold for its whole life, unlike the config."""

from pathlib import Path
from typing import NamedTuple

from nvdp.config.envelope import Selection
from nvdp.config.reader import Overrides
from nvdp.hardware.cdi import DYNAMIC_DIR
from nvdp.hardware.client import POLL_SECONDS
from nvdp.kubelet.paths import KubeletPaths
from nvdp.model import EMPTY
from nvdp.planning.health import HOLD_DOWN_SECONDS

NODE_LABEL = "nvidia.com/device-plugin.config"


class Options(NamedTuple):
    kubelet: KubeletPaths
    state_dir: Path
    config_path: Path | None = None
    selection: Selection = Selection()
    overrides: Overrides = EMPTY
    node_name: str | None = None
    node_label: str = NODE_LABEL
    metrics_address: str | None = None
    labels_file: Path | None = None
    reboot_marker: Path | None = None
    cdi_dir: Path = DYNAMIC_DIR
    hold_down_seconds: float = HOLD_DOWN_SECONDS
    poll_seconds: float = POLL_SECONDS
    stall_seconds: float = 30.0
