"""This module reads the checkpoint, the kubelet's own record of its allocations.

No other record has init containers. Its format is internal to the kubelet, so any surprise means
"unreadable", never "empty".
"""

import re
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.model import BASE_ANNOTATION, Claim
from nvdp.planning.holders.allocation_state import Checkpoint
from nvdp.support.files import identity


class _Entry(msgspec.Struct):
    pod_uid: str = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    # By NUMA node, or a flat list on old kubelets.
    device_ids: dict[str, list[str]] | list[str] | None = msgspec.field(name="DeviceIDs")
    response: bytes | None = msgspec.field(name="AllocResp", default=None)


class _Data(msgspec.Struct):
    entries: list[_Entry] | None = msgspec.field(name="PodDeviceEntries")


class _File(msgspec.Struct):
    data: _Data = msgspec.field(name="Data")


def read(path: Path, before: Checkpoint | None = None) -> Checkpoint | None:
    version = identity(path)
    if version is None:
        return None
    if before and before.version == version and before.claims is not None:
        return before
    try:
        return Checkpoint(version, parse(path.read_bytes()))
    except OSError:
        return Checkpoint(version, None)


def parse(content: bytes) -> tuple[Claim, ...] | None:
    try:
        entries = msgspec.json.decode(content, type=_File).data.entries or ()
        return tuple(claim for entry in entries for claim in _claims(entry))
    except (ValueError, RecursionError, DecodeError):
        return None


def _claims(entry: _Entry) -> list[Claim]:
    device_ids = entry.device_ids or []
    if isinstance(device_ids, dict):
        # A device that is near several NUMA nodes stands under each.
        device_ids = list(dict.fromkeys(device_id for near in device_ids.values() for device_id in near))
    response = api.ContainerAllocateResponse.FromString(entry.response or b"")
    bases = [base for key, base in response.annotations.items() if key.startswith(BASE_ANNOTATION)]
    claim = Claim(
        resource=entry.resource,
        device_id="",
        holder=f"the pod with UID {entry.pod_uid}",
        container=entry.container,
        mps="CUDA_MPS_PIPE_DIRECTORY" in response.envs,
        channels=_channels(response),
        pod_uid=entry.pod_uid,
        base=bases[0] if bases else None,
    )
    return [claim._replace(device_id=device_id) for device_id in sorted(device_ids)]


def _channels(response: api.ContainerAllocateResponse) -> tuple[int, ...]:
    """IMEX channels, in each of the ways that one can be handed over."""
    names = [mount.container_path for mount in response.mounts]
    names += [device.container_path for device in response.devices]
    names += [device.name for device in response.cdi_devices]
    names += response.annotations.values()
    numbers = re.findall(r"(?:/imex/|imex-channels/channel|/imex-channel=)(\d{1,9})", " ".join(names))
    numbers += re.findall(r"\d{1,9}", response.envs.get("NVIDIA_IMEX_CHANNELS", ""))
    return tuple(sorted(set(map(int, numbers))))
