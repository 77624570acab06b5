"""The fewest tokens that spell a completion, by dynamic programming over its bytes."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from structgen.cursor.state import ByToken, Completion
from structgen.limits import tick
from structgen.vocabulary.index import TokenIndex


class _Prices(NamedTuple):
    """For each offset into a chunk, the fewest tokens to the end and the first of them.

    `head` and `costs` cover the first bytes from the chunk's start, as far as one token can reach,
    which is all that pricing the chunk before it needs.
    """

    head: bytes
    costs: list[float]
    tokens: list[tuple[int, int]]  # the id and the length of the one to take


_ENDED = _Prices(b"", [0], [])


class Pricer:
    """Prices completions in tokens, without the `banned` ones, which are a request's stop ids.

    `markers` are the special tokens that may stand for their names.
    """

    def __init__(
        self, index: TokenIndex, banned: frozenset[int], markers: Mapping[int, bytes]
    ) -> None:
        self._index = index
        self.banned = banned
        self._markers = {i: name for i, name in markers.items() if i not in banned}
        self._horizon = max([index.horizon, *map(len, markers.values())])

    def cost(self, completion: Completion | None, within: float, *, exact: bool = False) -> float:
        """The completion's price, or inf if it has none or is far above `within`.

        Unless `exact`, its length in bytes is returned where that upper bound is `within` already.
        """
        if completion is None or completion.length > within * self._horizon:
            return inf
        if completion.length <= within and not (exact or self.banned) and self._index.has_all_bytes:
            return completion.length
        return self._prices(completion).costs[0]

    def tokens(self, completion: Completion) -> list[int]:
        """The cheapest tokens for the completion. Empty if the vocabulary cannot spell it."""
        token_ids, offset = [], 0
        if self._prices(completion).costs[0] < inf:
            while completion.rest:
                if offset < len(completion.chunk):
                    token_id, size = self._prices(completion).tokens[offset]
                    token_ids.append(token_id)
                    offset += size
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
        if isinstance(chunk, ByToken):
            others = (i for i, text in enumerate(self._index.texts) if text and i not in chunk.ids)
            usable = (i for i in (others if chunk.negated else chunk.ids) if i not in self.banned)
            token_id = next(usable, None)
            cost = inf if token_id is None else rest.costs[0] + 1
            return _Prices(b"", [cost], [(token_id or 0, len(chunk))])
        horizon, root, banned = self._horizon, self._index.trie, self.banned
        text = chunk + rest.head
        costs = [inf] * len(chunk) + rest.costs
        tokens = [(-1, 0)] * len(chunk)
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
                            costs[start] = costs[end + 1] + 1
                            tokens[start] = token_id, end + 1 - start
            for token_id, name in self._markers.items():
                if text.startswith(name, start) and costs[start + len(name)] < costs[start]:
                    costs[start], tokens[start] = (
                        costs[start + len(name)] + 1,
                        (token_id, len(name)),
                    )
        return _Prices(text[:horizon], costs[: horizon + 1], tokens)
