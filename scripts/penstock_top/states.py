"""Says in a word or two how a disk or a guest is doing, and why. doc/operations.md has the list."""

from __future__ import annotations

from collections.abc import Sequence

from .readings import Activity

SLOW_S = 0.02  # the mean latency from which a disk is called slow
THROTTLED_SHARE = 0.1  # of the interval, or of the latency, that is spent waiting for a limit

# The worst comes first.
DISK_STATES = ("no space", "errors", "no answer", "throttled", "slow disk", "ok", "idle")
UNTROUBLED = ("ok", "idle", "no guest", "-")
WITHOUT_GUEST = ("created", "listening", "connected", "disabled", "shut_down")


def disk_state(disk: Activity) -> str:
    if disk.space_wait_s:
        return "no space"
    if disk.errors:
        return "errors"
    if disk.limit_wait_s > THROTTLED_SHARE * min(disk.interval_s, disk.latency_s):
        return "throttled"
    if not disk.requests:
        return "no answer" if disk.was_never_empty else "idle"
    return "slow disk" if disk.latency_s >= SLOW_S * disk.requests else "ok"


def guest_state(controller_state: str, disks: Sequence[Activity]) -> str:
    """That of its worst disk, unless something is the matter with the controller."""
    if controller_state in WITHOUT_GUEST:
        return "no guest"
    if controller_state != "running":
        return controller_state.replace("_", " ")
    return min(map(disk_state, disks), key=DISK_STATES.index, default="idle")
