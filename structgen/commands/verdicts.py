"""Whether a finished text can be generated under a constraint, or satisfies it. Needs no model."""

import json
import re
import warnings
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from structgen.commands.files import parse_json
from structgen.constraint import Constraint
from structgen.errors import ConstraintError, ConstraintWarning
from structgen.grammar import Matcher, compile_grammar
from structgen.limits import Limits
from structgen.regex.quotes import source_of
from structgen.schema import reader
from structgen.schema.evaluate import satisfies
from structgen.schema.notes import Notes
from structgen.schema.shapes import Formula
from structgen.vocabulary import Vocabulary

_END = 256
_TOKEN_NAME = re.compile(r"<[^<>\s\[\]\"\\]{1,60}>")
_BLANKS = b" \t\r\n"
_SHOWN = 50
_MAX_WAYS = 12
_MAX_WAY_BYTES = 40
_LOOSENINGS: dict[str, dict[str, Any]] = {
    "--key-order any": {"key_order": "any"},
    "--extra-keys": {"extra_keys": True},
    r"--whitespace-pattern '[ \t\r\n]*'": {
        "whitespace_pattern": r"[ \t\r\n]*",
        "disable_any_whitespace": False,
    },
}


@dataclass(frozen=True)
class Obstacle:
    """The first character that cannot be generated, or the end of a text that is not whole.

    `before` and `found` are its line around it, and `allowed` says what could stand there instead.
    """

    line: int
    column: int
    before: str
    found: str
    allowed: list[str]
    hint: str | None = None

    def __str__(self) -> str:
        what = f"{self.found[:20]!r} is not allowed" if self.found else "the text ends too early"
        return f"line {self.line}, column {self.column}: {what}; expected {', '.join(self.allowed)}"


def find_obstacle(constraint: Constraint, text: str) -> Obstacle | None:
    """Raises `ConstraintError` also for a constraint that asks for tokens by their ids."""
    constraint = replace(constraint, close_on_limit=False)
    has_tokens = constraint.kind in ("grammar", "structural_tag")
    names = tuple(sorted(set(_TOKEN_NAME.findall(constraint.text)))) if has_tokens else ()
    vocabulary = _vocabulary(names)
    matcher = _matcher(constraint, vocabulary)

    offset = 0
    while offset < len(text):
        if matcher.accept_bytes(text[offset].encode(errors="surrogatepass")):
            offset += 1
            continue
        name = next((each for each in names if text.startswith(each, offset)), None)
        if name is None or not matcher.accept_token(vocabulary.special_tokens[name]):
            break
        offset += len(name)
    if offset == len(text) and matcher.is_complete():
        return None
    before = text[:offset].rpartition("\n")[2]
    found = text[offset : offset + 1] + text[offset + 1 :].partition("\n")[0]
    allowed = _allowed(matcher, vocabulary)
    return Obstacle(
        text.count("\n", 0, offset) + 1, len(before) + 1, before[-_SHOWN:], found[:_SHOWN], allowed
    )


def option_for(constraint: Constraint, text: str) -> str | None:
    """Which of the command line's options would let the text be generated, in words."""
    if constraint.kind not in ("json", "structural_tag"):
        return None
    for flag, changes in _LOOSENINGS.items():
        if find_obstacle(replace(constraint, **changes), text) is None:
            return f"it can be with {flag}"
    if find_obstacle(loosened(constraint), text) is None:
        return f"it can be with {' '.join(_LOOSENINGS)}"
    return None


def loosened(constraint: Constraint) -> Constraint:
    """Under the options that narrow the least."""
    if constraint.kind not in ("json", "structural_tag"):
        return constraint
    for changes in _LOOSENINGS.values():
        constraint = replace(constraint, **changes)
    return constraint


def has_extra_keys(constraint: Constraint, text: str) -> bool:
    """Whether JSON that satisfies its schema could be generated only with `extra_keys`."""
    if constraint.extra_keys:
        return False
    closed = replace(loosened(constraint), extra_keys=False, close_on_limit=False)
    return not _matcher(closed, _vocabulary(())).accept_bytes(text.strip().encode(errors="replace"))


