"""A guest whose memory is not shared hangs without a word, so the daemon has to say why."""

from contextlib import closing

import pytest

from guest.rig.firmware import write_boot_disk
from guest.rig.qemu import newer_qemu, system_qemu
from guest.rig.vm import Vm
from harness.serving import create_bdev, serve_blk
from harness.survival import controller_info
from harness.wait import wait_until

MEMORIES = {
    "ordinary": "memory-backend-ram",
    "private memfd": "memory-backend-memfd,share=off",
    "private file": "memory-backend-file,mem-path=/dev/shm",
}


def start(qemu, socket, memory, *arguments):
    backend = ("-object", f"{memory},id=own,size=128M", "-machine", "memory-backend=own")
    return closing(Vm(qemu, (*backend, *arguments, *qemu.vhost_user("blk", socket))))


@pytest.mark.parametrize("qemu", [system_qemu, newer_qemu])
@pytest.mark.parametrize("memory", MEMORIES)
def test_the_log_and_the_state_say_so(daemon, qemu, memory):
    with start(qemu(), serve_blk(daemon, create_bdev(daemon)), MEMORIES[memory]):
        wait_until(lambda: controller_info(daemon)["state"] == "memory_not_shared", "the state")
        assert "share=on" in controller_info(daemon)["last_error"]
    assert daemon.log.count("vhost.0: the guest's memory is not shared") == 1
    wait_until(lambda: controller_info(daemon)["state"] == "listening", "the state to pass")


def test_a_guest_that_merely_sends_nothing_is_not_accused(daemon):
    """The firmware sets up every disk, and reads only the one that it boots from."""
    idle, wrong = (serve_blk(daemon, create_bdev(daemon, name=n), n) for n in ("idle", "wrong"))
    write_boot_disk(image := daemon.dir / "boot.img", "booted")
    other = ("-drive", f"if=none,id=b,format=raw,file={image}")
    other += ("-device", "virtio-blk-pci,drive=b,bootindex=0")
    with start(system_qemu(), idle, "memory-backend-memfd,share=on", *other) as vm:
        vm.wait_console("booted")
        # This one is looked at later than the first.
        with start(system_qemu(), wrong, MEMORIES["private memfd"]):
            wait_until(lambda: "wrong: the guest's memory" in daemon.log, "the other's turn")
        info = controller_info(daemon, "idle")
    (queue,) = info["queues"]
    assert (info["state"], queue["requests"], queue["kicks"] > 0) == ("running", 0, True)
    assert "idle:" not in daemon.log
