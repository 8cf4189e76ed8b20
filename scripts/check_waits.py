#!/usr/bin/env python3
"""Checks that a C function's name says whether it can yield. usage: check_waits.py [FILE]...

A fiber yields only inside a function whose name ends in _wait. Two rules keep that true:

1. Only a _wait function calls a _wait function, or a pointer that is named so.
2. A _wait function is handed only to a field, variable or parameter that is named so.

It reads the text and not a compiler's tree, so that it also covers the optional parts that this
machine cannot build. With no FILE it checks the whole product.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from penstock_rpc.program import exit_status

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("include", "lib", "module", "app")

# These are the system's. They block a thread, and yield to no fiber.
FOREIGN = re.compile(r"(epoll|sem|pthread_cond|pthread_barrier)_wait")
# Every fiber's outermost frame, which nothing calls.
FIBER_ENTRY = "fiber_main"

TOKEN = re.compile(
    r"""(?P<skip>/\*.*?\*/|//[^\n]*|\\\n)|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
    r"|\w+|\#\#|->|[=!<>]=|&&|\|\||\.\.\.|\n|\S",
    re.DOTALL,
)
OPENERS = {")": "(", "]": "[", "}": "{"}
TESTS = {"if", "while", "for", "assert", "debug_assert", "likely", "unlikely", "sizeof"}
OPERATORS = {"?", "&&", "||", "==", "!="}


def is_wait(name: str) -> bool:
    return name.endswith("_wait") and not FOREIGN.fullmatch(name)


class Code:
    """A run of tokens: a file without its directives, or the body of a macro."""

    def __init__(self, tokens: list[tuple[str, int]]) -> None:
        self.words = [word for word, _ in tokens]
        self.lines = [line for _, line in tokens]
        self.partner: dict[int, int] = {}
        self.parent: list[int] = []  # the bracket that each token is inside, or -1
        stack = [-1]
        for i, word in enumerate(self.words):
            if word in OPENERS and self[stack[-1]] == OPENERS[word]:
                self.partner[i] = stack.pop()
                self.partner[self.partner[i]] = i
            self.parent.append(stack[-1])
            if word in OPENERS.values():
                stack.append(i)

    def __getitem__(self, i: int) -> str:
        return self.words[i] if 0 <= i < len(self.words) else ""

    def commas(self, opener: int, end: int) -> list[int]:
        return [i for i in range(opener, end) if self[i] == "," and self.parent[i] == opener]

    def function_at(self, i: int) -> str | None:
        """The name of the function whose body holds a token."""
        while self.parent[i] >= 0:
            i = self.parent[i]
        if self[i] == "{" and self[i - 1] == ")":
            name = self[self.partner[i - 1] - 1]
            return name if name.isidentifier() else None
        return None

    def after(self, i: int) -> int:
        """The token that follows a name and its subscript, if it has one."""
        return (self.partner[i + 1] if self[i + 1] == "[" else i) + 1

    def is_called(self, i: int) -> bool:
        return self[self.after(i)] == "("

    def target_of(self, equals: int) -> str:
        """The name of the field, variable or array that an `=` stores into."""
        i = equals - 1
        if self[i] == "]" and self[self.partner[i] - 1] in {"{", ","}:  # a designator
            return self.target_of(self.parent[i] - 1)
        if self[i] == ")":  # the parameters of a pointer that is being declared
            i = self.partner[i] - 2
        return self[self.partner[i] - 1 if self[i] == "]" else i]

    def signatures(self) -> Iterator[tuple[str, list[list[str]]]]:
        """Each function and pointer to one that is declared, with its parameters' words."""
        for i, word in enumerate(self.words):
            if word != "(" or i not in self.partner or self.function_at(i):
                continue
            is_pointer = self[i - 1] == ")" and self[i - 3] == "*"
            if is_pointer or (self.parent[i] < 0 and not self[i - 1].isupper()):
                bounds = [i, *self.commas(i, self.partner[i]), self.partner[i]]
                pairs = zip(bounds, bounds[1:], strict=False)
                yield self[i - 1 - is_pointer], [self.words[a + 1 : b] for a, b in pairs]


@dataclass
class Macro:
    parameters: list[str]
    body: Code


