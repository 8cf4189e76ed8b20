"""What a client, a file or a log's reader can cost the daemon, and names that hold escape codes."""

import fcntl
import json
import os
import pty
import re
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from harness.blk import attach_blk
from harness.daemon import BUILD, RpcError
from harness.lvol import open_base, store_tool
from harness.memory import MIB
from harness.rpc_clients import OURS, SCRIPTS, run_client
from harness.serving import BDEV, create_bdev, image_path, serve_blk, serve_new
from harness.wait import TIMEOUT_S, wait_until

# A sanitizer keeps what is freed, so there these tests only look for its reports.
SANITIZED = "asan" in str(BUILD)


def call(method, **params):
    return {"id": 1, "method": method, "params": params}


def null(name):
    return call("bdev_null_create", name=name, num_blocks=1, block_size=512)


@pytest.fixture
def send():
    """send(daemon, request) gives a new connection, on which that has been sent."""
    with ExitStack() as cleanup:

        def connect_and_send(daemon, request):
            client = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            client.settimeout(TIMEOUT_S)
            client.connect(str(daemon.rpc_socket))
            with suppress(BrokenPipeError):  # it has been refused
                client.sendall(
                    request if isinstance(request, bytes) else json.dumps(request).encode()
                )
            return client

        yield connect_and_send


def read_line(client):
    with client.makefile("rb") as lines:
        return lines.readline()


def memory_bytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


class Memory:
    """Growth since its creation."""

    def __init__(self, daemon):
        self.pid = daemon.pid
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        self.start = memory_bytes(self.pid, "VmRSS")

    def peak(self):
        return memory_bytes(self.pid, "VmHWM") - self.start

    def kept(self):
        return memory_bytes(self.pid, "VmRSS") - self.start


def add_disks(daemon, send, count):
    replies = json.loads(read_line(send(daemon, [null(f"n{i}") for i in range(count)])))
    assert all("result" in reply for reply in replies)


@pytest.mark.slow
def test_a_batch_holds_one_reply_at_a_time(daemon, send):
    add_disks(daemon, send, 40)
    memory = Memory(daemon)
    replies = json.loads(read_line(send(daemon, [call("bdev_get_bdevs")] * 512)))
    assert [len(reply["result"]) for reply in replies] == [40] * 512
    assert SANITIZED or memory.peak() < 16 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bdev_get_bdevs", "bdev_get_iostat"])
def test_many_connections_build_one_list_at_a_time(daemon, send, method):
    add_disks(daemon, send, 100)
    # Reading the counters of an open bdev is a wait.
    read_line(send(daemon, [call("bdev_error_create", base_name=f"n{i}") for i in range(100)]))
    memory = Memory(daemon)
    clients = [send(daemon, call(method)) for _ in range(50)]
    assert all(b"EE_n99" in read_line(client) for client in clients)
    assert SANITIZED or memory.peak() < 8 * MIB


@pytest.mark.slow
def test_the_memory_of_large_requests_is_bounded_and_given_back(daemon, send):
    memory = Memory(daemon)
    too_many = b'{"id": [' + b"{}," * 300_000
    assert b"more than 131072 values" in read_line(send(daemon, too_many))

    clients = [send(daemon, b'{"id": [' + b"{}," * 60_000) for _ in range(12)]
    assert daemon.rpc("bdev_null_create", **null("stays")["params"])
    for client in clients:
        client.shutdown(socket.SHUT_WR)
    refusals = [b"too many large requests" in read_line(client) for client in clients]
    assert 0 < sum(refusals) < len(clients)
    wait_until(
        lambda: SANITIZED or memory.kept() < memory.peak() / 3, "the memory to be given back"
    )
    assert len(json.loads(read_line(send(daemon, [call("log_get_level")] * 4096)))) == 4096


def test_a_name_cannot_be_repeated_without_end(daemon):
    create_bdev(daemon, "null", "n")
    assert len(daemon.rpc("bdev_get_iostat", names=["n"] * 2)["bdevs"]) == 2
    with pytest.raises(RpcError, match="give each once"):
        daemon.rpc("bdev_get_iostat", names=["n"] * 5000)


