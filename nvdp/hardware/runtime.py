"""This module provides the files that the container runtime needs for a device: device nodes and CDI specs.

RuntimeFiles is how the rest of nvdp asks for them, so that a simulated node can answer too.
"""

from pathlib import Path
from typing import Protocol

from nvdp.config.settings import Flags
from nvdp.hardware import device_nodes, gpu_operator
from nvdp.hardware.cdi import specs
from nvdp.model import Node
from nvdp.planning.facts import Cdi


class RuntimeFiles(Protocol):
    def missing_channels(self, flags: Flags, channels: list[int], *, create: bool) -> dict[int, str]: ...

    def resolve_cdi(self, flags: Flags, node: Node, *, generate: bool) -> Cdi: ...


class HostRuntimeFiles:
    def __init__(self, cdi_dir: Path = specs.DYNAMIC_DIR) -> None:
        self._cdi_dir = cdi_dir

    def missing_channels(self, flags: Flags, channels: list[int], *, create: bool) -> dict[int, str]:
        flags = gpu_operator.apply_driver_ready(flags)  # a command passes the flags as they were given
        problems = {n: device_nodes.channel_problem(flags, n, create=create) for n in channels}
        return {channel: problem for channel, problem in problems.items() if problem}

    def resolve_cdi(self, flags: Flags, node: Node, *, generate: bool) -> Cdi:
        problem = specs.write_specs(flags, node, self._cdi_dir) if generate else Cdi().problem
        return specs.resolve(flags, node, self._cdi_dir)._replace(problem=problem)
