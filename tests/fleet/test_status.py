import pytest

from nvdp.hardware import catalog
from nvdp.kube.published import ANNOTATION
from nvdp.model import Claim
from nvdp.planning.facts import Holders
from nvdp.reporting.view import ConfigStatus
from tests.fleet.fleets import (
    ALIASES,
    BY_MODEL,
    MIXED_ALIASES,
    ago,
    edited,
    holding,
    json_of,
    served_node,
    stock_node,
    with_health,
)
from tests.support.api_server import node, pod

STATUS = ("status", "--cluster")
UUIDS = [gpu.uuid for gpu in catalog.load("8xa100").gpus]


def healthy(name, **others):
    return served_node(name, ALIASES, "8xa100", **others)


def exceptions(command, *flags):
    return [(entry["category"], entry["node"]) for entry in json_of(command, *STATUS, *flags)["exceptions"]]


def test_healthy_fleet_is_a_summary_alone(api, command):
    api.objects["nodes"] = [healthy("a"), healthy("b"), node("no-gpus")]
    assert command(*STATUS)[1].startswith("""\
2 GPU nodes: 2 reporting, 0 with a problem.

RESOURCE              NODES   CAPACITY   HEALTHY   ALIAS-OF
nvidia.com/gpu        2       16         16        -
nvidia.com/gpu-a100   2       16         16        nvidia.com/gpu

CONFIG   KEY   NODES
c0ffee   -     2
""")


def test_exceptions_come_first_and_the_most_urgent_lead(api, command):
    holder = Holders((Claim("nvidia.com/gpu", UUIDS[1], "team/long-job", listed=True),))
    api.objects["nodes"] = [
        edited(healthy("a-version"), nvdp="0.0.1"),
        healthy("b-config", config_status=ConfigStatus(hash="decade")),
        healthy("c-other-key", config_status=ConfigStatus(key="mig", hash="facade")),
        stock_node("d-stock", "Tesla-T4", 1),
        healthy("e-cordon", cordons={UUIDS[2]: "fan"}),
        healthy("f-rejected", config_status=ConfigStatus(hash="c0ffee", problems=("unknown key x",))),
        served_node("g-waits", BY_MODEL, "8xa100", holders=holder),
        healthy("h-fault", faults={UUIDS[3]: "XID 79"}),
    ]
    assert exceptions(command) == [
        ("fault", "h-fault"),
        ("waiting", "g-waits"),
        ("rejected-config", "f-rejected"),
        ("cordoned", "e-cordon"),
        ("no-status", "d-stock"),
        ("other-config", "b-config"),
        ("other-version", "a-version"),
    ]
    _, fault, wait, rejection, cordon, *_ = command(*STATUS)[1].splitlines()
    assert fault.split()[:3] == ["fault", "h-fault", "3"]
    assert "XID 79" in fault
    assert wait.count("team/long-job") == 1
    assert "unknown key x" in rejection
    assert "fan" in cordon


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda n: n["status"]["nodeInfo"].update(bootID="later"), "StatusBeforeReboot"),
        (lambda n: edited(n, stopped=True), "StatusStopped"),
        (lambda n: n["status"].update(allocatable={"nvidia.com/gpu": "0"}), "StatusNotServed"),
        (
            lambda n: n["status"].update(conditions=[{"type": "Ready", "status": "Unknown"}]),
            "StatusOfUnreadyNode",
        ),
        (lambda n: edited(n, version=2), "UnreadableStatus"),
        (lambda n: edited(n, resources=[1]), "UnreadableStatus"),
        (lambda n: n["metadata"]["annotations"].update({ANNOTATION: "{"}), "UnreadableStatus"),
    ],
)
def test_status_that_cannot_be_believed_is_an_exception_and_in_no_total(api, command, change, code):
    api.objects["nodes"] = [healthy("a"), healthy("b")]
    change(api.objects["nodes"][1])
    document = json_of(command, *STATUS)
    assert [(entry["node"], entry["code"]) for entry in document["exceptions"]] == [("b", code)]
    assert document["summary"]["resources"]["nvidia.com/gpu"]["capacity"] == 8


