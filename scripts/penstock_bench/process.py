"""Programs that are held to given cores, and that never outlive the benchmark."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .model import BenchError, core_list

PATIENCE_S = 120
POLL_S = 0.01
LOG_LINES = 5


def confined(command: Sequence[object], cores: tuple[int, ...]) -> list[str]:
    return ["setpriv", "--pdeathsig=KILL", "taskset", "-c", core_list(cores), *map(str, command)]


def _failure(command: Sequence[object], what: str, log: str) -> BenchError:
    last_words = " | ".join(log.strip().splitlines()[-LOG_LINES:])
    return BenchError(f"{Path(str(command[0])).name} {what}: {last_words}")


def output_of(
    command: Sequence[object], cores: tuple[int, ...], seconds: float = 0, cwd: Path | None = None
) -> str:
    """Runs a program that should take about that long."""
    try:
        done = subprocess.run(
            confined(command, cores), cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True,
            text=True, timeout=2 * seconds + PATIENCE_S, check=False,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise _failure(command, "did not end", "it was killed") from None
    if done.returncode:
        raise _failure(command, f"ended with status {done.returncode}", done.stderr or done.stdout)
    return done.stdout


@contextmanager
def server(
    command: Sequence[object], cores: tuple[int, ...], folder: Path, is_ready: Callable[[], bool]
) -> Iterator[subprocess.Popen[bytes]]:
    log = folder / "log"
    with log.open("ab") as stream:
        process = subprocess.Popen(
            confined(command, cores), stdin=subprocess.DEVNULL, stdout=stream, stderr=stream
        )
    try:
        deadline = time.monotonic() + PATIENCE_S
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise _failure(command, "did not start", log.read_text(errors="replace"))
            time.sleep(POLL_S)
        yield process
    finally:
        process.kill()
        process.wait()


def cpu_seconds(pid: int) -> float:
    """By the clock that clock_getcpuclockid() would give, which Python lacks."""
    return time.clock_gettime(~pid << 3 | 2)


def own_memory_bytes(pid: int) -> int:
    """Private pages and page tables. The guests' memory is theirs."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(x.split()[1]) << 10 for x in lines if x.startswith(("RssAnon", "VmPTE")))
