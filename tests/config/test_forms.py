"""The ways in which people write one and the same config."""

import json
import textwrap

import pytest
import yaml

from nvdp.config import reader
from nvdp.config.files import envelope
from nvdp.config.files.envelope import Selection
from nvdp.config.settings import Settings
from nvdp.support.errors import InputError
from tests.support.configs import offered, plan_of, settings_of, warnings_of

PLAIN = """\
version: v1
flags:
  migStrategy: mixed
resources:
  gpus:
  - {pattern: "*4090*", name: rtx4090}
sharing:
  timeSlicing:
    renameByDefault: true
    resources:
    - {name: nvidia.com/rtx4090, replicas: 10}
"""


def block(depth):
    return "|\n" + textwrap.indent(PLAIN, " " * depth)


CONFIG_MAP = f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: plugin}}\ndata:\n  any: {block(4)}"
OTHER_MAP = "kind: ConfigMap\nmetadata: {name: other}\ndata: {colour: red}\n"
FORMS = {
    "json": json.dumps(yaml.safe_load(PLAIN)),
    "json with tabs": json.dumps(yaml.safe_load(PLAIN), indent="\t"),
    "bom and crlf": b"\xef\xbb\xbf" + PLAIN.replace("\n", "\r\n").encode(),
    **{name: PLAIN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be")},
    "letter case": PLAIN.replace("migStrategy: mixed", "MIGSTRATEGY: Mixed").replace("timeS", "times"),
    "quoted values": PLAIN.replace("10", '"10"').replace("true", '"True"'),
    "no-break spaces": PLAIN.replace(" ", "\N{NO-BREAK SPACE}"),
    "mapping for a list": PLAIN.replace("- {", "  {"),
    "no domain": PLAIN.replace("nvidia.com/", ""),
    "no version": PLAIN.replace("version: v1\n", ""),
    "document markers": f"---\n{PLAIN}---\n",
    "anchors": PLAIN.replace("name: rtx4090", "name: &n rtx4090").replace(
        "name: nvidia.com/rtx4090", "<<: {name: *n, replicas: 2}"
    ),
    "config map": CONFIG_MAP,
    "among documents": f"kind: Namespace\n---\n{OTHER_MAP}---\n{CONFIG_MAP}",
    "kubectl list": json.dumps({"kind": "List", "items": [yaml.safe_load(CONFIG_MAP)]}),
    "chart values": f"config:\n  default: b\n  map:\n    a: 'version: v1'\n    b: {block(6)}",
}


@pytest.mark.parametrize("form", FORMS)
def test_form_is_read_as_meant(form):
    settings = reader.read_text(FORMS[form])
    assert (settings, settings.warnings) == (reader.read_text(PLAIN), ())
    assert (settings.flags.mig_strategy, settings.sharing[0].replicas) == ("mixed", 10)


def test_operator_values_give_the_config_and_the_device_specs_that_the_operator_passes():
    config = f"  config:\n    name: x\n    create: true\n    default: any\n    data:\n      any: {block(8)}"
    settings = reader.read_text(f"mig: {{strategy: mixed}}\ndevicePlugin:\n{config}")
    expected = reader.read_text(PLAIN.replace("flags:", "flags:\n  plugin: {passDeviceSpecs: true}"))
    assert (settings, settings.warnings) == (expected, ())


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "{}", "version: v1", "flags:\nsharing:\n"])
def test_empty_file_is_the_default_config(text):
    assert reader.read_text(text) == Settings()


def test_one_replica_is_not_shared_and_has_plain_ids():
    result = plan_of(PLAIN.replace("replicas: 10", "replicas: 1"))
    assert [device.id for device in result.resources["nvidia.com/rtx4090"].devices()] == [
        result.node.gpus[1].uuid
    ]


def test_replicas_under_the_strategy_share_every_resource():
    config = "resources: {defaultGpuName: '{model}'}\nsharing: {timeSlicing: {replicas: 3}}"
    assert offered(plan_of(config)) == {"rtx3090": 3, "rtx4090": 3}


def test_slice_index_is_not_read_as_a_sexagesimal_number():
    assert settings_of("resources: {ignore: [1:0]}").naming.ignore[0].text == "1:0"


def test_whole_number_may_have_a_point_wherever_it_stands():
    text = "resources: {ignore: [N]}\npartitioning: {mig: {a: N}}\nsharing: {mps: {resources: [RULE]}}"
    for rule in ("{name: a, replicas: N, devices: N}", "{name: a, replicas: N, devices: [N]}"):
        pointed, plain = (text.replace("RULE", rule).replace("N", number) for number in ("2.0", "2"))
        assert settings_of(pointed) == settings_of(plain)


def test_chart_values_outrank_the_config_as_their_variables_do():
    assert (
        settings_of(f"migStrategy: single\nconfig:\n  map:\n    a: {block(6)}").flags.mig_strategy == "single"
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version: v1\nmigStrategy: mixed", '"migStrategy" is ignored; "migStrategy" belongs under flags'),
        ("flags: {passDeviceSpecs: true}", "belongs under flags.plugin"),
        ("flags: {fromTheFuture: 1}", 'unknown key "fromTheFuture" is ignored'),
        ("resources: {ignore: [null]}", "resources.ignore[0]: this entry is empty"),
        ("flags: {gfd: {oneshot: true}}", "only GPU Feature Discovery reads this"),
        ("sharing: {mps: {renameByDefault: true}}", "shares nothing"),
        ("sharing: {mps: {resources: {name: gpus, replicas: 2}}}", "did you mean nvidia.com/gpu?"),
        ("resources: {gpus: [{pattern: '*A1*', name: a}, {pattern: '*A100*', name: b}]}", "never reached"),
    ],
)
def test_key_that_has_no_effect_is_warned_about(text, words):
    assert words in warnings_of(plan_of(text))


@pytest.mark.parametrize(
    ("keys", "selection", "picked"),
    [
        ("a b default", Selection("a", "b"), "a"),
        ("a b default", Selection(None, "b"), "b"),
        ("a b default", Selection(), "default"),
        ("a", Selection(), "a"),
        ("a b", Selection(fallbacks=("named", "empty")), None),
    ],
)
def test_label_then_default_then_fallbacks_pick_the_config(keys, selection, picked):
    assert envelope.of_folder("/config", dict.fromkeys(keys.split(), b"")).pick(selection) == picked


@pytest.mark.parametrize("selection", [Selection("typo", "a"), Selection(None, "typo"), Selection()])
def test_choice_that_names_no_key_never_falls_back(selection):
    with pytest.raises(InputError, match='the keys are "a", "b"'):
        envelope.of_folder("/config", {"a": b"", "b": b""}).pick(selection)


def test_saved_key_that_the_config_lacks_is_refused():
    with pytest.raises(InputError, match='names "gone", which is no key'):
        reader.read(envelope.of_folder("/config", {"a": b""}), "gone", {})
