"""XGrammar: an Earley parser over bytes, with a cache of token masks for each of its states."""

import re
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import xgrammar

from structgen.backend import (
    Backend,
    ConstraintError,
    Vocabulary,
    Words,
    num_words,
    regex_as_gbnf,
    try_out,
)

# A mask lacks the tokens that run past the end of the first rule, even where that rule was
# called from inside the grammar. So each grammar goes under a first rule that nothing calls.
_TOP = "structgen_top"
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")
# Masks are cached as they are first needed, so a grammar grows after it has been measured.
_GROWTH_IN_MASKS = 32
# Literals, classes and comments are matched only so that nothing inside them is touched.
_TOKENS = re.compile(r'<\[(\^?)([0-9,-]+)\]>|"(?:[^"\\]|\\.)*+"?|\[(?:[^\]\\]|\\.)*+\]?|#.*')


def _as_macro(match: re.Match[str]) -> str:
    if not match[2]:
        return match[0]
    spans = ([int(bound) for bound in span.split("-")] for span in match[2].split(","))
    ids = ", ".join(str(i) for span in spans for i in range(span[0], span[-1] + 1))
    return f"{'Exclude' if match[1] else ''}Token({ids})"


class XGrammarBackend(Backend):
    kinds = frozenset({"regex", "gbnf", "lark", "structural_tag"})

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        # A special token needs bytes for a grammar to name its id, and no UTF-8 text has these.
        tokens = [token or b"" for token in vocabulary.tokens]
        for token_id in (*vocabulary.special_tokens.values(), *vocabulary.eos_token_ids):
            tokens[token_id] = b"\xff%d\xff" % token_id
        self._tokens = tokens
        # Left without a stop token, it would guess one from the tokens' text.
        info = xgrammar.TokenizerInfo([*tokens, b"\xff\xff"], stop_token_ids=[len(tokens)])
        # vLLM 0.34 pins 0.2.8, which lacks this and finds every mask while compiling.
        option = "enable_dynamic_compilation"
        lazily = {option: True} if option in signature(xgrammar.GrammarCompiler).parameters else {}
        self._compiler = xgrammar.GrammarCompiler(
            info, max_threads=1, cache_enabled=False, **lazily
        )

    def compile(self, kind: str, text: str) -> "_Grammar":
        if kind == "regex":
            return self._build(kind, regex_as_gbnf(text))
        grammar = self._build(kind, _TOKENS.sub(_as_macro, text) if kind == "gbnf" else text)
        try_out(grammar, self.vocabulary)
        return grammar

    def dump(self, grammar: Any) -> bytes:
        return str(grammar.source).encode()

    def load(self, kind: str, text: str, data: bytes) -> "_Grammar":
        return self._build(kind, data.decode())

    def _build(self, kind: str, source: str) -> "_Grammar":
        try:
            if "\0" in source:
                raise ValueError("write a NUL character as an escape")
            if kind == "structural_tag":
                compiled = self._compiler.compile_structural_tag(source)
            elif kind == "lark":
                compiled = self._compiler.compile_lark(
                    "start: @main", named_grammars={"main": source}
                )
            else:
                compiled = self._compiler.compile_grammar(
                    f"{source}\n{_TOP} ::= root", root_rule_name=_TOP
                )
        except (RuntimeError, ValueError) as error:
            reason = _LOG_PREFIX.sub("", str(error)).strip()[:600]
            raise ConstraintError(f"xgrammar cannot compile it: {reason}") from None
        size = compiled.memory_size_bytes + len(source) + _GROWTH_IN_MASKS * len(self._tokens) // 8
        return _Grammar(compiled, source, self._tokens, size)


@dataclass
class _Grammar:
    compiled: Any
    source: str
    tokens: list[bytes]
    size_bytes: int

    def matcher(self) -> "_Matcher":
        return _Matcher(xgrammar.GrammarMatcher(self.compiled), self.tokens)


class _Matcher:
    def __init__(self, inner: Any, tokens: list[bytes]) -> None:
        self._inner = inner
        self._tokens = tokens

    def accept_token(self, token_id: int) -> bool:
        known = 0 <= token_id < len(self._tokens) and self._tokens[token_id]
        return bool(known and self._inner.accept_token(token_id))

    def rollback(self, num_tokens: int) -> None:
        self._inner.rollback(num_tokens)

    def is_complete(self) -> bool:
        return bool(self._inner.is_completed())

    def fill_mask(self, words: Words) -> None:
        width = len(self._tokens)
        row = np.zeros(num_words(width + 1), dtype=np.int32)
        self._inner.fill_next_token_bitmask(row)
        row.view(np.uint32)[width >> 5] &= (1 << (width & 31)) - 1
        words[:] = row[: len(words)]

    def forced_bytes(self) -> bytes:
        try:
            return str(self._inner.find_jump_forward_string()).encode()
        except UnicodeError:  # The forced bytes start or end inside a character.
            return b""
