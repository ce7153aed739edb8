import pytest

from nvdp.controller.lease import Election
from nvdp.kube.purpose import Purpose
from tests.support.api_server import FakeApi
from tests.support.virtual_time import VirtualWorkers


@pytest.fixture
def workers():
    return VirtualWorkers()


@pytest.fixture
def replicas(workers):
    api = FakeApi(workers.clock).client(workers).api(Purpose("elect a leader", ""))
    elections = [Election(api, workers, name, "nvdp", "lease", lambda: {"name": "lease"}) for name in "ab"]
    workers.advance(60)
    assert [each.is_leader for each in elections] == [True, False]
    return elections


def test_leader_that_is_cut_off_stops_before_another_takes_over(workers, replicas):
    replicas[0]._job.stop()
    seen = []
    for _ in range(40):
        workers.advance(0.5)
        seen.append(tuple(each.is_leader for each in replicas))
    assert list(dict.fromkeys(seen)) == [(True, False), (False, False), (False, True)]


def test_leader_that_resigns_is_followed_at_once(workers, replicas):
    replicas[0]._job.has_ended.set()
    replicas[0].resign()
    workers.advance(2)
    assert [each.is_leader for each in replicas] == [False, True]
