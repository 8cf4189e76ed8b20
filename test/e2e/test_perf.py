"""penstock-perf: its workloads, its sums, its verdicts and its flags."""

import json
import signal
import struct
import subprocess
from pathlib import Path

import pytest

from harness.config import malloc, write_config
from harness.daemon import BUILD, SANITIZER_REPORT
from harness.host import CORES, mask
from harness.nvme_host import NQN
from harness.nvme_tcp_host import serve_tcp
from harness.serving import create_bdev
from harness.survival import delay
from harness.wait import TIMEOUT_S, freeze, wait_until

LOAD = ["-q", "8", "-o", "4096", "-w", "verify", "-t", "0.1"]
UNTIL_STOPPED = ["-t", str(10 * TIMEOUT_S)]
FAULTY = [malloc("A", 1), ("bdev_error_create", {"base_name": "A"})]


class Run:
    """Later flags override those of LOAD."""

    def __init__(self, folder, calls, flags):
        config = ["--json", write_config(folder / "config.json", calls)] if calls else []
        self._log, self._json = folder / "log", folder / "results.json"
        self._json.unlink(missing_ok=True)
        command = [BUILD / "bin/penstock-perf", "--no-huge", "--output-json", self._json]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *config, *LOAD, *flags], stdout=log, stderr=log, cwd=folder
            )

    @property
    def said(self):
        return self._log.read_text()

    def wait(self, status=0):
        assert self.process.wait(TIMEOUT_S) == status, self.said
        assert not SANITIZER_REPORT.search(self.said)
        return json.loads(self._json.read_text()) if self._json.exists() else None

    def wait_for_requests(self, count):
        """Goes by the progress lines, which the run must have asked for."""

        def so_far():
            rows = [line.split() for line in self.said.splitlines() if line.endswith(" MiB/s")]
            ends = [float(row[0]) for row in rows]
            spans = zip([0, *ends], ends, rows, strict=False)
            return sum((end - start) * float(row[2]) for start, end, row in spans)

        wait_until(lambda: so_far() >= count or self.process.poll() is not None, "some requests")

    def stop_after(self, count, status=0):
        self.wait_for_requests(count)
        self.process.send_signal(signal.SIGINT)
        return self.wait(status)


@pytest.fixture
def perf(tmp_path):
    runs = []

    def start(calls, *flags):
        runs.append(Run(tmp_path, calls, flags))
        return runs[-1]

    yield start
    for run in runs:
        run.process.kill()
        run.process.wait()


@pytest.fixture
def endless(perf):
    return lambda calls, *flags: perf(calls, *UNTIL_STOPPED, "-S", "0.1", *flags)


def inject(io_type, error_type, **params):
    fault = {"name": "EE_A", "io_type": io_type, "error_type": error_type, **params}
    return [*FAULTY, ("bdev_error_inject_error", fault)]


def serve(daemon, kind):
    method, params = malloc("Ram", 1)
    daemon.rpc(method, **params)
    if kind == "blk":
        daemon.rpc("vhost_create_blk_controller", ctrlr="c", dev_name="Ram", packed_ring=True)
    else:
        daemon.rpc("vhost_create_scsi_controller", ctrlr="c")
        daemon.rpc(
            "vhost_scsi_controller_add_target", ctrlr="c", scsi_target_num=0, bdev_name="Ram"
        )
    return [f"--vhost-{kind}", daemon.socket_path("c")]


def test_every_unclaimed_bdev_is_verified_on_every_core(endless):
    run = endless([*FAULTY, malloc("B", 1)], "-m", mask(CORES), "-C")
    results = run.stop_after(10_000)
    jobs = results["jobs"]
    assert [(job["name"], job["core"]) for job in jobs] == [
        (name, core) for name in ("EE_A", "B") for core in CORES
    ]
    assert results["total"]["requests"] == sum(job["requests"] for job in jobs) > 0
    assert results["total"]["errors"] == 0
    assert "\nTotal " in run.said


