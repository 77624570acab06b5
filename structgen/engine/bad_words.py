"""The tokens that would finish a bad word, however its start was spelled.

vLLM bans one spelling of each word, and a constrained model soon finds another.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask, token_ids_of

_SEPARATOR = b"\xff"  # in no UTF-8 text
_FEW_TOKENS = 256


class BadWords:
    """A word counts unless, within the same token, a letter or digit stands next to it."""

    def __init__(self, words: Sequence[str], vocabulary: Vocabulary) -> None:
        self._texts = texts = [text or b"" for text in vocabulary.tokens]
        self._within: set[int] = set()
        self._finishing: dict[bytes, set[int]] = defaultdict(set)
        joined = _SEPARATOR.join(texts)
        ends = list(accumulate(len(text) + 1 for text in texts))
        order = sorted(range(len(texts)), key=texts.__getitem__)
        for word in ((word.strip() or word).encode() for word in words):
            for match in re.finditer(re.escape(word) + b"(?![A-Za-z0-9])", joined):
                if not joined[match.start() - 1 : match.start()].isalnum():
                    self._within.add(bisect_right(ends, match.start()))
            for cut in range(1, len(word)):
                rest = word[cut:]
                first = bisect_left(order, rest, key=texts.__getitem__)
                last = bisect_left(order, rest + _SEPARATOR, key=texts.__getitem__)
                self._finishing[word[:cut]].update(
                    token_id
                    for token_id in order[first:last]
                    if not texts[token_id][len(rest) : len(rest) + 1].isalnum()
                )
        self._longest = max(map(len, self._finishing), default=0)

    def banned(self, output: list[int]) -> set[int]:
        return self._within.union(*(self._finishing[start] for start in self._begun(output)))

    def doomed(
        self, output: list[int], mask: Mask, forced_after: Callable[[int], list[int]]
    ) -> set[int]:
        """Of a few choices, those that begin a bad word which the constraint would finish."""
        if len(allowed := token_ids_of(mask.words)) > _FEW_TOKENS:
            return set()
        doomed = set()
        for token_id in allowed.tolist():
            written = [*output[len(output) - min(len(output), self._longest) :], token_id]
            if any(self._begun(written)):
                for forced in forced_after(token_id):
                    if any(forced in self._finishing[start] for start in self._begun(written)):
                        doomed.add(token_id)
                    written.append(forced)
        return doomed

    def _begun(self, output: list[int]) -> Iterator[bytes]:
        """The starts of words that the output ends with."""
        tail = b""
        for token_id in reversed(output):
            text = self._texts[token_id]
            for at in range(len(text)):
                if not text[at - 1 : at].isalnum() and text[at:] + tail in self._finishing:
                    yield text[at:] + tail
            tail = text + tail
            if not text or len(tail) >= self._longest:
                return
