"""Images on NFS. test_late_mount.py starts the server."""

import subprocess
from contextlib import closing
from pathlib import Path

from harness.blk import attach_blk
from harness.daemon import Daemon
from harness.memory import MIB
from harness.serving import create_bdev, serve_blk
from harness.wait import wait_until

SHARE = Path("/mnt/images")


def mount():
    options = "vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1"
    subprocess.run(["mount", "-i", "-t", "nfs4", "-o", options, "127.0.0.1:/", SHARE], check=True)


def states(daemon):
    return {each["ctrlr"]: each["state"] for each in daemon.rpc("vhost_get_controllers")}


def first_byte(daemon, name):
    with attach_blk(daemon.socket_path(name)) as disk:
        return disk.read(0, 512)[:1]


def mounted_late():
    SHARE.mkdir()
    mount()
    with closing(Daemon("--state-file", "state.json")) as daemon:
        daemon.start()
        for name in ("plain", "shadowed", "lost"):
            (SHARE / name).write_bytes(b"n" * MIB)
            daemon.rpc("bdev_uring_create", name=name, filename=str(SHARE / name))
            serve_blk(daemon, name, name)
        serve_blk(daemon, create_bdev(daemon, "uring", "local"), "local")
        assert "on_network" not in str(daemon.rpc("framework_get_config", name="bdev"))
        daemon.stop()

        (SHARE / "lost").unlink()
        subprocess.run(["umount", SHARE], check=True)
        (SHARE / "shadowed").write_bytes(b"x" * MIB)
        daemon.start()
        waiting = dict.fromkeys(("plain", "shadowed", "lost"), "disk_missing")
        assert states(daemon) == {**waiting, "local": "listening"}
        assert f"{SHARE}/shadowed was on a network file system, which is not mounted" in daemon.log

        mount()
        for name in ("plain", "shadowed"):
            wait_until(daemon.socket_path(name).exists, "the disk to be served, with no call")
            assert first_byte(daemon, name) == b"n"

        # A file that is being restored is not taken until the operator says so.
        wait_until(lambda: "lost has gone from its network" in daemon.log, "word of the lost file")
        assert daemon.log.rstrip().count("cure that and call framework_retry_state") == 1
        (SHARE / "lost").write_bytes(b"r" * MIB)
        assert daemon.rpc("framework_retry_state") == []
        assert first_byte(daemon, "lost") == b"r"
