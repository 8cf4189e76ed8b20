"""Inflating, decoupling, merging and reverting, beside guests and other operations."""

import os
import random
import uuid

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.host import CORES, cpu_seconds, mask
from harness.jobs import in_background, running
from harness.load import Load
from harness.lvol import (
    attached,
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
from harness.serving import BDEV, CONTROLLER, create_bdev, image_path, iostat, serve_blk
from harness.wait import wait_until

GRANULE = 16 * KIB
IMAGE_UUID = str(uuid.uuid4())


def open_image(daemon):
    path = str(image_path(daemon, "image"))
    daemon.rpc("bdev_uring_create", name="image", filename=path, uuid=IMAGE_UUID)


def clone_image(daemon, size=4 * MIB, name="image"):
    """Makes the volume "c", and returns its contents."""
    data = random.Random(1).randbytes(size)
    image_path(daemon, "image").write_bytes(data)
    open_image(daemon)
    if name != "image":
        daemon.rpc("bdev_error_create", base_name="image")
    daemon.rpc("bdev_lvol_clone_bdev", bdev=name, lvs_name="lvs", clone_name="c")
    return data


def hold_one_read(daemon, bdev):
    daemon.rpc("bdev_error_inject_error", name=bdev, io_type="read", error_type="pending", num=1)


def release_read(daemon, bdev):
    daemon.rpc("bdev_error_resume_pending", name=bdev)


def clone_with_one_read_held(daemon):
    create_store(daemon)
    data = clone_image(daemon, name="EE_image")
    daemon.rpc("bdev_reset_iostat")
    hold_one_read(daemon, "EE_image")
    return data


def test_decoupling_takes_only_what_the_image_uses(daemon):
    """The image is larger than the store."""
    create_store(daemon)
    spots = {0: b"a" * 512, 700 * MIB - 512: b"b" * 1024, 2048 * MIB - 512: b"c" * 512}
    with image_path(daemon, "image").open("wb") as image:
        for offset, data in {**spots, 100 * MIB: bytes(8 * MIB)}.items():
            os.pwrite(image.fileno(), data, offset)
    open_image(daemon)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="lvs", clone_name="c")
    daemon.rpc("bdev_lvol_decouple_parent", name="lvs/c")
    assert iostat(daemon, "image")["bytes_read"] < 16 * MIB
    daemon.rpc("bdev_uring_delete", name="image")
    assert used_clusters(daemon) == 4
    with attached(daemon, "c") as disk:
        assert {offset: disk.read(offset, len(data)) for offset, data in spots.items()} == spots
        assert disk.read(100 * MIB, MIB) == disk.read(MIB, MIB) == bytes(MIB)


def test_a_copy_that_cannot_fit_takes_no_space(daemon):
    create_store(daemon)
    create_bdev(daemon, "null", "image", size=64 * MIB)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="lvs", clone_name="c")
    daemon.rpc("bdev_reset_iostat")
    for method in ("inflate", "decouple_parent"):
        with pytest.raises(RpcError, match="no room for a full copy"):
            daemon.rpc(f"bdev_lvol_{method}", name="lvs/c")
    assert iostat(daemon, "image")["bytes_read"] == used_clusters(daemon) == 0


def test_an_inflation_that_waits_for_its_image_holds_up_nobody(daemon):
    data = bytearray(clone_with_one_read_held(daemon))
    with in_background(daemon, "bdev_lvol_inflate", name="lvs/c") as inflating:
        wait_until(lambda: iostat(daemon, "image")["bytes_read"] == 3 * MIB, "the other reads")
        create_volume(daemon, "other", 2)
        write(daemon, "other", 0, b"x" * 512)
        snapshot(daemon, "other", "s")
        daemon.rpc("bdev_lvol_delete", name="lvs/s")
        # The guest overtakes the copy, in whichever cluster that is waiting for.
        with attached(daemon, "c") as disk:
            for start in range(0, len(data), MIB):
                disk.write(start + 512, b"y" * 512)
                disk.write_zeroes(start + 2 * GRANULE, GRANULE)
                data[start + 512 : start + 1024] = b"y" * 512
                data[start + 2 * GRANULE : start + 3 * GRANULE] = bytes(GRANULE)
        assert not inflating.done()
        release_read(daemon, "EE_image")
        assert inflating.result() is True
    daemon.rpc("bdev_uring_delete", name="image")
    assert contents(daemon, "c") == data


