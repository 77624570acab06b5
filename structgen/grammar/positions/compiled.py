"""A constraint compiled for one vocabulary, and the recognizer that steps an output through it."""

import re
import weakref
from collections.abc import Callable, Collection, Sequence

from structgen.cursor.scalars import Scalar
from structgen.cursor.source import ParsedConstraint
from structgen.cursor.spacing import BLANKS
from structgen.cursor.state import End, State, StateTable, Union
from structgen.cursor.tags.spans import next_parses
from structgen.cursor.tags.tokens import AtToken
from structgen.grammar.positions.by_id import TokensById
from structgen.grammar.positions.growth import nests_deeply
from structgen.grammar.positions.lexemes import LexemeMasks
from structgen.grammar.positions.mask_walk import MaskWalk
from structgen.grammar.positions.prices import Pricer
from structgen.grammar.positions.state_cache import StateCache
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore
from structgen.limits import Deadline, StepDeadline, in_force, tick, uninterrupted
from structgen.vocabulary.mask import Mask, Patched

_MAX_FORCED = 1024
_OFTEN = 16  # uses after which a patched mask repays a row of its own
_OPENS = re.compile(rb"[\[{]").search
ENDLESS = (1 << 30) - 1  # steps; the largest integer that Python compares quickly
_TRANSITION_WEIGHT = 0.1  # of a state, in memory
_SKIPPED = End()


class CursorGrammar:
    def __init__(
        self,
        parsed: ParsedConstraint,
        named: Collection[int],
        backend: str,
        store: MaskStore,
        deadline: Deadline,
    ) -> None:
        """`named` are the ids that the constraint asks for."""
        self.by_id = TokensById(parsed, named, store)
        self.special_tokens = self.by_id.special_tokens
        self._pricer = Pricer(store.index, frozenset(), self.by_id.markers)
        self.parsed = parsed
        self.backend = backend
        # Grammars share masks if they agree in this.
        self._kin = (backend, *self.by_id.markers) if self.by_id.markers else backend
        self.store = store
        self.warnings = tuple(parsed.notes.warnings)
        self.lexemes = LexemeMasks(store, backend, parsed.texts, deadline)
        self.size_bytes = parsed.size_bytes + self.lexemes.size_bytes
        self._has_counts = any(text.term.counting for text in parsed.texts)
        self.watches_nesting = False  # for closing, if the constraint is recursive
        self._used = False
        self._cache: Callable[[], StateCache | None] | None = None

    def forget(self) -> None:
        self._cache = None

    def state_cache(self) -> StateCache:
        """The cache of this grammar's states. It is held only weakly until a second output starts.

        Many schemas never come again, and their states would only evict shared masks and lengthen
        the garbage collector's pauses.
        """
        get = self._cache
        cache = get() if get else None
        if cache is None:
            table = StateTable(self.store.index, self.store.common_keys)
            cache = StateCache(self.store, table, self.parsed.start())
            self._cache = weakref.ref(cache)
            self.store.recent.append(cache)
            self.store.users.add(self)
        return cache

    def enter(self) -> StateCache:
        """`state_cache`, for a new output. The second call makes outputs share their states."""
        cache = self.state_cache()
        if self._used and isinstance(self._cache, weakref.ref):
            cache.table.sharing = True
            for key, mask in cache.masks.copy().items():
                if type(mask) is Patched:  # It gets a row when it is next asked for.
                    cache.masks.pop(key, None)
            self._cache = lambda: cache
            self.store.users.add(self)
        self._used = True
        return cache

    def start(self) -> "CursorRecognizer":
        return CursorRecognizer(self)

    def pricer(self, banned: frozenset[int]) -> Pricer:
        return Pricer(self.store.index, banned, self.by_id.markers) if banned else self._pricer

    def mask_at(self, cache: StateCache, state: State) -> Mask:
        """Find the mask of a position that has none yet, and keep it."""
        store, key = self.store, state.key
        assert key is not None
        mask = store.common_masks.get((key, self._kin)) if key < 0 else None
        if mask is not None:
            if type(mask) is Patched:
                mask.uses += 1
                if cache.table.sharing or mask.uses > _OFTEN:
                    mask = mask.whole or store.whole(mask)
            return cache.keep(key, mask)
        find = self._compute_once if cache.table.sharing else self._compute
        if in_force():
            return find(cache, state)
        with StepDeadline(store.limits.mask_seconds):
            return find(cache, state)

    def _compute_once(self, cache: StateCache, state: State) -> Mask:
        return self.store.once(cache.masks, state.key, lambda: self._compute(cache, state))

    def _compute(self, cache: StateCache, state: State) -> Mask:
        walk, by_id = MaskWalk(self.store, self.lexemes, cache, cache.table), self.by_id
        walk.start(state, self._has_counts)
        if by_id.markers or not by_id.by_text:
            walk.parts += (tokens for tokens, _ in by_id.options(state))
            walk.suspects.update(by_id.suspects())
        banned = walk.banned
        if walk.suspects:
            tick()
            banned = [*banned, *(i for i in walk.suspects if by_id.take(state, i) is None)]
        mask = self.store.combine(walk.parts, banned)
        if state.key is not None and state.key < 0:
            self.store.common_masks[state.key, self._kin] = mask
            self.store.charge(ENTRY_BYTES + (0 if mask.shared else mask.size_bytes))
        often = cache.table.sharing and not walk.is_rare
        return cache.keep(state.key, self.store.whole(mask) if often else mask)


