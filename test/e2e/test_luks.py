"""LUKS volumes, against cryptsetup and QEMU. test/guest/test_crypto.py has the kernel's view."""

import json
import random
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.config import write_config
from harness.crypto import (
    PASSPHRASE,
    QUICK,
    QUICK_WORDS,
    bdev_names,
    cryptsetup,
    format_luks,
    guest_on,
    open_luks,
    secret_file,
)
from harness.daemon import RpcError
from harness.jobs import in_background
from harness.lvol import create_store, create_volume, snapshot, store_names
from harness.memory import KIB, MIB
from harness.move import create_faulty, create_file, inject, served_bdev
from harness.nbd import tool
from harness.page import Page
from harness.rpc_clients import OURS, run_client
from harness.serving import BDEV, create_bdev, image_path, serve_blk
from harness.survival import STATE_FILE, crash, saved_calls
from harness.wait import wait_until

DATA = random.Random(2).randbytes(256 * KIB)
SIZE = 17 * MIB


def format_with_cryptsetup(daemon, *words, passphrase=PASSPHRASE):
    base = create_file(daemon, BDEV, SIZE)
    path = secret_file(daemon, passphrase)
    cryptsetup("luksFormat", *QUICK_WORDS, *words, image_path(daemon), path)
    return base


def test_qemu_reads_what_we_wrote(daemon):
    format_luks(daemon, create_file(daemon, BDEV, 3 * MIB), version=1, key_size=256)
    with guest_on(daemon, open_luks(daemon, BDEV)) as disk:
        disk.write(0, DATA)
    daemon.stop()
    tool(
        "qemu-img", "convert", "--object", f"secret,id=s,file={daemon.dir}/secret", "--image-opts",
        f"driver=luks,key-secret=s,file.filename={image_path(daemon)}", daemon.dir / "plain",
    )  # fmt: skip
    assert (daemon.dir / "plain").read_bytes().startswith(DATA)


def test_cryptsetup_accepts_our_header_and_we_accept_its_key_slot(daemon):
    costs = {"pbkdf": "argon2id", "pbkdf_iterations": 4, "pbkdf_memory_kib": 1024}
    uuid = format_luks(daemon, create_file(daemon, BDEV, SIZE, block_bytes=4096), **costs)
    dump = " ".join(cryptsetup("luksDump", image_path(daemon)).split())
    for words in (uuid, "Version: 2", "sector: 4096", "512 bits", "argon2id", "Memory: 1024"):
        assert words in dump
    second = secret_file(daemon, b"second", "second")
    cryptsetup("luksAddKey", *QUICK_WORDS, "-d", daemon.dir / "secret", image_path(daemon), second)
    [bdev] = daemon.rpc("bdev_get_bdevs", name=open_luks(daemon, BDEV, key_file=second))
    assert (bdev["block_size"], bdev["num_blocks"]) == (4096, MIB // 4096)
    assert bdev["driver_specific"]["luks"]["luks_uuid"] == uuid


def test_a_wrong_passphrase_is_refused_and_a_typed_one_is_found(daemon):
    base = format_with_cryptsetup(daemon)
    before = image_path(daemon).read_bytes()
    with pytest.raises(RpcError, match="opens none of its key slots"):
        open_luks(daemon, base, key_file=secret_file(daemon, PASSPHRASE[:-1]))
    assert bdev_names(daemon) == [base]
    for contents in (PASSPHRASE + b"\n", b"\xef\xbb\xbf" + PASSPHRASE + b"\r\n"):
        open_luks(daemon, base, key_file=secret_file(daemon, contents))
        daemon.rpc("bdev_luks_close", name="Luks0")
    assert image_path(daemon).read_bytes() == before


def test_a_key_files_last_newline_counts_where_it_did_for_cryptsetup(daemon):
    open_luks(daemon, format_with_cryptsetup(daemon, passphrase=b"line\n"))
    with pytest.raises(RpcError, match="has a newline"):
        format_luks(daemon, BDEV, key_file=secret_file(daemon, b"line\n", "line"))
    binary = secret_file(daemon, b"\x01\x02\n", "binary")
    format_luks(daemon, create_file(daemon, "b", 3 * MIB), version=1, key_file=binary)
    cryptsetup("open", "--test-passphrase", "-d", binary, image_path(daemon, "b"))


def test_the_second_copy_of_a_header_will_do(daemon):
    base = format_with_cryptsetup(daemon)
    with image_path(daemon).open("r+b") as image:
        image.write(bytes(4096))
    open_luks(daemon, base)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--cipher=aes-cbc-essiv:sha256"], "aes-cbc-essiv:sha256, is not supported"),
        (["--keyslot-cipher=aes-cbc-plain", "--keyslot-key-size=256"], "key slot 0"),
        (["--header", "IMAGE"], "detached"),
        (["--type=luks1", "--header", "IMAGE"], "detached"),
    ],
)
def test_a_header_that_we_cannot_honour_is_refused(daemon, words, complaint):
    words = [image_path(daemon) if word == "IMAGE" else word for word in words]
    with pytest.raises(RpcError, match=complaint):
        open_luks(daemon, format_with_cryptsetup(daemon, *words))


