"""Bdevs on NVMe/TCP whose paths, or whose target, fail."""

import itertools
import struct
import time
from contextlib import ExitStack, nullcontext

import pytest

from harness import raid
from harness.blk import attach_blk
from harness.disk import DiskError
from harness.fabric import (
    FOR_EVER,
    NAME,
    REMOTE,
    Wire,
    attach,
    await_paths,
    bdev_names,
    io_paths,
    path_states,
)
from harness.load import Load
from harness.memory import KIB
from harness.nvme_host import NQN
from harness.nvme_tcp_host import RESPONSE, listen, serve_tcp
from harness.serving import create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, TWO_REACTORS, requests_in_flight
from harness.wait import wait_until

KEEP_ALIVE_S = 1
COMMAND_BYTES = 72
INTERNAL_ERROR, NOT_READY, WRITE_FAULT, DO_NOT_RETRY = 0x6, 0x82, 0x280, 0x4000
OLD, NEW = b"o" * 512, b"n" * 512


@pytest.fixture
def target(start_daemon):
    return start_daemon(*STATE_FILE)


@pytest.fixture
def host(target, start_daemon):
    """Name it after `wires`, so that it stops while they still carry."""
    daemon = start_daemon(*STATE_FILE, *TWO_REACTORS)
    yield daemon
    daemon.stop()


@pytest.fixture
def wires(target):
    addresses = [serve_tcp(target, create_bdev(target, "uring")), listen(target)]
    with ExitStack() as stack:
        yield [stack.enter_context(Wire(address)) for address in addresses]


def attach_all(host, wires, is_brisk=False, **params):
    """Returns the socket of a controller on the bdev."""
    if is_brisk:
        host.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=1000 * KEEP_ALIVE_S)
    for wire in wires:
        assert attach(host, wire.address, **params) == [REMOTE]
    return serve_blk(host, REMOTE)


def strand_a_write(disk, wire):
    wire.freeze()
    request = disk.submit_write(0, OLD)
    wait_until(lambda: OLD in wire.held, "the write to be on the wire")
    return request


@pytest.mark.slow
def test_one_path_is_cut_and_the_other_frozen_under_verified_writes(wires, host):
    socket = attach_all(host, wires, is_brisk=True, **FOR_EVER)
    host.rpc("bdev_nvme_set_multipath_policy", name=REMOTE, policy="active_active")
    with attach_blk(socket, queue_count=2) as disk, Load(disk) as load:
        for victim, harm in (wires[0], Wire.cut), (wires[1], Wire.freeze):
            (other,) = set(wires) - {victim}
            load.wait_for_progress()
            before = other.opened, other.closed
            harm(victim)
            await_paths(host, "connected", [wire is other for wire in wires])
            load.wait_for_progress()
            victim.mend()
            await_paths(host, "current", [True, True])
            assert (other.opened, other.closed) == before
        disk.flush()
    assert " error: " not in host.log


@pytest.mark.slow
def test_an_old_copy_of_a_write_cannot_overtake_a_later_write(target, wires, host):
    with attach_blk(attach_all(host, wires, is_brisk=True)) as disk:
        stranded = strand_a_write(disk, wires[0])
        cut_at = time.monotonic()
        wires[0].cut()
        disk.result(stranded)
        later = disk.submit_write(0, NEW)
        disk.write(512, NEW)
        wires[0].mend()
        disk.result(later)
        assert time.monotonic() - cut_at >= 2 * KEEP_ALIVE_S
        assert image_path(target).read_bytes()[:1024] == 2 * NEW


@pytest.mark.slow
def test_nor_can_one_that_a_killed_daemon_has_left(target, wires, host):
    socket = attach_all(host, wires, is_brisk=True)
    with attach_blk(socket) as disk:
        strand_a_write(disk, wires[0])
        host.kill()
    killed_at = time.monotonic()
    host.start()
    wait_until(socket.exists, "the disk, by the path that is not frozen")
    with attach_blk(socket) as disk:
        later = disk.submit_write(0, NEW)
        assert disk.read(512, 512) == bytes(512)
        wires[0].mend()
        disk.result(later)
        assert time.monotonic() - killed_at >= 2 * KEEP_ALIVE_S
        assert image_path(target).read_bytes()[:512] == NEW
    host.restart()
    assert host.log.count("may still have writes from before") == 1


