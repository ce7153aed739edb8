import time


def eventually(read, expected=True, seconds=20):
    deadline = time.monotonic() + seconds
    while (seen := read()) != expected:
        assert time.monotonic() < deadline, f"expected {expected}, saw {seen}"
        time.sleep(0.02)


def steadily(read, expected=True, seconds=0.6):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert (seen := read()) == expected, f"expected {expected} to last, saw {seen}"
        time.sleep(0.02)
