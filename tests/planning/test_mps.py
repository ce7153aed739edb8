from dataclasses import replace

import pytest

from nvdp.hardware import catalog
from tests.support.configs import codes_of, offered, plan_of, shared

NODE = catalog.load("workstation")


@pytest.mark.parametrize(("compute", "most"), [((6, 1), 16), ((7, 0), 48), ((8, 9), 48)])
def test_replicas_are_limited_to_the_clients_that_mps_serves(compute, most):
    node = replace(NODE, gpus=(replace(NODE.gpus[0], compute=compute),))
    assert offered(plan_of(shared("mps", gpu=most), node)) == {"gpu": most}
    (error,) = plan_of(shared("mps", gpu=most + 1), node).errors
    assert (error.code, error.facts["most"]) == ("MpsTooManyReplicas", most)


def test_one_replica_starts_no_daemon_and_is_warned_about():
    result = plan_of(shared("mps", gpu=1))
    assert (offered(result), result.mps_daemons, codes_of(result)) == ({"gpu": 2}, {}, ["MpsOneReplica"])
    assert codes_of(plan_of(shared(gpu=1))) == []
