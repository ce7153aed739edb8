"""`nvdp plan` with no cluster: several nodes and keys, the check, and standard input."""

import json
import subprocess
import sys

import pytest

from nvdp.hardware import catalog
from tests.support.configs import named, partitioned, shared, short, swap_config_map, text_of
from tests.support.gpu_node import NO_DRIVER

BY_MODEL = {"resources": {"defaultGpuName": "{model}"}}


@pytest.fixture
def config_map(tmp_path):
    def write(name="config", **configs):
        swap_config_map(tmp_path / name, configs)
        return tmp_path / name

    return write


def capacities(document):
    return short({name: resource["capacity"] for name, resource in document.get("resources", {}).items()})


def plans(output):
    return {(plan["node"], plan["configKey"]): capacities(plan) for plan in json.loads(output)["plans"]}


def piped(text, *arguments):
    command = [sys.executable, "-m", "nvdp", "plan", *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)


def test_every_key_is_planned_on_every_node(command, config_map):
    folder = config_map(default=BY_MODEL, dev=shared(gpu=2))
    status, output, errors = command(
        "plan", "--all-keys", folder, "--node=8xa100", "--node=a100-t4", "-o=json"
    )
    assert (status, errors) == (0, "")
    assert plans(output) == {
        ("8xa100", "default"): {"a100": 8},
        ("8xa100", "dev"): {"gpu": 16},
        ("a100-t4", "default"): {"a100": 2, "t4": 6},
        ("a100-t4", "dev"): {"gpu": 16},
    }


def test_refusal_on_one_node_names_it_and_hides_no_other(command, config_map):
    config = shared("mps", gpu=2) | {"flags": {"migStrategy": "single"}, "partitioning": {"mig": {"a100": 7}}}
    status, output, errors = command("plan", config_map(a=config), "--node=8xa100", "--node=workstation")
    assert status == 2
    assert "== 8xa100, with the key a ==\nThe config is refused." in output
    assert "== workstation, with the key a ==\nRESOURCE" in output
    assert errors.startswith("error: on 8xa100: ")


def test_mistake_in_the_file_is_said_once_for_all_nodes(command, config_map):
    folder = config_map(a={"colour": "red"})
    status, _, errors = command("plan", folder, "--node=8xa100", "--node=workstation")
    assert (status, errors.count("\n")) == (0, 1)
    assert errors.startswith(f'warning: {folder}/a:1: unknown key "colour"')
    assert command("plan", folder, "--node=8xa100", "--strict")[0] == 2


def test_capture_may_have_a_comma_in_its_name(command, tmp_path):
    capture = tmp_path / "a,b.json"
    capture.write_text(catalog.capture(catalog.load("8xa100")))
    assert capacities(json.loads(command("plan", "--node", capture, "-o=json")[1])) == {"gpu": 8}


def test_each_key_is_compared_with_the_old_one_of_its_name(command, config_map):
    old = config_map("old", default={}, dev=shared(gpu=2), typo={"resoruces": {}})
    new = config_map("new", default=BY_MODEL, dev=shared(gpu=2), typo={}, added={})
    output = command("plan", new, "--all-keys", "--from", old, "--node=workstation", "-o=json")[1]
    changed = {plan["configKey"]: len(plan["changes"]) for plan in json.loads(output)["plans"]}
    assert changed == {"default": 2, "dev": 0, "typo": 0, "added": 0}


def test_keys_that_no_unlabelled_node_gets_are_pointed_out(command, config_map):
    arguments = (
        "plan",
        config_map(dev=shared(gpu=2)),
        "--fallback-strategies=empty",
        "--node=8xa100",
        "-o=json",
    )
    document = json.loads(command(*arguments)[1])
    assert capacities(document) == {"gpu": 8}
    assert [warning["code"] for warning in document["warningDetails"]] == ["ConfigOnlyOnLabelledNodes"]
    assert plans(command(*arguments, "--all-keys")[1]) == {
        ("8xa100", None): {"gpu": 8},
        ("8xa100", "dev"): {"gpu": 16},
    }


