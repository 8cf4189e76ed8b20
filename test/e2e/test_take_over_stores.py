"""Volume stores in a take-over. test/tools/lvsim also takes them over amid its faults."""

import os
import random
import signal
import struct
import uuid
from contextlib import ExitStack, contextmanager

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.jobs import running
from harness.load import Load
from harness.lvol import (
    CLAIMS,
    STORE_BYTES,
    attached,
    clone,
    contents,
    create_faulty_store,
    create_store,
    create_volume,
    open_base,
    snapshot,
    store_info,
    store_names,
    store_tool,
    volumes,
    wait_for_clearing,
    write,
)
from harness.memory import KIB, MIB
from harness.serving import BDEV, create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, TWO_REACTORS
from harness.take_over import STEPS, fail_at, take_over_through_relay
from harness.wait import wait_until

pytestmark = pytest.mark.slow

BLOCK = 4 * KIB
CLUSTER = 64 * KIB
IMAGE_UUID = str(uuid.uuid4())


class UnmappingLoad(Load):
    """Also unmaps whole clusters, so that first writes never run out."""

    def _submit(self):
        start = self._rng.randrange(0, self.size, CLUSTER)
        end = start + CLUSTER
        if self._rng.random() < 0.9:
            super()._submit()
        elif not any(start < other.end and other.start < end for other in self._pending):
            self.model[start:end] = bytes(CLUSTER)
            self.disk.discard(start, CLUSTER)


def clone_image(daemon, size):
    """Makes the volume "c", and returns its contents."""
    data = random.Random(1).randbytes(size)
    path = image_path(daemon, "image")
    path.write_bytes(data)
    daemon.rpc("bdev_uring_create", name="image", filename=str(path), uuid=IMAGE_UUID)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="lvs", clone_name="c")
    return data


def holders(path):
    """The process that each copy of the claim names."""
    with path.open("rb") as image:
        return [struct.unpack("<I", os.pread(image.fileno(), 4, at + 96))[0] for at in CLAIMS]


def await_sole_holder(daemon, path):
    wait_until(lambda: set(holders(path)) == {daemon.pid}, "a claim that names only the daemon")


def assert_sound(daemon):
    daemon.kill()
    assert store_tool("check", image_path(daemon)).stdout == "volume store lvs is sound\n"


def job_of(daemon, job_id):
    return daemon.rpc("bdev_get_jobs", id=job_id)[0]


def test_first_writes_unmaps_and_snapshots_through_take_overs_failures_and_a_kill(start_daemon):
    daemon = start_daemon(*TWO_REACTORS, *STATE_FILE)
    create_store(daemon, cluster_sz=CLUSTER)
    create_volume(daemon, "v", 2)
    clone_image(daemon, 2 * MIB)
    with ExitStack() as stack:
        disks = [
            stack.enter_context(attach_blk(serve_blk(daemon, f"lvs/{name}", name), queue_count=2))
            for name in "vc"
        ]
        loads = [stack.enter_context(UnmappingLoad(disk, depth=16)) for disk in disks]
        kept = {}
        for number, step in enumerate(STEPS):
            name = snapshot(daemon, "vc"[number % 2], f"s{number}")
            kept[name] = contents(daemon, f"s{number}")
            if number >= 2:
                daemon.rpc("bdev_lvol_delete", name=next(iter(kept)))
                del kept[next(iter(kept))]
            fail_at(daemon, step)
            await_sole_holder(daemon, image_path(daemon))
            daemon.take_over()
            for load in loads:
                load.wait_for_progress(50)
        await_sole_holder(daemon, image_path(daemon))
        daemon.take_over()
        assert_sound(daemon)
        daemon.start()
        for disk in disks:
            disk.front_end.reconnect()
    names = {volume["uuid"]: name for name, volume in volumes(daemon).items()}
    assert {each: contents(daemon, names[each]) for each in kept} == kept


def test_zeroed_space_stays_known_and_no_id_is_given_twice(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 4)
    snapshot(daemon, "v", "gone")
    daemon.rpc("bdev_lvol_delete", name="lvs/gone")
    before = store_info(daemon), volumes(daemon)
    daemon.take_over()
    assert (store_info(daemon), volumes(daemon)) == before
    with attached(daemon, "v") as disk:
        disk.write(0, b"a" * BLOCK)
        daemon.take_over()
        disk.write(512 * KIB, b"b" * BLOCK)
        disk.write(MIB, b"c" * BLOCK)
    journal = image_path(daemon).read_bytes()[128 * KIB : MIB]
    safe, tentative = (journal.count(struct.pack("<HHI", kind, 24, 1)) for kind in (8, 3))
    assert (safe, tentative) == (3, 0)
    create_volume(daemon, "next", 1)  # a journal that gave it the deleted one's id would not load
    assert_sound(daemon)


