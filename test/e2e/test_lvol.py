"""Volumes, snapshots and clones, through their methods and a guest's disk."""

import os
import random
import struct
import uuid

import pytest

from harness.daemon import RpcError
from harness.disk import DiskError
from harness.load import Load
from harness.lvol import (
    attached,
    clone,
    contents,
    create_store,
    create_volume,
    open_base,
    snapshot,
    store_info,
    used_clusters,
    volumes,
    write,
)
from harness.memory import KIB, MIB
from harness.scsi import attach_scsi, serve_scsi
from harness.serving import BDEV, image_path, iostat
from harness.wait import wait_until

GRANULE = 16 * KIB
INVALID = -32602


def refused(daemon, method, code, words, **params):
    with pytest.raises(RpcError) as failure:
        daemon.rpc(f"bdev_lvol_{method}", **params)
    assert (failure.value.code, words in failure.value.message) == (code, True), failure.value


def details(daemon, name):
    return daemon.rpc("bdev_get_bdevs", name=f"lvs/{name}")[0]["driver_specific"]["lvol"]


def patched(data, offset, patch):
    return data[:offset] + patch + data[offset + len(patch) :]


def test_snapshots_under_a_load_from_every_reactor(start_daemon):
    cores = sorted(os.sched_getaffinity(0))[:2]
    daemon = start_daemon("-m", str(cores).replace(" ", ""))
    create_store(daemon, cluster_sz=128 * KIB)
    create_volume(daemon, "v", 2)
    with attached(daemon, "v", queue_count=2) as disk, Load(disk, depth=32) as load:
        for number in range(6):
            load.wait_for_progress(60)
            snapshot(daemon, "v", f"s{number}")
            if number:
                daemon.rpc("bdev_lvol_delete", name=f"lvs/s{number - 1}")
        daemon.rpc("bdev_lvol_inflate", name="lvs/v")
    daemon.restart()
    open_base(daemon)
    assert contents(daemon, "v") == load.model


def test_replies_have_spdks_shape(daemon):
    create_store(daemon, "malloc")
    store = store_info(daemon)
    assert (store["base_bdev"], store["block_size"], store["cluster_size"]) == (BDEV, 512, MIB)
    name = create_volume(daemon, "v", 2, thin=False)
    assert used_clusters(daemon) == 2
    (bdev,) = daemon.rpc("bdev_get_bdevs", name=name)
    assert (bdev["name"], bdev["aliases"]) == (name, ["lvs/v"])
    assert bdev["product_name"] == "Logical Volume"

    write(daemon, "v", 0, b"x" * 512)
    snapshot(daemon, "v", "s")
    clone(daemon, "s", "c")
    write(daemon, "c", MIB, b"y" * 512)
    assert details(daemon, "s") == {
        "lvol_store_uuid": store["uuid"], "base_bdev": BDEV, "thin_provision": False,
        "num_allocated_clusters": 1, "snapshot": True, "clone": False, "clones": ["v", "c"],
        "esnap_clone": False, "num_own_clusters": 0, "num_shared_clusters": 1, "generation": 0,
    }  # fmt: skip
    assert details(daemon, "v")["base_snapshot"] == "s"
    listed = volumes(daemon)["c"]
    assert listed == {
        "alias": "lvs/c", "uuid": listed["uuid"], "name": "c", "is_thin_provisioned": True,
        "is_snapshot": False, "is_clone": True, "is_esnap_clone": False, "is_degraded": False,
        "num_allocated_clusters": 1, "num_own_clusters": 1, "num_shared_clusters": 1,
        "lvs": {"name": "lvs", "uuid": store["uuid"]},
    }  # fmt: skip


