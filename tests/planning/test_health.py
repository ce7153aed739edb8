from dataclasses import replace
from math import inf

import pytest

from nvdp.config import reader
from nvdp.config.reader import Override
from nvdp.daemon.health_tracker import HealthTracker, SavedHealth
from nvdp.hardware.driver.interface import GpuInventory
from nvdp.model import CheckReading, Event, Node, Reading
from nvdp.planning.faults import health
from nvdp.planning.faults.fault import Kind, Standing
from nvdp.support import stored
from tests import PROJECT
from tests.support.configs import cut, offered, plan_of, shared, text_of
from tests.support.faults import in_words

NODE = cut("a100-t4", {"3g.20gb": 2})
CUT = NODE.gpus[0]
WHOLE = NODE.gpus[2].uuid
LOST = Reading(lost=True)
HUNG = Reading(lost=True, hung=True)
WELL = Reading(recovery_action=0)
NO_DRIVER = Reading(lost=True, has_no_driver=True)
CONFIRMED, UNCONFIRMED, ENDED = Standing


class Timeline:
    def __init__(self, config="", **variables):
        overrides = {name: Override(name, text) for name, text in variables.items()}
        self.settings = reader.read_text(text_of(config), overrides)
        self.health = {}
        self.node = NODE
        self.now = 100.0

    def step(self, *events, reading=None, gpu=WHOLE, after=0):
        self.now += after
        self.health = health.step(
            self.health, self.settings, self.node, events, reading and {gpu: reading}, self.now
        )
        self.faults = health.faults(self.health, {gpu: reading} if reading else {})
        return in_words(self.faults)

    def standings(self, gpu=WHOLE):
        return {cause.xid or cause.kind: cause.standing for cause in self.faults[gpu].causes}

    def seconds_to_recover(self, reading, gpu=WHOLE):
        return next(second for second in range(1000) if not self.step(reading=reading, gpu=gpu, after=1))

    def recut(self, *slices):
        self.node = replace(NODE, gpus=(replace(CUT, slices=slices, mig=bool(slices)), *NODE.gpus[1:]))


@pytest.mark.parametrize("xid", [13, 14, 31, 43, 45, 63, 68, 92, 94, 108, 154, 162, 163, 164, 165])
def test_applications_fault_withdraws_nothing(xid):
    assert Timeline().step(Event(WHOLE, xid)) == {}


@pytest.mark.parametrize("xid", [48, 62, 64, 74, 79, 95, 109, 119, 145, 166, 170, 999])
def test_fatal_or_unknown_xid_withdraws_the_gpu(xid):
    assert Timeline().step(Event(WHOLE, xid)) == {WHOLE: f"XID {xid}"}


@pytest.mark.parametrize(
    ("timeline", "xid", "fatal"),
    [
        (Timeline("health: {ignoreXids: 119}"), 119, False),
        (Timeline("health: {fatalXids: 94}"), 94, True),
        (Timeline("health: {fatalXids: 94}", disabled_checks="94"), 94, False),
        (Timeline(disabled_checks="xids"), 79, False),
        (Timeline(disabled_checks="all", enabled_checks="79"), 79, True),
        (Timeline(disabled_checks="all"), None, False),
        (Timeline(disabled_checks="xids"), None, True),
        (Timeline(enabled_checks="all"), 13, True),
    ],
)
def test_variables_outrank_the_file_which_outranks_the_catalogue(timeline, xid, fatal):
    assert bool(timeline.step(Event(WHOLE, xid))) is fatal


def test_ignoring_an_xid_afterwards_lifts_its_fault():
    timeline = Timeline()
    timeline.step(Event(WHOLE, 119))
    timeline.settings = Timeline("health: {ignoreXids: 119}").settings
    assert timeline.step() == {}


