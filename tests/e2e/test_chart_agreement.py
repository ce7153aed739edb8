"""`nvdp plan` objects to the values that the chart refuses, and to no others."""

import json
import re

import pytest
import yaml

from nvdp.config import reader
from nvdp.config.files import chart_schema
from nvdp.support.errors import InputError
from tests.e2e.charts import CHART
from tests.e2e.rig import Refused, run

CONFIG = "version: v1"
ACCEPTED = [
    "{worker: {}, other: null, legacyDaemonsetAPI: false, mps: {nodeSelector: {}}, gfd: {oneshot: no}}",
    "{affinity: [], tolerations: {}, podLabels: '', updateStrategy: null, failOnInitError: yes}",
    "{image: {repository: example.org/device-plugin, tag: v0.1.0}, metrics: {port: 9.0e+3}}",
    "{image: {repository: example.org/k8s-device-plugin, tag: 7}, deviceListStrategy: 'envvar, cdi-cri'}",
    "{updateStrategy: {rollingUpdate: {maxSurge: 0%}}, namespace: default, allowDefaultNamespace: on}",
    "{admission: {aliases: {names: [gpu-a, {name: gpu-b, of: gpu}]}}, resourceNames: [a]}",
    "{mixedAliases: {enabled: true}, fence: {enabled: true}, serviceAccount: {name: mine, create: false}}",
]
# Values, and words that both Helm and the plan say of them.
UNREAD = {
    "{worker: {priorityClassName: low}}": "worker",
    "{failOnInitErrors: false}": "failOnInitErrors",
    "{migstrategy: none}": "migstrategy",
    "{mps: {nodeSelector: {a: b}}}": "at the top level",
    "{admission: {ownNode: {enable: true}}}": "admission.ownNode.enable",
    "{version: v1, sharing: {a: b}}": "config.map",
}
CONTRADICTING = {
    "{mps: null}": "mps",
    "{namespace: a, namespaceOverride: b}": "keep namespaceOverride",
    "{namespace: default}": "allowDefaultNamespace",
    "{image: {repository: nvcr.io/nvidia/k8s-device-plugin, tag: latest}}": "stock",
    "{image: {repository: 'example.org:5000/mirror/k8s-device-plugin'}}": "stock",
    "{image: {repository: example.org/nvidia-device-plugin, tag: v0.17.2-ubi9}}": "stock",
    "{image: {tag: v0.14.0}}": "stock",
    "{updateStrategy: {rollingUpdate: {maxSurge: 1}}}": "maxUnavailable",
    "{config: {name: a, map: {a: ''}}}": "keep one",
    "{config: {default: b, map: {a: ''}}}": '"b"',
    "{config: {map: {a: '', b: ''}}}": "default",
    "{config: {name: theirs}, admission: {aliases: {enabled: true}}}": "admission.aliases.names",
    "{config: {map: {default: '', b: ''}}, serviceAccount: {name: default}}": "serviceAccount.name",
    "{mixedAliases: {enabled: true}}": "fence.enabled=true",
    "{gfd: {enabled: true}, nfd: {enabled: false}, devicePlugin: {enabled: false}}": "devicePlugin.enabled",
    "{nfd: {enabled: true}}": "nfd.enabled=false",
}
MISTYPED = {
    "{failOnInitError: 'true'}": "failOnInitError",
    "{migStrategy: Mixed}": "migStrategy",
    "{nameOverride: 7}": "nameOverride",
    "{metrics: {port: 70000}}": "port",
    "{fence: true}": "fence",
    "{tolerations: {a: b}}": "tolerations",
    "{stateDir: run}": "stateDir",
    "{extraEnv: [{value: a}]}": "extraEnv",
    "{admission: {aliases: {names: [{name: a, base: b}]}}}": "base",
}
OF_THE_CLUSTER = ("Kubernetes 1.30", "this release has")


@pytest.fixture
def plugin():
    """These tests start nothing."""


def helm_says(text):
    try:
        run("helm", "template", "gpus", CHART, "-n", "gpus", "-f", "-", stdin=text)
    except Refused as error:
        return str(error).partition("Error:")[2]
    return ""


def plan_says(text):
    release = f"kind: HelmChart\nspec: {{chart: nvdp, valuesContent: {json.dumps(text)}}}"
    theirs = f"kind: ConfigMap\nmetadata: {{name: theirs}}\ndata: {{default: {json.dumps(CONFIG)}}}"
    try:
        warnings = reader.read_text(f"{release}\n---\n{theirs}").warnings
    except InputError as error:
        return str(error)
    return " ".join(
        warning
        for warning in warnings
        if warning.code in ("UnreadChartValue", "RefusedChartValue")
        or warning.facts.get("value") == "nfd.enabled"
    )


def switches(schema, path=()):
    for key, inner in schema.get("properties", {}).items():
        yield from [(*path, key)] if "boolean" in inner.get("type", ()) else switches(inner, (*path, key))


def test_both_accept_the_charts_own_files_and_odd_but_harmless_values():
    for text in (*ACCEPTED, *(path.read_text() for path in CHART.glob("values*.yaml"))):
        assert (helm_says(text), plan_says(text)) == ("", ""), text


def test_both_refuse_and_name_the_cause_for_every_rule_of_the_chart():
    said = []
    for text, words in (UNREAD | CONTRADICTING | MISTYPED).items():
        said.append(helm_says(text))
        assert words in said[-1], text
        assert words in plan_says(text), text
        assert ("schema" in said[-1]) == (text in MISTYPED), text
    for message in re.findall(
        r'fail \(?(?:printf )?"(.*?)"', (CHART / "templates/validation.yaml").read_text()
    ):
        longest_part = max(re.split("%[sq]", message), key=len)
        is_tried = any(longest_part in text for text in said)
        assert is_tried or any(words in message for words in OF_THE_CLUSTER), f"add a case for: {message}"


def test_both_know_which_switches_need_an_account():
    for *sections, key in switches(chart_schema.VALUES):
        values = {key: True}
        for section in reversed(sections):
            values = {section: values}
        text = yaml.safe_dump({"serviceAccount": {"create": False}} | values)
        assert bool(helm_says(text)) == bool(plan_says(text)), text
