"""`make reference` writes the files that only repeat what the code declares, so that they cannot drift.

They are the config's JSON Schema, and the pages on commands, config keys and reasons.
"""

import importlib
import io
import json
import pkgutil
import re
from contextlib import redirect_stdout
from pathlib import Path

import nvdp
from nvdp.cli import main
from nvdp.config import keys
from nvdp.config.files import chart_schema
from nvdp.config.settings import KEYS
from nvdp.support.reasons import ReasonType

PROJECT = Path(__file__).parent.parent

COMMANDS_INTRODUCTION = """\
# Commands

`make reference` writes this page from `--help`. Every flag has the variable in brackets. Warnings and
errors go to standard error. The exit status is 0 if all is well, 1 if the machine or the cluster failed,
and 2 if the input is wrong. `nvidia-device-plugin` is another name for `nvdp`, and `kubectl-nvdp` is one
whose default command is `usage`.
"""
KEYS_INTRODUCTION = """\
# Config keys

`make reference` writes this page from the declarations in `nvdp/config/settings.py`.
[Configuration](configuration.md) explains the keys with examples. `[]` stands for an entry of a list.

A flag outranks its variable, and both outrank the file. A chart value sets the variable.
"""
REASONS_INTRODUCTION = """\
# Reasons

Every refusal of a config, every warning, and every reason why a GPU is not offered has a code that never
changes. `nvdp plan -o json` and `nvdp status -o json` give it beside the message. Scripts should match the
code, because the wording may improve. In a message, a word in braces stands for a fact of the case.
`make reference` writes this page from the code.
"""
REASON_TOPICS = {
    "config": "Reading a config",
    "planning": "Planning a node",
    "hardware": "The driver and the host",
    "kubelet": "The kubelet",
    "mps": "MPS",
    "cluster": "The API server",
    "fleet": "Questions about a cluster",
}
OTHER_REASONS = "The daemon and its commands"


def help_of(*command: str) -> str:
    with redirect_stdout(io.StringIO()) as text:
        main.run([*command, "--help"])
    return text.getvalue()


def commands_page() -> str:
    heading = "\nFlags that override the config:\n"
    parts = [COMMANDS_INTRODUCTION, f"```\n{help_of()}```\n"]
    for name in main.COMMANDS:
        own, overrides, _ = help_of(name).partition(heading)
        more = "\nIt also takes the [flags that override the config](#flags-that-override-the-config).\n"
        parts.append(f"## nvdp {name}\n\n```\n{own}```\n{more if overrides else ''}")
    _, _, shared = help_of("plan").partition(heading)
    return "\n".join([*parts, f"## Flags that override the config\n\n```\n{shared}```\n"])


def table(*rows: tuple[str, ...]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in rows]
    return "".join([lines[0], "|---" * len(rows[0]) + "|\n", *lines[1:]])


def code(words: str) -> str:
    return ", ".join(f"`{word}`" for word in words.split())


def default_of(key: keys.Key) -> str:
    if key.required or key.unset:
        return key.unset or "required"
    if key.default in (None, "", ()):
        return ""
    values = key.default if isinstance(key.default, tuple) else [key.default]
    return code(" ".join(json.dumps(value).strip('"') for value in values))


def keys_page() -> str:
    by_section: dict[str, list[tuple[str, ...]]] = {}
    for path, key in keys.walk(KEYS):
        meaning = re.sub(r"[-\w./]*[{*\[][-\w.*{}\]]*", r"`\g<0>`", key.help)  # or Markdown would read these
        section, _, _ = path.partition(".")
        by_section.setdefault(section, []).append((code(path), key.type.summary, default_of(key), meaning))
    parts = [KEYS_INTRODUCTION]
    for section, rows in by_section.items():
        parts.append(f"## {section}\n\n{table(('Key', 'Takes', 'Default', 'Meaning'), *rows)}")
    sources = [tuple(map(code, (key.path, key.flag, key.variable, key.chart))) for key in KEYS if key.flag]
    parts.append(
        "## Flags, variables and chart values\n\n"
        "[Commands](commands.md#flags-that-override-the-config) explains the flags that have no key.\n\n"
        + table(("Key", "Flag", "Variable", "Chart value"), *sources)
    )
    return "\n".join(parts)


def reason_types() -> dict[ReasonType, str]:
    """Every reason that nvdp declares, with the package that declares it."""
    packages = {}
    for listed in pkgutil.walk_packages(nvdp.__path__, "nvdp."):
        if listed.name.endswith("__main__"):
            continue
        module = importlib.import_module(listed.name)
        source = Path(module.__file__ or "").read_text()
        for value in vars(module).values():
            if isinstance(value, ReasonType) and f'"{value.code}"' in source:  # declared, not imported
                packages.setdefault(value, listed.name.split(".")[1])
    return packages


def reasons_page() -> str:
    by_topic: dict[str, list[str]] = {topic: [] for topic in (*REASON_TOPICS.values(), OTHER_REASONS)}
    for reason, package in sorted(reason_types().items()):
        entry = f"### {reason.code}\n\n```text\n{reason.template}\n```\n\n{reason.advice}\n"
        by_topic[REASON_TOPICS.get(package, OTHER_REASONS)].append(entry)
    sections = (f"## {topic}\n\n" + "\n".join(entries) for topic, entries in by_topic.items() if entries)
    return "\n".join([REASONS_INTRODUCTION, *sections])


def schema() -> str:
    head = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "nvdp config, version v1",
        "description": "`make reference` writes this file. It gives the usual spellings; nvdp takes more.",
    }
    return json.dumps(head | keys.schema_of(KEYS, ""), indent=2) + "\n"


def values_schema() -> str:
    head = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "`make reference` writes this file. templates/validation.yaml refuses unknown keys.",
    }
    return json.dumps(head | chart_schema.VALUES, indent=1) + "\n"


def known_values() -> str:
    """For the chart's templates, from which Helm hides the schema."""
    known = {
        "$comment": "`make reference` writes this file, for templates/validation.yaml.",
        "sections": dict(chart_schema.closed_sections()),
        "foreign": chart_schema.FOREIGN,
        "neverNull": chart_schema.NEVER_NULL,
        "stockImage": chart_schema.STOCK_IMAGE,
    }
    return json.dumps(known, indent=1) + "\n"


FILES = {
    "api/config.schema.json": schema,
    "deployments/helm/nvdp/values.schema.json": values_schema,
    "deployments/helm/nvdp/known-values.json": known_values,
    "docs/commands.md": commands_page,
    "docs/config-keys.md": keys_page,
    "docs/reasons.md": reasons_page,
}

if __name__ == "__main__":
    for name, make in FILES.items():
        (PROJECT / name).write_text(make())
