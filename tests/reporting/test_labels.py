import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvdp.hardware import catalog
from nvdp.reporting import labels
from nvdp.support.files import identity
from tests.support.configs import cut, named, plan_of, settings_of, shared, short
from tests.support.faults import xid_fault
from tests.support.reconciled import Reconciled


def labels_of(config, node="workstation", **facts):
    return short(labels.labels(plan_of(config, node, **facts), settings_of(config).flags))


def test_each_resource_has_its_own_labels_in_gfds_formats():
    values = labels_of(named(rtx4090="*4090") | shared(rtx4090=10))
    assert {key.removeprefix("rtx4090."): value for key, value in values.items() if "rtx4090" in key} == {
        "product": "NVIDIA-GeForce-RTX-4090-SHARED",
        "count": "1",
        "memory": "24564",
        "replicas": "10",
        "sharing-strategy": "time-slicing",
        "family": "ada-lovelace",
        "compute.major": "8",
        "compute.minor": "9",
    }
    assert (values["gpu.product"], values["cuda.driver-version.major"]) == ("NVIDIA-GeForce-RTX-3090", "570")


def test_name_with_two_models_has_only_the_labels_that_are_true_of_both():
    values = labels_of({})
    assert (values["gpu.count"], values["gpu.compute.major"], "gpu.product" in values) == ("2", "8", False)


def test_slices_renamed_replicas_and_cliques_are_labelled():
    values = labels_of({"flags": {"migStrategy": "mixed"}}, cut("8xa100", {"3g.20gb": 2}))
    assert values["mig-3g.20gb.product"] == "NVIDIA-A100-SXM4-40GB-MIG-3g.20gb"
    values = labels_of(shared(gpu=2, rename=True), "gb200")
    assert (values["gpu.product"], values["gpu.shared.replicas"]) == ("NVIDIA-GB200", "2")
    assert values["gpu.clique"] == "00000000-0000-4000-8000-000000000001.1"


@pytest.mark.parametrize("cards_cut", [1, 8])
def test_cut_gpus_are_described_and_counted_as_gpu_feature_discovery_does(cards_cut):
    values = labels_of({"flags": {"migStrategy": "mixed"}}, cut("8xa100", *[{"3g.20gb": 2}] * cards_cut))
    whole = labels_of({}, "8xa100")
    for key in ("product", "count", "memory", "family", "compute.major", "compute.minor"):
        assert values[f"gpu.{key}"] == whole[f"gpu.{key}"]


def test_fault_moves_no_label():
    assert labels_of({}, faults={catalog.load("workstation").gpus[0].uuid: xid_fault(79)}) == labels_of({})


@given(st.text() | st.text("a-\n=(", min_size=60))
def test_any_text_from_the_driver_gives_valid_labels(text):
    node = catalog.load("workstation")
    node = replace(node, gpus=(replace(node.gpus[0], product=text),), machine=text, driver=text)
    for key, value in labels_of({"resources": {"defaultGpuName": "{product}"}}, node).items():
        assert all(
            re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", part, re.ASCII) for part in (key, value)
        )


def test_file_follows_the_plan_and_is_written_only_on_change(tmp_path):
    path = tmp_path / "features.d/nvdp"
    node = Reconciled(tmp_path, labels_file=path).start({})
    written = identity(path)
    node.start({})
    assert written
    assert identity(path) == written
    node.edit(shared(gpu=3))
    assert "nvidia.com/gpu.replicas=3\n" in path.read_text()
    assert [file.name for file in path.parent.iterdir()] == ["nvdp"]


def test_alias_adds_one_label_and_no_count():
    config = {"resources": {"aliases": ["gpu-{model}", {"name": "gpu-80gb", "minMemory": "80GB"}]}}
    assert labels_of(config, "8xa100") == labels_of({}, "8xa100") | {"gpu-a100.alias-of": "gpu"}


def test_alias_of_a_name_in_another_domain_gives_that_domain():
    resources = {"defaultGpuName": "acme.io/card", "aliases": [{"name": "any", "of": "acme.io/card"}]}
    values = labels_of({"resources": resources})
    assert (values["any.alias-of"], values["any.alias-of-domain"]) == ("card", "acme.io")
