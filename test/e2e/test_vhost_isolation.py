"""A broken guest or front end stops its own device at the worst.

Each fault happens beside a neighbour that verifies its disk all the while, on the same reactor.
"""

import os
import signal
import socket
import struct
from contextlib import closing, suppress
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.crypto import encrypt
from harness.disk import DiskError
from harness.layout import Layout
from harness.load import Load
from harness.memory import GIB, KIB, MIB, PAGE_BYTES, Region, create_memfd
from harness.rings import DESC_INDIRECT, DESC_NEXT, DESC_WRITE, DESCRIPTOR, Buffer
from harness.serving import BDEV, CONTROLLER, create_bdev, serve_blk
from harness.survival import attach, controller_info, delay, requests_in_flight, serve
from harness.vhost_user import (
    HEADER,
    REGION,
    U64,
    VERSION,
    VRING_STATE,
    Connection,
    Message,
    RefusedError,
)
from harness.wait import wait_until

DATA = b"\xa5" * 16 * KIB
FULL_COUNTER = 2**64 - 2
LONG_US = 10**8

each_protocol = pytest.mark.parametrize("protocol", ["blk", "scsi"])


@pytest.fixture(autouse=True)
def neighbour(daemon):
    bdev = delay(daemon, create_bdev(daemon, "malloc", "neighbour", size=64 * KIB), 2000, 2000)
    with attach_blk(serve_blk(daemon, bdev, "neighbour")) as disk, Load(disk, depth=2) as load:
        yield load
        load.wait_for_progress(10)
    assert not complaints(daemon, "neighbour")


@pytest.fixture
def victim(daemon):
    return serve_blk(daemon, create_bdev(daemon))


def complaints(daemon, controller=CONTROLLER):
    return [line for line in daemon.log.splitlines() if f"error: {controller}:" in line]


def open_fds(daemon):
    return len(list(Path(f"/proc/{daemon.pid}/fd").iterdir()))


def assert_dropped(daemon, cause):
    wait_until(lambda: controller_info(daemon)["state"] == "listening" and complaints(daemon))
    assert cause in controller_info(daemon)["last_error"]
    (line,) = complaints(daemon)
    assert cause in line


def assert_queue_failed(daemon, cause):
    wait_until(lambda: controller_info(daemon)["state"] == "failed" and complaints(daemon))
    (line,) = complaints(daemon)
    assert cause in line
    assert [queue["state"] for queue in controller_info(daemon)["queues"]].count("failed") == 1


def assert_serves_the_next(path, protocol="blk"):
    with attach(protocol, path) as disk:
        disk.write(MIB, DATA)
        assert disk.read(MIB, len(DATA)) == DATA


def message(request, payload=b"", size=None, flags=VERSION):
    return HEADER.pack(request, flags, len(payload) if size is None else size) + payload


def region_of(size):
    return message(Message.ADD_MEM_REG, U64.pack(0) + REGION.pack(0, size, 0, 0))


# The bytes, the number of memory descriptors that go with them, and the cause to be reported.
BAD_MESSAGES = {
    "half a header": (message(Message.GET_FEATURES)[:5], 0, "cut short"),
    "half a payload": (message(Message.SET_FEATURES, b"1234", size=8), 1, "cut short"),
    "too long": (message(Message.SET_FEATURES, size=2**31), 0, "claims to have"),
    "too short": (message(Message.SET_VRING_ADDR, bytes(8)), 0, "needs 40"),
    "wrong version": (message(Message.GET_FEATURES, flags=2), 0, "version 1"),
    "unknown": (message(999), 0, "message 999"),
    "stray descriptors": (message(Message.GET_FEATURES), 3, "3 descriptors"),
    "a flood of descriptors": (message(Message.SET_MEM_TABLE, bytes(8)), 200, "too many"),
    "33 regions": (message(Message.SET_MEM_TABLE, U64.pack(33) + bytes(33 * 32)), 32, "claims to"),
    "no descriptor": (region_of(PAGE_BYTES), 0, "0 descriptors"),
    "region past its file": (region_of(2 * PAGE_BYTES), 1, "not in a memory file"),
    "ring index": (message(Message.SET_VRING_NUM, VRING_STATE.pack(256, 8)), 0, "no queue 256"),
    "ring size": (message(Message.SET_VRING_NUM, VRING_STATE.pack(0, 2**16)), 0, "65536 entries"),
    "kick is no eventfd": (message(Message.SET_VRING_KICK, U64.pack(0)), 1, "an eventfd"),
    "call is no eventfd": (message(Message.SET_VRING_CALL, U64.pack(0)), 1, "an eventfd"),
    "error is no eventfd": (message(Message.SET_VRING_ERR, U64.pack(0)), 1, "an eventfd"),
    "channel is no socket": (message(Message.SET_BACKEND_REQ_FD), 1, "a UNIX socket"),
}


