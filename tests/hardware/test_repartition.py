"""These tests change MIG layouts through the real pynvml code, with each of its calls failing in turn."""

import socket
import subprocess
import sys
from dataclasses import replace
from itertools import count

import pynvml
import pytest

from nvdp.hardware.driver import nvml
from nvdp.model import State
from nvdp.planning.facts import Facts
from nvdp.planning.plan import plan
from tests.support.configs import offered, partitioned, settings_of, warnings_of
from tests.support.gpu_node import A100, RESET_REQUIRED, T4
from tests.support.local_driver import LocalDriver

WANTED = partitioned({"3g.20gb": 1, "1g.5gb": 1}, key="*A100*")
SHAPES = [(1, 1), (3, 4)]
FAILURE = nvml.Failure("nvmlAny", pynvml.NVML_ERROR_UNKNOWN)
JOURNEYS = {
    "on": (A100, WANTED, SHAPES),
    "another layout": (A100.cut((4, 4), (2, 2)), WANTED, SHAPES),
    "off": (A100.cut((4, 4), (2, 2)), partitioned("none"), None),
}


class Crash(BaseException):
    pass


class Node:
    """Plans and partitions in turn, as the daemon does."""

    def __init__(self, config, monkeypatch):
        self.driver = LocalDriver(monkeypatch)
        self.settings = settings_of(config)
        self.failures = {}

    def plan(self, now=0):
        """On the poll that followed the last change, since nothing else alters a layout."""
        inventory = self.driver.latest or self.driver.inventory()
        return plan(Facts(self.settings, inventory.node, mig_failures=self.failures, now=now))

    def apply(self, result, *around):
        for change in result.mig_changes:
            failure = self.driver.repartition(change, *around)
            self.failures = {change.gpu.uuid: failure} if failure else {}

    def step(self, now=0):
        self.apply(self.plan(now))
        return self.plan(now)


def sabotaged(node, first_plan, monkeypatch, number, error, times):
    """Repartitions with the calls from this one on failing. Says whether it came to that call."""
    calls = count()
    real_call = nvml.call

    def call(function, *arguments):
        if number <= next(calls) < number + times:
            raise error
        return real_call(function, *arguments)

    def with_failing_calls(run):
        with monkeypatch.context() as patch:
            patch.setattr(nvml, "call", call)
            return run()

    try:
        node.apply(first_plan, with_failing_calls)
    except Crash:
        return True
    return next(calls) > number


@pytest.mark.parametrize("times", [1, 10_000], ids=["once", "from then on"])
@pytest.mark.parametrize("journey", JOURNEYS)
def test_no_gpu_is_wrongly_offered_whichever_call_fails(gpus, monkeypatch, journey, times):
    card, config, wanted = JOURNEYS[journey]
    before = gpus.plug(card, T4).layout(0)
    restore = gpus.restorer()
    first_plan = Node(config, monkeypatch).plan()
    for number in count():
        restore()
        node = Node(config, monkeypatch)
        if not sabotaged(node, first_plan, monkeypatch, number, FAILURE, times):
            break
        result = node.plan()
        *first, other = result.offers
        serving = [offer.unit for offer in first if offer.state is State.OFFERED]
        assert other.state is State.OFFERED
        if serving:
            assert gpus.layout(0) in (before, wanted), number
            assert len(serving) == len(gpus.layout(0) or ["whole"]), number
        else:
            assert "nvmlAny" in warnings_of(result), number
        node.apply(node.plan(now=60))
        assert gpus.layout(0) == wanted, number
    assert number > 50


@pytest.mark.parametrize("journey", JOURNEYS)
def test_next_start_finishes_the_job_wherever_a_crash_cut_it(gpus, monkeypatch, journey):
    card, config, wanted = JOURNEYS[journey]
    restore = gpus.plug(card).restorer()
    first_plan = Node(config, monkeypatch).plan()
    for number in count():
        restore()
        if not sabotaged(Node(config, monkeypatch), first_plan, monkeypatch, number, Crash(), 1):
            break
        node = Node(config, monkeypatch)
        assert gpus.layout(0) == wanted or not offered(node.plan()), number
        assert sum(offered(node.step()).values()) == len(wanted or ["whole"]), number
        assert gpus.layout(0) == wanted, number
    assert number > 50


def test_layout_in_place_is_left_alone(gpus, monkeypatch):
    gpus.plug(A100.cut((3, 4), (1, 1)))
    node = Node(WANTED, monkeypatch)
    assert (offered(node.step()), gpus.state.mig_changes) == ({"mig-1g.5gb": 1, "mig-3g.20gb": 1}, 0)


