"""An expression by way of its smallest automaton, and back: the same texts, each in one way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf

from structgen.cfg import regular, rules
from structgen.cfg.rules import Concat, Either, Expr, Leaf, Repeat
from structgen.limits import tick
from structgen.regex import charsets, terms
from structgen.regex.automaton import Automaton, Char
from structgen.regex.charsets import Ranges
from structgen.regex.patterns import PatternError
from structgen.regex.terms import ANY, EMPTY, NOTHING, Op, Term

_MAX_STATES = 2000
_MAX_SIZE = 50_000
_MAX_DEPTH = 100
_CALL_MARKS = range(0xD800, 0xE000)  # Surrogates, which no text holds.
_END = -1
# Terms take `ANY` repeated to cover all else, which is untrue of the characters that mark calls.
_ANY_IN_HALVES = terms.alt(terms.chars((half,)) for half in charsets.EVERY)


@dataclass
class Stop:
    """The start, or a place just after a call. A call is any leaf but a term.

    `ending` is the text from here to the end. `onward` has the text up to each call, that call,
    and the number of the stop after it.
    """

    ending: Term
    onward: list[tuple[Term, Leaf, int]]


@dataclass
class _State:
    accepting: bool
    moves: dict[int, Ranges]
    calls: dict[int, int]


@lru_cache(maxsize=256)
def plain(term: Term) -> Term:
    """The same texts with no look-around, intersection or negation, so that it can be joined to
    other terms and handed to any backend. Look-around sees no further than the text.
    """
    return term if term.plain else _stops(term, [], _MAX_STATES)[0].ending


def stops_of(expr: Expr, max_states: int) -> dict[int, Stop]:
    """The start has the number 0. Raises `PatternError` if they would be too large."""
    calls = [leaf for leaf in dict.fromkeys(rules.leaves(expr)) if not isinstance(leaf, Term)]
    if len(calls) > min(max_states, len(_CALL_MARKS)):
        raise PatternError("it has too many calls")
    codes: dict[Leaf, int] = dict(zip(calls, _CALL_MARKS, strict=False))

    def marked(expr: Expr) -> Term:
        tick()
        match expr:
            case Term():
                return _ANY_IN_HALVES if expr is ANY else _with_parts(expr)
            case Concat(parts):
                return terms.cat(*map(marked, parts))
            case Either(parts):
                return terms.alt(map(marked, parts))
            case Repeat(part, low, high):
                return terms.repeat(marked(part), low, high)
        return terms.chars(((codes[expr], codes[expr]),))

    def _with_parts(term: Term) -> Term:
        if not term.plain:
            raise PatternError("its look-around would see the calls")
        return term if term.op in (Op.EMPTY, Op.CHARS, Op.WORDS) else marked(regular.parts_of(term))

    return _stops(marked(expr), calls, max_states)


def _stops(term: Term, calls: Sequence[Leaf], max_states: int) -> dict[int, Stop]:
    states = _smallest(_explore(term, len(calls), max_states))
    stops = dict.fromkeys([0, *(target for state in states for target in state.calls.values())])
    # Each stop has an entry, and each call an exit, that no move leads to or from.
    entries = {stop: len(states) + index for index, stop in enumerate(stops)}
    exits: dict[tuple[int, int], int] = {}
    edges = {entry: {stop: EMPTY} for stop, entry in entries.items()}
    for number, state in enumerate(states):
        row = edges[number] = {target: terms.chars(on) for target, on in state.moves.items()}
        row.update({_END: EMPTY} if state.accepting else {})
        for call in state.calls.items():
            row[exits.setdefault(call, _END - 1 - len(exits))] = EMPTY
    _bypass(edges, len(states))
    taken = {number: call for call, number in exits.items()}
    return {
        stop: Stop(
            edges[entry].pop(_END, NOTHING),
            [(text, calls[taken[n][0]], taken[n][1]) for n, text in edges[entry].items()],
        )
        for stop, entry in entries.items()
    }


def _explore(term: Term, num_calls: int, max_states: int) -> list[_State]:
    automaton = Automaton(term)
    found = [automaton.start]
    numbers = {automaton.start: 0}

    def number(state: Char) -> int:
        if numbers.setdefault(state, len(found)) == len(found):
            found.append(state)
        if len(found) > max_states:
            raise PatternError(f"its automaton has over {max_states} states")
        return numbers[state]

    states = []
    for state in found:
        moves = {number(target): ranges for ranges, target in regular.moves(state)}
        after = (terms.derive(state.term, mark, ()) for mark in _CALL_MARKS[:num_calls])
        calls = {i: number(automaton.state(t)) for i, t in enumerate(after) if t is not NOTHING}
        states.append(_State(state.accepting, moves, calls))
    return states


def _smallest(states: list[_State]) -> list[_State]:
    """With those merged that the same texts follow. The start stays first."""
    numbers = [0] * len(states)
    while True:
        merged: dict[object, tuple[int, _State]] = {}
        finer = []
        for state in states:
            tick()
            moves: dict[int, Ranges] = {}
            for target, ranges in state.moves.items():
                earlier = moves.get(numbers[target])
                moves[numbers[target]] = charsets.union(earlier + ranges) if earlier else ranges
            calls = {call: numbers[target] for call, target in state.calls.items()}
            key = (state.accepting, frozenset(moves.items()), *calls.items())
            entry = (len(merged), _State(state.accepting, moves, calls))
            finer.append(merged.setdefault(key, entry)[0])
        if finer == numbers:
            return [state for _, state in merged.values()]
        numbers = finer


def _bypass(edges: dict[int, dict[int, Term]], count: int) -> None:
    """Take out the nodes below `count`, each time joining the edges into it to those out of it.

    Late ones go first: what is left of them ends up inside the loops of the early ones.
    """
    sources: dict[int, dict[int, None]] = {}
    for source, row in edges.items():
        for target in row:
            sources.setdefault(target, {})[source] = None
    for node in reversed(range(count)):
        onward = edges.pop(node)
        loop = terms.repeat(onward.pop(node, NOTHING), 0, inf)
        for source in filter(edges.__contains__, sources[node]):
            row = edges[source]
            before = terms.cat(row.pop(node), loop)
            for target, after in onward.items():
                tick()
                row[target] = rules.union([row.get(target, NOTHING), terms.cat(before, after)])
                size, depth = regular.extent(row[target])
                if size > _MAX_SIZE or depth > _MAX_DEPTH:
                    raise PatternError("written out as a plain regex, it is too large")
                sources[target][source] = None
