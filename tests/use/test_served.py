"""The whole daemon with its real child, on the stand-in library."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.gpu_node import CRASHES, HANGS, uuid
from tests.support.nvml_use import POWER_BRAKE
from tests.support.served import free_address
from tests.support.waiting import eventually


def series(served, name, label="UUID"):
    families = text_string_to_metric_families(served.get("/metrics")[1])
    samples = (sample for family in families for sample in family.samples if sample.name == f"nvdp_{name}")
    return {sample.labels[label]: sample.value for sample in samples if sample.value}


def start(served):
    return served.start({}, metrics_address=free_address(), sample_seconds=0.05).expect(gpu=2)


def test_sample_reaches_the_metrics_and_top_and_what_is_unknown_has_no_series(served, gpus, command):
    gpus.gpus[1].use.run(1, 2048, 70)
    gpus.gpus[1].use.clock_events = POWER_BRAKE
    start(served).admit("a")
    eventually(lambda: series(served, "container_gpu_held_cards", "pod"), {"a": 1})
    eventually(lambda: series(served, "gpu_utilization_ratio"), {uuid(1): 0.7})
    assert series(served, "gpu_memory_used_bytes") == {uuid(1): 2048 << 20}
    assert series(served, "gpu_throttled", "cause") == {"powerBrake": 1}
    assert series(served, "gpu_cards", "model") == {"rtx3090": 1, "rtx4090": 1}
    assert "nvdp_gpu_power_watts{" not in served.get("/metrics")[1]
    document = json.loads(command("top", "--state-dir", served.state, "-o", "json")[1])
    assert [(row["pod"], row["heldCards"]) for row in document["containers"]] == [("a", 1)]
    assert json.loads(served.get("/use")[1])["devices"][uuid(1)]["utilizationRatio"] == 0.7
    assert "2/24Gi   70%" in command("top", "--state-dir", served.state)[1]


def test_sample_that_hangs_or_crashes_costs_no_gpu_and_hides_no_fault(served, gpus, caplog):
    gpus.gpus[0].use.sickness = HANGS
    start(served)
    gpus.xid(1, 79)
    served.expect(gpu=1)
    assert served.admit("a")
    gpus.gpus[0].use.sickness = CRASHES
    eventually(lambda: "SIGABRT" in caplog.text)
    gpus.gpus[0].use.sickness = 0
    gpus.gpus[0].use.run(1, 1, 10)
    eventually(lambda: series(served, "gpu_utilization_ratio"), {uuid(0): 0.1})
    served.expect(gpu=1)


def test_top_says_so_when_sampling_is_off(served, command):
    served.start({}, sample_seconds=0).expect(gpu=2)
    status, _, errors = command("top", "--state-dir", served.state)
    assert (status, "--sample-seconds" in errors) == (1, True)


def test_reset_that_the_driver_asks_for_is_a_metric(served, gpus):
    start(served)
    gpus.gpus[1].recovery_action = 1
    eventually(lambda: series(served, "gpu_reset_required"), {uuid(1): 1})
