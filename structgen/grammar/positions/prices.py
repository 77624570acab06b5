"""The fewest tokens that spell a way to the end."""

from math import inf
from typing import NamedTuple

from structgen.cursor.state import Completion
from structgen.limits import tick
from structgen.vocabulary.index import TokenIndex


class _Prices(NamedTuple):
    """By offset into a way's chunk, and on as far as one token reaches into its rest."""

    head: bytes
    costs: list[float]
    token_ids: list[int]


_ENDED = _Prices(b"", [0], [])


class Pricer:
    """`banned` are tokens that this request may not use as text."""

    def __init__(self, index: TokenIndex, banned: frozenset[int]) -> None:
        self._index = index
        self.banned = banned

    def cost(self, completion: Completion | None, within: float, *, exact: bool = False) -> float:
        """Unless `exact`, only as close as is needed to compare it with `within`."""
        if completion is None or completion.length > within * self._index.horizon:
            return inf
        if completion.length <= within and not (exact or self.banned) and self._index.has_all_bytes:
            return completion.length
        return self._prices(completion).costs[0]

    def tokens(self, completion: Completion) -> list[int]:
        """Empty if the vocabulary cannot spell it."""
        token_ids, offset = [], 0
        if self._prices(completion).costs[0] < inf:
            while completion.rest:
                if offset < len(completion.chunk):
                    token_ids.append(self._prices(completion).token_ids[offset])
                    offset += len(self._index.texts[token_ids[-1]] or b"")
                else:
                    offset, completion = offset - len(completion.chunk), completion.rest
        return token_ids

    def _prices(self, completion: Completion) -> _Prices:
        unpriced = []
        while completion.rest and not (completion.prices and self.banned in completion.prices):
            unpriced.append(completion)
            completion = completion.rest
        prices: _Prices = completion.prices[self.banned] if completion.rest else _ENDED
        for completion in reversed(unpriced):
            prices = self._extend(completion.chunk, prices)
            completion.prices = {**(completion.prices or {}), self.banned: prices}
        return prices

    def _extend(self, chunk: bytes, rest: _Prices) -> _Prices:
        horizon, root, banned = self._index.horizon, self._index.trie, self.banned
        text = chunk + rest.head
        costs = [inf] * len(chunk) + rest.costs
        token_ids = [-1] * len(chunk)
        for start in reversed(range(len(chunk))):
            tick()
            node = root
            for end in range(start, len(text)):
                if text[end] not in node.children:
                    break
                node = node.children[text[end]]
                if costs[end + 1] < costs[start]:
                    for token_id in node.values:
                        if token_id not in banned:
                            costs[start], token_ids[start] = costs[end + 1] + 1, token_id
        return _Prices(text[:horizon], costs[: horizon + 1], token_ids)
