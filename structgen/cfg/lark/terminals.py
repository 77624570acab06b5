"""A Lark terminal as a term. Its regexes mean what Python's `re` makes of them."""

import re
from collections.abc import Callable
from functools import cache
from math import inf
from typing import Any

from structgen.cfg import regular, rules, states
from structgen.cfg.lark.parser import Both, Choice, Loop, Name, Node, Not, Regex, Sequence
from structgen.limits import tick
from structgen.regex import charsets, terms
from structgen.regex.charsets import Ranges
from structgen.regex.patterns import PatternError, pattern_of, syntax_tree
from structgen.regex.terms import ANY, ANYTHING, EMPTY, Term

_MAX_SIZE = 2_000_000
_NO_BOUND = 2**32 - 1  # as Python's parser writes it
_ANCHORS = {
    "AT_BEGINNING": "^",
    "AT_END": "$",
    "AT_BEGINNING_STRING": r"\A",
    "AT_END_STRING": r"\Z",
    "AT_BOUNDARY": r"\b",
    "AT_NON_BOUNDARY": r"\B",
}
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}


class RegexError(PatternError):
    def __init__(self, reason: str, regex: Regex) -> None:
        super().__init__(reason)
        self.regex = regex


def folded(node: Node, look_up: Callable[[Name], Node]) -> Node:
    """With no names or regexes left, and as one term but for the way to each lazy repeat."""
    tick()
    match node:
        case Term():
            return node
        case Name():
            return look_up(node)
        case Regex(source, flags):
            try:
                return folded(_read_regex(source, flags), look_up)
            except PatternError as error:
                raise RegexError(str(error), node) from None
        case Sequence(parts) | Choice(parts):
            parts = tuple(folded(part, look_up) for part in parts)
            node = type(node)(parts)
        case Loop(part, low, high, lazy):
            parts = (folded(part, look_up),)
            node = Loop(parts[0], low, high, lazy)
        case Both(parts):
            return states.plain(terms.both([_side(part, look_up) for part in parts]))
        case Not():
            return states.plain(_side(node, look_up))
        case _:
            raise PatternError("tokens and %json stand only in rules")
    if isinstance(node, Loop) and node.lazy:
        return node
    return _loose(node) if all(isinstance(part, Term) for part in parts) else node


def _side(node: Node, look_up: Callable[[Name], Node]) -> Term:
    if isinstance(node, Not):
        return terms.negate(_side(node.part, look_up))
    return term_of(folded(node, look_up))


def term_of(node: Node) -> Term:
    """For what `folded` gave. It is plain, unless its look-around can see the text beside it."""
    term = _guarded(node, EMPTY)
    return term if regular.looks_outside(_loose(node)) else states.plain(term)


def _loose(node: Node) -> Term:
    """With lazy repeats free to go on."""
    tick()
    match node:
        case Sequence(parts):
            term: rules.Expr = terms.cat(*map(_loose, parts))
        case Choice(parts):
            term = rules.either(map(_loose, parts))
        case Loop(part, low, high):
            term = terms.repeat(_loose(part), low, high)
        case _:
            assert isinstance(node, Term)
            return node
    assert isinstance(term, Term)
    if regular.extent(term).size > _MAX_SIZE:
        raise PatternError(f"written out, it has over {_MAX_SIZE} parts")
    return term


def _guarded(node: Node, rest: Term) -> Term:
    """A lazy repeat goes on only where the `rest` of the terminal does not match.

    With nothing after it, it would never go on. No writer means that, so it is then left free.
    """
    match node:
        case Sequence(parts):
            guarded = []
            for part in reversed(parts):
                guarded.append(_guarded(part, rest))
                rest = terms.cat(_loose(part), rest)
            return terms.cat(*reversed(guarded))
        case Choice(parts):
            return terms.alt([_guarded(part, rest) for part in parts])
        case Loop(part, low, high, lazy):
            more = terms.repeat(_loose(part), 0, high - 1)
            turn = _guarded(part, terms.cat(more, rest))
            if not lazy or (rest.plain and not rest.least):
                return terms.repeat(turn, low, high)
            not_yet = terms.ahead(terms.negate(terms.cat(rest, ANYTHING)))
            further = terms.repeat(terms.cat(not_yet, turn), 0, high - low)
            return terms.cat(terms.repeat(turn, low, low), further)
    return _loose(node)


