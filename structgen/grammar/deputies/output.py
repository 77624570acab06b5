"""An output that a deputy follows, as its host sees it.

Whatever goes wrong there, or is asked that a deputy does not do, the output comes home: the host
compiles the constraint and replays the tokens. So a deputy changes no result.
"""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Protocol

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.compiler import Compiler
from structgen.grammar.deputies.messages import Admitted
from structgen.grammar.recognizer import Recognizer
from structgen.limits import Deadline, in_force, off_the_clock, tick
from structgen.vocabulary.mask import Mask

_POLL_SECONDS = 0.05

# Told once how the compile ended: with the first mask, refused, or with None if it was lost.
OnCompiled = Callable[[Admitted | ConstraintError | None], None]

_numbers = itertools.count()


class _Deputy(Protocol):
    compiler: Compiler
    moves: deque[tuple[int, int]]

    def forget(self, number: int) -> None: ...
    def wait(self, done: Callable[[], bool], seconds: float) -> None: ...


class Position:
    """All that the host knows of a state there, and what a `Shortcut` reads and notes of one."""

    __slots__ = ("complete", "ends", "jumps", "mask", "mask_id")

    def __init__(self, mask: Mask | None, complete: bool) -> None:
        self.mask = mask
        self.complete = complete
        self.jumps = self.ends = None
        self.mask_id = -1


AWAITED = Position(None, False)


class Delegated:
    """A `Recognizer`. A token is judged here, by the last mask, and the next mask comes later."""

    def __init__(self, deputy: _Deputy, constraint: Constraint, on_compiled: OnCompiled) -> None:
        self.number = next(_numbers)
        self.constraint = constraint
        self.on_compiled: OnCompiled | None = on_compiled
        self.home: Recognizer | None = None
        self.state = AWAITED
        self._deputy = deputy
        self._width = deputy.compiler.pool.vocabulary.logits_width
        self._admitted: Admitted | None = None
        self._token_ids: list[int] = []
        self._foreseen: int | None = None
        self._arrived: list[Position] = []  # Whichever thread pops it makes it the state.
        self._lost = False

    def compiled(self, outcome: Admitted | ConstraintError) -> None:
        if isinstance(outcome, Admitted):
            self._admitted = outcome
        else:
            self._deputy.forget(self.number)
            self._tell(outcome)

    def arrive(self, position: Position) -> None:
        self._arrived.append(position)
        if self._foreseen is None:
            self._move_on()
        if self.on_compiled:
            self._tell(self._admitted)

    def _move_on(self) -> None:
        try:  # noqa: SIM105
            self.state = self._arrived.pop()
        except IndexError:
            pass

    def release(self) -> None:
        self._lost, self.on_compiled = True, None
        self._deputy.forget(self.number)

    def lose(self) -> None:
        self._lost = True
        self._deputy.forget(self.number)
        self._tell(None)

    def _tell(self, outcome: Admitted | ConstraintError | None) -> None:
        tell, self.on_compiled = self.on_compiled, None
        if tell:
            tell(outcome)

    def _come_home(self) -> Recognizer:
        if self.home is None:
            compiler = self._deputy.compiler
            with off_the_clock(), Deadline(compiler.limits.compile_seconds) as deadline:
                home = compiler.compile(self.constraint, deadline).compiled.start()
                if not all(map(home.advance, self._token_ids)):
                    raise RuntimeError("a token of its mask was rejected")
            self.home, self.state = home, AWAITED
            self.release()
        return self.home

    def ready_mask(self) -> Mask | None:
        return self.home.ready_mask() if self.home else self.state.mask

    def mask(self) -> Mask:
        deputy = self._deputy
        if self.home is None and self.state is AWAITED:
            if deadline := in_force():
                deadline.step_aside()
            while self.state is AWAITED and not self._lost:
                tick()
                deputy.wait(lambda: self.state is not AWAITED or self._lost, _POLL_SECONDS)
        return (not self.home and self.state.mask) or self._come_home().mask()

    def foresee(self, token_id: int) -> None:
        """Let the deputy begin on the next token. If another comes, the output comes home."""
        if self._foreseen is None and self.state is not AWAITED:
            self._foreseen = token_id
            self._deputy.moves.append((self.number, token_id))

    def advance(self, token_id: int) -> bool:
        mask = self.state.mask or self.mask()
        if self.home:
            return self.home.advance(token_id)
        if not (0 <= token_id < self._width and token_id in mask):
            return False
        self.state = AWAITED
        self._token_ids.append(token_id)
        if self._foreseen is None:
            self._deputy.moves.append((self.number, token_id))
        elif self._foreseen == token_id:
            self._foreseen = None
            if self._arrived:
                self._move_on()
        else:
            self.lose()
        return True

    def is_complete(self) -> bool:
        if self.state is AWAITED and self.home is None:
            self.mask()
        return self.home.is_complete() if self.home else self.state.complete

    def advance_bytes(self, data: bytes) -> bool:
        return self._come_home().advance_bytes(data)

    def rollback(self, num_steps: int) -> None:
        self._come_home().rollback(num_steps)

    def forced_bytes(self) -> bytes:
        return self._come_home().forced_bytes()