@pytest.mark.slow
def test_a_first_write_that_waits_for_its_image_holds_up_no_neighbours_snapshot(daemon):
    data = clone_with_one_read_held(daemon)
    create_volume(daemon, "other", 1)
    with attached(daemon, "c") as disk:
        stuck = disk.submit_write(512, b"y" * 512)
        disk.write(GRANULE, b"z" * GRANULE)  # to the same new cluster, with no read
        snapshot(daemon, "other", "s")
        write(daemon, "other", 0, b"x" * MIB)
        assert not stuck.done
        release_read(daemon, "EE_image")
        disk.result(stuck)
        expected = data[:512] + b"y" * 512 + data[1024:GRANULE] + b"z" * GRANULE
        assert disk.read(0, MIB) == expected + data[2 * GRANULE : MIB]
    assert used_clusters(daemon) == 2
    assert contents(daemon, "other") == b"x" * MIB


def test_a_change_of_the_same_volume_waits_for_its_job(daemon):
    data = clone_with_one_read_held(daemon)
    with (
        running(daemon, "bdev_lvol_inflate", name="lvs/c") as job,
        in_background(daemon, "bdev_lvol_snapshot", lvol_name="lvs/c", snapshot_name="s") as later,
    ):
        job.await_progress()
        create_volume(daemon, "other", 1)
        assert not later.done()
        release_read(daemon, "EE_image")
        later.result()
    daemon.rpc("bdev_uring_delete", name="image")
    assert contents(daemon, "s") == data


def test_a_volumes_limit_and_counters_are_its_guests_alone(daemon):
    create_store(daemon)
    clone_image(daemon)
    daemon.rpc("bdev_set_qos_limit", name="lvs/c", rw_mbytes_per_sec=1)
    before = iostat(daemon, "lvs/c")
    daemon.rpc("bdev_lvol_inflate", name="lvs/c")
    assert iostat(daemon, "lvs/c") == before


def test_an_inflation_ends_at_a_stop(daemon):
    """Reading this image would take a day."""
    create_bdev(daemon, "null", "base", size=1 << 41)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="lvs")
    create_bdev(daemon, "null", "image", size=1 << 40)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="lvs", clone_name="c")
    with in_background(daemon, "bdev_lvol_inflate", name="lvs/c"):
        wait_until(lambda: iostat(daemon, "image")["bytes_read"], "the copy to begin")
        daemon.stop()
    assert "still stopping" not in daemon.log


def test_an_images_rate_limit_does_not_hold_up_a_cancel(daemon):
    """With granules of 16 MiB, the reads under way would take that limit two minutes."""
    create_bdev(daemon, "null", "base", size=16 << 30)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="lvs", cluster_sz=1 << 30)
    create_bdev(daemon, "null", "image", size=1 << 30)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="lvs", clone_name="c")
    daemon.rpc("bdev_set_qos_limit", name="image", r_mbytes_per_sec=1)
    with running(daemon, "bdev_lvol_decouple_parent", name="lvs/c") as job:
        job.await_progress()
        daemon.rpc("bdev_job_cancel", id=job.id)
    assert job.listed["state"] == "cancelled"


