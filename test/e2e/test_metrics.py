"""The Prometheus endpoint, as Prometheus's own checker and an HTTP client see it."""

import http.client
import re
import socket
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from guest.rig.cache import cached, output_of, unpack_packages
from harness.blk import attach_blk
from harness.daemon import ROOT, RpcError
from harness.disk import DiskError
from harness.fabric import FOR_EVER, NAME, REMOTE, attach
from harness.lvol import create_store, create_volume, store_info
from harness.nvme_host import NQN, serve_nvme
from harness.nvme_tcp_host import listen, serve_tcp
from harness.serving import BDEV, create_bdev, iostat, serve_blk
from harness.survival import delay
from harness.wait import TIMEOUT_S, wait_until

ALERTS = ROOT / "module/metrics/alerts.yml"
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


def promtool_accepts(*words, text=None):
    done = subprocess.run(
        [promtool(), *words], input=text, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


def samples_in(text):
    lines = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name.removeprefix("penstock_"): float(value) for name, value in lines}


@pytest.fixture
def scrape(daemon):
    port = daemon.rpc("metrics_start", port=0)["port"]
    return lambda: samples_in(request(port)[1])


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

    promtool_accepts("check", "metrics", text=text)
    samples = dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    assert samples[f'penstock_bdev_requests_total{{bdev="{ESCAPED}",op="write"}}'] == "3"
    assert samples[f'penstock_bdev_bytes_total{{bdev="{ESCAPED}",op="write"}}'] == "3072"
    assert samples[f'penstock_bdev_errors_total{{bdev="{ESCAPED}"}}'] == "1"
    assert samples['penstock_queue_requests_total{controller="vm\\"1",queue="0"}'] == "4"
    core = daemon.rpc("framework_get_reactors")["reactors"][0]["lcore"]
    assert float(samples[f'penstock_reactor_seconds_total{{core="{core}",state="busy"}}']) > 0


def test_volumes_are_named_and_tied_to_every_kind_of_controller(daemon, scrape):
    create_store(daemon, "malloc")
    first, second, third = (create_volume(daemon, name, 4) for name in "abc")
    socket = serve_blk(daemon, first, "blk")
    daemon.rpc("vhost_create_scsi_controller", ctrlr="scsi")
    daemon.rpc(
        "vhost_scsi_controller_add_target", ctrlr="scsi", scsi_target_num=3, bdev_name=second
    )
    nvme = serve_nvme(daemon, third)

    def disk_info(controller, number, volume, name):
        labels = f'controller="{controller}",number="{number}",bdev="{volume}"'
        return f'controller_disk_info{{{labels},name="lvs/{name}"}}'

    with attach_blk(socket) as disk:
        disk.write(0, b"x" * 512)
        samples = scrape()
    assert {
        f'bdev_info{{bdev="{first}",name="lvs/a"}}',
        disk_info("blk", 0, first, "a"),
        disk_info("scsi", 3, second, "b"),
        disk_info(nvme, 1, third, "c"),
        'controller_state{controller="blk",state="running"}',
        'controller_state{controller="scsi",state="listening"}',
        f'controller_state{{controller="{nvme}",state="listening"}}',
    } <= samples.keys()
    size, free = (samples[f'store_{each}_bytes{{store="lvs"}}'] for each in ("size", "free"))
    assert size - free == store_info(daemon)["cluster_size"]

    daemon.rpc("bdev_lvol_rename", old_name=first, new_name="z")
    daemon.rpc("bdev_lvol_delete", name=third)
    daemon.rpc("vhost_delete_controller", ctrlr="scsi")
    samples = scrape()
    assert disk_info("blk", 0, first, "z") in samples
    assert f'controller_state{{controller="{nvme}",state="disk_missing"}}' in samples
    assert not [name for name in samples if '"scsi"' in name]


def test_a_wait_for_a_limit_counts_while_it_lasts_and_for_the_disks_above(daemon, scrape):
    part = create_bdev(daemon, "split")
    daemon.rpc("bdev_set_qos_limit", name=BDEV, w_mbytes_per_sec=1)

    def waited(bdev):
        return scrape()[f'bdev_wait_seconds_total{{bdev="{bdev}",cause="limit"}}']

    with attach_blk(serve_blk(daemon, part)) as disk:
        disk.read(0, 512)
        assert waited(part) == 0
        writes = [disk.submit_write(0, bytes(1 << 20)) for _ in range(30)]
        wait_until(lambda: iostat(daemon, part)["num_waiting_for_limit"], "writes to wait")
        daemon.rpc("bdev_reset_iostat")
        assert 0 <= waited(part) < waited(part)
        assert 0 < waited(BDEV) < waited(BDEV)
        assert scrape()[f'bdev_depth{{bdev="{part}"}}'] > 0
        daemon.rpc("bdev_set_qos_limit", name=BDEV, w_mbytes_per_sec=0)
        for write in writes:
            disk.result(write)
        assert waited(part) == waited(part)
        assert iostat(daemon, part)["num_waiting_for_limit"] == 0
        assert iostat(daemon, f"{BDEV}p0")["limit_wait_ticks"] == 0