def test_large_fleet_in_trouble_fits_one_screen_and_json_has_it_all(api, command):
    def renamed(served, name):
        return served | {"metadata": served["metadata"] | {"name": name}}

    same_fault = healthy("", faults=dict.fromkeys(UUIDS[:2], "XID 79"))
    api.objects["nodes"] = [renamed(same_fault, f"same-{n:04}") for n in range(1200)]
    api.objects["nodes"] += [healthy(f"own-{n}", faults={UUIDS[0]: f"XID {n}"}) for n in range(30)]
    lines = command(*STATUS)[1].splitlines()
    assert "same-0000, same-0001, same-0002 and 1,197 more   0,1" in lines[1]
    assert "more on 21 nodes" in lines[11]
    assert len(lines) < 25
    assert len(exceptions(command)) == 2430


def test_selector_narrows_the_nodes(api, command):
    api.objects["nodes"] = [stock_node("a", "Tesla-T4", 1, pool="x"), stock_node("b", "Tesla-T4", 1)]
    assert exceptions(command, "-l", "pool=x") == [("no-status", "a")]
    assert "status.enabled" in command(*STATUS)[1]
    assert "add --cluster" in command("status", "-l", "pool=x")[2]


def test_text_from_a_node_stays_text(api, command):
    api.objects["nodes"] = [edited(healthy("a"), warnings=[{"code": "X", "message": "one\n\x1b[2Jtwo"}])]
    assert "one\\n\\x1b[2Jtwo" in command(*STATUS)[1]


def test_fault_names_the_pods_on_that_gpu_where_the_daemon_does(api, command):
    served = healthy("a", faults={UUIDS[3]: "XID 48"}, holders=holding("team/long-job", UUIDS[3]))
    api.objects["nodes"] = [served]
    assert "XID 48; held by team/long-job" in command(*STATUS)[1]
    assert json_of(command, *STATUS)["exceptions"][0]["pods"] == ["team/long-job"]


def test_released_driver_and_faults_that_withhold_nothing_are_shown(api, command):
    missing = {"index": "0000:3b:00.0", "state": "unhealthy", "code": "GpuMissing", "message": "gone"}
    api.objects["nodes"] = [
        edited(healthy("a"), released=True),
        edited(healthy("c"), failing=[missing]),
        with_health(healthy("d-unwritten"), "GpuFault", "GPU 0: XID 79"),
    ]
    assert sorted(exceptions(command)) == [
        ("fault", "c"),
        ("fault", "d-unwritten"),
        ("released", "a"),
    ]
    api.objects["nodes"][2]["status"]["allocatable"] = {"nvidia.com/gpu": "0"}
    assert {("fault", "d-unwritten"), ("stale", "d-unwritten")} <= set(exceptions(command))


@pytest.mark.parametrize(
    ("cordons", "part", "counts", "is_stale"),
    [
        (1, "allocatable", {"gpu": 8, "gpu-a100": 7}, True),  # the cordoned GPU is in service
        (0, "allocatable", {"gpu": 8, "gpu-a100": 0}, True),  # the stock plugin has no aliases
        (8, "capacity", {"gpu": 0, "gpu-a100": 0}, True),  # the kubelet has forgotten the plugin
        (0, "allocatable", {"gpu": 7, "gpu-a100": 7}, False),  # a new fault is on its way to the annotation
    ],
)
def test_status_is_stale_once_the_kubelet_has_had_time_and_still_differs(
    api, command, cordons, part, counts, is_stale
):
    served = healthy("a", cordons=dict.fromkeys(UUIDS[:cordons], "fan"))
    served["status"][part] = {f"nvidia.com/{name}": str(count) for name, count in counts.items()}
    api.objects["nodes"] = [with_health(served, seconds_ago=-3600)]
    assert ("stale", "a") not in exceptions(command)
    with_health(served, seconds_ago=60)
    assert exceptions(command) == [("stale", "a")] * is_stale
    assert ("0 reporting" in command(*STATUS)[1]) == is_stale