@pytest.mark.parametrize("end", ["cancel", "stop", "kill"])
def test_an_inflation_goes_on_from_where_it_ended(daemon, end):
    create_store(daemon)
    data = clone_image(daemon, 24 * MIB)
    with running(daemon, "bdev_lvol_inflate", name="lvs/c", mbytes_per_sec=1) as job:
        job.await_progress()
        if end == "cancel":
            daemon.rpc("bdev_job_cancel", id=job.id)
        getattr(daemon, end.replace("cancel", "stop"))()
    daemon.start()
    open_image(daemon)
    open_base(daemon)
    assert volumes(daemon)["c"]["is_esnap_clone"]
    daemon.rpc("bdev_reset_iostat")
    daemon.rpc("bdev_lvol_inflate", name="lvs/c")
    assert iostat(daemon, "image")["bytes_read"] < len(data)
    daemon.rpc("bdev_uring_delete", name="image")
    assert contents(daemon, "c") == data


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("bdev_lvol_delete", {"name": "lvs/c"}),
        ("bdev_lvol_delete_lvstore", {"lvs_name": "lvs"}),
        ("bdev_uring_delete", {"name": BDEV}),
        ("bdev_uring_delete", {"name": "image"}),
    ],
)
def test_a_job_fails_when_what_it_uses_is_deleted(daemon, method, params):
    create_store(daemon)
    clone_image(daemon, 24 * MIB)
    with running(daemon, "bdev_lvol_decouple_parent", name="lvs/c", mbytes_per_sec=1) as job:
        job.await_progress()
        daemon.rpc(method, **params)
        with pytest.raises(RpcError, match="is being removed"):
            job.call.result()
    assert job.listed["state"] == "failed"


def test_a_merge_that_waits_for_its_copy_holds_up_nobody(daemon):
    daemon.rpc("bdev_error_create", base_name=open_base(daemon))
    base = f"EE_{BDEV}"
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="lvs")
    for name in ("v", "other"):
        create_volume(daemon, name, 3)
        write(daemon, name, 0, b"a" * MIB)
    snapshot(daemon, "v", "s")
    for granule in (0, 2):
        write(daemon, "v", granule * GRANULE, b"b" * GRANULE)
    with attached(daemon, "v") as disk, attached(daemon, "other") as other:
        daemon.rpc("bdev_reset_iostat")
        hold_one_read(daemon, base)
        with in_background(daemon, "bdev_lvol_delete", name="lvs/s") as deleting:
            wait_until(lambda: iostat(daemon)["bytes_read"] == GRANULE, "the merge's other read")
            overwrite = disk.submit_write(0, b"c" * GRANULE)
            for each in (other, disk):
                each.write(2 * MIB, b"d" * GRANULE)
                each.flush()
                assert each.read(GRANULE, 512) == b"a" * 512
            other.write(0, b"d" * 512)
            assert not deleting.done()
            release_read(daemon, base)
            deleting.result()
        disk.result(overwrite)
        expected = b"".join(letter * GRANULE for letter in (b"c", b"a", b"b")).ljust(MIB, b"a")
        assert disk.read(0, MIB) == expected
    assert volumes(daemon)["v"]["num_own_clusters"] == 2
    assert [(job["kind"], job["state"]) for job in daemon.rpc("bdev_get_jobs")] == [
        ("merge", "done")
    ]


@pytest.mark.slow
def test_deleting_a_snapshot_passes_over_unwritten_space(daemon):
    """To visit these 2^28 clusters takes many seconds."""
    open_base(daemon, size=128 * MIB)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs")
    create_volume(daemon, "v", 1 << 28)
    last = ((1 << 28) - 1) * MIB
    write(daemon, "v", last, b"a" * 2 * GRANULE)
    snapshot(daemon, "v", "s")
    write(daemon, "v", last, b"b" * GRANULE)
    before = cpu_seconds(daemon)
    daemon.rpc("bdev_lvol_delete", name="lvs/s")
    assert cpu_seconds(daemon) - before < 2
    assert volumes(daemon)["v"]["num_own_clusters"] == 1


@pytest.mark.slow
def test_copying_in_and_merging_at_once_under_a_load_from_every_reactor(start_daemon):
    daemon = start_daemon("-m", mask(CORES))
    create_store(daemon, cluster_sz=128 * KIB)
    clone_image(daemon, 2 * MIB)
    with attached(daemon, "c", queue_count=2) as disk, Load(disk, depth=8) as load:
        for round_ in range(3):
            for name in ("first", "second"):
                load.wait_for_progress(30)
                snapshot(daemon, "c", name)
            with running(
                daemon, "bdev_lvol_inflate", name="lvs/c", mbytes_per_sec=4 << round_
            ) as job:
                for name in ("second", "first"):
                    load.wait_for_progress(10)
                    daemon.rpc("bdev_lvol_delete", name=f"lvs/{name}")
                job.call.result()
    daemon.restart()
    open_base(daemon)
    assert contents(daemon, "c") == load.model
    daemon.stop()
    assert store_tool("check", image_path(daemon)).returncode == 0


