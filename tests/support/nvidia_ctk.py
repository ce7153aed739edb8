"""A stand-in nvidia-ctk. It takes only flags that the real one has, and reads the GPUs through NVML."""

import argparse
import json
import os
import sys
from pathlib import Path

import pynvml as nvml

parser = argparse.ArgumentParser(allow_abbrev=False)
if sys.argv[1:4] == ["cdi", "transform", "root"]:
    for flag in ("from", "to", "input", "output", "relative-to"):
        parser.add_argument(f"--{flag}", required=True)
    given = vars(parser.parse_args(sys.argv[4:]))
    old, new = (f'"hostPath": "{given[end].rstrip("/")}/' for end in ("from", "to"))
    Path(given["output"]).write_text(Path(given["input"]).read_text().replace(old, new))
    sys.exit()

assert sys.argv[1:3] == ["cdi", "generate"]
for flag in ("output", "vendor", "class", "mode", "device-name-strategy", "driver-root", "dev-root"):
    parser.add_argument(f"--{flag}", required=True)
for flag in ("nvidia-cdi-hook-path", "feature-flag", "disable-hook", "device-id"):
    parser.add_argument(f"--{flag}", action="append")
given = vars(parser.parse_args(sys.argv[3:]))
if given["class"] != "gpu":
    sys.exit("invalid device, empty device edits")

nvml.nvmlInit()
minors = dict(
    line.split()
    for line in Path(os.environ["FAKE_NVML_STATE"])
    .with_name("proc")
    .joinpath("driver/nvidia-caps/mig-minors")
    .read_text()
    .splitlines()
)
indices = {int(each.partition(":")[0]) for each in given["device_id"] or ()} or range(
    nvml.nvmlDeviceGetCount()
)
nodes = {}
for gpu in map(nvml.nvmlDeviceGetHandleByIndex, indices):
    minor, slices = nvml.nvmlDeviceGetMinorNumber(gpu), {}
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        try:
            uuid = nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot))
        except nvml.NVMLError:
            continue
        caps = (minors[f"gpu{minor}/gi{slot + 1}/{leaf}"] for leaf in ("access", "ci0/access"))
        slices[uuid] = [f"/dev/nvidia{minor}", *(f"/dev/nvidia-caps/nvidia-cap{cap}" for cap in caps)]
    nodes |= slices or {nvml.nvmlDeviceGetUUID(gpu): [f"/dev/nvidia{minor}"]}

library = f"/usr/lib64/libcuda.so.{nvml.nvmlSystemGetDriverVersion()}"
spec = {
    "cdiVersion": "0.5.0",
    "kind": f"{given['vendor']}/gpu",
    "devices": [
        {
            "name": name,
            "containerEdits": {
                "deviceNodes": [{"path": p, "hostPath": given["dev_root"] + p} for p in paths]
            },
        }
        for name, paths in nodes.items()
    ],
    "containerEdits": {"mounts": [{"hostPath": given["driver_root"] + library, "containerPath": library}]},
}
Path(given["output"]).write_text(json.dumps(spec))
