import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nvdp import __version__
from nvdp.cli import options
from nvdp.hardware import catalog
from tests import PROJECT
from tests.support.configs import partitioned, text_of
from tests.support.gpu_node import NO_DRIVER
from tests.support.plugin import nvdp


def flags_from(*argv):
    read = []
    command = options.command("")(options.config(lambda config: read.append(config.settings().flags)))
    command.main(list(argv), standalone_mode=False)
    return read[0]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.yaml"


def test_command_line_outranks_variable_which_outranks_file(file, monkeypatch):
    file.write_text("flags: {migStrategy: single}")
    monkeypatch.setenv("CONFIG_FILE", str(file))
    monkeypatch.setenv("MIG_STRATEGY", "")
    assert flags_from().mig_strategy == "single"
    monkeypatch.setenv("MIG_STRATEGY", "mixed")
    assert (flags_from().mig_strategy, flags_from("--mig-strategy=none").mig_strategy) == ("mixed", "none")


def test_stock_spellings_of_flags_work():
    lists = ("--device-list-strategy=envvar", "--device-list-strategy", "cdi-cri,envvar")
    flags = flags_from("--fail-on-init-error=false", "--pass-device-specs", "--nvidia-driver-root=/d", *lists)
    assert (flags.fail_on_init_error, flags.pass_device_specs, flags.host_dev_root) == (False, True, "/d")
    assert flags.list_strategies == ("envvar", "cdi-cri")


@pytest.mark.parametrize("node", catalog.NAMES)
def test_plan_on_a_built_in_node_offers_every_gpu(command, node):
    resources = json.loads(command("plan", "--node", node, "-mig-strategy=mixed", "-o", "json")[1])[
        "resources"
    ]
    assert resources["nvidia.com/gpu"]["capacity"] == len(catalog.load(node).gpus)


def test_plan_draws_slices_before_and_after_and_changes_nothing(command, gpus, file):
    file.write_text(text_of(partitioned({"4g.20gb": 1, "1g.5gb": 1}, key="*A100*")))
    output = " ".join(command("plan", "--node=a100-t4", "--config-file", file, "--from=/dev/null")[1].split())
    assert "0 before [ whole GPU ] 0 after [ 4g.20gb ][1g.5gb ]" in output
    assert "1 1 x nvidia.com/gpu 1 x nvidia.com/mig-4g.20gb, 1 x nvidia.com/mig-1g.5gb any pod" in output


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("plann", 2, 'did you mean "plan"?'),
        ("plan --confg-file x", 2, "did you mean --config-file?"),
        ("plan --node workstaton", 2, 'did you mean "workstation"?'),
        ("plan --node /dev/null", 2, "make one with `nvdp capture`"),
        ("plan --config-file /absent", 2, "check --config-file"),
        ("plan --mig-strategy all", 2, '--mig-strategy: "all" is not one of'),
        ("quota a100=1", 2, "--namespace is required"),
        ("status --state-dir /absent", 1, "no daemon answers"),
        ("plan", 1, "cannot reach the NVIDIA driver"),
    ],
)
def test_failure_is_one_helpful_line_and_an_exit_status(command, gpus, line, status, words):
    gpus.state.init_error = NO_DRIVER
    code, output, errors = command(*line.split())
    assert (code, output, errors.count("\n")) == (status, "", 1)
    assert words in errors


def test_version(command):
    assert command("--version") == (0, f"nvdp {__version__}\n", "")


def test_daemon_serves_without_loading_nvml_on_a_python_whose_hashes_are_all_openssls(served, process):
    site = served.folder / "site"
    site.mkdir()
    built_in = ["_md5", "_sha1", "_sha2", "_sha256", "_sha512", "_sha3"]
    (site / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({built_in}))")
    process.start(PYTHONPATH=str(site))
    served.expect(gpu=2)
    assert served.admit("job")
    maps = Path(f"/proc/{process.process.pid}/maps").read_text()
    assert "libnvidia-ml" not in maps


def test_demo_shows_aliases_a_rename_that_waits_and_a_recovery():
    done = nvdp("demo")
    assert (done.returncode, done.stderr) == (0, "")
    assert "The kubelet has nvidia.com/gpu: 8, nvidia.com/gpu-40gb: 8, nvidia.com/gpu-a100: 8" in done.stdout
    assert "The pod new-job (gpu + gpu-a100) runs on GPU" in done.stdout
    assert "The pod forgetful does not start" in done.stdout
    assert re.search(r"default +old-job +main +a100 +0 +1.2/40Gi +0% +\d+s", done.stdout)
    assert "The pod render (gpu + gpu-rtx4090) runs on GPU 1 (NVIDIA GeForce RTX 4090)" in done.stdout
    assert "The kubelet has nvidia.com/gpu: 2, nvidia.com/gpu-rtx4090: 1" in done.stdout
    assert "held by default/train as nvidia.com/rtx4090" in done.stdout
    assert done.stdout.count("The kubelet has nvidia.com/gpu: 20, nvidia.com/gpu-ada: 10") == 2


def test_stubs_are_those_of_the_contracts(tmp_path):
    subprocess.run(
        [PROJECT / "scripts/generate-stubs", tmp_path],
        env=os.environ | {"PYTHON": sys.executable},
        check=True,
    )
    made, kept = (
        {p.name: p.read_text() for p in each.rglob("*_pb2.py*") if p.suffix != ".pyc"}
        for each in (tmp_path, PROJECT / "nvdp")
    )
    assert len(made) == 4
    assert made == kept, "run `make stubs`"


def test_shell_completes_commands_flags_and_choices(command, monkeypatch):
    def completions(line):
        monkeypatch.setenv("_NVDP_COMPLETE", "bash_complete")
        monkeypatch.setenv("COMP_WORDS", line)
        monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
        return command()[1].split()

    assert "_NVDP_COMPLETE=bash_complete" in command("completion", "bash")[1]
    assert completions("nvdp pl") == ["plain,plan"]
    assert completions("nvdp plan --all") == ["plain,--all-keys"]
    assert completions("nvdp plan --mig-strategy m") == ["plain,mixed"]
