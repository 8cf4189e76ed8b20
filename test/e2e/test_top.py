"""penstock-top, in a real terminal and in a pipe."""

import re
import subprocess
import sys

import pytest

from harness.blk import attach_blk
from harness.daemon import ROOT
from harness.load import Load
from harness.serving import create_bdev, serve_blk
from harness.wait import wait_until

TOP = [sys.executable, str(ROOT / "scripts/top.py")]


class Terminal:
    def __init__(self, socket):
        self._tmux = ["tmux", "-f", "/dev/null", "-S", str(socket)]

    def tmux(self, *words):
        return subprocess.run([*self._tmux, *words], capture_output=True, text=True, check=False)

    def shows(self, pattern):
        return re.search(pattern, self.tmux("capture-pane", "-p").stdout, re.MULTILINE)

    def wait_for(self, pattern):
        try:
            wait_until(lambda: self.shows(pattern), f"the screen to show {pattern}")
        finally:
            print(self.tmux("capture-pane", "-p").stdout)


@pytest.fixture
def terminal(daemon):
    terminal = Terminal(daemon.dir / "tmux")
    # curses would believe these, which importing readline has set, rather than the terminal.
    command = ["env", "-uLINES", "-uCOLUMNS", *TOP, "-s", str(daemon.rpc_socket), "-d", "0.1"]
    assert terminal.tmux("new-session", "-d", "-x", "80", "-y", "20", *command).returncode == 0
    yield terminal
    terminal.tmux("kill-server")


def test_it_follows_the_daemon_and_the_keys(daemon, terminal):
    for number in range(30):
        create_bdev(daemon, "null", f"Idle{number:02}")
    with (
        attach_blk(serve_blk(daemon, create_bdev(daemon, name="Working"), "vm1")) as disk,
        Load(disk),
    ):
        terminal.wait_for(r"^core +\d+ +\d+% [#.]{20} +1$")
        terminal.wait_for(r"^DISK .*\nWorking +[1-9]")
        terminal.wait_for(r"^vm1 +1 +\d+ +[1-9]")

        terminal.tmux("send-keys", "d", "s")
        terminal.wait_for(r"^1-16 of 31:\nDISK .*\nIdle00 ")
        assert not terminal.shows("^GUEST")
        terminal.tmux("send-keys", "NPage", "NPage")
        terminal.wait_for(r"^16-31 of 31:\n(.*\n){16}Working")
        terminal.tmux("resize-window", "-x", "12", "-y", "2")
        terminal.wait_for(r"^penstock-top$")
        terminal.tmux("resize-window", "-x", "80", "-y", "20")

    daemon.stop()
    terminal.wait_for("Is the daemon running")
    daemon.start()
    create_bdev(daemon, "null", "Fresh")
    terminal.wait_for("^Fresh ")
    terminal.tmux("send-keys", "q")
    wait_until(lambda: terminal.tmux("has-session").returncode, "penstock-top to end")


def test_in_a_pipe_it_prints_once_with_no_control_characters(daemon):
    create_bdev(daemon, "null", "Red\x1b[31m")
    command = [*TOP, "-s", str(daemon.rpc_socket), "-d", "0.01"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"^Red\?\[31m +0 ", done.stdout, re.MULTILINE)

    daemon.stop()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "Is the daemon running?" in done.stderr
