"""Following a call that is a job: a progress bar on a terminal, and Ctrl-C to cancel it.

The daemon lists each job with the id of the request that began it. A random id therefore tells our
job from any other, even from one on the same disk.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
import uuid
from collections.abc import Iterator
from typing import Any

from .client import Client, ClientError, Params, RpcError
from .text import printable

MAX_BAR_WIDTH = 40
DEFAULT_COLUMNS = 80


def call_as_job(client: Client, method: str, params: Params) -> Any:
    """Client.call(). After a Ctrl-C it waits for the job's end, and raises KeyboardInterrupt."""
    with client.sibling() as second, _Follower(second).following() as follower:
        try:
            result = client.call(method, params, call_id=follower.call_id, meanwhile=follower.look)
        except RpcError as error:
            if not follower.interrupted:
                raise
            follower.last_words = str(error.message)
            raise KeyboardInterrupt from None
        if follower.interrupted:
            follower.last_words = "The job was done before it could be cancelled."
            raise KeyboardInterrupt
    return result


def _size(count: float) -> str:
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} PiB"


def _line(job: Params, seconds: float, columns: int) -> str:
    done, total = job["bytes_done"], job["bytes_total"]
    share = done / total if total else 0
    figures = f" {int(share * 100):3}%  {_size(done)} of {_size(total)}"
    if done:
        minutes, rest = divmod(round(seconds * (total - done) / done), 60)
        figures += f"  {minutes}:{rest:02} left"
    head = f"job {job['id']} "
    width = max(min(columns - len(head) - 50, MAX_BAR_WIDTH), 5)
    return f"{head}[{'#' * int(share * width):.<{width}}]{figures}"[: columns - 1]


class _Follower:
    def __init__(self, client: Client) -> None:
        self.call_id = uuid.uuid4().hex
        self.interrupted = False
        self.last_words = ""
        self._client = client
        self._began = time.monotonic()
        self._job: Params | None = None
        self._shown_width = 0

    @contextlib.contextmanager
    def following(self) -> Iterator[_Follower]:
        catches = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if catches:
            signal.signal(signal.SIGINT, self._interrupt)
        try:
            yield self
        finally:
            if catches:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            if self._shown_width:
                self._show("")
            if self.last_words:
                print(printable(self.last_words), file=sys.stderr)

    def _interrupt(self, *_: object) -> None:
        """A second Ctrl-C does not wait."""
        if self.interrupted:
            raise KeyboardInterrupt
        self.interrupted = True

    def look(self) -> bool:
        """Returns whether the job has been seen to advance."""
        if not self.interrupted and not sys.stderr.isatty():
            return False
        before = self._job
        try:
            jobs = self._client.call("bdev_get_jobs", {"id": before["id"]} if before else None)
        except ClientError:
            # A daemon that knows no jobs, or is stopping. The call itself will tell.
            if self.interrupted:
                raise KeyboardInterrupt from None
            return False
        job = self._job = next((job for job in jobs if job.get("call_id") == self.call_id), None)
        if not job:
            return False
        if self.interrupted:
            with contextlib.suppress(RpcError):  # it has just ended
                self._client.call("bdev_job_cancel", {"id": job["id"]})
        else:
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or DEFAULT_COLUMNS
            self._show(_line(job, time.monotonic() - self._began, columns))
        return not before or job["bytes_done"] > before["bytes_done"]

    def _show(self, line: str) -> None:
        print(f"\r{line:{self._shown_width}}\r", end="", file=sys.stderr, flush=True)
        self._shown_width = len(line)
