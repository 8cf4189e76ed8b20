"""A vfio-user client and its NVMe controller pass to a successor, and the client cannot tell."""

import os
import random
import select
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.host import unread_bytes
from harness.memory import PAGE_BYTES
from harness.nvme_host import (
    ASYNC_EVENT,
    CC,
    FATAL,
    FLUSH,
    GET_FEATURES,
    INTMS,
    MODES,
    READ,
    READY,
    SET_FEATURES,
    WRITE,
    Host,
    add_listener,
    add_namespace,
    controllers,
    serve_nvme,
)
from harness.serving import BDEV, create_bdev, iostat
from harness.take_over import STEPS, fail_at, take_over_through_relay
from harness.vfio_user import (
    ACCESS,
    BAR0,
    CONFIG,
    DATA_EVENTFD,
    HEADER,
    INTX,
    MSIX_BAR,
    TRIGGER,
    UNMASK,
    Command,
)
from harness.wait import TIMEOUT_S, wait_until

BATCH = 24
FAULTY = f"EE_{BDEV}"
NAMESPACE_EVENTS, NAMESPACES_CHANGED = 1 << 8, 0x040002


@pytest.fixture
def host(daemon):
    with Host(serve_nvme(daemon, create_bdev(daemon, "uring"))) as host:
        yield host.start()


def take_interrupt(fd):
    assert select.select([fd], [], [], TIMEOUT_S)[0], "no interrupt came"
    os.eventfd_read(fd)


def run_batch(sq, interrupt, opcode, pages):
    """It looks at the queue only after an interrupt, so a lost one fails the test."""
    first = sq.number * BATCH
    cids = {
        sq.submit(opcode, first + index, nsid=1, prp=(page, 0)) for index, page in enumerate(pages)
    }
    while cids:
        take_interrupt(interrupt)
        while completion := sq.cq.poll():
            assert not completion.status
            cids.remove(completion.cid)


@contextmanager
def verifying(host):
    """Yields a function that waits for a further round."""
    queues = [host.io, host.create_sq(2, host.create_cq(2, size=50), size=37)]
    interrupts = [host.route_vector(sq.number) for sq in queues]
    pages = [host.allocate(PAGE_BYTES) for _ in range(BATCH)]
    stop, rounds = threading.Event(), []

    def verify():
        chance = random.Random(1)
        while not stop.is_set():
            for sq, interrupt in zip(queues, interrupts, strict=True):
                blocks = [chance.randbytes(512) for _ in pages]
                for page, block in zip(pages, blocks, strict=True):
                    host.memory.write(page, block)
                run_batch(sq, interrupt, WRITE, pages)
                for page in pages:
                    host.memory.write(page, bytes(512))
                run_batch(sq, interrupt, READ, pages)
                assert [host.memory.read(page, 512) for page in pages] == blocks
            rounds.append(True)

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(verify)

        def goes_on():
            before = len(rounds)
            wait_until(lambda: len(rounds) > before + 1 or (job.done() and job.result()))

        try:
            yield goes_on
        finally:
            stop.set()
        job.result()


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_verified_load_goes_on_through_take_overs_that_fail_and_succeed(daemon, mode):
    with Host(serve_nvme(daemon, create_bdev(daemon, "uring"), mode=mode)) as host:
        with verifying(host.start()) as goes_on:
            for step in STEPS:
                fail_at(daemon, step)
                goes_on()
                daemon.take_over()
                goes_on()
        [controller] = controllers(daemon)
        assert (controller["doorbells"], host.status) == (mode, READY)
        host.disable()
        host.start().io.check(FLUSH, nsid=1)


def visible_state(daemon, host):
    def region(index, size):
        return host.client.call(Command.REGION_READ, ACCESS.pack(0, index, size))

    features = [(1, 0), (4, 0), (4, 1 << 20), (5, 0), (6, 0), (8, 0), (9, 3), (9, 4), (11, 0)]
    [stats] = daemon.rpc("nvmf_get_stats")["poll_groups"]
    return (
        [region(BAR0, 64), region(CONFIG, 256), region(MSIX_BAR, 4096)],
        [host.admin.check(GET_FEATURES, *feature) for feature in features],
        host.identify(1),
        {key: value for key, value in stats.items() if "qpairs" in key},
    )


