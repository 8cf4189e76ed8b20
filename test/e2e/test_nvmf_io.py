"""An NVMe controller's I/O queues: data, statuses, doorbells and interrupts."""

import os
import random
import select
import struct

import pytest

from harness.host import CORES, restart_from_saved, wait_until_parked
from harness.memory import GIB, KIB, MIB, PAGE_BYTES
from harness.nvme_host import (
    CC,
    DATASET,
    DELETE_SQ,
    DOORBELL_BUFFER,
    ENABLED,
    FATAL,
    FLUSH,
    INTMC,
    INTMS,
    MODES,
    READ,
    READY,
    SET_FEATURES,
    SHUT_DOWN,
    WRITE,
    WRITE_ZEROES,
    Host,
    add_listener,
    controllers,
    serve_nvme,
)
from harness.serving import BDEV, DISK_BYTES, create_bdev, image_path, iostat
from harness.survival import TWO_REACTORS, delay
from harness.vfio_user import BAR0, DATA_EVENTFD, DATA_NONE, INTX, TRIGGER, UNMASK
from harness.wait import TIMEOUT_S, wait_until

BLOCKS = DISK_BYTES // 512
FUA = 1 << 30
UNMAPPED = 2 * GIB


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def host(daemon):
    with Host(serve_nvme(daemon, create_bdev(daemon))) as host:
        yield host.start()


@pytest.fixture
def any_host(daemon, mode):
    with Host(serve_nvme(daemon, create_bdev(daemon), mode=mode)) as host:
        yield host.start()


def take_interrupt(fd):
    assert select.select([fd], [], [], TIMEOUT_S)[0], "no interrupt came"
    os.eventfd_read(fd)


def is_signalled(fd):
    return bool(select.select([fd], [], [], 0)[0])


def test_every_shape_of_buffer_reaches_the_file(daemon):
    with Host(serve_nvme(daemon, create_bdev(daemon, "uring"))) as host:
        host.start()
        for size, offset, list_offset in [
            (512, 0, 0),
            (512, 3588, 0),
            (4 * KIB, 0, 0),
            (4 * KIB, 512, 0),
            (8 * KIB, 0, 0),
            (8 * KIB, 4, 4080),
            (12 * KIB, 4, 4080),
            (12 * KIB, 0, 4088),
            (MIB, 2048, 3000),
        ]:
            data = random.randbytes(size)
            host.write(7, data, offset=offset, list_offset=list_offset)
            assert image_path(daemon).read_bytes()[7 * 512 :][:size] == data
            assert host.read(7, size, offset=offset, list_offset=list_offset) == data


def test_second_page_is_the_one_named(host):
    data = random.randbytes(2 * PAGE_BYTES)
    host.write(0, data)
    base = host.allocate(4 * PAGE_BYTES)
    for second in (1, 1, 3):
        host.memory.write(base, bytes(4 * PAGE_BYTES))
        host.io.check(READ, 0, 0, 15, nsid=1, prp=(base, base + second * PAGE_BYTES))
        gap = bytes((second - 1) * PAGE_BYTES)
        expected = data[:PAGE_BYTES] + gap + data[PAGE_BYTES:]
        assert host.memory.read(base, len(expected)) == expected


