"""This program polls the driver, and prints the checks that would fail if its answers lasted."""

import json

from nvdp.config.settings import Flags
from nvdp.hardware.driver.client import read_inventory
from nvdp.model import Check
from nvdp.planning.faults import checks

if __name__ == "__main__":
    inventory = read_inventory(Flags())
    records = {}
    for now in (0.0, checks.LASTING_SECONDS):
        records = checks.step(records, inventory.node, inventory.readings, now)
    failed = checks.failed(records, inventory.node, inventory.missing, tuple(Check), ())
    print(
        json.dumps({"gpus": len(inventory.readings), "failed": [(each.check, each.pci) for each in failed]})
    )
