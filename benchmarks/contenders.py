"""structgen and the bare backends behind one small interface, on the Llama 3 vocabulary.

Each bare backend is used as its own documentation shows, set to allow what the schema allows.
A constraint is a dict with one of `GuidedDecodingParams`' kinds, and a schema is JSON text.
"""

import base64
import json
import os
import re
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from benchmarks import llama3
from structgen.vocabulary.mask import num_words, words_of

BARE = ("llguidance", "xgrammar", "outlines-core", "lm-format-enforcer")
DEFAULT = ("structgen", "llguidance", "xgrammar")

# Takes the token budget, and returns something with `fill_bitmask` and `accept_token`.
Start = Callable[..., Any]


class RefusedError(Exception):
    pass


@cache
def encoding():
    import tiktoken

    lines = (line.split() for line in llama3.ranks_path().read_bytes().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    special = dict(llama3.vocabulary().special_tokens)
    return tiktoken.Encoding(
        "llama3", pat_str=llama3.SPLIT, mergeable_ranks=ranks, special_tokens=special
    )


def token_ids_of(text: str) -> list[int]:
    """The text's tokens, and then the end token."""
    return [*encoding().encode_ordinary(text), llama3.vocabulary().eos_token_ids[0]]


def new_bitmask() -> np.ndarray:
    return np.zeros((1, num_words(llama3.vocabulary().logits_width)), dtype=np.int32)


def count_generable(matcher, token_ids: list[int]) -> int:
    """How many of the tokens, from the first on, are in the mask and accepted."""
    bitmask = new_bitmask()
    for count, token_id in enumerate(token_ids):
        matcher.fill_bitmask(bitmask, 0)
        allowed = bitmask.item(0, token_id >> 5) >> (token_id & 31) & 1
        if not (allowed and matcher.accept_token(token_id)):
            return count
    return len(token_ids)


class Contender:
    def compile(self, constraint: dict[str, Any], **options: Any) -> Start:
        """Raises `RefusedError`. The options are structgen's, and the others ignore them."""
        try:
            return self._compile(**constraint)
        except (ValueError, TypeError, RuntimeError, NotImplementedError) as error:
            raise RefusedError(str(error)) from None

    def _compile(self, **constraint: Any) -> Start:
        raise NotImplementedError

    def warm_up(self) -> None:
        """Pay for whatever is built once for a vocabulary."""
        start = self.compile({"json": '{"type": "array", "items": {"type": "string"}}'})
        count_generable(start(), token_ids_of('["a b"]'))


class Structgen(Contender):
    def __init__(self, backend: str) -> None:
        from structgen import ConstraintWarning

        warnings.simplefilter("ignore", ConstraintWarning)  # real schemas earn hundreds
        self._backend = backend

    def warm_up(self) -> None:
        """With what the plugin walks when vLLM starts."""
        from structgen.grammar.compiler import _compiler_for
        from structgen.grammar.warm_up import warm_up

        super().warm_up()
        warm_up(_compiler_for(llama3.vocabulary()))

    def compile(self, constraint, **options):
        from structgen import ConstraintError, GuidedDecodingParams, compile_grammar

        def start(max_tokens=None):
            try:
                return grammar.matcher(max_tokens)
            except ConstraintError as error:
                raise RefusedError(str(error)) from None

        try:
            params = GuidedDecodingParams(**constraint, **options, backend=self._backend)
            grammar = compile_grammar(params, llama3.vocabulary())
        except ConstraintError as error:
            raise RefusedError(str(error)) from None
        return start


def _regex_of(regex: str | None, choice: list[str] | None) -> str:
    if choice is not None:
        return "|".join(re.sub(r"[$()*+.?[\\\]^{|}]", r"\\\g<0>", text) for text in choice)
    if regex is None:
        raise RefusedError("this kind of constraint is not supported")
    return regex


class LLGuidance(Contender):
    def __init__(self) -> None:
        from llguidance.tiktoken import lltokenizer_from_encoding

        end = llama3.vocabulary().eos_token_ids[0]
        self._tokenizer = lltokenizer_from_encoding(encoding(), eos_token=end)

    def _compile(self, json=None, regex=None, choice=None, grammar=None):
        from llguidance import LLMatcher, grammar_from

        if json is not None:
            source = LLMatcher.grammar_from_json_schema(json)
        elif grammar is not None:
            source = grammar_from("grammar", grammar)
        else:
            source = LLMatcher.grammar_from_regex(_regex_of(regex, choice))
        first = LLMatcher(self._tokenizer, source, log_level=0)
        if first.is_error():
            raise RefusedError(first.get_error())
        # Copies share the automaton that they build on the way.
        return lambda max_tokens=None: _LLGuidanceMatcher(first.deep_copy())


class _LLGuidanceMatcher:
    def __init__(self, inner) -> None:
        self._inner = inner
        self._bitmask = None
        self.accept_token = inner.consume_token

    def fill_bitmask(self, bitmask, row) -> None:
        if bitmask is not self._bitmask:
            self._bitmask = bitmask
            self._address, self._size = bitmask.ctypes.data, bitmask.strides[0]
        self._inner.unsafe_compute_mask_ptr(self._address + row * self._size, self._size)


class XGrammar(Contender):
    def __init__(self) -> None:
        import xgrammar

        vocabulary = llama3.vocabulary()
        tokens = [token or b"" for token in vocabulary.tokens]
        info = xgrammar.TokenizerInfo(tokens, stop_token_ids=list(vocabulary.eos_token_ids))
        threads = min(8, len(os.sched_getaffinity(0)))  # these, and the cache, are vLLM's settings
        self._compiler = xgrammar.GrammarCompiler(
            info, max_threads=threads, cache_limit_bytes=512 << 20
        )

    def _compile(self, json=None, regex=None, choice=None, grammar=None, structural_tag=None):
        import xgrammar

        if structural_tag is not None:
            compiled = self._compiler.compile_structural_tag(structural_tag)
        elif json is not None:
            compiled = self._compiler.compile_json_schema(json, strict_mode=False)
        elif grammar is None:
            compiled = self._compiler.compile_regex(_regex_of(regex, choice))
        elif "::=" in grammar:
            compiled = self._compiler.compile_grammar(grammar)
        else:
            compiled = self._compiler.compile_grammar(xgrammar.Grammar.from_lark(grammar))
        return lambda max_tokens=None: _XGrammarMatcher(xgrammar.GrammarMatcher(compiled))


class _XGrammarMatcher:
    def __init__(self, inner) -> None:
        self._inner = inner
        self._bitmask = None
        self.accept_token = inner.accept_token

    def fill_bitmask(self, bitmask, row) -> None:
        if bitmask is not self._bitmask:
            import torch

            self._bitmask, self._tensor = bitmask, torch.from_numpy(bitmask)
        self._inner.fill_next_token_bitmask(self._tensor, row)


class OutlinesCore(Contender):
    def __init__(self) -> None:
        import outlines_core

        vocabulary = llama3.vocabulary()
        ids = {token: [token_id] for token_id, token in enumerate(vocabulary.tokens) if token}
        self._vocabulary = outlines_core.Vocabulary(vocabulary.eos_token_ids[0], ids)

    def _compile(self, json=None, regex=None, choice=None, grammar=None):
        from outlines_core import Guide, Index
        from outlines_core.json_schema import build_regex_from_schema

        pattern = _regex_of(regex, choice) if json is None else build_regex_from_schema(json)
        index = Index(pattern, self._vocabulary)
        return lambda max_tokens=None: _OutlinesMatcher(Guide(index))


class _OutlinesMatcher:
    def __init__(self, guide) -> None:
        self._guide = guide

    def fill_bitmask(self, bitmask, row) -> None:
        self._guide.write_mask_into(bitmask[row].ctypes.data, bitmask.shape[1], 4)

    def accept_token(self, token_id) -> bool:
        if token_id in llama3.vocabulary().eos_token_ids:
            return self._guide.is_finished()
        try:
            self._guide.advance(token_id, return_tokens=False)
        except ValueError:
            return False
        return True


class FormatEnforcer(Contender):
    def __init__(self) -> None:
        from lmformatenforcer import TokenEnforcerTokenizerData

        vocabulary = llama3.vocabulary()
        tokens = [
            (token_id, token.decode(errors="replace"), token.startswith(b" "))
            for token_id, token in enumerate(vocabulary.tokens)
            if token
        ]
        self._data = TokenEnforcerTokenizerData(
            tokens,
            lambda token_ids: vocabulary.decode(token_ids).decode(errors="replace").rstrip("�"),
            vocabulary.eos_token_ids[0],
            use_bitmask=False,
            vocab_size=vocabulary.logits_width,
        )

    def _compile(self, **constraint):
        from lmformatenforcer import JsonSchemaParser, RegexParser, TokenEnforcer

        def parser():
            if "json" in constraint:
                return JsonSchemaParser(json.loads(constraint["json"]))
            return RegexParser(_regex_of(constraint.get("regex"), constraint.get("choice")))

        parser()
        return lambda max_tokens=None: _FormatEnforcerMatcher(TokenEnforcer(self._data, parser()))


class _FormatEnforcerMatcher:
    def __init__(self, enforcer) -> None:
        self._enforcer = enforcer
        self._token_ids: list[int] = []

    def fill_bitmask(self, bitmask, row) -> None:
        allowed = self._enforcer.get_allowed_tokens(self._token_ids).allowed_tokens
        bitmask[row] = words_of(allowed, llama3.vocabulary().logits_width)

    def accept_token(self, token_id) -> bool:
        self._token_ids.append(token_id)
        return True


@cache
def load(name: str) -> Contender:
    """A bare backend, `structgen`, or `structgen:BACKEND`."""
    encoding()
    family, _, backend = name.partition(":")
    if family == "structgen":
        return Structgen(backend or "auto")
    classes = dict(zip(BARE, (LLGuidance, XGrammar, OutlinesCore, FormatEnforcer), strict=True))
    return classes[name]()
