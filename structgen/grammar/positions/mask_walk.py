"""The walk that makes a mask. It need not know where tokens lead, so it creates few states."""

from collections.abc import Callable, Collection

from structgen.cursor.containers import CLOSE_OBJECT, COLON, COMMA, FreeKey, Members, Value
from structgen.cursor.guard import Guarded, blind
from structgen.cursor.names import Name, NameAmongMany
from structgen.cursor.outlines import outline
from structgen.cursor.scalars import QUOTE, Scalar
from structgen.cursor.spacing import Mark, Place
from structgen.cursor.state import END, State, StateTable, Union
from structgen.cursor.tags.formats import Before, InLiteral
from structgen.cursor.words import JsonWord, Word
from structgen.grammar.positions import rivals
from structgen.grammar.positions.lexemes import LexemeMasks
from structgen.grammar.positions.many_names import NameTokens
from structgen.grammar.positions.state_cache import StateCache
from structgen.grammar.positions.store import ENTRY_BYTES, STATE_BYTES, MaskStore
from structgen.grammar.positions.walk import Walk
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.regex.spellings import BACKSLASH
from structgen.schema.object_form import Extra
from structgen.untracked import untrack
from structgen.vocabulary.trie import Trie

_WORDS = (Name, JsonWord, InLiteral)


