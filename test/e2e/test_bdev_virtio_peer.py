"""The virtio initiator against a back end that the test works by hand, to break the rules."""

import os
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness.back_ends import Puppet
from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.host import lingering_socket
from harness.layout import Layout
from harness.memory import GIB, MIB, Region
from harness.serving import serve_blk
from harness.vhost_user import Message
from harness.wait import TIMEOUT_S, wait_until


def config(sectors=2048, block_bytes=512):
    return struct.pack("<Q12xI", sectors, block_bytes)


class Stage:
    """A socket that the daemon is attaching to."""

    def __init__(self, daemon, cleanup):
        self.daemon = daemon
        self.cleanup = cleanup
        self.pool = cleanup.enter_context(ThreadPoolExecutor(1))
        self.listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self.listener.settimeout(TIMEOUT_S)
        self.listener.bind(str(daemon.dir / "puppet"))
        self.listener.listen()

    def begin_attaching(self, **params):
        where = {"trtype": "user", "traddr": self.listener.getsockname(), "dev_type": "blk"}
        method = "bdev_virtio_attach_controller"
        return self.pool.submit(self.daemon.rpc, method, name="V", **where, **params)

    def accept(self, configuration=None, answers=None):
        puppet = Puppet(self.listener, configuration or config(), answers)
        self.cleanup.callback(puppet.close)
        return puppet

    def attach(self, **params):
        attaching = self.begin_attaching(**params)
        puppet = self.accept()
        # It is asked for its serial number, and read by modules that look for their metadata.
        while wait_until(lambda: attaching.done() or puppet.has_request()) and not attaching.done():
            puppet.complete(puppet.take())
        assert attaching.result() == ["V"]
        return puppet, self.cleanup.enter_context(attach_blk(serve_blk(self.daemon, "V")))


@pytest.fixture
def stage(daemon):
    with ExitStack() as cleanup:
        yield Stage(daemon, cleanup)


def test_it_is_shown_only_a_sealed_region_of_its_own(stage):
    puppet, _ = stage.attach()
    assert puppet.region_count == 1
    assert "penstock-virtio" in os.readlink(f"/proc/self/fd/{puppet.memory_fd}")
    with pytest.raises(PermissionError):
        os.ftruncate(puppet.memory_fd, 0)


def test_writes_wait_until_the_old_back_end_has_let_go(stage):
    old, disk = stage.attach(reconnect_timeout_sec=0)
    request = disk.submit_write(0, b"1" * 512)
    old.take_request()
    old.hang_up()
    assert disk.status(request)
    wait_until(lambda: "may still be writing" in stage.daemon.log, "the refusal to reconnect")
    assert not select.select([stage.listener], [], [], 0)[0]
    old.close()
    new = stage.accept()
    new.complete(new.take())
    wait_until(lambda: "reconnected" in stage.daemon.log)


def test_only_unfinished_requests_are_sent_again_and_in_order(stage):
    old, disk = stage.attach()
    requests = [disk.submit_write(512 * i, bytes([i]) * 512) for i in range(4)]
    chains = [old.take_request() for _ in requests]
    old.memory[chains[0].buffers[1]] = b"?" * 512
    old.complete(chains[1])
    old.close()
    requests.append(disk.submit_write(0, b"\4" * 512))
    new = stage.accept()
    for expected in (0, 2, 3, 4):
        chain = new.take_request()
        assert new.memory[chain.buffers[1]] == bytes([expected]) * 512
        new.complete(chain)
    assert [disk.status(request) for request in requests] == [0] * 5


@pytest.mark.parametrize(
    "heads",
    [
        lambda head: [head + 1],
        lambda head: [head + 3],
        lambda head: [0],
        lambda head: [0xFFFFFFFF],
        lambda head: [head, head],
    ],
    ids=["inside_a_chain", "not_in_flight", "no_command", "out_of_range", "twice"],
)
def test_a_false_completion_costs_only_the_connection(stage, heads):
    old, disk = stage.attach()
    request = disk.submit_read(0, 512)
    old.give_back(*heads(old.take_request().head))
    new = stage.accept()
    chain = new.take_request()
    new.memory[chain.buffers[1]] = b"r" * 512
    new.complete(chain)
    assert disk.result(request) == b"r" * 512
    assert "completed a request that it did not have" in stage.daemon.log


