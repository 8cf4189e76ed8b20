"""bdev_move: what guests see, and what a job does. test_move_state.py has restarts."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest

from harness.blk import attach_blk
from harness.daemon import BUILD, ROOT, RpcError
from harness.disk import DiskError
from harness.load import Load
from harness.lvol import read_all, volumes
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
from harness.nvme_host import Host, serve_nvme
from harness.page import Page
from harness.serving import create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, attach, crash, serve
from harness.wait import wait_until

BLOCK = b"b" * 4 * KIB


def pools(daemon):
    """Their clusters differ, and so do their volumes' limits."""
    for name, cluster in ("one", 64 * KIB), ("two", MIB):
        create_pool(daemon, create_file(daemon, name, 32 * MIB), name, cluster_sz=cluster)
    return create_thin(daemon, "one/v", 6), create_thin(daemon, "two/v", 9)


def as_guest_sees(protocol, socket):
    if protocol == "nvme":
        with Host(socket) as host:
            host.start()
            return host.identify(0, nsid=1), host.identify(3, nsid=1), host.read(0, 4096)
    with attach(protocol, socket) as disk:
        if protocol == "blk":
            return disk.config, disk.front_end.features, disk.serial(), disk.read(0, 4096)
        pages = [bytes([0x12, 1, page, 0, 255]) for page in (0x80, 0x83, 0xB0, 0xB2)]
        capacity = bytes([0x9E, 0x10, *bytes(11), 32, 0, 0])
        replies = [disk.command(cdb, read_bytes=255).data for cdb in (*pages, capacity)]
        return replies, disk.read(0, 4096)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["blk", "scsi", "nvme"])
def test_a_guest_sees_the_same_disk_on_another_geometry(start_daemon, protocol):
    daemon = start_daemon(*STATE_FILE)
    file = create_file(daemon, "file", fill=b"g", block_bytes=4096)
    socket = serve_nvme(daemon, file) if protocol == "nvme" else serve(daemon, protocol, file)
    first = as_guest_sees(protocol, socket)
    one, two = pools(daemon)
    for source, destination in (file, one), (one, two), (two, file):
        move(daemon, source, destination)
        assert as_guest_sees(protocol, socket) == first
        crash(daemon)
        assert as_guest_sees(protocol, socket) == first
    assert "shape" not in daemon.rpc("bdev_get_bdevs", name=file)[0]


def test_what_a_larger_destination_held_never_shows(daemon):
    data = random.Random(1).randbytes(MIB)
    source = create_file(daemon, "source", fill=data)
    destination = create_file(daemon, "destination", 3 * SIZE, fill=b"o")
    with attach_blk(serve_blk(daemon, source)) as disk:
        move(daemon, source, destination)
        assert read_all(disk, SIZE) == data + bytes(SIZE - MIB)
        with pytest.raises(DiskError):
            disk.read(SIZE, 512)
        assert daemon.rpc("bdev_get_bdevs", name=destination)[0]["shape"]["size"] == SIZE
        daemon.rpc("bdev_set_shape", name=destination)
        disk.wait_for_config_change()
        assert read_all(disk, disk.size_bytes) == data + bytes(3 * SIZE - MIB)


def test_a_destination_that_is_put_to_another_use_has_its_own_size(daemon):
    move(daemon, create_file(daemon, "small"), create_file(daemon, "large", 8 * SIZE))
    create_pool(daemon, "large", "pool", cluster_sz=MIB)
    daemon.rpc("bdev_lvol_create", lvs_name="pool", lvol_name="v", size_in_mib=16)
    with attach_blk(serve_blk(daemon, "pool/v")) as disk:
        disk.write(15 * MIB, BLOCK)
        assert disk.read(15 * MIB, len(BLOCK)) == BLOCK


def test_a_huge_thin_volume_moves_at_once_and_stays_thin(daemon):
    for name in "one", "two":
        create_pool(daemon, create_file(daemon, name, 64 * MIB), name, cluster_sz=MIB)
        create_thin(daemon, f"{name}/v", 1 << 20)
    data, offset = random.Random(2).randbytes(MIB), 777 << 30
    with attach_blk(serve_blk(daemon, "one/v")) as disk:
        disk.write(offset, data)
        move(daemon, "one/v", "two/v")
        assert iostat(daemon, "one/v")["bytes_read"] <= 2 * MIB
        daemon.rpc("bdev_lvol_delete", name="one/v")
        assert disk.read(offset, MIB) == data
    (volume,) = daemon.rpc("bdev_get_bdevs", name="two/v")
    assert volume["driver_specific"]["lvol"]["num_allocated_clusters"] == 1


