from dataclasses import replace
from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvdp.cli.preview import settled_plan
from nvdp.hardware import catalog
from nvdp.hardware.runtime import HostRuntimeFiles
from nvdp.model import Claim, Layout, MigProfile
from nvdp.planning.facts import Holders, MigFailure, Outcome
from nvdp.planning.mig import geometry, placement
from nvdp.planning.steps import partitioning
from tests.support.configs import (
    codes_of,
    cut,
    offered,
    partitioned,
    plan_of,
    settings_of,
    shared,
    warnings_of,
)
from tests.support.faults import xid_fault

NODE = catalog.load("a100-t4")
FIRST = NODE.gpus[0].uuid
SEVEN = partitioned(7, key="a100.40gb")


def changing(result):
    return [change.gpu.index for change in result.mig_changes]


def settled(config, node):
    return plan_of(config, partitioning.foreseen(settings_of(config), catalog.load(node))[0])


def test_fleet_layouts_give_the_expected_counts():
    assert offered(settled(partitioned("7", "single", "a100.40gb"), "8xa100")) == {"gpu": 56}
    config = partitioned("4", "single", "h100.80gb") | shared(gpu=4, rename=True)
    assert offered(settled(config, "8xh100")) == {"gpu.shared": 128}


@pytest.mark.parametrize(
    ("mib", "row"),
    [
        (40960, "7g.40gb 3g.20gb 2g.10gb 1g.10gb 1g.5gb"),
        (81559, "7g.80gb 3g.40gb 2g.20gb 1g.20gb 1g.10gb"),
        (143771, "7g.141gb 3g.71gb 2g.35gb 1g.35gb 1g.18gb"),
        (183359, "7g.180gb 3g.90gb 2g.45gb 1g.45gb 1g.23gb"),
    ],
)
def test_counts_mean_what_they_do_on_bottlerocket(mib, row):
    profiles = geometry.seven_slice_profiles(mib)
    assert [placement.solve(Layout(n), profiles)[0].profile.name for n in (1, 2, 3, 4, 7)] == row.split()


@pytest.mark.parametrize(
    ("key", "product", "mib", "matches"),
    [
        ("a100.40gb", "NVIDIA A100-PCIE-40GB", 40960, True),
        ("a100.40gb", "NVIDIA A100 80GB PCIe", 81920, False),
        ("a10.40gb", "NVIDIA A100-PCIE-40GB", 40960, False),
        ("b200.180gb", "NVIDIA B200", 183359, True),
        ("rtxpro6000.96gb", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, True),
        ("h100.80gb", "NVIDIA H100 80GB HBM3", None, True),
    ],
)
def test_key_names_a_model_and_its_memory(key, product, mib, matches):
    gpu = replace(NODE.gpus[0], product=product, memory_mib=mib)
    assert bool(partitioning.rule_for(gpu, settings_of(partitioned(1, key=key)))) is matches


def test_idle_gpus_are_withdrawn_and_changed_and_others_left_alone():
    result = plan_of(SEVEN, NODE)
    assert (changing(result), offered(result)) == ([0, 1], {"gpu": 6})
    assert changing(plan_of(SEVEN, cut("a100-t4", {"1g.5gb": 7}))) == [1]
    assert changing(plan_of(partitioned("none"), cut("a100-t4", {"1g.5gb": 7}))) == [0]
    assert changing(plan_of(partitioned(7, key="h100.80gb"), NODE)) == []


def test_one_held_slice_withdraws_its_siblings_and_spares_the_gpu():
    node = cut("a100-t4", {"3g.20gb": 2})
    claim = Claim("nvidia.com/mig-3g.20gb", node.gpus[0].slices[0].uuid, "team/job")
    result = plan_of(SEVEN, node, holders=Holders((claim,)))
    assert (changing(result), offered(result)) == ([1], {"gpu": 6})
    assert "held by team/job" in result.offers[1].reason.message


def test_sick_gpu_or_one_with_unknown_holders_is_not_changed():
    assert changing(plan_of(SEVEN, NODE, faults={FIRST: xid_fault(79)})) == [1]
    assert changing(plan_of(SEVEN, NODE, holders=Holders(unknown=True))) == []


@pytest.mark.parametrize("layout", [5, "1g.6gb", {"4g.20gb": 2}, {"3g.20gb": 2, "1g.5gb": 1}])
def test_layout_that_cannot_fit_is_refused_with_those_that_can(layout):
    result = plan_of(partitioned(layout, key="*A100*"), NODE)
    assert (changing(result), offered(result)) == ([], {"gpu": 8})
    assert "what fits: a count of 1, 2, 3, 4, 7, or 7 x 1g.5gb" in warnings_of(result)


