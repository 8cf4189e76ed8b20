"""Hosts of the NVMe/TCP target: who gets in, what they are told, and what a lost one can do."""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness.daemon import Daemon, RpcError
from harness.host import CORES, mask, restart_from_saved, wait_until_parked
from harness.nvme_host import (
    ASYNC_EVENT,
    CC,
    ENABLED,
    GET_FEATURES,
    NQN,
    READ,
    READY,
    SET_FEATURES,
    SHUT_DOWN,
    add_namespace,
    controllers,
)
from harness.nvme_tcp_host import (
    BUSY,
    DISCOVERY,
    FABRICS,
    HOST,
    INVALID_HOST,
    INVALID_PARAMETERS,
    KEEP_ALIVE,
    PROPERTY_SET,
    RefusedError,
    TcpHost,
    listen,
    serve_tcp,
)
from harness.serving import BDEV, create_bdev, image_path, iostat, serve_blk
from harness.survival import delay
from harness.wait import wait_until

OTHER_NQN, OTHER_HOST = f"{NQN}2", f"{HOST}2"
KEY = "NVMeTLSkey-1:01:MDAxMTIyMzM0NDU1NjY3Nzg4OTlhYWJiY2NkZGVlZmZwJEiQ:"
OLD, NEW = b"o" * 512, b"n" * 512


def refusal(address, *names):
    with pytest.raises(RefusedError) as raised:
        TcpHost(address, *names)
    assert raised.value.answer.may_retry
    return raised.value.answer.status


def discovered(host):
    """Each entry's subsystem, address, port and whether it requires TLS."""
    (count,) = struct.unpack_from("<Q", host.log(0x70, 16), 8)
    entries = [host.log(0x70, 1024, 1024 * (1 + i)) for i in range(count)]
    texts = [struct.unpack("32x32s192x256s256s256x", entry) for entry in entries]
    return [
        (*(text.rstrip(b"\0 ").decode() for text in (nqn, traddr, port)), entry[3] & 3 == 1)
        for entry, (port, nqn, traddr) in zip(entries, texts, strict=True)
    ]


def add_key(daemon):
    path = daemon.dir / "key"
    path.touch(0o600)
    path.write_text(KEY)
    daemon.rpc("keyring_file_add_key", name="key", path=str(path))
    return path


def test_only_listed_hosts_get_in_or_discover(daemon):
    address = serve_tcp(daemon, create_bdev(daemon), allow_any_host=False)
    entry = (NQN, "127.0.0.1", address["trsvcid"], False)
    assert refusal(address) == INVALID_HOST
    assert refusal(address, OTHER_NQN) == INVALID_PARAMETERS
    with TcpHost(address, DISCOVERY).start() as asker:
        assert discovered(asker) == []
        asker.ask_for_event()
        daemon.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST)
        assert asker.admin.wait().result == 0x70F002
        assert discovered(asker) == [entry]
    with TcpHost(address, DISCOVERY, OTHER_HOST).start() as asker, TcpHost(address).start() as host:
        assert discovered(asker) == []
        assert refusal(address, NQN, OTHER_HOST) == INVALID_HOST
        host.host = OTHER_HOST
        with pytest.raises(RefusedError):
            host.connect(2)
        daemon.rpc("nvmf_subsystem_remove_host", nqn=NQN, host=HOST)
        assert not controllers(daemon)
        host.io.wait_for_end()
        daemon.rpc("nvmf_subsystem_allow_any_host", nqn=NQN, allow_any_host=True)
        assert discovered(asker) == [entry]
    TcpHost(address, NQN, "").close()
    assert refusal(address, NQN, "h" * 256) == INVALID_PARAMETERS
    daemon.rpc("nvmf_subsystem_allow_any_host", nqn=DISCOVERY, allow_any_host=False)
    assert refusal(address, DISCOVERY) == INVALID_HOST


def test_subsystems_share_a_port_and_each_is_reached_only_by_its_own(daemon):
    shared, own = serve_tcp(daemon), serve_tcp(daemon, nqn=OTHER_NQN)
    assert refusal(shared, OTHER_NQN) == INVALID_PARAMETERS
    daemon.rpc("nvmf_subsystem_add_listener", nqn=OTHER_NQN, listen_address=shared)
    with TcpHost(shared) as first, TcpHost(shared, OTHER_NQN) as second, TcpHost(own, OTHER_NQN):
        daemon.rpc("nvmf_delete_subsystem", nqn=NQN)
        first.admin.wait_for_end()
        assert second.status == 0
        daemon.rpc("nvmf_subsystem_remove_listener", nqn=OTHER_NQN, listen_address=shared)
        second.admin.wait_for_end()
        assert [each["listen_address"] for each in controllers(daemon, OTHER_NQN)] == [own]
    with pytest.raises(ConnectionRefusedError):
        TcpHost(shared)


