"""An export keeps to its own disk: through renames, absences and restarts, and never another's."""

import json
import os
import socket
import struct
from contextlib import ExitStack

import pytest

from harness.blk import BlkFeature, attach_blk
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.host import restart_from_saved
from harness.locks import is_locked
from harness.lvol import create_store, create_volume, open_base, snapshot, write
from harness.nvme_host import NQN, Host, add_namespace, controllers, serve_nvme
from harness.rpc_clients import OURS, run_client
from harness.scsi import ScsiDisk, add_target, attach_scsi, remove_target, serve_scsi
from harness.serving import BDEV, CONTROLLER, create_bdev, image_path, serve_blk
from harness.survival import STATE_FILE, controller_info, crash, delay, saved_calls
from harness.wait import wait_until

MINE, THEIRS = b"m" * 512, b"t" * 512
LIMIT = {"rw_ios_per_sec": 5000}


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(*STATE_FILE)


def first_block(path):
    with attach_blk(path) as disk:
        return disk.read(0, 512)


def limit_of(daemon, bdev):
    return daemon.rpc("bdev_get_bdevs", name=bdev)[0]["assigned_rate_limits"]["rw_ios_per_sec"]


def state_of(daemon, controller=CONTROLLER):
    return controller_info(daemon, controller)["state"]


def file_bdev(daemon, name=BDEV, data=MINE):
    create_bdev(daemon, "uring", name)
    with image_path(daemon, name).open("r+b") as image:
        image.write(data)
    return name


def stack_on(daemon, kind, base):
    if kind == "delay":
        return delay(daemon, base, 0, 0)
    if kind == "split":
        return daemon.rpc("bdev_split_create", base_bdev=base, split_count=2)[0]
    daemon.rpc("bdev_error_create", base_name=base)
    return f"EE_{base}"


@pytest.mark.parametrize("renamed", ["volume", "store"])
@pytest.mark.parametrize("kind", ["delay", "error", "split"])
def test_a_filter_stays_on_its_volume_when_the_name_passes_to_another(daemon, kind, renamed):
    create_store(daemon)
    create_volume(daemon, "v", 2)
    write(daemon, "v", 0, MINE)
    path = serve_blk(daemon, stack_on(daemon, kind, "lvs/v"))
    if renamed == "volume":
        daemon.rpc("bdev_lvol_rename", old_name="lvs/v", new_name="old")
    else:
        daemon.rpc("bdev_lvol_rename_lvstore", old_name="lvs", new_name="old")
        other = create_bdev(daemon, "uring", "other")
        daemon.rpc("bdev_lvol_create_lvstore", bdev_name=other, lvs_name="lvs")
    create_volume(daemon, "v", 2)
    write(daemon, "v", 0, THEIRS)
    crash(daemon)
    assert first_block(path) == MINE


@pytest.mark.parametrize("name", ["X", "basep1"])
def test_a_bdev_that_waits_for_its_base_keeps_its_name(daemon, name):
    latencies = {f"{a}_{b}_latency": 0 for a in ("avg", "p99") for b in ("read", "write")}
    if name == "X":
        daemon.rpc("bdev_delay_create", name=name, base_bdev_name="base", **latencies)
    else:
        daemon.rpc("bdev_split_create", base_bdev="base", split_count=2)
    with pytest.raises(RpcError, match=f"'{name}' names a bdev that waits for its base, base"):
        create_bdev(daemon, "uring", name)
    create_bdev(daemon, "null", "base")
    assert daemon.rpc("bdev_get_bdevs", name=name)[0]["product_name"] != "URING bdev"


