"""What a virtio-blk driver sees: the configuration, each command, and changes to the bdev."""

import os
import random

import pytest

from harness.blk import (
    ALL_FEATURES,
    CONFIG,
    RANGE,
    RANGE_MAY_UNMAP,
    SECTOR_BYTES,
    BlkFeature,
    Command,
    Status,
    attach_blk,
    pack_range,
)
from harness.disk import DiskError
from harness.load import Load
from harness.memory import KIB, MIB
from harness.serving import (
    BDEV,
    DISK_BYTES,
    create_bdev,
    image_path,
    iostat,
    serve_blk,
    serve_new,
)
from harness.vhost_user import Feature
from harness.virtqueue import POISON
from harness.wait import wait_until

KINDS_WITH_DATA = ["malloc", "split", "uring", "aio"]
DATA = random.Random(0).randbytes(MIB)


@pytest.mark.parametrize("block_bytes", [512, 4096])
@pytest.mark.parametrize("kind", KINDS_WITH_DATA)
def test_verified_load(daemon, kind, block_bytes):
    with attach_blk(serve_new(daemon, kind, block_bytes=block_bytes), queue_count=2) as disk:
        assert (disk.size_bytes, disk.block_bytes) == (DISK_BYTES, block_bytes)
        load = Load(disk, offset=DISK_BYTES - 2 * MIB, max_request_bytes=64 * KIB)
        load.run(400)
        if kind in ("uring", "aio"):
            assert image_path(daemon).read_bytes() == bytes(load.offset) + load.model


def test_splits_do_not_overlap(daemon):
    second = create_bdev(daemon, "split", size=MIB)
    with (
        attach_blk(serve_blk(daemon, f"{BDEV}p0", "a")) as one,
        attach_blk(serve_blk(daemon, second, "b")) as other,
        Load(one, seed=1) as load,
    ):
        Load(other, seed=2).run(300)
        load.wait_for_progress()


def test_null_reads_leave_the_buffer_alone(daemon):
    with attach_blk(serve_new(daemon, "null")) as disk:
        disk.write(0, DATA[: 4 * KIB])
        assert disk.read(0, 4 * KIB) == POISON * 4 * KIB


def test_offsets_past_2_tib_are_not_truncated(daemon):
    size = 3 << 40
    with attach_blk(serve_new(daemon, "uring", size=size)) as disk:
        assert disk.size_bytes == size
        disk.write(size - 4 * KIB, DATA[: 4 * KIB])
    with image_path(daemon).open("rb") as image:
        image.seek(size - 4 * KIB)
        assert image.read() == DATA[: 4 * KIB]


def test_features_and_configuration(daemon):
    bdev = daemon.rpc(
        "bdev_malloc_create", name=BDEV, num_blocks=2048, block_size=512, physical_block_size=4096
    )
    with attach_blk(serve_blk(daemon, bdev)) as disk:
        expected = (
            BlkFeature.SEG_MAX
            | BlkFeature.BLK_SIZE
            | BlkFeature.FLUSH
            | BlkFeature.TOPOLOGY
            | BlkFeature.MQ
            | BlkFeature.DISCARD
            | BlkFeature.WRITE_ZEROES
            | Feature.ANY_LAYOUT
            | Feature.INDIRECT_DESC
            | Feature.EVENT_IDX
            | Feature.VERSION_1
            | Feature.RING_PACKED
        )
        assert disk.front_end.offered_features & (expected | BlkFeature.RO) == expected
        config = disk.config
        assert (config.capacity, config.blk_size, config.physical_block_exp) == (2048, 512, 3)
        # A direct chain must fit QEMU's default ring of 128, with its header and status.
        assert config.seg_max == 126
        assert min(config.max_discard_sectors, config.max_write_zeroes_sectors) >= 2048
        assert min(config.max_discard_seg, config.max_write_zeroes_seg) >= 1
        # SeaBIOS keeps this count in 16 bits, and loops for ever on 0.
        assert not config.size_max or config.size_max * config.seg_max // SECTOR_BYTES % 0x10000


def test_any_part_of_the_configuration_can_be_read(daemon):
    with attach_blk(serve_new(daemon)) as disk:
        connection = disk.front_end.connection
        whole = connection.get_config(0, 256)
        assert CONFIG.unpack_from(whole) == disk.config
        assert whole[128:] == bytes(128)
        for offset, size in ((0, 8), (20, 4), (35, 3), (0, 60), (250, 6)):
            assert connection.get_config(offset, size) == whole[offset : offset + size]
        # Where cloud-hypervisor looked before version 51.
        assert connection.get_config(0x100, 60) == whole[:60]


