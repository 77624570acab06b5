"""Completions with the tokens to keep in reserve for the values that they still have to write.

A completion spells each value in its shortest form: `0` for an amount. Kept to that alone, a long
note would leave the amount one digit. So numbers, formats, enums and booleans each get an
allowance, and text that could stop sooner may not use it.
"""

from heapq import nlargest
from itertools import islice
from math import ceil, inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from structgen.cursor.containers import Items, Members, Value
from structgen.cursor.guard import Guarded
from structgen.cursor.spacing import BLANKS
from structgen.cursor.state import Completion, End, State, Union
from structgen.cursor.tags.formats import Before, InLiteral
from structgen.cursor.tags.spans import InSpan
from structgen.grammar.positions.state_cache import StateCache
from structgen.regex import terms
from structgen.regex.lexeme import Lexeme
from structgen.regex.quotes import Quote
from structgen.regex.strings import Text, may_contain
from structgen.regex.terms import ANYTHING, Op, Term
from structgen.schema.forms import Form, Node, NumberForm, ScalarForm, WordsForm
from structgen.schema.object_form import bits_of
from structgen.vocabulary.index import TokenIndex

MAX_SHARED_RESERVE = 48  # tokens, for all that is `rare` or `optional` together
_SPACING = 3  # tokens that indentation adds to a member or an item
_USUAL_DIGITS, _MOST_DIGITS = 6, 17
_USUAL_EXTRA, _MOST_EXTRA = 6, 40  # tokens, for a pattern whose length varies
_PROSE = 64  # unless it is a format, a pattern with spaces that can be longer is free text
_SAMPLES = 8  # of an enum's words, or of an object's optional members
_STATES_A_COMPLETION = 2  # in memory, with its prices
_SPACE = terms.words([" "])


class Allowance(NamedTuple):
    """Tokens beyond the shortest spelling.

    Every value gets its `usual` ones. What a `rare` long value or an `optional` member needs
    comes out of a reserve that they all share.
    """

    usual: int = 0
    rare: int = 0
    optional: int = 0


_NONE = Allowance()


