"""A plugin process, with a ConfigMap-style config and a log."""

import json
import os
import subprocess
import sys

from tests.support.configs import swap_config_map

NVDP = [sys.executable, "-m", "nvdp"]


def nvdp(*arguments, **env):
    return subprocess.run(
        [*NVDP, *map(str, arguments)], env=os.environ | env, capture_output=True, text=True, timeout=120
    )


class Plugin:
    def __init__(self, folder, env, command=NVDP):
        self.folder = folder
        self.command = command
        self.process = None
        self.config_file = folder / "config/config.yaml"
        self.state_dir = folder / "state"
        self.env = env | {"STATE_DIR": str(self.state_dir), "CONFIG_FILE": str(self.config_file)}
        self.configure({})

    def configure(self, config):
        swap_config_map(self.config_file.parent, {"config.yaml": config})

    def start(self, config=None, *flags, **env):
        if config is not None:
            self.configure(config)
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*self.command, *flags], env=os.environ | self.env | env, stdout=log, stderr=log
            )
        return self

    def run(self, *arguments):
        return nvdp(*arguments, **self.env)

    def status(self):
        return json.loads(self.run("status", "-o", "json").stdout)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def log(self):
        path = self.folder / "log"
        return path.read_text() if path.exists() else ""
