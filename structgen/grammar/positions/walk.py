"""Finds the tokens that may follow one thread of a position.

The walk steps the cursor along the token trie only across JSON's structure. Inside a lexeme it
takes whole groups of tokens, without spelling them out. Where the spelling can matter, as for a
key that must not repeat, the few tokens concerned become suspects, and are tried one by one.
"""

from collections.abc import Iterable
from math import inf

from structgen.grammar.mask import Mask
from structgen.grammar.positions.guard import Outcomes
from structgen.grammar.positions.splits import Group, Split
from structgen.grammar.positions.store import MaskStore, Part
from structgen.grammar.positions.wide import WideMasks
from structgen.limits import tick
from structgen.schema.cursor.scalars import QUOTE, UNSPELLED, Recorder, Scalar
from structgen.schema.cursor.spacing import Place, Spaced
from structgen.schema.cursor.state import State
from structgen.schema.cursor.watch import Watched, core, if_open, rewrap
from structgen.schema.lexemes.lexeme import Lex
from structgen.schema.lexemes.strings import Text
from structgen.schema.trie import Trie

# With so few ways to end a lexeme, the values that are taken may use them all up.
_FEW_EXITS = 16


class Walk:
    def __init__(self, store: MaskStore, wide: WideMasks, thread: State) -> None:
        self.store = store
        self.wide = wide
        self.thread = thread
        self.parts: list[Part] = []
        self.suspects: set[int] = set()
        self.records = False  # whether it passed over text that a later position depends on
        self._visit(thread, store.index.trie)

    def mask(self) -> Mask:
        texts, feed = self.store.index.texts, self.thread.feed
        banned = frozenset(i for i in self.suspects if feed(texts[i] or b"") is None)
        return self.store.combine(self.parts, banned)

    def _found(self, node: Trie, state: State) -> None:
        self.parts.append(node)

    def _found_blanks(self, split: Split, thread: State, place: Place) -> None:
        self.parts.append(split.inside())

    def _found_inside(self, split: Split, thread: State, scalar: Scalar, *bounds: float) -> None:
        self.parts.append(split.inside(int(bounds[0]), bounds[1]))

    def _found_wide(self, thread: State, scalar: Scalar, *bounds: float) -> None:
        self.parts.append(self.wide.inside(scalar.lex, int(bounds[0]), bounds[1]))

    def _visit(self, state: State, node: Trie) -> None:
        """Walk the tokens below the node, but not the node's own."""
        if not node.children:
            return
        for thread in state.threads():
            inner = core(thread) if type(thread) is Watched else thread
            if type(inner) is Scalar:
                self._scalar(thread, inner, node)
            elif type(inner) is Spaced:
                self._blanks(thread, inner.place, inner.lex, node)
            elif isinstance(inner, Place) and inner.spaced:
                self._blanks(thread, inner, inner.space, node)
            else:
                self._bytes(thread, node)

    def _bytes(self, thread: State, node: Trie) -> None:
        children = node.children
        for byte in thread.first:
            if byte in children and (state := thread.step(byte)) is not None:
                self._arrive(state, children[byte])

    def _arrive(self, state: State, node: Trie) -> None:
        if node.values:
            self._found(node, state)
        self._visit(state, node)

    def _blanks(self, thread: State, place: Place, lex: Lex, node: Trie) -> None:
        tick()
        split = self.store.split(node, lex)
        if split.groups:
            self._found_blanks(split, thread, place)
        if rests := split.rests():
            if not lex.accepting:
                thread = rewrap(thread, Spaced(place, split.exits[0].lex))
            self._bytes(thread, rests)

    def _scalar(self, thread: State, scalar: Scalar, node: Trie) -> None:
        index, form = self.store.index, scalar.form
        low, high = scalar.bounds(index.horizon) if form.counted else (0, inf)
        self.records |= scalar.text is not None or thread is not scalar
        if scalar.rivals and not form.endless:
            self._suspect_rivals(scalar, node, on_the_way=True)
        if node is index.trie and isinstance(form.lexeme, Text):
            self._found_wide(thread, scalar, low, high)
            if not form.quoted:
                return
            node = index.quote_trie
            split = self.store.split(node, scalar.lex, True)
        else:
            split = self.store.split(node, scalar.lex, form.quoted)
            self._found_inside(split, thread, scalar, low, high)
        if not split.exits:
            return
        leave = self._arrive if form.quoted else self._visit
        if scalar.text is None and thread is scalar:
            if rests := split.rests(low, high):
                leave(scalar.next, rests)
            return
        if not split.exits[0].spelled and (closed := scalar.close()):
            if state := if_open(rewrap(thread, closed, b'"' * form.quoted)):
                leave(state, split.exits[0].rest)
        if rests := split.rests(low, high, spelled_only=True):
            self._leave_unspelled(thread, scalar, rests, few=len(split.exits) <= _FEW_EXITS)
            if form.endless:
                self._suspect_rivals(scalar, node, on_the_way=False)
            if scalar.text is not None:
                self.suspects.update(index.echoes.get(scalar.text, ()))

    def _leave_unspelled(self, thread: State, scalar: Scalar, rests: Trie, *, few: bool) -> None:
        form, before = scalar.form, len(self.parts)
        closed: State | None = scalar.next
        if scalar.text is not None and isinstance(closed, Recorder):
            closed = closed.record(scalar.text + UNSPELLED, form)
        assert closed
        state = rewrap(thread, closed, UNSPELLED + b'"' * form.quoted)
        (self._arrive if form.quoted else self._visit)(state, rests)
        found = (
            i for part in self.parts[before:] if not isinstance(part, Mask) for i in part.values
        )
        if _has_rivals(thread) or (few and scalar.text is not None and not form.endless):
            self.suspects.update(found)
        elif thread is not scalar:
            self.suspects.update(self.store.index.brackets.intersection(found))

    def _suspect_rivals(self, scalar: Scalar, start: Trie, *, on_the_way: bool) -> None:
        """The tokens that finish a rival, and perhaps those that only go towards one."""
        pending = [(start, rival) for rival in scalar.rivals]
        for node, rival in pending:
            for byte, rest in rival.children.items():
                if byte == QUOTE and rest.values:
                    if node is not start:
                        self.suspects.update(_leaving(node, scalar.form.quoted))
                elif child := node.children.get(byte):
                    pending.append((child, rest))
                    if on_the_way:
                        self.suspects.update(child.values)