def test_a_status_that_is_never_written_is_an_error(stage):
    puppet, disk = stage.attach()
    request = disk.submit_write(0, bytes(512))
    puppet.complete(puppet.take_request())
    disk.result(request)
    request = disk.submit_write(0, bytes(512))
    puppet.give_back(puppet.take_request().head)
    assert disk.status(request)


def test_a_full_kick_descriptor_does_not_block_the_reactor(stage):
    puppet, disk = stage.attach()
    os.eventfd_read(puppet.kick_fd)
    os.eventfd_write(puppet.kick_fd, (1 << 64) - 2)
    os.set_blocking(puppet.kick_fd, True)
    request = disk.submit_write(0, bytes(512))
    puppet.complete(puppet.take_request())
    disk.result(request)


def test_a_write_whose_memory_is_lost_while_it_waits_is_not_sent(stage):
    old, disk = stage.attach()
    region = disk.front_end.plug(Region(8 * GIB, MIB))
    write = disk.submit_write(0, b"w" * 512, layout=Layout(data_address=region.address))
    old.take_request()
    os.ftruncate(region.fd, 0)
    old.close()
    new = stage.accept()
    # Waiting requests go out between the question that knows the disk again and that of the scan.
    for _ in range(2):
        chain = new.take()
        new.complete(chain)
        assert chain.kind == Puppet.GET_ID
    assert disk.status(write)


@pytest.mark.parametrize("way", ["front", "back"])
def test_a_descriptor_that_is_slow_to_close_keeps_no_call_waiting(stage, way):
    puppet, _ = stage.attach()
    with socket.socket(fileno=os.dup(puppet.backend_fd)) as back, lingering_socket() as slow:
        with stage.daemon.frozen():
            channel = back if way == "back" else puppet.channel.socket
            socket.send_fds(channel, [bytes(12)], [slow.fileno()])
            slow.close()
            puppet.hang_up()
        wait_until(lambda: "lost" in stage.daemon.log, "the link to be lost")
        for _ in range(20):
            assert stage.daemon.rpc("bdev_get_bdevs")


def test_a_back_end_that_never_calls_is_served(stage):
    puppet, disk = stage.attach()
    os.close(puppet.call_fd)
    puppet.call_fd = os.eventfd(0)
    for _ in range(3):
        request = disk.submit_write(0, bytes(512))
        puppet.complete(puppet.take_request())
        disk.result(request)


def reply(message, payload, flags=5, size=None):
    return struct.pack("<III", message, flags, len(payload) if size is None else size) + payload


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (reply(Message.GET_QUEUE_NUM, bytes(8)), "not valid vhost-user"),
        (reply(Message.GET_FEATURES, bytes(8), flags=1), "not valid vhost-user"),
        (reply(Message.GET_FEATURES, bytes(8), size=1 << 30), "not valid vhost-user"),
        (reply(Message.GET_FEATURES, bytes(8)), "legacy device"),
    ],
    ids=["another_message", "no_reply_flag", "huge", "no_features"],
)
def test_a_bad_answer_is_refused(stage, answer, words):
    attaching = stage.begin_attaching()
    stage.accept(answers={Message.GET_FEATURES: answer})
    with pytest.raises(RpcError, match=words):
        attaching.result()


def test_an_impossible_capacity_is_refused(stage):
    attaching = stage.begin_attaching()
    stage.accept(config(sectors=1 << 63))
    with pytest.raises(RpcError, match="claims to have"):
        attaching.result()


@pytest.mark.parametrize("block_bytes", [0, 520, 1 << 20])
def test_an_impossible_block_size_is_refused(stage, block_bytes):
    attaching = stage.begin_attaching()
    puppet = stage.accept(config(block_bytes=block_bytes))
    puppet.complete(puppet.take())
    with pytest.raises(RpcError, match=f"block size, {block_bytes},"):
        attaching.result()


def test_detaching_ends_a_handshake_that_hangs(stage):
    puppet, _ = stage.attach()
    puppet.close()
    stage.accept(answers={Message.GET_FEATURES: b""})
    stage.daemon.rpc("bdev_virtio_detach_controller", name="V")
    assert stage.daemon.rpc("bdev_get_bdevs") == []
