"""One request's position in its grammar, with the end-of-sequence ids."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from structgen.grammar.drafts import Drafts
from structgen.grammar.jump import JumpForward
from structgen.grammar.lookups import Node, node_inside
from structgen.grammar.positions.closing import ClosingRecognizer
from structgen.grammar.positions.compiled import CursorRecognizer
from structgen.grammar.positions.splits import TokenGroup
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore
from structgen.grammar.recognizer import Recognizer
from structgen.vocabulary.mask import Mask

_WORD_TYPES = (np.dtype(np.int32), np.dtype(np.uint32))
_NO_BITMASK = object()
_NODE_WEIGHT, _LINK_WEIGHT = 0.5, 0.1  # of a state, in memory


class Ends:
    """A request's end-of-sequence ids: allowed exactly where the constraint is complete."""

    def __init__(self, store: MaskStore, token_ids: frozenset[int]) -> None:
        self.store = store
        self.token_ids = token_ids
        self.text_ids = frozenset(i for i in token_ids if store.index.texts[i])
        self.alone = Mask(store.words([TokenGroup(list(token_ids))]), shared=True)
        self.size_bytes = self.alone.size_bytes + 200 * len(token_ids)

    def applied(self, mask: Mask, complete: bool) -> Mask:
        store = self.store
        key = (mask.id, self.token_ids, complete)
        result = store.with_ends.get(key)
        if result is None:
            words = mask.words | self.alone.words if complete else mask.words & ~self.alone.words
            if not mask.shared:
                return Mask(words)
            result = store.with_ends[key] = store.mask_of(words)
            store.charge(ENTRY_BYTES)
        return result


