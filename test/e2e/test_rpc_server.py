"""The JSON-RPC server, byte by byte: framing, errors, limits, and clients that misbehave."""

import json
import socket
import stat
import threading
from contextlib import ExitStack, suppress

import pytest

from harness.daemon import RpcError, receive_json
from harness.wait import TIMEOUT_S, wait_until

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_BATCH = 4096


def call(id_=1, method="log_get_level", **params):
    return {"jsonrpc": "2.0", "id": id_, "method": method, "params": params}


def notification(method, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params}


class Client:
    def __init__(self, daemon):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT_S)
        self.socket.connect(str(daemon.rpc_socket))
        self.lines = self.socket.makefile("rb")

    def send(self, request):
        self.socket.sendall(request if isinstance(request, bytes) else json.dumps(request).encode())

    def receive(self):
        return json.loads(self.lines.readline())

    def ask(self, request):
        self.send(request)
        return self.receive()

    def close(self):
        self.lines.close()
        self.socket.close()


@pytest.fixture
def connect():
    with ExitStack() as cleanup:

        def create(daemon):
            created = Client(daemon)
            cleanup.callback(created.close)
            return created

        yield create


@pytest.fixture
def client(daemon, connect):
    return connect(daemon)


def test_only_the_owner_may_connect(daemon):
    assert stat.S_IMODE(daemon.rpc_socket.stat().st_mode) == 0o600


def test_ids_come_back_as_they_were_sent(client):
    for id_ in [0, -5, 2**62, 1.5, "", 'é}]"\\', None, True, [1], {"a": 1}]:
        assert client.ask(call(id_)) == {"jsonrpc": "2.0", "id": id_, "result": "NOTICE"}


@pytest.mark.parametrize("separator", [b"", b" \r\n\t"])
def test_concatenated_requests_are_answered_in_order(client, separator):
    ids = [f'{n}}}"\\' for n in range(150)]
    client.send(separator.join(json.dumps(call(id_)).encode() for id_ in ids))
    assert [client.receive()["id"] for _ in ids] == ids


def test_a_request_may_arrive_a_byte_at_a_time(daemon, client):
    for byte in json.dumps(call('é\\"}'), ensure_ascii=False).encode():
        client.send(bytes([byte]))
        assert daemon.rpc("log_get_level") == "NOTICE"
    assert client.receive()["id"] == 'é\\"}'


def test_a_client_that_has_finished_sending_gets_its_reply(client):
    client.send(call())
    client.socket.shutdown(socket.SHUT_WR)
    assert client.receive()["result"] == "NOTICE"
    assert client.lines.read() == b""


def test_notifications_run_and_get_no_reply(client):
    client.send(notification("no_such_method"))
    client.send([notification("log_set_level", level="ERROR")])
    assert client.ask(call(7)) == {"jsonrpc": "2.0", "id": 7, "result": "ERROR"}


def test_a_batch_runs_in_order_past_its_errors(client):
    batch = [call(1), 5, notification("log_set_level", level="info"), call(2, "nope"), call(3)]
    outcomes = [(r["id"], r.get("result") or r["error"]["code"]) for r in client.ask(batch)]
    assert outcomes == [(1, "NOTICE"), (None, -32600), (2, -32601), (3, "INFO")]


