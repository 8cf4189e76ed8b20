"""The NBD protocol's corners, and clients that are broken or slow."""

import errno
import os
import socket
import struct
from contextlib import ExitStack, suppress

import pytest

from harness.blk import attach_blk
from harness.host import lingering_socket, own_memory_bytes, times_scheduled
from harness.load import Load
from harness.lvol import create_store, create_volume, snapshot
from harness.memory import KIB, MIB
from harness.nbd import (
    ALLOCATION,
    CHANGED,
    FUA,
    NO_HOLE,
    Client,
    Command,
    NbdError,
    Option,
    Reply,
    counted,
    export,
    export_info,
    request_bytes,
)
from harness.serving import BDEV, DISK_BYTES, create_bdev, iostat, serve_blk
from harness.wait import wait_until


@pytest.fixture
def served(daemon):
    export(daemon, create_bdev(daemon, block_bytes=4096), writable=True)
    return daemon


def refusal(call, *arguments, **options):
    with pytest.raises(NbdError) as caught:
        call(*arguments, **options)
    return caught.value.code


def wait_for_connections(daemon, count):
    wait_until(lambda: export_info(daemon)["connections"] == count, f"{count} connections")


def flood(client, length=MIB):
    """Asks for data and reads none, until the server takes no more."""
    client.socket.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            client.socket.send(request_bytes(Command.READ, 0, length) * 64)
    client.socket.settimeout(60)
    client.socket.recv(1, socket.MSG_PEEK)


def test_a_refused_option_leaves_the_handshake_usable(served):
    with Client(served) as client:
        for option, data, code in [
            (Option.STARTTLS, b"", Reply.UNSUP),
            (999, bytes(5000), Reply.UNSUP),
            (Option.LIST, b"x", Reply.INVALID),
            (Option.STRUCTURED_REPLY, b"x", Reply.INVALID),
            (Option.GO, b"", Reply.INVALID),
            (Option.GO, b"\xff" * 6, Reply.INVALID),
            (Option.GO, counted("e") + b"\0\1", Reply.INVALID),
            (Option.GO, counted("") + bytes(2), Reply.UNKNOWN),
            (Option.INFO, counted("e\0") + bytes(2), Reply.UNKNOWN),
            (Option.SET_META_CONTEXT, counted("e") + bytes(4), Reply.INVALID),
            (Option.LIST_META_CONTEXT, counted("e") + b"\xff" * 4, Reply.INVALID),
            (Option.LIST_META_CONTEXT, counted("f") + bytes(4), Reply.UNKNOWN),
        ]:
            assert refusal(client.option, option, data) == code, (option, data)
        assert client.go().read(0, 1) == b"\0"


def test_contexts_are_listed_by_wildcard_and_chosen_by_name(daemon):
    create_store(daemon)
    create_volume(daemon, "v", 1)
    export(daemon, snapshot(daemon, "v", "s"), changed_since="lvs/s")
    export(daemon, "lvs/s", "plain")
    with Client(daemon) as client:
        client.option(Option.STRUCTURED_REPLY)
        for queries, listed, chosen in [
            ([], [ALLOCATION, CHANGED], []),
            (["base:", "x-y:z", ""], [ALLOCATION], []),
            (["qemu:"], [CHANGED], []),
            (["qemu:dirty-bitmap:", "base:alloc"], [CHANGED], []),
            ([CHANGED, CHANGED], [CHANGED], [CHANGED]),
        ]:
            assert client.contexts(Option.LIST_META_CONTEXT, "e", *queries) == listed
            assert client.contexts(Option.SET_META_CONTEXT, "e", *queries) == chosen
        assert client.contexts(Option.LIST_META_CONTEXT, "plain") == [ALLOCATION]
        assert refusal(client.go("plain").status, 0, 512) == errno.EINVAL


