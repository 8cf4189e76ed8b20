"""Keys: their methods, who may see them, and a start without the right one."""

import base64
import json
import os
import resource
import signal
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
from harness.daemon import RpcError
from harness.host import restart_from_saved
from harness.memory import MIB
from harness.move import create_file, served_bdev
from harness.rpc_clients import OURS, run_client
from harness.serving import BDEV, create_bdev, serve_blk
from harness.survival import STATE_FILE, controller_info, crash, saved_calls
from harness.wait import wait_until

BLOCK = bytes(range(256)) * 2
HEX = KEY.hex()
DIGITS = HEX.encode()


def shows_key(text):
    return any(HEX[at : at + 8] in text.lower() for at in range(len(HEX) - 7))


def key_from_file(daemon, contents=DIGITS, name="k"):
    path = secret_file(daemon, contents)
    daemon.rpc("accel_crypto_key_create", name=name, cipher="AES_XTS", key_file=path)
    return Path(path)


def serve_with_key_file(daemon):
    path = key_from_file(daemon)
    daemon.rpc(
        "bdev_crypto_create", base_bdev_name=create_file(daemon, BDEV), name="c", key_name="k"
    )
    with attach_blk(socket := serve_blk(daemon, "c")) as disk:
        disk.write(0, BLOCK)
    return path, socket


def assert_served(daemon, socket):
    wait_until(lambda: served_bdev(daemon) == "c" and socket.exists(), "the disk")
    with attach_blk(socket) as disk:
        assert disk.read(0, 512) == BLOCK


def test_the_replies_are_spdks(daemon):
    assert daemon.rpc("accel_crypto_key_create", name="k", **halves()) is True
    listed = [{"name": "k", **halves(), "tweak_mode": "SIMPLE_LBA"}]
    assert daemon.rpc("accel_crypto_keys_get") == listed
    assert daemon.rpc("accel_crypto_keys_get", key_name="k") == listed
    names = {"base_bdev_name": BDEV, "name": "c", "key_name": "k"}
    assert daemon.rpc("bdev_crypto_create", **names) == "c"
    create_bdev(daemon)
    [bdev] = daemon.rpc("bdev_get_bdevs", name="c")
    assert (bdev["product_name"], bdev["driver_specific"]) == ("crypto", {"crypto": names})
    with pytest.raises(RpcError, match="bdev c uses key k"):
        daemon.rpc("accel_crypto_key_destroy", key_name="k")
    assert daemon.rpc("bdev_crypto_delete", name="c") is True
    assert daemon.rpc("accel_crypto_key_destroy", key_name="k") is True
    assert (daemon.rpc("accel_crypto_keys_get"), bdev_names(daemon)) == ([], [BDEV])


def test_a_mistake_is_named_and_shows_no_key(start_daemon):
    daemon = start_daemon("-L", "rpc")
    encrypt(daemon, create_bdev(daemon), "taken")
    create_bdev(daemon, name="free")
    key, bdev = {"name": "k", **halves()}, {"base_bdev_name": "free", "name": "c", **halves()}
    mistakes = [
        ("accel_crypto_key_create", key | {"cipher": "AES_CBC"}, "cipher AES_CBC is not"),
        ("accel_crypto_key_create", key | {"tweak_mode": "INCR_512_FULL_LBA"}, "INCR_512_FULL"),
        ("accel_crypto_key_create", key | {"key2": None}, "needs both"),
        ("accel_crypto_key_create", key | {"key": HEX[:63] + "x"}, "'key' must be hexadecimal"),
        ("accel_crypto_key_create", key | {"key": HEX[:32]}, "not 32 and 64"),
        ("accel_crypto_key_create", key | halves(KEY[:48]), "not 48 and 48"),
        ("accel_crypto_key_create", key | {"key": 1234567890}, "must be a string \\("),
        ("accel_crypto_key_create", key | {"key_file": "f"}, "give either"),
        ("accel_crypto_key_create", key | {"name": "taken"}, "File exists"),
        ("accel_crypto_key_create", key | {"name": ""}, "needs a name"),
        ("accel_crypto_key_destroy", {"key_name": "k"}, "No key object found"),
        ("accel_crypto_keys_get", {"key_name": "k"}, "key was not found"),
        ("bdev_crypto_create", bdev | {"cipher": None}, "cipher AES_CBC is not"),
        ("bdev_crypto_create", bdev | {"crypto_pmd": "mlx5_pci"}, "another tweak"),
        ("bdev_crypto_create", bdev | {"key": None}, "give 'key_name'"),
        ("bdev_crypto_create", bdev | {"key_name": "k"}, "Key was not found"),
        ("bdev_crypto_create", bdev | {"name": "taken"}, "File exists"),
        ("bdev_crypto_create", bdev | {"base_bdev_name": BDEV}, "claimed"),
        ("bdev_crypto_create", bdev | {"block_size": 1000}, "block_size"),
        ("bdev_crypto_delete", {"name": "free"}, "No such device"),
    ]
    for method, params, words in mistakes:
        with pytest.raises(RpcError, match=words) as refusal:
            daemon.rpc(method, **params)
        assert not shows_key(refusal.value.message)
    words = ["accel_crypto_key_create", "-n", "k", "-c", "X", "-k", HEX[:64], "-e", HEX[64:]]
    said = run_client(OURS, daemon.rpc_socket, *words, status=1)
    assert not shows_key(said.stdout + said.stderr + daemon.log)
    assert [key["name"] for key in daemon.rpc("accel_crypto_keys_get")] == ["taken"]


