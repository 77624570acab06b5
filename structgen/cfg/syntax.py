"""What the readers of GBNF and Lark have in common."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from structgen.cfg import regular
from structgen.cfg.rules import Leaf, Rules, Terminal, Tokens, all_leaves
from structgen.errors import ConstraintError
from structgen.limits import tick
from structgen.regex.terms import Term

TOKEN = r"<[^<>\s]++>"
QUANTIFIER = r"[*+?]|\{\s*+(?:[0-9]{1,9}\s*+(?:,\s*+(?:-1|[0-9]{0,9}))?|,\s*+[0-9]{1,9})\s*+\}"
_IDS = re.compile(r"<\[(\^?)([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]>")


class GrammarSyntaxError(ConstraintError):
    """The text cannot be read, though a backend may know it as an extension."""


class ExtensionError(GrammarSyntaxError):
    """The text uses an extension that is known to be a backend's."""


@dataclass
class Cfg:
    """`literals` is the fixed text, in which special tokens may be named. Any number of the
    `ignored` terminals may stand before each `Terminal`, and at the end.
    """

    rules: Rules
    literals: list[str] = field(default_factory=list)
    ignored: list[Terminal] = field(default_factory=list)
    has_dead_ends: bool = False  # a terminal bans one that a rule has right after it
    looking: list[str] = field(default_factory=list)  # the terminals that see past their text

    def leaves(self) -> Iterator[Leaf]:
        """Each `Terminal` as what it holds."""
        found = (*all_leaves(self.rules), *self.ignored)
        return (leaf.leaf if isinstance(leaf, Terminal) else leaf for leaf in found)

    def looks_outside(self) -> bool:
        """Whether some look-around can see past its own term."""
        return any(
            isinstance(leaf, Term) and not leaf.plain and regular.looks_outside(leaf)
            for leaf in self.leaves()
        )


class Piece(NamedTuple):
    """One word or mark of a grammar's text. `kind` is the name of the group that matched."""

    kind: str
    text: str
    offset: int


class Scanner:
    """Cuts a text into pieces, and leaves out those of the kind `blank`."""

    def __init__(self, syntax: str, pattern: re.Pattern[str], text: str) -> None:
        self.text = text
        self._syntax = syntax
        self._pattern = pattern
        self.seek(0)

    def seek(self, offset: int) -> None:
        self._pieces = self._scan(offset)
        self.next = next(self._pieces)

    def _scan(self, offset: int) -> Iterator[Piece]:
        for match in self._pattern.finditer(self.text, offset):
            tick()
            if match.lastgroup != "blank":
                yield Piece(match.lastgroup or "", match[0], match.start())
        while True:
            yield Piece("end", "", len(self.text))

    def take(self) -> Piece:
        piece, self.next = self.next, next(self._pieces)
        return piece

    def skip(self, text: str) -> bool:
        return self.next.text == text and bool(self.take())

    def expect(self, text: str) -> None:
        if not self.skip(text):
            raise self.unexpected(self.next, repr(text))

    def place(self, offset: int) -> str:
        line, column = (
            self.text.count("\n", 0, offset) + 1,
            offset - self.text.rfind("\n", 0, offset),
        )
        return f"{self._syntax} line {line}, column {column}"

    def error(
        self, at: Piece, reason: str, kind: type[ConstraintError] = GrammarSyntaxError
    ) -> ConstraintError:
        return kind(f"{self.place(at.offset)}: {reason}")

    def unexpected(self, piece: Piece, wanted: str) -> ConstraintError:
        found = repr(piece.text[:40]) if piece.text.strip() else "the end of the rule"
        return self.error(piece, f"expected {wanted}, not {found}")

    def bounds(self, quantifier: Piece) -> tuple[int, float]:
        text = quantifier.text
        if text in "*+?":
            return int(text == "+"), 1 if text == "?" else inf
        least, comma, most = "".join(text[1:-1].split()).partition(",")
        low = int(least or 0)
        high = low if not comma else inf if most in ("", "-1") else int(most)
        if high < low:
            raise self.error(quantifier, f"the bounds of {text} are the wrong way round")
        return low, high


def tokens_of(text: str) -> Tokens:
    """Read `<name>`, `<[1,5-9]>`, `<[^1]>` or `<[*]>`."""
    if text == "<[*]>":
        return Tokens((), negated=True)
    if not (ids := _IDS.fullmatch(text)):
        return Tokens((text,))
    spans = [sorted(map(int, span.split("-"))) for span in ids[2].split(",")]
    return Tokens(tuple(range(span[0], span[-1] + 1) for span in spans), bool(ids[1]))
