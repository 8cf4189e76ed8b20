"""Explains a syntax error in JSON that a person wrote, in the words of lib/rpc/config_syntax.c."""

from __future__ import annotations

import json
import re
from typing import Any, NoReturn

# How much of a long line is shown around the error.
CHARACTERS_BEFORE = 60
CHARACTERS_AFTER = 40

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[][{},:]|[^][{},:" \t\r\n]+', re.DOTALL)
_VALUE = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_SECRET = re.compile("key|secret|psk", re.IGNORECASE)
_FOREIGN_TOKENS = {
    "'": "text goes in double quotes, not single ones",
    "\u201c": "text goes in straight double quotes, not curly ones",
    "\u201d": "text goes in straight double quotes, not curly ones",
    "\u00a0": "this is a no-break space; use a plain one",
    "#": "a comment begins with //, not with #",
    "```": "this is a Markdown fence; remove it",
    "/*": "this comment is never closed",
}


def loads(text: str) -> Any:
    """json.loads(), but without the NaN and Infinity that Python adds to JSON."""

    def refuse(word: str) -> NoReturn:
        start = next(token.start() for token in _TOKEN.finditer(text) if token[0].startswith(word))
        raise json.JSONDecodeError("Expecting value", text, start)

    return json.loads(text, parse_constant=refuse)


def explain(error: json.JSONDecodeError) -> str:
    offset, cause = _find_cause(error)
    start = error.doc.rfind("\n", 0, offset) + 1
    line, column = error.doc[start:].partition("\n")[0], offset - start
    number = error.doc.count("\n", 0, start) + 1
    where = f"line {number}, column {column + 1}: {cause}"
    # A key's name may stand on an earlier line.
    member = max(error.doc.rfind(mark, 0, start) for mark in ",{}[]") + 1
    if not line.strip() or _SECRET.search(error.doc, member, start + len(line)):
        return where
    before, after = line[:column].lstrip(" \t"), line[column:].rstrip(" \t")
    if len(before) > CHARACTERS_BEFORE:
        before = "..." + before[-CHARACTERS_BEFORE:]
    if len(after) > CHARACTERS_AFTER:
        after = after[:CHARACTERS_AFTER] + "..."
    return f"{where}. The line: {before}{after}"


def _find_cause(error: json.JSONDecodeError) -> tuple[int, str]:
    # Python points at a trailing comma from 3.13 on, and before that at the bracket.
    offset = error.pos + ("trailing comma" in error.msg)
    before = None
    for token in _TOKEN.finditer(error.doc):
        if token.end() > offset and not error.msg.startswith("Unterminated"):
            break
        before = token
    else:
        return len(error.doc), "the text ends before the JSON value does"
    first = token[0][0]
    if first in "}]," and before and before[0] == ",":
        if first == ",":
            return before.start(), "there are two commas; remove one"
        return before.start(), "a trailing comma is not allowed; remove it"
    cause = None if first in '{}[],:"' else _word_cause(token[0])
    if error.msg.startswith("Invalid control") and error.doc[error.pos] == "\n":
        cause = "this string is not closed on its line"
    elif error.msg.startswith("Invalid \\"):
        cause = "a backslash in this string must be written twice"
    elif not cause and first not in "}],:" and error.msg.startswith("Expecting ','"):
        cause = "a comma is missing before this"
    return (token.start(), cause) if cause else (error.pos, error.msg.removesuffix(" at"))


def _word_cause(word: str) -> str | None:
    for opening, cause in _FOREIGN_TOKENS.items():
        if word.startswith(opening):
            return cause
    if _VALUE.fullmatch(word):
        return None
    return (
        "text goes in double quotes, a number is plain decimal, and true, false and null "
        "are in lower case"
    )
