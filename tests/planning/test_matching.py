"""The choice of cards and the token counts of partial aliases, against exhaustive searches."""

from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvdp.config import reader
from nvdp.hardware import catalog
from nvdp.kube.bound_pods import unserved_needs
from nvdp.model import Claim, Gpu, Node
from nvdp.planning.facts import Facts, Holders, PodWatch
from nvdp.planning.matching import Cards, Need, NoCardFits, match
from nvdp.planning.plan import plan
from nvdp.planning.tokens import covered_devices, mismatch
from tests.support.api_model import bound_pod, container
from tests.support.configs import MIXED_ALIASES, cut, offered, shared, text_of
from tests.support.faults import xid_fault

GPU = "nvidia.com/gpu"
BY_MODEL = {"resources": {"aliases": ["{model}"]}}
models = st.sampled_from(["a", "b", None])
needs = st.builds(
    lambda model, size: Need("main", size, frozenset(filter(None, [model]))), models, st.integers(1, 3)
)


def mixed_plan(config, node, **facts):
    return plan(Facts(reader.read_text(text_of(config), MIXED_ALIASES), node, **facts))


def can_serve(free, model_of, wanted):
    if not wanted:
        return True
    need, *rest = wanted
    fitting = [card for card in free if need.aliases <= {model_of[card]}]
    return any(can_serve(free - set(cards), model_of, rest) for cards in combinations(fitting, need.size))


@settings(max_examples=600)
@given(st.lists(models, max_size=6), needs, st.lists(needs, max_size=3))
def test_choice_serves_everyone_whenever_any_choice_does_and_spares_aliases(kinds, need, others):
    model_of = {f"card{n}": model for n, model in enumerate(kinds)}
    carriers = {alias: frozenset(card for card in model_of if model_of[card] == alias) for alias in "ab"}
    arguments = (
        Cards(GPU, carriers, list(model_of)),
        need,
        others,
        lambda available, _, size: available[:size],
    )
    if not can_serve(set(model_of), model_of, [need]):
        with pytest.raises(NoCardFits):
            match(*arguments)
        return
    chosen = set(match(*arguments))
    assert len(chosen) == need.size
    assert can_serve(chosen, model_of, [need])
    if can_serve(set(model_of), model_of, [need, *others]):
        assert can_serve(model_of.keys() - chosen, model_of, others)
    if not need.aliases:
        assert sum(model_of[card] is None for card in chosen) == min(need.size, kinds.count(None))


devices = st.sampled_from(["free", "named", "plain"])


@given(st.lists(st.tuples(st.booleans(), devices, devices), min_size=1, max_size=3), st.sampled_from([1, 2]))
def test_free_tokens_are_as_many_as_the_pods_that_could_still_get_that_model(t4s, replicas):
    node = Node((*(Gpu(f"GPU-{n}", n, "Tesla T4") for n in range(len(t4s))), Gpu("GPU-x", 9, "NVIDIA L4")))
    claims, free, tokens = [], set(), 0
    for n, (is_faulty, *uses) in enumerate(t4s):
        for replica, use in enumerate(uses[:replicas]):
            device = f"GPU-{n}::{replica}" if replicas > 1 else f"GPU-{n}"
            free |= {device} if use == "free" and not is_faulty else set()
            claims += [Claim(GPU, device, device)] if use != "free" else []
            if use == "named":
                claims.append(Claim("nvidia.com/t4", f"alias-token-{tokens}", device, base=GPU))
                tokens += 1
    faults = {f"GPU-{n}": xid_fault(79) for n, (is_faulty, *_) in enumerate(t4s) if is_faulty}
    holders = Holders(tuple(claims), covered=covered_devices(claims))
    alias = mixed_plan(BY_MODEL | shared(gpu=replicas), node, holders=holders, faults=faults).resources[
        "nvidia.com/t4"
    ]
    most = max(n for n in range(7) if can_serve(free, dict.fromkeys(free, "t4"), [Need("", 1, {"t4"})] * n))
    # As under the base, a pod that stays on a faulty card keeps the scheduler from one healthy device.
    stranded = sum(uses[:replicas].count("named") for is_faulty, *uses in t4s if is_faulty)
    assert (alias.capacity, alias.healthy - tokens) == (len(t4s) * replicas, most - stranded)


