"""The SCSI disk, where libiscsi's suite does not look: exact sense, durability and atomicity."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.memory import MIB, Region
from harness.rings import DESC_WRITE, Buffer
from harness.scsi import (
    FUA,
    HEADER,
    RESERVATION_CONFLICT,
    RESPONSE,
    SYNCHRONIZE_CACHE,
    TEST_UNIT_READY,
    Function,
    address,
    attach_scsi,
    block_cdb,
    serve_scsi,
)
from harness.serving import BDEV, DISK_BYTES, create_bdev, image_path, iostat
from harness.wait import wait_until

BLOCKS = DISK_BYTES // 512
BLOCK = bytes(range(256)) * 2
BAD_LENGTH, BAD_OPCODE, BAD_LBA, BAD_FIELD = 0x051A00, 0x052000, 0x052100, 0x052400
NO_LUN, BAD_PARAMETER, MISCOMPARE = 0x052500, 0x052600, 0x0E1D00
RESERVE, RELEASE = b"\x16", b"\x17"
REQUEST_SENSE = b"\x03\0\0\0\xff"
CACHING, CONTROL = 0x08, 0x0A


@pytest.fixture
def disk(daemon):
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon, "uring"))) as disk:
        yield disk


def ask(disk, cdb, **options):
    return disk.command(cdb, read_bytes=255, **options)


def vpd(disk, page):
    return ask(disk, bytes([0x12, 1, page, 0, 255])).data[4:]


def unmap(*ranges):
    body = b"".join(struct.pack(">QI4x", *each) for each in ranges)
    data = struct.pack(">HH4x", len(body) + 6, len(body)) + body
    return {"cdb": block_cdb(0x42, 0, len(data)), "data": data}


def mode_page(disk, page):
    return bytearray(ask(disk, bytes([0x1A, 0x08, page, 0, 255])).data[4:])


def mode_select(disk, pages):
    return disk.command(bytes([0x15, 0x10, 0, 0, 4 + len(pages)]), data=bytes(4) + pages)


def flip(disk, page, byte, bit):
    data = mode_page(disk, page)
    data[byte] ^= bit
    return mode_select(disk, data)


def test_bad_commands_touch_no_data(daemon, disk):
    disk.write(0, BLOCK * 4)
    other = b"x" * 512
    for command, sense, field in [
        ({"cdb": block_cdb(0x2A, 0, 2), "data": other}, BAD_FIELD, 7),
        ({"cdb": block_cdb(0x8A, 0, 1), "data": other[:-1]}, BAD_FIELD, 10),
        ({"cdb": block_cdb(0x2A, 0, 1), "read_bytes": 512}, BAD_FIELD, 7),
        ({"cdb": block_cdb(0x28, 0, 1), "data": other}, BAD_FIELD, 7),
        ({"cdb": block_cdb(0x28, 0, 2), "read_bytes": 512}, BAD_FIELD, 7),
        ({"cdb": block_cdb(0x0A, 0, 0), "data": other}, BAD_FIELD, 4),
        ({"cdb": block_cdb(0x2A, 0, 1, 0x20), "data": other}, BAD_FIELD, 1),
        ({"cdb": block_cdb(0x2A, 0, 1)[:9] + b"\x04", "data": other}, BAD_FIELD, 9),
        ({"cdb": block_cdb(0x8A, 1 << 55, 1), "data": other}, BAD_LBA, None),
        ({"cdb": block_cdb(0x8A, (1 << 64) - 1, 2), "data": other * 2}, BAD_LBA, None),
        ({"cdb": block_cdb(0x2A, 0, 1), "data": other, "lun": 1}, NO_LUN, None),
        ({"cdb": block_cdb(0x41, 0, 2), "data": other * 2}, BAD_FIELD, None),
        ({"cdb": block_cdb(0x89, 0, 1), "data": BLOCK + other[1:]}, BAD_FIELD, 13),
        ({"cdb": block_cdb(0x2F, 0, 2, 2), "data": BLOCK}, BAD_FIELD, 7),
        ({"cdb": block_cdb(0x42, 0, 4), "data": bytes(4)}, BAD_LENGTH, None),
        (unmap((0, 8), (BLOCKS, 1)), BAD_LBA, None),
        (unmap(*[(0, 8)] * 257), BAD_PARAMETER, 2),
        ({"cdb": b"\x9e\x1f"}, BAD_FIELD, 1),
        ({"cdb": b"\x5e"}, BAD_OPCODE, None),
    ]:
        outcome = disk.command(**command)
        pointer = struct.pack(">BH", 0xC0 if sense == BAD_FIELD else 0x80, field or 0)
        assert outcome.sense == sense, command
        assert outcome.sense_data[15:] == (pointer if field else bytes(3)), command
        assert outcome.residual == len(command.get("data", outcome.buffer))
        assert set(outcome.buffer) <= {0xEE}
    assert image_path(daemon).read_bytes() == (BLOCK * 4).ljust(DISK_BYTES, b"\0")


def test_residuals(disk):
    assert disk.command(block_cdb(0xAA, 0, 1), data=BLOCK * 3).residual == 1024
    assert disk.read(0, 1024) == BLOCK + bytes(512)
    assert disk.command(block_cdb(0x28, 0, 0), read_bytes=512).residual == 512
    assert ask(disk, b"\x12\0\0\0\x24").residual == 255 - 36
    assert ask(disk, b"\x12\0\0\0\xff").residual == 255 - 96
    assert len(disk.command(b"\x12\0\0\0\xff", read_bytes=5).data) == 5


def test_lbas_beyond_32_bits(daemon):
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon, "null", size=1 << 42))) as disk:
        assert ask(disk, b"\x25").data == struct.pack(">II", 0xFFFFFFFF, 512)
        assert len(disk.read(disk.size_bytes - 512, 512)) == 512
        assert disk.command(block_cdb(0x88, 1 << 33, 1), read_bytes=512).sense == BAD_LBA


def test_an_absent_lun_says_so(disk):
    assert ask(disk, b"\x12\0\0\0\x24", lun=1).data[0] == 0x7F
    assert ask(disk, block_cdb(0xA0, 0, 255), lun=1).data == b"\0\0\0\x08" + bytes(12)
    assert ask(disk, REQUEST_SENSE, lun=1).data[12] == 0x25


def test_identifiers_follow_the_name_alone(daemon, disk):
    """A guest's mounts may depend on these very bytes."""
    assert vpd(disk, 0x80) == BDEV.encode()
    assert vpd(disk, 0x83)[:12].hex() == "010300083be27d67d553e791"
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon, name="b"), controller="b")) as other:
        assert vpd(other, 0x83)[:12] != vpd(disk, 0x83)[:12]


