"""A fleet's objects as the API server gives them. A node that nvdp serves comes from nvdp's own plan."""

import json
import time

import msgspec

from nvdp.features.status.node_report import report_of
from nvdp.hardware import catalog
from nvdp.kube import objects, published
from nvdp.kube.client.api import parse_amount
from nvdp.model import Claim
from nvdp.planning.facts import Holders
from nvdp.planning.steps import partitioning
from nvdp.reporting.labels import labels
from nvdp.reporting.view import ConfigStatus, View
from tests.support.api_server import asking, node
from tests.support.configs import plan_of, settings_of

ALIASES = {"resources": {"aliases": [{"name": "gpu-{model}"}]}}
MIXED_ALIASES = json.dumps(  # chart values
    {"aliases": ["gpu-{model}"], "mixedAliases": {"enabled": True}, "fence": {"enabled": True}}
)
BY_MODEL = {"resources": {"defaultGpuName": "gpu-{model}"}}
_IN_FORCE = ConfigStatus(hash="c0ffee")


def settled(config, hardware, **facts):
    hardware = catalog.load(hardware) if isinstance(hardware, str) else hardware
    return plan_of(config, partitioning.foreseen(settings_of(config), hardware)[0], **facts)


def served_node(name, config, hardware, config_status=_IN_FORCE, *, is_cut=True, **facts):
    plan = (settled if is_cut else plan_of)(config, hardware, **facts)
    status = report_of(View(plan, config_status), boot_id="boot").status
    return {
        "metadata": {
            "name": name,
            "labels": labels(plan, settings_of(config).flags),
            "annotations": {published.ANNOTATION: published.encode(status)},
        },
        "status": {
            "capacity": {name: str(resource.capacity) for name, resource in plan.resources.items()},
            "allocatable": {name: str(resource.healthy) for name, resource in plan.resources.items()},
            "nodeInfo": {"bootID": "boot"},
        },
    }


def holding(name, uuid, resource="nvidia.com/gpu"):
    return Holders((Claim(resource, uuid, name, listed=True),))


def with_health(served, reason="NoFault", message="", seconds_ago=60):
    """With the condition that nvdp last wrote."""
    condition = {"type": published.HEALTHY_CONDITION, "reason": reason, "message": message}
    condition["status"] = {"NoFault": "True", "DriverReleased": "Unknown"}.get(reason, "False")
    condition["lastHeartbeatTime"] = ago(seconds_ago)
    served["status"]["conditions"] = [condition]
    return served


def ago(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - seconds))


def edited(served, **fields):
    annotations = served["metadata"]["annotations"]
    annotations[published.ANNOTATION] = json.dumps(json.loads(annotations[published.ANNOTATION]) | fields)
    return served


def unlabelled(served):
    served["metadata"]["labels"] = {}
    return served


def unpublished(served):
    served["metadata"]["annotations"] = {}
    return served


def stock_node(name, product, count, memory=15360, replicas=1, **other_labels):
    """As the stock plugin and GPU Feature Discovery leave it."""
    values = {"product": product, "count": count, "memory": memory, "replicas": replicas}
    gpu_labels = {f"nvidia.com/gpu.{key}": str(value) for key, value in values.items()}
    return node(name, gpu_labels | other_labels, gpu=count * replicas)


def wanting(limits):
    return asking(**limits) | {"name": "main"}


def controller(namespace, name, limits, replicas=1, **pod_spec):
    template = {"spec": {"containers": [wanting(limits)], **pod_spec}}
    return {
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"replicas": replicas, "template": template},
    }


def owned(item, kind, name, group=None):
    version = f"{group or objects.CONTROLLER_GROUPS.get(kind, 'example.com')}/v1"
    item["metadata"]["ownerReferences"] = [
        {"apiVersion": version, "kind": kind, "name": name, "controller": True}
    ]
    return item


def closed(quota):
    quota["metadata"]["labels"] = {"nvdp.local/closed": "true"}
    return quota


def policy(*, closes_quotas=False, adds_base=False, assigns=False, **told):
    """The chart's policy for the config ALIASES."""
    switches = {"aliases": True, "closed-quotas": closes_quotas, "adds-base": adds_base, "assigns": assigns}
    aliases = {"version": 1, "aliases": [{"name": "nvidia.com/gpu-{model}", "of": "nvidia.com/gpu"}]}
    aliases["defaultModelLabel"] = "nvidia.com/default-gpu"
    return {
        "metadata": {
            "name": "nvdp",
            "labels": {f"nvdp.local/{key}": json.dumps(value) for key, value in switches.items()},
            "annotations": {"nvdp.local/aliases": json.dumps(aliases | told)},
        }
    }


def lease(seconds_ago=0):
    """The controller's."""
    labels = {"app.kubernetes.io/part-of": "nvdp", "app.kubernetes.io/component": "controller"}
    spec = {"holderIdentity": "replica", "renewTime": ago(seconds_ago)}
    return {"metadata": {"namespace": "gpu", "name": "nvdp", "labels": labels}, "spec": spec}


def decoded_pod(pod):
    return msgspec.convert(pod, objects.Pod, dec_hook=lambda _, text: parse_amount(text))


def json_of(command, *arguments):
    status, output, errors = command(*arguments, "-o", "json")
    assert status == 0, errors
    return json.loads(output)
