"""The JSON Schema, the reader and the examples agree."""

import json

import jsonschema
import pytest
import yaml

from nvdp.config import keys
from nvdp.config.flags import FLAGS
from nvdp.support.errors import InputError
from tests import PROJECT
from tests.support.configs import settings_of

SCHEMA = json.loads((PROJECT / "api/config.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)
EVERY_KEY = yaml.safe_load((PROJECT / "tests/fixtures/every-key.yaml").read_text())
SECTIONS = {
    "": keys.TOP,
    "flags": keys.FLAGS,
    "flags.plugin": keys.PLUGIN,
    "flags.gfd": keys.GFD,
    "resources": keys.RESOURCES,
    "resources.gpus": keys.NAMING_RULE,
    "resources.mig": keys.NAMING_RULE,
    "sharing": keys.SHARING,
    "sharing.timeSlicing": keys.STRATEGY,
    "sharing.mps.resources": keys.SHARING_RULE,
    "partitioning": keys.PARTITIONING,
    "imex": keys.IMEX,
    "imex.domains": keys.DOMAIN,
    "health": keys.HEALTH,
}


def properties(schema):
    if "$ref" in schema:
        return properties(SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]])
    return properties(schema["items"]) if "items" in schema else schema["properties"]


@pytest.mark.parametrize("path", SECTIONS)
def test_schema_has_the_readers_keys(path):
    found = properties(SCHEMA)
    for key in filter(None, path.split(".")):
        found = properties(found[key])
    assert set(found) == set(SECTIONS[path])


def test_every_flag_key_takes_effect_or_is_warned_about():
    plain = {f"flags.{key}" for key in keys.FLAGS} - {"flags.plugin", "flags.gfd", "flags.useNodeFeatureAPI"}
    assert plain | {f"flags.plugin.{key}" for key in keys.PLUGIN} <= {flag.key for flag in FLAGS}
    read, defaults = settings_of(EVERY_KEY).flags, settings_of({}).flags
    unchanged = [
        f.key for f in FLAGS if f.key and getattr(read, f.attribute) == getattr(defaults, f.attribute)
    ]
    assert unchanged == []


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