@pytest.mark.parametrize("structured", [True, False], ids=["structured", "simple"])
def test_a_refused_request_changes_nothing_and_the_next_is_served(served, structured):
    export(served, BDEV, "ro")
    with (
        Client(served).go(structured=structured) as writer,
        Client(served).go("ro", structured=structured) as reader,
    ):
        writer.write(0, b"a" * 8 * KIB, FUA)
        for client, arguments, code in [
            (writer, (Command.READ, DISK_BYTES, 1), errno.EINVAL),
            (writer, (Command.READ, 2**64 - 1, 2), errno.EINVAL),
            (writer, (Command.READ, 0, 2**32 - 1), errno.EINVAL),
            (writer, (Command.WRITE, DISK_BYTES - 1, 2, b"bb"), errno.ENOSPC),
            (writer, (Command.WRITE, 0, 2, b"bb", NO_HOLE), errno.EINVAL),
            (writer, (Command.WRITE_ZEROES, 0, DISK_BYTES + 1), errno.ENOSPC),
            (writer, (Command.TRIM, 0, DISK_BYTES + 1), errno.EINVAL),
            (writer, (Command.BLOCK_STATUS, 0, 512), errno.EINVAL),
            (writer, (Command.CACHE, 0, 512), errno.EINVAL),
            (writer, (999, 0, 512), errno.EINVAL),
            (reader, (Command.WRITE, 0, 2, b"bb"), errno.EPERM),
            (reader, (Command.TRIM, 0, 4096), errno.EPERM),
            (reader, (Command.WRITE_ZEROES, 0, 4096), errno.EPERM),
        ]:
            assert refusal(client.call, *arguments) == code, arguments
        for kind in (Command.READ, Command.WRITE, Command.TRIM, Command.WRITE_ZEROES):
            assert writer.call(kind, 7, 0) == [b""]
        writer.call(Command.TRIM, 1, 8 * KIB - 2)  # which covers no whole block
        assert reader.read(0, 8 * KIB) == b"a" * 8 * KIB


@pytest.mark.slow
def test_the_largest_requests_are_served_at_any_offset(daemon):
    export(daemon, create_bdev(daemon, "uring", size=300 * MIB, block_bytes=4096), writable=True)
    data = os.urandom(32 * MIB)
    with Client(daemon).go() as client:
        client.write(4095, data)
        assert client.read(4095, len(data)) == data
        assert refusal(client.read, 0, len(data) + 1) == errno.EINVAL
        client.write(200 * MIB - 4, b"abcdefgh")
        client.call(Command.WRITE_ZEROES, 4096, 200 * MIB - 4095)
        assert client.read(4095, MIB) == data[:1] + bytes(MIB - 1)
        assert client.read(200 * MIB - 4, 8) == b"\0\0\0\0\0fgh"


def test_the_disks_errors_reach_the_client(daemon):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon))
    export(daemon, f"EE_{BDEV}", writable=True)
    with Client(daemon).go() as client:
        for io_type, call in [
            ("read", lambda: client.read(0, 512)),
            ("read", lambda: client.write(1, b"x")),
            ("write", lambda: client.write(0, b"x" * 512)),
        ]:
            fault = {"io_type": io_type, "error_type": "failure", "num": 1}
            daemon.rpc("bdev_error_inject_error", name=f"EE_{BDEV}", **fault)
            assert refusal(call) == errno.EIO
        assert client.read(0, 512) == bytes(512)


def test_a_full_store_says_so(daemon):
    create_store(daemon)
    export(daemon, create_volume(daemon, "v", 64), writable=True)
    with Client(daemon).go() as client:
        assert refusal(client.write, 0, b"x" * 32 * MIB) == errno.ENOSPC


def test_flush_and_fua_reach_the_disk_from_a_writer_alone(daemon):
    export(daemon, create_bdev(daemon, "uring"), writable=True)
    export(daemon, BDEV, "ro")
    with Client(daemon).go() as writer, Client(daemon).go("ro") as reader:
        before = iostat(daemon)
        writer.write(0, bytes(512))
        writer.write(0, bytes(512), FUA)
        writer.write(1, b"x", FUA)
        writer.flush()
        reader.flush()
        after = iostat(daemon)
    assert [after[key] - before[key] for key in ("num_flush_ops", "num_fua_ops")] == [1, 2]


@pytest.mark.parametrize("farewell", ["disconnect", "shutdown"])
def test_requests_before_a_farewell_are_answered(served, farewell):
    with Client(served).go() as client:
        cookies = [client.submit(Command.READ, 0, MIB) for _ in range(8)]
        cookies.append(client.submit(Command.WRITE, 0, 1, b"x"))
        if farewell == "disconnect":
            client.submit(Command.DISC)
        else:
            client.socket.shutdown(socket.SHUT_WR)
        assert sorted(client.reply()[0] for _ in cookies) == cookies
        assert client.socket.recv(1) == b""


def test_requests_can_come_a_byte_at_a_time(served):
    with Client(served).go() as client, Client(served).go() as other:
        for byte in request_bytes(Command.WRITE, 4094, 5) + b"hello":
            assert other.read(4094, 5) == bytes(5)
            client.socket.send(bytes([byte]))
        assert client.receive(16) == struct.pack(">IIQ", 0x67446698, 0, 0)
        assert other.read(4094, 5) == b"hello"


