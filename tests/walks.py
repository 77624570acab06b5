"""Random walks under a matcher's mask: what a model that knows nothing could write."""

import random
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Words, num_words, words_of


@dataclass
class Walk:
    outcome: Literal["stop", "length", "dead end", "rejected"]
    """`rejected` means that the matcher refused the last token, which its mask allowed."""

    token_ids: list[int]
    """With the end token, after `stop`."""

    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode(errors="strict" if self.outcome == "stop" else "replace")


def walk(
    matcher, vocabulary: Vocabulary, rng: random.Random, max_tokens: int = 400, closing: float = 0.3
) -> Walk:
    """Draw tokens until an end token. The matcher needs only `fill_bitmask` and `accept_token`."""
    bitmask = np.zeros((1, num_words(vocabulary.logits_width)), dtype=np.int32)
    token_ids: list[int] = []
    outcome = None
    while outcome is None and len(token_ids) < max_tokens:
        matcher.fill_bitmask(bitmask, 0)
        token_id = draw_token(bitmask[0], vocabulary, rng, closing)
        if token_id is None:
            outcome = "dead end"
            break
        token_ids.append(token_id)
        if not matcher.accept_token(token_id):
            outcome = "rejected"
        elif token_id in vocabulary.eos_token_ids:
            outcome = "stop"
    return Walk(outcome or "length", token_ids, vocabulary.decode(token_ids))


def draw_token(
    words: Words, vocabulary: Vocabulary, rng: random.Random, closing: float = 0.3
) -> int | None:
    """One allowed token, or None if there is none.

    A uniform draw would hardly ever leave a string. So with the chance `closing`, it is a token
    that only closes something, and often one that crosses punctuation or is a single byte.
    """
    closers, crossers, single_bytes = _families(vocabulary)
    for family, chance in ((closers, closing), (crossers, 0.2), (single_bytes, 0.4)):
        if rng.random() < chance and (token_id := _uniform(words & family, rng)) is not None:
            return token_id
    return _uniform(words, rng)


def _uniform(words: Words, rng: random.Random) -> int | None:
    used = words.nonzero()[0]
    if not len(used):
        return None
    totals = np.bitwise_count(words[used].view(np.uint32)).cumsum(dtype=np.int64)
    index = int(used[totals.searchsorted(rng.randrange(totals[-1]), side="right")])
    word = words.item(index)
    return 32 * index + rng.choice([bit for bit in range(32) if word >> bit & 1])


@lru_cache(maxsize=8)
def _families(vocabulary: Vocabulary) -> tuple[Words, Words, Words]:
    tokens = [(token_id, token) for token_id, token in enumerate(vocabulary.tokens) if token]
    closers = [token_id for token_id, token in tokens if not token.strip(b'"]}')]
    crossers = [
        token_id for token_id, token in tokens if token.translate(None, b'"[]{},:') != token
    ]
    single_bytes = [token_id for token_id, token in tokens if len(token) == 1]
    width = vocabulary.logits_width
    return (
        words_of([*closers, *vocabulary.eos_token_ids], width),
        words_of(crossers, width),
        words_of(single_bytes, width),
    )
