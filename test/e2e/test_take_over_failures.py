"""Take-overs that fail or are refused: the running daemon serves on, and never do both."""

import signal
import socket

import pytest

from harness.blk import attach_blk
from harness.daemon import DaemonError, RpcError, receive_json, send_call
from harness.load import Load
from harness.serving import BDEV, create_bdev, serve_blk
from harness.survival import STATE_FILE, requests_in_flight
from harness.take_over import STEPS, fail_at, relay_attempt, take_over_through_relay
from harness.wait import TIMEOUT_S, freeze, wait_until


@pytest.fixture
def load(daemon):
    """It must meet no error, and go on after the test, through a take-over that succeeds."""
    with attach_blk(serve_blk(daemon, create_bdev(daemon, "uring"))) as disk, Load(disk) as running:
        running.wait_for_progress()
        yield running
        running.wait_for_progress()
        daemon.take_over()
        running.wait_for_progress()


def fail_until(daemon, meddle, message):
    """On a machine that stalls, an attempt with a short pause can fail earlier than is meant."""

    def attempt():
        assert take_over_through_relay(daemon, meddle, pause_ms=500)
        return message in daemon.log

    wait_until(attempt, f"a successor to say '{message}'")


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "signal_number",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)],
    ids=["killed", "frozen"],
)
def test_a_successor_fails(daemon, load, step, signal_number):
    fail_at(daemon, step, signal_number)
    assert "a take-over has failed, and this daemon serves on" in daemon.log


@pytest.mark.parametrize("step", STEPS)
def test_a_successor_that_is_told_to_stop_takes_nothing_apart(daemon, load, step):
    def meddle(message, successor):
        if message.word == step:
            successor.terminate()
            successor.wait(TIMEOUT_S)

    assert take_over_through_relay(daemon, meddle) == 1
    assert daemon.socket_path("vhost.0").is_socket()


@pytest.mark.slow
def test_a_successor_that_wakes_too_late_does_not_serve(daemon, load):
    """It has been sent everything that it needs."""

    def meddle(message, successor):
        if message.word == "requests":
            freeze(successor.pid)
        elif message.word == "failed":
            load.wait_for_progress()
            successor.send_signal(signal.SIGCONT)

    fail_until(daemon, meddle, "has gone on without waiting")


def test_a_successor_that_only_claims_to_serve_is_not_believed(daemon, load):
    def meddle(message, _):
        if message.word == "requests":
            message.json["token"] = None
        elif message.word == "failed":
            message.json["say"] = "serving"

    assert take_over_through_relay(daemon, meddle) == 1
    assert "claims to serve, and does not" in daemon.log


def add_stranger(parts):
    parts["flux capacitor"] = {"one": {}}


def add_call(parts):
    subsystem = parts["configuration"][""]["subsystems"][0]
    subsystem["config"].append({"method": "bdev_future_create", "made": True})


def lose_descriptor(parts):
    parts["file bdev"][BDEV]["fd"] = 10_000


def change_size(parts):
    parts["bdev"][BDEV]["size"] *= 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_stranger, "has flux capacitor one, and this one cannot make it"),
        (add_call, "bdev_future_create: Method not found"),
        (lose_descriptor, "names a descriptor that did not come"),
        (change_size, f"bdev {BDEV}: it has another size"),
    ],
)
def test_what_a_successor_cannot_understand_is_named(daemon, load, change, message):
    def meddle(passing, _):
        if passing.word == "objects":
            change(passing.json["parts"])

    assert take_over_through_relay(daemon, meddle) == 1
    assert daemon.log.count(message) == 2, "each daemon says why"


def test_a_successor_that_undoes_a_controller_leaves_its_socket(daemon, load):
    """As a call does that fails half way."""

    def meddle(message, _):
        if message.word == "objects":
            call = {"method": "vhost_delete_controller", "params": {"ctrlr": "vhost.0"}}
            for subsystem in message.json["parts"]["configuration"][""]["subsystems"]:
                if subsystem["subsystem"] == "vhost_blk":
                    subsystem["config"].append(call)

    assert take_over_through_relay(daemon, meddle) == 1
    assert daemon.socket_path("vhost.0").is_socket()


def test_a_successor_of_an_earlier_version_is_refused(daemon):
    with pytest.raises(RpcError, match="going back to an earlier release needs a restart"):
        daemon.rpc("framework_hand_over", version=0)


def test_a_client_that_only_asks_holds_nothing_up(daemon, load):
    assert daemon.rpc("framework_hand_over", version=1) == {"version": 1}
    wait_until(lambda: "the successor has gone" in daemon.log, "the attempt to end")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-S", "/"), "give the running daemon's flags|cannot create socket"),
        (("--state-file", "other.json"), "keeps the state file .*/state.json; give the same"),
        (("-r", "nowhere"), "no daemon is running at nowhere"),
        (("--no-rpc-server",), "cannot go with --no-rpc-server"),
    ],
)
def test_other_flags_are_refused(start_daemon, tmp_path, flags, message):
    daemon = start_daemon(*STATE_FILE)
    with attach_blk(serve_blk(daemon, create_bdev(daemon, "uring"))) as disk:
        with pytest.raises(DaemonError, match=message):
            daemon.take_over(*(str(tmp_path) if flag == "/" else flag for flag in flags))
        disk.flush()


