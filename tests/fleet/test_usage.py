import json
import sys

import pytest

from nvdp.fleet.usage import pod_requests, quantity
from tests.support.api_server import asking, node, pod, quota


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        ([], 3),
        ([asking(t4=5), asking(t4=4)], 5),
        ([asking("Always", t4=1)], 4),
        ([asking("Always", t4=2), asking(t4=4)], 6),
        ([asking(t4=4), asking("Always", t4=2)], 5),
    ],
)
def test_pod_counts_as_the_scheduler_counts_it(init, expected):
    assert pod_requests(pod("a", "n", asking(t4=1), asking(t4=2), init=init)) == {"nvidia.com/t4": expected}


def test_quantities_have_suffixes():
    assert list(map(quantity, ["8", "1k", "2Ki", "1e3", 4, "3000m"])) == [8, 1000, 2048, 1000, 4, 3]


@pytest.fixture
def cluster(api):
    cordoned = node("c", t4=2) | {"spec": {"unschedulable": True}}
    api.objects["nodes"] = [node("a", a100=4, hostdev=9), node("b", sick=1, t4=6), cordoned]
    api.objects["pods"] = [
        pod("team-a", "a", asking(a100=1)),
        pod("team-a", "a", asking(a100=2), phase="Succeeded"),
        pod("team-a", None, asking(t4=7), phase="Pending"),
        *[pod("other", "b", asking())] * 1100,
        pod("team-b", "b", asking(t4=2)),
    ]
    api.objects["resourcequotas"] = [quota("team-a", a100=9), quota("team-a", a100=4)]
    return api


def test_tables_show_models_then_namespaces_and_mark_what_nothing_limits(cluster, command):
    assert command("usage") == (
        0,
        """\
RESOURCE          NODES   CAPACITY   HEALTHY   REQUESTED   FREE   PENDING
nvidia.com/a100   1       4          4         1           3      0
nvidia.com/t4     2       8          7         2           3      7

NAMESPACE   RESOURCE          QUOTA       USED   LEFT
team-a      nvidia.com/a100   4           1      3
team-a      nvidia.com/t4     unlimited   7      unlimited
team-b      nvidia.com/a100   unlimited   0      unlimited
team-b      nvidia.com/t4     unlimited   2      unlimited
""",
        "",
    )
    assert cluster.requests.count("pods") == 3


def test_one_namespace_as_json_with_progress_on_a_terminal(cluster, command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, output, progress = command("usage", "-n", "team-b", "-o", "json")
    (rows,) = json.loads(output)["namespaces"].values()
    assert rows["nvidia.com/t4"] == {"quota": None, "used": 2, "left": None}
    assert "reading pods: 1,000" in progress


def test_kubeconfigs_merge_and_their_paths_are_relative_to_each_file(cluster, command, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/token").write_text("secret")
    (tmp_path / "mine/config").write_text("clusters: null\nusers: [{name: u, user: {tokenFile: token}}]")
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/mine/config:{cluster.kubeconfig}")
    cluster.token = "secret"
    assert command("usage")[0] == 0


def test_failures_say_what_to_do(api, command, monkeypatch):
    assert command("usage", "--context=x") == (2, "", 'error: no context "x"; the kubeconfig has test\n')
    assert "give --kubeconfig or set KUBECONFIG" in command("usage", "--kubeconfig=/absent")[2]
    api.token = "another"
    assert command("usage") == (1, "", "error: the API server says: no; log in again\n")
    monkeypatch.delitem(sys.modules, "nvdp.cluster.api")
    monkeypatch.setitem(sys.modules, "lightkube", None)
    assert "needs nvdp's `cluster` extra" in command("usage")[2]
