"""What a migration needs of a back end: the dirty log, and handing a file over."""

import pytest

from harness.blk import attach_blk
from harness.layout import Layout, pieces_of
from harness.load import Load
from harness.memory import GIB, KIB, MIB, PAGE_BYTES, GuestMemory, Region, pages_of
from harness.serving import create_bdev, image_path, serve_blk
from harness.survival import attach, controller_info, delay, requests_in_flight, serve
from harness.wait import wait_until

SEAM = 8 * GIB


def pages_in(memory):
    return {
        at // PAGE_BYTES: memory.read(at, PAGE_BYTES)
        for region in memory.regions
        for at in range(region.address, region.end, PAGE_BYTES)
    }


@pytest.mark.parametrize("kind", ["malloc", "uring"])
@pytest.mark.parametrize("protocol", ["blk", "scsi"])
def test_every_page_that_changes_is_logged(daemon, protocol, kind, packed):
    socket = serve(daemon, protocol, create_bdev(daemon, kind))
    memory = GuestMemory([Region(0, 2 * MIB), Region(4 * GIB, 2 * MIB)])
    with attach(protocol, socket, packed=packed, memory=memory, queue_size=1024) as disk:
        front_end, queue = disk.front_end, disk.queues[0]
        for address in (SEAM - MIB, SEAM):
            front_end.plug(Region(address, MIB))
        disk.write(0, b"\x5a" * 256 * KIB)
        # From here on, the driver writes to its memory only when it submits.
        queue.use_polling()
        front_end.enable_queue(queue, False)
        log = front_end.start_logging()
        if kind == "uring":
            daemon.take_over()
        only_read = SEAM + 512 * KIB
        requests = [
            disk.submit_read(0, 512),
            disk.submit_read(0, 100 * KIB, layout=Layout(data_address=SEAM - 37 * KIB - 1)),
            disk.submit_read(0, 64 * KIB, layout=Layout(pieces_of(3001), 5, indirect=True)),
            disk.submit_read(disk.size_bytes, 512),
            disk.submit_write(MIB, bytes(8 * KIB), layout=Layout(data_address=only_read)),
            *(disk.submit_flush() for _ in range(300)),
        ]
        before = pages_in(memory)
        log.clear()
        front_end.enable_queue(queue, True)
        for request in requests:
            request.wait()
        front_end.stop()
        changed = {page for page, data in pages_in(memory).items() if data != before[page]}
        assert pages_of(SEAM - 37 * KIB - 1, 100 * KIB) <= changed <= log.pages()
        assert not log.pages() & pages_of(only_read, 8 * KIB)
        assert not log.pages() & (pages_of(SEAM - 44 * KIB, 1) | pages_of(SEAM + 64 * KIB, 1))


def test_a_successor_logs_the_ring_that_a_killed_daemon_wrote(daemon, packed):
    with attach_blk(serve_blk(daemon, create_bdev(daemon)), packed=packed) as disk:
        log = disk.front_end.start_logging()
        disk.front_end.disconnect()
        wait_until(lambda: not controller_info(daemon)["sessions"], "the connection to end")
        log.clear()
        disk.front_end.reconnect()
        descriptors, _, device = disk.queues[0].ring.areas
        assert (descriptors if packed else device) // PAGE_BYTES in log.pages()


def test_a_read_from_before_logging_is_finished_or_logged(daemon, packed):
    socket = serve_blk(daemon, delay(daemon, create_bdev(daemon), 200_000, 0))
    with attach_blk(socket, packed=packed) as disk:
        request = disk.submit_read(0, 4 * KIB)
        wait_until(lambda: request.done or requests_in_flight(daemon), "the fetch")
        log = disk.front_end.start_logging()
        disk.queues[0].reap()
        was_finished = request.done
        disk.result(request)
        assert was_finished or request.writable[0].address // PAGE_BYTES in log.pages()


def test_a_file_is_served_by_one_daemon_at_a_time(start_daemon):
    source, target = start_daemon(), start_daemon()
    first = serve_blk(source, create_bdev(source, "uring"))
    second = serve_blk(
        target, target.rpc("bdev_uring_create", name="f", filename=str(image_path(source)))
    )
    with attach_blk(first) as early, attach_blk(second, start=False) as late:
        waiting = late.submit_read(0, 512)
        late.front_end.start_device(late.queues)
        Load(early).run(50)
        early.write(0, b"m" * 512)
        late.queues[0].reap()
        assert not waiting.done
        early.front_end.stop()
        assert late.result(waiting) == b"m" * 512


def test_a_ring_larger_than_was_stated_survives_a_kill(daemon, packed):
    """QEMU 10.0 asks for an in-flight area for 128 entries, and then starts rings of 1,024."""
    socket = serve_blk(daemon, delay(daemon, create_bdev(daemon, "uring"), 0, 10**8))
    with attach_blk(socket, packed=packed, queue_size=1024, start=False) as disk:
        front_end = disk.front_end

        def send_inflight():
            front_end.inflight = front_end.inflight or front_end.connection.get_inflight_fd(1, 128)
            front_end.connection.set_inflight_fd(front_end.inflight, 1, 128)

        front_end.send_inflight = send_inflight
        front_end.start()
        overtaken = disk.submit_write(0, b"w" * 512)
        disk.read(512, 512)
        daemon.kill()
        daemon.start()
        serve_blk(daemon, create_bdev(daemon, "uring"))
        front_end.reconnect()
        disk.result(overtaken)
        assert disk.read(0, 512) == b"w" * 512
