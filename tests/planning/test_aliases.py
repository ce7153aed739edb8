from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvdp.hardware import catalog
from nvdp.model import TOKEN_PREFIX, Claim, State
from nvdp.planning.allocation import BadRequest, allocate, base_annotation
from nvdp.planning.facts import Cdi, Facts, Holders
from nvdp.planning.plan import check, plan
from nvdp.support.errors import InputError
from tests.support.configs import cut, offered, partitioned, plan_of, settings_of, shared

GPU = "nvidia.com/gpu"
ALIAS = "nvidia.com/gpu-a100"
NODE = catalog.load("8xa100")
UUIDS = [gpu.uuid for gpu in NODE.gpus]


def aliased(*rules, **resources):
    return {"resources": {"aliases": list(rules), **resources}}


BY_MODEL = aliased("gpu-{model}")


def token(number, alias=ALIAS):
    return Claim(alias, f"{TOKEN_PREFIX}{number}", f"team/pod-{number}", listed=True, base=GPU)


def healthy_ids(resource):
    return [device.id for device in resource.devices() if device.healthy]


def declined(result):
    return {
        reason.facts["alias"].removeprefix("nvidia.com/"): reason.facts["cause"]
        for reason in result.unoffered_aliases
    }


def warning_levels(result):
    return {notice.level for notice in result.notices}


def test_alias_stands_beside_an_unchanged_base():
    result = plan_of(BY_MODEL, NODE)
    plain = plan_of({}, NODE)
    assert offered(result) == {"gpu": 8, "gpu-a100": 8}
    assert (result.resources[GPU], result.delivery) == (plain.resources[GPU], plain.delivery)
    assert result.notices == ()


@pytest.mark.parametrize(
    ("conditions", "count"),
    [
        ({"patterns": ["*H100*", "*A100*"]}, 8),
        ({"patterns": ["*H100*"]}, 0),
        ({"minMemory": "40GB"}, 8),
        ({"minMemory": "40GiB"}, 8),
        ({"minMemory": "43GB"}, 0),
        ({"patterns": ["*A100*"], "minMemory": "80GB"}, 0),
    ],
)
def test_conditions_decide_and_a_node_of_another_model_is_not_warned(conditions, count):
    result = plan_of(aliased({"name": "large", **conditions}), NODE)
    assert offered(result).get("large", 0) == count
    assert declined(result) == ({} if count else {"large": "no-match"})
    assert "warning" not in warning_levels(result)


def test_card_meets_its_marketed_size_and_one_of_unknown_size_meets_none():
    config = aliased({"name": "gpu-80gb", "minMemory": "80GB"})
    node = catalog.load("8xh100")
    assert offered(plan_of(config, node)) == {"gpu": 8, "gpu-80gb": 8}
    unknown = replace(node, gpus=tuple(replace(gpu, memory_mib=None) for gpu in node.gpus))
    assert offered(plan_of(config, unknown)) == {"gpu": 8}


@pytest.mark.parametrize("strategy", ["timeSlicing", "mps"])
def test_each_replica_has_a_token(strategy):
    assert offered(plan_of(BY_MODEL | shared(strategy, gpu=3), NODE)) == {"gpu": 24, "gpu-a100": 24}
    config = aliased({"name": "shared-{model}", "of": "gpu.shared"}) | shared(strategy, rename=True, gpu=3)
    assert offered(plan_of(config, NODE)) == {"gpu.shared": 24, "shared-a100": 24}


def test_each_slice_has_a_token_and_its_own_memory():
    rules = ("{model}-{profile}", {"name": "big", "minMemory": "30GB"}, {"name": "mid", "patterns": ["3g.*"]})
    node = cut("8xa100", *[{"3g.20gb": 2}] * 8)
    result = plan_of(aliased(*rules) | {"flags": {"migStrategy": "single"}}, node)
    assert offered(result) == {"gpu": 16, "a100-3g.20gb": 16, "mid": 16}
    assert declined(result) == {"big": "no-match"}
    assert offered(plan_of(aliased(rules[0]), NODE)) == {"gpu": 8}


