"""Finds the tokens that may follow one parse of a position.

The walk steps the cursor along the token trie only across JSON's structure. Inside a lexeme it
takes whole groups of tokens, without spelling them out. Where the spelling can matter, as for a
key that must not repeat, the few tokens concerned become suspects, to be tried one by one.
"""

from collections.abc import Callable, Iterable
from math import inf

from structgen.cursor.containers import Items, Value
from structgen.cursor.guard import Guarded, core, guards, if_open, rewrap
from structgen.cursor.scalars import UNSPELLED, Recorder, Scalar
from structgen.cursor.spacing import Place, Spaced
from structgen.cursor.state import END, State
from structgen.cursor.tags.spans import InSpan
from structgen.cursor.words import Word
from structgen.grammar.positions.lexemes import LexemeMasks
from structgen.grammar.positions.splits import Split, TokenGroup
from structgen.grammar.positions.state_cache import StateCache
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore, TokenSet
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.regex.strings import Text
from structgen.vocabulary.mask import Mask
from structgen.vocabulary.trie import Trie

# With so few ways to end a lexeme, the values that are taken may use them all up.
_FEW_EXITS = 16
# Tokens that can cross so many spans are tried one by one, since their ways multiply.
_MAX_SPANS = 3

_Step = Callable[[State, Trie], None]