def test_a_client_that_breaks_the_protocol_loses_only_its_connection(served):
    with Client(served).go() as bystander:
        with Client(served, flags=4) as client:
            assert client.is_dropped()
        for message in (
            bytes(16),
            b"IHAVEOPT" + struct.pack(">II", Option.GO, 2**32 - 1),
            b"IHAVEOPT" + struct.pack(">II", Option.EXPORT_NAME, 1) + b"f",
        ):
            with Client(served) as client:
                client.socket.sendall(message)
                assert client.is_dropped()
        for message in (bytes(28), request_bytes(Command.WRITE, 0, 32 * MIB + 1)):
            with Client(served).go() as client:
                client.socket.sendall(message)
                assert client.is_dropped()
        with Client(served).go() as client:
            client.socket.sendall(request_bytes(Command.WRITE, 0, 8192) + b"x" * 8191)
        wait_for_connections(served, 1)
        assert bystander.read(0, 8192) == bytes(8192)
    assert "nbd:e: dropped a client: it sent something that is no request" in served.log


@pytest.mark.slow
def test_a_descriptor_that_is_slow_to_close_holds_nothing_up(served):
    with Client(served).go() as other, Client(served).go() as client, lingering_socket() as slow:
        with served.frozen():
            socket.send_fds(client.socket, [request_bytes(Command.READ, 0, 1)], [slow.fileno()])
            slow.close()
        assert client.is_dropped()
        assert other.read(0, 1) == b"\0"
        served.rpc("nbd_delete_export", name="e")
        served.stop()


def test_connections_are_bounded_and_silent_ones_keep_nobody_out(served):
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(served).go()) for _ in range(32)]
        silent = [stack.enter_context(Client(served)) for _ in range(128)]
        late = stack.enter_context(Client(served))
        assert silent[0].is_dropped()
        assert refusal(late.go) == Reply.POLICY
        clients[0].socket.close()
        wait_for_connections(served, 31)
        assert late.go().read(0, 1) == clients[1].read(0, 1) == b"\0"


@pytest.mark.slow
def test_a_handshake_has_a_deadline_and_an_idle_connection_costs_nothing(served):
    with Client(served).go() as idle:
        rest_bytes = own_memory_bytes(served)
        idle.read(0, DISK_BYTES)
        with Client(served) as slow:
            before = times_scheduled(served)
            slow.socket.send(b"IHAVE")
            assert slow.is_dropped()
            assert times_scheduled(served) - before < 100
        assert "its handshake took more than 10 s" in served.log
        wait_until(lambda: own_memory_bytes(served) < rest_bytes + DISK_BYTES // 2, "a trim")
        assert idle.read(0, 1) == b"\0"


def stuck_clients(daemon, stack, name):
    """One reads no replies, one stops within a write, and one within the handshake."""
    deaf, halting = (stack.enter_context(Client(daemon).go(name)) for _ in range(2))
    flood(deaf)
    halting.socket.sendall(request_bytes(Command.WRITE, 0, MIB) + bytes(1000))
    return deaf, halting, stack.enter_context(Client(daemon))


@pytest.mark.slow
def test_stuck_clients_hold_up_no_guest_snapshot_deletion_or_stop(daemon):
    create_store(daemon)
    export(daemon, create_volume(daemon, "v", 4))
    export(daemon, create_volume(daemon, "w", 4), "w", writable=True)
    export(daemon, create_volume(daemon, "x", 4), "x", writable=True)
    with ExitStack() as stack:
        before = own_memory_bytes(daemon)
        clients = {name: stuck_clients(daemon, stack, name) for name in "ewx"}
        assert own_memory_bytes(daemon) - before < 16 * MIB
        with attach_blk(serve_blk(daemon, "lvs/v")) as disk, Load(disk) as load:
            for volume in "vw":
                snapshot(daemon, volume, f"{volume}1")
                daemon.rpc("bdev_lvol_resize", name=f"lvs/{volume}", size_in_mib=5)
                load.wait_for_progress()
        daemon.rpc("bdev_lvol_delete", name="lvs/w")
        daemon.rpc("nbd_delete_export", name="e")
        assert all(client.is_dropped() for name in "ew" for client in clients[name][:2])
        daemon.stop()
        assert "still stopping" not in daemon.log


def test_a_slow_reader_gets_every_reply_in_the_end(served):
    data = os.urandom(MIB)
    with Client(served).go() as client:
        client.write(0, data)
        asked = set(range(300))
        client.socket.sendall(b"".join(request_bytes(Command.READ, n, 9000, 0, n) for n in asked))
        while asked:
            cookie, [payload] = client.reply()
            asked.remove(cookie)
            assert payload == data[cookie : cookie + 9000]
