"""Rings: both kinds, every layout of a request, and notifications in both directions."""

import random

import pytest

from harness.blk import HEADER, SECTOR_BYTES, Command, Status, attach_blk
from harness.layout import INDIRECT, Layout, cut_at, merged, pieces_of
from harness.load import Load
from harness.memory import KIB
from harness.serving import CONTROLLER, image_path, serve_new
from harness.wait import wait_until

with_and_without_event_idx = pytest.mark.parametrize(
    "event_idx", [False, True], ids=["flags", "event_idx"]
)

LAYOUTS = {
    "a segment for each part": {},
    "header and status merged with the data": {"cut": merged},
    "header in pieces": {"cut": cut_at(1, 7, 15, 16)},
    "header's tail with the data": {"cut": cut_at(9)},
    "data's head with the header": {"cut": cut_at(HEADER.size + 3)},
    "data's tail with the status": {"cut": cut_at(-2)},
    "odd segments": {"cut": pieces_of(509), "skew_bytes": 1},
    "whole blocks at odd addresses": {"cut": pieces_of(512), "skew_bytes": 3},
}
TABLES = {
    "direct": {},
    "indirect": {"indirect": True},
    "indirect, linked backwards": {"indirect": True, "backwards": True},
    "direct, then indirect": {"indirect": True, "direct_segments": 1},
}


def round_trip(disk, offset, size, layout):
    """Crosses the layout with the plain one, so that a fault cannot cancel itself out."""
    first, second = random.Random(offset).randbytes(size), random.Random(-1).randbytes(size)
    disk.write(offset, first, layout=layout)
    assert disk.read(offset, size) == first
    disk.write(offset, second)
    assert disk.read(offset, size, layout=layout) == second


@with_and_without_event_idx
@pytest.mark.parametrize("indirect", [False, True], ids=["direct", "indirect"])
def test_verified_load(daemon, packed, event_idx, indirect):
    options = {"packed": packed, "event_idx": event_idx, "indirect": indirect}
    with attach_blk(serve_new(daemon), **options) as disk:
        Load(disk).run(500)


@with_and_without_event_idx
def test_split_indexes_wrap_around(daemon, event_idx):
    with attach_blk(serve_new(daemon), event_idx=event_idx, first_index=0xFF80) as disk:
        Load(disk).run(300)
        assert disk.queues[0].ring.used_index < 0x8000


def test_ring_sizes(daemon, packed):
    """Packed rings need not be a power of two. Chains straddle the end of the small ones."""
    socket = serve_new(daemon)
    for size in (11, 16, 100, 1024) if packed else (16, 256, 1024):
        with attach_blk(socket, packed=packed, queue_size=size) as disk:
            Load(disk, seed=size, size=256 * KIB).run(200)


def test_a_full_ring_is_served(daemon, packed):
    with attach_blk(serve_new(daemon, "uring"), packed=packed, queue_size=256, start=False) as disk:
        blocks = [bytes([index]) * 4 * KIB for index in range(256)]
        requests = [
            disk.submit_write(index * 4 * KIB, block, layout=INDIRECT)
            for index, block in enumerate(blocks)
        ]
        assert disk.queues[0].ring.free_descriptors == 0
        disk.front_end.start()
        for request in requests:
            disk.result(request)
        assert disk.read(0, 256 * 4 * KIB) == b"".join(blocks)


def test_many_queues_share_a_disk(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed, queue_count=16) as disk:
        assert disk.config.num_queues >= 16
        Load(disk, depth=48).run(1000)


@pytest.mark.parametrize("kind", ["malloc", "split", "uring"])
def test_any_layout(daemon, packed, kind):
    with attach_blk(serve_new(daemon, kind), packed=packed) as disk:
        offset = 0
        for name, cut in LAYOUTS.items():
            for table_name, table in TABLES.items():
                print(f"{name}; {table_name}")
                offset += 9 * SECTOR_BYTES
                round_trip(disk, offset, 4 * KIB, Layout(**cut, **table))


def test_commands_without_data_take_any_layout(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed) as disk:
        for layout in (Layout(merged), Layout(pieces_of(1), 1), Layout(cut_at(5, 21), 3, True)):
            disk.write(0, b"x" * 8 * KIB)
            disk.write_zeroes(4 * KIB, 4 * KIB, layout=layout)
            assert disk.read(0, 8 * KIB) == b"x" * 4 * KIB + bytes(4 * KIB)
            disk.discard(0, 4 * KIB, layout=layout)
            assert disk.serial(layout) == b"Disk0"
            disk.result(disk.submit(Command.FLUSH, layout=layout))


@pytest.mark.parametrize("kind", ["malloc", "uring", "aio"])
def test_chains_of_1024_segments(daemon, packed, kind):
    """Windows sends chains that are longer than the ring, whatever seg_max says."""
    with attach_blk(serve_new(daemon, kind), packed=packed) as disk:
        round_trip(disk, 0, 1024 * 512, Layout(pieces_of(512), indirect=True))
        round_trip(disk, 4 * KIB, 1024 * 37, Layout(pieces_of(37), 1, indirect=True))
        if kind != "malloc":
            assert image_path(daemon).read_bytes()[: 512 * KIB] == disk.read(0, 512 * KIB)


