"""The exact bytes of each token id, at the width of the model's logits."""

import hashlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from structgen.vocabulary.tokenizers import read_tokens


class Vocabulary:
    """Immutable, picklable, and equal to any other with the same content.

    `tokens` has one entry a logit. It is None for an id that is never text: a special
    or end-of-sequence token, an empty one, or an id that has no token at all.
    End-of-sequence and special ids that have no logit are left out.
    """

    def __init__(
        self,
        tokens: Sequence[bytes | None],
        eos_token_ids: int | Iterable[int],
        special_tokens: Mapping[str, int] | None = None,
    ) -> None:
        width = len(tokens)
        self.logits_width = width
        self.eos_token_ids = tuple(sorted({i for i in _ids(eos_token_ids) if 0 <= i < width}))
        self.special_tokens: Mapping[str, int] = {
            name: i for name, i in sorted((special_tokens or {}).items()) if 0 <= i < width
        }
        if odd := set(map(type, tokens)) - {bytes, type(None)}:
            raise TypeError(f"each token must be bytes or None, not {odd.pop().__name__}")
        text = [token or None for token in tokens]
        for token_id in (*self.eos_token_ids, *self.special_tokens.values()):
            text[token_id] = None
        self.tokens: tuple[bytes | None, ...] = tuple(text)

    @classmethod
    def from_tokenizer(
        cls,
        tokenizer: Any,
        logits_width: int | None = None,
        eos_token_ids: int | Iterable[int] | None = None,
    ) -> Self:
        """Read a Hugging Face tokenizer, or vLLM's wrapper of one, without changing it.

        `logits_width` is that of the model's output, and by default the highest id plus one.
        `eos_token_ids`, such as the generation config's, are added to the tokenizer's own.
        """
        text, special = read_tokens(tokenizer)
        if logits_width is None:
            logits_width = 1 + max(max(text, default=0), max(special.values(), default=0))
        elif logits_width < 1:
            raise ValueError(f"logits_width must be positive, not {logits_width}")
        ends = [*_ids(getattr(tokenizer, "eos_token_id", None)), *_ids(eos_token_ids)]
        return cls([text.get(i) for i in range(logits_width)], ends, special)

    def decode(self, token_ids: Iterable[int]) -> bytes:
        """The text of the ids. Those that are never text add nothing."""
        tokens, width = self.tokens, self.logits_width
        return b"".join([tokens[i] or b"" for i in token_ids if 0 <= i < width])

    @cached_property
    def eos_names(self) -> Mapping[int, str]:
        """The name of each end-of-sequence id, or "" where it has none."""
        names = {token_id: name for name, token_id in self.special_tokens.items()}
        return {token_id: names.get(token_id, "") for token_id in self.eos_token_ids}

    @cached_property
    def digest(self) -> bytes:
        """A hash of the content that is the same in every process."""
        content = (self.tokens, self.eos_token_ids, self.special_tokens)
        return hashlib.sha256(ascii(content).encode()).digest()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Vocabulary) and self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Vocabulary(logits_width={self.logits_width}, eos_token_ids={self.eos_token_ids})"


def _ids(ids: int | Iterable[int] | None) -> list[int]:
    if ids is None:
        return []
    return [operator.index(i) for i in (ids if isinstance(ids, Iterable) else [ids])]