def test_bad_requests_are_refused_and_change_nothing(daemon):
    create_store(daemon, "malloc")
    create_volume(daemon, "v", 2)
    create_volume(daemon, "stranger", 2)
    snapshot(daemon, "v", "s")
    daemon.rpc("bdev_malloc_create", name="m", num_blocks=3000, block_size=512)
    before = volumes(daemon)
    new = {"lvs_name": "lvs", "size_in_mib": 1}
    refused(daemon, "create_lvstore", -19, "no bdev", bdev_name="no", lvs_name="t")
    refused(daemon, "create_lvstore", -1, "claimed", bdev_name=BDEV, lvs_name="t")
    refused(daemon, "create_lvstore", -17, "already", bdev_name="m", lvs_name="lvs")
    refused(daemon, "create_lvstore", -28, "no room", bdev_name="m", lvs_name="t")
    refused(daemon, "create_lvstore", -22, "power", bdev_name="m", lvs_name="t", cluster_sz=5000)
    refused(daemon, "create", -17, "already", lvol_name="v", **new)
    refused(daemon, "create", -22, "63 bytes", lvol_name="x" * 64, **new)
    refused(daemon, "create", -22, "either", lvol_name="x", size_in_mib=1)
    refused(daemon, "create", INVALID, "No space", lvol_name="x", lvs_name="lvs", size_in_mib=99)
    refused(daemon, "resize", INVALID, "at most", name="lvs/v", size_in_mib=1 << 40)
    refused(daemon, "resize", INVALID, "read-only", name="lvs/s", size_in_mib=4)
    refused(daemon, "snapshot", INVALID, "already", lvol_name="lvs/s", snapshot_name="x")
    refused(daemon, "clone", INVALID, "take a snapshot", snapshot_name="lvs/v", clone_name="x")
    refused(
        daemon, "clone_bdev", INVALID, "this store", bdev="lvs/s", lvs_name="lvs", clone_name="x"
    )
    refused(daemon, "rename", INVALID, "already", old_name="lvs/v", new_name="s")
    refused(daemon, "revert", INVALID, "relative", lvol_name="lvs/stranger", snapshot_name="lvs/s")
    refused(daemon, "decouple_parent", INVALID, "no parent", name="lvs/s")
    refused(daemon, "get_changed_ranges", INVALID, "take a snapshot", name="lvs/v")
    refused(daemon, "delete", -19, "no volume", name="m")
    assert volumes(daemon) == before


def test_renames_sizes_and_read_only_are_kept(daemon):
    create_store(daemon)
    name = create_volume(daemon, "v", 3)
    write(daemon, "v", 0, b"x" * 3 * MIB)
    with attached(daemon, "v") as disk:
        refused(daemon, "resize", INVALID, "shrink", name=name, size_in_mib=1)
        daemon.rpc("bdev_lvol_resize", name=name, size_in_mib=4)
        disk.wait_for_config_change()
        assert disk.read(3 * MIB, 512) == bytes(512)
    for size in (1, 2):
        daemon.rpc("bdev_lvol_resize", name=name, size_in_mib=size)
    daemon.rpc("bdev_lvol_set_read_only", name=name)
    daemon.rpc("bdev_lvol_rename", old_name=name, new_name="w")
    daemon.rpc("bdev_lvol_rename_lvstore", old_name="lvs", new_name="pool")
    assert daemon.rpc("bdev_get_bdevs", name=name)[0]["aliases"] == ["pool/w"]
    daemon.kill()
    daemon.start()
    open_base(daemon)
    daemon.rpc("bdev_lvol_rename_lvstore", old_name="pool", new_name="lvs")
    assert used_clusters(daemon) == 1
    with attached(daemon, "w") as disk, pytest.raises(DiskError):
        disk.write(0, bytes(512))
    assert contents(daemon, "w") == b"x" * MIB + bytes(MIB)


