"""Positions between JSON's tokens: before a value, a key, a comma, a colon or a bracket."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import reduce
from math import inf

from structgen.cursor.guard import Guard, Guarded, Verdict
from structgen.cursor.names import AnyKey, BeforeKey, Name, NameAmongMany
from structgen.cursor.outlines import NameGroups, next_keys, outline, rest_of_array
from structgen.cursor.scalars import QUOTE, UNSPELLED, Recorder, Scalar
from structgen.cursor.spacing import Gaps, Mark, Place
from structgen.cursor.state import (
    COMMON,
    Signature,
    State,
    StateTable,
    Stretch,
    Union,
    union,
    with_count,
)
from structgen.cursor.words import DistinctWord, JsonWord, Word
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.schema import numbers
from structgen.schema.array_form import ArrayForm, Hits
from structgen.schema.forms import Form, Node, NumberForm, Option, ScalarForm, WordsForm
from structgen.schema.object_form import FEW_NAMES, Extra, ObjectForm
from structgen.schema.taken import NO_CONTAINERS, NONE, Rivals, Taken, TakenContainers
from structgen.schema.values import canonical

# No output has this many bytes, so no completion goes through a value that needs more.
_MAX_COMPLETION = 1 << 22
COMMA, COLON = b",:"
OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT = b"[]{}"


class Value(Place):
    """Before a value. With `distinct`, the value must differ from those that `next` has taken.

    It follows a comma or a colon, unless it is the `root` or the `opening` item of an array.
    """

    def __init__(
        self,
        gaps: Gaps,
        node: Node,
        following: State,
        distinct: bool = False,
        root: bool = False,
        opening: bool = False,
    ) -> None:
        self.gaps = gaps
        self.opening = opening
        self.space = gaps.elsewhere if opening else gaps.after_separator
        self.node = node
        self.next = following
        self.distinct = distinct
        self.spaced = not root

    @lazy
    def _opened(self) -> dict[int, State | None]:
        return {}

    def local(self) -> Hashable:
        return self if self.distinct else (self.node, self.spaced, self.opening)

    def followed_by(self, following: State) -> State:
        return Value(self.gaps, self.node, following, False, not self.spaced, self.opening)

    def signature(self, table: StateTable) -> Signature:
        key, detail = table.key(self.next), self.next.detail
        if self.distinct or (value := outline(self.node, table)) is None:
            return (self.node, key, self.distinct, self.spaced, self.opening), detail
        detail = None if detail is None else (self.node, *detail)
        return (key, Value, value, self.gaps, self.opening, self.spaced), detail

    @property
    def first(self) -> Iterable[int]:
        return self.node.starting

    def take(self, byte: int) -> State | None:
        forms = self.node.starting.get(byte, ())
        if byte in b"[{":
            if not self.distinct:
                return self._open(byte, forms)
            if byte not in self._opened:  # each token that follows a comma asks again
                self._opened[byte] = self._open(byte, forms)
            return self._opened[byte]
        if len(forms) == 1:
            return self._enter(forms[0], byte)
        return union([self._enter(form, byte) for form in forms])

    def _enter(self, form: Form, byte: int) -> State | None:
        if isinstance(form, WordsForm):
            word = self._word(form)
            return word and word.step(byte)
        assert isinstance(form, ScalarForm)
        scalar = self._scalar(form)
        if form.quoted:
            return scalar if scalar.has_ending() else None
        return scalar.step(byte)

    def _open(self, bracket: int, forms: Sequence[Form]) -> State | None:
        """All the forms share one guard, so that their readings can still merge inside it."""
        if not (self.distinct or any(form.checks for form in forms)):
            return union([self._inside(form, self.next) for form in forms])
        inner = union([self._inside(form, Verdict(form.checks)) for form in forms])
        items = self.next if self.distinct and isinstance(self.next, Items) else None
        guard, opener = Guard(self.next, items is not None), bytes((bracket,))
        rivals = items.containers.after(opener) if items else NONE
        return inner and Guarded(guard, inner, opener, rivals, forms=tuple(forms)).if_open()

    def _inside(self, form: Form, following: State) -> State | None:
        if isinstance(form, ArrayForm):
            return self._items(form, following).opened()
        assert isinstance(form, ObjectForm)
        return Members(self.gaps, form, 0, 0, form.all_owed, NONE, following, b'"}')

    def _items(self, form: ArrayForm, following: State) -> "Items":
        return Items(self.gaps, form, 0, (0,) * len(form.contains), NONE, following)

    def _word(self, form: WordsForm) -> Word | None:
        if not self.distinct:
            return JsonWord(form, form.entries, self.next)
        word = DistinctWord(form, form.entries, self.next)
        return word if word.is_open() else None

    def _scalar(self, form: ScalarForm) -> Scalar:
        if not (self.distinct and isinstance(self.next, Recorder)):
            return Scalar(form, form.lexeme.start, 0, self.next)
        rivals: Rivals = self.next.taken.after(b'"') if form.quoted else self.next.taken
        form = form.distinct
        return Scalar(form, form.lexeme.start, 0, self.next, b"", rivals)

    def stretches(self) -> Iterator[Stretch]:
        """The start of a completion through each form that has one, the shortest first."""
        for form in self.node.forms:
            if form.cost > _MAX_COMPLETION:
                break
            stretch: Stretch | None
            if isinstance(form, WordsForm):
                word = self._word(form)
                stretch = word.stretch() if word else None
            elif isinstance(form, ScalarForm):
                scalar = self._scalar(form)
                stretch = scalar.stretch() if form.quoted or scalar.lex.first else None
                stretch = stretch and (b'"' * form.quoted + stretch[0], stretch[1])
            else:
                stretch = self._into_container(form)
            if stretch:
                yield stretch

    def _into_container(self, form: Form) -> Stretch | None:
        """It never leads to a union of readings, since one of those may nest without end."""
        bracket = b"[" if isinstance(form, ArrayForm) else b"{"
        if form.checks or self.distinct:
            state = self._open(bracket[0], (form,))
            if isinstance(state, Guarded) and type(state.inner) is Union:
                rest = state.stretch()
                return (bracket + rest[0], rest[1]) if rest and rest[1].completion() else None
            state = state if state and state.completion() else None
        elif isinstance(form, ArrayForm):
            state = self._items(form, self.next).opened_cheaply()
        else:
            state = self._inside(form, self.next)
        return (bracket, state) if state else None

    def onward(self) -> Stretch | None:
        return next(self.stretches(), None)

    def is_open(self) -> bool:
        """Whether a value is left that is not taken."""
        if any(isinstance(form, ScalarForm) and form.endless for form in self.node.forms):
            return True
        return any(self.take(byte) for byte in self.first)


class Items(Place, Recorder):
    """After an item of an array.

    If the items must all differ, `taken` holds those so far. `containers` holds the arrays and
    objects among them again, to be matched while the next one is written.
    """

    first = (COMMA, CLOSE_ARRAY)

    def __init__(
        self,
        gaps: Gaps,
        form: ArrayForm,
        count: int,
        hits: Hits,
        taken: Taken,
        following: State,
        containers: TakenContainers = NO_CONTAINERS,
    ) -> None:
        self.gaps = gaps
        self.space = gaps.elsewhere
        self.form = form
        self.count = count
        self.hits = hits
        self.taken = taken
        self.next = following
        self.containers = containers

    def local(self) -> Hashable:
        return self.form, self.count, self.hits, self.taken.key()

    def followed_by(self, following: State) -> State:
        place = self.gaps, self.form, self.count, self.hits
        return Items(*place, self.taken, following, self.containers)

    def _with(self, taken: Taken, containers: TakenContainers) -> "Items":
        return Items(self.gaps, self.form, self.count, self.hits, taken, self.next, containers)

    def record(self, text: bytes, form: ScalarForm | None) -> State | None:
        texts = [text]
        if form and form.quoted:
            texts = [b'"%s"' % text]
        elif isinstance(form, NumberForm) and text.isascii():
            texts = [spelling + b'"' for spelling in numbers.spellings(text, self.form.fractions)]
        elif text[:1] in (b"[", b"{") and UNSPELLED not in text:
            if (same := _canonical(text)) in self.taken:
                return None
            return self._with(self.taken.add(same), self.containers.add(text))
        return self._with(reduce(Taken.add, texts, self.taken), self.containers)

    def forgetting(self) -> State:
        return self._with(NONE, NO_CONTAINERS)

    def opened(self) -> State | None:
        can_close = self.form.can_close(self.count, self.hits)
        item = self._any_item(opening=True) if self._opens_apart else self._item
        return union((item, Mark(self.space, CLOSE_ARRAY, self.next) if can_close else None))

    @property
    def _opens_apart(self) -> bool:
        """Whether the first item has other whitespace before it than the rest."""
        return self.gaps.after_separator is not self.space

    def opened_cheaply(self) -> State | None:
        """Only the reading with the shortest completion. Another one could nest without end."""
        if self.form.can_close(self.count, self.hits):
            return Mark(self.space, CLOSE_ARRAY, self.next)
        return self._cheapest_item(self._opens_apart)

    def _values(self, opening: bool) -> Iterator[tuple[Option, Value]]:
        form = self.form
        count = form.next_count(self.count)
        for option, hits in form.moves(self.count, self.hits):
            if not form.contains or form.way_out(count, hits)[0] < inf:
                after = Items(self.gaps, form, count, hits, self.taken, self.next, self.containers)
                yield option, Value(self.gaps, option.node, after, form.unique, opening=opening)

    def _open_ones(self, values: Iterable[Value]) -> Iterable[Value]:
        return filter(Value.is_open, values) if self.taken.size else values

    @lazy
    def _item(self) -> State | None:
        return self._any_item(opening=False)

    def _any_item(self, opening: bool) -> State | None:
        return union(self._open_ones(value for _, value in self._values(opening)))

    def take(self, byte: int) -> State | None:
        if byte == COMMA:
            return self._item
        closes = byte == CLOSE_ARRAY and self.form.can_close(self.count, self.hits)
        return self.next if closes else None

    def onward(self) -> Stretch | None:
        if self.form.can_close(self.count, self.hits):
            return b"]", self.next
        item = self._cheapest_item(opening=False)
        return (b",", item) if item else None

    def _cheapest_item(self, opening: bool) -> Value | None:
        tick()
        form = self.form
        wanted = form.way_out(self.count, self.hits)[1]
        # The wanted items may all be taken. Then another helps only if it adds to some count.
        fills = self.count < max(form.low, len(form.slots) - 1)
        values = [pair for pair in self._values(opening) if fills or pair[0].meets]
        values.sort(key=lambda pair: pair[0] != wanted)
        if not values:
            return None
        # The last needs no test: if it is used up too, it has no completion.
        *preferred, last = (value for _, value in values)
        return next(iter(self._open_ones(preferred)), last)

    def signature(self, table: StateTable) -> Signature:
        form, key = self.form, table.key(self.next)
        count, taken, parent = self.count, self.taken.key(), table.identity(self.next)
        detail = with_count(count, (form, parent) if parent else None)
        if rest := rest_of_array(form, count, table):
            return (key, rest, self.gaps), detail
        reach = count + table.index.most_items
        if count >= len(form.slots) - 1:
            if count >= form.low and reach + form.owing < form.high:
                count = -1
            elif reach < form.low and not form.contains:
                count = -2
        if self.taken.size and form.endless:
            strings = self.taken.after(b'"')
            taken, detail = strings.within_a_token(table.index), None
        elif taken is self.taken:
            detail = None
        return (form, count, self.hits, taken, key), detail


class Members(Place, BeforeKey):
    """In an object, before one of the bytes in `first`: by default, after a member.

    `taken` is empty until the object has a key that the schema does not name. From then on it
    holds those keys and all of the schema's names, each with its closing quote.
    """

    first = b""

    def __init__(
        self,
        gaps: Gaps,
        form: ObjectForm,
        gone: int,
        count: int,
        owed: int,
        taken: Taken,
        following: State,
        first: bytes = b",}",
    ) -> None:
        self.gaps = gaps
        self.space = gaps.after_separator if first == b'"' else gaps.elsewhere
        self.form = form
        self.progress = (gone, count, owed)
        self.taken = taken
        self.next = following
        self.first = first

    def local(self) -> Hashable:
        return self.form, self.progress, self.taken.key(), self.first

    def followed_by(self, following: State) -> State:
        return Members(self.gaps, self.form, *self.progress, self.taken, following, self.first)

    def take(self, byte: int) -> State | None:
        if byte not in self.first:
            return None
        if byte == CLOSE_OBJECT:
            return self.next if self.form.can_close(*self.progress) else None
        if byte == QUOTE:
            return self._key()
        if not self.has_key():
            return None
        state = Members(self.gaps, self.form, *self.progress, self.taken, self.next, b'"')
        state.allowed, state._outlook, state._place = self.allowed, self._outlook, self._place
        return state

    def has_key(self) -> bool:
        if self.allowed:
            return True
        extras = self.form.next_extras(*self.progress)
        return bool(extras and (extras[0].key.endless or self._key()))

    def name(self) -> Name | None:
        form, allowed = self.form, self.allowed
        if allowed.bit_count() > FEW_NAMES:
            return NameAmongMany(form, form.entries, self)
        return Name(form, form.entries_of(allowed), self) if allowed else None

    def _key(self) -> State | None:
        form = self.form
        if not (extras := form.next_extras(*self.progress)):
            return self.name()
        if form.takes_any_key and self.allowed and not self.taken.size:
            return AnyKey(self, b"", 0, len(form.names))
        return union([self.name(), *map(self.free_key, extras)])

    @property
    def rivals(self) -> Taken:
        return self.taken if self.taken.size else self.form.taken

    def free_key(self, extra: Extra) -> Scalar | None:
        form = extra.key
        key = Scalar(form, form.lexeme.start, 0, FreeKey(self, extra), b"", self.rivals)
        return key if form.endless or key.has_ending() else None

    def after(self, option: Option, gone: int, taken: Taken) -> Value:
        _, count, owed = self.progress
        progress = (gone, self.form.next_count(count), owed & ~option.meets)
        return Value(
            self.gaps, option.node, Members(self.gaps, self.form, *progress, taken, self.next)
        )

    def named(self, index: int, options: Sequence[Option]) -> Mark | None:
        gone = self.form.passing(self.progress[0], index)
        if len(options) == 1:
            return Mark(self.gaps.elsewhere, COLON, self.after(options[0], gone, self.taken))
        value = union([self.after(option, gone, self.taken) for option in options])
        return Mark(self.gaps.elsewhere, COLON, value) if value else None

    def onward(self) -> Stretch | None:
        tick()
        form = self.form
        if CLOSE_OBJECT in self.first and form.can_close(*self.progress):
            return b"}", self.next
        if COMMA in self.first:
            at_key = self.take(COMMA)
            return (b",", at_key) if at_key else None
        choice = form.next_choice(*self.progress)
        key: State | None
        if choice and choice[0] is not None:
            key = self.named(choice[0], (choice[1],))
            return (b'"' + form.texts[choice[0]], key) if key else None
        key = (choice and self.free_key(choice[1])) or self._key()
        return (b'"', key) if key else None

    def signature(self, table: StateTable) -> Signature:
        form, first, detail = self.form, self.first, self._place or self.place(table)
        outlook = self._outlook or self.outlook(table)
        if COMMA in first:
            return outlook, detail
        if outlook[0] is form:
            groups = NameGroups.of(form, table).at_quote if form.keeps_skipped else ()
            left = [not self.allowed & names for _, names in groups]
            return (form, outlook, first, *left), detail
        extras = form.next_extras(*self.progress)
        starts = [] if extras and not form.escapable else NameGroups.of(form, table).at_quote
        keys = next_keys(starts, self.allowed, bool(extras), form)
        if extras:
            return (*self.after_free_key(table), first, keys), detail
        base = outlook[0] if CLOSE_OBJECT in first else COMMON
        return (base, Members, self.gaps, first, CLOSE_OBJECT in first and outlook[2], keys), detail


class FreeKey(Recorder):
    """What follows a key that the object does not name. The output is never in this state."""

    first = ()

    def __init__(self, members: Members, extra: Extra) -> None:
        self.members = members
        self.extra = extra

    def record(self, text: bytes, form: ScalarForm | None) -> State:
        members = self.members
        value = members.after(
            self.extra.option, members.progress[0], members.rivals.add(text + b'"')
        )
        return Mark(members.gaps.elsewhere, COLON, value)

    def unrecorded(self) -> State:
        """`record` without taking the key. The mask walk tests tokens that repeat it apart."""
        members = self.members
        value = members.after(self.extra.option, members.progress[0], members.taken)
        return Mark(members.gaps.elsewhere, COLON, value)

    def signature(self, table: StateTable) -> Signature:
        place = self.members.place(table)
        signature = self.members.after_free_key(table)
        if signature[0] is self.members.form:
            signature = self.extra, signature
        return signature, place and (self.extra, *place)

    def step(self, byte: int) -> None:
        return None

    def stretch(self) -> None:
        return None


def _canonical(text: bytes) -> bytes:
    try:
        return canonical(text)
    except ValueError:  # a completion put its stand-in in the middle of a character
        return text
