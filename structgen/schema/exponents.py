"""Numbers written with an exponent: which mantissas may have one, and which each may have."""

import math
import sys
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fractions import Fraction

from structgen.lazy import lazy
from structgen.regex.lexeme import Language, Lex

_DECADES = range(-323, 308)  # where floats hold every mantissa
# The mantissas that floats hold in the decade above those, and in the one below.
_BELOW_INFINITY, _ABOVE_ZERO = "17976931348623158", "3"
# For numbers that are compared as text: where JSON writers use one, and floats keep 15 digits.
DISTINCT_EXPONENTS = ((-307, -4), (15, 307))
_MAX_SPANS = 64
_SHORT = 15  # digits that survive a trip through a float
_SMALL = Fraction(1, 100)

Spans = tuple[tuple[int, int], ...]  # inclusive


class Scientific:
    """For the magnitudes of one sign, given in units of the last of `places` fraction digits.

    Any mantissa that could begin a plain number may take an exponent. One that could not has a
    single digit before its point, so that a model which means 85 under a maximum of 1 is not led
    on to `85e-2`; or three, for `470e-9`, where a bound is itself that small.
    With a `step`, only the former may. With `distinct`, only one with a single digit, 1 to 9.
    """

    def __init__(
        self,
        spans: Sequence[tuple[int, int]],
        places: int,
        largest: int,
        step: Fraction,
        distinct: bool,
    ) -> None:
        unit = 10**places
        self._step, self._distinct = step, distinct
        self._places = places
        self._zero = bool(spans) and spans[0][0] == 0
        self._spans: list[tuple[Fraction | None, Fraction | None]] = []  # None for no bound
        for low, high in sorted(spans, key=lambda span: span[0] - span[1])[:_MAX_SPANS]:
            # An everyday constant has one spelling.
            if low < high or 0 < low < _SMALL * unit or low >= unit * 10**_SHORT:
                floor = _for_floats(Fraction(low, unit), 1) if low > 1 else None
                ceiling = _for_floats(Fraction(high, unit), -1) if high < largest else None
                self._spans.append((floor, ceiling))
        bounds = [bound for span in self._spans for bound in span if bound]
        self._whole_digits = 3 if bounds and min(bounds) < _SMALL else 1
        marks = [str(int(bound * unit)) for bound in bounds]
        self._marks = sorted(mark + "0" * (places + 3) for mark in marks)
        self._precision = max((len(mark.rstrip("0")) for mark in marks), default=0)
        if marks and all(low == high for low, high in spans):
            self._places = self._precision - 1
        # Whether the values reach up to the largest float, and down to the smallest but not zero.
        plain = not (step or distinct)
        self._huge = plain and any(not top or top >= 10**308 for _, top in self._spans)
        self._tiny = plain and not self._zero and any(not floor for floor, _ in self._spans)

    def key(self, whole: str, digits: str) -> Hashable:
        """Mantissas of one length and key have the same exponents, whatever digits follow."""
        extremes = self._extremes(whole, digits), self.is_on_mark(digits)
        if not self._marks:
            return extremes
        digits = digits.lstrip("0")
        return len(digits), bisect_left(self._marks, digits), extremes

    def _extremes(self, whole: str, digits: str) -> tuple[bool, bool]:
        """Whether a mantissa may be in the decade below `_DECADES`, and in the one above."""
        if len(whole) != 1 or whole == "0":
            return False, False
        small = self._zero or (self._tiny and digits >= _ABOVE_ZERO)
        return small, self._huge and digits < _BELOW_INFINITY

    def is_on_mark(self, digits: str) -> bool:
        """Whether some bound has these significant digits so far."""
        if self._huge and _BELOW_INFINITY.startswith(digits):
            return True
        digits = digits.lstrip("0")
        rank = bisect_left(self._marks, digits)
        return rank < len(self._marks) and self._marks[rank].startswith(digits)

    def after(self, language: Language, whole: str, fraction: str | None) -> Lex | None:
        """The state after this mantissa's `e`."""
        if not (allowed := self._exponents(whole, fraction or "")):
            return None
        key, states = (_Sign, allowed), language.states
        return states.get(key) or states.setdefault(key, _Sign(language, allowed))

    def _exponents(self, whole: str, fraction: str) -> Spans:
        if self._distinct and (len(whole) > 1 or whole == "0"):
            return ()
        spans = self._within_bounds(whole, fraction)
        if self._distinct:
            return tuple(span for ends in DISTINCT_EXPONENTS for span in _clipped(spans, *ends))
        return _clipped(spans, *self._on_step(whole, fraction)) if self._step else spans

    def _on_step(self, whole: str, fraction: str) -> tuple[int, int]:
        """Exponents that are sure to give a multiple of the step, also to a reader of floats."""
        step = self._step
        top = (300 if step.numerator == 1 else _SHORT) - len(whole)
        if step < 2**53 and float(step) == step:
            # A larger multiple passes too, as long as a float holds it exactly.
            spare = math.log(2**53, 5) - len(whole + fraction) * math.log(10, 5)
            top = max(top, len(fraction) + math.floor(spare)) if spare >= 0 else top
        firsts = [0] if Fraction(f"{whole}.{fraction}0") % step == 0 else []
        if self._power_on_step is not None:
            firsts.append(self._power_on_step + len(fraction))
        return min(firsts, default=top + 1), top

    @lazy
    def _power_on_step(self) -> int | None:
        """The exponent of the least power of ten that is a multiple of the step."""
        powers = range(_decade(self._step), _SHORT + 1)
        return next((power for power in powers if Fraction(10) ** power % self._step == 0), None)

    def _within_bounds(self, whole: str, fraction: str) -> Spans:
        digits = (whole + fraction).lstrip("0")
        if not self._spans or not (digits or self._zero):
            return ()
        if not digits or (whole == "0" and not self._marks):
            return ((_DECADES.start + self._places, _DECADES[-1]),)
        shift = len(digits) - len(fraction) - 1
        mantissa = Fraction(int(digits), 10 ** (len(digits) - 1))
        small, large = self._extremes(whole, digits)
        lowest, highest, found = _DECADES[0] - small, _DECADES[-1] + large, []
        for floor, ceiling in self._spans:
            first = max(-_decade(mantissa / floor), lowest) if floor else lowest
            last = min(_decade(ceiling / mantissa), highest) if ceiling else highest
            if first <= last:
                found.append((first - shift, last - shift))
        return tuple(found)

    def ending(self, whole: str, fraction: str | None) -> bytes:
        """The rest of a number that starts like this and has an exponent; empty if none does."""
        if whole in ("", "0") or len(whole) > self._whole_digits or self._step:
            return b""
        written, point = fraction or "", "." * (fraction is None)
        most = min(self._places - len(written), self._precision + 1)
        for more in range(fraction == "", most + 1):
            for digits in self._continuations(whole + written, more):
                if allowed := self._exponents(whole, written + digits):
                    value = min((max(low, min(0, high)) for low, high in allowed), key=abs)
                    return f"{point * bool(digits)}{digits}e{value}".encode()
        return b""

    def _continuations(self, digits: str, more: int) -> Iterator[str]:
        """The least that lead into a span are zeros, or a bound's digits, perhaps rounded up."""
        yield "0" * more
        for mark in self._marks:
            if more and mark.startswith(digits):
                rest = int(mark[len(digits) :][:more])
                yield from (str(n).zfill(more) for n in (rest, rest + 1) if n < 10**more)


