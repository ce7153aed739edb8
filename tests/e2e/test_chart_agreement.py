"""`nvdp plan` on chart values shows what the chart would run, and warns of the keys that it would refuse."""

import json

import pytest
import yaml

from nvdp.config import reader
from nvdp.config.files import envelope
from nvdp.config.files.envelope import Selection
from nvdp.config.settings import FLAG_KEYS
from tests.e2e.charts import CHART
from tests.e2e.rig import Refused, run

ACCEPTED = [
    "{}",
    "{worker: {}, other: null, legacyDaemonsetAPI: false, mps: {nodeSelector: {}}, gfd: {oneshot: no}}",
    "{affinity: [], tolerations: {}, podLabels: '', updateStrategy: null, failOnInitError: yes}",
    "{deviceListStrategy: 'envvar, cdi-cri', migStrategy: mixed, defaultGpuName: 'gpu-{model}'}",
    "{mixedAliases: {enabled: true}, fence: {enabled: true}, serviceAccount: {name: mine, create: false}}",
    "{mixedAliases: {enabled: false}, defaultAlias: '{model}', memoryLimits: off}",
    "{fence: {enabled: false}, defaultAlias: null}",
    "{serviceAccount: {create: false}, aliases: [large]}",
    "{extraEnv: [{name: DEFAULT_ALIAS, value: 'card-{model}'}]}",
]
# Values, and words that both Helm and the plan say of them.
UNREAD = {
    "{worker: {priorityClassName: low}}": "worker",
    "{failOnInitErrors: false}": "failOnInitErrors",
    "{migstrategy: none}": "migstrategy",
    "{mps: {nodeSelector: {a: b}}}": "at the top level",
    "{admission: {ownNode: {enable: true}}}": "admission.ownNode.enable",
    "{version: v1, sharing: {a: b}}": "config.map",
    "{devicePlugin: {env: [{name: A, value: b}]}}": "extraEnv",
    "{devicePlugin: {config: {name: mine}}}": "config.name",
}


@pytest.fixture
def plugin():
    """These tests start nothing."""


def rendered(text):
    return yaml.safe_load_all(run("helm", "template", "gpus", CHART, "-n", "gpus", "-f", "-", stdin=text))


def planned(text):
    release = f"kind: HelmChart\nspec: {{chart: nvdp, valuesContent: {json.dumps(text)}}}"
    choices = envelope.of_file("release.yaml", release.encode())
    return reader.read(choices, choices.pick(Selection()), {})


def daemons_settings(text):
    containers = (
        container
        for item in rendered(text)
        if item and item["kind"] == "DaemonSet"
        for container in item["spec"]["template"]["spec"]["containers"]
    )
    (daemon,) = (container for container in containers if container["command"] == ["nvdp", "serve"])
    variables = {variable["name"]: variable.get("value") for variable in daemon["env"]}
    overrides = {
        key.attribute: reader.Override(name, variables[name])
        for key in FLAG_KEYS
        for name in key.variable.split()
        if key.chart and variables.get(name)
    }
    return reader.read_text("", overrides)


def test_plan_has_the_settings_of_the_daemon_that_the_chart_runs():
    for text in (*ACCEPTED, *(path.read_text() for path in CHART.glob("values*.yaml"))):
        settings = planned(text)
        assert (settings, settings.warnings) == (daemons_settings(text), ()), text


def test_both_name_a_key_that_the_chart_does_not_read_and_the_fix():
    for text, words in UNREAD.items():
        with pytest.raises(Refused, match=words):
            rendered(text)
        assert any(words in warning.message for warning in planned(text).warnings), text
