"""A progress bar on a terminal, and following a call that is a job, which Ctrl-C cancels.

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
from .sizes import readable_size
from .text import printable

MIN_BAR_WIDTH = 5
MAX_BAR_WIDTH = 40
FIGURES_WIDTH = 50
REDRAW_S = 0.05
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


def await_job(client: Client, job_id: int) -> None:
    """Follows a job until it is ready or has ended. Raises ClientError unless that went well."""
    with Bar(f"job {job_id}") as bar:
        while (job := client.call("bdev_get_jobs", {"id": job_id})[0])["state"] == "running":
            bar.show(job["bytes_done"], job["bytes_total"])
            time.sleep(REDRAW_S)
    if job["error"]:
        raise ClientError(f"job {job_id} did not finish: {job['error']}")


def await_own_job(client: Client, job_id: int) -> None:
    """The same for one that this command has begun, and that Ctrl-C therefore cancels."""
    try:
        await_job(client, job_id)
    except KeyboardInterrupt:
        # The first connection may be in the middle of a reply.
        with client.sibling() as second:
            try:
                second.call("bdev_job_cancel", {"id": job_id})
                note(f"job {job_id} was cancelled")
            except RpcError as error:
                note(str(error.message))
        raise


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


class Bar:
    """Progress on standard error, if that is a terminal. It is wiped at the end."""

    def __init__(self, title: str) -> None:
        self.title = title
        self._began = time.monotonic()
        self._due = 0.0
        self._shown_width = 0

    def __enter__(self) -> Bar:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown_width:
            self._draw("")

    def show(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now < self._due or not sys.stderr.isatty():
            return
        self._due = now + REDRAW_S
        share = done / total if total else 0
        figures = f" {int(share * 100):3}%  {readable_size(done)} of {readable_size(total)}"
        if done:
            minutes, rest = divmod(round((now - self._began) * (total - done) / done), 60)
            figures += f"  {minutes}:{rest:02} left"
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or DEFAULT_COLUMNS
        head = printable(self.title)[: max(columns - FIGURES_WIDTH - MIN_BAR_WIDTH, 10)] + " "
        width = max(min(columns - len(head) - FIGURES_WIDTH, MAX_BAR_WIDTH), MIN_BAR_WIDTH)
        self._draw(f"{head}[{'#' * int(share * width):.<{width}}]{figures}"[: columns - 1])

    def _draw(self, line: str) -> None:
        print(f"\r{line:{self._shown_width}}\r", end="", file=sys.stderr, flush=True)
        self._shown_width = len(line)


class _Follower:
    def __init__(self, client: Client) -> None:
        self.call_id = uuid.uuid4().hex
        self.interrupted = False
        self.last_words = ""
        self._client = client
        self._job: Params | None = None
        self._bar = Bar("job")

    @contextlib.contextmanager
    def following(self) -> Iterator[_Follower]:
        catches = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if catches:
            signal.signal(signal.SIGINT, self._interrupt)
        try:
            with self._bar:
                yield self
        finally:
            if catches:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            if self.last_words:
                note(self.last_words)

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
            self._bar.title = f"job {job['id']}"
            self._bar.show(job["bytes_done"], job["bytes_total"])
        return not before or job["bytes_done"] > before["bytes_done"]
