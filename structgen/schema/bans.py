"""Text that no string may hold, since whoever reads the output takes it for markup."""

import string

from structgen.lazy import interned, lazy
from structgen.regex import charsets, terms
from structgen.regex.automaton import automaton_of
from structgen.regex.spellings import Spelling, spell
from structgen.regex.strings import Text, containing, may_contain
from structgen.regex.terms import NOTHING, Term
from structgen.schema.forms import ScalarForm, string_form
from structgen.schema.shapes import StringShape

_NAME = terms.chars(charsets.of(string.ascii_letters + string.digits + "_"))


class Bans:
    """If they are `escapable`, a string may hold one with some of it written as an escape."""

    def __init__(self, banned: Term = NOTHING, *, escapable: bool = True) -> None:
        self.banned = banned
        self.escapable = escapable
        self.avoided = containing(banned)

    def form(self, shape: StringShape) -> ScalarForm:
        form = string_form(shape)
        return form if self.banned is NOTHING else _narrowed(form, self)

    @lazy
    def _in_names(self) -> bool:
        return may_contain(_NAME, self.banned)

    def _holds(self, word: str) -> bool:
        if not self._in_names and word.isascii() and word.isidentifier():
            return False
        return automaton_of(self.avoided).matches(word)

    @lazy
    def any_key(self) -> ScalarForm:
        return self.form(StringShape()).distinct

    def spell(self, word: str) -> bytes | None:
        """As in JSON, without quotes. None if it cannot be written."""
        if self.banned is NOTHING or not self._holds(word):
            return word.encode() if word.isascii() and word.isidentifier() else spell(word)
        if not self.escapable:
            return None
        return spell(word).replace(b"<", b"\\u003c").replace(b"[", b"\\u005b")


@interned
def _narrowed(form: ScalarForm, bans: Bans) -> ScalarForm:
    text = form.lexeme
    assert isinstance(text, Text)
    if bans.escapable and not may_contain(text.term, bans.banned):
        return form
    lexeme = text.but(
        text.term, text.spelling if bans.escapable else Spelling.CANONICAL, bans.avoided
    )
    return form.respelled(lexeme, quoted=True)


NO_BANS = Bans()
