"""A JSON Schema, regex or choice compiled for one vocabulary, and an output's way through it."""

import weakref
from collections.abc import Callable, Sequence

from structgen.cursor.guard import Guarded, blind, core, guards
from structgen.cursor.scalars import Scalar
from structgen.cursor.source import ParsedConstraint
from structgen.cursor.spacing import BLANKS
from structgen.cursor.state import State, StateTable
from structgen.grammar.positions.lexemes import LexemeMasks
from structgen.grammar.positions.state_cache import StateCache
from structgen.grammar.positions.store import ENTRY_BYTES, STATE_BYTES, MaskStore, TokenSet
from structgen.grammar.positions.walk import Walk
from structgen.limits import Deadline, StepDeadline
from structgen.regex.strings import Text
from structgen.vocabulary.mask import Mask

_MAX_FORCED = 1024


class CursorGrammar:
    def __init__(
        self, parsed: ParsedConstraint, backend: str, store: MaskStore, deadline: Deadline
    ) -> None:
        self.parsed = parsed
        self.backend = backend
        self.store = store
        self.warnings = tuple(parsed.notes.warnings)
        self.lexemes = LexemeMasks(store, backend, parsed.texts, deadline)
        self.size_bytes = parsed.size_bytes + self.lexemes.size_bytes
        self.releases_gil = store.pool.releases_gil(backend)
        self._used = False
        self._cache: Callable[[], StateCache | None] | None = None

    def forget(self) -> None:
        self._cache = None

    def state_cache(self) -> StateCache:
        """Until the grammar has a second output, this lasts little longer than the first.

        Many schemas never come again, and their positions would only crowd out shared masks
        and lengthen the garbage collector's pauses.
        """
        get = self._cache
        cache = get() if get else None
        if cache is None:
            index = self.store.index
            table = StateTable(index.horizon, index.most_items, index.quoted)
            cache = StateCache(self.store, table, self.parsed.start())
            self._cache = weakref.ref(cache)
            self.store.recent.append(cache)
            self.store.users.add(self)
        return cache

    def enter(self) -> StateCache:
        """`cache`, for a new output."""
        cache = self.state_cache()
        if self._used and not cache.table.sharing:
            cache.table.sharing = True
            self._cache = lambda: cache
            self.store.users.add(self)
        self._used = True
        return cache

    def start(self) -> "CursorRecognizer":
        return CursorRecognizer(self)

    def mask_at(self, cache: StateCache, state: State) -> Mask:
        """Compute the mask of a position that has none yet, and keep it."""
        store, size = self.store, cache.table.size
        with StepDeadline(store.limits.mask_seconds):
            parses = list(state.parses())
            parts = [part for s in parses for part in self._parts(cache, s, len(parses) > 1)]
        return cache.keep(state.key, store.combine(parts), (cache.table.size - size) * STATE_BYTES)

    def _parts(self, cache: StateCache, parse: State, in_union: bool) -> Sequence[TokenSet]:
        """One parse's tokens. A scalar's are kept, as it often stays while other parses move."""
        if type(parse) is Guarded:
            return self._guarded_parts(cache, parse)
        key = (Walk, cache.table.key(parse)) if in_union and type(parse) is Scalar else None
        parts: Sequence[TokenSet] | None = cache.others.get(key)
        if parts is None:
            walk = Walk(self.store, self.lexemes, parse, cache)
            parts = self._rechecked(parse, walk.parts, walk.suspects)
            if key:
                parts = cache.others[key] = (self.store.combine(parts),)
                cache.charge(ENTRY_BYTES)
        return parts

    def _guarded_parts(self, cache: StateCache, parse: Guarded) -> Sequence[TokenSet]:
        store = self.store
        if any(guarded.rivals for guarded in guards(parse)):
            walk = Walk(store, self.lexemes, parse)
            return self._rechecked(parse, walk.parts, walk.suspects)
        # The walk is the same whatever was written; only the tokens that close the value differ.
        blinded = blind(parse)
        key = (Guarded, cache.table.key(blinded))
        found = cache.others.get(key)
        if found is None:
            walk = Walk(store, self.lexemes, blinded)
            found = cache.others[key] = (store.combine(walk.parts),), walk.suspects
            cache.charge(3 * ENTRY_BYTES + 60 * len(walk.suspects))
        return self._rechecked(parse, *found)

    def _rechecked(
        self, parse: State, parts: Sequence[TokenSet], suspects: set[int]
    ) -> Sequence[TokenSet]:
        texts = self.store.index.texts
        banned = [i for i in suspects if parse.feed(texts[i] or b"") is None]
        return (self.store.combine(parts, frozenset(banned)),) if banned else parts


