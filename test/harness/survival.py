"""Shorthand for the tests in which a daemon, a neighbour or a disk fails."""

import json
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from harness.blk import attach_blk
from harness.daemon import Daemon
from harness.disk import Disk
from harness.orders import Qemu11
from harness.scsi import attach_scsi, serve_scsi
from harness.serving import CONTROLLER, serve_blk

# A daemon runs in its own folder.
STATE_FILE = ("--state-file", "state.json")
TWO_REACTORS = ("-m", str(sorted(os.sched_getaffinity(0))[:2]).replace(" ", ""))


def serve(daemon: Daemon, protocol: str, bdev: str, controller: str = CONTROLLER) -> Path:
    """`protocol` is "blk" or "scsi"."""
    if protocol == "blk":
        return serve_blk(daemon, bdev, controller)
    return serve_scsi(daemon, bdev, controller=controller)


def attach(protocol: str, socket: Path, **options: Any) -> AbstractContextManager[Disk]:
    return (attach_blk if protocol == "blk" else attach_scsi)(socket, Qemu11, **options)


def delay(daemon: Daemon, bdev: str, read_us: int, write_us: int) -> str:
    """Stacks a bdev on which one request in 100 takes four times as long as the others."""
    latencies = {
        "avg_read_latency": read_us,
        "p99_read_latency": 4 * read_us,
        "avg_write_latency": write_us,
        "p99_write_latency": 4 * write_us,
    }
    return str(
        daemon.rpc("bdev_delay_create", name=f"slow_{bdev}", base_bdev_name=bdev, **latencies)
    )


def controller_info(daemon: Daemon, controller: str = CONTROLLER) -> dict[str, Any]:
    return dict(daemon.rpc("vhost_get_controllers", name=controller)[0])


def requests_in_flight(daemon: Daemon, controller: str = CONTROLLER) -> int:
    sessions = controller_info(daemon, controller)["sessions"]
    return sum(session["inflight_task_cnt"] for session in sessions)


def crash(daemon: Daemon) -> None:
    daemon.kill()
    daemon.start()


def saved_calls(daemon: Daemon) -> list[dict[str, Any]]:
    """Those in the daemon's STATE_FILE."""
    subsystems = json.loads((daemon.dir / "state.json").read_text())["subsystems"]
    return [call for subsystem in subsystems for call in subsystem["config"]]
