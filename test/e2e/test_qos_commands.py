"""No command and no drain gets a guest past a rate limit, and none is too long for it.

A slow machine can only lower a rate, so these check that none is exceeded.
"""

import itertools
import struct
import time

import pytest

from harness.blk import Command, attach_blk, pack_range
from harness.layout import Layout
from harness.memory import GIB, KIB, MIB
from harness.nvme_host import DATASET, DELETE_CQ, DELETE_SQ, FLUSH, WRITE, Host, serve_nvme
from harness.scsi import TEST_UNIT_READY, Function, Response, attach_scsi, block_cdb, serve_scsi
from harness.serving import BDEV, create_bdev, iostat, serve_blk
from harness.survival import delay
from harness.wait import wait_until

RATE = 100
BATCH, ROUNDS = 10, 10
ON_CREDIT = 4 * BATCH  # two drains' worth, one batch that meets the bar, and the limit's own slack
BLOCK = b"x" * 512
VERIFY, WRITE_SAME, COMPARE_AND_WRITE = 0x8F, 0x93, 0x89
INVALID_FIELD = 0x052400

pytestmark = pytest.mark.slow


def limit(daemon, name=BDEV, **limits):
    daemon.rpc("bdev_set_qos_limit", name=name, **limits)


def check_rate(daemon, one_round):
    """Each round sends BATCH requests. The bdev's counters say how many reached it."""

    def count():
        stats = iostat(daemon)
        return sum(stats[f"num_{op}_ops"] for op in ("read", "write", "unmap", "flush"))

    limit(daemon, rw_ios_per_sec=RATE)
    before, began = count(), time.monotonic()
    while (done := count() - before) < BATCH * ROUNDS:
        one_round()
    assert done <= RATE * (time.monotonic() - began) + ON_CREDIT


def all_of(disk, requests):
    for request in requests:
        disk.result(request)


@pytest.mark.parametrize(
    "function", [Function.ABORT_TASK, Function.QUERY_TASK, Function.LUN_RESET], ids=str
)
def test_task_management_gains_nothing(daemon, function):
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon))) as disk:

        def one_round():
            writes = [disk.submit_write(0, BLOCK) for _ in range(BATCH)]
            assert disk.manage(function) == Response.OK
            all_of(disk, writes)

        check_rate(daemon, one_round)


def check_bounded(daemon, one_round):
    """For rounds that do not wait for their BATCH writes, under a limit that passes hardly any."""
    limit(daemon, rw_ios_per_sec=1)
    began = time.monotonic()
    for _ in range(ROUNDS):
        one_round()
    assert BATCH <= iostat(daemon)["num_write_ops"] <= time.monotonic() - began + ON_CREDIT
    limit(daemon, rw_ios_per_sec=0)


def test_stopping_a_ring_gains_nothing_where_the_limit_is_under_a_delay(daemon):
    with attach_blk(serve_blk(daemon, delay(daemon, create_bdev(daemon), 9, 9))) as disk:
        writes = []

        def one_round():
            writes.extend(
                disk.submit_write(0, BLOCK, layout=Layout(indirect=True)) for _ in range(BATCH)
            )
            if len(writes) == BATCH:
                disk.serial()  # shows that they have been fetched
            disk.front_end.stop()
            disk.front_end.start()

        check_bounded(daemon, one_round)
        all_of(disk, writes)


@pytest.mark.parametrize("by", ["reset", "deletion"])
def test_new_nvme_queues_gain_nothing(daemon, by):
    with Host(serve_nvme(daemon, create_bdev(daemon))) as host:
        page = host.start().allocate(4 * KIB)
        rounds = itertools.count()

        def one_round():
            for _ in range(BATCH):
                host.io.submit(WRITE, nsid=1, prp=(page, 0))
            if not next(rounds):
                host.io.submit(FLUSH, nsid=9)  # fails at once, so the writes have been fetched
                wait_until(lambda: host.io.cq.wait().status, "the flush")
            time.sleep(0.01)  # a chance to fetch them, which a barred controller does not take
            if by == "reset":
                host.disable()
                host.start()
            else:
                host.admin.check(DELETE_SQ, 1)
                host.admin.check(DELETE_CQ, 1)
                host.io = host.create_sq(1, host.create_cq(1))

        check_bounded(daemon, one_round)


def unmap(count):
    body = b"".join(struct.pack(">QI4x", 16 * n, 8) for n in range(count))
    data = struct.pack(">HH4x", len(body) + 6, len(body)) + body
    return {"cdb": block_cdb(0x42, 0, len(data)), "data": data}


