"""The methods about the daemon itself."""

import os
import signal
from pathlib import Path

import pytest

from harness.daemon import RpcError


def test_subsystems_come_after_their_dependencies(daemon):
    seen = set()
    for subsystem in daemon.rpc("framework_get_subsystems"):
        assert seen >= set(subsystem["depends_on"])
        assert isinstance(daemon.rpc("framework_get_config", name=subsystem["subsystem"]), list)
        seen.add(subsystem["subsystem"])
    assert "bdev" in seen
    with pytest.raises(RpcError, match="no subsystem 'nope'"):
        daemon.rpc("framework_get_config", name="nope")


def user_time(core):
    lines = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    return next(int(words[1]) for words in lines if words[0] == f"cpu{core}")


def test_reactors_and_threads(start_daemon):
    cores = sorted(os.sched_getaffinity(0))[:2]
    user_time_before = user_time(cores[0])
    daemon = start_daemon("-m", str(cores))
    reply = daemon.rpc("framework_get_reactors")
    assert reply["pid"] == daemon.pid
    assert [reactor["lcore"] for reactor in reply["reactors"]] == cores
    for reactor in reply["reactors"]:
        assert os.sched_getaffinity(reactor["tid"]) == {reactor["lcore"]}
        assert reactor["usr"] <= user_time(reactor["lcore"])
    assert reply["reactors"][0]["usr"] >= user_time_before

    before, after = (daemon.rpc("thread_get_stats")["threads"] for _ in range(2))
    assert [int(thread["cpumask"], 16) for thread in before] == [1 << core for core in cores]
    for old, new in zip(before, after, strict=True):
        assert new["busy"] + new["idle"] > old["busy"] + old["idle"]


def test_version(daemon):
    reply = daemon.rpc("spdk_get_version")
    assert reply["version"].startswith("Penstock v")
    assert reply["fields"] == {"major": 26, "minor": 5, "patch": 0, "suffix": ""}


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "15"])
def test_kill_instance_answers_and_stops(daemon, name):
    assert daemon.rpc("spdk_kill_instance", sig_name=name) is True
    assert daemon.wait() == 0
    assert not daemon.rpc_socket.exists()


def test_kill_instance_with_other_signals(daemon):
    with pytest.raises(RpcError, match="sig_name"):
        daemon.rpc("spdk_kill_instance", sig_name="SIGSEGV")
    with pytest.raises(ConnectionError):
        daemon.rpc("spdk_kill_instance", sig_name="SIGKILL")
    assert daemon.wait() == -signal.SIGKILL


def test_log_flags(daemon):
    daemon.rpc("log_set_flag", flag="rpc")
    assert daemon.rpc("log_get_flags")["rpc"] is True
    daemon.rpc("log_clear_flag", flag="all")
    assert not any(daemon.rpc("log_get_flags").values())
    assert daemon.log.count("log_get_flags: done") == 1
    with pytest.raises(RpcError, match="no log flag 'nope'"):
        daemon.rpc("log_set_flag", flag="nope")


def test_tuning_methods_get_one_notice(daemon):
    for _ in range(2):
        assert daemon.rpc("framework_set_scheduler", name="dynamic", period=1000) is True
    assert daemon.log.count("framework_set_scheduler") == 1


def test_the_level_silences_notices(daemon):
    daemon.rpc("log_set_print_level", level="warning")
    assert daemon.rpc("log_get_print_level") == "WARNING"
    daemon.rpc("framework_set_scheduler", name="static")
    assert "framework_set_scheduler" not in daemon.log