def test_of_two_partial_aliases_that_share_a_card_the_first_is_offered():
    aliases = [{"name": "large", "minMemory": "40GB"}, "{model}", "any"]
    result = mixed_plan({"resources": {"aliases": aliases}}, catalog.load("a100-t4"))
    assert offered(result) == {"gpu": 8, "any": 8, "large": 2, "t4": 6}
    (reason,) = result.unoffered_aliases
    assert (reason.facts["alias"], reason.facts["cause"]) == ("nvidia.com/a100", "overlap")
    assert "nvidia.com/large" in reason.message


def test_slices_of_two_sizes_under_one_name_get_their_aliases():
    node = cut("8xa100", {"3g.20gb": 2}, {"1g.5gb": 7})
    config = {"flags": {"migStrategy": "mixed"}, "resources": {"defaultMigName": "slice"}}
    config["resources"]["aliases"] = [{"name": "slice-{profile}", "of": "slice"}]
    counts = offered(mixed_plan(config, replace(node, gpus=node.gpus[:2])))
    assert counts == {"slice": 9, "slice-3g.20gb": 2, "slice-1g.5gb": 7}


def test_only_a_steered_base_gives_no_numa_nodes_and_one_model_is_planned_as_ever():
    node = catalog.load("a100-t4")
    assert not any(device.numa for device in mixed_plan(BY_MODEL, node).resources[GPU].devices())
    alike = catalog.load("8xa100")
    without = plan(Facts(reader.read_text(text_of(BY_MODEL)), alike))
    assert mixed_plan(BY_MODEL, alike, pod_watch=PodWatch(is_blind=True)) == without
    assert all(device.numa for device in without.resources[GPU].devices())


def test_reason_for_a_missing_alias_names_the_switch():
    result = plan(Facts(reader.read_text(text_of(BY_MODEL)), catalog.load("workstation")))
    assert ["--mixed-aliases" in reason.message for reason in result.unoffered_aliases] == [True, True]


A, B = frozenset({"nvidia.com/a"}), frozenset({"nvidia.com/b"})
PODS = {
    "several containers": (
        [],
        [("x", {"gpu": 1, "a": 1}), ("y", {"gpu": 2})],
        [("x", 1, A, 1), ("y", 2, set(), 0)],
    ),
    "a plain init container": ([("i", {"gpu": 1})], [("x", {"gpu": 1, "a": 1})], [("i", 1, A, 1)]),
    "a larger init container": ([("i", {"gpu": 2})], [("x", {"gpu": 1, "a": 1})], [("i", 2, A, 1)]),
    "a larger container": (
        [("i", {"gpu": 1, "a": 1})],
        [("x", {"gpu": 3})],
        [("i", 1, A, 1), ("x", 2, set(), 0)],
    ),
    "a sidecar": (
        [("s", {"restart": "Always", "gpu": 1, "b": 1})],
        [("x", {"gpu": 1, "a": 1})],
        [("s", 1, B, 1), ("x", 1, A, 1)],
    ),
    "two models in turn": ([("i", {"gpu": 1, "b": 1})], [("x", {"gpu": 1, "a": 1})], [("i", 1, A | B, 1)]),
}


@pytest.mark.parametrize(("inits", "containers", "expected"), PODS.values(), ids=PODS)
def test_needs_follow_the_kubelets_reuse_of_an_init_containers_cards(inits, containers, expected):
    def made(specs):
        return [container(name, **counts) for name, counts in specs]

    pod = bound_pod("job", *made(containers), init=made(inits))
    assert unserved_needs(pod, GPU, A | B, []) == expected
    served = Claim(GPU, "card", "", expected[0][0], pod_uid=pod.metadata.uid)
    assert unserved_needs(pod, GPU, A | B, [served]) == expected[1:]


def test_container_on_a_card_that_lacks_its_alias_does_not_start():
    token = Claim("nvidia.com/a", "alias-token-0", "", "main", pod_uid="uid", base=GPU)
    recorded = [token, Claim(GPU, "GPU-1::3", "", "main", pod_uid="uid")]
    assert mismatch(recorded, token.resource, [token.device_id], {"GPU-1"}).code == "WrongCard"
    assert mismatch(recorded, token.resource, [token.device_id], {"GPU-0"}) is None
