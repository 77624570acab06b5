"""The probability of one value, from the tokens that wrote it and their alternatives.

Probability moves along the value's bytes. At each token, an alternative either spells more of
the same value, or leaves for another value, or says nothing yet, as whitespace does. Bytes that
the constraint forces are stepped over, so how they are split into tokens does not matter.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from math import exp
from operator import itemgetter
from typing import NamedTuple, Self

from structgen.cursor.spacing import BLANKS
from structgen.fields.leaves import BARE, STRING
from structgen.fields.positions import Options

END = b"\xff"  # follows a value that has no closing mark of its own, once it has ended

_STRING = re.compile(STRING, re.DOTALL).match
_BARE = re.compile(BARE).match
_NEGLIGIBLE = 1e-4  # of the written token's probability
_BLANKS = bytes(BLANKS)


class Token(NamedTuple):
    """A token as written, and the likeliest `others` that the mask allowed there, in that order.

    The probabilities are shares of all that was allowed. An end-of-sequence token has no bytes.
    """

    data: bytes
    probability: float = 1.0
    others: Sequence[bytes] = ()
    probabilities: Sequence[float] = ()

    @classmethod
    def from_logprobs(cls, own: tuple[bytes, float], top: Iterable[tuple[bytes, float]]) -> Self:
        """From bytes and log-probabilities. The likeliest tokens may include the written one."""
        others = sorted((each for each in top if each != own), key=itemgetter(1), reverse=True)
        pieces, shares = [each[0] for each in others], [exp(each[1]) for each in others]
        return cls(own[0], exp(own[1]), pieces, shares)


class Step(NamedTuple):
    """A token, with the text from the value's place up to it, and its own text before that place.

    So that time stays linear, `before` leaves out `num_skipped` bytes from the middle of a long
    value, and `expected` is the value without them.
    """

    token: Token
    before: bytes
    lead: bytes
    expected: bytes
    num_skipped: int = 0


Reader = Callable[[bytes], bytes | None]
"""From the text since a value's place, the value's bytes so far; None if no value comes there."""


def json_value(data: bytes) -> bytes | None:
    if not (data := data.lstrip(_BLANKS)):
        return b""
    if data[:1] == b'"':
        return match[0] if (match := _STRING(data)) else data
    if data[:1] in b"[{":
        return data.translate(None, _BLANKS)[:2]
    if (match := _BARE(data.removesuffix(END))) is None:
        return None
    return match[0] + END * (match.end() < len(data))


def whole_text(data: bytes) -> bytes:
    return data


def weigh(
    value: bytes,
    steps: Iterable[Step],
    read: Reader,
    is_forced: Callable[[int], bool],
    options: Options,
) -> tuple[float, dict[bytes, float]]:
    """The probability that reaches the value's end, and that which left it, by what it spelled."""

    forced_until: dict[int, int] = {}

    def settled(length: int) -> int:
        end = length
        while end < len(value) and end not in forced_until and is_forced(end):
            end += 1
        forced_until.update(dict.fromkeys(range(length, end + 1), forced_until.get(end, end)))
        return forced_until[length]

    floor = 0.0 if options.values else _NEGLIGIBLE
    starts = options.open_starts + bytes(text[0] for text in options.values)
    # Tokenizers join a space to `null` or a quote, but not to a digit: alone, it means a number.
    space_leaves = read is json_value and _has_digit(starts) and not value[:1].isdigit()
    arrived: defaultdict[int, float] = defaultdict(float, {settled(0): 1.0})
    left: defaultdict[bytes, float] = defaultdict(float)
    here = settled(0)
    for token, before, lead, expected, num_skipped in steps:
        if here == len(value):
            break
        there = max(
            here, settled(num_skipped + len(_spelled(before, lead, token.data, read) or b""))
        )
        moves: list[tuple[bytes, int | None, float]] = []
        unlisted = 1.0
        for data, probability in _likely(token, floor):
            unlisted -= probability
            if (spelled := _spelled(before, lead, data, read)) is None:
                continue
            agrees = expected.startswith(spelled)
            place = max(here, settled(num_skipped + len(spelled))) if agrees else None
            if space_leaves and there > here and not spelled and data.endswith(b" "):
                place = None
            if place != here or there == here:
                moves.append((spelled, place, probability))
        # Where the token is also about something else, the unlisted ones may be too.
        total = sum(move[2] for move in moves) + max(unlisted, 0.0) * (not lead and there > here)
        share = arrived.pop(here, 0.0) / total if total else 0.0
        for spelled, place, probability in moves:
            if place is None:
                left[spelled] += share * probability
            else:
                arrived[place] += share * probability
        here = there
    reached = arrived.pop(len(value), 0.0)
    # The rest stopped inside one of the tokens as written.
    for place, probability in arrived.items() if options.values else ():
        left[value[:place]] += probability
    return reached, left


def _likely(token: Token, floor: float) -> Iterator[tuple[bytes, float]]:
    yield token.data, token.probability
    others = zip(token.others, token.probabilities, strict=True)
    yield from takewhile(lambda other: other[1] > floor * token.probability, others)


def _spelled(before: bytes, lead: bytes, data: bytes, read: Reader) -> bytes | None:
    if not data.startswith(lead):
        return None
    return read(before + (data[len(lead) :] if data else END))


def shares_of(
    options: Options, value: bytes, reached: float, left: dict[bytes, float]
) -> dict[bytes, float]:
    """The probability of the value and of each option, all spelled as `weigh` has them.

    What left for the common start of several is split as the rest was, or else evenly.
    """
    shares = dict.fromkeys(options.values, 0.0) | {value: reached}
    texts = sorted(options.values)
    groups = [(_meant(spelled, texts, options), share) for spelled, share in left.items()]
    for group, probability in sorted(groups, key=lambda each: len(each[0])):
        known = sum(shares[text] for text in group)
        for text in group:
            shares[text] += probability * (shares[text] / known if known else 1 / len(group))
    if not options.open_starts and (total := sum(shares.values())):
        return {text: share / total for text, share in shares.items()}
    return shares


def _meant(spelled: bytes, texts: Sequence[bytes], options: Options) -> Sequence[bytes]:
    """The options that it is the start of; none if it may as well start another value."""
    if not spelled:  # a space before a number
        return [] if _has_digit(options.open_starts) else [t for t in texts if t[:1].isdigit()]
    if spelled[:1] in options.open_starts and spelled not in options.values:
        return []
    return texts[bisect_left(texts, spelled) : bisect_left(texts, spelled + END + END)]


def _has_digit(data: bytes) -> bool:
    return not set(data).isdisjoint(b"0123456789")
