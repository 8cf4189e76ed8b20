"""Linux's and SeaBIOS's NVMe drivers, through QEMU's vfio-user-pci, on served files."""

import json
import os
import re
import time

import pytest

from guest.checks import MIB, fio_verify, verifying, wait_for_io
from guest.rig import boot_firmware, newer_qemu, write_boot_disk
from harness.host import cpu_seconds
from harness.nvme_host import NQN, add_namespace, controllers, serve_nvme
from harness.scsi import serve_scsi
from harness.serving import BDEV, create_bdev, image_path, iostat, serve_blk
from harness.take_over import STEPS, fail_at
from harness.wait import wait_until

NEIGHBOUR_NQN = "nqn.2024-01.org.example:neighbour"
MAPPED_NQN = "nqn.2024-01.org.example:mapped"
SIZE = 32 * MIB
MODULES = ["nvme"]
VIRTIO_MODULES = ["virtio_blk", "virtio_scsi", "sd_mod"]

# What a kernel says as time passes, or of a host that is slow to run it.
UNRELATED = re.compile(
    r"random: crng init|interrupt took|clocksource|\] (sched|sched_clock|tsc|workqueue): |TSC"
)

# Slowly, since it shares the machine with the guest under test.
VERIFY_FOREVER = """
    for ((seed = 1; ; seed++)); do
        fio --name=v --filename={device} --rw=randwrite --bs=4k --size=1m --direct=1 \
            --ioengine=libaio --iodepth=4 --rate_iops=50 --verify=crc32c --verify_backlog=8 \
            --verify_fatal=1 --verify_state_save=0 --randseed=$seed > /dev/null
    done
"""


def find_disk(guest, nqn=NQN, nsid=1):
    """Waits for a namespace, and returns its device."""
    return guest.output(f"""
        while sleep 0.1; do
            for disk in /sys/block/nvme*; do
                [[ -b /dev/${{disk##*/}} ]] || continue
                [[ $(< $disk/device/subsysnqn) == {nqn} && $(< $disk/nsid) == {nsid} ]] || continue
                echo /dev/${{disk##*/}}
                exit
            done
        done
    """)


def find_controller(guest, nqn=NQN):
    path = guest.output(f"grep -lx {nqn} /sys/class/nvme/*/subsysnqn")
    return f"/dev/{path.split('/')[-2]}"


@pytest.fixture(scope="module")
def guest(shared_daemon, shared_boot):
    """It also has a blk and a SCSI disk, neither of which reconnects."""
    qemu, daemon = newer_qemu(), shared_daemon
    blk, scsi = (create_bdev(daemon, "uring", name) for name in ("blk", "scsi"))
    return shared_boot(
        *qemu.vfio_user(serve_nvme(daemon, create_bdev(daemon, "uring", size=SIZE))),
        *qemu.vhost_user("blk", serve_blk(daemon, blk, "blk")),
        *qemu.vhost_user("scsi", serve_scsi(daemon, scsi, controller="scsi")),
        modules=MODULES + VIRTIO_MODULES,
        qemu=qemu,
    )


@pytest.fixture(scope="module")
def neighbour(shared_daemon, shared_boot):
    """A second guest, which verifies until the file's last test."""
    bdev = create_bdev(shared_daemon, "uring", "neighbour")
    socket = serve_nvme(shared_daemon, bdev, nqn=NEIGHBOUR_NQN)
    guest = shared_boot(*newer_qemu().vfio_user(socket), modules=MODULES, qemu=newer_qemu(), cpus=1)
    return guest.start(VERIFY_FOREVER.format(device=find_disk(guest, NEIGHBOUR_NQN)))


@pytest.fixture
def undisturbed(shared_daemon, neighbour):
    yield
    reads = iostat(shared_daemon, "neighbour")["num_read_ops"]
    wait_until(lambda: iostat(shared_daemon, "neighbour")["num_read_ops"] > reads + 8)
    assert neighbour.running, neighbour.output