def test_a_blk_guest_gets_its_disk_back_without_reconnecting(daemon):
    path = serve_blk(daemon, file_bdev(daemon))
    daemon.rpc("bdev_set_qos_limit", name=BDEV, **LIMIT)
    with attach_blk(path) as disk:
        serial = disk.serial()
        daemon.rpc("bdev_uring_delete", name=BDEV)
        info = controller_info(daemon)
        assert info["state"] == "disk_missing"
        assert [each["bdev_name"] for each in info["missing_disks"]] == [BDEV]
        with pytest.raises(DiskError):
            disk.read(0, 512)

        daemon.rpc("bdev_aio_create", name="renamed", filename=str(image_path(daemon)))
        assert (disk.read(0, 512), disk.serial()) == (MINE, serial)
        disk.write(512, THEIRS)
        disk.flush()
        assert (state_of(daemon), limit_of(daemon, "renamed")) == ("running", 5000)
    for restart in (crash, restart_from_saved):
        restart(daemon)
        with attach_blk(path) as disk:
            assert (disk.read(512, 512), disk.serial()) == (THEIRS, serial)
        daemon.flags = ()


def test_a_disk_that_returns_is_locked_for_its_running_guest(daemon):
    with attach_blk(serve_blk(daemon, file_bdev(daemon))):
        daemon.rpc("bdev_uring_delete", name=BDEV)
        create_bdev(daemon, "uring")
        assert is_locked(image_path(daemon))


@pytest.mark.parametrize("kind", ["uring", "malloc"])
@pytest.mark.parametrize("stack", [None, "split", "delay"])
def test_another_disk_of_the_same_name_is_not_served(daemon, kind, stack):
    base = create_bdev(daemon, kind)
    path = serve_blk(daemon, stack_on(daemon, stack, base) if stack else base)
    with attach_blk(path) as disk:
        daemon.rpc(f"bdev_{kind}_delete", name=base)
        image_path(daemon).unlink(missing_ok=True)
        create_bdev(daemon, kind)
        daemon.rpc("framework_retry_state")
        with pytest.raises(DiskError):
            disk.read(0, 512)
    crash(daemon)
    (waiting,) = daemon.rpc("framework_retry_state")
    assert "another has that name" in waiting["error"]
    assert state_of(daemon) == "disk_missing"


def test_a_disk_with_the_same_uuid_is_the_same_disk(daemon):
    uuid = daemon.rpc("bdev_get_bdevs", name=file_bdev(daemon))[0]["uuid"]
    path = serve_blk(daemon, BDEV)
    daemon.rpc("bdev_uring_delete", name=BDEV)
    daemon.restart()
    assert not path.exists()
    copy = daemon.dir / "copy.img"
    copy.write_bytes(image_path(daemon).read_bytes())
    daemon.rpc("bdev_uring_create", name="copy", filename=str(copy), uuid=uuid)
    with attach_blk(path) as disk:
        assert (disk.read(0, 512), disk.serial().rstrip(b"\0")) == (MINE, BDEV.encode())


def test_a_disk_that_returns_in_another_shape_waits_until_its_guest_has_left(daemon):
    path = serve_blk(daemon, file_bdev(daemon))
    with attach_blk(path) as disk:
        daemon.rpc("bdev_uring_delete", name=BDEV)
        create_bdev(daemon, "uring", block_bytes=4096)
        assert "another block size" in controller_info(daemon)["missing_disks"][0]["error"]
        with pytest.raises(DiskError):
            disk.read(0, 4096)
    wait_until(lambda: not daemon.rpc("framework_retry_state"), "the disk to be taken")
    with attach_blk(path) as disk:
        assert disk.block_bytes == 4096


def test_a_flush_does_not_vouch_for_writes_that_went_with_the_disk(daemon):
    faulty = stack_on(daemon, "error", file_bdev(daemon))
    with attach_blk(serve_blk(daemon, faulty)) as disk:
        disk.write(0, THEIRS)
        daemon.rpc("bdev_error_inject_error", name=faulty, io_type="flush", error_type="failure")
        daemon.rpc("bdev_uring_delete", name=BDEV)
        create_bdev(daemon, "uring")
        with pytest.raises(DiskError):
            disk.flush()
        disk.flush()


