"""The daemon's command line, its signals and its claim on the RPC socket."""

import os
import resource
import signal
import subprocess

import pytest

from harness.daemon import BINARY
from harness.wait import wait_until

CORES = sorted(os.sched_getaffinity(0))


def reactor_cores(daemon):
    return [reactor["lcore"] for reactor in daemon.rpc("framework_get_reactors")["reactors"]]


def test_help_and_version(daemon):
    text = subprocess.check_output([BINARY, "--help"], text=True)
    for words in ["-m, --cpumask CORES", "--poll-always", "-s, --mem-size", "rpc"]:
        assert words in text
    version = subprocess.check_output([BINARY, "--version"], text=True)
    assert version == daemon.rpc("spdk_get_version")["version"] + "\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--nope"], "unknown flag --nope"),
        (["-uZ"], "unknown flag -Z"),
        (["-m"], "-m/--cpumask needs a value"),
        (["-r", ""], "-r/--rpc-socket needs a value"),
        (["--no-huge=1"], "--no-huge takes no value"),
        (["config.json"], "unexpected argument 'config.json'"),
        (["-m", "0"], "-m/--cpumask: "),
        (["-m", "[1-"], "-m/--cpumask: "),
        (["-m", f"[{CORES[0]},1023]"], "core 1023"),
        (["-m", "0x1", "-p", "1"], "core 1 is not in the mask"),
        (["-p", "first"], "'first' is not a core's number"),
        (["-s", "--wait-for-rpc"], "is not a size"),
        (["-S", "missing"], "folder missing: No such file or directory"),
        (["-S", "daemon.log"], "daemon.log is not a folder"),
        (["-r", "missing/rpc.sock"], "missing/rpc.sock"),
        (["-r", "x" * 200], "RPC socket"),
        (["-f", "missing/pid"], "missing/pid"),
        (["-L", "nope"], "no topic 'nope'"),
        (["-c", "a", "--json", "b"], "only one configuration file"),
        (["--poll-always", "--interrupt-mode"], "not both"),
        (["--wait-for-rpc", "--no-rpc-server"], "not both"),
        (["--rpcs-allowed", "spdk_get_version"], "--rpcs-allowed: not supported"),
    ],
    ids=lambda value: " ".join(value)[:30] if isinstance(value, list) else "",
)
def test_a_wrong_flag_is_named(new_daemon, flags, words):
    daemon = new_daemon(*flags)
    daemon.spawn()
    assert daemon.wait() == 1
    assert words in daemon.log
    assert os.listdir(daemon.dir) == ["daemon.log"]


@pytest.mark.parametrize(
    ("flags", "cores"),
    [
        ([], CORES[:1]),
        (["-m", hex(1 << CORES[-1])], CORES[-1:]),
        (["--cpumask", f"[{CORES[-1]}]", "-p", str(CORES[-1]), "--interrupt-mode"], CORES[-1:]),
        (["-p", str(CORES[-1]), "--poll-always"], CORES[-1:]),
    ],
)
def test_cores(start_daemon, flags, cores):
    assert reactor_cores(start_daemon(*flags)) == cores


def test_flags_that_tune_spdk_get_one_notice(start_daemon):
    daemon = start_daemon("-s", "1G", "-ugR", "-i", "0", "--iova-mode=va", "--huge-dir", "/nope")
    (notice,) = (line for line in daemon.log.splitlines() if "ignoring" in line)
    for name in ["--mem-size", "--shm-id", "--iova-mode", "--huge-dir"]:
        assert name in notice


def test_a_log_topic_that_only_spdk_has_is_accepted(start_daemon):
    daemon = start_daemon("-L", "ftl_core")
    assert daemon.rpc("log_set_flag", flag="vmd") is True
    assert daemon.log.count("ignoring log topic") == 2


def test_notices_can_be_silenced(start_daemon):
    assert start_daemon("-s", "512", "--silence-noticelog").log == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("flags", [[], ["--wait-for-rpc"]])
def test_a_signal_stops_it_and_leaves_nothing(start_daemon, flags, number):
    daemon = start_daemon("-f", "pid", *flags)
    assert (daemon.dir / "pid").read_text() == f"{daemon.pid}\n"
    daemon.stop(number)
    assert os.listdir(daemon.dir) == ["daemon.log"]


@pytest.mark.parametrize("number", [signal.SIGPIPE, signal.SIGXFSZ])
def test_the_signals_of_a_failed_write_are_ignored(daemon, number):
    os.kill(daemon.pid, number)
    assert daemon.rpc("framework_wait_init") is True


def test_it_can_run_without_a_socket(new_daemon):
    daemon = new_daemon("--no-rpc-server")
    daemon.spawn()
    wait_until(lambda: "is ready" in daemon.log, "start-up")
    assert not daemon.rpc_socket.exists()


def test_a_stale_socket_is_replaced(daemon):
    daemon.kill()
    assert daemon.rpc_socket.exists()
    daemon.start()
    assert daemon.rpc("framework_wait_init") is True


def test_a_file_in_the_sockets_place_is_kept(new_daemon):
    daemon = new_daemon()
    daemon.rpc_socket.write_text("precious")
    daemon.spawn()
    assert daemon.wait() == 1
    assert daemon.rpc_socket.read_text() == "precious"


def test_the_limit_on_open_files_is_raised(start_daemon):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        daemon = start_daemon()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE) == (hard, hard)