@pytest.mark.parametrize("ending", ["complete", "cancel"])
def test_a_ready_move_keeps_both_sides_alike(daemon, ending):
    source, destination = create_file(daemon, "source", fill=b"s"), create_file(daemon, "other")
    with attach_blk(serve_blk(daemon, source)) as disk:
        job = begin(daemon, source, destination, auto_complete=False, mbytes_per_sec=1)
        with pytest.raises(RpcError, match="not ready"):
            daemon.rpc("bdev_job_complete", id=job)
        daemon.rpc("bdev_job_set_rate", id=job, mbytes_per_sec=0)
        assert outcome(daemon, job, past=("running",))["bytes_done"] == SIZE
        Load(disk).run(50)
        disk.discard(MIB, 64 * KIB)
        disk.write_zeroes(3 * MIB + 512, 512)
        assert image_path(daemon, source).read_bytes() == image_path(daemon, "other").read_bytes()
        assert (listed(daemon, job)["state"], served_bdev(daemon)) == ("ready", source)

        daemon.rpc(f"bdev_job_{ending}", id=job)
        kept, left = (destination, source) if ending == "complete" else (source, destination)
        assert listed(daemon, job)["state"] == ("done" if ending == "complete" else "cancelled")
        assert served_bdev(daemon) == kept
        disk.write(0, BLOCK)
        assert not image_path(daemon, left).read_bytes().startswith(BLOCK)
        daemon.rpc("bdev_uring_delete", name=left)
        assert disk.read(0, len(BLOCK)) == BLOCK


@pytest.mark.parametrize("when", ["copying", "ready", "switching"])
@pytest.mark.parametrize("fault", ["failure", "pending"])
def test_a_destination_that_fails_or_stalls_ends_only_the_job(daemon, fault, when):
    source, destination = create_file(daemon, "source", fill=b"s"), create_faulty(daemon, "other")
    options = {"stall_timeout_ms": 100} if fault == "pending" else {}
    with attach_blk(serve_blk(daemon, source)) as disk, Load(disk, size=MIB) as load:
        # On a busy machine, so short a time can pass without a fault.
        if when == "copying":
            inject(daemon, destination, "write", fault, 1000)
        job = begin(daemon, source, destination, auto_complete=False, **options)
        if outcome(daemon, job, past=("running",))["state"] == "ready":
            inject(daemon, destination, "flush" if when == "switching" else "write", fault, 1000)
            if when == "switching":
                with pytest.raises(RpcError, match="EE_other|has ended"):
                    daemon.rpc("bdev_job_complete", id=job)
        ended = outcome(daemon, job)
        assert ended["state"] == "failed"
        assert "EE_other" in ended["error"]
        assert ("stopped answering" in ended["error"]) == (fault == "pending")
        load.wait_for_progress(50)
        assert served_bdev(daemon) == source
        move(daemon, source, create_file(daemon, "third"))
        load.wait_for_progress(20)
    daemon.rpc("bdev_error_delete", name=destination)
    daemon.rpc("bdev_uring_delete", name=source)


def test_a_destination_that_fills_ends_only_the_job(daemon):
    source = create_file(daemon, "source", 16 * MIB, fill=b"s")
    create_pool(daemon, create_file(daemon, "base", 8 * MIB), "pool", cluster_sz=64 * KIB)
    with attach_blk(serve_blk(daemon, source)) as disk, Load(disk, size=MIB) as load:
        job = outcome(daemon, begin(daemon, source, create_thin(daemon, "pool/v", 16)))
        assert job["state"] == "failed"
        assert "No space left" in job["error"]
        load.wait_for_progress(20)


def test_a_write_that_waits_for_space_goes_on_after_a_move(start_daemon):
    daemon = start_daemon("--protect")
    create_pool(daemon, create_file(daemon, "base", 4 * MIB), "pool", cluster_sz=64 * KIB)
    volume, data = create_thin(daemon, "pool/v", 4), random.Random(3).randbytes(SIZE)
    create_file(daemon, "other", fill=b"o")
    with attach_blk(serve_blk(daemon, volume)) as disk:
        with pytest.raises(RpcError, match="force"):
            begin(daemon, volume, "other")
        job = make_ready(daemon, volume, "other", force=True)
        writes = [disk.submit_write(at, data[at : at + MIB]) for at in range(0, SIZE, MIB)]
        wait_until(lambda: iostat(daemon, volume)["space_wait_ticks"], "the store to fill")
        daemon.rpc("bdev_job_complete", id=job)
        for write in writes:
            disk.result(write)
        assert read_all(disk, SIZE) == data


