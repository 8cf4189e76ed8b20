"""A store that fills up: its warnings, writes that wait for space, and growing it."""

import os
from contextlib import contextmanager

import pytest

from harness import lvol
from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.layout import Layout
from harness.lvol import contents, create_volume, fill_folder, open_pool, snapshot, store_info
from harness.memory import GIB, KIB, MIB, Region
from harness.nvme_host import WRITE, Host, serve_nvme
from harness.scsi import Function, attach_scsi, block_cdb, outcome_of, serve_scsi
from harness.serving import BDEV, create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, TWO_REACTORS, attach, delay, serve
from harness.vhost_user import ProtocolFeature
from harness.wait import wait_until

CLUSTER = 64 * KIB
BASE_BYTES = 8 * MIB
OWNED = 4  # the clusters at the start of volume v that it has when the store is full
SCSI_BUSY, NVME_NOT_READY = 0x08, 0x82
# So that only a test ends a wait, however slow the machine is.
FOR_EVER_S = 3600


def block(number, size=4 * KIB):
    return number.to_bytes(4) * (size // 4)


def set_timeout(daemon, seconds):
    daemon.rpc("bdev_lvol_set_space_timeout", lvs_name="lvs", timeout_sec=seconds)


def make_store(daemon, base=None, **options):
    base = base or create_bdev(daemon, "uring", size=BASE_BYTES)
    options = {"bdev_name": base, "lvs_name": "lvs", "cluster_sz": CLUSTER, **options}
    daemon.rpc("bdev_lvol_create_lvstore", **options)


def grow(daemon, size=4 * BASE_BYTES):
    os.truncate(image_path(daemon), size)
    assert daemon.rpc("bdev_lvol_grow_lvstore", lvs_name="lvs", must_grow=True) is True


def take_the_rest(daemon, name="hog"):
    """With a thin volume, since a thick one has whole MiB."""
    create_volume(daemon, name, 64)
    lvol.write(daemon, name, 0, b"h" * (store_info(daemon)["free_clusters"] * CLUSTER))
    assert store_info(daemon)["space_state"] == "full"


def await_state(daemon, state):
    wait_until(lambda: store_info(daemon)["space_state"] == state, f"a store that is {state}")


@pytest.fixture
def full(start_daemon):
    daemon = start_daemon(*TWO_REACTORS, *STATE_FILE)
    make_store(daemon)
    set_timeout(daemon, FOR_EVER_S)
    create_volume(daemon, "v", 16)
    lvol.write(daemon, "v", 0, b"o" * (OWNED * CLUSTER))
    take_the_rest(daemon)
    return daemon


@contextmanager
def waiting(daemon, disk, count=8, **options):
    """Writes that need space. By the end they have succeeded, and their data is there."""
    places = [(OWNED + 2 * n + 1) * CLUSTER - 2 * KIB for n in range(count)]  # in two clusters
    writes = []
    for n, place in enumerate(places):
        writes.append(disk.submit_write(place, block(n + 1), **options))
        assert disk.read(0, 512) == b"o" * 512  # so that the ring is used out of order
    await_state(daemon, "waiting")
    yield writes
    for write in writes:
        disk.result(write)
    assert [disk.read(place, 4 * KIB) for place in places] == [block(n + 1) for n in range(count)]


def are_waiting(disk, writes):
    disk.flush()
    return not any(write.done for write in writes)


# Warnings.


def test_each_warning_comes_once_until_the_store_is_well_below_it(daemon):
    make_store(daemon, create_bdev(daemon, "null", size=104 * MIB), cluster_sz=MIB)
    assert store_info(daemon)["total_data_clusters"] == 101
    create_volume(daemon, "v", 1, thin=False)
    steps = [(80, 0), (81, 80), (77, 80), (90, 80), (96, 95), (92, 95), (101, 95), (90, 80)]
    for size, warning in [*steps, (75, 0), (81, 80)]:
        daemon.rpc("bdev_lvol_resize", name="lvs/v", size_in_mib=size)
        set_timeout(daemon, 0)  # gives the store a turn
        assert store_info(daemon)["fill_warning"] == warning, size
    told = [line.split("lvs is ")[1][:8] for line in daemon.log.splitlines() if "% full" in line]
    assert told == ["over 80%", "over 95%", "less tha", "less tha", "over 80%"]


def test_writes_bring_the_warnings_and_a_start_repeats_the_last(full):
    assert [full.log.count(f"over {percent}% full") for percent in (80, 95)] == [1, 1]
    full.restart()
    wait_until(lambda: store_info(full)["fill_warning"] == 95, "the warning")
    assert [full.log.count(f"over {percent}% full") for percent in (80, 95)] == [1, 2]


# The setting.


def test_a_store_keeps_its_own_timeout_and_otherwise_follows_the_flag(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    make_store(daemon)
    for setting, plain, protected in [(None, 0, 60), (7, 7, 7), (0, 0, 0), (-1, 0, 60)]:
        if setting is not None:
            set_timeout(daemon, setting)
        for flags, expected in [((), plain), (["--protect"], protected)]:
            daemon.kill()
            daemon.restart(*STATE_FILE, *flags)
            assert store_info(daemon)["space_wait_timeout_sec"] == expected


# What goes on meanwhile, and what ends the wait.


@pytest.mark.parametrize("protocol", ["blk", "scsi"])
def test_all_else_passes_writes_that_wait_until_the_store_grows(full, protocol):
    """More of them than a bdev has pieces, which a read across two clusters needs too."""
    options = {"queue_size": 512}
    with attach(protocol, serve(full, protocol, "lvs/v"), **options) as disk:
        with waiting(full, disk, 80) as writes:
            disk.write(CLUSTER - 512, b"n" * 1024)
            assert disk.read(CLUSTER - 1024, 1024) == b"o" * 512 + b"n" * 512
            full.rpc("bdev_lvol_rename", old_name="lvs/v", new_name="w")
            snapshot(full, "w", "s")
            full.rpc("bdev_lvol_delete", name="lvs/s")
            wait_until(lambda: store_info(full)["space_wait_us"], "a second attempt")
            assert are_waiting(disk, writes)
            grow(full)
        await_state(full, "ok")
    assert not iostat(full, "lvs/w").get("io_error")
    assert "writes that need space wait" in full.log
    assert "failed" not in full.log


def test_deleting_a_volume_makes_room(full):
    with attach_blk(serve_blk(full, "lvs/v")) as disk, waiting(full, disk):
        full.rpc("bdev_lvol_delete", name="lvs/hog")


def test_deleting_a_snapshot_makes_room(full):
    snapshot(full, "hog", "s")
    with lvol.attached(full, "hog") as hog:
        hog.discard(0, 64 * MIB)
    with attach_blk(serve_blk(full, "lvs/v")) as disk, waiting(full, disk):
        full.rpc("bdev_lvol_delete", name="lvs/s")


def test_the_guests_own_unmap_makes_room(full):
    with attach_blk(serve_blk(full, "lvs/v")) as disk, waiting(full, disk, 1):
        disk.discard(CLUSTER, 2 * CLUSTER)


def test_a_guest_on_filters_waits_too(full):
    full.rpc("bdev_error_create", base_name="lvs/v")
    (top,) = [each["name"] for each in full.rpc("bdev_get_bdevs") if each["name"].startswith("EE_")]
    with attach_blk(serve_blk(full, delay(full, top, 0, 0))) as disk, waiting(full, disk):
        grow(full)


@pytest.mark.parametrize("level", ["raid0", "raid1"])
def test_a_guest_on_an_array_waits_for_the_legs_that_it_cannot_do_without(daemon, level):
    make_store(daemon)
    set_timeout(daemon, FOR_EVER_S)
    legs = [create_volume(daemon, name, 16) for name in "ab"]
    stripes = {"strip_size_kb": 64} if level == "raid0" else {}
    daemon.rpc("bdev_raid_create", name="array", raid_level=level, base_bdevs=legs, **stripes)
    with attach_blk(serve_blk(daemon, "array")) as disk:
        disk.write(0, b"o" * (OWNED * CLUSTER))
        take_the_rest(daemon)
        with waiting(daemon, disk):
            grow(daemon)
    (array,) = daemon.rpc("bdev_raid_get_bdevs", category="all")
    assert array["health"] == ("ok" if level == "raid0" else "degraded")


def test_a_job_fails_at_once_and_starts_no_wait(full):
    with attach_blk(serve_blk(full, create_bdev(full, name="source", size=MIB))) as disk:
        disk.write(0, b"s" * MIB)
    full.rpc("vhost_delete_controller", ctrlr="vhost.0")
    with pytest.raises(RpcError, match="No space left"):
        full.rpc("bdev_copy", src_name="source", dst_name="lvs/v")
    assert store_info(full)["space_state"] == "full"


def test_deleting_the_volume_fails_its_writes(full):
    with attach_blk(serve_blk(full, "lvs/v")) as disk:
        write = disk.submit_write(MIB, block(1))
        await_state(full, "waiting")
        full.rpc("bdev_lvol_delete", name="lvs/v")
        assert disk.status(write)


# The timeout.


@pytest.mark.slow
def test_after_the_timeout_writes_fail_at_once_until_there_has_been_room(full):
    set_timeout(full, 1)
    with attach_blk(serve_blk(full, "lvs/v")) as disk:
        writes = [disk.submit_write(MIB + n * CLUSTER, block(n)) for n in range(8)]
        assert all(disk.status(write) for write in writes)
        info = store_info(full)
        assert info["space_state"] == "timed_out"
        with pytest.raises(DiskError):
            disk.write(MIB, block(1))
        assert store_info(full)["space_wait_us"] == info["space_wait_us"]
        disk.write(512, block(1))
        assert full.log.count("writes that need space now fail") == 1

        full.rpc("bdev_lvol_delete", name="lvs/hog")
        await_state(full, "ok")
        set_timeout(full, FOR_EVER_S)
        take_the_rest(full)
        with waiting(full, disk):
            grow(full)


# Drains.


def change_memory(daemon, front_end):
    front_end.unplug(front_end.plug(Region(8 * GIB, MIB)))


def pause_the_machine(daemon, front_end):
    front_end.stop()
    front_end.start()


def save_and_restore(daemon, front_end):
    """Only the guest's memory and the base come back, and not the in-flight records."""
    front_end.stop()
    front_end.inflight.close()
    front_end.inflight = None
    front_end.start()


def move_the_queue(daemon, front_end):
    for core in sorted(os.sched_getaffinity(0))[:2]:
        daemon.rpc("queue_pin", ctrlr="vhost.0", queue=0, lcore=core)


def restart(daemon, front_end):
    daemon.restart()
    front_end.reconnect()


def crash(daemon, front_end):
    pause_the_machine(daemon, front_end)
    daemon.kill()
    restart(daemon, front_end)


def take_over(daemon, front_end):
    daemon.take_over()


@pytest.mark.parametrize(
    "drain",
    [change_memory, pause_the_machine, save_and_restore, move_the_queue, restart, crash, take_over],
)
@pytest.mark.slow
def test_a_blk_write_waits_on_through(full, drain, packed):
    layout = Layout(indirect=drain is restart)
    socket = serve_blk(full, "lvs/v")
    with attach_blk(socket, packed=packed) as disk, waiting(full, disk, layout=layout) as writes:
        for _ in range(2):
            drain(full, disk.front_end)
            assert are_waiting(disk, writes)
        grow(full)


def test_a_stop_loses_no_write_of_a_front_end_without_records(full):
    options = {"declined": ProtocolFeature.INFLIGHT_SHMFD}
    with attach_blk(serve_blk(full, "lvs/v"), **options) as disk, waiting(full, disk):
        restart(full, disk.front_end)
        grow(full)


def test_nor_does_a_take_over(full, packed):
    options = {"declined": ProtocolFeature.INFLIGHT_SHMFD, "packed": packed}
    with attach_blk(serve_blk(full, "lvs/v"), **options) as disk, waiting(full, disk) as writes:
        full.take_over()
        assert are_waiting(disk, writes)
        grow(full)


def test_a_reset_drops_the_writes_that_wait(full, packed):
    with attach_blk(serve_blk(full, "lvs/v"), packed=packed) as disk:
        disk.submit_write(MIB, block(1))
        await_state(full, "waiting")
        disk.front_end.reboot()
        disk.front_end.start()
        grow(full)
        disk.write(2 * MIB, block(2))
        await_state(full, "ok")
    assert contents(full, "v")[MIB : 2 * MIB] == bytes(MIB)


@pytest.mark.parametrize("drain", ["reset", "pause"])
def test_a_scsi_drain_has_the_guest_repeat_the_command(full, drain):
    write_same = block_cdb(0x41, MIB // 512, 8)
    with attach_scsi(serve_scsi(full, "lvs/v")) as disk:
        disk.read_capacity()
        commands = [disk.submit_write(2 * MIB, block(1)), disk.submit(write_same, data=b"s" * 512)]
        await_state(full, "waiting")
        assert are_waiting(disk, commands)
        if drain == "reset":
            disk.manage(Function.LUN_RESET)
        else:
            pause_the_machine(full, disk.front_end)
        assert [outcome_of(command).status for command in commands] == [SCSI_BUSY] * 2

        disk.flush()
        again = disk.submit(write_same, data=b"s" * 512)
        assert are_waiting(disk, [again])
        grow(full)
        disk.result(again)
        assert disk.read(MIB, 4 * KIB) == b"s" * 4 * KIB


def test_an_nvme_write_waits_and_a_drain_has_the_host_repeat_it(full):
    def submit(host, lba):
        address = host.allocate(4 * KIB)
        host.memory.write(address, block(lba))
        host.io.submit(WRITE, lba, 0, 7, nsid=1, prp=(address, 0))
        assert host.read(0, 512) == b"o" * 512
        await_state(full, "waiting")

    with Host(serve_nvme(full, "lvs/v")) as host:
        submit(host.start(), 4096)
        host.disable()
        assert host.io.cq.wait(ring=False).status == NVME_NOT_READY
        submit(host.start(), 8192)
        grow(full)
        assert not host.io.cq.wait().status
        assert host.read(8192, 4 * KIB) == block(8192)


# A full file system under a sparse file.


@pytest.mark.slow
@pytest.mark.parametrize("thin", [True, False])
def test_writes_wait_for_the_hosts_file_system_too(start_daemon, small_folder, thin):
    daemon = start_daemon("--protect")
    open_pool(daemon, small_folder)
    make_store(daemon, BDEV)
    set_timeout(daemon, FOR_EVER_S)
    create_volume(daemon, "v", 16, thin)
    lvol.write(daemon, "v", 0, b"o" * (OWNED * CLUSTER))
    fill_folder(small_folder)
    with attach_blk(serve_blk(daemon, "lvs/v")) as disk:
        with waiting(daemon, disk) as writes:
            disk.write(512, block(1))
            assert are_waiting(disk, writes)
            (small_folder / "filler").unlink()
        await_state(daemon, "ok")
        assert "finds no space on its base: writes that need space wait" in daemon.log

        set_timeout(daemon, 1)
        fill_folder(small_folder)
        with pytest.raises(DiskError):
            disk.write(8 * MIB, bytes([1]) * MIB)
        assert store_info(daemon)["space_state"] == "timed_out"
        (small_folder / "filler").unlink()
        disk.write(8 * MIB, block(1))
        await_state(daemon, "ok")


# Growing.


def test_growing_looks_at_the_file_through_filters(daemon):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, "uring", size=BASE_BYTES))
    make_store(daemon, delay(daemon, f"EE_{BDEV}", 0, 0))
    before = store_info(daemon)["total_data_clusters"]
    grow(daemon, BASE_BYTES + MIB)
    assert store_info(daemon)["total_data_clusters"] == before + MIB // CLUSTER


@pytest.mark.parametrize(("kind", "name"), [("delay", f"slow_{BDEV}"), ("uring", BDEV)])
def test_the_base_can_be_deleted_while_the_store_grows(daemon, kind, name):
    make_store(daemon, delay(daemon, create_bdev(daemon, "uring", size=BASE_BYTES), 0, 0))
    os.truncate(image_path(daemon), 2 * BASE_BYTES)
    _, deleted = daemon.rpcs_at_once(
        ("bdev_lvol_grow_lvstore", {"lvs_name": "lvs"}), (f"bdev_{kind}_delete", {"name": name})
    )
    assert deleted["result"] is True
    assert daemon.rpc("bdev_lvol_get_lvstores") == []


@pytest.mark.parametrize(
    ("more", "why"), [(0, "enlarge that"), (512, "enlarge that"), (MIB + 1, "whole blocks")]
)
def test_growing_says_where_there_is_nothing_to_gain(daemon, more, why):
    make_store(daemon)
    os.truncate(image_path(daemon), BASE_BYTES + more)
    assert daemon.rpc("bdev_lvol_grow_lvstore", lvs_name="lvs") is True
    assert "volume store lvs has not grown" in daemon.log
    with pytest.raises(RpcError, match=f"fills the 8 MiB of bdev {BDEV} already: .*{why}"):
        daemon.rpc("bdev_lvol_grow_lvstore", lvs_name="lvs", must_grow=True)
