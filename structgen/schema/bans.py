"""Text that no string may hold, since whoever reads the output takes it for markup."""

from structgen.lazy import interned
from structgen.regex.automaton import automaton_of
from structgen.regex.strings import Spelling, Text, containing, may_contain, spell, text_of
from structgen.regex.terms import NOTHING, Term
from structgen.schema.forms import ScalarForm, string_form
from structgen.schema.shapes import StringShape


class Bans:
    """If they are `escapable`, a string may hold one with some of it written as an escape."""

    def __init__(self, banned: Term = NOTHING, *, escapable: bool = True) -> None:
        self.banned = banned
        self.escapable = escapable
        self.avoided = containing(banned)

    def form(self, shape: StringShape) -> ScalarForm:
        form = string_form(shape)
        return form if self.banned is NOTHING else _narrowed(form, self)

    def spell(self, word: str) -> bytes | None:
        """As in JSON, without quotes. None if it cannot be written."""
        if self.banned is NOTHING or not automaton_of(self.avoided).matches(word):
            return spell(word)
        if not self.escapable:
            return None
        return spell(word).replace(b"<", b"\\u003c").replace(b"[", b"\\u005b")


@interned
def _narrowed(form: ScalarForm, bans: Bans) -> ScalarForm:
    text = form.lexeme
    assert isinstance(text, Text)
    if not may_contain(text.term, bans.banned):
        return form
    lexeme = text_of(
        text.term, text.spelling if bans.escapable else Spelling.CANONICAL, bans.avoided
    )
    return ScalarForm(lexeme, True, form.low, form.high)


NO_BANS = Bans()
