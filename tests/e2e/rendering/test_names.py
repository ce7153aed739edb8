"""The chart's table of resource names, held to the daemon's and the commands'."""

import json
import re

import pytest

from nvdp.config import reader
from nvdp.config.files import envelope
from nvdp.config.name_table import NameTable
from nvdp.config.settings import Settings
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.kube.objects import Metadata, Object
from tests import PROJECT
from tests.e2e.charts import rendered, with_config
from tests.e2e.rendering.manifests import (
    aliased,
    keys,
)
from tests.e2e.rig import Refused
from tests.support.configs import domains, named, shared

BY_MODEL = {"resources": {"defaultGpuName": "gpu-{model}"}}
SHARE_ALL = {"sharing": {"mps": {"renameByDefault": True, "replicas": 2}}}
NAME_CORPUS = {
    **{path.name: with_config(path.read_text()) for path in sorted(PROJECT.glob("config/*.yaml"))},
    "no config": {"aliases": ["gpu-{model}"], "migStrategy": "mixed"},
    "letters of RoCE": with_config(named(**{"gpu-preprocess": "*T4", "a100-rdma": "*A100*"})),
    "bare placeholder": keys(default=aliased("{model}", "example.com/{product}", "slice-{profile}")),
    "word beside a placeholder": keys(default=BY_MODEL, large=aliased("gpu-large")),
    "base after =": keys(default=aliased("shared-{model}=gpu.shared", "gpu-{Model}")),
    "commas": keys(default="resources: {aliases: 'a, b = gpu.shared'}"),
    "more fixed text": keys(default=aliased("gpu-{model}", "gpu-shared-{model}=gpu.shared")),
    "everything shared": keys(default=BY_MODEL | SHARE_ALL | domains(team=1), b=shared(rename=True, t4=2)),
    "value outranks": keys(default=BY_MODEL) | {"defaultGpuName": "card", "aliases": ["gpu-a100=card"]},
    "slices under single": {"migStrategy": "single", "aliases": ["mig-{profile}"]},
    "clash of a TITAN": keys(default=BY_MODEL, desk=aliased("gpu-titan-rtx")),
    "clash of a model": keys(default=BY_MODEL, big=aliased("gpu-rtx6000-ada")),
    "clash of a slice": keys(default={"flags": {"migStrategy": "mixed"}}, b=aliased("mig-1g.5gb")),
    "clash of replicas": keys(default=shared(rename=True, gpu=2), b=aliased("gpu.shared")),
    "clash of a base": keys(default=aliased("a", "b=a")),
    "clash of bases": keys(default=aliased("a"), b=aliased("a=gpu.shared")),
}
PROBES = """gpu gpu.shared gpu-a100 gpu-a100.shared gpu-large gpu-80gb gpu-shared-a100 shared-a100 a100 a b t4
    t4.shared card team mig-1g.5gb mig-1g.10gb.me slice-1g.5gb slice-1g.5gb.shared gpu-preprocess
    gpu-preprocess.shared preprocess gpu-rdma a100-rdma a100-rdma.shared ipoib hostdev roce_gdr my_rdma bf3-p0
    example.com/l4 example.com/l4.shared amd.com/gpu rdma/hca""".split()  # noqa: SIM905


DEFAULT_ALIAS_CORPUS = {
    "nothing": {},
    "shares of one size": with_config(
        {"sharing": {"mps": {"resources": [{"name": "gpu", "replicas": 2, "rename": "gpu-5gi"}]}}}
    ),
    "shares named as a model": with_config(
        {"sharing": {"mps": {"resources": [{"name": "gpu", "replicas": 2, "rename": "gpu-t4"}]}}}
    ),
    "slices by product": with_config(
        {"flags": {"migStrategy": "mixed"}, "resources": {"defaultMigName": "gpu-{product}"}}
    ),
    "a rule that keeps the name": with_config(named(gpu="*")),
    "a rule in another key": keys(default={}, b=named(t4="*T4")),
    "a name in a value": {"defaultGpuName": "card"},
}
NAME_CORPUS |= DEFAULT_ALIAS_CORPUS
TEXT = r'"(?:[^"\\]|\\.)*"'


def what_the_policy_decides(policy, name):
    """Whether the name is nvdp's own, and its base, from the tables that the policy's CEL looks it up in."""
    unlisted, by_model = (validation["expression"] for validation in policy["spec"]["validations"][:2])
    own = re.search(rf"matches\(({TEXT})\) \? name in (\[.*?\]) : .*matches\(({TEXT})\)", unlisted)
    network, spelled_out, listed = map(json.loads, own.groups())
    if re.search(network, name):
        is_own = name in spelled_out
    else:
        is_own = name.startswith("nvidia.com/") or bool(re.search(listed, name))
    bases = json.loads(re.search(r'(\{".*?\})\[\?name\]', by_model)[1])
    choices = (map(json.loads, pair) for pair in re.findall(rf"matches\(({TEXT})\) \? ({TEXT})", by_model))
    fitting = (base for pattern, base in choices if re.search(pattern, name))
    return is_own, bases.get(name, next(fitting, None)) or None


@pytest.mark.parametrize("case", NAME_CORPUS)
def test_chart_daemon_and_commands_agree_on_what_each_name_is(case):
    values = NAME_CORPUS[case] | {
        "defaultAlias": "gpu-{model}",
        "admission": {"closedQuotas": {"enabled": True}, "aliases": {"enabled": True}},
    }
    configs = reader.read_all(envelope.of_file("values.yaml", json.dumps(values).encode()), {}).values()
    assert all(isinstance(config, Settings) for config in configs) != case.startswith("clash")
    if case.startswith("clash"):
        with pytest.raises(Refused, match="rename one"):
            rendered(values)
        return
    table = NameTable.of(configs)
    (policy,) = (m for m in rendered(values) if "nvdp.local/closed-quotas" in m["metadata"].get("labels", {}))
    told = json.loads(policy["metadata"]["annotations"]["nvdp.local/aliases"])
    assert set(told["notAliases"]) == table.real
    assert {alias["name"]: alias["of"] for alias in told["aliases"]} == table.aliases
    commands = ResourceNames()
    commands.add_policy(Object(Metadata(annotations=policy["metadata"]["annotations"])))
    for name in (probe if "/" in probe else f"nvidia.com/{probe}" for probe in PROBES):
        expected = table.is_own(name), table.base_of(name)
        assert what_the_policy_decides(policy, name) == expected, name
        assert (commands.is_gpu(name), commands.base_of(name)) == expected, name


@pytest.mark.parametrize(
    "values",
    [
        {"config": {"name": "theirs"}},
        {"devicePlugin": {"enabled": False}},
        {"extraEnv": [{"name": "DEFAULT_GPU_NAME", "value": "gpu-{model}"}]},
    ],
    ids=str,
)
def test_default_alias_is_left_to_the_nodes_where_the_chart_cannot_see_their_config(values):
    for manifest in rendered(values):
        if manifest["kind"] in ("ValidatingAdmissionPolicy", "Deployment"):
            assert "gpu-{model}" not in json.dumps(manifest)
