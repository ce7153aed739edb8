"""This pure step keeps one NVML child polling, so that a GPU which hangs or crashes costs only itself.

The child that polls is the *watcher*. Whenever a new process is needed, a *successor* starts beside it, and
takes over once it has answered a poll, and so is listening for events. That one move serves every case:

- After a hang or a crash, the successor skips the GPU that was being asked.
- While a GPU is skipped, lost or missing, a successor tries it again now and then. Such a probe can hang or
  crash at no cost, since the watcher carries on.
- A new driver, a new list of GPUs or new flags need a new nvmlInit.
- A change of MIG mode needs a child that has never listened to that GPU, and no other child.

A GPU is blamed only if the driver answers about the others. If it answers about none, the driver itself is
hung, and the last report stands.
"""

from math import inf

from msgspec.structs import replace

from nvdp.hardware.driver.child_state import ChildState
from nvdp.hardware.driver.messages import (
    IN_USE_ON_HOST,
    Answer,
    Asking,
    Events,
    Fault,
    ListChanged,
    NoDriver,
    PollReport,
    Position,
    Repartitioned,
    Reply,
    Request,
)
from nvdp.hardware.driver.supervision_state import (
    Action,
    ChangeLayout,
    Configure,
    Ended,
    FromChild,
    HeardFault,
    Input,
    Kill,
    LogEnd,
    NotStarted,
    PollNow,
    PollResult,
    Send,
    Start,
    Stop,
    Supervision,
)

CHANGE_SECONDS = 60.0
EXIT_SECONDS = 2.0  # after that, a killed child counts as stuck in the kernel
_SHORTEST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0
_SECOND_CHANCE_SECONDS = 1.0  # for the watcher to show that the whole driver had stalled, and not one GPU
_OVERLAP_SECONDS = 0.1  # for a predecessor to pass on the events that its successor came too late for
_EVENT_POLL_SECONDS = 0.25
_ECHO_SECONDS = 2.0
_MOST_RECENT_FAULTS = 256  # in a storm of XIDs, some may be counted twice while two children listen
_MOST_STUCK_IN_INIT = 2


def step(state: Supervision, message: Input | None, now: float) -> tuple[Supervision, list[Action], float]:
    """The next state, what to do, and when to step again if no message comes."""
    match message:
        case Configure():
            state = _configure(state, message, now)
        case PollNow():
            state = state._replace(poll_at=now)
        case ChangeLayout():
            state = _begin_change(state, message, now)
        case Stop():
            state = _close(state, now)
        case FromChild():
            state = _receive(state, message, now)
    for rule in (_check_watcher, _check_successor, _check_change, _start_child, _instruct, _kill_retired):
        state = rule(state, now)
    return state._replace(actions=()), list(state.actions), _next_due(state, now)


def _next_due(state: Supervision, now: float) -> float:
    times = [state.poll_at, state.start_at, state.change_deadline, state.stalled_at]
    for child in state.children:
        times += (child.kill_at, child.kill_at + EXIT_SECONDS) if child.is_retired else (child.overdue_at,)
    if successor := state.successor:
        times.append(successor.heard_at + _SECOND_CHANCE_SECONDS)
    return min((at for at in times if at > now), default=inf)


# What the daemon asks for.


def _configure(state: Supervision, wanted: Configure, now: float) -> Supervision:
    before = state.wanted
    if wanted.poll is None:
        # A change that is cut off would leave the GPU with half a layout.
        return state if state.is_repartitioning else _close(state, now)
    if wanted.poll != before.poll:
        state = _renew(state._replace(answered_at=now, steady_at=now), now)
    elif wanted.bound_gpus != before.bound_gpus:  # an open connection to the driver shows no hot-plugged GPU
        state = _renew(state, now)
    return state._replace(wanted=wanted)


def _close(state: Supervision, now: float) -> Supervision:
    state = _end_change(state, Repartitioned("busy", "the driver was released"), now)
    return state.retiring(state.successor, now).retiring(state.watcher, now)._replace(wanted=Configure(None))