def test_fault_takes_every_replica_or_only_the_slice_that_it_names():
    config = {"flags": {"migStrategy": "mixed"}} | shared(gpu=2, **{"mig-3g.20gb": 3})

    def after(event):
        timeline = Timeline()
        timeline.step(event)
        result = plan_of(config, NODE, faults=timeline.faults)
        return offered(result), result.released

    assert after(Event(WHOLE, 79)) == ({"gpu": 12, "mig-3g.20gb": 6}, {WHOLE})
    assert after(Event(CUT.uuid, 48, CUT.slices[1].gpu_instance)) == ({"gpu": 14, "mig-3g.20gb": 3}, set())
    assert after(Event(CUT.uuid, 48)) == after(Event(CUT.uuid, 48, 99)) == ({"gpu": 14}, {CUT.uuid})


@pytest.mark.parametrize(
    "reading", [LOST, HUNG, Reading(ecc_errors=1), *(Reading(recovery_action=n) for n in (1, 2, 3, 4, 6, 7))]
)
def test_first_reading_can_withdraw_a_gpu(reading):
    assert list(Timeline().step(reading=reading)) == [WHOLE]


def test_contained_ecc_error_is_judged_by_its_xid():
    assert Timeline().step(Event(WHOLE, None), Event(WHOLE, 94), reading=Reading(ecc_errors=1)) == {}


def test_time_alone_heals_nothing():
    timeline = Timeline()
    timeline.step(Event(WHOLE, 79))
    assert all(timeline.step(reading=Reading(), after=3600) for _ in range(3))
    timeline.step(reading=WELL)
    assert timeline.step(after=3600)


@pytest.mark.parametrize(
    ("sick", "well"),
    [
        (LOST, Reading()),
        (HUNG, Reading()),
        (Reading(recovery_action=1), WELL),
        (Reading(ecc_errors=2), Reading(ecc_errors=0)),
    ],
)
def test_gpu_returns_on_evidence_after_a_hold_down_that_grows_while_it_flaps(sick, well):
    timeline = Timeline()
    waits = []
    for pause in (0, 5, 5, 7200):
        timeline.step(reading=sick, after=pause)
        timeline.step(reading=sick)
        waits.append(timeline.seconds_to_recover(well))
    assert waits == [10, 20, 40, 10]


def test_dead_imex_daemon_neither_withdraws_a_gpu_nor_keeps_it_away():
    timeline = Timeline()
    assert not timeline.step(reading=Reading(recovery_action=5))
    timeline.step(reading=Reading(recovery_action=1))
    assert timeline.seconds_to_recover(Reading(recovery_action=5)) == 10


@pytest.mark.parametrize("xid", [48, 79, 119, 136, 140])
@pytest.mark.parametrize("between", [WELL, HUNG, Reading(recovery_action=3), Reading(recovery_action=5)])
def test_reset_xid_stays_until_there_is_a_sign_of_a_reset(xid, between):
    timeline = Timeline()
    timeline.step(Event(WHOLE, xid), reading=between)
    assert all(timeline.step(reading=WELL, after=3600) for _ in range(3))
    timeline.step(reading=Reading(recovery_action=1))
    assert timeline.seconds_to_recover(WELL) == 10


def test_reset_xid_after_a_reset_needs_another():
    timeline = Timeline()
    timeline.step(reading=Reading(recovery_action=1))
    timeline.step(reading=WELL)
    timeline.step(Event(WHOLE, 140))
    assert all(timeline.step(reading=WELL, after=3600) for _ in range(3))


def test_nvlink_xid_ends_when_the_driver_asks_for_nothing():
    timeline = Timeline()
    timeline.step(Event(WHOLE, 145))
    assert timeline.seconds_to_recover(WELL) == 10


def test_cleared_fault_stays_away_unless_it_still_holds():
    timeline = Timeline()
    timeline.step(reading=Reading(ecc_errors=2))
    timeline.health = health.cleared(timeline.health, [WHOLE])
    assert not timeline.step(reading=Reading(ecc_errors=2))
    assert timeline.step(reading=Reading(ecc_errors=3))