def test_a_volume_that_is_being_reencrypted_is_refused(daemon):
    base = format_with_cryptsetup(daemon)
    words = ["--init-only", "--force-offline-reencrypt", "-d", daemon.dir / "secret"]
    cryptsetup("reencrypt", *QUICK_WORDS, *words, image_path(daemon))
    with pytest.raises(RpcError, match="reencryption"):
        open_luks(daemon, base)


def test_a_mistake_is_named(daemon):
    create_file(daemon, "small", MIB)
    create_file(daemon, "4k", SIZE, block_bytes=4096)
    serve_blk(daemon, create_file(daemon, "served", SIZE))
    mistakes = [
        ("small", {}, "small cannot be formatted"),
        ("small", {"version": 1}, "small cannot be formatted"),
        ("4k", {"version": 1}, "bdev_512e_create"),
        ("4k", {"key_size": 128}, "256 or 512"),
        ("4k", {"pbkdf_iterations": 5}, "libcryptsetup refuses: .*iteration"),
        ("4k", {"pbkdf_iterations": 10**9}, "many minutes"),
        ("4k", {"key_file": "none"}, "cannot open the key file"),
        ("served", {"force": True}, "controller vhost.0"),
        (create_bdev(daemon, "null", "null"), {}, "cannot keep a header"),
        ("none", {}, "No such device"),
    ]
    for base, params, words in mistakes:
        with pytest.raises(RpcError, match=words):
            format_luks(daemon, base, **params)
    for base in ("small", "4k"):
        assert not any(image_path(daemon, base).read_bytes())
        with pytest.raises(RpcError, match="no sound LUKS header"):
            open_luks(daemon, base)


@pytest.mark.parametrize("offset", [0, 5 * MIB, 24 * MIB - 4])
def test_a_format_overwrites_nothing_unasked(daemon, offset):
    create_file(daemon, BDEV, 24 * MIB, before := bytes(offset) + b"data")
    with pytest.raises(RpcError, match=r"holds data.*set force"):
        format_luks(daemon, BDEV)
    assert image_path(daemon).read_bytes().rstrip(b"\0") == before
    format_luks(daemon, BDEV, force=True)
    with pytest.raises(RpcError, match="crypto_LUKS"):
        format_luks(daemon, BDEV)


def test_a_configuration_file_does_not_format_twice(new_daemon):
    daemon = new_daemon("-c", "config.json")
    image_path(daemon).write_bytes(bytes(3 * MIB))
    params = {"base_bdev_name": BDEV, "key_file": secret_file(daemon, PASSPHRASE), "version": 1}
    calls = [
        ("bdev_uring_create", {"name": BDEV, "filename": str(image_path(daemon))}),
        ("bdev_luks_format", params | QUICK),
    ]
    write_config(daemon.dir / "config.json", calls)
    daemon.start()
    daemon.stop()
    before = image_path(daemon).read_bytes()
    daemon.spawn()
    assert daemon.wait() == 1
    daemon.flags = ()
    daemon.start()
    text = (daemon.dir / "config.json").read_text()
    said = run_client(OURS, daemon.rpc_socket, "load_config", "--force", stdin=text, status=1)
    assert "crypto_LUKS" in said.stdout + said.stderr
    assert image_path(daemon).read_bytes() == before


@pytest.mark.parametrize(
    ("version", "slot_start", "end"), [(1, 4 * KIB, 2 * MIB), (2, 32 * KIB, 16 * MIB)]
)
def test_a_header_is_found_only_once_its_key_slot_is_durable(daemon, version, slot_start, end):
    """Each of the two flushes is held in turn."""
    base = create_faulty(daemon, BDEV, size=SIZE)
    inject(daemon, base, "flush", "pending", 2)
    params = {"base_bdev_name": base, "key_file": secret_file(daemon, PASSPHRASE), **QUICK}

    def flush_is_held():
        stats = daemon.rpc("bdev_get_iostat", name=base)["bdevs"][0]
        return stats["bytes_written"] if stats["num_in_flight"] else 0

    with in_background(daemon, "bdev_luks_format", **params, version=version) as call:
        wait_until(lambda: flush_is_held() == end - slot_start, "the first flush")
        assert not any(image_path(daemon).read_bytes()[:slot_start])
        daemon.rpc("bdev_error_resume_pending", name=base)
        wait_until(lambda: flush_is_held() == end, "the second flush")
        assert not call.done()
        daemon.rpc("bdev_error_resume_pending", name=base)
        call.result()
    inject(daemon, base, "flush", "failure")
    with pytest.raises(RpcError, match="cannot flush"):
        format_luks(daemon, base, force=True)