@pytest.mark.parametrize("restart", [False, True], ids=["running", "restarted"])
def test_volumes_keep_their_controllers_and_limits_while_their_base_is_away(daemon, restart):
    create_store(daemon)
    served, idle = create_volume(daemon, "served", 1), create_volume(daemon, "idle", 1)
    write(daemon, "served", 0, MINE)
    path = serve_blk(daemon, served)
    daemon.rpc("bdev_set_qos_group", name="group", **LIMIT)
    daemon.rpc("bdev_set_qos_limit", name=served, **LIMIT)
    daemon.rpc("bdev_set_qos_limit", name=idle, group="group")
    daemon.rpc("bdev_enable_histogram", name=idle, enable=True)
    daemon.rpc("bdev_uring_delete", name=BDEV)
    if restart:
        crash(daemon)
    assert state_of(daemon) == "disk_missing"
    open_base(daemon)
    assert (first_block(path), limit_of(daemon, served)) == (MINE, 5000)
    assert daemon.rpc("bdev_get_qos_groups")[0]["bdevs"] == [idle]
    assert daemon.rpc("bdev_get_histogram", name=idle)["granularity"] == 7


@pytest.mark.parametrize("what", ["volume", "store", "bdev", "split", "delay"])
def test_a_deleted_disks_limit_lasts_only_as_long_as_its_controller(daemon, what):
    if what in ("volume", "store"):
        create_store(daemon)
        disk = create_volume(daemon, "v", 1)
    else:
        base = file_bdev(daemon)
        disk = base if what == "bdev" else stack_on(daemon, what, base)
    serve_blk(daemon, disk)
    daemon.rpc("bdev_set_qos_limit", name=disk, **LIMIT)
    method, params = {
        "volume": ("bdev_lvol_delete", {"name": "lvs/v"}),
        "store": ("bdev_lvol_delete_lvstore", {"lvs_name": "lvs"}),
        "bdev": ("bdev_uring_delete", {"name": disk}),
        "split": ("bdev_split_delete", {"base_bdev": BDEV}),
        "delay": ("bdev_delay_delete", {"name": disk}),
    }[what]
    daemon.rpc(method, **params)
    crash(daemon)
    assert "bdev_set_qos_limit" in [call["method"] for call in saved_calls(daemon)]
    daemon.rpc("vhost_delete_controller", ctrlr=CONTROLLER)
    assert disk not in [call.get("params", {}).get("name") for call in saved_calls(daemon)]


def test_a_scsi_target_returns_under_its_number_with_its_serial(daemon):
    def serial_and_wwn(disk):
        pages = (struct.pack(">BBBHB", 0x12, 1, page, 255, 0) for page in (0x80, 0x83))
        return [disk.result(disk.submit(cdb, read_bytes=255)) for cdb in pages]

    path = serve_scsi(daemon, create_bdev(daemon, "null", "stays"), file_bdev(daemon))
    with attach_scsi(path) as disk:
        before = serial_and_wwn(ScsiDisk(disk.front_end, 1))
        daemon.rpc("bdev_uring_delete", name=BDEV)
        assert [each["scsi_dev_num"] for each in controller_info(daemon)["missing_disks"]] == [1]
        assert add_target(daemon, create_bdev(daemon, "null", "new")) == 2
        daemon.rpc("bdev_uring_create", name="renamed", filename=str(image_path(daemon)))
        target = ScsiDisk(disk.front_end, 1)
        assert (target.read(0, 512), serial_and_wwn(target)) == (MINE, before)


def test_a_target_that_its_guest_saw_go_keeps_no_other_from_it_after_a_restart(daemon):
    path = serve_scsi(daemon, file_bdev(daemon), create_bdev(daemon, "malloc", "deleted"))
    daemon.rpc("bdev_malloc_delete", name="deleted")
    crash(daemon)
    with attach_scsi(path) as disk:
        assert disk.read(0, 512) == MINE
    remove_target(daemon, 1)
    assert "missing_disks" not in controller_info(daemon)


def test_a_namespace_returns_with_its_identifiers(daemon):
    with Host(serve_nvme(daemon, file_bdev(daemon))) as host:
        before = host.start().identify(3, nsid=1)
        daemon.rpc("bdev_uring_delete", name=BDEV)
        [subsystem] = daemon.rpc("nvmf_get_subsystems")
        assert (subsystem["namespaces"], subsystem["missing_disks"][0]["nsid"]) == ([], 1)
        assert subsystem["state"] == controllers(daemon)[0]["state"] == "disk_missing"
        create_bdev(daemon, "uring")
        assert (host.read(0, 512), host.identify(3, nsid=1)) == (MINE, before)


