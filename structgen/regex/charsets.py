"""Sets of code points, as sorted inclusive ranges. Surrogates are in none: UTF-8 has none."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache

import numpy as np
import regex

from structgen.memo import memoized

Ranges = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
LAST_LETTER = 0x3FFFF  # the planes beyond hold no letter or digit
EVERY: Ranges = ((0, 0xD7FF), (0xE000, LAST))


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return intersection(tuple(merged), EVERY)


def complement(ranges: Ranges) -> Ranges:
    edges = [-1, *(edge for pair in ranges for edge in pair), LAST + 1]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return union((after + 1, before - 1) for after, before in gaps if before - after > 1)


def intersection(first: Ranges, second: Ranges) -> Ranges:
    found, index = [], 0
    for low, high in first:
        while index < len(second) and second[index][0] <= high:
            floor, ceiling = second[index]
            if ceiling >= low:
                found.append((low if low > floor else floor, high if high < ceiling else ceiling))
            if ceiling > high:
                break
            index += 1
    return tuple(found)


def contains(ranges: Ranges, code: int) -> bool:
    index = bisect_right(ranges, (code, LAST))
    return index > 0 and ranges[index - 1][1] >= code


def of(characters: str) -> Ranges:
    return union((ord(character), ord(character)) for character in characters)


@memoized(256)
def matching(expression: str, last: int = LAST) -> Ranges:
    r"""The characters that a class such as `\p{Letter}` matches. Raises `regex.error`."""
    runs = regex.finditer(f"{expression}+", all_characters(last))
    return union((run.start(), run.end() - 1) for run in runs)


def in_python(expression: str) -> Ranges:
    """`matching`, by `re`, whose tables are older and which takes no mark for a letter."""
    runs = re.finditer(f"{expression}+", all_characters(LAST_LETTER))
    return union((run.start(), run.end() - 1) for run in runs)


@cache
def all_characters(last: int = LAST) -> str:
    return np.arange(last + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _cases(loose: bool) -> list[list[int]]:
    """Letters that ignoring case makes equal: in every dialect, or if `loose` in any."""
    ranges = matching(r"\p{Cased}", LAST_LETTER)
    cased = (chr(code) for low, high in ranges for code in range(low, high + 1))
    groups: dict[str, list[int]] = {}
    for letter in cased:
        key = letter.lower()
        if loose:
            upper = key[0].upper()
            key = upper.lower() if len(upper) == 1 else letter.casefold()
        elif letter not in (key, key.upper()):
            continue
        groups.setdefault(key, []).append(ord(letter))
    return [group for group in groups.values() if len(group) > 1]


@memoized(512)
def either_case(ranges: Ranges, *, loose: bool, ascii_only: bool) -> Ranges:
    groups = ([c for c in group if c < 0x80 or not ascii_only] for group in _cases(loose))
    met = (group for group in groups if any(contains(ranges, code) for code in group))
    return union((*ranges, *((code, code) for group in met for code in group)))
