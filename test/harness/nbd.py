"""Shorthand for NBD exports and the tools that read them, and a client that can misbehave."""

import json
import socket
import struct
import subprocess
from enum import IntEnum
from pathlib import Path
from typing import Any

from harness.daemon import Daemon
from harness.wait import TIMEOUT_S

SOCKET = "nbd.sock"
ALLOCATION, CHANGED = "base:allocation", "qemu:dirty-bitmap:changed"
FUA, NO_HOLE, REQ_ONE = 1, 2, 8
HOLE = 3


class Option(IntEnum):
    EXPORT_NAME, ABORT, LIST, STARTTLS, INFO, GO = 1, 2, 3, 5, 6, 7
    STRUCTURED_REPLY, LIST_META_CONTEXT, SET_META_CONTEXT = 8, 9, 10


class Reply(IntEnum):
    ACK, SERVER, INFO, META_CONTEXT = 1, 2, 3, 4
    UNSUP, POLICY, INVALID, UNKNOWN = (2**31 + number for number in (1, 2, 3, 6))


class Command(IntEnum):
    READ, WRITE, DISC, FLUSH, TRIM, CACHE, WRITE_ZEROES, BLOCK_STATUS = range(8)


class NbdError(Exception):
    """A refused option or request. `code` is the protocol's."""

    def __init__(self, code: int, message: bytes = b"") -> None:
        super().__init__(f"{code:#x} {message.decode()}")
        self.code = code


def uri(daemon: Daemon, name: str = "e") -> str:
    return f"nbd+unix:///{name}?socket={daemon.dir / SOCKET}"


def export(daemon: Daemon, bdev: str, name: str = "e", **params: Any) -> str:
    """Returns the new export's URI."""
    daemon.rpc("nbd_create_export", name=name, bdev_name=bdev, socket=SOCKET, **params)
    return uri(daemon, name)


def export_info(daemon: Daemon, name: str = "e") -> dict[str, Any]:
    return dict(daemon.rpc("nbd_get_exports", name=name)[0])


def tool(*words: str | Path, stdin: bytes = b"") -> bytes:
    done = subprocess.run(words, input=stdin, capture_output=True, timeout=TIMEOUT_S, check=False)
    assert done.returncode == 0, (words, done.stdout[-2000:], done.stderr)
    return done.stdout


def ranges_in(address: str, context: str, flags: int) -> list[tuple[int, int]]:
    """The offsets and lengths for which nbdinfo shows those flags."""
    extents = json.loads(tool("nbdinfo", "--json", f"--map={context}", address))
    return [(each["offset"], each["length"]) for each in extents if each["type"] == flags]


def counted(text: str) -> bytes:
    return struct.pack(">I", len(text.encode())) + text.encode()


def request_bytes(kind: int, offset: int, length: int, flags: int = 0, cookie: int = 0) -> bytes:
    return struct.pack(">IHHQQI", 0x25609513, flags, kind, cookie, offset, length)


class Client:
    """It has exchanged greetings to begin with. go() ends the handshake."""

    def __init__(self, daemon: Daemon, flags: int = 3) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT_S)
        self.socket.connect(str(daemon.dir / SOCKET))
        assert self.receive(18) == b"NBDMAGICIHAVEOPT\0\3"
        self.socket.sendall(struct.pack(">I", flags))
        self.size = self.flags = self.last_cookie = 0
        self.read_lengths: dict[int, int] = {}

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def receive(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            if not (more := self.socket.recv(length - len(data))):
                raise ConnectionResetError("the server has hung up")
            data += more
        return bytes(data)

    def is_dropped(self) -> bool:
        """Passes over whatever the server has sent, and waits for the end."""
        try:
            while self.socket.recv(1 << 20):
                pass
        except ConnectionResetError:
            pass
        return True

    def send_option(self, option: int, data: bytes = b"") -> None:
        self.socket.sendall(b"IHAVEOPT" + struct.pack(">II", option, len(data)) + data)

    def option(self, option: int, data: bytes = b"") -> list[bytes]:
        """The replies before the last, which must be an acknowledgement."""
        self.send_option(option, data)
        replies = []
        while True:
            magic, echo, kind, length = struct.unpack(">QIII", self.receive(20))
            assert (magic, echo) == (0x3E889045565A9, option)
            replies.append(self.receive(length))
            if kind >> 31:
                raise NbdError(kind, replies[-1])
            if kind == Reply.ACK:
                return replies[:-1]

    def contexts(self, option: int, name: str, *queries: str) -> list[str]:
        data = counted(name) + struct.pack(">I", len(queries)) + b"".join(map(counted, queries))
        return [reply[4:].decode() for reply in self.option(option, data)]

    def go(self, name: str = "e", *contexts: str, structured: bool = True) -> "Client":
        if structured:
            self.option(Option.STRUCTURED_REPLY)
        if contexts:
            assert self.contexts(Option.SET_META_CONTEXT, name, *contexts) == list(contexts)
        [info] = [each for each in self.option(Option.GO, counted(name) + bytes(2)) if not each[1]]
        self.size, self.flags = struct.unpack(">2xQH", info)
        return self

    def submit(
        self, kind: int, offset: int = 0, length: int = 0, data: bytes = b"", flags: int = 0
    ) -> int:
        """Returns the cookie."""
        self.last_cookie += 1
        self.read_lengths[self.last_cookie] = length if kind == Command.READ else 0
        self.socket.sendall(request_bytes(kind, offset, length, flags, self.last_cookie) + data)
        return self.last_cookie

    def reply(self) -> tuple[int, list[bytes]]:
        """The cookie of the next reply, and its payloads."""
        payloads: list[bytes] = []
        while True:
            magic, word, cookie = struct.unpack(">IIQ", self.receive(16))
            if magic == 0x67446698:
                if word:
                    raise NbdError(word)
                return cookie, [self.receive(self.read_lengths.pop(cookie))]
            assert magic == 0x668E33EF
            payload = self.receive(int.from_bytes(self.receive(4), "big"))
            if word & 0x8000:
                raise NbdError(int.from_bytes(payload[:4], "big"), payload[6:])
            payloads.append(payload[8:] if word & 0xFFFF == 1 else payload)
            if word >> 16:
                return cookie, payloads

    def call(self, kind: int, *arguments: Any, **options: Any) -> list[bytes]:
        cookie = self.submit(kind, *arguments, **options)
        echo, payloads = self.reply()
        assert echo == cookie
        return payloads

    def read(self, offset: int, length: int) -> bytes:
        return b"".join(self.call(Command.READ, offset, length))

    def write(self, offset: int, data: bytes, flags: int = 0) -> None:
        self.call(Command.WRITE, offset, len(data), data, flags)

    def flush(self) -> None:
        self.call(Command.FLUSH)

    def status(self, offset: int, length: int, flags: int = 0) -> list[list[tuple[int, ...]]]:
        """For each context, the lengths and flags of its extents."""
        payloads = self.call(Command.BLOCK_STATUS, offset, length, flags=flags)
        return [list(struct.iter_unpack(">II", payload[4:])) for payload in payloads]