class CursorRecognizer:
    """One output's position. `history` holds the state before each of its steps.

    Whoever reads past its last entry calls `restore` first.
    """

    def __init__(self, grammar: CursorGrammar) -> None:
        self._grammar = grammar
        self._texts = grammar.store.index.texts
        self.by_text = grammar.by_id.by_text
        self.cache = cache = grammar.enter()
        self._masks, self._table = cache.masks, cache.table
        self.state = cache.table.settle(cache.start)
        self.history: list[State] = []
        # While `history` is shorter, a caller may use `state`'s own mask and transitions.
        self.plain_until = ENDLESS
        self._skipped: list[tuple[int, Sequence[int]]] = []  # each with the step of its first token

    def mask(self) -> Mask:
        return self._masks.get(self.state.key) or self._grammar.mask_at(self.cache, self.state)

    def ready_mask(self) -> Mask | None:
        return self._masks.get(self.state.key)

    def advance(self, token_id: int) -> bool:
        state = self.state
        known = state.transitions
        following = (known and known.get(token_id)) or self._transition(state, token_id)
        if following is None:
            return False
        self.history.append(state)
        self.state = following
        return True

    def following(self, token_id: int) -> State | None:
        """Where the token leads. The position does not move."""
        state = self.state
        known = state.transitions
        return (known and known.get(token_id)) or self._transition(state, token_id)

    def _transition(self, state: State, token_id: int) -> State | None:
        if not 0 <= token_id < len(self._texts):
            return None
        text, by_id = self._texts[token_id], self._grammar.by_id
        if not (text and by_id.by_text):
            return self._settled(by_id.take(state, token_id), text or b"")
        if state.transitions is None:
            return self._settled(state.feed(text), text)
        following = None
        if type(state) is Scalar and state.text is None:
            following = self._inside(state, text)
        if following is None:
            following = self._after(text)
        elif type(state) is Scalar and state.form.counted:
            return following  # too many counts and tokens for a pair to come again
        if following and following.transitions is not None:
            state.transitions[token_id] = following
            self._table.size += _TRANSITION_WEIGHT
            if self._table.size > self.cache.charge_at:
                self.cache.charge()
        return following

    def _inside(self, state: Scalar, text: bytes) -> State | None:
        """The state after text that stays inside a scalar, or None if the text leaves it.

        Thousands of tokens do, so the result is cached by DFA state and count, and not by token.
        """
        lex, count = state.lex, state.count
        for byte in text:
            after = lex.moves.get(byte) or lex.step(byte)
            if after is None:
                return None
            count += lex.counts
            lex = after
        siblings, last = state.siblings, state.form.last_count
        if siblings is None:
            siblings = state.siblings = self._table.siblings(state.form, state.next)
        place = (lex, count if count < last else last)
        following = siblings.get(place)
        if (
            following is None
            and (following := self._after(text))
            and following.transitions is not None
        ):
            siblings[place] = following
        return following

    def _after(self, data: bytes) -> State | None:
        return self._settled(self.state.feed(data), data)

    def _settled(self, state: State | None, text: bytes) -> State | None:
        """The state that the text has led to, with its key, or its equal that outputs share."""
        if state is None or state is self.state:
            return state
        table = self._table
        if self._grammar.watches_nesting and _OPENS(text) and nests_deeply(state):
            table.key(state)  # Unshared, so that no lookup can pass over it.
            state.is_deep = True
        elif table.sharing or type(state) is Union:
            state = table.settle(state)
        elif state.key is None:
            table.key(state)
        if table.size > self.cache.charge_at:
            self.cache.charge()
        return state

    def advance_bytes(self, data: bytes) -> bool:
        following = self._after(data)
        if following is None:
            return False
        self.history.append(self.state)
        self.state = following
        return True

    def skip(self, token_ids: Sequence[int], state: State) -> None:
        """Step past tokens that are known to lead to the state, and not beyond `plain_until`."""
        self._skipped.append((len(self.history), token_ids))
        self.history.append(self.state)
        self.history += [_SKIPPED] * (len(token_ids) - 1)
        self.state = state

    def restore(self, step: int = 0) -> None:
        """Fill in what `skip` has left out of `history`, from that step on."""
        here, history, skipped = self.state, self.history, self._skipped
        try:
            while skipped and skipped[-1][0] + len(skipped[-1][1]) > step:
                start, token_ids = skipped[-1]
                for index, token_id in enumerate(token_ids[:-1], start):
                    self.state = history[index]
                    history[index + 1] = self.following(token_id) or _SKIPPED
                skipped.pop()
        finally:
            self.state = here

    def rollback(self, num_steps: int) -> None:
        if num_steps:
            if self._skipped:
                with uninterrupted():
                    self.restore(len(self.history) - num_steps)
            self.state = self.history[-num_steps]
            del self.history[-num_steps:]

    def is_complete(self) -> bool:
        return self.state.complete

    def forced_bytes(self) -> bytes:
        if self.state.forced is None:
            forced, state = bytearray(), self.state
            takes_ids = self._grammar.parsed.takes_ids
            while len(forced) < _MAX_FORCED and (step := _only_step(state)):
                if takes_ids and any(type(parse) is AtToken for parse in next_parses(state)):
                    break
                forced.append(step[0])
                state = step[1]
            self.state.forced = bytes(forced)
        return self.state.forced


def _only_step(state: State) -> tuple[int, State] | None:
    """The only byte that can come next, with the state after it; None if there is a choice.

    Two spellings of one character do not count as a choice, since the value is the same.
    """
    if state.complete:
        return None
    found = None
    for byte in dict.fromkeys((*state.plain_first, *BLANKS)):
        if following := state.step(byte):
            if found:
                return None
            found = byte, following
    return found
