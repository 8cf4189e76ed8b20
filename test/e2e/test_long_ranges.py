"""Windows takes a disk's limit in sectors for one in blocks, and so clears 16 GiB at a time."""

import struct

import pytest

from harness.blk import RANGE_MAY_UNMAP
from harness.disk import DiskError
from harness.lvol import create_volume
from harness.memory import GIB, MIB
from harness.scsi import block_cdb
from harness.serving import create_bdev
from harness.survival import attach, serve

BLOCK = 4096
LONGEST = 16 * GIB
DATA = b"x" * BLOCK


def clear(disk, protocol, how, offset, size):
    if protocol == "blk" and how == "discard":
        disk.discard(offset, size)
    elif protocol == "blk":
        disk.write_zeroes(offset, size, RANGE_MAY_UNMAP)
    elif how == "discard":
        ranges = struct.pack(">HH4xQI4x", 22, 16, offset // BLOCK, size // BLOCK)
        disk.result(disk.submit(block_cdb(0x42, 0, len(ranges)), data=ranges))
    else:
        write_same = block_cdb(0x93, offset // BLOCK, size // BLOCK, flags=0x08)
        disk.result(disk.submit(write_same, data=bytes(BLOCK)))


def create_large(daemon, kind):
    if kind != "volume":
        return create_bdev(daemon, kind, size=LONGEST + 4 * MIB, block_bytes=BLOCK)
    base = create_bdev(daemon, "uring", size=128 * MIB, block_bytes=BLOCK)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="lvs")
    return create_volume(daemon, "v", LONGEST // MIB + 4)


@pytest.mark.parametrize("protocol", ["blk", "scsi"])
@pytest.mark.parametrize(
    ("kind", "limits"),
    [("uring", {"w_mbytes_per_sec": 20}), ("aio", {}), ("volume", {"rw_ios_per_sec": 1000})],
)
def test_they_clear_their_range_and_no_more(daemon, protocol, kind, limits):
    """Were it paid for by the byte or by the piece, the next write would wait for minutes."""
    bdev = create_large(daemon, kind)
    if limits:
        daemon.rpc("bdev_set_qos_limit", name=bdev, **limits)
    start, end = MIB, MIB + LONGEST
    inside, outside = (start, 4 * GIB, 9 * GIB, end - BLOCK), (start - BLOCK, end)
    with attach(protocol, serve(daemon, protocol, bdev)) as disk:
        for how in ("discard", "zero"):
            for offset in inside + outside:
                disk.write(offset, DATA)
            with pytest.raises(DiskError):
                clear(disk, protocol, how, start, LONGEST + BLOCK)
            clear(disk, protocol, how, start, LONGEST)
            assert {disk.read(offset, BLOCK) for offset in inside} == {bytes(BLOCK)}
            assert {disk.read(offset, BLOCK) for offset in outside} == {DATA}
