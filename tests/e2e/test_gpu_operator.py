"""nvdp beside the GPU Operator, by its chart's values for that, and inside it, by the image.

The Operator itself does not run. The test lays out what its driver, toolkit and validator pods leave on the
host, with stand-ins for the driver and nvidia-ctk, and with NVIDIA's real MPS control program.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests import PROJECT
from tests.e2e import image
from tests.e2e.charts import CHART, FULL_NAME, helm, installed, load_image, rendered, with_config
from tests.e2e.rig import MPS_PROGRAMS, Pod, allocatable, container, get, kubectl, run
from tests.support.configs import named, shared
from tests.support.gpu_node import RTX4090, T4
from tests.support.waiting import eventually, steadily

DRIVER = Path("/run/nvidia/driver")
VALIDATIONS = Path("/run/nvidia/validations")
TOOLKIT = Path("/usr/local/nvidia/toolkit")
RUNTIME_CLASS = "{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia}, handler: runc}"
OPERATOR_VALUES = ("-f", CHART / "values-gpu-operator.yaml")
CLUSTER_POLICIES = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: clusterpolicies.nvidia.com}
spec:
  group: nvidia.com
  scope: Cluster
  names: {kind: ClusterPolicy, plural: clusterpolicies}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


@pytest.fixture
def values(node):
    node.plug(T4, RTX4090)
    load_image()
    kubectl("apply", "-f", "-", stdin=RUNTIME_CLASS)
    kubectl("label", "node/node-1", "nvidia.com/gpu.deploy.device-plugin=true")
    # An overlay, so that the toolkit's folder is made in the cluster's mount namespace alone.
    for folder in ("/run/overlay/upper", "/run/overlay/work"):
        Path(folder).mkdir(parents=True)
    layers = "lowerdir=/usr/local,upperdir=/run/overlay/upper,workdir=/run/overlay/work"
    run("mount", "-t", "overlay", "-o", layers, "overlay", "/usr/local")
    # Setting the compute mode writes to the stand-in's state, and the driver's root is read-only.
    mps_root = node.root / "mps"
    mps_root.mkdir()
    (mps_root / "nvml.state").hardlink_to(node.root / "nvml.state")
    env = {"PATH": f"/opt/nvdp/bin:/bin:/host{DRIVER}/usr/bin", "FAKE_NVML_STATE": "/mps/nvml.state"}
    yield {
        "image": {"tag": "test"},
        "devicePlugin": {"enableHostNetwork": True},
        "extraEnv": [{"name": name, "value": value} for name, value in env.items()],
        "mps": {"root": str(mps_root), "shmSize": "8Mi"},
    }
    run("umount", "--lazy", "/usr/local")


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


def start_operators_pods(node):
    node.write("usr/lib64/libcuda.so.570.124.06", "the driver's")
    shutil.copytree(MPS_PROGRAMS, node.root / "usr/bin")
    DRIVER.mkdir(parents=True)
    run("mount", "--bind", node.root, DRIVER)
    (VALIDATIONS / "driver-ready").write_text(
        f"IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT={DRIVER}\nDRIVER_ROOT_CTR_PATH=/driver-root\n"
        f"NVIDIA_DEV_ROOT={DRIVER}\nDEV_ROOT_CTR_PATH=/driver-root\n"
    )
    TOOLKIT.mkdir(parents=True, exist_ok=True)
    stand_in = (PROJECT / "tests/support/nvidia_ctk.py").read_text()
    write_program(TOOLKIT / "nvidia-ctk.real", f"#!/opt/nvdp/bin/python\n{stand_in}")
    write_program(TOOLKIT / "nvidia-ctk", f'#!/bin/sh\n{TOOLKIT}/nvidia-ctk.real "$@"\n')
    write_program(TOOLKIT / "nvidia-cdi-hook", "#!/bin/sh\n")
    (VALIDATIONS / "toolkit-ready").touch()


def waiting_pods():
    pods = get("-n", "kube-system", "pods")["items"]
    statuses = (status for pod in pods for status in pod["status"].get("initContainerStatuses", ()))
    return sum("running" in status["state"] for status in statuses)


def test_both_pods_wait_for_the_toolkit_and_then_gpus_are_served_through_cdi_and_mps(node, values):
    values |= with_config(named(ada="*4090") | shared("mps", gpu=2))
    values["config"]["default"] = "only"
    values["controller"] = {"enabled": False}
    with installed(values, *OPERATOR_VALUES):
        eventually(waiting_pods, 2, 60)
        steadily(lambda: (waiting_pods(), allocatable()), (2, {}), 2)
        start_operators_pods(node)
        try:
            eventually(allocatable, {"gpu": 2, "ada": 1}, 90)
        finally:
            selector = "--selector=app.kubernetes.io/instance=gpus"
            subprocess.run(["kubectl", "-n", "kube-system", "logs", selector, "--tail=40"])

        whole = Pod("whole", {"ada": 1})
        client = Pod("client", {"gpu": 1})
        assert whole.running().sh("ls /dev/nvidia[0-9]*") == "/dev/nvidia0"
        assert whole.sh("cat /usr/lib64/libcuda.so.*") == "the driver's"
        assert client.running().sh("stat -c %F $CUDA_MPS_PIPE_DIRECTORY/control") == "socket"

        # The client and the MPS server share one /dev/shm, and it is bounded.
        assert "No space left" in client.sh("dd if=/dev/zero of=/dev/shm/fill bs=1M count=9 2>&1; true")
        mps_pod = "daemonset/gpus-nvidia-device-plugin-mps"
        size = kubectl("-n", "kube-system", "exec", mps_pod, "--", "busybox", "stat", "-c%s", "/dev/shm/fill")
        assert int(size) == 8 << 20


def pod_templates(manifests):
    return [each["spec"]["template"] for each in manifests if each and each["kind"] == "DaemonSet"]


def test_in_nri_mode_both_pods_get_the_driver_by_annotation_and_name_no_runtime_class():
    def ways_to_the_driver(manifests):
        pods = pod_templates(manifests)
        return [(pod["spec"].get("runtimeClassName"), pod["metadata"].get("annotations")) for pod in pods]

    def beside(spec):
        policy = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}}
        kubectl("apply", "-f", "-", stdin=json.dumps(policy | {"spec": spec}))
        release = json.loads(helm("install", values, *OPERATOR_VALUES, "--dry-run=server", "-o", "json"))
        return ways_to_the_driver(yaml.safe_load_all(release["manifest"]))

    values = {"mps": {"enabled": True}}
    by_annotation = [
        (None, {f"nvidia.cdi.k8s.io/container.{name}": "management.nvidia.com/gpu=all"})
        for name in ("nvdp", "mps")
    ]
    kubectl("apply", "-f", "-", stdin=CLUSTER_POLICIES)
    kubectl("wait", "crd/clusterpolicies.nvidia.com", "--for=condition=Established")
    assert beside({}) == [("nvidia", None)] * 2
    assert beside({"cdi": {"nriPluginEnabled": True}}) == by_annotation
    kubectl("delete", "crd/clusterpolicies.nvidia.com")
    unseen = rendered(values, *OPERATOR_VALUES, "--set", "runtimeClassName=null")
    assert ways_to_the_driver(unseen) == by_annotation


def test_on_openshift_both_pods_have_an_account_of_their_own_that_may_use_the_privileged_scc():
    values = {"mps": {"enabled": True}, "preflight": {"enabled": True}}
    assert "securitycontextconstraints" not in helm("template", values)
    manifests = rendered(values, "--api-versions", "security.openshift.io/v1")
    assert [pod["spec"]["serviceAccountName"] for pod in pod_templates(manifests)] == [FULL_NAME] * 2
    (job,) = (each for each in manifests if each["kind"] == "Job")
    assert "runAsUser" not in job["spec"]["template"]["spec"]["containers"][0]["securityContext"]

    rights = yaml.safe_dump_all(each for each in manifests if each["kind"] in ("Role", "RoleBinding"))
    kubectl("apply", "-f", "-", stdin=rights)
    use = {"group": "security.openshift.io", "resource": "securitycontextconstraints", "name": "privileged"}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
    review["spec"] = {
        "user": f"system:serviceaccount:kube-system:{FULL_NAME}",
        "resourceAttributes": use | {"verb": "use", "namespace": "kube-system"},
    }
    is_allowed = ("create", "-f", "-", "-o", "jsonpath={.status.allowed}")
    eventually(lambda: kubectl(*is_allowed, stdin=json.dumps(review)), "true")
    kubectl("delete", "-f", "-", stdin=rights)


def test_image_has_the_config_manager_and_the_operators_rights_are_enough_for_it():
    load_image()
    kubectl("create", "serviceaccount", "plugin")
    kubectl("create", "clusterrole", "plugin", "--verb=get,list,watch", "--resource=nodes")
    kubectl(
        "create", "clusterrolebinding", "plugin", "--clusterrole=plugin", "--serviceaccount=default:plugin"
    )
    kubectl("create", "configmap", "configs", "--from-literal=a=first", "--from-literal=b=second")
    kubectl("label", "node/node-1", "operators-config=b")
    variables = {
        "ONESHOT": "true",
        "KUBECONFIG": "",
        "NODE_NAME": "node-1",
        "NODE_LABEL": "operators-config",
        "CONFIG_FILE_SRCDIR": "/available-configs",
        "CONFIG_FILE_DST": "/config/config.yaml",
        "SEND_SIGNAL": "false",
    }
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("config", "available-configs")]
    init = {"name": "init", "image": image.IMAGE, "command": ["config-manager"], "volumeMounts": mounts}
    pod = Pod(
        "plugin",
        {},
        serviceAccountName="plugin",
        initContainers=[
            init | {"env": [{"name": name, "value": value} for name, value in variables.items()]}
        ],
        containers=[container("main", {}, volumeMounts=mounts)],
        volumes=[
            {"name": "config", "emptyDir": {}},
            {"name": "available-configs", "configMap": {"name": "configs"}},
        ],
    )
    assert pod.running().sh("cat /config/config.yaml") == "second"
