"""Saves a daemon's configuration, and replays one, in the format that the daemon's -c reads.

A configuration is checked whole, its shape and its method names, before its first call is sent.
"""

from __future__ import annotations

import io
import json
import re
from collections.abc import Container, Sequence
from typing import Any

from . import syntax
from .client import Client, ClientError, Params

# Strings are matched too, so that "//" inside one is not taken for a comment.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)

_GUESTS_DISKS = {
    "bdev_skip_examine": ["name"],
    "bdev_raid_create": ["base_bdevs"],
    "vhost_create_blk_controller": ["dev_name"],
    "vhost_scsi_controller_add_target": ["bdev_name"],
    "nvmf_subsystem_add_ns": ["namespace", "bdev_name"],
    "nbd_create_export": ["bdev_name"],
    "nbd_start_disk": ["bdev_name"],
}


def save_subsystem(client: Client, name: str, *, with_batches: bool = False) -> Params:
    params = {"name": name, "with_batches": True} if with_batches else {"name": name}
    return {"subsystem": name, "config": client.call("framework_get_config", params)}


def save(client: Client, only: Sequence[str] = (), *, with_batches: bool = False) -> Params:
    """Returns every subsystem's configuration, or that of `only` and what they depend on."""
    listed = client.call("framework_get_subsystems")
    needs = {subsystem["subsystem"]: subsystem["depends_on"] for subsystem in listed}
    wanted: set[str] = set()
    pending = list(only or needs)
    while pending:
        name = pending.pop()
        if name not in needs:
            raise ClientError(f"there is no subsystem '{name}'; choose from {', '.join(needs)}")
        if name not in wanted:
            wanted.add(name)
            pending += needs[name]
    names = [name for name in needs if name in wanted]
    return {"subsystems": [save_subsystem(client, n, with_batches=with_batches) for n in names]}


def parse(data: bytes, source: str) -> Any:
    """Parses JSON that may have a byte-order mark and comments. `source` names it in errors."""

    def blank_comment(match: re.Match[str]) -> str:
        # Blanks of the same shape keep the line and column of a later error true.
        return match[1] or re.sub(r"[^\n]", " ", match[0])

    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        return syntax.loads(_STRING_OR_COMMENT.sub(blank_comment, text))
    except json.JSONDecodeError as error:
        raise ClientError(f"{source}: {syntax.explain(error)}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ClientError(
            f"{source}: line {line}: this is not UTF-8; save the file as that"
        ) from None
    except RecursionError:
        raise ClientError(f"{source}: the JSON is nested too deeply") from None


def load(client: Client, config: Any, *, include_aliases: bool = False) -> list[str]:
    """Replays a configuration, and initialises a daemon that waits for that.

    Returns the methods that were skipped because the daemon's start-up is over.
    """
    subsystems = config.get("subsystems") if isinstance(config, dict) else None
    if not isinstance(subsystems, list):
        raise ClientError('a configuration must be an object with a "subsystems" list')
    calls = [call for subsystem in subsystems for call in _calls_of(subsystem)]
    _check_methods(client, calls, include_aliases)
    allowed = _methods(client, include_aliases, current=True)
    calls = _send_allowed(client, calls, allowed)
    if "framework_start_init" in allowed:
        client.call("framework_start_init")
        calls = _send_allowed(client, calls, _methods(client, include_aliases, current=True))
    return _names(calls)


def load_subsystem(client: Client, subsystem: Any) -> list[str]:
    """Replays one subsystem. Returns the methods that the daemon's state made it skip."""
    calls = _calls_of(subsystem)
    _check_methods(client, calls, include_aliases=False)
    allowed = _methods(client, include_aliases=False, current=True)
    return _names(_send_allowed(client, calls, allowed))


def force(subsystems: Any, methods: Container[str]) -> None:
    """Sets `force` in each call of those methods. What is no list of subsystems is left alone."""
    for subsystem in subsystems if isinstance(subsystems, list) else ():
        for call in _calls_of(subsystem):
            if call["method"] in methods:
                call["params"] = {**(call.get("params") or {}), "force": True}


def _calls_of(subsystem: Any) -> list[Params]:
    if not isinstance(subsystem, dict) or "config" not in subsystem:
        raise ClientError(f'a subsystem must be an object with a "config", not {_brief(subsystem)}')
    where = f"subsystem '{subsystem.get('subsystem', '')}'"
    entries = [] if subsystem["config"] is None else subsystem["config"]
    if not isinstance(entries, list):
        raise ClientError(f'{where}: "config" must be a list, not {_brief(entries)}')
    # An entry that is itself a list is a batch of calls.
    calls = [call for entry in entries for call in (entry if isinstance(entry, list) else [entry])]
    for call in calls:
        if not isinstance(call, dict) or not isinstance(call.get("method"), str):
            raise ClientError(f'{where}: an entry must have a "method", unlike {_brief(call)}')
        if not isinstance(call.get("params"), (dict, type(None))):
            raise ClientError(f'{where}: the "params" of {call["method"]} must be an object')
    return calls


def _methods(client: Client, include_aliases: bool, *, current: bool) -> set[str]:
    params = {"current": current, "include_aliases": include_aliases}
    return set(client.call("rpc_get_methods", params))


def _check_methods(client: Client, calls: list[Params], include_aliases: bool) -> None:
    known = _methods(client, include_aliases, current=False)
    unknown = [name for name in _names(calls) if name not in known]
    if unknown:
        raise ClientError(
            f"Unknown method in the configuration: {', '.join(unknown)}. Nothing was loaded; "
            "rpc_get_methods lists what this daemon has."
        )


def _send_allowed(client: Client, calls: list[Params], allowed: set[str]) -> list[Params]:
    """Sends the allowed calls in order, and returns the others."""
    # A guest can write a volume store on its disk, so the daemon hears of those disks first.
    if "bdev_skip_examine" in allowed:
        for name in (name for call in calls for name in _guests_disks(call)):
            client.call("bdev_skip_examine", {"name": name})
    for call in calls:
        if call["method"] in allowed:
            client.call(call["method"], call.get("params"))
    return [call for call in calls if call["method"] not in allowed]


def _guests_disks(call: Params) -> list[str]:
    """The bdevs that this call lets a guest write."""
    value = call.get("params")
    if call["method"] not in _GUESTS_DISKS or (value and value.get("readonly")):
        return []
    if call["method"] == "nbd_create_export" and not (value and value.get("writable")):
        return []
    for key in _GUESTS_DISKS[call["method"]]:
        value = value.get(key) if isinstance(value, dict) else None
    names = value if isinstance(value, list) else [value]
    return [name for name in names if isinstance(name, str)]


def _names(calls: list[Params]) -> list[str]:
    return list(dict.fromkeys(call["method"] for call in calls))


def _brief(value: Any) -> str:
    return json.dumps(value)[:80]