def test_a_host_that_has_a_key_must_prove_it(daemon):
    plain = serve_tcp(daemon)
    secure = listen(daemon, secure_channel=True)
    add_key(daemon)
    daemon.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST, psk="key")
    assert refusal(plain) == INVALID_HOST
    with pytest.raises((ConnectionError, AssertionError)):
        TcpHost(secure, NQN, OTHER_HOST)
    with TcpHost(plain, DISCOVERY).start() as asker:
        assert [entry[3] for entry in discovered(asker)] == [False, True]


def test_refusals_say_why_and_change_nothing(daemon):
    here = serve_tcp(daemon)
    daemon.rpc("nvmf_create_subsystem", nqn=OTHER_NQN)
    daemon.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST)
    before = daemon.rpc("nvmf_get_subsystems")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for method, params, words in [
            ("add_listener", {}, "already"),
            ("add_listener", {"trsvcid": str(taken.getsockname()[1])}, "in use"),
            ("add_listener", {"trsvcid": ""}, "trsvcid"),
            ("add_listener", {"trsvcid": "65536"}, "65536"),
            ("add_listener", {"traddr": "localhost"}, "localhost"),
            ("add_listener", {"adrfam": "IPv6"}, "IPv6"),
            ("add_listener", {"trtype": "rdma"}, "'rdma' is not supported"),
            ("remove_listener", {"trsvcid": "1"}, "does not listen"),
        ]:
            with pytest.raises(RpcError, match=words):
                daemon.rpc(f"nvmf_subsystem_{method}", nqn=NQN, listen_address=here | params)
    ana = {"listen_address": here, "ana_state": "inaccessible"}
    for method, params, words in [
        ("add_listener", {"nqn": OTHER_NQN, "listen_address": here, "sock_impl": "ssl"}, "without"),
        ("listener_set_ana_state", ana, "ana_reporting"),
        ("add_host", {"host": HOST}, "already"),
        ("add_host", {"host": "me"}, "is not like"),
        ("add_host", {"host": OTHER_HOST, "psk": "absent"}, "absent"),
        ("add_host", {"host": OTHER_HOST, "dhchap_key": "k"}, "dhchap_key"),
        ("remove_host", {"host": OTHER_HOST}, "not on its list"),
        ("add_ns", {"nqn": DISCOVERY, "namespace": {"bdev_name": BDEV}}, "no namespaces"),
    ]:
        with pytest.raises(RpcError, match=words):
            daemon.rpc(f"nvmf_subsystem_{method}", **{"nqn": NQN} | params)
    with pytest.raises(RpcError, match="always there"):
        daemon.rpc("nvmf_delete_subsystem", nqn=DISCOVERY)
    assert daemon.rpc("nvmf_get_subsystems") == before


def test_ana_states_are_told_and_held_to(daemon):
    disks = [create_bdev(daemon, name=name) for name in "ab"]
    first = serve_tcp(daemon, *disks, ana_reporting=True, max_namespaces=4)
    add_namespace(daemon, create_bdev(daemon), anagrpid=1)
    second = listen(daemon, ana_state="non_optimized")

    def groups(host):
        log = host.log(0x0C)
        assert struct.unpack_from("<H", log, 8) == (2,)
        return struct.unpack_from("<II8xB15xII", log, 16), struct.unpack_from("<II8xB15xI", log, 56)

    with TcpHost(first).start() as one, TcpHost(second).start() as other:
        assert struct.unpack_from("<I", one.identify(0, 3), 92) == (1,)
        one.ask_for_event()
        change = {"listen_address": first, "ana_state": "inaccessible", "anagrpid": 1}
        daemon.rpc("nvmf_subsystem_listener_set_ana_state", nqn=NQN, **change)
        assert one.admin.wait().result == 0x0C0302
        assert groups(one) == ((1, 2, 3, 1, 3), (2, 1, 1, 2))
        assert groups(other) == ((1, 2, 2, 1, 3), (2, 1, 2, 2))
        answers = [one.io.run(READ, nsid=nsid, size=512) for nsid in (1, 2, 3)]
        assert [(a.status, a.may_retry) for a in answers] == [(0x302, 1), (0, 1), (0x302, 1)]
        assert other.io.read(0, 512) == bytes(512)


