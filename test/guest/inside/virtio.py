"""The scenarios of test_virtio_pci.py, which describes the devices."""

import atexit
import functools
import hashlib
from contextlib import contextmanager

from guest.inside import count_interrupts
from harness.blk import attach_blk
from harness.daemon import Daemon, RpcError
from harness.load import Load
from harness.memory import KIB, MIB, GuestMemory
from harness.serving import serve_blk
from harness.wait import wait_until

CHECKED_BYTES = 512 * KIB


@functools.cache
def daemon():
    """One for all the scenarios, since starting it is slow here."""
    started = Daemon("-m", "0x3")
    atexit.register(started.close)
    started.start()
    return started


def attach(address, kind, **params):
    where = {"trtype": "pci", "traddr": address, "dev_type": kind}
    return daemon().rpc("bdev_virtio_attach_controller", name="V", **where, **params)


def bdevs():
    return {bdev["name"]: bdev for bdev in daemon().rpc("bdev_get_bdevs")}


@contextmanager
def attached(address, kind, **params):
    """A disk on the first of the device's bdevs."""
    try:
        path = serve_blk(daemon(), attach(address, kind, **params)[0])
        with attach_blk(path, memory=GuestMemory.like_a_pc(16 * MIB), queue_count=2) as disk:
            yield disk
    except Exception as failure:
        failure.add_note(daemon().log)
        raise
    finally:
        for controller in daemon().rpc("vhost_get_controllers"):
            wait_until(functools.partial(deleted, controller["ctrlr"]), "the front end to go")
        if bdevs():
            daemon().rpc("bdev_virtio_detach_controller", name="V")


def deleted(controller):
    try:
        return daemon().rpc("vhost_delete_controller", ctrlr=controller)
    except RpcError:
        return False


def verify_data(address, kind, packed):
    """Yields the driver's details and the digest of what the disk must begin with."""
    with attached(address, kind, packed_ring=packed, vq_size=32) as disk:
        load = Load(disk, seed=1 + packed, size=CHECKED_BYTES, max_request_bytes=160 * KIB)
        load.run(100)
        disk.write_zeroes(4 * KIB, 64 * KIB)
        load.model[4 * KIB : 68 * KIB] = bytes(64 * KIB)
        disk.discard(MIB, MIB)
        disk.flush()
        assert count_interrupts(address)
        (bdev,) = bdevs().values()
        digest = hashlib.sha256(load.model).hexdigest()
    yield bdev["driver_specific"]["virtio"], digest


def take_over(address, kind):
    """Yields the digest of what the disk must begin with."""
    with attached(address, kind, reconnect_timeout_sec=0) as disk:
        before = bdevs()
        with Load(disk, size=CHECKED_BYTES, depth=4) as load:
            load.wait_for_progress(20)
            daemon().take_over()
            load.wait_for_progress(20)
        disk.flush()
        assert bdevs() == before
    yield hashlib.sha256(load.model).hexdigest()


def resize(address, kind, size):
    with attached(address, kind) as disk:
        yield "grow it"
        disk.wait_for_config_change()
        assert disk.size_bytes == size
        disk.write(size - 4 * KIB, b"the end." * 512)


def hot_plug_target(address):
    with attached(address, "scsi"):
        yield "add target 5"
        wait_until(lambda: set(bdevs()) == {"Vt0", "Vt5"}, "the new target")
        yield "remove it"
        wait_until(lambda: set(bdevs()) == {"Vt0"}, "the target to go")


def unplug(address):
    with attached(address, "blk") as disk:
        disk.read(0, 4 * KIB)
        yield "pull it out"
        wait_until(lambda: not bdevs(), "the bdev to go")


def refusal(address, kind):
    try:
        attach(address, kind)
    except RpcError as error:
        yield error.message


def stop():
    daemon().stop()
    yield daemon().log
