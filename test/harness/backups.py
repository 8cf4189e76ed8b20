"""Shorthand for tests of volume_import, volume_backup and volume_restore."""

import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.daemon import Daemon
from harness.rpc_clients import OURS, SCRIPTS, run_client
from harness.terminal import heed_interrupts
from harness.wait import TIMEOUT_S


def rpc(daemon: Daemon, *words: str | Path, status: int = 0) -> subprocess.CompletedProcess[str]:
    return run_client(OURS, daemon.rpc_socket, *words, status=status)


def qemu_img(*words: str | Path, cwd: Path | None = None) -> str:
    return subprocess.check_output(["qemu-img", *words], text=True, cwd=cwd, timeout=TIMEOUT_S)


def backing_of(file: Path) -> str | None:
    return json.loads(qemu_img("info", "--output=json", file)).get("backing-filename")


def snapshot_of(file: Path) -> str:
    return str(json.loads(file.with_suffix(".json").read_text())["snapshot_uuid"])


class Stepped:
    """A run of the client, which waits before each call, rename, removal and copy."""

    def __init__(self, process: subprocess.Popen[str], link: socket.socket) -> None:
        self.process, self._link = process, link

    def steps(self) -> Iterator[tuple[str, str]]:
        """Gives each step's name, and that of the one before, while the client waits."""
        before = ""
        while name := self._link.recv(1000).decode():
            yield name, before
            before = name
            self._link.send(b".")

    def run_until(self, name: str) -> None:
        assert any(step == name for step, _ in self.steps()), self.process.communicate()

    def finish(self) -> tuple[int, str]:
        """Lets it run to its end, and returns its status and its complaints."""
        self._link.shutdown(socket.SHUT_WR)
        complaints = self.process.communicate(timeout=TIMEOUT_S)[1]
        assert "Traceback" not in complaints, complaints
        return self.process.returncode, complaints


@contextmanager
def stepped(daemon: Daemon, *words: str | Path) -> Iterator[Stepped]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.settimeout(TIMEOUT_S)
    script = Path(__file__).with_name("stepping_client.py")
    command = [sys.executable, "-IS", script, SCRIPTS, str(theirs.fileno())]
    with (
        ours,
        subprocess.Popen(
            [*command, "-s", daemon.rpc_socket, *words],
            pass_fds=[theirs.fileno()],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=heed_interrupts,
        ) as process,
    ):
        theirs.close()
        try:
            yield Stepped(process, ours)
        finally:
            process.kill()


def tries(daemon: Daemon, victim: str, *words: str | Path) -> Iterator[str]:
    """Runs a command again and again, and kills the "command" or the "daemon" at each new step.

    Yields that step's name after each try. The last, which gives "", must succeed undisturbed.
    """
    passed: set[tuple[str, str]] = set()
    while True:
        with stepped(daemon, *words) as run:
            step = next((step for step in run.steps() if step not in passed), None)
            if not step:
                status, complaints = run.finish()
                assert status == 0, complaints
                break
            passed.add(step)
            if victim == "daemon":
                daemon.kill()
                run.finish()
                daemon.start()
        yield step[0]
    yield ""
