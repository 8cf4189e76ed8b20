"""NVMe/TCP through take-overs: a target's hosts, and an initiator's guests, see no error."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.disk import DiskError
from harness.fabric import (
    FOR_EVER,
    NAME,
    REMOTE,
    Wire,
    attach,
    await_paths,
    io_paths,
    write_key,
)
from harness.host import CORES, mask
from harness.load import Load
from harness.memory import KIB
from harness.nvme_host import GET_FEATURES, NQN, READ, WRITE, add_namespace, controllers
from harness.nvme_tcp_host import (
    DATA_DIGEST,
    DISCOVERY,
    HEADER_DIGEST,
    HOST,
    R2T,
    TRANSFER,
    Connection,
    TcpHost,
    listen,
    serve_tcp,
)
from harness.serving import create_bdev, image_path, iostat, serve_blk
from harness.survival import TWO_REACTORS
from harness.take_over import STEPS, fail_at, take_over_through_relay
from harness.wait import wait_until

OLD, NEW = b"o" * 512, b"n" * 512


@pytest.fixture
def target(start_daemon):
    return start_daemon(*TWO_REACTORS)


@pytest.fixture
def address(target):
    return serve_tcp(target, create_bdev(target, "uring"))


@pytest.fixture
def wires(target, address):
    with ExitStack() as stack:
        yield [stack.enter_context(Wire(each)) for each in (address, listen(target))]


@pytest.fixture
def host(wires, start_daemon):
    daemon = start_daemon(*TWO_REACTORS)
    daemon.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=60_000)
    yield daemon
    daemon.stop()


def go_through_take_overs(daemon, load):
    for step in STEPS:
        load.wait_for_progress(20)
        fail_at(daemon, step)
    for _ in range(2):
        load.wait_for_progress(20)
        daemon.take_over()
    load.wait_for_progress(20)


# The target.


@pytest.mark.slow
def test_a_busy_host_keeps_its_connections(target, wires, host):
    attach(host, wires[0].address, hdgst=True, ddgst=True)
    with attach_blk(serve_blk(host, REMOTE), queue_count=2) as disk:
        with Load(disk, max_request_bytes=300 * KIB) as load:
            go_through_take_overs(target, load)
        disk.flush()
    assert image_path(target).read_bytes()[: load.size] == load.model
    assert wires[0].closed == 0


def wait_until_read(connection):
    """Until the target's socket has nothing unread."""
    ports = (connection.socket.getpeername()[1], connection.socket.getsockname()[1])

    def is_read():
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        ends = {tuple(int(end[-4:], 16) for end in row[1:3]): row[4] for row in rows}
        return all(ends.get(way, "").endswith("0:00000000") for way in (ports, ports[::-1]))

    wait_until(is_read, "the target to read")


@pytest.mark.slow
def test_pdus_pass_wherever_they_stand(target, address):
    data = os.urandom(8 * KIB)
    with TcpHost(address, digests=HEADER_DIGEST | DATA_DIGEST).start() as host:
        cuts = [3, 30, 200, -2]  # in the common header, the rest of it, the data and its digest
        rests, queues = [], [host.connect(2 + i) for i in range(len(cuts))]
        for block, (queue, cut) in enumerate(zip(queues, cuts, strict=True)):
            capsule = queue.capsule(WRITE, 100 + block, nsid=1, data=data[:512])
            queue.socket.sendall(capsule[:cut])
            rests.append(capsule[cut:])

        # The second of two writes has the higher tag, and half of its data.
        for block in 200, 300:
            host.io.submit(WRITE, block, 0, 15, nsid=1, size=len(data))
        asks = [host.io.receive() for _ in range(2)]
        assert [ask[0] for ask in asks] == [R2T] * 2
        first, second = (TRANSFER.unpack(ask[2])[:2] for ask in asks)
        host.io.socket.sendall(host.io.data_pdu(*first, 0, data))
        assert not host.io.wait().status
        halves = b"".join(host.io.data_pdu(*second, at, data[at:][:4096]) for at in (0, 4096))
        host.io.socket.sendall(halves[:6000])
        for queue in host.io, *queues:
            wait_until_read(queue)

        target.take_over()
        for queue, rest in zip([host.io, *queues], [halves[6000:], *rests], strict=True):
            queue.socket.sendall(rest)
            assert not queue.wait().status
        host.io.write(400, data)  # its R2T needs the window that the half-sent write had
        assert host.io.read(300, len(data)) == data
        assert host.io.read(100, 2048) == 4 * data[:512]


@pytest.mark.slow
def test_writes_that_wait_for_their_turn_pass(target, address):
    size, count = 128 * KIB, 60
    data = os.urandom(count * size)
    with TcpHost(address).start() as host:
        asks = host.io.crowd(data, size)
        target.take_over()
        host.io.answer_asks(asks)
        assert not any(host.io.wait().status for _ in range(count))
        assert image_path(target).read_bytes()[: len(data)] == data
        assert len(host.io.crowd(data, size)) >= 6


