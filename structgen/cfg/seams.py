"""Rewrites that keep the language, and move the seams between terms onto punctuation.

Where one term may end and the next begin inside a word, every such place is one more reading
to follow. Inside a single term, the automaton has merged them.
"""

from contextlib import suppress

from structgen.cfg import loops, regular, rules, states
from structgen.cfg.lexemes import Lexemes
from structgen.cfg.order import Order
from structgen.cfg.rules import Concat, Either, Expr, Ref, Repeat, Rules, concat, either
from structgen.limits import tick
from structgen.regex import charsets, terms
from structgen.regex.patterns import PatternError
from structgen.regex.terms import Op, Term

_MAX_MARKS = 4
_MAX_STATES = 500
_MAX_SIZE = 20_000
_MAX_WORK = 20_000


def nest_at_brackets(grammar: Rules) -> Rules:
    """Make the recursive rules those parts that open and close with a mark, as `"(" x ")"` does."""
    clear = {*rules.regular_rules(grammar), *rules.clear_of_cycles(rules.users_of(grammar))}
    brackets: dict[Expr, str] = {}

    def nests(expr: Expr) -> bool:
        return any(name in grammar and name not in clear for name in rules.references(expr))

    def rewrite(expr: Expr) -> Expr:
        match expr:
            case Either(parts):
                return either(map(rewrite, parts))
            case Repeat(part, low, high):
                return rules.repeat(rewrite(part), low, high)
            case Concat(parts):
                return bracket([one for part in map(rewrite, parts) for one in _elements(part)])
        return expr

    def bracket(items: list[Expr]) -> Expr:
        tick()
        marks = [index for index, item in enumerate(items) if _is_mark(item)] or [0]
        inside = [index for index in range(marks[0] + 1, marks[-1]) if nests(items[index])]
        if not inside:
            return concat(items)
        start = max(mark for mark in marks if mark < inside[0])
        end = 1 + min(mark for mark in marks if mark > inside[-1])
        name = brackets.setdefault(concat(items[start:end]), f"({len(brackets)})")
        return concat([*items[:start], Ref(name), *items[end:]])

    rewritten = {name: body if name in clear else rewrite(body) for name, body in grammar.items()}
    named = {name: body for body, name in brackets.items()}
    return loops.simplify(rewritten | named, kept=named) if named else grammar


def _elements(expr: Expr) -> list[Expr]:
    return [*terms.sequence(expr)] if isinstance(expr, Term) else [expr]


def _is_mark(expr: Expr) -> bool:
    if not isinstance(expr, Term):
        return False
    if expr.op is Op.CHARS:
        return sum(high - low + 1 for low, high in expr.ranges) <= _MAX_MARKS
    return expr.op is Op.WORDS


def for_lexer(grammar: Rules) -> tuple[Rules, Lexemes] | None:
    """With its lexemes, if they are quick. It is joined between its calls if that takes it."""
    lexemes = Lexemes(grammar, or_quit=True)
    if not lexemes.quick and has_wide_seam(grammar):
        grammar = join_between_calls(grammar)
        lexemes = Lexemes(grammar, or_quit=True)
    return (grammar, lexemes) if lexemes.quick else None


def for_cursor(grammar: Rules) -> Rules:
    return join_between_calls(grammar) if has_wide_seam(grammar) else grammar


def has_wide_seam(grammar: Rules) -> bool:
    """Whether one term can end inside a word, and the next go on with it."""
    order = Order(grammar)
    found = {index: leaf for index, leaf in enumerate(order.leaves) if isinstance(leaf, Term)}
    wide = (
        index for index, term in found.items() if regular.is_wide(regular.last_characters(term))
    )
    following = {found[index] for index in order.after(*wide) & found.keys()}
    return regular.is_wide(
        charsets.union(s for t in following for s in regular.first_characters(t))
    )


def join_between_calls(grammar: Rules) -> Rules:
    """Let one term hold all that can lie between two calls, in the rules that are small enough.

    So `(word | call)+`, where a word may follow a word, comes to repeat `letter* call`.
    """
    joined, room = dict(grammar), _MAX_WORK
    for name, body in grammar.items():
        size = regular.extent(body).size
        if not isinstance(body, Term) and size <= min(room, _MAX_SIZE):
            room -= size + _MAX_STATES
            with suppress(PatternError):
                joined |= _as_stops(name, body)
    return loops.simplify(joined, kept=grammar)


def _as_stops(name: str, body: Expr) -> Rules:
    """A rule for what may come after each call. `simplify` turns them into loops."""
    stops = states.stops_of(body, _MAX_STATES)
    found: Rules = {name: Ref(f"{name} @0")}
    for number, stop in stops.items():
        calls: dict[tuple[Term, int], list[Expr]] = {}
        for text, call, target in stop.onward:
            calls.setdefault((text, target), []).append(call)
        onward = (
            concat([text, either(options), Ref(f"{name} @{target}")])
            for (text, target), options in calls.items()
        )
        found[f"{name} @{number}"] = either([stop.ending, *onward])
    if sum(regular.extent(expr).size for expr in found.values()) > _MAX_SIZE:
        raise PatternError("it is too large")
    return found
