"""A daemon under test: its process, its private folder, its log and its RPC socket.

Every socket lives in the daemon's own temporary folder, so a test never meets another daemon.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harness.wait import TIMEOUT_S, freeze, wait_until

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("PENSTOCK_BUILD", "build")
BINARY = BUILD / "bin" / "penstock"

SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|SUMMARY): \w+Sanitizer|: runtime error: ")
LOSS_MARK = re.compile(r"(/dev/shm/penstock-[-a-z]+[-0-9a-f]{36}) tells the next daemon")


class RpcError(Exception):
    """The daemon's error reply."""

    def __init__(self, method: str, code: int, message: str) -> None:
        super().__init__(f"{method}: {message} ({code})")
        self.code = code
        self.message = message


class DaemonError(Exception):
    """The daemon did not start, or did not end cleanly."""


class Daemon:
    """One daemon, through any number of restarts. It does not run until start()."""

    def __init__(self, *flags: str | Path) -> None:
        self.flags = flags
        self.wrapper: list[str] = []  # a command that replaces itself with the daemon
        # Not pytest's tmp_path: a socket's path holds 107 bytes.
        self.dir = Path(tempfile.mkdtemp(prefix="pst"))
        self.rpc_socket = self.dir / "rpc.sock"
        self.log_path = self.dir / "daemon.log"
        self.log_path.touch()
        self.process: subprocess.Popen[bytes] | None = None

    @property
    def command(self) -> list[str]:
        words = [BINARY, "--no-huge", "-S", self.dir, "-r", self.rpc_socket, *self.flags]
        return [str(word) for word in [*self.wrapper, *words]]

    @property
    def pid(self) -> int:
        assert self.process, "the daemon is not running"
        return self.process.pid

    @property
    def log(self) -> str:
        """Standard output and error of every run so far."""
        return self.log_path.read_text(errors="replace")

    def socket_path(self, controller: str) -> Path:
        return self.dir / controller

    def spawn(self) -> None:
        """Starts the process without waiting for it to answer."""
        assert not self.process, "the daemon is already running"
        self.process = self._run(self.command)

    def _run(self, command: list[str], **variables: str) -> "subprocess.Popen[bytes]":
        with self.log_path.open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.dir,
                env=os.environ | variables,
            )

    def spawn_successor(self, *flags: str, last_attempt: bool = False) -> "subprocess.Popen[bytes]":
        """Its pause is long, since a test's machine may stall."""
        command = [*self.command, "--take-over", "--take-over-pause", "20000", *flags]
        return self._run(command, PENSTOCK_TAKE_OVER_ATTEMPT="5" if last_attempt else "1")

    def take_over(self, *flags: str) -> None:
        """Has a successor with the same flags, and these, become the daemon."""
        self.follow(self.spawn_successor(*flags))

    def follow(self, successor: "subprocess.Popen[bytes]") -> None:
        """Waits until that process has taken over. If it fails, the daemon stays as it is."""
        old = self.process
        assert old, "the daemon is not running"
        try:
            wait_until(lambda: (old.poll(), successor.poll()) != (None, None), "a take-over")
        except TimeoutError:
            successor.kill()
        if old.poll() is None:
            raise DaemonError(f"the successor exited with status {successor.wait()}:\n{self.log}")
        self.process = successor
        if old.returncode:
            raise DaemonError(f"the predecessor exited with status {old.returncode}:\n{self.log}")
        wait_until(self._answers, "the successor's first reply")

    def start(self) -> None:
        """Starts the process and waits until it has loaded its configuration."""
        self.spawn()
        wait_until(self._answers, "the daemon's first reply")

    def _answers(self) -> bool:
        assert self.process
        if self.process.poll() is not None:
            raise DaemonError(f"the daemon exited with status {self.wait()}:\n{self.log}")
        try:
            self.rpc("rpc_get_methods" if "--wait-for-rpc" in self.flags else "framework_wait_init")
        except (FileNotFoundError, ConnectionError):
            return False
        return True

    def _connect(self, connection: socket.socket) -> None:
        connection.settimeout(TIMEOUT_S)
        connection.connect(str(self.rpc_socket))

    def rpc(self, method: str, /, **params: Any) -> Any:
        """Returns the call's result. Each call has its own connection, so threads may share it."""
        with socket.socket(socket.AF_UNIX) as connection:
            self._connect(connection)
            send_call(connection, method, params)
            reply = receive_json(connection)
        if "error" in reply:
            raise RpcError(method, reply["error"]["code"], reply["error"]["message"])
        return reply["result"]

    def rpcs_at_once(self, *calls: tuple[str, dict[str, Any]]) -> list[Any]:
        """Has the calls arrive in order, each just after the last. Returns the whole replies."""
        with ExitStack() as stack:
            connections = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in calls]
            for connection in connections:
                self._connect(connection)
                send_call(connection, "rpc_get_methods", {})
                receive_json(connection)
            with self.frozen():
                for connection, call in zip(connections, calls, strict=True):
                    send_call(connection, *call)
            return [receive_json(connection) for connection in connections]

    def wait(self) -> int:
        """Waits for the process to end, and returns its status."""
        assert self.process, "the daemon is not running"
        process, self.process = self.process, None
        try:
            return process.wait(TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            raise DaemonError(f"the daemon did not exit:\n{self.log}") from None

    def stop(self, signal_number: int = signal.SIGTERM) -> None:
        """Stops the daemon, which must exit with status 0."""
        self._end(signal_number, 0)

    def kill(self) -> None:
        """Sends SIGKILL. A daemon that had already died by itself is an error."""
        self._end(signal.SIGKILL, -signal.SIGKILL)

    def _end(self, signal_number: int, expected_status: int) -> None:
        assert self.process, "the daemon is not running"
        self.process.send_signal(signal_number)
        if (status := self.wait()) != expected_status:
            raise DaemonError(f"the daemon exited with status {status}:\n{self.log}")

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """None of its threads runs meanwhile."""
        freeze(self.pid)
        try:
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)

    def restart(self, *flags: str | Path) -> None:
        """Stops the daemon if it runs, and starts it again: with these flags, if any are given."""
        if self.process:
            self.stop()
        self.flags = flags or self.flags
        self.start()

    def close(self) -> None:
        """Stops the daemon if it runs, checks its log and removes its folder and its marks."""
        try:
            if self.process:
                self.stop()
            if SANITIZER_REPORT.search(self.log):
                raise DaemonError(f"a sanitizer reported a fault:\n{self.log}")
        finally:
            for mark in LOSS_MARK.findall(self.log):
                Path(mark).unlink(missing_ok=True)
            shutil.rmtree(self.dir)


def send_call(connection: socket.socket, method: str, params: dict[str, Any]) -> None:
    request: dict[str, Any] = {"jsonrpc": "2.0", "id": 1, "method": method}
    if params:
        request["params"] = params
    connection.sendall(json.dumps(request).encode())


def receive_json(connection: socket.socket) -> Any:
    """Reads one JSON object or array."""
    data = bytearray()
    while chunk := connection.recv(1 << 20):
        data += chunk
        if data.rstrip().endswith((b"}", b"]")):
            try:
                return json.loads(data)
            except ValueError:
                continue
    raise ConnectionResetError(f"the connection closed after {bytes(data[:200])!r}")
