"""Jobs, moves and arrays pass to a successor, and go on from where they were."""

import errno
import os
import random
import struct
from contextlib import ExitStack

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.jobs import in_background, running
from harness.load import Load
from harness.lvol import read_all
from harness.memory import KIB, MIB
from harness.move import (
    SIZE,
    begin,
    create_faulty,
    create_file,
    create_pool,
    create_thin,
    inject,
    listed,
    make_ready,
    outcome,
    served_bdev,
)
from harness.raid import (
    ARRAY,
    SUPERBLOCK_AREA,
    array_info,
    arrays,
    await_health,
    create_array,
    create_mirror,
    guest,
    last_job,
    leg_data,
    leg_states,
    open_leg,
    overwrite,
)
from harness.serving import create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, TWO_REACTORS, crash, delay
from harness.take_over import STEPS, fail_at, take_over_through_relay
from harness.wait import wait_until

# At 1 MiB a second, a job of this size outlasts any test.
LARGE = 64 * MIB
BLOCK, MARK = b"b" * 4 * KIB, b"m" * 4 * KIB


def contents(daemon, name):
    return image_path(daemon, name).read_bytes()


def pattern(size):
    """No two MiB of it are alike, and it is quick to make."""
    data = random.Random(1).randbytes(MIB + size // MIB)
    return b"".join(data[index : index + MIB] for index in range(size // MIB))


def set_rate(daemon, job, rate):
    daemon.rpc("bdev_job_set_rate", id=job, mbytes_per_sec=rate)


def watch_through_take_overs(daemon, job, load):
    """Three that succeed, and one that fails at each step. The job advances after each."""
    first = listed(daemon, job)
    seen = [first["bytes_done"]]

    def advances():
        now = listed(daemon, job)
        assert now | {"bytes_done": 0} == first | {"bytes_done": 0}
        assert now["bytes_done"] >= seen[-1]
        seen.append(now["bytes_done"])
        return seen[-1] > seen[-2] or now["state"] == "ready"

    for step in STEPS:
        for attempt in daemon.take_over, lambda step=step: fail_at(daemon, step):
            attempt()
            advances()
            wait_until(advances, "the job to go on")
            load.wait_for_progress(30)


def mark_what_is_copied(daemon, job, name, offset=0):
    """Spoils the first block that a job has written, and returns a check that it stays spoilt."""
    wait_until(lambda: listed(daemon, job)["bytes_done"], "the job to advance")
    daemon.take_over()  # for which it finishes the chunks that it has begun
    right = contents(daemon, name)[offset : offset + len(MARK)]
    overwrite(daemon, name, offset, MARK)

    def check_and_undo():
        assert contents(daemon, name)[offset : offset + len(MARK)] == MARK
        overwrite(daemon, name, offset, right)

    return check_and_undo


def take_over_amid(daemon, word, action):
    """Acts while that word is on its way. Returns whether the attempt succeeded."""
    acted = []

    def meddle(message, _):
        if message.word == word:
            acted.append(action())

    status = take_over_through_relay(daemon, meddle)
    assert acted, daemon.log
    return status is None


# Jobs.


def test_jobs_that_have_ended_are_listed_alike_and_ids_go_on(daemon):
    source, other = create_file(daemon, "source", LARGE, fill=b"s"), create_file(daemon, "other")
    daemon.rpc("bdev_copy", src_name=other, dst_name=create_file(daemon, "third"))
    with pytest.raises(RpcError, match="must have room") as failure:
        daemon.rpc("bdev_copy", src_name=source, dst_name=other)
    job = begin(daemon, source, create_file(daemon, "large", LARGE), mbytes_per_sec=1)
    daemon.rpc("bdev_job_cancel", id=job)
    before = daemon.rpc("bdev_get_jobs")
    assert [each["state"] for each in before] == ["done", "failed", "cancelled"]
    for _ in range(2):
        daemon.take_over()
        assert daemon.rpc("bdev_get_jobs") == before
    assert daemon.rpc("bdev_job_wait_for_end", id=1) is True
    with pytest.raises(RpcError) as again:
        daemon.rpc("bdev_job_wait_for_end", id=2)
    assert (again.value.code, str(again.value)[-40:]) == (-errno.EINVAL, str(failure.value)[-40:])
    assert begin(daemon, other, "third") == 4


@pytest.mark.slow
def test_a_copy_goes_on_and_its_call_is_answered(start_daemon):
    daemon = start_daemon(*TWO_REACTORS)
    names = {
        "src_name": create_file(daemon, "source", LARGE, fill=pattern(LARGE)),
        "dst_name": create_file(daemon, "other", LARGE),
    }
    with (
        attach_blk(serve_blk(daemon, create_bdev(daemon, "uring"))) as disk,
        Load(disk) as load,
        running(daemon, "bdev_copy", **names, mbytes_per_sec=1) as job,
    ):
        job.await_progress()
        watch_through_take_overs(daemon, job.id, load)
        with pytest.raises(RpcError, match=r"claimed by a copy \(job 1\)"):
            serve_blk(daemon, "other", "second")
        assert job.finish() is True
    assert contents(daemon, "other") == contents(daemon, "source")
    assert iostat(daemon, "other")["bytes_written"] <= LARGE


def test_a_copy_that_a_successor_cancels_fails_its_call(daemon):
    source, other = (create_file(daemon, name, LARGE, fill=b"s") for name in ("source", "other"))
    with running(daemon, "bdev_copy", src_name=source, dst_name=other, mbytes_per_sec=1) as job:
        daemon.take_over()
        daemon.rpc("bdev_job_cancel", id=job.id)
        with pytest.raises(RpcError, match="the copy is incomplete: job 1 was cancelled"):
            job.call.result()
    daemon.rpc("bdev_uring_delete", name=other)


def test_a_take_over_does_not_wait_for_the_limit_of_a_jobs_disk(daemon):
    """The chunks that are under way have 128 requests, at one a second."""
    data = (b"s" * 64 * KIB + bytes(64 * KIB)) * 128
    source = create_file(daemon, "source", len(data), fill=data)
    other = create_file(daemon, "other", len(data))
    daemon.rpc("bdev_set_qos_limit", name=other, rw_ios_per_sec=1)
    with running(daemon, "bdev_copy", src_name=source, dst_name=other) as job:
        wait_until(lambda: iostat(daemon, other)["num_write_ops"], "the copy to begin")
        daemon.take_over()
        daemon.rpc("bdev_set_qos_limit", name=other, rw_ios_per_sec=0)
        assert job.call.result() is True
    assert contents(daemon, other) == data


def test_a_kind_of_job_that_the_successor_lacks_is_refused_by_name(daemon):
    job = make_ready(daemon, create_file(daemon, "source"), create_file(daemon, "other"))

    def rename(message, _):
        if message.word == "objects":
            message.json["parts"]["jobs"][""]["jobs"][0]["kind"] = "scrub"

    assert take_over_through_relay(daemon, rename) == 1
    assert "job 1 (scrub, other) is of a kind that this version cannot adopt" in daemon.log
    daemon.rpc("bdev_job_complete", id=job)


# Moves.


@pytest.mark.slow
def test_a_move_goes_on_while_it_copies_and_while_it_is_ready(start_daemon):
    daemon = start_daemon(*STATE_FILE, *TWO_REACTORS)
    source = create_file(daemon, "source", LARGE, fill=pattern(LARGE))
    destination = create_file(daemon, "other", LARGE)
    with attach_blk(serve_blk(daemon, source)) as disk:
        job = begin(daemon, source, destination, auto_complete=False, mbytes_per_sec=1)
        with Load(disk, offset=len(MARK), size=MIB) as load:
            check_mark = mark_what_is_copied(daemon, job, destination)
            watch_through_take_overs(daemon, job, load)
            set_rate(daemon, job, 0)
            assert outcome(daemon, job, past=("running",))["state"] == "ready"
            watch_through_take_overs(daemon, job, load)
        check_mark()
        assert contents(daemon, destination) == contents(daemon, source)
        with Load(disk, seed=2) as load:
            daemon.rpc("bdev_job_complete", id=job)
            daemon.take_over()
            load.wait_for_progress()
    crash(daemon)
    assert served_bdev(daemon) == destination
    assert contents(daemon, destination).startswith(load.model)


@pytest.mark.slow
def test_a_move_goes_on_clearing_a_larger_destination_whose_shape_passes_too(daemon):
    source = create_file(daemon, "source", fill=b"s")
    destination = create_file(daemon, "large", 2048 * MIB)
    places = range(SIZE, 2048 * MIB, 2 * MIB)
    with image_path(daemon, destination).open("r+b", buffering=0) as image:

        def marked():
            return [at for at in places if os.pread(image.fileno(), len(MARK), at) == MARK]

        for at in places:
            os.pwrite(image.fileno(), MARK, at)
        daemon.rpc("bdev_set_qos_limit", name=destination, w_mbytes_per_sec=1)
        job = begin(daemon, source, destination)
        wait_until(lambda: SIZE not in marked(), "the clearing to begin")
        os.pwrite(image.fileno(), MARK, SIZE)
        daemon.take_over()
        assert places[-1] in marked()
        daemon.rpc("bdev_set_qos_limit", name=destination, w_mbytes_per_sec=0)
        assert outcome(daemon, job)["state"] == "done"
        assert marked() == [SIZE]
        assert image.read(SIZE) == b"s" * SIZE
    daemon.take_over()
    assert daemon.rpc("bdev_get_bdevs", name=destination)[0]["shape"]["size"] == SIZE


@pytest.mark.slow
def test_a_store_is_moved_onto_a_volume_of_another(start_daemon):
    """Its signature is withheld until the switch, and it is held before the store under it."""
    daemon = start_daemon(*STATE_FILE)
    for name, size in ("inner", 16 * MIB), ("outer", LARGE):
        create_pool(daemon, create_file(daemon, name, size), name, cluster_sz=64 * KIB)
    socket = serve_blk(daemon, create_thin(daemon, "inner/v", 4))
    job = make_ready(daemon, "inner", create_thin(daemon, "outer/v", 16))
    with attach_blk(socket) as disk, Load(disk) as load:
        for _ in range(2):
            daemon.take_over()
            load.wait_for_progress(30)
        daemon.rpc("bdev_job_complete", id=job)
        daemon.take_over()
    daemon.rpc("bdev_uring_delete", name="inner")
    daemon.restart()
    with attach_blk(socket) as disk:
        assert read_all(disk, load.size) == load.model


@pytest.mark.slow
def test_a_switch_is_waited_for(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    source = create_file(daemon, "source")
    slow = delay(daemon, create_file(daemon, "other"), 0, 500_000)
    job, calls = make_ready(daemon, source, slow), []

    def flushes():
        return iostat(daemon, "other")["num_flush_ops"]

    with attach_blk(serve_blk(daemon, source)) as disk, ExitStack() as stack:

        def begin_switch():
            """It has to wait for this write."""
            calls.append(disk.submit_write(0, BLOCK))
            calls.append(stack.enter_context(in_background(daemon, "bdev_job_complete", id=job)))
            wait_until(flushes, "the switch to begin")

        assert take_over_amid(daemon, "hello", begin_switch)
        disk.result(calls[0])
        assert calls[1].result() is True
        assert (listed(daemon, job)["state"], served_bdev(daemon)) == ("done", slow)
        assert disk.read(0, len(BLOCK)) == BLOCK


def test_a_change_that_the_source_fails_amid_a_take_over_is_undone_on_the_destination(daemon):
    source, destination = create_faulty(daemon, "source", fill=b"s"), create_file(daemon, "other")
    with attach_blk(serve_blk(daemon, source)) as disk:
        job = make_ready(daemon, source, destination)
        inject(daemon, source, "write", "failure")

        def write():
            with pytest.raises(DiskError):
                disk.write(MIB, BLOCK)
            assert BLOCK in contents(daemon, destination)

        assert take_over_amid(daemon, "objects", write)
        daemon.rpc("bdev_job_complete", id=job)
    assert contents(daemon, destination) == b"s" * SIZE


def test_a_destination_that_fails_amid_a_take_over_ends_that_and_the_move(daemon):
    source, destination = create_file(daemon, "source", fill=b"s"), create_faulty(daemon, "other")
    with attach_blk(serve_blk(daemon, source)) as disk:
        job = make_ready(daemon, source, destination)
        inject(daemon, destination, "write", "failure")
        assert not take_over_amid(daemon, "objects", lambda: disk.write(0, BLOCK))
        assert "cannot write bdev EE_other" in outcome(daemon, job)["error"]
        daemon.take_over()
        assert (served_bdev(daemon), disk.read(0, len(BLOCK))) == (source, BLOCK)


@pytest.mark.slow
def test_a_job_whose_disk_hangs_is_named(daemon):
    source, destination = create_file(daemon, "source", fill=b"s"), create_faulty(daemon, "other")
    inject(daemon, destination, "write", "pending")
    begin(daemon, source, destination, stall_timeout_ms=3_600_000)
    wait_until(lambda: iostat(daemon, "other")["num_write_ops"], "the copy to begin")

    def is_named():
        """On a busy machine, the time can run out before that step."""
        assert take_over_through_relay(daemon, lambda *_: None, patience_ms=500)
        return "job 1 (move, EE_other) is waiting for a disk" in daemon.log

    wait_until(is_named, "the refusal")
    assert listed(daemon, 1)["state"] == "running"
    daemon.rpc("bdev_error_delete", name=destination)


# Arrays.


def add(daemon, leg):
    daemon.rpc("bdev_raid_add_base_bdev", raid_bdev=ARRAY, base_bdev=leg)


def superblocks(daemon, name):
    return contents(daemon, name)[:SUPERBLOCK_AREA]


def sequences(daemon, name):
    """Those of both copies of its superblock, the older first."""
    area = superblocks(daemon, name)
    return sorted(struct.unpack_from("<Q", area, copy + 352)[0] for copy in (0, 64 * KIB))


def create_clean_mirror(daemon):
    """With superblocks, in which no region is dirty."""
    create_mirror(daemon, superblock=True)
    daemon.restart()


@pytest.mark.parametrize("superblock", [False, True])
@pytest.mark.parametrize("level", ["raid0", "concat", "raid1"])
def test_every_level_passes_with_no_job(daemon, level, superblock):
    create_array(daemon, [open_leg(daemon, name) for name in "ab"], level, superblock=superblock)
    await_health(daemon, "ok")
    before = daemon.rpc("bdev_get_bdevs"), daemon.rpc("bdev_get_jobs")
    with guest(daemon) as disk, Load(disk, offset=7 * MIB) as load:
        for _ in range(2):
            load.wait_for_progress(30)
            daemon.take_over()
        load.wait_for_progress(30)
    assert (daemon.rpc("bdev_get_bdevs"), daemon.rpc("bdev_get_jobs")) == before
    assert level != "raid1" or leg_data(daemon, "a") == leg_data(daemon, "b")
    assert "warning" not in daemon.log
    assert "error" not in daemon.log


@pytest.mark.slow
@pytest.mark.parametrize("superblock", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_a_rebuild_goes_on(start_daemon, superblock):
    daemon = start_daemon(*STATE_FILE, *TWO_REACTORS)
    start = SUPERBLOCK_AREA if superblock else 0
    legs = [create_file(daemon, "a", LARGE), "removed_base_bdev_1"]
    create_array(daemon, legs, superblock=superblock)
    overwrite(daemon, "a", start, pattern(LARGE - start))
    daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=1)
    with guest(daemon) as disk, Load(disk, offset=len(MARK), size=MIB) as load:
        add(daemon, create_file(daemon, "b", LARGE))
        job = array_info(daemon)["process"]["job_id"]
        check_mark = mark_what_is_copied(daemon, job, "b", start)
        watch_through_take_overs(daemon, job, load)
        assert leg_states(daemon) == ["in_sync", "rebuilding"]
        set_rate(daemon, job, 0)
        await_health(daemon, "ok")
        check_mark()
    assert (last_job(daemon)["id"], last_job(daemon)["state"]) == (job, "done")
    assert contents(daemon, "a")[start:] == contents(daemon, "b")[start:]
    crash(daemon)
    assert leg_states(daemon) == ["in_sync", "in_sync"]


@pytest.mark.slow
def test_a_rebuild_begins_again_where_its_source_is_another(daemon):
    """The relay stands for a source that fails just before its job comes to rest."""
    create_array(daemon, [create_file(daemon, "a", LARGE), "removed_base_bdev_1"])
    overwrite(daemon, "a", 0, pattern(LARGE))
    daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=1)
    add(daemon, create_file(daemon, "b", LARGE))
    job = array_info(daemon)["process"]["job_id"]
    mark_what_is_copied(daemon, job, "b")

    def name_another_source(message, _):
        if message.word == "objects":
            own = message.json["parts"]["jobs"][""]["jobs"][-1]["own"]
            assert own["source"] == 0
            own["source"] = 2

    assert take_over_through_relay(daemon, name_another_source) is None
    set_rate(daemon, job, 0)
    await_health(daemon, "ok")
    assert contents(daemon, "a") == contents(daemon, "b")


@pytest.mark.parametrize("superblock", [False, True])
def test_a_resync_or_a_comparison_goes_on_unless_it_was_cancelled(daemon, superblock):
    for name in "ab":
        create_file(daemon, name, LARGE, fill=bytes(SUPERBLOCK_AREA) + pattern(LARGE - MIB))
    if superblock:
        overwrite(daemon, "b", LARGE - len(MARK), MARK)
    daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=1)
    create_array(daemon, "ab", superblock=superblock)
    check_mark = mark_what_is_copied(daemon, 1, "b", SUPERBLOCK_AREA if superblock else 0)
    before = last_job(daemon)
    daemon.take_over()
    after = last_job(daemon)
    assert after["bytes_done"] >= before["bytes_done"]
    assert (after["id"], after["kind"]) == (1, "resync" if superblock else "compare")
    if superblock:
        set_rate(daemon, 1, 0)
        await_health(daemon, "ok")
        check_mark()
        assert leg_data(daemon, "a") == leg_data(daemon, "b")
    else:
        daemon.rpc("bdev_job_cancel", id=1)
        daemon.take_over()
        assert (last_job(daemon)["id"], last_job(daemon)["state"]) == (1, "cancelled")
        assert array_info(daemon)["health"] == "unverified"


@pytest.mark.slow
def test_no_superblock_is_written_and_the_successor_writes_the_very_next(start_daemon):
    """With a leg away, no bit is cleared, and its rebuild shows just which were set."""
    daemon = start_daemon(*STATE_FILE)
    create_clean_mirror(daemon)
    daemon.rpc("bdev_uring_delete", name="b")
    with attach_blk(serve_blk(daemon, ARRAY)) as disk:
        disk.write(0, BLOCK)
        before = superblocks(daemon, "a")
        for step in STEPS:
            fail_at(daemon, step)
        daemon.take_over()
        disk.write(len(BLOCK), BLOCK)
        assert superblocks(daemon, "a") == before
        newest = sequences(daemon, "a")[1]
        assert take_over_amid(daemon, "connections", lambda: disk.write(2 * MIB, BLOCK))
        disk.write(4 * MIB, BLOCK)
        assert sequences(daemon, "a") == [newest + 1, newest + 2]
    crash(daemon)
    open_leg(daemon, "b")
    await_health(daemon, "ok")
    assert (last_job(daemon)["kind"], last_job(daemon)["bytes_total"]) == ("rebuild", 3 * MIB)
    assert leg_data(daemon, "a") == leg_data(daemon, "b")


def test_a_leg_that_fails_amid_a_take_over_ends_that_and_stays_out(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    create_mirror(daemon, faulty=True, superblock=True)
    with attach_blk(serve_blk(daemon, ARRAY)) as disk:
        inject(daemon, "EE_a", "write", "failure")
        assert not take_over_amid(daemon, "connections", lambda: disk.write(0, BLOCK))
        before = array_info(daemon)
        assert leg_states(daemon) == ["failed", "in_sync"]
        daemon.take_over()
        assert array_info(daemon) == before
        assert disk.read(0, len(BLOCK)) == BLOCK
        add(daemon, "EE_a")
        await_health(daemon, "ok")
    assert leg_data(daemon, "a") == leg_data(daemon, "b")


def test_arrays_that_wait_for_a_leg_go_on_waiting(daemon):
    create_mirror(daemon, superblock=True)
    daemon.restart()
    open_leg(daemon, "a")
    create_array(daemon, [open_leg(daemon, "c"), "d"], "raid0", name="stripe")
    before = arrays(daemon)
    assert [array["state"] for array in before] == ["configuring"] * 2
    daemon.take_over()
    assert arrays(daemon) == before
    for name in "bd":
        open_leg(daemon, name)
    create_array(daemon, "ab", superblock=True)  # as a script would, of one that was found
    assert [array["health"] for array in arrays(daemon)] == ["ok"] * 2


def test_a_leg_of_a_stacked_array_is_moved_onto_an_array(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    for name in "abcd":
        open_leg(daemon, name)
    create_array(daemon, "cd", "concat", name="wide", superblock=True)
    create_array(daemon, "ab", name="mirror", superblock=True)
    create_array(daemon, ["mirror"], "raid0", superblock=True)
    with guest(daemon) as disk, Load(disk) as load:
        job = make_ready(daemon, "a", "wide")
        daemon.take_over()
        load.wait_for_progress(30)
        daemon.rpc("bdev_job_complete", id=job)
        daemon.take_over()
        load.wait_for_progress(30)
    assert leg_data(daemon, "c")[SUPERBLOCK_AREA:] == leg_data(daemon, "b")[: 7 * MIB]
    crash(daemon)
    wait_until(lambda: {array["health"] for array in arrays(daemon)} == {"ok"}, "the arrays")
