"""Drafts for a step that starts before the last token is known.

For a position, this is a table from each token that is likely to be sampled there to the tokens
that the grammar expects after it. The model verifies drafts under their masks, so the table may be
incomplete or wrong, and then only saves fewer passes.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product

from structgen.cursor.scalars import Scalar
from structgen.cursor.spacing import BLANKS
from structgen.cursor.state import State
from structgen.grammar.positions.compiled import CursorRecognizer
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore
from structgen.limits import tick
from structgen.vocabulary.trie import Trie

Drafts = Mapping[int, Sequence[int]]
# The tokens of a text that follows the given tokens.
Spell = Callable[[tuple[int, ...], bytes], Sequence[int]]

_MAX_TEXT = 96  # bytes, which is more than a step's drafts hold
_MAX_BRANCHES = 24  # next bytes, tokens or readings that are still a choice among fixed texts
_DIGITS = frozenset(b"123456789")
_SPACE, _NEWLINE, _BACKSLASH = b" \n\\"
_MARKERS = re.compile(r"<[^<>\0]{1,40}>").findall
# Tokens that end free text or a gap, of which a position may allow too many to try them all.
_ENDINGS = (
    *map(b"".join, product((b"", b'"', b'."'), (b",", b"}", b"}}", b"]", b"},", b"],", b"]}"))),
    *(b'"}\n', b'"}}\n', b"}\n", b"}}\n", b"]}\n", b'",\n', b",\n", b">\n", b"\n"),
    *(b' "', b'":', b'{"', b' {"', b" [", b' ["', b' [{"', b" true", b" false", b" null"),
)


class DraftTables:
    def __init__(self, store: MaskStore, spell: Spell) -> None:
        self._store = store
        self._spell = spell
        self._tables: dict[Hashable, dict[int, Sequence[int]]] = store.table()
        self._texts: dict[Hashable, bytes] = store.table()
        self._endings = [i for text in _ENDINGS for i in self._tokens_of(text)]

    def at(self, recognizer: CursorRecognizer, fixed_text: str) -> Drafts:
        """`fixed_text` is the grammar's, whose markers may end free text."""
        state = recognizer.state
        # What follows a value does not depend on its length so far.
        whole = state.next if type(state) is Scalar else state
        key = state.key, whole.key, whole.detail
        if (table := self._tables.get(key)) is None:
            markers = (
                i for name in set(_MARKERS(fixed_text)) for i in self._tokens_of(name.encode())
            )
            choices = islice(_longest_tokens(state, self._store.index.trie), _MAX_BRANCHES)
            candidates = dict.fromkeys((*choices, *self._endings, *markers))
            found = ((token_id, self._after(recognizer, token_id)) for token_id in candidates)
            table = {}
            # Too many readings are no fault before the model has chosen the way to them.
            with suppress(OverflowError):
                table.update(entry for entry in found if entry[1])
            self._tables[key] = table
            self._store.charge(ENTRY_BYTES * (2 + len(table)))
        return table

    def _tokens_of(self, text: bytes) -> Sequence[int]:
        nodes = self._store.index.trie.along(text)
        if len(nodes) == len(text) and nodes[-1].values:
            return nodes[-1].values
        special = self._store.pool.vocabulary.special_tokens.get(text.decode())
        return () if special is None else (special,)

    def _after(self, recognizer: CursorRecognizer, token_id: int) -> Sequence[int]:
        tick()
        state = recognizer.following(token_id)
        if state is None or state.key == recognizer.state.key:
            return ()
        last = (self._store.index.texts[token_id] or b">")[-1]
        key = state.key, state.detail, last
        if (text := self._texts.get(key)) is None:
            text = self._texts[key] = _usual_text(state, last)
            self._store.charge(ENTRY_BYTES + len(text))
        return self._spell((token_id,), text) if text else ()


def _longest_tokens(state: State, node: Trie, is_first: bool = True) -> Iterator[int]:
    """Where a few fixed texts may follow, the longest token that starts each."""
    tick()
    first = set(state.plain_first)
    if len(first) > _MAX_BRANCHES or first >= _DIGITS:
        return
    for byte in sorted(first & node.children.keys() - {_BACKSLASH, *(BLANKS if is_first else ())}):
        if following := state.step(byte):
            child = node.children[byte]
            longer = _longest_tokens(following, child, False) if child.children else iter(())
            yield from [*islice(longer, _MAX_BRANCHES)] or child.values[:1]


def _usual_text(state: State, last: int) -> bytes:
    """The text up to the next choice that is not one of whitespace. `last` is the byte before."""
    text = bytearray()
    while len(text) < _MAX_TEXT and _is_narrow(state) and (step := _usual_step(state, last)):
        last, state = step
        text.append(last)
        tick()
    # Tokenizers join a space to what follows it, unless that is a digit.
    return bytes(text if state.step(ord("1")) else text.rstrip(b" "))


def _is_narrow(state: State) -> bool:
    return not state.complete and len(state.alternatives()) <= _MAX_BRANCHES


def _usual_step(state: State, last: int) -> tuple[int, State] | None:
    """Models write `", "` and `": "`, and put markup on lines of its own."""
    if last in b",:" and (following := state.step(_SPACE)):
        return _SPACE, following
    visible = [*islice(_steps(state, (b for b in state.plain_first if b not in BLANKS)), 2)]
    blanks = dict(_steps(state, iter(BLANKS)))
    if not visible:
        return blanks.popitem() if len(blanks) == 1 else None
    if _NEWLINE in blanks and last != _NEWLINE and (last == ord(">") or visible[0][0] == ord("<")):
        return _NEWLINE, blanks[_NEWLINE]
    is_indented = last == _NEWLINE and _SPACE in blanks and visible[0][0] in b'"]}'
    return None if len(visible) > 1 or is_indented else visible[0]


def _steps(state: State, candidates: Iterator[int]) -> Iterator[tuple[int, State]]:
    for byte in dict.fromkeys(candidates):
        if following := state.step(byte):
            yield byte, following
