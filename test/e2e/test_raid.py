"""The methods on arrays, and raid0 and concat. What is said of SPDK was seen with v26.05."""

import errno
import hashlib
import random

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.load import Load
from harness.lvol import read_all
from harness.memory import KIB, MIB
from harness.page import Page
from harness.raid import (
    ARRAY,
    array_info,
    arrays,
    create_array,
    create_mirror,
    guest,
    inject,
    last_job,
    leg_states,
    open_leg,
    overwrite,
)
from harness.serving import create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, crash
from harness.wait import wait_until

NO_UUID = "00000000-0000-0000-0000-000000000000"
UNEVEN_LEGS = {"a": MIB + 1536, "b": 2 * MIB + 70 * KIB, "c": MIB + 200 * KIB}

# Of the three files, after fill_uneven_array() on SPDK.
SPDK_LAYOUTS = {
    "raid0": "3bb29b4ff0deebbd60bd776ab0cf7825",
    "concat": "589cf80295d5f87f4e325407dc2f2bd9",
}


def open_uneven_legs(daemon):
    return [create_bdev(daemon, "aio", name, size=size) for name, size in UNEVEN_LEGS.items()]


def fill_uneven_array(daemon, level):
    """Returns what the array holds, and a digest of its legs."""
    create_array(daemon, open_uneven_legs(daemon), level)
    with attach_blk(serve_blk(daemon, ARRAY)) as disk:
        data = random.Random(1).randbytes(disk.size_bytes)
        for at in range(0, len(data), 100 * KIB):
            disk.write(at, data[at : at + 100 * KIB])
        disk.flush()
    legs = b"".join(image_path(daemon, name).read_bytes() for name in UNEVEN_LEGS)
    return data, hashlib.sha256(legs).hexdigest()[:32]


def saved(daemon):
    calls = daemon.rpc("framework_get_config", name="bdev")
    return [call for call in calls if "raid" in call["method"]]


def refusal(call, *args, **params):
    with pytest.raises(RpcError) as raised:
        call(*args, **params)
    return raised.value


@pytest.mark.parametrize("level", SPDK_LAYOUTS)
def test_data_lies_where_spdk_puts_it(daemon, level):
    data, digest = fill_uneven_array(daemon, level)
    assert digest == SPDK_LAYOUTS[level]
    with guest(daemon) as disk:
        assert read_all(disk, len(data)) == data


@pytest.mark.parametrize("level", SPDK_LAYOUTS)
def test_zeroes_and_holes_span_strips_and_legs(daemon, level):
    data, _ = fill_uneven_array(daemon, level)
    model, rng = bytearray(data), random.Random(2)
    with guest(daemon) as disk:
        for _ in range(8):
            start = rng.randrange(0, len(model) - 512, 512)
            end = min(len(model), start + rng.randrange(512, 400 * KIB, 512))
            disk.write_zeroes(start, end - start)
            model[start:end] = bytes(end - start)
        disk.discard(512 * KIB, 2 * MIB)
        model[512 * KIB : 2560 * KIB] = bytes(2 * MIB)
        disk.flush()
        assert read_all(disk, len(model)) == model
    daemon.rpc("vhost_delete_controller", ctrlr="vhost.0")
    before = iostat(daemon, ARRAY)["bytes_read"]
    daemon.rpc("bdev_copy", src_name=ARRAY, dst_name=open_leg(daemon, "copy"))
    assert image_path(daemon, "copy").read_bytes()[: len(model)] == model
    assert iostat(daemon, ARRAY)["bytes_read"] - before <= len(model) - MIB


def test_a_flush_reaches_every_leg(daemon):
    create_array(daemon, [open_leg(daemon, name, faulty=True) for name in "ab"], "concat")
    with guest(daemon) as disk:
        inject(daemon, "EE_b", "flush", 1)
        with pytest.raises(DiskError):
            disk.flush()
        disk.flush()