@pytest.mark.slow
def test_bursts_over_nvme_tcp_are_verified(daemon, endless):
    """A connection leaves epoll during a burst, and must be back for the one after the pause."""
    address = serve_tcp(daemon, delay(daemon, create_bdev(daemon), 5000, 5000))
    attach = ("bdev_nvme_attach_controller", {"name": "Net", "subnqn": NQN, **address})
    results = endless([attach], "-q", "64", "-o", "131072").stop_after(1000)
    assert results["total"]["errors"] == 0


@pytest.mark.parametrize("io_type", ["read", "write"])
def test_verify_finds_one_flipped_bit(endless, io_type):
    run = endless(inject(io_type, "corrupt_data", corrupt_offset=4001, corrupt_value=4))
    assert run.wait(1)["total"]["errors"] == 1
    assert "EE_A: verify: byte 4001 reads" in run.said


def test_verify_finds_that_a_null_bdev_keeps_nothing(endless):
    run = endless([("bdev_null_create", {"name": "N", "num_blocks": 2048, "block_size": 512})])
    run.wait(1)
    assert "N: verify: byte" in run.said


def test_verify_finds_data_that_changed_after_it_was_read_back(endless, tmp_path):
    image = tmp_path / "image"
    image.write_bytes(bytes(1 << 20))
    run = endless([("bdev_aio_create", {"name": "F", "filename": "image", "block_size": 512})])
    run.wait_for_requests(2000)
    with image.open("r+b", buffering=0) as file:
        # One try could land between a read and the write that follows it.
        def spoil():
            file.seek(0)
            file.write(bytes(4096))
            return run.process.poll() is not None

        wait_until(spoil, "verify to notice")
    run.wait(1)
    assert "F: verify: byte" in run.said


def test_a_failed_request_ends_the_run_unless_told_otherwise(endless):
    run = endless(inject("write", "failure", num=3))
    run.wait(1)
    assert "EE_A: a write at byte 0 failed: Input/output error" in run.said
    results = endless(inject("write", "failure", num=3), "-f").stop_after(2000, status=1)
    assert results["total"]["errors"] == 3


def test_a_request_that_never_returns_is_reported(endless):
    run = endless(inject("write", "pending"), "-q", "1", "-k", "0.1")
    run.wait(1)
    assert "EE_A: no request has come back" in run.said


@pytest.mark.parametrize("workload", ["write", "randwrite", "write_zeroes", "unmap", "read"])
def test_a_workload_does_what_it_says_within_its_span(endless, tmp_path, workload):
    before = b"\x11" * (128 << 10)
    (tmp_path / "image").write_bytes(before)
    calls = [("bdev_aio_create", {"name": "F", "filename": "image", "block_size": 512})]
    endless(calls, "-w", workload, "--span", "64K").stop_after(1000)
    after = (tmp_path / "image").read_bytes()
    blocks = {after[at : at + 4096] for at in range(0, 64 << 10, 4096)}
    assert after[64 << 10 :] == before[64 << 10 :]
    if workload.endswith("write"):
        assert not blocks & {bytes(4096), before[:4096]}
    else:
        assert blocks == {before[:4096] if workload == "read" else bytes(4096)}


@pytest.mark.slow
def test_the_percentiles_show_a_slow_tail(perf):
    latencies = {"avg_read_latency": 200, "p99_read_latency": 50_000}
    latencies |= {"avg_write_latency": 0, "p99_write_latency": 0}
    slow = ("bdev_delay_create", {"name": "Slow", "base_bdev_name": "A", **latencies})
    # Not ended by a signal, at which the bdev would stop delaying.
    total = perf([malloc("A", 1), slow], "-w", "randread", "-t", "2").wait()["total"]
    times = total["latency_us"]
    ordered = [times[name] for name in ("min", "p50", "p90", "p99", "p99.9", "p99.99", "max")]
    assert ordered == sorted(ordered)
    assert 190 < times["p50"] < 49_000 < times["p99.9"]
    assert total["iops"] == pytest.approx(total["requests"] / total["seconds"])
    assert total["mib_per_second"] == pytest.approx(total["iops"] / 256)


