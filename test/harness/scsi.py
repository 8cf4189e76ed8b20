"""A virtio-scsi driver (virtio 1.2, 5.6), and a disk on one of its targets."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, IntFlag
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from harness.daemon import Daemon
from harness.disk import Disk, DiskError
from harness.frontend import FrontEnd
from harness.layout import PLAIN, Layout
from harness.orders import QemuScsi
from harness.serving import CONTROLLER
from harness.virtqueue import Queue, Request

CONTROL_QUEUE, EVENT_QUEUE, FIRST_REQUEST_QUEUE = range(3)
HEADER = struct.Struct("<8sQ3x32s")
RESPONSE = struct.Struct("<IIHBB96s")
MANAGEMENT = struct.Struct("<II8sQ")
EVENT = struct.Struct("<I8sI")

GOOD, CHECK_CONDITION, RESERVATION_CONFLICT = 0, 2, 0x18
FUA = 0x08
UNIT_ATTENTION = 6
TEST_UNIT_READY = bytes(6)
SYNCHRONIZE_CACHE = b"\x35" + bytes(9)
READ_CAPACITY_16 = struct.pack(">BB8xI2x", 0x9E, 0x10, 32)


class ScsiFeature(IntFlag):
    HOTPLUG = 1 << 1
    CHANGE = 1 << 2


class Response(IntEnum):
    OK = 0
    BAD_TARGET = 3
    FAILURE = 9
    FUNCTION_REJECTED = 11
    INCORRECT_LUN = 12


class Function(IntEnum):
    ABORT_TASK = 0
    ABORT_TASK_SET = 1
    CLEAR_ACA = 2
    CLEAR_TASK_SET = 3
    NEXUS_RESET = 4
    LUN_RESET = 5
    QUERY_TASK = 6
    QUERY_TASK_SET = 7


class Outcome(NamedTuple):
    response: int
    status: int
    residual: int
    sense_data: bytes
    # The whole buffer, with whatever the device left unwritten.
    buffer: bytes

    @property
    def good(self) -> bool:
        return self.response == Response.OK and self.status == GOOD

    @property
    def data(self) -> bytes:
        if not self.good:
            raise DiskError(self.sense or self.status or self.response, f"{self[:4]}")
        return self.buffer[: max(0, len(self.buffer) - self.residual)]

    @property
    def sense(self) -> int:
        """The key, the code and the qualifier as 0xKKCCQQ, or 0."""
        data = self.sense_data
        if data and data[0] & 0x7F == 0x72:
            return int.from_bytes(data[1:4])
        return int.from_bytes(data[2:3] + data[12:14])


def outcome_of(request: Request) -> Outcome:
    reply = request.wait().reply
    sense_bytes, residual, _, status, response, sense = RESPONSE.unpack_from(reply)
    return Outcome(response, status, residual, sense[:sense_bytes], reply[RESPONSE.size :])


def address(target: int, lun: int = 0) -> bytes:
    return struct.pack(">BBH4x", 1, target, 0x4000 | lun)


def block_cdb(opcode: int, lba: int, count: int, flags: int = 0) -> bytes:
    """In the form of READ and WRITE, at the size that the operation code's group has."""
    if opcode < 0x20:
        return struct.pack(">IBx", opcode << 24 | lba, count)
    form = {1: ">BBIxHx", 2: ">BBIxHx", 4: ">BBQI2x", 5: ">BBII2x"}[opcode >> 5]
    return struct.pack(form, opcode, flags, lba, count)