@pytest.mark.parametrize("way", ["state file", "configuration"])
def test_everything_is_saved(start_daemon, tmp_path, way):
    daemon = start_daemon(*(["--state-file", tmp_path / "state"] if way == "state file" else []))
    daemon.rpc("nvmf_create_transport", trtype="tcp", max_io_size=65536, c2h_success=False)
    address = serve_tcp(daemon, create_bdev(daemon), ana_reporting=True, allow_any_host=False)
    listen(daemon, secure_channel=True, ana_state="inaccessible")
    add_key(daemon)
    change = {"listen_address": address, "ana_state": "non_optimized", "anagrpid": 2}
    daemon.rpc("nvmf_subsystem_listener_set_ana_state", nqn=NQN, **change)
    daemon.rpc("nvmf_subsystem_add_listener", nqn=DISCOVERY, listen_address=address)
    daemon.rpc("nvmf_subsystem_add_host", nqn=DISCOVERY, host=OTHER_HOST, psk="key")
    daemon.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST)

    def set_up():
        with TcpHost(address, DISCOVERY).start() as asker:
            found = discovered(asker)
        listeners = daemon.rpc("nvmf_subsystem_get_listeners", nqn=NQN)
        return found, listeners, *map(daemon.rpc, ("nvmf_get_subsystems", "nvmf_get_transports"))

    before = set_up()
    assert [entry[0] for entry in before[0]] == [DISCOVERY, NQN, NQN]
    for restart in [restart_from_saved] if way == "configuration" else [Daemon.restart] * 2:
        restart(daemon)
        assert set_up() == before
    assert refusal(address, DISCOVERY, OTHER_HOST) == INVALID_HOST


def test_a_host_is_kept_waiting_until_its_disks_are_back(start_daemon, tmp_path):
    daemon = start_daemon("--state-file", tmp_path / "state")
    address = serve_tcp(daemon, create_bdev(daemon, "uring"))
    daemon.kill()
    aside = image_path(daemon).rename(tmp_path / "aside")
    daemon.start()
    assert refusal(address) == BUSY
    image_path(daemon).symlink_to(aside)
    daemon.rpc("framework_retry_state")
    with TcpHost(address).start() as host:
        assert host.io.read(0, 512) == bytes(512)


def test_one_port_that_is_pending_is_told_from_another(start_daemon, tmp_path):
    daemon = start_daemon("--state-file", tmp_path / "state")
    first, second = serve_tcp(daemon), listen(daemon)
    daemon.kill()
    with socket.create_server(("127.0.0.1", int(first["trsvcid"]))):
        daemon.start()
        daemon.rpc("nvmf_subsystem_remove_listener", nqn=NQN, listen_address=second)
    daemon.rpc("framework_retry_state")
    assert daemon.rpc("nvmf_get_subsystems", nqn=NQN)[0]["listen_addresses"] == [first]


def test_a_missing_key_opens_no_port(start_daemon, tmp_path):
    daemon = start_daemon("--state-file", tmp_path / "state")
    address = serve_tcp(daemon)
    key = add_key(daemon)
    daemon.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST, psk="key")
    daemon.kill()
    key.unlink()
    daemon.start()
    with pytest.raises(ConnectionRefusedError):
        TcpHost(address)


class SlowDisk:
    """Namespace 1, whose writes take 10 s until they are released, and namespace 2."""

    def __init__(self, daemon):
        self.daemon, self.name = daemon, delay(daemon, create_bdev(daemon), 0, 10_000_000)
        self.address = serve_tcp(daemon, self.name, create_bdev(daemon, name="quick"))

    def begin_write(self, host):
        host.io.submit_write(0, OLD)
        wait_until(lambda: any(q["depth"] for c in controllers(self.daemon) for q in c["queues"]))

    def release(self):
        latency = {"delay_bdev_name": self.name, "latency_type": "avg_write", "latency_us": 0}
        self.daemon.rpc("bdev_delay_update_latency", **latency)


@pytest.fixture
def slow(daemon):
    return SlowDisk(daemon)


