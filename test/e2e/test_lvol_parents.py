"""Shallow copies and new parents. The codes and shapes are those that SPDK 26.05 answers with."""

import errno
import os
import random

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.host import CORES, mask
from harness.jobs import running
from harness.load import Load
from harness.lvol import (
    attached,
    clone,
    contents,
    create_store,
    create_volume,
    open_base,
    read_all,
    snapshot,
    store_tool,
    used_clusters,
    volumes,
    write,
)
from harness.memory import KIB, MIB
from harness.serving import create_bdev, image_path, iostat, serve_blk
from harness.wait import wait_until

INVALID_PARAMS = -32602
MAY_UNMAP = 1
SEEDS = int(os.environ.get("PENSTOCK_REBUILD_SEEDS", "1"))


def start_copy(daemon, source, destination, **options):
    names = {"src_lvol_name": source, "dst_bdev_name": destination}
    return daemon.rpc("bdev_lvol_start_shallow_copy", **names, **options)["operation_id"]


def outcome(daemon, operation):
    def ended():
        status = daemon.rpc("bdev_lvol_check_shallow_copy", operation_id=operation)
        return status["state"] != "in progress" and status

    return wait_until(ended, "the copy's end")


def shallow_copy(daemon, source, destination):
    """Returns how many clusters it took."""
    status = outcome(daemon, start_copy(daemon, source, destination))
    count = status["total_clusters"]
    assert status == {"state": "complete", "copied_clusters": count, "total_clusters": count}
    return count


def set_parent(daemon, volume, parent):
    daemon.rpc("bdev_lvol_set_parent", lvol_name=f"lvs/{volume}", parent_name=f"lvs/{parent}")


def set_parent_bdev(daemon, volume, bdev):
    daemon.rpc("bdev_lvol_set_parent_bdev", lvol_name=f"lvs/{volume}", parent_name=bdev)


def filled_snapshot(daemon, name, letter, size_mib=4):
    create_volume(daemon, f"{name}-origin", size_mib)
    write(daemon, f"{name}-origin", 0, letter * size_mib * MIB)
    snapshot(daemon, f"{name}-origin", name)
    daemon.rpc("bdev_lvol_delete", name=f"lvs/{name}-origin")


def create_image(daemon, name, data):
    image_path(daemon, name).write_bytes(data)
    open_image(daemon, name)


def open_image(daemon, name):
    uuid = f"00000000-0000-4000-8000-{name.encode().hex():0>12}"
    path = str(image_path(daemon, name))
    daemon.rpc("bdev_uring_create", name=name, filename=path, uuid=uuid, block_size=512)


def kill_and_reopen(daemon, *images):
    daemon.kill()
    assert store_tool("check", image_path(daemon)).returncode == 0
    daemon.start()
    for image in images:
        open_image(daemon, image)
    open_base(daemon)


def scribble(daemon, volume, rng, cluster):
    with attached(daemon, volume) as disk:
        for _ in range(12):
            unit = rng.choice([512, 4 * KIB, cluster])
            length = unit * rng.randint(1, 3)
            offset = rng.randrange(0, disk.size_bytes - length + 1, unit)
            match rng.randrange(4):
                case 0:
                    disk.discard(offset, length)
                case 1:
                    disk.write_zeroes(offset, length, rng.choice([0, MAY_UNMAP]))
                case _:
                    disk.write(offset, rng.randbytes(length))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("far_cluster", [16 * KIB, 64 * KIB, 256 * KIB])
