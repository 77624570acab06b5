"""What a single token can find out about a value or an object, in terms that name no schema.

A token seldom reaches past a bracket and a few bytes of a key. So most positions of a new schema
look to every token like positions of earlier ones, and take their masks.
"""

from collections.abc import Hashable
from typing import NamedTuple

from structgen.cursor.state import StateTable
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.regex.spellings import BACKSLASH
from structgen.schema.array_form import ArrayForm
from structgen.schema.escapes import escapable_at, escapes_of
from structgen.schema.forms import Entries, Form, Node, ScalarForm, WordsForm
from structgen.schema.object_form import ObjectForm
from structgen.vocabulary.index import TokenIndex
from structgen.vocabulary.trie import Trie

_FIRST_SUBSETS, _MOST_SUBSETS = 256, 2048
_FEW_WORDS = 3
_MAX_DEPTH = 8  # arrays, one inside another, that an outline describes


def outline(node: Node, table: StateTable, depth: int = 0) -> int | None:
    """Equal for nodes of any schema that no token tells apart before the value ends. None if that
    cannot be said briefly.
    """
    found: int | None = table.by_form.get(node, 0)
    if found == 0:
        if node.anything:  # It holds itself, and only its strings can differ, by what they ban.
            parts: list[Hashable] = [True, *[f for f in node.forms if isinstance(f, ScalarForm)]]
        else:
            parts = [_of_form(form, table, depth) for form in node.forms]
        found = table.by_form[node] = None if None in parts else table.common_key((Node, *parts))
        table.size += 0.2
    return found


def _of_form(form: Form, table: StateTable, depth: int) -> Hashable:
    if isinstance(form, ScalarForm):
        return form
    if isinstance(form, WordsForm):
        return tuple(form.texts) if len(form.texts) <= _FEW_WORDS else None
    if form.checks:
        return None
    if isinstance(form, ArrayForm):
        return rest_of_array(form, 0, table, depth) if depth < _MAX_DEPTH else None
    assert isinstance(form, ObjectForm)
    names, start = NameGroups.of(form, table), (0, 0, form.all_owed)
    if not names.are_opaque:
        return None
    keys = next_keys(
        names.after_mark, form.next_names(*start), bool(form.next_extras(*start)), form
    )
    return ObjectForm, form.can_close(*start), keys


def rest_of_array(form: ArrayForm, count: int, table: StateTable, depth: int = 0) -> Hashable:
    """The outline of the items after the first `count`, or None."""
    if form.unique or form.contains or len(form.slots) > 1 or not form.slots[0]:
        return None
    item, reach = outline(form.slots[0][0].node, table, depth + 1), table.index.most_items + 1
    if item is None:
        return None
    return ArrayForm, item, min(max(form.low - count, 0), reach), min(form.high - count, reach)


def next_keys(starts: "Starts", allowed: int, free: bool, form: ObjectForm) -> Hashable:
    """The outline of the keys that may come next, if the form's names `are_opaque`."""
    if not free:
        return tuple([node for node, names in starts if names & allowed])
    key = form.usable_extras[0].key
    return (key, next_keys(starts, allowed, False, form)) if form.escapable else key


# A node for each text that begins a key, with the names that it begins, as bits.
Starts = list[tuple[Trie, int]]


class NameGroups:
    """What a token can learn about an object's names.

    They `are_opaque` if no token holds a whole key of the object that it could write: neither a
    name, nor another key with the comma before it and the colon after it.
    """

    def __init__(self, form: ObjectForm, index: TokenIndex) -> None:
        self._form, self._index = form, index
        self._shared: set[Hashable] = set()
        self.are_opaque = not form.taken.within_a_token(index)
        if extras := form.usable_extras:
            alike = len(extras) == 1 and extras[0].key.endless and not form.is_counted
            self.are_opaque &= alike and not index.spans_key
        self.after_mark, self._spelled = _starts(form, index.after_mark)

    @staticmethod
    def of(form: ObjectForm, table: StateTable) -> "NameGroups":
        found: NameGroups | None = table.by_form.get(form)
        if found is None:
            found = table.by_form[form] = NameGroups(form, table.index)
            table.size += 1
        return found

    @lazy
    def at_quote(self) -> Starts:
        """For a token that starts at the key's quote. A name that it spells out has a node too."""
        starts, spelled = _starts(self._form, self._index.after_quote)
        return starts + spelled

    @lazy
    def exact(self) -> int:
        """The required names, and those that a token spells out after a comma."""
        return self._form.required | sum({bit for _, bit in self._spelled})

    @lazy
    def inexact(self) -> set[int]:
        """Groups of the others. A token shows only whether any of a group is left."""
        return {names & ~self.exact for _, names in self.after_mark} - {0}

    def is_shared(self, keys: Hashable, table: StateTable) -> bool:
        """Whether outputs share the states after these keys. The first subsets to come are kept,
        and then some that come again: the rare ones would fill the cache.
        """
        if keys not in self._shared:
            count = len(self._shared) - len(self._form.names)
            if count < _FIRST_SUBSETS or (count < _MOST_SUBSETS and table.recurs((self, keys))):
                self._shared.add(keys)
        return keys in self._shared


def _starts(form: ObjectForm, texts: Trie) -> tuple[Starts, Starts]:
    """For the texts that end inside a name, and for those that spell one out."""
    if not form.escapable and texts.children.keys().isdisjoint(form.initials):
        return [(texts, -1)], []
    by_text = {texts: -1}
    inside, ending = reach(form.entries, 0, texts)
    for node, index in inside:
        by_text[node] = by_text.get(node, 0) | 1 << index
    return list(by_text.items()), [(node, 1 << index) for node, index in ending]


class Reach(NamedTuple):
    """Where a trie's texts lead in some names. Each node comes with a name's index."""

    inside: list[tuple[Trie, int]]  # a text ends here, before the name does
    ending: list[tuple[Trie, int]]  # this is the name's closing quote


def reach(entries: Entries, depth: int, root: Trie) -> Reach:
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
