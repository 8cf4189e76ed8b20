"""scripts/rpc.py as a program: its modes, its failures, and its saving and loading."""

import json
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from harness.rpc_clients import OURS, SCRIPTS, SPDK, MockDaemon, run_client
from harness.wait import TIMEOUT_S

SCRIPT = """\
bdev_null_resize First 1

# A comment.
bdev_null_resize "two words" 2
"""
FAILING_SCRIPT = SCRIPT + "bdev_null_delete missing\nbdev_null_delete Last\n"


@pytest.fixture
def address():
    """A path for a socket, where nothing listens yet."""
    with tempfile.TemporaryDirectory(prefix="pst") as folder:
        yield Path(folder, "rpc")


@pytest.fixture
def mock(address):
    with closing(MockDaemon(address)) as server:
        yield server


def rpc(daemon, *words, **settings):
    return run_client(OURS, daemon.rpc_socket, *words, **settings)


def config_of(*calls):
    return json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}, indent=2)


def null_create(name):
    params = {"name": name, "num_blocks": 8, "block_size": 512}
    return {"method": "bdev_null_create", "params": params}


def bdev_names(daemon):
    return sorted(bdev["name"] for bdev in daemon.rpc("bdev_get_bdevs"))


@pytest.mark.parametrize(
    ("words", "stdin", "status"),
    [
        (["bdev_null_delete", "missing"], "", 1),
        (["bdev_null_resize", "Null0", "big"], "", 2),
        (["no_such_command"], "", 2),
        (["--dry-run", "bdev_null_delete", "Null0"], "", 0),
        ([], "", 0),
        ([], SCRIPT, 0),
        ([], FAILING_SCRIPT, 1),
        ([], SCRIPT + "no_such_command\nbdev_null_delete Last\n", 2),
    ],
    ids=["error", "words", "command", "dry-run", "empty", "script", "script-error", "script-words"],
)
def test_status_output_and_requests_are_spdks(mock, words, stdin, status):
    def observe(client):
        done = run_client(client, mock.address, *words, stdin=stdin, status=status)
        return done.stdout, mock.take_requests()

    assert observe(OURS) == observe(SPDK)


def test_a_batch_is_one_request(mock):
    run_client(SPDK, mock.address, "--batch-mode", stdin=SCRIPT)
    theirs = mock.take_requests()
    assert run_client(OURS, mock.address, "--batch-mode", stdin=SCRIPT).stdout == "true\ntrue\n"
    assert mock.take_requests() == theirs


def test_a_batch_reports_the_call_that_failed(mock):
    done = run_client(OURS, mock.address, "-b", stdin=FAILING_SCRIPT, status=1)
    assert '"name": "missing"' in done.stdout
    assert [len(batch) for batch in mock.take_requests()] == [4]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("bdev_nul_create", "did you mean bdev_null_create"),
        ("bdev_null_create Null0 1 0", "block_size: must be greater than 0"),
        ("bdev_malloc_create nan 512", "total_size: must be a finite number"),
        ("bdev_malloc_create 1e305 512", "total_size: must be a finite number"),
        ("-t 0 spdk_get_version", "-t: must be a finite number"),
        ("-p 65536 spdk_get_version", "-p: must be from 1 to 65535"),
        ("--plugin mine spdk_get_version", "plug-ins are not supported"),
        ("--dry-run save_config", "save_config is not one request"),
    ],
)
def test_wrong_words_are_named_and_send_nothing(mock, line, complaint):
    assert complaint in run_client(OURS, mock.address, *line.split(), status=2).stderr
    assert not mock.take_requests()


def test_a_command_that_only_tunes_spdk_takes_any_words(daemon):
    assert not rpc(daemon, "framework_set_scheduler", "dynamic", "-p", "100").stdout
    assert "framework_set_scheduler" in daemon.log


def test_an_open_quote_in_a_script_is_named(mock):
    done = run_client(OURS, mock.address, stdin="bdev_null_delete 'Null0\n", status=1)
    assert "No closing quotation: bdev_null_delete 'Null0" in done.stderr


def test_verbose_shows_the_exchange_beside_the_output(mock):
    mock.result = "NOTICE"
    done = run_client(OURS, mock.address, "-v", "log_get_level")
    assert done.stdout == '"NOTICE"\n'
    assert '"method": "log_get_level"' in done.stderr
    assert '"result": "NOTICE"' in done.stderr


def test_a_missing_daemon_is_named(address):
    done = run_client(OURS, address, "-r", "1", "spdk_get_version", status=1)
    assert f"Error while connecting to {address}: No such file or directory" in done.stderr


