"""A virtio-blk driver (virtio 1.2, 5.2)."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, IntFlag
from pathlib import Path
from typing import Any, NamedTuple

from harness.disk import Disk, DiskError
from harness.frontend import FrontEnd
from harness.layout import PLAIN, Layout
from harness.orders import Qemu
from harness.virtqueue import Queue, Request

SECTOR_BYTES = 512
SERIAL_BYTES = 20
RANGE_MAY_UNMAP = 1

HEADER = struct.Struct("<IIQ")
RANGE = struct.Struct("<QII")
CONFIG = struct.Struct("<QII4xIBBHIBxHIIIIIB")


class BlkFeature(IntFlag):
    SIZE_MAX = 1 << 1
    SEG_MAX = 1 << 2
    RO = 1 << 5
    BLK_SIZE = 1 << 6
    FLUSH = 1 << 9
    TOPOLOGY = 1 << 10
    CONFIG_WCE = 1 << 11
    MQ = 1 << 12
    DISCARD = 1 << 13
    WRITE_ZEROES = 1 << 14


ALL_FEATURES = sum(BlkFeature)


class Command(IntEnum):
    READ = 0
    WRITE = 1
    FLUSH = 4
    GET_ID = 8
    DISCARD = 11
    WRITE_ZEROES = 13


class Status(IntEnum):
    OK = 0
    IOERR = 1
    UNSUPP = 2


class Config(NamedTuple):
    capacity: int
    size_max: int
    seg_max: int
    blk_size: int
    physical_block_exp: int
    alignment_offset: int
    min_io_size: int
    opt_io_size: int
    writeback: int
    num_queues: int
    max_discard_sectors: int
    max_discard_seg: int
    discard_sector_alignment: int
    max_write_zeroes_sectors: int
    max_write_zeroes_seg: int
    write_zeroes_may_unmap: int


def sectors(size: int) -> int:
    assert size % SECTOR_BYTES == 0, f"{size} is not a whole number of sectors"
    return size // SECTOR_BYTES


def pack_range(offset: int, size: int, flags: int = 0) -> bytes:
    return RANGE.pack(sectors(offset), sectors(size), flags)


class BlkDisk(Disk):
    def __init__(self, front_end: FrontEnd) -> None:
        self.front_end = front_end
        self._take_config(front_end.connection.get_config(0, CONFIG.size))

    def _take_config(self, raw: bytes) -> None:
        self.config = Config(*CONFIG.unpack(raw))
        self.size_bytes = self.config.capacity * SECTOR_BYTES
        has_block_size = self.front_end.features & BlkFeature.BLK_SIZE
        self.block_bytes = self.config.blk_size if has_block_size else SECTOR_BYTES

    def wait_for_config_change(self) -> None:
        self._take_config(self.front_end.wait_for_config_change(CONFIG.size))

    @property
    def queues(self) -> list[Queue]:
        return self.front_end.queues

    def submit(
        self,
        command: int,
        sector: int = 0,
        *,
        data: bytes = b"",
        read_bytes: int = 0,
        queue: int = 0,
        layout: Layout = PLAIN,
        kick: bool = True,
    ) -> Request:
        header = HEADER.pack(command, 0, sector)
        return self.queues[queue].submit([header, data], [read_bytes, 1], layout, kick)

    def status(self, request: Request) -> int:
        return request.wait().reply[-1]

    def result(self, request: Request) -> bytes:
        if status := self.status(request):
            raise DiskError(status)
        return request.reply[:-1]

    def submit_read(
        self, offset: int, size: int, queue: int = 0, layout: Layout = PLAIN
    ) -> Request:
        sector = sectors(offset)
        return self.submit(Command.READ, sector, read_bytes=size, queue=queue, layout=layout)

    def submit_write(
        self, offset: int, data: bytes, queue: int = 0, layout: Layout = PLAIN
    ) -> Request:
        return self.submit(Command.WRITE, sectors(offset), data=data, queue=queue, layout=layout)

    def submit_flush(self, queue: int = 0) -> Request:
        return self.submit(Command.FLUSH, queue=queue)

    def discard(self, offset: int, size: int, layout: Layout = PLAIN) -> None:
        self.result(self.submit(Command.DISCARD, data=pack_range(offset, size), layout=layout))

    def write_zeroes(self, offset: int, size: int, flags: int = 0, layout: Layout = PLAIN) -> None:
        data = pack_range(offset, size, flags)
        self.result(self.submit(Command.WRITE_ZEROES, data=data, layout=layout))

    def serial(self, layout: Layout = PLAIN) -> bytes:
        reply = self.result(self.submit(Command.GET_ID, read_bytes=SERIAL_BYTES, layout=layout))
        return reply.split(b"\0")[0]


@contextmanager
def attach_blk(
    path: Path | str, order: type[FrontEnd] = Qemu, *, start: bool = True, **options: Any
) -> Iterator[BlkDisk]:
    """Connects to a controller. `options` are `memory` and the fields of frontend.Options."""
    with order(path, **{"device_features": ALL_FEATURES, **options}) as front_end:
        front_end.connect()
        disk = BlkDisk(front_end)
        if start:
            front_end.start()
        yield disk
        for queue in front_end.queues:
            queue.check()
