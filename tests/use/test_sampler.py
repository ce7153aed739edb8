"""The child's sampling, on the stand-in library and a /proc of the test's making."""

import queue
import shutil

import pytest

from nvdp.hardware.child import queries
from nvdp.hardware.driver import nvml
from nvdp.hardware.use import owners, sampler
from nvdp.hardware.use.samples import Owner
from tests.support.gpu_node import GRAPHICS, H100, HANGS, MPS, T4, uuid
from tests.support.nvml_use import POWER_BRAKE

MIB = 1 << 20
UID = "2c48913c-b29f-11e7-9350-020968147796"
ID = "9bca8d63d5fa610783847915bcff0ecac1273e5b4bed3f6fa1b07350e0135961"
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"
POD = Owner(UID, "main")


@pytest.mark.parametrize(
    "cgroup",
    [
        f"12:memory:/kubepods/burstable/pod{UID}/{ID}\n1:name=systemd:/system.slice/containerd.service\n0::/",
        f"0::/kubepods/pod{UID}/{ID}",
        f"0::/kubepods/besteffort/pod{UID}/crio-{ID}",
        f"4:cpu,cpuacct:/kubepods.slice/kubepods-burstable.slice/{SLICE}/docker-{ID}.scope",
        f"0::/kubepods.slice/kubepods-burstable.slice/{SLICE}/cri-containerd-{ID}.scope",
        f"0::/../../{SLICE}/crio-{ID}.scope/container",
        f"0::/../../pod{UID}/{ID}/docker/{ID[::-1]}",
        f"0::/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}",
    ],
)
def test_pod_is_found_under_each_version_and_driver_of_cgroups(cgroup):
    assert owners.pod_uid(cgroup + "\n") == UID


def test_static_pod_has_its_hash_and_the_host_has_no_pod():
    assert owners.pod_uid(f"0::/kubepods/pod{ID[:32]}/{ID}\n") == ID[:32]
    assert owners.pod_uid(f"0::/system.slice/docker-{ID}.scope\n") == ""
    assert owners.pod_uid(f"0::/machine.slice/libpod-{ID}.scope\n") == ""


class Sampling:
    def __init__(self, gpus, proc):
        self.gpus = gpus
        self.proc = proc
        self.samples = queue.SimpleQueue()
        self.sampler = sampler.Sampler(self.samples.put)
        self.sampler._owners = owners.Owners(proc)

    def spawn(self, pid, name="python", *, in_pod=True):
        files = {
            "cgroup": f"0::/kubepods/pod{UID}/{ID}" if in_pod else "0::/user.slice",
            "comm": name[:15],
            "mountinfo": f"9 8 8:1 /kubelet/pods/{UID}/containers/main/1a2b3c4d /dev/termination-log rw",
        }
        (self.proc / str(pid)).mkdir()
        for file, text in files.items():
            (self.proc / str(pid) / file).write_text(text + "\n")
        return pid

    def open(self, *cards):
        self.gpus.plug(*cards)
        nvml.start()
        self.handles = {}
        for index in range(len(cards)):
            card = nvml.call("DeviceGetHandleByIndex", index)
            slices = {f"slice-{slot}": part for slot, part in queries.mig_handles(card).items()}
            self.handles[uuid(index)] = sampler.Handles(card, slices or None)
        return [gpu.use for gpu in self.gpus.gpus[: len(cards)]]

    def begin(self):
        self.sampler.begin(self.handles, 1e-9)

    def take(self):
        self.sampler.settle()
        self.begin()
        return self.samples.get(timeout=30)

    def processes(self):
        return self.take().cards[uuid(0)].devices[uuid(0)].processes


@pytest.fixture
def sampling(gpus, tmp_path):
    yield Sampling(gpus, tmp_path)
    nvml.stop()


def test_sample_has_the_card_and_each_kind_of_process_with_its_owner(sampling):
    (use,) = sampling.open(T4)
    use.milliwatts, use.clock_events = 70500, POWER_BRAKE | 0x4
    use.run(sampling.spawn(10), 2048, 70)
    use.run(sampling.spawn(11), 100, decoder_percent=30)
    use.run(sampling.spawn(12, "Xorg", in_pod=False), 4, kind=GRAPHICS)
    use.mps_server = sampling.spawn(13, "nvidia-cuda-mps-server", in_pod=False)
    use.run(13, 30)
    use.run(sampling.spawn(14), 500, 15, kind=MPS)
    card = sampling.take().cards[uuid(0)]
    assert card[1:5] == (2682 * MIB, 15360 * MIB, 70.5, 40)
    assert [cause for cause, is_on in card.throttles.items() if is_on] == ["powerBrake"]
    assert card.devices[uuid(0)].work == 85
    assert card.devices[uuid(0)].processes == (
        (POD, 2048 * MIB, 70),
        (POD, 100 * MIB, 30),
        (Owner(), 4 * MIB, 0),
        (Owner(is_mps_server=True), 30 * MIB, 15),
        (POD, 500 * MIB, 0),
    )


def test_card_on_which_nothing_works_gives_zeros(sampling):
    sampling.open(T4)[0].run(sampling.spawn(10), 1)
    assert sampling.processes() == ((POD, MIB, 0),)


def test_container_whose_cgroup_names_no_pod_is_found_by_its_mounts(sampling):
    sampling.open(T4)[0].run(sampling.spawn(10), 1)
    (sampling.proc / "10/cgroup").write_text(f"0::/k8s.io/{ID}\n")
    assert sampling.processes()[0].owner == POD


def test_process_that_has_ended_keeps_its_owner_and_a_reused_pid_does_not(sampling):
    (use,) = sampling.open(T4)
    use.run(sampling.spawn(10), 1, 5)
    use.run(11, 1, 5)
    assert [process.owner for process in sampling.processes()] == [POD, None]
    shutil.rmtree(sampling.proc / "10")
    assert sampling.processes()[0].owner == POD
    sampling.spawn(10, in_pod=False)
    assert sampling.processes()[0].owner == Owner()


@pytest.mark.parametrize(("has_gpm", "work"), [(0, [None, None]), (1, [0, 60])])
def test_first_sample_has_a_slices_work_where_the_driver_gives_it(sampling, has_gpm, work):
    (use,) = sampling.open(H100.cut((3, 4), (3, 4)))
    use.has_gpm = has_gpm
    use.run(sampling.spawn(10), 7, 60, slot=1)
    slices = sampling.take().cards[uuid(0)].devices.values()
    assert [part.work for part in slices] == work
    assert [part.processes for part in slices] == [(), ((POD, 7 * MIB, None),)]


def test_only_another_pods_process_shows_that_the_pid_namespace_is_the_hosts(sampling):
    sampling.open(T4)
    sampling.spawn(1, in_pod=False)
    (sampling.proc / "self").symlink_to(str(sampling.spawn(2)))
    assert not sampling.take().sees_pods
    (sampling.proc / "self").unlink()
    assert sampling.take().sees_pods


def test_gpu_that_is_lost_or_hangs_costs_only_its_own_sample(sampling, monkeypatch):
    monkeypatch.setattr(sampler, "_HUNG_SECONDS", 0)
    monkeypatch.setattr(sampler, "_SETTLE_SECONDS", 0.2)
    uses = sampling.open(T4, T4, T4)
    uses[0].sickness = HANGS
    sampling.gpus.gpus[1].lost = 1
    sampling.begin()
    hung = sampling.sampler._thread
    assert list(sampling.take().cards) == [uuid(2)]
    uses[0].sickness = 0
    hung.join()
    assert sampling.samples.empty()
    assert list(sampling.take().cards) == [uuid(0), uuid(2)]
