"""What an unlock may cost, and what may happen while one is under way or is waited for."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.blk import attach_blk
from harness.crypto import PASSPHRASE, bdev_names, format_luks, open_luks, secret_file
from harness.daemon import RpcError
from harness.jobs import in_background
from harness.memory import KIB, MIB
from harness.move import create_faulty, create_file, inject, move, served_bdev
from harness.serving import BDEV, create_bdev, image_path, iostat, serve_blk
from harness.survival import STATE_FILE, saved_calls
from harness.wait import wait_until

DATA = bytes(range(256)) * 2
METADATA_BYTES, BINARY_BYTES, CHECKSUM = 16 * KIB, 4 * KIB, slice(448, 480)


def edit_luks2(path, edit):
    """Both copies of the metadata, with their checksums."""
    with path.open("r+b") as image:
        for start in (0, METADATA_BYTES):
            copy = bytearray(image.read(METADATA_BYTES))
            metadata = json.loads(copy[BINARY_BYTES:].rstrip(b"\0"))
            edit(metadata)
            text = json.dumps(metadata).encode()
            copy[BINARY_BYTES:] = text.ljust(METADATA_BYTES - BINARY_BYTES, b"\0")
            copy[CHECKSUM] = bytes(32)
            copy[CHECKSUM] = hashlib.sha256(copy).digest()
            image.seek(start)
            image.write(copy)


def slot(**changes):
    """Each names a part of key slot 0."""
    return lambda metadata: [metadata["keyslots"]["0"][k].update(v) for k, v in changes.items()]


def argon2(**costs):
    return slot(kdf={"type": "argon2id", "time": 1, "memory": 1024, "cpus": 1, **costs})


def segment(**changes):
    return lambda metadata: metadata["segments"]["0"].update(changes)


def many_slow_slots(metadata):
    first = metadata["keyslots"]["0"]
    first["kdf"]["iterations"] = 400_000_000
    for number in range(1, 8):
        area = first["area"] | {"offset": str(number * MIB)}
        metadata["keyslots"][str(number)] = first | {"area": area}
        metadata["digests"]["0"]["keyslots"].append(str(number))


HOSTILE = {
    "digest": (lambda each: each["digests"]["0"].update(iterations=2**32 - 1), "many minutes"),
    "slots": (many_slow_slots, "many minutes"),
    "passes": (argon2(time=2**31), "many minutes"),
    "memory": (argon2(memory=2**27), "memory"),
    "threads": (argon2(cpus=30_000, memory=2**18), "threads"),
    "slot key": (slot(area={"key_size": 2**28}), "key slot 0"),
    "no slot": (lambda each: each["digests"]["0"].update(keyslots=[]), "no sound LUKS header"),
    "sector": (segment(sector_size=1536), "block"),
    "large sector": (segment(sector_size=2**31), "block"),
    "offset": (segment(offset=str(2**63)), "no room"),
    "fixed size": (segment(size="4096"), "a fixed size"),
    "tweak": (segment(iv_tweak="8"), "only cryptsetup"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_header_is_refused(daemon, case):
    edit, complaint = HOSTILE[case]
    format_luks(daemon, create_file(daemon, BDEV, 17 * MIB))
    edit_luks2(image_path(daemon), edit)
    with pytest.raises(RpcError, match=complaint):
        open_luks(daemon, BDEV)


def test_a_digest_that_would_take_an_hour_is_refused_in_luks1_too(daemon):
    format_luks(daemon, create_file(daemon, BDEV, 3 * MIB), version=1)
    with image_path(daemon).open("r+b") as image:
        image.seek(164)
        image.write(b"\x7f\xff\xff\xff")
    with pytest.raises(RpcError, match="many minutes"):
        open_luks(daemon, BDEV)


def test_a_key_is_not_derived_again_for_a_base_that_does_not_fit(daemon):
    format_luks(daemon, create_file(daemon, BDEV, 3 * MIB), version=1)
    open_luks(daemon, BDEV)
    daemon.rpc("bdev_uring_delete", name=BDEV)
    daemon.rpc("bdev_uring_create", name=BDEV, filename=str(image_path(daemon)), block_size=4096)
    read = iostat(daemon, BDEV)["bytes_read"]
    assert "bdev_512e_create" in json.dumps(daemon.rpc("framework_retry_state"))
    assert iostat(daemon, BDEV)["bytes_read"] - read < MIB


def test_a_disk_that_waits_for_its_key_keeps_its_base_and_follows_it(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    format_luks(daemon, create_file(daemon, BDEV, 3 * MIB), version=1)
    with attach_blk(socket := serve_blk(daemon, open_luks(daemon, BDEV))) as disk:
        disk.write(0, DATA)
    (daemon.dir / "secret").unlink()
    daemon.restart()
    for base, next_base in ((BDEV, "second"), ("second", "third")):
        assert "cannot open the key file" in json.dumps(daemon.rpc("framework_retry_state"))
        with pytest.raises(RpcError, match="claimed by a LUKS bdev"):
            serve_blk(daemon, base, "other")
        with pytest.raises(RpcError, match="File exists"):
            create_bdev(daemon, "null", "Luks0")
        move(daemon, base, create_file(daemon, next_base, 3 * MIB))
        daemon.rpc("bdev_uring_delete", name=base)
        if base == BDEV:
            daemon.restart()
    secret_file(daemon, PASSPHRASE)
    assert daemon.rpc("framework_retry_state") == []
    wait_until(lambda: served_bdev(daemon) and socket.exists(), "the disk")
    with attach_blk(socket) as disk:
        assert disk.read(0, len(DATA)) == DATA


@pytest.mark.parametrize("passphrase", [PASSPHRASE, b"wrong"], ids=["right", "wrong"])
@pytest.mark.parametrize("event", ["close", "base", "name"])
def test_other_calls_during_an_unlock(start_daemon, event, passphrase):
    daemon = start_daemon(*STATE_FILE)
    format_luks(daemon, base := create_faulty(daemon, BDEV, size=3 * MIB), version=1)
    inject(daemon, base, "read", "pending")
    params = {"base_bdev_name": base, "name": "L", "key_file": secret_file(daemon, passphrase)}
    with in_background(daemon, "bdev_luks_open", **params) as opening:
        wait_until(lambda: iostat(daemon, base)["num_in_flight"], "the header's read")
        if event == "name":
            with pytest.raises(RpcError, match="File exists"):
                create_bdev(daemon, "null", "L")
        call = ("bdev_uring_delete", BDEV) if event == "base" else ("bdev_luks_close", "L")
        calls = [(call[0], {"name": call[1]}), ("bdev_error_resume_pending", {"name": base})]
        daemon.rpcs_at_once(*calls)
        opening.exception()
    assert "L" not in bdev_names(daemon)
    if event != "base":
        assert "bdev_luks_open" not in json.dumps(saved_calls(daemon))


@pytest.mark.slow
def test_a_stop_during_an_unlock_is_in_order_and_forgets_nothing(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    for name in "abc":
        create_file(daemon, name, 3 * MIB)
        format_luks(daemon, name, version=1, key_size=256, pbkdf_iterations=300_000)
        open_luks(daemon, name, name.upper())
    saved = saved_calls(daemon)
    for _ in range(2):
        daemon.restart()
    assert daemon.rpc("framework_retry_state") == []
    assert (sorted(bdev_names(daemon)), saved_calls(daemon)) == (list("ABCabc"), saved)


@pytest.mark.slow
def test_many_are_opened_at_once_by_a_daemon_that_has_opened_none(daemon):
    """libcryptsetup has global state, which it sets up at its first use."""
    format_luks(daemon, create_file(daemon, BDEV, 3 * MIB), version=1)
    daemon.restart()
    header = image_path(daemon).read_bytes()
    bases = [create_file(daemon, f"b{number}", 3 * MIB, header) for number in range(12)]
    with ThreadPoolExecutor(len(bases)) as pool:
        names = list(pool.map(lambda base: open_luks(daemon, base, base.upper()), bases))
    assert sorted(bdev_names(daemon)) == sorted(bases + names)


@pytest.mark.slow
def test_a_hung_base_holds_up_no_other_disk_that_waits(daemon):
    for name in ("hung", "sound"):
        format_luks(daemon, create_file(daemon, name, 3 * MIB), version=1)
    daemon.rpc("bdev_uring_delete", name="sound")
    for base in ("EE_hung", "sound"):
        open_luks(daemon, base, f"on {base}", key_file=str(daemon.dir / f"{base}.key"))
    daemon.rpc("bdev_error_create", base_name="hung")
    create_bdev(daemon, "uring", "sound", size=3 * MIB)

    daemon.rpc("bdev_error_inject_error", name="EE_hung", io_type="read", error_type="pending")
    secret_file(daemon, PASSPHRASE, "EE_hung.key")
    wait_until(lambda: iostat(daemon, "EE_hung")["num_in_flight"], "the read that hangs")
    secret_file(daemon, PASSPHRASE, "sound.key")
    wait_until(lambda: "on sound" in bdev_names(daemon), "the other disk")
    assert "on EE_hung" not in bdev_names(daemon)
    daemon.rpc("bdev_error_resume_pending", name="EE_hung")
    assert daemon.rpc("framework_retry_state") == []
    assert "on EE_hung" in bdev_names(daemon)
