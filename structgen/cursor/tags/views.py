"""Keys for the states of a tag that leave out all that no single token can reach.

A token cannot pass through a literal that holds three bytes in a row which no token has. So the
states before `</parameter>` have one mask, whatever tool they are in and whatever tools may follow.
"""

from abc import abstractmethod
from collections.abc import Hashable
from weakref import WeakKeyDictionary

import numpy as np

from structgen.cursor.state import COMMON, END, Detail, Signature, State, StateTable, Union
from structgen.vocabulary.index import TokenIndex

_MAX_STATES = 64  # that one view looks into. Loops with no such literal in them have no end.
_MAX_LITERALS, _MAX_BYTES = 1 << 13, 128  # of those whose reach is remembered


class Viewer:
    """Finds the views of states: common keys for what a token can see from there."""

    def __init__(self, table: StateTable) -> None:
        self.horizon = table.horizon
        self.reach = _reach_in(table.index)
        self._key = table.common_key
        self._steps = _MAX_STATES

    def of(self, state: State | None) -> int | None:
        """None where a token may reach a state that has no view."""
        if isinstance(state, Viewable):
            if state.view == 0:
                self._steps -= 1
                seen = state.look(self) if self._steps > 0 else None
                state.view = self._key(seen) if isinstance(seen, tuple) else seen
            return state.view
        if type(state) is Union:
            views = frozenset(map(self.of, state.parts))
            return None if None in views else self._key((Union, views))
        return COMMON if state is END else None


class Viewable(State):
    view: int | None = 0  # until it is found

    @abstractmethod
    def look(self, viewer: Viewer) -> tuple[Hashable, ...] | int | None:
        """What makes its view, or another state's view if it has the same.

        States with one view have one mask, and so have states that differ only in leading to them.
        """

    def signed(self, table: StateTable, own: tuple[Hashable, ...], detail: Detail) -> Signature:
        """The signature that all grammars share, or else the state's `own`."""
        view = Viewer(table).of(self) if self.view == 0 else self.view
        if view is None:
            return own, detail
        return (view, Viewable), None if detail is None else (own, *detail)


def below(following: State, table: StateTable) -> Detail:
    """A short detail that stands for a state that has its key."""
    parent = table.identity(following)
    return (parent,) if parent else None


class _Reach(dict[bytes, bytes | None]):
    """By a literal, its shortest start that no token holds. None if one may hold all of it."""

    def __init__(self, index: TokenIndex) -> None:
        texts = [*filter(None, index.texts), *index.special_names.values()]
        data = np.frombuffer(b"".join(texts), dtype=np.uint8).astype(np.uint32)
        owners = np.repeat(np.arange(len(texts), dtype=np.int32), list(map(len, texts)))
        codes = (data[:-2] << 16 | data[1:-1] << 8 | data[2:])[owners[:-2] == owners[2:]]
        self._trigrams = frozenset(code.to_bytes(3) for code in np.unique(codes).tolist())

    def __missing__(self, text: bytes) -> bytes | None:
        ends = (n for n in range(3, len(text) + 1) if text[n - 3 : n] not in self._trigrams)
        found = text[:end] if (end := next(ends, 0)) else None
        if len(self) >= _MAX_LITERALS:
            self.clear()
        if len(text) <= _MAX_BYTES:
            self[text] = found
        return found


_reaches: WeakKeyDictionary[TokenIndex, _Reach] = WeakKeyDictionary()


def _reach_in(index: TokenIndex) -> _Reach:
    if (reach := _reaches.get(index)) is None:
        reach = _reaches[index] = _Reach(index)
    return reach
