"""How aliases are written, and which clashes of names are refused before any node is seen."""

import pytest

from nvdp.config import reader
from nvdp.config.files import envelope
from nvdp.config.reader import Override
from nvdp.config.selectors import Pattern
from nvdp.config.settings import AliasRule, Settings
from nvdp.support.errors import InputError
from tests.support.configs import domains, named, settings_of, shared, text_of


def aliased(*aliases, beside=None):
    config = dict(beside or {})
    return config | {"resources": config.get("resources", {}) | {"aliases": list(aliases)}}


def problem(config):
    with pytest.raises(InputError) as refusal:
        settings_of(config)
    (only,) = refusal.value.reasons
    return only


def read_all(**configs):
    files = {key: text_of(config).encode() for key, config in configs.items()}
    return reader.read_all(envelope.of_folder("/config", files), {})


def test_every_form_of_an_alias():
    config = aliased(
        "gpu-{model}",
        {"name": "large", "patterns": ["*A100*", "*H100*"], "minMemory": "40GB"},
        {"name": "example.com/{product}-{profile}", "of": "mig-1g.5gb"},
        "shared-{model}=gpu.shared",
    )
    assert settings_of(config).naming.aliases == (
        AliasRule("nvidia.com/gpu-{model}", "nvidia.com/gpu"),
        AliasRule("nvidia.com/large", "nvidia.com/gpu", (Pattern("*A100*"), Pattern("*H100*")), 40 * 10**9),
        AliasRule("example.com/{product}-{profile}", "nvidia.com/mig-1g.5gb"),
        AliasRule("nvidia.com/shared-{model}", "nvidia.com/gpu.shared"),
    )


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("40GB", 40 * 10**9),
        ("40 gb", 40 * 10**9),
        ("40G", 40 * 10**9),
        ("1.5GiB", 3 << 29),
        ("512Mi", 1 << 29),
    ],
)
def test_gb_is_decimal_and_gib_binary(text, size):
    (alias,) = settings_of(aliased({"name": "a", "minMemory": text})).naming.aliases
    assert alias.min_memory_bytes == size


def test_flag_adds_to_the_aliases_of_the_file():
    settings = reader.read_text(text_of(aliased("a")), {"aliases": Override("--alias", "b, c=gpu.shared")})
    assert [alias.name for alias in settings.naming.aliases] == [f"nvidia.com/{name}" for name in "abc"]


@pytest.mark.parametrize(
    ("alias", "words"),
    [
        ({"name": "a", "minMemory": 40}, "write a number and a unit"),
        ({"name": "a", "minMemory": "40,5GB"}, "write a number and a unit"),
        ({"name": "a", "pattern": "*A100*"}, 'did you mean "patterns"?'),
        ({"name": "a", "base": "gpu"}, 'did you mean "of"?'),
        ({"name": "a", "of": "gpu-{model}"}, "allowed here: none"),
        ({"name": "a", "patterns": []}, "the list is empty"),
        ({"patterns": ["*"]}, '"name" is missing'),
        ("a=", "is not NAME or NAME=BASE"),
        ("gpu-{modle}", "unknown placeholder"),
    ],
)
def test_wrong_alias_is_refused_with_the_fix(alias, words):
    assert words in problem(aliased(alias)).message


@pytest.mark.parametrize(
    "config",
    [
        aliased("gpu"),
        aliased("a100", beside=named(a100="*A100*")),
        aliased("gpu-{model}", beside={"resources": {"defaultGpuName": "gpu-{model}"}}),
        aliased({"name": "gpu-a100", "of": "x"}, beside={"resources": {"defaultGpuName": "gpu-{model}"}}),
        aliased("mig-1g.5gb", beside={"flags": {"migStrategy": "mixed"}}),
        aliased("gpu.shared", beside=shared(rename=True, gpu=2)),
        aliased("team", beside=domains(team=1)),
        aliased("a", {"name": "b", "of": "a"}),
    ],
    ids=text_of,
)
def test_alias_that_is_also_a_real_name_is_refused(config):
    reason = problem(config)
    assert reason.code == "AliasIsRealName"
    assert "rename the alias or remove one of the two" in reason.message


def test_alias_has_one_base():
    assert problem(aliased("a", "a=gpu.shared")).code == "AliasHasTwoBases"


def test_word_that_no_model_gives_may_stand_beside_a_placeholder():
    config = aliased("gpu-large=gpu-a100", beside={"resources": {"defaultGpuName": "gpu-{model}"}})
    assert len(settings_of(config).naming.aliases) == 1


def test_clash_between_keys_refuses_both_and_no_other():
    results = read_all(fleet=aliased("a100"), mixed=named(a100="*A100*"), plain={})
    assert results["plain"] == Settings()
    assert results["fleet"].problems == results["mixed"].problems
    assert "/config/fleet:1" in str(results["fleet"]) and "/config/mixed:1" in str(results["fleet"])


def test_name_that_another_key_spells_out_is_kept_from_placeholders():
    results = read_all(fleet=aliased("gpu-{model}"), mixed=named(**{"gpu-t4": "*T4*"}))
    assert "nvidia.com/gpu-t4" in results["fleet"].naming.reserved


def test_mistake_in_another_key_does_not_refuse_this_one():
    results = read_all(fleet=aliased("a"), broken="sharing: [")
    assert isinstance(results["broken"], InputError)
    assert len(results["fleet"].naming.aliases) == 1