def test_pages_of_a_list_may_adjoin_or_not_and_each_is_checked(host):
    rng = random.Random(1)
    base, page_list = host.allocate(32 * PAGE_BYTES), host.allocate(PAGE_BYTES)

    def read(addresses, size):
        host.memory.write(page_list, struct.pack(f"<{len(addresses) - 1}Q", *addresses[1:]))
        blocks = size // 512 - 1
        return host.io.run(READ, 0, 0, blocks, nsid=1, prp=(addresses[0], page_list)).status

    for last_bytes in (512, PAGE_BYTES) * 3:
        runs = [range(at, at + rng.randint(1, 4)) for at in rng.sample(range(0, 32, 4), 5)]
        addresses = [base + page * PAGE_BYTES for run in runs for page in run]
        data = rng.randbytes((len(addresses) - 1) * PAGE_BYTES + last_bytes)
        host.write(0, data)
        host.memory.write(base, bytes(32 * PAGE_BYTES))
        assert read(addresses, len(data)) == 0
        pages = b"".join(host.memory.read(address, PAGE_BYTES) for address in addresses)
        assert pages == data.ljust(len(pages), b"\0")
        for at in range(1, len(addresses)):
            for wrong, status in ((UNMAPPED, 0x04), (addresses[at] + 512, 0x13)):
                assert read([*addresses[:at], wrong, *addresses[at + 1 :]], len(data)) == status


def test_bad_commands_get_their_status(host):
    page, bad_list = host.allocate(PAGE_BYTES), host.allocate(PAGE_BYTES)
    host.memory.write(bad_list, struct.pack("<2Q", page, page + 8))
    ranges = host.allocate(PAGE_BYTES)
    host.memory.write(ranges, struct.pack("<IIQ", 0, 2, BLOCKS - 1))
    for status, opcode, dwords, fields in [
        (0x01, 0x7F, (), {}),
        (0x02, READ, (), {"flags": 0x40}),
        (0x02, READ, (0, 0, 2048), {}),
        (0x0B, READ, (), {"nsid": 0}),
        (0x0B, READ, (), {"nsid": 2}),
        (0x0B, FLUSH, (), {"nsid": 0xFFFFFFFF}),
        (0x04, READ, (), {"prp": (UNMAPPED, 0)}),
        (0x04, WRITE, (0, 0, 15), {"prp": (page, UNMAPPED)}),
        (0x04, WRITE, (0, 0, 23), {"prp": (page, UNMAPPED)}),
        (0x13, READ, (), {"prp": (page + 1, 0)}),
        (0x13, READ, (0, 0, 15), {"prp": (page, page + 8)}),
        (0x13, READ, (0, 0, 23), {"prp": (page, bad_list)}),
        (0x80, READ, (BLOCKS,), {}),
        (0x80, WRITE, (0, 1 << 23), {}),
        (0x80, WRITE_ZEROES, (BLOCKS - 1, 0, 1), {}),
        (0x80, DATASET, (0, 4), {"prp": (ranges, 0)}),
    ]:
        completion = host.io.run(opcode, *dwords, **{"nsid": 1, "prp": (page, 0), **fields})
        assert completion.status == status, (opcode, dwords, fields)
    assert host.read(BLOCKS - 1, 512) == bytes(512)


def test_write_zeroes_and_deallocate_touch_only_their_ranges(host):
    expected = bytearray(random.randbytes(MIB))
    host.write(0, bytes(expected))
    host.io.check(WRITE_ZEROES, 1, 0, 2, nsid=1)
    expected[512 : 4 * 512] = bytes(3 * 512)
    prp, pieces = host.scatter(PAGE_BYTES, offset=2048)
    ranges = b"".join(struct.pack("<IIQ", 0, 1, 8 + 4 * number) for number in range(256))
    host.memory.write(pieces[0][0], ranges[:2048])
    host.memory.write(pieces[1][0], ranges[2048:])
    host.io.check(DATASET, 255, 3, nsid=1, prp=prp)  # hints, and no deallocation
    assert host.read(0, MIB) == expected
    host.io.check(DATASET, 255, 4, nsid=1, prp=prp)
    for number in range(256):
        expected[(8 + 4 * number) * 512 : (9 + 4 * number) * 512] = bytes(512)
    assert host.read(0, MIB) == expected