def _begin_change(state: Supervision, change: ChangeLayout, now: float) -> Supervision:
    answers = state.result.report.answers if state.result else ()
    if any(answer.state and answer.state.processes.get(change.request.uuid) for answer in answers):
        return state._replace(outcome=IN_USE_ON_HOST, poll_at=now)  # retried often, so it costs no new child
    state = state.retiring(state.successor, now)._replace(change=change, change_deadline=now + CHANGE_SECONDS)
    return state if state.watcher and _is_suitable(state, state.watcher) else _renew(state, now)


# What a child says.


def _receive(state: Supervision, received: FromChild, now: float) -> Supervision:
    (child,) = (child for child in state.children if child.number == received.number)
    match message := received.message:
        case NotStarted():
            return state.without_child(child)._replace(start_error=message.error)
        case Ended():
            return _note_end(state, child, message, now)
        case Events():
            for fault in message.faults:
                state = _note_fault(state, child, fault, now)
            return state._replace(poll_at=min(state.poll_at, now + _EVENT_POLL_SECONDS))
    child = child.heard(message, now)
    state = state.with_child(child)
    if isinstance(message, Asking) or child.is_retired:
        return state
    if child is state.watcher:
        return _note_watchers_reply(state, child, message, now)
    return state if child.report else _note_failed_successor(state, message, now)


def _note_fault(state: Supervision, child: ChildState, fault: Fault, now: float) -> Supervision:
    """While two children listen, each hears every fault. Only the first copy is passed on."""
    recent = [heard for heard in state.recent_faults if now - heard.at < _ECHO_SECONDS]
    for index, heard in enumerate(recent):
        if heard.fault == fault and child.number not in heard.hearers:
            recent[index] = heard._replace(hearers=heard.hearers | {child.number})
            return state._replace(recent_faults=tuple(recent))
    recent.append(HeardFault(fault, now, frozenset({child.number})))
    return state._replace(recent_faults=tuple(recent[-_MOST_RECENT_FAULTS:])).doing(fault)


def _note_watchers_reply(state: Supervision, watcher: ChildState, reply: Reply, now: float) -> Supervision:
    match reply:
        case NoDriver():
            return state.retiring(watcher, now)._replace(no_driver=reply)
        case Repartitioned():
            # The GPU may have been reset under it. The pause leaves it time to make the next change.
            state = _end_change(state.with_child(watcher._replace(needs_successor=True)), reply, now)
            return state._replace(start_at=now + _SHORTEST_RETRY_SECONDS)
        case ListChanged():
            if watcher.report and not watcher.is_outdated:
                state = state._replace(start_at=now)
            return state.with_child(watcher._replace(is_outdated=True, needs_successor=True))
    return _accept_report(state.with_child(watcher._replace(is_outdated=False)), now)


def _note_failed_successor(state: Supervision, reply: Reply, now: float) -> Supervision:
    state = state.retiring(state.successor, now)
    is_outdated = state.watcher and state.watcher.is_outdated
    is_any_gpu_read = state.result and any(_readable(state.result.report))
    # A library that was upgraded before its kernel module shuts out only new processes.
    if isinstance(reply, NoDriver) and (is_outdated or not is_any_gpu_read):
        return state.retiring(state.watcher, now)._replace(no_driver=reply)
    return state


def _note_end(state: Supervision, child: ChildState, ended: Ended, now: float) -> Supervision:
    if child is state.watcher and state.is_repartitioning:
        state = _end_change(state, Repartitioned("broken", "the NVML process ended during the change"), now)
    state = state.without_child(child) if ended.is_gone else state.retiring(child, min(child.kill_at, now))
    if child.is_retired:
        return state
    if ended.is_crash and child.asking:
        return _suspect(state, child.asking, now)
    if child.report:
        state = state.doing(LogEnd(child.number, ended.cause))
    elif ended.is_crash:
        state = _blame_only_suspect(state)
    return state._replace(trouble=f"the process that asks it has ended with {ended.cause}")


