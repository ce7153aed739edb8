"""Picks parts out of the rendered chart."""

from tests.e2e.charts import CONTROLLER, rendered
from tests.support.configs import text_of


def pods(values, *flags):
    return [
        manifest["spec"]["template"]
        for manifest in rendered(values, *flags)
        if manifest["kind"] == "DaemonSet"
    ]


def main_container(values):
    return pods(values)[0]["spec"]["containers"][0]


def env_of(container):
    return {variable["name"]: variable.get("value", "") for variable in container["env"]}


def host_folders(pod):
    """By path in the first container: the path on the host, and whether it is writable."""
    hosts = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["spec"]["volumes"]}
    mounts = pod["spec"]["containers"][0]["volumeMounts"]
    return {mount["mountPath"]: (hosts[mount["name"]], not mount.get("readOnly")) for mount in mounts}


def kinds(values, *flags):
    return [manifest["kind"] for manifest in rendered(values, *flags)]


def aliased(*aliases):
    return text_of({"resources": {"aliases": aliases}})


def keys(**configs):
    return {"config": {"map": {key: text_of(config) for key, config in configs.items()}}}


def one(manifests, kind, name):
    (found,) = (each for each in manifests if (each["kind"], each["metadata"]["name"]) == (kind, name))
    return found


def controller_of(manifests):
    """Its pod's spec."""
    return one(manifests, "Deployment", CONTROLLER)["spec"]["template"]["spec"]


def rights_of(manifests, name, kind="ClusterRole"):
    """The verbs on each resource. One that is held to a name is RESOURCE/NAME."""
    rights = {}
    for rule in one(manifests, kind, name)["rules"]:
        for resource in rule["resources"]:
            key = "/".join([resource, *rule.get("resourceNames", ())])
            rights[key] = " ".join([*rights.get(key, "").split(), *rule["verbs"]])
    return rights
