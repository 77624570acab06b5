"""llguidance: compiles in a millisecond, and builds its automaton as masks are asked for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from structgen.backend import Backend, ConstraintError, Vocabulary, Words, num_words, try_out

# With forcing on, the mask holds only the canonical tokenisation of text that is forced.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_LIMITS = LLParserLimits(
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=2_000_000,
    max_items_in_row=50_000,
    step_max_items=5_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


@dataclass
class _Tokens:
    """What `TokenizerWrapper` reads. Nothing is ever tokenised, since forcing is off."""

    tokens: Sequence[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []


class GuidanceBackend(Backend):
    kinds = frozenset({"regex", "lark"})
    self_limiting = True
    bounded = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        # 0xFF marks a special token for llguidance. No UTF-8 text holds that byte.
        tokens = [token if token and 0xFF not in token else b"" for token in vocabulary.tokens]
        for name, token_id in vocabulary.special_tokens.items():
            tokens[token_id] = b"\xff" + name.encode(errors="replace")
        self._tokens = tokens
        # It insists on an end token, so it gets one of its own, past the vocabulary.
        source = _Tokens([*tokens, b"\xff<|structgen:end|>"], eos_token_id=len(tokens))
        self._tokenizer = LLTokenizer(TokenizerWrapper(source))

    def compile(self, kind: str, text: str) -> "_Grammar":
        if kind == "regex":
            return self._build(f"start: /{text}/" if text else 'start: ""')
        return self._build(text)

    def dump(self, grammar: Any) -> bytes:
        # Most of the work is put off until the first mask, and here it can still be stopped.
        try:
            try_out(grammar, self.vocabulary)
        except RuntimeError as error:
            raise ConstraintError(str(error)) from None
        return str(grammar.source).encode()

    def load(self, kind: str, text: str, data: bytes) -> "_Grammar":
        return self._build(data.decode())

    def _build(self, source: str) -> "_Grammar":
        # llguidance's own JSON form of a grammar has no place for options at its end.
        options = "" if source.lstrip().startswith("{") else _OPTIONS
        start = LLMatcher(self._tokenizer, source + options, log_level=0, limits=_LIMITS)
        if start.is_error():
            raise ConstraintError(f"llguidance cannot compile it: {_reason(start)}")
        return _Grammar(start, source, self._tokens, 30_000 + 200 * len(source))


def _reason(matcher: LLMatcher) -> str:
    reason = re.split("<backtrace>|<non-verbose/>", matcher.get_error())[0]
    return reason.replace(_OPTIONS.strip(), "").strip()[:600]


@dataclass
class _Grammar:
    start: LLMatcher
    source: str
    tokens: Sequence[bytes]
    size_bytes: int

    def matcher(self) -> "_Matcher":
        return _Matcher(self.start.deep_copy(), self.tokens)


class _Matcher:
    def __init__(self, inner: LLMatcher, tokens: Sequence[bytes]) -> None:
        self._inner = inner
        self._tokens = tokens

    def accept_token(self, token_id: int) -> bool:
        if not (0 <= token_id < len(self._tokens) and self._tokens[token_id]):
            return False
        # Unlike consume_token, this does not leave the matcher failed for good.
        if self._inner.try_consume_tokens([token_id]):
            return True
        self._check()
        return False

    def accepts_all(self, token_ids: list[int]) -> bool:
        """Unlike a step and a rollback, this keeps the mask that llguidance has cached."""
        known = all(self._tokens[token_id] for token_id in token_ids)
        return known and self._inner.validate_tokens(token_ids) == len(token_ids)

    def rollback(self, num_tokens: int) -> None:
        self._inner.rollback(num_tokens)
        self._check()

    def is_complete(self) -> bool:
        return self._inner.is_accepting()

    def fill_mask(self, words: Words) -> None:
        width = len(self._tokens)
        row = np.empty(num_words(width + 1), dtype=np.uint32)
        self._inner.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        if self._inner.is_error() and "NoExtensionBias" in self._inner.get_error():
            return  # A dead end, which only a Lark grammar can have.
        self._check()
        row[width >> 5] &= (1 << (width & 31)) - 1
        words[:] = row[: len(words)].view(np.int32)

    def forced_bytes(self) -> bytes:
        return self._inner.compute_ff_bytes().partition(b"\xff")[0]

    def _check(self) -> None:
        if self._inner.is_error():
            raise RuntimeError(f"llguidance gave up: {_reason(self._inner)}")