def test_an_attention_is_reported_once(disk):
    disk.manage(Function.LUN_RESET)
    assert ask(disk, b"\x12\0\0\0\x24").good
    assert disk.command(block_cdb(0x2A, 0, 1), data=BLOCK).sense == 0x062903
    assert disk.command(block_cdb(0x28, 0, 1), read_bytes=512).data == bytes(512)
    disk.manage(Function.LUN_RESET)
    assert ask(disk, REQUEST_SENSE).data[12:14] == b"\x29\x03"
    assert disk.command(TEST_UNIT_READY).good


def test_fua_and_the_caching_page(daemon, disk):
    def counted(action):
        before = iostat(daemon)
        assert action().good
        return tuple(iostat(daemon)[key] - before[key] for key in ("num_fua_ops", "num_flush_ops"))

    def write(opcode, flags=0, data=BLOCK):
        return counted(lambda: disk.command(block_cdb(opcode, 0, 1, flags), data=data))[0]

    disk.flush()
    assert [write(0x2A), write(0x2A, FUA), write(0x8A, FUA)] == [0, 1, 1]
    assert write(0x89, FUA, BLOCK * 2) == 1
    assert counted(lambda: disk.command(block_cdb(0x28, 0, 1, FUA), read_bytes=512)) == (0, 1)
    assert counted(lambda: disk.command(SYNCHRONIZE_CACHE)) == (0, 1)
    assert counted(lambda: flip(disk, CACHING, 2, 0x04)) == (0, 1)
    disk.manage(Function.LUN_RESET)
    disk.flush()
    assert mode_page(disk, CACHING)[2] == 0
    assert [write(0x0A), write(0x2A), write(0x41), write(0x41, data=bytes(512))] == [1] * 4
    assert flip(disk, CACHING, 2, 0x04).good
    assert write(0x2A) == 0


