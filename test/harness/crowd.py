"""Many guests at full speed, through test/tools/crowd. They check statuses, but no data."""

import json
import os
import select
import subprocess
from pathlib import Path
from typing import NamedTuple, Self

from harness.daemon import BUILD, Daemon
from harness.serving import create_bdev, serve_blk
from harness.wait import TIMEOUT_S


class Tally(NamedTuple):
    requests: int
    iops: float
    mean_us: float
    max_us: float


class Crowd:
    """Crowd("depth=8", path, ...): the words are those at the head of test/tools/crowd/main.c."""

    def __init__(self, *words: str | Path, core: int | None = None) -> None:
        self.process = subprocess.Popen(
            [BUILD / "test" / "crowd", *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if core is not None:
            os.sched_setaffinity(self.process.pid, {core})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.communicate()

    def sample(self, command: str = "") -> list[Tally]:
        """What each guest has done since the last sample. The first waits for all to connect."""
        assert self.process.stdin
        assert self.process.stdout
        print(command, file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], TIMEOUT_S)[0]:
            raise TimeoutError("the crowd does not answer")
        line = self.process.stdout.readline()
        assert line, f"the crowd has exited with status {self.process.wait()}"
        reply = json.loads(line)
        return [
            Tally(
                guest["count"],
                guest["count"] * 1e9 / reply["ns"],
                guest["total_ns"] / max(guest["count"], 1) / 1e3,
                guest["max_ns"] / 1e3,
            )
            for guest in reply["guests"]
        ]

    def rest(self) -> list[Tally]:
        """Waits for every answer, and leaves the guests connected and silent."""
        return self.sample("rest")


def serve_many(daemon: Daemon, count: int, kind: str = "null") -> list[Path]:
    """Bdevs d0, d1... on controllers c0, c1..."""
    return [serve_blk(daemon, create_bdev(daemon, kind, f"d{n}"), f"c{n}") for n in range(count)]