def test_wrong_requests_leave_the_connection_open(client):
    for request, code, words in [
        ({"id": 1}, -32600, "'method'"),
        ({"id": 1, "method": 5}, -32600, "'method'"),
        ({**call(), "jsonrpc": "1.0"}, -32600, "'jsonrpc'"),
        ([], -32600, "batch"),
        ([call()] * (MAX_BATCH + 1), -32600, f"1 to {MAX_BATCH} calls"),
        (call(1, "nope"), -32601, "Method not found: 'nope'"),
        (call(1, "x" + "é" * 100), -32601, "'xéé"),
        ({**call(), "params": [1]}, -32602, "named parameters"),
        (call(1, "framework_start_init"), -1, "--wait-for-rpc"),
    ]:
        error = client.ask(request)["error"]
        assert error["code"] == code
        assert words in error["message"]


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        (b'\n{"id": 1,\n  "method" "x"', -32700, "line 2, column 14"),
        (b'{"id": [}', -32700, "line 1, column 9"),
        (b"GET / HTTP/1.1\r\n", -32700, "line 1"),
        (b'{"id": "\xff"}', -32700, "0xff"),
        (b'{"id": "\\u0000"}', -32700, "\\u0000"),
        (b'{"id": 1, "id": 2}', -32700, "duplicate"),
        (b'{"id": 99999999999999999999}', -32700, "too big"),
        (b"42\n", -32600, "must be an object"),
        (b"[" * (MAX_DEPTH + 1), -32600, f"more than {MAX_DEPTH} deep"),
        (b'{"id": "'.ljust(MAX_BYTES + 1, b"x"), -32600, f"longer than {MAX_BYTES}"),
        (b"[".ljust(4 * MAX_BYTES), -32600, f"longer than {MAX_BYTES}"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_what_cannot_be_parsed_is_refused_without_waiting_for_more(client, text, code, words):
    with suppress(BrokenPipeError):  # the daemon discards the excess only for a while
        client.send(text)
    reply = client.receive()
    assert (reply["id"], reply["error"]["code"]) == (None, code)
    assert words in reply["error"]["message"]
    with suppress(ConnectionResetError):
        assert client.lines.read() == b""


def test_a_request_that_is_cut_short_is_reported(client):
    client.send(b'{"id": 1, ')
    client.socket.shutdown(socket.SHUT_WR)
    assert "ends before" in client.receive()["error"]["message"]


def test_requests_at_the_limits_are_served(client):
    deep = json.loads("[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1))
    assert client.ask(call(deep))["id"] == deep
    long = "x" * (MAX_BYTES - len(json.dumps(call(""))))
    assert client.ask(call(long))["id"] == long
    assert len(client.ask([call()] * MAX_BATCH)) == MAX_BATCH


def test_a_client_that_does_not_read_delays_nobody(daemon, client):
    long_id = "x" * (MAX_BYTES - 100)
    client.send(call(long_id))
    client.send(notification("log_set_level", level="INFO"))
    assert client.socket.recv(1, socket.MSG_PEEK) == b"{"
    # Another is answered in the midst of that reply, and so before the call behind it has run.
    assert daemon.rpc("log_get_level") == "NOTICE"
    assert client.receive()["id"] == long_id
    assert client.ask(call(long_id[:1]))["result"] == "INFO"
    client.send(call(long_id))
    assert client.socket.recv(1, socket.MSG_PEEK) == b"{"
    daemon.stop()


@pytest.mark.parametrize("as_batch", [False, True], ids=["single_calls", "batch"])
def test_a_flood_delays_nobody(daemon, connect, as_batch):
    """The level that the second client reads says how far the flood had come by then."""
    flooder, other = connect(daemon), connect(daemon)
    flood = [notification("log_set_level", level=level) for level in ["INFO"] * 3 + ["ERROR"] * 9]
    for client in (other, flooder):
        client.ask(call())
    with daemon.frozen():
        flooder.send(flood if as_batch else "".join(map(json.dumps, flood)).encode())
        other.send(call())
    assert other.receive()["result"] != "ERROR"
    assert flooder.ask(call())["result"] == "ERROR"


def test_a_flood_does_not_hold_up_a_stop(daemon, client):
    requests = json.dumps(notification("log_set_level", level="INFO")).encode() * 1000

    def flood():
        with suppress(OSError):
            while True:
                client.send(requests)

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        wait_until(lambda: daemon.rpc("log_get_level") == "INFO", "the flood")
    finally:
        daemon.stop()
        thread.join()


def test_calls_run_though_their_client_has_left(daemon, client):
    client.send(json.dumps(call()).encode() * 100)
    client.send(call(2, "log_set_level", level="INFO"))
    client.close()
    wait_until(lambda: daemon.rpc("log_get_level") == "INFO", "the last call")


def test_a_waiting_call_delays_no_other_connection(start_daemon, connect):
    daemon = start_daemon("--wait-for-rpc")
    waiter = connect(daemon)
    waiter.send([call(1, "log_set_level", level="INFO"), call(2, "framework_wait_init")])
    waiter.send(call(3, "framework_get_subsystems"))
    wait_until(lambda: daemon.rpc("log_get_level") == "INFO", "the batch's first call")
    assert daemon.rpc("framework_start_init") is True
    assert [reply["result"] for reply in waiter.receive()] == [True, True]
    assert "result" in waiter.receive()


def test_a_waiting_call_does_not_hold_up_a_stop(start_daemon, connect):
    daemon = start_daemon("--wait-for-rpc")
    connect(daemon).send([call(1, "log_set_level", level="INFO"), call(2, "framework_wait_init")])
    connect(daemon).send(b'{"half": ')
    wait_until(lambda: daemon.rpc("log_get_level") == "INFO", "the batch's first call")
    daemon.stop()
    assert not daemon.rpc_socket.exists()


def test_a_wait_for_a_bdev_does_not_hold_up_a_stop(daemon, connect):
    wait = call(2, "bdev_get_bdevs", name="never", timeout=3_600_000)
    connect(daemon).send([call(1, "log_set_level", level="INFO"), wait])
    wait_until(lambda: daemon.rpc("log_get_level") == "INFO", "the batch's first call")
    daemon.stop()
    assert not daemon.rpc_socket.exists()


def test_phases(start_daemon):
    daemon = start_daemon("--wait-for-rpc")
    everything = set(daemon.rpc("rpc_get_methods"))
    early = set(daemon.rpc("rpc_get_methods", current=True))
    with pytest.raises(RpcError, match="call framework_start_init first") as refusal:
        daemon.rpc("thread_get_stats")
    assert refusal.value.code == -1

    daemon.rpc("framework_start_init")
    late = set(daemon.rpc("rpc_get_methods", current=True))
    assert early | late == everything
    assert {"framework_start_init", "iobuf_set_options"} <= early - late
    assert "thread_get_stats" in late - early
    assert "spdk_get_version" in early & late


def test_a_syntax_error_quotes_no_part_of_a_key(daemon):
    for member in [b'"key": "c0ffee\t0"', b'"key" "c0ffee"', b'"key": coffee']:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(daemon.rpc_socket))
            connection.sendall(b'{"params": {%s}}' % member)
            error = receive_json(connection)["error"]
        assert error["code"] == -32700
        assert "ffee" not in error["message"] + daemon.log
