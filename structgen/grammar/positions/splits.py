"""A trie's tokens split at a lexeme's end: those that stay inside, and the tails of the others.

A split depends on no schema, so one serves every request that has the lexeme.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from math import inf
from typing import NamedTuple

from structgen.cursor.spacing import BLANKS
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.memo import memoized
from structgen.regex.lexeme import Lex
from structgen.regex.strings import TextLanguage
from structgen.untracked import untrack
from structgen.vocabulary.mask import Mask, words_of
from structgen.vocabulary.trie import Trie

_DIGITS = frozenset(b"0123456789")
_MANY = 48  # from so many tokens on, a row of bits is quicker to combine than their ids


class TokenGroup:
    """Token ids, hashed by identity. Given the logits' width, a large group also has a `mask`."""

    __slots__ = ("mask", "values")

    def __init__(self, values: Sequence[int], width: int = 0) -> None:
        untrack(self)
        self.values = tuple(values)
        self.mask = Mask(words_of(values, width)) if width and len(values) >= _MANY else None

    @property
    def size_bytes(self) -> int:
        return 8 * len(self.values) + (self.mask.size_bytes if self.mask else 0)


class Exit(NamedTuple):
    """A place inside some tokens at which the lexeme can end."""

    chars: int  # characters inside the lexeme
    spelled: bool  # whether any bytes are
    lex: Lex
    rest: Trie  # after the closing quote, if the lexeme has one


def fits(lex: Lex, chars: int, low: int, high: float) -> bool:
    least = lex.least(low - chars)
    return chars + least <= high and least < inf


@memoized(4096)
def _digit_runs(node: Trie) -> tuple[tuple[int, ...], ...]:
    """The tokens below the node, grouped by remaining length; empty unless all go on in digits."""
    runs, level = [], [node]
    while children := [each.children for each in level if each.children]:
        if not all(map(_DIGITS.issuperset, children)):
            return ()
        level = [child for each in children for child in each.values()]
        runs.append(tuple(token_id for child in level for token_id in child.values))
    return tuple(runs)


def _alike(lex: Lex, count: int) -> list[Lex] | None:
    """The states after up to `count` digits; None if they depend on which digits those are."""
    ends = []
    for _ in range(count):
        if not lex.digits_lead_alike():
            return None
        if (after := lex.step(ord("0"))) is None:
            break
        ends.append(lex := after)
    return ends


class Split:
    """The tokens of `trie`, run through a lexeme from the state `start`.

    The lexeme ends at the byte `quote` if there is one. Given `before`, it can end at any of those
    bytes once it has taken some text. Otherwise it ends where it can go no further. `merge` must
    give the same trie whenever it is given the same tries, and `group` does that for token ids.
    """

    def __init__(
        self,
        trie: Trie,
        start: Lex,
        group: Callable[[list[int]], TokenGroup],
        merge: Callable[[list[Trie]], Trie],
        quote: bytes,
        before: bytes | None,
    ) -> None:
        quoted = bool(quote)
        self._merge = merge
        self._group = group
        groups: dict[tuple[Lex, int], list[int]] = defaultdict(list)
        self.exits: list[Exit] = []
        self._inside: dict[tuple[int, float], TokenGroup] = {}
        self._rests: dict[tuple[int, float, bool], Trie | None] = {}
        # A number often takes all that is below a node, and a thousand tokens are only digits.
        in_digits = not isinstance(start.language, TextLanguage) and _DIGITS.isdisjoint(
            before or b""
        )
        pending = [(trie, start, 0)]
        alike: dict[tuple[Lex, int], list[Lex] | None] = {}
        for index, (node, lex, chars) in enumerate(pending):
            if not index & 31:
                tick()
            runs = _digit_runs(node) if in_digits else ()
            if runs and (lex, len(runs)) not in alike:
                alike[lex, len(runs)] = _alike(lex, len(runs))
            if runs and (ends := alike[lex, len(runs)]) is not None:
                # No digit follows a number, so none of these tokens leaves it.
                for end, token_ids in zip(ends, runs, strict=False):
                    lex, chars = end, chars + lex.counts
                    groups[lex, chars] += token_ids
                continue
            children, moves, count, staying = node.children, lex.moves, chars + lex.counts, 0
            for byte in lex.among(children.keys()) if len(children) > 16 else children:
                if following := moves[byte] if byte in moves else lex.step(byte):
                    child = children[byte]
                    staying += 1
                    if child.values:
                        groups[following, count] += child.values
                    if child.children:
                        pending.append((child, following, count))
            if before is not None:
                if lex.accepting and node is not trie and not children.keys().isdisjoint(before):
                    self.exits.append(Exit(chars + lex.uncounted, True, lex, node))
            elif lex.accepting and staying < len(children):
                # Whitespace that is too long for its lexeme leads nowhere.
                too_long = not quoted and lex.counts and BLANKS.issuperset(children)
                if not too_long and (rest := children.get(quote[0]) if quoted else node):
                    self.exits.append(Exit(chars + lex.uncounted, node is not trie, lex, rest))
        self.groups = {after: tuple(ids) for after, ids in groups.items() if ids}
        for each in (self.exits, *self.exits, self.groups, *self.groups):
            untrack(each)
        self._longest = max((exit_.chars for exit_ in self.exits), default=0)
        self._free = isinstance(start.language, TextLanguage) and start.language.text.free
        self._most_chars = max((chars for _, chars in self.groups), default=0)
        size = sum(map(len, self.groups.values()))
        self.size_bytes = 1000 + 200 * (len(self.exits) + len(self.groups)) + 30 * size

    @lazy
    def whole(self) -> TokenGroup:
        return self._group([*chain.from_iterable(self.groups.values())])

    def inside(self, low: int, high: float) -> TokenGroup:
        """The tokens that leave room to end after `low` to `high` characters."""
        if (low, high) == (0, inf) or (self._free and high >= self._most_chars):
            return self.whole
        low *= not self._free
        if (low, high) not in self._inside:
            groups = (ids for after, ids in self.groups.items() if fits(*after, low, high))
            self._inside[low, high] = self._group([*chain.from_iterable(groups)])
        return self._inside[low, high]

    @lazy
    def by_ending(self) -> list[tuple[Lex, TokenGroup]]:
        """The tokens that stay inside, grouped by their shortest ending, with a state for each
        group.
        """
        found: dict[bytes, tuple[Lex, list[int]]] = {}
        for (lex, _), token_ids in self.groups.items():
            found.setdefault(lex.shortest, (lex, []))[1].extend(token_ids)
        if len(found) == 1:
            return [(lex, self.whole) for lex, _ in found.values()]
        return [(lex, TokenGroup(token_ids)) for lex, token_ids in found.values()]

    @lazy
    def all_rests(self) -> Trie:
        return self._merge([exit_.rest for exit_ in self.exits])

    def rests(self, low: int, high: float, *, spelled: bool = False) -> Trie | None:
        """The tails of the tokens that end the lexeme after `low` to `high` characters."""
        key = (min(low, self._longest + 1), min(high, self._longest), spelled)
        if key not in self._rests:
            exits = (exit_ for exit_ in self.exits if exit_.spelled or not spelled)
            tries = [exit_.rest for exit_ in exits if low <= exit_.chars <= high]
            self._rests[key] = self._merge(tries) if tries else None
        return self._rests[key]
