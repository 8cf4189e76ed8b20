"""Running the client as a person does, on a terminal."""

import os
import pty
import re
import select
import signal
import subprocess
from contextlib import contextmanager, suppress

from harness.rpc_clients import OURS
from harness.wait import TIMEOUT_S


class Terminal:
    """rpc.py with a terminal of its own."""

    def __init__(self, daemon, *words):
        self.shown = b""
        self.fd, theirs = pty.openpty()
        command = ["setsid", "--ctty", *OURS, "-s", daemon.rpc_socket, *words]
        self.process = subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, preexec_fn=heed_interrupts
        )
        os.close(theirs)

    def await_text(self, pattern):
        while not re.search(pattern, self.shown):
            assert select.select([self.fd], [], [], TIMEOUT_S)[0], self.shown
            self.shown += os.read(self.fd, 4096)

    def finish(self):
        """Returns the status, and all that was shown."""
        with suppress(OSError):  # which is how a terminal's end is told
            self.await_text(rb"(?!)")
        return self.process.wait(TIMEOUT_S), self.shown.decode()

    def press_ctrl_c(self):
        os.write(self.fd, b"\x03")


def heed_interrupts():
    """A test run in the background has them ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def on_terminal(daemon, *words):
    terminal = Terminal(daemon, *words)
    try:
        yield terminal
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.fd)