def test_retries_outlast_a_daemons_start(address):
    words = [*OURS, "-s", address, "-v", "-r", str(int(TIMEOUT_S * 5)), "log_get_level"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        assert "retry" in run.stderr.readline()
        with closing(MockDaemon(address)):
            assert run.communicate(timeout=TIMEOUT_S)[0] == "true\n"


def test_a_silent_daemon_times_out(address):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        done = run_client(OURS, address, "-t", "0.05", "spdk_get_version", status=1)
    assert "did not answer spdk_get_version within 0.05 s" in done.stderr


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (b"", "the connection closed"),
        (b'{"id": 1, "result": {}', "the connection closed"),
        (b'{"id": 2, "result": true}', "not its reply"),
        (b"[]", "not its reply"),
    ],
)
def test_a_broken_reply_is_a_failure(mock, reply, complaint):
    mock.raw_reply = reply
    assert complaint in run_client(OURS, mock.address, "spdk_get_version", status=1).stderr


def test_a_reply_of_many_reads_arrives_whole(mock):
    mock.result = [{"name": "}" * 1000}] * 3000
    assert json.loads(run_client(OURS, mock.address, "bdev_get_bdevs").stdout) == mock.result


def test_an_ip_address_means_tcp():
    with closing(MockDaemon(("127.0.0.1", 0))) as relay:
        host, port = relay.address
        assert run_client(OURS, host, "-p", str(port), "log_get_level").stdout == "true\n"


def test_an_installed_copy_works_through_a_link_and_finds_a_new_table(mock, tmp_path):
    package = shutil.copytree(SCRIPTS / "penstock_rpc", tmp_path / "share/penstock/penstock_rpc")
    (package / "commands/toy.py").write_text(
        "from penstock_rpc.table import Command, opt\n"
        "COMMANDS = [Command('toy', 'A toy.', opt('-x', 'x', int, param='a.b', repeat=True))]\n"
    )
    (tmp_path / "bin").mkdir()
    (tmp_path / "link").symlink_to(shutil.copy(SCRIPTS / "rpc.py", tmp_path / "bin/penstock-rpc"))
    run_client([tmp_path / "link"], mock.address, "toy", "-x", "1", "-x", "2")
    assert mock.take_requests()[0]["params"] == {"a": {"b": [1, 2]}}


def test_load_config_reads_comments_crlf_and_a_byte_order_mark(daemon, tmp_path):
    def decorated(name):
        text = config_of(null_create(name)).replace("\n", ' // a "remark\r\n')
        return "\ufeff/* one\r\n two */" + text

    (tmp_path / "config.json").write_bytes(decorated("File").encode())
    rpc(daemon, "load_config", "-j", tmp_path / "config.json")
    rpc(daemon, "load_config", stdin=decorated("In/*put*/"))
    rpc(daemon, "load_config", "-j", config_of([null_create("Batch")]))
    assert bdev_names(daemon) == ["Batch", "File", "In/*put*/"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('/* a\n b */ {"subsystems": ]', "standard input: line 2, column 22"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", '"subsystems" list'),
        ('{"subsystems": [{}]}', 'an object with a "config"'),
        (config_of(null_create("Early"), {"params": {}}), 'must have a "method"'),
        (config_of(null_create("Early"), {"method": "a", "params": 1}), '"params" of a must be'),
        (config_of(null_create("Early"), {"method": "toy_create"}), "configuration: toy_create"),
    ],
    ids=["syntax", "depth", "top", "subsystem", "method", "params", "unknown"],
)
def test_a_bad_configuration_is_named_and_loads_nothing(daemon, text, complaint):
    assert complaint in rpc(daemon, "load_config", stdin=text, status=1).stderr
    assert not bdev_names(daemon)


def test_load_config_names_a_file_that_it_cannot_read(address):
    done = run_client(OURS, address, "load_config", "-j", address.parent / "none", status=1)
    assert "none: No such file or directory" in done.stderr


def test_load_config_names_what_came_too_late(daemon):
    text = config_of({"method": "bdev_set_options"}, null_create("Null0"))
    assert "bdev_set_options" in rpc(daemon, "load_config", stdin=text).stdout
    assert bdev_names(daemon) == ["Null0"]


def test_one_subsystem_is_saved_and_loaded(daemon):
    rpc(daemon, "bdev_null_create", "Null0", "1", "512")
    saved = rpc(daemon, "save_subsystem_config", "-n", "bdev").stdout
    daemon.restart()
    rpc(daemon, "load_subsystem_config", stdin=saved)
    assert bdev_names(daemon) == ["Null0"]


def test_save_config_names_an_unknown_subsystem(daemon):
    done = rpc(daemon, "save_config", "-s", "bdevs", status=1)
    assert "no subsystem 'bdevs'" in done.stderr
    assert not done.stdout
