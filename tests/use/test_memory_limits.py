from dataclasses import replace

import pytest

from nvdp.config import reader
from nvdp.hardware import catalog
from nvdp.hardware.use import memory_limits
from nvdp.planning.allocation import allocate
from nvdp.planning.facts import Facts
from nvdp.planning.plan import plan
from tests.support.configs import by_memory, cut, shared, text_of

SIZED = by_memory("4Gi", "timeSlicing")
V2 = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cgroup.stat": "nr_descendants 0"}
DMEM = V2 | {"sys/fs/cgroup/cgroup.stat": "nr_descendants 0\nnr_subsys_dmem 0"}


def variables(config, flag, replicas=(0,), *, is_supported=True, node=None):
    """The request and the limit, for a container with a replica of the card at each of these places."""
    settings = reader.read_text(text_of(config), {"memory_limits": reader.Override("--memory-limits", flag)})
    planned = plan(Facts(settings, replace(node or catalog.load("workstation"), limits_memory=is_supported)))
    offers = [offer._replace(state="offered") for offer in planned.offers if offer.resource]
    ids = [offers[card].device_id(number) for number, card in enumerate(replicas)]
    envs = allocate(planned, offers[0].resource, ids).envs
    return [value for name, value in envs.items() if name.startswith("NVIDIA_GPU_MEMORY_")]


@pytest.mark.parametrize(
    ("flag", "is_supported", "expected"),
    [("auto", True, ["0", "4096"]), ("auto", False, []), ("on", False, ["0", "4096"]), ("off", True, [])],
)
def test_share_of_one_size_is_limited_as_the_flag_and_the_host_say(flag, is_supported, expected):
    assert variables(SIZED, flag, is_supported=is_supported) == expected


def test_limit_is_the_largest_of_a_containers_shares():
    config = by_memory("4Gi", "timeSlicing")
    config["sharing"]["timeSlicing"]["failRequestsGreaterThanOne"] = False
    assert variables(config, "auto", (0, 0, 1)) == ["0", "8192"]


def test_whole_cards_plain_replicas_and_slices_get_no_limit():
    slices = {"flags": {"migStrategy": "mixed"}} | by_memory("4Gi", "timeSlicing", name="mig-3g.40gb")
    assert variables({}, "on") == variables(shared(gpu=4), "on") == []
    assert variables(slices, "on", node=cut("8xh100", {"3g.40gb": 2})) == []


@pytest.mark.parametrize(
    ("driver", "files", "expected"),
    [
        ("615.71.09", V2, True),
        ("610.88", V2, False),
        (None, V2, False),
        ("615.71.09", V2 | {"proc/self/cgroup": "4:memory:/\n0::/"}, False),
        ("615.71.09", {"proc/self/cgroup": "0::/"}, False),
        ("615.71.09", V2 | {"proc/driver/nvidia/params": 'RegistryDwords: "RmMemacctMode=0"'}, False),
        ("615.71.09", V2 | {"proc/driver/nvidia/params": 'RegistryDwords: "RmMemacctMode=0x1"'}, True),
        ("615.71.09", DMEM, False),
        ("615.71.09", DMEM | {"sys/fs/cgroup/cgroup.controllers": "cpu memory dmem"}, True),
    ],
)
def test_host_counts_as_able_only_where_the_limit_cannot_fail_a_container(gpus, driver, files, expected):
    for path, text in files.items():
        gpus.write(path, text)
    assert memory_limits.are_supported(driver) is expected