class Walk:
    """Given what is known, it reuses what an earlier walk found past the parse's own lexeme."""

    def __init__(
        self,
        store: MaskStore,
        lexemes: LexemeMasks,
        parse: State,
        cache: StateCache | None = None,
        node: Trie | None = None,
    ) -> None:
        self.store = store
        self.lexemes = lexemes
        self.parse = parse
        self.parts: list[TokenSet] = []
        self.suspects: set[int] = set()
        self.records = False  # whether it passed over text that a later position depends on
        self._cache = cache
        self._spans_left = _MAX_SPANS
        self._visit(parse, node or store.index.trie)

    def _found(self, node: Trie, state: State) -> None:
        self.parts.append(node)

    def _found_blanks(self, split: Split, parse: State, place: Place) -> None:
        self.parts.append(split.whole)

    def _found_inside(
        self, split: Split, parse: State, scalar: Scalar, low: int, high: float
    ) -> None:
        self.parts.append(split.inside(low, high))

    def _found_text(self, parse: State, scalar: Scalar, low: int, high: float) -> None:
        self.parts.append(self.lexemes.inside(scalar.lex, low, high))

    def _visit(self, state: State, node: Trie) -> None:
        """Walk the tokens below the node, but not the node's own."""
        for parse in state.parses():
            inner = core(parse) if type(parse) is Guarded else parse
            if type(inner) is Scalar:
                self._scalar(parse, inner, node)
            elif type(inner) is InSpan:
                self._span(inner, node)
            elif type(inner) is Spaced:
                self._blanks(parse, inner.place, inner.lex, node)
            elif isinstance(inner, Place) and inner.spaced:
                self._blanks(parse, inner, inner.space, node)
            elif isinstance(parse, Word) and (only := parse.only_rest()):
                self._word(parse, *only, node)
            else:
                self._bytes(parse, node)

    def _word(self, word: Word, rest: bytes, index: int, start: Trie) -> None:
        nodes = start.along(rest)
        self.parts += [node for node in nodes[: len(rest) - 1] if node.values]
        if len(nodes) == len(rest) and (state := word.finish(index)):
            self._arrive(state, nodes[-1])

    def _bytes(self, parse: State, node: Trie) -> None:
        children = node.children
        for byte in parse.first:
            if byte in children and (state := parse.step(byte)) is not None:
                before = len(self.parts)
                self._arrive(state, children[byte])
                if byte in b"]}" and type(parse) is Guarded and _closes(parse, state):
                    self._suspect_since(before)

    def _arrive(self, state: State, node: Trie) -> None:
        if node.values:
            self._found(node, state)
        if node.children:
            self._visit(state, node)

    def _suspect_since(self, before: int) -> None:
        for part in self.parts[before:]:
            assert not isinstance(part, Mask)  # only a walk's first part can be
            self.suspects.update(part.values)

    def _leave(self, state: State, rests: Trie, walk: _Step, like: State | None = None) -> None:
        """Walk on past the parse's own lexeme, which many positions do alike.

        `like` is a state whose key stands in for that of `state`.
        """
        cache, self._cache = self._cache, None
        if cache is None:
            walk(state, rests)
            return
        key = (cache.table.key(like or state), rests, walk.__name__)
        found = cache.beyond.get(key)
        if found is None:
            before = len(self.parts)
            walk(state, rests)
            found = cache.beyond[key] = self.parts[before:], tuple(self.suspects)
            cache.charge(3 * ENTRY_BYTES + 8 * len(found[0]))
        else:
            self.parts += found[0]
            self.suspects.update(found[1])

    def _blanks(self, parse: State, place: Place, lex: Lex, node: Trie) -> None:
        split = self.store.split(node, lex)
        if split.groups:
            self._found_blanks(split, parse, place)
        if split.exits:
            tick()
            if type(parse) is not Guarded and place.space.accepting:
                if type(place) is Value and place.node.outline and not place.distinct:
                    self._value(place, split.all_rests)
                    return
                parse = place
            elif not lex.accepting:
                parse = rewrap(parse, Spaced(place, split.exits[0].lex))
            if self._cache is None:
                self._bytes(parse, split.all_rests)
            else:
                self._leave(parse, split.all_rests, self._bytes)

    def _value(self, value: Value, node: Trie) -> None:
        """A simple value is walked once for all schemas, as far as its end."""
        store, key = self.store, (value.node.outline, value.space, node)
        found = store.values.get(key)
        if found is None:
            walk = _ValueWalk(store, self.lexemes, value, node)
            rests = store.merge(walk.ends) if walk.ends else None
            found = store.values[key] = tuple(walk.parts), tuple(walk.suspects), rests
            store.charge(3 * ENTRY_BYTES + 8 * (len(walk.parts) + len(walk.suspects)))
        self.parts += found[0]
        self.suspects.update(found[1])
        if found[2]:
            self._visit(value.next, found[2])

    def _scalar(self, parse: State, scalar: Scalar, node: Trie) -> None:
        index, form = self.store.index, scalar.form
        low, high = scalar.bounds(index.horizon) if form.counted else (0, inf)
        plain = scalar.text is None and parse is scalar
        if not plain:
            self.records = True
            if _is_apart(parse, scalar):
                self._cache = None
            if not form.endless:
                self._suspect_rivals(scalar, node, on_the_way=True)
                self._suspect_guarded_rivals(parse, node)
        if node is index.trie and isinstance(form.lexeme, Text):
            self._found_text(parse, scalar, low, high)
            if not form.quoted:
                return
            if form.quote != b'"':
                node = self.store.holding(form.quote) or node
            else:
                node = index.quote_trie
            split = self.store.split(node, scalar.lex, form.quote)
        else:
            split = self.store.split(node, scalar.lex, form.quote)
            if split.groups:
                self._found_inside(split, parse, scalar, low, high)
        if split.exits and not plain:
            self._leave_recorded(parse, scalar, node, split, low, high)
        elif split.exits and (rests := split.rests(low, high) if form.counted else split.all_rests):
            self._leave(scalar.next, rests, self._arrive if form.quoted else self._visit)

    def _span(self, span: InSpan, node: Trie) -> None:
        store, after = self.store, span.next
        low, high = span.bounds(store.index.horizon) if span.form.counted else (0, inf)
        if node is store.index.trie and not span.format.narrow:
            self._found_text(span, span, low, high)
            # Only a few tokens need walking: those that hold a byte at which the span can end,
            # or else those that are not allowed already.
            few = store.holding(after.first_bytes)
            few = few or store.leaving(span.lex, self.lexemes.inside(span.lex, low, high))
            split = store.split(few, span.lex, before=after.first_bytes)
        else:
            split = store.split(node, span.lex, before=after.first_bytes)
            if split.groups:
                self._found_inside(split, span, span, low, high)
        tick()
        cache = self._cache
        if span.may_end:
            self._leave(after, node, self._visit)
        if rests := split.rests(low, high):
            self._cache = cache
            self._spans_left -= 1
            self._leave(after, rests, self._visit if self._spans_left else self._suspect_all)
            self._spans_left += 1

    def _suspect_all(self, state: State, node: Trie) -> None:
        token_ids = {i for child in node.children.values() for i in child.token_ids()}
        self.parts.append(TokenGroup(list(token_ids)))
        self.suspects |= token_ids

    def _leave_recorded(
        self, parse: State, scalar: Scalar, node: Trie, split: Split, low: int, high: float
    ) -> None:
        """Leave a lexeme whose text matters: as it stands, and after any further text."""
        form, quote = scalar.form, scalar.form.quote
        how = self._arrive if form.quoted else self._visit
        apart = _is_apart(parse, scalar)
        rests = split.rests(low, high, spelled=apart)
        closed = scalar.close() if apart and not split.exits[0].spelled else None
        if closed and (state := if_open(rewrap(parse, closed, quote))):
            self._leave(state, split.exits[0].rest, how)
        if scalar.text is not None:
            mark = b"," if isinstance(scalar.next, Items) else b":"
            self.suspects.update(self.store.index.echoes.get((scalar.text, mark), ()))
        if rests is None:
            return
        closed, before = scalar.next, len(self.parts)
        if scalar.text is not None and isinstance(closed, Recorder):
            closed = closed.record(scalar.text + UNSPELLED, form)
        assert closed
        self._leave(rewrap(parse, closed, UNSPELLED + quote), rests, how, like=scalar.next)
        if form.endless:
            self._suspect_rivals(scalar, node, on_the_way=False)
        few = scalar.text is not None and not form.endless and len(split.exits) <= _FEW_EXITS
        if few or (parse is not scalar and any(guard.rivals for guard in guards(parse))):
            self._suspect_since(before)

    def _suspect_rivals(self, scalar: Scalar, start: Trie, *, on_the_way: bool) -> None:
        """The tokens that finish a rival, and perhaps those that only go towards one."""
        for rival in scalar.rivals:
            if len(rival) > 1 and rival[0] in start.children:
                nodes = start.along(rival[:-1])
                if len(nodes) == len(rival) - 1:
                    self.suspects.update(_leaving(nodes[-1], scalar.form.quote))
                if on_the_way:
                    self.suspects.update(i for node in nodes for i in node.values)

    def _suspect_guarded_rivals(self, parse: State, start: Trie) -> None:
        """The tokens that go towards an item that a guarded value must not repeat."""
        for guarded in guards(parse):
            for rival in guarded.rivals:
                nodes = start.along(rival[len(guarded.text) :])
                self.suspects.update(i for node in nodes for i in node.values)


