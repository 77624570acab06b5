"""Token ids as the bytes that they add to an output."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from structgen.lazy import lazy
from structgen.vocabulary import Vocabulary


class Pieces:
    """A special token has its name, and an end-of-sequence token nothing."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @lazy
    def _table(self) -> NDArray[Any]:
        vocabulary = self._vocabulary
        table = np.array([token or b"" for token in vocabulary.tokens], dtype=object)
        for name, token_id in vocabulary.special_tokens.items():
            table[token_id] = b"" if token_id in vocabulary.eos_token_ids else name.encode()
        return table

    def of(self, token_ids: ArrayLike) -> Any:
        """Lists of the same shape."""
        return self._table[np.asarray(token_ids, dtype=np.intp)].tolist()
