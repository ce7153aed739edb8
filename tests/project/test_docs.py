import json
import os
import re
import sysconfig

import jsonschema
import pytest
import yaml

from nvdp.config import names
from nvdp.reporting import metrics
from nvdp.reporting.calls import Calls
from nvdp.reporting.view import View
from tests import PROJECT
from tests.support import manual
from tests.support.configs import ALL_KEYS, short

PAGES = {path: path.read_text() for path in sorted((*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")))}
EXAMPLES = {path.name: path.read_text() for path in sorted(PROJECT.glob("config/*.yaml"))} | {
    f"{path.name} {number}": block
    for path, text in PAGES.items()
    for number, block in enumerate(re.findall(r"(?s)```yaml\n(.*?)```", text))
    if not block.startswith("apiVersion")
}

# tests/e2e runs the commands of these pages.
NEED_A_CLUSTER = ("migration.md", "operations.md", "tenants.md", "tutorial.md")
WITH_COMMANDS = [path for path, text in PAGES.items() if "```sh" in text and path.name not in NEED_A_CLUSTER]


def page(name):
    return PAGES[PROJECT / f"docs/{name}.md"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_fits_the_schema_and_offers_what_it_says_without_a_warning(command, tmp_path, name):
    text, schema = EXAMPLES[name], json.loads((PROJECT / "api/config.schema.json").read_text())
    jsonschema.validate(yaml.safe_load(text), schema)
    (tmp_path / "example.yaml").write_text(text)
    claims = re.findall(r"(?m)^# On (\S+): (.*)", text)
    assert claims
    for node, counts in claims:
        _, output, warnings = command(
            "plan", "--node", node, "--config-file", tmp_path / "example.yaml", "-o", "json"
        )
        found = short({name: str(each["healthy"]) for name, each in json.loads(output)["resources"].items()})
        assert (found, warnings) == (dict(each.split("=") for each in counts.split()), "")


@pytest.mark.parametrize("path", WITH_COMMANDS, ids=lambda path: path.name)
def test_commands_print_what_the_page_shows(tmp_path, monkeypatch, path):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    with manual.terminal_for(path, tmp_path) as terminal:
        terminal.follow()


def test_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[PROJECT / "README.md"]))
    assert linked == {path.name for path in PROJECT.glob("docs/*.md")}


def test_documented_alerts_are_the_real_ones():
    groups = yaml.safe_load((PROJECT / "deployments/monitoring/rules.yaml").read_text())["groups"]
    alerts = {rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule}
    assert set(re.findall(r"(?m)^\| `(Nvdp\w+)`", page("metrics"))) == alerts


def test_every_config_key_is_documented():
    assert set(ALL_KEYS) - set(re.findall(r"\w+", page("config-keys"))) == set()


def test_documented_metrics_are_the_real_ones():
    served = re.findall(r"# TYPE (\S+)", metrics.render(View(), Calls()).decode())
    assert set(re.findall(r"(?m)^\| `(nvdp_\w+)`", page("metrics"))) == set(served)


def test_documented_placeholders_are_the_real_ones():
    rows = re.findall(r"(?m)^\| ((?:NVIDIA|Tesla) .*?) \| `(.*?)` \| `(.*?)` \|", page("naming-and-quotas"))
    assert len(rows) == 4
    assert [(product, names.model_name(product), names.product_name(product)) for product, *_ in rows] == rows


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[path]):
        target = (path.parent / file).resolve() if file else path
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", PAGES.get(target, ""))
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