@pytest.mark.parametrize("same_disk", [True, False], ids=["same_disk", "new_disk"])
def test_a_script_may_add_a_disk_again_where_it_was(daemon, same_disk):
    serve_scsi(daemon, file_bdev(daemon, "s"))
    serve_nvme(daemon, file_bdev(daemon, "n"))
    for name in "sn":
        daemon.rpc("bdev_uring_delete", name=name)
        if not same_disk:
            image_path(daemon, name).unlink()
        create_bdev(daemon, "uring", name)
    assert (add_target(daemon, "s", 0), add_namespace(daemon, "n", NQN, nsid=1)) == (0, 1)
    assert daemon.rpc("framework_retry_state") == []
    with pytest.raises(RpcError, match="File exists"):
        add_target(daemon, "s", 0)


def lose_at_restart(daemon, name=BDEV):
    daemon.stop()
    away = image_path(daemon, name).rename(daemon.dir / "away")
    daemon.start()
    return away


@pytest.mark.parametrize("same_disk", [True, False], ids=["same_disk", "new_disk"])
def test_a_script_may_make_a_controller_again_that_has_no_socket(daemon, same_disk):
    serve_blk(daemon, file_bdev(daemon))
    daemon.rpc("bdev_set_qos_limit", name=BDEV, **LIMIT)
    away = lose_at_restart(daemon)
    with pytest.raises(RpcError, match="No such device"):
        serve_blk(daemon, "nothing")
    assert controller_info(daemon)["missing_disks"][0]["bdev_name"] == BDEV
    if same_disk:
        away.rename(image_path(daemon))
    path = serve_blk(daemon, file_bdev(daemon, data=THEIRS))
    with pytest.raises(RpcError, match="File exists"):
        serve_blk(daemon, BDEV)
    crash(daemon)
    assert (first_block(path), daemon.rpc("framework_retry_state")) == (THEIRS, [])
    assert limit_of(daemon, BDEV) == 5000


def test_limits_follow_their_guest_to_a_replacement(daemon):
    path = serve_blk(daemon, file_bdev(daemon))
    daemon.rpc("bdev_set_qos_limit", name=BDEV, **LIMIT)
    lose_at_restart(daemon)
    daemon.rpc("bdev_uring_delete", name=BDEV)
    file_bdev(daemon, data=THEIRS)
    assert daemon.rpc("framework_retry_state") == []
    assert (first_block(path), limit_of(daemon, BDEV)) == (THEIRS, 5000)


def test_limits_stay_with_a_guest_that_takes_no_namesake(daemon):
    part = stack_on(daemon, "split", file_bdev(daemon))
    serve_blk(daemon, part)
    daemon.rpc("bdev_set_qos_limit", name=part, **LIMIT)
    daemon.rpc("bdev_uring_delete", name=BDEV)
    create_bdev(daemon, "null")
    daemon.rpc("framework_retry_state")
    assert limit_of(daemon, part) == 0
    daemon.rpc("bdev_null_delete", name=BDEV)
    create_bdev(daemon, "uring")
    assert limit_of(daemon, part) == 5000


def test_a_disk_that_is_not_to_be_examined_returns_with_its_limit(daemon):
    serve_blk(daemon, file_bdev(daemon))
    daemon.rpc("bdev_set_qos_limit", name=BDEV, **LIMIT)
    daemon.rpc("bdev_uring_delete", name=BDEV)
    daemon.rpc("bdev_skip_examine", name=BDEV)
    create_bdev(daemon, "uring")
    assert {"bdev_set_qos_limit", "bdev_skip_examine"} <= {c["method"] for c in saved_calls(daemon)}
    assert limit_of(daemon, BDEV) == 5000


