"""Workloads that prove a guest's disk keeps its data, whatever kind of device it is."""

import hashlib
import itertools
import json
import shlex
import signal
from contextlib import contextmanager
from pathlib import Path

from guest.rig import Guest
from guest.rig.cache import output_of
from harness.serving import iostat
from harness.wait import wait_until

MIB = 1 << 20
EXT4_MODULES = ("crc32c_generic", "ext4")
FIO_MIB_PER_JOB = 8
FIO_JOBS = 2
GUEST_PATIENCE_S = 600

_seeds = itertools.count(1)


def empty_image(path: Path, size_mib: int) -> Path:
    with path.open("xb") as image:
        image.truncate(size_mib * MIB)
    return path


def fio_arguments(target: str | Path, block_bytes: int, seed: int) -> list[str]:
    """Random writes of mixed sizes, each with a checksum, in a region for each job.

    With a new seed, what an earlier run left on the disk does not pass for this run's data.
    """
    return [
        "fio", "--name=verify", f"--filename={target}", "--rw=randwrite", "--verify=crc32c",
        f"--bssplit={block_bytes}/40:12k/30:64k/25:512k/5", f"--numjobs={FIO_JOBS}",
        f"--size={FIO_MIB_PER_JOB}m", f"--offset_increment={FIO_MIB_PER_JOB}m",
        f"--randseed={seed}", "--allow_file_create=0",
        "--verify_fatal=1", "--verify_state_save=0", "--group_reporting", "--output-format=json",
    ]  # fmt: skip


def _verified_bytes(fio_output: str) -> int:
    (job,) = json.loads(fio_output[fio_output.index("{") :])["jobs"]
    assert job["error"] == 0, fio_output
    return job["read"]["io_bytes"]


def fio_verify(guest: Guest, device: str, image: Path | None, block_bytes: int = 512) -> None:
    """Writes and verifies from both of the guest's CPUs, then verifies in the host's file."""
    seed = next(_seeds)
    in_guest = ["--ioengine=libaio", "--direct=1", "--iodepth=32", "--end_fsync=1"]
    in_guest += ["--cpus_allowed=0,1", "--cpus_allowed_policy=split"]
    verified = _verified_bytes(
        guest.output(shlex.join(fio_arguments(device, block_bytes, seed) + in_guest))
    )
    assert verified >= FIO_JOBS * FIO_MIB_PER_JOB * MIB * 0.9
    if image:
        on_host = output_of(*fio_arguments(image, block_bytes, seed), "--verify_only")
        assert _verified_bytes(on_host) == verified


def ext4_round_trip(guest: Guest, device: str, image: Path | None) -> None:
    """Makes a file system, and finds a file in it after a new mount and in the host's file."""
    first = next(_seeds) * 10**8
    last = first + 300_000
    expected = "".join(f"{number}\n" for number in range(first, last + 1))
    digest = guest.output(f"""
        mkfs.ext4 -q -F {device} > /dev/null
        mount -t ext4 {device} /mnt
        seq {first} {last} > /mnt/numbers
        umount /mnt
        blockdev --flushbufs {device}
        mount -t ext4 -o ro {device} /mnt
        md5sum < /mnt/numbers
        umount /mnt
    """)
    assert digest.split()[0] == hashlib.md5(expected.encode()).hexdigest()
    if image:
        output_of("e2fsck", "-f", "-n", image)
        in_image = output_of("debugfs", "-R", "cat /numbers", image)
        assert hashlib.md5(in_image.encode()).hexdigest() == digest.split()[0]


def fio_jobs(job):
    job.signal(signal.SIGINT)
    output = job.wait(check=False).output
    return json.JSONDecoder().raw_decode(output, output.index("{"))[0]["jobs"]


@contextmanager
def verifying(guest, devices):
    """Overwrites each device again and again, and checks every block soon after writing it."""
    guest.wait_until(" && ".join(f"[ -b {device} ]" for device in devices))
    # On a busy host, a restart can outlast the SCSI driver's patience.
    guest.run("for t in /sys/block/sd*/device/timeout; do [ ! -e $t ] || echo 600 > $t; done")
    job = guest.start(
        "exec fio --thread --rw=randwrite --bs=8k --size=1m --ioengine=libaio --direct=1"
        " --iodepth=8 --verify=crc32c --verify_backlog=16 --verify_fatal=1 --verify_state_save=0"
        " --time_based --runtime=1h --output-format=json "
        + " ".join(f"--name={device} --filename={device}" for device in devices)
    )
    yield
    results = fio_jobs(job)
    assert [result["error"] for result in results] == [0] * len(devices)
    assert all(result["read"]["total_ios"] > 32 for result in results)
    assert "I/O error" not in guest.output("dmesg")


def wait_for_io(daemon, bdevs):
    for bdev in bdevs:
        start = iostat(daemon, bdev)

        def moved(bdev=bdev, start=start):
            now = iostat(daemon, bdev)
            return all(now[ops] >= start[ops] + 16 for ops in ("num_read_ops", "num_write_ops"))

        wait_until(moved, f"reads and writes on {bdev}", GUEST_PATIENCE_S)
