"""The plugin and `nvdp mps-daemon` together, with a stand-in control program."""

import pytest

from nvdp.config.settings import Flags
from nvdp.model import MpsDaemon
from nvdp.mps import files as mps_files
from nvdp.mps.controller import MpsController
from tests.support.configs import cut, named, plan_of, shared
from tests.support.gpu_node import T4, uuid
from tests.support.plugin import Plugin
from tests.support.programs import install
from tests.support.waiting import eventually, steadily

GPU = "nvidia.com/gpu"
EXCLUSIVE = 3


@pytest.fixture
def root(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(install(folder / "bin", "nvidia-cuda-mps-control", "mps_control.py")))
    return folder / "mps"


@pytest.fixture
def keeper(gpus, root):
    gpus.plug(T4, T4)
    return MpsController(root, Flags())


def order(keeper, root, replicas=4):
    mps_files.write_orders(root, {GPU: MpsDaemon((uuid(1),), (15360,), replicas)} if replicas else {})
    keeper.step()
    return root / GPU / "pipe"


def commands(pipe):
    return (pipe / "commands").read_text().splitlines()


def test_daemon_gets_its_gpus_and_limits_and_the_mode_is_restored(gpus, keeper, root):
    pipe = order(keeper, root)
    assert ((pipe / "alive").read_text(), [gpus.gpus[n].compute_mode for n in (0, 1)]) == (
        uuid(1),
        [0, EXCLUSIVE],
    )
    keeper.step()
    keeper.stop()
    limits = ["set_default_active_thread_percentage 25", "set_default_device_pinned_mem_limit 0 3840M"]
    assert (commands(pipe), gpus.gpus[1].compute_mode) == (["start", *limits, "quit"], 0)


def test_dead_daemon_is_restarted_and_does_not_count_until_it_answers(keeper, root):
    pipe = order(keeper, root)
    (pipe / "alive").rename(pipe / "broken")
    keeper.step()
    assert mps_files.read_report(root).answering == ()
    (pipe / "broken").unlink()
    keeper.step()
    assert (commands(pipe)[3:], mps_files.read_report(root).answering) == (commands(pipe)[:3], (GPU,))


def test_daemon_with_clients_outlives_reloads_and_a_crash_of_its_keeper(gpus, keeper, root):
    pipe = order(keeper, root)
    (pipe / "clients").write_text("4242")
    order(keeper, root, 2)
    assert "set_active_thread_percentage 77 50" in commands(pipe)
    keeper = MpsController(root, Flags())
    order(keeper, root, 0)
    assert "quit" not in commands(pipe)
    (pipe / "clients").unlink()
    keeper.step()
    assert (commands(pipe)[-1], gpus.gpus[1].compute_mode) == ("quit", 0)


def test_order_with_a_path_for_a_name_is_ignored(keeper, root):
    mps_files.write_orders(root, {"../escape": MpsDaemon((uuid(0),), (1,), 2)})
    keeper.step()
    assert not (root.parent / "escape").exists()


def test_replicas_are_offered_only_while_their_daemon_answers_and_never_as_time_slices(served, gpus, root):
    def config(strategy):
        sharing = shared(strategy, ada=4)["sharing"]
        sharing.setdefault("timeSlicing", {"resources": []})["resources"].append(
            {"name": "gpu", "replicas": 2}
        )
        return named(ada="*4090") | {"flags": {"mpsRoot": str(root)}, "sharing": sharing}

    served.start(config("mps")).expect(gpu=2)
    eventually(lambda: "is `nvdp mps-daemon` running" in served.reason(1))
    keeper = Plugin(served.folder / "keeper", {"MPS_ROOT": str(root)}).start(None, "mps-daemon")
    try:
        assert "CUDA_MPS_PIPE_DIRECTORY" in served.expect(gpu=2, ada=4).admit("client", "ada").envs
        served.configure(config("timeSlicing"))
        served.expect(gpu=2)
        steadily(lambda: (served.offered(), gpus.gpus[1].compute_mode), ({"gpu": 2}, EXCLUSIVE), 1.5)
        served.kubelet.end("client")
        served.expect(gpu=2, ada=4)
        assert gpus.gpus[1].compute_mode == 0
    finally:
        keeper.kill()


def test_mps_is_refused_on_a_slice():
    config = {"flags": {"migStrategy": "single"}} | shared("mps", gpu=2)
    assert "MPS cannot share the MIG device" in plan_of(config, cut("8xa100", {"7g.40gb": 1})).errors[0]