@pytest.mark.parametrize("indirect", [False, True], ids=["direct", "indirect"])
def test_data_in_both_directions_is_refused_and_changes_nothing(daemon, packed, indirect):
    layout = Layout(pieces_of(512), indirect=indirect)
    with attach_blk(serve_new(daemon), packed=packed) as disk:
        for command in (Command.READ, Command.WRITE):
            for written, read in ((1024, 512), (512, 1024)):
                request = disk.submit(command, data=b"x" * written, read_bytes=read, layout=layout)
                assert disk.status(request) == Status.IOERR
        assert disk.status(disk.submit(Command.READ, data=bytes(1024), layout=layout))
        assert disk.status(disk.submit(Command.WRITE, read_bytes=1024, layout=layout))
        assert disk.read(0, 4 * KIB) == bytes(4 * KIB)


def test_a_direct_chain_may_fill_the_ring(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed, queue_size=1024) as disk:
        round_trip(disk, 0, 1022 * 512, Layout(pieces_of(512)))


def test_indirect_tables_work_without_being_negotiated(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed, indirect=False) as disk:
        round_trip(disk, 0, 4 * KIB, INDIRECT)


def test_used_length_counts_what_the_device_wrote(daemon, packed):
    with attach_blk(serve_new(daemon), packed=packed) as disk:
        assert disk.submit_read(0, 4 * KIB).wait().written_bytes == 4 * KIB + 1
        assert disk.submit_write(0, bytes(4 * KIB)).wait().written_bytes == 1
        assert disk.submit_flush().wait().written_bytes == 1


def settled_interrupts(disk):
    """Stopping a ring sends whatever interrupt it still owes. Starting one may send another."""
    queue = disk.queues[0]
    disk.front_end.stop_queue(queue)
    return queue.interrupts


@with_and_without_event_idx
def test_suppressed_interrupts_are_not_sent(daemon, packed, event_idx):
    with attach_blk(serve_new(daemon, "null"), packed=packed, event_idx=event_idx) as disk:
        disk.queues[0].use_polling()
        # With EVENT_IDX the first completion after a start may always interrupt.
        for _ in range(3):
            disk.read(0, 512)
        before = disk.queues[0].interrupts
        for _ in range(30):
            disk.read(0, 512)
        assert settled_interrupts(disk) == before


def test_event_idx_interrupts_at_the_entry_asked_for(daemon, packed):
    with attach_blk(serve_new(daemon, "null"), packed=packed, queue_size=16) as disk:
        queue = disk.queues[0]
        queue.use_polling()
        for _ in range(3):
            disk.read(0, 512, layout=INDIRECT)
        expected = queue.interrupts
        # Enough rounds to cross the end of the ring in both of a packed ring's phases.
        for _ in range(7):
            queue.ring.enable_interrupts(skip=4)
            for _ in range(4):
                disk.read(0, 512, layout=INDIRECT)
            assert queue.interrupts == expected
            disk.read(0, 512, layout=INDIRECT)
            expected += 1
            wait_until(lambda goal=expected: queue.interrupts >= goal, "the interrupt")
        assert settled_interrupts(disk) == expected


@with_and_without_event_idx
def test_a_parked_queue_wakes_on_a_kick(daemon, packed, event_idx):
    with attach_blk(serve_new(daemon), packed=packed, event_idx=event_idx) as disk:
        queue = disk.queues[0]
        for _ in range(10):
            wait_until(lambda: queue.ring.kicks_wanted, "the queue to ask for kicks again")
            disk.read(0, 512)
        assert queue.kicks > 0


def test_a_parked_queue_wakes_beside_a_busy_one(daemon, packed):
    with (
        attach_blk(serve_new(daemon), packed=packed, queue_count=2) as disk,
        Load(disk, queues=[0]) as load,
    ):
        for _ in range(10):
            wait_until(lambda: disk.queues[1].ring.kicks_wanted, "queue 1 to ask for kicks")
            disk.flush(queue=1)
            load.wait_for_progress(20)


@with_and_without_event_idx
def test_coalescing_loses_no_interrupt(daemon, packed, event_idx):
    with attach_blk(serve_new(daemon), packed=packed, event_idx=event_idx) as disk:
        settings = {"ctrlr": CONTROLLER, "iops_threshold": 100}
        with Load(disk) as load:
            for delay_base_us in (200, 0, 100):
                daemon.rpc(
                    "vhost_controller_set_coalescing", delay_base_us=delay_base_us, **settings
                )
                load.wait_for_progress(200)
        # The last completion has no later one to carry its interrupt.
        disk.flush()


def test_coalescing_saves_interrupts(daemon):
    with attach_blk(serve_new(daemon, "null"), event_idx=False) as disk:
        queue = disk.queues[0]
        # Interrupts are asked for, but the next request does not wait for them.
        queue.use_polling()
        queue.ring.enable_interrupts()

        def interrupts_for_40_reads():
            before = queue.interrupts
            for _ in range(40):
                disk.read(0, 512)
            return queue.interrupts - before

        # The last one may still be on its way.
        assert interrupts_for_40_reads() >= 39
        settings = {"ctrlr": CONTROLLER, "delay_base_us": 10000, "iops_threshold": 100}
        daemon.rpc("vhost_controller_set_coalescing", **settings)
        wait_until(lambda: interrupts_for_40_reads() < 30, "interrupts to be spaced")
