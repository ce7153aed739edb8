import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.configs import named, shared
from tests.support.gpu_node import uuid
from tests.support.served import free_address
from tests.support.waiting import eventually


@pytest.fixture
def series(served):
    def read(name, *labels):
        families = text_string_to_metric_families(served.get("/metrics")[1])
        samples = (
            sample for family in families for sample in family.samples if sample.name == f"nvdp_{name}"
        )
        return {
            " ".join(s.labels[key].removeprefix("nvidia.com/") for key in labels): s.value for s in samples
        }

    served.start(named(ada="*4090") | shared(gpu=3), metrics_address=free_address()).expect(gpu=3, ada=1)
    return read


def test_holders_show_and_disappear(served, series):
    served.admit("a")
    served.admit('b"\\')
    eventually(lambda: series("resource_allocated", "resource", "namespace"), {"gpu default": 2})
    assert series("gpu_holder", "UUID", "pod", "container") == {
        f"{uuid(0)} a main": 1,
        f'{uuid(0)} b"\\ main': 1,
    }
    assert series("grpc_calls_total", "resource", "method", "code")["gpu Allocate OK"] == 2
    assert series("grpc_call_duration_seconds_count", "resource", "method")["gpu Allocate"] == 2
    served.kubelet.end("a")
    served.kubelet.end('b"\\')
    eventually(lambda: series("gpu_holder") | series("resource_allocated"), {})


def test_fault_shows_with_its_reason(gpus, series):
    gpus.xid(0, 13)
    gpus.xid(0, 79)
    eventually(lambda: series("resource_healthy", "resource"), {"gpu": 0, "ada": 1})
    assert series("resource_capacity", "resource") == {"gpu": 3, "ada": 1}
    assert series("gpu_healthy", "UUID", "reason") == {f"{uuid(0)} XID 79": 0, f"{uuid(1)} ": 1}
    assert series("gpu_xid_errors_total", "xid") == {"13": 1, "79": 1}


def test_reloads_waits_and_retired_names_show(served, series):
    served.admit("a", "ada")
    served.configure(named(ampere="*3090", lovelace="*4090"))
    eventually(lambda: series("gpu_waiting", "resource"), {"ampere": 0, "lovelace": 1})
    eventually(lambda: series("resource_registered", "resource"), {"ampere": 1, "lovelace": 1, "ada": 1})
    served.configure("oops: [")
    eventually(lambda: series("config_stale"), {"": 1})
    assert series("config_reloads_total", "result") == {"applied": 1, "rejected": 1}
    assert list(series("config_info", "hash")) == [served.status()["config"]["hash"]]


def test_failed_checks_show_with_their_codes(served, gpus, series):
    gpus.gpus[1].remap_failed = 1
    for gpu, driver in enumerate(("nvidia", "nvidia", None)):
        gpus.put_on_bus(gpu, driver)
    gpus.restore(2)  # the kernel's list changes, so the bus is read again
    eventually(
        lambda: series("gpu_check_failed", "check", "UUID", "pci"),
        {f"rowRemapFailure {uuid(1)} 0000:a1:00.0": 1, "missingGpu  0000:a2:00.0": 1},
    )
    assert series("warning", "code") == {"RowRemapFailed": 1, "GpuMissing": 1}
    served.expect(gpu=3)
