"""Rendering and installing the chart, and asking its policies about a pod."""

import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import yaml

from tests import PROJECT
from tests.e2e import image
from tests.e2e.rig import Refused, ask, cluster_file, container, get, kubectl, run
from tests.support.configs import text_of
from tests.support.waiting import eventually

CHART = PROJECT / "deployments/helm/nvdp"
FULL_NAME = "gpus-nvidia-device-plugin"
CONTROLLER = f"{FULL_NAME}-controller"
STOCK_NAMESPACE = "nvidia-device-plugin"
MINIMAL_VALUES = ("-f", CHART / "values-minimal.yaml")
# The test cluster has no pod network, and the host's ports hold one replica on a node.
ONE_CONTROLLER = {"controller": {"hostNetwork": True, "replicas": 1}}


def helm(command, values, *flags, chart=CHART):
    return run(
        "helm", command, "gpus", chart, "-n", "kube-system", "-f", "-", *flags, stdin=json.dumps(values)
    )


def rendered(values, *flags):
    return [manifest for manifest in yaml.safe_load_all(helm("template", values, *flags)) if manifest]


@contextmanager
def installed(values, *flags):
    """If the values have a controller that can run here, it is ready inside the block."""
    helm("install", values, *flags)
    try:
        if values.get("controller", {}).get("hostNetwork"):
            await_controller()
        yield
    finally:
        print(controller_logs())
        run("helm", "uninstall", "gpus", "-n", "kube-system")


def await_controller():
    """The API server takes a moment more to call it, so wait for the first pod that it must change."""
    kubectl("-n", "kube-system", "rollout", "status", f"deployment/{CONTROLLER}", "--timeout=2m")
    configuration = f"mutatingwebhookconfiguration/{CONTROLLER}"
    eventually(lambda: all("caBundle" in hook["clientConfig"] for hook in get(configuration)["webhooks"]))


def controller_logs():
    """From the nodes' disks, so a pod that has ended has its log too."""
    pattern = "var/log/pods/*/controller/*.log"
    logs = [*Path("/").glob(pattern), *cluster_file("").glob(f"node-*/disk/{pattern}")]
    return "".join(f"{log}:\n{log.read_text()}" for log in sorted(logs))


@cache
def load_image():
    run("ctr", "-n", "k8s.io", "images", "import", image.ARCHIVE)
    kubectl("label", "--overwrite", "node/node-1", "nvidia.com/gpu.present=true")


def values_for(node):
    """What the chart's pods need to run on the one node, with its stand-in driver."""
    load_image()
    return values_with_driver_at(node.root) | ONE_CONTROLLER


def values_with_driver_at(root):
    return {
        "image": {"tag": "test"},
        "nvidiaDriverRoot": str(root),
        "devicePlugin": {"enableHostNetwork": True},
        "extraEnv": [{"name": "FAKE_NVML_STATE", "value": "/driver-root/nvml.state"}],
    }


def with_config(config):
    return {"config": {"map": {"only": text_of(config)}}}


def only_policies(*switches):
    """These switches of `admission`, and no pod at all."""
    admission = {name: {"enabled": name in switches} for name in ("aliases", "closedQuotas", *switches)}
    return {"devicePlugin": {"enabled": False}, "controller": {"enabled": False}, "admission": admission}


def with_controller(*switches):
    """These switches of `admission` and a controller, for a test of one node that runs the daemon itself."""
    load_image()
    return only_policies(*switches) | ONE_CONTROLLER | {"image": {"tag": "test"}}


def kubeconfig_with(token, folder):
    config = json.loads(kubectl("config", "view", "--flatten", "-o", "json"))
    config["users"][0]["user"] = {"token": token.strip()}
    (folder / "kubeconfig").write_text(json.dumps(config))
    return folder / "kubeconfig"


def stored_pod(limits, namespace="default", **spec):
    """The pod as the API server would store it."""
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "dry"}}
    pod["spec"] = {"containers": [container("main", limits)]} | spec
    return ask(f"namespaces/{namespace}/pods?dryRun=All", pod)


def refusal(limits, namespace="default", **spec):
    """Why the API server turns such a pod away, or nothing if it does not."""
    try:
        stored_pod(limits, namespace, **spec)
    except Refused as error:
        return str(error)
    return ""
