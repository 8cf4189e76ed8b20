"""An NVMe/TCP host, with every byte open to a test, and the calls that serve it."""

import itertools
import socket
import struct
from dataclasses import dataclass, field
from typing import Any, Self

from harness.daemon import Daemon
from harness.nvme_host import (
    ASYNC_EVENT,
    BLOCK_BYTES,
    CC,
    CSTS,
    ENABLED,
    GET_LOG,
    IDENTIFY,
    NQN,
    READ,
    READY,
    SET_FEATURES,
    WRITE,
    add_namespace,
)
from harness.wait import TIMEOUT_S, wait_until

DISCOVERY = "nqn.2014-08.org.nvmexpress.discovery"
HOST = "nqn.2024-01.org.example:host"

IC_REQUEST, IC_RESPONSE, H2C_TERMINATE, C2H_TERMINATE, CAPSULE, RESPONSE = range(6)
H2C_DATA, C2H_DATA, R2T = 6, 7, 9
HEADER_DIGEST, DATA_DIGEST, LAST, SUCCESS = 1, 2, 4, 8
FABRICS, PROPERTY_SET, CONNECT, PROPERTY_GET, KEEP_ALIVE = 0x7F, 0, 1, 4, 0x18
IN_CAPSULE, BY_TRANSPORT = 0x01, 0x5A
BUSY, INVALID_PARAMETERS, INVALID_HOST = 0x181, 0x182, 0x184
CAPSULE_DATA_BYTES = 4096

HEADER = struct.Struct("<BBBBI")
COMMAND = struct.Struct("<BBHI16xQI3xB6I")
TRANSFER = struct.Struct("<HHII4x")


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_of_byte(value) for value in range(256)]


