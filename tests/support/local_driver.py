"""This module runs the NVML child's code in the test's own process, so that single calls can fail."""

from nvdp.config.settings import Flags
from nvdp.hardware.child import repartition
from nvdp.hardware.child.event_listener import EventListener
from nvdp.hardware.child.session import Session
from nvdp.hardware.driver import nvml
from nvdp.hardware.driver.inventory import InventoryBuilder, KnownGpus
from nvdp.hardware.driver.messages import Poll
from nvdp.hardware.driver.snapshots import mig_failure


class LocalDriver:
    """It opens NVML anew for each request, listens for no events, and never really sleeps."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(EventListener, "start", lambda _: None)
        monkeypatch.setattr(repartition, "sleep", self._sleep)
        self.slept_seconds = 0.0
        self.while_sleeping = lambda: None
        self.latest = None  # inventory
        self._builder = InventoryBuilder(KnownGpus("boot"))

    def _sleep(self, seconds):
        self.slept_seconds += seconds
        self.while_sleeping()

    def inventory(self, **flags):
        poll = Poll((), numa_by_socket=False)
        try:
            self.latest = self._builder.from_report(Session(poll, _discard).poll(poll), Flags(**flags))
            return self.latest
        finally:
            nvml.stop()

    def repartition(self, change, around=lambda run: run()):
        """`around` gets the change alone, without the poll after it."""
        nvml.start()
        try:
            outcome = around(lambda: repartition.change_layout(change.gpu.index, change))
        finally:
            nvml.stop()
        if outcome.profiles:
            self._builder.learn_profiles(change.gpu, outcome.profiles)
        return mig_failure(change, outcome, self.inventory().node)


def _discard(_):
    pass
