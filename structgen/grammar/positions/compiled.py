"""A JSON Schema, regex or choice compiled for one vocabulary, and an output's way through it."""

import weakref
from collections.abc import Callable, Sequence

from structgen.cursor.guard import Watched, blind, core, watches
from structgen.cursor.scalars import Scalar
from structgen.cursor.source import Program
from structgen.cursor.spacing import BLANKS
from structgen.cursor.state import Cursor, State
from structgen.grammar.positions.lexemes import WideMasks
from structgen.grammar.positions.state_cache import Known
from structgen.grammar.positions.store import ENTRY_BYTES, STATE_BYTES, MaskStore, Part
from structgen.grammar.positions.walk import Walk
from structgen.limits import Deadline, StepDeadline
from structgen.regex.strings import Text
from structgen.vocabulary.mask import Mask

_MAX_FORCED = 1024


class CursorGrammar:
    def __init__(
        self, program: Program, backend: str, store: MaskStore, deadline: Deadline
    ) -> None:
        self.program = program
        self.backend = backend
        self.store = store
        self.warnings = tuple(program.notes.warnings)
        self.wide = WideMasks(store, backend, program.texts, deadline)
        self.size_bytes = program.size_bytes + self.wide.size_bytes
        self.releases_gil = store.pool.releases_gil(backend)
        self._used = False
        self._known: Callable[[], Known | None] | None = None

    def forget(self) -> None:
        self._known = None

    def known(self) -> Known:
        """Until the grammar has a second output, this lasts little longer than the first.

        Many schemas never come again, and their positions would only crowd out shared masks
        and lengthen the garbage collector's pauses.
        """
        get = self._known
        known = get() if get else None
        if known is None:
            index = self.store.index
            cursor = Cursor(index.horizon, index.most_items, index.quoted)
            known = Known(self.store, cursor, self.program.start())
            self._known = weakref.ref(known)
            self.store.recent.append(known)
            self.store.users.add(self)
        return known

    def enter(self) -> Known:
        """`known`, for a new output."""
        known = self.known()
        if self._used and not known.cursor.sharing:
            known.cursor.sharing = True
            self._known = lambda: known
            self.store.users.add(self)
        self._used = True
        return known

    def start(self) -> "CursorTrack":
        return CursorTrack(self)

    def mask_at(self, known: Known, state: State) -> Mask:
        """Compute the mask of a position that has none yet, and keep it."""
        store, size = self.store, known.cursor.size
        with StepDeadline(store.limits.mask_seconds):
            strands = list(state.strands())
            parts = [part for s in strands for part in self._parts(known, s, len(strands) > 1)]
        return known.keep(state.key, store.combine(parts), (known.cursor.size - size) * STATE_BYTES)

    def _parts(self, known: Known, strand: State, in_union: bool) -> Sequence[Part]:
        """One strand's tokens. A scalar's are kept, as it often stays while other strands move."""
        if type(strand) is Watched:
            return self._watched_parts(known, strand)
        key = (Walk, known.cursor.key(strand)) if in_union and type(strand) is Scalar else None
        parts: Sequence[Part] | None = known.others.get(key)
        if parts is None:
            walk = Walk(self.store, self.wide, strand, known)
            parts = self._guarded(strand, walk.parts, walk.suspects)
            if key:
                parts = known.others[key] = (self.store.combine(parts),)
                known.charge(ENTRY_BYTES)
        return parts

    def _watched_parts(self, known: Known, strand: Watched) -> Sequence[Part]:
        store = self.store
        if any(watched.rivals for watched in watches(strand)):
            walk = Walk(store, self.wide, strand)
            return self._guarded(strand, walk.parts, walk.suspects)
        # The walk is the same whatever was written; only the tokens that close the value differ.
        unwatched = blind(strand)
        key = (Watched, known.cursor.key(unwatched))
        found = known.others.get(key)
        if found is None:
            walk = Walk(store, self.wide, unwatched)
            found = known.others[key] = (store.combine(walk.parts),), walk.suspects
            known.charge(3 * ENTRY_BYTES + 60 * len(walk.suspects))
        return self._guarded(strand, *found)

    def _guarded(self, strand: State, parts: Sequence[Part], suspects: set[int]) -> Sequence[Part]:
        texts = self.store.index.texts
        banned = [i for i in suspects if strand.feed(texts[i] or b"") is None]
        return (self.store.combine(parts, frozenset(banned)),) if banned else parts


class CursorTrack:
    def __init__(self, grammar: CursorGrammar) -> None:
        self._grammar = grammar
        self._texts = grammar.store.index.texts
        self.known = known = grammar.enter()
        self._masks, self._cursor = known.masks, known.cursor
        self.state = known.cursor.settle(known.start)
        self.history: list[State] = []

    def mask(self) -> Mask:
        return self._masks.get(self.state.key) or self._grammar.mask_at(self.known, self.state)

    def ready_mask(self) -> Mask | None:
        mask = self._masks.get(self.state.key)
        if mask is None and not (self._grammar.releases_gil and self._needs_backend()):
            return self._grammar.mask_at(self.known, self.state)
        return mask

    def _needs_backend(self) -> bool:
        return any(
            isinstance(inner, Scalar)
            and isinstance(inner.form.lexeme, Text)
            and not self._grammar.wide.is_known(inner.lex)
            for inner in map(core, self.state.strands())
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
            self.known.charge(ENTRY_BYTES // 2)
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
            siblings = state.siblings = self._cursor.siblings(state.form, state.next)
        place = (lex, count if count < last else last)
        following = siblings.get(place)
        if following is None and (following := self._after(text)) and following.jumps is not None:
            siblings[place] = following
        return following

    def _after(self, data: bytes) -> State | None:
        cursor = self._cursor
        state = self.state.feed(data)
        if state is not None:
            size = cursor.size
            state = cursor.settle(state)
            if cursor.size > size:
                self.known.charge((cursor.size - size) * STATE_BYTES)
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
