"""Streaming a clone of an external snapshot. test/tools/lvsim cuts the power under it."""

import errno
import json
import os
import random
import uuid

import pytest

from harness.daemon import RpcError
from harness.host import CORES, mask
from harness.load import Load
from harness.lvol import (
    attached,
    clone,
    contents,
    create_faulty_store,
    create_store,
    create_volume,
    open_base,
    snapshot,
    store_tool,
    used_clusters,
    volumes,
    write,
)
from harness.memory import KIB, MIB
from harness.move import make_ready
from harness.page import Page
from harness.serving import BDEV, create_bdev, image_path, iostat
from harness.wait import wait_until

IMAGE_UUID = str(uuid.uuid4())
LONG = 20 * MIB  # which takes a third of a minute at the lowest rate


def open_image(daemon):
    path = str(image_path(daemon, "image"))
    daemon.rpc("bdev_uring_create", name="image", filename=path, uuid=IMAGE_UUID, block_size=512)


def clone_image(daemon, size=LONG, name="image"):
    """Makes the volume "c", and returns the image's contents."""
    data = random.Random(1).randbytes(size)
    image_path(daemon, "image").write_bytes(data)
    open_image(daemon)
    if name != "image":
        daemon.rpc("bdev_error_create", base_name="image")
    daemon.rpc("bdev_lvol_clone_bdev", bdev=name, lvs_name="lvs", clone_name="c")
    return data


def stream(daemon, volume="c", rate=0):
    return daemon.rpc("bdev_lvol_start_stream", name=f"lvs/{volume}", mbytes_per_sec=rate)


def listed(daemon, job):
    return daemon.rpc("bdev_get_jobs", id=job)[0]


def await_note(daemon, job, words):
    wait_until(lambda: words in listed(daemon, job).get("note", ""), f"the note '{words}'")


def await_copies(daemon, volume, clusters=1):
    wait_until(lambda: volumes(daemon)[volume]["num_own_clusters"] >= clusters, "a copy")


def await_end(daemon, job):
    wait_until(lambda: listed(daemon, job)["state"] != "running", "the job's end")
    return listed(daemon, job)


def finish(daemon, job):
    """Returns its note."""
    daemon.rpc("bdev_job_set_rate", id=job, mbytes_per_sec=0)
    ended = await_end(daemon, job)
    assert ended["state"] == "done"
    return ended.get("note")


def delete_image(daemon):
    daemon.rpc("bdev_uring_delete", name="image")
    assert not any(volume["is_degraded"] for volume in volumes(daemon).values())


def restart(daemon, how):
    getattr(daemon, how)()
    daemon.start()
    open_base(daemon)


def test_a_stream_skips_holes_and_zeros(daemon):
    """The image is larger than the store, and ends within a granule."""
    create_store(daemon)
    spots = {0: b"a" * 512, 700 * MIB - 512: b"b" * 1024, 2048 * MIB + 1024: b"c" * 512}
    with image_path(daemon, "image").open("wb") as image:
        for offset, data in {**spots, 100 * MIB: bytes(8 * MIB)}.items():
            os.pwrite(image.fileno(), data, offset)
    open_image(daemon)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="lvs", clone_name="c")
    assert volumes(daemon)["c"]["external_snapshot_name"] == IMAGE_UUID
    job = await_end(daemon, stream(daemon))
    assert (job["kind"], job["state"], job["dst_name"]) == ("stream", "done", "lvs/c")
    assert job["note"] == f"no volume of an open store needs the external snapshot {IMAGE_UUID}"
    assert iostat(daemon, "image")["bytes_read"] < 16 * MIB
    delete_image(daemon)
    assert used_clusters(daemon) == 4
    assert volumes(daemon)["c"]["is_thin_provisioned"]
    with attached(daemon, "c") as disk:
        assert {offset: disk.read(offset, len(data)) for offset, data in spots.items()} == spots
    restart(daemon, "kill")
    assert daemon.rpc("bdev_get_jobs") == []


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stop", "kill"])
def test_it_resumes_with_its_rate_when_the_image_comes_late(daemon, how):
    create_store(daemon)
    data = clone_image(daemon)
    job = stream(daemon, rate=2)
    daemon.rpc("bdev_job_set_rate", id=job, mbytes_per_sec=1)
    await_copies(daemon, "c")
    restart(daemon, how)
    job = volumes(daemon)["c"]["stream_job_id"]
    await_note(daemon, job, f"waits for the external snapshot {IMAGE_UUID}")
    assert listed(daemon, job)["mbytes_per_sec"] == 1
    open_image(daemon)
    finish(daemon, job)
    assert iostat(daemon, "image")["bytes_read"] < LONG
    delete_image(daemon)
    assert contents(daemon, "c") == data


