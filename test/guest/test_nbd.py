"""Linux's NBD driver as the client, with the daemon inside the same guest."""

import errno

import pytest

from guest.checks import EXT4_MODULES
from guest.inside import Inside


@pytest.fixture(scope="module")
def inside(shared_boot):
    guest = shared_boot(modules=EXT4_MODULES)
    guest.run("modprobe nbd nbds_max=2")
    return Inside(guest, "guest.inside.nbd")


def test_the_methods_answer_as_spdks_do(inside):
    replies, geometry, errors, afterwards = inside.run("methods")
    disks = [
        {"nbd_device": f"/dev/nbd{n}", "bdev_name": b} for n, b in enumerate(["EE_Disk0", "m"])
    ]
    saved = [{"method": "nbd_start_disk", "params": disk} for disk in disks]
    assert replies == ["/dev/nbd0", "/dev/nbd1", disks, disks[1:], saved]
    assert geometry.split() == [str(32 << 20), "4096", "0", "1"]
    assert errors == [-errno.EBUSY, *[-errno.ENODEV] * 2, -errno.ENOENT, True, *[-errno.ENODEV] * 3]
    assert afterwards == [[], []]


def test_the_driver_keeps_its_data_over_two_connections_to_a_socket(inside):
    steps = inside.steps("over_a_socket")
    image, connections = next(steps)
    assert connections == 2
    inside.guest.run(f"""
        head -c 2M /dev/urandom > /run/data
        write="dd if=/run/data of=/dev/nbd0 bs=64k count=16 oflag=direct conv=fsync"
        taskset -c 0 $write &
        taskset -c 1 $write skip=16 seek=16
        wait $!
        cmp -n 2M /run/data {image}
        cmp -n 2M /run/data /dev/nbd0
        blkdiscard -f /dev/nbd0
        cmp -n 2M /dev/zero {image}
    """)
    assert not list(steps)


def test_a_busy_device_passes_to_a_successor(inside):
    disks = [{"nbd_device": "/dev/nbd0", "bdev_name": "EE_Disk0"}]
    assert inside.run("taken_over") == [0, [disks, "penstock-nbd\n"]]


@pytest.mark.parametrize("ending", ["nbd_stop_disk", "sigterm"])
def test_a_stop_takes_what_the_kernel_has_cached(inside, ending):
    assert inside.run("cached_writes", ending) == [ending]


@pytest.mark.parametrize("ending", ["force", "stop", "kill"])
def test_a_busy_file_system_holds_nothing_up_and_keeps_what_it_synced(inside, ending):
    assert inside.run("mounted_and_busy", ending) == [-errno.EACCES, [], ending]


def test_a_kill_ends_the_daemon_while_the_kernel_is_stuck_in_sending(inside):
    assert inside.run("killed_with_a_full_socket") == [["EE_Disk0"]]
