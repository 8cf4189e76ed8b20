"""Mirrors whose legs fail. test/tools/raidsim tries these faults in every order."""

import errno
import json
import lzma
import os
import struct
import subprocess
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.config import write_config
from harness.daemon import BUILD, RpcError
from harness.disk import DiskError
from harness.load import Load
from harness.lvol import (
    attached,
    contents,
    crc32c,
    create_store,
    create_volume,
    read_all,
    store_names,
    write,
)
from harness.memory import KIB, MIB
from harness.raid import (
    ARRAY,
    DATA_BYTES,
    SUPERBLOCK_AREA,
    array_info,
    arrays,
    await_health,
    create_array,
    create_mirror,
    guest,
    inject,
    last_job,
    leg_data,
    leg_states,
    open_leg,
    overwrite,
)
from harness.serving import create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, crash
from harness.wait import wait_until

OLD, NEW = b"o" * 4096, b"n" * 4096
COPIES = (0, 64 * KIB)
SUPERBLOCK_BYTES = 8 * KIB


def add(daemon, leg):
    daemon.rpc("bdev_raid_add_base_bdev", raid_bdev=ARRAY, base_bdev=leg)


def read_block(daemon, offset=0):
    with guest(daemon) as disk:
        return disk.read(offset, len(OLD))


def write_block(daemon, data, offset=0):
    with guest(daemon) as disk:
        disk.write(offset, data)


def leave_a_stale(daemon, **params):
    """Kills the daemon, once a write has been acknowledged that only leg b has."""
    create_mirror(daemon, faulty=True, **params)
    write_block(daemon, OLD)
    inject(daemon, "EE_a", "write")
    write_block(daemon, NEW)
    daemon.kill()


def reopen(daemon, names):
    """Starts a daemon that has no state file, on these faulty legs."""
    daemon.restart()
    for name in names:
        open_leg(daemon, name, faulty=True)


def hide(daemon, name):
    image_path(daemon, name).rename(daemon.dir / "hidden")


def unhide(daemon, name):
    (daemon.dir / "hidden").rename(image_path(daemon, name))


@pytest.mark.parametrize("crashes", [100, pytest.param(800, marks=pytest.mark.soak)])
def test_simulated_crashes_and_failing_legs(crashes):
    command = [BUILD / "test" / "raidsim", os.environ.get("PENSTOCK_TEST_SEED", "1"), str(crashes)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-3000:] + run.stdout
    assert "runtime error" not in run.stderr
    tally = json.loads(run.stdout)
    assert tally["power_cuts"] + tally["kills"] >= crashes
    assert min(tally.values()) >= crashes // 400


# While it runs.


@pytest.mark.slow
@pytest.mark.parametrize("superblock", [False, True])
def test_a_guest_sees_nothing_of_legs_that_fail_and_are_replaced(daemon, superblock):
    create_mirror(daemon, faulty=True, superblock=superblock)
    with guest(daemon) as disk, Load(disk) as load:
        load.wait_for_progress()
        inject(daemon, "EE_a", "all")
        await_health(daemon, "degraded")
        assert leg_states(daemon) == ["failed", "in_sync"]
        load.wait_for_progress()
        add(daemon, open_leg(daemon, "c"))
        await_health(daemon, "ok")
        daemon.rpc("bdev_uring_delete", name="b")
        assert leg_states(daemon) == ["in_sync", "missing"]
        load.wait_for_progress()
        open_leg(daemon, "b")
        await_health(daemon, "ok")
        load.wait_for_progress()
    assert leg_data(daemon, "b") == leg_data(daemon, "c")
    assert load.model in image_path(daemon, "c").read_bytes()


