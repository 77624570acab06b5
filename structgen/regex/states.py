"""What can be told of a text lexeme's state without trying any token."""

from collections.abc import Sequence
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from structgen.regex import charsets, terms
from structgen.regex.automaton import Char, Partition, partition_by
from structgen.regex.lexeme import Lex
from structgen.regex.spellings import PythonString, Spelling, never_bare
from structgen.regex.strings import Between, Text, TextLanguage, text_of

_ORDINARY = "\ue123".encode()  # of private use, so that no constraint is likely to name it
_IN_ESCAPES = '"/nrtu0123456789abcdefABCDEF'
_IN_PYTHON_ESCAPES = _IN_ESCAPES + "'vxUN"
_PRINTABLE = ((0x20, 0x7E),)  # no other character may follow a backslash


class Footing(Enum):
    BETWEEN = auto()
    IN_CHARACTER = auto()
    IN_ESCAPE = auto()


class Classes(NamedTuple):
    """The characters that a lexeme tells apart, from states of one footing."""

    partition: Partition
    used: Sequence[bool]  # by class, whether the lexeme can take it anywhere
    escapes: bool  # whether a backslash starts one
    footing: Footing
    is_python: bool  # whether more than JSON's escapes may follow a backslash


def text_at(lex: Lex) -> Text:
    assert isinstance(lex.language, TextLanguage)
    return lex.language.text


def after(start: Lex, data: bytes) -> Lex | None:
    lex: Lex | None = start
    for byte in data:
        lex = lex and lex.step(byte)
    return lex


def footing(lex: Lex) -> Footing:
    pending = _last_between(lex)[1]
    if pending.startswith(b"\\"):
        return Footing.IN_ESCAPE
    return Footing.IN_CHARACTER if pending else Footing.BETWEEN


def branches(lex: Lex) -> list[Lex]:
    """States whose texts together are this one's, or none: see `Char.branches`."""
    language, (char, pending) = lex.language, _last_between(lex)
    assert isinstance(language, TextLanguage)
    known = language.states.get  # a state that is there is alive
    alive = [
        known(branch) or language.between(branch)
        for branch in char.branches
        if known(branch) or branch.distance < inf
    ]
    return [found for each in alive if (found := after(each, pending))] if pending else alive


def takes_all(lex: Lex) -> bool:
    """See `Char.takes_all`."""
    return isinstance(lex, Between) and lex.char.takes_all()


def within(lex: Lex, horizon: int) -> Lex:
    """See `Char.within`."""
    return lex.language.between(lex.char.within(horizon)) if isinstance(lex, Between) else lex


def simpler(lex: Lex) -> Lex | None:
    """A state that many lexemes share and that takes the same bytes: see `Char.loop`."""
    char, pending = _last_between(lex)
    text, run = text_at(lex), char.loop()
    if run is None or run is text.term:
        return None
    return after(text_of(run, text.spelling).start, pending)


def settled(language: TextLanguage) -> tuple[Lex, bytes] | None:
    """Where ordinary text leaves a lexeme that only avoids some, and the bytes that may stir it."""
    lex = after(language.start, _ORDINARY * 2)
    if not isinstance(lex, Between) or after(lex, _ORDINARY) is not lex:
        return None
    starts, classes, _ = lex.char.partition
    stirring = set() if language.text.spelling is Spelling.BARE else {ord("\\")}
    for low, end, index in zip(starts, starts[1:], classes, strict=False):
        if index >= 0 and lex.char.target(index) is not lex.char:
            stirring.update(range(chr(low).encode()[0], chr(end - 1).encode()[0] + 1))
    return lex, bytes(sorted(stirring))


def alongside(lex: Lex, between: Lex) -> Lex | None:
    """The state as far into a character from `between` as this one is from its own."""
    return after(between, _last_between(lex)[1])


def classes(text: Text, footing: Footing) -> Classes:
    escaping = footing is Footing.IN_ESCAPE
    own = terms.every_set(text.term)
    sets = own | terms.every_set(text.avoided)
    spelling, in_escapes = text.spelling, _IN_ESCAPES
    banned = charsets.of("".join(map(chr, never_bare(spelling))))
    if is_python := isinstance(spelling, PythonString):
        in_escapes = _IN_PYTHON_ESCAPES
        sets.update([charsets.of(spelling.closer[0]), _PRINTABLE])
    if escaping:
        sets.update(map(charsets.of, in_escapes))
    partition = partition_by(frozenset((*sets, banned)))

    def is_used(code: int) -> bool:
        if escaping and chr(code) in in_escapes:
            return True
        taken = not text.term.plain or any(charsets.contains(ranges, code) for ranges in own)
        return taken and not charsets.contains(banned, code)

    used = list(map(is_used, partition.samples))
    return Classes(partition, used, bool(banned), footing, is_python)


def _last_between(lex: Lex) -> tuple[Char, bytes]:
    """A state between characters, and the part of one that leads from there to here."""
    pending = b""
    while not isinstance(lex, Between):
        assert lex.source
        lex, byte = lex.source
        pending = bytes((byte,)) + pending
    return lex.char, pending
