"""Strings in markup: without escapes, or with JSON's and Python's."""

import json
import re
from collections.abc import Callable, Collection
from functools import cache, partial

from structgen.cursor.tags.formats import EMPTY, Format, choice, literal, optional, sequence
from structgen.cursor.tags.patterns import plain
from structgen.regex import terms
from structgen.regex.patterns import pattern_of
from structgen.regex.spellings import PythonString, Spelling, spell, spell_as
from structgen.regex.strings import Text, containing, may_contain, text_of
from structgen.regex.terms import ANYTHING, NOTHING, Term
from structgen.schema.forms import Form, ScalarForm, WordsForm
from structgen.tool_formats.styles import Member, Quotes, Style

SpanOf = Callable[[ScalarForm], Format]

_NEWLINE = terms.words(["\n"])
_PAD = literal(b"\n")
_NO_CHOICE = re.compile(r"[ !#-&(-~]*").fullmatch
_HEX = "[0-9a-fA-F]"
_PYTHON_ESCAPE = (
    rf"""\\(?:x{_HEX}{{2}}|u(?:[0-9a-ce-fA-CE-F]{_HEX}|[dD][0-7]){_HEX}{{2}}"""
    rf"|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|U000[1-9a-fA-F]{_HEX}{{4}}"
    r"|0[0-7]{2}|[^xuUN0-7\x00-\x1f])"  # Any other keeps its backslash, as in a regex.
)


def padded(value: Format) -> Format:
    """A value that neither starts nor ends with a newline, for a reader that trims one."""
    return sequence(optional(_PAD), value, optional(_PAD))


def spelled(word: str, quotes: Quotes) -> bytes:
    """Without the quotes."""
    if not quotes.escapes:
        return word.encode(errors="replace")
    return spell_as(word, PythonString(quotes.closer))


def spellings(word: str, quotes: Quotes) -> list[bytes]:
    """`spelled`, and as `repr`, `ascii` and JSON write it, with the other quote escaped or not."""
    usual = spelled(word, quotes)
    if not quotes.escapes or _NO_CHOICE(word):
        return [usual]
    own, other = ("'", '"') if quotes.closer[0] == "'" else ('"', "'")
    found = [usual]
    for write in (repr, ascii, json.dumps, partial(json.dumps, ensure_ascii=False)):
        parts = [c if c in "'\"" else write(c)[1:-1] for c in word]
        text = "".join(parts).replace(own, f"\\{own}")
        texts = (text, text.replace(other, f"\\{other}"))
        found += (each.encode(errors="backslashreplace") for each in texts)
    return list(dict.fromkeys(found))


def spelled_key(name: str, member: Member) -> bytes | None:
    """With the first byte of its end. None if it would not be read back."""
    end = member.key_end[0]
    if member.quoted:
        return spelled(name, Quotes(end, end, escapes=True)) + end.encode()
    unfit = not name or name[0].isspace() or name[0] in member.marks or end in name
    return None if unfit else (name + end).encode(errors="replace")


def string(form: Form, style: Style, quotes: Quotes, span: SpanOf, distinct: bool) -> Format:
    """With its quotes. A `distinct` one is compared with the items before it."""
    if isinstance(form, WordsForm):
        # A word that holds banned text has come with an escape in it.
        words = {text[1:-1]: json.loads(text) for text in form.texts}
        inside = _words(
            [word for text, word in words.items() if text == spell(word)], style, quotes
        )
    else:
        assert isinstance(form, ScalarForm)
        inside = (
            _escaped(form, quotes, span, distinct)
            if quotes.escapes
            else _bare(form, style, quotes, span)
        )
    return sequence(plain(quotes.opener), inside, plain(quotes.closer))


@cache
def _misread(style: Style, quotes: Quotes) -> Term:
    """The texts that these quotes cannot hold, beyond those that the whole style cannot."""
    if quotes.escapes or quotes.closer == style.banned:
        return NOTHING
    if quotes.closer:
        return containing(terms.words([quotes.closer]))
    openers = [other.opener for other in style.quotes if other.opener]
    return terms.cat(terms.words(openers), ANYTHING) if openers else NOTHING


def _words(words: Collection[str], style: Style, quotes: Quotes) -> Format:
    trims, options = style.trims_newlines, []
    openers = tuple(other.opener for other in style.quotes if other.opener)
    for word in words:
        is_misread = quotes.closer in word if quotes.closer else word.startswith(openers)
        for data in spellings(word, quotes) if quotes.escapes or not is_misread else ():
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


def _escaped(form: ScalarForm, quotes: Quotes, span: SpanOf, distinct: bool) -> Format:
    text = form.lexeme
    assert isinstance(text, Text)
    is_free = text.term is ANYTHING and not form.counted
    if is_free and type(text) is Text and not distinct:  # A plain regex suits a backend.
        lines = r"|[\t\n\r]" * quotes.raw_lines
        quote = quotes.closer[0]
        inside = rf"(?:[^{quote}\\\x00-\x1f]|{_PYTHON_ESCAPE}{lines})"
        inside = f"(?:{quote}{{0,2}}{inside})*" if len(quotes.closer) == 3 else f"{inside}*"
        text = text_of(pattern_of(inside, search=False).narrow, Spelling.BARE, text.avoided)
    elif text.spelling is not Spelling.CANONICAL:
        closer = quotes.closer if type(text) is Text else quotes.closer[0]
        spelling = PythonString(closer, quotes.raw_lines and not distinct, distinct)
        text = text.but(text.term, spelling, text.avoided)
    elif quotes.closer[0] == "'":  # No escape may hide what a tag excludes.
        avoided = terms.alt((text.avoided, containing(terms.words(["'"]))))
        text = text.but(text.term, Spelling.CANONICAL, avoided)
    return span(form.respelled(text, quoted=False))


def _bare(form: ScalarForm, style: Style, quotes: Quotes, span: SpanOf) -> Format:
    text, misread = form.lexeme, _misread(style, quotes)
    assert isinstance(text, Text)

    def without(*avoided: Term) -> Format:
        lexeme = text.but(text.term, Spelling.BARE, terms.alt((text.avoided, misread, *avoided)))
        return span(form.respelled(lexeme, quoted=False))

    if not style.trims_newlines or (text.free and not form.counted):
        return without()
    if not may_contain(text.term, _NEWLINE):
        return padded(without())
    lead, trail = terms.cat(_NEWLINE, ANYTHING), terms.cat(ANYTHING, _NEWLINE)
    return choice(
        sequence(pad, choice([sequence(without(*ban), _PAD), without(*ban, trail)]))
        for pad, ban in ((_PAD, ()), (EMPTY, (lead,)))
    )
