"""A mask without the tokens after which the output could not end within its budget."""

from collections.abc import Iterator
from enum import Flag, auto
from math import inf
from typing import NamedTuple

import numpy as np

from structgen.cursor.containers import Members, Value
from structgen.cursor.guard import core, limited_search
from structgen.cursor.names import Name
from structgen.cursor.scalars import Scalar
from structgen.cursor.spacing import Spaced
from structgen.cursor.state import State
from structgen.cursor.words import Escape, Word
from structgen.grammar.positions.compiled import CursorGrammar
from structgen.grammar.positions.completions import Completions
from structgen.grammar.positions.prices import Pricer
from structgen.grammar.positions.splits import TokenGroup
from structgen.grammar.positions.store import TokenSet
from structgen.grammar.positions.successors import Successors
from structgen.vocabulary.mask import Mask, Words

# Tokens held back where a completion was found without spelling out a value that must not repeat.
_UNSPELLED_MARGIN = 2


class Loss(Flag):
    """What the banned tokens would have written."""

    SPELLING = 0  # only what the allowed ones write too, in more tokens
    VALUE = auto()  # more of the value at hand, or another one in its place
    MEMBER_VALUE = auto()  # another value for the key at hand
    ADDITION = auto()  # a further member, item or call


class Terms(NamedTuple):
    """What decides a narrowed mask, besides the state and the tokens left."""

    pricer: Pricer
    shared_reserve: int
    overlong: bool  # the value or whitespace at hand has used up its allowance


class Narrowing:
    """`words` are the tokens of `whole` that fit when `left` tokens remain, this one included.

    They are the same for any number from `least` up to, but not including, `above`.
    """

    def __init__(
        self,
        grammar: CursorGrammar,
        completions: Completions,
        terms: Terms,
        state: State,
        left: int,
        whole: Words,
    ) -> None:
        self._grammar = grammar
        self._completions = completions
        self._terms = terms
        self._left = left
        self.least, self.above = 1.0, inf
        self.loss = Loss.SPELLING
        # Many readings reach the same tokens. These fit, and so do all those of these keys.
        self._allowed: set[TokenSet] = set()
        self._allowed_keys: set[int] = set()
        words = grammar.store.empty.words.copy()
        with limited_search():
            self._length = completions.length(state)
            for parse in self._parses(state):
                if parse.key in self._allowed_keys or (more := self._tokens_of(parse)) is None:
                    continue
                words |= more
                if not np.any(whole & ~words):
                    break  # one reading that fits is enough for a token
            for tokens, after in grammar.by_id.options(state):
                if self._fits(state, after, 0):
                    words |= grammar.store.words([tokens])
        self.words = words & whole

    def _parses(self, state: State) -> Iterator[State]:
        """First a pattern's branches, whose scans are known and mostly leave room enough."""
        split: list[State] = []
        for parse in state.parses():
            branches = self._grammar.lexemes.parses(parse)
            yield from branches
            if parse not in branches:
                split.append(parse)
        yield from split

    def _tokens_of(self, parse: State) -> Words | None:
        """None if it adds nothing to those of the readings before it."""
        store = self._grammar.store
        walk = Successors(store, self._grammar.lexemes, parse, self._has_room)
        verdicts: dict[State | None, bool] = {None: False}

        def fits(state: State | None, margin: int = _UNSPELLED_MARGIN * walk.records) -> bool:
            if state is not None and state not in verdicts:
                verdicts[state] = self._fits(parse, state, margin)
            return verdicts[state]

        found: dict[TokenSet, None] = dict.fromkeys(walk.fitting)
        for part, state in zip(walk.parts, walk.states, strict=True):
            if part not in found and part not in self._allowed and fits(state):
                found[part] = None
        if not (walk.suspects or walk.scans):
            self._allowed.update(found)
            if parse.key is not None and self._allowed.issuperset(walk.parts):
                self._allowed_keys.add(parse.key)
            return store.words(found) if found else None
        spelled = {i: fits(parse.feed(store.index.texts[i] or b""), 0) for i in walk.suspects}
        found[TokenGroup([i for i, allowed in spelled.items() if allowed])] = None
        for scan, states in walk.scans:
            found[self._grammar.lexemes.of_groups(scan, tuple(map(fits, states)))] = None
        return store.words(found, [i for i, allowed in spelled.items() if not allowed])

    def _has_room(self, size: float, following: State) -> bool:
        """For `size` bytes of a grammar, each as a token, and then all that follows it."""
        pricer, shared_reserve, _ = self._terms
        completion = self._completions.of(following)
        if not completion or pricer.banned or not self._grammar.store.index.has_all_bytes:
            return False
        needed = 1 + _UNSPELLED_MARGIN + size + pricer.cost(completion, self._left, exact=True)
        needed += completion.reserve(shared_reserve, at_key=False)
        if needed <= self._left:
            self.least = max(self.least, needed)
        return needed <= self._left

    def _fits(self, parse: State, after: State, margin: int) -> bool:
        pricer, shared_reserve, _ = self._terms
        before, loss = _core(parse), Loss.SPELLING
        for reading in after.alternatives():
            if (completion := self._completions.of(reading)) is None:
                loss |= _loss(before, _core(reading), adds=True)
                continue
            # Bytes stand in for tokens as long as they leave room by far.
            exact = (
                2 * (completion.length + completion.allowance.usual + shared_reserve) > self._left
            )
            needed = 1 + margin + pricer.cost(completion, self._left, exact=exact)
            inner, adds = _core(reading), completion.length >= self._length
            if adds and not self._may_use_reserve(before, inner):
                at_key = isinstance(_unspaced(inner), Members | Name)
                needed += completion.reserve(shared_reserve, at_key=at_key)
            if needed <= self._left:
                self.least = max(self.least, needed)
                return True
            # An infinite price may only mean that the completion was too long to be worth pricing.
            self.above = min(self.above, needed if needed < inf else self._left + 1)
            loss |= _loss(before, inner, adds=adds)
        self.loss |= loss
        return False

    def _may_use_reserve(self, before: State, after: State) -> bool:
        """Whitespace may, and so may a number, a format or an enum, since it is kept for them."""
        if _is_spacing(before, after):
            return not self._terms.overlong
        if not _in_one_value(before, after) or (
            self._terms.overlong and type(before) is not Spaced
        ):
            return False
        return not isinstance(after, Scalar) or self._completions.is_structured(after.form)


