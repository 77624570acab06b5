"""The tokens that may follow a position in a grammar.

Most tokens are decided by the top of the stack. So the parser is run over sets of token suffixes
once for each item set, as far as the end of its rules, and the result is kept as a summary. A mask
joins the summaries of the frames that some token reaches.
"""

import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from math import inf
from typing import NamedTuple

from structgen.cfg.items import Items, Shift
from structgen.cfg.lexer import Ban
from structgen.cfg.stacks import Frame, Frames, way_from
from structgen.cursor.parser import InGrammar
from structgen.cursor.state import END, State
from structgen.grammar.positions.lexemes import LexemeMasks
from structgen.grammar.positions.store import MaskStore
from structgen.grammar.recursive.suffixes import Group, Packed, Split, Splitter, Suffixes
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.vocabulary.mask import Mask
from structgen.vocabulary.trie import Trie

_OBJECT_BYTES = 250  # for each that the parser counts

_numbers = itertools.count()

# The rules that have ended, the ban of their last terminal, and what is left of the tokens.
_Exit = tuple[frozenset[str], Ban, Suffixes]


class Summary:
    """What an item set makes of some suffixes, whatever lies below it on the stack.

    `inside` has the tokens that end in the first terminal, and `parts` the summaries that go on
    after it, each with whether it is of rules that the items called. `exits` are the suffixes that
    are left where the items' own rules end. `leaves` are the tokens, JSON values and the end of the
    text that may come first, and it `has_leaves` if any part has some.
    """

    __slots__ = (
        "exits",
        "growth",
        "has_leaves",
        "inside",
        "items",
        "leaves",
        "number",
        "parts",
        "suffixes",
        "tokens",
    )

    def __init__(self, items: Items, suffixes: Suffixes) -> None:
        self.items = items
        self.suffixes = suffixes
        self.inside: list[tuple[Shift, Split]] = []
        self.parts: dict[tuple[Summary, bool], None] = {}
        self.exits: dict[_Exit, None] = {}
        self.leaves: list[Shift] = []
        self.has_leaves = False
        self.tokens: Collection[Packed] = ()  # its own and its parts'
        self.growth: float | None = None
        self.number = 0  # above those of its parts


def _exits(items: Items, ban: Ban, suffixes: Suffixes, summary: Summary | None) -> Iterable[_Exit]:
    """Those of rules that end right here, and those of the summary for the other items."""
    later = summary.exits if summary else ()
    return ((items.done, ban, suffixes), *later) if items.done else later


class Handover(NamedTuple):
    """Tokens that go on in a JSON value or after the grammar, for the cursor's walk to finish."""

    state: State
    node: Trie