class ScsiDisk(Disk):
    """LUN 0 of a target. ScsiDisk(disk.front_end, 3) is another target on the same controller.

    Like a guest's driver, result() sends a command again that met a unit attention.
    """

    def __init__(self, front_end: FrontEnd, target: int = 0) -> None:
        self.front_end = front_end
        self.target = target
        self.attentions: list[int] = []
        self._sent: WeakKeyDictionary[Request, tuple[bytes, dict[str, Any]]] = WeakKeyDictionary()
        self._geometry: tuple[int, int] | None = None

    def read_capacity(self) -> tuple[int, int]:
        """Learns the disk's size and its block size. Their first use does this too."""
        reply = self.result(self.submit(READ_CAPACITY_16, read_bytes=32))
        last, block_bytes = struct.unpack_from(">QI", reply)
        self._geometry = ((last + 1) * block_bytes, block_bytes)
        return self._geometry

    @property
    def size_bytes(self) -> int:  # type: ignore[override]
        return (self._geometry or self.read_capacity())[0]

    @property
    def block_bytes(self) -> int:  # type: ignore[override]
        return (self._geometry or self.read_capacity())[1]

    @property
    def queues(self) -> list[Queue]:
        return self.front_end.queues[FIRST_REQUEST_QUEUE:]

    def submit(
        self,
        cdb: bytes,
        *,
        data: bytes = b"",
        read_bytes: int = 0,
        lun: int = 0,
        queue: int = 0,
        layout: Layout = PLAIN,
        kick: bool = True,
    ) -> Request:
        header = HEADER.pack(address(self.target, lun), 0, cdb)
        writable = [RESPONSE.size, read_bytes]
        request = self.queues[queue].submit([header, data], writable, layout, kick)
        self._sent[request] = cdb, {"data": data, "read_bytes": read_bytes, "queue": queue}
        return request

    def command(self, cdb: bytes, **options: Any) -> Outcome:
        """Sends a command once, with the options of submit()."""
        return outcome_of(self.submit(cdb, **options))

    def result(self, request: Request) -> bytes:
        outcome = outcome_of(request)
        if outcome.sense >> 16 != UNIT_ATTENTION:
            return outcome.data
        self.attentions.append(outcome.sense)
        cdb, options = self._sent[request]
        return self.result(self.submit(cdb, **options))

    def _transfer_cdb(self, opcode_10: int, offset: int, size: int) -> bytes:
        assert (offset | size) % self.block_bytes == 0, "these are not whole blocks"
        lba, count = offset // self.block_bytes, size // self.block_bytes
        return block_cdb(opcode_10 + 0x60 * bool(lba >> 32 or count >> 16), lba, count)

    def submit_read(
        self, offset: int, size: int, queue: int = 0, layout: Layout = PLAIN
    ) -> Request:
        cdb = self._transfer_cdb(0x28, offset, size)
        return self.submit(cdb, read_bytes=size, queue=queue, layout=layout)

    def submit_write(
        self, offset: int, data: bytes, queue: int = 0, layout: Layout = PLAIN
    ) -> Request:
        cdb = self._transfer_cdb(0x2A, offset, len(data))
        return self.submit(cdb, data=data, queue=queue, layout=layout)

    def submit_flush(self, queue: int = 0) -> Request:
        return self.submit(SYNCHRONIZE_CACHE, queue=queue)

    def submit_management(self, function: int, lun: int = 0) -> Request:
        header = MANAGEMENT.pack(0, function, address(self.target, lun), 0)
        return self.front_end.queues[CONTROL_QUEUE].submit([header], [1])

    def manage(self, function: int, lun: int = 0) -> int:
        return self.submit_management(function, lun).wait().reply[0]

    def offer_event_buffer(self) -> Request:
        return self.front_end.queues[EVENT_QUEUE].submit([], [EVENT.size])


def event_of(request: Request) -> tuple[int, int, int]:
    """Waits for an event, and returns its type, its target and its reason."""
    kind, where, reason = EVENT.unpack(request.wait().reply)
    assert where[2:] == bytes(6)
    return kind, where[1], reason


def serve_scsi(daemon: Daemon, *bdevs: str, controller: str = CONTROLLER, **params: Any) -> Path:
    """Makes a controller with these bdevs as targets 0, 1 and so on, and returns its socket."""
    daemon.rpc("vhost_create_scsi_controller", ctrlr=controller, **params)
    for bdev in bdevs:
        add_target(daemon, bdev, controller=controller)
    return daemon.socket_path(controller)


def add_target(
    daemon: Daemon, bdev: str, number: int = -1, controller: str = CONTROLLER, **params: Any
) -> int:
    where = {"ctrlr": controller, "scsi_target_num": number, **params}
    return int(daemon.rpc("vhost_scsi_controller_add_target", bdev_name=bdev, **where))


def remove_target(daemon: Daemon, number: int, controller: str = CONTROLLER) -> None:
    daemon.rpc("vhost_scsi_controller_remove_target", ctrlr=controller, scsi_target_num=number)


@contextmanager
def attach_scsi(
    path: Path | str,
    order: type[FrontEnd] = QemuScsi,
    *,
    start: bool = True,
    target: int = 0,
    queue_count: int = 1,
    **options: Any,
) -> Iterator[ScsiDisk]:
    """Like attach_blk(). `queue_count` counts the request queues."""
    options = {"device_features": sum(ScsiFeature), **options}
    with order(path, queue_count=FIRST_REQUEST_QUEUE + queue_count, **options) as front_end:
        front_end.connect()
        if start:
            front_end.start()
        yield ScsiDisk(front_end, target)
        for queue in front_end.queues:
            queue.check()