@pytest.mark.parametrize("name", ["Short", "A-name-of-more-than-twenty-bytes"])
def test_serial_is_the_bdev_name(daemon, name):
    with attach_blk(serve_new(daemon, name=name)) as disk:
        assert disk.serial() == name.encode()[:20]


def test_read_only(daemon):
    image_path(daemon).write_bytes(DATA)
    bdev = create_bdev(daemon, "uring", size=MIB)
    # A driver that ignores the feature must not get through either.
    features = ALL_FEATURES ^ BlkFeature.RO
    with attach_blk(serve_blk(daemon, bdev, readonly=True), device_features=features) as disk:
        assert disk.front_end.offered_features & BlkFeature.RO
        assert disk.status(disk.submit_write(0, bytes(4 * KIB))) == Status.IOERR
        for command in (Command.DISCARD, Command.WRITE_ZEROES):
            request = disk.submit(command, data=pack_range(0, MIB))
            assert disk.status(request) in (Status.IOERR, Status.UNSUPP)
        assert disk.read(0, MIB) == DATA
    assert image_path(daemon).read_bytes() == DATA


@pytest.mark.parametrize("kind", KINDS_WITH_DATA)
def test_discard_and_write_zeroes_keep_to_their_range(daemon, kind):
    start, end = 3 * SECTOR_BYTES, 700 * KIB + SECTOR_BYTES
    with attach_blk(serve_new(daemon, kind)) as disk:
        for flags in (0, RANGE_MAY_UNMAP):
            disk.write(0, DATA)
            disk.write_zeroes(start, end - start, flags)
            assert disk.read(0, MIB) == DATA[:start] + bytes(end - start) + DATA[end:]
        disk.write(0, DATA)
        disk.discard(start, end - start)
        after = disk.read(0, MIB)
        assert after[:start] + after[end:] == DATA[:start] + DATA[end:]


def test_discard_frees_space_in_the_file(daemon):
    with attach_blk(serve_new(daemon, "uring")) as disk:
        disk.write(0, DATA)
        disk.flush()
        before = image_path(daemon).stat().st_blocks
        disk.discard(0, MIB)
        assert before - image_path(daemon).stat().st_blocks >= MIB // 512


def test_as_many_ranges_as_the_configuration_allows(daemon):
    with attach_blk(serve_new(daemon)) as disk:
        count = min(disk.config.max_write_zeroes_seg, 1024)
        disk.write(0, b"x" * count * KIB)
        ranges = b"".join(pack_range(index * KIB, 512) for index in range(count))
        disk.result(disk.submit(Command.WRITE_ZEROES, data=ranges))
        assert disk.read(0, count * KIB) == (bytes(512) + b"x" * 512) * count


def test_flush_reaches_the_bdev_and_writes_are_cached(daemon):
    with attach_blk(serve_new(daemon, "uring")) as disk:
        disk.write(0, DATA[: 4 * KIB])
        assert iostat(daemon)["num_flush_ops"] == 0
        disk.flush()
        stats = iostat(daemon)
        assert (stats["num_flush_ops"], stats["num_fua_ops"]) == (1, 0)


def test_writes_go_through_for_a_driver_that_cannot_flush(daemon):
    """Firmware is such a driver, and the kernel that follows it is not."""
    features = ALL_FEATURES ^ BlkFeature.FLUSH ^ BlkFeature.CONFIG_WCE
    with attach_blk(serve_new(daemon, "uring"), device_features=features) as disk:
        disk.write(0, DATA[: 8 * KIB])
        disk.write_zeroes(0, 4 * KIB)
        assert disk.read(0, 8 * KIB) == bytes(4 * KIB) + DATA[4 * KIB : 8 * KIB]
        assert iostat(daemon)["num_fua_ops"] == 2
        disk.front_end.reboot(device_features=ALL_FEATURES)
        disk.front_end.start()
        disk.write(0, DATA[: 8 * KIB])
        assert iostat(daemon)["num_fua_ops"] == 2