class CursorRecognizer:
    def __init__(self, grammar: CursorGrammar) -> None:
        self._grammar = grammar
        self._texts = grammar.store.index.texts
        self.cache = cache = grammar.enter()
        self._masks, self._table = cache.masks, cache.table
        self.state = cache.table.settle(cache.start)
        self.history: list[State] = []

    def mask(self) -> Mask:
        return self._masks.get(self.state.key) or self._grammar.mask_at(self.cache, self.state)

    def ready_mask(self) -> Mask | None:
        mask = self._masks.get(self.state.key)
        if mask is None and not (self._grammar.releases_gil and self._needs_backend()):
            return self._grammar.mask_at(self.cache, self.state)
        return mask

    def _needs_backend(self) -> bool:
        return any(
            isinstance(inner, Scalar)
            and isinstance(inner.form.lexeme, Text)
            and not self._grammar.lexemes.is_known(inner.lex)
            for inner in map(core, self.state.parses())
        )

    def advance(self, token_id: int) -> bool:
        state = self.state
        following = (state.jumps and state.jumps.get(token_id)) or self._jump(state, token_id)
        if following is None:
            return False
        self.history.append(state)
        self.state = following
        return True

    def _jump(self, state: State, token_id: int) -> State | None:
        text = self._texts[token_id] if 0 <= token_id < len(self._texts) else None
        if not text or state.jumps is None:
            return self._after(text) if text else None
        following = self._inside(state, text) if type(state) is Scalar else None
        if following is None:
            following = self._after(text)
        elif type(state) is Scalar and state.form.counted:
            return following  # too many counts and tokens for a pair to come again
        if following and following.jumps is not None:
            state.jumps[token_id] = following
            self.cache.charge(ENTRY_BYTES // 2)
        return following

    def _inside(self, state: Scalar, text: bytes) -> State | None:
        """Thousands of tokens stay inside a value, so these are known by where they lead."""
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
        if following is None and (following := self._after(text)) and following.jumps is not None:
            siblings[place] = following
        return following

    def _after(self, data: bytes) -> State | None:
        table = self._table
        state = self.state.feed(data)
        if state is not None:
            size = table.size
            state = table.settle(state)
            if table.size > size:
                self.cache.charge((table.size - size) * STATE_BYTES)
        return state

    def advance_bytes(self, data: bytes) -> bool:
        following = self._after(data)
        if following is None:
            return False
        self.history.append(self.state)
        self.state = following
        return True

    def rollback(self, num_steps: int) -> None:
        if num_steps:
            self.state = self.history[-num_steps]
            del self.history[-num_steps:]

    def is_complete(self) -> bool:
        return self.state.complete

    def forced_bytes(self) -> bytes:
        if self.state.forced is None:
            forced, state = bytearray(), self.state
            while len(forced) < _MAX_FORCED and (step := _only_step(state)):
                forced.append(step[0])
                state = step[1]
            self.state.forced = bytes(forced)
        return self.state.forced


def _only_step(state: State) -> tuple[int, State] | None:
    if state.complete:
        return None
    found = None
    for byte in dict.fromkeys((*state.first, *BLANKS)):
        if following := state.step(byte):
            if found:
                return None
            found = byte, following
    return found
