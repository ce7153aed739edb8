import json

import pytest

from nvdp.fleet.published import ANNOTATION
from nvdp.hardware import catalog
from nvdp.model import Claim
from nvdp.planning.facts import Holders
from nvdp.reporting.view import ConfigStatus
from tests.fleet.fleets import ALIASES, BY_MODEL, json_of, served_node, stock_node
from tests.support.api_server import node

STATUS = ("status", "--cluster")
UUIDS = [gpu.uuid for gpu in catalog.load("8xa100").gpus]


def healthy(name, **others):
    return served_node(name, ALIASES, "8xa100", **others)


def edited(served, **fields):
    annotations = served["metadata"]["annotations"]
    annotations[ANNOTATION] = json.dumps(json.loads(annotations[ANNOTATION]) | fields)
    return served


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
