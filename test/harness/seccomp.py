"""Runs a daemon under a seccomp filter, which forbids some system calls and hands others to a test.

As a program, this installs the filter on itself and then becomes the daemon.
"""

import ctypes
import errno
import fcntl
import os
import platform
import select
import socket
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

NAMES = (
    "seccomp",
    "io_setup",
    "io_uring_setup",
    "fallocate",
    "fdatasync",
    "preadv2",
    "pwritev2",
    "fsetxattr",
    "mknodat",
)
NUMBERS = {
    "x86_64": dict(zip(NAMES, (317, 206, 425, 285, 75, 327, 328, 190, 259), strict=True)),
    "aarch64": dict(zip(NAMES, (277, 0, 425, 47, 83, 286, 287, 7, 33), strict=True)),
}[platform.machine()]

# From linux/filter.h, linux/seccomp.h and linux/prctl.h.
INSTRUCTION = struct.Struct("HBBI")
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
RET_ERRNO, RET_USER_NOTIF, RET_ALLOW = 0x00050000, 0x7FC00000, 0x7FFF0000
SET_MODE_FILTER, FLAG_NEW_LISTENER, FLAG_CONTINUE, SET_NO_NEW_PRIVS = 1, 8, 1, 38
NOTIF_RECV, NOTIF_SEND = 0xC0502100, 0xC0182101
NOTIFICATION = struct.Struct("QIIiIQ6Q")
RESPONSE = struct.Struct("QqiI")


class Call(NamedTuple):
    """A system call that is blocked until the test answers it."""

    listener: int
    cookie: int
    arguments: tuple[int, ...]

    def proceed(self) -> None:
        fcntl.ioctl(self.listener, NOTIF_SEND, RESPONSE.pack(self.cookie, 0, 0, FLAG_CONTINUE))

    def answer(self, result: int) -> None:
        """Skips the call, which returns `result`: a count, or a negative errno value."""
        response = RESPONSE.pack(self.cookie, max(result, 0), min(result, 0), 0)
        fcntl.ioctl(self.listener, NOTIF_SEND, response)


class Filter:
    """Put `launcher` before the daemon's command. Intercepted calls fail after close()."""

    def __init__(self, path: str, forbid: Sequence[str], intercept: Sequence[str]) -> None:
        self.launcher = [
            sys.executable,
            "-I",
            __file__,
            path,
            ",".join(forbid),
            ",".join(intercept),
        ]
        self._mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._mailbox.bind(path)
        self._listener: int | None = None

    def next_call(self, name: str, timeout_s: float) -> Call:
        if self._listener is None:
            self._mailbox.settimeout(timeout_s)
            self._listener = socket.recv_fds(self._mailbox, 1, 1)[1][0]
        if not select.select([self._listener], [], [], timeout_s)[0]:
            raise TimeoutError(f"the daemon did not call {name}")
        notification = fcntl.ioctl(self._listener, NOTIF_RECV, bytes(NOTIFICATION.size))
        cookie, _, _, number, _, _, *arguments = NOTIFICATION.unpack(notification)
        assert number == NUMBERS[name], f"the daemon made call {number}, not {name}"
        return Call(self._listener, cookie, tuple(arguments))

    def close(self) -> None:
        self._mailbox.close()
        if self._listener is not None:
            os.close(self._listener)
            self._listener = None


def install(actions: dict[str, int]) -> int:
    """Returns the descriptor on which intercepted calls arrive."""
    code = INSTRUCTION.pack(LOAD_WORD, 0, 0, 0)
    for name, action in actions.items():
        code += INSTRUCTION.pack(JUMP_IF_EQUAL, 0, 1, NUMBERS[name])
        code += INSTRUCTION.pack(RETURN, 0, 0, action)
    code += INSTRUCTION.pack(RETURN, 0, 0, RET_ALLOW)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // INSTRUCTION.size, ctypes.addressof(buffer))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    listener: int = libc.syscall(NUMBERS["seccomp"], SET_MODE_FILTER, FLAG_NEW_LISTENER, program)
    if listener < 0:
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
    return listener


def main() -> None:
    _, path, forbid, intercept, *command = sys.argv
    actions = {name: RET_ERRNO | errno.EPERM for name in forbid.split(",") if name}
    listener = install(actions | {name: RET_USER_NOTIF for name in intercept.split(",") if name})
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.connect(path)
        socket.send_fds(sender, [b"!"], [listener])
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
