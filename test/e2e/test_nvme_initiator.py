"""Bdevs on another daemon's NVMe/TCP target: attaching, data, keys and discovery."""

import errno
import os
import re
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.fabric import (
    NAME,
    REMOTE,
    Wire,
    attach,
    bdev_names,
    io_paths,
    path_states,
    write_key,
)
from harness.layout import Layout
from harness.load import Load
from harness.memory import GIB, KIB, MIB, Region
from harness.nvme_host import NQN, add_namespace
from harness.nvme_tcp_host import C2H_DATA, DISCOVERY, HOST, listen, serve_tcp
from harness.page import Page
from harness.rings import DESC_WRITE, Buffer
from harness.serving import create_bdev, image_path, serve_blk
from harness.survival import STATE_FILE, TWO_REACTORS, requests_in_flight
from harness.wait import wait_until

OTHER = f"{NQN}-other"


@pytest.fixture
def target(start_daemon):
    return start_daemon()


@pytest.fixture
def address(target):
    return serve_tcp(target, create_bdev(target, "uring"))


def refusal(call, *arguments, **params):
    with pytest.raises(RpcError) as caught:
        call(*arguments, **params)
    return caught.value


@pytest.mark.parametrize(
    "params", [{}, {"hdgst": True, "ddgst": True}, {"num_io_queues": 1}], ids=str
)
def test_data_arrives_whole_from_two_reactors(target, address, start_daemon, params):
    daemon = start_daemon(*TWO_REACTORS)
    assert attach(daemon, address, **params) == [REMOTE]
    with attach_blk(serve_blk(daemon, REMOTE), queue_count=2) as disk:
        load = Load(disk, max_request_bytes=300 * KIB)
        load.run(100)
        assert image_path(target).read_bytes()[: load.size] == load.model
        disk.write_zeroes(4 * KIB, 8 * KIB)
        disk.discard(MIB, MIB)
        assert disk.read(0, 16 * KIB) == (
            load.model[: 4 * KIB] + bytes(8 * KIB) + load.model[12 * KIB : 16 * KIB]
        )
        assert disk.read(MIB, 4 * KIB) == bytes(4 * KIB)
    assert " error: " not in daemon.log + target.log


def test_bad_attachments_are_explained_and_leave_nothing(target, address, daemon):
    closed = serve_tcp(target, nqn=OTHER, allow_any_host=False)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for params, code, words in [
            ({"trsvcid": str(deaf.getsockname()[1])}, errno.EIO, "Connection refused"),
            ({"subnqn": f"{NQN}x"}, errno.EIO, "check subnqn"),
            ({**closed, "subnqn": OTHER, "hostnqn": HOST}, errno.EIO, f"admit the host {HOST}"),
            ({"subnqn": None}, errno.EINVAL, "subnqn: give a name"),
            ({"hostnqn": "n" * 224}, errno.EINVAL, "hostnqn: give a name"),
            ({"trsvcid": "65536"}, errno.EINVAL, "a port's number"),
            ({"adrfam": "ipv6"}, errno.EINVAL, "not an ipv6 address"),
            ({"hostaddr": "::1"}, errno.EINVAL, "hostaddr"),
            ({"reconnect_delay_sec": 1}, errno.EINVAL, "together"),
            ({"fast_io_fail_timeout_sec": 1}, errno.EINVAL, "must lie between"),
            ({"psk": "absent"}, errno.ENOKEY, "keyring_file_add_key"),
        ]:
            error = refusal(attach, daemon, address, **params)
            assert error.code == -code
            assert words in error.message
    assert daemon.rpc("bdev_nvme_get_controllers") == []

    attach(daemon, address)
    second = listen(target)
    assert refusal(attach, daemon, address).code == -errno.EALREADY
    assert refusal(attach, daemon, second, multipath="disable").code == -errno.EALREADY
    assert NQN in refusal(attach, daemon, closed, subnqn=OTHER).message
    assert "for a second path, give that name" in refusal(attach, daemon, second, "Twin").message
    assert path_states(daemon) == ["enabled"]
    assert bdev_names(daemon) == [REMOTE]


def test_a_server_of_another_kind_is_named_as_such(daemon):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def answer():
            with server.accept()[0] as connection:
                connection.recv(128)
                connection.sendall(b"HTTP/1.1 400 Bad Request".ljust(200))

        threading.Thread(target=answer).start()
        where = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(server.getsockname()[1])}
        assert "no NVMe/TCP target" in refusal(attach, daemon, where).message


