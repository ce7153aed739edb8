"""Chart values, and the releases that wrap them, are read as they would really run."""

import codecs
import copy
import json

import pytest
import yaml

from nvdp.cli import nodes, preview
from nvdp.config import reader
from nvdp.config.files import envelope
from nvdp.config.files.envelope import Selection
from nvdp.config.settings import Flags, Settings
from nvdp.support.errors import InputError

SHARED = "version: v1\nsharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 5}]}}\n"
VALUES = {"migStrategy": "mixed", "runtimeClassName": "nvidia", "config": {"map": {"default": SHARED}}}
CHART = "nvidia-device-plugin"
PLAIN_INSTALL = {"default_alias": "nvidia.com/gpu-{model}", "mixed_aliases": "auto"}


def text_of(*documents):
    return yaml.safe_dump_all(copy.deepcopy(document) for document in documents)


def read(*documents, label=None):
    choices = envelope.of_file("values.yaml", text_of(*documents).encode())
    return reader.read(choices, choices.pick(Selection(label)), {})


def refusal(*documents):
    with pytest.raises(InputError) as error:
        read(*documents)
    return error.value.reasons[0]


def codes(settings):
    return [warning.code for warning in settings.warnings]


def kind(name, spec, api_version="v1"):
    return {"apiVersion": api_version, "kind": name, "metadata": {"name": "gpus"}, "spec": spec}


