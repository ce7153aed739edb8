"""What a test on the real cluster works with. Needs scripts/cluster around it."""

import json
import os
import shutil
import signal
import ssl
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import grpc
import httpx2

from nvdp.kube.client.api import parse_amount
from nvdp.kubelet import transport
from nvdp.kubelet.stubs.podresources_pb2 import AllocatableResourcesRequest
from nvdp.kubelet.stubs.podresources_pb2_grpc import PodResourcesListerStub
from tests import PROJECT
from tests.support.configs import short
from tests.support.gpu_node import GpuNode
from tests.support.waiting import eventually

SOCKETS = Path("/var/lib/kubelet/device-plugins")
CHECKPOINT = SOCKETS / "kubelet_internal_checkpoint"
IMAGE = "localhost/busybox:1"
# Up to 1.31, a kubelet keeps the devices of the last pod that it admitted, until it admits another.
ON_OLD_KUBELET = os.environ.get("KUBELET", "kubelet") != "kubelet"
MPS_PROGRAMS = PROJECT / ".tools/mps/usr/bin"


class Refused(Exception):
    pass


def run(*command, stdin=None):
    result = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    if result.returncode:
        raise Refused(result.stderr.strip())
    return result.stdout


def kubectl(*arguments, stdin=None):
    return run("kubectl", *arguments, stdin=stdin)


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "-o", "json"))


@cache
def _api():
    token = cluster_file("tokens.csv").read_text().partition(",")[0]
    return httpx2.Client(
        base_url="https://192.0.2.1/api/v1",
        headers={"Authorization": f"Bearer {token}"},
        verify=ssl.create_default_context(cafile=cluster_file("pki/apiserver.crt")),
        timeout=None,
        trust_env=False,
    )


def ask(path, body=None, method=None):
    """Reads, or posts `body`. For what tests repeat, since each run of kubectl costs about 50 ms of CPU."""
    answer = _api().request(method or ("POST" if body else "GET"), path, json=body)
    if answer.is_error:
        raise Refused(answer.json()["message"])
    return answer.json()


def allocatable(node="node-1"):
    counts = ask(f"nodes/{node}")["status"]["allocatable"]
    return short({name: parse_amount(n) for name, n in counts.items() if name.startswith("nvidia.com/")})


@contextmanager
def pod_resources(sockets=SOCKETS):
    with transport.dial(sockets.parent / "pod-resources/kubelet.sock") as channel:
        yield PodResourcesListerStub(channel)


def healthy_in_kubelet(sockets=SOCKETS):
    """Each name's count, or None if the kubelet does not answer.

    It is not read from the checkpoint, where of several writes at once an older one can land last and stay.
    """
    with suppress(grpc.RpcError), pod_resources(sockets) as kubelet:
        answer = kubelet.GetAllocatableResources(AllocatableResourcesRequest(), timeout=5)
        devices = {(entry.resource_name, device) for entry in answer.devices for device in entry.device_ids}
        return short(Counter(name for name, _ in devices))
    return None


def cluster_file(name):
    return Path(os.environ["CLUSTER"], name)


def signal_component(name, number):
    os.kill(int(cluster_file(f"{name}.pid").read_text()), number)


def restart_kubelet():
    subprocess.run("restart-kubelet", check=True)


def kill_kubelet():
    signal_component("kubelet", signal.SIGKILL)


def restart_kubelet_with(config):
    """Returns once the new kubelet takes registrations."""
    cluster_file("kubelet.yaml").write_text(config)
    kill_kubelet()
    (SOCKETS / "kubelet.sock").unlink(missing_ok=True)
    restart_kubelet()
    eventually((SOCKETS / "kubelet.sock").exists)


@contextmanager
def at_default_timings():
    """The kubelet updates the Node every 10 s, as on real clusters, and not every second."""
    quick = cluster_file("kubelet.yaml").read_text()
    default = quick.replace("nodeStatusUpdateFrequency: 1s\n", "")
    assert default != quick
    restart_kubelet_with(default)
    yield
    restart_kubelet_with(quick)


@contextmanager
def api_server_stopped():
    """It takes connections and answers none, so kubectl hangs in here."""
    signal_component("kube-apiserver", signal.SIGSTOP)
    try:
        yield
    finally:
        signal_component("kube-apiserver", signal.SIGCONT)


