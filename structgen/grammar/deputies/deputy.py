"""One deputy as its host sees it, and an output that the deputy follows.

Whatever goes wrong there, or is asked that a deputy does not do, the output comes home: the host
compiles the constraint and replays the tokens. So a deputy changes no result.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

import numpy as np

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.compiler import Compiler
from structgen.grammar.deputies.messages import HEARTBEAT_SECONDS, Admitted, Reply
from structgen.grammar.recognizer import Recognizer
from structgen.limits import Deadline, in_force, off_the_clock, tick
from structgen.subprocesses import Child, line_pair
from structgen.vocabulary.mask import Mask

# Moves go out while the host is still taking the step's tokens, so that the two work at once.
_MOVES_AT_ONCE = 16
_START_SECONDS, _SILENT_SECONDS, _IDLE_SECONDS = 120, 10, 600
_POLL_SECONDS = 0.05
_ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

# Told once how the compile ended: with the first mask, refused, or with None if it was lost.
OnCompiled = Callable[[Admitted | ConstraintError | None], None]

_numbers = itertools.count()


class Deputy:
    """`changed` is notified after each reply, and when the process has ended."""

    def __init__(self, compiler: Compiler, changed: threading.Condition) -> None:
        self.compiler = compiler
        self.changed = changed
        self.outputs: dict[int, Delegated] = {}
        self.moves: deque[tuple[int, int]] = deque()
        self.sent = self.answered = 0
        self.ended = False
        self._heard = -float("inf")
        self._masks: dict[int, Mask] = {}
        self._orders: SimpleQueue[tuple[int, Constraint | None] | None] = SimpleQueue()
        self._sending = threading.Lock()
        (self._order_line, orders), (self._step_line, steps) = line_pair(), line_pair()
        self.process = Child("structgen.grammar.deputies.main:serve", orders, steps, env=_ENV)
        for work in (self._send_orders, self._read):
            threading.Thread(target=work, name="structgen-deputy", daemon=True).start()

    def is_listening(self) -> bool:
        return not self.ended and time.monotonic() - self._heard < 2 * HEARTBEAT_SECONDS

    def begin(self, output: "Delegated") -> None:
        with self.changed:
            if not (ended := self.ended):
                self.outputs[output.number] = output
        if ended:
            output.lose()
        else:
            self._orders.put((output.number, output.constraint))

    def forget(self, number: int) -> None:
        if self.outputs.pop(number, None):
            self._orders.put((number, None))

    def flush(self) -> None:
        """This never waits: an output has one move under way at most, which the line can hold."""
        with self._sending, suppress(OSError):
            if moves := [self.moves.popleft() for _ in range(len(self.moves))]:
                self.sent += 1
                self._step_line.send(moves)

    def _send_orders(self) -> None:
        with self._order_line as line, suppress(OSError):
            line.send((self.compiler.pool.vocabulary, self.compiler.limits))
            while True:
                orders = [self._orders.get()]
                orders += (self._orders.get() for _ in range(self._orders.qsize()))
                if None in orders:
                    return
                line.send(orders)

    def _read(self) -> None:
        patience, last_used = _START_SECONDS, time.monotonic()
        try:
            with suppress(EOFError, OSError):
                while self._step_line.poll(patience):
                    self._take(self._step_line.recv())
                    patience = _SILENT_SECONDS
                    if self.outputs:
                        last_used = self._heard
                    elif self._heard - last_used > _IDLE_SECONDS:
                        break
        finally:
            self._end()

    def _take(self, reply: Reply) -> None:
        masks, find, mask_of = self._masks, self.outputs.get, self.compiler.store.mask_of
        if reply.forget_masks:
            masks.clear()
        for mask_id, content in reply.masks.items():
            masks[mask_id] = mask_of(np.frombuffer(content, np.int32))
        for number, outcome in reply.compiled.items():
            if output := find(number):
                output.compiled(outcome)
        for number, mask_id, complete in reply.positions:
            if output := find(number):
                output.arrive(masks[mask_id], complete)
        for output in filter(None, map(find, reply.failed)):
            output.lose()
        with self.changed:
            self.answered, self._heard = reply.answered, time.monotonic()
            self.changed.notify_all()

    def _end(self) -> None:
        self.process.stop()
        self._orders.put(None)
        with self._sending:
            self._step_line.close()
        with self.changed:
            self.ended = True
            outputs = list(self.outputs.values())
        for output in outputs:
            output.lose()
        with self.changed:
            self.changed.notify_all()


class Delegated:
    """A `Recognizer`. A token is judged here, by the last mask, and the next mask comes later."""

    def __init__(self, deputy: Deputy, constraint: Constraint, on_compiled: OnCompiled) -> None:
        self.number = next(_numbers)
        self.constraint = constraint
        self.on_compiled: OnCompiled | None = on_compiled
        self.home: Recognizer | None = None
        self._deputy = deputy
        self._width = deputy.compiler.pool.vocabulary.logits_width
        self._admitted: Admitted | None = None
        self._token_ids: list[int] = []
        self._mask: Mask | None = None
        self._complete = self._lost = False

    def compiled(self, outcome: Admitted | ConstraintError) -> None:
        if isinstance(outcome, Admitted):
            self._admitted = outcome
        else:
            self._deputy.forget(self.number)
            self._tell(outcome)

    def arrive(self, mask: Mask, complete: bool) -> None:
        self._complete, self._mask = complete, mask
        if self.on_compiled:
            self._tell(self._admitted)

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
            self.home = home
            self.release()
        return self.home

    def ready_mask(self) -> Mask | None:
        return self.home.ready_mask() if self.home else self._mask

    def mask(self) -> Mask:
        if self.home is None and self._mask is None:
            self._deputy.flush()
            if deadline := in_force():
                deadline.step_aside()
            while self._mask is None and not self._lost:
                tick()
                with self._deputy.changed:
                    self._deputy.changed.wait_for(lambda: self._mask or self._lost, _POLL_SECONDS)
        return self._mask if self._mask and not self.home else self._come_home().mask()

    def advance(self, token_id: int) -> bool:
        mask = self._mask or self.mask()
        if self.home:
            return self.home.advance(token_id)
        if not (0 <= token_id < self._width and token_id in mask):
            return False
        self._mask = None
        self._token_ids.append(token_id)
        moves = self._deputy.moves
        moves.append((self.number, token_id))
        if len(moves) >= _MOVES_AT_ONCE:
            self._deputy.flush()
        return True

    def is_complete(self) -> bool:
        if self._mask is None and self.home is None:
            self.mask()
        return self.home.is_complete() if self.home else self._complete

    def advance_bytes(self, data: bytes) -> bool:
        return self._come_home().advance_bytes(data)

    def rollback(self, num_steps: int) -> None:
        self._come_home().rollback(num_steps)

    def forced_bytes(self) -> bytes:
        return self._come_home().forced_bytes()
