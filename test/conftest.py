"""Fixtures for every test that runs the daemon."""

import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness.daemon import Daemon  # noqa: E402

# A shell ignores SIGINT in a background job, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def new_daemon() -> Iterator[Callable[..., Daemon]]:
    """new_daemon(*flags) gives a daemon that has its folder but is not started yet.

    At teardown each one must stop on SIGTERM with status 0 and no sanitizer report.
    """
    with ExitStack() as cleanup:

        def create(*flags: str | Path) -> Daemon:
            created = Daemon(*flags)
            cleanup.callback(created.close)
            # pytest shows this only when the test fails.
            cleanup.callback(lambda: print(f"--- log of {created.dir}\n{created.log}"))
            return created

        yield create


@pytest.fixture
def start_daemon(new_daemon: Callable[..., Daemon]) -> Callable[..., Daemon]:
    """start_daemon(*flags) gives a daemon that answers RPCs."""

    def start(*flags: str | Path) -> Daemon:
        started = new_daemon(*flags)
        started.start()
        return started

    return start


@pytest.fixture
def daemon(start_daemon: Callable[..., Daemon]) -> Daemon:
    """A running daemon with default flags."""
    return start_daemon()


@pytest.fixture(params=[False, True], ids=["split_ring", "packed_ring"])
def packed(request: pytest.FixtureRequest) -> bool:
    """Runs the test once on each kind of ring."""
    return bool(request.param)


@pytest.fixture
def small_folder(tmp_path: Path) -> Iterator[Path]:
    """A file system of 12 MiB, mounted in a name space that ends with the test."""
    script = 'mount -t tmpfs -o size=12m none "$0" && echo mounted && read -r _'
    command: list[str | Path] = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        tmp_path,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        assert holder.stdout.readline() == b"mounted\n"
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")
