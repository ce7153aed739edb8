"""This module loads a built-in node or a file from `nvdp capture`, so that a command needs no GPU."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nvdp.model import Gpu, Node
from nvdp.planning.mig import geometry
from nvdp.support import stored
from nvdp.support.errors import InputError, closest

CAPTURE_VERSION = 1


class _Card(NamedTuple):
    product: str
    memory_mib: int
    reserved_mib: int | None  # from published `nvidia-smi -q` output; it varies a little with the driver
    compute: tuple[int, int]
    mig: bool = False
    nvlinks: int = 0
    clique: str | None = None


_A100 = _Card("NVIDIA A100-SXM4-40GB", 40960, 620, (8, 0), True, 12)
_T4 = _Card("Tesla T4", 15360, 393, (7, 5))
_CLIQUE = "00000000-0000-4000-8000-000000000001.1"
_BUILT_IN = {
    "workstation": [
        _Card("NVIDIA GeForce RTX 3090", 24576, 318, (8, 6)),
        _Card("NVIDIA GeForce RTX 4090", 24564, 354, (8, 9)),
    ],
    "a100-t4": [_A100] * 2 + [_T4] * 6,
    "8xa100": [_A100] * 8,
    "8xh100": [_Card("NVIDIA H100 80GB HBM3", 81559, 516, (9, 0), True, 18)] * 8,
    "gb200": [_Card("NVIDIA GB200", 189471, None, (10, 0), True, 18, _CLIQUE)] * 4,
}
NAMES = tuple(_BUILT_IN)


def load(name: str) -> Node:
    if name in _BUILT_IN:
        return _build(_BUILT_IN[name])
    try:
        return _checked(stored.decode(Node, Path(name).read_bytes(), CAPTURE_VERSION))
    except OSError as error:
        guess = closest(name, NAMES)
        fix = f'did you mean "{guess}"?' if guess else f"the built-in nodes are {', '.join(NAMES)}"
        raise InputError(f"--node {name}: {error.strerror}; {fix}") from None
    except ValueError as error:
        raise InputError(f"{name}: not a usable capture: {error}; make one with `nvdp capture`") from None


def capture(node: Node) -> str:
    return stored.encode(node, CAPTURE_VERSION)


def _checked(node: Node) -> Node:
    uuids = [unit.uuid for unit in node.units()]
    if len(set(uuids)) < len(uuids):
        raise ValueError("two devices have one UUID")
    if any((gpu.reserved_mib or 0) < 0 for gpu in node.gpus):
        raise ValueError("a GPU's reserved memory is negative")
    for profile in (profile for gpu in node.gpus for profile in gpu.profiles):
        if not profile.is_possible:
            raise ValueError(f"the profile {profile.name} has an impossible size")
    return node


def _build(cards: list[_Card]) -> Node:
    gpus = [
        Gpu(
            uuid=f"GPU-00000000-0000-4000-8000-{index:012x}",
            index=index,
            product=card.product,
            pci=f"0000:{0x10 * (index + 1):02x}:00.0",
            memory_mib=card.memory_mib,
            reserved_mib=card.reserved_mib,
            compute=card.compute,
            numa=(2 * index // len(cards) if len(cards) > 2 else 0,),
            nodes=(f"/dev/nvidia{index}",),
            mode="graphics" if "GeForce" in card.product else "compute",
            clique=card.clique,
            mig=False if card.mig else None,
            profiles=geometry.seven_slice_profiles(card.memory_mib) if card.mig else (),
        )
        for index, card in enumerate(cards)
    ]

    def link(a: Gpu, b: Gpu) -> int:
        pcie = 10 if a.numa != b.numa else 50 if a.index // 2 == b.index // 2 else 20
        return pcie + 100 * min(cards[a.index].nvlinks, cards[b.index].nvlinks)

    return Node(
        tuple(replace(a, links={b.uuid: link(a, b) for b in gpus if b is not a}) for a in gpus),
        driver="570.124.06",
        cuda="12.8",
        machine="simulated",
        control_nodes=("/dev/nvidiactl", "/dev/nvidia-uvm"),
        nodes_on_host=True,
        imex_channel_count=2048,
    )
