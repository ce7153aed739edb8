"""Whose memory and work it is, under each kind of sharing, and when that cannot be known."""

import msgspec
import pytest

from nvdp.hardware.use.samples import Owner
from nvdp.kube.objects import Pod
from tests.support.configs import by_memory, cut, shared
from tests.use.node import HOST, MIB, MPS_SERVER, Node, process

MIXED = {"flags": {"migStrategy": "mixed"}}


def sliced(config=MIXED):
    return Node(config, cut("8xh100", {"3g.40gb": 2}))


def test_each_container_of_a_shared_card_has_the_sum_of_its_own_processes():
    node = Node(shared(gpu=4)).admit("busy", "asleep", "empty")
    node.run(process("busy", 2000, 30), process("busy", 48, 40), process("asleep", 1024), process(HOST, 9, 5))
    assert node.measured() == {"busy": (2048, 70), "asleep": (1024, 0), "empty": (0, 0)}


@pytest.mark.parametrize(
    ("node", "count", "cards", "share_mib"),
    [
        (Node(), 1, 1, 24576),
        (Node(shared(gpu=4)), 2, 0.5, None),
        (Node(by_memory("5Gi", "timeSlicing")), 2, 0.5, 10240),
        (sliced(), 1, 3 / 7, sliced().offers[0].unit.memory_mib),
    ],
    ids=["whole", "replicas", "sizes", "slice"],
)
def test_holder_has_its_part_of_a_card_and_the_share_that_was_promised(node, count, cards, share_mib):
    use = node.admit("a", count=count).sample()["a"]
    assert (use.held_cards, use.memory_share_bytes) == (cards, share_mib and share_mib * MIB)


def test_mps_work_is_known_only_for_a_lone_client_or_while_none_works():
    node = Node(shared("mps", gpu=4)).admit("a", "b", "empty")
    node.run(process(MPS_SERVER, 30, 80), process("a", 100))
    assert node.measured() == {"a": (100, 80), "b": (0, 0), "empty": (0, 0)}
    node.run(process(MPS_SERVER, 30, 80), process("a", 100), process("b", 200))
    assert node.measured() == {
        "a": (100, None, "UseUnderMps"),
        "b": (200, None, "UseUnderMps"),
        "empty": (0, 0),
    }
    node.run(process(MPS_SERVER, 30), process("a", 100), process("b", 200))
    assert node.measured() == {"a": (100, 0), "b": (200, 0), "empty": (0, 0)}
    assert node.events() == []


def test_mps_clients_that_the_driver_does_not_list_have_no_figures():
    node = (
        Node(shared("mps", gpu=4)).admit("a", "b").run(process(MPS_SERVER, 900, 80), lists_mps_clients=False)
    )
    assert node.measured() == dict.fromkeys("ab", (None, None, "UseUnderMps"))


def test_slice_with_a_process_has_no_work_unless_the_driver_gives_the_slices():
    node = sliced().admit("a").admit("empty", device=1)
    node.run(process("a", 100, None), work=None).run(device=1, work=None)
    assert node.measured() == {"a": (100, None, "UseUnderMig"), "empty": (0, 0)}
    assert node.run(process("a", 100, None), work=60).measured()["a"] == (100, 60)


def test_holder_of_a_card_that_is_cut_up_holds_its_slices():
    node = sliced({})
    whole = node.plan.offers[0]
    node.offers = [whole._replace(unit=unit) for unit in whole.unit.slices(whole.unit.gpu)]
    node.admit("a", device_id=whole.unit.uuid)
    node.run(process("a", 100, None), work=None).sample(12)
    assert [use.held_cards for use in node.report.measured.containers] == [3 / 7] * 2
    assert node.events() == []


def test_work_of_a_process_that_has_ended_may_be_any_holders_that_has_none():
    node = Node(shared(gpu=4)).admit("asleep", "brief").run(process("asleep", 10), process(None, 500, 20))
    assert node.measured() == {"asleep": (10, 0), "brief": (0, None, "UseNotByProcess")}


def test_card_at_work_for_no_named_process_leaves_its_holders_unknown():
    node = Node(shared(gpu=4)).admit("a", "b").run(process("a", 10), process("b", 10), work=50)
    assert node.measured() == dict.fromkeys("ab", (10, None, "UseNotByProcess"))
    assert node.run(work=50).measured() == dict.fromkeys("ab", (0, None, "UseNotByProcess"))


def test_what_the_driver_hides_is_unknown_and_never_zero():
    node = Node().admit("a")
    assert node.run(process("a", None, 5)).measured() == {"a": (None, 5, "UseNotListed")}
    assert node.run(processes=None).measured() == {"a": (None, None, "UseNotListed")}
    node.run().sees_pods = False
    assert node.measured() == {"a": (None, None, "UseNeedsHostPid")}


def test_process_that_names_no_container_is_its_pods_only_holders():
    node = Node(shared(gpu=4)).admit("a").run(process(Owner("uid-of-a"), 10, 5))
    assert node.measured() == {"a": (10, 5)}
    node.admit("a", container="second")
    assert node.measured()["a"] == node.measured()["a/second"] == (None, None, "UseContainerUnknown")


def test_holder_without_a_uid_is_unknown_and_makes_nobody_a_stowaway():
    node = Node().admit("a", pod_uid="").run(process("a", 10, 5))
    node.sample()
    assert (node.measured(), node.events()) == ({"a": (None, None, "UseContainerUnknown")}, [])


def test_container_on_a_gpu_that_it_was_not_given_is_named_from_the_second_sample():
    node = Node().admit("a", device=1).run(process("a", 10), process("stowaway", 512, 10), process(HOST, 5))
    node.pods = {
        "uid-of-stowaway": msgspec.convert({"metadata": {"namespace": "x", "name": "stowaway"}}, Pod)
    }
    assert (list(node.sample()), node.events()) == (["a"], [])
    node.sample()
    found = [(use.namespace, use.pod) for use in node.report.measured.containers if use.unclaimed]
    assert found == [("", "uid-of-a"), ("x", "stowaway")]
    assert node.events() == [("a", "GpuUnclaimed"), ("stowaway", "GpuUnclaimed")]


def test_init_container_may_use_its_pods_gpu_and_a_sidecar_may_not():
    node = Node().admit("a").run(process("a/init", 10, 50), process("a/sidecar", 10))
    spec = {"containers": [{"name": "main"}, {"name": "sidecar"}], "initContainers": [{"name": "init"}]}
    node.pods = {"uid-of-a": msgspec.convert({"metadata": {}, "spec": spec}, Pod)}
    uses = node.sample(60)
    assert {name: use.unclaimed for name, use in uses.items()} == {
        "a": False,
        "a/init": False,
        "a/sidecar": True,
    }
    assert uses["a"].idle_seconds == 0


def test_pod_that_the_kubelet_no_longer_lists_shows_only_while_its_processes_run():
    node = Node().admit("gone", listed=False).run(process("gone", 10, 5))
    node.sample()
    assert (node.measured(), node.events()) == ({"gone": (10, 5)}, [])
    assert node.run().measured() == {}


def test_use_of_a_gpu_that_the_config_leaves_out_is_no_trespass():
    node = Node({"resources": {"ignore": [0]}}).run(process("other", 10, 5))
    assert [use.unclaimed for use in node.sample(60).values()] == [False]