class GrammarWalk:
    """For the tokens below `node`. Use it in a `with` block, which charges for what it keeps."""

    def __init__(
        self, store: MaskStore, lexemes: LexemeMasks, state: InGrammar, node: Trie
    ) -> None:
        self._store = store
        self._lexemes = lexemes
        self._position, self._next = state.position, state.next
        self._parser = parser = state.position.parser
        self._stacks = parser.stacks
        # A bit for each byte that may begin something other than a terminal. No ban holds for it.
        self._other = -1 if parser.formats else sum([1 << byte for byte in state.next.first_bytes])
        self._summaries: dict[tuple[Items, Ban, Suffixes], Summary]
        self._summaries = parser.summaries.setdefault(self._other, {})
        self._splitter = store.only(Splitter)
        self._suffixes = self._splitter.below(node)
        self.handovers: list[Handover] = []

    def __enter__(self) -> "GrammarWalk":
        return self

    def __exit__(self, *_: object) -> None:
        automaton, splitter = self._parser.automaton, self._splitter
        size_bytes = automaton.size * _OBJECT_BYTES + splitter.size_bytes
        automaton.size = splitter.size_bytes = 0
        self._store.users.update((self._parser, splitter))
        self._store.charge(size_bytes)

    def suspects(self) -> Iterator[int]:
        """The tokens that may finish the text that the grammar's value must not hold."""
        banned, seen = self._parser.banned, self._position.seen
        for size in range(len(seen) + 1) if banned else ():
            if seen.endswith(banned[:size]):
                yield from self._splitter.holding(banned[size:], at_start=size > 0).values

    def tokens(self) -> Mask:
        found = {split.tokens for split, _, _ in self._going_on()}
        tops = list(self._frames())
        for summary, _ in tops:
            found.update(self._tokens_of(summary))
        if self._other:
            leading_out = [top for top in tops if top[0].has_leaves]
            self._descend(leading_out, lambda summary, _: summary.has_leaves)
        return self._store.mask_of(self._splitter.union(found))

    def successors(self, fits: Callable[[float], bool]) -> Iterator[tuple[Group, State | None]]:
        """The tokens in groups, each with a state that has its completion.

        `fits` says whether so many bytes may be left to the grammar's end. Tokens that surely
        leave no more come in large groups, with no state.
        """
        finisher, following = self._parser.finisher, self._next
        whole: list[Summary] = []

        def is_open(summary: Summary, frame: Frame) -> bool:
            after = (
                min([way_from(caller, rule).length for caller in frame.below], default=0)
                for rule in summary.items.endings
            )
            most = finisher.most_bytes * (self._growth(summary) + max(after))
            if not fits(most):
                return True
            whole.append(summary)
            return summary.has_leaves

        def priced(split: Split, ban: Ban, frame: Frame) -> Iterator[tuple[Group, State]]:
            for lex, group in split.by_ending:
                if state := finisher.of(lex, ban, frame, following):
                    yield group, state

        for split, ban, frames in self._going_on():
            for frame in frames:
                yield from priced(split, ban, frame)
        for summary, frame in self._descend(self._frames(), is_open):
            for shift, split in summary.inside:
                yield from priced(split, shift.symbol.ban, self._stacks.shifted(frame, shift))
        yield Mask(self._splitter.union({t for each in whole for t in self._tokens_of(each)})), None

    def _split(self, suffixes: Suffixes, lex: Lex) -> Split:
        return suffixes.splits.get(lex) or self._splitter.split(suffixes, lex, self._lexemes)

    def _may_follow(self, suffixes: Suffixes, ban: Ban) -> int:
        """Zero if none of them can, wherever in the grammar this is."""
        return suffixes.first & (ban.first & self._parser.first | self._other)

    def _going_on(self) -> Iterator[tuple[Split, Ban, Frames]]:
        """For the terminals that have begun."""
        for lex, ban, frames in self._position.threads if self._suffixes else ():
            assert self._suffixes
            yield self._split(self._suffixes, lex), ban, frames

    def _frames(self) -> Iterator[tuple[Summary, Frame]]:
        """Each frame that tokens reach, with its summary for what is left of them."""
        if self._suffixes is None:
            return
        pending = [(frame, ban, self._suffixes) for ban, frame in self._position.ready]
        for split, ban, frames in self._going_on():
            for rests in split.rests:
                if self._may_follow(rests, ban):
                    pending += [(frame, ban, rests) for frame in frames]
        seen, resumed = set(pending), self._stacks.resumed
        for frame, ban, suffixes in pending:
            tick()
            summary = self._summary(frame.items.open, ban, suffixes)
            if summary and (summary.tokens or summary.has_leaves):
                yield summary, frame
            for done, later_ban, rests in _exits(frame.items, ban, suffixes, summary):
                for caller in frame.below:
                    for each in resumed(caller, done):
                        if (step := (each, later_ban, rests)) not in seen:
                            seen.add(step)
                            pending.append(step)

    def _summary(self, items: Items, ban: Ban, suffixes: Suffixes) -> Summary | None:
        """For items among which no rule ends. None if they take no suffix."""
        summary = self._summaries.get((items, ban, suffixes))
        if summary is not None:
            return summary
        first = suffixes.first
        if not (first & items.first(ban) or items.leaves(ban)):
            return None
        summary = Summary(items, suffixes)
        summary.leaves = items.leaves(ban)
        summary.has_leaves = bool(summary.leaves)
        pending: list[tuple[Items, Ban, Suffixes, bool]] = []
        tokens: set[Packed] = set()
        for shift in items.shifts(ban):
            if shift.matching and shift.matching.first & first:
                split = self._split(suffixes, shift.matching.lexeme.start)
                if split.tokens:
                    summary.inside.append((shift, split))
                    tokens.add(split.tokens)
                for rests in split.rests:
                    if self._may_follow(rests, after := shift.symbol.ban):
                        pending.append((items.target(shift), after, rests, shift.called))
        seen = set(pending)
        for target, after, rests, called in pending:
            part = self._summary(target.open, after, rests)
            if part and (part.tokens or part.has_leaves):
                summary.parts[part, called] = None
                tokens.update(part.tokens)
                summary.has_leaves |= part.has_leaves
            for leaving in _exits(target, after, rests, part):
                if not called:
                    summary.exits[leaving] = None
                    continue
                done, later_ban, later = leaving
                for each, is_inner in zip(items.calls.resumed(done), (True, False), strict=True):
                    if each.dots and (step := (each, later_ban, later, is_inner)) not in seen:
                        seen.add(step)
                        pending.append(step)
        tick()
        summary.tokens, summary.number = tuple(tokens), next(_numbers)
        self._summaries[items, ban, suffixes] = summary
        size = len(summary.inside) + len(summary.parts) + len(summary.exits)
        self._parser.automaton.size += 3 + size // 2 + len(tokens) // 32
        return summary

    def _tokens_of(self, summary: Summary) -> Collection[Packed]:
        if len(summary.tokens) > 2:
            summary.tokens = self._splitter.compacted(summary.tokens)
        return summary.tokens

    def _descend(
        self, tops: Iterable[tuple[Summary, Frame]], is_open: Callable[[Summary, Frame], bool]
    ) -> list[tuple[Summary, Frame]]:
        """The summaries and their parts, as far as `is_open`, each on all the stacks that lead to
        it. This also notes the handovers.
        """
        stacks, found = self._stacks, []
        below: dict[Summary, set[Frame]] = {}
        queue: list[tuple[int, Summary]] = []  # so that each comes after those it is a part of

        def reach(summary: Summary, frames: Frames) -> None:
            if summary not in below:
                heapq.heappush(queue, (-summary.number, summary))
            below.setdefault(summary, set()).update(frames)

        for summary, frame in tops:
            reach(summary, frame.below)
        while queue:
            tick()
            summary = heapq.heappop(queue)[1]
            frame = stacks.frame(summary.items, frozenset(below[summary]))
            if is_open(summary, frame):
                found.append((summary, frame))
                # Leaves that begin right here are parses of their own.
                for shift in summary.leaves if summary.suffixes is not self._suffixes else ():
                    self._hand_over(shift, frame, summary.suffixes)
                for part, called in summary.parts:
                    reach(part, stacks.moved(frame, part.items, called).below)
        return found

    def _hand_over(self, shift: Shift, frame: Frame, suffixes: Suffixes) -> None:
        parser = self._parser
        state: State | None = self._next
        if (leaf := shift.symbol.leaf) is not None:
            rest = parser.after_leaf(self._stacks.shifted(frame, shift))
            state = parser.formats[leaf].starts(rest.enter(self._next))
        if state is not None and state is not END:
            node = self._splitter.trie(suffixes, state.first_bytes)
            self.handovers += [Handover(state, node)] if node.children else []

    def _growth(self, summary: Summary) -> float:
        """After any of its tokens, one of the items' rules can end within this length."""
        if summary.growth is None:
            items, may_block, most = summary.items, self._parser.finisher.may_block, 0.0

            def back(rule: str, called: bool) -> float:
                endings = items.calls.returns(rule).values() if called else ()
                return min([length for length, _ in endings], default=inf if called else 0)

            for shift, split in summary.inside:
                endings = items.target(shift).endings.items()
                rest = min([length + back(rule, shift.called) for rule, (length, _) in endings])
                rest += max([len(lex.shortest) for lex, _ in split.by_ending])
                most = max(most, inf if may_block(shift.symbol.ban) else rest)
            for part, called in summary.parts:
                rest = max([back(rule, called) for rule in part.items.endings])
                most = max(most, self._growth(part) + rest)
            summary.growth = most
        return summary.growth
