"""Two daemons and one store. A third serves them one disk, as a SAN would."""

import socket
import struct
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.lvol import (
    CLAIMS,
    STORE_BYTES,
    attached,
    contents,
    crc32c,
    create_store,
    create_volume,
    open_base,
    snapshot,
    store_names,
    write,
)
from harness.memory import KIB, MIB
from harness.nvme_host import add_listener, serve_nvme
from harness.serving import BDEV, create_bdev, image_path, serve_blk
from harness.wait import wait_until

BLOCK = 4 * KIB
# Where a claim has these, and what another process would have there.
ANOTHER = {
    "host_id": (48, uuid.uuid4().bytes),
    "boot_id": (64, uuid.uuid4().bytes),
    "pid_namespace": (80, struct.pack("<Q", 1)),
    "host_name": (100, b"elsewhere\0"),
}
ANOTHER_HOST = ("host_id", "boot_id", "host_name")


class SharedDisk:
    def __init__(self, server):
        self.server = server
        self.path = image_path(server)
        create_bdev(server, "uring", size=STORE_BYTES)
        self.ports = {}

    def port_of(self, daemon):
        if daemon not in self.ports:
            self.ports[daemon] = str(serve_blk(self.server, BDEV, f"port.{len(self.ports)}"))
        return self.ports[daemon]

    def attach(self, daemon):
        where = {"trtype": "user", "traddr": self.port_of(daemon), "dev_type": "blk"}
        daemon.rpc("bdev_virtio_attach_controller", name="V", **where)

    def without_claim(self):
        image = self.path.read_bytes()
        return image[: CLAIMS[0]] + image[CLAIMS.stop :]


def disguise(path, fields):
    """Makes the claim look like that of a daemon somewhere else."""
    with path.open("r+b") as image:
        image.seek(CLAIMS[0])
        block = bytearray(image.read(BLOCK))
        assert block.startswith(b"PENCLAIM")
        for at, value in map(ANOTHER.get, fields):
            block[at : at + len(value)] = value
        struct.pack_into("<I", block, 8, crc32c(block[12:]))
        image.seek(CLAIMS[0])
        image.write(block * len(CLAIMS))


def take(daemon, base="V"):
    return daemon.rpc("bdev_lvol_take_lvstore", bdev_name=base)


def naming(holder):
    return f"in use by process {holder.pid} on host '{socket.gethostname()}'"


@pytest.fixture
def disk(start_daemon):
    return SharedDisk(start_daemon())


@pytest.fixture
def first(disk, start_daemon):
    daemon = start_daemon()
    disk.attach(daemon)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="V", lvs_name="lvs")
    create_volume(daemon, "v", 2)
    write(daemon, "v", 0, b"a" * BLOCK)
    return daemon


@pytest.fixture
def second(disk, start_daemon):
    return start_daemon()


@pytest.mark.slow
def test_a_second_daemon_writes_nothing_and_the_first_comes_back_after_a_kill(disk, first, second):
    snapshot(first, "v", "s")  # commits the journal, which the first would otherwise do later
    before = disk.without_claim()
    disk.attach(second)
    assert store_names(second) == []
    assert naming(first) in second.log
    second.stop()
    assert disk.without_claim()[: 128 * KIB] == before[: 128 * KIB]

    with attached(first, "v") as volume:
        volume.write(MIB, b"b" * BLOCK)
        volume.flush()
    first.kill()
    first.start()
    disk.attach(first)
    assert contents(first, "v") == b"".join((x * BLOCK).ljust(MIB, b"\0") for x in (b"a", b"b"))


@pytest.mark.slow
def test_a_running_daemon_keeps_its_store_whatever_is_asked(disk, first, start_daemon):
    def refusal(method, **params):
        other = start_daemon("--wait-for-rpc")
        other.rpc("bdev_set_options", bdev_auto_examine=False)
        other.rpc("framework_start_init")
        with attaching:
            disk.attach(other)
        with pytest.raises(RpcError) as refused:
            other.rpc(method, bdev_name="V", **params)
        return refused.value.message

    attaching = threading.Lock()
    with ThreadPoolExecutor() as pool:
        overwriting = pool.submit(refusal, "bdev_lvol_create_lvstore", lvs_name="new", force=True)
        taking = pool.submit(refusal, "bdev_lvol_take_lvstore")
    assert naming(first) in overwriting.result()
    assert naming(first) in taking.result()
    write(first, "v", MIB, b"b" * BLOCK)


