"""A JSON Schema, a regex or a choice compiled for one vocabulary, and an output's way through it."""

from structgen.grammar.mask import Mask
from structgen.grammar.positions.store import ENTRY_BYTES, STATE_BYTES, MaskStore
from structgen.grammar.positions.walk import Walk
from structgen.grammar.positions.wide import WideMasks
from structgen.limits import Deadline
from structgen.schema.cursor.scalars import Scalar
from structgen.schema.cursor.spacing import BLANKS
from structgen.schema.cursor.state import Cursor, State
from structgen.schema.cursor.watch import core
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
        self._origin: tuple[Cursor, State] | None = None

    def forget(self) -> None:
        self._origin = None

    def origin(self) -> tuple[Cursor, State]:
        origin = self._origin
        if origin is None:
            cursor = Cursor(self.store.index.horizon, self.store.index.quoted)
            origin = self._origin = cursor, cursor.settle(self.program.start())
            self.store.users.add(self)
        return origin

    def start(self) -> "CursorTrack":
        return CursorTrack(self)

    def mask_at(self, cursor: Cursor, state: State) -> Mask:
        """Compute the mask of a position that is not in the store, and keep it there."""
        store = self.store
        masks = []
        with Deadline(store.limits.mask_seconds, "mask"):
            for thread in state.threads():
                key = cursor.key(thread)
                mask = store.masks.get(key) or store.keep(
                    key, Walk(store, self.wide, thread).mask()
                )
                masks.append(mask)
        return store.keep(state.key, store.combine(masks)) if len(masks) > 1 else masks[0]


class CursorTrack:
    def __init__(self, grammar: CursorGrammar) -> None:
        self._grammar = grammar
        self._masks = grammar.store.masks
        self._texts = grammar.store.index.texts
        self._cursor, self.state = grammar.origin()
        self._history: list[State] = []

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
            for inner in map(core, self.state.threads())
        )

    def advance(self, token_id: int) -> bool:
        state = self.state
        jumps = state.jumps
        following = jumps.get(token_id) if jumps else None
        if following is None:
            text = self._texts[token_id] if 0 <= token_id < len(self._texts) else None
            following = text and self._after(text)  # type: ignore[assignment]
            if not following:
                return False
            if state.exact and following.exact:
                if jumps is None:
                    jumps = state.jumps = {}
                jumps[token_id] = following
                self._grammar.store.charge(ENTRY_BYTES // 2)
        self._history.append(state)
        self.state = following
        return True

    def _after(self, data: bytes) -> State | None:
        cursor = self._cursor
        state = self.state.feed(data)
        if state is not None:
            known = len(cursor)
            state = cursor.settle(state)
            if len(cursor) > known:
                self._grammar.store.charge((len(cursor) - known) * STATE_BYTES)
        return state

    def advance_bytes(self, data: bytes) -> bool:
        following = self._after(data)
        if following is None:
            return False
        self._history.append(self.state)
        self.state = following
        return True

    def rollback(self, num_steps: int) -> None:
        if num_steps:
            self.state = self._history[-num_steps]
            del self._history[-num_steps:]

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
