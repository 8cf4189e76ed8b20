"""The scenarios of test_nvme_operation.py, which describes the drives."""

import base64
import struct

from guest.inside.nvme import attach, bdev_names, refusal, running
from harness.serving import serve_blk
from harness.wait import wait_until

EMPTY, FIRST, SECOND, PLUGGED = "0000:00:05.0", "0000:00:06.0", "0000:00:06.1", "0000:01:00.0"
IDENTIFY, FORMAT = 0x06, 0x80


def send(daemon, name, opcode, nsid, cdw10, **params):
    command = base64.urlsafe_b64encode(struct.pack("<B3xI32xI20x", opcode, nsid, cdw10)).decode()
    kind = {"cmd_type": "admin", "data_direction": "c2h"}
    reply = daemon.rpc("bdev_nvme_send_cmd", name=name, cmdbuf=command, **kind, **params)
    assert struct.unpack("<14xH", base64.urlsafe_b64decode(reply["cpl"]))[0] >> 1 == 0
    return base64.urlsafe_b64decode(reply.get("data", ""))


def hotplug_and_format():
    """FIRST and SECOND are on vfio-pci, and the first has a file system."""
    with running("--protect", "--pci-blocked", SECOND) as daemon:
        attach(daemon, "Mine", FIRST)
        assert send(daemon, "Mine", IDENTIFY, 0, 1, data_len=4096)[4:9] == b"first"
        assert "ext4" in refusal(send, daemon, "Mine", FORMAT, 1, 4)
        send(daemon, "Mine", FORMAT, 1, 4, force=True)
        assert daemon.rpc("bdev_get_bdevs")[0]["block_size"] == 4096
        daemon.rpc("bdev_nvme_detach_controller", name="Mine")

        daemon.rpc("bdev_nvme_set_hotplug", enable=True)
        daemon.take_over()  # which must not bring FIRST back
        yield "plug"
        wait_until(lambda: daemon.rpc("bdev_nvme_get_controllers"), "the new drive")
        (found,) = daemon.rpc("bdev_nvme_get_controllers")
        assert (found["name"], found["ctrlrs"][0]["trid"]["traddr"]) == ("HotInNvme0", PLUGGED)
        serve_blk(daemon, "HotInNvme0n1", "vm")
        assert "controller vm is using" in refusal(
            send, daemon, "HotInNvme0", FORMAT, 1, 4, force=True
        )

        yield "unbind"
        wait_until(lambda: not bdev_names(daemon), "the drive to go")
        yield "bind"
        wait_until(lambda: bdev_names(daemon), "the drive to come back")
        assert bdev_names(daemon) == ["HotInNvme0n1"]
        wait_until(
            lambda: daemon.rpc("vhost_get_controllers")[0]["state"] != "disk_missing", "its guest"
        )
