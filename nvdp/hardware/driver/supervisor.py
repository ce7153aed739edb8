"""The supervisor keeps one NVML child polling, so that a GPU which hangs or crashes costs only itself.

The child that polls is the *watcher*. Whenever a new process is needed, a *successor* starts beside it, and
takes over once it has answered a poll, and so is listening for events. That one move serves every case:

- After a hang or a crash, the successor skips the GPU that was being asked.
- While a GPU is skipped, lost or missing, a successor tries it again now and then. Such a probe can hang or
  crash at no cost, since the watcher carries on.
- A new driver, a new list of GPUs or new flags need a new nvmlInit.
- A change of MIG mode needs a child that has never listened to that GPU, and no other child.

A GPU is blamed only if the driver answers about the others. If it answers about none, the driver itself is
hung, and the last report stands. Only `wait` and `close` block.
"""

import logging
import math
import select
import time
from typing import NamedTuple

from nvdp.hardware import host
from nvdp.hardware.driver.child_process import ChildProcess
from nvdp.hardware.driver.messages import (
    IN_USE_ON_HOST,
    Answer,
    Fault,
    ListChanged,
    NoDriver,
    Poll,
    PollReport,
    Position,
    Repartition,
    Repartitioned,
    Reply,
)

log = logging.getLogger(__name__)

HANG_SECONDS = 8.0  # for the calls on one GPU
INIT_SECONDS = 120.0  # nvmlInit brings up each GPU in turn, unless persistence mode is on
CHANGE_SECONDS = 60.0
_SHORTEST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0
_SECOND_CHANCE_SECONDS = 1.0  # for the watcher to show that the whole driver had stalled, and not one GPU
_OVERLAP_SECONDS = 0.1  # for a predecessor to pass on the events that its successor came too late for
_EXIT_SECONDS = 2.0
_MOST_STUCK_IN_INIT = 2
_EVENT_POLL_SECONDS = 0.25
_ECHO_SECONDS = 2.0
_BUSY_STEP_SECONDS = 0.05
_POLL_REPLY_SECONDS = 0.02
_CLOSE_STEP_SECONDS = 0.005


class PollResult(NamedTuple):
    report: PollReport
    asked_at: float
    repartitioned: Repartitioned | None = None  # the end of the change that this is the first poll after


class _Change(NamedTuple):
    request: Repartition
    about_to_reset: tuple[str, ...]
    deadline: float


class EchoFilter:
    """While two children listen, each hears every fault. This lets the first copy through."""

    def __init__(self) -> None:
        self._recent: dict[Fault, list[tuple[float, set[int]]]] = {}  # when, and which children heard it

    def is_new(self, fault: Fault, child: int, now: float) -> bool:
        recent = [(at, hearers) for at, hearers in self._recent.get(fault, ()) if now - at < _ECHO_SECONDS]
        self._recent[fault] = recent
        for _, hearers in recent:
            if child not in hearers:
                hearers.add(child)
                return False
        recent.append((now, {child}))
        return True