def _accept_report(state: Supervision, now: float) -> Supervision:
    """Makes the watcher's report the result."""
    watcher = state.watcher
    assert watcher and watcher.report
    report = watcher.report
    if _is_driver_hung(state, report):
        state = state.with_child(watcher._replace(needs_successor=True))
        return state._replace(trouble="the calls on every GPU hang or crash")
    if state.outcome:
        state = state.doing(state.outcome)
    is_steady = state.result and _readable(report) == _readable(state.result.report)
    # A report says nothing of a place in a list of another length, which only a successor sees.
    listed = {Position(index, len(report.answers)) for index in range(len(report.answers))}
    state = state._replace(
        result=PollResult(report, watcher.asked_at),
        no_driver=None,
        trouble=None,
        outcome=None,
        suspects=state.suspects - listed.union(watcher.poll.skipped),
        answered_at=now,
        steady_at=state.steady_at if is_steady else now,
    )
    successor = state.successor
    if successor and (listed - report.skipped() - state.stuck_on).intersection(successor.poll.skipped):
        return state.retiring(successor, now)  # it would blame a GPU that has just answered
    return state


def _blame_only_suspect(state: Supervision) -> Supervision:
    """A GPU that crashed one child may crash the next in nvmlInit, so that no report names it."""
    if state.result is None or len(state.suspects) != 1:
        return state
    (suspect,) = state.suspects
    answers = list(state.result.report.answers)
    if suspect.gpu_count == len(answers):
        answers[suspect.driver_index] = Answer()
        report = replace(state.result.report, answers=tuple(answers))
        state = state._replace(result=state.result._replace(report=report))
    return state._replace(suspects=frozenset())


# The rules, which every step applies in this order.


def _check_watcher(state: Supervision, now: float) -> Supervision:
    """A hung watcher stays until it has a successor, since it still hears events."""
    watcher = state.watcher
    if watcher is None or now < watcher.overdue_at:
        return state
    watcher = watcher._replace(needs_successor=True)
    if watcher.asking is None:
        return state.with_child(watcher)
    # Its later hangs prove nothing: the first call may hold a lock of the library's.
    if not state.suspects and len(watcher.hung_on) == 1:
        state = _renew(state._replace(suspects=frozenset({watcher.asking})), now)
    return _send(state, watcher, watcher.poll, now)


def _check_successor(state: Supervision, now: float) -> Supervision:
    successor = state.successor
    if successor is None:
        return state
    if successor.report is None:
        is_hung = now >= successor.overdue_at
        return _suspect(state.retiring(successor, now), successor.asking, now) if is_hung else state
    if _is_driver_hung(state, successor.report):
        return state.retiring(successor, now)._replace(suspects=frozenset())
    blames_more = not successor.report.skipped() <= state.unresponsive
    if blames_more and now < successor.heard_at + _SECOND_CHANCE_SECONDS:
        return state
    return _accept_report(state.retiring(state.watcher, now + _OVERLAP_SECONDS), now)


def _check_change(state: Supervision, now: float) -> Supervision:
    if now < state.change_deadline:
        return state
    if not state.is_repartitioning:
        return _end_change(state, Repartitioned("busy", "no NVML process became ready for the change"), now)
    outcome = Repartitioned("broken", f"the driver did not finish in {CHANGE_SECONDS:.0f} s")
    return _end_change(state, outcome, now).retiring(state.watcher, now)