def test_a_new_connection_writes_through_until_it_knows_of_the_cache(daemon, disk):
    def writes_through():
        before = iostat(daemon)["num_fua_ops"]
        disk.write(0, BLOCK)
        assert disk.command(block_cdb(0x0A, 0, 1), data=BLOCK).good
        return {0: False, 2: True}[iostat(daemon)["num_fua_ops"] - before]

    caching = mode_page(disk, CACHING)
    assert flip(disk, CACHING, 2, 0x04).good
    daemon.restart()
    serve_scsi(daemon, create_bdev(daemon, "uring"))
    for learn in (disk.flush, lambda: mode_page(disk, 0x3F), lambda: mode_select(disk, caching)):
        disk.front_end.reconnect()
        # The header alone, the defaults, and another page say nothing of the cache.
        for cdb in (b"\x1a\0\x08\0\x04", b"\x1a\0\x88\0\xff", b"\x1a\0\x0a\0\xff"):
            assert ask(disk, cdb).good
        assert writes_through()
        learn()
        assert not writes_through()


def test_mode_select_is_all_or_nothing(disk):
    caching, control = mode_page(disk, CACHING), mode_page(disk, CONTROL)
    caching[2] = 0
    assert mode_select(disk, caching + control[:-1]).sense == BAD_LENGTH
    control[5] = 1
    refused = mode_select(disk, caching + control)
    assert (refused.sense, refused.sense_data[15:]) == (BAD_PARAMETER, b"\x80\0\x1d")
    assert mode_page(disk, CACHING)[2] == 0x04
    assert ask(disk, b"\x1a\0\xc8\0\xff").sense == 0x053900
    everything = ask(disk, b"\x5a\x10\x3f\0\0\0\0\0\xff").data
    assert disk.command(block_cdb(0x55, 0, len(everything), 0x10), data=everything).good


def test_a_miscompare_gives_its_place_in_either_format(disk):
    cdb, data = block_cdb(0x8F, 0, 1024, 2), bytes(300_000) + b"x".ljust(512 * 1024 - 300_000)
    assert disk.command(cdb, data=data).sense_data[:7] == struct.pack(">BxBI", 0xF0, 14, 300_000)
    assert flip(disk, CONTROL, 2, 0x04).good
    expected = struct.pack(">BBH3xB3BxQ", 0x72, 14, 0x1D00, 12, 0, 10, 0x80, 300_000)
    assert disk.command(cdb, data=data).sense_data == expected


@pytest.mark.parametrize(
    ("cdb", "size"),
    [(block_cdb(0x8F, 0, 16, 2), 16 * 512), (block_cdb(0x89, 0, 16), 32 * 512)],
    ids=["verify", "compare and write"],
)
def test_a_miscompare_tells_nothing_of_the_heap(start_daemon, monkeypatch, cdb, size):
    """A null bdev leaves a read's buffer as it was, which may be another guest's data."""
    monkeypatch.setenv("MALLOC_PERTURB_", "1")  # so that new memory is never zeros by luck
    daemon = start_daemon()
    with attach_scsi(serve_scsi(daemon, create_bdev(daemon, "null"))) as disk:
        assert disk.command(cdb, data=bytes(size)).good


@pytest.mark.parametrize(
    ("cdb", "sound_data"),
    [(block_cdb(0x93, 0, 8), b""), (block_cdb(0x89, 0, 1), BLOCK)],
    ids=["write same", "compare and write"],
)
def test_lost_memory_is_not_written_as_zeros(daemon, cdb, sound_data):
    """The block to be written lies in a file that has shrunk."""
    path = serve_scsi(daemon, create_bdev(daemon))
    with attach_scsi(path) as disk:
        disk.write(0, BLOCK * 8)
        region = disk.front_end.plug(Region(8 << 30, MIB))
        disk.front_end.connection.sync()
        queue, head = disk.queues[0], HEADER.pack(address(0), 0, cdb) + sound_data
        place = queue.memory.allocate(len(head) + RESPONSE.size)
        queue.memory.write(place, head)
        os.ftruncate(region.fd, 0)
        response = Buffer(place + len(head), RESPONSE.size, DESC_WRITE)
        queue.submit_buffers(
            [Buffer(place, len(head), 0), Buffer(region.address, 512, 0), response]
        )
        wait_until(lambda: "its file has shrunk" in daemon.log, "the loss to be noticed")
    with attach_scsi(path) as disk:
        assert disk.read(0, 8 * 512) == BLOCK * 8


def test_write_same_and_lba_status(daemon, disk):
    def extents():
        reply = ask(disk, b"\x9e\x12" + bytes(11) + b"\xff").data
        return list(struct.iter_unpack(">QIB3x", reply[8:]))

    # With UNMAP set, a pattern must still be written.
    assert disk.command(block_cdb(0x93, 2048, 6144, 0x08), data=BLOCK).good
    assert disk.command(block_cdb(0x8F, 2048, 6144, 6), data=BLOCK).good
    assert disk.command(block_cdb(0x93, 4096, 1024, 0x09)).good
    assert disk.command(**unmap((5120, 512), (5632, 512))).good
    assert image_path(daemon).read_bytes()[: 5 << 20] == (
        bytes(1 << 20) + BLOCK * 2048
    ) * 2 + bytes(1 << 20)
    assert extents() == [
        (0, 2048, 1), (2048, 2048, 0), (4096, 2048, 1), (6144, 2048, 0), (8192, BLOCKS - 8192, 1)
    ]  # fmt: skip