# These two come first, so that they do not compete with the guests that the others share.
def test_mapped_doorbells_and_intx(start_daemon, boot):
    """Linux is denied MSI-X for the second function, and so falls back on INTx."""
    mapped, trapped = start_daemon(), start_daemon()
    arguments = []
    for daemon, mode, nqn in ((mapped, "mapped", MAPPED_NQN), (trapped, "shadow", NQN)):
        bdev = create_bdev(daemon, "uring", size=SIZE)
        arguments += newer_qemu().vfio_user(serve_nvme(daemon, bdev, mode=mode, nqn=nqn))
    guest = boot(*arguments, qemu=newer_qemu())
    guest.run("""
        second=$(grep -l 0x010802 /sys/bus/pci/devices/*/class | tail -n 1)
        echo 0 > ${second%/*}/msi_bus
        modprobe nvme
    """)
    fio_verify(guest, find_disk(guest, MAPPED_NQN), image_path(mapped))
    [controller] = controllers(mapped, MAPPED_NQN)
    assert (controller["doorbells"], len(controller["queues"])) == ("mapped", 2)
    assert (
        controller["doorbell_writes"] < sum(queue["requests"] for queue in controller["queues"]) / 4
    )
    name = find_controller(guest, MAPPED_NQN).removeprefix("/dev/")
    guest.run(f"echo 1 > /sys/class/nvme/{name}/device/remove")
    assert controllers(mapped, MAPPED_NQN)[0]["state"] != "running"

    fio_verify(guest, find_disk(guest), image_path(trapped))
    assert controllers(trapped)[0]["doorbells"] == "trapped"
    assert "nvme" in guest.output("grep IO-APIC /proc/interrupts")
    assert not guest.run("dmesg | grep -E 'nobody cared|nvme.*timeout'", check=False).output


def test_firmware_boots_from_it(daemon):
    write_boot_disk(image_path(daemon), "booted from NVMe")
    socket = serve_nvme(daemon, create_bdev(daemon, "uring"))
    boot_firmware(*newer_qemu().vfio_user(socket), expect="booted from NVMe", qemu=newer_qemu())


def test_idle_guest_leaves_the_daemon_idle(shared_daemon, guest):
    guest.run(f"dd if={find_disk(guest)} of=/dev/null bs=4k count=64 iflag=direct")

    def idle_for_a_second():
        before = cpu_seconds(shared_daemon)
        time.sleep(1)
        return cpu_seconds(shared_daemon) - before <= 0.01

    wait_until(idle_for_a_second)


def test_fio_on_two_queues_with_shadow_doorbells(shared_daemon, guest, undisturbed):
    [before] = controllers(shared_daemon)
    fio_verify(guest, find_disk(guest), image_path(shared_daemon))
    [after] = controllers(shared_daemon)
    requests = [
        new["requests"] - old["requests"]
        for old, new in zip(before["queues"], after["queues"], strict=True)
    ]
    assert len(requests) == 2 and min(requests) > 100
    assert after["doorbells"] == "shadow"
    # Without them, each batch would ring twice: once to submit, and once for its completions.
    assert after["doorbell_writes"] - before["doorbell_writes"] < sum(requests)


def test_nvme_cli(shared_daemon, guest, undisturbed):
    controller = find_controller(guest)
    identity = json.loads(guest.output(f"nvme id-ctrl {controller} -o json"))
    assert (identity["sn"].strip(), identity["subnqn"], identity["ver"]) == ("disks", NQN, 0x10400)
    namespace = json.loads(guest.output(f"nvme id-ns {find_disk(guest)} -o json"))
    assert namespace["nsze"] == SIZE // 512
    health = json.loads(guest.output(f"nvme smart-log {controller} -o json"))
    assert int(health["host_write_commands"]) == iostat(shared_daemon)["num_write_ops"]
    assert int(health["host_read_commands"]) > 0 == int(health["media_errors"])

    guest.run(f"nvme reset {controller}")
    fio_verify(guest, find_disk(guest), image_path(shared_daemon))