@pytest.mark.slow
def test_clients_that_do_not_read_share_a_budget(daemon, send):
    request = {"id": "x" * (MIB - 100), "method": "log_get_level"}
    clients = [send(daemon, request) for _ in range(70)]

    def first_has_been_dropped():
        assert daemon.rpc("log_get_level")
        return "does not read" in daemon.log

    wait_until(first_has_been_dropped, "a client to be dropped")
    answered = [read_line(client).endswith(b"\n") for client in clients]
    assert 64 <= sum(answered) < len(clients)


def peak_while_refusing(daemon):
    """In a process of its own, since a child's peak begins at its parent's size."""
    script = (
        "import resource, subprocess, sys; status = subprocess.run(sys.argv[1:]).returncode; "
        "print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-S", "-c", script, *daemon.command],
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        check=True,
    )
    status, peak_kib = map(int, done.stdout.split())
    assert status == 1
    return peak_kib << 10, done.stderr


def in_config(calls):
    return '{"subsystems": [{"subsystem": "bdev", "config": [' + calls + "]}]}"


JUNK = "{}," * MIB + "{}"
LARGE_FILES = {
    "calls": ("-c", in_config('{"method":"log_get_level"},' * 120_000 + "{}"), "call 120001"),
    "junk": ("-c", in_config(JUNK), "call 1: a call must be"),
    "one call": ("-c", in_config('{"params": [' + JUNK + "]}"), "column 50: this has too many"),
    "state": ("--state-file", in_config(JUNK), "no list of calls"),
}


@pytest.mark.slow
@pytest.mark.parametrize("content", LARGE_FILES)
def test_a_file_takes_little_more_memory_than_its_size(new_daemon, tmp_path, content):
    flag, text, words = LARGE_FILES[content]
    path = tmp_path / "file.json"
    path.write_text("{")
    least, _ = peak_while_refusing(new_daemon(flag, path))
    path.write_text(text)
    peak, log = peak_while_refusing(new_daemon(flag, path))
    assert SANITIZED or peak - least < 32 * MIB
    assert words in log


def connection_count(daemon):
    """Of the daemon's ends, which bear the socket's path as the listener does."""
    lines = Path("/proc/net/unix").read_text(errors="replace").splitlines()
    return sum(line.endswith(str(daemon.rpc_socket)) for line in lines) - 1


def guard_page_count(daemon):
    """Each fiber's stack has one."""
    return Path(f"/proc/{daemon.pid}/maps").read_text().count("---p")


NEVER = call("bdev_get_bdevs", name="never", timeout=3_600_000)


@pytest.mark.parametrize(
    ("flags", "request_"), [([], NEVER), (["--wait-for-rpc"], call("framework_wait_init"))]
)
def test_a_wait_ends_when_its_client_hangs_up(start_daemon, send, flags, request_):
    daemon = start_daemon(*flags)
    guards = guard_page_count(daemon)
    clients = [send(daemon, request_) for _ in range(100)]
    wait_until(lambda: guard_page_count(daemon) > guards + 80, "the calls to wait")
    for client in clients:
        client.close()
    wait_until(lambda: connection_count(daemon) == 0, "the sockets to close")
    wait_until(lambda: guard_page_count(daemon) < guards + 40, "the calls to end")


@pytest.mark.parametrize("as_batch", [False, True])
def test_what_follows_a_wait_still_runs_after_a_hang_up(daemon, send, as_batch):
    calls = [null("first"), NEVER, call("bdev_null_delete", name="never")]
    apart = (" " * 5000).join(map(json.dumps, calls)).encode()
    send(daemon, calls if as_batch else apart).close()
    daemon.rpc("bdev_get_bdevs", name="first", timeout=int(TIMEOUT_S * 1000))
    wait_until(lambda: connection_count(daemon) == 0, "the socket to close")
    create_bdev(daemon, "null", "never")
    wait_until(lambda: len(daemon.rpc("bdev_get_bdevs")) == 1, "the last call")


