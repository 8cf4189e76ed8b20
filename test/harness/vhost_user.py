"""The front end's side of the vhost-user socket: framing, descriptors and each message's payload.

It keeps no device state and imposes no order. send() takes anything, for malformed messages.
"""

import socket
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from pathlib import Path

from harness.memory import Region, SharedFile
from harness.wait import TIMEOUT_S


class Message(IntEnum):
    GET_FEATURES = 1
    SET_FEATURES = 2
    SET_OWNER = 3
    RESET_OWNER = 4
    SET_MEM_TABLE = 5
    SET_LOG_BASE = 6
    SET_LOG_FD = 7
    SET_VRING_NUM = 8
    SET_VRING_ADDR = 9
    SET_VRING_BASE = 10
    GET_VRING_BASE = 11
    SET_VRING_KICK = 12
    SET_VRING_CALL = 13
    SET_VRING_ERR = 14
    GET_PROTOCOL_FEATURES = 15
    SET_PROTOCOL_FEATURES = 16
    GET_QUEUE_NUM = 17
    SET_VRING_ENABLE = 18
    SET_BACKEND_REQ_FD = 21
    GET_CONFIG = 24
    SET_CONFIG = 25
    GET_INFLIGHT_FD = 31
    SET_INFLIGHT_FD = 32
    RESET_DEVICE = 34
    GET_MAX_MEM_SLOTS = 36
    ADD_MEM_REG = 37
    REM_MEM_REG = 38
    SET_STATUS = 39
    GET_STATUS = 40


class Feature(IntFlag):
    """The feature bits that belong to no device type."""

    LOG_ALL = 1 << 26
    ANY_LAYOUT = 1 << 27
    INDIRECT_DESC = 1 << 28
    EVENT_IDX = 1 << 29
    PROTOCOL_FEATURES = 1 << 30
    VERSION_1 = 1 << 32
    RING_PACKED = 1 << 34


class ProtocolFeature(IntFlag):
    MQ = 1 << 0
    LOG_SHMFD = 1 << 1
    REPLY_ACK = 1 << 3
    BACKEND_REQ = 1 << 5
    CONFIG = 1 << 9
    INFLIGHT_SHMFD = 1 << 12
    RESET_DEVICE = 1 << 13
    CONFIGURE_MEM_SLOTS = 1 << 15
    STATUS = 1 << 16


BACKEND_CONFIG_CHANGE = 2

VERSION = 1
FLAG_REPLY = 1 << 2
FLAG_NEED_REPLY = 1 << 3
VRING_NO_FD = 1 << 8
VRING_F_LOG = 1

HEADER = struct.Struct("<III")
U64 = struct.Struct("<Q")
VRING_STATE = struct.Struct("<II")
VRING_ADDR = struct.Struct("<IIQQQQ")
REGION = struct.Struct("<QQQQ")
CONFIG_HEADER = struct.Struct("<III")
INFLIGHT = struct.Struct("<QQHH4x")


class ProtocolError(Exception):
    """The back end broke the vhost-user specification."""


class RefusedError(Exception):
    """The back end answered a message with a failure."""


@dataclass
class Received:
    message: int
    flags: int
    payload: bytes
    fds: list[int]


def pack_region(region: Region) -> bytes:
    return REGION.pack(region.address, region.size, region.user_address, region.offset)


class Channel:
    """Framed messages on a socket, in either direction."""

    def __init__(self, stream: socket.socket) -> None:
        self.socket = stream
        stream.settimeout(TIMEOUT_S)

    def close(self) -> None:
        self.socket.close()

    def send(
        self,
        message: int,
        payload: bytes = b"",
        fds: Sequence[int] = (),
        *,
        flags: int = VERSION,
        size: int | None = None,
    ) -> None:
        data = HEADER.pack(message, flags, len(payload) if size is None else size) + payload
        sent = socket.send_fds(self.socket, [data], fds) if fds else 0
        if sent < len(data):
            self.socket.sendall(data[sent:])

    def receive(self) -> Received:
        """Raises ConnectionError if the back end has hung up."""
        fds: list[int] = []
        message, flags, size = HEADER.unpack(self._receive_exactly(HEADER.size, fds))
        return Received(message, flags, self._receive_exactly(size, fds), fds)

    def _receive_exactly(self, size: int, fds: list[int]) -> bytes:
        data = b""
        while len(data) < size:
            chunk, new_fds, _, _ = socket.recv_fds(self.socket, size - len(data), 8)
            if not chunk:
                raise ConnectionResetError("the back end closed the connection")
            data += chunk
            fds += new_fds
        return data