SLICE_FAULT = Event(CUT.uuid, 48, CUT.slices[1].gpu_instance)


@pytest.mark.parametrize(
    "layout",
    [(), CUT.slices[:1], (replace(CUT.slices[1], uuid="MIG-new"),)],
    ids=["no MIG", "slice destroyed", "new slice with its instance ID"],
)
def test_fault_of_a_slice_that_is_gone_stays_with_its_gpu_until_a_reset(layout):
    timeline = Timeline()
    assert timeline.step(SLICE_FAULT) == {CUT.slices[1].uuid: "XID 48"}
    timeline.recut(*layout)
    assert timeline.step() == {CUT.uuid: "XID 48"}
    timeline.recut(*CUT.slices)
    assert all(timeline.step(reading=WELL, gpu=CUT.uuid, after=3600) for _ in range(3))
    timeline.step(reading=Reading(recovery_action=1), gpu=CUT.uuid)
    assert timeline.seconds_to_recover(WELL, CUT.uuid) == 10


@pytest.mark.parametrize(
    ("before", "after"), [(Reading(ecc_errors=1), Reading(ecc_errors=0)), (LOST, Reading())]
)
def test_reset_that_takes_the_slices_away_ends_their_faults(before, after):
    timeline = Timeline()
    timeline.step(SLICE_FAULT, reading=before, gpu=CUT.uuid)
    timeline.recut()
    assert timeline.seconds_to_recover(after, CUT.uuid) == 10


def test_slices_earlier_reset_does_not_end_a_later_fault_of_its_gpu():
    timeline = Timeline()
    timeline.step(SLICE_FAULT, reading=LOST, gpu=CUT.uuid)
    timeline.step(Event(CUT.uuid, 119))
    timeline.recut()
    assert all(timeline.step(reading=WELL, gpu=CUT.uuid, after=3600) for _ in range(3))


def test_slice_that_has_recovered_leaves_nothing_to_its_gpu():
    timeline = Timeline()
    timeline.step(SLICE_FAULT._replace(xid=145))
    timeline.seconds_to_recover(WELL, CUT.uuid)
    timeline.recut()
    assert (timeline.step(), timeline.health) == ({}, {})


# How sure a fault is.


@pytest.mark.parametrize(
    ("own", "other", "standing"),
    [
        (LOST, WELL, CONFIRMED),
        (LOST, LOST, CONFIRMED),
        (LOST, None, CONFIRMED),
        (HUNG, WELL, CONFIRMED),
        (HUNG, None, UNCONFIRMED),
        (HUNG, HUNG, UNCONFIRMED),
        (HUNG, LOST, UNCONFIRMED),
        (NO_DRIVER, NO_DRIVER, UNCONFIRMED),
    ],
)
def test_silence_is_the_gpus_own_if_the_driver_says_so_or_another_gpu_answers(own, other, standing):
    readings = {WHOLE: own} | ({CUT.uuid: other} if other else {})
    records = health.step({}, Timeline().settings, NODE, (), readings, 0.0)
    assert [cause.standing for cause in health.faults(records, readings)[WHOLE].causes] == [standing]
    assert not health.faults(records, {})[WHOLE].confirmed


def test_cause_that_has_ended_is_not_revived_by_another():
    timeline = Timeline()
    timeline.step(reading=Reading(recovery_action=3))
    assert timeline.standings() == {Kind.DRAIN: CONFIRMED}
    timeline.step(reading=WELL, after=1)
    assert timeline.standings() == {Kind.DRAIN: ENDED}
    timeline.step(reading=HUNG, after=1)
    assert timeline.standings() == {Kind.DRAIN: ENDED, Kind.HUNG: UNCONFIRMED}
    timeline.step(Event(WHOLE, 119), reading=WELL, after=1)
    assert timeline.standings() == {Kind.DRAIN: ENDED, Kind.HUNG: ENDED, 119: CONFIRMED}
    timeline.step(reading=Reading(recovery_action=3), after=1)
    assert timeline.standings()[Kind.DRAIN] is CONFIRMED


