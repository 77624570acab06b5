"""Strings in markup, which have no quotes and no escapes. They mean what the parser reads."""

import json
from collections.abc import Callable, Collection
from functools import cache

from structgen.cursor.tags.formats import EMPTY, Format, choice, literal, optional, sequence
from structgen.cursor.tags.styles import Type
from structgen.regex import terms
from structgen.regex.automaton import automaton_of
from structgen.regex.patterns import pattern_of
from structgen.regex.strings import Spelling, Text, may_contain
from structgen.regex.terms import ANYTHING, NOTHING, Term
from structgen.schema.forms import ScalarForm

_DIGITS = r"\d+(?:_\d+)*"
_NUMBER = rf"[+-]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?{_DIGITS})?"
# Given an array or an object to choose from, the parsers take any JSON at all for it.
_JSON = rf'\s*(?:{_NUMBER}|true|false|null|\[.*\]|\{{.*\}}|".*")\s*'
_READ_AS = {
    Type.NULL: "[nN][uU][lL][lL]",
    Type.NUMBER: rf"\s*{_NUMBER}\s*",
    Type.BOOLEAN: r"\s*(?:[tT][rR][uU][eE]|[fF][aA][lL][sS][eE]|[01])\s*",
    Type.ARRAY: _JSON,
    Type.OBJECT: _JSON,
}
_NEWLINE = terms.words(["\n"])
_PAD = literal(b"\n")


@cache
def read_as(kinds: frozenset[Type], whole: bool) -> Term:
    """The texts that a parser takes for one of these types, before it thinks of a string.

    With `whole`, the only numbers are integers.
    """
    readings = _READ_AS | {Type.NUMBER: rf"\s*[+-]?{_DIGITS}\s*"} if whole else _READ_AS
    sources = sorted({readings[kind] for kind in kinds if kind in readings})
    return terms.alt([pattern_of(f"(?s:{source})", search=False).wide for source in sources])


def padded(value: Format) -> Format:
    """A value that neither starts nor ends with a newline, for a parser that trims one."""
    return sequence(optional(_PAD), value, optional(_PAD))


def raw_words(quoted: Collection[bytes], misread: Term, trims: bool) -> Format:
    options = []
    for word in map(json.loads, quoted):
        if misread is NOTHING or not automaton_of(misread).matches(word):
            data = word.encode(errors="replace")
            before = b"\n" if trims and data[:1] == b"\n" else b""
            after = b"\n" if trims and data[-1:] == b"\n" else b""
            # Where the value has a newline of its own, the one that is trimmed must be there.
            options.append((bool(before), bool(after), literal(before + data + after)))
    pad = optional(_PAD) if trims else EMPTY
    return choice(
        sequence(
            EMPTY if lead else pad,
            choice(text for *ends, text in options if ends == [lead, trail]),
            EMPTY if trail else pad,
        )
        for lead, trail in dict.fromkeys((lead, trail) for lead, trail, _ in options)
    )


def raw_string(
    form: ScalarForm, misread: Term, trims: bool, span: Callable[[ScalarForm], Format]
) -> Format:
    text = form.lexeme
    assert isinstance(text, Text)

    def without(*avoided: Term) -> Format:
        lexeme = text.but(text.term, Spelling.BARE, terms.alt((text.avoided, misread, *avoided)))
        return span(ScalarForm(lexeme, False, form.low, form.high))

    if not trims or (text.free and not form.counted and misread is NOTHING):
        return without()
    if type(text) is Text and text.term is ANYTHING and not form.counted:
        # Any text will do but a few, so the padding can be read as part of it.
        pad = terms.repeat(_NEWLINE, 0, 1)
        return without(terms.cat(pad, misread, pad))
    if not may_contain(text.term, _NEWLINE):
        return padded(without())
    lead, trail = terms.cat(_NEWLINE, ANYTHING), terms.cat(ANYTHING, _NEWLINE)
    return choice(
        sequence(pad, choice([sequence(without(*ban), _PAD), without(*ban, trail)]))
        for pad, ban in ((_PAD, ()), (EMPTY, (lead,)))
    )