def test_what_is_still_to_be_cleared_is_cleared_by_the_successor(daemon):
    create_store(daemon, clear_method="write_zeroes")
    create_volume(daemon, "v", 1)
    secret = b"secret!\n" * (MIB // 8)
    write(daemon, "v", 0, secret)
    with attached(daemon, "v") as disk:

        def unmap(message, _):
            if message.word == "connections":  # when the store has put its chores off
                disk.discard(0, MIB)

        assert take_over_through_relay(daemon, unmap) is None
    total = store_info(daemon)["total_data_clusters"]
    wait_until(lambda: store_info(daemon)["free_clusters"] == total, "the cluster to come free")
    wait_for_clearing(daemon)
    assert secret[:BLOCK] not in image_path(daemon).read_bytes()


def test_stores_on_a_store_and_on_a_split_with_examining_off(start_daemon):
    daemon = start_daemon("--wait-for-rpc")
    daemon.rpc("bdev_set_options", bdev_auto_examine=False)
    daemon.rpc("framework_start_init")
    open_base(daemon, size=2 * STORE_BYTES)
    part = daemon.rpc("bdev_split_create", base_bdev=BDEV, split_count=2)[1]
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=part, lvs_name="outer")
    base = daemon.rpc(
        "bdev_lvol_create", lvs_name="outer", lvol_name="b", size_in_mib=16, thin_provision=True
    )
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="lvs", cluster_sz=CLUSTER)
    create_volume(daemon, "v", 2)
    with attached(daemon, "v") as disk, UnmappingLoad(disk) as load:
        for number in range(2):
            snapshot(daemon, "v", f"s{number}")
            fail_at(daemon, "requests")
            daemon.take_over()
            load.wait_for_progress(50)
    assert sorted(store_names(daemon)) == ["lvs", "outer"]


def test_a_clone_whose_image_is_missing_gets_it_in_the_successor(daemon):
    create_store(daemon)
    data = clone_image(daemon, MIB)
    daemon.rpc("bdev_uring_delete", name="image")
    daemon.take_over()
    assert volumes(daemon)["c"]["is_degraded"]
    path = str(image_path(daemon, "image"))
    daemon.rpc("bdev_uring_create", name="image", filename=path, uuid=IMAGE_UUID)
    assert contents(daemon, "c") == data


def test_a_write_goes_on_waiting_for_space(daemon):
    create_store(daemon)
    daemon.rpc("bdev_lvol_set_space_timeout", lvs_name="lvs", timeout_sec=3600)
    create_volume(daemon, "v", 1)
    create_volume(daemon, "hog", store_info(daemon)["free_clusters"], thin=False)
    with attached(daemon, "v") as disk:
        request = disk.submit_write(0, b"w" * BLOCK)
        wait_until(lambda: store_info(daemon)["space_wait_us"], "the write to wait")
        waited_us = store_info(daemon)["space_wait_us"]
        fail_at(daemon, "requests")
        daemon.take_over()
        assert store_info(daemon)["space_wait_us"] >= waited_us - 1
        assert not request.done
        daemon.rpc("bdev_lvol_delete", name="lvs/hog")
        disk.result(request)
        assert disk.read(0, BLOCK) == b"w" * BLOCK
    assert daemon.log.count("over 95% full") == 1


def test_a_failed_store_passes_with_its_maps_and_is_revived(daemon):
    base = create_faulty_store(daemon)
    create_volume(daemon, "v", 2)
    write(daemon, "v", 0, b"a" * MIB)
    daemon.rpc("bdev_error_inject_error", name=base, io_type="write", error_type="failure")
    with pytest.raises(RpcError):
        snapshot(daemon, "v", "s")
    daemon.take_over()
    assert store_info(daemon).items() >= {"read_only": True, "damaged": False}.items()
    with attached(daemon, "v") as disk:
        assert disk.read(0, MIB) == b"a" * MIB
        with pytest.raises(DiskError):
            disk.write(MIB, b"b" * BLOCK)
        daemon.rpc("bdev_lvol_revive_lvstore", lvs_name="lvs")
        disk.write(MIB, b"b" * BLOCK)
    assert_sound(daemon)


