"""Gives an arriving request its record and its grammar."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from functools import lru_cache
from typing import Any

from structgen.constraint import Constraint
from structgen.errors import ConstraintError, printable
from structgen.grammar import Grammar
from structgen.vllm import attachment
from structgen.vllm.log import logger
from structgen.vllm.scheduler.request_grammar import RequestGrammar, Shared

_WARNED = 1 << 16  # constraints whose warnings are remembered


class Admission:
    def __init__(self, shared: Shared, executor: Executor) -> None:
        self._shared = shared
        self._executor = executor
        self._logged = lru_cache(_WARNED)(_no_warnings)

    def start(self, request: Any) -> None:
        """Runs on the thread that admits every request, so nothing slow may happen here."""
        structured = request.structured_output_request
        constraint = attachment.attached(request.sampling_params)
        request._structgen = record = RequestGrammar(self._shared, constraint)
        # The least budget may take a while to find.
        slow_to_bind = constraint.close_on_limit or constraint.close_if_possible
        if not slow_to_bind and (known := self._shared.manager.cached(constraint)):
            structured.grammar = self._bind(record, request, lambda: known, None)
            return
        plain = self._shared.steps_plainly and not request.sampling_params.stop
        compiled = self._shared.manager.compile(constraint, plain=plain)
        began = None if compiled.done() else time.monotonic()
        if self._shared.in_unison or (began is None and not slow_to_bind):
            structured.grammar = self._bind(record, request, compiled.result, began)
            return
        ready: Future[RequestGrammar] = Future()

        def bind() -> None:
            bound = self._bind(record, request, compiled.result, began)
            if isinstance(bound, RequestGrammar):
                ready.set_result(bound)
            else:
                ready.set_exception(bound)

        def on_compiled(_: object) -> None:
            # The future's callback holds the request: without this, only the collector frees it.
            record.compiling = None
            if compiled.cancelled():
                return
            if slow_to_bind:
                self._executor.submit(bind)
            else:
                bind()

        structured.grammar = ready
        record.compiling = compiled
        compiled.add_done_callback(on_compiled)

    def _bind(
        self,
        record: RequestGrammar,
        request: Any,
        result: Callable[[], Grammar],
        began: float | None,
    ) -> RequestGrammar | ConstraintError:
        try:
            grammar = result()
            record.bind(grammar, request)
        except Exception as error:
            return record.refuse(error)
        finally:
            record.compile_seconds = began and time.monotonic() - began
        if grammar.warnings:
            self._warn(f"Request {request.request_id}", grammar)
        return record

    def _warn(self, source: str, grammar: Grammar) -> None:
        """Once for a constraint, whatever its options, and however often it is compiled."""
        logged = self._logged(hash(grammar.constraint.text))
        if new := [warning for warning in grammar.warnings if hash(warning) not in logged]:
            logged.update(map(hash, new))
            logger.warning("%s", printable(f"{source}: {'; '.join(new)}"))

    def warm_start(self, constraints: Iterable[tuple[str, Constraint]]) -> None:
        """Compile them, each with its first mask. One that is refused stops the start-up."""
        manager = self._shared.manager
        for source, constraint in constraints:
            try:
                grammar = manager.compiler.compile(constraint)
            except ConstraintError as error:
                raise ValueError(f"{source} is refused: {error}") from None
            manager.compiler.cache.get(constraint)  # ends its trial, or later ones would evict it
            manager.masks([grammar.matcher()])
            self._warn(source, grammar)


def _no_warnings(_: int) -> set[int]:
    return set()
