"""Text with no closing quote: free text, a regex, a raw value, a number on its own.

It may end wherever it matches, so both readings of a byte that could go either way are kept.
"""

from collections.abc import Hashable, Iterable, Iterator
from math import inf

from structgen.cursor.scalars import UNSPELLED, Scalar
from structgen.cursor.state import Signature, State, StateTable, union, with_count
from structgen.cursor.tags.formats import EMPTY, NOTHING, Format
from structgen.cursor.tags.views import Viewable, Viewer
from structgen.regex import terms
from structgen.regex.lexeme import Lex
from structgen.regex.spellings import Spelling
from structgen.regex.terms import Term
from structgen.schema.forms import ScalarForm, text_form
from structgen.schema.taken import NONE

# With more tokens left than a character has bytes, their number changes no mask.
_FEW_TOKENS = 5


class Span(Format):
    """One lexeme. With `markers`, a special token may stand for its name inside it.

    `narrow` says that few tokens stay inside, so that no backend is needed to find them.
    """

    def __init__(
        self,
        form: ScalarForm,
        *,
        markers: bool = False,
        narrow: bool = False,
        max_tokens: float = inf,
    ) -> None:
        self.form = form
        self.markers = markers
        self.narrow = narrow
        self.max_tokens = max_tokens
        self.cost = form.measure()
        self.nullable = self.ends = self.cost == 0

    def starts(self, following: State) -> State:
        return InSpan(self, self.form.lexeme.start, 0, following, self.max_tokens, fresh=True)

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        return ((self.form, 0),)


class _Pattern(Span):
    def __init__(self, term: Term, markers: bool) -> None:
        super().__init__(text_form(term, Spelling.BARE), markers=markers)
        self._term = term

    def as_term(self) -> Term | None:
        return self._term if self._term.plain else None


def span(term: Term, *, markers: bool = True) -> Format:
    """A term's texts. Whoever compiles it must hand a `Span`'s lexeme to the backend."""
    if term is terms.EMPTY:
        return EMPTY
    format = _Pattern(term, markers)
    return format if format.cost < inf else NOTHING


class InSpan(Scalar, Viewable):
    """A `fresh` one has taken nothing, and may not end before it has: see `Format.starts`."""

    text = None
    rivals = NONE

    def __init__(
        self,
        format: Span,
        lex: Lex,
        count: int,
        following: State,
        tokens_left: float,
        fresh: bool = False,
    ) -> None:
        self.format = format
        self.form = format.form
        self.lex = lex
        self.count = count
        self.next = following
        self.tokens_left = tokens_left
        self.fresh = fresh
        self.may_end = lex.accepting and count + lex.uncounted >= self.form.low and not fresh
        self.complete = self.may_end and following.complete

    @property
    def closers(self) -> Iterable[int]:
        return self.next.first_bytes if self.may_end else ()

    def close(self) -> State | None:
        return self.next if self.may_end else None

    def skip(self, lex: Lex, chars: int, data: bytes = UNSPELLED) -> Scalar | None:
        count = self.form.count_after(self.count, lex, chars) if self.form.counted else 0
        if count is None:
            return None
        if lex is self.lex and count == self.count and not self.fresh:
            return self
        return InSpan(self.format, lex, count, self.next, self.tokens_left)

    def step(self, byte: int) -> State | None:
        lex = self.lex.step(byte)
        inside = self.skip(lex, self.lex.counts) if lex else None
        if self.may_end and byte in self.next.first_bytes:
            return union((inside, self.next.step(byte)))
        return inside

    def feed(self, data: bytes) -> State | None:
        if len(data.translate(None, self.next.first_bytes)) < len(data):
            state: State | None = self
            for byte in data:
                state = state and state.step(byte)
            return state
        lex, chars = self.lex, 0
        for byte in data:
            following = lex.moves.get(byte) or lex.step(byte)
            if following is None:
                return None
            chars += lex.counts
            lex = following
        return self.skip(lex, chars) if data else self

    def take_marker(self, name: bytes) -> State | None:
        return self.feed(name) if self.format.markers else None

    def local(self) -> Hashable:
        return self.format, self.lex, self.count, self.tokens_left, self.fresh

    def followed_by(self, following: State) -> State:
        return InSpan(self.format, self.lex, self.count, following, self.tokens_left, self.fresh)

    def signature(self, table: StateTable) -> Signature:
        signature, detail = super().signature(table)
        left = self.tokens_left
        if _FEW_TOKENS < left < inf:
            left, detail = _FEW_TOKENS, with_count(int(left), detail)
        return self.signed(table, (self.format, self.fresh, left, *signature), detail)

    def look(self, viewer: Viewer) -> tuple[Hashable, ...] | None:
        if self.tokens_left < inf or (after := viewer.of(self.next)) is None:
            return None
        bounds = self.form.counted and self.bounds(viewer.horizon)
        return InSpan, self.lex, bounds, self.fresh, self.format.markers, after

    def stretch(self) -> tuple[bytes, State] | None:
        missing = self.form.low - self.count
        return self.lex.ending(missing) if missing > 0 else self.lex.shortest, self.next


def after_token(state: State) -> State | None:
    """Count a token against each span that it reached into and that has a limit."""
    states: list[State | None] = []
    for each in state.alternatives():
        if type(each) is not InSpan or each.fresh or each.tokens_left == inf:
            states.append(each)
        elif (left := each.tokens_left - 1) == 0:
            states.append(each.close())
        elif len(each.lex.shortest) <= left:
            states.append(InSpan(each.format, each.lex, each.count, each.next, left))
    return union(states)


def next_parses(state: State) -> Iterator[State]:
    """The parses that the next token can begin in: also those after a span that may end here."""
    for parse in state.parses():
        yield parse
        if type(parse) is InSpan and parse.may_end:
            yield from next_parses(parse.next)
