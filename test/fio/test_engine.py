"""The distribution's fio, running through our engine."""

import json
import os
import subprocess

import pytest

from harness.config import malloc, write_config
from harness.daemon import BUILD, SANITIZER_REPORT
from harness.host import CORES, mask
from harness.wait import TIMEOUT_S

ENGINE = BUILD / "fio/spdk_bdev"
# A sanitizer's library must come first.
PRELOAD = os.environ.get("PENSTOCK_FIO_PRELOAD", "")


@pytest.fixture
def fio(tmp_path):
    def run(calls, jobs, *, preload=True, settings="thread=1\nspdk_json_conf=config.json"):
        write_config(tmp_path / "config.json", calls)
        engine = "spdk_bdev" if preload else ENGINE
        (tmp_path / "job").write_text(f"[global]\nioengine={engine}\n{settings}\n{jobs}")
        environment = {**os.environ, "LD_PRELOAD": f"{PRELOAD} {ENGINE if preload else ''}"}
        done = subprocess.run(
            ["fio", "--output-format=json", "--output=out", "job"],
            cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S,
        )  # fmt: skip
        text = (tmp_path / "out").read_text()
        done.said = done.stderr + text
        assert done.returncode >= 0 and not SANITIZER_REPORT.search(done.said), done.said
        done.jobs = json.loads(text[text.index("{") :])["jobs"] if done.returncode == 0 else None
        return done

    return run


def moved_mib(done, direction):
    assert done.returncode == 0, done.said
    return [job[direction]["io_bytes"] / (1 << 20) for job in done.jobs]


@pytest.mark.parametrize("preload", [True, False], ids=["preloaded", "by_path"])
def test_jobs_verify_their_data(fio, preload):
    jobs = f"""
        spdk_core_mask={mask(CORES)}
        spdk_mem=512
        direct=1
        rw=randwrite
        verify=crc32c
        [deep]
        filename=A
        iodepth=64
        iodepth_batch=8
        bs=4k
        fsync=100
        [two-disks]
        filename=B:C
        iodepth=4
        bs=64k
        create_serialize=0
    """
    done = fio([malloc(name, 4) for name in "ABC"], jobs, preload=preload)
    assert moved_mib(done, "write") == moved_mib(done, "read") == [4, 8]


def test_a_later_job_finds_what_an_earlier_one_did(fio):
    jobs = """
        filename=A
        bs=64k
        iodepth=8
        verify=pattern
        [fill]
        rw=write
        verify_pattern=0x5a
        do_verify=0
        [trim]
        stonewall
        rw=trim
        verify=0
        size=1m
        [trimmed]
        stonewall
        rw=read
        verify_pattern=0x00
        size=1m
        [kept]
        stonewall
        rw=read
        verify_pattern=0x5a
        offset=1m
    """
    done = fio([malloc("A", 4)], jobs, settings="thread=1\nspdk_conf=config.json")
    assert moved_mib(done, "read") == [0, 0, 1, 3]


def test_writes_reach_the_file_through_a_slow_bdev(fio, tmp_path):
    image = tmp_path / "image"
    image.write_bytes(bytes(1 << 20))
    latencies = {
        f"{kind}_{op}_latency": 2000 for kind in ("avg", "p99") for op in ("read", "write")
    }
    calls = [
        ("bdev_aio_create", {"name": "File", "filename": str(image), "block_size": 512}),
        ("bdev_delay_create", {"name": "Slow", "base_bdev_name": "File", **latencies}),
    ]
    jobs = "[w]\nfilename=Slow\nrw=write\nbs=32k\niodepth=4\nbuffer_pattern=0x77\nend_fsync=1\n"
    done = fio(calls, jobs + "exec_prerun=/bin/true\nunlink=1")
    assert moved_mib(done, "write") == [1]
    assert done.jobs[0]["write"]["lat_ns"]["mean"] > 1_900_000
    assert image.read_bytes() == b"\x77" * (1 << 20)


def test_a_job_keeps_off_the_reactors_core(fio, tmp_path):
    done = fio(
        [malloc("A", 1)], "[j]\nfilename=A\nexec_postrun=grep Cpus_allowed: /proc/self/status"
    )
    assert moved_mib(done, "read") == [1]
    allowed = sorted(os.sched_getaffinity(0))
    found = (tmp_path / "j.postrun.txt").read_text().split()[1].replace(",", "")
    assert hex(int(found, 16)) == mask(allowed[:-1] or allowed)


@pytest.mark.parametrize(
    ("error", "words"), [("corrupt_data", "verify failed"), ("failure", "Input/output error")]
)
def test_a_fault_fails_the_job(fio, error, words):
    fault = {"io_type": "write", "error_type": error, "corrupt_offset": 999, "corrupt_value": 1}
    calls = [
        malloc("A", 1),
        ("bdev_error_create", {"base_name": "A"}),
        ("bdev_error_inject_error", {"name": "EE_A", **fault}),
    ]
    done = fio(calls, "[w]\nfilename=EE_A\nrw=write\niodepth=16\nverify=crc32c")
    assert done.returncode != 0
    assert words in done.said


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("spdk_json_conf=config.json\nfilename=A", "needs thread=1"),
        ("thread=1\nfilename=A", "needs spdk_json_conf"),
        ("thread=1\nspdk_json_conf=nope.json\nfilename=A", "nope.json"),
        ("thread=1\nspdk_json_conf=config.json\nfilename=B", "config.json makes no such bdev"),
        ("thread=1\nspdk_json_conf=config.json\nfilename=A\nspdk_core_mask=0", "spdk_core_mask: "),
        ("thread=1\nspdk_json_conf=config.json\nfilename=A\nbs=100", "Invalid argument"),
        ("thread=1\nfilename=A\nspdk_conf=config.json\n[first]\n[global]\nspdk_conf=x", "the same"),
    ],
)
def test_a_wrong_job_is_told_why(fio, settings, words):
    done = fio([malloc("A", 1)], "[job]", settings=settings)
    assert done.returncode != 0
    assert words in done.said
