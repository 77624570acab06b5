"""Positions inside a key that the object names."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence

from structgen.cursor.outlines import NameGroups, next_keys, outline
from structgen.cursor.spacing import Gaps, Mark
from structgen.cursor.state import COMMON, Detail, Signature, State, StateTable, Stretch, Union
from structgen.cursor.words import JsonWord, Word
from structgen.lazy import lazy
from structgen.schema.forms import Option
from structgen.schema.object_form import FEW_NAMES, Extra, ObjectForm
from structgen.schema.taken import Taken


class BeforeKey(State):
    """A position between an object's members, as its keys' states and signatures need it."""

    form: ObjectForm
    progress: tuple[int, int, int]
    taken: Taken
    gaps: Gaps
    next: State
    _outlook: tuple[Hashable, ...] | None = None
    _after_free_key: tuple[Hashable, ...] | None = None
    _place: Detail = ()  # until it is found
    _finished: tuple[int, Mark | None] = -1, None  # a signature finds what the next step needs

    @lazy
    def allowed(self) -> int:
        """The names that may come next, as bits."""
        return self.form.next_names(*self.progress)

    def finish(self, index: int) -> Mark | None:
        """The state after a name's closing quote, if the name may come next."""
        finished = self._finished
        if finished[0] != index:
            if not self.allowed >> index & 1:
                return None
            options = self.form.next_values(index, *self.progress)
            finished = self._finished = index, self.named(index, options)
        return finished[1]

    @abstractmethod
    def named(self, index: int, options: Sequence[Option]) -> Mark | None:
        """`finish`, with only these options for the value."""

    @abstractmethod
    def name(self) -> "Name | None":
        """The state after the opening quote of a key that the object names."""

    @abstractmethod
    def free_key(self, extra: Extra) -> State | None:
        """The state after the opening quote of any other key."""

    def after_free_key(self, table: StateTable) -> tuple[Hashable, ...]:
        """The signature of the colon after a key that is no name, and of all that follows it."""
        if self._after_free_key is None:
            form, outlook = self.form, self._outlook or self.outlook(table)
            value = outlook[0] is not form and outline(form.usable_extras[0].option.node, table)
            self._after_free_key = (
                (outlook[0], Extra, value, *outlook[1:]) if value else (form, outlook)
            )
        return self._after_free_key

    def place(self, table: StateTable) -> Detail:
        """The object, and how far it has come."""
        if self._place == ():
            if self.next.key is None:
                table.key(self.next)
            parent = table.identity(self.next) if self._is_shared(table) else None
            place = self.form, self.progress, self.taken.added, self.gaps, parent
            self._place = place if parent else None
        return self._place

    def _is_shared(self, table: StateTable) -> bool:
        form, taken = self.form, self.taken
        if taken.size:
            if taken.recurs is None:
                taken.recurs = bool(taken.added) and table.recurs((form, taken.added))
            if not taken.recurs:
                return False
        elif not (table.sharing and form.keeps_skipped):
            return True
        return NameGroups.of(form, table).is_shared((self.progress[0], taken.added), table)

    def outlook(self, table: StateTable) -> tuple[Hashable, ...]:
        """The signature after a member. It starts with the form, unless the keys are opaque."""
        if self._outlook is None:
            form, progress = self.form, self.progress
            names = NameGroups.of(form, table)
            if not names.are_opaque or (self.taken.size and self.taken.within_a_token(table.index)):
                self._outlook = self.past_name(table)
            else:
                closes, free = form.can_close(*progress), bool(form.next_extras(*progress))
                keys = next_keys(names.after_mark, self.allowed, free, form)
                self._outlook = table.key(self.next) if closes else COMMON, self.gaps, closes, keys
        return self._outlook

    def past_name(self, table: StateTable) -> tuple[Hashable, ...]:
        """What a token can depend on, once it has passed the key that comes next.

        Optional keys can be written in exponentially many subsets. For masks to be shared, this
        keeps only what a token that holds the next comma could find out about them.
        """
        form, (gone, count, _) = self.form, self.progress
        progress: Hashable = self.progress
        taken: Hashable = None
        if form.keeps_skipped:
            names = NameGroups.of(form, table)
            # Two are counted, since the token may finish one of them before its comma.
            left = [min((self.allowed & each).bit_count(), 2) for each in names.inexact]
            progress = (gone & names.exact, count, *left)
        if self.taken.size:
            if all(extra.key.endless for extra in form.usable_extras):
                taken = self.taken.within_a_token(table.index)
            else:
                taken = self.taken.added or self.taken
        return form, progress, taken, table.key(self.next)


