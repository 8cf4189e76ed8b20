"""The NVMe/TCP target on the wire: data, digests, bad PDUs, and limits on strangers."""

import random
import struct
import time
from contextlib import ExitStack

import pytest

from harness.host import CORES, cpu_seconds, mask, own_memory_bytes, times_scheduled
from harness.memory import KIB
from harness.nvme_host import (
    DATASET,
    ENABLED,
    FLUSH,
    GET_FEATURES,
    GET_LOG,
    IDENTIFY,
    READ,
    READY,
    SHUT_DOWN,
    WRITE,
    WRITE_ZEROES,
    Host,
    add_listener,
    controllers,
)
from harness.nvme_tcp_host import (
    C2H_DATA,
    C2H_TERMINATE,
    CAPSULE,
    DISCOVERY,
    H2C_TERMINATE,
    HEADER,
    INVALID_PARAMETERS,
    KEEP_ALIVE,
    LAST,
    R2T,
    RESPONSE,
    TRANSFER,
    Connection,
    RefusedError,
    TcpHost,
    digest,
    listen,
    serve_tcp,
)
from harness.serving import create_bdev, iostat
from harness.wait import wait_until

BAD_FIELD, BAD_SEQUENCE, BAD_DIGEST, OUT_OF_RANGE, TOO_MUCH, UNSUPPORTED = range(1, 7)


@pytest.fixture
def address(daemon):
    return serve_tcp(daemon, create_bdev(daemon))


def changed(pdu, offset, form, value):
    return pdu[:offset] + struct.pack(form, value) + pdu[offset + struct.calcsize(form) :]


def test_the_digest_is_crc32c():
    assert digest(bytes(32)) == bytes.fromhex("aa36918a")  # RFC 3720, B.4


@pytest.mark.parametrize(
    "terms", [{}, {"digests": 1, "alignment": 128}, {"digests": 2}, {"digests": 3, "by_r2t": True}]
)
def test_data_comes_back(daemon, address, terms):
    chance = random.Random(1)
    with TcpHost(address, **terms).start() as host:
        for size in (512, 4 * KIB, 4 * KIB + 512, 128 * KIB):
            host.io.write(3, data := chance.randbytes(size))
            assert host.io.read(3, size) == data
        host.io.check(WRITE_ZEROES, 4, 0, 0, nsid=1)
        assert host.io.read(3, 1536) == data[:512] + bytes(512) + data[1024:1536]
        ranges = struct.pack("<IIQIIQ", 0, 8, 0, 0, 16, 64).ljust(4096, b"\xff")
        host.io.check(DATASET, 1, 4, nsid=1, data=ranges)
        host.io.check(FLUSH, nsid=1)
        assert iostat(daemon)["bytes_unmapped"] == 24 * 512


def test_one_subsystem_serves_both_transports_and_both_families(daemon, address):
    daemon.rpc("nvmf_create_transport", trtype="VFIOUSER")
    with (
        Host(add_listener(daemon, "guest")).start() as guest,
        TcpHost(listen(daemon, traddr="::1")).start() as remote,
    ):
        guest.write(0, b"g" * 512)
        assert remote.io.read(0, 512) == b"g" * 512
        assert remote.identify(0, 1) == guest.identify(0, 1)
        assert [each["cntlid"] for each in controllers(daemon)] == [1, 2]


