"""Take-overs that go wrong: a relay between the two daemons, which sees each message.

The successor is started with a socket of the relay's for its RPC socket. Everything else, the
descriptors too, passes as it is, so neither daemon needs a hook for tests.
"""

import array
import json
import os
import select
import signal
import socket
import struct
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from harness.daemon import Daemon, DaemonError
from harness.load import Load
from harness.wait import TIMEOUT_S, wait_until

STEPS = ("objects", "connections", "requests")
HEADER = struct.Struct("<4sIQQ")
FDS_AT_ONCE = 253
FAILED = "a take-over has failed"


@dataclass
class Message:
    json: dict[str, Any]
    raw: bytes
    fds: list[int]

    @property
    def word(self) -> str:
        return str(self.json["say"])


def _receive_exactly(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (chunk := connection.recv(count - len(data))):
            raise ConnectionResetError
        data += chunk
    return bytes(data)


def _receive_line(connection: socket.socket) -> bytes:
    line = b""
    while not line.endswith(b"\n"):
        line += _receive_exactly(connection, 1)
    return line


def receive(connection: socket.socket) -> Message:
    magic, fd_count, text_size, raw_size = HEADER.unpack(_receive_exactly(connection, HEADER.size))
    assert magic == b"PSTO"
    text = _receive_exactly(connection, text_size)
    message = Message(json.loads(text), _receive_exactly(connection, raw_size), [])
    while len(message.fds) < fd_count:
        if not (fds := socket.recv_fds(connection, 1, FDS_AT_ONCE)[1]):
            raise ConnectionResetError
        message.fds += fds
    return message


def send(connection: socket.socket, message: Message) -> None:
    text = json.dumps(message.json).encode()
    connection.sendall(HEADER.pack(b"PSTO", len(message.fds), len(text), len(message.raw)) + text)
    connection.sendall(message.raw)
    for start in range(0, len(message.fds), FDS_AT_ONCE):
        rights = array.array("i", message.fds[start : start + FDS_AT_ONCE])
        connection.sendmsg([b"\0"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])


# Sees each message before it is passed on, and may change it. False drops it.
Meddler = Callable[[Message, "subprocess.Popen[bytes]"], bool | None]


def _relay(
    old: socket.socket, new: socket.socket, meddle: Callable[[Message], bool | None]
) -> None:
    """Until either side has gone."""
    while True:
        ready = select.select([old, new], [], [], TIMEOUT_S)[0]
        assert ready, "both daemons are silent"
        source, target = (old, new) if old in ready else (new, old)
        try:
            message = receive(source)
        except ConnectionError:
            return
        try:
            if meddle(message) is not False:
                send(target, message)
        except ConnectionError:
            pass
        finally:
            for fd in message.fds:
                os.close(fd)


def _ask(old: socket.socket, request: object) -> bytes | None:
    old.sendall(json.dumps(request).encode())
    reply = _receive_line(old)
    return None if b"another take-over is under way" in reply else reply


def relay_attempt(
    daemon: Daemon, meddle: Meddler, **params: int
) -> tuple["subprocess.Popen[bytes]", bool]:
    """Makes one attempt, with these parameters of framework_hand_over in place of its own.

    Returns the successor, and whether it has said that it serves.
    """
    real_path = daemon.rpc_socket.with_suffix(".real")
    with ExitStack() as stack:
        old = stack.enter_context(socket.socket(socket.AF_UNIX))
        old.settimeout(TIMEOUT_S)
        old.connect(str(daemon.rpc_socket))
        daemon.rpc_socket.rename(real_path)
        try:
            with socket.create_server(str(daemon.rpc_socket), family=socket.AF_UNIX) as listener:
                listener.settimeout(TIMEOUT_S)
                successor = daemon.spawn_successor(last_attempt=True)
                new = stack.enter_context(listener.accept()[0])
        finally:
            real_path.rename(daemon.rpc_socket)
        try:
            new.settimeout(TIMEOUT_S)
            request = json.loads(new.recv(4096))
            request["params"] |= params
            new.sendall(wait_until(lambda: _ask(old, request), "the last attempt to be over"))
            words = []

            def note(message: Message) -> bool | None:
                words.append(message.word)
                return meddle(message, successor)

            _relay(old, new, note)
        except BaseException:
            successor.kill()
            successor.wait()
            raise
    return successor, "serving" in words


def take_over_through_relay(daemon: Daemon, meddle: Meddler, **params: int) -> int | None:
    """Returns the successor's exit status; or None where it has become `daemon`'s process."""
    failures = daemon.log.count(FAILED)
    successor, serves = relay_attempt(daemon, meddle, **params)
    if not serves:
        wait_until(lambda: daemon.log.count(FAILED) > failures, "the daemon to serve on")
        return successor.wait(TIMEOUT_S)
    daemon.follow(successor)
    return None


def fail_at(daemon: Daemon, step: str, signal_number: int = signal.SIGKILL) -> None:
    """A successor gets that far, and is then killed or frozen. The daemon must serve on."""
    reached = []

    def meddle(message: Message, successor: "subprocess.Popen[bytes]") -> bool:
        if message.word == step:
            reached.append(step)
            successor.send_signal(signal_number)
            # Or a thread of it might still take the token.
            flag = os.WSTOPPED if signal_number == signal.SIGSTOP else os.WEXITED
            if successor.returncode is None:
                os.waitid(os.P_PID, successor.pid, flag | os.WNOWAIT)
        return True

    # An attempt ends by itself where the configuration changes under it, or the machine stalls.
    for _ in range(5):
        frozen = signal_number == signal.SIGSTOP
        limits = {"patience_ms": 2000, "pause_ms": 1000} if frozen else {}
        status = take_over_through_relay(daemon, meddle, **limits)
        if reached:
            assert status == -signal.SIGKILL, daemon.log
            daemon.rpc("framework_wait_init")
            return
    raise DaemonError(f"no successor reached the step '{step}':\n{daemon.log}")


def put_through_take_overs(daemon: Daemon, *loads: Load) -> None:
    """One that works, one that fails at each step, and another that works. The loads must go on."""
    for step in (None, *STEPS, None):
        for load in loads:
            load.wait_for_progress(30)
        if step:
            fail_at(daemon, step)
        else:
            daemon.take_over()
    for load in loads:
        load.wait_for_progress(30)