def test_node_with_two_models_offers_only_what_is_true_of_both_and_names_the_cure():
    result = plan_of(aliased("gpu-{model}", {"name": "gpu-8gb", "minMemory": "8GB"}), "a100-t4")
    assert offered(result) == {"gpu": 8, "gpu-8gb": 8}
    assert declined(result) == {"gpu-a100": "mixed", "gpu-t4": "mixed"}
    assert "may get GPU 2 (Tesla T4)" in result.unoffered_aliases[0].message
    assert "resources.gpus" in result.unoffered_aliases[0].message
    assert warning_levels(result) == {"warning"}


@pytest.mark.parametrize("cure", [{"gpus": [{"pattern": "*T4", "name": "t4"}]}, {"ignore": ["*T4"]}])
def test_alias_is_offered_once_the_other_model_is_out_of_the_base(cure):
    assert offered(plan_of(aliased("gpu-{model}", **cure), "a100-t4"))["gpu-a100"] == 2


def test_fault_of_the_other_model_does_not_bring_the_alias_out():
    node = catalog.load("a100-t4")
    faults = {gpu.uuid: "XID 79" for gpu in node.gpus[2:]}
    assert offered(plan_of(BY_MODEL, node, faults=faults)) == {"gpu": 2}


def test_rules_that_give_one_name_add_up():
    rules = [{"name": "any", "patterns": [pattern]} for pattern in ("*A100*", "*T4")]
    assert offered(plan_of(aliased(*rules), "a100-t4")) == {"gpu": 8, "any": 8}


@pytest.mark.parametrize(
    ("config", "cause", "level"),
    [
        (aliased("any") | shared(gpu=2, rename=True), "base-renamed", "warning"),
        (aliased({"name": "any", "of": "gpus"}), "unknown-base", "warning"),
        (aliased({"name": "any", "of": "t4"}, gpus=[{"pattern": "*T4", "name": "t4"}]), "no-base", "info"),
    ],
)
def test_missing_base_is_explained(config, cause, level):
    result = plan_of(config, NODE)
    assert (declined(result), warning_levels(result)) == ({"any": cause}, {level})


def test_placeholder_never_gives_a_name_that_a_rule_spells_out():
    real_elsewhere = aliased("gpu-{model}", gpus=[{"pattern": "*A100*80GB*", "name": "gpu-a100"}])
    assert declined(plan_of(real_elsewhere, NODE)) == {"gpu-a100": "spelled-out"}
    narrower = aliased("gpu-{model}", {"name": "gpu-a100", "minMemory": "80GB"})
    assert declined(plan_of(narrower, NODE)) == {"gpu-a100": "no-match"}


def test_placeholder_never_gives_a_name_that_another_config_spells_out():
    settings = settings_of(BY_MODEL)
    settings = replace(settings, naming=settings.naming._replace(reserved=frozenset({ALIAS})))
    assert declined(plan(Facts(settings, NODE))) == {"gpu-a100": "spelled-out"}


def test_placeholders_that_clash_are_refused_with_the_fix():
    config = aliased("gpu-{model}", gpus=[{"devices": [0], "name": "gpu-{product}"}])
    node = replace(NODE, gpus=tuple(replace(gpu, product="NVIDIA L4") for gpu in NODE.gpus))
    with pytest.raises(InputError, match="change one of the two"):
        check(settings_of(config), node)


@pytest.mark.parametrize("trouble", ["faults", "cordons"])
def test_one_gpu_out_costs_one_gpu_under_every_name(trouble):
    result = plan_of(aliased("gpu-{model}", "any") | shared(gpu=2), NODE, **{trouble: {UUIDS[3]: "why"}})
    assert offered(result) == {"gpu": 14, "gpu-a100": 14, "any": 14}
    assert {resource.capacity for resource in result.resources.values()} == {16}