def test_unsent_answers_events_and_keep_alives_pass(target, address):
    data = os.urandom(128 * KIB)
    with (
        TcpHost(address, keep_alive_ms=600_000).start() as host,
        TcpHost(address, DISCOVERY).start() as asker,
        Connection(address) as stranger,
    ):
        host.ask_for_event()
        host.io.write(0, data)
        cids = {host.io.submit(READ, 0, 0, 255, nsid=1, size=len(data)) for _ in range(60)}
        wait_until(lambda: iostat(target)["num_read_ops"], "the first reads")
        generation, before = asker.log(0x70, 16), controllers(target)[0]["cntlid"]
        target.take_over()

        answers = [host.io.wait() for _ in cids]
        assert {answer.cid for answer in answers} == cids
        assert all(answer.data == data for answer in answers)
        assert controllers(target)[0]["cntlid"] == before
        assert asker.log(0x70, 16) == generation
        assert host.admin.check(GET_FEATURES, 0x0F).result == 600_000
        add_namespace(target, create_bdev(target, name="second"))
        assert host.admin.wait().result == 0x040002
        host.connect(2).write(0, NEW, nsid=2)
        stranger.wait_for_end()
    wait_until(lambda: not controllers(target), "the controller to end with its connections")


def test_a_host_that_leaves_between_two_steps_leaves_nothing(target, address):
    with TcpHost(address).start() as host:

        def leave(message, _):
            if message.word == "connections":
                host.close()

        wait_until(lambda: take_over_through_relay(target, leave) is None, "a take-over")
    wait_until(lambda: not controllers(target), "the controller to end")


def attach_with_tls(target, host):
    """The key's file has gone by the end, so only the daemons have it."""
    path = write_key(target.dir / "key", os.urandom(32))
    for each in target, host:
        each.rpc("keyring_file_add_key", name="k", path=path)
    Path(path).unlink()
    target.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST, psk="k")
    attach(host, listen(target, secure_channel=True), hostnqn=HOST, psk="k", **FOR_EVER)


@pytest.mark.slow
def test_tls_connections_are_made_again_with_no_error(target, host):
    attach_with_tls(target, host)
    with attach_blk(serve_blk(host, REMOTE)) as disk:
        disk.write(0, OLD)
        for daemon in target, host:
            daemon.take_over()
            assert disk.read(0, 512) == OLD
        disk.flush()
    assert "reading back shows that none was lost" in host.log


# The initiator.


@pytest.mark.slow
def test_a_guest_on_two_paths_notices_nothing(target, wires, host):
    for wire in wires:
        attach(host, wire.address, **FOR_EVER)
    host.rpc("bdev_nvme_set_multipath_policy", name=REMOTE, policy="active_active")
    before = host.rpc("framework_get_config", name="bdev")
    with attach_blk(serve_blk(host, REMOTE), queue_count=2) as disk:
        with Load(disk, max_request_bytes=300 * KIB) as load:
            go_through_take_overs(host, load)
        disk.flush()
    assert image_path(target).read_bytes()[: load.size] == load.model
    assert io_paths(host, "current") == [True, True]
    assert host.rpc("framework_get_config", name="bdev") == before
    assert "may still have writes from before" not in host.log
    assert "may have lost" not in host.log


def test_a_successor_answers_for_its_predecessor_s_unflushed_writes(target, wires, host):
    attach(host, wires[0].address, **FOR_EVER)
    with attach_blk(serve_blk(host, REMOTE, cpumask=mask(CORES[:1]))) as disk:
        disk.write(0, OLD)
        host.take_over("-m", mask(CORES[:1]))
        counters = host.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"][0]["counters"]
        assert counters["commands"] >= 1
        wires[0].cut()
        await_paths(host, "connected", [False])
        with image_path(target).open("r+b") as image:
            image.write(NEW)
        wires[0].mend()
        host.rpc("bdev_nvme_reset_controller", name=NAME)
        with pytest.raises(DiskError):
            disk.flush()


@pytest.mark.slow
def test_a_write_in_doubt_stays_so(target, wires, host):
    host.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=2000)
    for wire in wires:
        attach(host, wire.address)
    with attach_blk(serve_blk(host, REMOTE)) as disk:
        wires[0].freeze()
        stranded = disk.submit_write(0, OLD)
        wait_until(lambda: OLD in wires[0].held, "the write to be on the wire")
        cut_at = time.monotonic()
        wires[0].cut()
        disk.result(stranded)
        host.take_over()
        later = disk.submit_write(0, NEW)
        disk.write(512, NEW)
        wires[0].mend()
        disk.result(later)
        assert time.monotonic() - cut_at >= 4
    assert image_path(target).read_bytes()[:1024] == 2 * NEW


def test_discovered_disks_pass_while_their_discovery_controller_is_away(target, wires, host):
    with Wire(listen(target, DISCOVERY)) as service:
        host.rpc("bdev_nvme_start_discovery", name="d", wait_for_attach=True, **service.address)
        host.rpc("bdev_nvme_set_multipath_policy", name="d0n1", policy="active_active")
        cntlid = io_paths(host, "cntlid", "d0n1")[1]
        host.rpc("bdev_nvme_set_preferred_path", name="d0n1", cntlid=cntlid)
        order = io_paths(host, "transport", "d0n1")
        half = host.rpc("bdev_split_create", base_bdev="d0n1", split_count=2)[0]
        with attach_blk(serve_blk(host, half)) as disk:
            disk.write(0, OLD)
            service.cut()
            host.take_over()
            assert disk.read(0, 512) == OLD
            disk.flush()
        assert io_paths(host, "transport", "d0n1") == order
        assert io_paths(host, "current", "d0n1") == [True, True]


def test_a_disk_with_no_path_is_named_and_stays(wires, host):
    attach(host, wires[0].address, **FOR_EVER)
    wires[0].cut()
    await_paths(host, "connected", [False])
    assert take_over_through_relay(host, lambda *_: None) == 1
    assert f"bdev {REMOTE} has no path" in host.log
    wires[0].mend()
    host.rpc("bdev_nvme_reset_controller", name=NAME)
    host.take_over()
