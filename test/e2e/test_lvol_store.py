"""A store on its base: finding it, crashes, damage, the format, and penstock-store."""

import json
import lzma
import os
import random
import struct
import subprocess
import uuid
from collections import Counter
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.daemon import BUILD, RpcError
from harness.disk import DiskError
from harness.load import Load
from harness.lvol import (
    CLAIMS,
    STORE_BYTES,
    attached,
    contents,
    crc32c,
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
from harness.serving import BDEV, create_bdev, image_path, serve_blk

BLOCK = 4 * KIB
SUPERBLOCKS = (0, 64 * KIB)
JOURNAL = 128 * KIB
VERSION_1 = Path(__file__).with_name("lvstore_v1.img.xz")


def overwrite(path, offset, data):
    with path.open("r+b") as image:
        os.pwrite(image.fileno(), data, offset)


def checkpoint_offset(image):
    cluster_size, _, _, data_offset, cluster = struct.unpack_from("<IIIQI", image, 68)
    return data_offset + (cluster - 3) * cluster_size


def without_claim(image):
    return image[: CLAIMS[0]] + image[CLAIMS[-1] + BLOCK :]


def simulate(seed, power_cuts):
    command = [BUILD / "test" / "lvsim", str(seed), str(power_cuts)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-3000:] + run.stdout
    assert "runtime error" not in run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("power_cuts", [300, pytest.param(10_000, marks=pytest.mark.soak)])
def test_simulated_power_cuts(power_cuts):
    often = ("in_recovery", "after_kill", "operations", "lost_caches", "space_waits")
    often += ("full_bases", "failed_flushes")
    seldom = ("groups_cut", "grafts", "grafts_cut", "streams_resumed", "streams_done")
    seldom += ("failed_take_overs", "taken_pending", "taken_failed")
    missing = Counter(
        dict.fromkeys(often, power_cuts // 10 + 1)
        | dict.fromkeys(("failed_writes", "revivals", "take_overs"), power_cuts // 50 + 1)
        | dict.fromkeys(seldom, power_cuts // 500)
        | {"power_cuts": power_cuts, "taken_uncommitted": power_cuts // 2000}
    )
    # A seed that meets too few of some event is followed by the next.
    first = int(os.environ.get("PENSTOCK_TEST_SEED", "1"), 0)
    for seed in range(first, first + 3):
        missing -= Counter(simulate(seed, power_cuts))
        if not missing:
            break
    assert not missing


@pytest.mark.parametrize("seed", [531, 602])
def test_no_overwrite_reaches_a_snapshot_that_failed_and_is_back_after_a_crash(seed):
    """With these seeds the base loses its cache during a snapshot, and then has no space."""
    assert simulate(seed, 300)["lost_caches"]


@pytest.mark.slow
def test_every_completed_write_survives_kills_under_snapshots(daemon):
    create_store(daemon, cluster_sz=64 * KIB)
    create_volume(daemon, "v", 4)
    with attach_blk(serve_blk(daemon, "lvs/v"), queue_count=2) as disk:
        with Load(disk, size=4 * MIB, depth=32) as load:
            for number in range(12):
                snapshot(daemon, "v", f"s{number}")
                if number >= 2:
                    daemon.rpc("bdev_lvol_delete", name=f"lvs/s{number - 2}")
                load.wait_for_progress(random.randrange(20, 120))
                daemon.kill()
                daemon.start()
                open_base(daemon)
                serve_blk(daemon, "lvs/v")
                disk.front_end.reconnect()
        assert list(volumes(daemon)) == ["v", "s10", "s11"]
    daemon.kill()
    assert store_tool("check", image_path(daemon)).stdout == "volume store lvs is sound\n"


def test_a_copy_of_the_file_drops_unflushed_writes_that_could_hide_flushed_ones(daemon):
    """Nothing vouches for a copy: its last records could be ahead of their data."""
    create_store(daemon)
    create_volume(daemon, "v", 1)
    write(daemon, "v", 0, b"x" * 16 * KIB)
    snapshot(daemon, "v", "s")
    with attached(daemon, "v") as disk:
        disk.write(0, b"y" * 16 * KIB)
        disk.write(16 * KIB, b"z" * 16 * KIB)
        image = bytearray(image_path(daemon).read_bytes())
    daemon.restart()
    # The store commits by itself within a second, which a slow test may have taken.
    for at in range(
        image.index(struct.pack("<HHI", 3, 24, 1), JOURNAL) // BLOCK * BLOCK, MIB, BLOCK
    ):
        if image[at + 28]:
            image[at + 28] = 0
            struct.pack_into("<I", image, at, crc32c(image[at + 4 : at + BLOCK]))
    copy = daemon.dir / "copy.img"
    copy.write_bytes(image)
    daemon.rpc("bdev_aio_create", name="copy", filename=str(copy))
    assert contents(daemon, "v", 32 * KIB) == b"x" * 16 * KIB + b"z" * 16 * KIB
    open_base(daemon)
    assert "there is a volume store named lvs already" in daemon.log


def test_a_store_is_found_only_on_its_own_device(daemon):
    create_bdev(daemon, "uring", size=STORE_BYTES)
    part = daemon.rpc("bdev_split_create", base_bdev=BDEV, split_count=2)[0]
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=part, lvs_name="lvs")
    daemon.restart()
    open_base(daemon)
    assert store_names(daemon) == []
    assert "was made on another device" in daemon.log
    daemon.rpc("bdev_split_create", base_bdev=BDEV, split_count=2)
    assert store_names(daemon) == ["lvs"]


def test_a_guests_store_stays_the_guests_and_ours_can_be_nested(daemon):
    create_bdev(daemon, "uring", "guest", size=4 * MIB)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="guest", lvs_name="theirs", cluster_sz=65536)
    daemon.rpc("bdev_uring_delete", name="guest")
    create_store(daemon)
    serial = uuid.UUID(create_volume(daemon, "v", 4))
    forged = bytearray(image_path(daemon, "guest").read_bytes())
    for at in SUPERBLOCKS:
        struct.pack_into("<16s", forged, at + 112, serial.bytes)
        struct.pack_into("<I", forged, at + 8, crc32c(forged[at + 12 : at + BLOCK]))
    write(daemon, "v", 0, bytes(forged))
    create_volume(daemon, "outer", 8)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="lvs/outer", lvs_name="inner")
    daemon.restart()
    open_base(daemon)
    assert store_names(daemon) == ["lvs", "inner"]
    assert "theirs was not made on this volume" in daemon.log


def test_examining_can_be_left_to_the_operator(daemon):
    create_store(daemon)
    daemon.restart("--wait-for-rpc")
    daemon.rpc("bdev_set_options", bdev_auto_examine=False)
    daemon.rpc("framework_start_init")
    open_base(daemon)
    assert store_names(daemon) == []
    with pytest.raises(RpcError, match="holds a volume store already"):
        daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="new")
    daemon.rpc("bdev_examine", name=BDEV)
    assert store_names(daemon) == ["lvs"]


def test_a_saved_configuration_brings_a_volumes_controller_back(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 1)
    socket = serve_blk(daemon, "lvs/v")
    saved = [
        {"subsystem": name, "config": daemon.rpc("framework_get_config", name=name)}
        for name in ("bdev", "vhost_blk")
    ]
    (daemon.dir / "config.json").write_text(json.dumps({"subsystems": saved}))
    daemon.restart("-c", daemon.dir / "config.json")
    with attach_blk(socket) as disk:
        assert disk.size_bytes == MIB


def test_spdks_store_is_overwritten_only_by_force(daemon):
    image_path(daemon).write_bytes(b"SPDKBLOB".ljust(STORE_BYTES, b"\xaa"))
    with pytest.raises(RpcError, match="SPDK's"):
        create_store(daemon)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs", force=True)
    create_volume(daemon, "v", 2, thin=False)
    write(daemon, "v", 512, b"x" * 512)
    assert contents(daemon, "v") == (bytes(512) + b"x" * 512).ljust(2 * MIB, b"\0")
    daemon.rpc("bdev_lvol_delete_lvstore", lvs_name="lvs")
    assert [bdev["claimed"] for bdev in daemon.rpc("bdev_get_bdevs")] == [False]
    daemon.stop()
    assert store_tool("check", image_path(daemon)).returncode == 2


def test_a_store_that_cannot_write_its_metadata_turns_read_only(daemon):
    base = "EE_" + open_base(daemon)
    daemon.rpc("bdev_error_create", base_name=BDEV)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="lvs")
    create_volume(daemon, "v", 4)
    with attached(daemon, "v") as disk:
        disk.write(0, b"x" * 512)
        disk.flush()
        daemon.rpc("bdev_error_inject_error", name=base, io_type="write", error_type="failure")
        with pytest.raises(DiskError):
            disk.write(MIB, b"y" * 512)
        assert store_info(daemon)["free_clusters"] == store_info(daemon)["total_data_clusters"] - 1
        assert not store_info(daemon)["read_only"], "that was only data"

        daemon.rpc("bdev_error_inject_error", name=base, io_type="flush", error_type="failure")
        with pytest.raises(RpcError, match="read-only"):
            snapshot(daemon, "v", "s")
        with pytest.raises(DiskError):
            disk.write(0, b"z" * 512)
        assert disk.read(0, 512) == b"x" * 512
    assert store_info(daemon)["read_only"]
    daemon.rpc("bdev_error_delete", name=base)
    daemon.rpc("bdev_error_create", base_name=BDEV)
    write(daemon, "v", 0, b"z" * 512)


