"""A schema's tree written in a style's markup, such as `<parameter=city>Oslo</parameter>`."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf

from structgen.cursor.scalars import Recorder, Scalar
from structgen.cursor.state import END, Signature, State, StateTable, union
from structgen.cursor.tags import raw
from structgen.cursor.tags.formats import (
    EMPTY,
    NOTHING,
    Before,
    Format,
    InLiteral,
    Literals,
    choice,
    literal,
    sequence,
)
from structgen.cursor.tags.spans import Span
from structgen.cursor.tags.styles import Style, Type
from structgen.cursor.tags.values import json_value
from structgen.errors import ConstraintError
from structgen.limits import tick
from structgen.regex import terms
from structgen.regex.patterns import pattern_of
from structgen.regex.quotes import Quote
from structgen.regex.strings import Spelling, Text
from structgen.schema.array_form import ArrayForm, Hits
from structgen.schema.forms import Form, Node, NumberForm, Option, ScalarForm, WordsForm
from structgen.schema.notes import Notes
from structgen.schema.object_form import Extra, ObjectForm
from structgen.schema.taken import Taken

# Keys that the schema does not name: nothing that any style's parser strips, or takes for markup.
_FREE_KEY = r"""[^\s\x00-\x1f<>"'\\:,{}\[\]&]+"""
_WORD_TYPES = {ord('"'): Type.STRING, ord("n"): Type.NULL}

Progress = tuple[int, int, int]


class Markup:
    """`root` is the format, and `texts` are its lexemes that need a backend.

    `gap` is the whitespace between members, and `space` that in JSON.
    """

    def __init__(self, style: Style, root: Node, gap: Text, space: Text, notes: Notes) -> None:
        self.style = style
        self.texts: dict[Text, None] = {}
        self.gap = Span(ScalarForm(gap, False), narrow=True)
        self.opener = literal(style.opener.encode())
        self.separator = sequence(literal(style.separator.encode()), self.gap)
        self.key_end = ord(style.key_end[0][0])
        self._space = space
        self._notes = notes
        self._contents: dict[Node, dict[Type, Format]] = {}
        self._values: dict[tuple[Node, str | None], Format] = {}
        self._keys: dict[Extra, ScalarForm] = {}
        self._pending: list[tuple[Node, ArrayForm | ObjectForm]] = []
        objects = [form for form in root.forms if isinstance(form, ObjectForm)]
        if objects and not style.brackets:
            self.root = choice(self._container(root, form) for form in objects)
        else:
            self.root = choice(self._content(root).values())
        for node, form in self._pending:
            self._prepare(node, form)

    def _prepare(self, node: Node, form: ArrayForm | ObjectForm) -> None:
        """Build now all that can be refused, or that needs a backend."""
        tick()
        if form.checks or (isinstance(form, ArrayForm) and form.unique):
            reason = "this is judged when the value closes, which only JSON allows"
            self._notes.refuse(node.pointer, reason)
        for child in form.children():
            self._content(child)
        if isinstance(form, ArrayForm):
            return
        for name, options in zip(form.names, form.members, strict=True):
            unfit = not name or name != name.strip() or chr(self.key_end) in name
            if unfit and options and options[0].node.cost < inf:
                reason = f"this style has no way to write the key {name!r}"
                raise ConstraintError(reason, pointer=options[0].node.pointer)
        for extra in form.usable_extras if "KEY" not in self.style.closer else ():
            assert isinstance(extra.key.lexeme, Text)
            lexeme = _free_key(extra.key.lexeme)
            key = ScalarForm(lexeme, True, extra.key.low, extra.key.high, self.key_end)
            if key.measure() < inf:
                self._keys[extra] = key
                self._need(lexeme)
        if _members(self, form).cheapest_member() is None and not form.can_close(
            0, 0, form.all_owed
        ):
            raise ConstraintError("this style cannot write the keys it needs", pointer=node.pointer)

    def _container(self, node: Node, form: ArrayForm | ObjectForm) -> Format:
        self._pending.append((node, form))
        if isinstance(form, ArrayForm):
            return sequence(self.gap, _Items(self, form, 0, (0,) * len(form.contains), True))
        return sequence(self.gap, _members(self, form))

    def _content(self, node: Node) -> dict[Type, Format]:
        """A value without what stands around it, by its type."""
        if node in self._contents:
            return self._contents[node]
        style, by_type = self.style, _by_type(node)
        misread = terms.NOTHING
        if style.guesses_types and not node.anything:
            numbers = (form for form in node.forms if isinstance(form, NumberForm))
            misread = raw.read_as(frozenset(by_type), all(form.shape.integer for form in numbers))
        elif style.guesses_types and not (style.types or style.item):
            by_type = {Type.STRING: by_type[Type.STRING]}  # any text is some value
        found = self._contents[node] = {}
        for kind, forms in by_type.items():
            if kind is Type.STRING:
                content = choice(self._string(form, misread) for form in forms)
            elif style.item and kind in (Type.ARRAY, Type.OBJECT):
                containers = (form for form in forms if isinstance(form, ArrayForm | ObjectForm))
                content = choice(self._container(node, form) for form in containers)
            else:
                content = json_value(forms, self._space)
                content = raw.padded(content) if style.trims_newlines else content
            before, after = style.brackets.get(kind, ("", ""))
            found[kind] = sequence(literal(before.encode()), content, literal(after.encode()))
        return found

    def _string(self, form: Form, misread: terms.Term) -> Format:
        if isinstance(form, WordsForm):
            return raw.raw_words(form.texts, misread, self.style.trims_newlines)
        assert isinstance(form, ScalarForm)
        return raw.raw_string(form, misread, self.style.trims_newlines, self._span)

    def _span(self, form: ScalarForm) -> Format:
        assert isinstance(form.lexeme, Text)
        format = Span(form, narrow=isinstance(form.lexeme, Quote))
        if format.cost == inf:
            return NOTHING
        self._need(form.lexeme)
        return format

    def _need(self, text: Text) -> None:
        if not isinstance(text, Quote):
            self.texts[text] = None

    def value(self, node: Node, key: str | None) -> Format:
        """A member from after the first byte of its key's end; with no key, a whole item."""
        style = self.style
        key = key if key is None or "KEY" in style.closer else ""
        if (node, key) not in self._values:
            if key is None:
                assert style.item
                *heads, head, closer = style.item
            else:
                *heads, head = (style.key_end[0][1:], *style.key_end[1:])
                closer = style.closer.replace("KEY", key)
            typed = (
                sequence(literal(head.replace("TYPE", style.types.get(kind, "")).encode()), content)
                for kind, content in self._content(node).items()
            )
            before = (part for text in heads for part in (literal(text.encode()), self.gap))
            self._values[node, key] = sequence(
                *before, choice(typed), literal(closer.encode()), self.gap
            )
        return self._values[node, key]

    def free_key(self, extra: Extra) -> ScalarForm | None:
        return self._keys.get(extra)


def _free_key(text: Text) -> Text:
    plain = pattern_of(_FREE_KEY, search=False).narrow
    return text.but(terms.both((text.term, plain)), Spelling.BARE, text.avoided)


def _by_type(node: Node) -> dict[Type, list[Form]]:
    found: dict[Type, list[Form]] = {}
    for form in node.forms:
        if isinstance(form, WordsForm):
            words: dict[Type, list[bytes]] = {}
            for text in form.texts:
                words.setdefault(_WORD_TYPES.get(text[0], Type.BOOLEAN), []).append(text)
            for kind, texts in words.items():
                found.setdefault(kind, []).append(part := WordsForm(texts))
                part.cost = part.measure()
        elif isinstance(form, ScalarForm):
            kind = Type.NUMBER if isinstance(form, NumberForm) else Type.STRING
            found.setdefault(kind, []).append(form)
        else:
            kind = Type.ARRAY if isinstance(form, ArrayForm) else Type.OBJECT
            found.setdefault(kind, []).append(form)
    return found


def _members(markup: Markup, form: ObjectForm) -> "_Members":
    return _Members(markup, form, (0, 0, form.all_owed), form.taken, True)


@dataclass(unsafe_hash=True)
class _Members(Format):
    """The rest of an object. `taken` holds its names, and the other keys so far."""

    markup: Markup
    form: ObjectForm
    progress: Progress
    taken: Taken
    first: bool

    def __post_init__(self) -> None:
        self.nullable = self.ends = self.form.can_close(*self.progress)
        self.cost = 0 if self.nullable else self.form.cost

    def _opened(self, keys: Format, following: State) -> State | None:
        markup = self.markup
        if not self.first and markup.style.separator:
            return markup.separator.starts(markup.opener.enter(keys.enter(following)))
        if markup.opener is EMPTY:
            return keys.starts(following)
        return markup.opener.starts(keys.enter(following))

    def starts(self, following: State) -> State | None:
        entries, extras = self.form.next_keys(*self.progress)
        if entries or any(map(self.markup.free_key, extras)):
            return self._opened(_Keys(self, None), following)
        return None

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        markup, form = self.markup, self.form
        frame = markup.opener.cost + markup.separator.cost + 1
        members: list[tuple[Hashable, float]] = []
        for name, options in zip(form.names, form.members, strict=True):
            values = (markup.value(node, name) for node, _ in options if node.cost < inf)
            members += (
                (value, frame + len(name.encode(errors="replace")) + value.cost) for value in values
            )
        for extra in form.usable_extras:
            if key := markup.free_key(extra):
                value = markup.value(extra.option.node, "")
                members += ((part, frame + key.measure() + value.cost) for part in (key, value))
        return _beyond_cost(self, members, form.low + form.all_owed.bit_count())

    def cheapest_member(self) -> int | Extra | None:
        member = self.form.next_choice(*self.progress)
        if member is None:
            return None
        if member[0] is not None:
            return member[0]
        return member[1] if self.markup.free_key(member[1]) else None

    def cheapest(self, following: State) -> State | None:
        member = self.cheapest_member()
        return None if member is None else self._opened(_Keys(self, member), following)

    def after(self, option: Option, gone: int, key: str | bytes, following: State) -> State:
        """`key` is bytes if the object does not name it."""
        _, count, owed = self.progress
        progress = (gone, self.form.next_count(count), owed & ~option.meets)
        taken, name = (self.taken, key) if isinstance(key, str) else (self.taken.add(key), "")
        rest = _Members(self.markup, self.form, progress, taken, False)
        return self.markup.value(option.node, name).enter(rest.enter(following))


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
            end = chr(markup.key_end)
            names = [((form.names[i] + end).encode(errors="replace"), i) for i in indices]
            yield InLiteral(self, sorted(names), following)
        for extra in extras:
            if only in (None, extra) and (key := markup.free_key(extra)):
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
        return members.after(self.extra.option, members.progress[0], text + b'"', self.next)

    def signature(self, table: StateTable) -> Signature:
        key: Hashable = table.key(self.next)
        return (self.members, self.extra, key), self.next.detail

    def step(self, byte: int) -> None:
        return None

    def stretch(self) -> None:
        return None


@dataclass(unsafe_hash=True)
class _Items(Format):
    """The rest of an array."""

    markup: Markup
    form: ArrayForm
    count: int
    hits: Hits
    first: bool

    def __post_init__(self) -> None:
        self.nullable = self.ends = self.form.can_close(self.count, self.hits)
        self.cost = 0 if self.nullable else self.form.cost

    def starts(self, following: State) -> State | None:
        return self._item(None, following)

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        markup, form = self.markup, self.form
        values = (markup.value(node, None) for node in form.children() if node.cost < inf)
        items = [(value, markup.separator.cost + value.cost) for value in values]
        return _beyond_cost(self, items, bool(form.contains) * (form.low + form.owing))

    def cheapest(self, following: State) -> State | None:
        return self._item(self.form.way_out(self.count, self.hits)[1], following)

    def _item(self, only: Option | None, following: State) -> State | None:
        markup, form, states = self.markup, self.form, []
        count = form.next_count(self.count)
        for option, hits in form.moves(self.count, self.hits):
            if only in (None, option) and form.way_out(count, hits)[0] < inf:
                item, rest = (
                    markup.value(option.node, None),
                    _Items(markup, form, count, hits, False),
                )
                if self.first or not markup.style.separator:
                    states.append(item.starts(rest.enter(following)))
                else:
                    states.append(markup.separator.starts(item.enter(rest.enter(following))))
        return union(states)


def _beyond_cost(
    container: Format, parts: Sequence[tuple[Hashable, float]], owed: int
) -> Iterable[tuple[Hashable, float]]:
    """Adds what a container's `cost` leaves out: that counts JSON's bytes, and not the markup's.

    `owed` parts may have to be any of these, where the cheapest have been used up.
    """
    shortest = container.enter(END).completion()
    markup_bytes = max(shortest.length - container.cost, 0) if shortest else inf
    others = owed * max((weight for _, weight in parts), default=0)
    return ((part, markup_bytes + others + weight) for part, weight in parts)


def _containers(parse: State) -> Iterator[Hashable]:
    """The arrays and objects in markup that are open, the innermost first."""
    state: State | None = parse
    while state is not None:
        state = state.alternatives()[0]
        if isinstance(state, Before) and isinstance(state.format, _Members | _Items):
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
        return parse.text.decode(errors="replace")
    return None
