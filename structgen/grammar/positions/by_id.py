"""Tokens that are matched by id and not by text: special ones, and those that a tag names."""

from collections.abc import Collection, Iterator

from structgen.cursor.source import ParsedConstraint
from structgen.cursor.state import State, union
from structgen.cursor.tags.spans import after_token, next_parses
from structgen.cursor.tags.tokens import AtToken, Token
from structgen.grammar.positions.splits import TokenGroup
from structgen.grammar.positions.store import MaskStore, TokenSet
from structgen.vocabulary.mask import Mask


class TokensById:
    """One grammar's tokens that a walk over the vocabulary's text cannot judge.

    `markers` are the special tokens whose names appear in the constraint's fixed text.
    `special_tokens` adds those that it asks for by id, and so has all that an output may hold.
    """

    def __init__(self, parsed: ParsedConstraint, named: Collection[int], store: MaskStore) -> None:
        self._store = store
        self._texts = store.index.texts
        self._takes_ids = parsed.takes_ids
        self._counts_tokens = parsed.counts_tokens
        names = store.index.special_names
        self.markers = store.index.specials_in(parsed.fixed_text)
        self.special_tokens = self.markers | {i: names[i] for i in named if i in names}
        self._ends = store.pool.vocabulary.eos_token_ids
        self._nameless = [i for i in named if not self._texts[i] and i not in self._ends]
        self._masks: dict[Token, Mask] = {}
        # Whether a text token always leads where its bytes do.
        self.by_text = not (parsed.takes_ids or parsed.counts_tokens)

    def take(self, state: State, token_id: int) -> State | None:
        """The state after a token of any kind, or None if it is not allowed."""
        following = None
        if text := self._texts[token_id]:
            following = state.feed(text)
        elif name := self.markers.get(token_id):
            following = union([parse.take_marker(name) for parse in next_parses(state)])
        elif token_id not in self._nameless:
            return None
        if following and self._counts_tokens:
            following = after_token(following)
        if self._takes_ids:
            return union([following, *(parse.take_token(token_id) for parse in next_parses(state))])
        return following

    def options(self, state: State) -> Iterator[tuple[TokenSet, State]]:
        """The allowed tokens that a walk over the text misses, each set with the state after it."""
        for token_id in self.markers:
            if following := self.take(state, token_id):
                yield self._store.single(token_id), following
        for parse in next_parses(state) if self._takes_ids else ():
            if isinstance(parse, AtToken):
                yield self._mask_of(parse.format), parse.next

    def suspects(self) -> Collection[int]:
        """Under a limit in tokens, those that end inside a character must be checked one by one."""
        return self._store.index.fragments if self._counts_tokens else ()

    def _mask_of(self, format: Token) -> Mask:
        if format not in self._masks:
            store = self._store
            if format.negated:
                specials = TokenGroup([*self.markers, *self._nameless])
                words = store.words([Mask(store.pool.text_words), specials], format.ids)
            else:
                words = store.words([TokenGroup([i for i in format.ids if i not in self._ends])])
            self._masks[format] = store.mask_of(words)
        return self._masks[format]
