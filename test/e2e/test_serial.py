"""Serial numbers that the operator gives to blk controllers and SCSI targets."""

import pytest

from harness.daemon import RpcError
from harness.move import move
from harness.scsi import add_target, serve_scsi
from harness.serving import BDEV, CONTROLLER, create_bdev, serve_blk
from harness.survival import STATE_FILE, attach, controller_info, crash

SERIAL = "20 bytes: 0123456789"
WARNING = "has the serial number"

pytestmark = pytest.mark.parametrize("protocol", ["blk", "scsi"])


def serve(daemon, protocol, bdev, controller=CONTROLLER, **params):
    if protocol == "blk":
        return serve_blk(daemon, bdev, controller, **params)
    if not daemon.socket_path(controller).exists():
        serve_scsi(daemon, controller=controller)
    add_target(daemon, bdev, 0, controller, **params)
    return daemon.socket_path(controller)


def vital_data(disk, page):
    return disk.result(disk.submit(bytes([0x12, 1, page, 0, 255, 0]), read_bytes=255))[4:]


def seen(daemon, protocol, controller=CONTROLLER):
    """What the guest reads, which must also be what the operator is shown."""
    with attach(protocol, daemon.socket_path(controller)) as disk:
        serial = (disk.serial() if protocol == "blk" else vital_data(disk, 0x80)).decode()
    specific = controller_info(daemon, controller)["backend_specific"]
    assert (specific["block"] if protocol == "blk" else specific["scsi"][0])["serial"] == serial
    return serial


def test_it_outlasts_the_disk_a_crash_and_a_saved_configuration(start_daemon, protocol):
    daemon = start_daemon(*STATE_FILE)
    serve(daemon, protocol, create_bdev(daemon, "uring"), serial=SERIAL)
    assert seen(daemon, protocol) == SERIAL
    daemon.rpc("bdev_uring_delete", name=BDEV)
    crash(daemon)
    create_bdev(daemon, "uring")
    assert seen(daemon, protocol) == SERIAL
    serve(daemon, protocol, BDEV, serial=SERIAL)  # as a script that makes the bdev goes on to

    other = start_daemon()
    create_bdev(other)
    for call in daemon.rpc("framework_get_config", name=f"vhost_{protocol}"):
        other.rpc(call["method"], **call["params"])
    assert seen(other, protocol) == SERIAL


def test_it_stays_when_the_data_moves(start_daemon, protocol):
    daemon = start_daemon(*STATE_FILE)
    serve(daemon, protocol, create_bdev(daemon, "uring"), serial=SERIAL)
    move(daemon, BDEV, create_bdev(daemon, "uring", "Other"))
    daemon.rpc("bdev_uring_delete", name=BDEV)
    assert seen(daemon, protocol) == SERIAL
    crash(daemon)
    assert seen(daemon, protocol) == SERIAL


def test_by_default_it_is_the_name_and_is_not_saved(daemon, protocol):
    name = create_bdev(daemon, name="a name that is longer than 20 bytes")
    serve(daemon, protocol, name)
    assert seen(daemon, protocol) == (name[:20] if protocol == "blk" else name)
    assert "serial" not in str(daemon.rpc("framework_get_config", name=f"vhost_{protocol}"))


def test_a_bad_one_is_refused(daemon, protocol):
    create_bdev(daemon)
    for serial in ("", SERIAL + "x", "tab\t", "é", 7):
        with pytest.raises(RpcError, match="'serial' must be"):
            serve(daemon, protocol, BDEV, serial=serial)
    serve(daemon, protocol, BDEV, serial="x")
    assert seen(daemon, protocol) == "x"


def test_two_disks_with_one_serial_get_a_warning(daemon, protocol):
    stem = "x" * 20
    serve(daemon, protocol, create_bdev(daemon, name=stem + "1"), "first")
    serve(daemon, protocol, stem + "1", "same_disk")
    serve(daemon, protocol, create_bdev(daemon, name="short"), "second")
    assert WARNING not in daemon.log
    serve(daemon, protocol, create_bdev(daemon, name=stem + "2"), "cut_alike")
    assert daemon.log.count(WARNING) == (protocol == "blk")
    serve(daemon, protocol, create_bdev(daemon), "third", serial="short")
    [line] = [line for line in daemon.log.splitlines() if f"{WARNING} 'short'" in line]
    assert all(word in line for word in ("warning", "controller third", "controller second"))
    assert seen(daemon, protocol, "third") == "short"