def test_replies_and_the_saved_call_are_spdks(daemon):
    legs = [create_bdev(daemon, "malloc", name, size=MIB + 512) for name in "ab"]
    create_array(daemon, legs, "0")
    [bdev] = daemon.rpc("bdev_get_bdevs", name=ARRAY)
    uuid, info = bdev["uuid"], array_info(daemon)
    assert (bdev["product_name"], bdev["num_blocks"]) == ("Raid Volume", 4096)
    assert {"name": ARRAY, **bdev["driver_specific"]["raid"]} == info
    spdks = {"uuid": uuid, "strip_size_kb": 64, "raid_level": "raid0", "name": ARRAY}
    counts = {f"num_base_bdevs{which}": 2 for which in ("", "_discovered", "_operational")}
    assert info.items() >= {**spdks, **counts, "state": "online", "superblock": False}.items()
    first = {"name": "a", "is_configured": True, "data_offset": 0, "data_size": 2048}
    assert info["base_bdevs_list"][0].items() >= first.items()
    assert saved(daemon) == [
        {"method": "bdev_raid_create", "params": {**spdks, "base_bdevs": legs}}
    ]
    assert daemon.rpc("bdev_raid_get_bdevs", category="offline") == []

    assert daemon.rpc("bdev_raid_remove_base_bdev", name="a") is True
    [info] = daemon.rpc("bdev_raid_get_bdevs", category="offline")
    gone = {"name": None, "uuid": NO_UUID, "is_configured": False}
    assert info["base_bdevs_list"][0].items() >= gone.items()
    assert saved(daemon) == []
    daemon.rpc("bdev_raid_add_base_bdev", raid_bdev=ARRAY, base_bdev="a")
    assert array_info(daemon)["state"] == "online"
    assert daemon.rpc("bdev_raid_delete", name=ARRAY) is True
    assert not any(bdev["claimed"] for bdev in daemon.rpc("bdev_get_bdevs"))


def test_a_degraded_mirror_is_saved_as_in_spdk_and_loads(daemon):
    create_mirror(daemon)
    daemon.rpc("bdev_raid_remove_base_bdev", name="b")
    daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=7, process_window_size_kb=64)
    options, create = saved(daemon)
    assert options["params"] == {"process_max_bandwidth_mb_sec": 7}
    assert create["params"]["base_bdevs"] == ["a", "removed_base_bdev_1"]
    daemon.rpc("bdev_raid_delete", name=ARRAY)
    daemon.rpc("bdev_raid_create", **create["params"])
    daemon.rpc("bdev_raid_add_base_bdev", raid_bdev=ARRAY, base_bdev="b")
    assert (last_job(daemon)["kind"], last_job(daemon)["mbytes_per_sec"]) == ("rebuild", 7)


def test_bad_calls_get_spdks_codes_and_change_nothing(daemon):
    for name in "abc":
        create_bdev(daemon, "malloc", name, size=2 * MIB)
    create_bdev(daemon, "malloc", "small", size=32 * KIB)
    create_bdev(daemon, "malloc", "k", size=2 * MIB, block_bytes=4096)
    for legs, level, params, code, words in [
        ("a b", "raid0", {"strip_size_kb": 0}, errno.EINVAL, "power of two"),
        ("a b", "concat", {"strip_size_kb": 3}, errno.EINVAL, "power of two"),
        ("a b", "raid1", {"strip_size_kb": 4}, errno.EINVAL, "no strips"),
        ("a", "raid1", {}, errno.EINVAL, "2 to 32"),
        ("", "raid0", {}, errno.EINVAL, "1 to 255"),
        ("a b c", "raid5f", {}, errno.EINVAL, "raid5f"),
        ("a a", "raid1", {}, errno.EPERM, "twice"),
        ("a k", "raid1", {}, errno.EINVAL, "blocks of 4096"),
        ("k", "raid0", {"strip_size_kb": 1}, errno.EINVAL, "larger than a strip"),
        ("a small", "raid0", {}, errno.EINVAL, "needs 65536"),
        ("a small", "raid1", {"superblock": True}, errno.EINVAL, "bdev small"),
        ("a b", "raid1", {"name": "c"}, errno.EEXIST, "File exists"),
        ("a b", "raid1", {"name": ""}, errno.EINVAL, "name"),
        ("a " * 256, "raid0", {}, 32602, "255 names"),
    ]:
        error = refusal(create_array, daemon, legs.split(), level, **params)
        assert (error.code, words in error.message) == (-code, True), error
    assert arrays(daemon) == []

    create_array(daemon, "ab")
    assert refusal(create_array, daemon, "ac", name="other").code == -errno.EPERM
    add = "bdev_raid_add_base_bdev"
    assert refusal(daemon.rpc, add, raid_bdev=ARRAY, base_bdev="c").code == -errno.EINVAL
    daemon.rpc("bdev_raid_remove_base_bdev", name="b")
    for method, params, code in [
        (add, {"raid_bdev": "none", "base_bdev": "c"}, errno.ENODEV),
        (add, {"raid_bdev": ARRAY, "base_bdev": "none"}, errno.ENODEV),
        (add, {"raid_bdev": ARRAY, "base_bdev": "small"}, errno.EINVAL),
        (add, {"raid_bdev": ARRAY, "base_bdev": "k"}, errno.EINVAL),
        (add, {"raid_bdev": ARRAY, "base_bdev": "a"}, errno.EPERM),
        (add, {"raid_bdev": ARRAY, "base_bdev": ARRAY}, errno.ELOOP),
        ("bdev_raid_remove_base_bdev", {"name": "c"}, errno.ENODEV),
        ("bdev_raid_remove_base_bdev", {"name": "a"}, errno.EBUSY),
        ("bdev_raid_trust_base_bdev", {"name": "a"}, errno.EALREADY),
        ("bdev_raid_delete", {"name": "a"}, errno.ENODEV),
    ]:
        assert refusal(daemon.rpc, method, **params).code == -code, params
    assert leg_states(daemon) == ["in_sync", "empty"]


