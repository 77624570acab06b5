"""Reads a reply that was written under a `ToolUse`'s constraint, in time linear in its length."""

import json
import random
import re
import string
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from structgen.tool_formats.arguments import MarkupReader, read_json
from structgen.tool_formats.families import family_of
from structgen.tool_formats.family import RANDOM_LENGTH, Family, Opens, split
from structgen.tool_formats.request import ToolUse
from structgen.tool_formats.stream import (
    CutOffError,
    Expected,
    MismatchError,
    Reading,
    Stream,
    one_of,
)
from structgen.tool_formats.unmasked import unmasked_calls

_FRAMING, _THOUGHT = 0, 1  # among the alternatives of `_Patterns.in_text`


@dataclass(slots=True)
class Call:
    """In a piece of a reply, `name` and `id` come with a call's first part alone.

    `id` is None where the family has no form of its own.
    """

    index: int
    name: str | None = None
    id: str | None = None
    arguments: str = ""
    finished: bool = False


@dataclass(slots=True)
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class _GroupPatterns(NamedTuple):
    begin: Expected
    separator: Expected
    another: Expected | None  # the separator, and a call's head
    end: Expected


class _Patterns:
    """A family's, compiled."""

    def __init__(self, family: Family) -> None:
        heads, name, thought = family.heads, family.name, family.thought
        late = family.openings(Opens.HEAD)
        calls = [[family.triggers], [late, heads]]
        others = [[family.framing], [thought.begin if thought else ()]]
        self.wraps = bool(family.framing or thought)
        self.in_text = Expected([*others, *calls], name)
        first = family.openings(Opens.FIRST)
        self.first = Expected([[("~",), first, heads]], name) if first else None
        self.opening = Expected([[("~",), (g.begin,), heads] for g in family.groups], name)
        bare = [group for group in family.groups if group.opens is not Opens.MARKER]
        self.unmasked = {
            Expected([[("~", *group.separator), (group.begin,), ('{~"',)]]): group
            for group in bare * (family.style is None)
        }
        self.heads = one_of(*heads, name=name)
        self.fields = [[p for p in split(head) if p in ("NAME", "NUMBER")] for head in heads]
        self.tail = one_of(family.tail)
        self.groups = [
            _GroupPatterns(
                one_of(f"~{group.begin}"),
                one_of(*group.separator),
                Expected([[group.separator, heads]], name) if group.separator else None,
                one_of(*group.end),
            )
            for group in family.groups
        ]
        ends = thought.end if thought else ()
        self.thought_end = one_of(*filter(None, ends))
        self.in_thought = Expected([[(end,)] for end in ends if end] + calls * ("" in ends), name)


_patterns_of = lru_cache(maxsize=128)(_Patterns)


