"""Grammars as trees, so that every backend is handed the same language in its own syntax."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from structgen.errors import ConstraintError
from structgen.limits import tick
from structgen.regex import charsets


@dataclass(frozen=True, slots=True)
class Chars:
    """One character out of sorted, inclusive ranges of code points, none a surrogate."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class Concat:
    parts: tuple["Expr", ...]


@dataclass(frozen=True, slots=True)
class Either:
    parts: tuple["Expr", ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    part: "Expr"
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Ref:
    name: str


Expr = Chars | Concat | Either | Repeat | Ref
Rules = dict[str, Expr]

EMPTY = Concat(())
NOTHING = Either(())

_CHARACTER = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|[0-9A-Za-z]"
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?")
_REGEX_TOKEN = re.compile(rf"{_CHARACTER}|\[[^\]]+\]|\(\?:|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)


def chars(ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> Expr:
    kept = charsets.union(ranges)
    kept = charsets.complement(kept) if negated else kept
    return Chars(kept) if kept else NOTHING


def literal(text: str) -> Expr:
    return concat(map(_single, text))


@lru_cache(maxsize=4096)
def _single(character: str) -> Expr:
    return chars([(ord(character), ord(character))])


def concat(parts: Iterable[Expr]) -> Expr:
    flat = [one for part in parts for one in (part.parts if isinstance(part, Concat) else [part])]
    if NOTHING in flat:
        return NOTHING
    return flat[0] if len(flat) == 1 else Concat(tuple(flat))


def either(parts: Iterable[Expr]) -> Expr:
    """No alternative of the result is empty: it becomes optional instead."""
    flat = [one for part in parts for one in (part.parts if isinstance(part, Either) else [part])]
    kept = [part for part in flat if part != EMPTY]
    result = kept[0] if len(kept) == 1 else Either(tuple(kept))
    return result if len(kept) == len(flat) else repeat(result, 0, 1)


def repeat(part: Expr, least: int, most: int | None) -> Expr:
    if most == 0 or part == EMPTY:
        return EMPTY
    if part == NOTHING:
        return NOTHING if least else EMPTY
    return part if least == most == 1 else Repeat(part, least, most)


def bounds_of(quantifier: str) -> tuple[int, int | None]:
    if quantifier in "*+?":
        return int(quantifier == "+"), 1 if quantifier == "?" else None
    least, comma, most = "".join(quantifier[1:-1].split()).partition(",")
    return int(least or 0), int(most) if most else None if comma else int(least)


def walk(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        yield (expr := pending.pop())
        if isinstance(expr, Concat | Either):
            pending += expr.parts
        elif isinstance(expr, Repeat):
            pending.append(expr.part)


def references(expr: Expr) -> set[str]:
    return {part.name for part in walk(expr) if isinstance(part, Ref)}


def substitute(expr: Expr, replace: Callable[[Ref], Expr]) -> Expr:
    match expr:
        case Ref():
            return replace(expr)
        case Concat(parts):
            return concat([substitute(part, replace) for part in parts])
        case Either(parts):
            return either([substitute(part, replace) for part in parts])
        case Repeat(part, least, most):
            return repeat(substitute(part, replace), least, most)
    return expr


def trim(rules: Rules) -> Rules:
    """The root first, then the rules it reaches that can finish. The others would be dead ends."""
    users: dict[str, list[str]] = {name: [] for name in rules}
    for name, body in rules.items():
        for used in references(body):
            users[used].append(name)
    finishing: set[str] = set()

    def pruned(name: str) -> Expr:
        tick()
        return substitute(rules[name], lambda ref: ref if ref.name in finishing else NOTHING)

    wave = set(rules)
    while wave:
        found = {name for name in wave - finishing if pruned(name) != NOTHING}
        finishing |= found
        wave = {user for name in found for user in users[name]}
    kept: Rules = {}
    pending = ["root"]
    while pending:
        if (name := pending.pop()) not in kept:
            kept[name] = pruned(name)
            pending += sorted(references(kept[name]))
    return kept


def parse_regex(text: str) -> Expr:
    """Read the plain dialect that backends are handed, which docs/backends.md defines."""
    groups: list[list[list[Expr]]] = [[[]]]
    for token in _REGEX_TOKEN.findall(text):
        parts = groups[-1][-1]
        if token == "(?:":
            groups.append([[]])
        elif token == "|":
            groups[-1].append([])
        elif token == ")" and len(groups) > 1:
            group = either(map(concat, groups.pop()))
            groups[-1][-1].append(group)
        elif parts and token != "{" and token[0] in "*+?{":
            parts[-1] = repeat(parts[-1], *bounds_of(token))
        elif ranges := _RANGE.findall(token):
            parts.append(chars((_code(low), _code(high or low)) for low, high in ranges))
        else:
            raise ConstraintError(f"{token!r} is not part of the backends' regex dialect")
    if len(groups) > 1:
        raise ConstraintError("a group of the regex is not closed")
    return either(map(concat, groups[0]))


def _code(character: str) -> int:
    return int(character[2:], 16) if character[0] == "\\" else ord(character)


def _escape(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02X}"
    return f"\\u{code:04X}" if code < 0x10000 else f"\\U{code:08X}"


def class_text(expr: Chars) -> str:
    """Both GBNF and regexes read this. Nothing is left bare that could join a `\\x` escape."""
    spans = ([low] if low == high else [low, high] for low, high in expr.ranges)
    return "[" + "".join("-".join(f"\\U{code:08X}" for code in span) for span in spans) + "]"


def quantifier_text(expr: Repeat) -> str:
    short = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((expr.least, expr.most))
    return short or f"{{{expr.least},{'' if expr.most is None else expr.most}}}"


def grammar_text(expr: Expr, leaf: Callable[[Expr], str | None]) -> str:
    """The body of a rule. GBNF and Lark differ only in the leaves, which `leaf` writes."""
    if (text := leaf(expr)) is not None:
        return text
    match expr:
        case Concat(parts):
            return " ".join([grammar_text(part, leaf) for part in parts]) or '""'
        case Either(parts):
            return "(" + " | ".join([grammar_text(part, leaf) for part in parts]) + ")"
        case Repeat(part):
            return f"({grammar_text(part, leaf)}){quantifier_text(expr)}"
    raise AssertionError(f"{expr} is a leaf")


def regex_text(expr: Expr) -> str:
    """An expression without references, in the dialect that `parse_regex` reads."""
    match expr:
        case Chars(((low, high),)) if low == high:
            return _escape(low)
        case Chars():
            return class_text(expr)
        case Concat(parts):
            return "".join([regex_text(part) for part in parts])
        case Either(parts):
            return "(?:" + "|".join([regex_text(part) for part in parts]) + ")"
        case Repeat(Chars() | Either() as part):
            return regex_text(part) + quantifier_text(expr)
        case Repeat(part):
            return f"(?:{regex_text(part)}){quantifier_text(expr)}"
    raise AssertionError(f"{expr} is not regular")