@given(st.sets(st.integers(0, 20), max_size=10), st.sets(st.sampled_from(UUIDS)))
def test_held_tokens_are_always_healthy_and_the_count_follows_the_base(held, faulty):
    claims = tuple(map(token, held))
    result = plan_of(BY_MODEL, NODE, holders=Holders(claims), faults=dict.fromkeys(faulty, "XID 79"))
    alias = result.resources[ALIAS]
    assert {claim.device_id for claim in claims} <= set(healthy_ids(alias))
    assert len(healthy_ids(alias)) == alias.healthy == max(8 - len(faulty), len(held))
    assert len({device.id for device in alias.devices()}) == alias.capacity == max(8, len(held))


def test_pod_that_takes_a_token_causes_no_new_list():
    held = plan_of(BY_MODEL, NODE, holders=Holders((token(7), token(2))))
    assert held.resources[ALIAS].listing == plan_of(BY_MODEL, NODE).resources[ALIAS].listing


def test_adding_an_alias_waits_for_no_pod():
    holders = Holders((Claim(GPU, UUIDS[0], "team/old", listed=True),))
    assert offered(plan_of(BY_MODEL, NODE, holders=holders)) == {"gpu": 8, "gpu-a100": 8}


def test_removed_alias_offers_nothing_but_stays_for_its_holder():
    holders = Holders((token(3), Claim(GPU, UUIDS[0], "team/pod-3", listed=True)))
    result = plan_of({}, NODE, holders=holders)
    assert offered(result) == {"gpu": 8}
    assert (result.resources[ALIAS].base, list(result.resources[ALIAS].devices())) == (GPU, [])
    restarted = plan_of({}, NODE, holders=holders._replace(readmitting=frozenset({token(3).key})))
    assert healthy_ids(restarted.resources[ALIAS]) == [token(3).device_id]
    assert ALIAS not in plan_of({}, NODE).resources


def test_real_name_that_becomes_an_alias_keeps_its_held_gpu_back():
    result = plan_of(BY_MODEL, NODE, holders=Holders((Claim(ALIAS, UUIDS[0], "team/old", listed=True),)))
    assert offered(result) == {"gpu": 7, "gpu-a100": 7}
    assert result.offers[0].state is State.WAITING


def test_alias_follows_the_new_layout_while_the_last_gpu_waits_for_it():
    node = cut("8xa100", *[{"1g.5gb": 7}] * 7)
    holders = Holders((Claim(GPU, UUIDS[7], "team/old", listed=True),))
    result = plan_of(aliased("{profile}") | partitioned(7, "single"), node, holders=holders)
    assert offered(result) == {"gpu": 49, "1g.5gb": 49}


@pytest.mark.parametrize("strategy", ["envvar", "volume-mounts", "cdi-annotations", "cdi-cri"])
def test_token_delivers_nothing_that_could_clash_with_the_base(strategy):
    config = BY_MODEL | {"flags": {"plugin": {"deviceListStrategy": strategy, "passDeviceSpecs": True}}}
    result = plan_of(config, NODE, cdi=Cdi({uuid: f"v.io/gpu={uuid}" for uuid in UUIDS}))
    answer = allocate(result, ALIAS, healthy_ids(result.resources[ALIAS])[:2])
    assert not (answer.envs or answer.mounts or answer.devices or answer.cdi_devices)
    assert answer.annotations == {base_annotation(ALIAS): GPU}
    assert [claim.base for claim in answer.claims] == [GPU, GPU]


def test_token_is_granted_though_every_gpu_has_just_failed():
    result = plan_of(BY_MODEL, NODE, faults=dict.fromkeys(UUIDS, "XID 79"))
    assert len(allocate(result, ALIAS, [token(7).device_id]).claims) == 1


@pytest.mark.parametrize(("resource", "device_id"), [(ALIAS, UUIDS[0]), (GPU, token(0).device_id)])
def test_token_and_gpu_are_never_taken_for_each_other(resource, device_id):
    with pytest.raises(BadRequest, match="unknown device"):
        allocate(plan_of(BY_MODEL, NODE), resource, [device_id])
