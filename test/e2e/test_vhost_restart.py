"""In-flight records: a guest outlives its daemon, and each request completes exactly once."""

import pytest

from harness.blk import SERIAL_BYTES, Command, attach_blk
from harness.layout import INDIRECT
from harness.load import Load
from harness.memory import KIB
from harness.orders import CloudHypervisor, Qemu
from harness.serving import DISK_BYTES, image_path, serve_new
from harness.wait import wait_until

WRITE_BYTES = 256 * KIB - 4 * KIB
WRITE_COUNT = 48

each_monitor_that_reconnects = pytest.mark.parametrize(
    ("order", "packed"),
    [(Qemu, False), (Qemu, True), (CloudHypervisor, False)],
    ids=["qemu-split", "qemu-packed", "cloud_hypervisor"],
)


def come_back(daemon, disk):
    daemon.start()
    serve_new(daemon, "uring")
    disk.front_end.reconnect()


@each_monitor_that_reconnects
def test_a_load_survives_kills_and_stops(daemon, order, packed):
    with attach_blk(serve_new(daemon, "uring"), order, packed=packed, queue_count=2) as disk:
        with Load(disk, depth=32) as load:
            for end in (daemon.kill, daemon.stop, daemon.kill, daemon.kill):
                load.wait_for_progress(150)
                end()
                come_back(daemon, disk)
            load.wait_for_progress()
        assert image_path(daemon).read_bytes()[: load.size] == load.model


@each_monitor_that_reconnects
def test_requests_that_were_overtaken_are_replayed(daemon, order, packed):
    """Once a later request has completed, only the records tell which earlier ones have not."""
    with attach_blk(serve_new(daemon, "uring"), order, packed=packed) as disk:
        queue = disk.queues[0]
        fills = iter(range(1, 256))

        def killed_with_writes_in_flight():
            block = bytes([next(fills)]) * WRITE_BYTES
            disk.front_end.enable_queue(queue, False)
            writes = [
                disk.submit_write(index * WRITE_BYTES, block, layout=INDIRECT)
                for index in range(WRITE_COUNT - 8)
            ] + [
                disk.submit_write(index * WRITE_BYTES, block)
                for index in range(WRITE_COUNT - 8, WRITE_COUNT)
            ]
            quick = disk.submit(Command.GET_ID, read_bytes=SERIAL_BYTES)
            disk.front_end.send_enable(queue)
            disk.result(quick)
            daemon.kill()
            queue.reap()
            overtaken = not all(write.done for write in writes)
            unfetched = disk.submit_flush()
            come_back(daemon, disk)
            for request in (*writes, unfetched):
                disk.result(request)
            assert image_path(daemon).read_bytes().startswith(block * WRITE_COUNT)
            return overtaken

        wait_until(killed_with_writes_in_flight, "a kill that finds writes in flight")
        Load(disk).run(200)
        assert disk.front_end.stop_queue(queue) == queue.ring.position


def test_a_front_end_reconnects_to_the_same_daemon_under_io(daemon, packed):
    with (
        attach_blk(serve_new(daemon, "uring"), packed=packed, queue_count=2) as disk,
        Load(disk, depth=32) as load,
    ):
        for _ in range(10):
            load.wait_for_progress(50)
            disk.front_end.reconnect()


def test_a_disk_that_grew_while_the_daemon_was_down_is_announced(daemon):
    with attach_blk(serve_new(daemon, "uring")) as disk:
        daemon.restart()
        serve_new(daemon, "uring", size=2 * DISK_BYTES)
        disk.front_end.reconnect()
        disk.wait_for_config_change()
        assert disk.size_bytes == 2 * DISK_BYTES
