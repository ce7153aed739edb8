"""Every example in a `--help` works. One in a flag's line is found by its words "such as" or "like"."""

import re
import shlex

import click
import pytest

from nvdp.cli import main, options
from tests.fleet.fleets import ALIASES, controller, served_node

COMMANDS = {name: main.nvdp.get_command(None, name) for name in main.COMMANDS}
EXAMPLE = re.compile(r"\b(?:such as|like) ([^ ,;]*[^ ,;.])(?: or ([0-9][^ ,;]*))?")


def examples(text):
    return [example for found in EXAMPLE.findall(text or "") for example in found if example]


FLAGS = {
    (flag.opts[0], example): (name, flag)
    for name, command in COMMANDS.items()
    for flag in command.params
    if isinstance(flag, click.Option)
    for example in examples(flag.help)
}


@pytest.mark.parametrize(("spelling", "example"), FLAGS)
def test_flag_takes_its_own_example(command, spelling, example):
    name, flag = FLAGS[spelling, example]
    if isinstance(flag, options.ConfigFlag):
        assert command("plan", "--node=8xa100", f"{spelling}={example}")[::2] == (0, "")
    else:
        alone = options.Command(name, params=[flag])
        assert alone.make_context(name, [f"{spelling}={example}"]).params[flag.name]


def described(name):
    """The command lines of a command's description."""
    text = COMMANDS[name].help
    lines = [f"{name} -n team {example}" for example in examples(text)]
    return lines + re.findall(rf"\bnvdp ({name} [^`)|>]+)", text)


@pytest.mark.parametrize("line", [line for name in COMMANDS for line in described(name)])
def test_example_in_a_description_runs_after_a_plain_install(api, command, line):
    api.objects["nodes"] = [served_node("a", ALIASES, "8xa100")]
    api.objects["deployments"] = [controller("team", "web", {"gpu": 1})]
    status, output, errors = command(*shlex.split(line.replace("NAME", "web")))
    assert (status, bool(output)) == (0, True), errors


def test_examples_are_found():
    assert described("quota") and described("completion") and ("--timeout", "5m") in FLAGS
