"""How one request is sampled, and when it ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from structgen.params import GuidedDecodingParams


@dataclass(kw_only=True)
class SamplingParams:
    """docs/engine.md explains each field. A bad value raises `ValueError`."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    seed: int | None = None
    max_tokens: int | None = 256
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    guided_decoding: GuidedDecodingParams | None = None
    confidence: bool = False
    retries: int = 0
    jump_forward: bool = True
    reasoning_end: str | None = None
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        self.n = _integer("n", self.n, least=1)
        self.top_k = _integer("top_k", self.top_k, least=-1)
        self.min_tokens = _integer("min_tokens", self.min_tokens, least=0)
        self.retries = _integer("retries", self.retries, least=0)
        if self.confidence not in (True, False):
            raise ValueError(f"confidence must be True or False, not {self.confidence!r}")
        if self.seed is not None:
            self.seed = _integer("seed", self.seed)
        if self.logprobs is not None:
            self.logprobs = _integer("logprobs", self.logprobs, least=0)
        if self.max_tokens is not None:
            self.max_tokens = _integer("max_tokens", self.max_tokens, least=1)
            if self.min_tokens > self.max_tokens:
                raise ValueError(
                    f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})"
                )

        self.temperature = _number("temperature", self.temperature)
        if self.temperature < 0:
            raise ValueError(f"temperature must not be negative, and is {self.temperature}")
        self.top_p = _number("top_p", self.top_p)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")

        self.min_p = _between("min_p", self.min_p, 0, 1)
        self.presence_penalty = _between("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _between("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _number("repetition_penalty", self.repetition_penalty)
        if self.repetition_penalty <= 0:
            raise ValueError(f"repetition_penalty must be above 0, not {self.repetition_penalty}")
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        words = _items("bad_words", self.bad_words)
        self.bad_words = [_text("each of bad_words", word) for word in words]

        stop = [self.stop] if isinstance(self.stop, str) else _items("stop", self.stop)
        self.stop = [_text("each stop string", text) for text in stop]
        self.stop_token_ids = [
            _integer("each of stop_token_ids", token_id, least=0)
            for token_id in _items("stop_token_ids", self.stop_token_ids)
        ]

        if not isinstance(self.guided_decoding, GuidedDecodingParams | None):
            raise ValueError(
                "guided_decoding must be a GuidedDecodingParams, such as "
                f"GuidedDecodingParams(json=schema), not {type(self.guided_decoding).__name__}"
            )
        if self.reasoning_end is not None:
            _text("reasoning_end", self.reasoning_end)
        if self.thinking_token_budget is not None:
            budget = _integer("thinking_token_budget", self.thinking_token_budget, least=0)
            self.thinking_token_budget = budget
            if self.reasoning_end is None:
                raise ValueError('thinking_token_budget needs reasoning_end, such as "</think>"')


def _integer(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def _between(name: str, value: object, least: float, most: float) -> float:
    if not least <= (number := _number(name, value)) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return number


def _biases(value: object) -> dict[int, float]:
    """Ids may be text, as JSON has them. A bias is cut to 100 either way, as vLLM's is."""
    if not isinstance(value, Mapping):
        raise ValueError(f"logit_bias must be a dict from token ids to numbers, not {value!r}")
    biases = {}
    for key, bias in value.items():
        token_id = int(key) if isinstance(key, str) and key.isdecimal() else key
        if bias not in (math.inf, -math.inf):
            bias = _number("each value of logit_bias", bias)
        biases[_integer("each key of logit_bias", token_id, least=0)] = max(-100, min(100, bias))
    return biases


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value or value.encode(errors="ignore").decode() != value:
        raise ValueError(f"{name} must be valid Unicode text that is not empty, not {value!r}")
    return value


def _items(name: str, value: object) -> list[object]:
    if value is None:
        return []
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise ValueError(f"{name} must be a list, not {value!r}")
    return list(value)
