"""A deputy's process: a step loop of its own, in which no output waits for another either."""

import gc
import os
import pickle
import select
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection

from structgen.errors import ConstraintError
from structgen.grammar.compiler import Grammar
from structgen.grammar.deputies.messages import (
    HEARTBEAT_SECONDS,
    PACKET_BYTES,
    Admitted,
    Compiles,
    Moves,
    NewMask,
    Orders,
    Report,
)
from structgen.grammar.manager import GrammarManager
from structgen.grammar.matcher import Matcher
from structgen.limits import Limits
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask, Patched

_MASKS_REMEMBERED = 1024

_Found = list[tuple[int, Mask, bool]]


def serve(orders: Connection, steps: Connection) -> None:
    _Loop(*orders.recv()).run(orders, steps.fileno())


class _Reporter:
    """One line, and the masks that the host has from it."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._places: dict[int, int] = {}
        self._unsent: list[NewMask] = []
        self._unsent_bytes = 0

    def report(self, compiles: Compiles, found: _Found, failed: list[int]) -> None:
        if len(self._places) > _MASKS_REMEMBERED:
            self._places.clear()
        positions = [(number, self._place(mask), complete) for number, mask, complete in found]
        self._send((compiles, positions, failed))

    def _place(self, mask: Mask) -> int:
        if (place := self._places.get(mask.id)) is not None:
            return place
        if isinstance(mask, Patched):
            base = self._place(mask.base)
            self._unsent.append((len(self._places), (base, mask.token_ids)))
            self._unsent_bytes += 20 + 5 * len(mask.token_ids)
        else:
            self._unsent.append((len(self._places), mask.words.tobytes()))
            self._unsent_bytes += mask.words.nbytes
        if self._unsent_bytes > PACKET_BYTES // 8:
            self._send(None)
        return self._places.setdefault(mask.id, len(self._places))

    def _send(self, report: Report | None) -> None:
        self._write(pickle.dumps((self._unsent, report)))
        self._unsent, self._unsent_bytes = [], 0


class _Loop:
    def __init__(self, vocabulary: Vocabulary, limits: Limits) -> None:
        self._bell = os.pipe()
        self._manager = GrammarManager(vocabulary, limits, self._ring)
        self._compiling: dict[int, Future[Grammar]] = {}
        self._compiled: deque[int] = deque()
        self._matchers: dict[int, Matcher] = {}
        self._owed: dict[int, Matcher] = {}  # those whose mask the host lacks
        self._new: dict[int, Matcher] = {}  # the same, where it is their first
        self._manager.warm_up()
        # Nothing else lives in this process, so its collector can be told to look less often.
        gc.freeze()
        gc.set_threshold(5000, 4, 25)

    def _ring(self) -> None:
        os.write(self._bell[1], b".")

    def run(self, orders: Connection, steps: int) -> None:
        news = _Reporter(orders.send_bytes)
        answers = _Reporter(lambda packet: os.write(steps, packet))
        poller, packet, heartbeat = select.poll(), bytearray(PACKET_BYTES), 0.0
        for descriptor in (steps, orders, self._bell[0]):
            poller.register(descriptor, select.POLLIN)
        while True:
            if (now := time.monotonic()) >= heartbeat:
                news.report({}, [], [])
                heartbeat = now + HEARTBEAT_SECONDS
            ready = dict(poller.poll(1000 * (heartbeat - now)))
            if steps in ready:
                if not os.readv(steps, [packet]):
                    return
                rejected = self._move(pickle.loads(packet))
                found, failed = self._find_masks(self._owed)
                answers.report({}, found, rejected + failed)
                continue
            if orders.fileno() in ready:
                self._obey(orders.recv())
            if self._bell[0] in ready:
                os.read(self._bell[0], 4096)
            if any(report := (self._admit(), *self._find_masks(self._owed | self._new))):
                news.report(*report)

    def _move(self, moves: Moves) -> list[int]:
        """Returns the outputs that reject their token."""
        rejected = []
        for number, token_id in moves:
            if (matcher := self._matchers.get(number)) is None:
                continue
            if self._manager.accept(matcher, (token_id,)):
                self._owed[number] = matcher
            else:
                rejected.append(number)
        return rejected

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
                self._settle(number)
                self._manager.release(self._matchers.pop(number))

    def _admit(self) -> Compiles:
        compiles: Compiles = {}
        while self._compiled:
            number = self._compiled.popleft()
            if (future := self._compiling.pop(number, None)) is None:
                continue
            try:
                grammar = future.result()
            except ConstraintError as error:
                compiles[number] = error.with_traceback(None)
                continue
            special_tokens = dict(grammar.special_tokens)
            compiles[number] = Admitted(grammar.backend, grammar.warnings, special_tokens)
            self._matchers[number] = self._new[number] = grammar.matcher()
        return compiles

    def _settle(self, number: int) -> None:
        self._owed.pop(number, None)
        self._new.pop(number, None)

    def _find_masks(self, matchers: dict[int, Matcher]) -> tuple[_Found, list[int]]:
        """The positions that have their masks now, and the outputs that have failed."""
        owed, found, failed = list(matchers.items()), [], []
        masks = self._manager.step_masks([matcher for _, matcher in owed])
        for (number, matcher), mask in zip(owed, masks, strict=True):
            if mask is None:
                continue
            self._settle(number)
            if matcher.error is None:
                found.append((number, mask, matcher.is_complete()))
            else:
                failed.append(number)
        return found, failed
