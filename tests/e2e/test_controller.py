"""The chart's controller beside the real API server and scheduler, with no feature gate."""

import json
import random
import re
from base64 import b64encode
from datetime import UTC, datetime, timedelta

import pytest

from nvdp.controller.webhook import certificates
from tests.e2e import node_objects
from tests.e2e.charts import CONTROLLER, await_controller, installed, refusal, stored_pod, with_controller
from tests.e2e.node_objects import node_object
from tests.e2e.rig import Pod, Refused, ask, container, kubectl, namespace, restart_api_server
from tests.support.plugin import nvdp
from tests.support.served import fetch
from tests.support.waiting import eventually, steadily

NOT_ANSWERING = "nvdp's controller assigns one, and may not be answering"
MODELS = ("t4", "a100", "h100")
ZONE = "topology.kubernetes.io/zone"
LABELS = {ZONE: ["a", "b", "c"], "rank": ["1", "5", "9"], "spot": ["true"]}
TAINTS = [
    {"key": key, "value": value, "effect": effect}
    for key, value in (("team", "red"), ("team", "blue"), ("nvidia.com/gpu", "present"), ("old", ""))
    for effect in ("NoSchedule", "NoExecute", "PreferNoSchedule")
]


@pytest.fixture
def values():
    return with_controller("aliases", "closedQuotas") | {"aliases": ["gpu-{model}"]}


def drawn_node(draw, number):
    labels = {key: draw.choice(values) for key, values in LABELS.items() if draw.random() < 0.8}
    taints = {(each["key"], each["effect"]): each for each in draw.sample(TAINTS, draw.choice([0, 0, 1, 2]))}
    size = draw.choice([1, 2, 8]), draw.choice([4, 16, 64])
    return node_object(f"n{number}", MODELS[number % len(MODELS)], *size, labels, taints.values())