def test_removing_a_slow_namespace_delays_nothing_else(daemon, slow):
    with TcpHost(slow.address, keep_alive_ms=9000).start() as host, ThreadPoolExecutor() as pool:
        slow.begin_write(host)
        host.ask_for_event()
        removal = pool.submit(daemon.rpc, "nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
        assert host.admin.wait().result == 0x040002
        host.admin.check(KEEP_ALIVE)
        assert host.log(4)[:8] == struct.pack("<II", 1, 0)
        assert host.io.run(READ, nsid=1, size=512).status == 0x0B
        host.io.write(0, NEW, nsid=2)
        TcpHost(slow.address, NQN, OTHER_HOST).start().close()
        assert not removal.done()
        slow.release()
        assert not host.io.wait().status
        assert removal.result()


@pytest.mark.parametrize("way", ["closed", "doubted"])
def test_a_lost_connections_slow_write_delays_no_change(daemon, slow, way):
    with TcpHost(slow.address, keep_alive_ms=60_000).start() as lost:
        slow.begin_write(lost)
        if way == "closed":
            lost.io.socket.shutdown(socket.SHUT_WR)
            wait_until(
                lambda: "deactivating" in str(daemon.rpc("nvmf_subsystem_get_qpairs", nqn=NQN))
            )
        with TcpHost(slow.address):
            add_namespace(daemon, create_bdev(daemon, name="new"))
            daemon.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=2)
            assert not iostat(daemon)["num_write_ops"]
            slow.release()


