import json

import msgspec
import pytest

from nvdp.cli.commands.fleet import top as top_command
from nvdp.cli.render import top_tables
from nvdp.fleet.top.node_use import VERSION, ContainerUse, DeviceUse, NodeUse
from nvdp.fleet.top.top import top
from tests.support.api_server import node

GIB = 1 << 30
HOUR = 3600


def using(pod, gpu=0, gib=1, work=0.0, idle=0, namespace="default", **fields):
    known = {"held_cards": 1, "memory_share_bytes": 40 * GIB, "container": "main"} | fields
    figures = {"memory_used_bytes": gib and gib * GIB, "utilization_ratio": work, "idle_seconds": idle}
    return ContainerUse(namespace, pod, device=f"GPU-{gpu}", **known, **figures)


def measured(*containers, name="node-1"):
    devices = {f"GPU-{n}": DeviceUse(f"GPU-{n}", str(n), "a100") for n in range(8)}
    return NodeUse(VERSION, name, devices=devices, containers=containers)


def drawn(*nodes, **options):
    return "\n\n".join(top_tables.sections(top(nodes, **options)))


def test_table_has_a_row_for_each_container_and_explains_its_marks():
    assert drawn(
        measured(
            *(using("trainer", gpu, 30, 0.9 + gpu / 50) for gpu in range(4)),
            using("notebook", 4, idle=67 * HOUR + 5),
            using("greedy", 5, 11, 0.2, memory_share_bytes=4 * GIB, over_share=True),
            using("stowaway", 5, idle=95, held_cards=0, memory_share_bytes=None, unclaimed=True),
            using("client", 6, work=None, idle=None, unknown="UseUnderMps"),
        )
    ) == (
        "NAMESPACE   POD        CONTAINER   NODE     MODEL   GPU   MEMORY      WORK   IDLE\n"
        "default     client     main        node-1   a100    6     1/40Gi      ?      ?\n"
        "default     greedy     main        node-1   a100    5     11/4Gi!     20%    -\n"
        "default     notebook   main        node-1   a100    4     1/40Gi      0%     2d19h\n"
        "default     stowaway   main        node-1   a100    5*    1Gi         0%     1m35s\n"
        "default     trainer    main        node-1   a100    0-3   120/160Gi   93%    -\n"
        "\n"
        "! It uses more memory than its share.\n"
        "* It is on a GPU that it was not given.\n"
        "? Not known of client: under MPS the driver books every client's work to the server."
    )


def test_long_names_fit_100_columns_and_the_pods_stays_whole():
    pod = "llama-finetune-7d9f8b6c5d-x7k2p"
    use = using(pod, namespace="research", container="pytorch-distributed-worker")
    pair = [using("pair", container=name) for name in ("first", "second")]
    text = drawn(measured(use, *pair, name="gke-production-a100-pool-1a2b3c4d-q8zt"))
    assert max(map(len, text.splitlines())) <= 100
    assert f" {pod} " in text
    assert "-q8zt " in text
    assert " pair/second " in text


def test_idle_list_has_only_holders_that_are_known_idle_on_every_card():
    use = measured(
        *(using("two-cards", gpu, idle=idle) for gpu, idle in ((0, 3 * HOUR), (1, 9 * HOUR))),
        using("replica", 2, idle=40 * HOUR, held_cards=0.25, namespace="web"),
        using("lately", 3, idle=HOUR),
        *(using("half-busy", gpu, idle=idle) for gpu, idle in ((4, 9 * HOUR), (5, 0))),
        *(using("half-seen", gpu, idle=idle) for gpu, idle in ((6, 9 * HOUR), (7, None))),
        using("stowaway", 0, idle=9 * HOUR, held_cards=0, unclaimed=True),
    )
    idle = top([use], idle_seconds=2 * HOUR)
    assert [row.pod for row in idle.containers] == ["replica", "two-cards"]
    assert (list(idle.idle_card_hours.items()), idle.unmeasured_holders) == ([("web", 10), ("default", 6)], 1)