def test_damage_costs_only_what_it_touches(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 40 * 64)
    offsets = range(0, 20 * 64 * MIB, 64 * MIB)
    with attached(daemon, "v") as disk:
        for offset in offsets:
            disk.write(offset, b"x" * 512)
    daemon.stop()
    path = image_path(daemon)
    overwrite(path, SUPERBLOCKS[0] + 100, b"rot")
    assert store_tool("check", path).returncode == 0, "the other copy serves"
    overwrite(path, checkpoint_offset(path.read_bytes()[SUPERBLOCKS[1] :]) + BLOCK + 99, b"rot")
    damaged = path.read_bytes()
    check = store_tool("check", path)
    assert (check.returncode, "block 1 of the checkpoint" in check.stderr) == (1, True)

    daemon.start()
    open_base(daemon)
    assert store_info(daemon).items() >= {"read_only": True, "damaged": True}.items()
    with attached(daemon, "v") as disk:
        requests = [disk.submit_read(offset, 512) for offset in offsets]
        served = [disk.result(request) for request in requests if not disk.status(request)]
    assert 10 <= len(served) < 20
    assert set(served) == {b"x" * 512}
    daemon.stop()
    assert without_claim(path.read_bytes()) == without_claim(damaged)


def test_a_gap_in_the_journal_shows_no_other_volumes_data(daemon):
    create_store(daemon)
    for name in ("kept", "a", "b"):
        create_volume(daemon, name, 1)
    write(daemon, "kept", 0, b"k" * 512)
    write(daemon, "a", 0, b"a" * 512)
    daemon.rpc("bdev_lvol_delete", name="lvs/a")
    wait_for_clearing(daemon)  # so that b gets its cluster
    write(daemon, "b", 0, b"b" * 512)
    create_volume(daemon, "later", 1)
    daemon.kill()
    deletion = image_path(daemon).read_bytes().index(struct.pack("<HHI", 2, 8, 2), JOURNAL)
    overwrite(image_path(daemon), deletion, b"rot")
    daemon.start()
    open_base(daemon)
    assert store_info(daemon)["damaged"]
    assert contents(daemon, "kept", 512) == b"k" * 512
    for name in ("a", "b"):
        with attached(daemon, name) as disk, pytest.raises(DiskError):
            disk.read(0, 512)


