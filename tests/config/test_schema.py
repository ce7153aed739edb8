"""The JSON Schema, the reader and the examples agree."""

import json

import jsonschema
import pytest
import yaml

from nvdp.config import keys, reader
from nvdp.config.settings import FLAG_KEYS, KEYS, Settings
from nvdp.support.errors import InputError
from tests import PROJECT
from tests.support.configs import settings_of

SCHEMA = json.loads((PROJECT / "api/config.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)
EVERY_KEY = yaml.safe_load((PROJECT / "tests/fixtures/every-key.yaml").read_text())


def properties(schema):
    """The keys of a mapping, or of a list's entries."""
    for form in schema.get("anyOf", ()):
        if keys_of_form := properties(form):
            return keys_of_form
    return properties(schema["items"]) if "items" in schema else schema.get("properties", {})


def paths_in(schema):
    for name, inner in properties(schema).items():
        yield name
        yield from (f"{name}.{path}" for path in paths_in(inner))


def test_schema_has_the_readers_keys():
    declared = {path.replace("[]", "") for path, _ in keys.walk(KEYS)}
    sections = {path.rpartition(".")[0] for path in declared} - {""}
    assert set(paths_in(SCHEMA)) == declared | sections
    assert "sharing.mps.resources.rename" in declared


def with_value(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return value


@pytest.mark.parametrize("key", [key for key in FLAG_KEYS if key.path], ids=lambda key: key.path)
def test_key_takes_effect_and_its_flag_has_the_same(key):
    texts = [text for text in (*key.type.choices, "/x", "x", "7") if is_read(with_value(key.path, text))]
    by_text = {text: settings_of(with_value(key.path, text)) for text in texts}
    assert any(settings != Settings() for settings in by_text.values())
    for text, settings in by_text.items():
        assert reader.read_text("", {key.attribute: reader.Override("--flag", text)}) == settings


@pytest.mark.parametrize(
    "key", [key for key in KEYS if key.path.startswith("flags.")], ids=lambda key: key.path
)
def test_key_under_flags_has_a_flag_or_is_warned_about(key):
    config = with_value(key.path, True)
    assert key.flag or [warning.code for warning in settings_of(config).warnings] == ["FeatureDiscoveryKey"]


def changed(value, replacement):
    """Every copy of `value` with one of its parts replaced."""
    yield replacement
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from ({**value, key: each} for each in changed(inner, replacement))
    elif isinstance(value, list):
        for n, inner in enumerate(value):
            yield from ([*value[:n], each, *value[n + 1 :]] for each in changed(inner, replacement))


def is_read(config):
    try:
        return bool(settings_of(json.dumps(config)))
    except InputError:
        return False


def test_both_accept_a_config_with_every_key():
    VALIDATOR.validate(EVERY_KEY)
    assert settings_of(EVERY_KEY).warnings == ()


@pytest.mark.parametrize("wrong", [-1, 0, 10**7, "", "no such thing!", [[]], {"zzz": 1}], ids=str)
def test_what_the_reader_refuses_the_schema_refuses(wrong):
    refused = [config for config in changed(EVERY_KEY, wrong) if not is_read(config)]
    assert len(refused) > 10
    assert [config for config in refused if VALIDATOR.is_valid(config) and config != wrong] == []
