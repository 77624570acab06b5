"""Which constraints go to a deputy, and when the deputies start.

A constraint that never comes again shares no position with any other, so nearly each of its masks
is work, and under one GIL that work would bound the host's steps.
"""

import logging
import os
import select
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.compile_queue import CompileQueue
from structgen.grammar.compiler import Grammar
from structgen.grammar.deputies.deputy import Deputy
from structgen.grammar.deputies.messages import Admitted
from structgen.grammar.deputies.output import Delegated
from structgen.grammar.recognizer import Recognizer

logger = logging.getLogger("structgen")

VARIABLE = "STRUCTGEN_DEPUTIES"
_MOST_DEPUTIES = 6
# They start once so many new constraints come within so many seconds, and not more often.
_BURST, _BURST_SECONDS, _RESTART_SECONDS = 64, 4, 60
_DELEGATED_SIGHTINGS = 2  # after which a constraint is worth having at home
_MAX_REMEMBERED = 1 << 15
# For a deputy that is held up as a whole. Each mask's own bound is kept in there.
_PATIENCE_SECONDS = 0.03
# Most answers come sooner than this, and sooner than a loop that slept would be up to speed again.
_AWAKE_SECONDS = 0.002


class Deputies:
    """`submit` is for the thread that admits requests, and the rest for the step loop."""

    def __init__(self, queue: CompileQueue, spare_cores: int) -> None:
        self._queue = queue
        self._sightings: OrderedDict[int, int] = OrderedDict()
        self._arrivals: deque[float] = deque(maxlen=_BURST)
        self._may_start_at = 0.0
        self._awaited: dict[Deputy, int] = {}
        self.running: list[Deputy] = []
        wanted = os.environ.get(VARIABLE, "")
        if wanted and not wanted.isdecimal():
            raise ValueError(f"{VARIABLE} must be a whole number, 0 or more, not {wanted!r}")
        self._count = int(wanted) if wanted else min(spare_cores // 2, _MOST_DEPUTIES)
        if not queue.compiler.pool.vocabulary.eos_token_ids:
            self._count = 0  # A deputy would take each end of an output for a dead end.
        self._standing = bool(wanted)
        if self._standing:
            self._start()

    def submit(self, constraint: Constraint) -> Future[Grammar]:
        """As `CompileQueue.submit`, but the grammar may be quick for its first matcher only."""
        deputy = self._choose(constraint) if self._count > 0 else None
        if deputy is None:
            return self._queue.submit(constraint)
        future: Future[Grammar] = Future()
        output = Delegated(deputy, constraint, lambda outcome: self._done(future, output, outcome))
        future.add_done_callback(lambda _: output.release() if future.cancelled() else None)
        deputy.begin(output)
        return future

    def _choose(self, constraint: Constraint) -> Deputy | None:
        closes = constraint.close_on_limit or constraint.close_if_possible
        if closes or constraint.backend != "auto" or constraint.kind == "grammar":
            return None
        key = hash(constraint)
        seen = self._sightings[key] = self._sightings.pop(key, 0) + 1
        if len(self._sightings) > _MAX_REMEMBERED:
            self._sightings.popitem(last=False)
        if seen > _DELEGATED_SIGHTINGS or constraint in self._queue.compiler.cache:
            return None
        if seen == 1:
            self._arrivals.append(now := time.monotonic())
            burst = len(self._arrivals) == _BURST and now - self._arrivals[0] < _BURST_SECONDS
            if (burst or self._standing) and now > self._may_start_at and self._lacks_some():
                self._may_start_at = now + _RESTART_SECONDS
                threading.Thread(target=self._start, name="structgen-deputy", daemon=True).start()
        listening = (deputy for deputy in self.running if deputy.is_listening())
        return min(listening, key=lambda deputy: len(deputy.outputs), default=None)

    def _lacks_some(self) -> bool:
        return sum(not deputy.ended for deputy in self.running) < self._count

    def _start(self) -> None:
        self.running = [deputy for deputy in self.running if not deputy.ended]
        with suppress(OSError):  # With no room for a process, the host does the work itself.
            while len(self.running) < self._count:
                deputy = Deputy(self._queue.compiler, standing=self._standing)
                self.running = [*self.running, deputy]
                logger.info("A deputy (process %d) starts for new constraints.", deputy.process.pid)

    def _done(
        self, future: Future[Grammar], output: Delegated, outcome: Admitted | ConstraintError | None
    ) -> None:
        queue, constraint = self._queue, output.constraint
        if outcome is None:
            again = queue.submit(constraint)
            future.add_done_callback(lambda _: again.cancel())
            again.add_done_callback(partial(_pass_on, future))
            return
        with queue.lock:
            queue.num_done += 1
            queue.num_refused += not isinstance(outcome, Admitted)
        with suppress(InvalidStateError):
            if isinstance(outcome, Admitted):
                compiled = _Compiled(outcome, output, lambda: queue.compiler.compile(constraint))
                future.set_result(Grammar(constraint, compiled, queue.compiler))
            else:
                future.set_exception(outcome)

    def has_outputs(self) -> bool:
        return bool(self.running) and any(deputy.outputs for deputy in self.running)

    def flush(self) -> None:
        for deputy in self.running:
            if deputy.moves:
                deputy.flush()

    def gather(self) -> None:
        """Wait a little for the masks after the tokens that were sent since the last call."""
        self.flush()
        if not (due := {each.descriptor: each for each in self.running if each.unanswered}):
            return
        awaited = [each for each in due.values() if each.sent != self._awaited.get(each)]
        self._awaited = {each: each.sent for each in due.values()}
        poller, began, waited = select.poll(), time.monotonic(), 0.0
        for descriptor in due:
            poller.register(descriptor, select.POLLIN)
        while True:
            # In short turns, since another thread may collect an answer first.
            for descriptor, _ in poller.poll(waited > _AWAKE_SECONDS):
                due[descriptor].collect()
                if not due[descriptor].unanswered:
                    poller.unregister(descriptor)
            waited = time.monotonic() - began
            if waited > _PATIENCE_SECONDS or not any(each.unanswered for each in awaited):
                return

    def close(self) -> None:
        self._count = 0
        for deputy in self.running:
            deputy.dismiss()


def _pass_on(future: Future[Grammar], done: Future[Grammar]) -> None:
    with suppress(InvalidStateError):
        if done.cancelled():
            future.cancel()
        elif error := done.exception():
            future.set_exception(error)
        else:
            future.set_result(done.result())


class _Compiled:
    size_bytes = 0

    def __init__(
        self, admitted: Admitted, first: Delegated, at_home: Callable[[], Grammar]
    ) -> None:
        self.backend, self.warnings, self.special_tokens = admitted
        self._first = [first]
        self._at_home = at_home

    def start(self) -> Recognizer:
        return self._first.pop() if self._first else self._at_home().compiled.start()