@pytest.mark.parametrize("kind", ["blk", "scsi"])
def test_a_vhost_user_target_is_verified(endless, daemon, kind, packed):
    flags = [*serve(daemon, kind), *["--packed"] * packed, "-m", mask(CORES), "-C", "-q", "64"]
    assert endless([], *flags).stop_after(2000)["total"]["errors"] == 0


def queue_stats(daemon):
    (controller,) = daemon.rpc("queue_get_stats")
    return max(controller["queues"], key=lambda queue: queue["requests"])


@pytest.mark.parametrize("kind", ["blk", "scsi"])
@pytest.mark.parametrize("shape", [[], ["--direct-descriptors"]], ids=["indirect", "direct"])
@pytest.mark.slow
def test_scattered_requests_are_verified_by_interrupt(endless, daemon, kind, packed, shape):
    flags = [*serve(daemon, kind), *["--packed"] * packed, *shape, "--interrupts", "--queues", "2"]
    run = endless([], *flags, "-o", "16K", "--scatter", "3000")
    run.wait_for_requests(1000)
    assert queue_stats(daemon)["interrupts"] > 0
    results = run.stop_after(0)
    assert (len(results["jobs"]), results["total"]["errors"]) == (2, 0)


def test_verify_names_the_disks_byte_in_a_scattered_request(endless):
    fault = inject("read", "corrupt_data", corrupt_offset=4001, corrupt_value=4)
    run = endless(fault, "--scatter", "1500")
    run.wait(1)
    assert "EE_A: verify: byte 4001 reads" in run.said


def test_a_vhost_user_target_meets_the_shape_of_linux_under_qemu(endless, daemon):
    run = endless([], *serve(daemon, "blk"), "-w", "read", "-q", "1", "-o", "8K", "--scatter", "4K")
    run.wait_for_requests(1)
    freeze(run.process.pid)
    assert "inflight" in Path(f"/proc/{daemon.pid}/maps").read_text()
    (memory,) = [
        link.read_bytes()
        for link in Path(f"/proc/{run.process.pid}/fd").iterdir()
        if "penstock-virtio" in str(link.readlink())
    ]
    address, length, flags, _ = struct.unpack_from("<QIHH", memory)
    assert (length, flags) == (4 * 16, 4)
    _, first, second, _ = struct.iter_unpack("<QIHH", memory[address - (4 << 30) :][:length])
    assert (first[0] - second[0], first[1], second[1]) == (4096, 4096, 4096)


def test_a_rate_is_offered_whatever_the_disk_could_do(perf):
    disks = ["-T", "A", "-T", "B", "--disk-rate", "20"]
    run = perf([malloc("A", 1), malloc("B", 1)], *disks, "--rate", "1000", "-t", "0.5")
    for job, rate in zip(run.wait()["jobs"], (1000, 20), strict=True):
        expected = rate * job["seconds"]
        assert job["requests"] < 1.5 * expected + 30
        assert job["requests"] or rate < 1000


def test_an_arrival_that_waits_for_its_turn_counts_that_wait(perf):
    latencies = {
        f"{kind}_{op}_latency": 2000 for kind in ("avg", "p99") for op in ("read", "write")
    }
    slow = ("bdev_delay_create", {"name": "Slow", "base_bdev_name": "A", **latencies})
    flags = ["-T", "Slow", "--disk-depth", "1", "-w", "read", "--rate", "100000", "-t", "0.4"]
    total = perf([malloc("A", 1), slow], *flags).wait()["total"]
    # One at a time, and each has waited for nearly all before it.
    assert total["iops"] <= 510
    assert total["latency_us"]["max"] >= 1500 * total["requests"]


def test_the_processor_time_of_another_process_is_reported(perf):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        run = perf([malloc("A", 1)], "--cpu-of", str(idle.pid))
        assert run.wait()["cpu_percent"] < 20
    assert f"Process {idle.pid} used" in run.said


