"""Moves beside the other things that can be done to a volume."""

import random

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.jobs import in_background
from harness.lvol import create_store, create_volume, read_all, snapshot, store_names, write
from harness.memory import KIB, MIB
from harness.move import (
    begin,
    create_file,
    create_pool,
    create_thin,
    listed,
    make_ready,
    move,
    outcome,
)
from harness.serving import BDEV, create_bdev, serve_blk
from harness.survival import STATE_FILE, crash
from harness.wait import wait_until

pytestmark = pytest.mark.slow

LONG = 20 * MIB  # which takes a third of a minute at the lowest rate


def clone_image(daemon):
    """Makes the volume "c", and returns its contents."""
    data = random.Random(1).randbytes(LONG)
    create_store(daemon)
    create_file(daemon, "image", LONG, fill=data)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="lvs", clone_name="c")
    return data


def await_progress(daemon, kind):
    def advancing():
        jobs = daemon.rpc("bdev_get_jobs")
        return [job["id"] for job in jobs if job["kind"] == kind and job["bytes_done"]]

    return wait_until(advancing, f"the {kind} to advance")[0]


@pytest.mark.parametrize("deleted", ["lvs/c", "image", BDEV])
def test_a_stream_stays_with_a_volume_whose_guest_has_moved(daemon, deleted):
    data = clone_image(daemon)
    socket = serve_blk(daemon, "lvs/c")
    daemon.rpc("bdev_lvol_start_stream", name="lvs/c", mbytes_per_sec=1)
    job = await_progress(daemon, "stream")
    move(daemon, "lvs/c", create_file(daemon, "other", LONG))
    daemon.rpc("bdev_lvol_delete" if "/" in deleted else "bdev_uring_delete", name=deleted)
    if deleted == "image":
        wait_until(lambda: "waits for" in listed(daemon, job).get("note", ""), "the stream's note")
    else:
        assert outcome(daemon, job)["state"] == "failed"
    with attach_blk(socket) as disk:
        assert read_all(disk, LONG) == data


def test_inflating_stays_with_a_volume_whose_guest_has_moved(daemon):
    clone_image(daemon)
    with in_background(daemon, "bdev_lvol_inflate", name="lvs/c", mbytes_per_sec=1) as call:
        await_progress(daemon, "inflate")
        move(daemon, "lvs/c", create_file(daemon, "other", LONG))
        daemon.rpc("bdev_uring_delete", name="image")
        with pytest.raises(RpcError, match="is being removed"):
            call.result()


@pytest.mark.parametrize("side", ["source", "destination"])
def test_a_volume_under_either_side_keeps_its_parent(daemon, side):
    create_store(daemon)
    create_volume(daemon, "v", 4)
    create_volume(daemon, "foreign", 4)
    write(daemon, "foreign", 0, b"f" * MIB)
    snapshot(daemon, "foreign", "s")
    (part,) = daemon.rpc("bdev_split_create", base_bdev="lvs/v", split_count=1)
    sides = [part, create_file(daemon, "file")]
    make_ready(daemon, *sides[:: 1 if side == "source" else -1])
    with pytest.raises(RpcError, match="part of a move"):
        daemon.rpc("bdev_lvol_set_parent", lvol_name="lvs/v", parent_name="lvs/s")


def test_both_sides_are_not_held_together(daemon):
    """A write to the source ends only when the destination has taken it."""

    def snapshot_group(*names):
        group = [{"lvol_name": f"lvs/{name}", "snapshot_name": f"of-{name}"} for name in names]
        return daemon.rpc("bdev_lvol_snapshot_group", snapshots=group)

    create_store(daemon)
    for name in "abcd":
        create_volume(daemon, name, 4)
    make_ready(daemon, "lvs/a", "lvs/b")
    make_ready(daemon, "lvs/c", create_file(daemon, "other"))
    for names in "adb", "ba":
        with pytest.raises(RpcError, match="leave the destination out"):
            snapshot_group(*names)
    assert len(snapshot_group(*"acd")) == 3