SCSI_COMMANDS = {
    "compare_and_write": {"cdb": block_cdb(COMPARE_AND_WRITE, 0, 1), "data": bytes(1024)},
    "verify": {"cdb": block_cdb(VERIFY, 0, 1)},
    "write_same": {"cdb": block_cdb(WRITE_SAME, 0, 8), "data": BLOCK},
    "unmap": unmap(3),
    "synchronize_cache": {"cdb": block_cdb(0x35, 0, 0)},
}


@pytest.mark.parametrize("command", SCSI_COMMANDS)
def test_a_scsi_command_counts(daemon, command):
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon))) as disk:
        check_rate(
            daemon,
            lambda: all_of(disk, [disk.submit(**SCSI_COMMANDS[command]) for _ in range(BATCH)]),
        )


@pytest.mark.parametrize("opcode", [FLUSH, DATASET])
def test_an_nvme_command_counts(daemon, opcode):
    with Host(serve_nvme(daemon, create_bdev(daemon))) as host:
        page = host.start().allocate(4 * KIB)
        host.memory.write(page, struct.pack("<IIQ", 0, 8, 0) * 2)

        def one_round():
            for _ in range(BATCH):
                host.io.submit(opcode, 1, 4, nsid=1, prp=(page, 0))
            assert not any(host.io.cq.wait().status for _ in range(BATCH))

        check_rate(daemon, one_round)


@pytest.mark.parametrize("command", [Command.DISCARD, Command.WRITE_ZEROES], ids=str)
@pytest.mark.parametrize("limits", [{"rw_ios_per_sec": 64}, {"w_mbytes_per_sec": 2}], ids=str)
def test_a_range_counts(daemon, command, limits):
    with attach_blk(serve_blk(daemon, create_bdev(daemon))) as disk:
        limit(daemon, **limits)
        began = time.monotonic()
        all_of(disk, [disk.submit(command, data=pack_range(0, 32 * KIB)) for _ in range(17)])
        assert time.monotonic() - began >= 15 / 64


def block_limits(disk):
    """The longest transfer and the longest WRITE SAME, in blocks."""
    page = disk.result(disk.submit(bytes([0x12, 1, 0xB0, 0, 64, 0]), read_bytes=64))
    return struct.unpack_from(">8xI24xQ", page)


@pytest.mark.parametrize("opcode", [WRITE_SAME, VERIFY])
@pytest.mark.parametrize("kind", ["rw_ios_per_sec", "rw_mbytes_per_sec"])
def test_the_longest_command_that_is_advertised_waits_once(daemon, opcode, kind):
    """At these limits, the lowest there are, it would otherwise take most of an hour or more."""
    create_bdev(daemon, "null", size=4 * GIB)
    part = daemon.rpc("bdev_split_create", base_bdev=BDEV, split_count=1)[0]
    with attach_scsi(serve_scsi(daemon, part)) as disk:
        assert block_limits(disk) == (GIB // 512, 2 * GIB // 512)
        limit(daemon, **{kind: 1})
        blocks = block_limits(disk)[opcode == WRITE_SAME]
        if kind == "rw_mbytes_per_sec":
            assert blocks * 512 == 5 * MIB
        data = BLOCK * (opcode == WRITE_SAME)
        assert disk.command(block_cdb(opcode, 0, blocks + 1), data=data).sense == INVALID_FIELD
        assert disk.command(block_cdb(opcode, 0, min(blocks, GIB // 4096)), data=data).good


def test_a_huge_write_zeroes_leaves_little_debt(daemon):
    with attach_blk(serve_blk(daemon, create_bdev(daemon, "null", size=4 * GIB))) as disk:
        limit(daemon, w_mbytes_per_sec=10)
        disk.write_zeroes(0, 2 * GIB)
        disk.write(0, BLOCK)
        assert iostat(daemon)["num_write_ops"] >= 1


def test_a_stop_does_not_wait_behind_the_held_commands_of_another_ring(daemon):
    with attach_scsi(
        serve_scsi(daemon, create_bdev(daemon)), queue_count=2, queue_size=512
    ) as disk:
        limit(daemon, rw_ios_per_sec=1)
        commands = []
        for queue, count in [(1, 120), (0, 1)]:
            commands += [disk.submit(block_cdb(VERIFY, 0, 1), queue=queue) for _ in range(count)]
            disk.command(TEST_UNIT_READY, queue=queue)  # shows that they have been fetched
        disk.front_end.stop()
        all_of(disk, commands)
