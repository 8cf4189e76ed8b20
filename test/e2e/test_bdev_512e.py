"""512-byte sectors on a base with 4096-byte blocks. test_bdev_512e.c has overlapping writes."""

import os
import random

import pytest

from harness.blk import RANGE_MAY_UNMAP, attach_blk
from harness.daemon import RpcError
from harness.host import CORES
from harness.load import Load
from harness.memory import GIB, KIB, MIB
from harness.move import move
from harness.scsi import READ_CAPACITY_16, attach_scsi, serve_scsi
from harness.serving import BDEV, CONTROLLER, create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, TWO_REACTORS, attach, crash, delay, serve
from harness.wait import wait_until

DATA = random.Random(512).randbytes(MIB)


def stack(daemon, kind="uring", **options):
    base = create_bdev(daemon, kind, block_bytes=4096, **options)
    return daemon.rpc("bdev_512e_create", name="small", base_bdev_name=base)


def transfers(daemon):
    stats = iostat(daemon)
    return stats["num_read_ops"], stats["num_write_ops"]


def test_guests_are_told_both_sizes(daemon):
    bdev = stack(daemon, size=MIB)
    with attach_blk(serve_blk(daemon, bdev, "blk")) as disk:
        assert (disk.block_bytes, disk.config.physical_block_exp) == (512, 3)
        assert (disk.size_bytes, disk.config.min_io_size) == (MIB, 8)
        os.truncate(image_path(daemon), 2 * MIB)
        daemon.rpc("bdev_uring_rescan", name=BDEV)
        wait_until(lambda: disk.wait_for_config_change() or disk.size_bytes == 2 * MIB, "growth")
    with attach_scsi(serve_scsi(daemon, bdev)) as disk:
        assert disk.block_bytes == 512
        assert disk.command(READ_CAPACITY_16, read_bytes=32).data[13] == 3


@pytest.mark.slow
def test_locks_are_taken_only_around_partial_writes(daemon):
    daemon.rpc("log_set_flag", flag="bdev_512e")
    with attach_blk(serve_blk(daemon, stack(daemon))) as disk:
        reads, _ = transfers(daemon)
        disk.write(0, DATA[: 8 * KIB])
        assert disk.read(512, 1024) == DATA[512:1536]
        assert transfers(daemon) == (reads + 1, 1)
        assert "writes take locks" not in daemon.log
        for times in (1, 2):
            disk.write(512, DATA[:512])
            assert transfers(daemon) == (reads + 1 + times, 1 + times)
            assert daemon.log.count("writes take locks") == times
            wait_until(lambda n=times: daemon.log.count("are forwarded") == n, "the quiet")


@pytest.mark.parametrize("kind", ["uring", "malloc"])
@pytest.mark.parametrize(("start", "end"), [(512, 1024), (3584, 4608), (1536, 700 * KIB + 512)])
def test_zeroing_and_discards_keep_to_their_sectors(daemon, kind, start, end):
    with attach_blk(serve_blk(daemon, stack(daemon, kind))) as disk:
        for flags in (0, RANGE_MAY_UNMAP):
            disk.write(0, DATA)
            disk.write_zeroes(start, end - start, flags)
            assert disk.read(0, MIB) == DATA[:start] + bytes(end - start) + DATA[end:]
        disk.write(0, DATA)
        disk.discard(start, end - start)
        first, last = -(-start // 4096) * 4096, end // 4096 * 4096
        freed = max(0, last - first)
        assert disk.read(0, MIB) == DATA[:first] + bytes(freed) + DATA[first + freed :]


def test_a_long_zeroing_waits_once_for_a_limit_on_the_base(daemon):
    """It has 128 parts, each of which would otherwise wait for a second."""
    with attach_blk(serve_blk(daemon, stack(daemon, "null", size=4 * GIB))) as disk:
        daemon.rpc("bdev_set_qos_limit", name=BDEV, w_mbytes_per_sec=1)
        disk.write_zeroes(512, 2 * GIB)
        assert iostat(daemon)["bytes_written"] == 2 * 4096  # the blocks at its ends


def test_a_copy_skips_the_holes_of_the_base(daemon):
    with attach_blk(serve_blk(daemon, stack(daemon))) as disk:
        disk.write(MIB + 512, DATA[:1024])
    daemon.rpc("vhost_delete_controller", ctrlr=CONTROLLER)
    daemon.rpc("bdev_copy", src_name="small", dst_name=create_bdev(daemon, "uring", "Copy"))
    assert image_path(daemon, "Copy").read_bytes() == image_path(daemon).read_bytes()
    assert iostat(daemon)["bytes_read"] < 2 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["blk", "scsi"])
def test_kills_amid_partial_writes_harm_no_neighbour(start_daemon, protocol):
    """Requests share blocks but no sector, on a disk of 16 blocks, from two reactors."""
    daemon = start_daemon(*STATE_FILE, *TWO_REACTORS)
    base = delay(daemon, create_bdev(daemon, "uring", size=64 * KIB, block_bytes=4096), 200, 200)
    daemon.rpc("bdev_512e_create", name="small", base_bdev_name=base)
    socket = serve(daemon, protocol, "small")
    for queue, core in enumerate(CORES, 2 * (protocol == "scsi")):
        daemon.rpc("queue_pin", ctrlr=CONTROLLER, queue=queue, lcore=core)
    with attach(protocol, socket, queue_count=2) as disk:
        with Load(disk, max_request_bytes=5 * KIB) as load:
            for _ in range(8):
                load.wait_for_progress(60)
                crash(daemon)
                disk.front_end.reconnect()
        assert image_path(daemon).read_bytes() == load.model


@pytest.mark.slow
@pytest.mark.parametrize(("source", "block_bytes"), [(BDEV, 4096), (BDEV, 512), ("small", 512)])
def test_it_or_its_base_moves_amid_partial_writes(start_daemon, source, block_bytes):
    daemon = start_daemon(*STATE_FILE, *TWO_REACTORS)
    socket = serve_blk(daemon, stack(daemon, size=MIB))
    create_bdev(daemon, "uring", "New", size=MIB, block_bytes=block_bytes)
    with attach("blk", socket) as disk, Load(disk) as load:
        load.wait_for_progress()
        move(daemon, source, "New", mbytes_per_sec=4)
        load.wait_for_progress()
        crash(daemon)
        disk.front_end.reconnect()
        load.wait_for_progress()
    assert image_path(daemon, "New").read_bytes() == load.model


def test_it_comes_and_goes_with_its_base_until_it_is_deleted(daemon):
    def names():
        return [bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")]

    stack(daemon, "malloc")
    with pytest.raises(RpcError, match="a 512e bdev"):
        serve_blk(daemon, BDEV)
    with pytest.raises(RpcError, match="File exists"):
        daemon.rpc("bdev_512e_create", name=BDEV, base_bdev_name="small")
    daemon.rpc("bdev_malloc_delete", name=BDEV)
    assert names() == []
    create_bdev(daemon, block_bytes=4096)
    assert names() == [BDEV, "small"]
    with pytest.raises(RpcError, match="No such device"):
        daemon.rpc("bdev_512e_delete", name=BDEV)
    daemon.rpc("bdev_512e_delete", name="small")
    assert names() == [BDEV]
