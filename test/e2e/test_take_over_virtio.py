"""A virtio initiator's link passes to a successor, or is made again."""

import pytest

from harness.back_ends import StorageDaemon
from harness.blk import attach_blk
from harness.disk import DiskError
from harness.load import Load
from harness.memory import MIB
from harness.scsi import add_target, serve_scsi
from harness.serving import (
    BDEV,
    DISK_BYTES,
    bdevs_by_name,
    create_bdev,
    image_path,
    iostat,
    serve_blk,
)
from harness.survival import TWO_REACTORS
from harness.take_over import put_through_take_overs, take_over_through_relay
from harness.wait import wait_until

DATA = bytes(range(256)) * 2


def use(daemon, path, kind="blk", **params):
    where = {"trtype": "user", "traddr": str(path), "dev_type": kind}
    names = daemon.rpc("bdev_virtio_attach_controller", name="V", **where, **params)
    return attach_blk(serve_blk(daemon, names[0]), queue_count=2)


def wait_for_outage(daemon):
    wait_until(lambda: not bdevs_by_name(daemon)["V"]["driver_specific"]["virtio"]["connected"])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "packed_ring"), [("blk", True), ("scsi", False)])
def test_the_back_end_notices_nothing_and_its_news_still_comes(start_daemon, kind, packed_ring):
    daemon, back = start_daemon(*TWO_REACTORS), start_daemon()
    path = (serve_blk if kind == "blk" else serve_scsi)(back, create_bdev(back, "uring"))
    with use(daemon, path, kind, packed_ring=packed_ring, reconnect_timeout_sec=0) as disk:
        before = bdevs_by_name(daemon)
        path.unlink()
        with Load(disk, size=MIB // 2) as load:
            put_through_take_overs(daemon, load)
        disk.flush()
        assert bdevs_by_name(daemon) == before
        assert image_path(back).read_bytes()[: load.size] == load.model

        with image_path(back).open("ab") as image:
            image.truncate(2 * DISK_BYTES)
        back.rpc("bdev_uring_rescan", name=BDEV)
        disk.wait_for_config_change()
        assert disk.size_bytes == 2 * DISK_BYTES
        if kind == "scsi":
            add_target(back, create_bdev(back, name="Later"), 1)
            wait_until(lambda: "Vt1" in bdevs_by_name(daemon), "the new target")
    assert "virtio controller" not in daemon.log


def test_qemu_storage_daemon_notices_nothing(daemon):
    peer = StorageDaemon(daemon.dir, DISK_BYTES)
    peer.start()
    try:
        with use(daemon, peer.socket) as disk, Load(disk, size=MIB // 4) as load:
            for _ in range(2):
                load.wait_for_progress()
                daemon.take_over()
            load.wait_for_progress()
        assert "virtio controller" not in daemon.log
    finally:
        peer.kill()


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("is_lost", [False, True], ids=["kept", "lost"])
def test_no_flush_vouches_for_what_a_back_end_lost_around_a_take_over(start_daemon, when, is_lost):
    daemon, back = start_daemon(), start_daemon()
    with use(daemon, serve_blk(back, create_bdev(back, "uring"))) as disk:
        disk.write(0, DATA)
        if when == "after":
            daemon.take_over()
        back.kill()
        wait_for_outage(daemon)
        if when == "before":
            daemon.take_over()
        if is_lost:
            image_path(back).write_bytes(b"")
        back.start()
        serve_blk(back, create_bdev(back, "uring"))
        if is_lost:
            with pytest.raises(DiskError):
                disk.flush()
        disk.flush()
        assert disk.read(0, len(DATA)) == (bytes(len(DATA)) if is_lost else DATA)


def test_no_guest_is_paused_for_a_device_that_is_away(start_daemon):
    daemon, back = start_daemon(), start_daemon()
    with use(
        daemon, serve_blk(back, create_bdev(back, "uring")), reconnect_timeout_sec=600
    ) as disk:
        back.kill()
        wait_for_outage(daemon)
        write, words = disk.submit_write(0, DATA), []
        wait_until(lambda: iostat(daemon, "V")["num_in_flight"], "the write")
        assert take_over_through_relay(
            daemon, lambda said, _: words.append(said.word), patience_ms=200
        )
        assert "objects" not in words
        back.start()
        serve_blk(back, create_bdev(back, "uring"))
        disk.result(write)
