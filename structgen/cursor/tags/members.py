"""The members of an object and the items of an array, in markup."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from math import inf
from typing import Protocol

from structgen.cursor.scalars import Recorder, Scalar
from structgen.cursor.state import Signature, State, StateTable, union
from structgen.cursor.tags.formats import (
    EMPTY,
    NOTHING,
    Before,
    Format,
    InLiteral,
    Literals,
)
from structgen.cursor.tags.guarded import Item, Seen
from structgen.cursor.tags.patterns import plain
from structgen.cursor.tags.raw import spelled_key
from structgen.cursor.tags.spans import Span
from structgen.schema.array_form import ArrayForm, Hits
from structgen.schema.forms import Node, Option, ScalarForm
from structgen.schema.object_form import Extra, ObjectForm
from structgen.schema.taken import Taken
from structgen.tool_formats.styles import Member, Style

Progress = tuple[int, int, int]


class Parts(Protocol):
    """The formats of one schema in one style, as `markup.Markup` builds them."""

    style: Style
    gap: Span
    comma: Format
    separator: Format  # with the gap after it

    def value(self, node: Node, member: Member | None, key: str = "") -> Format: ...

    def distinct_items(self, node: Node) -> list[Item]: ...

    def free_keys(self, extra: Extra, member: Member) -> list[ScalarForm]: ...

    def before_key(self, form: ObjectForm, member: Member) -> Format: ...


def key_spaces(style: Style, form: ObjectForm, member: Member) -> tuple[bytes, ...]:
    """What a key may start with. Past a gap that takes a space, any key at all would need a walk
    through half the vocabulary, so there the space is part of the key.
    """
    is_part = style.spaces_keys and member is style.member and form.usable_extras
    return (b"", b" ") if is_part else (b"",)


def members_of(markup: Parts, form: ObjectForm, member: Member) -> "_Members":
    taken = form.taken
    if len(key_spaces(markup.style, form, member)) > 1:
        taken = reduce(Taken.add, (b" " + text for text in form.texts), taken)
    return _Members(markup, form, member, (0, 0, form.all_owed), taken, True)


@dataclass(unsafe_hash=True)
class _Members(Format):
    """The rest of an object. `taken` holds its names, and the other keys so far."""

    markup: Parts
    form: ObjectForm
    member: Member
    progress: Progress
    taken: Taken
    first: bool

    in_markup = True

    def __post_init__(self) -> None:
        self.nullable = self.ends = self.form.can_close(*self.progress)
        self.cost = 0 if self.nullable else self.form.cost

    def _opened(self, keys: Format, following: State) -> State | None:
        markup, opener = self.markup, _opener(self.member)
        if not self.first and markup.style.separator:
            gap = markup.before_key(self.form, self.member)
            return markup.comma.starts(gap.enter(opener.enter(keys.enter(following))))
        return keys.starts(following) if opener is EMPTY else opener.starts(keys.enter(following))

    def _in_each_quotes(self) -> list["_Members"]:
        """Each key has its own choice of quotes."""
        if not self.member.quoted:
            return [self]
        return [replace(self, member=each) for each in self.markup.style.nested if each.quoted]

    def starts(self, following: State) -> State | None:
        states = [each._next_member(following) for each in self._in_each_quotes()]
        return union(
            [*states, _last_comma(self.markup, self.nullable and not self.first, following)]
        )

    def _next_member(self, following: State) -> State | None:
        entries, extras = self.form.next_keys(*self.progress)
        if entries or any(self.markup.free_keys(extra, self.member) for extra in extras):
            return self._opened(_Keys(self, None), following)
        return None

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        return [part for each in self._in_each_quotes() for part in each._parts()]

    def _parts(self) -> Iterable[tuple[Hashable, float]]:
        markup, form = self.markup, self.form
        frame = _opener(self.member).cost + markup.separator.cost + 1 + markup.style.spaces_keys
        members: list[tuple[Hashable, float]] = []
        for name, options in zip(form.names, form.members, strict=True):
            values = (
                markup.value(node, self.member, name) for node, _ in options if node.cost < inf
            )
            members += (
                (value, frame + len(name.encode(errors="replace")) + value.cost) for value in values
            )
        for extra in form.usable_extras:
            for key in markup.free_keys(extra, self.member):
                value = markup.value(extra.option.node, self.member)
                members += ((part, frame + key.measure() + value.cost) for part in (key, value))
        return _with_owed(members, form.low + form.all_owed.bit_count())

    def cheapest_member(self) -> int | Extra | None:
        member = self.form.next_choice(*self.progress)
        if member is None:
            return None
        if member[0] is not None:
            return member[0]
        return member[1] if self.markup.free_keys(member[1], self.member) else None

    def cheapest(self, following: State) -> State | None:
        member = self.cheapest_member()
        return None if member is None else self._opened(_Keys(self, member), following)

    def after(self, option: Option, gone: int, key: str | bytes, following: State) -> State:
        """`key` is bytes if the object does not name it."""
        _, count, owed = self.progress
        progress = (gone, self.form.next_count(count), owed & ~option.meets)
        if isinstance(key, str):
            taken, name = self.taken, key
        else:
            spaces = key_spaces(self.markup.style, self.form, self.member)
            key = key.removeprefix(spaces[-1])
            taken = reduce(Taken.add, (space + key + b'"' for space in spaces), self.taken)
            name = key.decode(errors="replace")
        rest = _Members(self.markup, self.form, self.member, progress, taken, False)
        return self.markup.value(option.node, self.member, name).enter(rest.enter(following))


def _last_comma(markup: Parts, may_close: bool, following: State) -> State | None:
    return markup.separator.starts(following) if may_close and markup.style.like_source else None


@cache
def _opener(member: Member) -> Format:
    return plain(member.opener)


@dataclass(unsafe_hash=True)
class _Keys(Literals):
    """The keys that may come next, or `only` one of them."""

    members: _Members
    only: int | Extra | None

    def _parts(self, following: State) -> Iterable[State | None]:
        members, only = self.members, self.only
        markup, form = members.markup, members.form
        entries, extras = form.next_keys(*members.progress)
        indices = [index for _, index in entries if only is None or index == only]
        if indices:
            spelled = ((spelled_key(form.names[i], members.member), i) for i in indices)
            spaces = key_spaces(markup.style, form, members.member)
            names = [(space + text, i) for text, i in spelled if text for space in spaces]
            yield InLiteral(self, sorted(names), following)
        for extra in extras:
            for key in markup.free_keys(extra, members.member) if only in (None, extra) else ():
                after = _AfterFreeKey(members, extra, following)
                state = Scalar(key, key.lexeme.start, 0, after, b"", members.taken)
                yield state if state.has_ending() else None

    def starts(self, following: State) -> State:
        return union(self._parts(following)) or NOTHING.enter(following)

    def after(self, index: int, following: State) -> State | None:
        members = self.members
        form, name = members.form, members.form.names[index]
        gone = form.passing(members.progress[0], index)
        options = form.next_values(index, *members.progress)
        return union([members.after(option, gone, name, following) for option in options])

    def cost_after(self, index: int) -> float:
        """A key that is required anyway adds nothing."""
        form = self.members.form
        return -inf if form.required >> index & 1 else form.members[index][0].node.cost


class _AfterFreeKey(Recorder):
    """What follows a key that the object does not name. The output is never in this state."""

    first = ()

    def __init__(self, members: _Members, extra: Extra, following: State) -> None:
        self.members = members
        self.extra = extra
        self.next = following

    def record(self, text: bytes, form: ScalarForm | None) -> State:
        members = self.members
        return members.after(self.extra.option, members.progress[0], text, self.next)

    def signature(self, table: StateTable) -> Signature:
        """It has no view, since the mask of the key before it depends on the keys so far."""
        key: Hashable = table.key(self.next)
        return (self.members, self.extra, key), self.next.detail

    def step(self, byte: int) -> None:
        return None

    def stretch(self) -> None:
        return None


@dataclass(unsafe_hash=True)
class Items(Format):
    """The rest of an array."""

    markup: Parts
    form: ArrayForm
    count: int
    hits: Hits
    first: bool
    taken: Seen

    in_markup = True

    def __post_init__(self) -> None:
        self.nullable = self.ends = self.form.can_close(self.count, self.hits)
        self.cost = 0 if self.nullable else self.form.cost

    def starts(self, following: State) -> State | None:
        comma = _last_comma(self.markup, self.nullable and not self.first, following)
        return union((self._item(None, following), comma))

    def parts(self) -> Iterable[tuple[Hashable, float]] | None:
        markup, form = self.markup, self.form
        if form.unique:
            return None
        values = (markup.value(node, None) for node in form.children() if node.cost < inf)
        items = [(value, markup.separator.cost + value.cost) for value in values]
        return _with_owed(items, bool(form.contains) * (form.low + form.owing))

    def cheapest(self, following: State) -> State | None:
        return self._item(self.form.way_out(self.count, self.hits)[1], following)

    def _item(self, only: Option | None, following: State) -> State | None:
        markup, form, states = self.markup, self.form, []
        count = form.next_count(self.count)
        separated = markup.style.separator and not self.first
        for option, hits in form.moves(self.count, self.hits):
            if only not in (None, option) or form.way_out(count, hits)[0] == inf:
                continue
            rest = partial(Items, markup, form, count, hits, False)
            if form.unique:
                after = partial(_after_item, rest, following)
                items = markup.distinct_items(option.node)
                state = union([item.distinct(self.taken, after) for item in items])
            else:
                item, then = markup.value(option.node, None), rest(Seen()).enter(following)
                state = item.enter(then) if separated else item.starts(then)
            states.append(state and markup.separator.starts(state) if separated else state)
        return union(states)


def _with_owed(
    parts: Sequence[tuple[Hashable, float]], owed: int
) -> Iterable[tuple[Hashable, float]]:
    """`owed` parts may have to be any of these, where the cheapest have been used up."""
    others = owed * max((weight for _, weight in parts), default=0)
    return ((part, others + weight) for part, weight in parts)


def _containers(parse: State) -> Iterator[Hashable]:
    """The arrays and objects in markup that are open, the innermost first."""
    state: State | None = parse
    while state is not None:
        state = state.alternatives()[0]
        if isinstance(state, Before) and isinstance(state.format, _Members | Items):
            yield state.format
        elif isinstance(state, InLiteral) and isinstance(state.source, _Keys):
            yield state.source
        elif isinstance(state, _AfterFreeKey):
            yield state
        state = getattr(state, "next", None) or getattr(state, "place", None)


def is_in_markup(parse: State) -> bool:
    return any(_containers(parse))


def is_before_argument(parse: State) -> bool:
    """Whether the parse is at a key of the outermost object, or at the markup that opens one."""
    containers = list(_containers(parse))
    return len(containers) == 1 and isinstance(containers[0], _Keys | _AfterFreeKey)


def argument_named(parse: State, byte: int) -> str | None:
    """The key of the outermost object that the byte ends, if it ends one."""
    if not is_before_argument(parse):
        return None
    if isinstance(parse, InLiteral) and isinstance(parse.source, _Keys):
        ended = (index for rest, index in parse.rests() if rest == bytes((byte,)))
        return next((parse.source.members.form.names[index] for index in ended), None)
    if isinstance(parse, Scalar) and parse.text and parse.form.quote == bytes((byte,)):
        return parse.text.decode(errors="replace").removeprefix(" ")
    return None


def _after_item(rest: Callable[[Seen], Items], following: State, taken: Seen) -> State:
    items = rest(taken)
    return items.markup.gap.enter(items.enter(following))
