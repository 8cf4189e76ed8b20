"""Waiting for a condition, with a bound generous enough for a loaded machine."""

import os
import signal
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Only a failing test waits this long.
TIMEOUT_S = float(os.environ.get("PENSTOCK_TEST_TIMEOUT_S", "60"))


def wait_until(
    condition: Callable[[], T | None], what: str = "the condition", timeout_s: float = TIMEOUT_S
) -> T:
    """Returns the first true value of condition(), or raises TimeoutError naming `what`."""
    deadline = time.monotonic() + timeout_s
    pause_s = 0.001
    while True:
        expired = time.monotonic() > deadline
        if value := condition():
            return value
        if expired:
            raise TimeoutError(f"waited {timeout_s:g} s for {what}")
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.05)


def freeze(pid: int) -> None:
    """Stops a child. Its threads run on for a while after the signal has been sent."""
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