@pytest.mark.parametrize("card", [A100, A100.cut((7, 8))], ids=["whole", "sliced"])
def test_gpu_whose_processes_the_driver_does_not_list_is_not_taken_for_idle(gpus, monkeypatch, card):
    gpus.plug(card)
    for version in (2, 3):
        monkeypatch.delattr(pynvml, f"nvmlDeviceGetComputeRunningProcesses_v{version}")
    result = Node(WANTED, monkeypatch).step()
    assert (gpus.state.mig_changes, sum(offered(result).values())) == (0, 1)
    assert "lists no processes" in warnings_of(result)


@pytest.mark.parametrize("sliced", [False, True])
def test_gpu_that_a_host_process_uses_waits_for_it(gpus, monkeypatch, sliced):
    gpus.plug(A100.cut((7, 8)) if sliced else A100)
    used = gpus.gpus[0].instances[0] if sliced else gpus.gpus[0]
    used.busy = 1
    node = Node(WANTED, monkeypatch)
    assert "a process on the host uses it" in node.step().offers[0].reason.message
    assert gpus.state.mig_changes == 0
    used.busy = 0
    node.step(now=3)
    assert gpus.layout(0) == SHAPES


def test_mode_change_waits_for_a_brief_client_of_the_driver(gpus, monkeypatch):
    gpus.plug(A100)
    node = Node(WANTED, monkeypatch)
    command = [
        sys.executable,
        "-c",
        "import pynvml, sys; pynvml.nvmlInit(); print(flush=True); sys.stdin.read()",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other_client:

        def leave_after_a_second():
            if node.driver.slept_seconds >= 1:
                other_client.communicate()

        node.driver.while_sleeping = leave_after_a_second
        other_client.stdout.readline()
        node.step()
    assert node.driver.slept_seconds == 1
    assert gpus.layout(0) == SHAPES


@pytest.mark.parametrize("cause", [1, RESET_REQUIRED])
def test_mode_change_that_needs_a_reset_is_shown(gpus, monkeypatch, cause):
    gpus.plug(A100).gpus[0].mig_needs_reset = cause
    node = Node(WANTED, monkeypatch)
    result = node.step()
    assert (offered(result), result.mig_changes) == ({}, ())
    assert {gpu.uuid for gpu in result.resets_needed} == result.released != set()
    node.settings = replace(node.settings, partitions=settings_of(partitioned("none")).partitions)
    assert (offered(node.step()), gpus.gpus[0].mig_pending) == ({"gpu": 1}, 0)


@pytest.mark.parametrize("card", [A100, A100.cut((7, 8))])
def test_missing_privilege_is_named_and_the_gpu_serves_on(gpus, monkeypatch, card):
    gpus.plug(card).state.unprivileged = 1
    node = Node(WANTED, monkeypatch)
    result = node.step()
    assert "SYS_ADMIN" in warnings_of(result)
    assert sum(offered(result).values()) == 1


def test_unfit_layout_on_a_gpu_that_hides_its_profiles_leaves_it_whole(gpus, monkeypatch):
    gpus.plug(A100)
    node = Node(partitioned(5), monkeypatch)
    result = node.step()
    assert (offered(result), gpus.layout(0)) == ({"gpu": 1}, None)
    assert "what fits" in warnings_of(result)


def test_layout_that_reads_back_otherwise_is_not_cut_again(gpus, monkeypatch):
    gpus.plug(A100).gpus[0].drops_instances = 1
    node = Node(WANTED, monkeypatch)
    assert "the driver accepted it but then shows" in warnings_of(node.step())
    changes = gpus.state.mig_changes
    assert (node.step(now=10**6).mig_changes, gpus.state.mig_changes) == ((), changes)


def test_host_processes_are_seen_only_from_the_kubelets_pid_namespace(folder):
    script = "import sys; from nvdp.hardware import host; print(host.sees_host_processes(sys.argv[1]))"
    unshare = ["unshare", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user may not make a PID namespace")

    def seen(*wrapper):
        command = [*wrapper, sys.executable, "-c", script, folder / "kubelet.sock"]
        return subprocess.check_output(command, text=True).strip()

    assert seen(*unshare) == "False"
    with socket.create_server(str(folder / "kubelet.sock"), family=socket.AF_UNIX):
        assert (seen(), seen(*unshare, "timeout", "60")) == ("True", "False")
