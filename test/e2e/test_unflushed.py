"""Writes that a killed daemon has left unflushed in another program's cache."""

import os
import re
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.disk import DiskError
from harness.fabric import REMOTE, attach
from harness.load import Load
from harness.memory import KIB, MIB
from harness.nvme_tcp_host import serve_tcp
from harness.serving import create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, TWO_REACTORS, delay, requests_in_flight
from harness.wait import wait_until

DATA = b"d" * 4096


class Pair:
    """`daemon` has `bdev` on a file that `back` serves."""

    def __init__(self, back, daemon, kind):
        self.back, self.daemon = back, daemon
        slow = delay(back, create_bdev(back, "uring"), 0, 0)
        if kind == "virtio":
            where = {"trtype": "user", "traddr": str(serve_blk(back, slow)), "dev_type": "blk"}
            [self.bdev] = daemon.rpc("bdev_virtio_attach_controller", name=REMOTE, **where)
        else:
            [self.bdev] = attach(daemon, serve_tcp(back, slow))
        self.slow = slow

    def change(self, offset, data):
        with image_path(self.back).open("r+b") as image:
            os.pwrite(image.fileno(), data, offset)

    def start_again(self, *sockets):
        for socket in sockets:
            socket.unlink(missing_ok=True)
        self.daemon.start()
        wait_until(self.is_serving, "the disks")

    def is_serving(self):
        states = [each["state"] for each in self.daemon.rpc("vhost_get_controllers")]
        return states and "disk_missing" not in states

    @property
    def record(self):
        return Path(re.findall(r"/dev/shm/penstock-unflushed-[-0-9a-f]+", self.daemon.log)[-1])


@pytest.fixture(params=["virtio", "nvme"])
def pair(start_daemon, request):
    back, daemon = start_daemon(), start_daemon(*STATE_FILE, *TWO_REACTORS)
    yield Pair(back, daemon, request.param)
    if daemon.process:
        daemon.stop()


def test_a_kill_gives_no_error_while_the_device_has_every_write(pair):
    socket = serve_blk(pair.daemon, pair.bdev)
    with attach_blk(socket, queue_count=2) as disk:
        Load(disk, max_request_bytes=200 * KIB).run(60)
        disk.write_zeroes(4 * KIB, 8 * KIB)
        disk.discard(MIB, MIB)
        disk.write(0, DATA)
        pair.daemon.kill()
    pair.start_again(socket)
    with attach_blk(socket) as disk:
        disk.flush()
    assert "reading back shows that none was lost" in pair.daemon.log
    assert pair.record.stat().st_mode & 0o077 == 0
    pair.daemon.stop()
    assert not pair.record.exists()


def test_a_write_that_was_under_way_is_not_taken_for_a_loss(pair):
    socket = serve_blk(pair.daemon, pair.bdev)
    with attach_blk(socket) as disk:
        disk.write(0, DATA)
        disk.write(MIB, DATA)
        with pair.back.frozen():
            disk.submit_write(0, bytes(len(DATA)))
            wait_until(lambda: requests_in_flight(pair.daemon), "the write")
            pair.daemon.rpc("bdev_get_iostat")  # which passes through the reactor
            pair.daemon.kill()
    pair.change(0, bytes(len(DATA)))
    pair.start_again(socket)
    with attach_blk(socket) as disk:
        disk.flush()
    assert "left 2 unflushed writes; reading back shows that none" in pair.daemon.log


def test_each_guest_hears_of_a_cache_that_was_lost_behind_a_killed_daemon(pair):
    thirds = pair.daemon.rpc("bdev_split_create", base_bdev=pair.bdev, split_count=3)
    sockets = [serve_blk(pair.daemon, third, third) for third in thirds[:2]]
    with attach_blk(sockets[0]) as first, attach_blk(sockets[1]) as second:
        for disk in first, second:
            disk.write(0, DATA)
        pair.daemon.kill()
    pair.change(512, bytes(512))
    for socket in sockets:
        pair.start_again(*sockets)
        with attach_blk(socket) as disk:
            with pytest.raises(DiskError):
                disk.flush()
            disk.flush()
        with attach_blk(serve_blk(pair.daemon, thirds[2], "new")) as newcomer:
            newcomer.flush()
        pair.daemon.rpc("vhost_delete_controller", ctrlr="new")
        pair.daemon.kill()
    assert pair.daemon.log.count("may have lost writes that an earlier daemon left") == 1


def test_what_was_flushed_is_not_looked_for(pair):
    socket = serve_blk(pair.daemon, pair.bdev)
    with attach_blk(socket) as disk:
        disk.write(0, DATA)
        disk.flush()
        disk.write(MIB, DATA)
        pair.daemon.kill()
    pair.change(0, bytes(512))
    pair.start_again(socket)
    with attach_blk(socket) as disk:
        disk.flush()
    assert "left 1 unflushed write; reading back" in pair.daemon.log


def test_a_disk_is_flushed_when_its_record_is_full(pair):
    with attach_blk(serve_blk(pair.daemon, pair.bdev)) as disk:
        for _ in range(16):
            disk.write_zeroes(0, 4 * MIB)
        assert iostat(pair.back, pair.slow)["num_flush_ops"] == 0
        for _ in range(2):
            disk.write(0, DATA)
        assert iostat(pair.back, pair.slow)["num_flush_ops"] in (1, 2)
        assert disk.read(0, len(DATA)) == DATA


def test_without_a_record_each_write_is_flushed(pair):
    socket = serve_blk(pair.daemon, pair.bdev)
    with attach_blk(socket) as disk:
        disk.flush()
    pair.daemon.stop()
    pair.record.symlink_to(pair.daemon.dir / "elsewhere")
    pair.start_again(socket)
    with attach_blk(socket) as disk:
        before = iostat(pair.back, pair.slow)["num_flush_ops"]
        for _ in range(3):
            disk.write(0, DATA)
        assert iostat(pair.back, pair.slow)["num_flush_ops"] == before + 3
    assert "so each write is flushed" in pair.daemon.log
    assert not (pair.daemon.dir / "elsewhere").exists()


def test_a_stop_does_not_wait_to_close_a_store_whose_device_is_away(start_daemon):
    pair = Pair(start_daemon(), start_daemon(), "virtio")
    store = {"bdev_name": pair.bdev, "lvs_name": "s", "cluster_sz": 64 * KIB}
    pair.daemon.rpc("bdev_lvol_create_lvstore", **store)
    pair.daemon.rpc("bdev_lvol_create", lvs_name="s", lvol_name="v", size_in_mib=1)
    pair.back.kill()
    wait_until(lambda: "the back end" in pair.daemon.log, "the loss to be noticed")
    pair.daemon.stop()
    assert "still stopping" not in pair.daemon.log