def test_it_outlasts_its_image_going_and_coming(daemon):
    create_store(daemon)
    data = clone_image(daemon)
    job = stream(daemon, rate=1)
    await_copies(daemon, "c")
    daemon.rpc("bdev_uring_delete", name="image")
    await_note(daemon, job, "waits for the external snapshot")
    open_image(daemon)
    finish(daemon, job)
    delete_image(daemon)
    assert contents(daemon, "c") == data


@pytest.mark.parametrize("image_is_there", [True, False])
def test_a_cancel_is_remembered(daemon, image_is_there):
    create_store(daemon)
    data = clone_image(daemon)
    job = stream(daemon, rate=1)
    await_copies(daemon, "c")
    if not image_is_there:
        daemon.rpc("bdev_uring_delete", name="image")
    daemon.rpc("bdev_job_cancel", id=job)
    assert listed(daemon, job)["state"] == "cancelled"
    restart(daemon, "kill")
    open_image(daemon)
    assert daemon.rpc("bdev_get_jobs") == []
    assert volumes(daemon)["c"]["is_esnap_clone"]
    assert contents(daemon, "c") == data


def test_a_cancel_that_cannot_be_remembered_says_so(daemon):
    base = create_faulty_store(daemon)
    clone_image(daemon)
    job = stream(daemon, rate=1)
    daemon.rpc("bdev_error_inject_error", name=base, io_type="flush", error_type="failure", num=99)
    daemon.rpc("bdev_job_cancel", id=job)
    assert "it will resume when the store is next opened" in listed(daemon, job)["note"]


@pytest.mark.slow
def test_snapshots_do_not_wait_for_it_and_share_one_copy(daemon):
    create_store(daemon)
    expected = {"c": bytearray(clone_image(daemon))}

    def change(offset, letter):
        write(daemon, "c", offset, letter * 16 * KIB)
        expected["c"][offset : offset + 16 * KIB] = letter * 16 * KIB

    def take(name):
        snapshot(daemon, "c", name)
        expected[name] = bytes(expected["c"])

    change(LONG - MIB, b"a")
    job = stream(daemon, rate=1)
    await_copies(daemon, "c", 2)
    take("first")
    change(LONG - 2 * MIB, b"b")
    take("second")
    await_note(daemon, job, "copies into volume first")
    assert "no volume of an open store needs" in finish(daemon, job)
    assert iostat(daemon, "image")["bytes_read"] < LONG + 2 * MIB
    delete_image(daemon)
    assert used_clusters(daemon) <= LONG // MIB + 4  # some are in two halves
    changed = daemon.rpc("bdev_lvol_get_changed_ranges", name="lvs/second", since="lvs/first")
    assert changed["ranges"] == [{"offset": LONG - 2 * MIB, "length": 16 * KIB}]
    restart(daemon, "kill")
    assert {name: contents(daemon, name) for name in expected} == expected


@pytest.mark.slow
def test_deleting_the_snapshot_that_it_fills_loses_nothing(daemon):
    create_store(daemon)
    data = clone_image(daemon)
    snapshot(daemon, "c", "s")
    job = stream(daemon, rate=1)
    await_copies(daemon, "s", 2)
    daemon.rpc("bdev_lvol_delete", name="lvs/s")
    assert volumes(daemon)["c"]["num_own_clusters"] >= 2
    finish(daemon, job)
    assert iostat(daemon, "image")["bytes_read"] < LONG + MIB
    delete_image(daemon)
    assert contents(daemon, "c") == data


def test_it_names_those_that_still_need_the_image(daemon):
    create_store(daemon)
    data = clone_image(daemon, 4 * MIB)
    snapshot(daemon, "c", "s")
    clone(daemon, "s", "sibling")
    assert "is still needed by lvs/sibling;" in await_end(daemon, stream(daemon))["note"]
    assert "no volume of" in await_end(daemon, stream(daemon, "sibling"))["note"]
    assert iostat(daemon, "image")["bytes_read"] < len(data) + MIB
    delete_image(daemon)
    assert used_clusters(daemon) == 4
    assert contents(daemon, "sibling") == data


def test_two_streams_take_turns_at_a_snapshot_that_they_share(daemon):
    create_store(daemon)
    data = clone_image(daemon)
    snapshot(daemon, "c", "s")
    clone(daemon, "s", "sibling")
    first, second = stream(daemon, rate=1), stream(daemon, "sibling")
    await_note(daemon, second, "waits for another job on volume s")
    daemon.rpc("bdev_lvol_delete", name="lvs/c")
    assert "is being deleted" in await_end(daemon, first)["error"]
    assert await_end(daemon, second)["state"] == "done"
    delete_image(daemon)
    assert contents(daemon, "sibling") == data