def test_a_cluster_that_two_strangers_name_is_damage(daemon):
    create_store(daemon)
    for name in "ab":
        create_volume(daemon, name, 1)
        write(daemon, name, 0, b"x" * MIB)
    daemon.kill()
    image = bytearray(image_path(daemon).read_bytes())
    first, second = (image.index(struct.pack("<HHI", 8, 24, number), JOURNAL) for number in (1, 2))
    image[second + 12 : second + 16] = image[first + 12 : first + 16]
    block = second // BLOCK * BLOCK
    struct.pack_into("<I", image, block, crc32c(image[block + 4 : block + BLOCK]))
    image_path(daemon).write_bytes(image)
    daemon.start()
    open_base(daemon)
    assert (store_info(daemon)["read_only"], "belongs elsewhere" in daemon.log) == (True, True)


@pytest.mark.slow
def test_nonsense_with_good_checksums_is_survived(daemon):
    original = lzma.decompress(VERSION_1.read_bytes())
    checkpoint, rng = checkpoint_offset(original), random.Random(1)
    blocks = [(at, 4) for at in (checkpoint, *range(JOURNAL, JOURNAL + 8 * BLOCK, BLOCK))]
    verdicts = set()
    for _ in range(60):
        image = bytearray(original)
        at, start = rng.choice([*blocks, *blocks[:1] * 6, (0, 12), (0, 12)])
        end = 128 if at == 0 else 32 + struct.unpack_from("<I", image, at + 24)[0]
        for _ in range(rng.randint(1, 3)):
            value = rng.choice([0, 1, 2, 3, 4, 5, 9, 64, 1 << 27, 1 << 31 | 3, 0xFFFFFFFF])
            struct.pack_into("<I", image, at + rng.randrange(20, end, 4), value)
        struct.pack_into("<I", image, at + start - 4, crc32c(image[at + start : at + BLOCK]))
        image_path(daemon).write_bytes(image)
        create_bdev(daemon, "uring", size=len(image))
        verdicts.add(tuple(store["damaged"] for store in daemon.rpc("bdev_lvol_get_lvstores")))
        for name in volumes(daemon):
            if daemon.rpc("bdev_lvol_get_lvstores")[0]["read_only"] or rng.random() < 0.5:
                continue
            daemon.rpc("bdev_lvol_delete", name=volumes(daemon)[name]["uuid"])
        daemon.rpc("bdev_uring_delete", name=BDEV)
    assert verdicts >= {(True,), (False,)}