def test_status_is_stale_where_a_newer_stock_pod_serves_the_same_counts(api, command):
    def plugin(container, seconds_ago):
        made = pod("kube-system", "a", {"name": container})
        made["metadata"]["labels"] = {"app.kubernetes.io/name": "nvidia-device-plugin"}
        made["metadata"]["creationTimestamp"] = ago(seconds_ago)
        return made

    api.objects["nodes"] = [with_health(served_node("a", {}, "8xa100"), seconds_ago=60)]
    stock = "nvidia-device-plugin-ctr"
    for pods in ([], [plugin("nvdp", 5)], [plugin(stock, 600)], [plugin(stock, 5), plugin("nvdp", 1)]):
        api.objects["pods"] = pods
        assert exceptions(command) == []
    api.objects["pods"] = [plugin(stock, 5)]
    assert exceptions(command) == [("stale", "a")]
    api.forbidden = {"pods"}
    status, output, errors = command(*STATUS)
    assert (status, "1 reporting" in output, "may go unseen" in errors) == (0, True, True)


def test_node_with_two_models_is_no_problem_with_the_switch_off_or_on(api, command):
    api.objects["nodes"] = [served_node("desk", ALIASES, "workstation")]
    output = command(*STATUS)[1]
    assert output.startswith("1 GPU node: 1 reporting, 0 with a problem.")
    assert "offered on desk" in output
    assert command(*STATUS, "--strict")[0] == 0
    assert all("mixedAliases.enabled" in note["message"] for note in json_of(command, *STATUS)["notes"])

    api.objects["nodes"] = [served_node("desk", MIXED_ALIASES, "workstation")]
    assert "nvidia.com/gpu (partial on 1 node)" in command(*STATUS)[1]
    overlapping = MIXED_ALIASES.replace('"gpu-{model}"', '"gpu-{model}", "gpu-{product}"')
    api.objects["nodes"] = [served_node("desk", overlapping, "workstation")]
    assert (exceptions(command), len(json_of(command, *STATUS)["notes"])) == ([], 2)

    mistaken = {"resources": {"aliases": [{"name": "big", "of": "nothing"}]}}
    api.objects["nodes"] = [served_node("desk", mistaken, "workstation")]
    assert exceptions(command) == [("warning", "desk")]


def test_strict_exits_2_if_any_node_has_a_problem_or_there_is_none(api, command):
    assert command(*STATUS, "--strict")[::2] == (2, "error: --strict: no GPU node was found\n")
    api.objects["nodes"] = [healthy("a")]
    assert command(*STATUS, "--strict")[0] == 0
    api.objects["nodes"].append(healthy("b", faults={UUIDS[0]: "XID 79"}))
    status, output, errors = command(*STATUS, "--strict")
    assert (status, "XID 79" in output, "a problem on 1 node" in errors) == (2, True, True)
    assert command(*STATUS)[0] == 0
    assert "add --cluster" in command("status", "--strict")[2]


def test_partial_alias_whose_cards_are_taken_is_healthy_and_in_use(api, command):
    def rtx4090(**facts):
        api.objects["nodes"] = [served_node("desk", MIXED_ALIASES, "workstation", **facts)]
        totals = json_of(command, *STATUS)["summary"]["resources"]["nvidia.com/gpu-rtx4090"]
        used = json_of(command, "usage")["resources"]["nvidia.com/gpu-rtx4090"]
        assert (used["healthy"], used["free"]) == (totals["healthy"], 0)
        return totals["healthy"], totals.get("taken")

    card = catalog.load("workstation").gpus[1].uuid
    assert rtx4090(faults={card: "XID 79"}) == (0, None)
    assert rtx4090(holders=holding("team/job", card)) == (1, 1)
    assert "1 in use by pods that did not ask for it" in command(*STATUS)[1]