def drawn_term(draw):
    def requirement():
        key = draw.choice(list(LABELS))
        operator = draw.choice(["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
        if operator in ("Gt", "Lt"):
            return {"key": "rank", "operator": operator, "values": ["5"]}
        values = [] if "Exist" in operator else draw.choices(LABELS[key], k=2)
        return {"key": key, "operator": operator, "values": values}

    if draw.random() < 0.15:
        operator, name = draw.choice(["In", "NotIn"]), f"n{draw.randrange(9)}"
        return {"matchFields": [{"key": "metadata.name", "operator": operator, "values": [name]}]}
    return {"matchExpressions": [requirement() for _ in range(draw.randint(1, 2))]}


def drawn_spec(draw):
    def drawn_container(name, **fields):
        made = container(name, {"gpu": draw.choice([1, 1, 1, 2, 4])}, **fields)
        sizes = {"cpu": draw.choice(["500m", "2", "4", "12"]), "memory": draw.choice(["1Gi", "16Gi", "40G"])}
        made["resources"]["requests"] = sizes
        return made

    def toleration():
        exact = draw.choice(TAINTS)
        by_key = {"key": exact["key"], "operator": "Exists"}
        return draw.choice([exact, exact | {"effect": ""}, by_key, by_key, {"operator": "Exists"}])

    key = draw.choice(list(LABELS))
    terms = {"nodeSelectorTerms": [drawn_term(draw) for _ in range(draw.randint(1, 2))]}
    optional = {
        "nodeSelector": {key: draw.choice(LABELS[key])},
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        "tolerations": [toleration() for _ in range(2)],
        "initContainers": [drawn_container("first", restartPolicy=draw.choice([None, "Always"]))],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": draw.choice(LABELS[ZONE])}}],
    }
    spec = {"containers": [drawn_container("main")], "terminationGracePeriodSeconds": 0}
    return spec | {field: value for field, value in optional.items() if draw.random() < 0.3}


def create_volume_in(zone):
    spec = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    term = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}
    volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}}
    labels = {"failure-domain.beta.kubernetes.io/zone": "c__d"} if zone == "c" else {}
    volume |= {} if labels else {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
    claim = {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": zone}
    ask("persistentvolumes", {"metadata": {"name": zone, "labels": labels}, "spec": spec | volume})
    ask("namespaces/default/persistentvolumeclaims", {"metadata": {"name": zone}, "spec": spec | claim})
    eventually(
        lambda: ask(f"namespaces/default/persistentvolumeclaims/{zone}")["status"]["phase"], "Bound", 30
    )


def is_reachable(spec, model):
    """The webhook refuses a pod that lists only a model which it cannot reach."""
    metadata = {"name": "dry", "annotations": {"nvdp.local/models": f"gpu-{model}"}}
    try:
        stored = ask("namespaces/default/pods?dryRun=All", {"metadata": metadata, "spec": spec})
    except Refused as error:
        assert "no model of its annotation" in str(error)
        return False
    assert f"nvidia.com/gpu-{model}" in stored["spec"]["containers"][0]["resources"]["limits"]
    return True


def create_with_model(name, spec, model):
    named = re.sub(r'"nvidia.com/gpu": (\d)', rf'\g<0>, "nvidia.com/gpu-{model}": \1', json.dumps(spec))
    ask("namespaces/default/pods", {"metadata": {"name": name}, "spec": json.loads(named)})


def verdict_on(name):
    conditions = ask(f"namespaces/default/pods/{name}")["status"].get("conditions", ())
    return next((each["status"] for each in conditions if each["type"] == "PodScheduled"), None)


def test_model_is_reachable_just_where_the_scheduler_binds_the_pod_in_an_empty_cluster(values):
    draw = random.Random(1)
    nodes = [drawn_node(draw, number) for number in range(9)]
    cases = [(drawn_spec(draw), draw.choice(MODELS)) for _ in range(200)]
    verdicts = []
    with installed(values), node_objects.ready(nodes):
        for zone in LABELS[ZONE]:
            create_volume_in(zone)
        eventually(lambda: is_reachable({"containers": [container("main", {"gpu": 9})]}, "t4"), False)
        for number, (spec, model) in enumerate(cases):
            name = f"case-{number}"
            verdicts.append(is_reachable(spec, model))
            create_with_model(name, spec, model)
            print(name, model, spec)
            eventually(lambda name=name: verdict_on(name), str(verdicts[-1]))
            ask(f"namespaces/default/pods/{name}", method="DELETE")
    assert 50 < sum(verdicts) < 150


def test_debug_container_sees_no_gpu_under_a_closed_quota_also_in_a_pod_that_has_one(values):
    def variables_after_debugging(team, *flags):
        kubectl("debug", "-n", team, "a", "--image=x", "--profile=general", *flags)
        return ask(f"namespaces/{team}/pods/a")["spec"]["ephemeralContainers"][-1].get("env")

    void = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    closed, other = namespace("debugged"), namespace("unlimited")
    with installed(values):
        for team in (closed, other):
            Pod("a", {"gpu": 1}, team, schedulerName="none")
        assert variables_after_debugging(closed) is None
        written = nvdp("quota", "-n", closed, "gpu=1", "--node", "8xa100")
        kubectl("apply", "-f", "-", stdin=written.stdout)
        eventually(lambda: variables_after_debugging(closed), void)
        assert variables_after_debugging(closed, "--env=NVIDIA_VISIBLE_DEVICES=all") == void
        assert variables_after_debugging(other) is None


def test_no_pod_is_refused_by_a_renewal_and_no_quota_opens_while_the_controller_is_away(values):
    def given():
        limits = stored_pod({"gpu": 1}, "team")["spec"]["containers"][0]["resources"]["limits"]
        return sorted(limits.keys() - {"nvidia.com/gpu"})

    def days_left():
        metrics = fetch("http://127.0.0.1:9836/metrics")[1]
        expiry = re.search(r"^nvdp_controller_certificate_expiry\S* (\S+)", metrics, re.M)[1]
        return round((float(expiry) - datetime.now(UTC).timestamp()) / 86400)

    old = certificates.new(f"{CONTROLLER}.kube-system.svc", datetime.now(UTC), timedelta(days=3))
    secret = {"metadata": {"name": CONTROLLER}, "data": {"v1-0.pem": b64encode(old.whole).decode()}}
    ask("namespaces/kube-system/secrets", secret)
    scale = ("-n", "kube-system", "scale", f"deployment/{CONTROLLER}", "--replicas")
    nodes = [node_object("small", "t4", 1), node_object("large", "a100", 8)]
    with installed(values), node_objects.ready(nodes):
        written = nvdp("quota", "-n", namespace("team"), "--assign", "gpu-t4=1", "gpu-a100=1")
        kubectl("apply", "-f", "-", stdin=written.stdout)
        eventually(lambda: "used" in ask("namespaces/team/resourcequotas/gpus")["status"])
        eventually(lambda: refusal({"gpu": 1}, "team"), "")
        eventually(lambda: (given(), days_left()), (["nvidia.com/gpu-t4"], 365), 60)
        steadily(given, ["nvidia.com/gpu-t4"], 1)

        # The API server must now make a new connection, and the controller new watches.
        restart_api_server()
        kubectl("cordon", "small")
        eventually(lambda: refusal({"gpu": 1}, "team") or given(), ["nvidia.com/gpu-a100"], 60)

        kubectl(*scale, "0")
        eventually(lambda: refusal({"gpu": 1}, "team").rpartition(". ")[2], NOT_ANSWERING, 30)
        assert refusal({"gpu": 1, "gpu-t4": 1}, "team") == refusal({}, "team") == refusal({"gpu": 1}) == ""
        kubectl(*scale, "1")
        await_controller()
        eventually(lambda: refusal({"gpu": 1}, "team"), "", 30)
        assert len(ask(f"namespaces/kube-system/secrets/{CONTROLLER}")["data"]) == 2
