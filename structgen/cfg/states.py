"""Rewrites a term with look-around, intersection or negation as a plain regular expression, by
building its minimal DFA and then eliminating the states.
"""

from dataclasses import dataclass
from math import inf

from structgen.cfg import regular, rules
from structgen.limits import tick
from structgen.memo import memoized
from structgen.regex import charsets, terms
from structgen.regex.automaton import Automaton, Char
from structgen.regex.charsets import Ranges
from structgen.regex.patterns import PatternError
from structgen.regex.terms import EMPTY, NOTHING, Term

_MAX_STATES = 2000
_MAX_SIZE = 50_000
_MAX_DEPTH = 100
_MAX_CACHED_SIZE = 40
_START, _END = -2, -1


@dataclass
class _State:
    accepting: bool
    moves: dict[int, Ranges]  # by the state that the characters lead to


def plain(term: Term) -> Term:
    """The same texts, so that the term can be joined to others and handed to any backend.

    Look-around sees no further than the text. Raises `PatternError` if it would be too large.
    """
    if term.plain:
        return term
    return (_cached if regular.extent(term).size <= _MAX_CACHED_SIZE else _converted)(term)


def _converted(term: Term) -> Term:
    table = table_from(Automaton(term).start)
    return ending_in(table, {state for state in table if state.accepting})


def table_from(start: Char) -> regular.Table:
    if (table := regular.table_of(start, _MAX_STATES)) is None:
        raise PatternError(f"its automaton has over {_MAX_STATES} states")
    return table


def ending_in(table: regular.Table, ends: set[Char]) -> Term:
    """The texts that lead from the table's start to one of these states, as a plain term."""
    numbers = {state: number for number, state in enumerate(table)}
    states = [
        _State(state in ends, {numbers[target]: ranges for ranges, target in moves})
        for state, moves in table.items()
    ]
    return _eliminated(_minimal(states))


# Most Lark grammars have the same few strings and comments.
_cached = memoized(32)(_converted)


def _minimal(states: list[_State]) -> list[_State]:
    """Moore's algorithm. The start stays first."""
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
            key = (state.accepting, frozenset(moves.items()))
            finer.append(merged.setdefault(key, (len(merged), _State(state.accepting, moves)))[0])
        if finer == numbers:
            return [state for _, state in merged.values()]
        numbers = finer


def _eliminated(states: list[_State]) -> Term:
    """Late states go first, so that what is left of them ends up inside the early ones' loops."""
    edges = {_START: {0: EMPTY}}
    for number, state in enumerate(states):
        edges[number] = {target: terms.chars(on) for target, on in state.moves.items()}
        edges[number].update({_END: EMPTY} if state.accepting else {})
    sources: dict[int, dict[int, None]] = {}
    for source, row in edges.items():
        for target in row:
            sources.setdefault(target, {})[source] = None
    for node in reversed(range(len(states))):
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
    return edges[_START].get(_END, NOTHING)
