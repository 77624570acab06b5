"""Finds the tokens that may follow a state.

The walk steps the cursor along the token trie only across structure. Inside a lexeme it takes whole
groups of tokens without looking at their text. Where the text can matter, as in a key that must not
repeat, the few tokens concerned become suspects, which the caller checks one by one.
"""

from collections.abc import Callable, Collection
from math import inf

from structgen.cursor.containers import Items
from structgen.cursor.guard import Guarded, core, guards, if_open, rewrap
from structgen.cursor.parser import InGrammar
from structgen.cursor.scalars import UNSPELLED, Recorder, Scalar
from structgen.cursor.spacing import Place, Spaced
from structgen.cursor.state import State
from structgen.cursor.tags.spans import InSpan
from structgen.grammar.positions import rivals
from structgen.grammar.positions.lexemes import LexemeMasks
from structgen.grammar.positions.splits import Split, TokenGroup
from structgen.grammar.positions.store import MaskStore, TokenSet
from structgen.grammar.recursive.masks import GrammarWalk
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.regex.strings import Text
from structgen.vocabulary.mask import Mask
from structgen.vocabulary.trie import Trie

# With so few ways to end a lexeme, the values that are taken may use them all up.
_FEW_EXITS = 16
# Tokens that can cross so many spans are tried one by one, since their ways multiply.
_MAX_SPANS = 3


