"""QEMU gives up on a message after 5 s, so none may wait for a disk that holds a request."""

from contextlib import closing

import pytest

from harness.fabric import REMOTE, Wire, attach
from harness.memory import GIB, KIB, MIB, PAGE_BYTES, Region
from harness.nvme_host import (
    READ,
    READY,
    SET_FEATURES,
    WRITE,
    Host,
    controllers,
    serve_nvme,
)
from harness.nvme_tcp_host import serve_tcp
from harness.serving import BDEV, create_bdev, image_path
from harness.vfio_user import Command
from harness.wait import wait_until

NAME = f"EE_{BDEV}"
NOT_READY = 0x82
OLD, WRITTEN, REUSED = (letter * 512 for letter in (b"o", b"w", b"r"))


@pytest.fixture
def host(daemon, request):
    kind = getattr(request, "param", "uring")
    if kind == "raid1":
        legs = [create_bdev(daemon, "uring", name) for name in "ab"]
        daemon.rpc("bdev_raid_create", name=BDEV, raid_level=kind, base_bdevs=legs)
    else:
        create_bdev(daemon, kind)
    daemon.rpc("bdev_error_create", base_name=BDEV)
    with Host(serve_nvme(daemon, NAME)) as host:
        host.start().write(0, 2 * OLD)
        yield host


def depth(daemon):
    return sum(queue["depth"] for queue in controllers(daemon)[0]["queues"])


def guest_mappings(daemon):
    with open(f"/proc/{daemon.pid}/maps") as file:
        return sum("memfd:guest" in line for line in file)


def hold_read_and_write(daemon, host):
    """Returns their pages."""
    pages = host.allocate(PAGE_BYTES), host.allocate(PAGE_BYTES)
    host.memory.write(pages[1], WRITTEN)
    for kind in ("read", "write"):
        daemon.rpc("bdev_error_inject_error", name=NAME, io_type=kind, error_type="pending")
    host.io.submit(READ, 0, nsid=1, prp=(pages[0], 0))
    host.io.submit(WRITE, 1, nsid=1, prp=(pages[1], 0))
    wait_until(lambda: depth(daemon) == 2)
    return pages


def contents(host):
    return [host.memory.read(region.address, region.size) for region in host.memory.regions]


def test_other_memory_comes_and_goes_beside_held_requests(daemon, host):
    pages = hold_read_and_write(daemon, host)
    host.admin.submit(SET_FEATURES, 6, 0)  # which drains, with the subsystem locked
    with closing(Region(8 * GIB, MIB)) as other:
        host.client.map(other)
        host.client.unmap(other.address, other.size)
    daemon.rpc("bdev_error_resume_pending", name=NAME)
    assert [queue.cq.wait().status for queue in (host.io, host.io, host.admin)] == [0, 0, 0]
    assert (host.memory.read(pages[0], 512), host.read(1, 512)) == (OLD, WRITTEN)


@pytest.mark.slow
@pytest.mark.parametrize("host", ["malloc", "raid1"], indirect=True)
def test_memory_that_held_requests_use_is_given_back_and_left_alone(daemon, host):
    pages = hold_read_and_write(daemon, host)
    for region in host.memory.regions:
        host.client.unmap(region.address, region.size)
    assert host.status == READY
    for page in pages:
        host.memory.write(page, REUSED)
    before = contents(host)
    daemon.rpc("bdev_error_resume_pending", name=NAME)
    wait_until(lambda: not depth(daemon) and not guest_mappings(daemon))
    assert contents(host) == before

    for region in host.memory.regions:
        host.client.map(region)
    assert [host.io.cq.wait().status for _ in pages] == [NOT_READY, NOT_READY]
    assert host.read(0, 1024) == 2 * OLD
    assert "bdev b: cannot read" not in daemon.log, "a mirror has blamed its first leg"


@pytest.mark.slow
def test_reset_is_answered_and_its_requests_never_reach_the_next_boot(daemon, host):
    pages, mappings = hold_read_and_write(daemon, host), guest_mappings(daemon)
    host.client.call(Command.RESET)
    assert host.status == READY, "a driver can tell that the disk is not quiet yet"
    for page in pages:
        host.memory.write(page, REUSED)
    before = contents(host)
    daemon.rpc("bdev_error_resume_pending", name=NAME)
    host.wait_for_status(0)
    wait_until(lambda: guest_mappings(daemon) == mappings)
    assert contents(host) == before
    host.shadow = None
    assert host.start().read(0, 1024) == 2 * OLD


@pytest.mark.slow
def test_a_write_that_has_begun_goes_on_with_its_own_data(daemon, start_daemon):
    """It is too large for a capsule, so its data is read only when the target asks for it."""
    target, size = start_daemon(), 64 * KIB
    with Wire(serve_tcp(target, create_bdev(target, "uring"))) as wire:
        daemon.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=600_000)
        attach(daemon, wire.address)
        with Host(serve_nvme(daemon, REMOTE)) as host:
            host.start().write(0, b"o" * size)
            prp, pieces = host.scatter(size)
            for address, length in pieces:
                host.memory.write(address, b"w" * length)
            wire.freeze()
            host.io.submit(WRITE, 0, 0, size // 512 - 1, nsid=1, prp=prp)
            wait_until(lambda: depth(daemon) == 1 and b"\x01\x40" in wire.held, "the command")
            for region in host.memory.regions:
                host.client.unmap(region.address, region.size)
            for address, length in pieces:
                host.memory.write(address, b"r" * length)
            wire.mend()
            wait_until(lambda: not depth(daemon), "the write to end")
            assert set(image_path(target).read_bytes()[:size]) == set(b"w")
        daemon.stop()
