"""The switches, against the programs. tests/e2e/rendering/test_switches.py holds the chart to it."""

from pkgutil import resolve_name

import pytest

from nvdp.config.settings import Flags
from nvdp.features.feature import Host, Responder
from nvdp.features.fence.state import Serving
from nvdp.features.remote import remote_requests
from nvdp.features.switches import FENCE, OF_CONTROLLER, OF_DAEMON
from nvdp.model import Plan, Resource, Tokens
from nvdp.reporting.view import ConfigStatus, View
from tests.features.views import GPU
from tests.support.virtual_time import VirtualWorkers


def flag_of(switch):
    return switch.flag


@pytest.mark.parametrize("switch", OF_DAEMON, ids=flag_of)
def test_feature_uses_exactly_the_rights_of_its_row(node_api, switch):
    workers = VirtualWorkers()
    feature = resolve_name(switch.feature)(Host(node_api.own_node(workers), workers, "boot", Flags(), 15))
    feature.take_commands(Responder(repr, repr))
    request = {remote_requests.REQUEST_PREFIX + "1": remote_requests.encode(b"{}", 0)}
    node_api.patch_node({"metadata": {"annotations": request}})
    if switch is FENCE:
        resources = {GPU: Resource(GPU, tokens=Tokens(1, 1))}
        feature.fence.follow(Serving(Plan(resources=resources), resources, frozenset(resources), (), "run"))
        feature.fence.may_withdraw(frozenset(resources))
    for problems in [("oops",), (), ("oops",)]:
        feature.follow(View(Plan(), ConfigStatus(problems=problems)))
        workers.advance(5)
    watched = [watcher.request.plural for watcher in node_api.watchers]
    used = {request.right for request in node_api.requests} | {f"watch {plural}" for plural in watched}
    assert used | {{"nodes": "get nodes", "pods": "list pods"}[plural] for plural in watched} == set(
        switch.rights
    )


@pytest.mark.parametrize("switch", OF_DAEMON, ids=flag_of)
def test_switch_names_the_flag_that_it_needs(command, switch):
    status, _, errors = command("serve", switch.flag)
    assert (status, f"{switch.flag} needs --node-name" in errors) == (2, True)


@pytest.mark.parametrize("switch", OF_CONTROLLER, ids=flag_of)
@pytest.mark.parametrize("as_variable", [False, True], ids=["flag", "variable"])
def test_daemon_sends_the_controllers_switch_to_the_controller(command, monkeypatch, switch, as_variable):
    monkeypatch.setenv(switch.variable, str(as_variable))
    status, _, errors = command("serve", *[] if as_variable else [switch.flag])
    assert (status, f"{switch.chart_value}=true, or run `nvdp controller {switch.flag}`" in errors) == (
        2,
        True,
    )
    assert switch.flag in command("controller", "--help")[1]
