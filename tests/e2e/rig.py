"""What a test on the real cluster works with. Needs scripts/one-node-cluster around it."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from tests.support.configs import short
from tests.support.gpu_node import GpuNode
from tests.support.waiting import eventually

SOCKETS = Path("/var/lib/kubelet/device-plugins")
CHECKPOINT = SOCKETS / "kubelet_internal_checkpoint"
IMAGE = "localhost/busybox:1"


class Refused(Exception):
    pass


def run(*command, stdin=None):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise Refused(done.stderr.strip())
    return done.stdout


def kubectl(*arguments, stdin=None):
    return run("kubectl", *arguments, stdin=stdin)


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "-o", "json"))


def allocatable():
    counts = get("node/node-1")["status"]["allocatable"]
    return short({name: int(count) for name, count in counts.items() if name.startswith("nvidia.com/")})


def restart_kubelet():
    subprocess.run("restart-kubelet", check=True)


def kill_kubelet():
    os.kill(int(Path(os.environ["CLUSTER"], "kubelet.pid").read_text()), signal.SIGKILL)


def namespace(name):
    kubectl("create", "namespace", name)
    eventually(lambda: bool(get("-n", name, "serviceaccounts")["items"]))
    return name


class ClusterNode(GpuNode):
    """Its /proc files cover the real ones, in the cluster's private mount namespace."""

    def __init__(self, root):
        assert "CLUSTER" in os.environ, "run this inside scripts/one-node-cluster"
        super().__init__(root, every_function=True)
        self.env |= {"NVIDIA_DRIVER_ROOT": str(root)}
        run("mount", "-t", "tmpfs", "tmpfs", "/proc/driver")
        self.plug()
        run("mount", "--bind", shutil.copy(root / "proc/devices", root.parent), "/proc/devices")

    def plug(self, *cards):
        super().plug(*cards)
        run("cp", "-r", f"{self.root}/proc/driver/.", "/proc/driver")
        return self


def container(name, limits, **fields):
    resources = {"limits": {f"nvidia.com/{key}": count for key, count in limits.items()}}
    return {"name": name, "image": IMAGE, "resources": resources, **fields}


class Pod:
    def __init__(self, name, limits, namespace="default", **spec):
        self.ref = ("-n", namespace, f"pod/{name}")
        spec = {
            "hostNetwork": True,
            "terminationGracePeriodSeconds": 1,
            "containers": [container("main", limits)],
        } | spec
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        kubectl("create", "-n", namespace, "-f", "-", stdin=json.dumps(pod))

    def status(self):
        return get(*self.ref)["status"]

    def phase(self):
        return self.status()["phase"]

    def running(self):
        eventually(self.phase, "Running", 30)
        return self

    def main(self):
        """The main container's state, and how often it has restarted."""
        (status,) = self.status().get("containerStatuses") or [{"state": {"none": 0}, "restartCount": 0}]
        return *status["state"], status["restartCount"]

    def sh(self, script):
        return kubectl("exec", *self.ref, "-c", "main", "--", "sh", "-c", script).strip()

    def visible(self):
        return self.sh("echo $NVIDIA_VISIBLE_DEVICES")

    def delete(self):
        kubectl("delete", *self.ref)
