"""What a restart makes of a move: from the state file, a saved configuration or a script."""

import os
import random
import subprocess
import sys
import time

import pytest

from harness.blk import attach_blk
from harness.daemon import ROOT, RpcError
from harness.jobs import in_background
from harness.load import Load
from harness.lvol import read_all, store_names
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
    move,
    outcome,
    served_bdev,
)
from harness.serving import CONTROLLER, image_path, serve_blk
from harness.survival import STATE_FILE, attach, crash, delay, saved_calls
from harness.wait import wait_until

pytestmark = pytest.mark.slow

BLOCK = b"b" * 4 * KIB
POOL_BYTES = 16 * MIB


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(*STATE_FILE)


def client(daemon, *words, text=None):
    command = [sys.executable, ROOT / "scripts/rpc.py", "-s", daemon.rpc_socket, *words]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def start_from_saved_config(daemon):
    """With no state file."""
    config = client(daemon, "save_config")
    daemon.restart("--silence-noticelog")
    client(daemon, "load_config", text=config)


RESTARTS = pytest.mark.parametrize("restart", [crash, start_from_saved_config])


def seen_by_guest(daemon, controller=CONTROLLER):
    with attach_blk(daemon.socket_path(controller)) as disk:
        return disk.config, disk.serial(), disk.read(0, len(BLOCK))


def write_block(daemon, block=BLOCK, controller=CONTROLLER):
    with attach_blk(daemon.socket_path(controller)) as disk:
        disk.write(0, block)


def pool_base(daemon):
    (pool,) = daemon.rpc("bdev_lvol_get_lvstores")
    return pool["base_bdev"]


@RESTARTS
def test_the_guest_stays_on_the_destination_beside_the_source(daemon, restart):
    serve_blk(daemon, create_file(daemon, "source", block_bytes=4096))
    daemon.rpc("bdev_set_qos_limit", name="source", rw_ios_per_sec=10000)
    move(daemon, "source", create_file(daemon, "other", 2 * SIZE))
    write_block(daemon)
    before = seen_by_guest(daemon)
    restart(daemon)
    assert (seen_by_guest(daemon), served_bdev(daemon)) == (before, "other")
    (other,) = daemon.rpc("bdev_get_bdevs", name="other")
    assert other["assigned_rate_limits"]["rw_ios_per_sec"] == 10000


@RESTARTS
@pytest.mark.parametrize("user", ["split", "delay", "error"])
def test_stacked_bdevs_keep_their_names_and_sizes(daemon, user, restart):
    def stack():
        bdevs = daemon.rpc("bdev_get_bdevs")
        return {(b["name"], b["uuid"], b["num_blocks"]) for b in bdevs if "source" in b["name"][1:]}

    create_file(daemon, "source", block_bytes=4096)
    if user == "split":
        part = daemon.rpc("bdev_split_create", base_bdev="source", split_count=2)[1]
    elif user == "error":
        daemon.rpc("bdev_error_create", base_name="source")
        part = "EE_source"
    else:
        part = delay(daemon, "source", 0, 0)
    serve_blk(daemon, delay(daemon, part, 0, 0))
    before = stack()
    for source, destination, size in ("source", "b", 3 * SIZE), ("b", "c", SIZE):
        move(daemon, source, create_file(daemon, destination, size))
        daemon.rpc("bdev_uring_delete", name=source)
        write_block(daemon, destination.encode() * len(BLOCK))
        seen = seen_by_guest(daemon)
        restart(daemon)
        assert (stack(), seen_by_guest(daemon)) == (before, seen)


def test_a_new_split_of_the_destination_is_named_after_that(daemon):
    daemon.rpc("bdev_split_create", base_bdev=create_file(daemon, "source"), split_count=1)
    move(daemon, "source", create_file(daemon, "other"))
    daemon.rpc("bdev_split_delete", base_bdev="other")
    assert daemon.rpc("bdev_split_create", base_bdev="other", split_count=1) == ["otherp0"]


def start_from_script(daemon):
    """It knows nothing of the move, and makes the stale side first."""
    stale = "other" if pool_base(daemon) == "source" else "source"
    daemon.kill()
    daemon.restart("--silence-noticelog")
    for name in stale, *{"source", "other"} - {stale}:
        daemon.rpc("bdev_uring_create", name=name, filename=str(image_path(daemon, name)))
    serve_blk(daemon, "pool/v")