def test_a_job_outlasts_its_client_whose_socket_does_not(daemon, send):
    for name in ("from", "to"):
        create_bdev(daemon, "null", name, size=1 << 30)
    client = send(daemon, call("bdev_copy", src_name="from", dst_name="to", mbytes_per_sec=1))
    wait_until(lambda: any(job["bytes_done"] for job in daemon.rpc("bdev_get_jobs")), "the copy")
    assert connection_count(daemon)
    client.close()
    wait_until(lambda: connection_count(daemon) == 0, "the socket to close")
    assert daemon.rpc("bdev_get_jobs")[0]["state"] == "running"


def test_a_client_that_has_only_finished_sending_is_waited_for(daemon, send):
    client = send(daemon, NEVER)
    client.shutdown(socket.SHUT_WR)
    create_bdev(daemon, "null", "other")
    create_bdev(daemon, "null", "never")
    assert json.loads(read_line(client))["result"][0]["name"] == "never"


ODD = "a\x1b]0;title\x07\x9b2J\r\x7fé"
SHOWN = r"a\x1b]0;title\x07\xc2\x9b2J\x0d\x7fé"


def is_harmless(text):
    return not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", text)


@pytest.mark.slow
def test_no_output_passes_a_names_escape_codes_on(daemon):
    def client(*words, **options):
        done = run_client(OURS, daemon.rpc_socket, *words, **options)
        assert is_harmless(done.stdout + done.stderr)
        return done.stdout + done.stderr

    assert client("bdev_null_create", ODD, "1", "512") == SHOWN + "\n"
    assert SHOWN in client("bdev_split_create", ODD, "1")
    client("bdev_get_bdevs")
    assert "Exception" in client(stdin=f"bdev_null_delete '{ODD[:10]}'", status=1)
    assert SHOWN in client(ODD, status=2)
    assert SHOWN in client("load_config", "-j", ODD, status=1)

    serve_blk(daemon, create_bdev(daemon), ODD)
    port = daemon.rpc("metrics_start", port=0)["port"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=TIMEOUT_S) as reply:
        page = reply.read().decode()
    assert is_harmless(page)
    assert SHOWN.replace("\\", "\\\\") in page

    top = [sys.executable, SCRIPTS / "top.py", "-s", daemon.rpc_socket, "-d", "0.01"]
    assert is_harmless(subprocess.check_output(top).decode())


def test_a_stores_name_is_harmless_to_whoever_inspects_it(daemon):
    open_base(daemon)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name=ODD)
    daemon.stop()
    assert SHOWN in store_tool("check", image_path(daemon)).stdout
    assert json.loads(info := store_tool("info", image_path(daemon)).stdout)["name"] == ODD
    assert is_harmless(info.replace("\x7f", ""))  # which a terminal ignores


def small_pipe():
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    return reading, writing


def socket_pair():
    return tuple(end.detach() for end in socket.socketpair())


@pytest.mark.parametrize("make", [small_pipe, socket_pair, pty.openpty])
def test_a_log_that_nobody_reads_holds_up_nothing(new_daemon, send, make):
    daemon = new_daemon("-L", "rpc")
    reading, writing = make()
    with ExitStack() as cleanup:
        cleanup.callback(os.close, reading)
        cleanup.callback(os.close, writing)
        daemon.process = subprocess.Popen(daemon.command, stderr=writing, cwd=daemon.dir)
        with socket.socket(socket.AF_UNIX) as probe:
            wait_until(lambda: probe.connect_ex(str(daemon.rpc_socket)) == 0, "the socket")

        def flood():
            read_line(send(daemon, [call("x" * 64)] * 2000))

        flood()
        path = serve_new(daemon)
        with attach_blk(path) as disk:
            assert disk.read(0, 512) == bytes(512)
        assert os.get_blocking(writing)

        os.set_blocking(reading, False)
        log = bytearray()

        def every_line_is_accounted_for():
            with suppress(BlockingIOError):
                while True:
                    log.extend(os.read(reading, MIB))
            daemon.rpc("log_get_level")
            counts = re.findall(rb"\n\[[^]]*\] warning: (\d+) lines of the log were dropped", log)
            return counts and log.count(b"Method not found") + sum(map(int, counts)) >= 2000

        wait_until(every_line_is_accounted_for, "the count")
        flood()
        daemon.stop()