def test_a_write_that_the_source_fails_is_not_kept_by_the_destination(daemon):
    source, destination = create_faulty(daemon, "source", fill=b"s"), create_file(daemon, "other")
    with attach_blk(serve_blk(daemon, source)) as disk:
        job = make_ready(daemon, source, destination)
        inject(daemon, source, "write", "failure")
        with pytest.raises(DiskError):
            disk.write(MIB, BLOCK)
        daemon.rpc("bdev_job_complete", id=job)
        assert read_all(disk, SIZE) == b"s" * SIZE


@pytest.mark.parametrize("op", ["read", "flush"])
def test_a_source_that_cannot_be_read_or_flushed_fails_the_job(daemon, op):
    source, destination = create_faulty(daemon, "source", fill=b"s"), create_file(daemon, "other")
    with attach_blk(serve_blk(daemon, source)) as disk:
        inject(daemon, source, op, "failure")
        job = begin(daemon, source, destination, auto_complete=False)
        if outcome(daemon, job, past=("running",))["state"] == "ready":
            with pytest.raises(DiskError):
                disk.flush()
        assert op in outcome(daemon, job)["error"]
        assert served_bdev(daemon) == source


def test_rate_limits_stay_the_guests_own(daemon):
    source, destination = create_file(daemon, "source", fill=b"s"), create_file(daemon, "other")
    serve_blk(daemon, source)
    daemon.rpc("bdev_set_qos_limit", name=source, r_mbytes_per_sec=1)
    daemon.rpc("bdev_enable_histogram", name=source, enable=True)
    move(daemon, source, destination)
    limits = {b["name"]: b["assigned_rate_limits"] for b in daemon.rpc("bdev_get_bdevs")}
    assert (limits[source]["r_mbytes_per_sec"], limits[destination]["r_mbytes_per_sec"]) == (0, 1)
    daemon.rpc("bdev_get_histogram", name=destination)


def test_the_copy_does_not_wait_for_the_guests_limit(daemon):
    source, destination = (create_bdev(daemon, "null", name, size=256 * MIB) for name in "ab")
    daemon.rpc("bdev_set_qos_limit", name=source, r_mbytes_per_sec=1)
    move(daemon, source, destination)  # which would take four minutes


def test_volumes_can_be_snapshotted_and_grown_but_not_reverted(daemon):
    source, destination = pools(daemon)
    with attach_blk(serve_blk(daemon, source)) as disk:
        with Load(disk) as load:
            job = begin(daemon, source, destination, auto_complete=False, mbytes_per_sec=1)
            for number, volume in enumerate([source, destination] * 2):
                daemon.rpc("bdev_lvol_snapshot", lvol_name=volume, snapshot_name=f"s{number}")
                load.wait_for_progress(20)
            for volume, snapshot in (source, "one/s0"), (destination, "two/s1"):
                with pytest.raises(RpcError, match="in use|part of a move"):
                    daemon.rpc("bdev_lvol_revert", lvol_name=volume, snapshot_name=snapshot)
            daemon.rpc("bdev_job_set_rate", id=job, mbytes_per_sec=0)
            outcome(daemon, job, past=("running",))
        daemon.rpc("bdev_lvol_resize", name=source, size_in_mib=8)
        disk.wait_for_config_change()
        disk.write(7 * MIB, BLOCK)
        daemon.rpc("bdev_job_complete", id=job)
        load.verify()
        assert disk.read(7 * MIB, len(BLOCK)) == BLOCK

        job = make_ready(daemon, destination, source)
        daemon.rpc("bdev_lvol_resize", name=destination, size_in_mib=10)
        assert "has grown" in outcome(daemon, job)["error"]
        disk.wait_for_config_change()
        assert disk.size_bytes == 10 * MIB


@pytest.mark.parametrize("deleted", ["source", "destination"])
def test_deleting_either_side_fails_the_job(daemon, deleted):
    serve_blk(daemon, create_file(daemon, "source", fill=b"s"))
    job = begin(daemon, "source", create_file(daemon, "destination"), mbytes_per_sec=1)
    daemon.rpc("bdev_uring_delete", name=deleted)
    assert outcome(daemon, job)["error"] == f"bdev {deleted} is being removed"
    assert served_bdev(daemon) == (None if deleted == "source" else "source")


