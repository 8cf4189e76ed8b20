"""Shorthand for tests of jobs."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from harness.daemon import Daemon
from harness.wait import wait_until


class Job:
    """A job, and the call that waits for it."""

    def __init__(self, daemon: Daemon, job_id: int, call: "Future[Any]") -> None:
        self.daemon, self.id, self.call = daemon, job_id, call

    @property
    def listed(self) -> dict[str, Any]:
        (job,) = self.daemon.rpc("bdev_get_jobs", id=self.id)
        return dict(job)

    def await_progress(self) -> None:
        wait_until(lambda: self.listed["bytes_done"], "the job to advance")

    def finish(self) -> Any:
        """Lifts its limit, and returns the call's result."""
        self.daemon.rpc("bdev_job_set_rate", id=self.id, mbytes_per_sec=0)
        return self.call.result()


@contextmanager
def in_background(daemon: Daemon, method: str, **params: Any) -> Iterator["Future[Any]"]:
    pool = ThreadPoolExecutor(1)
    try:
        yield pool.submit(daemon.rpc, method, **params)
    finally:
        pool.shutdown(wait=False)  # the call ends with the daemon at the latest


@contextmanager
def running(daemon: Daemon, method: str, **params: Any) -> Iterator[Job]:
    """Makes a call, and gives the job that it begins."""
    last_id = max((job["id"] for job in daemon.rpc("bdev_get_jobs")), default=0)

    def new_jobs() -> list[dict[str, Any]]:
        return [job for job in daemon.rpc("bdev_get_jobs") if job["id"] > last_id]

    with in_background(daemon, method, **params) as call:
        yield Job(daemon, wait_until(new_jobs, "the job to begin")[0]["id"], call)