class Walk:
    """Collects `parts` and `suspects`. `MaskWalk` adds caching, and `Successors` records states."""

    records = False  # whether it passed over text that a later position depends on
    _spans_left = _MAX_SPANS

    def __init__(self, store: MaskStore, lexemes: LexemeMasks) -> None:
        self.store = store
        self.lexemes = lexemes
        self.parts: list[TokenSet] = []
        self.suspects: set[int] = set()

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

    def _found_in_grammar(self, walk: GrammarWalk, state: InGrammar) -> None:
        self.parts.append(walk.tokens())

    def _found_trapped(self, parse: State, token_ids: Collection[int]) -> None:
        """Tokens after which this parse could only repeat a value."""
        self.suspects.update(token_ids)

    def visit(self, state: State, node: Trie) -> None:
        """Walk the tokens below the node, but not the node's own."""
        for parse in state.parses():
            inner = core(parse) if type(parse) is Guarded else parse
            if type(inner) is Scalar:
                self._scalar(parse, inner, node)
            elif type(inner) is InSpan:
                self._span(parse, inner, node)
            elif type(inner) is InGrammar:
                self._grammar(inner, node)
            elif type(inner) is Spaced:
                self._blanks(parse, inner.place, inner.lex, node)
            elif isinstance(inner, Place) and inner.spaced:
                self._blanks(parse, inner, inner.space, node)
            else:
                self._bytes(parse, node)

    def _grammar(self, state: InGrammar, node: Trie) -> None:
        with GrammarWalk(self.store, self.lexemes, state, node) as walk:
            self._found_in_grammar(walk, state)
            self.suspects.update(walk.suspects())
        for following, rests in walk.handovers:
            self._leave(following, rests)

    def _bytes(self, parse: State, node: Trie) -> None:
        tick()
        children = node.children
        for byte in parse.first:
            if byte in children and (state := parse.step(byte)) is not None:
                before = len(self.parts)
                self._arrive(state, children[byte])
                if type(parse) is Guarded and byte in parse.guard.closers and _closes(parse, state):
                    self._suspect_since(before)

    def _arrive(self, state: State, node: Trie) -> None:
        if node.values:
            self._found(node, state)
        if node.children:
            self.visit(state, node)

    def _suspect_since(self, before: int) -> None:
        for part in self.parts[before:]:
            assert not isinstance(part, Mask)  # only the root of the trie has one
            self.suspects.update(part.values)

    def _suspect_all(self, node: Trie) -> None:
        token_ids = {i for child in node.children.values() for i in child.token_ids()}
        self.parts.append(TokenGroup(list(token_ids)))
        self.suspects |= token_ids

    def _leave(self, state: State, node: Trie) -> None:
        """Walk on past a lexeme's end. `MaskWalk` caches this, since many states share it."""
        self.visit(state, node)

    def _blanks(self, parse: State, place: Place, lex: Lex, node: Trie) -> None:
        split = self.store.split(node, lex)
        if split.groups:
            self._found_blanks(split, parse, place)
        if split.exits:
            if type(parse) is not Guarded and place.space.accepting:
                parse = place
            elif not lex.accepting:
                parse = rewrap(parse, Spaced(place, split.exits[0].lex))
            self._bytes(parse, split.all_rests)

    def _scalar(self, parse: State, scalar: Scalar, node: Trie) -> None:
        store, form = self.store, scalar.form
        low, high = scalar.bounds(store.index.horizon) if form.counted else (0, inf)
        plain = scalar.text is None and parse is scalar
        if not plain:
            self.records = True
            if not form.endless:
                trapped, leaving = rivals.towards(scalar, node)
                self._found_trapped(parse, trapped)
                self.suspects.update(leaving)
                for guarded in guards(parse):
                    self.suspects.update(rivals.along(guarded.rivals, node))
        if node is store.index.trie and type(form.lexeme) is Text:
            self._found_text(parse, scalar, low, high)
            if not form.quoted:
                return
            node = (
                store.index.quote_trie if form.quote == b'"' else store.holding(form.quote) or node
            )
            split = store.split(node, scalar.lex, form.quote)
        else:
            split = store.split(node, scalar.lex, form.quote)
            if split.groups:
                self._found_inside(split, parse, scalar, low, high)
        if split.exits and not plain:
            self._leave_recorded(parse, scalar, node, split, low, high)
        elif split.exits and (rests := split.rests(low, high) if form.counted else split.all_rests):
            if form.quoted and rests.values:
                self._found(rests, scalar.next)
            self._leave(scalar.next, rests)

    def _span(self, parse: State, span: InSpan, node: Trie) -> None:
        tick()
        store, after = self.store, span.next
        low, high = span.bounds(store.index.horizon) if span.form.counted else (0, inf)
        if node is store.index.trie and not span.format.narrow:
            self._found_text(parse, span, low, high)
            # Only a few tokens need walking: those that hold a byte at which the span can end,
            # or else those that are not allowed already.
            few = store.holding(after.first_bytes)
            few = few or store.leaving(span.lex, self.lexemes.inside(span.lex, low, high))
            split = store.split(few, span.lex, before=after.first_bytes)
        else:
            split = store.split(node, span.lex, before=after.first_bytes)
            if split.groups:
                self._found_inside(split, parse, span, low, high)
        rivalled = [guarded.rivals for guarded in guards(parse) if guarded.rivals.size]
        for taken in rivalled:
            self.suspects.update(rivals.along(taken, node))
        if span.may_end:
            self._leave(rewrap(parse, after), node)
        if split.exits and (rests := split.rests(low, high)):
            self._spans_left -= 1
            if self._spans_left:
                before = len(self.parts)
                self._leave(rewrap(parse, after, UNSPELLED), rests)
                if rivalled:
                    self._suspect_since(before)
            else:
                self._suspect_all(rests)
            self._spans_left += 1

    def _leave_recorded(
        self, parse: State, scalar: Scalar, node: Trie, split: Split, low: int, high: float
    ) -> None:
        """Leave a lexeme whose text is recorded: both at once, and after more text in the token."""
        form, following, text = scalar.form, scalar.next, scalar.text
        # Free text that is no rival ends as any other would, but for the echoes.
        free = parse is scalar and form.endless
        apart = not free or b'"' in scalar.rivals
        step = self._arrive if form.quoted else self.visit
        closed = scalar.close() if apart and not split.exits[0].spelled else None
        if closed and (state := if_open(rewrap(parse, closed, form.quote))):
            step(state, split.exits[0].rest)
        if text is not None:
            mark = b"," if isinstance(following, Items) else b":"
            self.suspects.update(rivals.echoes(text, mark, self.store.index))
        if (rests := split.rests(low, high, spelled=apart)) is None:
            return

        def after() -> State:
            closed: State | None = following
            if text is not None and isinstance(following, Recorder):
                closed = following.record(text + UNSPELLED, form)
            assert closed
            return rewrap(parse, closed, UNSPELLED + form.quote)

        before = len(self.parts)
        if free:
            self._leave_free(following, rests, after)
        else:
            step(after(), rests)
        if form.endless and scalar.rivals.size:
            self.suspects.update(rivals.finishing(scalar.rivals, node, self.store.index))
        few = text is not None and not form.endless and len(split.exits) <= _FEW_EXITS
        if few or (parse is not scalar and any(guard.rivals.size for guard in guards(parse))):
            self._suspect_since(before)

    def _leave_free(self, recorder: State, rests: Trie, after: Callable[[], State]) -> None:
        self._arrive(after(), rests)


def _closes(parse: State, after: State) -> bool:
    """Whether a guarded value ended with the step."""
    depth = len(list(guards(parse)))
    return any(len(list(guards(other))) < depth for other in after.parses()) or any(
        new.guard is not old.guard
        for other in after.parses()
        for new, old in zip(guards(other), guards(parse), strict=False)
    )