def test_text_from_a_daemon_cannot_steer_the_terminal():
    assert "\033" not in drawn(measured(using("a\033[2J", unknown="\033[2J")))


@pytest.fixture
def fleet(api):
    """Gives a function that adds a GPU node, whose daemon gives that page."""

    def add(name, page, *, has_pod=True, ready="True"):
        item = node(name, {"pool": name}, gpu=8)
        item["status"]["conditions"] = [{"type": "Ready", "status": ready}]
        api.store("nodes", item)
        labels = {"app.kubernetes.io/name": "nvidia-device-plugin"}
        container = {"name": "nvdp", "ports": [{"name": "metrics", "containerPort": 9835}]}
        metadata = {"namespace": "gpu", "name": f"nvdp-{name}", "labels": labels}
        if has_pod:
            api.store("pods", {"metadata": metadata, "spec": {"nodeName": name, "containers": [container]}})
        api.pages[f"gpu/nvdp-{name}:9835"] = msgspec.json.encode(page) if isinstance(page, NodeUse) else page

    return add


def test_cluster_is_read_without_a_write_and_each_silent_node_is_named(api, fleet, command):
    fleet("one", measured(using("a"), using("b", namespace="web")))
    fleet("two", measured(using("c", namespace="web")))
    fleet("down", measured(using("stale")), ready="Unknown")
    fleet("bare", None, has_pod=False)
    fleet("walled", None)
    fleet("garbled", b"<html>")
    fleet("off", NodeUse(VERSION, is_off=True))
    status, output, _ = command("top", "--cluster", "-n", "web", "-o", "json")
    document = json.loads(output)
    assert [(row["node"], row["pod"]) for row in document["containers"]] == [("one", "b"), ("two", "c")]
    why = {entry["node"]: entry["message"] for entry in document["unanswered"]}
    assert (status, list(why), api.writes()) == (0, ["bare", "down", "garbled", "off", "walled"], [])
    assert "port 9835" in why["walled"]
    assert "No answer from down: the node is not ready." in command("top", "--cluster")[1]
    assert "No answer" not in command("top", "--cluster", "-l", "pool=two")[1]


def test_fleet_in_which_nobody_answers_is_an_error_and_so_is_a_missing_right(api, fleet, command):
    fleet("walled", None)
    status, output, errors = command("top", "--cluster", "--idle", "2h")
    assert (status, output, "walled" in errors) == (1, "", True)
    api.fail(403, only="get pods/proxy")
    assert "not allowed to get pods/proxy in the namespace gpu" in command("top", "--cluster")[2]


def test_watch_prints_a_document_each_time_and_outlasts_a_failure(api, fleet, command, monkeypatch):
    fleet("one", measured(using("a")))
    pages = [None, measured(using("b"))]

    def sleep(_):
        if not pages:
            raise KeyboardInterrupt
        fleet("one", pages.pop(0))

    monkeypatch.setattr(top_command, "time", type("Time", (), {"sleep": sleep}))
    _, output, errors = command("top", "--cluster", "--watch", "-o", "json")
    assert [json.loads(line)["containers"][0]["pod"] for line in output.splitlines()] == ["a", "b"]
    assert errors.startswith("warning: no node has answered")


@pytest.mark.parametrize(
    ("text", "is_listed"), [("1h30m", True), ("1.6h", False), ("5400s", True), ("1d", False)]
)
def test_idle_takes_a_time_in_any_units(fleet, command, text, is_listed):
    fleet("one", measured(using("notebook", idle=5400)))
    assert ("notebook" in command("top", "--cluster", "--idle", text)[1]) is is_listed


@pytest.mark.parametrize("text", ["2", "2 hours", "-1h", "h"])
def test_time_without_a_unit_is_refused(command, text):
    status, _, errors = command("top", f"--idle={text}")
    assert (status, "such as 30m" in errors) == (2, True)