def test_a_full_store_fails_only_what_needs_space(daemon):
    create_store(daemon)
    total = store_info(daemon)["total_data_clusters"]
    create_volume(daemon, "thick", 2, thin=False)
    create_volume(daemon, "v", 64)
    with attached(daemon, "v") as disk:
        for cluster in range(total - 2):
            disk.write(cluster * MIB, b"a" * 512)
        with pytest.raises(DiskError):
            disk.write(60 * MIB, b"b" * 512)
        assert "volume store lvs is full" in daemon.log
        disk.write(0, b"c" * MIB)
        write(daemon, "thick", 0, b"t" * 2 * MIB)
        disk.discard(MIB, MIB)
        disk.write(60 * MIB, b"b" * 512)
        assert disk.read(60 * MIB, MIB) == b"b" * 512 + bytes(MIB - 512)

        snapshot(daemon, "v", "s")
        with pytest.raises(DiskError):
            disk.write(0, b"d" * 512)
        daemon.rpc("bdev_lvol_delete", name="lvs/s")
        disk.write(0, b"d" * 512)

        os.truncate(image_path(daemon), 40 * MIB)
        daemon.rpc("bdev_uring_rescan", name=BDEV)
        daemon.rpc("bdev_lvol_grow_lvstore", lvs_name="lvs")
        disk.write(61 * MIB, b"e" * 512)
    daemon.restart()
    open_base(daemon, size=40 * MIB)
    assert store_info(daemon)["free_clusters"] == 7


