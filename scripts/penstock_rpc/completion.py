"""What may come next on a command line, for scripts/completion.sh."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from . import commands


def candidates(parser: argparse.ArgumentParser, words: Sequence[str]) -> list[str]:
    """The last word is the one being typed. With no candidate, the shell offers files."""
    *typed, partial = words or [""]
    known = commands.by_name()
    is_global = True
    awaited = None  # the option whose value comes next
    position = 0
    for word in typed:
        if awaited:
            awaited = awaited if word == "=" else None  # bash splits --name=value in three
        elif word.startswith("-"):
            takers = (a for a in parser._actions if word in a.option_strings and a.nargs != 0)
            awaited = next(takers, None)
        elif not is_global:
            position += 1
        elif word in known:
            parser, is_global = known[word].parser(), False
        else:
            return []
    shown = [action for action in parser._actions if action.help != argparse.SUPPRESS]
    if awaited:
        offered = list(awaited.choices or ())
    elif partial.startswith("-"):
        offered = [spelling for action in shown for spelling in action.option_strings]
    elif is_global:
        offered = list(known)
    else:
        due = [action for action in shown if not action.option_strings][position : position + 1]
        offered = [choice for action in due for choice in action.choices or ()]
    return sorted(word for word in map(str, offered) if word.startswith(partial))