def test_a_store_keeps_its_geometry_on_smaller_blocks(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    create_pool(daemon, create_file(daemon, "source", LONG, block_bytes=4096), "pool")
    socket = serve_blk(daemon, create_thin(daemon, "pool/v", 4))
    with attach_blk(socket) as disk:
        before = disk.config
        disk.write(0, b"b" * 4 * KIB)
    move(daemon, "source", create_file(daemon, "other", LONG))
    crash(daemon)
    with attach_blk(socket) as disk:
        assert (disk.config, disk.read(0, 4 * KIB)) == (before, b"b" * 4 * KIB)


def test_moves_that_would_feed_each_other_are_refused(daemon):
    for name in "one", "two":
        create_pool(daemon, create_file(daemon, name, LONG), name, cluster_sz=64 * KIB)
        create_thin(daemon, f"{name}/v", LONG // MIB)
    begin(daemon, "one", "two/v", auto_complete=False)
    with pytest.raises(RpcError, match="each write could cause another"):
        begin(daemon, "two", "one/v", auto_complete=False)


def test_a_disk_that_a_controller_waits_for_is_not_overwritten(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    socket = serve_blk(daemon, create_file(daemon, "theirs", fill=b"t"))
    create_file(daemon, "source", fill=b"s")
    daemon.stop()
    socket.mkdir()
    daemon.start()
    with pytest.raises(RpcError, match="a controller is waiting for theirs"):
        begin(daemon, "source", "theirs")


def test_a_disk_in_use_is_not_moved_to_where_it_would_be_lost(start_daemon):
    daemon = start_daemon(*STATE_FILE, "--protect")
    create_pool(daemon, create_file(daemon, "source", LONG), "pool")
    with pytest.raises(RpcError, match="a volume store would lose its data"):
        begin(daemon, "source", create_bdev(daemon, "null", "null", size=LONG), force=True)
    with pytest.raises(RpcError, match="would be lost when the daemon stops"):
        begin(daemon, "source", create_bdev(daemon, "malloc", "memory", size=LONG))
    move(daemon, "source", "memory", force=True)
    crash(daemon)
    assert store_names(daemon) == []
    daemon.rpc("bdev_examine", name="source")
    assert store_names(daemon) == ["pool"]


def test_a_volume_is_memory_for_as_long_as_its_store_is(start_daemon):
    daemon = start_daemon("--protect")
    create_pool(daemon, create_bdev(daemon, "malloc", "memory", size=LONG), "pool")
    daemon.rpc("bdev_lvol_create", lvs_name="pool", lvol_name="v", size_in_mib=8)
    with pytest.raises(RpcError, match="would be lost when the daemon stops"):
        begin(daemon, create_file(daemon, "source", 4 * MIB), "pool/v")
    move(daemon, "memory", create_file(daemon, "lasting", LONG))
    move(daemon, "source", "pool/v")


def test_a_disk_that_a_guest_reads_is_not_overwritten(daemon):
    serve_blk(daemon, create_file(daemon, "theirs"), readonly=True)
    with pytest.raises(RpcError, match="theirs is served by controller"):
        begin(daemon, create_file(daemon, "source"), "theirs")


def test_a_shallow_copy_needs_the_whole_volume(daemon):
    def copy():
        names = {"src_lvol_name": "lvs/v", "dst_bdev_name": "copy"}
        return outcome(daemon, daemon.rpc("bdev_lvol_start_shallow_copy", **names)["operation_id"])

    create_store(daemon)
    create_volume(daemon, "v", 8, thin=False)
    create_file(daemon, "copy", 8 * MIB)
    move(daemon, create_file(daemon, "source"), "lvs/v")
    daemon.rpc("bdev_lvol_set_read_only", name="lvs/v")
    assert "call bdev_set_shape first" in copy()["error"]
    daemon.rpc("bdev_set_shape", name="lvs/v")
    assert copy()["state"] == "done"


@pytest.mark.parametrize("on_split", [False, True])
@pytest.mark.parametrize("user", ["array", "clone"])
def test_a_volume_under_an_array_or_a_clone_keeps_its_contents(daemon, user, on_split):
    create_store(daemon)
    for name in "v", "foreign":
        create_volume(daemon, name, 4)
        snapshot(daemon, name, f"of-{name}")
    top = "lvs/v"
    if on_split:
        (top,) = daemon.rpc("bdev_split_create", base_bdev=top, split_count=1)
    if user == "array":
        legs = [top, create_file(daemon, "file")]
        daemon.rpc("bdev_raid_create", name="r", raid_level="raid1", base_bdevs=legs)
    else:
        create_pool(daemon, create_file(daemon, "far", LONG), "far")
        daemon.rpc("bdev_lvol_clone_bdev", bdev=top, lvs_name="far", clone_name="c")
    reasons = "is claimed by|is the external snapshot|is in use"
    with pytest.raises(RpcError, match=reasons):
        daemon.rpc("bdev_lvol_set_parent", lvol_name="lvs/v", parent_name="lvs/of-foreign")
    with pytest.raises(RpcError, match=reasons):
        daemon.rpc("bdev_lvol_revert", lvol_name="lvs/v", snapshot_name="lvs/of-v")
