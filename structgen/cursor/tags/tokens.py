"""Formats that take a token by its id, whatever its text."""

from collections.abc import Hashable, Iterable

from structgen.cursor.state import ByToken, Signature, State, StateTable, Stretch
from structgen.cursor.tags.formats import Format


class Token(Format):
    """One of the ids or, if `negated`, one that is none of them.

    `ends` says that it is an end-of-sequence token.
    """

    cost = 1

    def __init__(self, ids: Iterable[int], *, negated: bool = False, ends: bool = False) -> None:
        self.ids = frozenset(ids)
        self.negated = negated
        self.ends = ends

    def starts(self, following: State) -> State:
        return AtToken(self, following)

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        return ()


class AtToken(State):
    first = ()

    def __init__(self, format: Token, following: State) -> None:
        self.format = format
        self.next = following

    def step(self, byte: int) -> None:
        return None

    def take_token(self, token_id: int) -> State | None:
        return self.next if (token_id in self.format.ids) != self.format.negated else None

    def local(self) -> Hashable:
        return self.format

    def followed_by(self, following: State) -> State:
        return AtToken(self.format, following)

    def signature(self, table: StateTable) -> Signature:
        return (self.format, table.key(self.next)), self.next.detail

    def stretch(self) -> Stretch:
        return ByToken.of(self.format.ids, self.format.negated), self.next
