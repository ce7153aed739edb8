"""The chart gives each switch of the table its variable and its rights."""

import pytest

from nvdp.features.switches import OF_CONTROLLER, OF_DAEMON
from tests.e2e.charts import CONTROLLER, FULL_NAME, MINIMAL_VALUES, rendered
from tests.e2e.rendering.manifests import controller_of, env_of, one, rights_of


def granted(manifests, name):
    rights = rights_of(manifests, name).items()
    return {f"{verb} {resource}" for resource, verbs in rights for verb in verbs.split()}


@pytest.mark.parametrize("switch", OF_DAEMON, ids=lambda switch: switch.flag)
def test_daemon_gets_the_variable_and_the_rights(switch):
    manifests = rendered({}, *MINIMAL_VALUES, f"--set={switch.chart_value}=true")
    (container,) = one(manifests, "DaemonSet", FULL_NAME)["spec"]["template"]["spec"]["containers"]
    is_on = {
        each
        for each in OF_DAEMON
        if "true" in map(env_of(container).get, (each.variable, f"NVDP_{each.variable}"))
    }
    assert is_on == {switch}
    assert granted(manifests, FULL_NAME) - {"watch nodes"} == set(switch.rights) - {"watch nodes"}
    assert granted(manifests, FULL_NAME) >= set(switch.rights)


@pytest.mark.parametrize("switch", OF_CONTROLLER, ids=lambda switch: switch.flag)
def test_controller_gets_the_variable_and_the_rights(switch):
    manifests = rendered({}, f"--set={switch.chart_value}=true")
    (container,) = controller_of(manifests)["containers"]
    assert {each for each in OF_CONTROLLER if env_of(container).get(each.variable) == "true"} == {switch}
    assert granted(manifests, CONTROLLER) >= set(switch.rights)
