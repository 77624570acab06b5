"""A JSON Schema, regex or choice compiled for one vocabulary, and an output's way through it."""

from collections.abc import Sequence

from structgen.grammar.mask import Mask
from structgen.grammar.positions.store import ENTRY_BYTES, STATE_BYTES, MaskStore, Part
from structgen.grammar.positions.walk import Walk
from structgen.grammar.positions.wide import WideMasks
from structgen.limits import Deadline, StepDeadline
from structgen.schema.cursor.scalars import Scalar
from structgen.schema.cursor.spacing import BLANKS
from structgen.schema.cursor.state import Cursor, State
from structgen.schema.cursor.watch import Watched, blind, core, watches
from structgen.schema.lexemes.strings import Text
from structgen.schema.program import Program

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
        self.used = False
        self._origin: tuple[Cursor, State] | None = None

    def forget(self) -> None:
        self._origin = None

    def origin(self) -> tuple[Cursor, State]:
        origin = self._origin
        if origin is None:
            index = self.store.index
            cursor = Cursor(index.horizon, index.most_items, index.quoted)
            origin = self._origin = cursor, cursor.settle(self.program.start())
            self.store.users.add(self)
        return origin

    def start(self) -> "CursorTrack":
        return CursorTrack(self)

    def mask_at(self, cursor: Cursor, state: State) -> Mask:
        """Compute the mask of a position that is not in the store, and keep it there."""
        store, size = self.store, cursor.size
        with StepDeadline(store.limits.mask_seconds):
            strands = list(state.strands())
            parts = [part for s in strands for part in self._parts(cursor, s, len(strands) > 1)]
        store.charge((cursor.size - size) * STATE_BYTES)
        return store.keep(state.key, store.combine(parts))

    def _parts(self, cursor: Cursor, strand: State, in_union: bool) -> Sequence[Part]:
        """One strand's tokens. A scalar's are kept, as it often stays while other strands move."""
        store = self.store
        if type(strand) is Watched:
            return self._watched_parts(cursor, strand)
        key = (Walk, cursor.key(strand))
        parts: Sequence[Part] | None = store.others.get(key)
        if parts is None:
            walk = Walk(store, self.wide, strand, cursor)
            parts = self._guarded(strand, walk.parts, walk.suspects)
            if in_union and type(strand) is Scalar:
                parts = store.others[key] = (store.combine(parts),)
                store.charge(ENTRY_BYTES)
        return parts

    def _watched_parts(self, cursor: Cursor, strand: Watched) -> Sequence[Part]:
        store = self.store
        if any(watched.rivals for watched in watches(strand)):
            walk = Walk(store, self.wide, strand)
            return self._guarded(strand, walk.parts, walk.suspects)
        # The walk is the same whatever was written; only the tokens that close the value differ.
        unwatched = blind(strand)
        key = (Watched, cursor.key(unwatched))
        known = store.others.get(key)
        if known is None:
            walk = Walk(store, self.wide, unwatched)
            known = store.others[key] = (store.combine(walk.parts),), walk.suspects
            store.charge(3 * ENTRY_BYTES + 60 * len(walk.suspects))
        return self._guarded(strand, *known)

    def _guarded(self, strand: State, parts: Sequence[Part], suspects: set[int]) -> Sequence[Part]:
        texts = self.store.index.texts
        banned = [i for i in suspects if strand.feed(texts[i] or b"") is None]
        return (self.store.combine(parts, frozenset(banned)),) if banned else parts


class CursorTrack:
    def __init__(self, grammar: CursorGrammar) -> None:
        self._grammar = grammar
        self._masks = grammar.store.masks
        self._texts = grammar.store.index.texts
        self._cursor, start = grammar.origin()
        self._cursor.sharing, grammar.used = grammar.used, True
        self.state = self._cursor.settle(start)
        self.history: list[State] = []

    def mask(self) -> Mask:
        return self._masks.get(self.state.key) or self._grammar.mask_at(self._cursor, self.state)

    def ready_mask(self) -> Mask | None:
        mask = self._masks.get(self.state.key)
        if mask is None and not (self._grammar.releases_gil and self._needs_backend()):
            return self._grammar.mask_at(self._cursor, self.state)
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
            self._grammar.store.charge(ENTRY_BYTES // 2)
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
                self._grammar.store.charge((cursor.size - size) * STATE_BYTES)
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
