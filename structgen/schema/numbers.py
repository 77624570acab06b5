"""JSON numbers within bounds and on a step, digit by digit, in exact arithmetic."""

import math
from bisect import bisect_left
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from structgen.errors import ConstraintError
from structgen.lazy import interned
from structgen.limits import tick
from structgen.memo import Allocations
from structgen.regex.lexeme import Language, Lex, Lexeme
from structgen.schema.exponents import DISTINCT_EXPONENTS, Scientific
from structgen.schema.shapes import Exact, NumberShape

WHOLE_DIGITS = 300  # so that any number fits a float, and a run of digits ends
STEPPED_DIGITS = 100  # where a step keeps most integers from ending, so that a run of digits does
FRACTION_DIGITS = 100
# Up to this many digits, numbers that differ as text differ as floats too.
FLOAT_DIGITS = 15
_DISTINCT_PLACES = 24
_MAX_DIGITS = 1000


class Number(Lexeme):
    """The spellings of a shape's values. With `distinct`, each has only its few `spellings`.

    Values are counted in units of the last fraction digit.
    """

    span = 0

    def __init__(self, shape: NumberShape, distinct: bool) -> None:
        super().__init__()
        steps = (shape.multiple_of, *shape.not_multiple_of)
        edges = [edge for interval in shape.intervals for edge, _ in interval]
        stated = [value for value in (*steps, *edges) if value and abs(value) != math.inf]
        if any(max(map(abs, value.as_integer_ratio())) > 10**_MAX_DIGITS for value in stated):
            raise ConstraintError(f"a number in the schema needs over {_MAX_DIGITS} digits")
        places = max((_places(value) for value in stated), default=0)
        # If so many more digits lead to no value, no more do.
        self.reach = 2 + max(map(_digits, (0, *stated)))
        self.reach += sum(_digits(Fraction(step).numerator) for step in steps if step)
        takes_integers = not steps[1:] and Fraction(steps[0] or 1).numerator == 1
        self.whole = max(WHOLE_DIGITS if takes_integers else STEPPED_DIGITS, self.reach)
        self.places = max(_DISTINCT_PLACES if distinct else FRACTION_DIGITS, places + 1)
        if shape.integer:
            self.places = places + 1
        self.unit: int = 10**self.places
        # Past the digits that the values have, only zeros could come, and models run on in them.
        fixed = shape.multiple_of or all(low == high for low, high in shape.intervals)
        self._max_places = 0 if shape.integer else max(places, 1) if fixed else self.places
        self._float_digits = max(FLOAT_DIGITS, places + 2) if distinct or steps[1:] else math.inf
        # Read as a float, a long number with a fraction may fall off a step or past a large bound.
        self._floats_keep_step = takes_integers
        self._lengths_near_bounds = {
            _digits(bound) + offset
            for interval in shape.intervals
            for bound, is_open in interval
            if (2**53 <= bound < 10**308 or 2**53 <= -bound < 10**308)
            and (is_open or float(bound) != bound)
            for offset in (-1, 0, 1)
        }
        self._step = int((shape.multiple_of or 0) * self.unit) or 1
        self._avoided = [int(step * self.unit) for step in shape.not_multiple_of]
        self.modulus = math.lcm(self._step, *self._avoided)
        spans = [
            (self._units(low, bool(low_open), 1), self._units(high, bool(high_open), -1))
            for (low, low_open), (high, high_open) in shape.intervals
        ]
        # By sign, the magnitudes allowed. A minus is offered only if some value is negative.
        self._spans = (
            [(max(low, 0), high) for low, high in spans if high >= max(low, 0)],
            [(max(-high, 0), -low) for low, high in reversed(spans) if low <= min(high, -1)],
        )
        self._highs = [[high for _, high in side] for side in self._spans]
        largest = _largest(self.whole + self.places)
        self.edges = [
            sorted(str(e).zfill(self.places + 1) for span in side for e in span if e < largest)
            for side in self._spans
        ]
        Allocations.add(sum(300 + 2 * len(edge) for side in self.edges for edge in side))
        self.scientific: tuple[Scientific, ...] = ()  # by sign
        if not (shape.integer or self._avoided or (distinct and fixed)):
            self.scientific = tuple(
                Scientific(side, self.places, largest, Fraction(steps[0] or 0), distinct)
                for side in self._spans
            )

    def _build(self) -> Language:
        return _NumberLanguage(self)

    def _units(self, bound: Exact, is_open: bool, inwards: int) -> int:
        if abs(bound) == math.inf:
            largest = _largest(self.whole + self.places)
            return largest if bound == math.inf else -largest
        if is_open and -(2**53) < bound < 2**53:
            # Validators read floats: stay a whole float away from an exclusive bound.
            bound = Fraction(repr(math.nextafter(float(bound), inwards * math.inf)))
        elif is_open:
            bound += inwards
        return (math.ceil if inwards > 0 else math.floor)(bound * self.unit)

    def places_after(self, whole_digits: int) -> int:
        if whole_digits > FLOAT_DIGITS and (
            not self._floats_keep_step or whole_digits in self._lengths_near_bounds
        ):
            return 0
        left = self._float_digits - whole_digits
        return self._max_places if left >= self._max_places else int(max(left, 0))

    def find(self, negative: bool, low: int, size: int, places: int) -> int | None:
        """The least magnitude in `[low, low + size)` that has only so many fraction digits."""
        step = math.lcm(self._step, _power(self.places - places))
        if self._avoided and any(step % avoided == 0 for avoided in self._avoided):
            return None
        spans = self._spans[negative]
        for index in range(bisect_left(self._highs[negative], low), len(spans)):
            first, last = max(spans[index][0], low), min(spans[index][1], low + size - 1)
            if first > last:
                break
            for value in range(-(-first // step) * step, last + 1, step):
                if not self._avoided or all(value % avoided for avoided in self._avoided):
                    return value
        return None


@interned
def number_of(shape: NumberShape, distinct: bool) -> Number:
    return Number(shape, distinct)


@lru_cache(maxsize=512)
def _power(exponent: int) -> int:
    power: int = 10**exponent
    return power


def _largest(digits: int) -> int:
    return _power(digits) - 1


def _digits(value: Exact) -> int:
    """Before the point."""
    return len(str(abs(int(value))))


def _places(value: Exact) -> int:
    denominator, places = Fraction(value).denominator, 0
    while denominator > 1:
        denominator //= math.gcd(denominator, 10)
        places += 1
    return places


def spellings(text: bytes, fractions: bool) -> list[bytes]:
    """Every way in which a `distinct` number of this value can be written."""
    value = Decimal(text.decode())
    whole, _, fraction = f"{value:f}".encode().partition(b".")
    found = _padded(whole, fraction, _DISTINCT_PLACES if fractions else 0)
    if not value:
        found += [text.removeprefix(b"-") if whole == b"-0" else b"-" + text for text in found]
    elif fractions and any(low <= value.adjusted() <= high for low, high in DISTINCT_EXPONENTS):
        whole, _, fraction = f"{value:e}".encode().partition(b"e")[0].partition(b".")
        signs = (b"-",) if value.adjusted() < 0 else (b"", b"+")
        size = abs(value.adjusted())
        found += [
            mantissa + letter + sign + digits
            for mantissa in _padded(whole, fraction, _DISTINCT_PLACES)
            for letter in (b"e", b"E")
            for sign in signs
            for digits in dict.fromkeys((b"%d" % size, b"%02d" % size))
        ]
    return found


def _padded(whole: bytes, fraction: bytes, places: int) -> list[bytes]:
    """With each number of trailing zeros, up to so many places."""
    fraction = fraction.rstrip(b"0")
    widths = range(max(len(fraction), 1), max(places, len(fraction)) + 1)
    return [whole + b"." + fraction.ljust(width, b"0") for width in widths] + [whole] * (
        not fraction
    )


class _NumberLanguage(Language):
    alphabet = b"0123456789-.eE+"

    def __init__(self, number: Number) -> None:
        super().__init__()
        self.number = number
        self.start = _Mantissa(self, False, "", None)

    def mantissa(self, negative: bool, whole: str, fraction: str | None) -> Lex | None:
        """Prefixes with one key have one future: they sort alike among the bounds' digits."""
        number = self.number
        digits = whole + (fraction or "")
        edges = number.edges[negative]
        rank = bisect_left(edges, digits)
        on_edge = rank < len(edges) and edges[rank].startswith(digits)
        places = -1 if fraction is None else len(fraction)
        residue = int(digits or 0) * _power(number.places - max(places, 0)) % number.modulus
        scaled = number.scientific and number.scientific[negative].key(whole, digits)
        key = (negative, len(whole), places, whole == "0", rank, on_edge, residue, scaled)
        state = self.states.get(key)
        if state is None:
            tick()
            state = _Mantissa(self, negative, whole, fraction)
            stepless = number.modulus == 1 or (number.modulus == number.unit and places < 0)
            on_mark = bool(number.scientific) and number.scientific[negative].is_on_mark(digits)
            state.takes_digits_alike = (
                stepless and not (on_edge or on_mark) and int(digits or 0) > 0
            )
            state = self.states.setdefault(key, state) if state.reaches() else None
        return state


class _Mantissa(Lex):
    __slots__ = ("fraction", "negative", "takes_digits_alike", "whole")
    language: _NumberLanguage

    def __init__(
        self, language: _NumberLanguage, negative: bool, whole: str, fraction: str | None
    ) -> None:
        super().__init__(language, False)
        self.negative, self.whole, self.fraction = negative, whole, fraction
        self.takes_digits_alike = False
        if whole and fraction != "":
            self.accepting = self._find(0, len(fraction or "")) is not None

    def _find(self, more: int, places: int) -> int | None:
        """A value that starts like this, with `more` whole digits and `places` in the fraction."""
        number, written = self.language.number, len(self.fraction or "")
        if not written <= places <= number.places_after(len(self.whole) + more):
            return None
        size = _power(number.places - written + more)
        if self.whole:
            low = int(self.whole + (self.fraction or "")) * size
        else:
            low = size // 10 if more > 1 else 0
            size -= low
        return number.find(self.negative, low, size, places)

    def _more_digits(self) -> range:
        if self.fraction is not None or self.whole == "0":
            return range(1)
        number = self.language.number
        return range(0 if self.whole else 1, min(number.whole - len(self.whole), number.reach) + 1)

    def reaches(self) -> bool:
        for more in self._more_digits():
            places = self.language.number.places_after(len(self.whole) + more)
            if (places or self.fraction is None) and self._find(more, places) is not None:
                return True
        return bool(self._scientific_ending())

    def ending(self, at_least: int = 0) -> bytes:
        if self.accepting:
            return b""
        endings = [ending] if (ending := self._unsigned_ending()) else []
        if self.is_start() and (minus := self.step(ord("-"))):
            endings.append(b"-" + minus.ending())
        return min(endings, key=len) if endings else self._scientific_ending()

    def _scientific_ending(self) -> bytes:
        sides = self.language.number.scientific
        return sides[self.negative].ending(self.whole, self.fraction) if sides else b""

    def _unsigned_ending(self) -> bytes:
        number = self.language.number
        written = self.whole + ("" if self.fraction is None else "." + self.fraction)
        best = ""
        for more in self._more_digits():
            most = number.places_after(len(self.whole) + more)
            if self._find(more, most) is None:
                continue
            for places in range(self.fraction is not None, most + 1):
                if best and len(self.whole) + more + places + bool(places) >= len(best):
                    break
                tick()
                value = self._find(more, places)
                if value is not None:
                    whole, fraction = divmod(value, number.unit)
                    digits = str(fraction).zfill(number.places)[:places]
                    best = f"{whole}.{digits}" if places else str(whole)
        return best[len(written) :].encode()

    def digits_lead_alike(self) -> bool:
        if self.takes_digits_alike:
            self.moves.update(dict.fromkeys(b"123456789", self.step(ord("0"))))
        return self.takes_digits_alike or super().digits_lead_alike()

    def _move(self, byte: int) -> Lex | None:
        language, character = self.language, chr(byte)
        if "0" < character <= "9" and self.takes_digits_alike:
            return self.step(ord("0"))
        if "0" <= character <= "9":
            if self.fraction is not None:
                if len(self.fraction) == language.number.places:
                    return None
                return language.mantissa(self.negative, self.whole, self.fraction + character)
            if self.whole != "0" and len(self.whole) < language.number.whole:
                return language.mantissa(self.negative, self.whole + character, None)
        elif character == "-" and self.is_start():
            return language.mantissa(True, "", None)
        elif character == "." and self.whole and self.fraction is None:
            return language.mantissa(self.negative, self.whole, "")
        elif character in "eE" and self.whole and self.fraction != "":
            sides, sign = language.number.scientific, self.negative
            return sides[sign].after(language, self.whole, self.fraction) if sides else None
        return None