class Reserving(Completion):
    """A completion, and the sum of its values' allowances."""

    __slots__ = ("allowance",)

    def __init__(self, chunk: bytes, rest: "Reserving | None", own: Allowance = _NONE) -> None:
        super().__init__(chunk, rest)
        later = rest.allowance if rest else _NONE
        self.allowance: Allowance = later if own is _NONE else _sum(own, later)

    def reserve(self, shared: int, *, at_key: bool) -> int:
        """A member that is begun `at_key` may take what was kept for optional ones."""
        usual, rare, optional = self.allowance
        return usual + (min(rare, shared // 4) if at_key else min(rare + optional, shared))


_ENDED = Reserving(b"", None)
_longest_texts: WeakKeyDictionary[Lexeme, tuple[float, bool]] = WeakKeyDictionary()


class Completions:
    """Equal states share a completion, so a form of n fields is spelled out and priced once."""

    def __init__(self, cache: StateCache) -> None:
        self._cache = cache
        self._table = cache.table

    def of(self, state: State) -> Reserving | None:
        """None if no way to the end is found."""
        known = self._cache.completions
        stretches: list[tuple[State, bytes]] = []
        found: Reserving | None = None
        while True:
            if isinstance(state, End):
                found = _ENDED
                break
            if state.reserving is None and isinstance(state, Members | Items | Before):
                state.reserving = known.get((self._table.key(state), state.detail))
            if state.reserving is not None:
                [found] = state.reserving
                break
            if isinstance(state, Value):
                self._table.key(state.next)  # level by level, or a deep one would recurse too far
            chunk, following = self._stretch(state)
            stretches.append((state, chunk))
            if following is None:
                break
            state = following
        for state, chunk in reversed(stretches):
            if found and chunk:
                found = Reserving(chunk, found, self._allowance(state, chunk, found))
            state.reserving = (found,)
            if state.detail is not None and isinstance(state, Members | Items | Before):
                known[state.key, state.detail] = state.reserving
                self._table.size += _STATES_A_COMPLETION
        return found

    def _stretch(self, state: State) -> tuple[bytes, State | None]:
        if not isinstance(state, Union):
            return state.stretch() or (b"", None)
        return b"", min(state.parts, key=self.length)

    def length(self, state: State) -> float:
        completion = self.of(state)
        return completion.length if completion else inf

    def _allowance(self, state: State, chunk: bytes, rest: Reserving) -> Allowance:
        """For the value that the chunk begins."""
        if isinstance(state, Value):
            own = self._of_node(state.node)
            spaced = state.spaced and (own is not _NONE or rest.allowance.usual)
            return _sum(own, Allowance(_SPACING)) if spaced else own
        if isinstance(state, Members) and chunk == b"}":
            return self._of_optional_members(state)
        if isinstance(state, InSpan) and state.fresh:
            return self.of_form(state.form)
        if isinstance(state, InLiteral) and not state.depth:
            return _of_words([text for text, _ in state.entries], self._table.index)
        if isinstance(state, Guarded) and (inner := self.of(state.inner)):
            return inner.allowance
        return _NONE

    def _of_optional_members(self, members: Members) -> Allowance:
        form, indices = members.form, tuple(islice(bits_of(members.allowed), _SAMPLES))
        found: Allowance | None = self._cache.allowances.get((form, indices))
        if found is None:
            total = 0
            for index in indices:
                if (own := self._of_node(form.members[index][0].node)) is not _NONE:
                    shortest = self._table.index.count(b',"%s:0' % form.texts[index])
                    total += 2 * _SPACING + shortest + own.usual + own.rare
            found = self._cache.allowances[form, indices] = Allowance(optional=total)
            self._table.size += 0.3
        return found

    def _of_node(self, node: Node) -> Allowance:
        return _NONE if node.anything else max(map(self.of_form, node.forms), default=_NONE)

    def of_form(self, form: Form) -> Allowance:
        """The allowance is empty for free text, a constant, an array and an object."""
        allowances = self._cache.allowances
        if (found := allowances.get(form)) is None:
            found = allowances[form] = _of_form(form, self._table.index)
            self._table.size += 0.2
        return found

    def is_structured(self, form: ScalarForm) -> bool:
        return self.of_form(form) is not _NONE


def _sum(one: Allowance, other: Allowance) -> Allowance:
    return Allowance(one[0] + other[0], one[1] + other[1], one[2] + other[2])


def _of_form(form: Form, index: TokenIndex) -> Allowance:
    if isinstance(form, WordsForm):
        return _of_words(form.texts, index)
    if isinstance(form, NumberForm):
        return _of_number(form, index)
    if not isinstance(form, ScalarForm) or not isinstance(text := form.lexeme, Text):
        return _NONE
    if text.term is ANYTHING or isinstance(text, Quote) or BLANKS.issuperset(_first(text)):
        return _NONE
    if (known := _longest_texts.get(text)) is None:
        known = _longest_texts[text] = _longest(text.term, {}), may_contain(text.term, _SPACE)
    longest = min(known[0], form.high)
    if known[1] and longest > _PROSE and not form.is_format:
        return _NONE
    # A real value may take a token for each character, where the filler's runs take few.
    shortest = text.start.shortest[:_MOST_EXTRA]
    spare = int(min(longest - min(text.start.least(form.low), longest), _MOST_EXTRA))
    usual = len(shortest) - index.count(shortest) + min(form.low, _MOST_EXTRA)
    return Allowance(1 + usual + min(spare, _USUAL_EXTRA), max(spare - _USUAL_EXTRA, 0))


def _first(text: Text) -> set[int]:
    """The ends of the ranges that its first character is in."""
    sets: set[tuple[tuple[int, int], ...]] = set()
    terms.first_sets(text.term, sets)
    return {code for ranges in sets for span in ranges for code in span}


def _of_words(words: list[bytes], index: TokenIndex) -> Allowance:
    if len(words) < 2:
        return _NONE
    longest = max(map(index.count, nlargest(_SAMPLES, words, key=len)))
    return Allowance(1 + max(longest - index.count(min(words, key=len)), 0))


def _of_number(form: NumberForm, index: TokenIndex) -> Allowance:
    shape = form.shape
    low, high = shape.intervals[0][0][0], shape.intervals[-1][1][0]
    if low == high:
        return _NONE
    largest = max(-low, high)
    digits = _MOST_DIGITS if largest >= 10**_MOST_DIGITS else len(str(int(largest)))
    per_token = 6 / index.count(b"482507")
    usual = ceil(min(digits, _USUAL_DIGITS) / per_token)
    most = ceil(digits / per_token) + (low < 0)
    if not shape.integer:
        usual += 1 + ceil(2 / per_token)
        most = 3 + ceil(_MOST_DIGITS / per_token)
    return Allowance(usual, max(most - usual, 0))


def _longest(term: Term, known: dict[Term, float]) -> float:
    """An upper bound on the characters of its texts."""
    if term not in known:
        parts = terms.sequence(term) if term.op is Op.CAT else term.parts
        lengths = [_longest(part, known) for part in parts]
        match term.op:
            case Op.CHARS:
                known[term] = 1
            case Op.WORDS:
                known[term] = max(map(len, term.words))
            case Op.CAT:
                known[term] = sum(lengths)
            case Op.ALT:
                known[term] = max(lengths, default=0)
            case Op.AND:
                known[term] = min(lengths)
            case Op.REPEAT:
                known[term] = lengths[0] and lengths[0] * term.high
            case _:
                known[term] = inf if term.op is Op.NOT else 0
    return known[term]
