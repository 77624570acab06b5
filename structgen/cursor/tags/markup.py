"""A schema's tree written in a style's markup, such as `<parameter=city>Oslo</parameter>`."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from math import inf

from structgen.cursor.spacing import Spacing
from structgen.cursor.tags import raw
from structgen.cursor.tags.formats import (
    EMPTY,
    NOTHING,
    Format,
    choice,
    literal,
    optional,
    sequence,
)
from structgen.cursor.tags.guarded import NUMBER_ENDS, Checked, Item, Seen
from structgen.cursor.tags.members import Items, key_spaces, members_of
from structgen.cursor.tags.patterns import pattern_format, plain
from structgen.cursor.tags.spans import Span
from structgen.cursor.tags.values import json_value
from structgen.errors import ConstraintError
from structgen.lazy import interned
from structgen.limits import tick
from structgen.regex import terms
from structgen.regex.patterns import pattern_of
from structgen.regex.quotes import Quote
from structgen.regex.spellings import Spelling
from structgen.regex.strings import Text
from structgen.schema.array_form import ArrayForm
from structgen.schema.forms import Form, Node, NumberForm, ScalarForm, WordsForm
from structgen.schema.notes import Notes
from structgen.schema.object_form import Extra, ObjectForm
from structgen.schema.shapes import Conjunction
from structgen.tool_formats.argument_types import Path
from structgen.tool_formats.arguments import arguments_as_json, container_as_json, item_as_json
from structgen.tool_formats.request import Tool
from structgen.tool_formats.styles import Member, Style, Type

_NO_CLOSER = "this is judged when the value closes, and here it has no closer of its own"
_WORD_TYPES = {ord('"'): Type.STRING, ord("n"): Type.NULL}


class Markup:
    """`texts` are the lexemes of its formats that need a backend.

    `gap` is the whitespace between members, and `space` that in JSON.
    """

    def __init__(self, style: Style, gap: Text, space: Spacing, notes: Notes) -> None:
        self.style = style
        self.texts: dict[Text, None] = {}
        self.gap = Span(ScalarForm(gap, False), narrow=True)
        self.comma = plain(style.separator)
        self.separator = sequence(self.comma, self.gap)
        self._new_line = optional(sequence(plain("\n"), self.gap))
        self._space = space
        self._notes = notes
        self._contents: dict[Node, dict[Type, Format]] = {}
        self._values: dict[tuple[Node, Member | None, str], Format] = {}
        self._items: dict[Node, list[Item]] = {}
        self._keys: dict[tuple[Extra, Member], list[ScalarForm]] = {}
        self._pending: list[tuple[Node, ArrayForm | ObjectForm, tuple[Member, ...]]] = []
        self._paths: dict[Node, Path] = {}  # one of the ways to each
        self._tool = Tool("", True)
        self._judged: dict[Node, list[tuple[Type, Format, Conjunction]]] = {}
        self._literals = Markup(style.literals, gap, space, notes) if style.literals else None

    def format(self, root: Node, tool: Tool, tail: str) -> Format:
        """A `tool`'s arguments take the `tail` of their call, so the guard sees where they end."""
        self._paths[root], self._tool = (), tool
        if objects := [form for form in root.forms if isinstance(form, ObjectForm)]:
            format = choice(self._arguments(root, form, tool, tail) for form in objects)
        else:
            contents = self._content(root).values()
            unjudged = (content for _, content, _ in self._judged.get(root, ()))
            format = choice([*contents, *unjudged])
            if root in self._judged:
                self._notes.refuse(root.pointer, _NO_CLOSER)
        for markup in filter(None, (self, self._literals)):
            for node, form, members in markup._pending:
                markup._prepare(node, form, members)
            self.texts |= markup.texts
        return format

    def _prepare(
        self, node: Node, form: ArrayForm | ObjectForm, members: tuple[Member, ...]
    ) -> None:
        """Build now all that can be refused, or that needs a backend."""
        tick()
        for step, child in _steps(form):
            self._paths.setdefault(child, (*self._paths.get(node, ()), step))
            self._content(child)
            if isinstance(form, ArrayForm) and form.unique:
                self.distinct_items(child)
        if isinstance(form, ArrayForm):
            return
        for name, options in zip(form.names, form.members, strict=True):
            usable = options and options[0].node.cost < inf
            if usable and not any(raw.spelled_key(name, member) for member in members):
                reason = f"this style has no way to write the key {name!r}"
                raise ConstraintError(reason, pointer=options[0].node.pointer)
        for member in members:
            for extra in form.usable_extras:
                keys = (
                    _key(extra.key, member, space) for space in key_spaces(self.style, form, member)
                )
                self._keys[extra, member] = [key for key in keys if key.measure() < inf]
                for key in self._keys[extra, member]:
                    assert isinstance(key.lexeme, Text)
                    self._need(key.lexeme)
        stuck = members_of(self, form, members[0]).cheapest_member() is None
        if stuck and not form.can_close(0, 0, form.all_owed):
            raise ConstraintError("this style cannot write the keys it needs", pointer=node.pointer)

    def _arguments(self, node: Node, form: ObjectForm, tool: Tool, tail: str) -> Format:
        style = self.style
        members = self._container(node, form, (style.member,))
        if self._literals and style.enclosed:
            for child in form.children():
                self._literals._content(child)
        if style.enclosed:
            members = sequence(plain("{"), members, plain("}"))
        members = sequence(members, pattern_format(tail, self.gap))
        decode = partial(arguments_as_json, style, tool, tail) if tail or style.enclosed else None
        return self._checked(node, form, members, decode)

    def _inner(self, node: Node, form: ArrayForm | ObjectForm) -> Format:
        style = self.style
        content = self._container(node, form, style.nested or (style.member,))
        if not style.brackets and form.checks:  # It needs the closer, which `_framed` adds.
            kind = Type.ARRAY if isinstance(form, ArrayForm) else Type.OBJECT
            self._judged.setdefault(node, []).append((kind, content, form.checks))
            return NOTHING
        if not style.brackets:
            return content
        opener, closer = "[]" if isinstance(form, ArrayForm) else "{}"
        pairs = [(opener, closer), *[("(", ")")] * (style.like_source and opener == "[")]
        content = choice(sequence(plain(begin), content, plain(end)) for begin, end in pairs)
        return self._checked(node, form, content, partial(item_as_json, style))

    def _checked(
        self, node: Node, form: Form, value: Format, decode: Callable[[str], str] | None
    ) -> Format:
        if form.checks and decode:
            return Checked(value, form.checks, self.gap, decode)
        if form.checks:
            self._notes.refuse(node.pointer, _NO_CLOSER)
        return value

    def _container(
        self, node: Node, form: ArrayForm | ObjectForm, members: tuple[Member, ...]
    ) -> Format:
        self._pending.append((node, form, members))
        if isinstance(form, ArrayForm):
            return sequence(self.gap, Items(self, form, 0, (0,) * len(form.contains), True, Seen()))
        fitting = [m for m in members if all(raw.spelled_key(name, m) for name in form.names)]
        return choice(
            sequence(self.before_key(form, m), members_of(self, form, m))
            for m in fitting or members[:1]
            if not (m.quoted and m is not members[0] and members[0] in fitting)
        )

    def before_key(self, form: ObjectForm, member: Member) -> Format:
        """See `key_spaces`. Gemma's template writes no blanks there."""
        if member.opener or not form.usable_extras:
            return self.gap
        return self._new_line if self.style.spaces_keys else EMPTY

    def _content(self, node: Node) -> dict[Type, Format]:
        """A value without what stands around it, by its type."""
        if node in self._contents:
            return self._contents[node]
        style, by_type = self.style, _by_type(node)
        if node.anything and not (style.types or style.item):
            by_type = {Type.STRING: by_type[Type.STRING]}  # any text is some value
        found = self._contents[node] = {}
        for kind, forms in by_type.items():
            if kind is Type.STRING:
                content = self._strings(forms)
            elif style.item and kind in (Type.ARRAY, Type.OBJECT):
                containers = (form for form in forms if isinstance(form, ArrayForm | ObjectForm))
                content = choice(self._inner(node, form) for form in containers)
            else:
                words = {text for f in forms if isinstance(f, WordsForm) for text in f.texts}
                others = (plain(k) for k, word in style.words.items() if word.encode() in words)
                content = choice([json_value(forms, self._space), *others])
                if self._literals and kind in (Type.ARRAY, Type.OBJECT):
                    content = choice([content, self._literals._content(node)[kind]])
                content = raw.padded(content) if style.trims_newlines else content
            found[kind] = content
        return found

    def _strings(self, forms: list[Form], distinct: bool = False) -> Format:
        style = self.style
        return choice(
            raw.string(form, style, quotes, self._span, distinct)
            for form in forms
            # Python's rarer quotes come after its usual two, and are for text of the model's own.
            for quotes in style.quotes[: 2 if distinct or isinstance(form, WordsForm) else None]
        )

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

    def value(self, node: Node, member: Member | None, key: str = "") -> Format:
        """A member from after the first byte of its key's end; with no member, a whole item."""
        key = key if member and "KEY" in member.closer else ""
        if (node, member, key) not in self._values:
            assert member or self.style.item
            head, closer = (
                (member.key_end[1:], member.closer) if member else self.style.item or ("", "")
            )
            contents = self._content(node)
            if self._literals and self.style.enclosed and member == self.style.member:
                contents = self._also_in_quotes(contents, self._literals._content(node))
            value = self._framed(node, contents, head, closer, key)
            self._values[node, member, key] = sequence(value, self.gap)
        return self._values[node, member, key]

    def _also_in_quotes(
        self, contents: dict[Type, Format], literals: dict[Type, Format]
    ) -> dict[Type, Format]:
        opener, closer = plain(self.style.quotes[0].opener), plain(self.style.quotes[0].closer)
        if Type.STRING in contents:
            return contents
        return {
            kind: choice([content, sequence(opener, literals[kind], closer)])
            for kind, content in contents.items()
        }

    def _framed(
        self, node: Node, contents: dict[Type, Format], head: str, closer: str, key: str = ""
    ) -> Format:
        start, typed, end = head.partition("TYPE")

        def values(contents: Iterable[tuple[Type, Format]]) -> Format:
            return choice(
                sequence(plain(name), pattern_format(end, self.gap), content)
                for kind, content in contents
                for name in (self.style.types[kind] if typed else ("",))
            )

        ending, judged = plain(closer.replace("KEY", key)), []
        for kind, content, checks in self._judged.get(node, ()):
            place = self.style, self._tool, self._paths[node]
            decode = partial(container_as_json, *place, kind, closer)
            judged.append((kind, Checked(sequence(content, ending), checks, self.gap, decode)))
        value = choice([sequence(values(contents.items()), ending), values(judged)])
        return sequence(pattern_format(start, self.gap), value)

    def distinct_items(self, node: Node) -> list[Item]:
        """The ways to write an item that the guard must see the end of."""
        if node not in self._items:
            style, contents = self.style, dict(self._content(node))
            assert style.item
            items = self._items[node] = []
            if style.brackets and Type.NUMBER in contents:
                del contents[Type.NUMBER]
                numbers: list[Form] = [f.distinct for f in node.forms if isinstance(f, NumberForm)]
                number = sequence(
                    json_value(numbers, self._space), choice(map(literal, NUMBER_ENDS))
                )
                items.append(Item(number, style, self.gap, overruns=True))
            if any(quotes.escapes for quotes in style.quotes) and Type.STRING in contents:
                del contents[Type.STRING]
                forms = _by_type(node)[Type.STRING]
                free = style.quotes[0].escapes and all(getattr(f, "endless", False) for f in forms)
                items.append(Item(self._strings(forms, distinct=True), style, self.gap, free=free))
            if contents:
                items.append(Item(self._framed(node, contents, *style.item), style, self.gap))
        return self._items[node]

    def free_keys(self, extra: Extra, member: Member) -> list[ScalarForm]:
        return self._keys.get((extra, member), [])