def test_a_read_error_is_hidden_and_repaired_until_there_are_too_many(daemon):
    create_mirror(daemon, faulty=True, superblock=True)
    with guest(daemon) as disk:
        disk.write(0, NEW)
        overwrite(daemon, "a", SUPERBLOCK_AREA, OLD)
        inject(daemon, "EE_a", "read", 1)
        assert disk.read(0, len(NEW)) == NEW
        assert leg_data(daemon, "a")[: len(NEW)] == NEW
        assert array_info(daemon)["base_bdevs_list"][0]["read_errors"] == 1
        assert leg_states(daemon) == ["in_sync", "in_sync"]
        inject(daemon, "EE_a", "read")
        assert {disk.read(0, len(NEW)) for _ in range(100)} == {NEW}
        assert leg_states(daemon) == ["failed", "in_sync"]
        inject(daemon, "EE_b", "read", 1)
        with pytest.raises(DiskError):
            disk.read(0, len(NEW))


def test_a_rebuild_is_a_job_that_leaves_holes(daemon):
    for name in "abc":
        create_bdev(daemon, "uring", name, size=1 << 40)
    create_array(daemon, "ab", superblock=True)
    await_health(daemon, "ok")
    with guest(daemon) as disk:
        for index in range(4):
            disk.write(index << 38, b"d" * MIB)
    daemon.rpc("bdev_raid_remove_base_bdev", name="b")
    daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=1)
    add(daemon, "c")
    info = array_info(daemon)
    assert (info["health"], leg_states(daemon)) == ("rebuilding", ["in_sync", "rebuilding"])
    assert (info["process"]["type"], info["process"]["target"]) == ("rebuild", "c")
    daemon.rpc("bdev_job_cancel", id=info["process"]["job_id"])
    await_health(daemon, "degraded")
    assert leg_states(daemon) == ["in_sync", "stale"]
    add(daemon, "c")
    daemon.rpc("bdev_job_set_rate", id=last_job(daemon)["id"], mbytes_per_sec=0)
    await_health(daemon, "ok")
    daemon.rpc("bdev_raid_remove_base_bdev", name="a")
    assert read_block(daemon, 3 << 38) == b"d" * len(OLD)
    assert image_path(daemon, "c").stat().st_blocks * 512 < 6 * MIB


def test_a_short_outage_costs_only_the_regions_written(daemon):
    create_mirror(daemon, superblock=True)
    with guest(daemon) as disk:
        for offset in range(0, DATA_BYTES, MIB):
            disk.write(offset, OLD)
    daemon.restart()
    for name in "ab":
        open_leg(daemon, name)
    assert daemon.rpc("bdev_get_jobs") == []
    daemon.rpc("bdev_uring_delete", name="a")
    write_block(daemon, NEW, 3 * MIB)
    open_leg(daemon, "a")
    await_health(daemon, "ok")
    assert last_job(daemon)["bytes_total"] == MIB
    assert leg_data(daemon, "a") == leg_data(daemon, "b")


def test_after_a_crash_reads_agree_until_the_written_regions_are_alike(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    create_mirror(daemon, superblock=True)
    daemon.restart()
    daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=1)
    with guest(daemon) as disk:
        disk.write(4 * MIB, b"w" * MIB)
        disk.write(5 * MIB, b"w" * MIB)
        disk.write(6 * MIB, OLD)
    daemon.kill()
    overwrite(daemon, "b", SUPERBLOCK_AREA + 6 * MIB, NEW)
    daemon.start()
    with guest(daemon) as disk:
        reads = [disk.submit_read(6 * MIB, len(OLD)) for _ in range(16)]
        assert {disk.result(read) for read in reads} == {OLD}
    job = last_job(daemon)
    assert (job["kind"], job["bytes_total"]) == ("resync", 3 * MIB)
    if job["state"] == "running":
        daemon.rpc("bdev_job_set_rate", id=job["id"], mbytes_per_sec=0)
    await_health(daemon, "ok")
    assert leg_data(daemon, "a") == leg_data(daemon, "b")
    assert iostat(daemon, "b")["bytes_written"] < 2 * MIB


