"""Fixtures for tests with a guest. A boot costs seconds, so let a file's tests share one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

import pytest

pytest.register_assert_rewrite("guest.checks")

from guest.rig import Guest  # noqa: E402
from harness.daemon import Daemon  # noqa: E402

_live: list[Guest | Daemon] = []


def _booter() -> Iterator[Callable[..., Guest]]:
    with ExitStack() as cleanup:

        def boot(*arguments, **options) -> Guest:
            guest = cleanup.enter_context(Guest(*arguments, **options))
            _live.append(guest)
            cleanup.callback(_live.remove, guest)
            return guest

        yield boot


@pytest.fixture
def boot() -> Iterator[Callable[..., Guest]]:
    """boot(...) takes Guest's arguments, and gives a guest that lasts for this test."""
    yield from _booter()


@pytest.fixture(scope="module")
def shared_boot() -> Iterator[Callable[..., Guest]]:
    """Like boot, for a guest that lasts for the file."""
    yield from _booter()


@pytest.fixture(scope="module")
def shared_daemon() -> Iterator[Daemon]:
    """Like daemon, but it lasts for the file."""
    with closing(Daemon()) as daemon:
        daemon.start()
        _live.append(daemon)
        yield daemon
        _live.remove(daemon)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A failure comes with the logs of the guests and of the shared daemon."""
    report = yield
    for source in _live if report.failed else ():
        if isinstance(source, Guest):
            report.sections.append(("guest", source.vm.log + source.vm.console[-8000:]))
        else:
            report.sections.append(("daemon", source.log))
    return report
