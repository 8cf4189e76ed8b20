"""Finds the commands: every module in this folder has a list, COMMANDS (see table.py)."""

import importlib
import pkgutil
from functools import cache

from penstock_rpc.table import Command


@cache
def by_area() -> dict[str, list[Command]]:
    areas = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {area: importlib.import_module(f"{__name__}.{area}").COMMANDS for area in areas}


@cache
def by_name() -> dict[str, Command]:
    return {command.name: command for table in by_area().values() for command in table}
