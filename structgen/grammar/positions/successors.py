"""A walk that records the state after each group of tokens, so that closing can price it."""

from collections.abc import Callable, Iterable, Sequence

from structgen.cursor.guard import rewrap
from structgen.cursor.parser import InGrammar
from structgen.cursor.scalars import UNSPELLED, Scalar
from structgen.cursor.spacing import Place, Spaced
from structgen.cursor.state import State
from structgen.grammar.positions.lexemes import LexemeMasks
from structgen.grammar.positions.scan import TokenScan
from structgen.grammar.positions.splits import Split, TokenGroup
from structgen.grammar.positions.store import MaskStore, TokenSet
from structgen.grammar.positions.walk import Walk
from structgen.grammar.recursive.masks import GrammarWalk
from structgen.regex.lexeme import Lex
from structgen.vocabulary.trie import Trie


class Successors(Walk):
    """`fits` says whether there is room for so many bytes, and then for a state's completion.
    Tokens in a grammar for which there surely is room go to `fitting`, with no state.
    """

    def __init__(
        self,
        store: MaskStore,
        lexemes: LexemeMasks,
        parse: State,
        fits: Callable[[float, State], bool] = lambda size, following: False,
    ) -> None:
        self._fits = fits
        self.fitting: list[TokenSet] = []
        self.states: list[State] = []  # one for each part
        # Each scan that the walk used, with the state after each of its groups of tokens.
        self.scans: list[tuple[TokenScan, list[State | None]]] = []
        super().__init__(store, lexemes)
        self.visit(parse, store.index.trie)

    def _found(self, node: Trie, state: State) -> None:
        self.parts.append(node)
        self.states.append(state)

    def _found_in_grammar(self, walk: GrammarWalk, state: InGrammar) -> None:
        for tokens, after in walk.successors(lambda size: self._fits(size, state.next)):
            if after is None:
                self.fitting.append(tokens)
            else:
                self.parts.append(tokens)
                self.states.append(after)

    def _suspect_all(self, node: Trie) -> None:
        super()._suspect_all(node)
        self.parts.pop()

    def _add(self, groups: Iterable[tuple[State | None, Sequence[int]]]) -> None:
        merged: dict[State, list[int]] = {}
        for state, token_ids in groups:
            if state is not None:
                merged.setdefault(state, []).extend(token_ids)
        self.parts += (TokenGroup(values) for values in merged.values())
        self.states += merged

    def _found_blanks(self, split: Split, parse: State, place: Place) -> None:
        for lex, group in split.by_ending:
            self.parts.append(group)
            self.states.append(rewrap(parse, Spaced(place, lex)))

    def _found_inside(
        self, split: Split, parse: State, scalar: Scalar, low: int, high: float
    ) -> None:
        if not scalar.form.counted:
            for lex, group in split.by_ending:
                if after := scalar.skip(lex, 0):
                    self.parts.append(group)
                    self.states.append(rewrap(parse, after, UNSPELLED))
            return
        self._add(zip(_skipped(parse, scalar, split.groups), split.groups.values(), strict=True))

    def _found_text(self, parse: State, scalar: Scalar, low: int, high: float) -> None:
        scan = self.lexemes.scan(scalar.lex)
        self.scans.append((scan, _skipped(parse, scalar, scan.groups)))


def _skipped(parse: State, scalar: Scalar, groups: Iterable[tuple[Lex, int]]) -> list[State | None]:
    """The state after each group. Groups with the same ending share one, to be priced once."""
    form = scalar.form
    alike: dict[object, State | None] = {}
    states: list[State | None] = []
    for lex, chars in groups:
        count = scalar.count + chars
        key = (lex, count) if count < form.low else lex.shortest
        if form.counted and count + lex.least(0) > form.high:
            states.append(None)
            continue
        if key not in alike:
            after = scalar.skip(lex, chars)
            alike[key] = after and rewrap(parse, after, UNSPELLED)
        states.append(alike[key])
    return states
