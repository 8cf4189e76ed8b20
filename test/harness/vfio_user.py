"""A vfio-user client, written from the specification: what a monitor is to a PCI function."""

import itertools
import json
import mmap
import os
import socket
import struct
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

from harness.memory import Region
from harness.wait import TIMEOUT_S

HEADER = struct.Struct("<HHIII")
ACCESS = struct.Struct("<QII")
REGION_INFO = struct.Struct("<IIIIQQ")
NO_REPLY, ERROR = 1 << 4, 1 << 5
BAR0, MSIX_BAR, CONFIG = 0, 4, 7
INTX, MSIX = 0, 2
DATA_NONE, DATA_BOOL, DATA_EVENTFD, MASK, UNMASK, TRIGGER = (1 << bit for bit in range(6))


class Command(IntEnum):
    VERSION = 1
    DMA_MAP = 2
    DMA_UNMAP = 3
    GET_INFO = 4
    GET_REGION_INFO = 5
    GET_IRQ_INFO = 7
    SET_IRQS = 8
    REGION_READ = 9
    REGION_WRITE = 10
    RESET = 13


class RefusedError(Exception):
    """An error reply."""

    def __init__(self, errno: int) -> None:
        super().__init__(os.strerror(errno))
        self.errno = errno


class Client:
    def __init__(self, path: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT_S)
        self.socket.connect(str(path))
        self.received_fds: list[int] = []
        self._ids = itertools.cycle(range(1 << 16))

    def close(self) -> None:
        self.socket.close()
        while self.received_fds:
            os.close(self.received_fds.pop())

    def send(
        self, command: int, payload: bytes = b"", fds: Sequence[int] = (), flags: int = 0
    ) -> None:
        header = HEADER.pack(next(self._ids), command, HEADER.size + len(payload), flags, 0)
        socket.send_fds(self.socket, [header + payload], fds)

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            part, fds, _, _ = socket.recv_fds(self.socket, size - len(data), 1)
            if not part:
                raise ConnectionResetError("the server closed the connection")
            data += part
            self.received_fds += fds
        return data

    def reply(self) -> bytes:
        _, _, size, flags, errno = HEADER.unpack(self._receive(HEADER.size))
        payload = self._receive(size - HEADER.size)
        if flags & ERROR:
            raise RefusedError(errno)
        return payload

    def call(self, command: int, payload: bytes = b"", fds: Sequence[int] = ()) -> bytes:
        self.send(command, payload, fds)
        return self.reply()

    def greet(self, minor: int = 0, **capabilities: object) -> tuple[int, dict[str, object]]:
        """Returns the server's minor version and capabilities."""
        text = json.dumps({"capabilities": capabilities}).encode() + b"\0"
        reply = self.call(Command.VERSION, struct.pack("<HH", 0, minor) + text)
        return struct.unpack_from("<H", reply, 2)[0], json.loads(reply[4:-1])["capabilities"]

    def map(self, region: Region, flags: int = 3) -> None:
        payload = struct.pack("<IIQQQ", 32, flags, region.offset, region.address, region.size)
        self.call(Command.DMA_MAP, payload, [region.fd])

    def send_unmap(self, address: int, size: int) -> None:
        self.send(Command.DMA_UNMAP, struct.pack("<IIQQ", 24, 0, address, size))

    def unmap(self, address: int, size: int) -> None:
        self.send_unmap(address, size)
        self.reply()

    def read(self, region: int, offset: int, size: int = 4) -> int:
        reply = self.call(Command.REGION_READ, ACCESS.pack(offset, region, size))
        return int.from_bytes(reply[ACCESS.size :], "little")

    def write(self, region: int, offset: int, value: int, size: int = 4) -> None:
        """Posted, as QEMU's are."""
        payload = ACCESS.pack(offset, region, size) + value.to_bytes(size, "little")
        self.send(Command.REGION_WRITE, payload, flags=NO_REPLY)

    def set_irqs(self, index: int, flags: int, start: int, count: int, *fds: int) -> None:
        self.call(Command.SET_IRQS, struct.pack("<5I", 20, flags, index, start, count), fds)

    def map_bar0(self) -> mmap.mmap | None:
        """The part of BAR 0 that can be mapped, if any."""
        reply = self.call(Command.GET_REGION_INFO, REGION_INFO.pack(64, 0, BAR0, 0, 0, 0))
        if len(reply) == REGION_INFO.size:
            return None
        offset, size = struct.unpack_from("<QQ", reply, 48)
        return mmap.mmap(
            self.received_fds[-1], size, offset=REGION_INFO.unpack_from(reply)[5] + offset
        )
