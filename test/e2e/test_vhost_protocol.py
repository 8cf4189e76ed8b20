"""The vhost-user protocol: each monitor's order, the life of a ring, and guest memory."""

import random
from pathlib import Path

import pytest

from harness.blk import Command, attach_blk
from harness.layout import Layout
from harness.load import Load
from harness.memory import GIB, KIB, MIB, PAGE_BYTES, GuestMemory, Region, pages_of
from harness.orders import CloudHypervisor, Firecracker, Libblkio, Qemu, Qemu11, QemuScsi
from harness.serving import serve_new
from harness.vhost_user import Message, ProtocolFeature
from harness.wait import wait_until

DATA = random.Random(0).randbytes(64 * KIB)


def guest_mappings(daemon):
    return Path(f"/proc/{daemon.pid}/maps").read_text().count("/memfd:guest ")


def assert_not_served(disk, request, busy_queue):
    """The other queue's round trips show that the reactor had time to get to it."""
    for _ in range(20):
        disk.flush(busy_queue)
    request.queue.reap()
    assert not request.done


@pytest.mark.parametrize(
    ("order", "options"),
    [
        (Qemu, {"queue_count": 2}),
        (Qemu, {"declined": ProtocolFeature.CONFIGURE_MEM_SLOTS | ProtocolFeature.INFLIGHT_SHMFD}),
        (Qemu11, {"queue_count": 2}),
        (Qemu11, {"queue_count": 2, "packed": True}),
        (QemuScsi, {"queue_count": 2}),
        (QemuScsi, {"queue_count": 2, "packed": True}),
        (CloudHypervisor, {"queue_count": 2}),
        (Firecracker, {"queue_size": 256}),
        (Libblkio, {"queue_count": 2}),
        (Libblkio, {"packed": True}),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else "-".join(value),
)
def test_each_order_of_messages(daemon, order, options):
    socket = serve_new(daemon)
    with attach_blk(socket, order, **options) as disk:
        load = Load(disk, size=MIB)
        load.run(200)
    # It hung up with its rings running, and the next one finds its data.
    with attach_blk(socket, order, **options) as disk:
        assert disk.read(0, MIB) == load.model
    wait_until(lambda: guest_mappings(daemon) == 0, "the guest's memory to be unmapped")


def test_a_table_of_32_regions(daemon):
    """As cloud-hypervisor sends for a guest with that many memory zones."""
    memory = GuestMemory([Region(index * GIB, MIB) for index in range(32)])
    with attach_blk(serve_new(daemon), CloudHypervisor, memory=memory) as disk:
        assert guest_mappings(daemon) == 32
        Load(disk, size=MIB).run(200)


def test_protocol_features(daemon):
    with attach_blk(serve_new(daemon)) as disk:
        needed = (
            Libblkio.KNOWN_PROTOCOL_FEATURES
            | ProtocolFeature.BACKEND_REQ
            | ProtocolFeature.INFLIGHT_SHMFD
        )
        # QEMU's versions disagree on when the status is cleared, so it is not offered.
        offered = disk.front_end.offered_protocol_features
        assert offered & (needed | ProtocolFeature.STATUS) == needed


def test_each_ring_starts_and_stops_alone(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed, queue_count=3, start=False) as disk:
        front_end, queue = disk.front_end, disk.queues[0]
        front_end.start([2])
        with Load(disk, queues=[2], offset=MIB) as load:
            for _ in range(3):
                waiting = disk.submit_write(0, DATA)
                assert_not_served(disk, waiting, busy_queue=2)
                front_end.start_queue(queue)
                disk.result(waiting)
                assert front_end.stop_queue(queue) == queue.ring.position
                load.wait_for_progress(50)


def test_a_ring_is_scanned_at_its_start_without_a_kick(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed, start=False) as disk:
        request = disk.submit(Command.FLUSH, kick=False)
        disk.front_end.start()
        disk.result(request)


def test_a_ring_with_no_kick_descriptor_is_polled(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed, queue_count=2, start=False) as disk:
        front_end, queue = disk.front_end, disk.queues[1]
        front_end.start([0])
        for send in (front_end.send_num, front_end.send_base, front_end.send_addr):
            send(queue)
        front_end.connection.set_vring_fd(Message.SET_VRING_KICK, 1, None)
        for _ in range(3):
            disk.flush(queue=0)
            wait_until(lambda: disk.queues[0].ring.kicks_wanted, "the other queue to park")
            disk.flush(queue=1)


def test_a_disabled_ring_keeps_its_requests(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed, queue_count=2) as disk:
        disk.front_end.enable_queue(disk.queues[0], False)
        request = disk.submit_write(0, DATA)
        assert_not_served(disk, request, busy_queue=1)
        disk.front_end.enable_queue(disk.queues[0], True)
        disk.result(request)
        assert disk.read(0, len(DATA)) == DATA


def test_a_new_call_descriptor_is_signalled(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed) as disk:
        front_end, queue = disk.front_end, disk.queues[0]
        front_end.connection.set_vring_fd(Message.SET_VRING_CALL, 0, None)
        front_end.connection.sync()
        request = disk.submit_flush()
        wait_until(lambda: queue.reap() or request.done, "the completion")
        before = queue.interrupts
        front_end.send_call(queue)
        wait_until(lambda: queue.interrupts > before, "an interrupt")


def test_stopping_under_io_finishes_what_was_fetched(daemon, packed):
    with (
        attach_blk(serve_new(daemon, "uring"), packed=packed, queue_count=2) as disk,
        Load(disk, depth=32) as load,
    ):
        for _ in range(10):
            load.wait_for_progress(40)
            disk.front_end.stop()
            for queue in disk.queues:
                if packed:
                    assert queue.base >> 16 == queue.base & 0xFFFF
                else:
                    assert queue.base == queue.ring.used_index
            disk.front_end.start()


def test_firmware_hands_over_to_a_kernel_and_back(daemon, packed):
    firmware = {"packed": False, "event_idx": False, "indirect": False, "queue_size": 64}
    kernel = {"packed": packed, "event_idx": True, "indirect": True, "queue_size": 256}
    with attach_blk(serve_new(daemon), queue_count=4, start=False, **firmware) as disk:
        for _ in range(2):
            disk.queues[0].use_polling()
            disk.front_end.start([0])
            disk.write(0, DATA, layout=Layout(skew_bytes=2))
            disk.front_end.reboot(**kernel)
            disk.front_end.start()
            assert disk.read(0, len(DATA), queue=3) == DATA
            Load(disk, size=256 * KIB).run(100)
            disk.front_end.reboot(**firmware)


@pytest.mark.parametrize("kind", ["malloc", "uring"])
def test_buffers_cross_regions(daemon, packed, kind):
    seam = 8 * GIB
    with attach_blk(serve_new(daemon, kind), packed=packed) as disk:
        disk.front_end.plug(Region(seam + PAGE_BYTES, MIB, offset=PAGE_BYTES))
        disk.front_end.plug(Region(seam - MIB, MIB))
        disk.front_end.plug(Region(seam, PAGE_BYTES))
        for offset, before_seam in enumerate((1, 512, 777, PAGE_BYTES, len(DATA) - 1)):
            layout = Layout(data_address=seam - before_seam)
            disk.write(offset * MIB, DATA, layout=layout)
            assert disk.read(offset * MIB, len(DATA)) == DATA
            assert disk.read(offset * MIB, len(DATA), layout=layout) == DATA


def test_a_table_of_eight_regions(daemon):
    memory = GuestMemory([Region(index * GIB, 4 * MIB) for index in (5, 0, 7, 2, 1, 6, 3, 4)])
    with attach_blk(serve_new(daemon), Firecracker, memory=memory) as disk:
        Load(disk).run(200)


def test_every_advertised_slot_can_be_used(daemon):
    with attach_blk(serve_new(daemon)) as disk:
        front_end = disk.front_end
        slots = front_end.connection.get_u64(Message.GET_MAX_MEM_SLOTS)
        assert slots >= 256
        disk.write(0, DATA)
        for index in range(slots - len(front_end.memory.regions)):
            region = front_end.plug(Region(64 * GIB - index * MIB, 2 * PAGE_BYTES))
            # Keeps this process within the usual limit of 1,024 descriptors.
            region.close()
        for region in front_end.memory.regions[2::17]:
            assert disk.read(0, 512, layout=Layout(data_address=region.address)) == DATA[:512]


@pytest.mark.parametrize(
    ("order", "packed"),
    [
        (Qemu, False),
        (Qemu, True),
        (Libblkio, False),
        (CloudHypervisor, False),
        (Firecracker, False),
    ],
)
def test_memory_comes_and_goes_under_io(daemon, order, packed):
    with (
        attach_blk(serve_new(daemon, "uring"), order, packed=packed) as disk,
        Load(disk, offset=MIB) as load,
    ):
        mappings = guest_mappings(daemon)
        for turn in range(10):
            # The same address each time, so that a stale translation would show.
            region = disk.front_end.plug(Region(16 * GIB, MIB))
            layout = Layout(data_address=region.address + PAGE_BYTES)
            data = random.Random(turn).randbytes(8 * KIB)
            disk.write(0, data, layout=layout)
            assert disk.read(0, len(data), layout=layout) == data
            disk.front_end.unplug(region)
            load.wait_for_progress(20)
        wait_until(lambda: guest_mappings(daemon) == mappings, "old regions to be unmapped")


def test_a_ring_outlives_a_gap_in_its_region(daemon, packed):
    """When a region changes, QEMU removes it before it adds it again."""
    with attach_blk(serve_new(daemon), packed=packed) as disk:
        connection = disk.front_end.connection
        for region in disk.front_end.memory.regions:
            disk.write(0, DATA)
            connection.rem_mem_reg(region, with_fd=True)
            request = disk.submit_read(0, len(DATA))
            connection.add_mem_reg(region)
            assert disk.result(request) == DATA


def test_the_dirty_log_has_what_the_device_wrote_and_not_what_it_read(daemon, packed):
    with attach_blk(serve_new(daemon, "uring"), packed=packed) as disk:
        region = disk.front_end.plug(Region(8 * GIB, MIB))
        log = disk.front_end.start_logging()
        disk.write(0, DATA, layout=Layout(data_address=region.address))
        layout = Layout(data_address=region.address + 256 * KIB + 512)
        data, status = disk.submit_read(0, len(DATA), layout=layout).wait().writable
        disk.front_end.stop()
        descriptors, _, used = disk.queues[0].ring.areas
        assert log.pages() & pages_of(region.address, MIB) == pages_of(data.address, data.size)
        for address in (status.address, descriptors if packed else used):
            assert address // PAGE_BYTES in log.pages()
