"""This program makes each call that sampling needs, and prints how the library has met it."""

import json

import pynvml

from nvdp.hardware.driver import nvml
from nvdp.hardware.use import queries

if __name__ == "__main__":
    outcomes = {}
    call = nvml.call

    def noted(function, *arguments):
        outcomes[function] = "answered"
        try:
            return call(function, *arguments)
        except nvml.Failure as failure:
            outcomes[function] = (
                "absent" if failure.code == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND else "refused"
            )
            raise

    nvml.start()
    handle = nvml.call("DeviceGetHandleByIndex", 0)
    nvml.call = noted
    queries.card(handle)
    queries.card_work(handle)
    queries.processes(handle)
    queries.process_work(handle, 0)
    queries.SliceWork().measure(handle, {"slice": handle})
    # This GPU has no GPM, so sampling stops at that question. The calls behind it must be safe all the same.
    readings = [nvml.call("GpmSampleAlloc") for _ in range(2)]
    for reading in readings:
        nvml.try_call("GpmMigSampleGet", handle, 1, reading)
    queries._busiest_engine(*readings)
    for reading in readings:
        nvml.call("GpmSampleFree", reading)
    print(json.dumps({"uuid": call("DeviceGetUUID", handle), "outcomes": outcomes}))