def _start_child(state: Supervision, now: float) -> Supervision:
    wanted_poll = state.wanted.poll
    if wanted_poll is None or now < state.start_at:
        return state
    state = state._replace(start_error=None)
    if not _wants_child(state) or _is_child_leaving_a_call(state, now):
        return state
    skipped = state.unresponsive
    is_probe = not state.suspects and not state.change
    if is_probe and state.watcher and (candidates := sorted(skipped - state.watcher.hung_on)):
        state = state._replace(probe_count=state.probe_count + 1)
        skipped -= {candidates[state.probe_count % len(candidates)]}
    poll = replace(
        wanted_poll,
        skipped=tuple(sorted(skipped | state.suspects | state.stuck_on)),
        about_to_reset=state.change.about_to_reset if state.change else (),
    )
    child = ChildState(state.start_count, poll).asked(poll, now)
    # The longer nothing has changed, the less likely the next try is to find a change.
    pause = min(max((now - state.steady_at) / 10, _SHORTEST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
    state = state._replace(children=(*state.children, child), start_count=child.number + 1)
    return state._replace(start_at=now + pause).doing(Start(child.number, poll))


def _instruct(state: Supervision, now: float) -> Supervision:
    watcher = state.watcher
    if watcher is None or watcher.pending is not None:
        return state
    is_alone = not state.successor and all(now >= child.kill_at + EXIT_SECONDS for child in state.retired)
    if state.change and is_alone and watcher.report and _is_suitable(state, watcher):
        return _send(state, watcher, state.change.request, now)
    if now >= state.poll_at:
        return _send(state._replace(poll_at=now + state.poll_seconds), watcher, watcher.poll, now)
    return state


def _kill_retired(state: Supervision, now: float) -> Supervision:
    for child in state.retired:
        if now >= child.kill_at and not child.is_killed:
            state = state.with_child(child._replace(is_killed=True)).doing(Kill(child.number))
    return state


# What several of the above need.


def _send(state: Supervision, child: ChildState, request: Request, now: float) -> Supervision:
    return state.with_child(child.asked(request, now)).doing(Send(child.number, request))


def _renew(state: Supervision, now: float) -> Supervision:
    """Has a successor start at once, in place of one that was started on older facts."""
    state = state.retiring(state.successor, now)._replace(start_at=now)
    return state.with_child(state.watcher._replace(needs_successor=True)) if state.watcher else state


def _suspect(state: Supervision, position: Position | None, now: float) -> Supervision:
    if position is None or position in state.suspects | state.unresponsive:
        return state
    return _renew(state._replace(suspects=state.suspects | {position}), now)


def _end_change(state: Supervision, outcome: Repartitioned, now: float) -> Supervision:
    if state.change is None:
        return state
    if watcher := state.watcher:
        others = tuple(uuid for uuid in watcher.poll.about_to_reset if uuid != state.change.request.uuid)
        state = state.with_child(watcher._replace(poll=replace(watcher.poll, about_to_reset=others)))
    return state.retiring(state.successor, now)._replace(
        change=None, change_deadline=inf, outcome=outcome, poll_at=now, answered_at=now, steady_at=now
    )


def _wants_child(state: Supervision) -> bool:
    # No GPU is asked again while a killed child is stuck on it, so only nvmlInit needs a limit.
    stuck_in_init = sum(not child.hung_on and child.report is None for child in state.retired)
    if state.successor or state.is_repartitioning or stuck_in_init >= _MOST_STUCK_IN_INIT:
        return False
    watcher = state.watcher
    if watcher is None or not _is_suitable(state, watcher):
        return True
    if state.change:
        return bool(state.suspects)
    readable = _readable(watcher.report) if watcher.report else None
    is_short = readable is not None and (not all(readable) or len(readable) < state.wanted.expected_gpus)
    return watcher.needs_successor or is_short or bool(watcher.poll.about_to_reset)


def _is_child_leaving_a_call(state: Supervision, now: float) -> bool:
    """A child that was retired in a call is not yet stuck there, and its GPU must not be skipped for that."""
    sick = state.suspects | state.unresponsive
    in_calls = (child for child in state.retired if child.asking and child.asking not in sick)
    return any(now < child.kill_at + EXIT_SECONDS for child in in_calls)


def _is_suitable(state: Supervision, child: ChildState) -> bool:
    """Whether it has the present flags, and can make the change that is due."""
    if replace(child.poll, skipped=(), about_to_reset=()) != state.wanted.poll:
        return False
    change = state.change
    if change and change.request.uuid in change.about_to_reset:
        return change.request.uuid in child.poll.about_to_reset
    return True


def _is_driver_hung(state: Supervision, report: PollReport) -> bool:
    skipped = report.skipped()
    return len(skipped) == len(report.answers) and len(skipped - state.unresponsive) > 1


def _readable(report: PollReport) -> list[bool]:
    return [answer.state is not None for answer in report.answers]