def test_durability_reaches_the_bdev(daemon):
    def counts():
        stats = iostat(daemon)
        return stats["num_fua_ops"], stats["num_flush_ops"]

    with Host(serve_nvme(daemon, create_bdev(daemon))) as host:
        host.start().write(0, bytes(512))
        assert counts() == (0, 0)
        host.write(0, bytes(512), control=FUA)
        host.io.check(FLUSH, nsid=1)
        assert counts() == (1, 1)
        host.admin.check(SET_FEATURES, 6, 0)
        host.write(0, bytes(512))
        assert counts() == (2, 2)
        host.client.write(BAR0, CC, ENABLED | 1 << 14)
        host.wait_for_status(READY | SHUT_DOWN)
        assert counts() == (2, 3)
        host.disable()
        host.start().write(0, bytes(512))
        assert counts() == (2, 3)


def test_queues_that_share_a_small_completion_queue_wait_for_room(daemon, any_host, mode):
    host = any_host
    cq = host.create_cq(2, size=4)
    sqs = [host.create_sq(number, cq, size=8) for number in (2, 3)]
    page = host.allocate(PAGE_BYTES)
    for _ in range(3):
        expected = {
            (sq.number, sq.submit(READ, nsid=1, prp=(page, 0))) for sq in sqs for _ in range(6)
        }
        while expected:
            for _ in range(3):
                completion = cq.wait(ring=False)
                expected.remove((completion.sq_id, completion.cid))
            if mode != "mapped":
                wait_until_parked(daemon)
            assert not cq.poll(), "an entry was written to a full queue"
            cq.ring()
    host.admin.check(DELETE_SQ, 2)
    sqs[1].check(READ, nsid=1, prp=(page, 0))


def test_idle_queue_parks_and_its_doorbell_wakes_it(daemon, host):
    for _ in range(70):
        wait_until_parked(daemon)
        host.io.check(FLUSH, nsid=1)
    [controller] = controllers(daemon)
    assert controller["doorbells"] == "shadow"
    assert (controller["queues"][0]["requests"], controller["queues"][0]["kicks"]) == (70, 70)


@pytest.mark.parametrize("stale", [0, 40])
def test_what_a_shadow_page_held_before_runs_no_command_again(daemon, stale):
    with Host(serve_nvme(daemon, create_bdev(daemon))) as host:
        host.enable()
        host.io = host.create_sq(1, host.create_cq(1))
        for fill in range(70):  # more than a lap, so that every entry holds an old write
            host.write(0, bytes([fill]) * 512)
        pages = (host.allocate(PAGE_BYTES), host.allocate(PAGE_BYTES))
        host.memory.write(pages[0], struct.pack("<4I", 0, 0, stale, stale))
        host.admin.check(DOORBELL_BUFFER, prp=pages)
        host.shadow = tuple(host.memory.view(page, PAGE_BYTES).cast("I") for page in pages)
        wait_until_parked(daemon)
        assert iostat(daemon)["num_write_ops"] == 70
        assert host.read(0, 512) == bytes([69]) * 512


def test_polling_and_pins_are_kept_with_the_listener(start_daemon):
    daemon = start_daemon(*TWO_REACTORS)
    path = serve_nvme(daemon, create_bdev(daemon))
    daemon.rpc("queue_set_polling", ctrlr=str(path), poll_us=60_000_000)
    daemon.rpc("queue_pin", ctrlr=str(path), queue=1, lcore=CORES[1])
    restart_from_saved(daemon)
    for _ in range(2):
        with Host(path) as host:
            host.start()
            for _ in range(10):
                host.read(0, 512)
                assert not daemon.rpc("framework_get_reactors")["reactors"][1]["in_interrupt"]
            [queue] = controllers(daemon)[0]["queues"]
            assert queue["pinned"]
            assert queue["kicks"] <= 1