def restart_with(target, first_block):
    target.kill()
    with image_path(target).open("r+b") as image:
        image.write(first_block)
    target.start()


@pytest.mark.parametrize("is_lost", [False, True])
def test_requests_wait_for_a_target_that_restarts_and_its_cache_is_checked(
    target, wires, host, is_lost
):
    found = bytes(512) if is_lost else OLD
    with attach_blk(attach_all(host, wires, **FOR_EVER)) as disk:
        disk.write(0, OLD)
        for wire in wires:
            wire.cut()
        await_paths(host, "connected", [False, False])
        read = disk.submit_read(0, 512)
        restart_with(target, found)
        for wire in wires:
            wire.mend()
        host.rpc("bdev_nvme_reset_controller", name=NAME)
        assert disk.result(read) == found
        with pytest.raises(DiskError) if is_lost else nullcontext():
            disk.flush()
        disk.flush()
    assert ("may have lost 1 unflushed write" in host.log) == is_lost


@pytest.mark.slow
def test_a_path_that_has_died_unnoticed_hides_no_restart(target, wires, host):
    with attach_blk(attach_all(host, wires, is_brisk=True, **FOR_EVER)) as disk:
        disk.write(0, OLD)
        cntlid = io_paths(host, "cntlid")[0]
        wires[1].freeze()
        restart_with(target, bytes(512))
        host.rpc("bdev_nvme_reset_controller", name=NAME, cntlid=cntlid)
        with pytest.raises(DiskError):
            disk.flush()
        wires[1].mend()


def test_a_reset_or_a_detached_path_loses_nothing(wires, host):
    socket = attach_all(host, wires)
    with attach_blk(socket, queue_count=2) as disk, Load(disk) as load:
        load.wait_for_progress(20)
        host.rpc("bdev_nvme_detach_controller", name=NAME, **wires[0].address)
        load.wait_for_progress(20)
        host.rpc("bdev_nvme_reset_controller", name=NAME)
        load.wait_for_progress(20)
        disk.flush()
    host.restart()
    assert io_paths(host, "transport") == [wires[1].address]
    assert " error: " not in host.log


def test_without_timeouts_requests_fail_at_once_and_the_bdev_stays(wires, host):
    with attach_blk(attach_all(host, wires[:1])) as disk:
        wires[0].cut()
        with pytest.raises(DiskError):
            disk.read(0, 512)
        assert path_states(host) == ["failed"]
        wires[0].mend()
        host.rpc("bdev_nvme_reset_controller", name=NAME)
        assert disk.read(0, 512) == bytes(512)


@pytest.mark.slow
def test_requests_fail_after_one_timeout_and_the_bdev_goes_after_the_other(wires, host):
    timeouts = {"fast_io_fail_timeout_sec": 1, "ctrlr_loss_timeout_sec": 2}
    with attach_blk(attach_all(host, wires[:1], reconnect_delay_sec=1, **timeouts)) as disk:
        cut_at = time.monotonic()
        wires[0].cut()
        with pytest.raises(DiskError):
            disk.read(0, 512)
        assert time.monotonic() - cut_at >= 1
        wait_until(lambda: not bdev_names(host), "the bdev to go")
        assert time.monotonic() - cut_at >= 2
        wires[0].mend()
        wait_until(lambda: bdev_names(host), "the state file's call to succeed")


def test_a_late_command_ends_its_path_and_goes_by_the_other(wires, host):
    host.rpc("bdev_nvme_set_options", timeout_us=200_000, timeout_admin_us=60_000_000)
    with attach_blk(attach_all(host, wires)) as disk:
        wires[0].freeze()
        assert disk.read(0, 512) == bytes(512)
        wires[0].mend()
    assert "a command has not completed within 400 ms" in host.log


def test_a_detach_fails_the_requests_that_wait_for_a_frozen_target(wires, host):
    with attach_blk(attach_all(host, wires[:1], **FOR_EVER)) as disk:
        wires[0].cut()
        await_paths(host, "connected", [False])
        wires[0].mend()
        wires[0].freeze()
        request = disk.submit_read(0, 512)
        host.rpc("bdev_nvme_detach_controller", name=NAME)
        with pytest.raises(DiskError):
            disk.result(request)


