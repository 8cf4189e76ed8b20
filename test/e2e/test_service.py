"""What a service needs of the daemon: word of its readiness, and sockets that QEMU can open."""

import json
import os
import socket
import stat

import pytest

from harness.daemon import DaemonError
from harness.serving import serve_blk, serve_new
from harness.wait import TIMEOUT_S, wait_until


def test_readiness_is_reported_when_the_disks_are_served(new_daemon, monkeypatch):
    daemon = new_daemon()
    disk = {"name": "a", "num_blocks": 8, "block_size": 512}
    calls = [
        {"method": "bdev_null_create", "params": disk},
        {"method": "vhost_create_blk_controller", "params": {"ctrlr": "c", "dev_name": "a"}},
    ]
    config = daemon.dir / "config.json"
    config.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
    daemon.flags = ("-c", config)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(daemon.dir / "notify"))
        manager.settimeout(TIMEOUT_S)
        monkeypatch.setenv("NOTIFY_SOCKET", manager.getsockname())
        daemon.spawn()
        assert manager.recv(100) == b"READY=1"
    assert daemon.socket_path("c").is_socket()
    assert daemon.rpc("framework_wait_init")


@pytest.mark.parametrize("is_inherited", [False, True], ids=["its own", "another's"])
def test_lines_have_a_priority_only_on_the_journals_stream(new_daemon, monkeypatch, is_inherited):
    daemon = new_daemon()
    stream = (daemon.dir if is_inherited else daemon.log_path).stat()
    monkeypatch.setenv("JOURNAL_STREAM", f"{stream.st_dev}:{stream.st_ino}")
    daemon.start()
    daemon.rpc("log_set_flag", flag="rpc")
    daemon.rpc("bdev_null_create", name="x\n<0>y", num_blocks=8, block_size=512)
    with socket.socket(socket.AF_UNIX) as front_end:
        front_end.connect(str(serve_blk(daemon, "x\n<0>y", "c")))
        front_end.sendall(bytes(12))
        wait_until(lambda: "dropped the front end" in daemon.log, "an error")
    daemon.rpc("bdev_null_delete", name="x\n<0>y")
    starts = {line.partition(":")[0] for line in daemon.log.splitlines()}
    if is_inherited:
        assert all(start.startswith("[") for start in starts)
    else:
        assert starts - {"<4>warning"} == {"<3>error", "<5>notice", "<7>rpc"}


def test_guests_sockets_get_the_owner_and_mode_and_the_rpc_socket_does_not(start_daemon):
    user, group = (4321, 1234) if os.geteuid() == 0 else (os.geteuid(), os.getgroups()[-1])
    daemon = start_daemon("--socket-owner", f"{user}:{group}", "--socket-mode", "662")
    guest, rpc = serve_new(daemon).stat(), daemon.rpc_socket.stat()
    assert (guest.st_uid, guest.st_gid, stat.S_IMODE(guest.st_mode)) == (user, group, 0o662)
    assert (rpc.st_uid, stat.S_IMODE(rpc.st_mode)) == (os.geteuid(), 0o600)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--socket-owner", "no-such-user", "there is no user 'no-such-user'"),
        ("--socket-owner", "root:-1", "there is no group '-1'"),
        ("--socket-mode", "668", "not an octal mode"),
        ("--socket-mode", "444", "somebody may write"),
    ],
)
def test_wrong_values_are_named(start_daemon, flag, value, message):
    with pytest.raises(DaemonError, match=message):
        start_daemon(flag, value)
