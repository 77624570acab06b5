"""A JSON string, quotes included, as the body of one Lark terminal."""

import json
from collections.abc import Sequence
from math import inf

from structgen.regex import charsets, terms
from structgen.regex.automaton import automaton_of
from structgen.regex.render import backend_regex, relaxed, render
from structgen.regex.strings import ESCAPED, Spelling, Text, spell, text_of
from structgen.regex.terms import ANY, ANYTHING, EMPTY, Op, Term
from structgen.schema.export import Gaps, portable
from structgen.schema.forms import ScalarForm

_MAX_SIZE = 1 << 20
# XGrammar is slow inside a counted repeat, so a short one is written out and a long one dropped.
_MAX_WRITTEN_OUT = 100


def quote(text: str) -> str:
    """As a Lark literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _quoted(regex: str) -> str:
    return f'/"{portable(regex)}"/'


def _regex(term: Term) -> str:
    return "" if term is EMPTY else render(term, escaped=True)


class Strings:
    def __init__(self, gaps: Gaps, intersections: bool) -> None:
        self._gaps = gaps
        self._intersections = intersections

    def terminal(self, pointer: str, form: ScalarForm, taken: Sequence[str] = ()) -> str:
        """`taken` are the names that a key must not be."""
        text = form.lexeme
        assert isinstance(text, Text)
        taken = [name for name in taken if automaton_of(text.term).matches(name)]
        if text.free and not form.counted and not taken:
            return _quoted(backend_regex(relaxed(text, _MAX_SIZE)))
        if self._intersections:
            return self._intersection(pointer, form, text.term, taken)
        if text.free and not form.counted:
            return _quoted(_other_than(taken))
        if taken:
            self._gaps.unenforced(pointer, "that a key which is listed has only its listed value")
        if text.free:
            return _quoted(self._written_out(pointer, form))
        if form.counted:
            self._gaps.unenforced(pointer, "a length beside a pattern")
        return self._loosened(pointer, text.term)

    def _intersection(
        self, pointer: str, form: ScalarForm, term: Term, taken: Sequence[str]
    ) -> str:
        wanted, unwanted = [], [quote(f'"{spell(name).decode()}"') for name in taken]
        for part in term.parts if term.op is Op.AND else (term,):
            if part.op is Op.NOT and part.parts[0].plain:
                unwanted.append(_quoted(_regex(part.parts[0])))
            elif part is not ANYTHING:
                wanted.append(self._loosened(pointer, part))
        if form.counted or not wanted:
            high = form.high if form.high < 1 << 30 else inf
            wanted.append(_quoted(_regex(terms.repeat(ANY, form.low, high))))
        return " & ".join(wanted) + (f" & ~({' | '.join(unwanted)})" if unwanted else "")

    def _loosened(self, pointer: str, term: Term) -> str:
        if term.plain:
            return _quoted(_regex(term))
        self._gaps.unenforced(pointer, "a pattern that looks around, is negated or meets another")
        return _quoted(backend_regex(relaxed(text_of(term, Spelling.CANONICAL), _MAX_SIZE)))

    def _written_out(self, pointer: str, form: ScalarForm) -> str:
        one, low = _regex(ANY), min(form.low, _MAX_WRITTEN_OUT)
        if form.low > _MAX_WRITTEN_OUT or _MAX_WRITTEN_OUT < form.high < inf:
            self._gaps.unenforced(pointer, f"a length of over {_MAX_WRITTEN_OUT} on this backend")
        if form.high > _MAX_WRITTEN_OUT:
            return one * (low + 1) + "*"
        optional = int(form.high) - low
        return one * low + f"(?:{one}" * optional + ")?" * optional


def _other_than(names: Sequence[str]) -> str:
    """Text that leaves every name at a character that needs no escape, or stops short of one."""
    following: dict[str, set[int]] = {}
    for name in names:
        for size in range(len(name) + 1):
            following.setdefault(name[:size], set()).update(map(ord, name[size : size + 1]))
    leaving, short = [], []
    for prefix, codes in following.items():
        if any("\ud800" <= character <= "\udfff" for character in prefix):
            continue
        head = _regex(terms.words([prefix]))
        others = charsets.complement(charsets.union((code, code) for code in (*codes, *ESCAPED)))
        leaving.append(head + _regex(terms.chars(others)))
        if prefix and prefix not in names:
            short.append(head)
    options = "|".join([f"(?:{'|'.join(leaving)}){_regex(ANYTHING)}", *short])
    return f"(?:{options})" + "?" * ("" not in names)