@pytest.mark.parametrize("kind", ["blk", "scsi"])
def test_the_target_counts_what_is_reported(endless, daemon, kind):
    flags = [*serve(daemon, kind), "-w", "randrw", "-M", "70", "-q", "128"]
    results = endless([], *flags).stop_after(5000)
    (stats,) = daemon.rpc("bdev_get_iostat")["bdevs"]
    served = stats["num_read_ops"] + stats["num_write_ops"]
    assert served == results["total"]["requests"] + results["depth"]
    assert stats["num_read_ops"] / served == pytest.approx(0.7, abs=0.06)


@pytest.mark.parametrize("segment", ["16K", "4K"])
def test_a_vfio_user_target_is_verified_by_the_driver_alone(endless, daemon, segment):
    method, params = malloc("Ram", 1)
    nqn = "nqn.2024-01.org.example:perf"
    address = {"trtype": "VFIOUSER", "traddr": str(daemon.dir), "trsvcid": "0"}
    daemon.rpc(method, **params)
    daemon.rpc("nvmf_create_transport", trtype="VFIOUSER")
    daemon.rpc("nvmf_create_subsystem", nqn=nqn)
    daemon.rpc("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": "Ram"})
    daemon.rpc("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address)
    flags = ["--nvme", daemon.dir, "-m", mask(CORES), "-C", "-q", "32", "-o", "16K"]
    total = endless([], *flags, "--scatter", segment).stop_after(2000)["total"]
    (stats,) = daemon.rpc("bdev_get_iostat")["bdevs"]
    assert stats["num_read_ops"] + stats["num_write_ops"] >= total["requests"] > 0


def test_a_target_that_dies_ends_the_run(endless, daemon):
    run = endless([], *serve(daemon, "blk"))
    run.wait_for_requests(1)
    daemon.kill()
    run.wait(1)
    assert "closed the connection" in run.said


def test_a_name_cannot_command_the_terminal(perf, daemon):
    flag, socket = serve(daemon, "blk")
    link = daemon.dir / "a\x1b[2Jb"
    link.symlink_to(socket)
    run = perf([], flag, link)
    assert run.wait()["jobs"][0]["name"] == str(link)
    assert "a\\x1b[2Jb " in run.said
    assert "\x1b" not in run.said


def test_the_time_ends_a_run(perf):
    total = perf([malloc("A", 1)], "-w", "flush", "--warmup", "0.05").wait()["total"]
    assert total["seconds"] >= 0.099


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-q", "0"], "-q/--depth: '0' is not a number from 1 to 4096"),
        (["-o", "4KB"], "'4KB' is not a size"),
        (["-o", "2G"], "is the most"),
        (["-o", "1G"], "buffers may take 1 GiB"),
        (["-o", "1000"], "-o must be a multiple of its 512-byte blocks"),
        (["-o", "1M"], "lower -o or -q"),
        (["-t", "nan"], "is not a time"),
        (["-t", "0"], "-t is needed"),
        (["-w", "reset"], "no workload 'reset'"),
        (["-w", "randrw"], "needs -M"),
        (["--scatter", "2"], "may have 1024 segments; raise --scatter"),
        (["--rate", "0"], "'0' is not a rate"),
        (["--disk-rate", "5"], "must follow the flag that names a disk"),
        (["-T", "EE_A", "--disk-depth", "9"], "the --disk-depth of EE_A is more than -q"),
        (["--cpu-of", "99999999"], "there is no process 99999999"),
        (["-T", "Nope"], "Nope"),
        (["-T", "A"], "bdev A is claimed"),
        (["-T", "EE_A", "-T", "EE_A"], "named twice"),
        (["--vhost-blk", "nothing"], "nothing: cannot connect"),
        (["--vhost-scsi", "nothing", "-w", "unmap"], "-w unmap is for bdevs"),
        (["--nvme", "nonsense"], "nonsense"),
        (["--output-json", "no/folder"], "cannot write no/folder"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_is_named(perf, flags, words):
    run = perf(FAULTY, *flags)
    run.wait(1)
    assert words in run.said
