"""What a request with `confidence` keeps of each step: the likeliest tokens under the mask."""

from collections.abc import Mapping, Sequence

import numpy as np

from structgen.fields import Token
from structgen.fields.pieces import Pieces

NUM_OTHERS = 48
ENTRY = np.dtype([("token_id", np.int32), ("probability", np.float32)])

Weights = bytes
"""A step's array of `ENTRY`: the sampled token, then the likeliest others, at temperature 1."""


def tokens_of(
    token_ids: Sequence[int], weights: Mapping[int, Weights], pieces: Pieces
) -> list[Token]:
    """`weights` go by the index in the output. Tokens that were forced have none."""
    tokens = [Token(data) for data in pieces.of(token_ids)]
    if indices := [index for index in weights if index < len(tokens)]:
        entries = np.frombuffer(b"".join(weights[index] for index in indices), ENTRY)
        entries = entries.reshape(len(indices), -1)
        others = pieces.of(entries["token_id"][:, 1:])
        rows = zip(indices, others, entries["probability"].tolist(), strict=True)
        for index, other, (own, *shares) in rows:
            tokens[index] = Token(tokens[index].data, own, other, shares)
    return tokens
