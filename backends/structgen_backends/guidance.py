"""llguidance: compiles in microseconds, and builds its automaton as masks are asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from structgen.errors import ConstraintError
from structgen.grammar.backend import Backend
from structgen.grammar.mask import Words, num_words
from structgen.vocabulary import Vocabulary

# With forcing on, the mask holds only the canonical tokenisation of text that is forced.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_LIMITS = LLParserLimits(
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=20_000_000,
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
    kinds = frozenset({"regex"})
    self_limiting = True
    releases_gil = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        # 0xFF marks a special token for llguidance. No UTF-8 text holds that byte.
        tokens = [token if token and 0xFF not in token else b"" for token in vocabulary.tokens]
        for name, token_id in vocabulary.special_tokens.items():
            tokens[token_id] = b"\xff" + name.encode()
        self._tokens = tokens
        # It insists on an end token, so it gets one of its own, past the vocabulary.
        source = _Tokens([*tokens, b"\xff<|structgen:end|>"], eos_token_id=len(tokens))
        self._tokenizer = LLTokenizer(TokenizerWrapper(source))

    def compile(self, kind: str, text: str) -> "_Grammar":
        lark = f"start: /{text}/" if text else 'start: ""'
        start = LLMatcher(
            self._tokenizer,
            LLMatcher.grammar_from_lark(lark + _OPTIONS),
            log_level=0,
            limits=_LIMITS,
        )
        if start.is_error():
            raise ConstraintError(f"llguidance cannot compile it: {start.get_error()[:600]}")
        return _Grammar(start, self._tokens, 20_000 + 100 * len(text))


@dataclass
class _Grammar:
    start: LLMatcher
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

    def rollback(self, num_tokens: int) -> None:
        self._inner.rollback(num_tokens)
        self._check()

    def is_complete(self) -> bool:
        return self._inner.is_accepting()

    def fill_mask(self, words: Words) -> None:
        width = len(self._tokens)
        row = np.empty(num_words(width + 1), dtype=np.uint32)
        self._inner.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        self._check()
        row[width >> 5] &= (1 << (width & 31)) - 1
        words[:] = row[: len(words)].view(np.int32)

    def forced_bytes(self) -> bytes:
        return self._inner.compute_ff_bytes()

    def _check(self) -> None:
        if self._inner.is_error():
            raise RuntimeError(f"llguidance gave up: {self._inner.get_error()[:600]}")
