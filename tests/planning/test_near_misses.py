import json
from dataclasses import replace

import pytest

from nvdp.hardware import catalog
from tests.support.configs import codes_of, cut, named, partitioned, plan_of, shared

NODE = catalog.load("a100-t4")
PLACES = {
    "naming rule": lambda pattern: named(mine=pattern),
    "ignore": lambda pattern: {"resources": {"ignore": [pattern]}},
    "alias": lambda pattern: {"resources": {"aliases": [{"name": "mine", "patterns": [pattern]}]}},
    "partitioning": lambda pattern: partitioned("none", key=pattern),
}


def node_of(product):
    return replace(NODE, gpus=(replace(NODE.gpus[0], product=product),))


def suggestions(result):
    near_misses = [notice.text for notice in result.notices if notice.text.code == "PatternNearMiss"]
    return [json.loads(reason.facts["suggestion"]) for reason in near_misses]


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_near_miss_is_named_wherever_gpus_are_selected_and_its_suggestion_cures_it(place):
    result = plan_of(place("NVIDIA T4"), NODE)
    assert suggestions(result) == ["Tesla T4"]
    assert "GPU 2 (Tesla T4)" in result.notices[0].text.message
    assert suggestions(plan_of(place("Tesla T4"), NODE)) == []
    assert suggestions(plan_of(place("*H100*"), NODE)) == []


@pytest.mark.parametrize(
    ("pattern", "product"),
    [
        ("T4", "Tesla T4"),
        ("t4*", "Tesla T4"),
        ("A100", "NVIDIA A100-SXM4-40GB"),
        ("*A100", "NVIDIA A100-SXM4-40GB"),
        ("A100-40GB", "NVIDIA A100-SXM4-40GB"),
        ("Tesla V100", "Tesla V100-SXM2-16GB"),
        ("rtx4090", "NVIDIA GeForce RTX 4090"),
        ("RTX 40*", "NVIDIA GeForce RTX 4090"),
        (".*A100.*", "NVIDIA A100-SXM4-40GB"),
        ("^Tesla T4$", "Tesla T4"),
    ],
)
def test_short_or_regex_spelling_is_near(pattern, product):
    assert suggestions(plan_of(named(mine=pattern), node_of(product))) == [product]


@pytest.mark.parametrize(
    ("pattern", "product"),
    [
        ("A10", "NVIDIA A100-SXM4-40GB"),
        ("L4", "NVIDIA L40S"),
        ("H200", "NVIDIA GH200 480GB"),
        ("*A100*80GB*", "NVIDIA A100-SXM4-40GB"),
        ("NVIDIA GeForce RTX 3090", "NVIDIA GeForce RTX 3090 Ti"),
        ("NVIDIA A100-PCIE-40GB", "NVIDIA A100-SXM4-40GB"),
        ("NVIDIA H100", "NVIDIA A100-SXM4-40GB"),
        ("NVIDIA RTX 6000 Ada Generation", "Quadro RTX 6000"),
        ("Quadro RTX 6000", "NVIDIA RTX 6000 Ada Generation"),
    ],
)
def test_another_model_is_not_near(pattern, product):
    assert codes_of(plan_of(named(mine=pattern), node_of(product))) == []


@pytest.mark.parametrize(
    ("pattern", "suggested"),
    [
        ("1g", ["1g.5gb"]),
        ("mig-1g.5gb", ["1g.5gb"]),
        ("*A100*", ["NVIDIA A100-SXM4-40GB MIG *"]),
        ("2g.*", []),
    ],
)
def test_pattern_for_slices(pattern, suggested):
    config = {"flags": {"migStrategy": "mixed"}, "resources": {"mig": [{"pattern": pattern, "name": "mine"}]}}
    assert suggestions(plan_of(config, cut("a100-t4", {"1g.5gb": 7}))) == suggested


def test_sharing_rule_that_names_a_product_is_told_to_name_a_resource():
    assert codes_of(plan_of(shared(**{"*T4*": 2}), NODE)) == ["SharingNamesAProduct"]
    assert codes_of(plan_of(shared(**{"*H100*": 2}), NODE)) == []


def sharing_warnings(config, name, node=NODE):
    rule = {"sharing": {"timeSlicing": {"resources": [{"name": name, "replicas": 2}]}}}
    return [
        notice.text for notice in plan_of(config | rule, node).notices if notice.text.code == "SharesNothing"
    ]


@pytest.mark.parametrize("strategy", ["none", "single", "mixed"])
@pytest.mark.parametrize(
    ("rules", "name", "cure"),
    [
        ({"card": "*"}, "nvidia.com/gpu", "nvidia.com/card"),
        ({"card": "**"}, "nvidia.com/gpu*", "nvidia.com/card"),
        ({"{model}": "*"}, "gpu", "nvidia.com/*"),
        ({"t4": "*T4", "gpu-{model}": "*"}, "gpu", "nvidia.com/gpu-*"),
        ({"card": "*", "t4": "*T4"}, "t4", "nvidia.com/card"),
    ],
)
def test_rule_for_every_gpu_that_leaves_nothing_to_share_is_warned_about(rules, name, cure, strategy):
    config = named(**rules) | {"flags": {"migStrategy": strategy}}
    (warning,) = sharing_warnings(config, name)
    assert warning.message.endswith(f"so share {cure}")
    assert sharing_warnings(config, cure) == []


def test_rule_for_every_slice_that_leaves_nothing_to_share_is_warned_about():
    config = {"flags": {"migStrategy": "mixed"}, "resources": {"mig": [{"pattern": "*", "name": "slice"}]}}
    (warning,) = sharing_warnings(config, "mig-1g.5gb")
    assert warning.message.endswith("so share nvidia.com/slice")


@pytest.mark.parametrize(
    "config",
    [
        named(a100="*A100*", t4="*T4"),
        {"resources": {"gpus": [{"pattern": "*", "name": "card", "devices": [0, 1, 2, 3]}]}},
        named(card="*") | partitioned("1g.10gb", key="*H100*") | {"flags": {"migStrategy": "single"}},
    ],
)
def test_name_that_another_node_can_have_is_shared_with_no_warning(config):
    assert sharing_warnings(config, "gpu") == []