@pytest.mark.slow
def test_a_start_serves_the_others_and_the_disk_waits_for_its_passphrase(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    format_luks(daemon, create_file(daemon, BDEV, SIZE))
    with attach_blk(socket := serve_blk(daemon, open_luks(daemon, BDEV))) as disk:
        disk.write(0, DATA)
    assert PASSPHRASE.decode() not in json.dumps(saved_calls(daemon))
    (daemon.dir / "secret").unlink()
    crash(daemon)
    assert "cannot open the key file" in json.dumps(daemon.rpc("framework_retry_state"))
    secret_file(daemon, b"wrong")
    assert "opens none" in json.dumps(daemon.rpc("framework_retry_state"))
    read = daemon.rpc("bdev_get_iostat", name=BDEV)["bdevs"][0]["bytes_read"]
    assert "opens none" in json.dumps(daemon.rpc("framework_retry_state"))
    assert daemon.rpc("bdev_get_iostat", name=BDEV)["bdevs"][0]["bytes_read"] - read < MIB
    secret_file(daemon, PASSPHRASE)
    wait_until(lambda: served_bdev(daemon), "the disk")
    with attach_blk(socket) as disk:
        assert disk.read(0, len(DATA)) == DATA

    daemon.stop()
    cryptsetup("luksFormat", *QUICK_WORDS, image_path(daemon), daemon.dir / "secret")
    daemon.start()
    assert "has been formatted" in json.dumps(daemon.rpc("framework_retry_state"))
    assert bdev_names(daemon) == [BDEV]


@pytest.mark.slow
def test_calls_are_answered_while_a_key_is_derived(start_daemon):
    """Neither a start nor a stop waits for it."""
    daemon = start_daemon(*STATE_FILE)
    format_luks(daemon, create_file(daemon, BDEV, 3 * MIB), version=1)
    open_luks(daemon, BDEV)
    daemon.stop()
    with image_path(daemon).open("r+b") as image:
        image.seek(212)  # the iterations of LUKS1's first key slot
        image.write((400_000_000).to_bytes(4, "big"))
    daemon.start()

    def is_deriving():
        tasks = Path(f"/proc/{daemon.pid}/task").iterdir()
        return any(int((task / "schedstat").read_text().split()[0]) > 4e8 for task in tasks)

    wait_until(is_deriving, "the derivation")
    create_bdev(daemon, "null", "other")
    assert bdev_names(daemon) == [BDEV, "other"]
    daemon.stop()
    assert "not waiting any longer for the derivation" in daemon.log
    assert "bdev_luks_open" in json.dumps(saved_calls(daemon))


def test_a_revert_cannot_take_the_header_from_under_it(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 4)
    snapshot(daemon, "v", "blank")
    format_luks(daemon, "lvs/v", version=1)
    open_luks(daemon, "lvs/v")
    with pytest.raises(RpcError, match="a LUKS bdev"):
        daemon.rpc("bdev_lvol_revert", lvol_name="lvs/v", snapshot_name="lvs/blank")


def test_what_a_guest_wrote_is_not_taken_for_a_header_or_a_store(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    create_store(daemon)
    daemon.rpc("bdev_uring_delete", name=BDEV)
    store = image_path(daemon).read_bytes()
    image_path(daemon).unlink()
    serve_blk(daemon, format_with_cryptsetup(daemon), "plain")
    format_luks(daemon, create_file(daemon, "b", len(store) + 2 * MIB), version=1)
    with attach_blk(serve_blk(daemon, open_luks(daemon, "b"))) as disk:
        for at in range(0, 4 * MIB, MIB):
            disk.write(at, store[at : at + MIB])
    crash(daemon)
    assert daemon.rpc("framework_retry_state") == []
    assert (sorted(bdev_names(daemon)), store_names(daemon)) == ([BDEV, "Luks0", "b"], [])


@pytest.mark.slow
def test_the_manuals_commands(start_daemon, tmp_path):
    daemon = start_daemon("--protect", *STATE_FILE)
    paths = {"/srv/images": tmp_path, "/etc/penstock": tmp_path}
    page = Page("encryption.md", daemon, paths)
    page.run_all()
    page.check_all_run()
    assert served_bdev(daemon)