@pytest.mark.parametrize("restart", [crash, start_from_saved_config, start_from_script])
@pytest.mark.parametrize("ending", ["complete", "cancel", None])
def test_a_store_is_found_on_the_side_that_is_the_truth(daemon, ending, restart):
    # The stale side is made first, and is so like the other that a store would open on it.
    for name in sorted(["source", "other"], reverse=ending == "complete"):
        create_file(daemon, name, POOL_BYTES)
    create_pool(daemon, "source", "pool", cluster_sz=64 * KIB)
    socket = serve_blk(daemon, create_thin(daemon, "pool/v", 2))
    with attach_blk(socket) as disk, Load(disk, size=MIB) as load:
        job = make_ready(daemon, "source", "other")
        load.wait_for_progress(20)
        if ending:
            daemon.rpc(f"bdev_job_{ending}", id=job)
        load.wait_for_progress(20)
    restart(daemon)
    assert pool_base(daemon) == ("other" if ending == "complete" else "source")
    with attach_blk(daemon.socket_path(CONTROLLER)) as disk:
        assert read_all(disk, MIB) == load.model


@pytest.mark.parametrize("on_split", [False, True])
def test_a_store_opens_on_a_base_of_another_kind_and_size(daemon, on_split):
    base = create_file(daemon, "source", POOL_BYTES)
    if on_split:
        (base,) = daemon.rpc("bdev_split_create", base_bdev=base, split_count=1)
    create_pool(daemon, base, "inner", cluster_sz=64 * KIB)
    create_pool(daemon, create_file(daemon, "big", 4 * POOL_BYTES), "outer", cluster_sz=64 * KIB)
    serve_blk(daemon, create_thin(daemon, "inner/v", 2))
    move(daemon, "source", create_thin(daemon, "outer/v", 24))
    write_block(daemon)
    crash(daemon)
    assert seen_by_guest(daemon)[2] == BLOCK


@RESTARTS
@pytest.mark.parametrize("ending", ["complete", "cancel", None])
def test_a_store_that_a_guest_has_forged_is_opened_on_neither_side(
    start_daemon, daemon, ending, restart
):
    forger = start_daemon()
    create_pool(forger, create_file(forger, "source", POOL_BYTES), "forged")
    forger.stop()
    create_file(daemon, "other", POOL_BYTES)
    with attach_blk(serve_blk(daemon, create_file(daemon, "source", POOL_BYTES))) as disk:
        image = image_path(forger, "source").read_bytes()
        for at in range(0, POOL_BYTES, MIB):
            disk.write(at, image[at : at + MIB])
    job = make_ready(daemon, "source", "other")
    if ending:
        daemon.rpc(f"bdev_job_{ending}", id=job)
    restart(daemon)
    assert store_names(daemon) == []


def test_a_read_only_disk_stays_so(daemon):
    create_pool(daemon, create_file(daemon, "base", POOL_BYTES), "pool", cluster_sz=64 * KIB)
    daemon.rpc("bdev_lvol_snapshot", lvol_name=create_thin(daemon, "pool/v", 4), snapshot_name="s")
    socket = serve_blk(daemon, "pool/s")
    with attach_blk(socket) as disk:
        features = disk.front_end.features
    move(daemon, "pool/s", create_file(daemon, "other"))
    crash(daemon)
    with attach_blk(socket) as disk:
        assert disk.front_end.features == features


def test_a_read_only_disk_is_still_shared_by_a_guest_and_a_split(daemon):
    create_pool(daemon, create_file(daemon, "base", POOL_BYTES), "pool", cluster_sz=64 * KIB)
    daemon.rpc("bdev_lvol_snapshot", lvol_name=create_thin(daemon, "pool/v", 4), snapshot_name="s")
    move(daemon, "pool/s", create_file(daemon, "other"))
    serve_blk(daemon, "other")
    daemon.rpc("bdev_split_create", base_bdev="other", split_count=1)
    crash(daemon)
    assert daemon.rpc("framework_retry_state") == []
    assert "cannot have its split" not in daemon.log


def test_an_old_copy_of_a_store_does_not_open_where_it_is_moved_to(daemon):
    create_pool(daemon, create_file(daemon, "base", POOL_BYTES), "pool", cluster_sz=64 * KIB)
    create_file(daemon, "copy", POOL_BYTES)
    (daemon.dir / "copy.img").write_bytes((daemon.dir / "base.img").read_bytes())
    move(daemon, "copy", create_file(daemon, "other", POOL_BYTES))
    daemon.rpc("bdev_uring_delete", name="base")
    crash(daemon)
    assert daemon.rpc("bdev_lvol_get_lvstores") == []


