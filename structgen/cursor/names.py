"""Positions inside a key that the object names, and which names a single token can tell apart."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from structgen.cursor.state import Signature, State, StateTable
from structgen.cursor.words import JsonWord, Word
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.regex.spellings import BACKSLASH
from structgen.schema.escapes import escapable_at, escapes_of
from structgen.schema.forms import Entries, Option
from structgen.schema.object_form import FEW_NAMES, ObjectForm
from structgen.vocabulary.index import TokenIndex
from structgen.vocabulary.trie import Trie

_MOST_SHARED_SUBSETS = 2048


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

    It saves listing the names for each key, and becomes a `Name` once few are left.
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


class Reach(NamedTuple):
    """Where a trie's texts lead in some names. Each node comes with a name's index."""

    inside: list[tuple[Trie, int]]  # a text ends here, before the name does
    ending: list[tuple[Trie, int]]  # this is the name's closing quote


def reach(form: ObjectForm, entries: Entries, depth: int, root: Trie) -> Reach:
    """Follow each name from `depth` on, in each of its spellings."""
    found = Reach([], [])
    for text, index in entries:
        tick()
        pending = [(root, depth)]
        for node, start in pending:
            for offset in range(start, len(text)):
                if BACKSLASH in node.children and (character := escapable_at(text, offset)):
                    for escape in escapes_of(character):
                        passed, ends = _along_escape(node, escape)
                        found.inside.extend((each, index) for each in passed if each.values)
                        pending += ((each, offset + len(character)) for each in ends)
                    if character[0] == BACKSLASH:
                        break
                if (child := node.children.get(text[offset])) is None:
                    break
                node = child
                if offset + 1 == len(text):
                    found.ending.append((node, index))
                elif node.values:
                    found.inside.append((node, index))
    return found


def _along_escape(root: Trie, escape: bytes) -> tuple[list[Trie], list[Trie]]:
    """All nodes along an escape, with hex digits in either case, and those at its end."""
    passed, level = [], [root]
    for offset, byte in enumerate(escape):
        cases = (byte, byte - 0x20) if offset > 1 and byte in b"abcdef" else (byte,)
        level = [node.children[each] for node in level for each in cases if each in node.children]
        passed += level
    return passed, level


class NameGroups:
    """What a token can learn about the names that may come next, as sets of bits.

    One that holds the comma before a key can spell out the names in `exact`, which also holds
    the required ones. Of the others it only shows whether any is left in each of `after_comma`.
    `at_quote` are the same groups for a token that starts after the comma.
    """

    def __init__(self, form: ObjectForm, index: TokenIndex) -> None:
        spelled, groups = _groups(form, index.after_comma)
        self.exact = form.required | sum(spelled)
        self.after_comma = sorted({group & ~self.exact for group in groups} - {0})
        spelled, groups = _groups(form, index.after_quote)
        self.at_quote = sorted(spelled | groups)
        self._shared: set[int] = set()
        self._most_shared = len(form.names) + _MOST_SHARED_SUBSETS

    @staticmethod
    def of(form: ObjectForm, table: StateTable) -> "NameGroups":
        found: NameGroups | None = table.by_form.get(form)
        if found is None:
            found = table.by_form[form] = NameGroups(form, table.index)
            table.size += 1
        return found

    def is_shared(self, gone: int) -> bool:
        """Whether outputs share the states after these keys. Only the first subsets to come are
        kept: the common ones come early, and the rare ones would fill the cache."""
        if len(self._shared) < self._most_shared:
            self._shared.add(gone)
        return gone in self._shared


def _groups(form: ObjectForm, starts: Trie) -> tuple[set[int], set[int]]:
    """The bit of each name that a text spells out, and the set of names that each text starts."""
    by_text = {starts: -1}
    if not form.escapable and starts.children.keys().isdisjoint(form.initials):
        return set(), {-1}
    inside, ending = reach(form, form.entries, 0, starts)
    for node, index in inside:
        by_text[node] = by_text.get(node, 0) | 1 << index
    return {1 << index for _, index in ending}, set(by_text.values())
