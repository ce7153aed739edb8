"""This stands in for ChildProcess in virtual time. It answers as the real child does on the stand-in driver.

The tests that run on both hold it to the real one. It knows nothing of MIG, so no change of layout succeeds.
"""

from itertools import count

from nvdp.hardware.driver.messages import (
    Answer,
    Asking,
    Description,
    Events,
    Fault,
    GpuState,
    ListChanged,
    NoDriver,
    Poll,
    PollReport,
    Position,
    Repartitioned,
    Unchanged,
)
from nvdp.hardware.driver.supervision_state import Ended
from nvdp.support.workers import NEVER
from tests.support.gpu_node import CRASHES, HANGS, uuid

_TICK_SECONDS = 0.05
_START_SECONDS = 0.2
_PATIENCE_SECONDS = 0.25
_PIDS = count(100)


class _Crash(Exception):
    pass


class SimulatedChild:
    """Each request is a generator, which yields for as long as the real child's thread would wait."""

    def __init__(self, gpus, workers, deliver, *, sticks_in_kernel):
        self.pid = next(_PIDS)
        self._node = gpus.state
        self._clock = workers.clock
        self._deliver = deliver
        self._sticks_in_kernel = sticks_in_kernel
        self._requests = []
        self._latest = None
        self._listed = None
        self._in_call = set()
        self._was_lost = set()
        self._listening = set()
        self._events_read = gpus.state.event_count
        self._report = None
        self._is_killed = False
        self._job = workers.essential_job("simulated child", self._step)

    def send(self, request):
        self._latest = self._poll(request) if isinstance(request, Poll) else self._repartition(request)
        self._requests.append(self._latest)
        self._job.wake()

    def kill(self):
        self._is_killed = True
        self._job.wake()

    def close(self):
        self._job.stop()

    def _step(self, now):
        if self._is_killed:
            is_stuck = self._sticks_in_kernel and any(map(self._hangs, self._in_call))
            return now + 1 if is_stuck else self._end(Ended("SIGKILL"))
        events = [self._node.events[n % 256] for n in range(self._events_read, self._node.event_count)]
        self._events_read = self._node.event_count
        if heard := [Fault(uuid(each.gpu), each.xid, None) for each in events if each.gpu in self._listening]:
            self._deliver(Events(tuple(heard)))
        for request in list(self._requests):
            try:
                message = next(request, None)
                while message and request is self._latest:
                    self._deliver(message)
                    message = next(request, None)
            except _Crash:
                return self._end(Ended("SIGABRT", is_crash=True))
            if message or request.gi_frame is None:  # it has been given up on, or has replied
                self._requests.remove(request)
        return now + _TICK_SECONDS

    def _end(self, ended):
        self._deliver(ended)
        return NEVER

    def _hangs(self, gpu):
        return self._node.hung or self._node.gpus[gpu].lost == HANGS

    def _wait(self, seconds):
        end = self._clock() + seconds
        while self._clock() < end:
            yield

    def _call(self, gpu):
        self._in_call.add(gpu)
        while self._hangs(gpu):
            yield
        self._in_call.remove(gpu)
        card = self._node.gpus[gpu]
        if card.lost == CRASHES:
            raise _Crash
        if card.lost or card.removed:
            self._was_lost.add(gpu)

    def _poll(self, poll):
        node = self._node
        if self._listed is None:
            yield from self._wait(_START_SECONDS + node.init_ms / 1000)
            if node.init_error:
                yield NoDriver("cannot reach the NVIDIA driver", library_missing=False)
                return
            self._listed = [gpu for gpu in range(node.count) if not node.gpus[gpu].removed]
            for gpu in self._listed:
                if node.gpus[gpu].spoils_init:
                    yield from self._call(gpu)
        if node.init_error:
            yield ListChanged()
            return
        answers = []
        for gpu in self._listed:
            answers.append((yield from self._ask(gpu, poll)))
        report = PollReport("570.124.06", 12080, tuple(answers))
        is_repeat = report == self._report
        self._report = report
        yield Unchanged() if is_repeat else report

    def _ask(self, gpu, poll):
        if self._position(gpu) in poll.skipped:
            return Answer()
        if gpu in self._in_call:
            yield from self._wait(_PATIENCE_SECONDS)
            if gpu in self._in_call:
                return Answer()
        yield Asking(self._position(gpu))
        yield from self._call(gpu)
        if gpu in self._was_lost:
            return Answer(error="GPU is lost")
        if uuid(gpu) not in poll.about_to_reset:
            self._listening.add(gpu)
        card = self._node.gpus[gpu]
        levels = {uuid(other): 40 for other in range(gpu)}
        described = Description(uuid(gpu), card.name.decode(), None, card.minor, 1, (), (), (), 0, levels, ())
        processes = {uuid(gpu): tuple(range(card.pid, card.pid + card.busy))}
        return Answer(GpuState(described, None, None, None, None, True, processes))

    def _repartition(self, request):
        (gpu,) = (gpu for gpu in self._listed if uuid(gpu) == request.uuid)
        yield Asking(self._position(gpu))
        yield from self._call(gpu)
        yield Repartitioned("refused", "it has no MIG")

    def _position(self, gpu):
        return Position(self._listed.index(gpu), len(self._listed))