def _leaving(node: Trie, quoted: bool) -> Iterable[int]:
    for byte, child in node.children.items():
        if byte == QUOTE if quoted else byte not in b"0123456789.":
            yield from (token_id for _, token_id in child)


def _has_rivals(thread: State) -> bool:
    while isinstance(thread, Watched):
        if thread.rivals:
            return True
        thread = thread.inner
    return False


class Successors(Walk):
    """The same walk, noting where each group of tokens leads."""

    def __init__(self, store: MaskStore, wide: WideMasks, thread: State) -> None:
        self.states: list[State] = []  # one for each part
        self.outcomes: Outcomes | None = None
        self.wide_states: list[State | None] = []  # one for each of the outcomes' groups
        super().__init__(store, wide, thread)

    def _found(self, node: Trie, state: State) -> None:
        self.parts.append(node)
        self.states.append(state)

    def _add(self, groups: Iterable[tuple[State | None, list[int]]]) -> None:
        merged: dict[State, list[int]] = {}
        for state, token_ids in groups:
            if state is not None:
                merged.setdefault(state, []).extend(token_ids)
        self.parts += (Group(values) for values in merged.values())
        self.states += merged

    def _found_blanks(self, split: Split, thread: State, place: Place) -> None:
        if place.space.accepting and split.all_accepting:
            self.parts.append(split.inside())
            self.states.append(rewrap(thread, place))
        else:
            states = {lex: rewrap(thread, Spaced(place, lex)) for lex, _ in split.groups}
            self._add((states[lex], values) for (lex, _), values in split.groups.items())

    def _found_inside(self, split: Split, thread: State, scalar: Scalar, *bounds: float) -> None:
        self._add(zip(_skipped(thread, scalar, split.groups), split.groups.values(), strict=True))

    def _found_wide(self, thread: State, scalar: Scalar, *bounds: float) -> None:
        self.outcomes = self.wide.outcomes(scalar.lex)
        self.wide_states = _skipped(thread, scalar, self.outcomes.groups)


def _skipped(
    thread: State, scalar: Scalar, groups: Iterable[tuple[Lex, int]]
) -> list[State | None]:
    """The state after each group. Groups that end alike get one state, to be priced once."""
    alike: dict[object, State] = {}
    states: list[State | None] = []
    for lex, chars in groups:
        after = scalar.skip(lex, chars)
        if after is None:
            states.append(None)
            continue
        missing = max(after.form.low - after.count, 0)
        key = lex.ending(missing) if not missing else (lex, missing)
        if key not in alike:
            alike[key] = rewrap(thread, after, UNSPELLED)
        states.append(alike[key])
    return states
