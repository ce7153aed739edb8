import pytest

from nvdp.features.fence.state import Count, FenceState, NodeReading, Serving
from nvdp.model import Claim, Device, Plan, Resource

NAME = "nvidia.com/gpu"


def mends_half_a_minute_later(*readmitted):
    resources = {NAME: Resource(NAME, readmitted=readmitted)}
    serving = Serving(Plan(resources=resources), resources, frozenset(resources), (), "a new run")
    state = FenceState(15).serving(serving).seeing_node(NodeReading({}), now=0)
    return state.seeing_node(NodeReading({NAME: Count(1, 1)}), now=30).unwritten


def test_devices_listed_only_for_readmission_are_kept_from_the_scheduler_for_as_long_as_they_are_listed():
    assert mends_half_a_minute_later(Device("GPU-0::1", True)) == {NAME: Count(0, 0)}
    assert mends_half_a_minute_later() == {}


@pytest.mark.parametrize(("is_forgotten", "expected"), [(True, Count(1, 1)), (False, Count(0, 0))])
def test_node_counts_a_readmitted_device_only_if_the_kubelet_has_no_record_of_it(is_forgotten, expected):
    resources = {NAME: Resource(NAME, readmitted=(Device("GPU-0", True),))}
    claims = (Claim(NAME, "GPU-0", "a/job", forgotten=is_forgotten),)
    serving = Serving(Plan(resources=resources), resources, frozenset(resources), claims, "a new run")
    assert FenceState(15).serving(serving).wanted == {NAME: expected}
