"""A stand-in `nvidia-ctk cdi generate`, which reads the GPUs through NVML.

Like the real one, it refuses flags that its release (FAKE_CTK_RELEASE) lacks, fails on one dead GPU, passes
over device nodes that are absent, and writes the lowest spec version that it can.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import pynvml as nvml

FLAGS_SINCE = {
    13: ("output", "vendor", "class", "mode", "device-name-strategy", "driver-root", "nvidia-ctk-path"),
    15: ("dev-root",),
    16: ("nvidia-cdi-hook-path",),
    18: ("feature-flag", "disable-hook"),
    19: ("device-id",),
}
REPEATABLE = ("feature-flag", "disable-hook", "device-id")


def parse_arguments():
    release = int(os.environ.get("FAKE_CTK_RELEASE", "1.20").split(".")[1])
    assert sys.argv[1:3] == ["cdi", "generate"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for since, flags in FLAGS_SINCE.items():
        for flag in flags:
            if since <= release:
                parser.add_argument(f"--{flag}", action="append" if flag in REPEATABLE else "store")
    arguments, unknown = parser.parse_known_args(sys.argv[3:])
    if unknown:
        sys.exit(f"flag provided but not defined: {unknown[0][1:].partition('=')[0]}")
    return vars(arguments)


def nodes_by_uuid(index):
    gpu = nvml.nvmlDeviceGetHandleByIndex(index)
    minor = nvml.nvmlDeviceGetMinorNumber(gpu)
    slices = {}
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        try:
            mig_device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
        except nvml.NVMLError_NotFound:
            continue
        table = Path(os.environ["FAKE_NVML_STATE"]).parent / "proc/driver/nvidia-caps/mig-minors"
        capabilities = dict(line.split() for line in table.read_text().splitlines())
        instance = f"gpu{minor}/gi{nvml.nvmlDeviceGetGpuInstanceId(mig_device)}"
        minors = (capabilities[f"{instance}/{leaf}"] for leaf in ("access", "ci0/access"))
        nodes = [f"/dev/nvidia{minor}", *(f"/dev/nvidia-caps/nvidia-cap{number}" for number in minors)]
        slices[nvml.nvmlDeviceGetUUID(mig_device)] = nodes
    return slices or {nvml.nvmlDeviceGetUUID(gpu): [f"/dev/nvidia{minor}"]}


def device_nodes(paths, dev_root):
    present = [path for path in paths if os.path.exists(dev_root + path)]
    return [{"path": path} | ({"hostPath": dev_root + path} if dev_root else {}) for path in present]


def main():
    arguments = parse_arguments()
    if arguments["class"] != "gpu":
        sys.exit("invalid device, empty device edits")
    driver_root = arguments["driver_root"].rstrip("/")
    dev_root = (arguments.get("dev_root") or arguments["driver_root"]).rstrip("/")
    if os.path.exists(nvml_library := f"{driver_root}/usr/lib64/libnvidia-ml.so.1"):
        nvml.nvmlLib = nvml.CDLL(nvml_library)
    nvml.nvmlInit()
    chosen = {int(device_id.partition(":")[0]) for device_id in arguments.get("device_id") or ()}
    devices = [
        {"name": uuid, "containerEdits": {"deviceNodes": device_nodes(paths, dev_root)}}
        for index in sorted(chosen) or range(nvml.nvmlDeviceGetCount())
        for uuid, paths in nodes_by_uuid(index).items()
    ]
    library = f"/usr/lib64/libcuda.so.{nvml.nvmlSystemGetDriverVersion()}"
    mount = {"hostPath": driver_root + library, "containerPath": library}
    hook = arguments.get("nvidia_cdi_hook_path") or arguments["nvidia_ctk_path"]
    spec = {
        "cdiVersion": "0.5.0" if dev_root else "0.3.0",
        "kind": f"{arguments['vendor']}/gpu",
        "devices": devices,
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "mounts": [mount | {"options": ["ro", "nosuid", "nodev", "bind"]}],
            "hooks": [
                {"hookName": "createContainer", "path": hook, "args": [Path(hook).name, "update-ldcache"]}
            ],
        },
    }
    Path(arguments["output"]).write_text(json.dumps(spec))


try:
    main()
except nvml.NVMLError as error:
    sys.exit(f"failed to generate CDI spec: failed to create device CDI specs: {error}")