def test_bdevs_follow_namespaces_that_come_grow_and_go(target, address, daemon):
    attach(daemon, address)
    add_namespace(target, create_bdev(target, name="second"))
    wait_until(lambda: bdev_names(daemon) == [REMOTE, f"{NAME}n2"], "the new namespace")
    os.truncate(image_path(target), 32 * MIB)
    target.rpc("bdev_uring_rescan", name="Disk0")
    wait_until(lambda: daemon.rpc("bdev_get_bdevs")[0]["num_blocks"] * 512 == 32 * MIB, "growth")
    target.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
    wait_until(lambda: bdev_names(daemon) == [f"{NAME}n2"], "the namespace to go")


def test_a_target_cannot_pass_for_a_disk_that_a_guest_waits_for(target, daemon):
    uuid = daemon.rpc("bdev_get_bdevs", name=create_bdev(daemon))[0]["uuid"]
    serve_blk(daemon, "Disk0")
    daemon.rpc("bdev_malloc_delete", name="Disk0")
    address = serve_tcp(target)
    impostor = {"bdev_name": create_bdev(target), "uuid": uuid}
    target.rpc("nvmf_subsystem_add_ns", nqn=NQN, namespace=impostor)
    attach(daemon, address)
    daemon.rpc("framework_retry_state")
    assert daemon.rpc("vhost_get_controllers")[0]["state"] == "disk_missing"


def alter_data_pdus(wire, change, times):
    left = [times]

    def alter(data):
        if data[0] != C2H_DATA or not left[0]:
            return data
        left[0] -= 1
        return change(bytearray(data))

    wire.alter = alter


def test_damaged_data_is_read_again_and_never_delivered(address, daemon):
    def flip(pdu):
        pdu[100] ^= 1
        return pdu

    with Wire(address) as wire:
        attach(daemon, wire.address, ddgst=True)
        with attach_blk(serve_blk(daemon, REMOTE)) as disk:
            alter_data_pdus(wire, flip, 3)
            assert disk.read(0, 512) == bytes(512)
            alter_data_pdus(wire, flip, 4)
            with pytest.raises(DiskError):
                disk.read(0, 512)
        assert "data was damaged on the way" in daemon.log
        assert wire.closed == 0


def test_data_out_of_range_ends_only_the_association(address, daemon):
    def shift(pdu):
        struct.pack_into("<I", pdu, 12, 4096)
        return pdu

    with Wire(address) as wire:
        attach(daemon, wire.address)
        with attach_blk(serve_blk(daemon, REMOTE)) as disk:
            alter_data_pdus(wire, shift, 1)
            assert disk.read(0, 512) == bytes(512)
    assert "is out of range" in daemon.log


def lose_memory_amid(daemon, disk, wire, submit):
    """The target hears of the request only once the region that it uses has gone."""
    region = disk.front_end.plug(Region(8 * GIB, MIB))
    wire.freeze()
    submit(region)
    wait_until(lambda: wire.held, "the command")
    os.ftruncate(region.fd, 0)


def test_a_reader_that_loses_its_memory_ends_no_connection(address, daemon):
    def read(region):
        header = Buffer(disk.queues[0].memory.allocate(16), 16)
        disk.queues[0].memory.write(header.address, bytes(16))
        disk.queues[0].submit_buffers([header, Buffer(region.address, 256 * KIB + 1, DESC_WRITE)])

    with Wire(address) as wire:
        attach(daemon, wire.address)
        path = serve_blk(daemon, REMOTE)
        with attach_blk(path) as disk:
            lose_memory_amid(daemon, disk, wire, read)
            wire.mend()
            wait_until(lambda: "its file has shrunk" in daemon.log, "the loss to be noticed")
        with attach_blk(path) as disk:
            assert disk.read(0, 512) == bytes(512)
        assert wire.closed == 0