def test_a_namesake_that_holds_a_store_replaces_no_guests_disk(daemon):
    daemon.rpc(
        "vhost_create_blk_controller", ctrlr=CONTROLLER, dev_name=file_bdev(daemon), readonly=True
    )
    lose_at_restart(daemon)
    create_store(daemon)
    daemon.rpc("framework_retry_state")
    assert state_of(daemon) == "disk_missing"


def test_the_numbers_of_deleted_disks_do_not_run_out(daemon):
    serve_nvme(daemon)
    for turn in range(34):
        add_namespace(daemon, create_bdev(daemon, "null", f"n{turn}"))
        daemon.rpc("bdev_null_delete", name=f"n{turn}")
    assert len(daemon.rpc("nvmf_get_subsystems")[0]["missing_disks"]) == 32


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_read_only_volume_can_be_copied_while_it_is_served(daemon, when):
    create_store(daemon)
    source = create_volume(daemon, "v", 1)
    write(daemon, "v", 0, MINE)
    if when == "before":
        source = snapshot(daemon, "v", "s")
    with attach_blk(serve_blk(daemon, source)) as disk:
        if when == "after":
            daemon.rpc("bdev_lvol_set_read_only", name=source)
        else:
            assert disk.front_end.offered_features & BlkFeature.RO
        daemon.rpc("bdev_copy", src_name=source, dst_name=create_bdev(daemon, "malloc", "copy"))
    assert first_block(serve_blk(daemon, "copy", "copy")) == MINE


def test_what_stands_on_a_volume_becomes_read_only_with_it(daemon):
    create_store(daemon)
    top = stack_on(daemon, "delay", stack_on(daemon, "split", create_volume(daemon, "v", 2)))
    daemon.rpc("bdev_lvol_set_read_only", name="lvs/v")
    assert not daemon.rpc("bdev_get_bdevs", name=top)[0]["supported_io_types"]["write"]
    inner = stack_on(daemon, "delay", create_volume(daemon, "w", 16))
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=inner, lvs_name="inner")
    with pytest.raises(RpcError, match="holds an open volume store"):
        daemon.rpc("bdev_lvol_set_read_only", name="lvs/w")


def test_relative_paths_are_saved_absolute(daemon, start_daemon):
    back = start_daemon()
    remote = os.path.relpath(serve_blk(back, create_bdev(back)), daemon.dir)
    drive = os.path.relpath(serve_nvme(back, create_bdev(back, "null", "n")).parent, daemon.dir)
    (daemon.dir / "disk.img").write_bytes(MINE)
    (daemon.dir / "nvme").mkdir()
    address = {"trtype": "VFIOUSER", "traddr": "nvme"}
    daemon.rpc("bdev_uring_create", name="file", filename="disk.img")
    daemon.rpc(
        "bdev_virtio_attach_controller", name="v", trtype="user", traddr=remote, dev_type="blk"
    )
    daemon.rpc("bdev_nvme_attach_controller", name="d", trtype="VFIOUSER", traddr=drive)
    daemon.rpc("nvmf_create_transport", trtype="VFIOUSER")
    daemon.rpc("nvmf_create_subsystem", nqn=NQN)
    daemon.rpc("nvmf_subsystem_add_listener", nqn=NQN, listen_address=address)
    daemon.rpc("queue_pin", ctrlr="nvme/cntrl", queue=1, lcore=min(os.sched_getaffinity(0)))
    daemon.stop()

    elsewhere = start_daemon("--state-file", daemon.dir / "state.json")
    assert elsewhere.rpc("framework_retry_state") == []
    assert {bdev["name"] for bdev in elsewhere.rpc("bdev_get_bdevs")} == {"file", "v", "dn1"}
    assert (daemon.dir / "nvme" / "cntrl").exists()


# A guest's disk is not searched for a store.


@pytest.fixture
def forged(daemon):
    """A guest's raw disk holds a store "lvs" that was made for it, and is found first."""
    create_bdev(daemon, "uring", "guest")
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="guest", lvs_name="lvs")
    daemon.rpc("bdev_uring_delete", name="guest")
    forgery = image_path(daemon, "guest").read_bytes()
    image_path(daemon, "guest").unlink()
    create_bdev(daemon, "uring", "guest")
    create_store(daemon)
    return lambda: image_path(daemon, "guest").write_bytes(forgery)


