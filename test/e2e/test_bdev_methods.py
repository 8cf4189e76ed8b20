"""The methods that create, describe, resize, save and delete bdevs."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.memory import MIB
from harness.serving import BDEV, DISK_BYTES, create_bdev, image_path, iostat, serve_new

UUID = "eae3110e-f5ca-4899-8e35-8d24f024b738"
KINDS = ["null", "malloc", "uring", "aio"]
INVALID_PARAMS = -32602


def names(daemon):
    return [bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")]


def described(daemon, name=BDEV):
    return daemon.rpc("bdev_get_bdevs", name=name)[0]


def refusal(daemon, method, **params):
    before = daemon.rpc("framework_get_config", name="bdev"), names(daemon)
    with pytest.raises(RpcError) as caught:
        daemon.rpc(method, **params)
    assert (daemon.rpc("framework_get_config", name="bdev"), names(daemon)) == before
    return caught.value


@pytest.mark.parametrize("kind", KINDS)
def test_create_and_delete(daemon, kind):
    assert create_bdev(daemon, kind, block_bytes=4096) == BDEV
    info = described(daemon)
    assert (info["block_size"], info["num_blocks"]) == (4096, DISK_BYTES // 4096)
    assert described(daemon, info["uuid"]) == info
    with pytest.raises(RpcError, match=BDEV):
        create_bdev(daemon, kind)
    for other in set(KINDS) - {kind}:
        assert refusal(daemon, f"bdev_{other}_delete", name=BDEV).code == -errno.ENODEV
    assert daemon.rpc(f"bdev_{kind}_delete", name=BDEV) is True
    assert names(daemon) == []
    assert refusal(daemon, f"bdev_{kind}_delete", name=BDEV).code == -errno.ENODEV


@pytest.mark.parametrize("kind", ["null", "malloc"])
def test_bad_geometry_is_refused_by_name(daemon, kind):
    good = {"name": BDEV, "num_blocks": 8, "block_size": 512}
    for key, value in [
        ("block_size", 0),
        ("block_size", 520),
        ("physical_block_size", 1000),
        ("num_blocks", 0),
        ("num_blocks", 1 << 60),
        ("md_size", 8),
        ("dif_type", 1),
    ]:
        assert key in refusal(daemon, f"bdev_{kind}_create", **good | {key: value}).message


def test_malloc_names_itself_and_refuses_what_cannot_fit(daemon):
    create_bdev(daemon, name="Malloc0")
    assert daemon.rpc("bdev_malloc_create", num_blocks=8, block_size=512) == "Malloc1"
    error = refusal(daemon, "bdev_malloc_create", num_blocks=1 << 40, block_size=512)
    assert error.code == -errno.ENOMEM


def test_what_cannot_be_an_image_is_refused(daemon):
    os.mkfifo(daemon.dir / "fifo")
    (daemon.dir / "empty").touch()
    (daemon.dir / "ragged").write_bytes(bytes(1000))
    for name, words in [
        ("absent", "No such file"),
        ("fifo", "neither"),
        (".", "neither"),
        ("empty", "whole blocks"),
        ("ragged", "whole blocks"),
    ]:
        path = str(daemon.dir / name)
        message = refusal(daemon, "bdev_uring_create", name=BDEV, filename=path).message
        assert path in message and words in message


@pytest.mark.parametrize("kind", ["null", "uring", "aio"])
def test_a_disk_in_use_grows_but_does_not_shrink(daemon, kind):
    def resize(size):
        if kind == "null":
            daemon.rpc("bdev_null_resize", name=BDEV, new_size=size // MIB)
        else:
            os.truncate(image_path(daemon), size)
            daemon.rpc(f"bdev_{kind}_rescan", name=BDEV)

    with attach_blk(serve_new(daemon, kind)) as disk:
        resize(2 * DISK_BYTES)
        disk.write(2 * DISK_BYTES - 512, bytes(512))
        with pytest.raises(RpcError) as caught:
            resize(DISK_BYTES)
    assert caught.value.code == (-errno.EINVAL if kind == "null" else -errno.EBUSY)
    assert described(daemon)["num_blocks"] == 2 * DISK_BYTES // 512


def test_get_bdevs_waits_for_a_name(daemon):
    assert refusal(daemon, "bdev_get_bdevs", name=BDEV, timeout=10).code == -errno.ETIMEDOUT
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(daemon.rpc, "bdev_get_bdevs", name=BDEV, timeout=60_000)
        create_bdev(daemon)
        assert waiting.result()[0]["name"] == BDEV


def test_a_saved_configuration_makes_the_same_bdevs(daemon):
    for kind in KINDS:
        create_bdev(daemon, kind, kind, block_bytes=4096)
    image = str(image_path(daemon, "aio"))
    daemon.rpc("bdev_uring_create", name="Base", filename=image, readonly=True, uuid=UUID)
    daemon.rpc("bdev_split_create", base_bdev="Base", split_count=2, split_size_mb=1)
    daemon.rpc("bdev_split_create", base_bdev="Basep1", split_count=2)
    before = daemon.rpc("bdev_get_bdevs")
    calls = daemon.rpc("framework_get_config", name="bdev")
    config = daemon.dir / "config.json"
    config.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
    daemon.restart("-c", config)
    assert daemon.rpc("bdev_get_bdevs") == before
    assert described(daemon, UUID)["name"] == "Base"
    assert not described(daemon, "Basep1p0")["supported_io_types"]["write"]


def test_examining_by_hand(start_daemon):
    daemon = start_daemon("--wait-for-rpc")
    daemon.rpc("bdev_set_options", bdev_auto_examine=False)
    daemon.rpc("bdev_set_options", bdev_io_pool_size=1)
    daemon.rpc("framework_start_init")
    daemon.rpc("bdev_examine", name=BDEV)
    assert daemon.rpc("framework_get_config", name="bdev") == [
        {"method": "bdev_set_options", "params": {"bdev_auto_examine": False}},
        {"method": "bdev_examine", "params": {"name": BDEV}},
        {"method": "bdev_wait_for_examine"},
    ]


def test_counters(daemon):
    create_bdev(daemon, "null", "Other")
    with attach_blk(serve_new(daemon)) as disk:
        disk.write(0, bytes(1024))
        disk.read(0, 512)
        disk.read(0, 4096)
        disk.discard(0, 8192)
        expected = {"num_read_ops": 2, "bytes_read": 4608, "bytes_written": 1024}
        assert iostat(daemon).items() >= (expected | {"bytes_unmapped": 8192}).items()
        channels = daemon.rpc("bdev_get_iostat", names=[BDEV], per_channel=True)["channels"]
        assert sum(channel["bytes_read"] for channel in channels) == 4608

    daemon.rpc("bdev_reset_iostat", mode="maxmin")
    both = daemon.rpc("bdev_get_iostat", names=[BDEV, "Other"], reset_mode="all")["bdevs"]
    assert [(each["name"], each["num_read_ops"]) for each in both] == [(BDEV, 2), ("Other", 0)]
    assert iostat(daemon)["num_read_ops"] == 0
    assert refusal(daemon, "bdev_get_iostat", names=[BDEV, "Absent"]).code == -errno.ENODEV
    assert refusal(daemon, "bdev_get_iostat", names=[BDEV, 1]).code == INVALID_PARAMS
    assert "per_channel" in refusal(daemon, "bdev_get_iostat", per_channel=True).message


def test_a_split_follows_its_base(daemon):
    parts = [f"{BDEV}p{index}" for index in range(3)]
    assert daemon.rpc("bdev_split_create", base_bdev=BDEV, split_count=3) == []
    for _ in range(2):
        create_bdev(daemon)
        assert names(daemon) == [BDEV, *parts]
        assert described(daemon)["claimed"]
        daemon.rpc("bdev_malloc_delete", name=BDEV)
        assert names(daemon) == []
    create_bdev(daemon)
    daemon.rpc("bdev_split_delete", base_bdev=BDEV)
    assert names(daemon) == [BDEV]
    assert not described(daemon)["claimed"]


def test_a_split_is_made_whole_or_not_at_all(daemon):
    create_bdev(daemon)
    create_bdev(daemon, "null", f"{BDEV}p2")
    split = {"base_bdev": BDEV, "split_count": 4}
    assert f"{BDEV}p2" in refusal(daemon, "bdev_split_create", **split).message
    assert "too few" in refusal(daemon, "bdev_split_create", **split, split_size_mb=17).message
    assert "multiple" in refusal(daemon, "bdev_split_create", **split, split_size_bytes=9).message
    both = {"split_size_mb": 1, "split_size_bytes": 512}
    assert "not both" in refusal(daemon, "bdev_split_create", **split, **both).message
    assert "not split" in refusal(daemon, "bdev_split_delete", base_bdev=BDEV).message
    assert daemon.rpc("bdev_split_create", **split, split_size_mb=7) == [f"{BDEV}p0", f"{BDEV}p1"]
    assert "already" in refusal(daemon, "bdev_split_create", **split).message


def test_interleaving_is_accepted_where_there_is_no_metadata(daemon):
    """OPI's bridge always asks for it."""
    params = {"name": "m", "num_blocks": 8, "block_size": 512, "md_interleave": True}
    with pytest.raises(RpcError, match="'md_size' asks for what Penstock does not support"):
        daemon.rpc("bdev_malloc_create", md_size=8, **params)
    daemon.rpc("bdev_malloc_create", md_size=0, **params)
    assert daemon.rpc("bdev_get_bdevs")[0]["block_size"] == 512