@pytest.mark.parametrize("trouble", ["damaged", "read_only"])
def test_a_store_that_cannot_be_written_serves_the_same(daemon, trouble):
    create_store(daemon)
    create_volume(daemon, "v", 40 * 64)
    offsets = range(0, 20 * 64 * MIB, 64 * MIB)
    with attached(daemon, "v") as disk:
        for offset in offsets:
            disk.write(offset, b"x" * 512)
    daemon.restart()
    path = image_path(daemon)
    if trouble == "damaged":
        image = bytearray(path.read_bytes())
        cluster_size, _, _, data_offset, cluster = struct.unpack_from("<IIIQI", image, 68)
        image[data_offset + (cluster - 3) * cluster_size + BLOCK + 99] ^= 1
        path.write_bytes(image)
    daemon.rpc("bdev_aio_create", name=BDEV, filename=str(path), readonly=trouble == "read_only")
    with attached(daemon, "v") as disk:

        def outcomes():
            requests = [disk.submit_read(offset, 512) for offset in offsets]
            return [disk.status(request) or disk.result(request) for request in requests]

        before = outcomes(), store_info(daemon)
        daemon.take_over()
        assert (outcomes(), store_info(daemon)) == before
    assert before[1]["read_only"]
    assert (set(before[0]) == {b"x" * 512}) == (trouble == "read_only")


class BothAreKilledError(Exception):
    """Ends the relay, which would otherwise wait for the predecessor to serve on."""


def test_a_third_daemon_finds_a_holder_as_long_as_either_lives(start_daemon):
    """The base has no lock. The predecessor dies when only the claim speaks for the successor."""
    server, daemon, third = (start_daemon() for _ in range(3))
    path = image_path(server)
    open_base(server)

    def attach(each):
        port = str(serve_blk(server, BDEV, f"port.{each.pid}"))
        where = {"trtype": "user", "traddr": port, "dev_type": "blk"}
        each.rpc("bdev_virtio_attach_controller", name="V", **where)

    attach(daemon)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="V", lvs_name="lvs", cluster_sz=CLUSTER)
    create_volume(daemon, "v", 2)
    with attached(daemon, "v") as disk, UnmappingLoad(disk) as load:
        fail_at(daemon, "requests")
        await_sole_holder(daemon, path)
        daemon.take_over()
        await_sole_holder(daemon, path)
        load.wait_for_progress(50)

    def kill_predecessor(message, successor):
        if message.word == "connections":
            successor.send_signal(signal.SIGSTOP)
            assert holders(path) == [daemon.pid, successor.pid, successor.pid, daemon.pid]
            daemon.kill()
            attach(third)
            assert store_names(third) == []
            assert f"in use by process {successor.pid} " in third.log
            third.take_over()
            assert store_names(third) == []
            raise BothAreKilledError

    with pytest.raises(BothAreKilledError):
        take_over_through_relay(daemon, kill_predecessor)
    third.rpc("bdev_lvol_take_lvstore", bdev_name="V")
    assert contents(third, "v") == load.model


# Jobs. At their lowest rate they outlast any take-over.


def pass_job(daemon, job_id):
    wait_until(lambda: job_of(daemon, job_id)["bytes_done"], "the job to advance")
    fail_at(daemon, "requests")
    before = job_of(daemon, job_id)
    daemon.take_over()
    after = job_of(daemon, job_id)
    assert (after["kind"], after["state"]) == (before["kind"], "running")
    assert after["bytes_done"] >= before["bytes_done"]
    daemon.rpc("bdev_job_set_rate", id=job_id, mbytes_per_sec=0)
    wait_until(lambda: job_of(daemon, job_id)["state"] != "running", "the job's end")
    assert job_of(daemon, job_id)["state"] == "done"


def create_large_store(daemon, **options):
    open_base(daemon, size=256 * MIB)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs", **options)


@pytest.mark.parametrize("method", ["start_stream", "inflate", "decouple_parent"])
def test_a_copy_of_an_image_goes_on(daemon, method):
    create_large_store(daemon)
    data = clone_image(daemon, 64 * MIB)
    with (
        attached(daemon, "c") as disk,
        Load(disk) as load,
        running(daemon, f"bdev_lvol_{method}", name="lvs/c", mbytes_per_sec=1) as job,
    ):
        pass_job(daemon, job.id)
        assert job.call.result() == (job.id if method == "start_stream" else True)
    daemon.rpc("bdev_uring_delete", name="image")
    assert contents(daemon, "c") == load.model + data[load.size :]
    assert_sound(daemon)