@pytest.mark.parametrize("kind", ["plain", "digest", "tls"])
def test_a_writer_that_loses_its_memory_writes_no_zeros_and_fails_no_other(target, daemon, kind):
    old, new, params = b"o" * 64 * KIB, b"n" * 64 * KIB, {"ddgst": kind == "digest"}
    address = serve_tcp(target, create_bdev(target, "uring"), allow_any_host=kind != "tls")
    if kind == "tls":
        key = write_key(target.dir / "key", os.urandom(32))
        for each in target, daemon:
            each.rpc("keyring_file_add_key", name="k", path=key)
        target.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST, psk="k")
        address, params = listen(target, secure_channel=True), {"hostnqn": HOST, "psk": "k"}
    with image_path(target).open("r+b") as image:
        image.write(32 * old)
    daemon.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=600_000)  # the wire is ours alone
    with Wire(address) as wire:
        attach(daemon, wire.address, **params)
        parts = daemon.rpc("bdev_split_create", base_bdev=REMOTE, split_count=2)
        with attach_blk(serve_blk(daemon, parts[1], "other")) as other:
            path = serve_blk(daemon, parts[0])
            for turn, expected in enumerate([old, new]):
                at = turn * MIB

                def write(region, at=at):
                    disk.submit_write(at, new, layout=Layout(data_address=region.address))

                other.write(at + len(new), new)
                with attach_blk(path) as disk:
                    lose_memory_amid(daemon, disk, wire, write)
                    bystander = other.submit_write(at, new)
                    wait_until(lambda: requests_in_flight(daemon, "other"), "the other write")
                    wire.mend()
                    other.result(bystander)
                    wait_until(lambda: not requests_in_flight(daemon), "the write to end")
                other.flush()
                assert other.read(at, 2 * len(new)) == 2 * new
                assert image_path(target).read_bytes()[at : at + len(new)] == expected
    assert daemon.log.count("a guest lost its memory amid a write") == 1


# Keys.


def dumpable_memory(pid):
    maps = Path(f"/proc/{pid}/smaps").read_text()
    pattern = r"^(\w+)-(\w+) rw.*?^Rss: +(\d+).*?^VmFlags:([^\n]*)"
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:  # noqa: PTH123
        for start, end, resident, flags in re.findall(pattern, maps, re.M | re.S):
            size = int(end, 16) - int(start, 16)
            if int(resident) and " dd" not in flags and size <= 64 * MIB:
                with suppress(OSError):  # a fiber's stack may have gone since
                    yield os.pread(memory.fileno(), size, int(start, 16))


@pytest.mark.parametrize("length", [32, 48])
def test_tls_admits_only_the_right_key_and_no_dump_has_it(target, start_daemon, length):
    daemon, secret = start_daemon(*STATE_FILE), os.urandom(length)
    serve_tcp(target, create_bdev(target), allow_any_host=False)
    serve_tcp(target, create_bdev(target, name="b"), nqn=OTHER, allow_any_host=False)
    secure = listen(target, secure_channel=True)
    target.rpc("nvmf_subsystem_add_listener", nqn=OTHER, listen_address=secure, secure_channel=True)
    for name, key, nqn in ("right", secret, NQN), ("other", os.urandom(length), OTHER):
        target.rpc("keyring_file_add_key", name=name, path=write_key(target.dir / name, key))
        target.rpc("nvmf_subsystem_add_host", nqn=nqn, host=HOST, psk=name)
        as_windows_saves_it = write_key(daemon.dir / name, key, "\ufeff{}\r\n")
        daemon.rpc("keyring_file_add_key", name=name, path=as_windows_saves_it)

    assert "give psk" in refusal(attach, daemon, secure, hostnqn=HOST).message
    for wrong in {"psk": "other"}, {"subnqn": OTHER}, {"hostnqn": f"{HOST}2"}:
        params = {"hostnqn": HOST, "psk": "right", **wrong}
        assert "TLS handshake failed" in refusal(attach, daemon, secure, **params).message
    attach(daemon, secure, hostnqn=HOST, psk="right", hdgst=True)
    socket_path = serve_blk(daemon, REMOTE)
    daemon.restart()
    with attach_blk(socket_path) as disk:
        Load(disk, max_request_bytes=200 * KIB).run(50)

    digits = (target.dir / "right").read_bytes().split(b":")[2]
    for each in daemon, target:
        memory = list(dumpable_memory(each.pid))
        assert any(HOST.encode() in part for part in memory)
        assert not any(secret[:16] in part or digits[:20] in part for part in memory)
    assert digits.decode() not in daemon.log + (daemon.dir / "state.json").read_text()

    daemon.rpc("keyring_file_remove_key", name="right")
    assert [(key["removed"], key["refcnt"]) for key in daemon.rpc("keyring_get_keys")] == [
        (True, 1),
        (False, 1),
    ]
    assert "no key 'right'" in refusal(daemon.rpc, "bdev_nvme_reset_controller", name=NAME).message