def test_an_array_waits_for_its_legs_and_keeps_its_name(daemon):
    create_array(daemon, "ab", "raid0")
    open_leg(daemon, "a")
    [info] = daemon.rpc("bdev_raid_get_bdevs", category="configuring")
    assert [leg["name"] for leg in info["base_bdevs_list"]] == ["a", "b"]
    assert (info["num_base_bdevs_discovered"], "bdev b" in info["error"]) == (1, True)
    assert refusal(create_bdev, daemon, "malloc", ARRAY).code == -errno.EEXIST
    open_leg(daemon, "b")
    assert array_info(daemon)["health"] == "ok"


def test_an_array_cannot_stand_on_itself(daemon):
    create_array(daemon, [open_leg(daemon, "a"), "removed_base_bdev_1"])
    create_array(daemon, [ARRAY], "concat", name="top")
    add = {"raid_bdev": ARRAY, "base_bdev": "top"}
    assert refusal(daemon.rpc, "bdev_raid_add_base_bdev", **add).code == -errno.ELOOP


@pytest.mark.parametrize("superblock", [False, True])
def test_a_stripe_comes_back_with_its_own_leg_and_no_other(start_daemon, superblock):
    daemon = start_daemon(*STATE_FILE)
    create_array(daemon, [open_leg(daemon, name) for name in "ab"], "raid0", superblock=superblock)
    with attach_blk(serve_blk(daemon, ARRAY)) as disk:
        disk.write(0, b"x" * 256 * KIB)
        daemon.rpc("bdev_uring_delete", name="b")
        with pytest.raises(DiskError):
            disk.read(0, 512)
    create_bdev(daemon, "malloc", "b")
    crash(daemon)
    assert (array_info(daemon)["state"], leg_states(daemon)) == ("offline", ["present", "missing"])
    assert "bdev_raid_create" in [call["method"] for call in daemon.rpc("framework_retry_state")]
    daemon.rpc("bdev_uring_create", name="again", filename=str(image_path(daemon, "b")))
    with attach_blk(daemon.socket_path("vhost.0")) as disk:
        assert disk.read(0, 256 * KIB) == b"x" * 256 * KIB


@pytest.mark.parametrize(("superblock", "flags"), [(False, STATE_FILE), (True, ())])
def test_a_leg_that_grows_does_not_move_a_concats_data(start_daemon, superblock, flags):
    daemon = start_daemon(*flags)
    create_array(daemon, [open_leg(daemon, name) for name in "ab"], "concat", superblock=superblock)
    with guest(daemon) as disk:
        last = disk.size_bytes - 512
        disk.write(last, b"z" * 512)
    daemon.stop()
    overwrite(daemon, "a", 12 * MIB - 1, b"\0")
    daemon.start()
    for name in "ba" if superblock else "":
        open_leg(daemon, name)
    with guest(daemon) as disk:
        assert (disk.size_bytes, disk.read(last, 512)) == (last + 512, b"z" * 512)