def _read_regex(source: str, flags: str) -> Node:
    tree = syntax_tree(f"(?{letters}){source}" if (letters := flags.replace("l", "")) else source)
    if not tree.state.flags & re.MULTILINE:
        _drop_anchor(tree, 0, "AT_BEGINNING")
        _drop_anchor(tree, -1, "AT_END")
    return _sequence(tree, tree.state.flags)


def _drop_anchor(items: Any, end: int, anchor: str) -> None:
    """People anchor a terminal as they would a whole pattern. One that stands alone is meant."""
    if not items:
        return
    op, value = items[end]
    if op.name == "AT" and value.name == anchor and len(items) > 1:
        del items[end]
    elif op.name == "BRANCH":
        for option in value[1]:
            _drop_anchor(option, end, anchor)


def _sequence(items: Any, flags: int) -> Node:
    return Sequence(tuple(_item(op.name, value, flags) for op, value in items))


def _item(op: str, value: Any, flags: int) -> Node:
    tick()
    match op:
        case "BRANCH":
            return Choice(tuple(_sequence(part, flags) for part in value[1]))
        case "SUBPATTERN":
            return _sequence(value[3], (flags | value[1]) & ~value[2])
        case "MAX_REPEAT" | "MIN_REPEAT":
            low, high, body = value
            high = inf if high == _NO_BOUND else high
            return Loop(_sequence(body, flags), low, high, lazy=op == "MIN_REPEAT")
        case "ASSERT" | "ASSERT_NOT":
            return _look(_sequence(value[1], flags), value[0] > 0, op == "ASSERT")
        case "AT":
            return anchor(_ANCHORS[value.name], bool(flags & re.MULTILINE), bool(flags & re.ASCII))
        case "ANY":
            return ANY if flags & re.DOTALL else terms.chars(charsets.complement(((10, 10),)))
        case "LITERAL" | "NOT_LITERAL":
            return _class(((value, value),), (), op == "NOT_LITERAL", flags)
        case "IN":
            listed = charsets.union(
                (member, member) if kind.name == "LITERAL" else member
                for kind, member in value
                if kind.name in ("LITERAL", "RANGE")
            )
            names = tuple(member.name for kind, member in value if kind.name == "CATEGORY")
            return _class(listed, names, value[0][0].name == "NEGATE", flags)
        case "FAILURE":
            return terms.NOTHING
    what = "back-references" if "GROUPREF" in op else "atomic groups and possessive repeats"
    raise PatternError(f"{what} cannot be enforced")


@cache
def anchor(source: str, multiline: bool = False, ascii_only: bool = False) -> Term:
    if source in (r"\b", r"\B"):
        word = terms.chars(_category("CATEGORY_WORD", ascii_only))
        behind, ahead = (
            [_look(word, side, has) for has in (True, False)] for side in (False, True)
        )
        return terms.alt(map(terms.cat, behind, ahead[::-1] if source == r"\b" else ahead))
    # In a group that repeats once, since the converter drops an anchor at a pattern's end.
    return pattern_of(f"(?{'m' * multiline}:{source}){{1}}", search=False).narrow


def word_characters() -> Ranges:
    return _category("CATEGORY_WORD", False)


def _look(body: Node, forwards: bool, positive: bool) -> Term:
    seen = _loose(body)
    if not forwards and not seen.plain:
        raise PatternError("look-around inside a look-behind cannot be enforced")
    seen = terms.cat(seen, ANYTHING) if forwards else terms.cat(ANYTHING, seen)
    return (terms.ahead if forwards else terms.behind)(seen if positive else terms.negate(seen))


def _class(listed: Ranges, categories: tuple[str, ...], negated: bool, flags: int) -> Term:
    ascii_only = bool(flags & re.ASCII)
    if flags & re.IGNORECASE:
        listed = charsets.either_case(listed, loose=negated, ascii_only=ascii_only)
    members = charsets.union(sum((_category(name, ascii_only) for name in categories), listed))
    return terms.chars(charsets.complement(members) if negated else members)


@cache
def _category(name: str, ascii_only: bool) -> Ranges:
    escape = _CATEGORIES[name.rsplit("_", 1)[1]]
    ranges = charsets.in_python(f"(?a:{escape})" if ascii_only else escape)
    return charsets.complement(ranges) if "_NOT_" in name else ranges