def config_map(name, data):
    return {"kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def flux(chart=CHART, **spec):
    return kind("HelmRelease", {"chart": {"spec": {"chart": chart}}, **spec})


def argo(chart=CHART, **helm):
    return kind("Application", {"source": {"chart": chart, "helm": helm}})


def parameters(**values):
    return [{"name": name.replace("_", "."), "value": value} for name, value in values.items()]


def operator(**config):
    return {"driver": {"enabled": False}, "devicePlugin": {"config": {"name": "x", "create": True, **config}}}


def kustomization(name=CHART, **chart):
    return {"kind": "Kustomization", "helmCharts": [{"name": "loki"}, {"name": name, **chart}]}


WRAPPED = {
    "values": [VALUES],
    "subchart": [{"global": {"a": 1}, CHART: VALUES | {"enabled": True}, "grafana": {"replicas": 2}}],
    "subchart with an alias, two deep": [{"platform": {"gpus": VALUES}}],
    "subchart beside an Operator whose plugin is off": [
        {"gpu-operator": {"devicePlugin": {"enabled": False}}, CHART: VALUES}
    ],
    "flux": [flux(values=VALUES)],
    "flux with a chartRef": [kind("HelmRelease", {"chartRef": {"name": "oci"}, "values": VALUES})],
    "flux among others": [{"kind": "Namespace"}, flux("loki", values={"image": {}}), flux(values=VALUES)],
    "flux over valuesFrom": [
        config_map("base", {"values.yaml": text_of(VALUES | {"migStrategy": "none"})}),
        flux(valuesFrom=[{"kind": "ConfigMap", "name": "base"}], values={"migStrategy": "mixed"}),
    ],
    "flux with a targetPath": [
        config_map("one", {"c": SHARED}),
        flux(
            valuesFrom=[
                {"kind": "ConfigMap", "name": "one", "valuesKey": "c", "targetPath": "config.map.default"}
            ],
            values={"migStrategy": "mixed"},
        ),
    ],
    "flux beside the ConfigMap that it names": [
        config_map("other", {"a": "version: v1"}),
        config_map("mine", {"a": SHARED}),
        flux(values={"migStrategy": "mixed", "config": {"name": "mine"}}),
    ],
    "values in a ConfigMap": [config_map("base", {"values.yaml": text_of(VALUES)})],
    "argo with text": [argo(values=text_of(VALUES))],
    "argo, where valuesObject replaces values": [argo(valuesObject=VALUES, values="gdsEnabled: true")],
    "argo, where parameters win": [
        argo(valuesObject=VALUES | {"migStrategy": "none"}, parameters=parameters(migStrategy="mixed"))
    ],
    "argo with parameters alone": [argo(parameters=parameters(migStrategy="mixed", config_map_a=SHARED))],
    "argo with several sources": [
        kind("Application", {"sources": [{"ref": "git"}, {"chart": CHART, "helm": {"valuesObject": VALUES}}]})
    ],
    "argo set": [kind("ApplicationSet", {"template": argo(valuesObject=VALUES)})],
    "kustomize": [kustomization(valuesInline=VALUES)],
    "kustomize with no kind": [{"helmCharts": [{"name": CHART, "valuesInline": VALUES}]}],
    "kustomize's generator": [{"kind": "HelmChartInflationGenerator", "name": CHART, "valuesInline": VALUES}],
    "k3s": [kind("HelmChart", {"chart": CHART, "valuesContent": text_of(VALUES)})],
}
SAVED = {
    "plain": str.encode,
    "notepad": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", WRAPPED)
def test_wrapped_values_give_the_config_and_the_variables(form, saved):
    settings = reader.read_text(SAVED[saved](text_of(*WRAPPED[form])))
    assert (settings, settings.warnings) == (reader.read_text(SHARED + "flags: {migStrategy: mixed}"), ())


@pytest.mark.parametrize(
    "values",
    [
        {"runtimeClassName": "nvidia"},
        {"tolerations": [{"operator": "Exists"}], "resources": {"limits": {"memory": "100Mi"}}},
        {"config": {"name": "", "map": {}, "default": ""}, "migStrategy": None},
        {CHART: {"nodeSelector": {"gpu": "yes"}}},
        flux(),
    ],
    ids=json.dumps,
)
def test_values_without_a_config_give_the_defaults_whatever_the_label(values):
    settings = read(values, label="any")
    assert (settings, settings.warnings) == (Settings(), ())


def test_chart_variables_rank_as_in_the_pod():
    values = VALUES | {
        "deviceIDStrategy": "index",
        "aliases": ["gpu-{model}"],
        "extraEnv": [{"name": "MIG_STRATEGY", "value": "single"}],
    }
    settings = read(values)
    assert settings.flags == Flags(mig_strategy="single", id_strategy="index", **PLAIN_INSTALL)
    assert [alias.name for alias in settings.naming.aliases] == ["nvidia.com/gpu-{model}"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (flux("nvdp"), PLAIN_INSTALL),
        ({"image": {"repository": "example.org/nvdp"}}, PLAIN_INSTALL),
        ({"recovery": {"evict": True}}, PLAIN_INSTALL),
        ({"fence": {"enabled": False}, "defaultAlias": ""}, {}),
        ({"serviceAccount": {"create": False}, "defaultAlias": None, "status": {}}, {}),
        (
            {"defaultAlias": "{model}", "mixedAliases": {"enabled": False}},
            {"default_alias": "nvidia.com/{model}"},
        ),
        ({"runtimeClassName": "nvidia"}, {}),
    ],
    ids=json.dumps,
)
def test_values_of_nvdps_own_chart_have_its_defaults(values, expected):
    assert read(values).flags == Flags(**expected)


def test_nodes_own_settings_hold_only_where_the_values_are_silent():
    def flags(values):
        choices = envelope.of_file("values.yaml", text_of(values).encode())
        return reader.read(choices.beneath("the node", default_alias="{model}"), "", {}).flags

    assert flags({"version": "v1"}).default_alias == "nvidia.com/{model}"
    assert flags({"defaultAlias": "", "fence": {}}).default_alias == ""


@pytest.mark.parametrize(
    "stray",
    [
        {"devicePlugin": {"env": [{"name": "MIG_STRATEGY", "value": "mixed"}]}},
        {"devicePlugin": {"config": {"name": "x", "default": "a"}}},
        {"devicePlugin": {"version": "v0.17.0"}},
        {"mig": {"strategy": "single"}},
        {"toolkit": {"enabled": True}},
        {"driver": {"enabled": False}},
    ],
    ids=json.dumps,
)
def test_one_key_of_the_operators_does_not_make_stock_values_its_own(stray):
    for values in ({"runtimeClassName": "nvidia"} | stray, flux(values=stray)):
        settings = read(values)
        assert (settings.flags, codes(settings)) == (Flags(), ["UnreadChartValue"])


def test_operators_switches_become_variables():
    values = {"gds": {"enabled": True}, "gdrcopy": {"enabled": False}, "toolkit": {"enabled": True}}
    flags = read(values | {"devicePlugin": {"mps": {"root": "/mps"}}}).flags
    assert (flags.gds, flags.mofed, flags.gdrcopy, flags.mps_root) == (True, True, False, "/mps")


def daemon_set(config_map_name=None, **container):
    pod = {
        "containers": [{"image": "nvcr.io/nvidia/k8s-device-plugin:v0.17.0", **container}],
        "volumes": [{"configMap": {"name": config_map_name}}],
    }
    return kind("DaemonSet", {"template": {"spec": pod}})


def variable(name, **value):
    return [{"name": name, **value}]


DRIVER = {"driver": {"enabled": False}}
PATCHES = [{"path": "patch.yaml"}]


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        ([DRIVER | {"devicePlugin": {"args": ["--mig-strategy=mixed"]}}], "devicePlugin.args"),
        (
            [DRIVER | {"sandboxWorkloads": {"enabled": True, "defaultWorkload": "vm-vgpu"}}],
            "virtual machines",
        ),
        ([DRIVER | {"migManager": {"config": {"default": "all-1g.5gb"}}}], "MIG slices"),
        ([DRIVER | {"devicePlugin": {"env": variable("NVIDIA_VISIBLE_DEVICES", value="1")}}], "hides GPUs"),
        ([VALUES | {"extraEnv": variable("MIG_STRATEGY", valueFrom={"a": "b"})}], "from elsewhere"),
        ([VALUES | {"extraEnv": variable("CONFIG_FILE", value="/mine")}], "CONFIG_FILE"),
        ([flux(values=VALUES, postRenderers=[{"kustomize": {"patches": PATCHES}}])], "postRenderers"),
        ([kustomization(valuesInline=VALUES) | {"patches": PATCHES}], '"patches"'),
        ([kind("ApplicationSet", {"template": argo(valuesObject=VALUES), "templatePatch": "a"})], "Patch"),
        ([config_map("a", {"a": SHARED}), daemon_set(args=["--mig-strategy=mixed"])], "--mig-strategy=mixed"),
        (
            [config_map("a", {"a": SHARED}), daemon_set(env=variable("MIG_STRATEGY", value="a"))],
            "MIG_STRATEGY",
        ),
    ],
)
def test_what_changes_the_plugin_and_is_not_applied_is_warned_about(documents, words):
    (warning,) = read(*documents).warnings
    assert (warning.code, words in warning.message) == ("NotPlanned", True)