def test_bad_keys_are_explained_and_not_quoted(address, daemon):
    path = Path(write_key(daemon.dir / "key", bytes(32)))
    text = path.read_text().strip()
    other_path = {"traddr": "127.0.0.1", "trsvcid": address["trsvcid"], "hostaddr": "127.0.0.2"}
    for params in {"psk": text}, {"other_paths": [{**other_path, "psk": text}]}:
        assert "not the key itself" in refusal(attach, daemon, address, **params).message
    for params in {"name": text, "path": str(path)}, {"name": "k", "path": text}:
        assert text not in refusal(daemon.rpc, "keyring_file_add_key", **params).message
    assert text not in daemon.log
    for name, content, words in [
        ("plain", b"sesame", "interchange format"),
        ("wide", text.encode("utf-16"), "UTF-16"),
    ]:
        path.write_bytes(content)
        daemon.rpc("keyring_file_add_key", name=name, path=str(path))
        message = refusal(attach, daemon, address, psk=name).message
        assert words in message
        assert "sesame" not in message
    again = {"name": "plain", "path": str(path)}
    assert refusal(daemon.rpc, "keyring_file_add_key", **again).code == -errno.EEXIST
    path.chmod(0o644)
    assert refusal(daemon.rpc, "keyring_file_add_key", **again).code == -errno.EPERM


def test_a_key_that_is_missing_at_a_start_holds_its_controller_back(target, start_daemon):
    daemon, path = start_daemon(*STATE_FILE), Path(write_key(target.dir / "key", bytes(32)))
    serve_tcp(target, create_bdev(target), allow_any_host=False)
    for each in daemon, target:
        each.rpc("keyring_file_add_key", name="k", path=str(path))
    target.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST, psk="k")
    attach(daemon, listen(target, secure_channel=True), hostnqn=HOST, psk="k")
    away = path.rename(path.with_name("away"))
    daemon.restart()
    assert bdev_names(daemon) == []
    away.rename(path)
    daemon.rpc("framework_retry_state")
    wait_until(lambda: bdev_names(daemon) == [REMOTE], "the controller")


# Discovery.


def test_discovery_follows_the_log_and_keeps_its_names(target, address, start_daemon):
    daemon, service = start_daemon(*STATE_FILE), listen(target, DISCOVERY)
    daemon.rpc("bdev_nvme_start_discovery", name="d", wait_for_attach=True, **service)
    assert bdev_names(daemon) == ["d0n1"]
    (info,) = daemon.rpc("bdev_nvme_get_discovery_info")
    assert info == {"name": "d", "trid": {**service, "subnqn": DISCOVERY}, "referrals": []}
    again = refusal(daemon.rpc, "bdev_nvme_start_discovery", name="e", **service)
    assert again.code == -errno.EEXIST
    assert refusal(daemon.rpc, "bdev_nvme_detach_controller", name="d0").code == -errno.EBUSY

    second = listen(target)
    wait_until(lambda: io_paths(daemon, "connected", "d0n1") == [True] * 2, "the second path")
    target.rpc("nvmf_subsystem_remove_listener", nqn=NQN, listen_address=address)
    wait_until(lambda: io_paths(daemon, "transport", "d0n1") == [second], "the first path to go")
    serve_tcp(target, create_bdev(target, name="b"), nqn=OTHER)
    wait_until(lambda: bdev_names(daemon) == ["d0n1", "d1n1"], "the second subsystem")
    target.rpc("nvmf_delete_subsystem", nqn=NQN)
    wait_until(lambda: bdev_names(daemon) == ["d1n1"], "the first subsystem to go")

    daemon.restart()
    wait_until(lambda: bdev_names(daemon) == ["d1n1"], "the same name")
    daemon.rpc("bdev_nvme_stop_discovery", name="d")
    assert daemon.rpc("bdev_nvme_get_controllers") == []


def test_a_discovery_that_times_out_is_stopped(address, daemon):
    with Wire(address) as wire:
        wire.freeze()
        params = {"name": "d", "attach_timeout_ms": 50, **wire.address}
        assert refusal(daemon.rpc, "bdev_nvme_start_discovery", **params).code == -errno.ETIMEDOUT
    assert daemon.rpc("bdev_nvme_get_discovery_info") == []


@pytest.mark.slow
def test_the_manual(target, address, daemon):
    safe, key = f"{NQN}-safe", write_key(target.dir / "key", bytes(32))
    serve_tcp(target, create_bdev(target, name="b"), nqn=safe, allow_any_host=False)
    target.rpc("keyring_file_add_key", name="k", path=key)
    target.rpc("nvmf_subsystem_add_host", nqn=safe, host=HOST, psk="k")
    ports = {
        "4420": address,
        "4421": listen(target),
        "4422": listen(target, safe, secure_channel=True),
        "8009": listen(target, DISCOVERY),
    }
    places = {printed: ours["trsvcid"] for printed, ours in ports.items()}
    places |= {"192.0.2.1": "127.0.0.1", "/etc/penstock/key0": key}
    assert "Netn1" in Page("nvme_initiator.md", daemon, places).run_all()
    assert bdev_names(daemon) == ["Safen1"]