def test_compare_and_write_is_atomic_across_controllers(start_daemon):
    daemon = start_daemon("-m", str(sorted(os.sched_getaffinity(0))[:2]).replace(" ", ""))
    create_bdev(daemon)
    # Its writes are slow, which leaves a wide gap after each comparison.
    latencies = {
        f"{kind}_{op}_latency": 1000 * (op == "write")
        for kind in ("avg", "p99")
        for op in ("read", "write")
    }
    daemon.rpc("bdev_delay_create", base_bdev_name=BDEV, name="Slow", **latencies)

    def count_up(name):
        with attach_scsi(serve_scsi(daemon, "Slow", controller=name)) as disk:
            won = 0
            while won < 25:
                old = disk.read(0, 512)
                new = (int.from_bytes(old) + 1).to_bytes(512)
                outcome = disk.command(block_cdb(0x89, 0, 1), data=old + new)
                assert outcome.sense in (0, MISCOMPARE)
                won += outcome.good
            return int.from_bytes(disk.read(0, 512))

    with ThreadPoolExecutor() as pool:
        assert max(pool.map(count_up, "abc")) == 75


def test_a_reservation_keeps_other_controllers_out(daemon, disk):
    with attach_scsi(serve_scsi(daemon, BDEV, controller="b")) as other:
        assert disk.command(RESERVE).good
        assert other.command(RELEASE).good
        daemon.take_over()
        assert other.command(RESERVE).status == RESERVATION_CONFLICT
        assert other.command(block_cdb(0x2A, 0, 1), data=BLOCK).status == RESERVATION_CONFLICT
        assert disk.read(0, 512) == bytes(512)
        assert disk.command(RELEASE).good
        assert other.command(RESERVE).good
        disk.manage(Function.LUN_RESET)
        disk.write(0, BLOCK)
        assert other.command(TEST_UNIT_READY).sense == 0x062903


@pytest.mark.parametrize("reboots", [False, True])
def test_a_driver_takes_its_reservation_and_protection_with_it(daemon, disk, reboots):
    with attach_scsi(serve_scsi(daemon, BDEV, controller="b")) as other:
        assert disk.command(RESERVE).good
        assert flip(disk, CONTROL, 4, 0x08).good
        assert disk.command(block_cdb(0x2A, 0, 1), data=BLOCK).sense == 0x072702
        if reboots:
            disk.front_end.reboot()
            disk.front_end.start()
        else:
            disk.front_end.reconnect()
        other.write(0, BLOCK)
        disk.write(0, BLOCK)
        assert disk.attentions == [0x062907]


def test_errors_of_the_medium_are_reported_and_logged(daemon):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon))
    with attach_scsi(serve_scsi(daemon, f"EE_{BDEV}")) as disk:
        daemon.rpc(
            "bdev_error_inject_error",
            name=f"EE_{BDEV}",
            io_type="all",
            error_type="failure",
            num=99,
        )
        assert disk.command(block_cdb(0x28, 0, 1), read_bytes=512).sense == 0x031100
        assert disk.command(block_cdb(0x2F, 0, 1)).sense == 0x031100
        assert disk.command(block_cdb(0x2A, 0, 1), data=BLOCK).sense == 0x030C00
        logs = [ask(disk, bytes([0x4D, 0, 0x40 | page, 0, 0, 0, 0, 0, 255])) for page in (2, 3)]
        assert [int.from_bytes(log.data[8:]) for log in logs] == [1, 2]


def test_a_full_thin_store_says_so_and_keeps_its_data(daemon):
    base = create_bdev(daemon, size=2 * DISK_BYTES)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="store")
    volume = daemon.rpc(
        "bdev_lvol_create", lvs_name="store", lvol_name="v", size_in_mib=64, thin_provision=True
    )
    with attach_scsi(serve_scsi(daemon, volume)) as disk:
        senses = [
            disk.command(block_cdb(0x2A, mib << 11, 1), data=BLOCK).sense for mib in range(64)
        ]
        assert (senses[0], set(senses)) == (0, {0, 0x072707})
        assert disk.read(0, 512) == BLOCK