def test_a_stop_does_not_wait_to_flush_what_is_lost(wires, host):
    with attach_blk(attach_all(host, wires[:1], **FOR_EVER)) as disk:
        disk.write(0, OLD)
        wires[0].freeze()
    wait_until(lambda: len(wires[0].held) >= COMMAND_BYTES, "the last flush")
    wires[0].cut()
    wait_until(lambda: "may have lost 1 unflushed write" in host.log, "word of the loss")


def test_another_disk_in_the_same_place_gets_no_request(target, wires, host):
    with attach_blk(attach_all(host, wires[:1], **FOR_EVER)) as disk:
        wires[0].cut()
        await_paths(host, "connected", [False])
        request = disk.submit_write(0, NEW)
        target.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
        namespace = {"bdev_name": create_bdev(target, name="other"), "nsid": 1}
        target.rpc("nvmf_subsystem_add_ns", nqn=NQN, namespace=namespace)
        wires[0].mend()
        host.rpc("bdev_nvme_reset_controller", name=NAME)
        with pytest.raises(DiskError):
            disk.result(request)
        wait_until(lambda: "has been replaced" in host.log and bdev_names(host), "the new bdev")
        assert host.rpc("vhost_get_controllers")[0]["state"] == "disk_missing"
        assert iostat(target, "other")["num_write_ops"] == 0


def test_requests_follow_ana_states_and_the_preferred_path(target, host):
    addresses = [serve_tcp(target, create_bdev(target), ana_reporting=True), listen(target)]

    def set_states(*states):
        for address, state in zip(addresses, states, strict=True):
            params = {"nqn": NQN, "listen_address": address, "ana_state": state}
            target.rpc("nvmf_subsystem_listener_set_ana_state", **params)

    with Wire(addresses[0]) as first, Wire(addresses[1]) as second:
        socket = attach_all(host, [first, second])
        carried = []
        first.alter = lambda data: carried.append((0, len(data))) or data
        second.alter = lambda data: carried.append((1, len(data))) or data

        def carrier(disk):
            carried.clear()
            disk.read(0, 64 * KIB)
            return max((0, 1), key=lambda wire: sum(size for by, size in carried if by == wire))

        with attach_blk(socket) as disk:
            assert carrier(disk) == 0
            cntlid = io_paths(host, "cntlid")[1]
            host.rpc("bdev_nvme_set_preferred_path", name=REMOTE, cntlid=cntlid)
            assert carrier(disk) == 1
            set_states("optimized", "non_optimized")
            await_paths(host, "current", [False, True])
            assert carrier(disk) == 0
            with Load(disk) as load:
                load.wait_for_progress(20)
                set_states("inaccessible", "inaccessible")
                await_paths(host, "accessible", [False, False])
                set_states("inaccessible", "non_optimized")
                load.wait_for_progress(50)
            assert carrier(disk) == 1
        assert first.closed == second.closed == 0


@pytest.mark.parametrize("loss", ["local disk", "remote disk", "remote daemon"])
def test_a_mirror_with_a_remote_leg_survives(target, host, loss):
    far = raid.open_leg(target, "far", faulty=True)
    attach(host, serve_tcp(target, far))
    raid.create_array(host, [raid.open_leg(host, "near", faulty=True), REMOTE], superblock=True)
    raid.await_health(host, "ok")
    with raid.guest(host) as disk:
        with Load(disk) as load:
            load.wait_for_progress(50)
            if loss == "remote daemon":
                target.kill()
            else:
                raid.inject(*((host, "EE_near") if loss == "local disk" else (target, far)), "all")
            raid.await_health(host, "degraded")
            load.wait_for_progress(50)
        disk.flush()
    survivor = raid.leg_data(*((target, "far") if loss == "local disk" else (host, "near")))
    assert survivor[: load.size] == load.model
    if loss == "remote disk":
        raid.inject(target, far, "clear")


def refuse_a_flush_once(wire, status):
    """The next answer is the flush's. A target may say only once that it has dropped writes."""

    def alter(data):
        if data[0] != RESPONSE or next(answers):
            return data
        return data[:22] + struct.pack("<H", status << 1) + data[24:]

    answers = itertools.count()
    wire.alter = alter