@pytest.mark.parametrize("cause", ["shutdown", "write cache", "a write before that"])
def test_a_controller_that_waits_for_a_flush_delays_no_other(daemon, start_daemon, cause):
    back = start_daemon()
    where = {"trtype": "user", "traddr": str(serve_blk(back, create_bdev(back, "uring")))}
    daemon.rpc("bdev_virtio_attach_controller", name="far", dev_type="blk", **where)
    address = serve_tcp(daemon, "far", create_bdev(daemon))

    def await_depth(depth):
        wait_until(lambda: iostat(daemon, "far")["num_in_flight"] == depth, "the slow request")

    with TcpHost(address).start() as host, ThreadPoolExecutor() as pool:
        with back.frozen():
            if cause == "a write before that":
                host.io.submit_write(0, OLD)
                await_depth(1)
            if cause == "shutdown":
                host.admin.check(FABRICS, 0, CC, ENABLED | 1 << 14, nsid=PROPERTY_SET)
            else:
                host.admin.submit(SET_FEATURES, 6, 0)
                host.admin.check(KEEP_ALIVE)
            await_depth(1)
            with TcpHost(address, NQN, OTHER_HOST).start() as other:
                add_namespace(daemon, create_bdev(daemon, name="new"))
                removal = pool.submit(daemon.rpc, "nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
                wait_until(lambda: other.identify(2)[0] == 2, "the namespace to go")
                other.io.write(0, NEW, nsid=3)
            assert not removal.done()
        assert removal.result()
        if cause == "shutdown":
            wait_until(lambda: host.status == READY | SHUT_DOWN, "the shutdown")
        else:
            assert not host.admin.wait().status


@pytest.mark.parametrize("way", ["closed", "another path", "never closed"])
def test_an_old_write_never_lands_after_a_newer_one(daemon, slow, way):
    with TcpHost(slow.address).start() as old:
        slow.begin_write(old)
        if way != "never closed":
            old.io.socket.shutdown(socket.SHUT_WR)
            wait_until(
                lambda: "deactivating" in str(daemon.rpc("nvmf_subsystem_get_qpairs", nqn=NQN))
            )
        address = listen(daemon) if way == "another path" else slow.address
        with TcpHost(address).start() as new, TcpHost(address, NQN, OTHER_HOST).start() as other:
            new.io.submit_write(0, NEW)
            other.io.write(0, NEW, nsid=2)
            assert sum(q["depth"] for each in controllers(daemon) for q in each["queues"]) == 1
            old.io.socket.setblocking(False)
            with pytest.raises(BlockingIOError):
                old.io.socket.recv(1)
            old.io.socket.setblocking(True)
            slow.release()
            assert not new.io.wait().status
            old.io.wait_for_end()
            assert new.io.read(0, 512) == NEW


def test_a_host_is_fenced_before_its_next_command_is_read(daemon, slow):
    def queues():
        return [queue for each in controllers(daemon) for queue in each["queues"]]

    with TcpHost(slow.address).start() as old, TcpHost(listen(daemon)).start() as new:
        slow.begin_write(old)
        wait_until_parked(daemon)
        with daemon.frozen():
            old.io.socket.shutdown(socket.SHUT_WR)
            new.io.submit_write(0, NEW)
        wait_until(lambda: "deactivating" in str(daemon.rpc("nvmf_subsystem_get_qpairs", nqn=NQN)))
        assert [queue["depth"] for queue in queues()] == [1, 0]
        slow.release()
        assert not new.io.wait().status
        assert new.io.read(0, 512) == NEW


@pytest.mark.parametrize("proof", ["event", "keep-alives"])
def test_a_hosts_earlier_controller_goes_on_once_it_has_answered(daemon, proof):
    address = serve_tcp(daemon, create_bdev(daemon))
    with TcpHost(address, keep_alive_ms=600_000).start() as old:
        if proof == "event":
            old.ask_for_event()
        with TcpHost(address).start() as new:
            old.io.submit_write(0, OLD)
            if proof == "event":
                assert old.admin.wait().result == 0x040002
            old.admin.check(KEEP_ALIVE)
            assert new.io.read(0, 512) == bytes(512)
            old.admin.submit(ASYNC_EVENT if proof == "event" else KEEP_ALIVE)
            assert not old.io.wait().status
            assert new.io.read(0, 512) == OLD


@pytest.mark.slow
def test_nothing_is_begun_after_the_keep_alive_timeout(daemon):
    with TcpHost(serve_tcp(daemon, create_bdev(daemon)), keep_alive_ms=59_950).start() as host:
        assert host.admin.check(GET_FEATURES, 0x0F).result == 60_000
        host.admin.check(SET_FEATURES, 0x0F, 1000)
        with daemon.frozen():
            host.io.submit_write(0, OLD)
            host.admin.submit(KEEP_ALIVE)
            time.sleep(1.1)
        host.io.wait_for_end()
        host.admin.wait_for_end()
    assert not iostat(daemon)["num_write_ops"]


def test_a_silent_host_is_disconnected(daemon):
    with TcpHost(serve_tcp(daemon), keep_alive_ms=100) as host:
        host.admin.wait_for_end()
    assert "sent no keep-alive for 100 ms" in daemon.log
    assert not controllers(daemon)


@pytest.mark.parametrize("way", ["host", "listener", "namespace", "subsystem", "daemon"])
def test_anything_can_go_under_load(start_daemon, way):
    daemon = start_daemon("-m", mask(CORES))
    address = serve_tcp(daemon, delay(daemon, create_bdev(daemon), 500, 500), allow_any_host=False)
    daemon.rpc("nvmf_subsystem_add_host", nqn=NQN, host=HOST)

    def load(io):
        with suppress(ConnectionError):
            while True:
                for size in (512, 8192) * 8:
                    io.submit_write(0, bytes(size))
                    io.submit(READ, 0, 0, size // 512 - 1, nsid=1, size=size)
                if any(io.wait().status for _ in range(32)):
                    return

    with ThreadPoolExecutor() as pool, TcpHost(address).start() as host:
        loads = [pool.submit(load, host.connect(number)) for number in (2, 3, 4)]
        wait_until(lambda: iostat(daemon)["num_write_ops"] > 100)
        if way == "daemon":
            daemon.stop()
        else:
            method, params = {
                "host": ("subsystem_remove_host", {"host": HOST}),
                "listener": ("subsystem_remove_listener", {"listen_address": address}),
                "namespace": ("subsystem_remove_ns", {"nsid": 1}),
                "subsystem": ("delete_subsystem", {}),
            }[way]
            daemon.rpc(f"nvmf_{method}", nqn=NQN, **params)
            written = iostat(daemon)["num_write_ops"]
        for each in loads:
            each.result()
    assert way == "daemon" or iostat(daemon)["num_write_ops"] == written


INVALID_NAMESPACE, ACTIVE_LIST, CHANGES = 0xB, 2, 4


def swap_namespace(daemon, bdev):
    daemon.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
    add_namespace(daemon, bdev)


def write_status(host):
    host.io.submit_write(0, OLD)
    return host.io.wait().status


def test_a_namespace_that_replaces_another_waits_until_the_host_has_dropped_that(daemon):
    with TcpHost(serve_tcp(daemon, create_bdev(daemon))).start() as host:
        host.ask_for_event()
        swap_namespace(daemon, BDEV)
        assert not write_status(host)
        swap_namespace(daemon, create_bdev(daemon, name="other"))
        swap_namespace(daemon, "other")
        for is_shown in False, True:
            assert host.admin.wait().result == 0x040002
            assert write_status(host) == INVALID_NAMESPACE
            assert host.log(CHANGES)[0] == 1
            assert host.identify(ACTIVE_LIST)[0] == any(host.identify(0, 1)) == is_shown
            assert write_status(host) == (0 if is_shown else INVALID_NAMESPACE)
            host.admin.submit(ASYNC_EVENT)
    assert iostat(daemon, "other")["num_write_ops"] == 1


def test_a_host_that_takes_no_events_must_identify_it(daemon):
    with TcpHost(serve_tcp(daemon, create_bdev(daemon))).start() as host:
        swap_namespace(daemon, create_bdev(daemon, name="other"))
        assert write_status(host) == INVALID_NAMESPACE
        assert any(host.identify(0, 1))
        assert not write_status(host)
