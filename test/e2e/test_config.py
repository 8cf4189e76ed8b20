"""Configuration files: the forms they come in, their mistakes, and the order of start-up."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from harness.daemon import RpcError, receive_json
from harness.wait import TIMEOUT_S, wait_until


def call(method, **params):
    return {"method": method, "params": params}


def null(name, **params):
    return call("bdev_null_create", **{"name": name, "num_blocks": 64, "block_size": 512, **params})


def document(*calls):
    return json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}, indent=2)


def bdev_names(daemon):
    return [bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs")]


@pytest.fixture
def configured(new_daemon, tmp_path):
    """configured(text, *flags) gives a daemon, not yet started, that will load `text`."""

    def create(text, *flags):
        path = tmp_path / "config.json"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return new_daemon("-c", path, *flags)

    return create


def refusal(daemon):
    daemon.spawn()
    assert daemon.wait() == 1
    assert not daemon.rpc_socket.exists()
    return daemon.log


PLAIN = document(null("a"), {**null("b"), "comment": 'é \\" // not /* one'})
COMMENTED = '// é "\n/* a\n * // b */' + PLAIN.replace("\n", " // it's {\n") + "/**/// end"
FORMS = {
    "plain": PLAIN,
    "bom": "\ufeff" + PLAIN,
    "comments": COMMENTED,
    "crlf": "\ufeff" + COMMENTED.replace("\n", "\r\n"),
    "cr": COMMENTED.replace("\n", "\r"),
    "utf-16-le": ("\ufeff" + COMMENTED).encode("utf-16-le"),
    "utf-16-be": ("\ufeff" + COMMENTED).encode("utf-16-be"),
    "batches": document([null("a")], [], [null("b")]),
    "sorted keys": json.dumps({**json.loads(PLAIN), "a": [[[{}]], 1.5]}, sort_keys=True),
    "large": " " * 300_000 + PLAIN,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_makes_no_difference(configured, form):
    daemon = configured(FORMS[form])
    daemon.start()
    assert bdev_names(daemon) == ["a", "b"]


@pytest.mark.parametrize(
    "text", ["{}", '{"subsystems": []}', '{"subsystems": [{"subsystem": "x", "config": null}]}']
)
def test_a_file_may_hold_no_calls(configured, text):
    daemon = configured(text)
    daemon.start()
    assert bdev_names(daemon) == []


MISTAKES = {
    "empty": ("", "is empty"),
    "position": ('\ufeff/* é\r\n éé */ {"a" 1}', "line 2, column 13"),
    "position on line 1": ('\ufeff{"a" 1}', "line 1, column 6"),
    "position in a call": (PLAIN.replace('"b",', '"b",,'), "line 17, column 24"),
    "no comma": ('{"subsystems": []\n "é": 1}', "line 2, column 2: a comma is missing"),
    "last comma": ('{"é": [1,]}', "line 1, column 9"),
    "open comment": ("{\n /* never closed }", "line 2, column 2"),
    "open string": ('{"a\\', "line 1"),
    "cut short": (PLAIN[:-1], "ends before"),
    "two documents": ("{} {}", "line 1, column 4"),
    "repeated key": ('{"subsystems": [], "subsystems": []}', "duplicate"),
    "too deep": ("[" * 100_000, "depth"),
    "half a character": (b"\xff\xfe{\0}", "UTF-16"),
    "array": ("[]", "'subsystems' array"),
    "misspelt top": ('{"subsytems": []}', "'subsystems' array"),
    "no config": ('{"subsystems": [{"subsystem": "bdev"}]}', "entry 1 of 'subsystems'"),
    "not a call": (document(5), "call 1: a call must be an object"),
    "misspelt params": (document({"method": "log_get_level", "param": {}}), "unknown key 'param'"),
    "waits for itself": (document(call("framework_wait_init")), "cannot be in a configuration"),
    "starts twice": (document(call("framework_start_init")), "cannot be in a configuration"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named(configured, mistake):
    text, words = MISTAKES[mistake]
    log = refusal(configured(text))
    assert "config.json: " in log
    assert words in log


@pytest.mark.parametrize(
    ("path", "words"),
    [("nope", "No such file"), (".", "Is a directory"), ("/dev/zero", "longer than 64 MiB")],
)
def test_a_file_that_cannot_be_read(new_daemon, path, words):
    assert words in refusal(new_daemon("--json", path))


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (call("bdev_nul_create"), "Method not found: 'bdev_nul_create'"),
        (null("b", blocks=1), "bdev_null_create: unknown parameter 'blocks'"),
        (null("b", md_size=8), "bdev_null_create: parameter 'md_size'"),
    ],
)
def test_no_call_is_made_if_a_later_one_is_wrong(configured, wrong, words):
    log = refusal(configured(document(null("a"), wrong), "-L", "rpc"))
    assert f"subsystem 'bdev', call 2: {words}" in log
    assert ": done" not in log


def test_a_call_that_fails_stops_the_daemon(configured):
    log = refusal(configured(document(null("a"), null("a"), null("b")), "-L", "rpc"))
    assert "call 2: bdev_null_create: " in log
    assert log.count("bdev_null_create: done") == 1


def test_errors_can_be_skipped(configured):
    text = document(null("a"), call("nope"), null("a"), null("b"))
    daemon = configured(text, "--json-ignore-init-errors")
    daemon.start()
    assert bdev_names(daemon) == ["a", "b"]
    assert daemon.log.count("skipping this call") == 2


def test_start_up_calls_come_first_and_each_call_is_made_once(configured):
    text = document(null("a"), call("iobuf_set_options", small_pool_count=1), call("log_get_level"))
    daemon = configured(text, "-L", "rpc")
    daemon.start()
    made = [line.split()[-2] for line in daemon.log.splitlines() if line.endswith(": done")]
    assert made[:3] == ["iobuf_set_options:", "log_get_level:", "bdev_null_create:"]
    assert made.count("log_get_level:") == 1


def test_wait_for_rpc_holds_back_the_second_phase(configured):
    daemon = configured(document(null("a"), call("log_set_level", level="INFO")), "--wait-for-rpc")
    daemon.start()
    assert daemon.rpc("log_get_level") == "INFO"
    daemon.rpc("framework_start_init")
    assert bdev_names(daemon) == ["a"]


def test_a_failure_in_the_second_phase_reaches_the_caller(configured):
    daemon = configured(document(null("a"), null("a")), "--wait-for-rpc")
    daemon.start()
    with pytest.raises(RpcError, match="call 2"):
        daemon.rpc("framework_start_init")
    assert daemon.wait() == 1


def test_no_call_is_served_until_the_file_is_loaded(configured):
    daemon = configured(document(*[call("thread_get_stats")] * 1000, null("last")))
    daemon.spawn()
    with socket.socket(socket.AF_UNIX) as client:
        wait_until(lambda: client.connect_ex(str(daemon.rpc_socket)) == 0, "the socket")
        client.settimeout(TIMEOUT_S)
        client.sendall(b'{"id": 1, "method": "bdev_get_bdevs"}')
        assert [bdev["name"] for bdev in receive_json(client)["result"]] == ["last"]


def test_a_second_daemon_gives_up_before_it_makes_a_call(daemon, configured):
    text = document(call("log_get_level"), null("a"))
    log = refusal(configured(text, "-r", daemon.rpc_socket, "-L", "rpc"))
    assert str(daemon.rpc_socket) in log
    assert ": done" not in log
    assert bdev_names(daemon) == []


def test_a_stop_while_calls_are_being_made(configured):
    stop = call("spdk_kill_instance", sig_name="SIGTERM")
    daemon = configured(document(stop, null("a")), "-L", "rpc")
    daemon.spawn()
    assert daemon.wait() == 0
    assert "bdev_null_create" not in daemon.log


def test_a_signal_while_the_file_is_being_read(new_daemon, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    daemon = new_daemon("-c", tmp_path / "pipe")
    daemon.spawn()
    with (tmp_path / "pipe").open("w"):
        daemon.stop(signal.SIGINT)


SPDK_CLIENT = """
import sys
from spdk.rpc import config
from spdk.rpc.client import JSONRPCClient
with JSONRPCClient(sys.argv[1]) as client:
    getattr(config, sys.argv[2])(client, sys.stdout if sys.argv[2] == "save_config" else sys.stdin)
"""


@pytest.mark.parametrize("flags", [[], ["--wait-for-rpc"]])
def test_spdks_client_saves_and_loads(start_daemon, flags):
    def run(daemon, action, text=""):
        command = [sys.executable, "-c", SPDK_CLIENT, daemon.rpc_socket, action]
        return subprocess.check_output(command, input=text, text=True, timeout=TIMEOUT_S)

    first, second = start_daemon(), start_daemon(*flags)
    first.rpc("bdev_null_create", **null("a")["params"])
    saved = run(first, "save_config")
    run(second, "load_config", saved)
    assert bdev_names(second) == ["a"]
    assert run(second, "save_config") == saved
