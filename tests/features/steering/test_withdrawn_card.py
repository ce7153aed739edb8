"""On a node with two models, a pod that leaves a withdrawn card must not be sent back to it."""

import pytest

from nvdp.model import Event
from tests.features.steering.test_steering import pod, start


def fault(node):
    node.driver.raise_event(Event("GPU-1", 79))


def cordon(node):
    node.operator().cordons.cordon("GPU-1", "fan")


@pytest.mark.parametrize("withdraw", [fault, cordon])
def test_count_falls_while_the_pod_still_holds_the_card_so_its_replacement_waits(tmp_path, withdraw):
    node = start(tmp_path, "T4", "L4").submit(pod("old", "l4")).step(1)
    withdraw(node)
    assert node.step(4).api.offered() == {"gpu": 1, "t4": 1}
    node.end("old")
    node.submit(pod("new", "l4")).step(3)
    assert (len(node.pending), node.rejected) == (1, {})


def test_pod_on_the_other_card_of_that_model_keeps_a_healthy_token(tmp_path):
    node = start(tmp_path, "T4", "L4", "L4").submit(pod("a", "l4"), pod("b", "l4")).step(2)
    (other,) = [claim.holder for claim in node.kubelet.claims if claim.device_id == "GPU-2"]
    fault(node)
    tokens = {claim.device_id for claim in node.kubelet.claims if claim.base and claim.holder == other}
    assert node.step(1).kubelet.healthy["nvidia.com/l4"] == tokens


def test_restarted_kubelet_finds_the_token_of_a_pod_on_a_cordoned_card_healthy(tmp_path):
    node = start(tmp_path, "T4", "L4").submit(pod("old", "l4")).step(1)
    cordon(node)
    node.step(4).kubelet.start()
    assert node.step(0.2).offered() == {"gpu": 2, "t4": 1, "l4": 1}
