"""Constraints to grammars, for one vocabulary."""

import warnings
from collections.abc import Iterable, Mapping
from functools import lru_cache

from structgen.backend.pool import BackendPool
from structgen.constraint import Constraint
from structgen.errors import ConstraintError, ConstraintWarning
from structgen.grammar.cache import ConstraintCache
from structgen.grammar.jump import JumpForward
from structgen.grammar.lookups import Node
from structgen.grammar.matcher import Ends, Matcher
from structgen.grammar.positions.closing import Closing
from structgen.grammar.positions.compiled import CursorGrammar
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore
from structgen.grammar.recognizer import Compiled, Recognizer
from structgen.grammar.recursive import compiler as native
from structgen.grammar.routing import on_cursor
from structgen.limits import Deadline, Limits
from structgen.params import GuidedDecodingParams
from structgen.vocabulary import Vocabulary

NATIVE_KINDS = ("grammar", "structural_tag")


class Grammar:
    """A compiled constraint, shared by requests and threads.

    `backend` is the name of the backend that serves it, and `warnings` what is not enforced.
    `special_tokens` has the text of those that a tag or grammar names, and so an output may hold.
    `closes` tells whether its matchers steer to an end within their budget.
    """

    def __init__(self, constraint: Constraint, compiled: Compiled, compiler: "Compiler") -> None:
        self.constraint = constraint
        self.backend = compiled.backend
        self.warnings = tuple(compiled.warnings)
        self.size_bytes = compiled.size_bytes
        self.special_tokens: Mapping[int, bytes] = getattr(compiled, "special_tokens", {})
        self.compiled = compiled
        self._compiler = compiler
        self._known_closing: Closing | None = None
        self.closes = constraint.close_on_limit or constraint.close_if_possible
        if self.closes:
            try:
                self._closing()
            except ConstraintError:
                if not constraint.close_if_possible:
                    raise
                self.closes = False

    def matcher(
        self, max_tokens: int | None = None, *, stop_token_ids: Iterable[int] = ()
    ) -> Matcher:
        """A matcher at the start. `stop_token_ids` end the output as the vocabulary's own do.

        With `close_on_limit`, the output ends within `max_tokens`, its end-of-sequence token
        included, and too small a number raises `ConstraintError`.
        """
        ends = self._compiler.ends(frozenset(stop_token_ids))
        recognizer: Recognizer | None = None
        if self.closes and max_tokens is not None:
            try:
                with Deadline(self._compiler.limits.compile_seconds):
                    recognizer = self._closing().start(max_tokens, ends.text_ids)
            except ConstraintError:
                if not self.constraint.close_if_possible:
                    raise
        recognizer = recognizer or self.compiled.start()
        return Matcher(recognizer, ends, self._compiler.jump, self.special_tokens)

    def _first_node(self, stop_token_ids: frozenset[int]) -> Node | None:
        """Where outputs start, if one has been there. Under closing that depends on the budget."""
        if self.closes or not isinstance(self.compiled, CursorGrammar):
            return None
        return self.compiled.state_cache().nodes.get(self._compiler.ends(stop_token_ids))

    def _closing(self) -> Closing:
        if not isinstance(self.compiled, CursorGrammar):
            raise ConstraintError(
                f"close_on_limit does not cover what backend {self.backend!r} runs whole",
                hint="leave the backend at 'auto', and recursion out of the grammar",
            )
        self._known_closing = self._known_closing or Closing(self.compiled)
        return self._known_closing

    def min_tokens(self) -> int:
        """The least `max_tokens` that `close_on_limit` takes."""
        with Deadline(self._compiler.limits.compile_seconds):
            return len(self._closing().shortest_plan()) + 1

    def enough_tokens(self) -> int:
        """At least `min_tokens()`, and far quicker to find."""
        with Deadline(self._compiler.limits.compile_seconds):
            return self._closing().enough_tokens()

    def accepts(self, data: bytes) -> bool:
        """Whether this is a whole, valid output."""
        if not isinstance(data, bytes | bytearray):
            raise TypeError(f"accepts() takes bytes, not {type(data).__name__}")
        recognizer = self.compiled.start()
        return recognizer.advance_bytes(data) and recognizer.is_complete()


class Compiler:
    """Safe to use from several threads. `in_process` is as for `BackendPool`."""

    def __init__(self, vocabulary: Vocabulary, limits: Limits, in_process: bool = False) -> None:
        self.limits = limits
        self.pool = BackendPool(vocabulary, limits, in_process)
        self.store = MaskStore(self.pool)
        self.jump = JumpForward(self.store)
        self.cache = ConstraintCache[Grammar](limits)
        self._ends: dict[frozenset[int], Ends] = self.store.table()

    def ends(self, stop_token_ids: frozenset[int]) -> Ends:
        ends = self._ends.get(stop_token_ids)
        if ends is None:
            vocabulary = self.pool.vocabulary
            known = (int(i) for i in stop_token_ids if 0 <= i < vocabulary.logits_width)
            ends = Ends(self.store, frozenset((*vocabulary.eos_token_ids, *known)))
            self._ends[stop_token_ids] = ends
            self.store.charge(ends.alone.words.nbytes + ENTRY_BYTES * (2 + len(stop_token_ids)))
        return ends

    def compile(self, constraint: Constraint, deadline: Deadline | None = None) -> Grammar:
        time = deadline or Deadline(self.limits.compile_seconds)
        return self.cache.build(constraint, lambda: self._compile(constraint, time), time)

    def _compile(self, constraint: Constraint, deadline: Deadline) -> Grammar:
        if routed := on_cursor(constraint, self.limits, self.pool):
            return Grammar(constraint, CursorGrammar(*routed, self.store, deadline), self)
        return Grammar(constraint, native.compile_native(constraint, self.pool, deadline), self)


@lru_cache(maxsize=4)
def _compiler_for(vocabulary: Vocabulary) -> Compiler:
    return Compiler(vocabulary, Limits.from_environment())


def compile_grammar(params: GuidedDecodingParams | Constraint, vocabulary: Vocabulary) -> Grammar:
    """Compile, or take from the cache. Raises `ConstraintError` for what cannot be enforced."""
    if not isinstance(params, GuidedDecodingParams | Constraint):
        raise TypeError(f"params must be a GuidedDecodingParams, not {params!r:.60}")
    if not isinstance(vocabulary, Vocabulary):
        raise TypeError(
            f"vocabulary must be a Vocabulary, not a {type(vocabulary).__name__}; "
            "see Vocabulary.from_tokenizer"
        )
    constraint = params if isinstance(params, Constraint) else params.constraint()
    grammar = _compiler_for(vocabulary).compile(constraint)
    for warning in grammar.warnings:
        warnings.warn(warning, ConstraintWarning, stacklevel=2)
    return grammar
