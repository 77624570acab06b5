"""Text that arrives in pieces, read by generators that yield when they need more of it."""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

from structgen.tool_formats.family import PLACEHOLDERS, Patterns, split

T = TypeVar("T")
Reading = Generator[None, None, T]
Found = tuple[int, re.Match[str]]  # an alternative's index, and its match

_PLACEHOLDERS = PLACEHOLDERS | {"~": r"[ \t\r\n]*", "KEY": "[^>]+", "TYPE": r"\w+"}


class CutOffError(Exception):
    """The text ended where more was due."""


class MismatchError(Exception):
    """The text is not what the constraint allows, so it was written without one."""


class Expected:
    """Alternatives, each a row of choices among patterns. `name` is the regex for NAME."""

    def __init__(self, alternatives: Sequence[Sequence[Patterns]], name: str = "") -> None:
        self._name = name
        wholes = [self._regex(each, "%s") for each in alternatives]
        self.each = list(map(re.compile, wholes))
        self.any = re.compile("|".join(wholes) or "(?!)")
        # The text may end in place of any character, so this matches all starts of a match.
        starts = (self._regex(each, r"(?:%s|\Z)") for each in alternatives)
        self.open = re.compile(rf"(?:{'|'.join(starts)})\Z")

    def _regex(self, row: Sequence[Patterns], atom: str) -> str:
        def one(pattern: str) -> str:
            return "".join(
                atom % self._placeholder(part, atom)
                if index % 2
                else "".join(atom % re.escape(char) for char in part)
                for index, part in enumerate(split(pattern))
            )

        longest_first = (sorted(patterns, key=len, reverse=True) for patterns in row)
        return "".join(
            f"(?:{'|'.join(map(one, patterns)) if patterns else '(?!)'})"
            for patterns in longest_first
        )

    def _placeholder(self, part: str, atom: str) -> str:
        if part == "NAME" and atom != "%s":
            return rf"{self._name}(?:\\\Z)?|\\\Z"  # The text may end inside an escape.
        if part == "RANDOM" and atom != "%s":
            part = "WORD"  # It may end after fewer characters.
        regex = self._name if part == "NAME" else _PLACEHOLDERS[part]
        return f"({regex})" if part in ("NAME", "NUMBER", "TYPE") else regex


@lru_cache(maxsize=1024)
def one_of(*patterns: str, name: str = "") -> Expected:
    return Expected([[(pattern,)] for pattern in patterns], name)


class Stream:
    """Only `text[at:]` is kept: what has come and is not yet read."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.final = False
        self.in_string = False  # all is read, and a JSON string of the arguments is open

    def add(self, text: str, final: bool) -> None:
        self.text, self.at, self.final = self.text[self.at :] + text, 0, final
        self.in_string = False

    def more(self) -> Reading[None]:
        if self.final:
            raise CutOffError
        yield

    def rest(self) -> Reading[str]:
        """All that is still to come."""
        parts = []
        while True:
            parts.append(self.text[self.at :])
            self.at = len(self.text)
            if self.final:
                return "".join(parts)
            yield

    def look(self, expected: Expected) -> Found | None:
        """The alternative that matches the text so far, the longest or else the first."""
        best, end = None, -1
        for index, regex in enumerate(expected.each):
            match = regex.match(self.text, self.at)
            if match and match.end() > end:
                best, end = (index, match), match.end()
        return best

    def peek(self, expected: Expected) -> Reading[Found | None]:
        """`look`, once no more text can change the result."""
        while not self.final and expected.open.match(self.text, self.at):
            yield
        return self.look(expected)

    def take(self, expected: Expected) -> Reading[Found]:
        while not self.final and expected.open.match(self.text, self.at):
            yield
        if found := self.look(expected):
            self.at = found[1].end()
            return found
        raise CutOffError if expected.open.match(self.text, self.at) else MismatchError

    def skip(self, expected: Expected) -> Reading[int | None]:
        """`take`, if an alternative is there."""
        if found := (yield from self.peek(expected)):
            self.at = found[1].end()
        return found[0] if found else None

    def until(self, expected: Expected, write: Callable[[str], object]) -> Reading[None]:
        """Hand on the text before the next match, as soon as it can be no part of one."""
        while True:
            text, at = self.text, self.at
            held = None if self.final else expected.open.search(text, at)
            end = held.start() if held else len(text)
            match = expected.any.search(text, at)
            found = match is not None and match.start() < end
            self.at = end = match.start() if match and found else end
            if end > at:
                write(text[at:end])
            if found:
                return
            if self.final:
                raise CutOffError
            yield
