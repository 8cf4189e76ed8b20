"""RAM disks, what is stacked on them, and encrypted disks pass to a successor."""

import os
import resource
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.crypto import (
    KEY,
    OTHER_KEY,
    PASSPHRASE,
    bdev_names,
    encrypt,
    format_luks,
    found_in_memory,
    guest_on,
    halves,
    open_luks,
    secret_file,
)
from harness.daemon import DaemonError
from harness.disk import DiskError
from harness.load import Load
from harness.memory import MIB
from harness.serving import BDEV, bdevs_by_name, create_bdev, serve_blk
from harness.survival import STATE_FILE, TWO_REACTORS, delay
from harness.take_over import fail_at, put_through_take_overs

BLOCK = bytes(range(256)) * 2


def put_under_load(daemon, bdevs):
    with ExitStack() as stack:
        disks = [stack.enter_context(attach_blk(serve_blk(daemon, b, f"c.{b}"))) for b in bdevs]
        loads = [stack.enter_context(Load(disk, size=MIB // 4, depth=4)) for disk in disks]
        before = bdevs_by_name(daemon)
        put_through_take_overs(daemon, *loads)
        assert bdevs_by_name(daemon) == before


@pytest.mark.slow
def test_ram_disks_and_what_stands_on_them(start_daemon):
    daemon = start_daemon(*TWO_REACTORS)
    create_bdev(daemon, "null", "Null")
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, name="Faulty", size=MIB))
    large = create_bdev(daemon, name="Large", block_bytes=4096)
    bdevs = [
        create_bdev(daemon),
        create_bdev(daemon, "split", "Split"),
        daemon.rpc("bdev_512e_create", name="Small", base_bdev_name=large),
        delay(daemon, "EE_Faulty", 100, 100),
    ]
    put_under_load(daemon, bdevs)


def test_a_ram_disk_is_not_copied_and_no_name_is_given_twice(daemon):
    def files():
        lines = Path(f"/proc/{daemon.pid}/maps").read_text().splitlines()
        return [line.split()[4] for line in lines if "penstock-data" in line]

    names = [daemon.rpc("bdev_malloc_create", num_blocks=8192, block_size=512) for _ in range(2)]
    daemon.rpc("bdev_malloc_delete", name=names[1])
    (inode,) = files()
    daemon.take_over()
    assert files() == [inode]
    daemon.rpc("bdev_malloc_delete", name=names[0])
    assert not any("penstock-data" in os.readlink(fd) for fd in descriptors(daemon))
    assert daemon.rpc("bdev_malloc_create", num_blocks=8, block_size=512) == "Malloc2"


def descriptors(daemon):
    return [fd for fd in Path(f"/proc/{daemon.pid}/fd").iterdir() if fd.is_file()]


def test_a_ram_disk_that_could_have_no_file_works_and_refuses_to_pass(daemon):
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
    with guest_on(daemon, create_bdev(daemon)) as disk:
        disk.write(0, BLOCK)
        with pytest.raises(DaemonError, match=f"RAM disk {BDEV}: .*private memory"):
            daemon.take_over()
        assert disk.read(0, 512) == BLOCK


def test_injected_errors_go_on_counting(daemon):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon))
    name = f"EE_{BDEV}"
    with guest_on(daemon, name) as disk:
        inject = {"name": name, "error_type": "failure", "io_type": "write", "num": 2}
        daemon.rpc("bdev_error_inject_error", **inject)
        inject |= {"error_type": "corrupt_data", "io_type": "read", "num": 1}
        daemon.rpc("bdev_error_inject_error", **inject, corrupt_offset=1, corrupt_value=7)
        for _ in range(2):
            with pytest.raises(DiskError):
                disk.write(0, BLOCK)
            daemon.take_over()
        assert [disk.read(0, 512)[:2] for _ in range(2)] == [b"\0\7", b"\0\0"]
        disk.write(0, BLOCK)


