"""This module builds a GPU node as a plugin sees it, since no test may need a GPU.

It has the stand-in NVML library, whose state a test changes through `GpuNode.state`, and the driver's files
under one root.
"""

import ctypes as c
import fcntl
import importlib.metadata
import importlib.util
import mmap
import os
import re
import shutil
import stat
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from tests.support.nvml_use import Use

OWN_LIBRARY_PATH = os.environ.get("LD_LIBRARY_PATH", "")  # some Pythons do not start without it
IMEX_MAJOR = 234
NVSWITCH = 100
DOUBLE_BIT_ECC = -1
NO_DRIVER = 9
VERSION_MISMATCH = 18
# Values of a GPU's `lost`, beside 0 and 1. With `spoils_init` set, it does the same to nvmlInit.
HANGS = 2
CRASHES = 3
# Values of a GPU's `removed` with which the kernel still has it, unlike after `GpuNode.remove`.
UNOPENABLE = 1
EXCLUDED = 2
# A value of a GPU's `mig_needs_reset`. With 1, the driver says that another client is the cause.
RESET_REQUIRED = 2
# Values of a GPU's `process_kind`, beside 0 for compute.
GRAPHICS = 1
MPS = 2
# Values of a GPU's `fabric_state`.
NOT_STARTED = 1
IN_PROGRESS = 2
COMPLETED = 3
# A value of a GPU's `virtualization`.
PASSTHROUGH = 1
FIRST_PID = 4242
# Slices and eighths of memory, to NVML's profile index.
PROFILES = {(1, 1): 0, (2, 2): 1, (3, 4): 2, (4, 4): 3, (7, 8): 4, (1, 2): 9}


@dataclass(frozen=True)
class Card:
    name: str
    mib: int = 24576
    mig_capable: bool = False
    slices: tuple = ()
    numa: tuple = ()
    reserved_mib: int = 0

    def cut(self, *slices):
        return replace(self, slices=slices)


RTX3090 = Card("NVIDIA GeForce RTX 3090")
RTX4090 = Card("NVIDIA GeForce RTX 4090")
T4 = Card("Tesla T4", 15360, reserved_mib=393)
A100 = Card("NVIDIA A100-SXM4-40GB", 40960, mig_capable=True)
H100 = Card("NVIDIA H100 80GB HBM3", 81559, mig_capable=True)


def _struct(*fields):
    return type("Struct", (c.Structure,), {"_fields_": list(fields)})


def _ints(names):
    return [(name, c.c_int) for name in names.split()]


_Instance = _struct(*_ints("live profile start has_ci busy"))
_Gpu = _struct(
    *(("name", c.c_char * 96), ("uuid", c.c_char * 48), ("mib", c.c_uint64), ("numa_mask", c.c_uint64)),
    *_ints("lost busy mig_capable mig_on generation minor ecc_errors recovery_action"),
    *_ints("mig_needs_reset mig_pending compute_mode no_events clique nvlink_peer"),
    *_ints("pid process_kind removed spoils_init drops_instances"),
    *_ints("fabric_state fabric_status remap_failed nvlinks nvlinks_down nvlinks_asleep"),
    *_ints("pcie_width pcie_max_width performance_state"),
    *_ints("reserved_mib fabric_health virtualization"),
    ("instances", _Instance * 7),
    ("use", Use),
)
_Event = _struct(*_ints("gpu xid instance"))
_State = _struct(
    *_ints("init_error count event_count mig_changes hung unprivileged init_ms"),
    *(("gpus", _Gpu * 16), ("events", _Event * 256)),
)


def uuid(index):
    return f"GPU-5eed0000-0000-4000-8000-{index:012x}"


def pci(index):
    return f"0000:{0xA0 + index:02x}:00.0"


