"""How each of our programs ends when its user, or the reader of its output, has had enough."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable


def exit_status(run: Callable[[], int]) -> int:
    """Runs a program, and returns its status. SIGPIPE stays ignored, for the sake of sockets."""
    try:
        try:
            return run()
        finally:  # also after --help, which ends by an exception
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain at its final flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