def test_a_full_store_and_the_writes_that_wait_for_it(daemon, scrape):
    create_store(daemon, "malloc")
    daemon.rpc("bdev_lvol_set_space_timeout", lvs_name="lvs", timeout_sec=600)
    volume = create_volume(daemon, "a", 4)
    hog = create_volume(daemon, "hog", store_info(daemon)["free_clusters"], thin=False)
    waited = f'bdev_wait_seconds_total{{bdev="{volume}",cause="space"}}'
    with attach_blk(serve_blk(daemon, volume)) as disk:
        write = disk.submit_write(0, b"x" * 512)
        wait_until(lambda: 'store_state{store="lvs",state="waiting"}' in scrape(), "the state")
        wait_until(lambda: scrape()['store_warning_percent{store="lvs"}'] == 95, "the warning")
        earlier = wait_until(lambda: scrape()[waited], "the wait to count")
        wait_until(lambda: scrape()[waited] > earlier, "the wait to grow")
        daemon.rpc("bdev_lvol_delete", name=hog)
        disk.result(write)
    assert scrape()[waited] == scrape()[waited]
    wait_until(lambda: 'store_state{store="lvs",state="ok"}' in scrape(), "the state to pass")


def test_a_mirror_that_loses_a_leg(daemon, scrape):
    legs = [create_bdev(daemon, name=name) for name in "ab"]
    daemon.rpc("bdev_raid_create", name="m", raid_level="raid1", base_bdevs=legs, superblock=True)
    wait_until(lambda: 'mirror_state{bdev="m",state="ok"}' in scrape(), "the first copy")
    daemon.rpc("bdev_malloc_delete", name="b")
    wait_until(lambda: 'mirror_state{bdev="m",state="degraded"}' in scrape(), "the loss to show")
    assert {
        'mirror_leg_state{bdev="m",number="0",leg="a",state="in_sync"}',
        'mirror_leg_state{bdev="m",number="1",leg="b",state="missing"}',
        'mirror_leg_errors_total{bdev="m",number="0",leg="a",op="read"}',
    } <= scrape().keys()


def test_each_path_to_a_target(daemon, start_daemon, scrape):
    target = start_daemon()
    addresses = serve_tcp(target, create_bdev(target)), listen(target)
    first, second = (
        f'controller="{NAME}",address="127.0.0.1",port="{each["trsvcid"]}",source=""'
        for each in addresses
    )
    for address in addresses:
        attach(daemon, address, **FOR_EVER)
    target.rpc("nvmf_subsystem_remove_listener", nqn=NQN, listen_address=addresses[0])
    down = f'nvme_path_state{{{first},state="reconnect_is_delayed"}}'
    wait_until(lambda: down in scrape(), "the loss to show")
    with attach_blk(serve_blk(daemon, REMOTE)) as disk:
        before = scrape()[f"nvme_path_commands_total{{{second}}}"]
        disk.read(0, 512)
        wait_until(lambda: scrape()[f"nvme_path_commands_total{{{second}}}"] > before, "the read")
    samples = scrape()
    assert f'nvme_path_state{{{second},state="enabled"}}' in samples
    assert [samples[f"nvme_path_resets_total{{{path}}}"] for path in (first, second)] == [1, 0]


def test_histograms_and_jobs(daemon):
    port = daemon.rpc("metrics_start", port=0)["port"]
    slow = delay(daemon, create_bdev(daemon), 3000, 0)
    daemon.rpc("bdev_enable_histogram", name=slow, enable=True, opc="read")
    with attach_blk(serve_blk(daemon, slow)) as disk:
        disk.write(0, bytes(512))
        for _ in range(4):
            disk.read(0, 512)
    source, copy = (create_bdev(daemon, name=name, size=1 << 20) for name in "AB")
    daemon.rpc("bdev_copy", src_name=source, dst_name=copy)
    text = request(port)[1]
    promtool_accepts("check", "metrics", text=text)

    samples, labels = samples_in(text), f'bdev="{slow}",op="read"'
    assert samples[f'bdev_request_seconds_bucket{{{labels},le="0.0025"}}'] == 0
    assert samples[f'bdev_request_seconds_bucket{{{labels},le="30"}}'] == 4
    assert samples[f"bdev_request_seconds_count{{{labels}}}"] == 4
    assert 0.012 <= samples[f"bdev_request_seconds_sum{{{labels}}}"] < 120
    assert len([name for name in samples if name.startswith("bdev_request_seconds_count")]) == 1
    labels = 'id="1",kind="copy",source="A",destination="B"'
    assert samples[f'job_state{{{labels},state="done"}}'] == 1
    assert samples[f"job_done_bytes{{{labels}}}"] == 1 << 20


@pytest.mark.slow
def test_each_alert_fires_when_it_should_and_needs_only_what_is_served(daemon):
    cases = Path(__file__).with_name("alerts_test.yml")
    promtool_accepts("check", "rules", ALERTS)
    promtool_accepts("test", "rules", cases)

    rules = ALERTS.read_text()
    assert set(re.findall(r"alert: (\w+)", rules)) == set(
        re.findall(r'alertname="(\w+)"', cases.read_text())
    )
    served = request(daemon.rpc("metrics_start", port=0)["port"])[1]
    assert set(re.findall(r"penstock_\w+", rules)) <= set(re.findall(r"TYPE (\w+)", served))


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
