"""Tokens split at a lexeme's end: those that stay inside it, and the rest of those that leave.

A split depends on no schema, so one serves every request that has the lexeme.
"""

from math import inf
from typing import NamedTuple

from structgen.grammar.mask import Mask, words_of
from structgen.schema.cursor.scalars import QUOTE
from structgen.schema.lexemes.lexeme import Lex
from structgen.schema.trie import Trie

_WIDE = 48  # from so many tokens on, a row of bits is quicker to combine than their ids


class Group:
    """Token ids, hashed by identity. Given the width, a large group has its row of bits too."""

    __slots__ = ("mask", "values")

    def __init__(self, values: list[int], width: int = 0) -> None:
        self.values = values
        self.mask = Mask(words_of(values, width)) if width and len(values) >= _WIDE else None


class Exit(NamedTuple):
    chars: int  # characters inside the lexeme
    spelled: bool  # whether any bytes are
    lex: Lex
    rest: Trie  # after the closing quote, if the lexeme has one


def fits(lex: Lex, chars: int, low: int, high: float) -> bool:
    least = lex.least(low - chars)
    return chars + least <= high and least < inf


class Split:
    def __init__(self, trie: Trie, start: Lex, width: int, *, quoted: bool) -> None:
        self._width = width
        self.groups: dict[tuple[Lex, int], list[int]] = {}
        self.exits: list[Exit] = []
        self._inside: dict[tuple[int, float], Group] = {}
        self._rests: dict[tuple[int, float, bool], Trie | None] = {}
        self._longest = 0
        pending = [(trie, start, 0)]
        for node, lex, chars in pending:
            children, leaves = node.children, False
            for byte, child in children.items():
                following = lex.step(byte)
                if following is None:
                    leaves = True
                    continue
                if child.values:
                    self.groups.setdefault((following, chars + lex.counts), []).extend(child.values)
                pending.append((child, following, chars + lex.counts))
            if lex.accepting and leaves and (rest := children.get(QUOTE) if quoted else node):
                self.exits.append(Exit(chars, node is not trie, lex, rest))
                self._longest = max(self._longest, chars)
        self.all_accepting = all(lex.accepting for lex, _ in self.groups)
        self.size_bytes = 500 + 200 * len(self.exits) + 16 * len(pending)

    def inside(self, low: int = 0, high: float = inf) -> Group:
        group = self._inside.get((low, high))
        if group is None:
            values = [
                token_id
                for (lex, chars), token_ids in self.groups.items()
                if (low, high) == (0, inf) or fits(lex, chars, low, high)
                for token_id in token_ids
            ]
            if (low, high) != (0, inf) and len(values) == len(self.inside().values):
                group = self.inside()
            group = self._inside[low, high] = group or Group(values, self._width)
        return group

    def rests(self, low: int = 0, high: float = inf, *, spelled_only: bool = False) -> Trie | None:
        """What follows the lexeme in the tokens that end it after so many characters."""
        key = (min(low, self._longest + 1), min(high, self._longest), spelled_only)
        if key not in self._rests:
            tries = [
                way.rest
                for way in self.exits
                if low <= way.chars <= high and (way.spelled or not spelled_only)
            ]
            self._rests[key] = Trie.merged(tries) if tries else None
        return self._rests[key]
