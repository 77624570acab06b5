"""What the cursor knows of a place in a finished text."""

import json
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

from structgen.constraint import Constraint
from structgen.cursor.containers import Value
from structgen.cursor.guard import Guarded
from structgen.cursor.scalars import Scalar
from structgen.cursor.source import ParsedConstraint
from structgen.cursor.spacing import BLANKS
from structgen.cursor.state import State
from structgen.cursor.tags.members import is_in_markup
from structgen.cursor.tags.spans import next_parses
from structgen.cursor.words import Word
from structgen.errors import ConstraintError
from structgen.grammar.cache import ConstraintCache
from structgen.grammar.routing import on_cursor
from structgen.limits import Deadline, Limits
from structgen.regex.quotes import Quote, Source
from structgen.regex.strings import Text
from structgen.regex.terms import ANYTHING
from structgen.schema.forms import Form, NumberForm, WordsForm

_NO_VALUE = b" \t\r\n]"
_MAX_NUMBERS = 500


class Options(NamedTuple):
    """The values that can be listed, by their JSON text, and the first bytes of all others."""

    values: dict[bytes, Any]
    open_starts: bytes = b""


@cache
def _cache() -> tuple[ConstraintCache[ParsedConstraint], Limits]:
    limits = Limits.from_environment()
    return ConstraintCache(limits), limits


def start_of(constraint: Constraint) -> State | None:
    """None for a constraint that a backend runs whole."""
    parsed, limits = _cache()

    def parse() -> ParsedConstraint:
        if (routed := on_cursor(constraint, limits, None)) is None:
            raise ConstraintError("a backend runs this constraint")
        return routed.parsed

    try:
        return parsed.build(constraint, parse, Deadline(limits.compile_seconds)).start()
    except ConstraintError:
        if constraint.kind == "json":
            raise
        return None


def find_document(state: State | None, data: bytes, start: int) -> int | None:
    """In a tag's text, the offset of the next JSON value that follows a schema.

    None also if arguments in markup come first.
    """
    for offset in range(start, len(data)):
        if state is None or any(map(is_in_markup, threads := list(next_parses(state)))):
            break
        byte = data[offset]
        if byte not in BLANKS and any(isinstance(t, Value) and t.step(byte) for t in threads):
            return offset
        state = state.step(byte)
    return None


def is_free_text(state: State) -> bool:
    """Whether the position is inside a string that no enum, pattern or format restricts."""
    return all(text is not None and text.term is ANYTHING for text in _texts(state))


def quoted_source(state: State) -> Source | None:
    """The source, if the position is inside a quote."""
    return next((text.source for text in _texts(state) if isinstance(text, Quote)), None)


def options_at(state: State) -> Options:
    """What the JSON value that begins here may be."""
    values: dict[bytes, Any] = {}
    open_starts = bytearray()
    seen: set[Form] = set()
    for byte in state.first_bytes.translate(None, _NO_VALUE):
        following = state.step(byte)
        for thread in _threads(following) if following else ():
            if (form := None if byte in b"[{" else _listable(thread)) is None:
                open_starts.append(byte)
            elif form not in seen:
                seen.add(form)
                # Under `uniqueItems`, those that the array has already are not legal.
                is_plain = type(thread) is Word
                listed = _values(form).items()
                values |= {text: value for text, value in listed if is_plain or _takes(state, text)}
    return Options(values, bytes(open_starts))


def is_forced(state: State, byte: int, *, before_value: bool) -> bool:
    """Whether nothing but the byte may come next, other than an escape that respells it."""
    ignored = b"\\" + (_NO_VALUE if before_value else b"")
    others = (each for each in state.first if each != byte and each not in ignored)
    return not (state.complete or any(map(state.step, others)))


def _takes(state: State, text: bytes) -> bool:
    after = state.feed(text)
    return after is not None and (after.complete or any(map(after.step, b",]}")))


def _threads(state: State) -> Iterator[State]:
    for thread in next_parses(state):
        while isinstance(thread, Guarded):
            thread = thread.inner
        yield thread


def _texts(state: State) -> Iterator[Text | None]:
    for thread in _threads(state):
        lexeme = thread.form.lexeme if isinstance(thread, Scalar) else None
        yield lexeme if isinstance(lexeme, Text) else None


def _listable(thread: State) -> Form | None:
    """The form of an enum, a boolean or null."""
    if isinstance(thread, Word) and isinstance(thread.source, WordsForm):
        return thread.source
    if isinstance(thread, Scalar) and isinstance(form := thread.form, NumberForm):
        is_enum = all(low == high for low, high in form.shape.intervals)
        return form if is_enum and _values(form) else None
    return None


@lru_cache(256)
def _values(form: Form) -> dict[bytes, Any]:
    return {text: json.loads(text) for text in form.few_texts(_MAX_NUMBERS) or ()}