@pytest.mark.slow
def test_other_changes_do_not_wait_for_it(daemon):
    create_store(daemon)
    data = clone_image(daemon)
    job = stream(daemon, rate=1)
    await_copies(daemon, "c")
    daemon.rpc("bdev_lvol_resize", name="lvs/c", size_in_mib=18)
    daemon.rpc("bdev_lvol_resize", name="lvs/c", size_in_mib=19)
    snapshot(daemon, "c", "s")
    write(daemon, "c", 0, b"x" * 512)
    daemon.rpc("bdev_lvol_revert", lvol_name="lvs/c", snapshot_name="lvs/s")
    daemon.rpc("bdev_lvol_rename", old_name="lvs/s", new_name="t")
    daemon.rpc("bdev_lvol_delete", name="lvs/t")
    assert listed(daemon, job)["state"] == "running"
    daemon.rpc("bdev_lvol_inflate", name="lvs/c")
    assert await_end(daemon, job)["state"] == "done"
    delete_image(daemon)
    assert contents(daemon, "c") == data[: 18 * MIB] + bytes(MIB)


@pytest.mark.slow
def test_it_says_what_is_wrong_and_tries_again(daemon):
    create_store(daemon)
    data = clone_image(daemon, 8 * MIB, name="EE_image")
    create_volume(daemon, "hog", 24, thin=False)
    job = stream(daemon)
    await_note(daemon, job, "no room for a full copy")
    assert used_clusters(daemon) == 24
    failure = {"io_type": "read", "error_type": "failure", "num": 1 << 20}
    daemon.rpc("bdev_error_inject_error", name="EE_image", **failure)
    daemon.rpc("bdev_lvol_delete", name="lvs/hog")
    await_note(daemon, job, "cannot read bdev lvs/c")
    daemon.rpc("bdev_error_inject_error", name="EE_image", io_type="clear", error_type="failure")
    assert await_end(daemon, job)["state"] == "done"
    delete_image(daemon)
    assert contents(daemon, "c") == data


def test_an_image_that_does_not_answer_holds_up_no_snapshot(daemon):
    create_store(daemon)
    data = clone_image(daemon, 4 * MIB, name="EE_image")
    daemon.rpc("bdev_reset_iostat")
    daemon.rpc("bdev_error_inject_error", name="EE_image", io_type="read", error_type="pending")
    job = stream(daemon)
    wait_until(lambda: iostat(daemon, "image")["bytes_read"] == 3 * MIB, "the other reads")
    snapshot(daemon, "c", "s")
    create_volume(daemon, "other", 1)
    write(daemon, "other", 0, b"x" * 512)
    assert listed(daemon, job)["state"] == "running"
    daemon.rpc("bdev_error_resume_pending", name="EE_image")
    assert await_end(daemon, job)["state"] == "done"
    delete_image(daemon)
    assert contents(daemon, "c") == contents(daemon, "s") == data


def test_it_ends_with_its_store_and_returns_with_it(daemon):
    create_store(daemon)
    clone_image(daemon)
    job = stream(daemon, rate=1)
    daemon.rpc("bdev_uring_delete", name=BDEV)
    assert await_end(daemon, job)["state"] == "failed"
    open_base(daemon)
    job = volumes(daemon)["c"]["stream_job_id"]
    daemon.rpc("bdev_lvol_delete_lvstore", lvs_name="lvs")
    assert await_end(daemon, job)["state"] == "failed"


def test_clones_follow_an_image_that_is_moved_under_a_stream(daemon):
    create_store(daemon)
    data = clone_image(daemon, LONG - 512)
    job = stream(daemon, rate=1)
    new = {"name": "new", "filename": str(image_path(daemon, "new")), "uuid": str(uuid.uuid4())}
    image_path(daemon, "new").write_bytes(b"!" * (LONG + MIB))
    daemon.rpc("bdev_uring_create", block_size=512, **new)
    move = make_ready(daemon, "image", "new")
    snapshot(daemon, "c", "s")
    assert {each["external_snapshot_name"] for each in volumes(daemon).values()} == {IMAGE_UUID}
    daemon.rpc("bdev_job_complete", id=move)
    assert await_end(daemon, move)["state"] == "done"
    delete_image(daemon)
    assert listed(daemon, job)["state"] == "running"
    restart(daemon, "kill")
    daemon.rpc("bdev_uring_create", block_size=512, **new)
    assert contents(daemon, "c") == contents(daemon, "s") == data + bytes(512)