def test_a_queue_moves_between_reactors_with_writes_under_way(start_daemon, mode):
    daemon = start_daemon(*TWO_REACTORS)
    path = serve_nvme(daemon, delay(daemon, create_bdev(daemon), 0, 2000), mode=mode)
    with Host(path) as host:
        host.start()
        interrupts, buffer = host.route_vector(1), host.allocate(PAGE_BYTES)
        for turn in range(12):
            data = bytes([turn + 1]) * 512
            host.memory.write(buffer, data)
            cids = [host.io.submit(WRITE, at, nsid=1, prp=(buffer, 0)) for at in range(40)]
            other = sum(CORES) - controllers(daemon)[0]["queues"][0]["lcore"]
            daemon.rpc("queue_move", ctrlr=str(path), queue=1, lcore=other)
            completions = [host.io.cq.wait() for _ in cids]
            assert sorted((each.cid, each.status) for each in completions) == [(c, 0) for c in cids]
            if turn % 2 and mode != "mapped":
                wait_until_parked(daemon)
            if is_signalled(interrupts):
                take_interrupt(interrupts)
            cid = host.io.submit(FLUSH, nsid=1)
            take_interrupt(interrupts)
            assert host.io.cq.wait().cid == cid
            assert host.read(0, 40 * 512) == data * 40
        assert controllers(daemon)[0]["queues"][0]["moves"] >= 12
    assert iostat(daemon)["num_write_ops"] == 12 * 40


def test_polled_queue_needs_no_doorbell(start_daemon):
    daemon = start_daemon("--poll-always")
    with Host(serve_nvme(daemon, create_bdev(daemon))) as host:
        host.start().io.check(FLUSH, nsid=1)
        assert host.status == READY  # a round trip, after the posted writes
        before = controllers(daemon)[0]["doorbell_writes"]
        for _ in range(200):
            host.io.check(FLUSH, nsid=1)
        assert host.status == READY
        assert controllers(daemon)[0]["doorbell_writes"] == before


def test_each_queue_interrupts_on_its_vector(any_host):
    host = any_host
    first, second = host.route_vector(1), host.route_vector(2)
    other = host.create_sq(2, host.create_cq(2))
    for _ in range(3):  # the later ones while the earlier entries are still unread
        other.submit(FLUSH, nsid=1)
        take_interrupt(second)
    assert not is_signalled(first)
    host.io.submit(FLUSH, nsid=1)
    take_interrupt(first)


def test_interrupt_waits_for_its_vector(daemon, host):
    host.io.submit(FLUSH, nsid=1)
    wait_until(lambda: controllers(daemon)[0]["queues"][0]["interrupts"])
    assert is_signalled(host.route_vector(1))


@pytest.mark.parametrize("by_eventfd", [False, True])
def test_intx_is_a_level(daemon, by_eventfd):
    with Host(serve_nvme(daemon, create_bdev(daemon))) as host:
        pin, unmasker = host.eventfd(), host.eventfd()
        host.client.set_irqs(INTX, DATA_EVENTFD | TRIGGER, 0, 1, pin)
        host.client.set_irqs(INTX, DATA_EVENTFD | UNMASK, 0, 1, unmasker)
        host.start()
        assert not host.shadow
        host.client.set_irqs(INTX, DATA_NONE | UNMASK, 0, 1)
        if is_signalled(pin):
            take_interrupt(pin)

        host.io.submit(FLUSH, nsid=1)
        take_interrupt(pin)
        assert host.status == READY
        assert not is_signalled(pin), "it masks itself"
        if by_eventfd:
            os.eventfd_write(unmasker, 1)
        else:
            host.client.set_irqs(INTX, DATA_NONE | UNMASK, 0, 1)
        take_interrupt(pin)

        host.client.write(BAR0, INTMS, 1)
        host.client.set_irqs(INTX, DATA_NONE | UNMASK, 0, 1)
        assert not is_signalled(pin)
        host.client.write(BAR0, INTMC, 1)
        take_interrupt(pin)

        host.io.cq.wait()
        host.client.set_irqs(INTX, DATA_NONE | UNMASK, 0, 1)
        assert not is_signalled(pin)