def _decade(value: Fraction) -> int:
    """The floor of its logarithm."""
    decade = len(str(value.numerator)) - len(str(value.denominator))
    return decade - (value < Fraction(10) ** decade)


def _for_floats(bound: Fraction, inwards: int) -> Fraction:
    """A number with an exponent is read as a float, which must keep to a large whole bound."""
    if not 2**53 < bound <= sys.float_info.max:
        return bound
    nearest = float(bound)
    if (Fraction(nearest) - bound) * inwards < 0:
        nearest = math.nextafter(nearest, inwards * math.inf)
    short = Fraction(repr(nearest))
    return short if nearest == bound or (short - bound) * inwards >= 0 else Fraction(nearest)


def _clipped(spans: Iterable[tuple[int, int]], floor: int, ceiling: int) -> Spans:
    found = ((max(low, floor), min(high, ceiling)) for low, high in spans)
    return tuple((low, high) for low, high in found if low <= high)


def _digits_state(language: Language, endings: tuple[Spans, ...]) -> Lex | None:
    if not any(endings):
        return None
    key = (_Digits, endings)
    return language.states.get(key) or language.states.setdefault(key, _Digits(language, endings))


class _Sign(Lex):
    __slots__ = ("_minus", "_plus")

    def __init__(self, language: Language, allowed: Spans) -> None:
        super().__init__(language, False)
        self._plus = self._magnitudes(allowed)
        self._minus = self._magnitudes([(-high, -low) for low, high in allowed])

    def _magnitudes(self, spans: Sequence[tuple[int, int]]) -> Lex | None:
        """Up to three digits, with a leading zero only before a single one."""
        endings = ((), _clipped(spans, 0, 9), _clipped(spans, 0, 99), _clipped(spans, 100, 999))
        return _digits_state(self.language, endings)

    def ending(self, at_least: int = 0) -> bytes:
        sides = ((b"", self._plus), (b"-", self._minus))
        return min((sign + side.ending() for sign, side in sides if side), key=len)

    def _move(self, byte: int) -> Lex | None:
        if byte in b"+-":
            return self._plus if byte == ord("+") else self._minus
        return self._plus and self._plus.step(byte)


class _Digits(Lex):
    """`endings[n]` holds the values of the `n` digits that may end the number."""

    __slots__ = ("endings",)

    def __init__(self, language: Language, endings: tuple[Spans, ...]) -> None:
        super().__init__(language, bool(endings[0]))
        self.endings = endings

    def ending(self, at_least: int = 0) -> bytes:
        count = next(count for count, spans in enumerate(self.endings) if spans)
        return b"%0*d" % (count, self.endings[count][0][0]) if count else b""

    def _move(self, byte: int) -> Lex | None:
        if byte not in b"0123456789":
            return None
        endings = []
        for count, spans in enumerate(self.endings[1:]):
            base = (byte - ord("0")) * 10**count
            rests = ((low - base, high - base) for low, high in spans)
            endings.append(_clipped(rests, 0, 10**count - 1))
        return _digits_state(self.language, tuple(endings))