def clone_snapshot_and_inflate(daemon):
    create_store(daemon)
    data = clone_image(daemon)
    snapshot(daemon, "c", "s")
    daemon.rpc("bdev_lvol_inflate", name="lvs/c")
    write(daemon, "c", 0, b"x" * MIB)
    return data


def revert(daemon):
    daemon.rpc("bdev_lvol_revert", lvol_name="lvs/c", snapshot_name="lvs/s")


def test_a_volume_keeps_its_bdev_when_a_revert_gives_it_an_image(daemon):
    data = clone_snapshot_and_inflate(daemon)
    daemon.rpc("bdev_set_qos_limit", name="lvs/c", rw_ios_per_sec=100_000)
    path = serve_blk(daemon, "lvs/c")
    revert(daemon)
    with attach_blk(path) as disk:
        assert read_all(disk, len(data)) == data
    (bdev,) = daemon.rpc("bdev_get_bdevs", name="lvs/c")
    assert bdev["assigned_rate_limits"]["rw_ios_per_sec"] == 100_000


def test_a_revert_is_refused_while_the_snapshots_image_is_missing(daemon):
    clone_snapshot_and_inflate(daemon)
    daemon.rpc("bdev_uring_delete", name="image")
    with pytest.raises(RpcError, match=f"cannot revert volume lvs/c: .*{IMAGE_UUID}"):
        revert(daemon)
    assert contents(daemon, "c", MIB) == b"x" * MIB


def test_a_revert_counts_the_images_height(daemon):
    def stack(base, count):
        for _ in range(count):
            daemon.rpc("bdev_error_create", base_name=base)
            base = f"EE_{base}"
        return base

    create_store(daemon)
    image = stack(create_bdev(daemon, name="image", size=MIB), 4)
    daemon.rpc("bdev_lvol_clone_bdev", bdev=image, lvs_name="lvs", clone_name="c")
    snapshot(daemon, "c", "s")
    daemon.rpc("bdev_lvol_inflate", name="lvs/c")
    top = stack("lvs/c", 3)
    with pytest.raises(RpcError, match=f"{top} would top a stack of more than 8"):
        revert(daemon)
    daemon.rpc("bdev_error_delete", name=top)
    revert(daemon)
    with attach_blk(serve_blk(daemon, top.removeprefix("EE_"), readonly=True)) as disk:
        assert disk.read(0, 512) == bytes(512)
    daemon.rpc("vhost_delete_controller", ctrlr=CONTROLLER)
    with pytest.raises(RpcError, match="at most 8"):
        stack(top.removeprefix("EE_"), 1)


def test_a_revert_is_refused_under_a_copy(daemon):
    clone_snapshot_and_inflate(daemon)
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, name="to"))
    daemon.rpc("bdev_error_inject_error", name="EE_to", io_type="write", error_type="pending")
    with in_background(daemon, "bdev_copy", src_name="lvs/c", dst_name="EE_to"):
        wait_until(lambda: iostat(daemon, "lvs/c")["bytes_read"] >= MIB, "the copy to begin")
        with pytest.raises(RpcError, match="claimed by a copy"):
            revert(daemon)


def test_a_volume_that_could_not_be_made_read_only_says_so(daemon):
    daemon.rpc("bdev_error_create", base_name=open_base(daemon))
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=f"EE_{BDEV}", lvs_name="lvs")
    create_volume(daemon, "v", 1)
    daemon.rpc("bdev_error_inject_error", name=f"EE_{BDEV}", io_type="write", error_type="failure")
    with pytest.raises(RpcError):
        daemon.rpc("bdev_lvol_set_read_only", name="lvs/v")
    assert daemon.rpc("bdev_get_bdevs", name="lvs/v")[0]["supported_io_types"]["write"]