class Matcher:
    """Used by one thread at a time."""

    def __init__(
        self, recognizer: Recognizer, ends: Ends, jump: JumpForward, markers: Mapping[int, bytes]
    ) -> None:
        self._markers = markers
        self._recognizer = recognizer
        self._ends = ends
        self._jump = jump
        self._steps: list[int] = []  # the accepted text tokens, with -1 for bare bytes
        self._num_ends = 0
        # The step loop's usual case, a shared position, is served without a further call.
        self._plain = (
            recognizer if isinstance(recognizer, CursorRecognizer) and not ends.text_ids else None
        )
        self._masks = self._plain.cache.masks if self._plain else {}
        self._end_ids = ends.token_ids
        self._last_complete = self._last_with_ends = ends.alone
        self._checked: object = _NO_BITMASK

    def mask(self) -> Mask:
        """The tokens that may follow. Empty at a dead end."""
        return self._ready_mask() or self._with_ends(self._recognizer.mask())

    def _ready_mask(self) -> Mask | None:
        if self._num_ends:
            return self._ends.alone
        recognizer = self._plain
        if recognizer is None or len(recognizer.history) >= recognizer.plain_until:
            mask = self._recognizer.ready_mask()
            return mask and self._with_ends(mask)
        mask = self._masks.get(recognizer.state.key)
        if mask is None or not recognizer.state.complete:
            return mask
        if mask is not self._last_complete:  # Free text keeps its mask for many tokens.
            self._last_complete, self._last_with_ends = mask, self._ends.applied(mask, True)
        return self._last_with_ends

    def _with_ends(self, mask: Mask) -> Mask:
        complete = self._recognizer.is_complete()
        return self._ends.applied(mask, complete) if complete or self._ends.text_ids else mask

    def _node(self, mask: Mask) -> Node | None:
        """The node of this position, whose mask that is. If outputs share the position, this links
        the node before to it. Otherwise it has a node only inside a string or a number.
        """
        cursor = self._plain
        if cursor is None or len(cursor.history) >= cursor.plain_until or self._num_ends:
            return None
        state, cache, ends = cursor.state, cursor.cache, self._ends
        if mask.empty or self.steered:
            return None
        if state.transitions is None:
            return node_inside(state, mask, ends.store) if cursor.by_text else None
        node: Node | None = cache.nodes.get((state, ends))
        if node is None:
            inside = node_inside(state, mask, ends.store) if cursor.by_text else None
            node = cache.nodes[state, ends] = inside or Node(mask, state)
            cache.table.size += _NODE_WEIGHT
        if not self._steps:
            cache.nodes[ends] = node
        elif self._steps[-1] >= 0 and (before := cache.nodes.get((cursor.history[-1], ends))):
            size = len(before.after)
            before.link(self._steps[-1], node)
            cache.table.size += _LINK_WEIGHT * (len(before.after) - size)
        if cache.table.size > cache.charge_at:
            cache.charge()
        return node

    def _room_for_nodes(self) -> int:
        """For how many more steps the nodes that follow this position's hold."""
        assert self._plain
        return self._plain.plain_until - len(self._plain.history) - 1

    def _skip(self, token_ids: Sequence[int], node: Node) -> bool:
        """Step past tokens that lead to the node. False if that has left the cache since."""
        cursor = self._plain
        if cursor is None:
            return False
        state = node.state
        if state is not cursor.state and cursor.cache.nodes.get((state, self._ends)) is not node:
            return False
        cursor.skip(token_ids, state)
        self._steps += token_ids
        return True

    def fill_bitmask(self, bitmask: NDArray[np.int32], row: int) -> None:
        """Overwrite the row: bit t % 32 of word t // 32 is set if token t may follow."""
        if bitmask is not self._checked:
            bitmask = self._check(bitmask)
        (self._ready_mask() or self._with_ends(self._recognizer.mask())).fill(bitmask, row)

    def _check(self, bitmask: NDArray[np.int32]) -> NDArray[np.int32]:
        array = np.asarray(bitmask)  # a view, for a tensor on the CPU
        shape = self._ends.alone.words.shape
        if array.shape[1:] != shape or array.dtype not in _WORD_TYPES:
            raise ValueError(
                f"the bitmask must be int32 of shape [rows, {shape[0]}], "
                f"not {array.dtype} of shape {list(array.shape)}"
            )
        self._checked = array
        return array

    def accept_token(self, token_id: int) -> bool:
        """Step past the token. On False the position has not moved."""
        recognizer = self._plain
        if (
            recognizer
            and (transitions := recognizer.state.transitions)
            and token_id in transitions
            and not self._num_ends
            and len(recognizer.history) < recognizer.plain_until
        ):
            recognizer.history.append(recognizer.state)
            recognizer.state = transitions[token_id]
            self._steps.append(token_id)
            return True
        if type(token_id) is not int:
            token_id = token_id.__index__()
        if token_id in self._end_ids:
            if not self._recognizer.is_complete():
                return False
            self._num_ends += 1
        elif not self._num_ends and self._recognizer.advance(token_id):
            self._steps.append(token_id)
        else:
            return False
        return True

    def accept_bytes(self, data: bytes) -> bool:
        """Step past text that is only part of a token. It is one step for `rollback`."""
        if self._num_ends or not self._recognizer.advance_bytes(data):
            return False
        self._steps.append(-1)
        return True

    def validate_tokens(self, token_ids: Iterable[int]) -> int:
        """How many of the tokens would be accepted in turn. The position does not move."""
        count = 0
        for token_id in token_ids:
            if not self.accept_token(token_id):
                break
            count += 1
        self.rollback(count)
        return count

    def rollback(self, num_tokens: int) -> None:
        """Undo that many accepted tokens, end-of-sequence included."""
        accepted = len(self._steps) + self._num_ends
        if not 0 <= num_tokens <= accepted:
            raise ValueError(f"cannot roll back {num_tokens} tokens: {accepted} were accepted")
        num_steps = max(num_tokens - self._num_ends, 0)
        self._num_ends -= num_tokens - num_steps
        if num_steps:
            self._recognizer.rollback(num_steps)
            del self._steps[-num_steps:]

    def is_terminated(self) -> bool:
        """Whether an end-of-sequence id was accepted."""
        return self._num_ends > 0

    def is_complete(self) -> bool:
        """Whether the output satisfies the constraint if it ends here."""
        return self._recognizer.is_complete()

    @property
    def steered(self) -> bool:
        """Whether `close_on_limit` narrowed a mask, so that the answer may be cut short."""
        recognizer = self._recognizer
        return isinstance(recognizer, ClosingRecognizer) and recognizer.is_steered(
            self.is_terminated()
        )

    @property
    def steered_values(self) -> tuple[str, ...]:
        """The JSON pointers of the values that may be cut short. Empty unless `steered`.

        A regex, a choice or a grammar is one value, `""`. In a structural tag, `"/1/path"` is in
        the second value that follows a schema, such as a call's arguments, and `""` is the text
        around those. Each use reads the whole output again.
        """
        if not isinstance(self._recognizer, ClosingRecognizer):
            return ()
        return self._recognizer.steered_values(self._steps, self.is_terminated())

    def forced_tokens(self, encode: Callable[[str], list[int]], limit: int = 256) -> list[int]:
        """Tokens that the grammar forces, as the model would write them. The position stays."""
        forced = b"" if self._num_ends else self._recognizer.forced_bytes()
        if not forced or limit <= 0:
            return []
        # A parser may know a marker only by its id, and the model writes it so.
        for token_id, name in self._markers.items():
            if forced.startswith(name) and self.accept_token(token_id):
                try:
                    return [token_id, *self.forced_tokens(encode, limit - 1)]
                finally:
                    self.rollback(1)
        if not (forced := _before_markers(forced, self._markers.values())):
            return []
        token_ids = self._jump.tokens(self._recognizer, forced, self._steps, encode)[:limit]
        token_ids = token_ids[: self.validate_tokens(token_ids)]
        ends = (n for n, token_id in enumerate(token_ids) if token_id in self._ends.token_ids)
        return token_ids[: next(ends, None)]

    def _drafts(self, encode: Callable[[str], list[int]]) -> Drafts:
        """The tokens that are expected after each likely next token."""
        if isinstance(self._recognizer, CursorRecognizer):
            return {} if self._num_ends else self._jump.drafts(self._recognizer, encode)
        forced = self.forced_tokens(encode)
        return {forced[0]: forced[1:]} if forced[1:] else {}


def _before_markers(text: bytes, names: Iterable[bytes]) -> bytes:
    """As much of the text as neither holds a name, nor may go on to one."""
    for name in names:
        start = text.find(name[:1])
        while start >= 0 and not name.startswith(text[start : start + len(name)]):
            start = text.find(name[:1], start + 1)
        text = text if start < 0 else text[:start]
    return text
