"""The kubelet's own record of its bookings. The format is internal, so any surprise means "unreadable"."""

import base64
import json
import re
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.model import Claim
from nvdp.planning.allocation_state import Checkpoint
from nvdp.support.files import identity


def read(path: Path, before: Checkpoint | None = None) -> Checkpoint | None:
    version = identity(path)
    if version is None:
        return None
    if before and before.version == version and before.claims is not None:
        return before
    try:
        entries = json.loads(path.read_bytes())["Data"]["PodDeviceEntries"] or ()
        return Checkpoint(version, tuple(claim for entry in entries for claim in _claims(entry)))
    except (OSError, ValueError, LookupError, TypeError, DecodeError):
        return Checkpoint(version, None)


def _claims(entry: Any) -> list[Claim]:
    by_numa = entry["DeviceIDs"] or []  # a flat list on old kubelets
    ids = [i for ids in by_numa.values() for i in ids] if isinstance(by_numa, dict) else by_numa
    answer = api.ContainerAllocateResponse.FromString(base64.b64decode(entry.get("AllocResp") or ""))
    mps, holder = "CUDA_MPS_PIPE_DIRECTORY" in answer.envs, f"the pod with UID {entry['PodUID']}"
    channels = _channels(answer)
    return [
        Claim(str(entry["ResourceName"]), str(i), holder, str(entry["ContainerName"]), False, mps, channels)
        for i in ids
    ]


def _channels(answer: api.ContainerAllocateResponse) -> tuple[int, ...]:
    """IMEX channels, in each of the ways that one can be handed over."""
    paths = [mount.container_path for mount in answer.mounts] + [d.container_path for d in answer.devices]
    names = [device.name for device in answer.cdi_devices] + list(answer.annotations.values())
    found = re.findall(r"(?:/imex/|imex-channels/channel|/imex-channel=)(\d{1,9})", " ".join(paths + names))
    found += re.findall(r"\d{1,9}", answer.envs.get("NVIDIA_IMEX_CHANNELS", ""))
    return tuple(sorted(set(map(int, found))))
