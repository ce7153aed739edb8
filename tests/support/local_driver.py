"""The NVML child's code runs here in the test's own process, so that a test can make single calls fail."""

import msgspec

from nvdp.config.settings import Flags
from nvdp.hardware.child.event_listener import EventListener
from nvdp.hardware.child.session import Session
from nvdp.hardware.driver import nvml
from nvdp.hardware.driver.client import mig_failure
from nvdp.hardware.driver.inventory import InventoryBuilder, KnownGpus
from nvdp.hardware.driver.messages import Poll, Repartition


class LocalDriver:
    """It opens NVML anew for each request, and listens for no events."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(EventListener, "start", lambda _: None)
        self._builder = InventoryBuilder(KnownGpus("boot"))

    def inventory(self, **flags):
        poll = Poll((), numa_by_socket=False)
        try:
            return self._builder.from_report(Session(poll, _discard).poll(poll), Flags(**flags))
        finally:
            nvml.stop()

    def repartition(self, change, around=lambda run: run()):
        """`around` gets the change alone, without the polls before and after it."""
        poll = Poll((), numa_by_socket=False, about_to_reset=(change.gpu.uuid,))
        request = Repartition(change.gpu.uuid, msgspec.json.encode(change).decode())
        try:
            session = Session(poll, _discard)
            session.poll(poll)
            outcome = around(lambda: session.repartition(request))
        finally:
            nvml.stop()
        if outcome.profiles:
            self._builder.learn_profiles(change.gpu, outcome.profiles)
        return mig_failure(change, outcome, self.inventory().node)


def _discard(_):
    pass