@pytest.mark.parametrize(
    "documents",
    [
        [DRIVER | {"sandboxWorkloads": {"enabled": False, "defaultWorkload": "vm-vgpu"}}],
        [DRIVER | {"migManager": {"config": {"default": "all-disabled"}}, "devicePlugin": {"args": []}}],
        [VALUES | {"extraEnv": variable("NVIDIA_VISIBLE_DEVICES", value="all")}],
        [config_map("a", {"a": SHARED}), daemon_set(env=variable("CONFIG_FILE", value="/config/a"))],
        [operator() | {"extraObjects": [config_map("x", {"a": SHARED})]}],
        [kind("Application", {"source": {"path": "deployments/helm/" + CHART, "helm": {"values": "a:"}}})],
    ],
)
def test_what_changes_nothing_is_not_warned_about(documents):
    assert read(*documents).warnings == ()


GIT_CHART = {"chart": f"./charts/{CHART}", "sourceRef": {"kind": "GitRepository"}}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (kind("Application", {"source": {"path": "apps/gpus"}}), '"apps/gpus"'),
        (
            kind("Application", {"sources": [{"ref": "a"}, {"path": "gpus", "helm": {"values": ""}}]}),
            '"gpus"',
        ),
        (
            kind("Application", {"source": {"path": CHART, "helm": {"releaseName": "a"}}}),
            "plugin/values.yaml",
        ),
        (
            kind("ApplicationSet", {"generators": [{"git": {"directories": [{"path": "apps/*"}]}}]}),
            '"apps/*"',
        ),
        (kind("Kustomization", {"sourceRef": {"name": "fleet"}, "path": "./gpus"}), '"./gpus"'),
        (kind("HelmRelease", {"chart": {"spec": GIT_CHART}}), f'"./charts/{CHART}/values.yaml"'),
        (kind("HelmRelease", {"chart": {"spec": {"chart": CHART, "valuesFiles": ["a.yaml"]}}}), '"a.yaml"'),
        (kind("HelmChart", {"chart": CHART, "valuesSecrets": [{"name": "more"}]}), 'the Secret "more"'),
        ({"kind": "Component", "configMapGenerator": [{"files": ["a=gpus.yaml"]}]}, '("gpus.yaml")'),
        ({"resources": ["../base"]}, '("../base"); give the output of `kustomize build`'),
        (kind("OCIRepository", {"url": "oci://example.org/a"}), "give the HelmRelease"),
        ({"apiVersion": "v2", "name": "gpus", "version": "1.0.0"}, "values.yaml beside it"),
        (daemon_set("mine"), 'its ConfigMap "mine"'),
        (daemon_set(env=variable("FAIL_ON_INIT_ERROR", value="false")), '"FAIL_ON_INIT_ERROR=false"'),
    ],
)
def test_object_that_only_points_elsewhere_says_what_to_give(document, words):
    assert words in refusal(document).message


