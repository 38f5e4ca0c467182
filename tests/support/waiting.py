"""Wait for a condition, however loaded the machine is."""

import time


def wait_until(condition, timeout=180, interval=0.02):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} stayed false for {timeout} s"
        time.sleep(interval)
    return value