@pytest.mark.parametrize("name", BAD_MESSAGES)
def test_a_bad_message(daemon, victim, name):
    data, fd_count, cause = BAD_MESSAGES[name]
    before = open_fds(daemon)
    with closing(Connection(victim)) as connection, open(create_memfd(PAGE_BYTES), "rb") as file:
        socket.send_fds(connection.socket, [data], [file.fileno()] * fd_count)
        connection.socket.shutdown(socket.SHUT_WR)
        assert_dropped(daemon, cause)
    wait_until(lambda: open_fds(daemon) <= before, "the descriptors to be closed")
    assert_serves_the_next(victim)


def test_complaints_are_rate_limited(daemon, victim):
    for _ in range(100):
        with closing(Connection(victim)) as connection, pytest.raises(ConnectionError):
            connection.ask(999)
    assert 1 <= len(complaints(daemon)) < 50


@pytest.mark.parametrize("stall", ["mid_message", "not_reading"])
def test_a_front_end_that_stalls(daemon, victim, neighbour, stall):
    with closing(Connection(victim)) as connection:
        connection.sync()
        if stall == "mid_message":
            connection.socket.sendall(message(Message.SET_FEATURES, b"1234", size=8))
        else:
            connection.socket.settimeout(0.2)
            with suppress(TimeoutError):
                while True:
                    connection.socket.sendall(message(Message.GET_FEATURES) * 1000)
        neighbour.wait_for_progress(10)
        settings = {"delay_base_us": 0, "iops_threshold": 100}
        daemon.rpc("vhost_controller_set_coalescing", ctrlr=CONTROLLER, **settings)
        # The call did not have to wait until the daemon gave up on the front end.
        assert controller_info(daemon)["state"] == "connected"
        assert not complaints(daemon)


def looping_chain(queue):
    table = queue.memory.allocate(2 * DESCRIPTOR.size)
    links = (DESCRIPTOR.pack(table, 16, DESC_NEXT, following) for following in (1, 0))
    queue.memory.write(table, b"".join(links))
    queue.submit_buffers([Buffer(table, 2 * DESCRIPTOR.size, DESC_INDIRECT)])


def endless_chain(queue):
    for position in reversed(range(queue.ring.size)):
        queue.ring.write_descriptor(position, Buffer(0, 16, DESC_NEXT), 0)


def outside_memory(queue):
    queue.submit_buffers([Buffer(0, 16), Buffer(queue.memory.end - 1, 2, DESC_WRITE)])


def wrapping_address(queue):
    queue.submit_buffers([Buffer(2**64 - 8, 16), Buffer(0, 1, DESC_WRITE)])


def head_out_of_range(queue):
    queue.ring.publish(queue.ring.size)


def index_out_of_range(queue):
    queue.ring.driver[1] = queue.ring.size + 1


@each_protocol
@pytest.mark.parametrize(
    ("packed", "fault", "cause"),
    [
        (False, looping_chain, "loops"),
        (True, endless_chain, "longer than the ring"),
        (False, outside_memory, "outside the guest's memory"),
        (True, outside_memory, "outside the guest's memory"),
        (True, wrapping_address, "outside the guest's memory"),
        (False, head_out_of_range, "out of range"),
        (False, index_out_of_range, "more requests than the ring holds"),
    ],
)
def test_a_broken_ring(daemon, protocol, packed, fault, cause):
    path = serve(daemon, protocol, create_bdev(daemon))
    with attach(protocol, path, packed=packed, queue_count=2) as disk:
        fault(disk.queues[0])
        disk.queues[0].kick()
        assert_queue_failed(daemon, cause)
        disk.flush(queue=1)
        disk.front_end.reboot()
        disk.front_end.start()
        disk.flush(queue=0)
        assert controller_info(daemon)["state"] == "running"