def test_registers_features_ids_and_events_pass(daemon):
    first = serve_nvme(daemon, create_bdev(daemon, "uring"))
    with Host(first) as earlier:
        earlier.start()
        host = Host(add_listener(daemon, "second"), shadows_admin=True)
    with host:
        host.start()
        wait_until(lambda: [each["cntlid"] for each in controllers(daemon)] == [2])
        host.client.write(CONFIG, 0x04, 0x0006, 2)
        host.client.write(CONFIG, 0x10, 0xFE000000)
        host.client.write(MSIX_BAR, 16, 0xFEE01004)
        host.client.write(BAR0, INTMS, 6)
        for feature in [(1, 3), (4, 350), (5, 9), (6, 0), (8, 5), (9, 1 << 16 | 3)]:
            host.admin.check(SET_FEATURES, *feature)
        host.admin.check(SET_FEATURES, 11, NAMESPACE_EVENTS)
        requests = {host.admin.submit(ASYNC_EVENT) for _ in range(2)}
        add_namespace(daemon, create_bdev(daemon, "uring", "two"))
        requests.remove(host.admin.cq.wait().cid)
        host.io.check(FLUSH, nsid=1)  # whose interrupt has no vector yet
        before = visible_state(daemon, host)

        daemon.take_over()
        assert visible_state(daemon, host) == before
        take_interrupt(host.route_vector(1))
        host.write(0, b"x" * 512)
        assert iostat(daemon)["num_fua_ops"] == 1, "the write cache is still off"
        add_namespace(daemon, create_bdev(daemon, "uring", "three"))
        assert struct.unpack_from("<3I", host.log(4)) == (2, 3, 0), "it was masked until now"
        add_namespace(daemon, create_bdev(daemon, "uring", "four"))
        event = host.admin.cq.wait()
        assert ({event.cid}, event.result) == (requests, NAMESPACES_CHANGED)
        with Host(first) as newcomer:
            newcomer.start()
            assert sorted(each["cntlid"] for each in controllers(daemon)) == [1, 2]


def test_requests_flow_until_the_last_step_and_other_messages_wait_for_the_successor(daemon, host):
    def meddle(message, successor):
        if message.word == "connections":
            host.write(0, b"c" * 512)
            host.client.write(BAR0, CC, 0)

    assert take_over_through_relay(daemon, meddle) is None
    host.wait_for_status(0)
    host.shadow = None
    assert host.start().read(0, 512) == b"c" * 512


def test_a_client_that_stops_amid_a_message_stays_with_the_old_daemon(daemon, host):
    payload = ACCESS.pack(CC, BAR0, 4)
    whole = HEADER.pack(0, Command.REGION_READ, HEADER.size + len(payload), 0, 0) + payload
    host.client.socket.sendall(whole[:5])
    wait_until(lambda: not unread_bytes(host.client.socket), "the daemon to read it")
    assert take_over_through_relay(daemon, lambda *_: True, pause_ms=100, patience_ms=500)
    host.client.socket.sendall(whole[5:])
    assert host.client.reply()[ACCESS.size] & 1


def test_what_is_stopped_stays_so(daemon, host):
    """A controller that has failed, one that is not enabled, and a queue without its memory."""
    with Host(add_listener(daemon, "failed")) as failed, Host(add_listener(daemon, "new")) as new:
        failed.start().ring(0, 1000)
        failed.wait_for_status(READY | FATAL)
        region = host.memory.region_of(host.io.address)
        host.client.unmap(region.address, region.size)
        host.io.submit(FLUSH, nsid=1)

        daemon.take_over()
        assert (failed.status, new.status) == (READY | FATAL, 0)
        assert not host.io.cq.poll()
        host.client.map(region)
        assert not host.io.cq.wait().status
        new.start().io.check(FLUSH, nsid=1)


@pytest.fixture
def held(daemon):
    """A host whose flush the disk holds."""
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, "uring"))
    with Host(serve_nvme(daemon, FAULTY)) as host:
        host.start()
        daemon.rpc("bdev_error_inject_error", name=FAULTY, io_type="flush", error_type="pending")
        host.io.submit(FLUSH, nsid=1)
        wait_until(lambda: controllers(daemon)[0]["queues"][0]["depth"])
        yield host


def test_a_completion_that_waits_for_its_ring_passes(daemon, held):
    region = held.memory.region_of(held.io.cq.address)
    held.client.unmap(region.address, region.size)
    daemon.rpc("bdev_error_resume_pending", name=FAULTY)

    daemon.take_over()
    assert not held.io.cq.poll()
    held.client.map(region)
    assert not held.io.cq.wait().status
    for _ in range(70):
        held.io.check(FLUSH, nsid=1)


def test_a_reset_that_a_disk_holds_up_is_not_cut_short(daemon, held):
    held.client.write(BAR0, CC, 0)
    assert held.status == READY
    assert take_over_through_relay(daemon, lambda *_: True, pause_ms=100, patience_ms=500)
    assert held.status == READY
    daemon.rpc("bdev_error_resume_pending", name=FAULTY)
    daemon.take_over()
    held.disable()
    held.start().io.check(FLUSH, nsid=1)


def test_intx_keeps_its_level_and_an_unmasking_amid_the_take_over(daemon):
    with Host(serve_nvme(daemon, create_bdev(daemon, "uring"))) as host:
        host.start()
        pin, unmasker = host.eventfd(), host.eventfd()
        host.client.set_irqs(INTX, DATA_EVENTFD | TRIGGER, 0, 1, pin)
        host.client.set_irqs(INTX, DATA_EVENTFD | UNMASK, 0, 1, unmasker)
        host.io.submit(FLUSH, nsid=1)
        take_interrupt(pin)

        def meddle(message, successor):
            if message.word == "requests":
                os.eventfd_write(unmasker, 1)
                take_interrupt(pin)

        assert take_over_through_relay(daemon, meddle) is None
        take_interrupt(pin)
        os.eventfd_write(unmasker, 1)
        take_interrupt(pin)
