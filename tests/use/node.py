"""A node whose holders and processes a test sets, and on which it runs the use's step in virtual time."""

from nvdp.features.use.readings import Inputs
from nvdp.features.use.step import History, step
from nvdp.hardware.use.samples import CardSample, DeviceSample, Owner, ProcessSample, Sample
from nvdp.model import Claim
from nvdp.planning.facts import Holders
from tests.support.configs import plan_of

MIB = 1 << 20
HOST = Owner()
MPS_SERVER = Owner("uid-of-mps-daemon", "mps", is_mps_server=True)


def process(owner, mib=0, work=0):
    """`owner` may be "POD" or "POD/CONTAINER"."""
    if isinstance(owner, str):
        pod, _, container = owner.partition("/")
        owner = Owner(f"uid-of-{pod}", container or "main")
    return ProcessSample(owner, None if mib is None else mib * MIB, work)


class Node:
    def __init__(self, config=None, hardware="workstation"):
        self.hardware = hardware
        self.configure(config or {})
        self.claims = []
        self.devices = {}  # each one's sample, by its place in the plan
        self.throttles = {}
        self.pods = {}
        self.sees_pods = True
        self.history = History()
        self.now = 1000.0

    def configure(self, config):
        self.plan = plan_of(config, self.hardware)
        self.offers = [offer for offer in self.plan.offers if offer.unit.runs_work]

    def admit(self, *pods, device=0, count=1, **fields):
        offer = self.offers[device]
        for pod in pods:
            for _ in range(count):
                replica = sum(offer.has(claim.device_id) for claim in self.claims)
                claim = Claim(offer.resource, offer.device_id(replica), f"default/{pod}", "main", True)
                known = {"pod_uid": f"uid-of-{pod}", "mps": offer.sharing == "mps"}
                self.claims.append(claim._replace(**known | fields))
        return self

    def run(self, *processes, device=0, **fields):
        work = sum(each.work or 0 for each in processes)
        self.devices[device] = DeviceSample(processes, work)._replace(**fields)
        return self

    def sample(self, seconds=0, *, is_answered=True):
        """One sample, or one every 6 s for that long. Gives the last report's containers by pod."""
        cards = {}
        for place, offer in enumerate(self.offers):
            card = cards.setdefault(offer.unit.parent, CardSample({}, throttles=self.throttles))
            card.devices[offer.unit.uuid] = self.devices.get(place, DeviceSample())
        sample = Sample(cards, self.sees_pods) if is_answered else None
        inputs = Inputs(self.plan, Holders(tuple(self.claims)), sample, self.pods)
        for _ in range(max(seconds // 6, 1)):
            self.now += 6
            self.history, self.report = step(self.history, inputs, self.now, fresh_seconds=20)
        return {
            use.pod + ("" if use.container == "main" else f"/{use.container}"): use
            for use in self.report.measured.containers
        }

    def measured(self):
        """Each container's MiB and percent of work, and then why either is unknown."""

        def scaled(value, factor):
            return None if value is None else round(value * factor)

        return {
            name: (scaled(use.memory_used_bytes, 1 / MIB), scaled(use.utilization_ratio, 100))
            + ((use.unknown,) if use.unknown else ())
            for name, use in self.sample().items()
        }

    def idle(self, seconds=0, **options):
        return {name: use.idle_seconds for name, use in self.sample(seconds, **options).items()}

    def events(self):
        return [(uid.removeprefix("uid-of-"), reason.code) for uid, reason in self.report.pod_warnings]
