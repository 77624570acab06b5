"""The positions that outputs share, as a graph in which a step is one lookup.

A host's own work leaves the processor's caches cold, so a step touches as few objects as it can.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import final

from structgen.cursor.scalars import Scalar
from structgen.cursor.state import END, State
from structgen.cursor.tags.spans import InSpan
from structgen.grammar.positions.store import MaskStore
from structgen.lazy import lazy
from structgen.regex.lexeme import Lex
from structgen.vocabulary.mask import Mask, pack

_CLASS_BYTES = 100  # for one token's entry
_BATCH = 64  # entries that are charged for at once


@final
class Node:
    """`after` has the steps that outputs have taken from here: by token or, if there are
    `classes`, by the token's class. It has none for an end-of-sequence id.
    """

    __slots__ = ("after", "classes", "complete", "mask", "state")

    def __init__(
        self,
        mask: Mask,
        state: State = END,
        classes: Mapping[int, Hashable] | Sequence[Hashable] | None = None,
    ) -> None:
        self.after: dict[Hashable, Node] = {}
        self.classes = classes
        self.complete = state.complete
        self.mask = mask
        self.state = state

    def following(self, token_id: int) -> "Node | None":
        return self.after.get(token_id if self.classes is None else self.classes[token_id])

    def link(self, token_id: int, following: "Node") -> None:
        self.after[token_id if self.classes is None else self.classes[token_id]] = following


class TokenClasses(dict[int, Hashable]):
    """Tokens that stay inside a lexeme and end in the same state of it are one class. Any other
    token is a class of its own.

    So a word that is new in a string takes the step that another word took, under any schema.
    """

    def __init__(self, store: MaskStore, lex: Lex, counted: bool, closers: bytes) -> None:
        self._store = store
        self._lex = lex
        self._counted = counted
        self._closers = closers
        self.still = object()  # the class that changes nothing
        self._names: dict[tuple[Lex, int], object] = {} if counted else {(lex, 0): self.still}

    @property
    def size_bytes(self) -> int:
        return _CLASS_BYTES * (len(self) + _BATCH)

    @lazy
    def still_tokens(self) -> Mask | None:
        """In running text, the ASCII tokens of the class `still`."""
        lex, store = self._lex, self._store
        if self._counted or not all(lex.step(byte) is lex for byte in b" eT."):
            return None
        stirring = [
            b for b in range(256) if b > 127 or b in self._closers or lex.step(b) is not lex
        ]
        return store.mask_of(store.pool.text_words & ~pack(store.index.holding(bytes(stirring))))

    def __missing__(self, token_id: int) -> Hashable:
        texts = self._store.index.texts
        if not 0 <= token_id < len(texts) or not (text := texts[token_id]):
            return token_id
        found: Hashable = token_id
        lex, chars = self._lex, 0
        for byte in text:
            if byte not in lex.moves:  # To find a move may be slow, so the matcher has to.
                return token_id
            if (following := lex.moves[byte]) is None or byte in self._closers:
                break
            chars += lex.counts
            lex = following
        else:
            found = self._names.setdefault((lex, chars * self._counted), object())
        if len(self) % _BATCH == 0:
            self._store.charge(_CLASS_BYTES * _BATCH)
        self[token_id] = found
        return found


def node_inside(state: State, mask: Mask, store: MaskStore) -> Node | None:
    """A node with classes, if the state is inside a lexeme whose text nothing depends on.

    It is for a grammar in which a token leads where its bytes do.
    """
    if type(state) is InSpan and not state.fresh:
        key = state.lex, state.form.counted, state.next.first_bytes
    elif type(state) is Scalar and state.text is None:
        key = state.lex, state.form.counted, b""
    else:
        return None
    table: dict[Hashable, TokenClasses] = store.only(_table_of_classes)
    if (classes := table.get(key)) is None:
        classes = table[key] = TokenClasses(store, *key)
    node = Node(mask, state, classes)
    node.after[classes.still] = node
    return node


def _table_of_classes(store: MaskStore) -> dict[Hashable, TokenClasses]:
    return store.table()