def saved_disk(daemon):
    (call,) = [c for c in saved_calls(daemon) if c["method"] == "vhost_create_blk_controller"]
    return call["params"]["dev_name"]


def block_state_file(daemon):
    (daemon.dir / "state.json.new").mkdir()


@pytest.mark.parametrize("when", ["at the start", "before the switch"])
def test_a_state_file_that_cannot_be_written_fails_the_job(daemon, when):
    serve_blk(daemon, create_file(daemon, "source", fill=b"s"))
    create_file(daemon, "other", fill=b"o")
    if when == "at the start":
        block_state_file(daemon)
        job = begin(daemon, "source", "other")
    else:
        job = make_ready(daemon, "source", "other")
        block_state_file(daemon)
        with pytest.raises(RpcError, match="cannot write the state file"):
            daemon.rpc("bdev_job_complete", id=job)
    assert "cannot write the state file" in outcome(daemon, job)["error"]
    assert served_bdev(daemon) == saved_disk(daemon) == "source"
    assert (set(image_path(daemon, "other").read_bytes()) == set(b"o")) == (when == "at the start")


def switch_unsaved(daemon, disk):
    """Has the state file fail after its last check, while a read holds the switch up."""
    job, state = (
        make_ready(daemon, "EE_source", create_file(daemon, "other")),
        daemon.dir / "state.json",
    )
    inject(daemon, "EE_source", "read", "pending")
    read = disk.submit_read(0, 512)
    disk.read(0, 512)
    with state.open() as old, in_background(daemon, "bdev_job_complete", id=job):
        wait_until(lambda: not os.fstat(old.fileno()).st_nlink, "the check of the state file")
        block_state_file(daemon)
        daemon.rpc("bdev_error_resume_pending", name="EE_source")
        wait_until(lambda: "until it is saved" in daemon.log, "the switch")
    disk.result(read)
    assert (served_bdev(daemon), saved_disk(daemon)) == ("other", "EE_source")
    return job


@pytest.mark.parametrize("ending", ["cured", "killed", "stopped"])
def test_both_sides_are_written_until_the_switch_is_saved(daemon, ending):
    with attach_blk(serve_blk(daemon, create_faulty(daemon, "source"))) as disk:
        job = switch_unsaved(daemon, disk)
        disk.write(0, BLOCK)
    with pytest.raises(RpcError, match="too near its end"):
        daemon.rpc("bdev_job_cancel", id=job)
    if ending != "cured":
        daemon.kill() if ending == "killed" else daemon.stop()
    (daemon.dir / "state.json.new").rmdir()
    if ending == "cured":
        assert outcome(daemon, job)["state"] == "done"
        daemon.kill()
    daemon.start()
    assert served_bdev(daemon) == ("other" if ending == "cured" else "EE_source")
    assert seen_by_guest(daemon)[2] == BLOCK


def test_a_write_that_only_the_destination_has_waits_for_the_state_file(daemon):
    with attach_blk(serve_blk(daemon, create_faulty(daemon, "source"))) as disk:
        job = switch_unsaved(daemon, disk)
        inject(daemon, "EE_source", "write", "failure")
        write = disk.submit_write(0, BLOCK)
        wait_until(lambda: disk.read(0, len(BLOCK)) == BLOCK, "the write to reach one side")
        assert listed(daemon, job)["state"] == "ready"
        disk.read(0, 512)
        assert not write.done
        (daemon.dir / "state.json.new").rmdir()
        disk.result(write)
        assert saved_disk(daemon) == "other"


def test_kills_at_any_moment_lose_no_write(daemon):
    rng, sides, landed = random.Random(1), ["a", "b"], []
    for name, size in zip(sides, (MIB, 2 * MIB), strict=True):
        create_file(daemon, name, size, fill=b"x")
    with attach("blk", serve_blk(daemon, "a")) as disk, Load(disk, size=MIB, depth=8) as load:
        began = time.monotonic()
        move(daemon, "a", "b")
        usual_s = time.monotonic() - began
        for _ in range(12):
            source = served_bdev(daemon)
            job = begin(daemon, source, sides[source == "a"])
            if landed.count(True) * 4 < len(landed):
                wait_until(lambda was=source: served_bdev(daemon) != was, f"job {job} to switch")
            time.sleep(rng.uniform(0, usual_s) * rng.random())
            crash(daemon)
            landed.append(served_bdev(daemon) != source)
            disk.front_end.reconnect()
            load.wait_for_progress(30)
    assert any(landed)