@pytest.mark.parametrize("kind", ["null", "malloc", "split", "uring"])
def test_requests_out_of_range_fail_and_change_nothing(daemon, kind):
    end = MIB // SECTOR_BYTES
    with attach_blk(serve_new(daemon, kind, size=MIB)) as disk:
        disk.write(0, DATA)
        before = disk.read(0, MIB)
        # The last three come back into range if multiplied or added in 64 bits.
        for sector in (end - 1, end, 1 << 32, 1 << 55, (1 << 55) - 1, (1 << 64) - 1):
            requests = [
                disk.submit(Command.READ, sector, read_bytes=KIB),
                disk.submit(Command.WRITE, sector, data=bytes(KIB)),
                disk.submit(Command.DISCARD, data=RANGE.pack(sector, 2, 0)),
                disk.submit(Command.WRITE_ZEROES, data=RANGE.pack(sector, 2, 0)),
            ]
            assert [disk.status(request) for request in requests] == [Status.IOERR] * 4, sector
        assert disk.read(0, MIB) == before


def test_parts_of_blocks_are_refused(daemon):
    with attach_blk(serve_new(daemon, block_bytes=4096)) as disk:
        for sector, size in ((1, 4096), (0, 512), (0, 4097)):
            requests = [
                disk.submit(Command.WRITE, sector, data=DATA[:size]),
                disk.submit(Command.READ, sector, read_bytes=size),
            ]
            assert [disk.status(request) for request in requests] == [Status.IOERR] * 2
        assert disk.read(0, 8 * KIB) == bytes(8 * KIB)


def test_unknown_requests_are_unsupported(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed) as disk:
        disk.write(0, DATA[:KIB])
        for command in (2, 10, 14, 99, 0x10001):
            assert disk.status(disk.submit(command, data=bytes(512))) == Status.UNSUPP, command
        for command, flags in (
            (Command.DISCARD, RANGE_MAY_UNMAP),
            (Command.DISCARD, 2),
            (Command.WRITE_ZEROES, 2),
        ):
            request = disk.submit(command, data=pack_range(0, KIB, flags))
            assert disk.status(request) == Status.UNSUPP, (command, flags)
        for ranges in (b"", pack_range(0, KIB)[:-1], pack_range(0, KIB) + b"\0"):
            assert disk.status(disk.submit(Command.WRITE_ZEROES, data=ranges)) != Status.OK
        assert disk.read(0, KIB) == DATA[:KIB]


@pytest.mark.parametrize("kind", ["uring", "aio"])
def test_a_resize_reaches_the_guest_under_io(daemon, kind):
    with attach_blk(serve_new(daemon, kind)) as disk, Load(disk) as load:
        assert disk.status(disk.submit_read(DISK_BYTES, 512)) == Status.IOERR
        os.truncate(image_path(daemon), 2 * DISK_BYTES)
        daemon.rpc(f"bdev_{kind}_rescan", name=BDEV)
        disk.wait_for_config_change()
        assert disk.size_bytes == 2 * DISK_BYTES
        Load(disk, offset=2 * DISK_BYTES - MIB).run(100)
        load.wait_for_progress()


def test_a_resize_with_nobody_to_tell_shows_in_the_configuration(daemon):
    with attach_blk(serve_new(daemon, "null"), start=False) as disk:
        daemon.rpc("bdev_null_resize", name=BDEV, new_size=64)
        capacity = CONFIG.unpack(disk.front_end.connection.get_config(0, CONFIG.size))[0]
        assert capacity * SECTOR_BYTES == 64 * MIB
        disk.front_end.start()
        disk.write(63 * MIB, DATA)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("malloc", "bdev_malloc_delete"),
        ("split", "bdev_malloc_delete"),
        ("uring", "bdev_uring_delete"),
    ],
)
def test_removing_the_bdev_under_io_gives_io_errors(daemon, packed, kind, method):
    with (
        attach_blk(serve_new(daemon, kind), packed=packed, queue_count=2) as disk,
        attach_blk(serve_blk(daemon, create_bdev(daemon, name="Other"), "other")) as other,
        Load(other) as neighbour,
    ):
        load = Load(disk)
        load.start()
        load.wait_for_progress()
        daemon.rpc(method, name=BDEV)
        with pytest.raises(DiskError) as failure:
            load.wait_for_progress(1000)
        assert failure.value.status == Status.IOERR
        wait_until(lambda: not any(queue.in_flight for queue in disk.queues), "every completion")
        for queue in (0, 1):
            assert disk.status(disk.submit_read(0, 512, queue)) == Status.IOERR
            assert disk.status(disk.submit_write(0, bytes(512), queue)) == Status.IOERR
            assert disk.status(disk.submit_flush(queue)) == Status.IOERR
        neighbour.wait_for_progress()
