"""The alias that a plain install gives, and the automatic setting of mixed aliases."""

from dataclasses import replace

import pytest

from nvdp.config import reader
from nvdp.config.files import envelope
from nvdp.config.reader import Override
from nvdp.hardware import catalog
from nvdp.planning.facts import Facts
from nvdp.planning.plan import plan
from nvdp.support.errors import InputError
from tests import PROJECT
from tests.support.configs import codes_of, cut, domains, named, offered, shared, text_of

PLAIN_INSTALL = {
    "default_alias": Override("--default-alias", "gpu-{model}"),
    "mixed_aliases": Override("--mixed-aliases", "auto"),
}


def planned(config, node="8xa100", **flags):
    overrides = PLAIN_INSTALL | {name: Override(name, text) for name, text in flags.items()}
    settings = reader.read_text(text_of(config), overrides)
    return plan(Facts(settings, catalog.load(node) if isinstance(node, str) else node))


def renamed(name):
    rule = {"name": "gpu", "replicas": 2, "devices": [0], "rename": name}
    return {"sharing": {"timeSlicing": {"resources": [rule]}}}


def aliases_by_key(**configs):
    files = {key: text_of(config).encode() for key, config in configs.items()}
    results = reader.read_all(envelope.of_folder("/config", files), PLAIN_INSTALL, first=None)
    return {
        key: "refused" if isinstance(result, InputError) else len(result.naming.aliases)
        for key, result in results.items()
    }


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, {"gpu": 8, "gpu-a100": 8}),
        (named(gpu="*"), {"gpu": 8, "gpu-a100": 8}),
        (shared(gpu=2), {"gpu": 16, "gpu-a100": 16}),
        (shared(rename=True, gpu=2), {"gpu.shared": 16}),
        (renamed("gpu-shared"), {"gpu": 7, "gpu-a100": 7, "gpu-shared": 2}),
        (renamed("gpu-{model}-half"), {"gpu": 7, "gpu-a100": 7, "gpu-a100-half": 2}),
        ({"resources": {"defaultMigName": "slice-{profile}"}}, {"gpu": 8, "gpu-a100": 8}),
        (domains(team=1), {"gpu": 8, "gpu-a100": 8, "team": 4}),
    ],
)
def test_default_alias_stands_beside_names_that_it_cannot_be_taken_for(config, expected):
    result = planned(config)
    assert (offered(result), codes_of(result)) == (expected, [])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"resources": {"defaultGpuName": "gpu-{model}"}}, {"gpu-a100": 8}),
        ({"resources": {"aliases": ["large"]}}, {"gpu": 8, "large": 8}),
        (named(small="*T4*"), {"gpu": 8}),
        (renamed("gpu-t4"), {"gpu": 7, "gpu-t4": 2}),
        (renamed("gpu-{model}"), {"gpu": 7, "gpu-a100": 2}),
        (renamed("gpu-{product}"), {"gpu": 7, "gpu-a100-sxm4-40gb": 2}),
        ({"resources": {"defaultMigName": "gpu-{model}"}}, {"gpu": 8}),
    ],
)
def test_default_alias_gives_way_to_a_configs_own_names(config, expected):
    result = planned(config)
    assert (offered(result), codes_of(result), result.errors) == (expected, [], ())


def test_default_alias_gives_way_to_the_flags():
    assert offered(planned({}, default_alias="")) == {"gpu": 8}
    assert offered(planned({}, aliases="large")) == {"gpu": 8, "large": 8}
    assert offered(planned({}, default_gpu_name="{model}")) == {"a100": 8}


def test_one_key_decides_for_the_whole_config_map():
    assert aliases_by_key(a={}, b=shared(gpu=2)) == {None: 1, "a": 1, "b": 1}
    assert aliases_by_key(a={}, b=named(large="*A100*")) == {None: 0, "a": 0, "b": 0}


def test_mistake_in_one_key_neither_adds_the_alias_to_the_others_nor_takes_it_away():
    assert aliases_by_key(a={}, b="# no gpus: here\nsharing: [") == {None: 1, "a": 1, "b": "refused"}
    assert aliases_by_key(a={}, b="resources:\n  gpus: [") == {None: 0, "a": 0, "b": "refused"}


def test_slice_is_not_sold_under_its_cards_model():
    node = cut("8xa100", *[{"1g.5gb": 7}] * 8)
    result = planned({"flags": {"migStrategy": "single"}}, node)
    assert (offered(result), codes_of(result)) == ({"gpu": 56}, [])


def test_name_that_only_an_unknown_product_reveals_is_left_to_its_rule():
    node = catalog.load("8xa100")
    node = replace(node, gpus=tuple(replace(gpu, product="NVIDIA Shared") for gpu in node.gpus))
    result = planned(renamed("gpu-shared"), node)
    assert (offered(result), codes_of(result), result.errors) == ({"gpu": 7, "gpu-shared": 2}, [], ())


@pytest.mark.parametrize("node", catalog.NAMES)
def test_plain_install_adds_no_error_and_no_warning_to_any_example(node):
    for path in PROJECT.glob("config/*.yaml"):
        before = plan(Facts(reader.read_text(path.read_text()), catalog.load(node)))
        after = planned(path.read_text(), node, mixed_aliases="false")
        assert offered(before).items() <= offered(after).items(), path
        assert (after.errors, codes_of(after)) == (before.errors, codes_of(before)), path


def test_auto_steers_where_the_cards_share_a_numa_node():
    assert offered(planned({}, "workstation")) == {"gpu": 2, "gpu-rtx3090": 1, "gpu-rtx4090": 1}


def test_auto_steps_back_and_says_so_where_steering_would_hide_numa_nodes():
    result = planned({}, "a100-t4")
    assert (offered(result), codes_of(result)) == ({"gpu": 8}, [])
    assert {device.numa for device in result.resources["nvidia.com/gpu"].devices()} == {(0,), (1,)}
    assert ["NUMA" in reason.facts["why"] for reason in result.unoffered_aliases] == [True, True]
    assert codes_of(planned({}, "a100-t4", aliases="gpu-{model}")) == ["AliasNotOffered"] * 2
    assert offered(planned({}, "a100-t4", mixed_aliases="true")) == {"gpu": 8, "gpu-a100": 2, "gpu-t4": 6}