def test_list_from_helms_set_is_a_list():
    release = argo(parameters=[{"name": "deviceListStrategy[0]", "value": "cdi-cri"}])
    assert read(release).flags.list_strategies == ("cdi-cri",)


@pytest.mark.parametrize(
    "values",
    [
        {"toolkit": {"enabled": False}},
        {"gpu-operator": {"cdi": {"enabled": True}}},
        flux("gpu-operator"),
        kind("ClusterPolicy", {"cdi": {"enabled": True}}, "nvidia.com/v1"),
    ],
    ids=json.dumps,
)
def test_operator_has_defaults_of_its_own(values):
    assert read(values).flags == Flags(mig_strategy="single", pass_device_specs=True)


@pytest.mark.parametrize("keys", [["a"], ["a", "b"], ["a", "default"]])
def test_operator_shares_only_labelled_nodes_unless_it_has_a_default(keys):
    data = dict.fromkeys(keys, SHARED)
    assert read(operator(data=data)).sharing == ()
    assert read(operator(data=data), label="a").sharing[0].replicas == 5
    assert read(operator(data=data, default="a")).sharing[0].replicas == 5


def test_operators_strategy_outranks_the_config_with_a_warning():
    values = operator(data={"a": "flags: {migStrategy: mixed}"}, default="a")
    settings = read(values)
    assert (settings.flags.mig_strategy, codes(settings)) == ("single", ["OutrankedByChart"])
    settings = read(values | {"mig": {"strategy": "mixed"}})
    assert (settings.flags.mig_strategy, codes(settings)) == ("mixed", [])