def states_after(grammar: CursorGrammar, state: State, token_id: int) -> Iterator[State]:
    """Those by which `Narrowing` judges the token, one for each reading."""
    for parse in state.parses():
        walk = Successors(grammar.store, grammar.lexemes, parse)
        for part, after in zip(walk.parts, walk.states, strict=True):
            if token_id in (part if isinstance(part, Mask) else part.values):
                yield after


def _core(state: State) -> State:
    """The innermost state, where an escape counts as part of its word."""
    inner = core(state)
    return inner.options[0].word if isinstance(inner, Escape) else inner


def _unspaced(state: State) -> State:
    return state.place if type(state) is Spaced else state


def _is_spacing(before: State, after: State) -> bool:
    return type(after) is Spaced and after.place is _unspaced(before)


def _in_one_value(before: State, after: State) -> bool:
    """Whether `after` is inside the scalar or word that `before` is at."""
    before = _unspaced(before)
    return (
        isinstance(before, Value | Scalar | Word)
        and isinstance(after, Scalar | Word)
        and not isinstance(after, Name)
        and after.next is before.next
    )


def _loss(before: State, after: State, *, adds: bool) -> Loss:
    if _is_spacing(before, after):
        return Loss.SPELLING
    if isinstance(_unspaced(before), Value):
        return Loss.VALUE
    if _in_one_value(before, after):
        is_fixed = isinstance(before, Word) and before.only_rest() is not None
        return Loss.SPELLING if is_fixed else Loss.VALUE
    if not adds:
        return Loss.SPELLING
    is_named = isinstance(before, Name) and before.only_rest() is not None
    return Loss.MEMBER_VALUE if is_named else Loss.ADDITION