def assert_contents_of_version_1(daemon):
    s1 = b"a" * 128 * KIB
    s2 = b"b" * 512 + b"a" * 3584 + b"c" * 4096 + s1[8192:]
    expected = {
        "s1": s1,
        "s2": s2,
        "v": s2[: 64 * KIB] + bytes(64 * KIB) + b"d" * 512,
        "c": b"e" * 1024 + s1[1024:],
        "thick": b"t" * 512,
    }
    for name, data in expected.items():
        assert contents(daemon, name) == data.ljust(MIB, b"\0"), name


def test_the_image_of_version_1_opens(daemon):
    """The image stands for the stores that people have. It is never to be made again."""
    path = image_path(daemon)
    path.write_bytes(lzma.decompress(VERSION_1.read_bytes()))
    info = json.loads(store_tool("info", path).stdout)
    assert (info["format_version"], info["damaged"]) == (1, False)
    assert (info["journal_blocks_to_replay"], info["journal_blocks_to_drop"]) == (10, 1)
    parents = {volume["name"]: volume.get("parent") for volume in info["volumes"]}
    assert parents == {"v": "s2", "thick": None, "s1": None, "s2": "s1", "c": "s1"}

    create_bdev(daemon, "uring", size=path.stat().st_size)
    assert "in use" in store_tool("check", path).stderr
    assert_contents_of_version_1(daemon)
    daemon.stop()
    assert json.loads(store_tool("info", path).stdout)["format_version"] == 2


@pytest.mark.slow
def test_a_power_cut_at_any_step_of_the_migration_loses_nothing(daemon):
    """The steps are those of any checkpoint, whose order the simulation checks."""
    path, image = image_path(daemon), bytearray(lzma.decompress(VERSION_1.read_bytes()))
    path.write_bytes(image)
    create_bdev(daemon, "uring", size=len(image))
    migrated = path.read_bytes()
    daemon.rpc("bdev_uring_delete", name=BDEV)
    generations = {at: struct.unpack_from("<Q", image, at + 16) for at in SUPERBLOCKS}
    (checkpoint_blocks,) = struct.unpack_from("<I", migrated, 92)
    checkpoint = range(checkpoint_offset(migrated), len(image), BLOCK)[:checkpoint_blocks]
    # Of two copies that are alike the first is read, so the second is replaced first.
    for at in (*checkpoint, *sorted(reversed(SUPERBLOCKS), key=generations.get)):
        for length in (64, BLOCK):
            image[at : at + length] = migrated[at : at + length]
            path.write_bytes(image)
            create_bdev(daemon, "uring", size=len(image))
            assert not store_info(daemon)["read_only"]
            assert_contents_of_version_1(daemon)
            daemon.rpc("bdev_uring_delete", name=BDEV)