@pytest.mark.parametrize(("events", "action"), [((), 1), ((), 2), ((Event(WHOLE, 119),), 1)])
def test_reset_is_needed_until_it_is_made(events, action):
    timeline = Timeline()
    timeline.step(*events, reading=Reading(recovery_action=action))
    assert timeline.faults[WHOLE].needs_reset
    timeline.step(reading=WELL)
    assert not timeline.faults[WHOLE].needs_reset


def test_ecc_count_alone_is_no_fault_where_the_driver_gives_a_recovery_action():
    timeline = Timeline()
    assert not timeline.step(reading=Reading(ecc_errors=1, recovery_action=0))
    timeline.step(reading=Reading(ecc_errors=2, recovery_action=1))
    assert timeline.standings() == {Kind.RECOVERY: CONFIRMED}


def test_on_an_older_driver_an_ecc_count_withdraws_and_only_an_event_confirms():
    timeline = Timeline()
    timeline.step(reading=Reading(ecc_errors=1))
    assert timeline.standings() == {Kind.ECC: UNCONFIRMED}
    timeline.step(Event(WHOLE, None), reading=Reading(ecc_errors=2))
    assert timeline.standings() == {Kind.ECC: CONFIRMED}


def test_applications_xids_are_counted_for_the_slice_that_raised_them(tmp_path):
    tracker = HealthTracker(tmp_path, "boot", 10)
    part = CUT.slices[1]
    events = [
        Event(CUT.uuid, 31, part.gpu_instance),
        *(Event(WHOLE, xid) for xid in (13, 13, 45, 63, 79, 94)),
    ]
    tracker.update(Timeline("health: {fatalXids: 94}").settings, GpuInventory(NODE), events, 0.0)
    assert tracker.application_xids == {(part.uuid, 31): 1, (WHOLE, 13): 2}


def test_every_cause_that_0_2_0_stored_still_withdraws_its_gpu():
    text = (PROJECT / "tests/fixtures/v1/health-every-cause.json").read_text()
    saved = stored.decode(SavedHealth, text, 1)
    records = health.step(saved.records, Timeline().settings, Node(), (), None, 1001.0)
    assert {
        uuid: [c.xid or c.kind for c in fault.causes] for uuid, fault in health.faults(records).items()
    } == {
        "MIG-0": [48],
        "GPU-1": [119, Kind.RECOVERY],
        "GPU-2": [Kind.DRAIN],
        "GPU-3": [Kind.LOST],
        "GPU-4": [Kind.HUNG],
        "GPU-5": [Kind.ECC],
    }
    checks = saved.check_records["GPU-6"]
    assert (checks["rowRemapFailure"].has_lasted, checks["fabric"].since, checks["pcieWidth"].best) == (
        True,
        1000,
        16,
    )


def test_tracker_is_due_when_a_hold_down_ends_or_a_check_has_lasted_and_never_twice(tmp_path):
    tracker, settings = HealthTracker(tmp_path, "boot", 10), Timeline().settings

    def due_after(reading, now):
        tracker.update(settings, GpuInventory(NODE, {WHOLE: reading}), [], now)
        return tracker.due_at

    assert [due_after(LOST, 0), due_after(WELL, 1), due_after(WELL, 11)] == [inf, 11, inf]
    assert due_after(Reading(checks=CheckReading(fabric_state=2)), 20) == 80
    chosen = Timeline("health: {withdrawFor: fabric}").settings
    assert (list(tracker.faults(chosen)), tracker.faults(settings)) == ([WHOLE], {})
    assert due_after(Reading(), 80) == inf  # the driver no longer says, so polling again cannot help
