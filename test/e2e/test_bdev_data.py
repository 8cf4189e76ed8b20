"""Data through the bdevs that have no file behind them."""

import random

import pytest

from harness.blk import attach_blk
from harness.disk import DiskError
from harness.layout import Layout, pieces_of
from harness.load import Load
from harness.memory import KIB, MIB
from harness.serving import BDEV, DISK_BYTES, create_bdev, serve_blk, serve_new


@pytest.mark.parametrize("kind", ["malloc", "split"])
def test_small_and_large_transfers(daemon, kind):
    with attach_blk(serve_new(daemon, kind)) as disk:
        Load(disk).run(500)
        data = random.randbytes(MIB + 512)
        disk.write(512, data, layout=Layout(pieces_of(100_001)))
        assert disk.read(512, len(data), layout=Layout(pieces_of(77_777))) == data


@pytest.mark.parametrize("clear", ["discard", "write_zeroes"])
def test_malloc_zeroes_exactly_the_range(daemon, clear):
    with attach_blk(serve_new(daemon)) as disk:
        disk.write(0, b"x" * MIB)
        getattr(disk, clear)(512, 700 * KIB)
        assert disk.read(0, MIB) == (b"x" * 512 + bytes(700 * KIB)).ljust(MIB, b"x")


def test_parts_are_consecutive_and_closed_off(daemon):
    half = DISK_BYTES // 2
    create_bdev(daemon)
    for part in daemon.rpc("bdev_split_create", base_bdev=BDEV, split_count=2):
        with attach_blk(serve_blk(daemon, part, part)) as disk:
            for offset in (0, half - 512):
                disk.write(offset, part[-1].encode() * 512)
            with pytest.raises(DiskError):
                disk.write(half - 512, b"x" * 1024)
    daemon.rpc("bdev_split_delete", base_bdev=BDEV)
    with attach_blk(serve_blk(daemon, BDEV)) as disk:
        assert disk.read(half - 512, 1024) == b"0" * 512 + b"1" * 512
        assert disk.read(0, 1024) == b"0" * 512 + bytes(512)


def test_the_base_goes_while_a_part_is_in_use(daemon):
    with attach_blk(serve_new(daemon, "split")) as disk:
        requests = [disk.submit_read(0, 64 * KIB) for _ in range(16)]
        daemon.rpc("bdev_malloc_delete", name=BDEV)
        for request in requests:
            request.wait()
        with pytest.raises(DiskError):
            disk.read(0, 512)
    assert daemon.rpc("bdev_get_bdevs") == []