def find_violation(constraint: Constraint, text: str) -> str | None:
    """Why a text that may have been written elsewhere does not satisfy the constraint.

    JSON is held to its schema alone, and not to our choice or order of keys or our whitespace.
    """
    if constraint.kind != "json":
        try:
            obstacle = find_obstacle(constraint, text)
        except ConstraintError as error:
            warnings.warn(f"outputs are not checked: {error}", ConstraintWarning, stacklevel=2)
            return None
        return str(obstacle) if obstacle else None
    try:
        value = parse_json(text)
    except json.JSONDecodeError as error:
        return f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
    schema = (_formula(constraint),)
    if satisfies(schema, value) or satisfies(schema, json.loads(text, parse_float=_number)):
        return None
    # The cursor can say where. It also has the last word, as on a number with 100 digits.
    obstacle = find_obstacle(loosened(constraint), text.strip())
    return str(obstacle) if obstacle else None


def _number(literal: str) -> float:
    """To JSON Schema 1.0 is an integer, though we never write one so."""
    number = float(literal)
    return int(number) if number.is_integer() else number


def _matcher(constraint: Constraint, vocabulary: Vocabulary) -> Matcher:
    with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
        return compile_grammar(constraint, vocabulary).matcher()


@lru_cache(16)
def _formula(constraint: Constraint) -> Formula:
    source = None if constraint.source is None else source_of(constraint.source)
    schema, limits = json.loads(constraint.text), Limits.from_environment()
    return reader.read(schema, Notes(strict=False), limits, text=constraint.text, source=source)


@lru_cache(4)
def _vocabulary(names: tuple[str, ...]) -> Vocabulary:
    """A token for each byte, one for the end, and a special token for each name."""
    tokens = [*(bytes([byte]) for byte in range(256)), *[None] * (1 + len(names))]
    return Vocabulary(tokens, _END, {name: i for i, name in enumerate(names, _END + 1)})


def _allowed(matcher: Matcher, vocabulary: Vocabulary) -> list[str]:
    """The ways to go on: whole words where they are few, and otherwise classes of characters."""
    first = _next_bytes(matcher, b"")
    ways = [bytes([byte]) for byte in first if byte not in _BLANKS]
    words = _extended(matcher, [*ways]) if len(ways) <= _MAX_WAYS else ways
    if len(words) > _MAX_WAYS or (len(words) > 5 and words == ways):
        allowed = [_character_class(first)]
    else:
        allowed = [repr(word.decode(errors="ignore") or word) for word in words]
        if blanks := [chr(byte) for byte in first if byte in _BLANKS]:
            allowed += ["whitespace"] if len(blanks) > 1 else [repr(blanks[0])]
    mask = matcher.mask()
    allowed += [name for name, token_id in vocabulary.special_tokens.items() if token_id in mask]
    allowed = [each for each in allowed if not any(o.startswith(f"'{each}") for o in allowed)]
    return list(dict.fromkeys(allowed)) + ["the end"] * matcher.is_complete()


def _extended(matcher: Matcher, ways: list[bytes]) -> list[bytes]:
    """Each way, followed as far as it is forced, and to the ends of words while they stay few."""
    finished: list[bytes] = []
    while ways:
        way = ways.pop(0)
        following = _next_bytes(matcher, way)
        is_free = len(finished) + len(ways) + len(following) > _MAX_WAYS or b"\n"[0] in following
        matcher.accept_bytes(way)
        ends = matcher.is_complete()
        matcher.rollback(1)
        in_word = way[-1:].isalpha() or way == b'"' or not way.isascii()
        branches = len(following) > 1 and not in_word
        if ends or is_free or branches or not following or len(way) >= _MAX_WAY_BYTES:
            finished.append(way)
        else:
            ways += [way + bytes([byte]) for byte in following]
    return sorted(finished)


def _next_bytes(matcher: Matcher, way: bytes) -> bytes:
    """A backslash counts only where nothing else is allowed: it could respell any character."""
    if way:
        matcher.accept_bytes(way)
    mask = matcher.mask()
    matcher.rollback(int(bool(way)))
    found = bytes(byte for byte in range(256) if byte in mask)
    return found.replace(b"\\", b"") or found


def _character_class(allowed: bytes) -> str:
    if len(allowed) > 128:
        banned = "".join(chr(byte) for byte in range(32, 127) if byte not in allowed + b"\\")
        buts = ["a control character"] * (0 not in allowed) + [repr(char) for char in banned]
        if len(buts) <= _MAX_WAYS:
            return "any character" + (f" but {' or '.join(buts)}" if buts else "")
    runs: list[list[str]] = []
    for char in (chr(byte) for byte in allowed if byte < 128):
        if runs and ord(runs[-1][-1]) + 1 == ord(char):
            runs[-1].append(char)
        else:
            runs.append([char])
    inside = "".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else "".join(run) for run in runs)
    others = " or a character beyond ASCII" if allowed[-1] >= 128 else ""
    return f"one of [{repr(inside)[1:-1]}]{others}"