class ReplyReader:
    """Unless it `unwraps`, the row's framing and thoughts stay in the content.

    If the text comes `after_reasoning`, a blank line at its start is the template's.
    """

    def __init__(
        self, use: ToolUse, *, unwraps: bool = True, after_reasoning: bool = False
    ) -> None:
        self._use = use
        self._family = family_of(use.family)
        self._patterns = _patterns_of(self._family)
        self._unwraps = unwraps
        self._tools = {tool.name: tool for tool in reversed(use.tools)}
        self._stream = Stream()
        self._reading = self._read(after_reasoning)
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[tuple[Call, list[str]]] = []
        self._blanks: list[str] = []  # held back, since a call may follow
        self._in_text = False  # more than blanks came since the last call
        self._num_calls = 0
        self._name = ""  # of the last call
        self.in_call = False  # after the last piece, the reply was cut off inside a call
        self.invalid: list[str] = []  # tools whose call no mask held, and that is left as text

    def feed(self, text: str, *, final: bool = False) -> Reply:
        """What this piece adds. The parts of a call's arguments join to JSON text."""
        if self._stream.in_string and text and not (final or '"' in text or "\\" in text):
            return Reply("", "", [Call(self._num_calls - 1, None, None, text)])
        self._stream.add(text, final)
        next(self._reading, None)
        calls = []
        for call, parts in self._calls:
            call.arguments = "".join(parts)
            if call.name or call.arguments:
                calls.append(call)
        reply = Reply("".join(self._reasoning), "".join(self._content), calls)
        self._reasoning.clear()
        self._content.clear()
        self._calls = [(Call(self._num_calls - 1), [])] if self.in_call else []
        return reply

    def read(self, text: str) -> Reply:
        """A whole reply. A call that is cut off is left out."""
        reply = self.feed(text, final=True)
        reply.calls = [call for call in reply.calls if call.finished]
        return reply

    def _write_arguments(self, text: str) -> None:
        self._calls[-1][1].append(text)

    def _write_content(self, text: str) -> None:
        if words := text.rstrip():
            self._content += (*self._blanks, words)
            self._blanks, self._in_text = [], True
        if len(words) < len(text):
            self._blanks.append(text[len(words) :])

    def _end_text(self, beside_calls: bool) -> None:
        if not beside_calls or (self._in_text and not self._family.trims):
            self._content += self._blanks
        self._blanks, self._in_text = [], False

    def _read(self, after_reasoning: bool) -> Reading[None]:
        try:
            if after_reasoning and self._use.answer is None:
                yield from self._stream.skip(one_of("\n\n", "\n"))
            if self._use.thinking:
                yield from self._thought()
            if self._use.answer is None:
                yield from self._text_and_calls()
            else:
                yield from self._answer_or_calls()
        except CutOffError:
            pass
        self._end_text(self._num_calls > 0 or self._use.required)

    def _text_and_calls(self) -> Reading[None]:
        stream, patterns = self._stream, self._patterns
        if self._family.greeting:
            yield from stream.skip(one_of(f"~{self._family.greeting}"))
        at_call = bool(patterns.first and (yield from stream.peek(patterns.first)))
        may_be_unmasked = bool(patterns.unmasked)
        while True:
            if not at_call:
                if may_be_unmasked:
                    yield from self._unmasked_calls()
                yield from stream.until(patterns.in_text, self._write_content)
            may_be_unmasked = False
            if at_call or not (patterns.wraps and (yield from self._wrapping())):
                try:
                    yield from self._group()
                    may_be_unmasked = bool(patterns.unmasked)
                except (MismatchError, ValueError, RecursionError):
                    self.invalid += [self._name] * self.in_call
                    self.in_call = False
                    self._write_content(stream.text[stream.at : stream.at + 1])
                    stream.at += 1
            at_call = False
            if stream.final and stream.at >= len(stream.text):
                return

    def _unmasked_calls(self) -> Reading[None]:
        """Calls in JSON with no marker, whose keys come in an order that the masks took for text.

        Servers' own parsers read those as calls. Here one counts only if it is valid.
        """
        stream, patterns = self._stream, self._patterns
        if (yield from stream.peek(patterns.opening)):
            return
        for opening in patterns.unmasked:
            if found := (yield from stream.peek(opening)):
                break
        else:
            return
        group, skipped = patterns.unmasked[opening], found[1][0].rindex("{")
        text = yield from stream.rest()
        stream.add(text, final=True)
        calls, end = unmasked_calls(group, text, skipped)
        tools = [(self._tools.get(name), arguments) for name, arguments in calls]
        self.invalid += (t.name for t, arguments in tools if t and not t.takes(arguments))
        if self.invalid or not calls or not all(tool for tool, _ in tools):
            return
        self._end_text(beside_calls=True)
        for name, arguments in calls:
            call = Call(self._num_calls, name, finished=True)
            self._calls.append((call, [json.dumps(arguments, ensure_ascii=False)]))
            self._num_calls += 1
        stream.at = end

    def _wrapping(self) -> Reading[bool]:
        """Step past framing or a thought, if one is here."""
        stream = self._stream
        found = yield from stream.peek(self._patterns.in_text)
        if found is None or found[0] > _THOUGHT:
            return False
        thought = self._patterns.in_text.each[_THOUGHT].match(stream.text, stream.at)
        self._drop(thought or found[1])
        if thought:
            yield from self._thought()
        return True

    def _drop(self, match: re.Match[str]) -> None:
        self._stream.at = match.end()
        if not self._unwraps:
            self._write_content(match[0])

    def _thought(self) -> Reading[None]:
        write = self._reasoning.append if self._unwraps else self._write_content
        yield from self._stream.until(self._patterns.in_thought, write)
        if end := (yield from self._stream.peek(self._patterns.thought_end)):
            self._drop(end[1])

    def _group(self) -> Reading[None]:
        stream, patterns = self._stream, self._patterns
        found = yield from stream.peek(patterns.opening)
        if found is None:
            cut = patterns.opening.open.match(stream.text, stream.at)
            raise CutOffError if cut else MismatchError
        begin, separator, another, end = patterns.groups[found[0]]
        start = stream.at
        yield from stream.take(begin)
        yield from self._call(start)
        while another and (yield from stream.peek(another)):
            start = stream.at
            yield from stream.take(separator)
            yield from self._call(start)
        # Any word could begin a call in Python, so under `auto` a last word stays text.
        may_be_text = self._family.looks_like_code and not self._use.required
        ends_here = may_be_text and stream.look(end)
        if (
            another
            and stream.final
            and not ends_here
            and another.open.match(stream.text, stream.at)
        ):
            raise CutOffError
        yield from stream.take(end)

    def _call(self, start: int) -> Reading[None]:
        """Its head is there in full. If it names no tool, all from `start` on is text."""
        stream, family = self._stream, self._family
        index, head = yield from stream.take(self._patterns.heads)
        fields = dict(zip(self._patterns.fields[index], head.groups(), strict=True))
        name = fields["NAME"]
        if not family.quotes_names:
            name = name.strip()
        elif "\\" in name:
            name = json.loads(f'"{name}"')
        if family.id == "RANDOM" and name not in self._tools:
            name = name[:-RANDOM_LENGTH]  # Mistral's tokenizers drop the marker before an id.
        if name not in self._tools:
            stream.at = start
            raise MismatchError
        self._end_text(beside_calls=True)
        self._calls.append((Call(self._num_calls, name, _call_id(family, fields)), []))
        self._num_calls += 1
        self.in_call, self._name = True, name
        style = family.style
        if style is None:
            yield from read_json(stream, self._write_arguments)
        else:
            markup = MarkupReader(stream, style, self._tools[name], self._write_arguments)
            yield from markup.read(family.tail)
        self._calls[-1][0].finished, self.in_call = True, False
        if style is None or style.enclosed:
            yield from stream.take(self._patterns.tail)

    def _answer_or_calls(self) -> Reading[None]:
        """The reply is one or the other. An answer is content, whatever markers it spells."""
        stream, family, answer = self._stream, self._family, self._use.answer
        is_json = answer is not None and "json_schema" in answer
        while True:
            if is_json:
                yield from stream.skip(one_of("~"))
            if not (yield from self._wrapping()):
                break
        found = yield from stream.peek(self._patterns.opening)
        if found and is_json and family.groups[found[0]].opens is not Opens.FIRST:
            yield from self._text_and_calls()
        elif not (found and (yield from self._valid_calls())):
            yield from self._answer()

    def _valid_calls(self) -> Reading[bool]:
        """An answer may begin as a call does. Only the whole text tells them apart."""
        stream = self._stream
        text = yield from stream.rest()
        reader = ReplyReader(replace(self._use, answer=None, thinking=False))
        reply = reader.read(text)
        calls = [(self._tools[call.name or ""], call.arguments) for call in reply.calls]
        with suppress(ValueError):
            invalid = any(tool.types.fails(json.loads(arguments)) for tool, arguments in calls)
            if calls and not (invalid or reply.content):
                self._calls = [(call, [call.arguments]) for call in reply.calls]
                return True
        stream.add(text, final=True)
        return False

    def _answer(self) -> Reading[None]:
        """Framing counts as such only after the answer's last character."""
        framing, held = one_of(*self._family.framing * self._unwraps), list[str]()

        def write(text: str) -> None:
            self._content += (*held, text)
            held.clear()

        while True:
            yield from self._stream.until(framing, write)
            held.append((yield from self._stream.take(framing))[1][0])


def _call_id(family: Family, fields: dict[str, str]) -> str | None:
    if not family.id:
        return None
    if family.id == "RANDOM":
        return "".join(random.choices(string.ascii_letters + string.digits, k=RANDOM_LENGTH))
    return "".join(fields.get(part, part) for part in split(family.id))