def store_bases(daemon):
    return [store["base_bdev"] for store in daemon.rpc("bdev_lvol_get_lvstores")]


@pytest.mark.parametrize("source", ["state", "config", "load_config"])
@pytest.mark.parametrize("serve", [serve_blk, serve_scsi, serve_nvme])
@pytest.mark.slow
def test_a_store_that_a_guest_has_written_is_not_opened(daemon, forged, serve, source):
    serve(daemon, "guest")
    forged()
    config = daemon.dir / "config.json"
    config.write_text(run_client(OURS, daemon.rpc_socket, "save_config").stdout)
    daemon.stop()
    daemon.flags = {"state": STATE_FILE, "config": ("-c", config), "load_config": ()}[source]
    daemon.start()
    if source == "load_config":
        assert not run_client(OURS, daemon.rpc_socket, "load_config", "-j", config).returncode
    assert store_bases(daemon) == [BDEV]
    assert daemon.rpc("framework_retry_state") == []


@pytest.mark.parametrize("through", [None, "split"])
def test_nor_is_it_once_the_guest_has_left_until_the_operator_asks(daemon, forged, through):
    serve_blk(daemon, stack_on(daemon, through, "guest") if through else "guest")
    forged()
    daemon.rpc("vhost_delete_controller", ctrlr=CONTROLLER)
    if through:
        daemon.rpc("bdev_split_delete", base_bdev="guest")
    crash(daemon)
    assert store_bases(daemon) == [BDEV]
    daemon.rpc("bdev_lvol_rename_lvstore", old_name="lvs", new_name="real")
    daemon.rpc("bdev_examine", name="guest")
    crash(daemon)
    assert sorted(store_bases(daemon)) == [BDEV, "guest"]


def test_a_store_that_is_made_on_a_guests_former_disk_opens_again(daemon):
    serve_blk(daemon, open_base(daemon))
    daemon.rpc("vhost_delete_controller", ctrlr=CONTROLLER)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs")
    crash(daemon)
    assert store_bases(daemon) == [BDEV]


def test_so_does_one_that_is_taken(daemon):
    create_store(daemon)
    daemon.rpc("bdev_uring_delete", name=BDEV)
    daemon.rpc("bdev_skip_examine", name=BDEV)
    daemon.rpc("bdev_lvol_take_lvstore", bdev_name=open_base(daemon))
    crash(daemon)
    assert store_bases(daemon) == [BDEV]


# Peers.


def attach_virtio(daemon, name, path):
    where = {"trtype": "user", "traddr": str(path), "dev_type": "blk"}
    return daemon.rpc("bdev_virtio_attach_controller", name=name, **where)[0]


def test_a_remote_disk_comes_back_by_itself_with_its_guest_and_limit(daemon, start_daemon):
    back = start_daemon(*STATE_FILE)
    path = serve_blk(daemon, attach_virtio(daemon, "remote", serve_blk(back, file_bdev(back))))
    daemon.rpc("bdev_set_qos_limit", name="remote", **LIMIT)
    daemon.stop()
    back.stop()
    daemon.start()
    assert (state_of(daemon), path.exists()) == ("disk_missing", False)
    back.start()
    wait_until(path.exists, "the controller's socket")
    assert (first_block(path), limit_of(daemon, "remote")) == (MINE, 5000)


def test_a_drive_that_goes_stays_declared_and_returns(daemon, start_daemon):
    back = start_daemon(*STATE_FILE)
    folder = serve_nvme(back, file_bdev(back)).parent
    daemon.rpc("bdev_nvme_attach_controller", name="d", trtype="VFIOUSER", traddr=str(folder))
    with attach_blk(serve_blk(daemon, "dn1")) as disk:
        back.stop()
        wait_until(lambda: state_of(daemon) == "disk_missing", "the drive to go")
        create_bdev(daemon, "null", "later")
        assert "bdev_nvme_attach_controller" in [call["method"] for call in saved_calls(daemon)]
        back.start()
        wait_until(lambda: state_of(daemon) == "running", "the drive to return")
        assert disk.read(0, 512) == MINE


