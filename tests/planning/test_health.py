import pytest

from nvdp.config import reader
from nvdp.config.reader import Override
from nvdp.model import Event, Reading
from nvdp.planning import health
from tests.support.configs import cut, offered, plan_of, shared, text_of

NODE = cut("a100-t4", {"3g.20gb": 2})
CUT, WHOLE = NODE.gpus[0], NODE.gpus[2].uuid
LOST, WELL = Reading(lost=True), Reading(recovery_action=0)


class Patient:
    def __init__(self, config="", **variables):
        overrides = {name: Override(name, text) for name, text in variables.items()}
        self.settings, self.health, self.now = reader.read_text(text_of(config), overrides), {}, 100.0

    def step(self, *events, reading=None, gpu=WHOLE, after=0):
        self.now += after
        self.health = health.step(
            self.health, self.settings, NODE, events, reading and {gpu: reading}, self.now
        )
        return health.faults(self.health)

    def seconds_to_recover(self, reading):
        return next(second for second in range(1000) if not self.step(reading=reading, after=1))


@pytest.mark.parametrize("xid", [13, 31, 43, 45, 63, 68, 92, 94, 154])
def test_applications_fault_withdraws_nothing(xid):
    assert Patient().step(Event(WHOLE, xid)) == {}


@pytest.mark.parametrize("xid", [48, 62, 64, 74, 79, 95, 109, 119, 145, 170, 999])
def test_fatal_or_unknown_xid_withdraws_the_gpu(xid):
    assert Patient().step(Event(WHOLE, xid)) == {WHOLE: f"XID {xid}"}


@pytest.mark.parametrize(
    ("patient", "xid", "fatal"),
    [
        (Patient("health: {ignoreXids: 119}"), 119, False),
        (Patient("health: {fatalXids: 94}"), 94, True),
        (Patient("health: {fatalXids: 94}", disabled_checks="94"), 94, False),
        (Patient(disabled_checks="xids"), 79, False),
        (Patient(disabled_checks="all", enabled_checks="79"), 79, True),
        (Patient(disabled_checks="all"), None, False),
        (Patient(disabled_checks="xids"), None, True),
        (Patient(enabled_checks="all"), 13, True),
    ],
)
def test_variables_outrank_the_file_which_outranks_the_catalogue(patient, xid, fatal):
    assert bool(patient.step(Event(WHOLE, xid))) is fatal


def test_ignoring_an_xid_afterwards_lifts_its_fault():
    patient = Patient()
    patient.step(Event(WHOLE, 119))
    patient.settings = Patient("health: {ignoreXids: 119}").settings
    assert patient.step() == {}


def test_fault_takes_every_replica_or_only_the_slice_that_it_names():
    config = {"flags": {"migStrategy": "mixed"}} | shared(gpu=2, **{"mig-3g.20gb": 3})

    def after(event):
        result = plan_of(config, NODE, faults=Patient().step(event))
        return offered(result), result.released

    assert after(Event(WHOLE, 79)) == ({"gpu": 12, "mig-3g.20gb": 6}, {WHOLE})
    assert after(Event(CUT.uuid, 48, CUT.slices[1].gpu_instance)) == ({"gpu": 14, "mig-3g.20gb": 3}, set())
    assert after(Event(CUT.uuid, 48)) == after(Event(CUT.uuid, 48, 99)) == ({"gpu": 14}, {CUT.uuid})


@pytest.mark.parametrize("reading", [LOST, Reading(ecc_errors=1), Reading(recovery_action=1)])
def test_first_reading_can_withdraw_a_gpu(reading):
    assert list(Patient().step(reading=reading)) == [WHOLE]


def test_contained_ecc_error_is_judged_by_its_xid():
    assert Patient().step(Event(WHOLE, None), Event(WHOLE, 94), reading=Reading(ecc_errors=1)) == {}


def test_time_alone_heals_nothing():
    patient = Patient()
    patient.step(Event(WHOLE, 79))
    assert all(patient.step(reading=Reading(), after=3600) for _ in range(3))
    patient.step(reading=WELL)
    assert patient.step(after=3600)


@pytest.mark.parametrize(
    ("sick", "well"),
    [(LOST, Reading()), (Reading(recovery_action=1), WELL), (Reading(ecc_errors=2), Reading(ecc_errors=0))],
)
def test_gpu_returns_on_evidence_after_a_hold_down_that_grows_while_it_flaps(sick, well):
    patient, waits = Patient(), []
    for pause in (0, 5, 5, 7200):
        patient.step(reading=sick, after=pause)
        patient.step(reading=sick)
        waits.append(patient.seconds_to_recover(well))
    assert waits == [10, 20, 40, 10]


def test_cleared_fault_stays_away_unless_it_still_holds():
    patient = Patient()
    patient.step(reading=Reading(ecc_errors=2))
    patient.health = health.cleared(patient.health, [WHOLE])
    assert not patient.step(reading=Reading(ecc_errors=2))
    assert patient.step(reading=Reading(ecc_errors=3))