def test_no_write_is_acknowledged_until_the_stale_leg_is_on_record(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    create_mirror(daemon, faulty=True)
    with guest(daemon) as disk:
        (daemon.dir / "state.json.new").mkdir()
        inject(daemon, "EE_a", "write", 1)
        for _ in range(2):
            with pytest.raises(DiskError):
                disk.write(0, NEW)
        assert "cannot record that a leg is stale" in daemon.log
        (daemon.dir / "state.json.new").rmdir()
        disk.write(0, NEW)


@pytest.mark.slow
def test_a_leg_that_loses_its_cache_is_rebuilt_and_the_guest_is_not_troubled(daemon, start_daemon):
    back = start_daemon()
    where = {
        "trtype": "user",
        "traddr": str(serve_blk(back, open_leg(back, "a"))),
        "dev_type": "blk",
    }
    [remote] = daemon.rpc("bdev_virtio_attach_controller", name="V", **where)
    create_array(daemon, [remote, open_leg(daemon, "b")], superblock=True)
    await_health(daemon, "ok")
    with guest(daemon) as disk:
        disk.flush()
        disk.write(0, NEW)
        back.kill()
        overwrite(back, "a", SUPERBLOCK_AREA, OLD)
        back.start()
        back.rpc("bdev_skip_examine", name="a")
        serve_blk(back, open_leg(back, "a"))
        disk.flush()
        assert disk.read(0, len(NEW)) == NEW
    wait_until(lambda: last_job(daemon)["kind"] == "rebuild", "the rebuild")
    await_health(daemon, "ok")
    daemon.stop()
    assert leg_data(back, "a") == leg_data(daemon, "b")


# Starting, with superblocks.


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_superblocks_say_which_leg_is_stale(daemon, order):
    leave_a_stale(daemon, superblock=True)
    reopen(daemon, order[0])
    assert array_info(daemon)["state"] == ("online" if order == "ba" else "configuring")
    open_leg(daemon, order[1], faulty=True)
    create_array(daemon, ["EE_a", "EE_b"], superblock=True)  # as a script would
    assert read_block(daemon) == NEW
    await_health(daemon, "ok")
    assert leg_data(daemon, "a") == leg_data(daemon, "b")


def test_legs_that_have_each_gone_on_alone_are_left_to_the_operator(daemon):
    leave_a_stale(daemon, superblock=True)
    reopen(daemon, "a")
    assert "bdev_raid_trust_base_bdev" in array_info(daemon)["error"]
    daemon.rpc("bdev_raid_trust_base_bdev", name="EE_a")
    assert read_block(daemon) == OLD
    open_leg(daemon, "b", faulty=True)
    assert "have each been written without the other" in daemon.log
    assert leg_states(daemon) == ["in_sync", "empty"]
    daemon.rpc("bdev_raid_delete", name=ARRAY)
    create_array(daemon, ["EE_a", "EE_b"], superblock=True)
    assert "have each been written without the other" in array_info(daemon)["error"]
    daemon.rpc("bdev_raid_trust_base_bdev", name="EE_b")
    await_health(daemon, "ok")
    assert leg_data(daemon, "a")[: len(NEW)] == NEW


def test_a_leg_that_was_trusted_elsewhere_is_not_taken_for_one_that_is_behind(daemon):
    leave_a_stale(daemon, superblock=True)
    reopen(daemon, "a")
    daemon.rpc("bdev_raid_trust_base_bdev", name="EE_a")
    write_block(daemon, OLD, 4 * MIB)
    reopen(daemon, "ba")
    assert "have each been written without the other" in daemon.log
    assert leg_states(daemon) == ["empty", "in_sync"]
    assert leg_data(daemon, "a")[4 * MIB :][: len(OLD)] == OLD
    add(daemon, "EE_a")
    await_health(daemon, "ok")
    assert leg_data(daemon, "a") == leg_data(daemon, "b")


@pytest.mark.parametrize("copy", COPIES)
def test_one_damaged_copy_does_not_make_a_stale_leg_good(daemon, copy):
    leave_a_stale(daemon, superblock=True)
    overwrite(daemon, "b", copy + 512, b"torn")
    reopen(daemon, "ab")
    assert read_block(daemon) == NEW


def test_a_leg_without_a_sound_superblock_is_neither_outvoted_nor_overwritten(daemon):
    leave_a_stale(daemon, superblock=True)
    for copy in COPIES:
        overwrite(daemon, "b", copy + 512, b"torn")
    reopen(daemon, "ab")
    create_array(daemon, ["EE_a", "EE_b"], superblock=True)
    assert array_info(daemon)["state"] == "configuring"
    assert leg_data(daemon, "b")[: len(NEW)] == NEW


def test_an_old_copy_of_a_leg_is_rebuilt_whole(daemon):
    create_mirror(daemon, superblock=True)
    old = image_path(daemon, "a").read_bytes()
    write_block(daemon, NEW)
    daemon.restart()
    for name in "ab":
        open_leg(daemon, name)
    daemon.rpc("bdev_uring_delete", name="a")
    overwrite(daemon, "a", 0, old)
    open_leg(daemon, "a")
    await_health(daemon, "ok")
    assert leg_data(daemon, "a")[: len(NEW)] == NEW


def test_a_superblock_is_kept_until_it_is_cleared(daemon):
    create_mirror(daemon, superblock=True)
    daemon.rpc("bdev_raid_delete", name=ARRAY)
    for params in ({"name": "other"}, {"level": "raid0"}):
        with pytest.raises(RpcError, match="superblock") as raised:
            create_array(daemon, "ab", superblock=True, **params)
        assert raised.value.code == -errno.EEXIST
    for name in "ab":
        daemon.rpc("bdev_examine", name=name)
    assert array_info(daemon)["state"] == "online"
    daemon.rpc("bdev_raid_delete", name=ARRAY, clear_sb=True)
    create_array(daemon, "ab", "raid0", superblock=True)


def test_spdks_superblock_and_a_later_versions_are_refused_by_name(daemon):
    create_mirror(daemon, superblock=True)
    daemon.stop()
    overwrite(daemon, "a", 0, b"SPDKRAID\1\0\0\0\x80\1\0\0")
    rest = struct.pack("<I", 2) + image_path(daemon, "b").read_bytes()[16:SUPERBLOCK_BYTES]
    overwrite(daemon, "b", 8, struct.pack("<I", crc32c(rest)) + rest)
    daemon.start()
    for name, words in {"a": "SPDK's RAID superblock", "b": "later version"}.items():
        open_leg(daemon, name)
        assert words in daemon.log
        for superblock in (False, True):
            with pytest.raises(RpcError, match=words):
                create_array(daemon, [name], "concat", superblock=superblock)
    assert arrays(daemon) == []


def test_version_1_opens_with_its_stale_leg(daemon):
    """The image is two legs, as leave_a_stale() left them."""
    legs = lzma.decompress(Path(__file__).with_name("raid_v1.img.xz").read_bytes())
    image_path(daemon, "a").write_bytes(legs[: len(legs) // 2])
    image_path(daemon, "b").write_bytes(legs[len(legs) // 2 :])
    reopen(daemon, "ab")
    assert read_block(daemon) == NEW
    await_health(daemon, "ok")
    assert (last_job(daemon)["dst_name"], last_job(daemon)["bytes_total"]) == ("EE_a", MIB)
    assert leg_data(daemon, "a") == leg_data(daemon, "b")


# Starting, from the state file.


@pytest.mark.parametrize("superblock", [False, True])
def test_the_state_file_waits_for_the_good_leg(start_daemon, superblock):
    daemon = start_daemon(*STATE_FILE)
    leave_a_stale(daemon, superblock=superblock)
    hide(daemon, "b")
    daemon.start()
    assert (array_info(daemon)["health"], leg_states(daemon)) == ("failed", ["present", "missing"])
    unhide(daemon, "b")
    daemon.rpc("framework_retry_state")
    assert read_block(daemon) == NEW
    await_health(daemon, "ok")


@pytest.mark.parametrize("superblock", [False, True])
def test_the_state_file_lets_a_mirror_start_without_a_leg(start_daemon, superblock):
    daemon = start_daemon(*STATE_FILE)
    create_mirror(daemon, superblock=superblock)
    socket = serve_blk(daemon, ARRAY)
    daemon.kill()
    hide(daemon, "a")
    daemon.start()
    with attach_blk(socket) as disk:
        disk.write(0, NEW)
    daemon.kill()
    unhide(daemon, "a")
    hide(daemon, "b")
    daemon.start()
    assert array_info(daemon)["state"] == "offline"


@pytest.mark.parametrize("superblock", [False, True])
def test_a_blank_disk_in_a_legs_place_is_not_taken_for_it(start_daemon, superblock):
    daemon = start_daemon(*STATE_FILE)
    legs = [create_bdev(daemon, "malloc", "m"), open_leg(daemon, "a"), open_leg(daemon, "b")]
    create_array(daemon, legs, superblock=superblock)
    await_health(daemon, "ok")
    write_block(daemon, NEW)
    daemon.stop()
    hide(daemon, "a")
    other = b"x" * image_path(daemon, "b").stat().st_size
    image_path(daemon, "a").write_bytes(other)
    for _ in range(2):
        daemon.restart()
        await_health(daemon, "degraded")
        assert leg_states(daemon) == ["in_sync", "stale", "in_sync"]
        assert read_block(daemon) == NEW
    assert image_path(daemon, "a").read_bytes() == other
    add(daemon, "a")
    await_health(daemon, "ok")


@pytest.mark.parametrize("superblock", [False, True])
def test_a_blank_disk_in_the_good_legs_place_does_not_clear_the_stale_one(start_daemon, superblock):
    daemon = start_daemon(*STATE_FILE)
    create_mirror(daemon, faulty=True, superblock=superblock)
    inject(daemon, "EE_a", "write")
    write_block(daemon, NEW)
    daemon.kill()
    hide(daemon, "b")
    image_path(daemon, "b").write_bytes(bytes(DATA_BYTES + SUPERBLOCK_AREA))
    daemon.start()
    assert "bdev EE_b may" in array_info(daemon)["error"]
    with pytest.raises(RpcError, match="only leg"):
        daemon.rpc("bdev_raid_remove_base_bdev", name="EE_b")
    daemon.stop()
    unhide(daemon, "b")
    daemon.start()
    assert read_block(daemon) == NEW


def test_a_leg_that_was_replaced_cannot_stand_in_for_its_successor(start_daemon):
    """As when drives change their paths at the boot at which another has died."""
    daemon = start_daemon(*STATE_FILE)
    create_mirror(daemon, superblock=True)
    daemon.rpc("bdev_raid_remove_base_bdev", name="b")
    add(daemon, open_leg(daemon, "c"))
    await_health(daemon, "ok")
    write_block(daemon, NEW)
    daemon.stop()
    hide(daemon, "a")
    image_path(daemon, "c").write_bytes(image_path(daemon, "b").read_bytes())
    daemon.start()
    assert array_info(daemon)["state"] == "offline"


def test_a_mirror_that_could_not_write_its_record_is_tried_again(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    create_mirror(daemon)
    daemon.stop()
    hide(daemon, "a")
    (daemon.dir / "state.json.new").mkdir()
    daemon.start()
    assert "cannot write its record" in array_info(daemon)["error"]
    (daemon.dir / "state.json.new").rmdir()
    daemon.rpc("framework_retry_state")
    assert array_info(daemon)["state"] == "online"


def test_superblocks_outrank_a_state_file_that_is_older(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    create_mirror(daemon, faulty=True, superblock=True)
    inject(daemon, "EE_b", "write", 1)
    write_block(daemon, OLD)
    backup = (daemon.dir / "state.json").read_bytes()
    add(daemon, "EE_b")
    await_health(daemon, "ok")
    inject(daemon, "EE_a", "write")
    write_block(daemon, NEW)
    daemon.kill()
    (daemon.dir / "state.json").write_bytes(backup)
    daemon.start()
    assert read_block(daemon) == NEW


@pytest.mark.parametrize("left_at", ["start", "run time"])
@pytest.mark.parametrize("state", ["of a", "of b", "old", "none"])
@pytest.mark.slow
def test_legs_that_two_copies_of_a_state_file_served_alone_are_both_kept(
    start_daemon, left_at, state
):
    daemon = start_daemon(*STATE_FILE)
    path = daemon.dir / "state.json"
    create_mirror(daemon, faulty=True, superblock=True)
    states = {"old": path.read_bytes()}
    if left_at == "start":
        daemon.kill()
        hide(daemon, "b")
        daemon.start()
    else:
        inject(daemon, "EE_b", "write")
        write_block(daemon, OLD)
        hide(daemon, "b")
    write_block(daemon, OLD)
    daemon.kill()
    states["of a"] = path.read_bytes()
    unhide(daemon, "b")
    hide(daemon, "a")
    path.write_bytes(states["old"])
    daemon.start()
    write_block(daemon, NEW)
    daemon.kill()
    states["of b"] = path.read_bytes()
    unhide(daemon, "a")

    if state == "none":
        path.unlink()
        reopen(daemon, "ab")
    else:
        path.write_bytes(states[state])
        daemon.start()
    told = "written without the other" if state == "none" else "may hold other data"
    wait_until(lambda: told in daemon.log, "the other leg to be refused")
    assert array_info(daemon)["num_base_bdevs_in_sync"] == 1
    assert [leg_data(daemon, leg)[: len(OLD)] for leg in "ab"] == [OLD, NEW]


@pytest.mark.parametrize("superblock", [False, True])
def test_a_mirror_keeps_its_shape_without_the_leg_that_gave_it(start_daemon, superblock):
    def granularity():
        return daemon.rpc("bdev_get_bdevs", name=ARRAY)[0]["preferred_unmap_granularity"]

    daemon = start_daemon(*STATE_FILE)
    blocks = {"num_blocks": 2 * DATA_BYTES // 512, "block_size": 512}
    coarse = daemon.rpc("bdev_malloc_create", **blocks, physical_block_size=64 * KIB)
    create_array(daemon, [open_leg(daemon, "a"), coarse], superblock=superblock)
    await_health(daemon, "ok")
    before = granularity()
    daemon.rpc("bdev_malloc_delete", name=coarse)
    daemon.restart()
    assert granularity() == before == 64 * KIB // 512


# Starting, with no record at all.


def test_legs_are_flushed_before_they_are_found_alike(daemon):
    """A rebuild that was killed may have left its copy in a leg's cache."""
    create_mirror(daemon)
    assert [iostat(daemon, leg)["num_flush_ops"] for leg in "ab"] == [1, 1]


@pytest.mark.parametrize("source", ["script", "config"])
def test_with_no_record_a_block_in_which_the_legs_differ_is_not_served(daemon, source):
    leave_a_stale(daemon)
    if source == "script":
        reopen(daemon, "ab")
        create_array(daemon, ["EE_a", "EE_b"])
    else:
        calls = [("bdev_uring_create", {"name": f"EE_{n}", "filename": f"{n}.img"}) for n in "ab"]
        array = {"name": ARRAY, "raid_level": "1", "base_bdevs": ["EE_a", "EE_b"]}
        daemon.restart("-c", write_config(daemon.dir / "c", [*calls, ("bdev_raid_create", array)]))
    wait_until(lambda: last_job(daemon)["state"] == "failed", "the comparison to fail")
    assert "bdev_raid_trust_base_bdev" in last_job(daemon)["error"]
    assert array_info(daemon)["health"] == "unverified"
    with guest(daemon) as disk:
        with pytest.raises(DiskError):
            disk.read(0, len(NEW))
        disk.write(MIB, OLD)
        assert disk.read(MIB, len(OLD)) == OLD
        daemon.rpc("bdev_raid_trust_base_bdev", name="EE_b")
        assert disk.read(0, len(NEW)) == NEW
    await_health(daemon, "ok")
    assert image_path(daemon, "a").read_bytes() == image_path(daemon, "b").read_bytes()


def test_with_no_record_a_leg_is_not_served_alone_until_the_operator_says_so(daemon):
    leave_a_stale(daemon)
    reopen(daemon, "ab")
    create_array(daemon, ["EE_a", "EE_b"])
    with guest(daemon) as disk:
        inject(daemon, "EE_b", "write")
        for request in (lambda: disk.write(MIB, NEW), lambda: disk.read(0, len(OLD))):
            with pytest.raises(DiskError):
                request()
    daemon.rpc("bdev_uring_delete", name="b")
    assert array_info(daemon)["state"] == "offline"
    daemon.rpc("bdev_raid_remove_base_bdev", name="EE_b")
    assert read_block(daemon) == OLD


# Guests and stores.


@pytest.fixture
def forged(start_daemon):
    """A leg that is a whole array by itself."""
    other = start_daemon()
    create_array(other, [open_leg(other, "a")], "concat", superblock=True)
    return image_path(other, "a").read_bytes()[: 128 * KIB]


def test_a_superblock_on_a_guests_disk_is_not_examined(start_daemon, forged):
    daemon = start_daemon(*STATE_FILE)
    with attach_blk(serve_blk(daemon, open_leg(daemon, "raw"))) as disk:
        disk.write(0, forged)
    create_array(daemon, [open_leg(daemon, name) for name in "ab"], name="mirror")
    with guest(daemon, "mirror") as disk:
        disk.write(0, forged)
    crash(daemon)
    assert [(each["name"], each["state"]) for each in arrays(daemon)] == [("mirror", "online")]
    calls = [
        (c["method"], c.get("params", {})) for c in daemon.rpc("framework_get_config", name="bdev")
    ]
    calls.sort(key=lambda call: call[0] == "bdev_raid_create")
    legs_first = [call for call in calls if call[1].get("name") != "raw"]
    daemon.restart("-c", write_config(daemon.dir / "c", legs_first))
    assert [each["name"] for each in arrays(daemon)] == ["mirror"]


def test_volumes_can_be_legs_and_a_guest_cannot_make_its_own_one(daemon, forged):
    create_store(daemon)
    for name in "uvw":
        create_volume(daemon, name, 9)
    write(daemon, "u", 0, forged)
    create_array(daemon, ["lvs/v", "lvs/w"], name="mirror", superblock=True)
    daemon.restart()
    create_bdev(daemon, "uring", size=32 * MIB)
    assert [(each["name"], each["state"]) for each in arrays(daemon)] == [("mirror", "online")]
    assert "or by a guest" in daemon.log


@pytest.mark.parametrize("superblock", [False, True])
@pytest.mark.parametrize("level", ["raid1", "concat"])
def test_an_array_follows_a_leg_that_is_made_read_only(daemon, level, superblock):
    create_store(daemon)
    legs = [create_volume(daemon, name, 4) for name in "ab"]
    create_array(daemon, legs, level, superblock=superblock)
    await_health(daemon, "ok")
    daemon.rpc("bdev_lvol_set_read_only", name=legs[0])
    if level == "raid1":
        assert leg_states(daemon) == ["missing", "in_sync"]
        write_block(daemon, NEW)
    elif superblock:
        assert "it is read-only" in array_info(daemon)["error"]
    else:
        assert not daemon.rpc("bdev_get_bdevs", name=ARRAY)[0]["supported_io_types"]["write"]


@pytest.mark.parametrize("superblock", [False, True])
def test_a_store_opens_through_its_array_and_not_through_a_leg(daemon, superblock):
    create_mirror(daemon, superblock=superblock)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=ARRAY, lvs_name="lvs", cluster_sz=64 * KIB)
    create_volume(daemon, "v", 1)
    with attached(daemon, "v") as disk:
        disk.write(0, NEW)
    crash(daemon)
    open_leg(daemon, "a")
    assert store_names(daemon) == []
    open_leg(daemon, "b")
    create_array(daemon, "ab", superblock=superblock)
    assert contents(daemon, "v", len(NEW)) == NEW


def test_the_space_that_a_mirror_grows_by_is_made_alike(daemon):
    create_mirror(daemon, superblock=True)
    for name in "ab":
        overwrite(daemon, name, SUPERBLOCK_AREA + DATA_BYTES, name.encode() * MIB)
        daemon.rpc("bdev_uring_rescan", name=name)
    await_health(daemon, "ok")
    assert leg_data(daemon, "a") == leg_data(daemon, "b")
    with guest(daemon) as disk:
        assert read_all(disk, disk.size_bytes) == bytes(DATA_BYTES) + b"a" * MIB
