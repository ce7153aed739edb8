"""This module declares the options of `nvdp serve`.

They hold for the daemon's whole life, unlike the settings of the config, which can be edited.
"""

from dataclasses import dataclass, field
from pathlib import Path

from nvdp.config.files.envelope import Selection
from nvdp.config.reader import Overrides, read_text
from nvdp.config.settings import Flags
from nvdp.features.switches import Switch
from nvdp.hardware.cdi.specs import DYNAMIC_DIR
from nvdp.hardware.driver.client import POLL_SECONDS
from nvdp.kubelet.paths import KubeletPaths
from nvdp.planning.faults.health import HOLD_DOWN_SECONDS

NODE_LABEL = "nvidia.com/device-plugin.config"
FENCE_SECONDS = 15
SAMPLE_SECONDS = 5


@dataclass(frozen=True)
class Options:
    kubelet: KubeletPaths
    state_dir: Path
    config_path: Path | None = None
    selection: Selection = field(default_factory=Selection)
    overrides: Overrides = field(default_factory=dict)
    node_name: str | None = None
    node_label: str = NODE_LABEL
    switches: frozenset[Switch] = frozenset()
    fence_seconds: float = FENCE_SECONDS
    sample_seconds: float = SAMPLE_SECONDS
    metrics_address: str | None = None
    labels_file: Path | None = None
    reboot_marker: Path | None = None
    cdi_dir: Path = DYNAMIC_DIR
    hold_down_seconds: float = HOLD_DOWN_SECONDS
    poll_seconds: float = POLL_SECONDS
    stall_seconds: float = 30.0

    @property
    def alias_flags(self) -> Flags:
        """The flags about aliases, which no config can set. Any other is at its default here."""
        names = self.overrides.keys() & {"default_alias", "mixed_aliases"}
        return read_text("", {name: self.overrides[name] for name in names}).flags