def restart_api_server():
    pid_file = cluster_file("kube-apiserver.pid")
    command = Path(f"/proc/{int(pid_file.read_text())}/cmdline").read_text().split("\0")[:-1]
    signal_component("kube-apiserver", signal.SIGKILL)
    time.sleep(1)
    with cluster_file("kube-apiserver.log").open("a") as log:
        pid_file.write_text(str(subprocess.Popen(command, stdout=log, stderr=log).pid))
    ready = ["kubectl", "get", "--raw", "/readyz"]
    eventually(lambda: subprocess.run(ready, capture_output=True).returncode, 0, 90)


def refused_at_admission():
    """How many pods the kubelets have turned away so far, from their logs, because a pod's status lags."""
    logs = [cluster_file(f"node-{n + 1}/kubelet.log") for n in range(int(os.environ["NODES"]))]
    return sum(log.read_text().count("admission denied") for log in logs)


def namespace(name):
    kubectl("create", "namespace", name)
    eventually(lambda: bool(get("-n", name, "serviceaccounts")["items"]))
    return name


class ClusterNode(GpuNode):
    """Its /proc files cover the real ones, in the cluster's private mount namespace."""

    def __init__(self, root):
        assert "CLUSTER" in os.environ, "run this inside scripts/cluster"
        super().__init__(root, every_function=True)
        self.env |= {"NVIDIA_DRIVER_ROOT": str(root)}
        run("mount", "-t", "tmpfs", "tmpfs", "/proc/driver")
        # Links, because a copy would go on listing the GPUs that a later `plug` takes out.
        for folder in ("nvidia", "nvidia-caps"):
            Path("/proc/driver", folder).symlink_to(root / "proc/driver" / folder)
        self.plug()
        run("mount", "--bind", shutil.copy(root / "proc/devices", root.parent), "/proc/devices")


def container(name, limits, **fields):
    resources = {"limits": {f"nvidia.com/{key}": count for key, count in limits.items()}}
    return {"name": name, "image": IMAGE, "resources": resources, **fields}


class Pod:
    def __init__(self, name, limits, namespace="default", **spec):
        self.ref = ("-n", namespace, f"pod/{name}")
        self._path = f"namespaces/{namespace}/pods/{name}"
        spec = {
            "hostNetwork": True,
            "terminationGracePeriodSeconds": 1,
            "containers": [container("main", limits)],
        } | spec
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        kubectl("create", "-n", namespace, "-f", "-", stdin=json.dumps(pod))

    def status(self):
        return ask(self._path)["status"]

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


def create_workload(kind, name, count, limits, namespace="default", **pod_spec):
    """A Job of that many pods at once, or a Deployment or StatefulSet. They have the label app=NAME."""
    labels = {"app": name}
    pod = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "containers": [container("main", limits)]}
    spec = {"template": {"metadata": {"labels": labels}, "spec": pod | pod_spec}}
    if kind == "Job":
        spec["template"]["spec"]["restartPolicy"] = "Never"
        spec["parallelism"] = count
    else:
        spec |= {"replicas": count, "selector": {"matchLabels": labels}}
    group = "batch" if kind == "Job" else "apps"
    manifest = {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
    kubectl("create", "-n", namespace, "-f", "-", stdin=json.dumps(manifest))


def parked_pod(name, limits, namespace="default"):
    """It is admitted and holds its devices, but waits for a volume for ever, which costs no container."""
    return Pod(
        name,
        {},
        namespace,
        containers=[container("main", limits, volumeMounts=[{"name": "absent", "mountPath": "/absent"}])],
        volumes=[{"name": "absent", "hostPath": {"path": "/absent", "type": "File"}}],
    )


@contextmanager
def stream_of_pods(*limits, before=2.0, after=3.0, most=90, pause=0.25):
    """Parked pods that take `limits` in turn, from `before` seconds ahead of the block until `after` past it.

    Gives the list of the pods made so far. Compare `refused_at_admission()` before and after.
    """
    pods = []
    over = threading.Event()
    prefix = f"stream-{time.monotonic_ns():x}"

    def create():
        while len(pods) < most and not over.wait(pause):
            pods.append(parked_pod(f"{prefix}-{len(pods)}", limits[len(pods) % len(limits)]))

    with ThreadPoolExecutor(1) as pool:
        creating = pool.submit(create)
        try:
            time.sleep(before)
            yield pods
            time.sleep(after)
        finally:
            over.set()
        creating.result()
    time.sleep(1)  # for the last pod to reach the kubelet