@pytest.mark.parametrize("status", [INTERNAL_ERROR, WRITE_FAULT | DO_NOT_RETRY], ids=hex)
def test_a_flush_that_the_target_fails_once_fails_for_every_guest(wires, host, status):
    attach(host, wires[0].address)
    halves = host.rpc("bdev_split_create", base_bdev=REMOTE, split_count=2)
    sockets = [serve_blk(host, half, half) for half in halves]
    with attach_blk(sockets[0]) as first, attach_blk(sockets[1]) as second:
        for disk in first, second:
            disk.write(0, OLD)
        refuse_a_flush_once(wires[0], status)
        for disk in first, second:
            with pytest.raises(DiskError):
                disk.flush()
            disk.flush()


def test_so_does_one_that_it_fails_as_a_path_leaves(wires, host):
    with attach_blk(attach_all(host, wires)) as disk:
        disk.write(0, OLD)
        refuse_a_flush_once(wires[0], INTERNAL_ERROR)
        host.rpc("bdev_nvme_detach_controller", name=NAME, **wires[0].address)
        with pytest.raises(DiskError):
            disk.flush()
        disk.flush()


@pytest.mark.parametrize("status", [INTERNAL_ERROR, NOT_READY], ids=hex)
def test_a_flush_is_sent_again_only_if_it_was_not_carried_out(wires, host, status):
    """With no writes of ours, the failure may be about those of an earlier daemon."""
    with attach_blk(attach_all(host, wires[:1])) as disk:
        refuse_a_flush_once(wires[0], status)
        with pytest.raises(DiskError) if status == INTERNAL_ERROR else nullcontext():
            disk.flush()
        disk.flush()


def serve_on(host, stack):
    if stack == "volume":
        host.rpc("bdev_lvol_create_lvstore", bdev_name=REMOTE, lvs_name="s", cluster_sz=64 * KIB)
        return serve_blk(
            host, host.rpc("bdev_lvol_create", lvs_name="s", lvol_name="v", size_in_mib=1)
        )
    if stack == "mirror":
        raid.create_array(host, [raid.open_leg(host, "near"), REMOTE], superblock=True)
        raid.await_health(host, "ok")
        return serve_blk(host, raid.ARRAY)
    return serve_blk(host, REMOTE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "has_guest"), [("bare", True), ("volume", False), ("volume", True), ("mirror", True)]
)
def test_a_stop_does_not_wait_for_a_dead_target(target, wires, host, stack, has_guest):
    attach(host, wires[0].address, **FOR_EVER)
    socket = serve_on(host, stack)
    with ExitStack() as guests:
        disk = guests.enter_context(attach_blk(socket))
        disk.write(0, OLD)
        disk.flush()
        if not has_guest:
            guests.close()
        target.kill()
        await_paths(host, "connected", [False])
        host.stop()
    assert "still stopping" not in host.log
    target.start()
    host.start()
    wait_until(lambda: REMOTE in bdev_names(host) and socket.exists(), "the disk")
    wait_until(lambda: host.rpc("vhost_get_controllers")[0]["state"] != "disk_missing", "its disk")
    with attach_blk(socket) as disk:
        assert disk.read(0, 512) == OLD


@pytest.mark.slow
def test_nor_does_it_fail_a_guest_s_request(target, wires, start_daemon):
    host = start_daemon("--stop-timeout", "1")
    with attach_blk(attach_all(host, wires[:1], **FOR_EVER)) as disk:
        target.kill()
        await_paths(host, "connected", [False])
        disk.submit_write(0, OLD)
        wait_until(lambda: requests_in_flight(host), "the request")
        host.process.terminate()
        assert host.wait() == 1
    assert f"bdev {REMOTE} has not finished 1 request" in host.log


def test_nothing_for_a_namespace_reaches_the_one_that_replaces_it(target, wires, host):
    """The write is on its way during the change, and the connection stays."""
    with attach_blk(attach_all(host, wires[:1])) as disk:
        stranded = strand_a_write(disk, wires[0])
        target.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
        namespace = {"bdev_name": create_bdev(target, name="other"), "nsid": 1}
        target.rpc("nvmf_subsystem_add_ns", nqn=NQN, namespace=namespace)
        wires[0].mend()
        with pytest.raises(DiskError):
            disk.result(stranded)
        uuid = target.rpc("bdev_get_bdevs", name="other")[0]["uuid"]
        wait_until(
            lambda: [b["uuid"] for b in host.rpc("bdev_get_bdevs")] == [uuid], "the new bdev"
        )
    assert iostat(target, "other")["num_write_ops"] == 0
    assert wires[0].closed == 0
