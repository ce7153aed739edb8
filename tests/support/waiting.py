import time


def eventually(read, expected=True, seconds=20):
    """A costly `read`, such as one that runs kubectl, is tried less often, or waiting would take a core."""
    asked = time.monotonic()
    deadline = asked + seconds
    while (seen := read()) != expected:
        answered = time.monotonic()
        assert answered < deadline, f"expected {expected}, saw {seen}"
        time.sleep(min(0.02 + 4 * (answered - asked), 0.4))
        asked = time.monotonic()


def steadily(read, expected=True, seconds=0.6):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert (seen := read()) == expected, f"expected {expected} to last, saw {seen}"
        time.sleep(0.02)