@pytest.mark.parametrize(("level", "blocks"), [("raid0", 8192), ("raid1", 4096), ("concat", 4096)])
def test_an_array_grows_with_all_of_its_legs(daemon, level, blocks):
    create_array(daemon, [create_bdev(daemon, "null", name, size=MIB) for name in "ab"], level)
    sizes = [daemon.rpc("bdev_get_bdevs", name=ARRAY)[0]["num_blocks"]]
    for name in "ab":
        daemon.rpc("bdev_null_resize", name=name, new_size=2)
        sizes.append(daemon.rpc("bdev_get_bdevs", name=ARRAY)[0]["num_blocks"])
    assert sizes == [sizes[0], sizes[0], blocks]


def test_protect_guards_legs_that_hold_data_and_arrays_that_are_served(start_daemon):
    daemon = start_daemon("--protect")
    for name in "abc":
        open_leg(daemon, name)
    overwrite(daemon, "c", 0, b"data")
    assert refusal(create_array, daemon, "ac", superblock=True).code == -errno.EACCES
    create_array(daemon, "ab", superblock=True)
    serve_blk(daemon, ARRAY)
    daemon.rpc("bdev_raid_remove_base_bdev", name="b")
    add = {"raid_bdev": ARRAY, "base_bdev": "c"}
    assert refusal(daemon.rpc, "bdev_raid_add_base_bdev", **add).code == -errno.EACCES
    daemon.rpc("bdev_raid_add_base_bdev", **add, force=True)
    assert refusal(daemon.rpc, "bdev_raid_delete", name=ARRAY).code == -errno.EACCES
    daemon.rpc("bdev_raid_delete", name=ARRAY, force=True)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["raid0", "raid1"])
@pytest.mark.parametrize(("superblock", "flags"), [(False, STATE_FILE), (True, ())])
def test_a_leg_moves_under_its_guest(start_daemon, level, superblock, flags):
    daemon = start_daemon(*flags)
    create_array(daemon, [open_leg(daemon, name) for name in "ab"], level, superblock=superblock)
    with guest(daemon) as disk, Load(disk) as load:
        job = daemon.rpc("bdev_move", src_name="a", dst_name=open_leg(daemon, "c", faulty=True))
        wait_until(lambda: daemon.rpc("bdev_get_jobs", id=job)[0]["state"] == "done", "the move")
        load.wait_for_progress()
    crash(daemon)
    for name in "abc" if superblock else "":
        open_leg(daemon, name, faulty=name == "c")
    assert [leg["name"] for leg in array_info(daemon)["base_bdevs_list"]] == ["EE_c", "b"]
    assert leg_states(daemon) == ["in_sync", "in_sync"]
    with guest(daemon) as disk:
        assert read_all(disk, load.size) == load.model


@pytest.mark.slow
def test_a_stripe_of_mirrors_is_found_again(daemon):
    for name, legs in {"left": "ab", "right": "cd"}.items():
        create_array(daemon, [open_leg(daemon, leg) for leg in legs], name=name, superblock=True)
    create_array(daemon, ["left", "right"], "raid0", superblock=True)
    with guest(daemon) as disk, Load(disk, max_request_bytes=200 * KIB) as load:
        load.wait_for_progress()
        daemon.rpc("bdev_uring_delete", name="c")
        load.wait_for_progress()
    crash(daemon)
    for name in "dba":
        open_leg(daemon, name)
    with guest(daemon) as disk:
        assert read_all(disk, load.size) == load.model


@pytest.mark.slow
def test_the_manuals_commands_work(daemon, tmp_path):
    page = Page("raid.md", daemon, paths={"/srv/disks": tmp_path})
    page.run_all()
    page.check_all_run()
    assert arrays(daemon) == []
    assert "rebuild" in [job["kind"] for job in daemon.rpc("bdev_get_jobs")]