def test_discard_and_write_zeroes(shared_daemon, guest, undisturbed):
    disk, image = find_disk(guest), image_path(shared_daemon)
    guest.run(f"head -c 8M /dev/urandom | dd of={disk} bs=1M iflag=fullblock oflag=direct")
    data, blocks = image.read_bytes(), image.stat().st_blocks
    guest.run(f"blkdiscard -f -o 1M -l 4M {disk}; blkdiscard -f -z -o 6M -l 1M {disk}")
    assert image.stat().st_blocks * 512 <= blocks * 512 - 3 * MIB
    expected = data[:MIB] + bytes(4 * MIB) + data[5 * MIB : 6 * MIB] + bytes(MIB) + data[7 * MIB :]
    assert image.read_bytes() == expected


def test_namespace_comes_grows_and_goes(shared_daemon, guest, undisturbed):
    bdev = create_bdev(shared_daemon, "uring", "second", size=4 * MIB, block_bytes=4096)
    nsid = add_namespace(shared_daemon, bdev)
    disk = find_disk(guest, nsid=nsid)
    assert guest.output(f"blockdev --getsize64 --getss {disk}").split() == [str(4 * MIB), "4096"]
    os.truncate(image_path(shared_daemon, bdev), SIZE)
    shared_daemon.rpc("bdev_uring_rescan", name=bdev)
    guest.wait_until(f"[ $(blockdev --getsize64 {disk}) = {SIZE} ]")
    fio_verify(guest, disk, image_path(shared_daemon, bdev), block_bytes=4096)
    shared_daemon.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=nsid)
    guest.wait_until(f"[ ! -b {disk} ]")


def test_qemu_maps_the_memory_anew_while_a_disk_holds_a_read(shared_daemon, guest, undisturbed):
    """Making the BIOS's shadow writable joins it to the RAM above, which QEMU unmaps for that."""
    base = create_bdev(shared_daemon, "uring", "held", size=MIB)
    with image_path(shared_daemon, base).open("r+b") as image:
        image.write(b"late but right\n")
    shared_daemon.rpc("bdev_error_create", base_name=base)
    nsid = add_namespace(shared_daemon, "EE_held")
    disk = find_disk(guest, nsid=nsid)
    guest.run(f"head -c 1 {disk}")  # so that the search for partitions is over
    shared_daemon.rpc(
        "bdev_error_inject_error", name="EE_held", io_type="read", error_type="pending"
    )
    reader = guest.start(f"dd if={disk} bs=4k count=1 iflag=direct status=none | head -n 1")
    wait_until(lambda: any(queue["depth"] for queue in controllers(shared_daemon)[0]["queues"]))
    guest.run("printf 0 | dd of=/sys/bus/pci/devices/0000:00:00.0/config bs=1 seek=$((0x90))")
    assert "the host has taken back memory from 1 request" in shared_daemon.log
    guest.run(f"nvme id-ctrl {find_controller(guest)}")
    assert reader.running
    shared_daemon.rpc("bdev_error_resume_pending", name="EE_held")
    assert reader.wait().output.strip() == "late but right"
    shared_daemon.rpc("bdev_error_delete", name="EE_held")
    shared_daemon.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=nsid)
    guest.wait_until(f"[ ! -b {disk} ]")


def test_three_kinds_of_disk_verify_through_50_take_overs(shared_daemon, guest, undisturbed):
    bdevs = [BDEV, "blk", "scsi"]
    with verifying(guest, [find_disk(guest), "/dev/vda", "/dev/sda"]):
        wait_for_io(shared_daemon, bdevs)
        known = len(guest.output("dmesg").splitlines())
        for turn in range(50):
            if turn < len(STEPS):
                fail_at(shared_daemon, STEPS[turn])
            shared_daemon.take_over()
            wait_for_io(shared_daemon, bdevs)
    news = guest.output("dmesg").splitlines()[known:]
    assert not [line for line in news if not UNRELATED.search(line)]


def test_reboot(shared_daemon, guest, undisturbed):
    guest.run(f"echo before | dd of={find_disk(guest)} conv=fsync")
    assert not guest.run("dmesg | grep -iE 'nvme.*(timeout|error|fail)'", check=False).output
    guest.reboot()
    assert guest.output(f"head -n 1 {find_disk(guest)}") == "before"
    fio_verify(guest, find_disk(guest), image_path(shared_daemon))
    assert controllers(shared_daemon)[0]["doorbells"] == "shadow"