@pytest.mark.parametrize("damaged_from", [0, 8, 64], ids=["magic", "positions", "records"])
def test_a_damaged_in_flight_area(daemon, victim, packed, damaged_from):
    with attach_blk(victim, packed=packed) as disk:
        disk.flush()
        disk.front_end.disconnect()
        wait_until(lambda: controller_info(daemon)["state"] == "listening")
        disk.front_end.inflight.view[damaged_from : damaged_from + 56] = b"\xff" * 56
        if damaged_from == 8:
            # Positions that are wrong matter only where a request is outstanding.
            struct.pack_into("<QQ", disk.front_end.inflight.view, 8, 0x7FFF, 0x7FFF)
        disk.front_end.reconnect()
        assert_queue_failed(daemon, "in-flight records are damaged")
        disk.front_end.reboot()
        disk.front_end.start()
        disk.flush()


@pytest.mark.parametrize("part", ["ring", "table", "read_buffer", "log", "in_flight_area"])
def test_a_file_that_shrinks(daemon, victim, packed, part):
    with attach_blk(victim, packed=packed, start=False) as disk:
        front_end, queue = disk.front_end, disk.queues[0]
        if part == "in_flight_area":
            # The daemon's own is sealed.
            front_end.inflight = Region(0, MIB)
        front_end.start()
        region = front_end.plug(Region(8 * GIB, 4 * MIB))
        front_end.enable_queue(queue, False)
        file = region
        if part == "ring":
            addresses = (region.user_address + at * PAGE_BYTES for at in range(3))
            front_end.connection.set_vring_addr(0, *addresses)
        elif part == "table":
            queue.submit_buffers([Buffer(region.address, 48, DESC_INDIRECT)])
        elif part == "read_buffer":
            # More pages than the daemon covers one by one.
            buffers = [
                Buffer(queue.memory.allocate(16), 16),
                Buffer(8 * GIB, 2 * MIB + 1, DESC_WRITE),
            ]
            queue.submit_buffers(buffers)
        else:
            file = front_end.start_logging() if part == "log" else front_end.inflight
            disk.submit_flush()
        front_end.connection.sync()
        os.ftruncate(file.fd, 0)
        front_end.send_enable(queue)
        assert_dropped(daemon, "its file has shrunk")
    assert_serves_the_next(victim)


@pytest.mark.parametrize(
    ("kind", "skew"),
    [("malloc", 0), ("uring", 0), ("uring", 1), ("crypto", 0)],
    ids=["copy", "kernel", "bounce", "cipher"],
)
def test_lost_memory_is_not_written_to_the_disk(daemon, kind, skew):
    """The write is already under way when a fault makes the daemon cover its buffer with zeros."""
    if kind == "crypto":
        encrypt(daemon, create_bdev(daemon, name="Base"), BDEV)
    else:
        create_bdev(daemon, kind)
    held = f"EE_{BDEV}"
    daemon.rpc("bdev_error_create", base_name=BDEV)
    path = serve_blk(daemon, held)
    with attach_blk(path) as disk:
        disk.write(0, DATA)
        region = disk.front_end.plug(Region(8 * GIB, MIB))
        daemon.rpc("bdev_error_inject_error", name=held, io_type="write", error_type="pending")
        write = disk.submit_write(0, b"w" * 512, layout=Layout(data_address=region.address + skew))
        wait_until(lambda: requests_in_flight(daemon), "the write to be held")
        os.ftruncate(region.fd, 0)
        disk.queues[0].submit_buffers([Buffer(region.address, 48, DESC_INDIRECT)])
        wait_until(lambda: complaints(daemon), "the loss to be noticed")
        daemon.rpc("bdev_error_resume_pending", name=held)
        with pytest.raises(DiskError):
            disk.result(write)
    with attach_blk(path) as disk:
        assert disk.read(0, len(DATA)) == DATA


@pytest.mark.parametrize("which", [Message.SET_VRING_CALL, Message.SET_VRING_ERR])
def test_a_descriptor_that_is_full_and_blocks(daemon, victim, neighbour, which):
    with attach_blk(victim) as disk, open(os.eventfd(0, os.EFD_NONBLOCK), "rb") as full:
        connection = disk.front_end.connection
        connection.set_vring_fd(which, 0, full.fileno())
        connection.sync()
        with suppress(BlockingIOError):
            os.eventfd_read(full.fileno())
        os.eventfd_write(full.fileno(), FULL_COUNTER)
        os.set_blocking(full.fileno(), True)
        for _ in range(3):
            request = disk.submit_flush()
            wait_until(lambda r=request: disk.queues[0].reap() or r.done, "the completion")
            disk.queues[0].ring.enable_interrupts()
        # A new call descriptor is signalled by the control thread.
        connection.set_vring_fd(which, 0, full.fileno())
        connection.sync()
        outside_memory(disk.queues[0])
        assert_queue_failed(daemon, "outside the guest's memory")
        neighbour.wait_for_progress(10)


