"""The Prometheus endpoint, as Prometheus's own checker and an HTTP client see it."""

import http.client
import socket
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from guest.rig.cache import cached, output_of, unpack_packages
from harness.blk import attach_blk
from harness.daemon import RpcError
from harness.disk import DiskError
from harness.serving import create_bdev, serve_blk
from harness.wait import TIMEOUT_S, wait_until

ODD_NAME = 'a "b" \\ c\nd{é}'
ESCAPED = 'a \\"b\\" \\\\ c\\nd{é}'


def promtool():
    """Unpacked and not installed, since installing the package would start a server."""

    def fill(folder):
        output_of("apt-get", "download", "prometheus", cwd=folder)
        if "Candidate:" in output_of("apt-cache", "policy", "promtool"):
            output_of("apt-get", "download", "promtool", cwd=folder)
        unpack_packages(folder, folder)

    return cached("prometheus", fill) / "usr/bin/promtool"


def request(port, path="/metrics", method="GET"):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        connection.request(method, path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def tcp_sockets(daemon):
    inodes = [line.split()[9] for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    links = {str(fd.readlink()) for fd in Path(f"/proc/{daemon.pid}/fd").iterdir() if fd.exists()}
    return links & {f"socket:[{inode}]" for inode in inodes}


def test_promtool_accepts_them_and_they_count_what_happened(daemon):
    port = daemon.rpc("metrics_start", port=0)["port"]
    with attach_blk(serve_blk(daemon, create_bdev(daemon, name=ODD_NAME), 'vm"1')) as disk:
        for _ in range(3):
            disk.write(0, bytes(1024))
        with pytest.raises(DiskError):
            disk.read(disk.size_bytes, 512)
        status, text = request(port)
    assert status == 200

    check = subprocess.run(
        [promtool(), "check", "metrics"], input=text, capture_output=True, text=True, check=False
    )
    assert (check.returncode, check.stderr) == (0, "")
    samples = dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    assert samples[f'penstock_bdev_requests_total{{bdev="{ESCAPED}",op="write"}}'] == "3"
    assert samples[f'penstock_bdev_bytes_total{{bdev="{ESCAPED}",op="write"}}'] == "3072"
    assert samples[f'penstock_bdev_errors_total{{bdev="{ESCAPED}"}}'] == "1"
    assert samples['penstock_queue_requests_total{controller="vm\\"1",queue="0"}'] == "4"
    core = daemon.rpc("framework_get_reactors")["reactors"][0]["lcore"]
    assert float(samples[f'penstock_reactor_seconds_total{{core="{core}",state="busy"}}']) > 0


def test_it_is_off_until_asked_for_and_is_saved(daemon):
    assert not tcp_sockets(daemon)
    endpoint = daemon.rpc("metrics_start", port=0)
    assert endpoint["address"] == "127.0.0.1"
    assert len(tcp_sockets(daemon)) == 1
    saved = daemon.rpc("framework_get_config", name="metrics")
    assert saved == [{"method": "metrics_start", "params": endpoint}]
    with pytest.raises(RpcError, match="already"):
        daemon.rpc("metrics_start", port=0)
    daemon.rpc("metrics_stop")
    assert not tcp_sockets(daemon)


def test_bad_addresses_are_named(daemon):
    with pytest.raises(RpcError, match="'localhost' is not an IPv4 or IPv6 address"):
        daemon.rpc("metrics_start", port=0, address="localhost")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RpcError, match="in use"):
        daemon.rpc("metrics_start", port=taken.getsockname()[1])


def test_other_requests_and_silent_clients_do_no_harm(daemon):
    port = daemon.rpc("metrics_start", port=0)["port"]
    assert request(port, "/")[0] == 404
    assert request(port, method="DELETE")[0] == 405
    with ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(socket.create_connection(("127.0.0.1", port))).send(b"GET /met")
        assert request(port, "/metrics?x=1")[0] == 200
        for _ in range(30):
            clients.enter_context(socket.create_connection(("127.0.0.1", port)))
        wait_until(lambda: len(tcp_sockets(daemon)) <= 17, "the extra clients to be dropped")
        daemon.stop()