def test_the_transports_limits_are_offered_and_held(daemon):
    limits = {"max_queue_depth": 8, "max_io_size": 20000, "in_capsule_data_size": 1024}
    daemon.rpc(
        "nvmf_create_transport",
        trtype="tcp",
        max_io_qpairs_per_ctrlr=2,
        c2h_success=False,
        **limits,
    )
    with TcpHost(serve_tcp(daemon, create_bdev(daemon))) as host:
        assert host.admin.run(IDENTIFY, 1, size=4096).status == 0x0C
        host.configure(ENABLED, READY)
        page = host.identify(1)
        assert (page[77], *struct.unpack_from("<I", page, 1792)) == (2, (64 + 1024) // 16)
        assert host.admin.check(GET_FEATURES, 7).result == 0x10001
        for number, size in ((1, 9), (3, 8)):
            with pytest.raises(RefusedError) as refusal:
                host.connect(number, size)
            assert refusal.value.answer.status == INVALID_PARAMETERS
        io = host.connect(2, 8)
        assert io.run(READ, 0, 0, 32, nsid=1, size=33 * 512).status == 0x02
        io.submit(READ, 0, 0, 31, nsid=1, size=32 * 512)
        assert [io.receive()[:2] for _ in range(2)] == [(C2H_DATA, LAST), (RESPONSE, 0)]


def test_a_bad_command_gets_its_status_and_changes_nothing(daemon, address):
    with TcpHost(address, digests=2).start() as host:
        io, block = host.io, b"b" * 512
        write = io.capsule(WRITE, nsid=1, data=block)
        for pdu, status in [
            (io.capsule(WRITE, 0, 0, 1, nsid=1, data=block), 0x0F),
            (io.capsule(WRITE, nsid=1), 0x0F),
            (io.capsule(READ, nsid=1, size=1024), 0x0F),
            (io.capsule(READ, nsid=1, data=block), 0x11),
            (io.capsule(WRITE, nsid=2, data=block), 0x0B),
            (io.capsule(WRITE, 1 << 20, nsid=1, data=block), 0x80),
            (io.capsule(DATASET, 255, 4, nsid=1, data=bytes(16)), 0x0F),
            (io.capsule(0x7F, nsid=4), 0x01),
            (changed(write, 32, "<Q", 8), 0x0F),
            (changed(write, 32, "<Q", 2**64 - 8), 0x16),
            (changed(write, 100, "B", 0), 0x22),
        ]:
            io.socket.sendall(pdu)
            answer = io.wait()
            assert (answer.status, answer.may_retry, answer.data) == (status, status == 0x22, b"")
        assert io.read(0, 512) == bytes(512)
        assert host.admin.run(IDENTIFY, 1, size=8192).status == 0x0F
    assert not iostat(daemon)["num_write_ops"]


def test_a_malformed_pdu_ends_only_its_own_connection(daemon, address):
    def asked(io):
        io.submit(WRITE, 0, 0, 15, nsid=1, size=8192)
        kind, _, fields, _ = io.receive()
        assert kind == R2T
        return TRANSFER.unpack(fields)[:2]

    def flush(io):
        return io.capsule(FLUSH, nsid=1)

    with TcpHost(address, digests=1).start() as host:
        for make, status in [
            (lambda io: changed(flush(io), 0, "B", RESPONSE), BAD_FIELD),
            (lambda io: changed(flush(io), 1, "B", 0), BAD_FIELD),
            (lambda io: changed(flush(io), 2, "B", 24), BAD_FIELD),
            (lambda io: changed(flush(io), 4, "<I", 8), BAD_FIELD),
            (lambda io: changed(flush(io), 20, "B", 1), BAD_DIGEST),
            (lambda io: HEADER.pack(CAPSULE, 1, 72, 76, 2**32 - 1), TOO_MUCH),
            (lambda io: HEADER.pack(0, 0, 128, 0, 128), BAD_SEQUENCE),
            (lambda io: HEADER.pack(H2C_TERMINATE, 0, 24, 0, 24) + bytes(16), None),
            (lambda io: io.data_pdu(0, 0, 0, bytes(512)), BAD_FIELD),
            (lambda io: io.data_pdu(asked(io)[0] + 1, 0, 0, bytes(512)), BAD_FIELD),
            (lambda io: io.data_pdu(*asked(io), 512, bytes(512)), OUT_OF_RANGE),
            (lambda io: io.data_pdu(*asked(io), 0, bytes(8704)), OUT_OF_RANGE),
            (lambda io: io.capsule(WRITE, 0, 0, 15, nsid=1, size=8192) * 65, BAD_SEQUENCE),
        ]:
            io = host.connect(2)
            io.socket.sendall(make(io))
            assert io.wait_for_end() == status
            assert host.io.read(0, 512) == bytes(512)
    for first, status in [
        (b"GET / HTTP/1.0\r\n\r\n", BAD_SEQUENCE),
        (HEADER.pack(0, 0, 128, 0, 129), BAD_FIELD),
        (HEADER.pack(0, 0, 128, 0, 128) + b"\1".ljust(120, b"\0"), UNSUPPORTED),
    ]:
        with Connection(address) as stranger:
            stranger.socket.sendall(first)
            assert stranger.wait_for_end() == status
    with Connection(address) as stranger:
        assert stranger.initialize().run(READ, nsid=1, size=512).status == 0x0C
        stranger.wait_for_end()
    assert not iostat(daemon)["num_write_ops"]


def test_long_writes_are_asked_for_in_order_and_a_few_at_a_time(daemon, address):
    size, count = 128 * KIB, 60
    data = random.Random(1).randbytes(count * size)
    with TcpHost(address).start() as host:
        asks = host.io.crowd(data, size)
        assert len(asks) >= 6
        host.io.answer_asks(asks)
        assert not any(host.io.wait().status for _ in range(count))
        assert b"".join(host.io.read(i * size // 512, size) for i in range(count)) == data


def test_data_before_its_r2t_is_refused_and_nothing_follows_the_refusal(address):
    with TcpHost(address).start() as host:
        io = host.io
        capsule = io.capsule(WRITE, 0, 0, 15, nsid=1, size=8 * KIB)
        io.socket.sendall(capsule + io.data_pdu(io.cid, 0, 0, bytes(512)))
        assert io.receive()[0] == C2H_TERMINATE
        with pytest.raises(ConnectionResetError):
            io.receive()


def test_a_disk_that_fills_no_buffer_gives_zeros(daemon):
    daemon.rpc("bdev_null_create", name="null", num_blocks=64, block_size=512)
    with TcpHost(serve_tcp(daemon, create_bdev(daemon), "null"), digests=2).start() as host:
        host.io.write(0, b"s" * 8192)
        for size in (512, 8192):
            assert host.io.read(0, 8192) == b"s" * 8192
            assert host.io.read(0, size, nsid=2) == bytes(size)


def test_a_reset_and_a_shutdown_end_the_io_queues(daemon, address):
    with TcpHost(address).start() as host:
        host.configure(0, 0)
        host.io.wait_for_end()
        host.start().io.write(0, b"r" * 512)
        host.configure(ENABLED | 1 << 14, READY | SHUT_DOWN)
        host.io.wait_for_end()
        with pytest.raises(RefusedError):
            host.connect(1)


def test_no_drain_waits_for_a_host_and_a_connection_moves(start_daemon):
    daemon = start_daemon("-m", mask(CORES))
    with TcpHost(serve_tcp(daemon, create_bdev(daemon))).start() as host:
        for _ in range(60):
            host.io.submit(READ, 0, 0, 255, nsid=1, size=128 * KIB)
        write = host.io.capsule(WRITE, 512, nsid=1, data=b"w" * 512)
        host.io.socket.sendall(write[:200])
        [group] = daemon.rpc("queue_get_stats")
        for core in CORES:
            daemon.rpc("queue_pin", ctrlr=group["ctrlr"], queue=1, lcore=core)
            assert controllers(daemon)[0]["queues"][0]["lcore"] == core
        host.io.socket.sendall(write[200:])
        assert not any(host.io.wait().status for _ in range(61))
        assert host.io.read(512, 512) == b"w" * 512
        [stats] = daemon.rpc("nvmf_get_stats")["poll_groups"]
        assert (stats["current_admin_qpairs"], stats["current_io_qpairs"]) == (1, 1)
        wait_until(lambda: controllers(daemon)[0]["queues"][0]["requests"] == 62)


@pytest.mark.slow
def test_strangers_are_bounded_and_keep_nobody_out(daemon, address):
    with ExitStack() as stack:
        host = stack.enter_context(TcpHost(address).start())
        silent = [stack.enter_context(Connection(address)) for _ in range(257)]
        silent[0].wait_for_end()
        wait_until(lambda: "the slowest of 256" in daemon.log, "the warning")
        askers = [stack.enter_context(TcpHost(address, DISCOVERY)) for _ in range(257)]
        askers[0].admin.wait_for_end()
        assert askers[1].status == 0
        assert host.io.read(0, 512) == bytes(512)


def test_a_stranger_cannot_spread_its_answers_over_many_buffers(daemon, address):
    with TcpHost(address, DISCOVERY).start() as asker:
        admin, before = asker.admin, own_memory_bytes(daemon)
        for count in range(32):
            pdus = [admin.capsule(KEEP_ALIVE) for _ in range(count)]
            pdus.append(admin.capsule(GET_LOG, 32 * KIB - 1 << 16 | 0x70, size=128 * KIB))
            admin.socket.sendall(b"".join(pdus))
            assert not any(admin.wait().status for _ in pdus)
        assert own_memory_bytes(daemon) - before < 1536 * KIB


def test_idle_connections_take_no_cpu(daemon, address):
    with TcpHost(address).start() as host:
        for io in [host.connect(number, 128) for number in range(2, 10)]:
            io.socket.sendall(b"".join(io.capsule(READ, nsid=1, size=512) for _ in range(127)))
            assert not any(io.wait().status for _ in range(127))

        def sleeps():
            before = times_scheduled(daemon), cpu_seconds(daemon)
            time.sleep(0.1)
            return (times_scheduled(daemon), cpu_seconds(daemon)) == before

        wait_until(sleeps, "the daemon to sleep")