@pytest.mark.parametrize(
    ("outcome", "now", "retried", "gpus"),
    [
        (Outcome.BUSY, 1, False, 6),
        (Outcome.BUSY, 3, True, 6),
        (Outcome.RESTORED, 3, False, 7),
        (Outcome.RESTORED, 31, True, 6),
        (Outcome.BROKEN, 3, False, 6),
        (Outcome.REFUSED, 1e6, False, 7),
    ],
)
def test_failure_decides_the_retry_and_whether_the_old_layout_serves(outcome, now, retried, gpus):
    result = plan_of(SEVEN, NODE, mig_failures={FIRST: MigFailure("7 equal slices", outcome, "why")}, now=now)
    assert (0 in changing(result), offered(result)) == (retried, {"gpu": gpus})


@st.composite
def profiles(draw):
    size = draw(st.integers(1, 4))
    starts = draw(st.sets(st.integers(0, 8 - size), min_size=1, max_size=5))
    numbers = draw(st.integers(0, 99)), draw(st.integers(1, size)), 1, draw(st.integers(1, 4))
    return MigProfile("p", *numbers, size, tuple(starts))


def is_legal(placed):
    cells = [set(range(start, start + profile.size)) for profile, start in placed]
    kinds = [profile for profile, _ in placed]
    return (
        all(start in profile.starts and kinds.count(profile) <= profile.most for profile, start in placed)
        and sum(profile.slices for profile in kinds) <= 7
        and not any(a & b for a, b in combinations(cells, 2))
    )


@settings(max_examples=400)
@given(st.data(), st.lists(profiles(), min_size=1, max_size=3, unique_by=lambda profile: profile.id))
def test_search_finds_a_placement_exactly_when_brute_force_does(data, kinds):
    wanted = data.draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=5))
    everything = (
        list(zip(wanted, at, strict=True)) for at in product(*(profile.starts for profile in wanted))
    )
    placements = placement.search(wanted, 7)
    assert (placements is not None) == any(map(is_legal, everything))
    if placements:
        assert is_legal(placements)
        assert sorted(placed.profile.id for placed in placements) == sorted(profile.id for profile in wanted)


def keyed(layouts):
    return {"flags": {"migStrategy": "mixed"}, "partitioning": {"mig": layouts}}


def slice_counts(layouts, node=NODE):
    foreseen, _ = partitioning.foreseen(settings_of(keyed(layouts)), node)
    return [len(gpu.slices) for gpu in foreseen.gpus[:2]]


# From the most specific to the least. Each selects the second GPU.
KEYS = [NODE.gpus[1].uuid, NODE.gpus[1].pci, "1", "a100.40gb", "a100", "all"]


@pytest.mark.parametrize(("narrow", "wide"), [*combinations(KEYS, 2), ("a100", "*"), ("1", "*A100*")])
def test_most_specific_key_wins_in_either_order(narrow, wide):
    assert slice_counts({narrow: 7, wide: 2})[1] == 7
    assert slice_counts({wide: 2, narrow: 7})[1] == 7


@pytest.mark.parametrize("key", [*KEYS[:3], KEYS[0].upper(), f"0000{KEYS[1].upper()}"])
def test_two_cards_of_one_model_can_differ(key):
    assert slice_counts({"A100": 2, key: 7}) == [2, 7]


def test_all_passes_over_gpus_without_mig_but_an_address_of_one_is_warned_about():
    assert codes_of(plan_of(keyed({"all": 7}), NODE)) == []
    assert codes_of(plan_of(keyed({"2": 7}), NODE)) == ["MigLayoutRefused"]


@pytest.mark.parametrize(
    ("layouts", "codes"),
    [
        ({"a100.80gb": 7}, ["PartitionKeyOtherMemory"]),
        ({"a100.80gb": 7, "a100.40gb": 2}, []),
        ({"h100.80gb": 7, "h100": 7, "a10": 7}, []),
        ({"*A100*": 2, "a100.40gb": 7}, ["PartitionKeyShadowed"]),
        ({"0:1": 7}, ["PartitionKeyIsASlice"]),
    ],
)
def test_key_that_looks_meant_for_this_node_is_never_ignored_in_silence(layouts, codes):
    assert codes_of(plan_of(keyed(layouts), NODE)) == codes


@pytest.mark.parametrize(
    ("product", "mib", "profile"),
    [("NVIDIA A30", 24576, "1g.6gb"), ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, "1g.24gb")],
)
def test_four_slice_gpu_is_foreseen_with_four_while_mig_is_off(product, mib, profile, tmp_path):
    node = replace(NODE, gpus=(replace(NODE.gpus[0], product=product, memory_mib=mib, profiles=()),))
    preview = settled_plan(settings_of(partitioned(4)), node, HostRuntimeFiles(tmp_path))
    assert offered(preview) == {f"mig-{profile}": 4}
    assert "assumes the usual four slices" in warnings_of(preview)
    foreseen, _ = partitioning.foreseen(settings_of(partitioned(7)), node)
    assert "what fits: a count of 1, 2, 4," in warnings_of(plan_of(partitioned(7), foreseen))


def test_gpu_whose_host_processes_cannot_be_seen_is_not_cut_and_serves_on():
    result = plan_of(SEVEN, NODE, sees_host_processes=False)
    assert (changing(result), offered(result)) == ([], {"gpu": len(NODE.gpus)})
    assert "hostPID" in warnings_of(result)
