"""Forced text as the tokens that the model would have written."""

import codecs
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from structgen.grammar.drafts import Drafts, DraftTables
from structgen.grammar.positions.compiled import CursorRecognizer
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore
from structgen.grammar.recognizer import Recognizer
from structgen.vocabulary.trie import Trie

Encode = Callable[[str], list[int]]

_CONTEXT = 2  # earlier tokens to encode along, since a tokenizer splits words by what precedes
_UNSETTLED = 2  # last tokens that the text after the forced part could still change
# Compact JSON has tokens such as `{"` and `":"`, which span a place where a space is usual.
_SPANS_A_GAP = re.compile(rb'[{\[:,]["{\[-]').search


class JumpForward:
    def __init__(self, store: MaskStore) -> None:
        self._store = store
        self._encoded: dict[tuple[Encode, tuple[int, ...], bytes], list[int]] = store.table()
        self._drafts: dict[Encode, DraftTables] = {}

    def drafts(self, recognizer: CursorRecognizer, encode: Encode) -> Drafts:
        if (tables := self._drafts.get(encode)) is None:
            tables = self._drafts[encode] = DraftTables(self._store, partial(self._spell, encode))
        return tables.at(recognizer, recognizer._grammar.parsed.fixed_text)

    def tokens(
        self,
        recognizer: Recognizer,
        forced: bytes,
        before: Sequence[int],
        encode: Encode,
    ) -> list[int]:
        """Stops where the model has a choice of spelling that could change what it writes next.

        One is at the end, if a token that reaches past the forced text is allowed. The other is
        at compact JSON's punctuation: a model that is used to spaces writes `":` and then `"`,
        and one that finds `":"` in its output goes on to open strings where it means null.
        """
        store, recent = self._store, tuple(i for i in before[-_CONTEXT:] if i >= 0)
        token_ids = self._spell(encode, recent, forced)
        texts = [store.index.texts[i] or b"" for i in token_ids]
        starts = [0, *accumulate(map(len, texts))]
        if b'": ' not in forced:  # as a tool call's opening has, which the model was trained on
            for count, text in enumerate(texts):
                if _SPANS_A_GAP(text):
                    return token_ids[:count]
        for count in range(max(len(token_ids) - _UNSETTLED, 0), len(token_ids)):
            tail = forced[starts[count] :]
            nodes = store.index.trie.along(tail)
            if len(nodes) == len(tail) and self._reaches_past(recognizer, forced, nodes[-1]):
                return token_ids[:count]
        return token_ids

    def _spell(self, encode: Encode, recent: tuple[int, ...], text: bytes) -> list[int]:
        key = (encode, recent, text)
        token_ids = self._encoded.get(key)
        if token_ids is None:
            token_ids = self._encoded[key] = self._encode(recent, text, encode)
            self._store.charge(2 * ENTRY_BYTES + 10 * len(text))
        return token_ids

    def _encode(self, recent: tuple[int, ...], forced: bytes, encode: Encode) -> list[int]:
        decode = self._store.pool.vocabulary.decode
        for context in (decode(recent), b""):
            try:
                text = codecs.getincrementaldecoder("utf-8")().decode(context + forced)
            except UnicodeDecodeError:
                continue
            token_ids = encode(text)
            ends = [0, *accumulate(len(decode([i])) for i in token_ids)]
            if len(context) in ends:
                token_ids = token_ids[ends.index(len(context)) :]
                # A tokenizer that normalises gives other text back; then nothing is skipped.
                return token_ids if forced.startswith(decode(token_ids)) else []
        return []

    def _reaches_past(self, recognizer: Recognizer, text: bytes, node: Trie) -> bool:
        """Whether a token below the node can follow the text."""
        if not node.children or not recognizer.advance_bytes(text):
            return False
        try:
            return any(
                child.values or self._reaches_past(recognizer, bytes((byte,)), child)
                for byte, child in node.children.items()
                if _may_follow(recognizer, byte)
            )
        finally:
            recognizer.rollback(1)


def _may_follow(recognizer: Recognizer, byte: int) -> bool:
    if not recognizer.advance_bytes(bytes((byte,))):
        return False
    recognizer.rollback(1)
    return True
