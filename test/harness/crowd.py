"""Many guests at full speed, through penstock-perf. They check statuses, but no data."""

import subprocess
from pathlib import Path
from typing import Self

from harness.daemon import BUILD, Daemon
from harness.host import CORES, mask
from harness.serving import create_bdev, serve_blk
from harness.wait import TIMEOUT_S, freeze, wait_until


class Crowd:
    """A guest on each socket, which reads and sleeps on interrupts. `flags` are penstock-perf's."""

    def __init__(self, daemon: Daemon, paths: list[Path], *flags: object) -> None:
        self._daemon = daemon
        self._names = [path.name for path in paths]
        command = [
            BUILD / "bin/penstock-perf", "--no-huge", "-m", mask(CORES[-1:]), "--interrupts",
            "-w", "randread", "-o", 4096, "-t", 100 * TIMEOUT_S, "-S", 0, "-k", 0,
            *flags, *(f"--vhost-blk={path}" for path in paths),
        ]  # fmt: skip
        self._process = subprocess.Popen(list(map(str, command)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        status = self._process.poll()
        self._process.kill()
        self._process.wait()
        assert status is None, "the crowd has failed"

    def _requests(self) -> list[int]:
        assert self._process.poll() is None, "the crowd has failed"
        queues = {each["ctrlr"]: each["queues"] for each in self._daemon.rpc("queue_get_stats")}
        return [sum(queue["requests"] for queue in queues[name]) for name in self._names]

    def wait_for_requests(self, count: int = 1) -> None:
        """Until every guest has sent that many more."""
        before = self._requests()
        wait_until(
            lambda: all(
                now >= earlier + count
                for now, earlier in zip(self._requests(), before, strict=True)
            ),
            "every guest to be served",
        )

    def rest(self) -> None:
        """Leaves the guests connected and silent."""
        freeze(self._process.pid)


def serve_many(daemon: Daemon, count: int, kind: str = "null") -> list[Path]:
    """Bdevs d0, d1... on controllers c0, c1..."""
    return [serve_blk(daemon, create_bdev(daemon, kind, f"d{n}"), f"c{n}") for n in range(count)]