def test_guests_come_and_go_during_a_move(daemon):
    source, destination = create_file(daemon, "source"), create_file(daemon, "other")
    job = make_ready(daemon, source, destination)
    with attach_blk(serve_blk(daemon, source)) as disk:
        disk.write(0, BLOCK)
        with pytest.raises(RpcError, match=rf"claimed by a move \(job {job}\)"):
            serve_blk(daemon, destination, "second")
        daemon.rpc("bdev_job_complete", id=job)
        assert (disk.read(0, len(BLOCK)), served_bdev(daemon)) == (BLOCK, destination)


def test_what_cannot_work_is_refused_before_anything_is_written(daemon):
    source = create_file(daemon, "source", fill=b"s")
    for name in "served", "limited", "busy", "busy2":
        create_file(daemon, name, fill=b"o")
    create_file(daemon, "small", SIZE - 512, fill=b"o")
    create_file(daemon, "coarse", fill=b"o", block_bytes=4096)
    daemon.rpc("bdev_uring_create", name="twin", filename=str(image_path(daemon, source)))
    daemon.rpc(
        "bdev_aio_create", name="ro", filename=str(image_path(daemon, "busy")), readonly=True
    )
    serve_blk(daemon, "served")
    for name in source, "limited":
        daemon.rpc("bdev_set_qos_limit", name=name, rw_ios_per_sec=10000)
    make_ready(daemon, "busy", "busy2")
    for destination, reason in {
        "missing": "No such device",
        source: "the same disk",
        "twin": "the same disk",
        "small": f"needs {SIZE} or more",
        "coarse": "bdev_512e_create",
        "served": "open for writing by controller",
        "limited": "both have rate limits",
        "ro": "read-only",
        "busy": "another move",
        "busy2": "another move",
    }.items():
        with pytest.raises(RpcError, match=reason):
            begin(daemon, source, destination)
    for name in "served", "limited", "small", "coarse":
        assert set(image_path(daemon, name).read_bytes()) == set(b"o")

    create_pool(daemon, create_file(daemon, "base", 32 * MIB), "pool")
    with pytest.raises(RpcError, match="keeps its data on base"):
        begin(daemon, "base", create_thin(daemon, "pool/v", 32))


def test_a_stop_cancels_a_move(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    serve_blk(daemon, create_file(daemon, "source", fill=b"s"))
    job = begin(daemon, "source", create_file(daemon, "other"), mbytes_per_sec=1)
    wait_until(lambda: listed(daemon, job)["bytes_done"], "the job to advance")
    daemon.restart()
    assert served_bdev(daemon) == "source"
    assert daemon.rpc("bdev_get_jobs") == []


@pytest.mark.slow
def test_the_manual(daemon, tmp_path):
    page = Page("move.md", daemon, paths={"/srv/images": tmp_path})
    page.run("An example", 0)
    with attach_blk(daemon.socket_path("vm1")) as disk, Load(disk, size=MIB):
        page.run("An example", 1)
        page.run("Choosing the moment")
        assert (served_bdev(daemon), disk.size_bytes) == (
            volumes(daemon)["larger"]["uuid"],
            64 * MIB,
        )
        page.run("A larger destination")
        disk.wait_for_config_change()
        assert (disk.serial(), disk.size_bytes) == (b"Image0", 128 * MIB)
    page.check_all_run()


@pytest.mark.slow
def test_the_client_follows_its_job(daemon):
    command = [sys.executable, ROOT / "scripts/rpc.py", "-s", daemon.rpc_socket]
    words = [
        *command,
        "bdev_move",
        create_file(daemon, "source", 64 * MIB, b"s"),
        "EE_other",
        "--wait",
    ]
    inject(daemon, create_faulty(daemon, "other", size=64 * MIB), "write", "failure")
    failed = subprocess.run(words, capture_output=True, text=True, check=False)
    assert (failed.returncode, failed.stdout) == (1, "1\n")
    assert "job 1 did not finish: cannot write bdev EE_other" in failed.stderr

    with subprocess.Popen([*words, "-m", "1"], stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"2\n"
        wait_until(lambda: listed(daemon, 2)["bytes_done"] > 256 * KIB, "the job to advance")
        client.send_signal(signal.SIGINT)
    assert listed(daemon, 2)["state"] == "cancelled"


@pytest.mark.slow
def test_simulated_moves():
    moves = int(os.environ.get("PENSTOCK_MOVES", "500"))
    command = [BUILD / "test" / "movesim", os.environ.get("PENSTOCK_TEST_SEED", "1"), str(moves)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-3000:] + run.stdout
    assert "runtime error" not in run.stderr
    assert min(json.loads(run.stdout).values()) > moves / 100