@pytest.mark.parametrize(
    ("values", "warned"),
    [
        ({"gfd": {"enabled": True}}, True),
        ({"nfd": {"enabled": True}}, True),
        ({"gfd": {"enabled": True}, "nfd": {"enabled": False}}, False),
        ({"gfd": {"enabled": False}}, False),
        ({"gfd": {"enabled": True}, "toolkit": {"enabled": True}}, False),
    ],
)
def test_values_that_installed_node_feature_discovery_are_warned_about(values, warned):
    assert codes(read(values)) == ["NodeFeatureDiscoveryNotInstalled"] * warned


@pytest.mark.parametrize(
    ("values", "words", "strategy"),
    [
        ({"image": {}, "gfd": {}, "migStratgy": "mixed"}, 'did you mean "migStrategy"?', "none"),
        (VALUES | {"timeSlicing": {"replicas": 2}}, "belongs in a config under config.map", "mixed"),
        (VALUES | {"args": ["--mig-strategy=single"]}, "the chart's own value", "mixed"),
        ({"config": {"map": {"a": SHARED}}, "mig": {"strategy": "mixed"}}, "set migStrategy", "none"),
        (operator(data={"a": SHARED}) | {"migStrategy": "mixed"}, "takes mig.strategy", "single"),
        (operator(data={"a": SHARED}, create=False), "set create: true", "single"),
        (operator(data={"a": SHARED}, create=None), "set create: true", "single"),
        (operator(data={"a": SHARED}, name=""), "a name", "single"),
        (flux("gpu-operator", values={"devicePlugin": {"timeSlicing": {"a": 2}}}), "config.data", "single"),
    ],
)
def test_value_that_the_chart_never_reads_is_left_out_with_a_warning(values, words, strategy):
    settings = read(values)
    assert (settings.flags.mig_strategy, codes(settings)) == (strategy, ["UnreadChartValue"])
    assert words in settings.warnings[0].message


def test_config_keys_among_chart_values_are_told_where_they_belong():
    (warning,) = read(yaml.safe_load(SHARED) | {"runtimeClassName": "nvidia"}).warnings
    assert "belong under config.map" in warning.message


STRAYS = yaml.safe_load(SHARED) | {"flags": {"migStrategy": "mixed", "plugin": {"deviceIDStrategy": "index"}}}


@pytest.mark.parametrize(
    ("document", "keys"),
    [
        (flux(values=STRAYS), "flags sharing version"),
        (argo(valuesObject={"config": STRAYS}), "config.flags config.sharing config.version"),
        ({"runtimeClassName": "nvidia", "config": STRAYS}, "config.flags config.sharing config.version"),
        ({CHART: STRAYS}, "flags sharing version"),
        (flux("gpu-operator", values=STRAYS | {"mig": {"strategy": "none"}}), "flags sharing"),
        (flux("umbrella", values=STRAYS | {CHART: {"runtimeClassName": "nvidia"}}), "flags sharing"),
    ],
)
def test_config_keys_that_stray_into_values_are_no_subchart_and_each_is_warned_about(document, keys):
    settings = read(document)
    assert (settings.flags.mig_strategy, settings.flags.id_strategy, settings.sharing) == ("none", "uuid", ())
    assert sorted(json.loads(warning.facts["key"]) for warning in settings.warnings) == keys.split()


def test_stray_flags_do_not_hide_the_configs_of_values():
    settings = read(VALUES | {"flags": {"migStrategy": "none"}})
    assert (settings.sharing[0].replicas, codes(settings)) == (5, ["UnreadChartValue"])


