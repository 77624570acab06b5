"""Positions inside a key that the object names, and which names a single token can tell apart."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from structgen.cursor.state import END, End, Signature, State, StateTable
from structgen.cursor.words import Escape, JsonWord, Word
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.schema.forms import Option
from structgen.schema.object_form import FEW_NAMES, ObjectForm
from structgen.vocabulary.trie import Trie


class BeforeKey(State):
    """What a `Name` needs from the position before its opening quote."""

    form: ObjectForm
    progress: tuple[int, int, int]

    @lazy
    def allowed(self) -> int:
        """The names that may come next, as bits."""
        return self.form.next_names(*self.progress)

    @abstractmethod
    def named(self, index: int, options: Sequence[Option]) -> State | None:
        """The state after the name's closing quote."""

    @abstractmethod
    def outlook(self, table: StateTable) -> Signature:
        """What a token can depend on, once it has passed the key that comes next."""


class Name(JsonWord):
    """Part of the way through a key that the object names. Each of the entries may come next."""

    next: BeforeKey

    def finish(self, index: int) -> State | None:
        members = self.next
        return members.named(index, members.form.next_values(index, *members.progress))

    def cost(self, entry: tuple[bytes, int]) -> float:
        """A key that is required anyway adds nothing to the document."""
        form, index = self.next.form, entry[1]
        if form.required >> index & 1:
            return 0
        return len(form.texts[index]) + form.members[index][0].node.cost

    def signature(self, table: StateTable) -> Signature:
        outlook, detail = self.next.outlook(table)
        indices = [index for _, index in self.entries[self.start : self.end]]
        return (Name, outlook, self.depth, *indices), detail


class NameAmongMany(Name):
    """A `Name` over all of the form's entries, whether or not they may come next.

    It saves listing thousands of names for each key, and becomes a `Name` once few are left.
    """

    source: ObjectForm

    def narrowed(self, start: int, end: int, depth: int) -> Word | None:
        form, members = self.source, self.next
        allowed = members.allowed
        if end - start <= FEW_NAMES:
            entries = [entry for entry in self.entries[start:end] if allowed >> entry[1] & 1]
            return Name(form, entries, members, depth=depth) if entries else None
        if not allowed & form.bits_between(start, end):
            return None
        return NameAmongMany(form, self.entries, members, start, end, depth)

    @property
    def plain_first(self) -> Iterator[int]:
        return (byte for byte in super().plain_first if self.step(byte))

    def rests(self) -> Iterator[tuple[bytes, int]]:
        allowed = self.next.allowed
        return (rest for rest in super().rests() if allowed >> rest[1] & 1)

    def finish(self, index: int) -> State | None:
        return super().finish(index) if self.next.allowed >> index & 1 else None

    def signature(self, table: StateTable) -> Signature:
        outlook, detail = self.next.outlook(table)
        allowed = self.next.allowed & self.source.bits_between(self.start, self.end)
        return (NameAmongMany, outlook, self.depth, allowed), detail


class _Ended(End):
    def __init__(self, index: int) -> None:
        self.index = index


class _AnyName(JsonWord):
    def finish(self, index: int) -> State:
        return _Ended(index)


class Reach(NamedTuple):
    """Where a trie's texts lead, starting from some of a form's entries."""

    inside: list[tuple[Trie, int, int]]  # a text that ends inside `entries[start:end]`
    ending: list[tuple[Trie, int]]  # the node at a name's closing quote, and the name's index


def reach(form: ObjectForm, start: int, end: int, depth: int, root: Trie) -> Reach:
    found = Reach([], [])
    pending: list[tuple[State, Trie]] = [
        (_AnyName(form, form.entries, END, start, end, depth), root)
    ]
    while pending:
        tick()
        state, node = pending.pop()
        for byte in node.children.keys() & state.first:
            child, after = node.children[byte], state.step(byte)
            for each in after.alternatives() if after else ():
                if isinstance(each, _Ended):
                    found.ending.append((child, each.index))
                    continue
                if child.values:
                    found.inside.extend((child, word.start, word.end) for word in _words(each))
                if child.children:
                    pending.append((each, child))
    return found


def _words(state: State) -> list[Word]:
    if isinstance(state, Escape):
        return [option.word for option in state.options]
    assert isinstance(state, Word)
    return [state]


class NameGroups(NamedTuple):
    """What a token that holds a comma can learn about the names that may follow it.

    It can spell out those in `exact`, which also holds the required ones. Of the others, it can
    only ask whether any in one of the `groups` is left. All are sets of bits.
    """

    exact: int
    groups: tuple[int, ...]


def name_groups(form: ObjectForm, table: StateTable) -> NameGroups:
    found: NameGroups | None = table.by_form.get(form)
    if found is None:
        exact, trie = form.required, table.index.after_comma
        by_text = {trie: -1}  # the empty text starts every name
        if form.escapable or not trie.children.keys().isdisjoint(form.initials):
            inside, ending = reach(form, 0, len(form.entries), 0, trie)
            for _, index in ending:
                exact |= 1 << index
            for node, start, end in inside:
                by_text[node] = by_text.get(node, 0) | form.bits_between(start, end)
        groups = {group & ~exact for group in by_text.values()} - {0}
        found = table.by_form[form] = NameGroups(exact, tuple(sorted(groups)))
        table.size += 1
    return found