@pytest.mark.parametrize("flow", ["one volume", "a volume each"])
def test_a_chain_is_rebuilt_byte_for_byte(daemon, flow, far_cluster, seed):
    rng, cluster, names = random.Random(f"{seed}{far_cluster}"), 64 * KIB, ["s0", "s1", "s2", "s3"]
    near = create_bdev(daemon, name="near")
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=near, lvs_name="near", cluster_sz=cluster)
    daemon.rpc(
        "bdev_lvol_create", lvs_name="near", lvol_name="v", size_in_mib=2, thin_provision=True
    )
    write(daemon, "near/v", 0, rng.randbytes(3 * MIB // 2))
    for name in names:
        scribble(daemon, "near/v", rng, cluster)
        daemon.rpc("bdev_lvol_snapshot", lvol_name="near/v", snapshot_name=name)

    create_store(daemon, cluster_sz=far_cluster)
    create_volume(daemon, "v", 2)
    for number, name in enumerate(names):
        if flow == "a volume each":
            daemon.rpc("bdev_lvol_delete", name="lvs/v")
            create_volume(daemon, "v", 2)
        shallow_copy(daemon, f"near/{name}", "lvs/v")
        snapshot(daemon, "v", name)
        if flow == "a volume each" and number:
            set_parent(daemon, name, names[number - 1])
    expected = {name: contents(daemon, f"near/{name}") for name in [*names, "v"]}
    assert {name: contents(daemon, name) for name in expected} == expected
    kill_and_reopen(daemon)
    for name in names[:-1]:
        daemon.rpc("bdev_lvol_delete", name=f"lvs/{name}")
    assert contents(daemon, "s3") == contents(daemon, "v") == expected["v"]


def test_a_shallow_copy_writes_whole_own_clusters_and_nothing_else(daemon):
    create_store(daemon)
    filled_snapshot(daemon, "old", b"o", 5)
    clone(daemon, "old", "v")
    with attached(daemon, "v") as disk:
        disk.write(MIB + 512, b"n" * 512)
        disk.discard(3 * MIB, MIB)
    snapshot(daemon, "v", "new")
    create_image(daemon, "to", b"t" * 6 * MIB)
    assert shallow_copy(daemon, "lvs/new", "to") == 2
    changed = (b"o" * 512 + b"n" * 512).ljust(MIB, b"o")
    kept = b"t" * MIB
    assert image_path(daemon, "to").read_bytes() == kept + changed + kept + bytes(MIB) + 2 * kept
    assert iostat(daemon, "to")["bytes_written"] == 2 * MIB


def test_what_is_a_first_snapshots_own(daemon):
    create_store(daemon)
    create_image(daemon, "image", b"i" * 4 * MIB)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="lvs", clone_name="cloned")
    create_volume(daemon, "thin", 4)
    create_volume(daemon, "thick", 4, thin=False)
    counts = {}
    for name in ("cloned", "thin", "thick"):
        with attached(daemon, name) as disk:
            disk.write(0, b"a" * 512)
            disk.write_zeroes(2 * MIB, MIB)
        snapshot(daemon, name, f"{name}-s")
        counts[name] = shallow_copy(daemon, f"lvs/{name}-s", create_bdev(daemon, name=name))
    assert counts == {"cloned": 2, "thin": 1, "thick": 4}


def test_a_shallow_copy_is_a_job_whose_end_is_reported_once(daemon):
    create_store(daemon)
    filled_snapshot(daemon, "s", b"a", 12)
    filled_snapshot(daemon, "other", b"b", 12)
    operation = start_copy(daemon, "lvs/s", create_bdev(daemon, name="to"), mbytes_per_sec=1)
    status = daemon.rpc("bdev_lvol_check_shallow_copy", operation_id=operation)
    assert (status["state"], status["total_clusters"]) == ("in progress", 12)
    assert daemon.rpc("bdev_get_jobs", id=operation)[0]["kind"] == "shallow_copy"
    with pytest.raises(RpcError, match="claimed by a shallow_copy"):
        set_parent(daemon, "s", "other")
    daemon.rpc("bdev_malloc_delete", name="to")
    status = outcome(daemon, operation)
    assert (status["state"], status["error"]) == (
        "error",
        "No such device: bdev to is being removed",
    )
    with pytest.raises(RpcError, match="no shallow copy") as refusal:
        daemon.rpc("bdev_lvol_check_shallow_copy", operation_id=operation)
    assert refusal.value.code == -errno.ENODEV


@pytest.mark.slow
def test_a_volume_keeps_its_own_clusters_and_its_clones_follow(daemon):
    create_store(daemon)
    filled_snapshot(daemon, "old", b"o")
    filled_snapshot(daemon, "new", b"n")
    clone(daemon, "old", "v")
    with attached(daemon, "v") as disk:
        disk.write(0, b"a" * 512)
        disk.discard(MIB, MIB)
    snapshot(daemon, "v", "s")
    write(daemon, "v", 2 * MIB, b"b" * 512)
    clone(daemon, "s", "short")
    daemon.rpc("bdev_lvol_resize", name="lvs/short", size_in_mib=3)
    clone(daemon, "s", "long")
    daemon.rpc("bdev_lvol_resize", name="lvs/long", size_in_mib=5)
    used = used_clusters(daemon)
    set_parent(daemon, "s", "new")
    assert used_clusters(daemon) == used

    own = (b"a" * 512).ljust(MIB, b"o") + bytes(MIB)
    expected = {
        "s": own + b"n" * 2 * MIB,
        "v": own + (b"b" * 512).ljust(MIB, b"o") + b"n" * MIB,
        "short": own + b"n" * MIB,
        "long": own + b"n" * 2 * MIB + bytes(MIB),
        "old": b"o" * 4 * MIB,
    }
    assert {name: contents(daemon, name) for name in expected} == expected
    kill_and_reopen(daemon)
    assert {name: contents(daemon, name) for name in expected} == expected
    (bdev,) = daemon.rpc("bdev_get_bdevs", name="lvs/new")
    assert bdev["driver_specific"]["lvol"]["clones"] == ["s"]


@pytest.mark.slow
def test_a_running_volume_goes_from_an_external_snapshot_to_a_copy_of_it(start_daemon):
    """As a replica does at the end of its rebuild."""
    daemon = start_daemon("-m", mask(CORES))
    create_store(daemon, cluster_sz=64 * KIB)
    data = random.Random(1).randbytes(6 * MIB)
    create_image(daemon, "remote", data)
    create_volume(daemon, "rebuilt", 6)
    write(daemon, "rebuilt", 0, data)
    snapshot(daemon, "rebuilt", "s")
    daemon.rpc("bdev_lvol_clone_bdev", bdev="remote", lvs_name="lvs", clone_name="head")
    with attached(daemon, "head", queue_count=2) as disk, Load(disk, size=6 * MIB, depth=8) as load:
        for _ in range(3):
            load.wait_for_progress(30)
            set_parent(daemon, "head", "s")
            load.wait_for_progress(30)
            set_parent_bdev(daemon, "head", "remote")
        set_parent(daemon, "head", "s")
        daemon.rpc("bdev_uring_delete", name="remote")
        load.wait_for_progress(30)
    kill_and_reopen(daemon)
    assert contents(daemon, "head") == load.model


@pytest.mark.parametrize("size", [2 * MIB + 1536, 6 * MIB])
def test_an_external_snapshot_of_any_size_becomes_the_parent(daemon, size):
    create_store(daemon)
    create_image(daemon, "image", b"i" * size)
    create_volume(daemon, "v", 4)
    write(daemon, "v", 512, b"a" * 512)
    expected = (bytes(512) + b"a" * 512).ljust(MIB, b"\0") + b"i" * min(size - MIB, 3 * MIB)
    with attached(daemon, "v") as disk:
        set_parent_bdev(daemon, "v", "image")
        assert read_all(disk, 4 * MIB) == expected.ljust(4 * MIB, b"\0")
    kill_and_reopen(daemon, "image")
    assert volumes(daemon)["v"]["is_esnap_clone"]
    assert contents(daemon, "v") == expected.ljust(4 * MIB, b"\0")


def test_a_lost_external_snapshot_is_replaced(daemon):
    create_store(daemon)
    create_image(daemon, "lost", b"l" * 2 * MIB)
    create_image(daemon, "found", b"f" * 2 * MIB)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="lost", lvs_name="lvs", clone_name="v")
    write(daemon, "v", 0, b"a" * 16 * KIB)
    snapshot(daemon, "v", "s")
    daemon.rpc("bdev_uring_delete", name="lost")
    set_parent_bdev(daemon, "s", "found")
    assert contents(daemon, "v") == contents(daemon, "s") == (b"a" * 16 * KIB).ljust(2 * MIB, b"f")