@pytest.mark.parametrize(
    ("values", "switch"),
    [
        ({"devicePlugin": {"enabled": False}}, "devicePlugin.enabled"),
        ({"devicePlugin": {"enabled": False, "config": {"name": "elsewhere"}}}, "devicePlugin.enabled"),
        (
            kind("ClusterPolicy", {"devicePlugin": {"enabled": False}}, "nvidia.com/v1"),
            "devicePlugin.enabled",
        ),
        ({CHART: VALUES | {"enabled": False}}, "enabled"),
        (VALUES | {"enabled": False}, None),
    ],
)
def test_values_that_turn_the_plugin_off_offer_nothing(values, switch):
    result = preview.settled_plan(read(values), *nodes.read_node("workstation", Flags()))
    assert [notice.text.facts["value"] for notice in result.notices] == [switch] * bool(switch)
    assert list(result.resources) == ([] if switch else ["nvidia.com/gpu"])
    assert not switch or [offer.reason.code for offer in result.offers] == ["PluginTurnedOff"] * 2


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f'resource "helm_release" "gpus" {{\n  values = [<<-END\n{SHARED}END]\n}}', "Terraform"),
        ('# GPUs\r\nmodule "gpus" {\r\n  source = "./gpus"\r\n}', "Terraform"),
        (json.dumps({"resource": {"helm_release": {"nvdp": {"chart": CHART}}}}, indent=2), "Terraform"),
        (text_of({"releases": [{"chart": CHART, "values": [VALUES]}]}), "helmfile"),
        ("helm upgrade -i nvdp nvdp/nvidia-device-plugin \\\n  --set migStrategy=mixed", "shell command"),
        ('[settings.kubernetes.device-plugins.nvidia]\ndevice-sharing-strategy = "mps"', "Bottlerocket"),
        ("{{- if .Values.gpus }}\nkind: ConfigMap\n{{- end }}", "unrendered template"),
        ("version: v1\nflags:\n  migStrategy: {{ .Values.strategy }}", "unrendered template"),
    ],
)
def test_format_that_is_not_read_is_named(text, name):
    with pytest.raises(InputError, match=rf"^config\.yaml:\d: this looks like .*{name}"):
        reader.read_text(text)


def test_template_in_another_charts_values_is_only_text():
    assert read({"alerts": {"text": "summary: {{ .Labels.node }}"}, CHART: VALUES}).warnings == ()


def test_kustomization_whose_values_are_not_here_says_where_they_are():
    assert '"gpus.yaml"' in refusal(kustomization(valuesFile="gpus.yaml")).message
    assert codes(read(kustomization(valuesInline=VALUES, additionalValuesFiles=["a"]))) == ["ValuesElsewhere"]


def test_release_with_values_elsewhere_never_passes_for_complete():
    secret = [{"kind": "Secret", "name": "more"}]
    assert codes(read(flux(valuesFrom=secret, values=VALUES))) == ["ValuesElsewhere"]
    assert refusal(flux(valuesFrom=secret)).code == "ValuesElsewhere"
    assert refusal(flux(valuesFrom=[{"kind": "a\nb", "name": "c\nd"}])).message.isprintable()
    assert '"prod.yaml"' in refusal(argo(valueFiles=["prod.yaml"])).message


@pytest.mark.parametrize(
    ("documents", "code"),
    [
        ([flux(values=VALUES), argo(valuesObject=VALUES)], "SeveralCharts"),
        ([{"a": VALUES, "b": VALUES}], "SeveralCharts"),
        ([flux("loki", values={"image": {}})], "NoConfigFound"),
        ([operator()], "NoConfigFound"),
        ([{"config": {"map": {"a": SHARED}, "fallbackStrategies": ["nmaed"]}}], "InvalidValue"),
        ([{"config": {"map": {"a": SHARED}, "default": "b"}}], "NoSuchConfigKey"),
        ([{"migStrategy": "all"}], "InvalidValue"),
    ],
)
def test_unclear_values_are_refused(documents, code):
    assert refusal(*documents).code == code


def test_line_counts_from_the_top_of_the_file_through_two_embedded_texts():
    text = """\
kind: Application
spec:
  source:
    chart: nvidia-device-plugin
    helm:
      values: |
        config:
          map:
            a: |
              health: {x: 1}
"""
    with pytest.raises(InputError, match=r"^config\.yaml:10: health"):
        reader.read_text(text)