def test_unmap_frees_space_in_the_store_and_in_its_file(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 1024)
    write(daemon, "v", 0, b"x" * 8 * MIB)
    with attached(daemon, "v") as disk:
        disk.discard(MIB // 2, 1000 * MIB)
    wait_until(lambda: used_clusters(daemon) == 1, "the release of the clusters")
    wait_until(lambda: image_path(daemon).stat().st_blocks * 512 < 3 * MIB, "holes in the file")
    assert contents(daemon, "v", 2 * MIB) == (b"x" * (MIB // 2)).ljust(2 * MIB, b"\0")


def test_scsi_sees_what_is_mapped_and_that_the_store_is_full(daemon):
    create_store(daemon, "malloc")
    create_volume(daemon, "v", 8)
    with attach_scsi(serve_scsi(daemon, "lvs/v")) as disk:
        disk.write(MIB - 512, b"x" * 1024)
        reply = disk.command(b"\x9e\x12" + bytes(11) + b"\xff", read_bytes=255).data
        extents = list(struct.iter_unpack(">QIB3x", reply[8:]))
        assert extents == [(0, 2016, 1), (2016, 64, 0), (2080, 16384 - 2080, 1)]
        create_volume(daemon, "rest", store_info(daemon)["free_clusters"], thin=False)
        with pytest.raises(DiskError) as failure:
            disk.write(4 * MIB, b"x" * 512)
        assert failure.value.status == 0x072707, "space allocation failed"


def test_nightly_snapshots_do_not_spread_a_cluster_over_many(daemon):
    create_store(daemon, "malloc")
    create_volume(daemon, "v", 1)
    data, kept = random.randbytes(MIB), {}
    with attached(daemon, "v") as disk:
        disk.write(0, data)
        for night in range(20):
            snapshot(daemon, "v", f"s{night}")
            kept[f"s{night}"] = data
            data = patched(data, night * GRANULE, random.randbytes(4 * KIB))
            before = iostat(daemon)["bytes_written"]
            disk.write(night * GRANULE, data[night * GRANULE :][: 4 * KIB])
            assert iostat(daemon)["bytes_written"] - before <= 64 * KIB
            if night >= 2:
                daemon.rpc("bdev_lvol_delete", name=f"lvs/s{night - 2}")
                del kept[f"s{night - 2}"]
            assert used_clusters(daemon) <= 1 + len(kept)
    for name, expected in kept.items():
        assert contents(daemon, name) == expected
        daemon.rpc("bdev_lvol_delete", name=f"lvs/{name}")
    assert (used_clusters(daemon), contents(daemon, "v")) == (1, data)


def test_revert_keeps_the_uuid_and_waits_for_the_guest_to_go(daemon):
    create_store(daemon, "malloc")
    name = create_volume(daemon, "v", 2)
    write(daemon, "v", 0, b"old!" * 128)
    snapshot(daemon, "v", "s")
    with attached(daemon, "v") as disk:
        disk.write(0, b"new!" * 512)
        refused(daemon, "revert", INVALID, "in use", lvol_name=name, snapshot_name="lvs/s")
    daemon.rpc("bdev_lvol_revert", lvol_name=name, snapshot_name="lvs/s")
    assert contents(daemon, "v", 1024) == b"old!" * 128 + bytes(512)
    assert (volumes(daemon)["v"]["uuid"], used_clusters(daemon)) == (name, 1)


def test_changed_ranges_come_in_pages(daemon):
    create_store(daemon, "malloc")
    create_volume(daemon, "v", 8)
    write(daemon, "v", 0, b"x" * 2 * MIB)
    snapshot(daemon, "v", "a")
    with attached(daemon, "v") as disk:
        disk.discard(0, GRANULE)
        disk.write(MIB - 512, b"y" * 1024)
        disk.write(8 * MIB - 512, b"z" * 512)
    snapshot(daemon, "v", "b")

    def ranges(**params):
        reply = daemon.rpc("bdev_lvol_get_changed_ranges", name="lvs/b", **params)
        return [(r["offset"], r["length"]) for r in reply["ranges"]], reply.get("next_offset")

    last = (8 * MIB - GRANULE, GRANULE)
    first_page = [(0, GRANULE), (MIB - GRANULE, 2 * GRANULE)]
    assert ranges(since="lvs/a", max_ranges=2) == (first_page, last[0])
    assert ranges(since="lvs/a", offset=last[0]) == ([last], None)
    assert ranges() == ([(GRANULE, 2 * MIB - GRANULE), last], None)
    assert ranges(since="lvs/b") == ranges(offset=1 << 62) == ([], None)


@pytest.mark.parametrize("method", ["inflate", "decouple_parent"])
def test_a_clone_of_an_image(daemon, method):
    image, data = daemon.dir / "golden.img", random.randbytes(2 * MIB)
    image.write_bytes(data)
    golden = {"name": "golden", "filename": str(image), "uuid": str(uuid.uuid4())}
    create_store(daemon)
    daemon.rpc("bdev_uring_create", **golden)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="golden", lvs_name="lvs", clone_name="c")
    assert details(daemon, "c")["external_snapshot_name"] == golden["uuid"]
    daemon.rpc("bdev_lvol_resize", name="lvs/c", size_in_mib=3)
    with attached(daemon, "c") as disk:
        disk.write(512, b"x" * 512)
        disk.write_zeroes(MIB - 512, GRANULE + 1024)
    expected = patched(patched(data, 512, b"x" * 512), MIB - 512, bytes(GRANULE + 1024)) + bytes(
        MIB
    )
    snapshot(daemon, "c", "s")

    daemon.restart()
    open_base(daemon)
    assert volumes(daemon)["c"]["is_degraded"]
    refused(daemon, "inflate", INVALID, "lacks its external snapshot", name="lvs/c")
    daemon.rpc("bdev_uring_create", **golden)
    assert contents(daemon, "s") == expected
    if method == "decouple_parent":
        daemon.rpc("bdev_lvol_decouple_parent", name="lvs/c")
    daemon.rpc(f"bdev_lvol_{method}", name="lvs/c")
    daemon.rpc("bdev_uring_delete", name="golden")
    assert [v["is_degraded"] for v in volumes(daemon).values()] == [False, True]
    assert details(daemon, "c")["thin_provision"] == (method != "inflate")
    daemon.rpc("bdev_lvol_delete", name="lvs/s")
    assert (contents(daemon, "c"), image.read_bytes()) == (expected, data)
