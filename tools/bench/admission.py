"""This module times GetPreferredAllocation and Allocate, during which the kubelet admits no other pod.

Their floor is two empty calls. Each request is new and in random order, as the kubelet's are, so a plugin
gains nothing by remembering answers.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

from nvdp.kubelet import checkpoint, transport
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.support.sockets import is_listening
from tests.e2e.rig import CHECKPOINT, SOCKETS, Pod, kubectl
from tests.support.gpu_node import T4, uuid
from tools.bench.gauges import EVERY_SWITCH, NVDP, replicated, serving
from tools.bench.rows import row

_ROUND_SECONDS = 1.5
_BATCH = 20  # empty calls and admissions take turns, so that both meet the same machine


class Case(NamedTuple):
    name: str
    gpus: int
    replicas: int
    size: int
    most_empty_calls: float
    most_of_peer: float


CASES = (
    Case("4 of 8 GPUs", gpus=8, replicas=1, size=4, most_empty_calls=2.0, most_of_peer=1.0),
    Case("4 of 16 GPUs", gpus=16, replicas=1, size=4, most_empty_calls=2.2, most_of_peer=0.002),
    Case("8 of 800 replicas", gpus=8, replicas=100, size=8, most_empty_calls=2.9, most_of_peer=0.5),
    Case("100 of 8,000 replicas", gpus=8, replicas=1000, size=100, most_empty_calls=8.5, most_of_peer=0.02),
)


class Round(NamedTuple):
    admission_ms: float
    empty_call_ms: float

    @property
    def empty_calls(self):
        return self.admission_ms / self.empty_call_ms


class _Client:
    """Sends and takes bytes, so that the client's own work is not timed."""

    def __init__(self, channel):
        service = api.DESCRIPTOR.services_by_name["DevicePlugin"].full_name
        self.empty = channel.unary_unary(f"/{service}/GetDevicePluginOptions")
        self.prefer = channel.unary_unary(f"/{service}/GetPreferredAllocation")
        self.allocate = channel.unary_unary(f"/{service}/Allocate")

    def empty_call_ms(self):
        began = time.perf_counter()
        self.empty(b"")
        return (time.perf_counter() - began) * 1e3

    def admission_ms(self, request, size):
        began = time.perf_counter()
        chosen = self.prefer(request)
        self.allocate(chosen)  # the answer has the wire form of an AllocateRequest
        elapsed = time.perf_counter() - began
        assert len(set(api.AllocateRequest.FromString(chosen).container_requests[0].devices_ids)) == size
        return elapsed * 1e3


@contextmanager
def client_of_plugin():
    (socket,) = (
        path for path in SOCKETS.glob("*.sock") if path.name != "kubelet.sock" and is_listening(path)
    )
    with transport.dial(socket) as channel:
        client = _Client(channel)
        client.empty(b"")  # connects
        yield client


def device_ids_of(gpus, replicas):
    suffixes = [f"::{replica}" for replica in range(replicas)] if replicas > 1 else [""]
    return [uuid(gpu) + suffix for gpu in range(gpus) for suffix in suffixes]


def request_for(device_ids, size, taken):
    free = random.sample(device_ids, len(device_ids) - taken)
    container = {"available_deviceIDs": free, "allocation_size": size}
    return api.PreferredAllocationRequest(container_requests=[container]).SerializeToString()


def _round(node, command, case):
    device_ids = device_ids_of(case.gpus, case.replicas)
    most_taken = min(case.size, len(device_ids) // 8)
    admissions = []
    empty_calls = []
    with (
        serving(node, command, replicated(case.replicas), {"gpu": len(device_ids)}),
        client_of_plugin() as client,
    ):
        deadline = time.monotonic() + _ROUND_SECONDS
        while time.monotonic() < deadline or not admissions:
            # The first has every device free, since a slow peer may have time for no other.
            requests = [request_for(device_ids, case.size, turn % (most_taken + 1)) for turn in range(_BATCH)]
            empty_calls += [client.empty_call_ms() for _ in requests]
            for request in requests:
                admissions.append(client.admission_ms(request, case.size))
                if time.monotonic() > deadline:
                    break
    return Round(median(admissions), median(empty_calls))


def admission(bench):
    for case in CASES:
        bench.node.plug(*[T4] * case.gpus)
        own = []
        peers = []
        for _ in range(bench.rounds):
            own.append(_round(bench.node, EVERY_SWITCH, case))
            if bench.peer:
                peers.append(_round(bench.node, bench.peer, case))
        own.sort(key=lambda times: times.empty_calls)
        usual = own[len(own) // 2]
        yield row(f"Admission, {case.name}, against an empty call (ms)", *usual, case.most_empty_calls)
        if peers:
            peer_ms = median(times.admission_ms for times in peers)
            yield row("The same, against the peer (ms)", usual.admission_ms, peer_ms, case.most_of_peer)
            peer_calls = median(times.empty_calls for times in peers)
            yield row("The same, each in its own empty calls", usual.empty_calls, peer_calls)


def _held_devices():
    return {claim.device_id for claim in checkpoint.read(CHECKPOINT).claims}


def _longest_wait_ms(node, pods):
    """Small admissions run without a pause while edits and faults make new plans and new device lists."""

    def change():
        for step in range(3):
            plugin.configure(replicated(1001 + step))
            time.sleep(0.7)
            node.xid(step, 79)
            time.sleep(0.7)

    node.plug(*[T4] * 8)
    times = []
    with serving(node, NVDP, replicated(1000), {"gpu": 8000}) as plugin:
        for pod in [Pod(f"holder-{number}", {"gpu": 100}) for number in range(pods)]:
            pod.running()
        # Of the last GPU, which stays healthy. A held one would make nvdp ask PodResources.
        device_ids = sorted(set(device_ids_of(8, 1000)[-1000:]) - _held_devices())[:20]
        with client_of_plugin() as client, ThreadPoolExecutor(1) as pool:
            changing = pool.submit(change)
            while not changing.done():
                times.append(client.admission_ms(request_for(device_ids, 1, 0), 1))
            changing.result()
        assert plugin.status()["resources"]["nvidia.com/gpu"]["healthy"] == 5 * 1003
        kubectl("delete", "pods", "--all")
    return max(times) - median(times)


def waits(bench):
    for pods, held in ((0, "none"), (10, "1,000")):
        longest = median(_longest_wait_ms(bench.node, pods) for _ in range(bench.rounds))
        work = f"Longest wait behind a reconcile, 8,000 devices, {held} held (ms)"
        yield row(work, longest, most=20, is_ratio=False)