def digest(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRC_TABLE[crc & 0xFF ^ byte]
    return struct.pack("<I", crc ^ 0xFFFFFFFF)


def listen(daemon: Daemon, nqn: str = NQN, traddr: str = "127.0.0.1", **params: Any) -> Any:
    """Listens on a port that the kernel chooses, and returns that address."""
    address = {"trtype": "TCP", "traddr": traddr, "trsvcid": "0"}
    daemon.rpc("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address, **params)
    return daemon.rpc("nvmf_subsystem_get_listeners", nqn=nqn)[-1]["address"]


def serve_tcp(daemon: Daemon, *bdevs: str, nqn: str = NQN, **params: Any) -> Any:
    """Makes a subsystem of these bdevs, by default for any host, and returns its address."""
    if not daemon.rpc("nvmf_get_transports", trtype="TCP"):
        daemon.rpc("nvmf_create_transport", trtype="TCP")
    daemon.rpc("nvmf_create_subsystem", nqn=nqn, **{"allow_any_host": True, **params})
    for bdev in bdevs:
        add_namespace(daemon, bdev, nqn)
    return listen(daemon, nqn)


def connect_data(nqn: str, host: str, controller: int = 0xFFFF) -> bytes:
    return struct.pack("<16sH238x256s256s256x", b"i" * 16, controller, nqn.encode(), host.encode())


class RefusedError(Exception):
    def __init__(self, answer: "Answer") -> None:
        super().__init__(f"Connect gave status {answer.status:#x}")
        self.answer = answer


@dataclass
class Answer:
    cid: int
    status: int = 0
    result: int = 0
    may_retry: bool = True
    data: bytes = field(default=b"", repr=False)


class Connection:
    """Begins as a bare socket; then come initialize() and connect()."""

    def __init__(self, address: Any, digests: int = 0, alignment: int = 4) -> None:
        self.socket = socket.create_connection(
            (address["traddr"], int(address["trsvcid"])), TIMEOUT_S
        )
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.digests, self.alignment = digests, alignment
        self._cids = itertools.cycle(range(1 << 16))
        self._unsent: dict[int, bytes] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.socket.close()

    def pdu(self, kind: int, fields: bytes, data: bytes = b"") -> bytes:
        flags = self.digests if data else self.digests & HEADER_DIGEST
        tail = data + (digest(data) if flags & DATA_DIGEST else b"")
        length = HEADER.size + len(fields)
        start = length + 4 * (flags & HEADER_DIGEST)
        header = HEADER.pack(kind, flags, length, start if data else 0, start + len(tail)) + fields
        return header + (digest(header) if flags & HEADER_DIGEST else b"") + tail

    def capsule(
        self, opcode: int, *dwords: int, nsid: int = 0, size: int = 0, data: bytes = b""
    ) -> bytes:
        """`dwords` begin with the tenth. `data` goes in the capsule, and `size` bytes do not."""
        self.cid = next(self._cids)
        sgl = (0, len(data), IN_CAPSULE) if data else (0, size, BY_TRANSPORT)
        command = COMMAND.pack(opcode, 0x40, self.cid, nsid, *sgl, *(*dwords, *[0] * 6)[:6])
        return self.pdu(CAPSULE, command, data)

    def data_pdu(self, cid: int, tag: int, offset: int, data: bytes) -> bytes:
        return self.pdu(H2C_DATA, TRANSFER.pack(cid, tag, offset, len(data)), data)

    def _receive(self, size: int) -> bytes:
        received = b""
        while len(received) < size:
            if not (more := self.socket.recv(size - len(received))):
                raise ConnectionResetError("the target has closed the connection")
            received += more
        return received

    def receive(self) -> tuple[int, int, bytes, bytes]:
        """A PDU's type, flags, own fields and data, with its digests checked."""
        pdu = self._receive(HEADER.size)
        kind, flags, length, start, total = HEADER.unpack(pdu)
        pdu += self._receive(total - HEADER.size)
        if kind in (IC_RESPONSE, C2H_TERMINATE):
            return kind, flags, pdu[HEADER.size : length], pdu[length:]
        assert flags & 3 == (self.digests if start else self.digests & HEADER_DIGEST)
        assert not flags & HEADER_DIGEST or pdu[length : length + 4] == digest(pdu[:length])
        assert not start % self.alignment
        data = pdu[start : total - 2 * (flags & DATA_DIGEST)] if start else b""
        assert not flags & DATA_DIGEST or pdu[-4:] == digest(data)
        return kind, flags, pdu[HEADER.size : length], data

    def submit(self, opcode: int, *dwords: int, later: bytes = b"", **fields: Any) -> int:
        """wait() sends `later` when it is asked for. Returns the command's ID."""
        self.socket.sendall(self.capsule(opcode, *dwords, **{"size": len(later), **fields}))
        self._unsent[self.cid] = later
        return self.cid

    def wait(self) -> Answer:
        data = b""
        while True:
            kind, flags, fields, more = self.receive()
            if kind == RESPONSE:
                result, cid, status = struct.unpack("<Q4xHH", fields)
                return Answer(cid, status >> 1 & 0x7FF, result, not status >> 15, data)
            assert kind in (R2T, C2H_DATA), f"a PDU of type {kind}: {fields.hex()}"
            cid, tag, offset, length = TRANSFER.unpack(fields)
            data += more
            if flags & SUCCESS:
                return Answer(cid, data=data)
            for at in range(offset, offset + length if kind == R2T else 0, 20480):
                self.socket.sendall(self.data_pdu(cid, tag, at, self._unsent[cid][at : at + 20480]))

    def run(self, opcode: int, *dwords: int, **fields: Any) -> Answer:
        cid = self.submit(opcode, *dwords, **fields)
        answer = self.wait()
        assert answer.cid == cid
        return answer

    def check(self, opcode: int, *dwords: int, **fields: Any) -> Answer:
        answer = self.run(opcode, *dwords, **fields)
        assert not answer.status, f"opcode {opcode:#x} gave status {answer.status:#x}"
        return answer

    def initialize(self) -> Self:
        fields = struct.pack("<HBB116x", 0, self.alignment // 4 - 1, self.digests)
        self.socket.sendall(HEADER.pack(IC_REQUEST, 0, 128, 0, 128) + fields)
        kind, _, fields, _ = self.receive()
        assert (kind, fields[3]) == (IC_RESPONSE, self.digests)
        return self

    def submit_write(self, block: int, data: bytes, nsid: int = 1) -> int:
        way: Any = {"data" if len(data) <= CAPSULE_DATA_BYTES else "later": data}
        return self.submit(WRITE, block, 0, len(data) // BLOCK_BYTES - 1, nsid=nsid, **way)

    def _take_asks(self) -> list[tuple[int, int]]:
        """The ID and tag of each R2T so far. One may follow the answer to a later command."""
        asks = []
        for _ in range(2):
            self.submit(READ, nsid=1, size=BLOCK_BYTES)
            while (pdu := self.receive())[0] == R2T:
                asks.append(TRANSFER.unpack(pdu[2])[:2])
        return asks

    def answer_asks(self, asks: list[tuple[int, int]]) -> None:
        for cid, tag in asks:
            self.socket.sendall(self.data_pdu(cid, tag, 0, self._unsent[cid]))

    def crowd(self, data: bytes, size: int) -> list[tuple[int, int]]:
        """Begins writes of `size` until the target holds R2Ts back. Returns those that came."""
        starts, asks = range(0, len(data), size), []

        def holds_back() -> bool:
            # The target's window grows with the round trip, which late acknowledgements lengthen.
            for _ in range(50):
                self.submit(READ, nsid=1, size=BLOCK_BYTES)
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                self.wait()
            cids = [self.submit_write(at // BLOCK_BYTES, data[at : at + size]) for at in starts]
            asks[:] = self._take_asks()
            assert [cid for cid, _ in asks] == cids[: len(asks)]
            if len(asks) < len(cids):
                return True
            self.answer_asks(asks)
            assert not any(self.wait().status for _ in cids)
            return False

        wait_until(holds_back, "the target to hold an R2T back")
        return asks

    def write(self, block: int, data: bytes, nsid: int = 1) -> None:
        assert self.submit_write(block, data, nsid) == (answer := self.wait()).cid
        assert not answer.status

    def read(self, block: int, size: int, nsid: int = 1) -> bytes:
        return self.check(READ, block, 0, size // BLOCK_BYTES - 1, nsid=nsid, size=size).data

    def wait_for_end(self) -> int | None:
        """Reads until the target closes. Returns the fatal error that it has reported, if any."""
        status = None
        try:
            while True:
                kind, _, fields, _ = self.receive()
                if kind == C2H_TERMINATE:
                    status = fields[0]
        except ConnectionResetError:
            return status


class TcpHost:
    """Has a controller from the start. start() then enables it and connects queue 1."""

    def __init__(
        self,
        address: Any,
        nqn: str = NQN,
        host: str = HOST,
        keep_alive_ms: int = 0,
        by_r2t: bool = False,
        **terms: int,
    ) -> None:
        self.address, self.nqn, self.host, self.terms = address, nqn, host, terms
        self.by_r2t, self.id = by_r2t, 0xFFFF
        self._connections: list[Connection] = []
        try:
            self.admin = self.connect(0, 32, keep_alive_ms)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        for connection in self._connections:
            connection.socket.close()

    def connect(self, number: int, size: int = 64, keep_alive_ms: int = 0) -> Connection:
        connection = Connection(self.address, **self.terms)
        self._connections.append(connection)
        data = connect_data(self.nqn, self.host, self.id)
        way: Any = {"later" if self.by_r2t else "data": data}
        answer = connection.initialize().run(
            FABRICS, number << 16, size - 1, keep_alive_ms, nsid=CONNECT, **way
        )
        if answer.status:
            raise RefusedError(answer)
        self.id = answer.result & 0xFFFF
        return connection

    @property
    def status(self) -> int:
        return self.admin.check(FABRICS, 0, CSTS, nsid=PROPERTY_GET).result

    def configure(self, value: int, status: int) -> None:
        self.admin.check(FABRICS, 0, CC, value, nsid=PROPERTY_SET)
        wait_until(lambda: self.status == status, f"controller status {status:#x}")

    def start(self) -> Self:
        self.configure(ENABLED, READY)
        if self.nqn != DISCOVERY:
            self.io = self.connect(1)
        return self

    def identify(self, cns: int, nsid: int = 0) -> bytes:
        return self.admin.check(IDENTIFY, cns, nsid=nsid, size=4096).data

    def log(self, number: int, size: int = 4096, offset: int = 0) -> bytes:
        return self.admin.check(GET_LOG, size // 4 - 1 << 16 | number, 0, offset, size=size).data

    def ask_for_event(self) -> None:
        """Returns once the controller has the request."""
        self.admin.submit(ASYNC_EVENT)
        self.admin.check(SET_FEATURES, 0x0B, 0x80000900)
