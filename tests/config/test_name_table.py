"""What a name is. tests/e2e/test_chart.py holds the chart to the same answers."""

import pytest

from nvdp.config.name_table import NameTable, names_of_known_products
from nvdp.config.names import model_name, with_domain
from nvdp.model import Gpu, Node
from nvdp.planning.facts import Facts
from nvdp.planning.plan import plan
from tests.config.test_aliases import aliased, read_all
from tests.support.configs import named, settings_of

BY_MODEL = {"resources": {"defaultGpuName": "gpu-{model}"}}


@pytest.mark.parametrize(
    ("name", "is_own"),
    [
        *((name, True) for name in ("gpu-preprocess", "preprocess.shared", "gpu-rdma", "a100-rdma.shared")),
        *((name, False) for name in ("ipoib", "hostdev", "mlnxnics", "my_roce", "bf_sf", "amd.com/gpu")),
    ],
)
def test_only_a_network_devices_own_words_make_a_name_one(name, is_own):
    table = NameTable.of([settings_of(named(**{"a100-rdma": "*A100*"}))])
    assert table.is_own(with_domain(name)) is is_own


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("gpu-large", "gpu"),
        ("gpu-a100", None),
        ("gpu-shared-a100", "gpu.shared"),
        ("a100", "gpu"),
        ("a100.shared", None),
        ("hostdev", None),
        ("gpu", None),
    ],
)
def test_spelled_out_name_outranks_a_template_and_more_fixed_text_outranks_less(name, base):
    aliases = aliased("gpu-large", "gpu-shared-{model}=gpu.shared", "{model}")
    table = NameTable.of(map(settings_of, (BY_MODEL, aliases)))
    assert table.base_of(with_domain(name)) == (base and with_domain(base))


@pytest.mark.parametrize(
    "product",
    [
        "NVIDIA TITAN RTX",
        "NVIDIA TITAN Xp",
        "GeForce GTX TITAN X",
        "Quadro GV100",
        "NVIDIA L40S",
        "NVIDIA GeForce RTX 4070 Ti SUPER",
        "NVIDIA RTX 6000 Ada Generation",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
    ],
)
def test_alias_that_a_placeholder_of_another_key_gives_refuses_both_keys(product):
    results = read_all(fleet=BY_MODEL, desk=aliased(f"gpu-{model_name(product)}"))
    assert [result.reasons[0].code for result in results.values()] == ["AliasIsRealName"] * 2


def test_clash_with_a_product_that_nvdp_does_not_know_is_refused_on_its_node():
    assert "gpu-zeta" not in names_of_known_products(["gpu-{model}"])
    settings = read_all(fleet=BY_MODEL, desk=aliased("gpu-zeta"))["fleet"]

    def errors(product):
        return [error.code for error in plan(Facts(settings, Node((Gpu("GPU-1", 0, product),)))).errors]

    assert (errors("NVIDIA Zeta"), errors("Tesla T4")) == (["NameIsAliasElsewhere"], [])