def test_a_release_that_cannot_hand_over_is_left_running(new_daemon):
    """The reply is that of release e0b85e3."""
    daemon = new_daemon()
    reply = (
        b'{"jsonrpc":"2.0","id":1,"error":{"code":-32601,"message":"Method not found: '
        b"'framework_hand_over'; rpc_get_methods lists those that exist\"}}\n"
    )
    with socket.create_server(str(daemon.rpc_socket), family=socket.AF_UNIX) as listener:
        listener.settimeout(TIMEOUT_S)
        successor = daemon.spawn_successor()
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(reply)
            assert successor.wait(TIMEOUT_S) == 1
        assert daemon.rpc_socket.is_socket()
    assert "of a release that cannot hand over; restart it this once" in daemon.log


@pytest.mark.slow
def test_a_hung_disk_is_named_and_holds_up_no_other_guest(daemon, load):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, "uring", "hung"))
    with attach_blk(serve_blk(daemon, "EE_hung", "stuck")) as disk:
        daemon.rpc("bdev_error_inject_error", name="EE_hung", io_type="read", error_type="pending")
        request = disk.submit_read(0, 512)
        wait_until(lambda: requests_in_flight(daemon, "stuck"), "the read to be fetched")
        words = []
        fail_until(
            daemon,
            lambda message, _: words.append(message.word),
            "queue 0 of stuck is waiting for a slow disk",
        )
        assert not set(words) & set(STEPS), "it ended before the first step"
        load.wait_for_progress()
        disk.write(512, bytes(512))
        daemon.rpc("bdev_error_resume_pending", name="EE_hung")
        request.wait()


@pytest.mark.slow
def test_a_disk_that_hangs_at_the_last_moment_ends_the_pause(daemon, load):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, "uring", "hung"))
    hung = {"name": "EE_hung"}
    with attach_blk(serve_blk(daemon, hung["name"], "stuck")) as disk:
        requests = []

        def meddle(message, _):
            if message.word == "connections" and not requests:
                requests.append(disk.submit_read(0, 512))
                disk.write(512, bytes(512))  # so the read has been fetched

        daemon.rpc("bdev_error_inject_error", io_type="read", error_type="pending", **hung)
        fail_until(daemon, meddle, "queue 0 of stuck is waiting for a slow disk")
        load.wait_for_progress()
        daemon.rpc("bdev_error_resume_pending", **hung)
        requests[0].wait()


@pytest.mark.slow
def test_a_successor_tries_again_until_a_slow_disk_has_answered(daemon):
    daemon.rpc("bdev_error_create", base_name=create_bdev(daemon, "uring"))
    hung = {"name": f"EE_{BDEV}"}
    with attach_blk(serve_blk(daemon, hung["name"])) as disk:
        daemon.rpc("bdev_error_inject_error", io_type="read", error_type="pending", **hung)
        request = disk.submit_read(0, 512)
        wait_until(lambda: requests_in_flight(daemon), "the read to be fetched")
        successor = daemon.spawn_successor("--take-over-pause", "2000")
        wait_until(lambda: "will try again" in daemon.log, "the first attempt to fail")
        daemon.rpc("bdev_error_resume_pending", **hung)
        request.wait()
        daemon.follow(successor)
        disk.flush()


@pytest.mark.parametrize("step", STEPS)
def test_a_daemon_that_is_told_to_stop_meanwhile_stops_cleanly(daemon, step):
    path = serve_blk(daemon, create_bdev(daemon, "uring"))

    def meddle(message, _):
        if message.word == step:
            daemon.process.terminate()
            wait_until(lambda: "told to stop" in daemon.log, "the offer to be withdrawn")

    with attach_blk(path):
        assert take_over_through_relay(daemon, meddle) == 1
        assert daemon.wait() == 0
    assert not path.exists()


@pytest.mark.parametrize("told", ["predecessor", "successor"])
def test_a_stop_just_after_the_commit_is_carried_out_by_the_successor(daemon, told):
    path = serve_blk(daemon, create_bdev(daemon, "uring"))

    def meddle(message, successor):
        if message.word == "serving":
            (successor if told == "successor" else daemon.process).terminate()
            signals = 1 if told == "successor" else 2
            wait_until(lambda: daemon.log.count("stopping on SIGTERM") == signals, "the signal")

    with attach_blk(path):
        successor, _ = relay_attempt(daemon, meddle)
        assert (daemon.wait(), successor.wait(TIMEOUT_S)) == (0, 0), daemon.log
    assert not path.exists()
    assert not daemon.rpc_socket.exists()


@pytest.mark.slow
def test_with_detach_the_command_tells_of_the_last_attempts_failure(daemon):
    daemon.wrapper = ["env", "--ignore-signal=CHLD"]
    with socket.socket(socket.AF_UNIX) as rival:
        rival.connect(str(daemon.rpc_socket))
        send_call(rival, "framework_hand_over", {"version": 1, "patience_ms": 600_000})
        receive_json(rival)
        assert daemon.spawn_successor("--detach").wait(TIMEOUT_S) == 1
    assert daemon.log.count("another take-over is under way") == 5


def test_of_two_successors_one_after_the_other_takes_over(daemon, load):
    first, second = daemon.spawn_successor(), daemon.spawn_successor()
    assert daemon.wait() == 0
    ended = wait_until(lambda: [each for each in (first, second) if each.poll() is not None])[0]
    daemon.process = second if ended is first else first
    daemon.rpc("framework_wait_init")