def test_a_key_file_may_be_saved_by_any_editor(daemon):
    create_bdev(daemon)
    texts = [HEX, f"{HEX}\n", f"\ufeff{HEX[:64]}\r\n{HEX[64:].upper()}\r\n", KEY.hex(" ")]
    uuids = set()
    for number, text in enumerate(texts):
        key_from_file(daemon, text.encode(), f"k{number}")
        daemon.rpc("bdev_crypto_create", base_bdev_name=BDEV, name="c", key_name=f"k{number}")
        uuids.add(daemon.rpc("bdev_get_bdevs", name="c")[0]["uuid"])
        daemon.rpc("bdev_crypto_delete", name="c")
    assert uuids == {daemon.rpc("bdev_get_bdevs", name=encrypt(daemon, BDEV))[0]["uuid"]}
    wrong = {KEY: "only hexadecimal", HEX[:-1].encode(): "not 127", HEX.encode("utf-16"): "ASCII"}
    for contents, words in {**wrong, base64.b64encode(KEY): "only hexadecimal"}.items():
        with pytest.raises(RpcError, match=words):
            key_from_file(daemon, contents)


def test_of_a_key_in_a_file_only_the_path_is_kept(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    path, socket = serve_with_key_file(daemon)
    queries = ["accel_crypto_keys_get", "bdev_get_bdevs", "framework_retry_state"]
    saved = run_client(OURS, daemon.rpc_socket, "save_config").stdout
    assert not shows_key(json.dumps([saved_calls(daemon), *map(daemon.rpc, queries)]) + saved)
    assert str(path) in saved
    crash(daemon)
    assert_served(daemon, socket)


@pytest.mark.parametrize("form", ["named", "inline"])
def test_a_key_that_came_in_a_call_is_saved(start_daemon, form):
    daemon = start_daemon(*STATE_FILE)
    base = create_file(daemon, BDEV)
    if form == "named":
        encrypt(daemon, base, "c")
    else:
        daemon.rpc("bdev_crypto_create", base_bdev_name=base, name="c", **halves())
    with attach_blk(socket := serve_blk(daemon, "c")) as disk:
        disk.write(0, BLOCK)
    crash(daemon)
    assert_served(daemon, socket)
    daemon.flags = ()
    restart_from_saved(daemon)
    assert_served(daemon, socket)
    daemon.rpc("bdev_crypto_delete", name="c")
    assert len(daemon.rpc("accel_crypto_keys_get")) == (form == "named")


def test_a_pending_call_does_not_show_its_key(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    daemon.rpc("accel_crypto_key_create", name="k", **halves())
    daemon.stop()
    state = daemon.dir / "state.json"
    state.write_text(state.read_text().replace("AES_XTS", "AES_CBC"))
    daemon.start()
    [call] = daemon.rpc("framework_retry_state")
    assert "AES_CBC" in call["error"]
    assert not shows_key(json.dumps(call) + daemon.log)
    assert shows_key(state.read_text())


@pytest.mark.slow
def test_a_disk_waits_for_its_key_and_takes_no_other(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    path, socket = serve_with_key_file(daemon)
    daemon.stop()
    path.unlink()
    for _ in range(2):
        daemon.restart()
        assert "c waits for key k" in json.dumps(daemon.rpc("framework_retry_state"))
    secret_file(daemon, OTHER_KEY.hex().encode())
    for _ in range(2):
        assert "not the one that c was made with" in json.dumps(daemon.rpc("framework_retry_state"))
        assert (bdev_names(daemon), socket.exists()) == ([BDEV], False)
        daemon.restart()
    secret_file(daemon, HEX.encode())
    assert_served(daemon, socket)
    assert daemon.rpc("framework_retry_state") == []


def test_a_missing_file_can_be_made_up_for_by_a_call(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    path, socket = serve_with_key_file(daemon)
    path.unlink()
    daemon.restart()
    daemon.rpc("accel_crypto_key_create", name="k", **halves())
    assert_served(daemon, socket)


def test_a_saved_configuration_takes_no_other_key_either(daemon):
    serve_with_key_file(daemon)
    daemon.rpc("vhost_delete_controller", ctrlr="vhost.0")
    secret_file(daemon, OTHER_KEY.hex().encode())
    restart_from_saved(daemon)
    assert bdev_names(daemon) == [BDEV]


def test_a_bdev_that_is_made_again_with_another_key_is_another_disk(start_daemon):
    daemon = start_daemon(*STATE_FILE)
    _, socket = serve_with_key_file(daemon)
    for wrong in ({"key": OTHER_KEY}, {"block_size": 4096}):
        daemon.rpc("bdev_crypto_delete", name="c")
        encrypt(daemon, BDEV, "c", **wrong)
        for _ in range(2):
            daemon.rpc("framework_retry_state")
            assert controller_info(daemon)["state"] == "disk_missing"
            daemon.restart()
        daemon.rpc("bdev_crypto_delete", name="c")
        daemon.rpc("accel_crypto_key_destroy", key_name="c")
        daemon.rpc("bdev_crypto_create", base_bdev_name=BDEV, name="c", key_name="k")
        assert_served(daemon, socket)


def test_it_keeps_its_block_size_when_its_base_gets_another(daemon):
    with guest_on(daemon, encrypt(daemon, create_file(daemon, BDEV, block_bytes=4096))) as disk:
        disk.write(4096, BLOCK * 8)
    daemon.rpc("bdev_uring_delete", name=BDEV)
    create_bdev(daemon, "uring", size=4 * MIB)
    with guest_on(daemon, "Crypto0") as disk:
        assert disk.read(4096, 4096) == BLOCK * 8


@pytest.mark.slow
@pytest.mark.soak
def test_nothing_of_a_destroyed_key_is_left_in_memory(new_daemon):
    daemon = new_daemon(*STATE_FILE)
    if os.geteuid():  # only the owner of its name space may look into a daemon that has keys
        daemon.wrapper = ["unshare", "--map-root-user"]
    daemon.start()
    secrets = {"key": KEY, "digits": HEX.encode(), "file": OTHER_KEY, "word": PASSPHRASE}
    secrets["file's digits"] = OTHER_KEY.hex().encode()
    encrypt(daemon, create_bdev(daemon, "null", "a"))
    daemon.restart()
    key_from_file(daemon, secrets["file's digits"])
    daemon.rpc("bdev_crypto_create", base_bdev_name="b", name="Filed", key_name="k")
    daemon.rpc("bdev_crypto_create", base_bdev_name="c", name="Inline", **halves())
    for name in "bc":
        create_bdev(daemon, "null", name)
    format_luks(daemon, create_file(daemon, "d", 3 * MIB), version=1)
    for bdev in ("Crypto0", "Filed", "Inline", open_luks(daemon, "d")):
        with guest_on(daemon, bdev) as disk:
            disk.write(0, BLOCK)
    daemon.rpc("accel_crypto_keys_get")
    run_client(OURS, daemon.rpc_socket, "save_config")
    assert found_in_memory(daemon, secrets) == {"key", "digits", "file"}

    for bdev in ("Crypto0", "Filed", "Inline"):
        daemon.rpc("bdev_crypto_delete", name=bdev)
    for key in ("Crypto0", "k"):
        daemon.rpc("accel_crypto_key_destroy", key_name=key)
    assert found_in_memory(daemon, secrets) == set()


@pytest.mark.soak
def test_a_daemon_with_a_key_leaves_no_core_dump(daemon):
    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.prlimit(daemon.pid, resource.RLIMIT_CORE, (hard, hard))
    daemon.rpc("accel_crypto_key_create", name="k", **halves())
    os.kill(daemon.pid, signal.SIGABRT)
    assert os.waitid(os.P_PID, daemon.pid, os.WEXITED | os.WNOWAIT).si_code == os.CLD_KILLED
    assert daemon.wait() == -signal.SIGABRT
    assert "no core dump" in daemon.log


def test_no_bdev_is_made_with_a_key_that_its_file_no_longer_has(daemon):
    """The next start could not read it. A file that is gone may come back, as a credential does."""
    path = key_from_file(daemon)
    params = {"base_bdev_name": create_bdev(daemon), "name": "c", "key_name": "k"}
    secret_file(daemon, OTHER_KEY.hex().encode())
    with pytest.raises(RpcError, match=f"{path} has another key"):
        daemon.rpc("bdev_crypto_create", **params)
    path.unlink()
    daemon.rpc("bdev_crypto_create", **params)


def test_a_saved_configuration_leaves_out_a_bdev_that_has_no_key(daemon):
    encrypt(daemon, "absent", "c")
    daemon.rpc("accel_crypto_key_destroy", key_name="c")
    restart_from_saved(daemon)


def test_a_bdev_that_waits_for_its_key_keeps_its_base(start_daemon):
    """Nothing else could tell that the base holds data."""
    daemon = start_daemon(*STATE_FILE)
    path, _ = serve_with_key_file(daemon)
    path.unlink()
    daemon.restart()
    with pytest.raises(RpcError, match="claimed by a crypto bdev"):
        daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs", cluster_sz=65536)
    daemon.rpc("bdev_crypto_delete", name="c")
    assert not daemon.rpc("bdev_get_bdevs", name=BDEV)[0]["claimed"]
