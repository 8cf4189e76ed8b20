"""penstock-top, in a real terminal and in a pipe."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from harness.blk import attach_blk
from harness.daemon import ROOT
from harness.load import Load
from harness.lvol import create_store, create_volume, store_info
from harness.serving import create_bdev, serve_blk
from harness.survival import delay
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
        terminal.wait_for(r"^DISK .*\nWorking +(ok|slow disk) +[1-9]")
        terminal.wait_for(r"^vm1 +(ok|slow disk) +Working +1 +\d+ +[1-9]")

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
    assert re.search(r"^Red\?\[31m +idle +0 ", done.stdout, re.MULTILINE)

    daemon.stop()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "Is the daemon running?" in done.stderr


@pytest.mark.slow
def test_it_tells_why_each_guest_is_slow(daemon):
    create_store(daemon, "malloc")
    volumes = ("well", "limited", "stacked", "cramped", "gone", "off")
    disks = {name: create_volume(daemon, name, 2) for name in volumes}
    create_volume(daemon, "hog", store_info(daemon)["free_clusters"], thin=False)
    daemon.rpc("bdev_lvol_set_space_timeout", lvs_name="lvs", timeout_sec=600)
    disks["stacked"] = daemon.rpc("bdev_512e_create", name="Boot", base_bdev_name="lvs/stacked")
    disks["slow"] = delay(daemon, create_bdev(daemon, name="Old"), 30_000, 30_000)
    for name in ("hung", "failing"):
        disks[name] = f"EE_{create_bdev(daemon, name=name)}"
        daemon.rpc("bdev_error_create", base_name=name)
    sockets = {name: serve_blk(daemon, bdev, name) for name, bdev in disks.items()}
    expected = {
        "well": "ok",
        "limited": "throttled",
        "stacked": "throttled",
        "slow": "slow disk",
        "cramped": "no space",
        "hung": "no answer",
        "failing": "errors",
        "gone": "disk missing",
        "off": "no guest",
    }
    with ExitStack() as stack:
        guests = {n: stack.enter_context(attach_blk(sockets[n])) for n in disks if n != "off"}
        for name in ("lvs/limited", "lvs/stacked"):
            daemon.rpc("bdev_set_qos_limit", name=name, rw_ios_per_sec=1000)
        daemon.rpc("bdev_lvol_delete", name="lvs/gone")
        for name, kind in (("hung", "pending"), ("failing", "failure")):
            error = {"io_type": "read", "error_type": kind, "num": 1 << 30}
            daemon.rpc("bdev_error_inject_error", name=disks[name], **error)
        stack.callback(daemon.rpc, "bdev_error_resume_pending", name=disks["hung"])
        guests["hung"].submit_read(0, 512)
        guests["cramped"].submit_write(0, b"x" * 512)
        wait_until(lambda: store_info(daemon)["space_state"] == "waiting", "the write to wait")

        def tells_them_apart():
            command = [*TOP, "-s", str(daemon.rpc_socket), "--once", "-d", "0.3"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as top:
                while top.poll() is None:
                    batch = [
                        (guests[name], guests[name].submit_read(0, 512))
                        for name in ("well", "slow", "failing", *["limited", "stacked"] * 60)
                    ]
                    for guest, request in batch:
                        guest.status(request)
                print(screen := top.stdout.read())
            assert re.search(r"^well .* lvs/well ", screen, re.MULTILINE)
            assert re.search(r"^lvs +full +100% ", screen, re.MULTILINE)
            rows = screen.partition("\nGUEST ")[2].splitlines()[1:]
            states = {row.split()[0]: row.split(maxsplit=1)[1] for row in rows}
            return all(states[name].startswith(state) for name, state in expected.items())

        wait_until(tells_them_apart, "each guest to have its own state")


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "top.py -s {socket} --once -d 0.01",
        "top.py --help",
        "rpc.py -s {socket} rpc_get_methods",
        "rpc.py --help",
        "bench.py --help",
        "gen_rpc_doc.py --help",
        "check_waits.py {faulty}",
    ],
)
def test_no_program_complains_when_its_reader_has_left(daemon, words):
    faulty = daemon.dir / "faulty.c"
    faulty.write_text("void f(void)\n{\n\tg_wait();\n}\n")
    script, *arguments = words.format(socket=daemon.rpc_socket, faulty=faulty).split()
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-E", ROOT / "scripts" / script, *arguments]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert done.stderr == b""
    assert done.returncode in (0, 128 + signal.SIGPIPE)  # argparse ignores the error itself
