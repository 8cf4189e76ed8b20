"""The daemon's counters at one moment, and what a disk has done between two such moments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from penstock_rpc.client import Client, Params, RpcError

METHOD_NOT_FOUND = -32601
OPS = ("read", "write", "flush", "unmap", "write_zeroes")


@dataclass
class Reading:
    tick_rate: int
    ticks: int
    reactors: dict[int, Params]
    disks: dict[str, Params]
    queues: dict[str, dict[int, Params]]
    controllers: dict[str, Params]
    stores: list[Params]
    mirrors: list[Params]
    jobs: list[Params]  # that have not ended


def _if_known(client: Client, method: str, **params: Any) -> list[Params]:
    """After an upgrade, the daemon is of the earlier release until it is restarted."""
    try:
        return list(client.call(method, params))
    except RpcError as error:
        if error.code != METHOD_NOT_FOUND:
            raise
        return []


def read(client: Client) -> Reading:
    iostat, reactors, groups = client.call_batch(
        [("bdev_get_iostat", {}), ("framework_get_reactors", {}), ("queue_get_stats", {})]
    )
    for disk in iostat["bdevs"]:
        disk["errors"] = sum(disk["io_error"].values())
    return Reading(
        iostat["tick_rate"],
        iostat["ticks"],
        {reactor["lcore"]: reactor for reactor in reactors["reactors"]},
        {disk["name"]: disk for disk in iostat["bdevs"]},
        {each["ctrlr"]: {q["index"]: q for q in each["queues"]} for each in groups},
        {each["ctrlr"]: each for each in _if_known(client, "metrics_get_controllers")},
        _if_known(client, "bdev_lvol_get_lvstores"),
        _if_known(client, "bdev_raid_get_bdevs", category="all"),
        [j for j in _if_known(client, "bdev_get_jobs") if j["state"] in ("running", "ready")],
    )


def growth(new: Params, old: Params | None, counter: str) -> int:
    """A counter that has gone back was reset, or belongs to a new object of the same name."""
    before, now = (old or {}).get(counter, 0), new.get(counter, 0)
    return int(now - before if now >= before else now)


@dataclass
class Activity:
    """A disk's, over an interval. Times are in seconds, and summed over its requests."""

    interval_s: float
    requests: int  # that succeeded
    errors: int
    latency_s: float
    limit_wait_s: float
    space_wait_s: float
    was_never_empty: bool  # as far as two readings can tell

    @staticmethod
    def between(old: Params | None, new: Params, interval_s: float, tick_rate: int) -> Activity:
        return Activity(
            interval_s,
            sum(growth(new, old, f"num_{op}_ops") for op in OPS),
            growth(new, old, "errors"),
            sum(growth(new, old, f"{op}_latency_ticks") for op in OPS) / tick_rate,
            growth(new, old, "limit_wait_ticks") / tick_rate,
            growth(new, old, "space_wait_ticks") / tick_rate,
            bool(old and old.get("num_in_flight") and new.get("num_in_flight")),
        )
