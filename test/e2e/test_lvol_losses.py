"""A base that loses writes, fails or is full. test/tools/lvsim tries these in every order."""

import contextlib
import os

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.lvol import (
    STORE_BYTES,
    attached,
    clone,
    contents,
    create_faulty_store,
    create_store,
    create_volume,
    fill_folder,
    losing_writes,
    open_base,
    open_pool,
    snapshot,
    store_info,
    store_tool,
    volumes,
    wait_for_clearing,
    write,
)
from harness.memory import KIB, MIB
from harness.serving import BDEV, image_path, iostat, serve_blk
from harness.wait import wait_until

GRANULE = 16 * KIB
SECRET = b"secret!\n" * (MIB // 8)
NEW = b"n" * 4 * KIB


def inject(daemon, base, io_type, error_type="failure", **params):
    daemon.rpc(
        "bdev_error_inject_error", name=base, io_type=io_type, error_type=error_type, **params
    )


def assert_lost_write_shows_zeros(daemon, volume, offset=0):
    with attached(daemon, volume) as disk:
        with losing_writes(image_path(daemon)):
            disk.write(offset, NEW)
        assert disk.read(offset, GRANULE) == bytes(GRANULE)
    daemon.kill()
    daemon.start()
    open_base(daemon)
    assert contents(daemon, volume, offset + GRANULE)[offset:] == bytes(GRANULE)


@pytest.mark.parametrize("method", ["none", "unmap", "write_zeroes"])
def test_a_lost_write_does_not_uncover_a_deleted_volume(daemon, method):
    base = create_faulty_store(daemon, clear_method=method)
    inject(daemon, base, "unmap", num=1000)
    size = store_info(daemon)["free_clusters"]
    create_volume(daemon, "a", size)
    write(daemon, "a", 0, SECRET * size)
    daemon.rpc("bdev_lvol_delete", name="lvs/a")
    create_volume(daemon, "b", 1)
    wait_for_clearing(daemon)
    with attached(daemon, "b") as disk:
        with losing_writes(image_path(daemon)):
            disk.write(0, NEW)
        assert disk.read(0, MIB) == bytes(MIB)
    daemon.kill()
    daemon.start()
    open_base(daemon)
    daemon.rpc("bdev_error_create", base_name=BDEV)
    assert contents(daemon, "b") == bytes(MIB)


def test_a_lost_write_does_not_uncover_what_the_base_held_before(daemon):
    image_path(daemon).write_bytes(SECRET * (STORE_BYTES // MIB))
    create_store(daemon, clear_method="none")
    create_volume(daemon, "v", 1)
    assert_lost_write_shows_zeros(daemon, "v")


def test_a_lost_write_does_not_uncover_a_checkpoint(daemon):
    create_store(daemon)
    size = store_info(daemon)["free_clusters"]
    create_volume(daemon, "v", size)
    for name in ("pool", "lvs"):
        old_name = {"pool": "lvs", "lvs": "pool"}[name]
        daemon.rpc("bdev_lvol_rename_lvstore", old_name=old_name, new_name=name)
    with attached(daemon, "v") as disk:
        with losing_writes(image_path(daemon)):
            for cluster in range(size):
                disk.write(cluster * MIB, NEW)
        assert {disk.read(cluster * MIB, GRANULE) for cluster in range(size)} == {bytes(GRANULE)}


@pytest.mark.parametrize("how", ["unmap", "snapshot", "restart"])
def test_a_granule_that_was_given_up_is_flushed_before_it_is_shown_again(daemon, how):
    base = create_faulty_store(daemon)
    create_volume(daemon, "v", 1)
    write(daemon, "v", 0, SECRET)
    if how == "snapshot":
        snapshot(daemon, "v", "with")
    with attached(daemon, "v") as disk:
        disk.discard(0, GRANULE)
    if how == "snapshot":
        snapshot(daemon, "v", "without")
        clone(daemon, "without", "heir")
        for name in ("v", "with", "without"):
            daemon.rpc("bdev_lvol_delete", name=f"lvs/{name}")
    if how == "restart":
        daemon.rpc("bdev_error_delete", name=base)
        daemon.rpc("bdev_error_create", base_name=BDEV)
    with attached(daemon, "heir" if how == "snapshot" else "v") as disk:
        inject(daemon, base, "flush", "pending", num=1000)
        with losing_writes(image_path(daemon)):
            request = disk.submit_write(0, NEW)
            wait_until(lambda: NEW in image_path(daemon).read_bytes(), "the write's data")
        assert disk.read(0, GRANULE) == bytes(GRANULE)
        inject(daemon, base, "clear")
        daemon.rpc("bdev_error_resume_pending", name=base)
        disk.result(request)


def test_a_failed_flush_is_a_lost_cache_for_every_volume(daemon):
    base = create_faulty_store(daemon)
    for name in ("v", "other"):
        create_volume(daemon, name, 1)
        write(daemon, name, 0, b"o" * MIB)
    snapshot(daemon, "v", "s")
    with attached(daemon, "v") as disk, attached(daemon, "other") as other:
        inject(daemon, base, "flush")  # meets the other's flush, or the store's own if we are slow
        with losing_writes(image_path(daemon)), contextlib.suppress(DiskError):
            disk.write(0, NEW)
        with contextlib.suppress(DiskError):
            other.flush()
        if store_info(daemon)["read_only"]:
            daemon.rpc("bdev_lvol_revive_lvstore", lvs_name="lvs")
        with pytest.raises(DiskError):
            disk.flush()
        disk.flush()
        assert disk.read(0, MIB) == b"o" * MIB, "the write is taken back, with its granule"


def test_an_idle_store_takes_up_a_loss_by_itself(daemon):
    base = create_faulty_store(daemon)
    create_volume(daemon, "v", 1)
    with attached(daemon, "v") as disk:
        inject(daemon, base, "flush")
        with pytest.raises(DiskError):
            disk.flush()
        wait_until(lambda: "each volume's next flush fails" in daemon.log, "the repair")


def test_clearing_a_files_failure_does_not_bring_back_records_whose_data_was_lost(daemon):
    def start_again():
        daemon.start()
        open_base(daemon)
        daemon.rpc("bdev_error_create", base_name=BDEV)

    base = create_faulty_store(daemon)
    create_volume(daemon, "v", 1)
    write(daemon, "v", 0, SECRET)
    snapshot(daemon, "v", "s")
    with attach_blk(serve_blk(daemon, "lvs/v")) as disk:
        inject(daemon, base, "flush", "pending", num=1000)
        with losing_writes(image_path(daemon)):
            disk.write(0, NEW)
            daemon.kill()
    os.setxattr(image_path(daemon), "user.penstock.flush_failed", b"1")
    start_again()
    assert store_info(daemon)["read_only"]
    daemon.rpc("bdev_clear_flush_failure", name=BDEV)
    daemon.kill()
    start_again()
    assert contents(daemon, "v") == SECRET


def test_one_call_revives_a_store_under_its_guests(daemon):
    base = create_faulty_store(daemon)
    create_volume(daemon, "v", 4)
    with attached(daemon, "v") as disk:
        disk.write(0, b"x" * 512)
        inject(daemon, base, "write", num=1000)
        with pytest.raises(RpcError, match="call bdev_lvol_revive_lvstore"):
            snapshot(daemon, "v", "s")
        with pytest.raises(RpcError, match="read-only"):
            daemon.rpc("bdev_lvol_revive_lvstore", lvs_name="lvs")
        inject(daemon, base, "clear")
        with pytest.raises(DiskError):
            disk.write(0, b"y" * 512)

        daemon.rpc("bdev_lvol_revive_lvstore", lvs_name="lvs")
        assert not store_info(daemon)["read_only"]
        disk.write(MIB, b"z" * 512)
        disk.flush()
        snapshot(daemon, "v", "s")
    daemon.kill()
    daemon.start()
    open_base(daemon)
    daemon.rpc("bdev_error_create", base_name=BDEV)
    assert contents(daemon, "s", 2 * MIB)[::MIB] == b"xz"


# A full file system.


@pytest.mark.parametrize("method", ["unmap", "none"])
@pytest.mark.parametrize("stop", [None, "stop", "kill"])
@pytest.mark.slow
def test_a_full_file_system_fails_only_what_needs_space(daemon, small_folder, stop, method):
    open_pool(daemon, small_folder)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs", clear_method=method)
    for name in ("neighbour", "hog"):
        create_volume(daemon, name, 64)
    write(daemon, "neighbour", 0, b"a" * MIB)
    with attached(daemon, "hog") as disk, pytest.raises(DiskError):
        for cluster in range(64):
            disk.write(cluster * MIB, SECRET)
    for _ in range(3 if stop else 0):
        fill_folder(small_folder)
        getattr(daemon, stop)()
        daemon.start()
        open_pool(daemon, small_folder)
    fill_folder(small_folder)

    with attached(daemon, "neighbour") as disk:
        with pytest.raises(DiskError):
            disk.write(MIB, SECRET)
        disk.write(0, NEW)
        disk.flush()
        assert not store_info(daemon)["read_only"]
        daemon.rpc("bdev_lvol_delete", name="lvs/hog")
        disk.write(MIB, b"b" * MIB)
        disk.flush()
    daemon.kill()
    assert store_tool("check", small_folder / "pool").returncode == 0
    daemon.start()
    open_pool(daemon, small_folder)
    assert list(volumes(daemon)) == ["neighbour"]
    assert contents(daemon, "neighbour", 2 * MIB) == NEW.ljust(MIB, b"a") + b"b" * MIB


@pytest.mark.slow
def test_a_journal_that_cannot_grow_starts_again_and_room_is_used_when_it_comes(
    daemon, small_folder
):
    open_pool(daemon, small_folder)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs")
    create_volume(daemon, "v", 64)
    with attached(daemon, "v") as disk:
        disk.write(0, b"a" * 3 * MIB)
        fill_folder(small_folder)
        before = iostat(daemon)["num_write_ops"]
        for granule in range(192):
            if granule % 64:
                disk.discard(granule * GRANULE, GRANULE)
        assert iostat(daemon)["num_write_ops"] - before >= 189, "more blocks than are reserved"
        assert disk.read(0, MIB) == (b"a" * GRANULE).ljust(MIB, b"\0")
        snapshot(daemon, "v", "s")
        with pytest.raises(DiskError):
            disk.write(0, NEW)
        (small_folder / "filler").unlink()
        disk.write(0, NEW)
        disk.flush()
    assert contents(daemon, "v", GRANULE) == NEW.ljust(GRANULE, b"a")
