"""The supervisor feeds the supervision step its messages, and carries out its actions on real processes."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial

from nvdp.hardware.driver import supervision
from nvdp.hardware.driver.child_process import ChildProcess
from nvdp.hardware.driver.messages import ChildMessage, Fault, Repartitioned
from nvdp.hardware.driver.supervision_state import (
    Action,
    Configure,
    Ended,
    FromChild,
    Input,
    Kill,
    LogEnd,
    NotStarted,
    Send,
    Start,
    Supervision,
)
from nvdp.hardware.use.samples import Sample
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)


class Supervisor:
    """Any thread may call `tell`. The rest is for the one thread that `wake` wakes."""

    def __init__(
        self,
        workers: Workers,
        poll_seconds: float,
        wake: Callable[[], None],
        pass_on: Callable[[Fault | Repartitioned], None] = lambda _: None,
    ) -> None:
        self.state = Supervision(poll_seconds)
        self.processes: dict[int, ChildProcess] = {}  # by the child's number
        self.on_sample: Callable[[Sample], None] = lambda _: None
        self._workers = workers
        self._wake = wake
        self._pass_on = pass_on
        self._inbox: deque[Input] = deque()

    def tell(self, message: Input) -> None:
        self._inbox.append(message)
        self._wake()

    def step(self, wanted: Configure) -> float:
        """Takes the messages that have come, and then `wanted`. Says when it is next due."""
        for _ in range(len(self._inbox)):
            self._feed(self._inbox.popleft())
        return self._feed(wanted)

    def _hear(self, number: int, said: ChildMessage | Sample | Ended) -> None:
        if isinstance(said, Sample):
            self.on_sample(said)  # the supervision has no use for it
        else:
            self.tell(FromChild(number, said))

    def _feed(self, message: Input) -> float:
        self.state, actions, due = supervision.step(self.state, message, self._workers.clock())
        failures = [failure for action in actions if (failure := self._carry_out(action))]
        match message:
            case FromChild(number, Ended(is_gone=True)):
                self.processes.pop(number).close()
        return self._feed(failures[0]) if failures else due

    def _carry_out(self, action: Action) -> FromChild | None:
        """Gives the message that says so, if a child cannot be started."""
        match action:
            case Start(number, poll):
                try:
                    process = ChildProcess(self._workers, partial(self._hear, number))
                except OSError as error:
                    return FromChild(number, NotStarted(error))
                self.processes[number] = process
                process.send(poll)
                log.debug(
                    "started the NVML process %d, which skips %s", process.pid, poll.skipped or "no GPU"
                )
            case Send(number, request):
                self.processes[number].send(request)
            case Kill(number):
                self.processes[number].kill()
            case LogEnd(number, cause):
                pid = self.processes[number].pid
                log.warning("the NVML process %d has ended (%s); starting another", pid, cause)
            case _:
                self._pass_on(action)
        return None
