from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvdp.config import names
from nvdp.config.selectors import Pattern
from nvdp.hardware import catalog
from nvdp.model import State
from nvdp.planning.mig import geometry
from tests.support.configs import cut, named, offered, plan_of, shared, warnings_of

MIXED, SINGLE = ({"flags": {"migStrategy": strategy}} for strategy in ("mixed", "single"))


@pytest.mark.parametrize(
    ("product", "model", "whole"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100", "a100-sxm4-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100", "a100-80gb-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100", "h100-80gb-hbm3"),
        ("NVIDIA H200 NVL", "h200", "h200-nvl"),
        ("NVIDIA GH200 144G HBM3e", "gh200", "gh200-144g-hbm3e"),
        ("Tesla V100-SXM2-16GB", "v100", "tesla-v100-sxm2-16gb"),
        ("GeForce GTX 1080 Ti", "gtx1080-ti", "geforce-gtx-1080-ti"),
        ("NVIDIA RTX A6000", "rtx-a6000", "rtx-a6000"),
        (
            "NVIDIA RTX 5000 Ada Generation Laptop GPU",
            "rtx5000-ada-laptop",
            "rtx-5000-ada-generation-laptop-gpu",
        ),
        ("NVIDIA RTX PRO 6000 Blackwell", "rtx-pro-6000-blackwell", "rtx-pro-6000-blackwell"),
        ("GRID A100-4C", "a100-4c", "grid-a100-4c"),
        ("\ufffd", "unknown", "unknown"),
    ],
)
def test_placeholders_never_change(product, model, whole):
    assert (names.model_name(product), names.product_name(product)) == (model, whole)


@given(st.text() | st.text("aZ9 -_./{}", min_size=60), st.sampled_from(["{model}", "gpu-{product}"]))
def test_any_product_gives_a_legal_name(product, template):
    assert names.name_problem(names.render(f"nvidia.com/{template}", product)) is None


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("NVIDIA GeForce RTX 4090", True),
        ("geforce_rtx-4090", True),
        ("NVIDIA-GeForce-RTX-4090-SHARED", True),
        ("*RTX*4090*", True),
        ("RTX 4090", False),
        ("*RTX ?090", False),
        ("*[34]090", False),
        ("*4090*4090", False),
    ],
)
def test_pattern_matches_the_whole_name_and_only_the_star_is_special(pattern, matches):
    assert Pattern(pattern).matches("NVIDIA GeForce RTX 4090") is matches


def test_no_config_gives_the_stock_name_and_ids():
    result = plan_of({})
    assert {name: [device.id for device in r.devices()] for name, r in result.resources.items()} == {
        "nvidia.com/gpu": [gpu.uuid for gpu in result.node.gpus]
    }


def test_first_matching_rule_wins_and_devices_narrow_it():
    rules = [{"pattern": "*", "devices": [2], "name": "display"}, {"pattern": "*T4", "name": "a.io/T4"}]
    assert offered(plan_of({"resources": {"gpus": rules}}, "a100-t4")) == {
        "gpu": 2,
        "display": 1,
        "a.io/T4": 5,
    }


@pytest.mark.parametrize(
    "selector", ["*4090", 1, "gpu-00000000-0000-4000-8000-000000000001", "00000000:20:00.0"]
)
def test_ignored_gpu_is_left_out_with_the_reason(selector):
    kept, ignored = plan_of({"resources": {"ignore": [selector]}}).offers
    assert (kept.state, ignored.state, ignored.reason.message) == (
        State.OFFERED,
        State.LEFT_OUT,
        "in resources.ignore",
    )


def test_rule_that_gathers_models_is_warned_about_but_one_that_matches_nothing_is_not():
    assert "gathers different models (rtx3090, rtx4090)" in warnings_of(plan_of(named(gpu="*RTX*")))
    assert warnings_of(plan_of(named(h100="*H100*") | shared(h100=2))) == ""


def test_model_names_cause_no_warning():
    assert warnings_of(plan_of({"resources": {"defaultGpuName": "{model}"}})) == ""
    assert warnings_of(plan_of({"resources": {"defaultGpuName": "gpu-{model}"}})) == ""


def sharing(*rules, **fields):
    return {"sharing": {"timeSlicing": {"resources": [{"name": "gpu"} | rule for rule in rules], **fields}}}


