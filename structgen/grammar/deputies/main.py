"""A deputy's process: a step loop of its own, in which no output waits for another either."""

import gc
import os
import select
from collections import deque
from concurrent.futures import Future
from multiprocessing.connection import Connection

from structgen.errors import ConstraintError
from structgen.grammar.compiler import Grammar
from structgen.grammar.deputies.messages import HEARTBEAT_SECONDS, Admitted, Moves, Orders, Reply
from structgen.grammar.manager import GrammarManager
from structgen.grammar.matcher import Matcher
from structgen.limits import Limits
from structgen.vocabulary import Vocabulary

_MASKS_REMEMBERED = 1024


def serve(orders: Connection, steps: Connection) -> None:
    _Loop(*orders.recv()).run(orders, steps)


class _Loop:
    def __init__(self, vocabulary: Vocabulary, limits: Limits) -> None:
        self._bell = os.pipe()
        self._manager = GrammarManager(vocabulary, limits, self._ring)
        self._compiling: dict[int, Future[Grammar]] = {}
        self._compiled: deque[int] = deque()
        self._matchers: dict[int, Matcher] = {}
        self._owed: dict[int, Matcher] = {}  # those whose mask the host lacks
        self._sent: set[int] = set()
        self._manager.warm_up()
        # Nothing else lives in this process, so its collector can be told to look less often.
        gc.freeze()
        gc.set_threshold(5000, 4, 25)

    def _ring(self) -> None:
        os.write(self._bell[1], b".")

    def run(self, orders: Connection, steps: Connection) -> None:
        poller, answered = select.poll(), 0
        for descriptor in (steps, orders, self._bell[0]):
            poller.register(descriptor, select.POLLIN)
        steps.send(Reply())
        while True:
            ready = dict(poller.poll(1000 * HEARTBEAT_SECONDS))
            reply = Reply()
            if steps.fileno() in ready:
                self._move(steps.recv(), reply)
                answered += 1
            else:  # The host is not waiting for these.
                if orders.fileno() in ready:
                    self._obey(orders.recv())
                if self._bell[0] in ready:
                    os.read(self._bell[0], 4096)
                self._admit(reply)
            self._find_masks(reply)
            if not ready or steps.fileno() in ready or reply != Reply():
                reply.answered = answered
                steps.send(reply)

    def _move(self, moves: Moves, reply: Reply) -> None:
        for number, token_id in moves:
            if (matcher := self._matchers.get(number)) is None:
                continue
            if self._manager.accept(matcher, (token_id,)):
                self._owed[number] = matcher
            else:
                reply.failed.append(number)

    def _obey(self, orders: Orders) -> None:
        def note(number: int) -> None:
            self._compiled.append(number)
            self._ring()

        for number, constraint in orders:
            if constraint is not None:
                future = self._compiling[number] = self._manager.compile(constraint)
                future.add_done_callback(lambda _, number=number: note(number))  # type: ignore[misc]
            elif number in self._compiling:
                self._compiling.pop(number).cancel()
            elif number in self._matchers:
                self._owed.pop(number, None)
                self._manager.release(self._matchers.pop(number))

    def _admit(self, reply: Reply) -> None:
        while self._compiled:
            number = self._compiled.popleft()
            if (future := self._compiling.pop(number, None)) is None:
                continue
            try:
                grammar = future.result()
            except ConstraintError as error:
                reply.compiled[number] = error.with_traceback(None)
                continue
            special_tokens = dict(grammar.special_tokens)
            reply.compiled[number] = Admitted(grammar.backend, grammar.warnings, special_tokens)
            self._matchers[number] = self._owed[number] = grammar.matcher()

    def _find_masks(self, reply: Reply) -> None:
        if len(self._sent) > _MASKS_REMEMBERED:
            self._sent.clear()
            reply.forget_masks = True
        owed = list(self._owed.items())
        masks = self._manager.step_masks([matcher for _, matcher in owed])
        for (number, matcher), mask in zip(owed, masks, strict=True):
            if mask is None:
                continue
            del self._owed[number]
            if matcher.error is not None:
                reply.failed.append(number)
                continue
            if mask.id not in self._sent:
                self._sent.add(mask.id)
                reply.masks[mask.id] = mask.words.tobytes()
            reply.positions.append((number, mask.id, matcher.is_complete()))