def test_a_ring_with_no_kick_descriptor_lets_its_reactor_sleep(start_daemon):
    daemon = start_daemon()

    def sleeps():
        statuses = (task.read_text() for task in Path(f"/proc/{daemon.pid}/task").glob("*/status"))
        (reactor,) = (status for status in statuses if status.startswith("Name:\treactor"))
        return int(reactor.split("\nvoluntary_ctxt_switches:")[1].split()[0])

    with attach_blk(serve_blk(daemon, create_bdev(daemon))) as disk:
        disk.front_end.connection.set_vring_fd(Message.SET_VRING_KICK, 0, None)
        disk.front_end.connection.sync()
        goal = sleeps() + 50
        wait_until(lambda: sleeps() > goal, "the reactor to sleep")
        disk.flush()


@each_protocol
def test_a_slow_drain_delays_nobody_else(daemon, neighbour, protocol):
    slow = delay(daemon, create_bdev(daemon), 0, LONG_US)
    with attach(protocol, serve(daemon, protocol, slow)) as disk:
        disk.flush()
        disk.read(0, 512)
        write, connection = disk.submit_write(0, DATA), disk.front_end.connection
        wait_until(lambda: requests_in_flight(daemon), "the write to be fetched")
        connection.send(Message.GET_VRING_BASE, VRING_STATE.pack(disk.queues[0].index, 0))

        neighbour.wait_for_progress(20)
        other = serve(daemon, protocol, create_bdev(daemon, name="other"), "other")
        assert_serves_the_next(other, protocol)
        daemon.rpc("bdev_malloc_delete", name="other")
        daemon.rpc("bdev_get_iostat")
        assert not write.done

        for which in ("avg_write", "p99_write"):
            update = {"delay_bdev_name": slow, "latency_type": which, "latency_us": 0}
            daemon.rpc("bdev_delay_update_latency", **update)
        assert connection.receive().message == Message.GET_VRING_BASE
        disk.result(write)


def test_a_slow_drain_holds_up_no_other_controller_at_a_stop(start_daemon):
    """The delay is in another daemon, since one that stops lets its own delayed requests go."""
    daemon, back = start_daemon(), start_daemon()
    path = serve_blk(back, delay(back, create_bdev(back), 0, LONG_US))
    where = {"trtype": "user", "traddr": str(path), "dev_type": "blk"}
    [bdev] = daemon.rpc("bdev_virtio_attach_controller", name="far", **where)
    slow = serve_blk(daemon, bdev)
    others = [serve(daemon, p, create_bdev(daemon, name=p), p) for p in ("blk", "scsi")]
    slow_scsi = serve(daemon, "scsi", bdev, "slow")
    with attach_blk(slow) as first, attach("scsi", slow_scsi) as second:
        second.read(0, 512)
        writes = [disk.submit_write(0, DATA) for disk in (first, second)]
        wait_until(lambda: requests_in_flight(daemon) and requests_in_flight(daemon, "slow"))
        daemon.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not any(path.exists() for path in others), "the others to close")
        assert not any(write.done for write in writes)
        daemon.kill()


def test_a_very_large_guest(daemon, victim, neighbour):
    def add(address, size):
        with open(create_memfd(size), "rb") as file:
            payload = U64.pack(0) + REGION.pack(address, size, address, 0)
            disk.front_end.connection.tell(Message.ADD_MEM_REG, payload, [file.fileno()])

    with attach_blk(victim) as disk:
        add(1024 * GIB, 256 * GIB)
        neighbour.wait_for_progress(10)
        # It could use up the address space that other guests need.
        with pytest.raises(RefusedError):
            add(2**50, 33 * 1024 * GIB)
        assert "at most" in controller_info(daemon)["last_error"]
        disk.flush()


@each_protocol
def test_a_controller_whose_bdev_is_gone_answers_with_errors(daemon, protocol):
    path = serve(daemon, protocol, create_bdev(daemon))
    with attach(protocol, path) as disk:
        disk.write(0, DATA)
        daemon.rpc("bdev_malloc_delete", name=BDEV)
        for _ in range(2):
            with pytest.raises(DiskError):
                disk.read(0, 512)
            disk.front_end.reconnect()
