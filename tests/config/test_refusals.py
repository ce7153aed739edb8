import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvdp.config import reader
from nvdp.config.files import envelope
from nvdp.config.settings import SECTIONS
from nvdp.hardware import catalog
from nvdp.planning.plan import check
from nvdp.support.errors import InputError
from tests.support.configs import ALL_KEYS, domains, named, partitioned, settings_of, shared, text_of


def problems(config, node="workstation"):
    text = config if isinstance(config, bytes) else text_of(config)
    with pytest.raises(InputError) as refusal:
        check(reader.read_text(text), catalog.load(node))
    return refusal.value.problems


def rules(*entries):
    return {"sharing": {"timeSlicing": {"resources": [{"name": "gpu", "replicas": 2} | e for e in entries]}}}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
REFUSED = {
    "indent with spaces, not tabs": "flags:\n\tmigStrategy: none",
    "put a pattern that starts with * in quotes": "resources: {gpus: [{pattern: *, name: a}]}",
    'duplicate key "Flags", first on line 1': "flags: {}\nFlags: {}",
    "remove Markdown fences": "```yaml\nversion: v1\n```",
    "start comments with #": '// mine\n{\n  "version": "v1"}',
    "no key here is one of": "colour: red",
    "mig-parted's format": "mig-configs: {}",
    "larger than 1 MiB": "#" * (1 << 20) + "\n",
    "counting aliases": BOMB,
    "levels deep": "[" * 200 + "]" * 200,
    "save the file as UTF-8": b"version: v\xe9",
    "a second document starts here": "version: v1\n---\nflags: {}",
    "nothing here sets up the plugin": "kind: Pod",
    "give that ConfigMap instead": "config: {name: mine}",
    "is not one of v1": "version: v2",
    'did you mean "mixed"?': "flags: {migStrategy: mixd}",
    "is not an absolute path": "flags: {mpsRoot: run/mps}",
    "quote a value that has { }": "resources: {defaultGpuName: {model}}",
    'unknown placeholder "{profile}"': "resources: {defaultGpuName: 'g-{profile}'}",
    "reserves that domain": "resources: {defaultGpuName: kubernetes.io/gpu}",
    "shorten it to 63": {"resources": {"defaultGpuName": "g" * 64}},
    '"pattern" is missing': "resources: {gpus: [{name: a}]}",
    'a pattern for that model is "*4090*"': "resources: {ignore: [4090]}",
    'unknown key "id"; did you mean "devices"?': rules({"id": [0]}),
    "whole number from 1": rules({"replicas": 0}),
    "for GPU 0 write [0]": rules({"devices": 0}),
    "takes the same GPUs as": rules({}, {"devices": [0]}),
    "GPU 1 (NVIDIA GeForce RTX 4090) is also taken by": rules({"devices": [1]}, {"name": "g*"}),
    "limit of 4 MiB; use at most": shared(gpu=40_000),
    "at most 48 replicas": shared("mps", gpu=49),
    "would mix MPS with another kind": "sharing:\n"
    "  mps: {resources: {name: gpu, devices: [0], replicas: 2}}\n"
    "  timeSlicing: {resources: {name: gpu, devices: [1], replicas: 2}}",
    "is not a MIG profile": partitioned("big"),
    "channel 1 is taken: the domain nvidia.com/a has it": domains(a=1, b=1),
    "channelIDs gives it to every GPU pod": "imex: {channelIDs: [0], domains: {name: a, channel: 0}}",
    "past the driver's 2048 channels": domains(a=2048),
    "also names GPUs": domains(gpu=1),
    "in both ignoreXids and fatalXids": "health: {ignoreXids: [94], fatalXids: [94]}",
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusal_names_the_file_and_the_fix(words):
    found = problems(REFUSED[words])
    assert any(words in each and each.startswith("config.yaml:") for each in found), found


@pytest.mark.parametrize("section", ["resources", "sharing", "partitioning", "imex", "health"])
def test_unknown_key_in_a_section_of_rules_is_refused(section):
    assert f'{section}: unknown key "zzz"' in problems({section: {"zzz": 1}})[0]


def test_all_errors_come_at_once_in_line_order():
    text = "sharing:\n  timeSlicing:\n    renameByDefualt: true\nflags:\n  gdsEnabled: maybe\n"
    assert problems(text) == (
        'config.yaml:3: sharing.timeSlicing: unknown key "renameByDefualt"; did you mean "renameByDefault"?',
        'config.yaml:5: flags.gdsEnabled: expected true or false, but found "maybe"',
    )


def test_line_inside_a_config_map_counts_from_the_top_of_the_file():
    text = "kind: ConfigMap\ndata:\n  a: |\n    version: v1\n    health: {x: 1}\n"
    assert problems(text)[0].startswith("config.yaml:5: health")


def test_suggested_number_of_replicas_fits():
    most = int(re.search(r"at most (\d+)", problems(shared(gpu=40_000))[0])[1])
    assert most > 30_000
    check(settings_of(shared(gpu=most)), catalog.load("workstation"))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.text(max_size=6) | st.sampled_from(["*", "gpu", "²"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(ALL_KEYS), inner, max_size=3),
)


@given(st.dictionaries(st.sampled_from(SECTIONS), VALUES))
def test_any_document_is_read_or_refused_in_single_lines(config):
    try:
        check(settings_of(config), catalog.load("workstation"))
    except InputError as refusal:
        assert all(each.startswith("config.yaml:") and each.isprintable() for each in refusal.problems)


def read_strictly(text, lenient=False):
    return reader.read(envelope.of_file("config.yaml", text.encode()), "", {}, lenient=lenient)


@pytest.mark.parametrize(
    ("typo", "section"),
    [
        ("resoruces", "resources"),
        ("resource", "resources"),
        ("Shareing", "sharing"),
        ("flag", "flags"),
        ("partitions", "partitioning"),
        ("helth", "health"),
        ("imx", "imex"),
        ("_sharing", "sharing"),
    ],
)
def test_misspelt_section_is_refused_except_on_a_first_start(typo, section):
    text = f"version: v1\n{typo}: {{a: 1}}"
    with pytest.raises(InputError) as refusal:
        read_strictly(text)
    assert refusal.value.problems == (f'config.yaml:2: unknown key "{typo}"; did you mean "{section}"?',)
    (warning,) = read_strictly(text, lenient=True).warnings
    assert f'did you mean "{section}"?' in warning.message


@pytest.mark.parametrize("lenient", [False, True])
def test_misspelt_section_is_refused_when_it_is_the_only_key(lenient):
    with pytest.raises(InputError) as refusal:
        read_strictly("resoruces: {defaultGpuName: a}", lenient)
    assert refusal.value.problems == ('config.yaml:1: unknown key "resoruces"; did you mean "resources"?',)


@pytest.mark.parametrize(
    "key", ["x-sharing", ".resources", "colour", "mig-configs", "timeSlicing", "verison"]
)
def test_other_unknown_top_level_key_is_only_a_warning(key):
    assert [warning.code for warning in read_strictly(f"flags: {{}}\n{key}: 1").warnings] == ["IgnoredKey"]


def naming_rules(count):
    return {"resources": {"gpus": [{"pattern": f"*{n}x", "name": "a"} for n in range(count)]}}


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (naming_rules, 1000),
        (lambda count: {"resources": {"ignore": [f"x{n}" for n in range(count)]}}, 1000),
        (lambda count: {"resources": {"aliases": [f"a{n}" for n in range(count)]}}, 100),
        (lambda count: shared(**{f"g{n}": 2 for n in range(count)}), 1000),
        (lambda count: {"partitioning": {"mig": {f"*{n}x": 1 for n in range(count)}}}, 1000),
        (lambda count: named(a="x" * count), 256),
        (lambda count: {f"key{n}": 1 for n in range(count - 1)}, 5000),
    ],
)
def test_limit_is_reached_and_then_refused_by_its_number(make, limit):
    settings_of(make(limit))
    (problem,) = problems(make(limit + 1))
    assert f" {limit}" in problem


def test_keys_of_a_config_map_share_the_limit_on_values():
    bomb = "".join(BOMB.splitlines(keepends=True)[:15]).replace("a", "x-a") + "version: v1"
    results = reader.read_all(
        envelope.of_folder("/config", dict.fromkeys("abc", bomb.encode())), {}, first="c"
    )
    assert results["c"].sharing == ()
    assert results["b"].reasons[0].code == "ConfigTooLarge"


@pytest.mark.parametrize("words", REFUSED)
def test_refusal_has_a_code(words):
    with pytest.raises(InputError) as refusal:
        config = REFUSED[words]
        check(
            reader.read_text(config if isinstance(config, bytes) else text_of(config)),
            catalog.load("workstation"),
        )
    assert all(reason.code for reason in refusal.value.reasons)