class GpuNode:
    """`root` serves as a driver root. `plug` makes it a fresh node."""

    def __init__(self, root, *, every_function=False):
        self.root = root
        self.library = root / "usr/lib64/libnvidia-ml.so.1"
        self.library.parent.mkdir(parents=True)
        _build(self.library, every_function)
        path = root / "nvml.state"
        path.write_bytes(bytes(c.sizeof(_State)))
        with path.open("r+b") as file:
            self.state = _State.from_buffer(mmap.mmap(file.fileno(), 0))
        self.gpus = self.state.gpus
        search = os.pathsep.join(filter(None, (str(self.library.parent), OWN_LIBRARY_PATH)))
        self.env = {"LD_LIBRARY_PATH": search, "FAKE_NVML_STATE": str(path)}

    def plug(self, *cards):
        c.memset(c.byref(self.state), 0, c.sizeof(_State))
        self.state.count = len(cards)
        for folder in ("dev", "proc", "sys", "etc", "driver-root"):
            shutil.rmtree(self.root / folder, ignore_errors=True)
        for index, card in enumerate(cards):
            gpu = self.gpus[index]
            gpu.name = card.name.encode()
            gpu.uuid = uuid(index).encode()
            gpu.mib = card.mib
            gpu.reserved_mib = card.reserved_mib
            gpu.pid = FIRST_PID
            gpu.minor = len(cards) - 1 - index  # nothing makes minors and indices agree on real nodes
            gpu.ecc_errors = gpu.recovery_action = gpu.nvlink_peer = -1
            gpu.nvlinks = 4  # once it has a peer
            gpu.pcie_width = gpu.pcie_max_width = 16
            gpu.numa_mask = sum(1 << node for node in card.numa)
            gpu.mig_capable = card.mig_capable
            gpu.mig_on = bool(card.slices)
            start = 0
            for slot, shape in enumerate(card.slices):
                gpu.instances[slot] = _Instance(1, PROFILES[shape], start, 1, 0)
                start += shape[1]
            self.restore(index)
        self._make_driver_files(len(cards), any(card.mig_capable for card in cards))
        return self

    def put_on_bus(self, gpu, driver="nvidia", port_width=16, **files):
        """Show a PCI device in sysfs, at that GPU's address, and give its folder."""
        port = f"sys/devices/pci0000:00/0000:00:{gpu:02x}.0"
        folder = f"{port}/{pci(gpu)}"
        self.write(f"{port}/max_link_width", str(port_width))
        usual = {"vendor": "0x10de", "device": "0x20b0", "class": "0x030200", "driver_override": "(null)"}
        for name, text in (usual | files).items():
            self.write(f"{folder}/{name}", text)
        links = {
            f"sys/bus/pci/devices/{pci(gpu)}": folder,
            f"{folder}/driver": f"sys/bus/pci/drivers/{driver}",
        }
        for link, target in links.items():
            (self.root / link).parent.mkdir(parents=True, exist_ok=True)
            (self.root / link).unlink(missing_ok=True)
            if driver or target == folder:
                (self.root / link).symlink_to(self.root / target)
        return self.root / folder

    def restorer(self):
        """Gives a function that puts the GPUs back as they are now, far sooner than `plug` would."""
        saved = bytes(self.state)
        return lambda: c.memmove(c.byref(self.state), saved, len(saved))

    def remove(self, gpu):
        """Take a GPU out of the driver's list, so that those after it move up."""
        self.gpus[gpu].removed = 1
        shutil.rmtree(self.root / _proc_folder(gpu))

    def restore(self, gpu):
        self.gpus[gpu].removed = 0
        (self.root / _proc_folder(gpu)).mkdir(parents=True, exist_ok=True)

    def is_open(self, gpu):
        """Whether any process has the GPU open, which keeps it from a reset."""
        with (self.root / "nvml.state").open("r+b") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, gpu)
            except OSError:
                return True
        return False

    def xid(self, gpu, code, instance=-1):
        self.state.events[self.state.event_count % 256] = _Event(gpu, code, instance)
        self.state.event_count += 1
        c.CDLL(str(self.library)).announce_event(c.byref(self.state, _State.event_count.offset))

    def layout(self, gpu):
        """Each usable instance's slices and eighths of memory, or None with MIG off."""
        shapes = {index: shape for shape, index in PROFILES.items()}
        instances = self._usable_instances(gpu).values()
        return sorted(shapes[instance.profile] for instance in instances) if self.gpus[gpu].mig_on else None

    def uuids(self, gpu):
        """Of what can run work on that GPU now."""
        if not self.gpus[gpu].mig_on:
            return [uuid(gpu)]
        generation = self.gpus[gpu].generation
        return [f"MIG-{generation:04x}{slot:04x}{uuid(gpu)[12:]}" for slot in self._usable_instances(gpu)]

    def _usable_instances(self, gpu):
        instances = enumerate(self.gpus[gpu].instances)
        return {slot: instance for slot, instance in instances if instance.live and instance.has_ci}

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text + "\n")

    def device(self, name, major, minor):
        """Only root can make a device node; for anyone else a plain file stands in."""
        path = self.root / "dev" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(major, minor))
        except PermissionError:
            path.touch()

    def _make_driver_files(self, gpus, mig):
        leaves = ("access", "ci0/access") if mig else ()
        caps = [f"gpu{gpu}/gi{gi}/{leaf}" for gpu in range(gpus) for gi in range(1, 8) for leaf in leaves]
        minors = "\n".join(f"{cap} {minor}" for minor, cap in enumerate(["config", "monitor", *caps], 1))
        self.write("proc/driver/nvidia-caps/mig-minors", minors)
        self.write("proc/devices", f"195 nvidia\n236 nvidia-caps\n{IMEX_MAJOR} nvidia-caps-imex-channels")
        self.device("nvidiactl", 195, 255)
        self.device("nvidia-uvm", 235, 0)
        for minor in range(gpus):
            self.device(f"nvidia{minor}", 195, minor)
        for minor in range(1, len(caps) + 3):
            self.device(f"nvidia-caps/nvidia-cap{minor}", 236, minor)


def _proc_folder(gpu):
    return f"proc/driver/nvidia/gpus/{pci(gpu)}"


def _build(library, every_function):
    """Functions that nvml.c lacks are missing, as from an old driver, or else answer NOT_SUPPORTED."""
    sources = [Path(__file__).with_name("nvml.c")]
    if every_function:
        pynvml = Path(importlib.util.find_spec("pynvml").origin).read_text()
        names = set(re.findall(r'FunctionPointer\("(nvml\w+)"\)', pynvml))
        aliases = (f'int {name}(void) __attribute__((weak, alias("unsupported")));\n' for name in names)
        sources.append(library.with_name("rest.c"))
        sources[-1].write_text("static int unsupported(void) { return 3; }\n" + "".join(aliases))
    (header,) = (path for path in importlib.metadata.files("nvidia-nvml-dev-cu12") if path.name == "nvml.h")
    checks = ["-Werror=incompatible-pointer-types", "-Werror=attribute-alias", "-Werror=int-conversion"]
    options = ["-std=gnu17", "-O1", "-shared", "-fPIC", "-isystem", header.locate().parent, *checks]
    subprocess.run(["gcc", *options, "-o", library, *sources], check=True)