def test_replicas_have_stock_ids_and_their_gpus_numa_nodes():
    result = plan_of(shared(gpu=2, rename=True), "8xa100")
    last = result.node.gpus[7].uuid
    devices = list(result.resources["nvidia.com/gpu.shared"].devices())
    assert devices[-2:] == [(f"{last}::0", True, (1,)), (f"{last}::1", True, (1,))]


def test_count_takes_the_lowest_indices_that_no_list_names():
    config = sharing(
        {"devices": 2, "replicas": 3, "rename": "b"}, {"devices": [1], "replicas": 2, "rename": "a"}
    )
    result = plan_of(config, "8xa100")
    assert offered(result) == {"a": 2, "b": 6, "gpu": 5}
    assert [offer.unit.index for offer in result.resources["nvidia.com/b"].offers] == ["0", "2"]


def test_shared_and_whole_gpus_can_have_one_name():
    assert offered(plan_of(sharing({"devices": [0], "replicas": 4}))) == {"gpu": 5}


def test_mig_strategies_name_slices_as_stock_does():
    node = cut("a100-t4", {"3g.20gb": 2}, {"3g.20gb": 2})
    assert offered(plan_of(SINGLE, node)) == {"gpu": 10}
    assert offered(plan_of(MIXED | shared(**{"mig-3g.20gb": 2}), node)) == {"gpu": 6, "mig-3g.20gb": 8}


@pytest.mark.parametrize(
    ("config", "counts"),
    [
        ({}, {"gpu": 7}),
        ({"resources": {"aliases": ["gpu-{model}"]}}, {"gpu": 7, "gpu-a100": 7}),
        (shared(gpu=2), {"gpu": 14}),
        (shared("mps", gpu=2), {"gpu": 14}),
    ],
)
def test_cut_gpu_is_withheld_under_every_name_without_a_mig_strategy(config, counts):
    result = plan_of(config, cut("8xa100", {"3g.20gb": 2}))
    withheld = result.offers[0]
    assert {name: count for name, count in offered(result).items() if name in counts} == counts
    assert (withheld.resource, withheld.state, result.errors) == ("nvidia.com/gpu", "unavailable", ())
    assert "migStrategy" in withheld.reason.message
    assert "migStrategy" in warnings_of(result)
    assert not any(withheld.unit.uuid in daemon.gpus for daemon in result.mps_daemons.values())


def test_cut_gpu_that_is_being_made_whole_waits_for_that_with_no_warning():
    result = plan_of({"partitioning": {"mig": {"all": "none"}}}, cut("8xa100", {"3g.20gb": 2}))
    assert (result.offers[0].reason.code, warnings_of(result)) == ("MigChangePending", "")


def test_slices_take_naming_rules_and_placeholders():
    resources = {"mig": [{"pattern": "1g.*", "name": "small"}], "defaultMigName": "{model}-{profile}"}
    result = plan_of(MIXED | {"resources": resources}, cut("a100-t4", {"3g.20gb": 1, "1g.5gb": 2}))
    assert offered(result) == {"gpu": 7, "small": 2, "a100-3g.20gb": 1}
    assert names.render("nvidia.com/mig-{profile}", "A100", "1g.5gb+me") == "nvidia.com/mig-1g.5gb.me"


def test_odd_mig_gpu_costs_only_itself():
    node = cut("8xa100", {"3g.20gb": 2}, {"3g.20gb": 1, "1g.5gb": 1}, {"3g.20gb": 2}, {"7g.40gb": 1})
    result = plan_of(SINGLE, node)
    assert offered(result) == {"gpu": 8}
    assert warnings_of(result).count("needs equal slices (3g.20gb)") == 2


def test_empty_mig_gpu_costs_only_itself():
    node = catalog.load("a100-t4")
    result = plan_of(MIXED, replace(node, gpus=(replace(node.gpus[0], mig=True), *node.gpus[1:])))
    assert offered(result) == {"gpu": 7}
    assert "in MIG mode but has no slices" in warnings_of(result)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((1, 4864, 40960), "1g.5gb"),
        ((3, 71424, 143771), "3g.71gb"),
        ((1, 20992, 183359), "1g.23gb"),
        ((1, 9984, 81559, "+me"), "1g.10gb+me"),
        ((3, 20096, 40960, "", 1), "1c.3g.20gb"),
    ],
)
def test_profile_names_round_halves_up(arguments, name):
    assert geometry.profile_name(*arguments) == name
