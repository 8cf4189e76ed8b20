"""The vhost_* methods: their replies, their errors, and the sockets that they make."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import Status, attach_blk
from harness.daemon import RpcError
from harness.load import Load
from harness.serving import BDEV, CONTROLLER, create_bdev, serve_blk, serve_new
from harness.survival import attach, serve
from harness.wait import wait_until

INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603


def refusal(daemon, method, **params):
    """The call must fail and change nothing."""
    before = daemon.rpc("vhost_get_controllers"), sorted(daemon.dir.rglob("*"))
    with pytest.raises(RpcError) as failure:
        daemon.rpc(method, **params)
    assert (daemon.rpc("vhost_get_controllers"), sorted(daemon.dir.rglob("*"))) == before
    return failure.value


def refused_creation(daemon, **params):
    params = {"ctrlr": CONTROLLER, "dev_name": BDEV, **params}
    error = refusal(daemon, "vhost_create_blk_controller", **params)
    assert error.code == INVALID_PARAMS
    return error.message


def delete(daemon):
    return daemon.rpc("vhost_delete_controller", ctrlr=CONTROLLER)


def test_create_get_and_delete(daemon):
    create_bdev(daemon)
    assert daemon.rpc("vhost_get_controllers") == []
    assert daemon.rpc("vhost_create_blk_controller", ctrlr=CONTROLLER, dev_name=BDEV) is True
    serve_blk(daemon, create_bdev(daemon, name="Other"), "other", readonly=True, cpumask="0x1")
    controllers = {each["ctrlr"]: each for each in daemon.rpc("vhost_get_controllers")}
    assert daemon.rpc("vhost_get_controllers", name="other") == [controllers["other"]]
    for name, bdev, readonly in ((CONTROLLER, BDEV, False), ("other", "Other", True)):
        block = {"readonly": readonly, "bdev": bdev, "transport": "vhost_user_blk", "serial": bdev}
        expected = {
            "ctrlr": name,
            "cpumask": "0x1",
            "delay_base_us": 0,
            "iops_threshold": 60000,
            "socket": str(daemon.socket_path(name)),
            "sessions": [],
            "backend_specific": {"block": block},
        }
        assert {key: controllers[name].get(key) for key in expected} == expected
        assert daemon.socket_path(name).is_socket()
    assert daemon.rpc("vhost_delete_controller", ctrlr=CONTROLLER) is True
    assert [each["ctrlr"] for each in daemon.rpc("vhost_get_controllers")] == ["other"]
    assert not daemon.socket_path(CONTROLLER).exists()
    with attach_blk(serve_blk(daemon, BDEV)) as disk:
        disk.flush()


def test_sessions_are_listed(daemon):
    def sessions():
        return daemon.rpc("vhost_get_controllers")[0]["sessions"]

    with attach_blk(serve_new(daemon), start=False) as disk:
        assert [each["started"] for each in sessions()] == [False]
        disk.front_end.start()
        assert [each["started"] for each in sessions()] == [True]
    wait_until(lambda: sessions() == [], "the session to go")


def test_packed_rings_need_no_parameter_but_it_is_accepted(daemon):
    path = serve_blk(daemon, create_bdev(daemon), packed_ring=False, transport="vhost_user_blk")
    with attach_blk(path, packed=True) as disk:
        disk.flush()


def test_creation_errors_name_their_cause(daemon):
    create_bdev(daemon)
    assert "Missing" in refused_creation(daemon, dev_name="Missing")
    assert "readonly" in refused_creation(daemon, readonly="yes")
    assert "pigeon" in refused_creation(daemon, transport="pigeon")
    for mask in ("0x0", "0x100", "junk"):
        assert "mask" in refused_creation(daemon, cpumask=mask)
    assert "dev_name" in refusal(daemon, "vhost_create_blk_controller", ctrlr="c").message
    with attach_blk(serve_blk(daemon, BDEV)) as disk:
        assert CONTROLLER in refused_creation(daemon, dev_name=create_bdev(daemon, name="Other"))
        assert disk.serial() == BDEV.encode()


def test_a_claimed_bdev_cannot_be_served_for_writing(daemon):
    create_bdev(daemon, "split")
    assert BDEV in refused_creation(daemon)


def test_unknown_controllers_are_named(daemon):
    coalescing = {"ctrlr": "absent", "delay_base_us": 1, "iops_threshold": 1000}
    for method, params, code in (
        ("vhost_get_controllers", {"name": "absent"}, INTERNAL_ERROR),
        ("vhost_delete_controller", {"ctrlr": "absent"}, INVALID_PARAMS),
        ("vhost_controller_set_coalescing", coalescing, INVALID_PARAMS),
    ):
        error = refusal(daemon, method, **params)
        assert (error.code, "absent" in error.message) == (code, True), method


@pytest.mark.slow
def test_a_controller_in_use_is_not_deleted(daemon):
    with attach_blk(serve_new(daemon)) as disk:
        began = time.monotonic()
        with pytest.raises(RpcError, match=f"busy.*{CONTROLLER}") as failure:
            delete(daemon)
        assert time.monotonic() - began > 1.9
        assert failure.value.code == INVALID_PARAMS
        disk.flush()
    delete(daemon)


@pytest.mark.parametrize("protocol", ["blk", "scsi"])
def test_deleting_waits_for_a_front_end_that_is_leaving(daemon, protocol):
    path = serve(daemon, protocol, create_bdev(daemon))
    with ThreadPoolExecutor() as pool:
        with attach(protocol, path) as disk:
            calls = [pool.submit(delete, daemon) for _ in range(2)]
            time.sleep(0.1)
            disk.flush()
        outcomes = [str(call.exception() or call.result()) for call in calls]
    assert outcomes.count("True") == 1
    assert sum("No such device" in outcome for outcome in outcomes) == 1
    assert not path.exists()


def test_a_controller_outlives_its_bdev(daemon):
    path = serve_new(daemon)
    daemon.rpc("bdev_malloc_delete", name=BDEV)
    assert daemon.rpc("vhost_get_controllers")[0]["backend_specific"]["block"]["bdev"] is None
    with attach_blk(path) as disk:
        assert disk.status(disk.submit_read(0, 512)) == Status.IOERR
    delete(daemon)


def test_settings_are_reported_and_saved(daemon):
    serve_blk(daemon, create_bdev(daemon), readonly=True)
    settings = {"ctrlr": CONTROLLER, "delay_base_us": 80, "iops_threshold": 100000}
    assert daemon.rpc("vhost_controller_set_coalescing", **settings) is True
    refusal(daemon, "vhost_controller_set_coalescing", **{**settings, "delay_base_us": -1})
    before = daemon.rpc("vhost_get_controllers")
    assert {key: before[0][key] for key in settings} == settings
    saved = daemon.rpc("framework_get_config", name="vhost_blk")
    daemon.restart()
    create_bdev(daemon)
    for call in saved:
        daemon.rpc(call["method"], **call["params"])
    assert daemon.rpc("vhost_get_controllers") == before


def test_names_cannot_leave_the_socket_folder(new_daemon):
    daemon = new_daemon()
    # Nested, so that whatever escapes still lands where the test sees it.
    folder = daemon.dir / "sockets"
    (folder / "inner").mkdir(parents=True)
    daemon.restart("-S", folder)
    create_bdev(daemon)
    (folder / "link").symlink_to(daemon.dir)
    escapes = ("../out", "link/out", "inner/../../out", str(daemon.dir / "out"), "..", ".")
    for name in (*escapes, "", "x" * 108):
        refused_creation(daemon, ctrlr=name)
    refusal(daemon, "vhost_create_blk_controller", ctrlr="cut\0short", dev_name=BDEV)
    for name in ("..dots", "inner/in", folder / "whole-path"):
        serve_blk(daemon, BDEV, str(name))
        assert (folder / name).is_socket()


def test_a_stale_socket_is_replaced(daemon):
    path = serve_new(daemon)
    daemon.kill()
    assert path.is_socket()
    daemon.start()
    with attach_blk(serve_new(daemon)) as disk:
        disk.flush()
    daemon.stop()
    assert not path.exists()


def test_a_live_socket_is_left_alone(daemon, start_daemon):
    second = start_daemon("-S", daemon.dir)
    create_bdev(second, name="Second")
    path = serve_new(daemon)
    with attach_blk(path) as disk, Load(disk) as load:
        assert str(path) in refused_creation(second, dev_name="Second")
        second.stop()
        load.wait_for_progress()
    with attach_blk(path) as disk:
        assert disk.serial() == BDEV.encode()


def test_other_files_are_not_replaced(daemon):
    create_bdev(daemon)
    daemon.socket_path("file").write_text("precious")
    daemon.socket_path("link").symlink_to("nowhere")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams:
        datagrams.bind(str(daemon.socket_path("datagrams")))
        for name in ("file", "link", "datagrams", daemon.rpc_socket.name):
            assert name in refused_creation(daemon, ctrlr=name)
    assert daemon.socket_path("file").read_text() == "precious"