def test_refusals(daemon):
    create_store(daemon)
    clone_image(daemon)
    create_volume(daemon, "plain", 1)
    job = stream(daemon, rate=1)
    for name, code, words in [
        ("none", -errno.ENODEV, "no volume 'lvs/none'"),
        ("plain", -errno.EINVAL, "needs no external snapshot"),
        ("c", -errno.EALREADY, f"is being streamed by job {job}"),
    ]:
        with pytest.raises(RpcError, match=words) as refusal:
            stream(daemon, name)
        assert refusal.value.code == code


@pytest.mark.slow
def test_under_a_load_from_every_reactor_and_a_rotation_of_snapshots(start_daemon):
    daemon = start_daemon("-m", mask(CORES))
    create_store(daemon, cluster_sz=64 * KIB)
    clone_image(daemon, 6 * MIB - 1536)
    with attached(daemon, "c", queue_count=2) as disk, Load(disk, size=6 * MIB, depth=8) as load:
        snapshot(daemon, "c", "s0")
        job = stream(daemon, rate=4)
        for round_ in range(1, 6):
            load.wait_for_progress(30)
            snapshot(daemon, "c", f"s{round_}")
            daemon.rpc("bdev_lvol_delete", name=f"lvs/s{round_ - 1}")
        assert await_end(daemon, job)["state"] == "done"
        delete_image(daemon)
        load.wait_for_progress(30)
    restart(daemon, "kill")
    assert contents(daemon, "c") == load.model
    daemon.stop()
    assert store_tool("check", image_path(daemon)).returncode == 0


@pytest.mark.parametrize("then", ["bdev_lvol_inflate", "bdev_lvol_decouple_parent", "resize"])
def test_an_image_may_end_within_a_block_of_the_store(daemon, then):
    create_bdev(daemon, "malloc", "base", size=16 * MIB, block_bytes=4096)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="lvs")
    size = MIB + 16 * KIB + 4096 + 1536
    data = bytearray(clone_image(daemon, size).ljust(2 * MIB, b"\0"))
    assert contents(daemon, "c") == data
    snapshot(daemon, "c", "s")

    # What is added to the file later is not part of the clone.
    daemon.rpc("bdev_uring_delete", name="image")
    with image_path(daemon, "image").open("ab") as image:
        image.write(b"!" * 2 * MIB)
    open_image(daemon)
    for offset in (MIB + 16 * KIB, MIB + 64 * KIB):  # in the granule of the end, and beyond it
        write(daemon, "c", offset, b"w" * 4096)
        data[offset : offset + 4096] = b"w" * 4096
    assert contents(daemon, "c") == data
    if then == "resize":
        daemon.rpc("bdev_lvol_resize", name="lvs/c", size_in_mib=3)
        assert contents(daemon, "c") == data + bytes(MIB)
        for size_in_mib in (1, 2):
            daemon.rpc("bdev_lvol_resize", name="lvs/c", size_in_mib=size_in_mib)
        assert contents(daemon, "c") == data[:MIB] + bytes(MIB)
    else:
        daemon.rpc("bdev_lvol_delete", name="lvs/s")
        daemon.rpc(then, name="lvs/c")
        delete_image(daemon)
        assert contents(daemon, "c") == data


@pytest.mark.slow
def test_the_manuals_page(daemon, tmp_path):
    for store in ("pool", "far"):
        base = create_bdev(daemon, "malloc", f"{store}-base", size=32 * MIB)
        daemon.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name=store)
    for name in ("db-data", "db-log"):
        daemon.rpc(
            "bdev_lvol_create", lvs_name="pool", lvol_name=name, size_in_mib=16, thin_provision=True
        )
    data = random.Random(1).randbytes(3 * MIB + 4096)
    (tmp_path / "debian.raw").write_bytes(data)
    page = Page("snapshots.md", daemon, paths={"/srv/images": tmp_path})
    write(daemon, "pool/db-data", 0, b"a" * MIB)
    assert len(page.run("Several disks at one instant").split()) == 2
    write(daemon, "pool/db-data", 2 * MIB, b"b" * MIB)
    ranges = json.loads(page.run("What has changed").partition("\n")[2])["ranges"]
    assert ranges == [{"offset": 2 * MIB, "length": MIB}]

    assert "no volume of an open store needs" in page.run("Streaming", 0)
    page.run("Streaming", 1)
    assert contents(daemon, "pool/vm3") == data.ljust(4 * MIB, b"\0")

    page.run("Copying a chain of snapshots")
    assert contents(daemon, "far/data-tuesday") == contents(daemon, "pool/data-tuesday")
    page.check_all_run()
