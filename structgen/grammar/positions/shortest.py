"""The fewest tokens that make a whole output, which is the least budget that closing takes."""

from collections.abc import Iterator
from math import inf

from structgen.cursor.guard import limited_search
from structgen.cursor.state import State
from structgen.grammar.positions.compiled import CursorGrammar
from structgen.grammar.positions.completions import Completions
from structgen.grammar.positions.prices import Pricer
from structgen.grammar.positions.successors import Successors
from structgen.vocabulary.mask import Mask

MAX_PLAN_BYTES = 1 << 20
_SEARCH_WALKS = 80  # positions that the search may expand
_SEARCH_READINGS = 10_000  # and readings that it may price

Plan = tuple[int, ...]  # token ids


def shortest_plan(grammar: CursorGrammar, pricer: Pricer) -> Plan | None:
    """The fewest tokens found that make a whole document; None if none is found.

    The shortest text is not always the fewest tokens, so a small beam search tries to do better.
    """
    if grammar.parsed.least_bytes > MAX_PLAN_BYTES:
        return None
    cache = grammar.state_cache()
    table, start, completions = cache.table, cache.start, Completions(cache)
    completion = completions.of(start)
    if completion is None or pricer.cost(completion, inf, exact=True) == inf:
        return None
    best = tuple(pricer.tokens(completion))
    width = _SEARCH_WALKS // max(len(best), 1)
    beam: list[tuple[Plan, State]] = [((), start)] if width else []
    readings = 0
    while beam and len(beam[0][0]) + 1 < len(best):
        found: dict[int, tuple[float, Plan, State]] = {}
        for plan, state in beam:
            with limited_search():
                for token_id, after in _next_states(grammar, state, pricer.banned):
                    readings += len(after.alternatives())
                    if readings > _SEARCH_READINGS:
                        return best
                    cost = pricer.cost(completions.of(after), len(best), exact=True)
                    found.setdefault(table.key(after), (cost, (*plan, token_id), after))
        ranked = sorted(found.values(), key=lambda entry: entry[0])[:width]
        beam = [(plan, state) for _, plan, state in ranked]
        if (
            ranked
            and ranked[0][0] + len(ranked[0][1]) < len(best)
            and (completion := completions.of(beam[0][1]))
        ):
            best = (*beam[0][0], *pricer.tokens(completion))
    return best


def _next_states(
    grammar: CursorGrammar, state: State, banned: frozenset[int]
) -> Iterator[tuple[int, State]]:
    """One token for each group that leads somewhere else."""
    for parse in state.parses():
        walk = Successors(grammar.store, grammar.lexemes, parse)
        samples = [
            part.values[0] for part in walk.parts if not isinstance(part, Mask) and part.values
        ]
        for scan, states in walk.scans:
            groups = {after: group for group, after in enumerate(states) if after}
            samples += map(scan.sample, groups.values())
        for token_id in samples:
            after = grammar.by_id.take(state, token_id)
            if after and token_id not in banned:
                yield token_id, after
