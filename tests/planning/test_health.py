from dataclasses import replace

import pytest

from nvdp.config import reader
from nvdp.config.reader import Override
from nvdp.model import Event, Reading
from nvdp.planning.faults import health
from tests.support.configs import cut, offered, plan_of, shared, text_of

NODE = cut("a100-t4", {"3g.20gb": 2})
CUT = NODE.gpus[0]
WHOLE = NODE.gpus[2].uuid
LOST = Reading(lost=True)
HUNG = Reading(lost=True, hung=True)
WELL = Reading(recovery_action=0)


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
        return health.faults(self.health)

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
        result = plan_of(config, NODE, faults=Timeline().step(event))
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
