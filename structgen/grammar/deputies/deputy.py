"""One deputy's process, as its host sees it."""

import logging
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

import numpy as np

from structgen.constraint import Constraint
from structgen.grammar.compiler import Compiler
from structgen.grammar.deputies.messages import HEARTBEAT_SECONDS, PACKET_BYTES, Message
from structgen.grammar.deputies.output import Delegated, Position
from structgen.subprocesses import Child, line_pair

logger = logging.getLogger("structgen")

_START_SECONDS, _SILENT_SECONDS, _IDLE_SECONDS = 120, 10, 600
_MOVES_IN_A_PACKET = 4096
_ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

# By a mask's place on one line: the position that is not complete, and the one that is.
_Table = dict[int, tuple[Position, Position]]


class Deputy:
    """`descriptor` is readable when there is an answer to `collect`, of the `unanswered` moves."""

    def __init__(self, compiler: Compiler, *, standing: bool) -> None:
        self.compiler = compiler
        self._standing = standing  # It stays, however long it is idle.
        self.outputs: dict[int, Delegated] = {}
        self.moves: deque[tuple[int, int]] = deque()
        self.sent = self.unanswered = 0
        self.ended = self._dismissed = False
        self._heard = -float("inf")
        self._changed = threading.Condition()
        self._orders: SimpleQueue[tuple[int, Constraint | None] | None] = SimpleQueue()
        self._order_line, orders = line_pair()
        self._step_line, steps = line_pair(packets=True)
        self._stepping = threading.Lock()  # for the step line, and all that comes from it
        self._answered: _Table = {}
        self._packet = bytearray(PACKET_BYTES)
        self.descriptor = self._step_line.fileno()
        os.set_blocking(self.descriptor, False)
        self.process = Child("structgen.grammar.deputies.main:serve", orders, steps, env=_ENV)
        threading.Thread(target=self._follow, name="structgen-deputy", daemon=True).start()

    def is_listening(self) -> bool:
        return not self.ended and time.monotonic() - self._heard < 2 * HEARTBEAT_SECONDS

    def begin(self, output: Delegated) -> None:
        with self._changed:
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
        """This never waits: what the line cannot hold stays for the next call."""
        with self._stepping:
            while count := min(len(self.moves), _MOVES_IN_A_PACKET):
                moves = [self.moves.popleft() for _ in range(count)]
                try:
                    os.write(self._step_line.fileno(), pickle.dumps(moves))
                except BlockingIOError:
                    self.moves.extend(moves)
                    return
                except OSError:  # It has ended, and its outputs come home.
                    continue
                self.sent += 1
                self.unanswered += 1

    def collect(self) -> None:
        """Take the answers that are there. This never waits either."""
        with self._stepping:
            try:
                while self.unanswered and os.readv(self._step_line.fileno(), [self._packet]):
                    self.unanswered -= self._take(pickle.loads(self._packet), self._answered)
                self.unanswered = 0  # At the line's end, none will come.
            except BlockingIOError:
                pass
            except OSError:
                self.unanswered = 0

    def wait(self, done: Callable[[], bool], seconds: float) -> None:
        """For a thread beside the step loop, which may not be there to work the step line."""
        self.flush()
        self.collect()
        with self._changed:
            self._changed.wait_for(done, seconds)

    def dismiss(self) -> None:
        self._dismissed = True
        self.process.kill()

    def _send_orders(self) -> None:
        with suppress(OSError):
            self._order_line.send((self.compiler.pool.vocabulary, self.compiler.limits))
            while True:
                orders = [self._orders.get()]
                orders += (self._orders.get() for _ in range(self._orders.qsize()))
                if None in orders:
                    return
                self._order_line.send(orders)

    def _follow(self) -> None:
        sender = threading.Thread(target=self._send_orders, name="structgen-deputy", daemon=True)
        try:
            sender.start()
            with suppress(EOFError, OSError):
                self._read_news()
        finally:
            self._end()
        sender.join()
        self._order_line.close()

    def _read_news(self) -> None:
        table: _Table = {}
        last_used = time.monotonic()
        silent_at = last_used + _START_SECONDS
        while True:
            if not self._order_line.poll(HEARTBEAT_SECONDS):
                if time.monotonic() > silent_at:
                    return
                self.collect()  # It may be stuck on a full line that no step is reading.
            elif self._take(self._order_line.recv(), table):
                self._heard = now = time.monotonic()
                silent_at = now + _SILENT_SECONDS
                if self.outputs or self._standing:
                    last_used = now
                elif now - last_used > _IDLE_SECONDS:
                    return

    def _take(self, message: Message, table: _Table) -> bool:
        """Whether it had a report."""
        store, (masks, report) = self.compiler.store, message
        for place, content in masks:
            if isinstance(content, bytes):
                mask = store.mask_of(np.frombuffer(content, np.int32))
            else:
                base = table[content[0]][0].mask
                assert base
                mask = store.patched(base, content[1])
            table[place] = Position(mask, False), Position(mask, True)
        if report is None:
            return False
        (compiles, positions, failed), find = report, self.outputs.get
        for number, outcome in compiles.items():
            if output := find(number):
                output.compiled(outcome)
        for number, place, complete in positions:
            if output := find(number):
                output.arrive(table[place][complete])
        for output in filter(None, map(find, failed)):
            output.lose()
        with self._changed:
            self._changed.notify_all()
        return True

    def _end(self) -> None:
        self.process.stop()
        self._orders.put(None)
        with self._stepping:
            self.unanswered = 0
            self._step_line.close()
        with self._changed:
            self.ended = True
            outputs = list(self.outputs.values())
        if outputs and not self._dismissed:
            logger.warning(
                "A deputy (process %d) crashed or fell silent. The scheduler takes its %d outputs.",
                self.process.pid,
                len(outputs),
            )
        for output in outputs:
            output.lose()
        with self._changed:
            self._changed.notify_all()