def test_check_needs_no_driver(command, gpus, config_map):
    gpus.state.init_error = NO_DRIVER
    folder = config_map(
        default=BY_MODEL, mig=partitioned(7), mps=shared("mps", gpu=48), absent=named(x="*X*")
    )
    status, output, errors = command("plan", "--check", "--config-file", folder)
    assert (status, errors, output.count("accepted")) == (0, "", 4)
    assert command("plan", "--check")[0] == 0


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"resoruces": {}}, 'did you mean "resources"?'),
        ("sharing: [", "syntax error"),
        (shared("mps", gpu=49), "at most 48 replicas"),
        (shared(gpu=100_000), "limit of 4 MiB"),
        (shared(gpu=56_000) | {"resources": {"aliases": [f"a{n}" for n in range(100)]}}, "5656000 devices"),
    ],
)
def test_check_fails_on_a_key_that_is_not_the_default(command, config_map, config, words):
    status, output, errors = command("plan", "--check", config_map(default={}, other=config), "-o=json")
    assert status == 2
    assert words in errors
    assert {plan["configKey"]: len(plan["problems"]) for plan in json.loads(output)["plans"]} == {
        "default": 0,
        "other": 1,
    }


def test_check_sees_the_variables_that_the_daemon_would(command, config_map, monkeypatch):
    folder = config_map(default={}, mixed=named(a100="*A100*"))
    monkeypatch.setenv("NVDP_ALIAS", "a100")
    status, _, errors = command("plan", "--check", folder)
    assert status == 2
    assert "$NVDP_ALIAS: nvidia.com/a100 is an alias here and a real name" in errors


def test_check_refuses_a_wrong_default_and_warns_of_a_missing_one(command, config_map):
    folder = config_map(a={}, b={})
    status, _, errors = command("plan", "--check", folder)
    assert (status, errors.startswith("warning:")) == (0, True)
    status, _, errors = command("plan", "--check", folder, "--default-config=c")
    assert (status, 'names "c", which is no key' in errors) == (2, True)


def test_check_refuses_a_config_map_that_is_not_there(command, config_map):
    status, _, errors = command("plan", "--check", config_map(), "--fallback-strategies=empty")
    assert (status, "does the ConfigMap exist" in errors) == (2, True)


def test_alias_flag_may_be_repeated(command):
    output = command("plan", "--node=8xa100", "--alias=gpu-{model}", "--alias", "any", "-o=json")[1]
    assert capacities(json.loads(output)) == {"gpu": 8, "gpu-a100": 8, "any": 8}


@pytest.mark.parametrize("spelling", ["-", "--config-file -", "--config-file=-"])
def test_dash_is_standard_input(spelling):
    done = piped(text_of(BY_MODEL), *spelling.split(), "--node=8xa100", "-o=json")
    assert capacities(json.loads(done.stdout)) == {"a100": 8}


def test_capture_from_standard_input_serves_every_key(config_map):
    folder = config_map(default=BY_MODEL, cut=partitioned(2))
    done = piped(catalog.capture(catalog.load("workstation")), folder, "--all-keys", "--node=-", "-o=json")
    assert plans(done.stdout) == {("-", "default"): {"rtx3090": 1, "rtx4090": 1}, ("-", "cut"): {"gpu": 2}}


def test_empty_pipe_does_not_pass_for_the_default_config():
    done = piped("", "-", "--node=8xa100")
    assert (done.returncode, done.stdout) == (2, "")
    assert "did the command before the pipe fail?" in done.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("- --from -", "can be read only once"),
        ("a --config-file b", "give either FILE or --config-file"),
        ("--cluster --node 8xa100", "give either --cluster or --node"),
        ("-l pool=a", "add --cluster, or leave out --selector"),
        ("--check --from a", "give either --check or --from"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(command, line, words):
    status, output, errors = command("plan", *line.split())
    assert (status, output) == (2, "")
    assert words in errors