class Source:
    def __init__(self, path: Path) -> None:
        self.macros: dict[str, Macro] = {}
        plain: list[tuple[str, int]] = []
        pending: list[tuple[str, int]] = []
        line = 1
        for match in TOKEN.finditer(path.read_text() + "\n"):
            word = match.group()
            if word == "\n":
                if pending and pending[0][0] == "#":
                    self.add_directive(pending[1:])
                else:
                    plain += pending
                pending = []
            elif not match.group("skip"):
                pending.append((word, line))
            line += word.count("\n")
        self.code = Code(plain)
        self.signatures = dict(self.code.signatures())

    def add_directive(self, tokens: list[tuple[str, int]]) -> None:
        code = Code(tokens)
        if code[0] == "define":
            end = code.partner.get(2, 1) if code[2] == "(" else 1
            if end == len(tokens) - 1:  # the brackets are its value
                end = 1
            names = [word for word in code.words[3:end] if word != ","]
            self.macros[code[1]] = Macro(names, Code(tokens[end + 1 :]))


class Checker:
    """Checks one file. Its own declarations come before those of the headers."""

    def __init__(self, source: Source, headers: list[Source]) -> None:
        self.source = source
        self.macros: dict[str, Macro] = {}
        self.signatures: dict[str, list[list[str]]] = {}
        for each in [*headers, source]:
            self.macros |= each.macros
            self.signatures |= each.signatures

    def yields(self, code: Code, i: int, seen: tuple[str, ...] = ()) -> bool:
        """Whether a token calls a _wait function, itself or as a macro."""
        name = code[i]
        if is_wait(name):
            return code.is_called(i) and code[i - 1] != "##"
        if name not in self.macros or name in seen:
            return False
        body = self.macros[name].body
        return any(
            self.yields(body, j, (*seen, name)) and not body.function_at(j)
            for j in range(len(body.words))
        )

    def wrong_parameter(self, callee: str, position: int, caller: str) -> str | None:
        if macro := self.macros.get(callee):
            name = macro.parameters[min(position, len(macro.parameters) - 1)]
            body = macro.body
            for i, word in enumerate(body.words):
                if word == name.replace("...", "__VA_ARGS__") and body[i - 1] not in ("#", "##"):
                    if body.is_called(i) and not is_wait(body.function_at(i) or ""):
                        return f"macro {callee}, which calls it"
                    if not body.is_called(i) and (place := self.wrong_place(body, i)):
                        return place
            return None
        if callee not in self.signatures and is_wait(caller):
            return None  # another library's function, which calls back before it returns
        parameters = self.signatures.get(callee, [])
        if position < len(parameters) and any(map(is_wait, parameters[position])):
            return None
        return f"parameter {position + 1} of {callee}"

    def wrong_place(self, code: Code, i: int) -> str | None:
        """Where the value at a token goes, if that is a place whose name does not end in _wait."""
        is_declared = code[i - 1] == "*" or (code[i - 1].isidentifier() and code[i - 1] != "return")
        after = code[code.after(i)]
        if is_declared or after in {*OPERATORS, "=", "##"} or code[i - 1] in {"==", "!="}:
            return None
        opener = code.parent[i]
        for j in range(i - 1, opener, -1):
            if code.parent[j] != opener:
                continue
            if code[j] == "=":
                target = code.target_of(j)
                return None if is_wait(target) else target
            if code[j] == "return":
                return "the result of a function"
            if code[j] in {"!", "&&", "||"}:
                return None
            if code[j] in {",", ";"}:
                break
        before = code[opener - 1]
        if code[opener] == "(" and before not in TESTS:
            if before.isidentifier() and before != "return":
                position = len(code.commas(opener, i))
                return self.wrong_parameter(before, position, code.function_at(i) or "")
            return self.wrong_place(code, opener)
        if code[opener] == "{" or (opener < 0 and ";" not in code.words):
            return "a field without a designator"
        return None

    def faults(self) -> Iterator[tuple[int, str]]:
        for code in [self.source.code, *(macro.body for macro in self.source.macros.values())]:
            for i, word in enumerate(code.words):
                if self.yields(code, i):
                    caller = code.function_at(i)
                    if caller and not is_wait(caller) and caller != FIBER_ENTRY:
                        yield code.lines[i], f"{caller} calls {word}, so name it {caller}_wait"
                elif is_wait(word) and not code.is_called(i):
                    place = self.wrong_place(code, i)
                    if place:
                        yield code.lines[i], f"{word} goes to {place}, and not to a _wait name"


def main(arguments: list[str]) -> int:
    product = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.[ch]"))
    headers = {path: Source(path) for path in product if path.suffix == ".h"}
    failed = False
    for path in [Path(argument).resolve() for argument in arguments] or product:
        public = [each for at, each in headers.items() if at.is_relative_to(ROOT / "include")]
        beside = [each for at, each in headers.items() if at.parent == path.parent]
        shown = path.relative_to(ROOT) if path.is_relative_to(ROOT) else path
        for line, fault in Checker(Source(path), public + beside).faults():
            print(f"{shown}:{line}: {fault}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(sys.argv[1:])))