class ChildSupervisor:
    def __init__(self, poll_seconds: float) -> None:
        self.result: PollResult | None = None  # a new object after each poll
        self.no_driver: NoDriver | None = None
        self.trouble: str | None = None  # why the last child brought no report, if no GPU is to blame
        self.spawn_error: OSError | None = None
        self.expected_gpus = 0  # while the driver lists fewer, probes look for the others

        self._poll_seconds = poll_seconds
        self._poll: Poll | None = None  # None: no child is wanted
        self._watcher: ChildProcess | None = None
        self._successor: ChildProcess | None = None
        self._retired: dict[ChildProcess, float] = {}  # with the time to kill each
        self._suspects: set[Position] = set()  # they hung or crashed a child since the last report
        self._needs_successor = False
        self._is_watcher_outdated = False  # the driver that it opened has changed or gone
        self._bound_gpus: list[str] = []
        self._probe_count = 0
        self._poll_at = self._launch_at = self._answered_at = self._steady_at = 0.0

        self._change: _Change | None = None
        self._repartitioned: Repartitioned | None = None
        self._faults: list[Fault] = []
        self._echoes = EchoFilter()

    def configure(self, poll: Poll | None) -> None:
        """None ends every child, and starts none until the next call."""
        if poll == self._poll:
            return
        self._poll = poll
        self._answered_at = self._steady_at = time.monotonic()
        self._replace_now()
        if poll is None:
            self._end_change(Repartitioned("busy", "the driver was released"))
            self._retire(self._watcher)

    def poll_now(self) -> None:
        self._poll_at = 0.0

    def repartition(self, request: Repartition, about_to_reset: tuple[str, ...]) -> None:
        """`about_to_reset` has the GPUs whose MIG mode this change or the next ones alter.

        With all of them named, one child can make every change.
        """
        answers = self.result.report.answers if self.result else ()
        if any(answer.state and answer.state.processes.get(request.uuid) for answer in answers):
            self._repartitioned = IN_USE_ON_HOST  # this is retried often, so it must cost no new child
            self.poll_now()
            return
        self._change = _Change(request, about_to_reset, time.monotonic() + CHANGE_SECONDS)
        self._retire(self._successor)
        if not (self._watcher and self._is_suitable(self._watcher)):
            self._replace_now()

    def take_faults(self) -> list[Fault]:
        faults = self._faults
        self._faults = []
        return faults

    def children(self) -> list[ChildProcess]:
        return [*filter(None, (self._watcher, self._successor)), *self._retired]

    @property
    def is_repartitioning(self) -> bool:
        return bool(self._watcher and isinstance(self._watcher.pending, Repartition))

    @property
    def is_stalled(self) -> bool:
        """Whether reports have been missing for longer than one hung GPU explains."""
        silence = time.monotonic() - self._answered_at
        is_expected = self._poll is None or self.no_driver or self.is_repartitioning
        return not is_expected and silence > self._poll_seconds + 2 * HANG_SECONDS

    def step(self) -> None:
        now = time.monotonic()
        self._reap(now)
        if self._watcher:
            self._follow_watcher(self._watcher, now)
        if self._successor:
            self._follow_successor(self._successor, now)
        if self._change and now > self._change.deadline:
            self._give_up_change()
        if self._poll and now >= self._launch_at:
            self.spawn_error = None
            if self._wants_child():
                self._launch(self._poll, now)
        if self._watcher and self._watcher.pending is None:
            self._instruct(self._watcher, now)

    def close(self) -> None:
        """End every child, waiting briefly for those that can be ended."""
        self.configure(None)
        self._reap(time.monotonic())
        while self._has_exiting_child(time.monotonic()):
            time.sleep(_CLOSE_STEP_SECONDS)
            self._reap(time.monotonic())

    def wait(self, waker: int | None = None) -> bool:
        """Until `step` has something to do. Returns True at once when this descriptor is readable."""
        now = time.monotonic()
        if self._watcher and self._watcher.pending and now - self._watcher.asked_at < _POLL_REPLY_SECONDS:
            time.sleep(_POLL_REPLY_SECONDS)  # then one wake-up reads the messages about all GPUs
        readable = select.poll()
        for child in self.children():
            if not child.has_ended:
                readable.register(child, select.POLLIN)
        if waker is not None:
            readable.register(waker, select.POLLIN)
        return waker in dict(readable.poll(1000 * max(self._next_step_at(now) - time.monotonic(), 0)))

    def _next_step_at(self, now: float) -> float:
        if self._has_exiting_child(now) or (self._successor and self._successor.report):
            return now + _BUSY_STEP_SECONDS
        is_idle = self._watcher and self._watcher.pending is None
        poll_at = self._poll_at if is_idle else now + HANG_SECONDS / 8
        return min(poll_at, self._launch_at if self._launch_at > now else math.inf)

    def _follow_watcher(self, watcher: ChildProcess, now: float) -> None:
        is_first_reply = watcher.report is None
        reply = self._receive(watcher, now)
        if isinstance(reply, PollReport):
            self._is_watcher_outdated = False
            self._accept(watcher, reply, now)
        elif isinstance(reply, Repartitioned):
            self._end_change(reply)
            self._needs_successor = True  # it has grown by the planning code
            self._launch_at = now + _SHORTEST_RETRY_SECONDS
        elif isinstance(reply, NoDriver):
            self.no_driver = reply
            self._retire(watcher)
        elif isinstance(reply, ListChanged) and not self._is_watcher_outdated:
            self._is_watcher_outdated = True
            self._needs_successor = True
            self._launch_at = self._launch_at if is_first_reply else now
        elif watcher.has_ended:
            if self.is_repartitioning:
                self._end_change(Repartitioned("broken", "the NVML process ended during the change"))
            self._note_exit(watcher, now)
        elif _is_overdue(watcher, now) and not self.is_repartitioning:
            self._note_hung_watcher(watcher)

    def _note_hung_watcher(self, watcher: ChildProcess) -> None:
        """It stays until it has a successor, since it still hears events."""
        self._needs_successor = True
        if watcher.asking is None:
            return
        # Its later hangs prove nothing: the first call may hold a lock of the library's.
        if not self._suspects and len(watcher.hung_on()) == 1:
            self._suspects.add(watcher.asking)
            self._replace_now()
        watcher.send(watcher.poll)

    def _follow_successor(self, successor: ChildProcess, now: float) -> None:
        reply = self._receive(successor, now)
        if successor.has_ended:
            self._note_exit(successor, now)
        elif successor.report and self._is_driver_hung(successor.report):
            self._suspects.clear()
            self._retire(successor)
        elif successor.report:
            blames_more = not successor.report.skipped() <= self._unresponsive()
            if not blames_more or now - successor.heard_at >= _SECOND_CHANCE_SECONDS:
                self._retire(self._watcher, _OVERLAP_SECONDS)
                self._accept(successor, successor.report, now)
        elif reply:
            self._retire(successor)
            is_any_gpu_read = self.result and any(answer.state for answer in self.result.report.answers)
            # A library that was upgraded before its kernel module shuts out only new processes.
            if isinstance(reply, NoDriver) and (self._is_watcher_outdated or not is_any_gpu_read):
                self.no_driver = reply
                self._retire(self._watcher)
        elif _is_overdue(successor, now):
            self._retire(successor)
            self._suspect(successor.asking)

    def _note_exit(self, child: ChildProcess, now: float) -> None:
        ending = child.ending()
        self._retire(child)
        if ending.is_crash and child.asking:
            self._suspect(child.asking)
            return
        if ending.is_crash and child.report is None:
            self._blame_only_suspect()
        self.trouble = f"the process that asks it has ended with {ending.cause}"
        if child.report:
            log.warning("the NVML process %d has ended (%s); starting another", child.pid, ending.cause)

    def _blame_only_suspect(self) -> None:
        """A GPU that crashed one child may crash the next in nvmlInit, so that no report names it."""
        if self.result is None or len(self._suspects) != 1:
            return
        suspect = self._suspects.pop()
        answers = list(self.result.report.answers)
        if suspect.gpu_count == len(answers):
            answers[suspect.driver_index] = Answer()
            self.result = PollResult(
                self.result.report._replace(answers=tuple(answers)), self.result.asked_at
            )

    def _suspect(self, position: Position | None) -> None:
        if position and position not in self._suspects | self._unresponsive():
            self._suspects.add(position)
            self._replace_now()

    def _accept(self, watcher: ChildProcess, report: PollReport, now: float) -> None:
        if self._is_driver_hung(report):
            self.trouble = "the calls on every GPU hang or crash"
            self._needs_successor = True
            return
        is_news = self.result is None or self.result.report is not report
        if is_news and (self.result is None or _readable(report) != _readable(self.result.report)):
            self._steady_at = now
        self.result = PollResult(report, watcher.asked_at, self._repartitioned)
        self.no_driver = self.trouble = self._repartitioned = None
        self._answered_at = now
        # A report says nothing of a place in a list of another length, which only a successor sees.
        listed = {Position(index, len(report.answers)) for index in range(len(report.answers))}
        self._suspects -= listed.union(watcher.poll.skipped)
        answered = listed - report.skipped() - self._stuck_on()
        if self._successor and answered.intersection(self._successor.poll.skipped):
            self._retire(self._successor)
        # The kernel shows a hot-plugged GPU, which an open connection to the driver does not.
        if (bound_gpus := host.bound_gpus()) != self._bound_gpus:
            self._bound_gpus = bound_gpus
            self._replace_now()

    def _is_driver_hung(self, report: PollReport) -> bool:
        skipped = report.skipped()
        return len(skipped) == len(report.answers) and len(skipped - self._unresponsive()) > 1

    def _unresponsive(self) -> frozenset[Position]:
        return self.result.report.skipped() if self.result else frozenset()

    def _stuck_on(self) -> frozenset[Position]:
        return frozenset(position for child in self._retired for position in child.hung_on())

    def _replace_now(self) -> None:
        self._retire(self._successor)
        self._needs_successor = True
        self._launch_at = 0.0

    def _wants_child(self) -> bool:
        # No GPU is asked again while a killed child is stuck on it, so only nvmlInit needs a limit.
        stuck_in_init = sum(not child.hung_on() and child.report is None for child in self._retired)
        if self._successor or self.is_repartitioning or stuck_in_init >= _MOST_STUCK_IN_INIT:
            return False
        if self._watcher is None or not self._is_suitable(self._watcher):
            return True
        if self._change:
            return bool(self._suspects)
        readable = _readable(self._watcher.report) if self._watcher.report else None
        is_short = readable is not None and (not all(readable) or len(readable) < self.expected_gpus)
        return self._needs_successor or is_short or bool(self._watcher.poll.about_to_reset)

    def _is_suitable(self, child: ChildProcess) -> bool:
        """Whether it has the present flags, and can make the change that is due."""
        if child.poll._replace(skipped=(), about_to_reset=()) != self._poll:
            return False
        change = self._change
        if change and change.request.uuid in change.about_to_reset:
            return change.request.uuid in child.poll.about_to_reset
        return True

    def _launch(self, poll: Poll, now: float) -> None:
        skipped = set(self._unresponsive())
        is_probe = self._watcher and not self._suspects and not self._change
        if is_probe and self._watcher and (candidates := sorted(skipped - self._watcher.hung_on())):
            self._probe_count += 1
            skipped.remove(candidates[self._probe_count % len(candidates)])
        skipped |= self._suspects | self._stuck_on()
        # The longer nothing has changed, the less likely the next try is to find a change.
        pause = min(max((now - self._steady_at) / 10, _SHORTEST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
        self._launch_at = now + pause
        self._bound_gpus = host.bound_gpus()
        about_to_reset = self._change.about_to_reset if self._change else ()
        try:
            child = ChildProcess(poll._replace(skipped=tuple(sorted(skipped)), about_to_reset=about_to_reset))
        except OSError as error:
            self.spawn_error = error
            return
        log.debug("started the NVML process %d, which skips %s", child.pid, child.poll.skipped or "no GPU")
        if self._watcher:
            self._successor = child
        else:
            self._install(child)

    def _install(self, watcher: ChildProcess) -> None:
        self._watcher = watcher
        self._successor = None
        self._needs_successor = False
        self._is_watcher_outdated = False

    def _instruct(self, watcher: ChildProcess, now: float) -> None:
        is_alone = not self._successor and not self._has_exiting_child(now)
        if self._change and is_alone and watcher.report and self._is_suitable(watcher):
            watcher.send(self._change.request)
        elif now >= self._poll_at:
            self._poll_at = now + self._poll_seconds
            watcher.send(watcher.poll)

    def _give_up_change(self) -> None:
        if self.is_repartitioning and self._watcher:
            watcher = self._watcher
            self._end_change(Repartitioned("broken", f"the driver did not finish in {CHANGE_SECONDS:.0f} s"))
            self._retire(watcher)
        else:
            self._end_change(Repartitioned("busy", "no NVML process became ready for the change"))

    def _end_change(self, outcome: Repartitioned) -> None:
        if self._change is None:
            return
        uuid = self._change.request.uuid
        self._change = None
        self._repartitioned = outcome
        self._answered_at = self._steady_at = time.monotonic()
        self._retire(self._successor)
        self.poll_now()
        if self._watcher:
            others = tuple(other for other in self._watcher.poll.about_to_reset if other != uuid)
            self._watcher.poll = self._watcher.poll._replace(about_to_reset=others)

    def _receive(self, child: ChildProcess, now: float) -> Reply | None:
        reply, events = child.receive()
        for event in events:
            self._faults += [fault for fault in event.faults if self._echoes.is_new(fault, child.pid, now)]
            self._poll_at = min(self._poll_at, now + _EVENT_POLL_SECONDS)
        return reply

    def _retire(self, child: ChildProcess | None, after: float = 0.0) -> None:
        if child is None:
            return
        self._retired[child] = time.monotonic() + after
        if child is self._successor:
            self._successor = None
        elif self._successor:
            self._install(self._successor)
        else:
            self._watcher = None

    def _has_exiting_child(self, now: float) -> bool:
        return any(now < kill_at + _EXIT_SECONDS for kill_at in self._retired.values())

    def _reap(self, now: float) -> None:
        for child, kill_at in list(self._retired.items()):
            is_gone = child.is_gone()
            self._receive(child, now)
            if is_gone:
                child.close()
                del self._retired[child]
            elif now >= kill_at:
                child.kill()


def _is_overdue(child: ChildProcess, now: float) -> bool:
    is_in_init = child.report is None and child.asking is None
    return child.pending is not None and now - child.heard_at > (INIT_SECONDS if is_in_init else HANG_SECONDS)


def _readable(report: PollReport) -> list[bool]:
    return [answer.state is not None for answer in report.answers]
