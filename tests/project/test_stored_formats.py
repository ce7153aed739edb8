"""Files as the releases wrote them: 0.1.0's in `v1`, each later one's in a folder there. Never edit one."""

import json

import msgspec
import pytest
import yaml

from nvdp.config import reader
from nvdp.daemon import control_socket
from nvdp.daemon.config.config_store import SavedConfig
from nvdp.daemon.cordons import SavedCordons
from nvdp.daemon.health_tracker import SavedHealth
from nvdp.daemon.history_files import SavedHolders, SavedServing
from nvdp.features.remote import remote_requests
from nvdp.hardware import catalog
from nvdp.hardware.driver.inventory import KnownGpus
from nvdp.kube import published
from nvdp.mps import shared_files as mps_files
from nvdp.planning.faults import health
from nvdp.support import stored
from nvdp.support.errors import InputError
from nvdp.support.state_file import StateFile
from tests import PROJECT
from tests.controller.webhook.cluster import Cluster, model_of, new_pod
from tests.support.configs import offered, plan_of

V1 = PROJECT / "tests/fixtures/v1"
READERS = {
    "capture": lambda path: catalog.load(str(path)),
    "config": lambda path: StateFile(path, SavedConfig).load(),
    "health": lambda path: StateFile(path, SavedHealth).load(),
    "served": lambda path: StateFile(path, SavedServing).load(),
    "holders": lambda path: StateFile(path, SavedHolders).load(),
    "cordons": lambda path: StateFile(path, SavedCordons).load(),
    "orders": lambda path: mps_files.Orders(mps_files.read_orders(path.parent)),
    "report": lambda path: mps_files.last_report(path.parent),
    "gpus": lambda path: StateFile(path, KnownGpus).load(),
}
SAMPLES = [path for path in sorted(V1.rglob("*.json")) if path.stem in READERS]


def opened(name):
    return READERS[name](V1 / f"{name}.json")


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: str(path.relative_to(V1)))
def test_version_1_opens_whole(path):
    again, sample = json.loads(stored.encode(READERS[path.stem](path), 1)), json.loads(path.read_text())
    assert {*again.pop("names", ())} == {*sample.pop("names", ())}  # a set is written in any order
    assert contains(again, sample)


def test_status_of_the_last_release_opens_whole():
    text = (V1 / "0.2.0/node-status.json").read_text()
    assert contains(json.loads(published.encode(published.decode(text))), json.loads(text))


def test_request_of_the_last_releases_command_is_understood():
    text = (V1 / "0.2.0/request.json").read_text()
    annotations = {f"{remote_requests.REQUEST_PREFIX}a": text}
    (request,) = remote_requests.step({}, annotations, 0, json.loads(text)["sentAt"]).new
    asked = msgspec.json.decode(request.line, type=control_socket.Request)
    assert asked == control_socket.Cordon("1", "its fan rattles")


def test_answer_of_the_last_releases_daemon_is_understood():
    text = (V1 / "0.2.0/answer.json").read_bytes()
    reply = control_socket.ask_for(control_socket.CordonReply, lambda _: text, control_socket.Cordon("1", ""))
    assert list(reply.gpus.values()) == ["GPU 1 (Tesla T4)"]


def test_quota_of_the_last_release_still_assigns_and_is_closed():
    cluster = Cluster()
    cluster.node("small", "t4=4")
    cluster.node("large", "a100=4 h100=4")
    cluster.store("resourcequotas", yaml.safe_load((V1 / "0.2.0/quota.yaml").read_text()))
    assert [model_of(cluster.create(new_pod())) for _ in range(2)] == ["a100", "t4"]
    assert "env" in cluster.dry(new_pod({"cpu": 1}))["spec"]["containers"][0]


def test_version_1_still_means_the_same():
    saved, faults = opened("config"), health.faults(opened("health").records)
    assert reader.read(saved.source.choices(), saved.key, {}).flags.mig_strategy == "mixed"
    result = plan_of(saved.source.files[""], opened("capture"), faults=faults)
    assert offered(result) == {"gpu": 2, "mig-3g.20gb": 1}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "this nvdp reads version 1"),
        ({"gpus": [{"uuid": 7}]}, r"Expected `str`, got `int` - at `\$.gpus\[0\].uuid`"),
    ],
)
def test_capture_that_cannot_be_read_says_why(tmp_path, change, words):
    (tmp_path / "node.json").write_text(json.dumps(json.loads((V1 / "capture.json").read_text()) | change))
    with pytest.raises(InputError, match=words):
        catalog.load(str(tmp_path / "node.json"))
