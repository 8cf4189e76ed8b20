"""The guard rails: a slip is refused under --protect unless it is forced, and else logged."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from harness.blk import attach_blk
from harness.daemon import BINARY, RpcError
from harness.host import restart_from_saved
from harness.lvol import contents, create_store, create_volume, snapshot, store_names, write
from harness.memory import MIB
from harness.nvme_host import NQN, Host, address_of, serve_nvme
from harness.rpc_clients import OURS, run_client
from harness.scsi import attach_scsi, serve_scsi
from harness.serving import BDEV, CONTROLLER, create_bdev, image_path, serve_blk, serve_new
from harness.survival import STATE_FILE, delay

REFUSED = -13
DATA = b"precious" * 64


@pytest.fixture
def guarded(start_daemon):
    return start_daemon("--protect")


def refusal(daemon, method, /, **params):
    with pytest.raises(RpcError) as failure:
        daemon.rpc(method, **params)
    assert failure.value.code == REFUSED, failure.value
    assert failure.value.message.startswith("refused by --protect: ")
    assert failure.value.message.endswith("set force (--force)")
    return failure.value.message


def names(daemon):
    return {bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")}


def tool(*words, **options):
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    subprocess.run(words, check=True, capture_output=True, env={"PATH": path}, **options)


def test_every_method_that_removes_or_exports_a_disk_takes_force():
    """A group of limits is no disk."""
    harmless = {"bdev_delete_qos_group"}
    methods = json.loads(subprocess.check_output([BINARY, "--rpc-schema"]))["methods"]
    risky = [
        method
        for method in methods
        if (
            any(word in method["name"] for word in ("delete", "detach"))
            if method["name"].startswith("bdev_")
            else method.get("effect", {}).get("disk")
        )
    ]
    lacking = {each["name"] for each in risky if "force" not in [p["name"] for p in each["params"]]}
    assert len(risky) > 15
    assert lacking <= harmless


# Taking a disk from its guest.


@pytest.mark.parametrize(
    ("method", "params", "loss"),
    [
        ("bdev_lvol_delete", {"name": "lvs/v"}, "lose that disk and its data"),
        ("bdev_lvol_delete_lvstore", {"lvs_name": "lvs"}, "lose that disk and its data"),
        ("bdev_lvol_set_read_only", {"name": "lvs/v"}, "never be able to write"),
        ("bdev_delay_delete", {"name": f"slow_EE_{BDEV}p1"}, "lose that disk"),
        ("bdev_error_delete", {"name": f"EE_{BDEV}p1"}, "lose that disk"),
        ("bdev_split_delete", {"base_bdev": BDEV}, "lose that disk"),
        ("bdev_malloc_delete", {"name": BDEV}, "lose that disk"),
    ],
)
def test_nothing_under_a_guest_goes_without_force(guarded, method, params, loss):
    part = create_bdev(guarded, "split")
    guarded.rpc("bdev_error_create", base_name=part)
    base = delay(guarded, f"EE_{part}", 0, 0)
    guarded.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="lvs")
    create_volume(guarded, "v", 4)
    socket, before = serve_blk(guarded, "lvs/v"), names(guarded)
    assert "running guest" not in refusal(guarded, method, **params)
    with attach_blk(socket) as disk:
        disk.write(0, DATA)
        message = refusal(guarded, method, **params)
        assert f"controller {CONTROLLER}, which serves lvs/v" in message
        assert f"to a running guest, would {loss}" in message
        assert names(guarded) == before
        disk.write(512, DATA)
        assert disk.read(0, 1024) == 2 * DATA

        guarded.rpc(method, force=True, **params)
        assert f"{method} is forced, although controller {CONTROLLER}" in guarded.log
        assert disk.status(disk.submit_write(0, DATA))


def test_without_the_flag_it_is_only_logged(daemon):
    with attach_blk(serve_new(daemon)):
        daemon.rpc("bdev_malloc_delete", name=BDEV)
    assert f"bdev_malloc_delete goes ahead, although controller {CONTROLLER}" in daemon.log


def test_what_no_controller_serves_goes_unasked(guarded):
    create_store(guarded)
    for name in ("served", "idle"):
        create_volume(guarded, name, 4)
    serve_blk(guarded, "lvs/served")
    snapshot(guarded, "served", "monday")
    guarded.rpc("bdev_lvol_resize", name="lvs/served", size_in_mib=8)
    guarded.rpc("bdev_lvol_delete", name="lvs/monday")
    guarded.rpc("bdev_lvol_delete", name="lvs/idle")
    guarded.rpc("vhost_delete_controller", ctrlr=CONTROLLER)
    guarded.rpc("bdev_lvol_delete_lvstore", lvs_name="lvs")
    guarded.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="again")
    guarded.rpc("bdev_uring_delete", name=BDEV)
    assert "although" not in guarded.log


def test_a_store_counts_its_guests(guarded):
    create_store(guarded)
    for name in "abc":
        create_volume(guarded, name, 4)
        serve_blk(guarded, f"lvs/{name}", name)
    with attach_blk(guarded.socket_path("b")):
        message = refusal(guarded, "bdev_uring_delete", name=BDEV)
    assert f"controller b, which serves lvs/b from {BDEV} to a running guest" in message
    assert "and so would 2 more" in message


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nvme", "virtio"])
def test_a_drive_is_not_detached_under_its_guest(guarded, daemon, kind):
    if kind == "nvme":
        folder = serve_nvme(daemon, create_bdev(daemon)).parent
        where = {"trtype": "VFIOUSER", "traddr": str(folder)}
    else:
        where = {"trtype": "user", "traddr": str(serve_new(daemon)), "dev_type": "blk"}
    (disk,) = guarded.rpc(f"bdev_{kind}_attach_controller", name="Drive", **where)
    serve_blk(guarded, disk)
    assert disk in refusal(guarded, f"bdev_{kind}_detach_controller", name="Drive")
    guarded.rpc(f"bdev_{kind}_detach_controller", name="Drive", force=True)
    assert not names(guarded)


def test_a_target_is_unplugged_from_a_running_guest_only_by_force(guarded):
    socket = serve_scsi(guarded, *(create_bdev(guarded, name=name) for name in "abc"))
    method = "vhost_scsi_controller_remove_target"
    guarded.rpc(method, ctrlr=CONTROLLER, scsi_target_num=2)
    with attach_scsi(socket) as disk:
        assert "serves a to a" in refusal(guarded, method, ctrlr=CONTROLLER, scsi_target_num=0)
        disk.write(0, DATA)
        guarded.rpc(method, ctrlr=CONTROLLER, scsi_target_num=0, force=True)


@pytest.mark.parametrize(
    "what", ["subsystem_remove_ns", "subsystem_remove_listener", "delete_subsystem"]
)
def test_a_running_nvme_host_keeps_its_namespace(guarded, what):
    socket = serve_nvme(guarded, create_bdev(guarded))
    params = {
        "subsystem_remove_ns": {"nsid": 1},
        "subsystem_remove_listener": {"listen_address": address_of(socket.parent)},
    }.get(what, {})
    with Host(socket) as host:
        host.start()
        assert "namespace 1" in refusal(guarded, f"nvmf_{what}", nqn=NQN, **params)
        host.write(0, DATA)
        guarded.rpc(f"nvmf_{what}", nqn=NQN, force=True, **params)


# Losing a volume's data.


def test_a_volume_shrinks_only_by_force(guarded):
    create_store(guarded)
    create_volume(guarded, "v", 2048)
    write(guarded, "v", 30 * MIB, DATA)
    message = refusal(guarded, "bdev_lvol_resize", name="lvs/v", size_in_mib=20)
    assert "lvs/v would shrink from 2048 MiB to 20 MiB" in message
    assert contents(guarded, "v", 31 * MIB)[30 * MIB :].startswith(DATA)
    run_client(OURS, guarded.rpc_socket, "bdev_lvol_resize", "lvs/v", "20", "--force")
    assert guarded.rpc("bdev_get_bdevs", name="lvs/v")[0]["num_blocks"] == 20 * MIB // 512


def test_a_volume_that_a_controller_serves_is_reverted_only_by_force(guarded):
    create_store(guarded)
    create_volume(guarded, "v", 1)
    snapshot(guarded, "v", "empty")
    write(guarded, "v", 0, DATA)
    socket = serve_blk(guarded, "lvs/v", readonly=True)
    params = {"lvol_name": "lvs/v", "snapshot_name": "lvs/empty"}
    with attach_blk(socket) as disk:
        assert "written since the snapshot" in refusal(guarded, "bdev_lvol_revert", **params)
        assert disk.read(0, 512) == DATA
        guarded.rpc("bdev_lvol_revert", force=True, **params)
        assert disk.read(0, 512) == bytes(512)


# Overwriting.


def partitioned(label):
    return lambda path: tool("sfdisk", "-q", path, input=f"label: {label}\n,\n".encode())


def only_the_last_gpt(path):
    partitioned("gpt")(path)
    with path.open("r+b") as image:
        image.seek(512)
        image.write(bytes(MIB))


CONTENTS = {
    "a file system (ext4, labelled home)": lambda path: tool("mkfs.ext4", "-L", "home", path),
    "a file system (btrfs)": lambda path: tool("mkfs.btrfs", "--mixed", path),
    "data (swap)": lambda path: tool("mkswap", path),
    "a partition table (dos)": partitioned("dos"),
    "a partition table (gpt)": partitioned("gpt"),
    "a partition table (gpt), which": only_the_last_gpt,
}


@pytest.mark.parametrize("found", CONTENTS)
def test_a_store_is_made_over_data_only_by_force(guarded, found):
    path = image_path(guarded)
    with path.open("wb") as image:
        image.truncate(32 * MIB)
    CONTENTS[found](path)
    before = path.read_bytes()
    base = delay(guarded, create_bdev(guarded, "uring", size=32 * MIB), 0, 0)
    params = {"bdev_name": base, "lvs_name": "lvs"}
    assert f"bdev {base} holds {found}" in refusal(guarded, "bdev_lvol_create_lvstore", **params)
    assert path.read_bytes() == before
    guarded.rpc("bdev_lvol_create_lvstore", force=True, **params)
    assert store_names(guarded) == ["lvs"]


def test_a_guests_file_system_is_seen_in_a_volume_whatever_its_label(guarded):
    path = guarded.dir / "ext2"
    tool("mkfs.ext2", "-L", b"\xff\x1b[2J\n", path, "2M")
    create_store(guarded)
    create_volume(guarded, "v", 16)
    write(guarded, "v", 0, path.read_bytes())
    message = refusal(guarded, "bdev_lvol_create_lvstore", bdev_name="lvs/v", lvs_name="inner")
    assert "bdev lvs/v holds a file system (ext2" in message


def test_a_bdev_that_cannot_be_read_is_not_taken_for_empty(guarded):
    create_bdev(guarded, name="from")
    guarded.rpc("bdev_error_create", base_name=create_bdev(guarded, "null"))
    guarded.rpc("bdev_error_inject_error", name=f"EE_{BDEV}", io_type="read", error_type="failure")
    assert "unseen" in refusal(guarded, "bdev_copy", src_name="from", dst_name=f"EE_{BDEV}")


@pytest.mark.parametrize("offset", [0, 4 * MIB - 512])
def test_a_copy_goes_onto_any_data_only_by_force(guarded, offset):
    create_store(guarded)
    for name in ("new", "old"):
        create_volume(guarded, name, 4)
    write(guarded, "old", offset, DATA)
    message = refusal(guarded, "bdev_copy", src_name="lvs/new", dst_name="lvs/old")
    assert "bdev lvs/old holds data" in message
    guarded.rpc("bdev_copy", src_name="lvs/old", dst_name="lvs/new")
    assert DATA in contents(guarded, "new")
    guarded.rpc("bdev_copy", src_name="lvs/old", dst_name="lvs/new", force=True)


# Two ways to one disk.


def test_a_second_writer_needs_force_and_a_reader_does_not(guarded):
    create_store(guarded)
    uuid = create_volume(guarded, "v", 4)
    serve_blk(guarded, "lvs/v", "first")
    serve_blk(guarded, "lvs/v", "reader", readonly=True)
    message = refusal(guarded, "vhost_create_blk_controller", ctrlr="second", dev_name=uuid)
    assert "controller second would write to lvs/v while controller first writes" in message
    assert not guarded.socket_path("second").exists()
    serve_scsi(guarded, controller="scsi")
    target = {"ctrlr": "scsi", "scsi_target_num": 0, "bdev_name": "lvs/v"}
    refusal(guarded, "vhost_scsi_controller_add_target", **target)
    guarded.rpc("vhost_scsi_controller_add_target", force=True, **target)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_one_file_is_known_under_any_path(guarded, link):
    create_bdev(guarded, "uring")
    other = guarded.dir / "other.img"
    link(image_path(guarded), other)
    params = {"name": "twin", "filename": str(other)}
    assert f"share its data with bdev {BDEV}" in refusal(guarded, "bdev_aio_create", **params)
    refusal(guarded, "bdev_uring_create", readonly=True, **params)
    assert names(guarded) == {BDEV}

    guarded.rpc("bdev_aio_create", force=True, **params)
    for part in guarded.rpc("bdev_split_create", base_bdev=BDEV, split_count=2):
        serve_blk(guarded, part, part)
    top = delay(guarded, "twin", 0, 0)
    message = refusal(guarded, "vhost_create_blk_controller", ctrlr="c", dev_name=top)
    assert f"while controller {BDEV}p0 writes to {BDEV}p0" in message


def test_a_file_may_have_many_readers(guarded):
    image_path(guarded).write_bytes(DATA)
    for name in "ab":
        guarded.rpc("bdev_aio_create", name=name, filename=str(image_path(guarded)), readonly=True)
    refusal(guarded, "bdev_aio_create", name="c", filename=str(image_path(guarded)))


# Images that are not raw.


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["qcow2"], "qcow2"),
        (["vmdk"], "VMDK"),
        (["vmdk", "-o", "subformat=monolithicFlat"], "VMDK"),
        (["vdi"], "VDI"),
        (["vpc"], "VHD"),
        (["qed"], "QED"),
        (["vhdx"], "VHDX"),
    ],
)
def test_an_image_with_a_format_is_not_served_as_raw(guarded, words, name):
    path = image_path(guarded)
    tool("qemu-img", "create", "-f", *words, path, "4M")
    message = refusal(guarded, "bdev_uring_create", name="d", filename=str(path))
    assert f"{path} is a {name} image" in message
    assert "penstock-rpc volume_import" in message
    os.truncate(path, 16 * MIB)
    guarded.rpc("bdev_uring_create", name="d", filename=str(path), force=True)


# Starting again.


def restart_by_load_config(daemon):
    saved = run_client(OURS, daemon.rpc_socket, "save_config").stdout
    daemon.restart()
    run_client(OURS, daemon.rpc_socket, "load_config", "--force", stdin=saved)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["state file", "upgrade", "-c", "load_config"])
def test_whatever_was_running_comes_back(start_daemon, way):
    flags = {"state file": ["--protect", *STATE_FILE], "upgrade": STATE_FILE}
    daemon = start_daemon(*flags.get(way, ["--protect"]))
    header = b"QFI\xfb".ljust(512, b"\3")
    with attach_blk(serve_new(daemon, "uring")) as disk:
        disk.write(0, header)
    force = {} if way == "upgrade" else {"force": True}
    serve_blk(daemon, BDEV, "second", **force)
    daemon.rpc("bdev_aio_create", name="twin", filename=str(image_path(daemon)), **force)

    if way in flags:
        warnings = daemon.log.count("although")
        daemon.restart("--protect", *STATE_FILE)
        assert daemon.rpc("framework_retry_state") == []
        assert daemon.log.count("although") == warnings
    else:
        (restart_from_saved if way == "-c" else restart_by_load_config)(daemon)
    assert names(daemon) == {BDEV, "twin"}
    with ExitStack() as stack:
        for controller in (CONTROLLER, "second"):
            disk = stack.enter_context(attach_blk(daemon.socket_path(controller)))
            assert disk.read(0, 512) == header


def test_a_disk_that_returns_goes_back_to_both_of_its_writers(guarded):
    serve_new(guarded, "uring")
    serve_blk(guarded, BDEV, "second", force=True)
    guarded.rpc("bdev_uring_delete", name=BDEV, force=True)
    create_bdev(guarded, "uring")
    for controller in (CONTROLLER, "second"):
        with attach_blk(guarded.socket_path(controller)) as disk:
            disk.write(0, DATA)
