"""Regexes that compare numerals, and the schema of a string that matches one."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from structgen.schema.document import SUMMARY

Schema = dict[str, Any]

NEVER = "(?!)"
ZEROS = "0{0,8}"  # before a numeral; few, since models run on in them
_MAX_PLACES = 40
_FEW_BYTES = 6
_BY_WIDTH = (r"\x00-\x7f", r"\x80-\u07ff", r"\u0800-\uffff", r"\U00010000-\U0010ffff")


def string_matching(pattern: str, summary: str = "") -> Schema:
    """`summary` says in a few words what the pattern takes, for a model to read."""
    result = {"type": "string", "pattern": f"^(?:{pattern})$"}
    return result | {SUMMARY: summary} if summary else result


def either(options: Iterable[str]) -> str:
    return f"(?:{'|'.join(options)})" if (options := list(options)) else NEVER


def starts_at_least(text: str, then: str = "") -> str:
    """Matches the start of any text of the same layout that does not sort before this one.

    A fraction at its end may be cut short, so it must have no trailing zeros. A text that starts
    with all of this one must go on with `then`.
    """
    pattern = then
    for character in reversed(text):
        if character in "012345678":
            pattern = f"(?:[{int(character) + 1}-9]|{character}{pattern})"
        else:
            pattern = character.replace(".", r"\.") + pattern
    return pattern


def numeral_from(bound: Fraction, *, strictly: bool = False) -> str:
    """Matches the start of an unsigned numeral with no leading zeros that is at least `bound`.

    Below 1, the numeral may start with its point.
    """
    if bound < 0 or not (bound or strictly):
        return ""
    places = places_of(bound)
    whole, fraction = divmod(math.ceil(bound * 10**places), 10**places)
    text = f"{whole}.{fraction:0{places}}".rstrip("0").rstrip(".")
    more = ("" if fraction else r"\.") + "0*[1-9]" if strictly else ""
    digits = len(str(whole))
    options = [f"[0-9]{{{digits + 1}}}", f"(?=[0-9]{{{digits}}}){starts_at_least(text, more)}"]
    return either(options if whole else [*options, starts_at_least(text[1:], more)])


def with_commas(pattern: str) -> str:
    """ISO 8601 has a comma as well as a point before a fraction."""
    return pattern.replace(r"\.", "[.,]")


def utf8_up_to(size: int) -> Schema:
    """Keywords for text of at most so many bytes: exact for a few, and by characters for more."""

    def pattern(left: int) -> str:
        fitting = enumerate(_BY_WIDTH[:left], 1)
        return (
            either(f"[{each}]{pattern(left - width)}" for width, each in fitting) + "?"
            if left
            else ""
        )

    if size > _FEW_BYTES:
        return {"maxLength": size}
    return {"maxLength": size, "pattern": f"^{pattern(size)}$", SUMMARY: f"at most {size} bytes"}


def places_of(number: Fraction) -> int:
    """After the point; for a repeating decimal, more than anyone writes."""
    return next((n for n in range(400) if not 10**n % number.denominator), _MAX_PLACES)