class Name(JsonWord):
    """Part of the way through a key that the object names. Each of the entries may come next."""

    next: BeforeKey

    def finish(self, index: int) -> State | None:
        return self.next.finish(index)

    def cost(self, entry: tuple[bytes, int]) -> float:
        return self.next.form.cost_of_name(entry[1])

    def _left(self) -> int:
        """The names that are still possible, as bits."""
        return sum([1 << index for _, index in self.entries[self.start : self.end]])

    def stretch(self) -> Stretch | None:
        form = self.next.form
        following = self.finish(index := form.cheapest_name(self._left()))
        return (form.texts[index][self.depth :], following) if following else None

    def signature(self, table: StateTable) -> Signature:
        members, depth, closed = self.next, self.depth, table.index.closed
        place, entries = members.place(table), self.entries[self.start : self.end]
        detail = place and (entries[0][1], depth, *place)
        if members.form.escapable:
            indices = [index for _, index in entries]
            return (members.past_name(table), Name, depth, *indices), detail
        base = COMMON
        rests: list[Hashable] = []
        for text, index in entries:
            rests.append(rest := text[depth:])
            if rest in closed and (after := members.finish(index)):
                rests.append(key := table.key(after.next))
                base = max(base, key)
        return (base, Name, *rests), detail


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

    def _left(self) -> int:
        return self.next.allowed & self.source.bits_between(self.start, self.end)

    @property
    def plain_first(self) -> Iterator[int]:
        return (byte for byte in super().plain_first if self.step(byte))

    def rests(self) -> Iterator[tuple[bytes, int]]:
        allowed = self.next.allowed
        return (rest for rest in super().rests() if allowed >> rest[1] & 1)

    def signature(self, table: StateTable) -> Signature:
        place = self.next.place(table)
        signature = self.next.past_name(table), NameAmongMany, self.depth, self._left()
        return signature, place and (self.start, *place)


class AnyKey(Union):
    """A name or else a free key, after `text`, with which one of `entries[start:end]` begins.

    The two readings are made only for what the text alone cannot answer.
    """

    def __init__(self, members: BeforeKey, text: bytes, start: int, end: int) -> None:
        self.next = members
        self.text, self.start, self.end = text, start, end

    @lazy
    def parts(self) -> tuple[State, ...]:
        members = self.next
        starts = members.name(), members.free_key(members.form.usable_extras[0])
        found = (each.feed(self.text) if each and self.text else each for each in starts)
        return tuple(filter(None, found))

    def feed(self, data: bytes) -> State | None:
        members = self.next
        entries, (head, quote, rest) = members.form.entries, data.partition(b'"')
        text = self.text + head + quote
        start = bisect_left(entries, (text,), self.start, self.end)
        if start < self.end and entries[start][0].startswith(text):
            if not quote:
                end = bisect_left(entries, (text + b"\xff",), start, self.end)
                return AnyKey(members, text, start, end)
            state = members.finish(entries[start][1])
            return state.feed(rest) if state and rest else state
        return super().feed(data)

    def signature(self, table: StateTable) -> Signature:
        members, text, index = self.next, self.text, table.index
        place, free = members.place(table), members.after_free_key(table)
        base = free[0]
        rests: list[Hashable] = []
        if type(base) is not int or index.closed_with_escapes:
            return super().signature(table)
        # Otherwise the names are opaque, so that no token ends one from its start.
        for name, bit in members.form.entries[self.start : self.end] if text else ():
            if (rest := name[len(text) :]) in index.closed:
                after = members.finish(bit)
                rests += rest, (key := table.key(after.next) if after else None)
                base = base if key is None else max(base, key)
        echoed = text if text in index.quoted else None
        return (base, AnyKey, *free, echoed, *rests), place and (text, *place)