def hold_reads(daemon, count):
    where = {"name": f"EE_{BDEV}", "io_type": "read"}
    daemon.rpc("bdev_error_inject_error", **where, error_type="pending", num=count)


def resume_reads(daemon):
    daemon.rpc("bdev_error_resume_pending", name=f"EE_{BDEV}")


@contextmanager
def merging(daemon):
    """Deletes a snapshot. "v" has 96 clusters to merge, at the lowest rate, and then "w" has 24."""
    daemon.rpc("bdev_error_create", base_name=open_base(daemon, size=256 * MIB))
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=f"EE_{BDEV}", lvs_name="lvs")
    create_volume(daemon, "v", 120)
    write(daemon, "v", 0, b"a" * 120 * MIB)
    snapshot(daemon, "v", "s")
    clone(daemon, "s", "w")
    for name, kept in ("v", range(96)), ("w", range(96, 120)):
        with attached(daemon, name) as disk:
            for cluster in range(120):
                if cluster in kept:
                    disk.write(cluster * MIB, b"b" * 512 * KIB)
                else:
                    disk.discard(cluster * MIB, MIB)
    daemon.rpc("bdev_lvol_resize", name="lvs/w", size_in_mib=121)  # releases what was unmapped
    read_before = iostat(daemon)["bytes_read"]
    hold_reads(daemon, 1)  # the first slice waits, until the job has its rate
    with running(daemon, "bdev_lvol_delete", name="lvs/s") as job:
        daemon.rpc("bdev_job_set_rate", id=job.id, mbytes_per_sec=1)
        wait_until(lambda: iostat(daemon)["bytes_read"] > read_before + MIB, "its other reads")
        resume_reads(daemon)
        yield job


def test_a_merge_goes_on_and_the_deletion_is_answered_after_the_last(daemon):
    with merging(daemon) as job:
        job.await_progress()
        fail_at(daemon, "requests")
        before = job.listed
        daemon.take_over()
        assert job.listed["bytes_done"] >= before["bytes_done"]
        hold_reads(daemon, 1000)
        daemon.rpc("bdev_job_set_rate", id=job.id, mbytes_per_sec=0)

        def second_has_begun():
            resume_reads(daemon)  # those of one slice at most
            return [each["state"] for each in daemon.rpc("bdev_get_jobs")] == ["done", "running"]

        wait_until(second_has_begun, "the second merge")
        assert not job.call.done()
        hold_reads(daemon, 0)
        resume_reads(daemon)
        assert job.call.result() is True
        assert job_of(daemon, job.id + 1)["state"] == "done"
    assert [volumes(daemon)[name]["num_own_clusters"] for name in "vw"] == [96, 24]
    assert contents(daemon, "v") == (b"b" * 512 * KIB + b"a" * 512 * KIB) * 96 + bytes(24 * MIB)
    assert_sound(daemon)


def test_a_deletion_succeeds_though_a_successor_cancels_its_merge(daemon):
    with merging(daemon) as job:
        for _ in range(2):
            daemon.take_over()
        assert not job.call.done()
        daemon.rpc("bdev_job_cancel", id=job.id)
        assert job.call.result() is True
    assert job_of(daemon, job.id)["state"] == "cancelled"
    assert sorted(volumes(daemon)) == ["v", "w"]


def test_a_shallow_copy_goes_on_and_an_ended_one_is_still_reported(daemon):
    create_large_store(daemon)
    create_volume(daemon, "v", 96)
    write(daemon, "v", 0, b"o" * MIB)
    snapshot(daemon, "v", "parent")
    clone(daemon, "parent", "w")
    data = random.Random(1).randbytes(2 * MIB)
    for at in range(MIB, 96 * MIB, 3 * MIB):
        write(daemon, "w", at, data)
    snapshot(daemon, "w", "s")

    def start(source, to, **params):
        params |= {"src_lvol_name": f"lvs/{source}", "dst_bdev_name": to}
        create_bdev(daemon, "uring", to, size=96 * MIB)
        return daemon.rpc("bdev_lvol_start_shallow_copy", **params)["operation_id"]

    ended, going = start("parent", "first"), start("s", "second", mbytes_per_sec=1)
    wait_until(lambda: job_of(daemon, ended)["state"] == "done", "the first copy's end")
    pass_job(daemon, going)
    for operation, count in (ended, 1), (going, 64):
        assert daemon.rpc("bdev_lvol_check_shallow_copy", operation_id=operation) == {
            "state": "complete",
            "copied_clusters": count,
            "total_clusters": count,
        }
    assert image_path(daemon, "second").read_bytes() == (bytes(MIB) + data) * 32