class Connection(Channel):
    """`flagged` messages carry NEED_REPLY once REPLY_ACK is negotiated."""

    def __init__(self, path: Path | str, flagged: Collection[Message] = ()) -> None:
        super().__init__(socket.socket(socket.AF_UNIX))
        self.flagged = flagged
        self.protocol_features = 0
        try:
            self.socket.connect(str(path))
        except OSError:
            self.close()
            raise

    def _flags(self, message: Message) -> int:
        flagged = self.protocol_features & ProtocolFeature.REPLY_ACK and message in self.flagged
        return VERSION | (FLAG_NEED_REPLY if flagged else 0)

    def _reply_to(self, message: Message) -> Received:
        reply = self.receive()
        if (reply.message, reply.flags & ~FLAG_NEED_REPLY) != (message, VERSION | FLAG_REPLY):
            raise ProtocolError(f"{message.name} was answered with {reply}")
        return reply

    def ask(self, message: Message, payload: bytes = b"", fds: Sequence[int] = ()) -> Received:
        """Sends a message that has a reply of its own."""
        self.send(message, payload, fds, flags=self._flags(message))
        return self._reply_to(message)

    def tell(self, message: Message, payload: bytes = b"", fds: Sequence[int] = ()) -> None:
        """Sends a message that has at most an acknowledgement."""
        flags = self._flags(message)
        self.send(message, payload, fds, flags=flags)
        if flags & FLAG_NEED_REPLY and U64.unpack(self._reply_to(message).payload)[0]:
            raise RefusedError(f"the back end refused {message.name}")

    def get_u64(self, message: Message) -> int:
        return int(U64.unpack(self.ask(message).payload)[0])

    def set_u64(self, message: Message, value: int) -> None:
        self.tell(message, U64.pack(value))

    def sync(self) -> None:
        """Returns once the back end has handled every message so far."""
        self.get_u64(Message.GET_FEATURES)

    def set_protocol_features(self, features: int) -> None:
        self.set_u64(Message.SET_PROTOCOL_FEATURES, features)
        self.protocol_features = features

    def set_mem_table(self, regions: Sequence[Region]) -> None:
        payload = U64.pack(len(regions)) + b"".join(map(pack_region, regions))
        self.tell(Message.SET_MEM_TABLE, payload, [region.fd for region in regions])

    def add_mem_reg(self, region: Region) -> None:
        self.tell(Message.ADD_MEM_REG, U64.pack(0) + pack_region(region), [region.fd])

    def rem_mem_reg(self, region: Region, with_fd: bool = False) -> None:
        fds = [region.fd] if with_fd else []
        self.tell(Message.REM_MEM_REG, U64.pack(0) + pack_region(region), fds)

    def set_log_base(self, log: SharedFile) -> None:
        self.ask(Message.SET_LOG_BASE, U64.pack(log.size) + U64.pack(log.offset), [log.fd])

    def set_vring_state(self, message: Message, index: int, value: int) -> None:
        """SET_VRING_NUM, SET_VRING_BASE or SET_VRING_ENABLE."""
        self.tell(message, VRING_STATE.pack(index, value))

    def set_vring_fd(self, message: Message, index: int, fd: int | None) -> None:
        """SET_VRING_KICK, SET_VRING_CALL or SET_VRING_ERR."""
        if fd is None:
            self.set_u64(message, index | VRING_NO_FD)
        else:
            self.tell(message, U64.pack(index), [fd])

    def set_vring_addr(
        self, index: int, descriptors: int, driver: int, device: int, log_address: int | None = None
    ) -> None:
        """The three areas are user addresses; the log address is guest physical."""
        flags = 0 if log_address is None else VRING_F_LOG
        payload = VRING_ADDR.pack(index, flags, descriptors, device, driver, log_address or 0)
        self.tell(Message.SET_VRING_ADDR, payload)

    def get_vring_base(self, index: int) -> int:
        reply = self.ask(Message.GET_VRING_BASE, VRING_STATE.pack(index, 0))
        replied_index, base = VRING_STATE.unpack(reply.payload)
        if replied_index != index:
            raise ProtocolError(f"asked for the base of ring {index}, got ring {replied_index}")
        return int(base)

    def get_config(self, offset: int, size: int) -> bytes:
        reply = self.ask(Message.GET_CONFIG, CONFIG_HEADER.pack(offset, size, 0) + bytes(size))
        if not reply.payload:
            raise RefusedError("the back end refused GET_CONFIG")
        if len(reply.payload) != CONFIG_HEADER.size + size:
            raise ProtocolError(f"asked for {size} bytes of configuration, got {reply}")
        return reply.payload[CONFIG_HEADER.size :]

    def set_config(self, offset: int, data: bytes, flags: int = 0) -> None:
        self.tell(Message.SET_CONFIG, CONFIG_HEADER.pack(offset, len(data), flags) + data)

    def get_inflight_fd(self, queue_count: int, queue_size: int) -> SharedFile:
        reply = self.ask(Message.GET_INFLIGHT_FD, INFLIGHT.pack(0, 0, queue_count, queue_size))
        size, offset, _, _ = INFLIGHT.unpack(reply.payload)
        if len(reply.fds) != 1 or not size:
            raise ProtocolError(f"GET_INFLIGHT_FD was answered with {reply}")
        return SharedFile(reply.fds[0], size, offset)

    def set_inflight_fd(self, area: SharedFile, queue_count: int, queue_size: int) -> None:
        payload = INFLIGHT.pack(area.size, area.offset, queue_count, queue_size)
        self.tell(Message.SET_INFLIGHT_FD, payload, [area.fd])

    def open_backend_channel(self) -> Channel:
        ours, theirs = socket.socketpair()
        with theirs:
            self.tell(Message.SET_BACKEND_REQ_FD, fds=[theirs.fileno()])
        return Channel(ours)
