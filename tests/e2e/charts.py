"""Rendering and installing the chart, and asking its policies about a pod."""

import json
from contextlib import contextmanager
from functools import cache

import yaml

from tests import PROJECT
from tests.e2e import image
from tests.e2e.rig import Refused, container, kubectl, run
from tests.support.configs import text_of

CHART = PROJECT / "deployments/helm/nvdp"
FULL_NAME = "gpus-nvidia-device-plugin"
STOCK_NAMESPACE = "nvidia-device-plugin"


def helm(command, values, *flags, chart=CHART):
    return run(
        "helm", command, "gpus", chart, "-n", "kube-system", "-f", "-", *flags, stdin=json.dumps(values)
    )


def rendered(values, *flags):
    return [manifest for manifest in yaml.safe_load_all(helm("template", values, *flags)) if manifest]


@contextmanager
def installed(values, *flags):
    helm("install", values, *flags)
    try:
        yield
    finally:
        run("helm", "uninstall", "gpus", "-n", "kube-system")


@cache
def load_image():
    run("ctr", "-n", "k8s.io", "images", "import", image.ARCHIVE)
    kubectl("label", "--overwrite", "node/node-1", "nvidia.com/gpu.present=true")


def values_for(node):
    """What the chart's pod needs to run on the test cluster, with the node's stand-in driver."""
    load_image()
    return values_with_driver_at(node.root)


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
    return {"devicePlugin": {"enabled": False}, "admission": {name: {"enabled": True} for name in switches}}


def kubeconfig_with(token, folder):
    config = json.loads(kubectl("config", "view", "--flatten", "-o", "json"))
    config["users"][0]["user"] = {"token": token.strip()}
    (folder / "kubeconfig").write_text(json.dumps(config))
    return folder / "kubeconfig"


def stored_pod(limits, namespace="default", **spec):
    """The pod as the API server would store it."""
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "dry"}}
    pod["spec"] = {"containers": [container("main", limits)]} | spec
    flags = ["-n", namespace, "--dry-run=server", "--validate=false", "-o", "json"]
    return json.loads(kubectl("create", *flags, "-f", "-", stdin=json.dumps(pod)))


def refusal(limits, namespace="default", **spec):
    """Why the API server turns such a pod away, or nothing if it does not."""
    try:
        stored_pod(limits, namespace, **spec)
    except Refused as error:
        return str(error)
    return ""
