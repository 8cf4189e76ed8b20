"""Saving and loading configurations. Each of these commands makes several calls."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from penstock_rpc import commands, config
from penstock_rpc.client import Client, ClientError, Params
from penstock_rpc.table import Command, comma_list, flag, force, opt, toggle


def _write(saved: Params, params: Params) -> None:
    print(json.dumps(saved, indent=params["indent"] if params["indent"] >= 0 else None))


def _read(params: Params) -> Any:
    source = params.get("json_conf")
    if source is None:
        return config.parse(sys.stdin.buffer.read(), "standard input")
    if source.lstrip().startswith("{"):
        return config.parse(os.fsencode(source), "--json-conf")
    try:
        return config.parse(Path(source).read_bytes(), source)
    except OSError as error:
        raise ClientError(f"cannot read {source}: {error.strerror}") from None


def _report(skipped: list[str]) -> None:
    if skipped:
        print(f"Some configs were skipped, as the daemon's state forbids them: {' '.join(skipped)}")


def _save(client: Client, params: Params) -> None:
    only, with_batches = params.get("subsystems", ()), params.get("with_batches", False)
    _write(config.save(client, only, with_batches=with_batches), params)


def _save_subsystem(client: Client, params: Params) -> None:
    with_batches = params.get("with_batches", False)
    _write(config.save_subsystem(client, params["name"], with_batches=with_batches), params)


def _guarded_methods() -> set[str]:
    """But for one that erases a disk, which a start with -c refuses too."""
    return {
        command.method
        for command in commands.by_name().values()
        if any(argument.param == "force" for argument in command.arguments)
    } - {"bdev_luks_format"}


def _load(client: Client, params: Params) -> None:
    loaded = _read(params)
    if "force" in params and isinstance(loaded, dict):
        config.force(loaded.get("subsystems"), _guarded_methods())
    _report(config.load(client, loaded, include_aliases="include_aliases" in params))


def _load_subsystem(client: Client, params: Params) -> None:
    loaded = _read(params)
    if "force" in params:
        config.force([loaded], _guarded_methods())
    _report(config.load_subsystem(client, loaded))


INDENT = opt("-i --indent", "spaces per level; negative for one line (default: 2)", int, default=2)
WITH_BATCHES = toggle("--with-batches", "keep calls that the daemon groups in their groups")
SOURCE = opt("-j --json-conf", "a file, or the JSON itself (default: standard input)")
FORCE = force("also what --protect would refuse, as a start with -c does")

COMMANDS = [
    Command(
        "save_config",
        "Print the configuration, for load_config or the daemon's -c.",
        INDENT,
        opt("-s --subsystems", "only these, comma-separated, and what they need", comma_list),
        WITH_BATCHES,
        run=_save,
    ),
    Command(
        "load_config",
        "Load a configuration, and end --wait-for-rpc.",
        flag("-i --include-aliases", "accept methods under their former names"),
        SOURCE,
        FORCE,
        run=_load,
    ),
    Command(
        "save_subsystem_config",
        "Print one subsystem's configuration.",
        INDENT,
        opt("-n --name", "the subsystem", required=True),
        WITH_BATCHES,
        run=_save_subsystem,
    ),
    Command(
        "load_subsystem_config",
        "Load what save_subsystem_config printed.",
        SOURCE,
        FORCE,
        run=_load_subsystem,
    ),
]