def attach_drive(daemon, folder, **more):
    where = {"trtype": "VFIOUSER", "traddr": str(folder)}
    return daemon.rpc("bdev_nvme_attach_controller", name="d", **where, **more)[0]


def test_another_drive_in_the_same_place_is_served_only_once_it_is_attached(daemon, start_daemon):
    back = start_daemon()
    folder = serve_nvme(back, file_bdev(back)).parent
    path = serve_blk(daemon, attach_drive(daemon, folder))
    daemon.stop()
    back.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
    add_namespace(back, file_bdev(back, "other", THEIRS))
    daemon.start()
    (waiting,) = daemon.rpc("framework_retry_state")
    assert "another has that name" in waiting["error"]
    daemon.rpc("bdev_nvme_detach_controller", name="d")
    wait_until(lambda: not controllers(back), "the target to see the drive go")
    attach_drive(daemon, folder)
    assert daemon.rpc("framework_retry_state") == []
    assert first_block(path) == THEIRS


def test_the_second_of_twin_drives_never_takes_the_firsts_uuid(daemon, start_daemon):
    back = start_daemon()
    attach_drive(daemon, serve_nvme(back, file_bdev(back)).parent, twins={"1": True})
    uuid = daemon.rpc("bdev_get_bdevs")[0]["uuid"]
    daemon.restart()
    daemon.rpc("framework_retry_state")
    assert daemon.rpc("bdev_get_bdevs")[0]["uuid"] == uuid != back.rpc("bdev_get_bdevs")[0]["uuid"]


def state_with(daemon, *calls):
    daemon.stop()
    config = [{"method": method, "params": params} for method, params in calls]
    state = {"subsystems": [{"subsystem": "bdev", "config": config}]}
    (daemon.dir / "state.json").write_text(json.dumps(state))


@pytest.mark.slow
def test_silent_peers_are_tried_side_by_side_and_hold_up_no_call(daemon):
    with ExitStack() as stack:
        peers = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(5)]
        for number, peer in enumerate(peers):
            peer.bind(str(daemon.dir / f"peer{number}"))
            peer.listen()
            peer.settimeout(0)
        where = [{"trtype": "user", "traddr": peer.getsockname()} for peer in peers]
        method = "bdev_virtio_attach_controller"
        calls = [(method, {"name": f"v{i}", "dev_type": "blk", **w}) for i, w in enumerate(where)]
        state_with(daemon, *calls)
        daemon.start()
        # Every one has been called and none has been given up, although the daemon is ready.
        for peer in peers:
            stack.enter_context(peer.accept()[0])
        assert "is kept" not in daemon.log
        daemon.rpc("bdev_virtio_detach_controller", name="v0")
        create_bdev(daemon, "null", "local")
        assert [call["method"] for call in saved_calls(daemon)].count(method) == 4


@pytest.mark.slow
def test_a_remote_bdev_that_is_deleted_while_it_is_tried_stays_deleted(daemon, start_daemon):
    back = start_daemon()
    attach_virtio(daemon, "remote", serve_blk(back, create_bdev(back)))
    daemon.stop()
    with back.frozen():
        daemon.start()
        daemon.rpc("bdev_virtio_detach_controller", name="remote")
    wait_until(lambda: back.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"], "the attachment")
    wait_until(lambda: state_of(back) == "listening", "the attachment to be undone")
    assert daemon.rpc("bdev_get_bdevs") == daemon.rpc("framework_retry_state") == []


def test_of_two_that_wait_for_one_base_the_first_gets_it_every_time(daemon):
    def names():
        return {bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")}

    daemon.rpc("bdev_split_create", base_bdev=BDEV, split_count=1)
    daemon.rpc("bdev_error_create", base_name=BDEV)
    create_bdev(daemon)
    daemon.rpc("bdev_malloc_delete", name=BDEV)
    create_bdev(daemon)
    assert names() == {BDEV, f"{BDEV}p0"}
    daemon.restart()
    assert names() == {BDEV, f"{BDEV}p0"}