class _ValueWalk(Walk):
    """`ends` are the nodes at which the value can end. Nothing below them is walked."""

    def __init__(self, store: MaskStore, lexemes: LexemeMasks, value: Value, node: Trie) -> None:
        self.ends: list[Trie] = []
        super().__init__(store, lexemes, Value(value.space, value.node, END, root=True), node=node)

    def _visit(self, state: State, node: Trie) -> None:
        for parse in state.parses():
            if parse is END:
                self.ends.append(node)
            else:
                super()._visit(parse, node)


def _is_apart(parse: State, scalar: Scalar) -> bool:
    """If not, it is free text that is no rival, and ends as any other would but for the echoes."""
    return parse is not scalar or not scalar.form.endless or b'"' in scalar.rivals


def _leaving(node: Trie, quote: bytes) -> Iterable[int]:
    for byte, child in node.children.items():
        if byte in quote if quote else byte not in b"0123456789.":
            yield from child.token_ids()


def _closes(parse: State, after: State) -> bool:
    """Whether a guarded value ended with the step."""
    depth = len(list(guards(parse)))
    return any(len(list(guards(other))) < depth for other in after.parses()) or any(
        new.guard is not old.guard
        for other in after.parses()
        for new, old in zip(guards(other), guards(parse), strict=False)
    )