class MaskWalk(Walk):
    """Given a cache, it reuses what earlier walks found past a lexeme's end.

    The mask is `parts`, less `banned` and less the suspects that the state does not take.
    """

    banned: Collection[int] = ()
    is_rare = False  # the mask is that of one among very many subsets of keys
    _alone: State | None = None

    def __init__(
        self, store: MaskStore, lexemes: LexemeMasks, cache: StateCache | None, table: StateTable
    ) -> None:
        self.store = store
        self.lexemes = lexemes
        self.parts = []
        self.suspects = set()
        self._cache = cache
        self._table = table

    def start(self, state: State, has_counts: bool) -> None:
        root, lexemes = self.store.index.trie, self.lexemes
        if isinstance(state, Union) and (key := self._free_key_alone(state)):
            state = key
        parses = list(state.parses())
        if has_counts:
            parses = [each for parse in parses for each in lexemes.parses(parse)]
        self._alone = parses[0] if len(parses) == 1 else None
        for parse in parses:
            if type(parse) is Guarded:
                self._guarded(parse, root)
            else:
                self.visit(parse, root)
        if self._cache is not None and Guarded in map(type, parses):
            self._ban_repeats(state, True)

    def _ban_repeats(self, state: State, alone: bool) -> None:
        """Take out the tokens that `_guarded` let in, though they can only repeat an item."""
        alone = alone and not isinstance(state, Union)
        for part in state.alternatives():
            if type(part) is Before and part.inside:
                self._ban_repeats(part.inside, False)
            if type(part) is not Guarded:
                continue
            if part.rivals.size:
                found = rivals.repeating(part, self.store.index.trie, self.store)
                if alone:
                    self.banned = (*self.banned, *found)
                else:
                    self.suspects.update(found)
            self._ban_repeats(part.inner, alone)

    def _free_key_alone(self, state: Union) -> State | None:
        """The free key of a union with a name, if its mask is that of the whole union."""
        name, key = state.parts[0], state.parts[-1]
        if (
            len(state.parts) > 2
            or not isinstance(name, Name)
            or type(key) is not Scalar
            or not key.form.endless
        ):
            return None
        index, members = self.store.index, name.next
        same = getattr(key.next, "members", None) is members and not members.form.escapable
        return key if same and not key.rivals.within_a_token(index) else None

    def _guarded(self, parse: Guarded, root: Trie) -> None:
        cache, self._cache = self._cache, None
        if cache is None:
            self.visit(parse, root)
        else:
            # The walk is the same whatever was written: only tokens that close the value differ.
            self._cached(cache, blind(parse), root, None)
        self._cache = cache

    def _found_trapped(self, parse: State, token_ids: Collection[int]) -> None:
        if parse is self._alone and not self.banned:
            self.banned = token_ids
        else:
            self.suspects.update(token_ids)

    def visit(self, state: State, node: Trie) -> None:
        if isinstance(state, Place) and state.spaced:
            self._blanks(state, state, state.space, node)
        else:
            super().visit(state, node)

    def _arrive(self, state: State, node: Trie) -> None:
        if node.values:
            self.parts.append(node)
        if node.children:
            self.visit(state, node)

    def _leave(self, state: State, node: Trie) -> None:
        if self._cache is None:
            self.visit(state, node)
        elif node.children:
            self._cached(self._cache, state, node, None)

    def _leave_free(self, recorder: State, rests: Trie, after: Callable[[], State]) -> None:
        if type(recorder) is FreeKey:
            after = recorder.unrecorded
        if self._cache is None:
            self._arrive(after(), rests)
        else:
            self.parts.append(rests)
            self._cached(self._cache, recorder, rests, after)

    def _cached(
        self, cache: StateCache, state: State, node: Trie, after: Callable[[], State] | None
    ) -> None:
        key = (cache.table.key(state) if state.key is None else state.key, node, after is None)
        beyond = self.store.common_beyond if key[0] < 0 else cache.beyond
        found = beyond.get(key)
        if found is None:
            before, suspects, self.suspects = len(self.parts), self.suspects, set()
            self.visit(after() if after else state, node)
            found = beyond[key] = tuple(self.parts[before:]), tuple(self.suspects)
            size = (3 + len(found[0]) + len(found[1])) / 100 + 0.3
            if key[0] < 0:
                for each in (key, found, found[0]):
                    untrack(each)
                self.store.charge(int(size * STATE_BYTES))
            else:
                cache.table.size += size
            self.suspects |= suspects
        else:
            self.parts += found[0]
            self.suspects.update(found[1])

    def _blanks(self, parse: State, place: Place, lex: Lex, node: Trie) -> None:
        if type(parse) is Guarded:
            super()._blanks(parse, place, lex, node)
        elif (rests := self._past_blanks(lex, node)) is None:
            return
        elif type(place) is Members:
            self._members(place, rests)
        elif type(place) is Mark:
            if child := rests.children.get(place.byte):
                self._arrive(place.next, child)
        elif type(place) is Value and (value := self._outline(place)):
            self._value(place, value, rests)
        elif place.space.accepting:
            super()._bytes(place, rests)
        else:
            super()._blanks(parse, place, lex, node)

    def _past_blanks(self, lex: Lex, node: Trie) -> Trie | None:
        split = self.store.splits.get((node, lex, b"", None)) or self.store.split(node, lex)
        if split.groups:
            self.parts.append(split.whole)
        return split.all_rests if split.exits else None

    def _bytes(self, parse: State, node: Trie) -> None:
        if isinstance(parse, Word) and type(parse) in _WORDS:
            self._words(parse, parse.start, parse.end, parse.depth, node)
        elif type(parse) is NameAmongMany:
            self._many_names(parse, node)
        else:
            super()._bytes(parse, node)

    def _many_names(self, name: NameAmongMany, node: Trie) -> None:
        tokens = NameTokens.of(name, node, self.store)
        self.parts.append(tokens.inside(name.next.allowed, self.store))
        self.is_rare |= name.source.keeps_skipped
        for last, index in tokens.ending:
            if state := name.finish(index):
                self._arrive(state, last)

    def _words(self, word: Word, start: int, end: int, depth: int, node: Trie) -> None:
        entries, children = word.entries, node.children
        if end - start > 16:
            tick()
        if BACKSLASH in children and word.escapable:
            children = children.copy()
            below, here = children.pop(BACKSLASH), word.narrowed(start, end, depth)
            if escape := here and here.step(BACKSLASH):
                self._arrive(escape, below)
        while start < end:
            text, stop = entries[start][0], start + 1
            if stop < end and entries[stop][0][depth] == text[depth]:
                stop = word.past(text[: depth + 1], stop, end)
                if child := children.get(text[depth]):
                    if child.values:
                        self.parts.append(child)
                    self._words(word, start, stop, depth + 1, child)
            elif text[depth] in children:
                self._word(word, start, depth, node)
            start = stop

    def _word(self, word: Word, start: int, depth: int, node: Trie) -> None:
        text, index = word.entries[start]
        for byte in text[depth:-1]:
            if (child := node.children.get(byte)) is None:
                return
            if (node := child).values:
                self.parts.append(node)
            depth += 1
            if BACKSLASH in node.children and word.escapable:
                self._words(word, start, start + 1, depth, node)
                return
        if (last := node.children.get(text[-1])) and (state := word.finish(index)):
            self._arrive(state, last)

    def _members(self, members: Members, rests: Trie) -> None:
        form, first, children = members.form, members.first, rests.children
        closer = children.get(CLOSE_OBJECT) if CLOSE_OBJECT in first else None
        if closer and form.can_close(*members.progress):
            self.parts.append(closer)
            self._leave(members.next, closer)
        node = children.get(COMMA if COMMA in first else QUOTE)
        if node is None or not members.has_key():
            return
        if COMMA in first:
            self.parts.append(node)
            past = self._past_blanks(members.gaps.after_separator, node)
            if (node := past and past.children.get(QUOTE)) is None:
                return
        self.parts.append(node)
        if node.children:
            self._keys(members, node)

    def _keys(self, members: Members, node: Trie) -> None:
        form, index = members.form, self.store.index
        extras = form.next_extras(*members.progress)
        simple = len(extras) == 1 and extras[0].key.endless and not extras[0].key.counted
        simple = simple and not members.rivals.within_a_token(index)
        named = form.escapable or not (simple or node.children.keys().isdisjoint(form.initials))
        if named and (name := members.name()):
            self._bytes(name, node)
        if simple:
            self._any_key(members, extras[0], node)
            return
        for key in filter(None, map(members.free_key, extras)):
            self.visit(key, node)

    def _any_key(self, members: Members, extra: Extra, node: Trie) -> None:
        """Walk a free key. It requires that no single token can spell a key that is taken."""
        split = self.store.split(node, extra.key.lexeme.start, b'"')
        self.parts.append(split.whole)
        if split.exits:
            self.suspects.update(self.store.index.echoes.get((b"", b":"), ()))
            self.parts.append(split.all_rests)
            past = self._past_blanks(members.gaps.elsewhere, split.all_rests)
            if colon := past and past.children.get(COLON):
                self._arrive(members.after(extra.option, members.progress[0], members.taken), colon)

    def _outline(self, value: Value) -> int | None:
        return None if value.distinct else outline(value.node, self._table)

    def _value(self, value: Value, outlined: int, node: Trie) -> None:
        """A value that has an outline is walked once for all schemas, as far as its end."""
        store, key = self.store, (outlined, value.gaps, node)
        found = store.values.get(key)
        if found is None:
            walk = _ValueWalk(self, value, node)
            rests = store.merge(walk.ends) if walk.ends else None
            found = store.values[key] = tuple(walk.parts), tuple(walk.suspects), rests
            for each in (key, found, found[0]):
                untrack(each)
            store.charge(3 * ENTRY_BYTES + 8 * (len(walk.parts) + len(walk.suspects)))
        self.parts += found[0]
        self.suspects.update(found[1])
        if found[2]:
            self.visit(value.next, found[2])


class _ValueWalk(MaskWalk):
    """`ends` are the nodes at which the value can end. Nothing below them is walked."""

    def __init__(self, outer: MaskWalk, value: Value, node: Trie) -> None:
        super().__init__(outer.store, outer.lexemes, None, outer._table)
        self.ends: list[Trie] = []
        self.visit(Value(value.gaps, value.node, END, root=True), node)

    def visit(self, state: State, node: Trie) -> None:
        for parse in state.parses():
            if parse is not END:
                super().visit(parse, node)
            elif node.children:
                self.ends.append(node)
