"""What the formats of one tag or grammar need besides their text, and what they gather."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from structgen.constraint import Constraint
from structgen.cursor.tags.formats import EndMarker, Format, literal, sequence
from structgen.cursor.tags.schemas import Body, Setting, body_of, options_of
from structgen.cursor.tags.spans import Span
from structgen.cursor.tags.tokens import Token
from structgen.errors import ConstraintError
from structgen.limits import Limits
from structgen.regex.strings import Text
from structgen.schema.notes import Notes

_BYTES_A_LITERAL = 500


class Tokens(Protocol):
    """A vocabulary, as far as a tag or grammar names its tokens."""

    @property
    def ends(self) -> Mapping[int, str]:
        """The end-of-sequence ids, with their names."""

    def token(self, token: str | int, *, wanted: bool = True) -> int:
        """The id. Unless it is `wanted`, naming a special token does not let it be generated."""


class NeedsBackendError(Exception):
    """The constraint holds a grammar that a backend must run."""


class Context:
    def __init__(self, constraint: Constraint, limits: Limits, tokens: Tokens) -> None:
        self.constraint = constraint
        self.limits = limits
        self.tokens = tokens
        self.notes = Notes(strict=constraint.strict)
        self.texts: dict[Text, None] = {}  # the lexemes whose masks a backend computes
        self.literals: list[str] = []  # the fixed text, in which special tokens may be named
        self.bodies: dict[Body, None] = {}
        self.held_bytes = 0  # of grammars
        self.takes_ids = False
        self.counts_tokens = False
        self._options = options_of(constraint)
        self._end_names = tuple(filter(None, tokens.ends.values()))

    @property
    def size_bytes(self) -> int:
        own = 2000 + _BYTES_A_LITERAL * len(self.literals) + 2 * sum(map(len, self.literals))
        return own + self.held_bytes + sum(body.size_bytes for body in self.bodies)

    def literal(self, text: str) -> Format:
        """Fixed text, for which special tokens may stand."""
        self.literals.append(text)
        if not text.endswith(self._end_names):
            return literal(text.encode())
        name = max((name for name in self._end_names if text.endswith(name)), key=len)
        return sequence(literal(text.removesuffix(name).encode()), EndMarker(name.encode()))

    def token(self, ids: Iterable[int], *, negated: bool = False) -> Token:
        self.takes_ids = True
        ids = frozenset(ids)
        return Token(ids, negated=negated, ends=not (negated or ids.isdisjoint(self.tokens.ends)))

    def keep(self, format: Format) -> Format:
        """Pass each `span` through here, so that its lexeme is compiled."""
        if isinstance(format, Span) and isinstance(format.form.lexeme, Text):
            self.texts[format.form.lexeme] = None
        return format

    def body(self, schema: Any, setting: Setting) -> Body:
        return body_of(schema, self._options, setting, self.limits)

    def parameters(self, schema: Any, setting: Setting, tool: str) -> Format:
        """A tool's arguments. Refusals and warnings name the tool."""
        try:
            return self.add_body(self.body(schema, setting), f"tool {tool!r} ")
        except ConstraintError as error:
            reason = f"in the parameters of tool {tool!r}: {error.reason}"
            raise ConstraintError(reason, pointer=error.pointer, hint=error.hint) from None

    def add_body(self, body: Body, place: str) -> Format:
        """`place` goes before the pointer in each of its notes."""
        self.bodies[body] = None
        self.texts.update(body.texts)
        own, theirs = self.notes, body.notes
        if theirs.rewrites or theirs.guards or theirs.warnings:
            for kept, lines in (
                (own.rewrites, theirs.rewrites),
                (own.guards, theirs.guards),
                (own.warnings, theirs.warnings),
            ):
                kept.update({_placed(line, place): None for line in lines})
        return body.format


def _placed(line: str, place: str) -> str:
    return place.rstrip() + line[1:] if place and line.startswith("/:") else place + line