@pytest.mark.slow
def test_each_split_of_an_nvme_drive_has_its_own_claim(disk, start_daemon):
    def attach(daemon, port):
        folder = add_listener(disk.server, port).parent
        where = {"trtype": "VFIOUSER", "traddr": str(folder)}
        drive = daemon.rpc("bdev_nvme_attach_controller", name="N", **where)[0]
        return daemon.rpc("bdev_split_create", base_bdev=drive, split_count=2)

    serve_nvme(disk.server, BDEV)
    one, other = start_daemon(), start_daemon()
    one.rpc("bdev_lvol_create_lvstore", bdev_name=attach(one, "one")[1], lvs_name="lvs")
    other.rpc("bdev_lvol_create_lvstore", bdev_name=attach(other, "other")[0], lvs_name="own")
    assert naming(one) in other.log
    assert (store_names(one), store_names(other)) == (["lvs"], ["own"])


@pytest.mark.slow
def test_of_daemons_that_start_together_one_gets_the_store(disk, first, start_daemon):
    rivals = [start_daemon() for _ in range(3)]
    first.stop()
    for rival in rivals:
        disk.port_of(rival)
    with ThreadPoolExecutor() as pool:
        list(pool.map(disk.attach, rivals))
    assert sorted(map(store_names, rivals)) == [[], [], ["lvs"]]


def test_a_clean_stop_frees_the_store_for_any_host(disk, first, second):
    first.stop()
    disguise(disk.path, ANOTHER_HOST)
    disk.attach(second)
    assert contents(second, "v", BLOCK) == b"a" * BLOCK


@pytest.mark.slow
def test_the_store_of_a_dead_host_must_be_taken(disk, first, second):
    first.kill()
    disguise(disk.path, ANOTHER_HOST)
    before = disk.path.read_bytes()
    disk.attach(second)
    assert store_names(second) == []
    assert "on host 'elsewhere'" in second.log
    assert disk.path.read_bytes() == before
    assert take(second) == second.rpc("bdev_lvol_get_lvstores")[0]["uuid"]
    assert contents(second, "v", BLOCK) == b"a" * BLOCK


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields", [["boot_id"], ["pid_namespace", "host_id", "host_name"]], ids=["reboot", "container"]
)
def test_the_same_host_needs_no_flag(disk, first, second, fields):
    first.kill()
    disguise(disk.path, fields)
    disk.attach(second)
    assert contents(second, "v", BLOCK) == b"a" * BLOCK


@pytest.mark.slow
def test_a_frozen_daemon_does_no_harm_when_it_wakes(disk, first, second):
    with attach_blk(serve_blk(first, "lvs/v")) as old:
        old.write(0, b"a" * BLOCK)
        old.flush()
        with first.frozen():
            disk.attach(second)
            assert store_names(second) == []
            take(second)
            write(second, "v", 0, b"b" * BLOCK)
            second.stop()
            before = disk.without_claim()
            late = [old.submit_write(at, b"x" * BLOCK) for at in (0, MIB)]
            late.append(old.submit_read(0, BLOCK))
        assert all(old.status(request) for request in late)
    wait_until(lambda: store_names(first) == [], "the store to close")
    assert "has been taken by another daemon" in first.log
    assert disk.without_claim() == before
    take(first)
    assert contents(first, "v", BLOCK) == b"b" * BLOCK


@pytest.mark.slow
def test_a_daemon_that_was_only_frozen_goes_on(disk, first, second):
    with attached(first, "v") as volume:
        volume.flush()
        with first.frozen():
            disk.attach(second)  # which watches it for longer than a lease
            late = volume.submit_write(MIB, b"b" * BLOCK)
        assert volume.status(late) == 0
    assert (store_names(first), store_names(second)) == (["lvs"], [])


@pytest.mark.slow
def test_a_second_daemon_on_a_file_is_told_who_has_it(daemon, start_daemon):
    create_store(daemon)
    other = start_daemon()
    other.rpc("bdev_aio_create", name="same", filename=str(image_path(daemon)))
    assert store_names(other) == []
    assert naming(daemon) in other.log


def test_a_file_that_has_come_from_another_host_opens(daemon):
    """Nobody else has its lock, so it is a copy, or its disk has been moved."""
    create_store(daemon)
    daemon.kill()
    disguise(image_path(daemon), ANOTHER_HOST)
    daemon.start()
    open_base(daemon)
    assert store_names(daemon) == ["lvs"]
