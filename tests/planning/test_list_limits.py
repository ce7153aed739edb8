"""The limit on all of a node's devices and alias tokens together."""

import pytest

from nvdp.config import reader
from nvdp.hardware import catalog
from nvdp.planning.facts import Facts
from nvdp.planning.plan import check, plan
from nvdp.support.errors import InputError
from tests.support.configs import (
    MIXED_ALIASES,
    by_memory,
    named,
    offered,
    partitioned,
    plan_of,
    settings_of,
    shared,
    text_of,
)


def aliases(count, name="alias", **rule):
    return {"resources": {"aliases": [{"name": f"{name}-{n}", **rule} for n in range(count)]}}


def channels(count, replicas):
    return {
        "imex": {"domains": [{"name": f"d{n}", "channel": n, "replicas": replicas} for n in range(count)]}
    }


def listed(result):
    assert result.errors == ()
    return sum(resource.capacity for resource in result.resources.values())


@pytest.mark.parametrize(
    ("config", "total"),
    [
        (aliases(64) | shared(gpu=750), 390_000),
        (aliases(99) | shared(gpu=2625), 2_100_000),
        (channels(25, 80_000) | shared(gpu=6250) | aliases(1), 2_100_000),
        (aliases(100, patterns=["*H100*"]) | shared(gpu=7000), 56_000),
    ],
    ids=["many tokens", "at the limit", "at the limit with domains", "aliases of another model"],
)
def test_config_within_the_limit_is_offered_whole(config, total):
    assert listed(plan_of(config, "8xa100")) == total


@pytest.mark.parametrize(
    ("config", "resource", "devices", "tokens", "total"),
    [
        (aliases(100) | shared(gpu=7000), "gpu", 56_000, 5_600_000, 5_656_000),
        (aliases(99) | shared(gpu=2625) | channels(1, 1), "gpu", 21_000, 2_079_000, 2_100_001),
        (aliases(100, "{model}") | shared(gpu=7000), "gpu", 56_000, 5_600_000, 5_656_000),
        (aliases(100, of="part") | by_memory("8Mi", "timeSlicing"), "part", 40_336, 4_033_600, 4_073_936),
        (
            aliases(100, of="mig-1g.5gb") | partitioned(7) | shared(**{"mig-1g.5gb": 1000}),
            *("mig-1g.5gb", 56_000, 5_600_000, 5_656_000),
        ),
        (channels(2000, 80_000), "d0", 80_000, 0, 160_000_008),
    ],
    ids=["aliases", "one too many", "{model}", "by memory", "slices yet to be cut", "domains"],
)
def test_config_past_the_limit_is_refused_once_with_its_cause(config, resource, devices, tokens, total):
    with pytest.raises(InputError) as refusal:
        check(settings_of(config), catalog.load("8xa100"))
    (problem,) = refusal.value.reasons
    facts = [problem.facts[key] for key in ("resource", "devices", "tokens", "total")]
    assert (problem.code, facts) == ("TooManyDevices", [f"nvidia.com/{resource}", devices, tokens, total])
    assert problem.message.endswith("use fewer replicas or aliases" if tokens else "use fewer replicas")


def test_partial_alias_counts_only_the_devices_that_it_fits():
    def planned(replicas):
        config = aliases(98) | shared(gpu=replicas)
        config["resources"]["aliases"].append("gpu-{model}")
        return plan(Facts(reader.read_text(text_of(config), MIXED_ALIASES), catalog.load("a100-t4")))

    assert listed(planned(2625)) == 2_100_000
    assert [error.facts["total"] for error in planned(2626).errors] == [2_100_800]


def test_names_that_fit_alone_are_refused_together_and_only_the_largest_is_withdrawn():
    config = named(a100="*A100*", t4="*T4") | shared(a100=10_000, t4=5_000)
    config["resources"]["aliases"] = [
        {"name": f"{base}-{n}", "of": base} for base in ("a100", "t4") for n in range(50)
    ]
    result = plan_of(config, "a100-t4")
    (error,) = result.errors
    assert (error.facts["resource"], error.facts["total"]) == ("nvidia.com/t4", 2_550_000)
    assert offered(result) == dict.fromkeys(["a100", *(f"a100-{n}" for n in range(50))], 20_000)