def encrypt_from_files(daemon):
    """Two disks, whose keys' files are gone afterwards."""
    path = secret_file(daemon, OTHER_KEY.hex().encode(), "digits")
    daemon.rpc("accel_crypto_key_create", name="k", cipher="AES_XTS", key_file=path)
    base = create_bdev(daemon, "uring", "a", size=MIB)
    daemon.rpc("bdev_crypto_create", base_bdev_name=base, name="Filed", key_name="k")
    format_luks(daemon, create_bdev(daemon, "uring", "b", size=3 * MIB), version=1)
    open_luks(daemon, "b")
    for name in ("digits", "secret"):
        (daemon.dir / name).unlink()
    return ["Filed", "Luks0"]


@pytest.mark.slow
def test_encrypted_disks_need_no_key_file(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    base = create_bdev(daemon, name="c", size=MIB)
    daemon.rpc("bdev_crypto_create", base_bdev_name=base, name="Inline", **halves())
    format_luks(daemon, create_bdev(daemon, name="d", size=17 * MIB), block_size=4096)
    bdevs = [open_luks(daemon, "d", "Luks2"), "Inline", encrypt(daemon, create_bdev(daemon))]
    put_under_load(daemon, [*bdevs, *encrypt_from_files(daemon)])
    assert not any(key[:8].hex() in daemon.log for key in (KEY, OTHER_KEY))


@pytest.mark.slow
def test_disks_that_wait_for_their_keys_go_on_waiting(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    bdevs = encrypt_from_files(daemon)
    daemon.restart()
    waiting = len(daemon.rpc("framework_retry_state"))
    daemon.take_over()
    assert len(daemon.rpc("framework_retry_state")) == waiting > 0
    secret_file(daemon, OTHER_KEY.hex().encode(), "digits")
    secret_file(daemon, PASSPHRASE)
    assert daemon.rpc("framework_retry_state") == []
    assert set(bdevs) < set(bdev_names(daemon))


@pytest.mark.slow
@pytest.mark.soak
def test_a_take_over_leaves_no_copy_of_a_key(daemon):
    if os.geteuid():  # only the owner of its name space may look into a daemon that has keys
        daemon.wrapper = ["unshare", "--map-root-user"]
        daemon.restart()
    secrets = {"key": KEY, "digits": KEY.hex().encode(), "file": OTHER_KEY}

    def forget_keys():
        assert found_in_memory(daemon, secrets) >= {"key", "file"}
        for bdev, key in (("Filed", "k"), ("Crypto0", "Crypto0")):
            daemon.rpc("bdev_crypto_delete", name=bdev)
            daemon.rpc("accel_crypto_key_destroy", key_name=key)
        assert found_in_memory(daemon, secrets) == set()

    for number, attempt in enumerate([lambda: fail_at(daemon, "requests"), daemon.take_over]):
        path = secret_file(daemon, OTHER_KEY.hex().encode())
        daemon.rpc("accel_crypto_key_create", name="k", cipher="AES_XTS", key_file=path)
        base = create_bdev(daemon, "null", f"a{number}")
        daemon.rpc("bdev_crypto_create", base_bdev_name=base, name="Filed", key_name="k")
        encrypt(daemon, create_bdev(daemon, "null", f"b{number}"))
        attempt()
        forget_keys()


@pytest.mark.soak
def test_a_successor_with_a_volumes_key_leaves_no_core_dump(daemon):
    format_luks(daemon, create_bdev(daemon), version=1)
    open_luks(daemon, BDEV)
    daemon.take_over()
    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.prlimit(daemon.pid, resource.RLIMIT_CORE, (hard, hard))
    os.kill(daemon.pid, signal.SIGABRT)
    assert os.waitid(os.P_PID, daemon.pid, os.WEXITED | os.WNOWAIT).si_code == os.CLD_KILLED
    daemon.wait()