@interned
def _key(key: ScalarForm, member: Member, space: bytes) -> ScalarForm:
    text = key.lexeme
    assert isinstance(text, Text)
    term = terms.cat(terms.words([space.decode()]), terms.both((text.term, _free_key(member))))
    lexeme, more = text.but(term, Spelling.BARE, text.avoided), len(space)
    return ScalarForm(
        lexeme, True, key.low and key.low + more, key.high + more, ord(member.key_end[0])
    )


@cache
def _free_key(member: Member) -> terms.Term:
    """The keys that a schema does not name need no escapes, and look like no markup."""
    never = r'\x00-\x1f"\\' + re.escape(member.key_end[0] + ("" if member.quoted else "<>"))
    marks = re.escape(member.marks)
    if member.quoted:
        return pattern_of(f"[^{never}]*", search=False).narrow
    rest = f"[^{never}{'' if member.opener else marks}]*"
    return pattern_of(rf"[^{never}{marks}\s]{rest}", search=False).narrow


def _steps(form: ArrayForm | ObjectForm) -> Iterator[tuple[str | int, Node]]:
    """Its children, each with an index or a key at which it may stand."""
    if isinstance(form, ArrayForm):
        return ((index, each.node) for index, slot in enumerate(form.slots) for each in slot)
    named = zip(form.names, form.members, strict=True)
    keys = ((extra.key.lexeme.start.ending(max(extra.key.low, 1)), extra) for extra in form.extras)
    return itertools.chain(
        ((name, option.node) for name, options in named for option in options),
        ((key.decode(errors="replace"), extra.option.node) for key, extra in keys),
    )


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
