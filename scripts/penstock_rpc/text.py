"""Keeps what others have written, such as a disk's name, from commanding the terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells each control character as the daemon's log does: its bytes, like \\x1b."""
    return _CONTROL.sub(lambda match: "".join(f"\\x{byte:02x}" for byte in match[0].encode()), text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
