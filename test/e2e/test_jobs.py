"""The life of a job, and how rpc.py follows one."""

import signal
import subprocess
import time

import pytest

from harness.daemon import RpcError
from harness.jobs import running
from harness.memory import MIB
from harness.rpc_clients import OURS, run_client
from harness.serving import create_bdev, iostat
from harness.terminal import heed_interrupts, on_terminal
from harness.wait import TIMEOUT_S, wait_until

SIZE = 256 * MIB  # minutes, at the lowest rate
COPY = {"src_name": "from", "dst_name": "to"}


@pytest.fixture(autouse=True)
def _disks(daemon):
    for name in ("from", "to", "other"):
        create_bdev(daemon, "null", name, size=SIZE)


def states(daemon):
    return [job["state"] for job in daemon.rpc("bdev_get_jobs")]


def test_a_job_is_listed_and_its_rate_changes(daemon):
    with running(daemon, "bdev_copy", **COPY, mbytes_per_sec=1) as job:
        job.await_progress()
        listed = job.listed
        assert 0 < listed.pop("bytes_done") < SIZE
        assert listed == {
            "id": 1, "kind": "copy", "state": "running", "bytes_total": SIZE, "error": None,
            "mbytes_per_sec": 1, "call_id": 1, **COPY,
        }  # fmt: skip
        assert job.finish() is True
    assert job.listed == {**listed, "state": "done", "bytes_done": SIZE, "mbytes_per_sec": 0}


def test_a_job_is_never_ahead_of_its_rate(daemon):
    began = time.monotonic()
    with running(daemon, "bdev_copy", **COPY, mbytes_per_sec=20) as job:
        while (done := job.listed["bytes_done"]) < 4 * MIB:
            assert done <= (time.monotonic() - began + 0.021) * 20 * MIB
            time.sleep(0.01)


def test_a_cancelled_job_has_let_go_when_the_call_answers(daemon):
    with running(daemon, "bdev_copy", **COPY, mbytes_per_sec=1) as job:
        with pytest.raises(RpcError, match=r"by a copy \(job 1\)"):
            daemon.rpc("bdev_copy", **COPY)
        daemon.rpc("bdev_job_cancel", id=job.id)
        daemon.rpc("bdev_copy", **COPY)
        with pytest.raises(RpcError, match="incomplete: job 1 was cancelled"):
            job.call.result()
    assert states(daemon) == ["cancelled", "failed", "done"]
    assert "was cancelled" in job.listed["error"]
    for method, params in [("bdev_job_cancel", {}), ("bdev_job_set_rate", {"mbytes_per_sec": 1})]:
        with pytest.raises(RpcError, match="job 1 has ended"):
            daemon.rpc(method, id=1, **params)
        with pytest.raises(RpcError, match="there is no job 0"):
            daemon.rpc(method, id=0, **params)


def test_the_history_is_bounded_and_keeps_running_jobs(daemon):
    with running(daemon, "bdev_copy", **COPY, mbytes_per_sec=1):
        for _ in range(300):
            with pytest.raises(RpcError):
                daemon.rpc("bdev_copy", src_name="x" * 1000, dst_name="to")
        jobs = daemon.rpc("bdev_get_jobs")
    assert [job["id"] for job in jobs] == [1, *range(302 - 256, 302)]
    assert (jobs[-1]["state"], len(jobs[-1]["src_name"])) == ("failed", 256)


@pytest.mark.slow
def test_a_terminal_shows_progress_and_then_clears_it(daemon):
    with on_terminal(daemon, "bdev_copy", "from", "to", "-m", "1") as terminal:
        terminal.await_text(rb"job 1 \[\.+\] +0% .* of 256\.0 MiB +\d+:\d\d left")
        daemon.rpc("bdev_job_set_rate", id=1, mbytes_per_sec=16)
        terminal.await_text(rb"job 1 \[#+\.+\]")
        daemon.rpc("bdev_job_set_rate", id=1, mbytes_per_sec=0)
        terminal.await_text(rb"\r +\r$")
        assert terminal.process.wait(TIMEOUT_S) == 0
    assert states(daemon) == ["done"]


@pytest.mark.slow
def test_ctrl_c_cancels_its_own_job_only(daemon):
    """Two inflations of one volume differ in nothing but who asked."""
    create_bdev(daemon, "null", "base", size=4 * SIZE)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="lvs")
    daemon.rpc("bdev_lvol_clone_bdev", bdev="from", lvs_name="lvs", clone_name="c")
    inflate = ("bdev_lvol_inflate", "lvs/c", "-m", "1")
    with on_terminal(daemon, *inflate) as first:
        first.await_text(rb"job 1 \[")
        with (
            running(daemon, "bdev_copy", src_name="other", dst_name="to", mbytes_per_sec=1),
            on_terminal(daemon, *inflate) as second,
        ):
            second.await_text(rb"job 3 \[")
            second.press_ctrl_c()
            second.await_text(rb"was cancelled")
            assert second.process.wait(TIMEOUT_S) == 128 + signal.SIGINT
            outcomes = sorted((job["kind"], job["state"]) for job in daemon.rpc("bdev_get_jobs"))
    assert outcomes == [("copy", "running"), ("inflate", "cancelled"), ("inflate", "running")]
    assert daemon.rpc("bdev_get_jobs", id=1)[0]["state"] == "running"


@pytest.mark.slow
def test_a_pipe_gets_no_progress_but_an_interrupt_still_cancels(daemon):
    done = run_client(OURS, daemon.rpc_socket, "bdev_copy", "from", "to", "-m", "800")
    assert (done.stdout, done.stderr) == ("", "")
    refused = run_client(OURS, daemon.rpc_socket, "bdev_copy", "from", "none", status=1)
    assert '"req_id": 1\n' in refused.stdout
    command = [*OURS, "-s", daemon.rpc_socket, "bdev_copy", "other", "to", "-m", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=heed_interrupts) as client:
        wait_until(lambda: iostat(daemon, "other")["bytes_read"], "the copy to begin")
        client.send_signal(signal.SIGINT)
        assert client.communicate(timeout=TIMEOUT_S)[0] == b""
    assert states(daemon) == ["done", "failed", "cancelled"]