def test_a_revert_changes_from_one_external_snapshot_to_another(daemon):
    create_store(daemon)
    for name in ("one", "two"):
        create_image(daemon, name, name[0].encode() * MIB)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="one", lvs_name="lvs", clone_name="v")
    snapshot(daemon, "v", "s")
    set_parent_bdev(daemon, "v", "two")
    assert contents(daemon, "v") == b"t" * MIB
    daemon.rpc("bdev_lvol_revert", lvol_name="lvs/v", snapshot_name="lvs/s")
    daemon.rpc("bdev_uring_delete", name="two")
    assert contents(daemon, "v") == b"o" * MIB


def test_a_job_on_a_descendant_is_in_the_way(daemon):
    create_store(daemon)
    filled_snapshot(daemon, "s", b"a", 12)
    create_volume(daemon, "empty", 12)
    snapshot(daemon, "empty", "new")
    clone(daemon, "s", "v")
    with running(daemon, "bdev_lvol_inflate", name="lvs/v", mbytes_per_sec=1) as job:
        job.await_progress()
        with pytest.raises(RpcError, match="lvs/v is being inflated"):
            set_parent(daemon, "s", "new")
        job.finish()


def test_refusals(daemon):
    create_store(daemon)
    far = create_bdev(daemon, name="far")
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=far, lvs_name="far")
    daemon.rpc("bdev_lvol_create", lvs_name="far", lvol_name="v", size_in_mib=4)
    daemon.rpc("bdev_lvol_snapshot", lvol_name="far/v", snapshot_name="s")
    for name, size_mib in (("v", 4), ("w", 4), ("small", 2), ("holder", 8), ("x", 8)):
        create_volume(daemon, name, size_mib)
    create_volume(daemon, "thick", 4, thin=False)
    for volume, name in (("w", "s"), ("w", "t"), ("small", "small-s"), ("x", "x-s")):
        snapshot(daemon, volume, name)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="lvs/holder", lvs_name="inner")
    create_bdev(daemon, name="d")
    create_bdev(daemon, name="tiny", size=MIB)
    create_bdev(daemon, name="big", block_bytes=4096)
    set_parent_bdev(daemon, "small", "tiny")
    create_bdev(daemon, name="narrow", size=MIB)
    before = volumes(daemon)

    parent, bdev, copy = "set_parent", "set_parent_bdev", "start_shallow_copy"
    for method, first, second, code, words in [
        (parent, "lvs/none", "lvs/s", -errno.ENODEV, "no volume 'lvs/none'"),
        (parent, "lvs/v", "d", -errno.ENODEV, "no volume 'd'"),
        (parent, "lvs/v", "lvs/w", INVALID_PARAMS, "is not a snapshot"),
        (parent, "lvs/s", "lvs/s", INVALID_PARAMS, "its own parent"),
        (parent, "lvs/s", "lvs/t", INVALID_PARAMS, "descends from"),
        (parent, "lvs/v", "lvs/small-s", INVALID_PARAMS, "another size"),
        (parent, "lvs/v", "far/s", INVALID_PARAMS, "another store"),
        (parent, "lvs/thick", "lvs/s", INVALID_PARAMS, "is not thin"),
        (parent, "lvs/w", "lvs/t", INVALID_PARAMS, "File exists"),
        (parent, "lvs/holder", "lvs/x-s", INVALID_PARAMS, "holds an open volume store"),
        (bdev, "lvs/none", "d", -errno.ENODEV, "no volume 'lvs/none'"),
        (bdev, "lvs/v", "none", INVALID_PARAMS, "No such device"),
        (bdev, "lvs/v", "big", INVALID_PARAMS, "larger than the store's"),
        (bdev, "lvs/v", "lvs/w", INVALID_PARAMS, "is not a snapshot"),
        (bdev, "lvs/v", "far", INVALID_PARAMS, "open for writing"),
        (bdev, "lvs/thick", "d", INVALID_PARAMS, "is not thin"),
        (bdev, "lvs/small", "tiny", INVALID_PARAMS, "File exists"),
        (copy, "lvs/none", "d", -errno.ENODEV, "no volume 'lvs/none'"),
        (copy, "lvs/s", "none", INVALID_PARAMS, "No such device"),
        (copy, "lvs/s", "far", INVALID_PARAMS, "claimed"),
    ]:
        names = (
            ("src_lvol_name", "dst_bdev_name") if method == copy else ("lvol_name", "parent_name")
        )
        with pytest.raises(RpcError, match=words) as refusal:
            daemon.rpc(f"bdev_lvol_{method}", **dict(zip(names, (first, second), strict=True)))
        assert refusal.value.code == code, (method, first, second)
    for source, destination, words in [
        ("lvs/v", "d", "Operation not permitted: volume v can be written"),
        ("lvs/s", "narrow", "Invalid argument: bdev narrow must have room"),
    ]:
        status = outcome(daemon, start_copy(daemon, source, destination))
        assert status["state"] == "error"
        assert status["error"].startswith(words)
    assert volumes(daemon) == before


def test_protection_asks_for_force(start_daemon):
    daemon = start_daemon("--protect")
    create_store(daemon)
    filled_snapshot(daemon, "old", b"o", 1)
    filled_snapshot(daemon, "new", b"n", 1)
    create_image(daemon, "to", b"t" * MIB)
    with pytest.raises(RpcError, match="set force"):
        start_copy(daemon, "lvs/new", "to")
    assert outcome(daemon, start_copy(daemon, "lvs/new", "to", force=True))["state"] == "complete"
    clone(daemon, "old", "v")
    snapshot(daemon, "v", "s")
    with attach_blk(serve_blk(daemon, "lvs/v")) as disk:
        with pytest.raises(RpcError, match="serves lvs/v to a running guest"):
            set_parent(daemon, "s", "new")
        assert disk.read(0, 512) == b"o" * 512
        daemon.rpc("bdev_lvol_set_parent", lvol_name="lvs/s", parent_name="lvs/new", force=True)
        assert disk.read(0, 512) == b"n" * 512