@pytest.mark.parametrize("queue", ["admin_sq", "admin_cq", "sq", "cq"])
def test_bad_doorbell_stops_that_controller_until_reset(daemon, any_host, queue):
    host = any_host
    with Host(add_listener(daemon, "other")) as other:
        other.start()
        sq = host.admin if queue.startswith("admin") else host.io
        ring = sq.cq if queue.endswith("cq") else sq
        ring.position = 1000 if ring is sq else (ring.position + 5) % ring.size
        ring.ring()
        if queue == "cq":
            host.io.submit(FLUSH, nsid=1)
        host.wait_for_status(READY | FATAL)
        assert [each["state"] for each in controllers(daemon)] == ["failed", "running"]
        wait_until(lambda: "the doorbell of" in daemon.log)
        other.write(0, b"x" * 512)
    host.disable()
    assert host.start().read(0, 512) == b"x" * 512


@pytest.mark.parametrize("cause", ["disable", "delete_sq", "disconnect"])
def test_nothing_is_let_go_while_a_request_is_out(daemon, cause):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon))
    name = f"EE_{BDEV}"
    with Host(serve_nvme(daemon, name)) as host:
        host.start()
        daemon.rpc("bdev_error_inject_error", name=name, io_type="write", error_type="pending")
        page = host.allocate(PAGE_BYTES)
        host.memory.write(page, b"w" * 512)
        host.io.submit(WRITE, nsid=1, prp=(page, 0))
        wait_until(lambda: controllers(daemon)[0]["queues"][0]["depth"])

        begin, has_ended = {
            "disable": (lambda: host.client.write(BAR0, CC, 0), lambda: host.status == 0),
            "delete_sq": (lambda: host.admin.submit(DELETE_SQ, 1), host.admin.cq.poll),
            "disconnect": (host.client.close, lambda: "memfd:guest" not in maps(daemon)),
        }[cause]
        begin()
        wait_until_parked(daemon)
        for _ in range(20):
            daemon.rpc("thread_get_stats")
        assert not has_ended()
        daemon.rpc("bdev_error_resume_pending", name=name)
        wait_until(has_ended)
        assert host.io.cq.wait(ring=False).status == 0
    with Host(daemon.dir / "disks/cntrl") as host:
        assert host.start().read(0, 512) == b"w" * 512


def maps(daemon):
    with open(f"/proc/{daemon.pid}/maps") as file:
        return file.read()


def test_device_errors_are_media_errors(daemon):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon))
    name = f"EE_{BDEV}"
    with Host(serve_nvme(daemon, name)) as host:
        page = host.start().allocate(PAGE_BYTES)
        daemon.rpc("bdev_error_inject_error", name=name, io_type="all", error_type="failure")
        assert host.io.run(READ, nsid=1, prp=(page, 0)).status == 0x281
        assert host.io.run(WRITE, nsid=1, prp=(page, 0)).status == 0x280
        assert struct.unpack_from("<Q", host.log(2), 160) == (2,)


def test_queue_waits_for_its_memory_to_return(daemon, host):
    region = host.memory.region_of(host.io.address)
    host.client.unmap(region.address, region.size)
    host.io.submit(FLUSH, nsid=1)
    assert not controllers(daemon)[0]["queues"][0]["running"]
    host.client.map(region)
    assert host.io.cq.wait().status == 0


def test_rate_limit_holds_requests_but_not_a_reset(daemon, host):
    daemon.rpc("bdev_set_qos_limit", name=BDEV, rw_mbytes_per_sec=1)
    prp, _ = host.scatter(MIB)
    for _ in range(60):
        host.io.submit(READ, 0, 0, 2047, nsid=1, prp=prp)
    wait_until(lambda: controllers(daemon)[0]["queues"][0]["requests"] == 60)
    assert controllers(daemon)[0]["queues"][0]["depth"]
    host.disable()
    assert iostat(daemon)["num_read_ops"] == 60
