"""Starts nvdp as its systemd unit says, and ends when systemd would start the kubelet.

The test nodes have no systemd. This follows the unit's command, variables, type and time limit, and none of
its sandboxing. The caller's variables stand in for the unit's EnvironmentFile.
"""

import configparser
import os
import socket
import subprocess
import sys

from tests import PROJECT

unit = configparser.ConfigParser(interpolation=None, strict=False)
unit.read(PROJECT / "deployments/systemd/nvdp.service")
service = unit["Service"]
variables = dict(word.split("=", 1) for word in service["Environment"].split())
_, *arguments = service["ExecStart"].split()
notifies = service.get("Type") == "notify"

with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
    listener.bind("/run/notify")
    listener.settimeout(float(service["TimeoutStartSec"]))
    variables |= {"NOTIFY_SOCKET": "/run/notify"} if notifies else {}
    subprocess.Popen([sys.executable, "-m", "nvdp", *arguments], env=variables | os.environ)
    if notifies and "kubelet.service" in unit["Unit"]["Before"].split():
        assert listener.recv(100) == b"READY=1"
