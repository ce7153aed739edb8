from tests.support.api_server import node
from tests.support.configs import shared, swap_config_map
from tests.support.waiting import eventually, steadily

CONFIGS = {"default": {}, "two": shared(gpu=2), "three": shared(gpu=3)}


def label(api, value):
    api.objects["nodes"] = [node("n", {"nvidia.com/device-plugin.config": value} if value else {})]


def start(process, configs):
    swap_config_map(process.folder / "keys", configs)
    return process.start(None, "--node-name=n", f"--config-file={process.folder}/keys")


def test_label_picks_the_config_through_typos_outages_and_a_new_token(served, api, process):
    label(api, "two")
    start(process, CONFIGS)
    served.expect(gpu=4)
    label(api, "typo")
    eventually(lambda: 'names "typo", which is no key' in process.log())
    assert served.offered() == {"gpu": 4}
    api.issue_token("second")
    api.send_to_watches(None)
    label(api, "three")
    served.expect(gpu=6)

    api.fail(503)
    process.kill()
    served.expect()
    start(process, CONFIGS)
    served.expect(gpu=6)
    label(api, None)
    api.recover()
    served.expect(gpu=2)


def test_first_start_in_an_outage_waits_rather_than_guess(served, api, process):
    label(api, "two")
    api.fail(503)
    start(process, CONFIGS)
    eventually(lambda: "cannot follow the label" in process.log())
    steadily(served.offered, {})
    api.recover()
    served.expect(gpu=4)


def test_single_config_never_asks_the_api_server(served, api, process):
    start(process, {"only": shared(gpu=2)})
    served.expect(gpu=4)
    assert api.requests == []
