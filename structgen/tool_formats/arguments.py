"""A call's arguments, read as they arrive and handed on as JSON text."""

import itertools
import json
import math
import re
from collections.abc import Callable
from json.encoder import encode_basestring
from typing import Any

from structgen.schema.shapes import Kind
from structgen.schema.values import kind_of
from structgen.tool_formats.argument_types import Kinds, Path
from structgen.tool_formats.request import Tool
from structgen.tool_formats.stream import CutOffError, MismatchError, Reading, Stream, one_of
from structgen.tool_formats.styles import Member, Quotes, Style, Type

Write = Callable[[str], object]

_UNTYPED = Tool("", True)
_MAX_TRIES = 256  # ways to type a call's open values, which are judged one by one
_HEAD = 6  # characters that tell a longer value from a word such as false
_STRUCTURE = re.compile(r'["{}\[\]]')
_NUMBER_SO_FAR = re.compile(r"-?[0-9][0-9.eE+\-]*")
_INSIDE = {
    q * count: re.compile(
        rf"(?s)(?:[^{q}\\]+|\\[^x0U]|\\[x0]..|\\U.{{8}}{more % (q, q) if more else ''})*"
    )
    for q in "\"'"
    for count, more in ((1, ""), (3, "|%s{1,2}(?=[^%s])"))
}
_NOT_JSON = re.compile(r'\\U[0-9a-fA-F]{8}|\\0[0-7]{2}|\\.|"', re.DOTALL)
_AS_JSON = {"\\'": "'", '"': '\\"', "\\x": "\\u00", "\\a": "\\u0007", "\\v": "\\u000b"}
_LINE_ENDS = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})
_WORD_END = one_of(*",)]} \t\r\n")
_TRIPLE = ('"""', "'''")
_STRING = frozenset({Kind.STRING})
_NO_STRING = frozenset(Kind) - _STRING
_OPENS = {"[": Kind.ARRAY, "{": Kind.OBJECT}
_STATED = {kind: Kinds(_NO_STRING, _NO_STRING) for kind in Type}
_STATED[Type.STRING] = Kinds(_STRING, _STRING)


def read_json(stream: Stream, write: Write) -> Reading[None]:
    """An object, just as it is written."""
    if stream.final and stream.text.startswith("{", start := stream.at):
        try:
            stream.at = decoder.raw_decode(stream.text, start)[1]
        except (ValueError, RecursionError):
            pass
        else:
            write(stream.text[start : stream.at])
            return
    yield from stream.take(one_of("~{"))
    write("{")
    depth = 1
    while depth:
        mark = _STRUCTURE.search(stream.text, stream.at)
        start, stream.at = stream.at, mark.end() if mark else len(stream.text)
        write(stream.text[start : stream.at])
        if mark is None:
            yield from stream.more()
        elif mark[0] == '"':
            yield from _escaped(stream, '"', write, is_json=True)
            stream.at += 1
            write('"')
        else:
            depth += 1 if mark[0] in "[{" else -1


def _escaped(stream: Stream, quote: str, write: Write, is_json: bool = False) -> Reading[None]:
    """The inside of a string with backslash escapes, as JSON's."""
    inside = _INSIDE[quote]
    while True:
        match = inside.match(stream.text, stream.at)
        assert match
        text, stream.at = match[0], match.end()
        write(text if is_json else _NOT_JSON.sub(_respelled, text))
        if stream.text.startswith(quote, stream.at):
            return
        stream.in_string = is_json and stream.at == len(stream.text)
        yield from stream.more()


def _respelled(found: re.Match[str]) -> str:
    """One of Python's escapes, or a bare quote, in JSON."""
    text = found[0]
    if len(text) == 4:
        return f"\\u{int(text[1:], 8):04x}"
    if len(text) > 2:
        return chr(int(text[2:], 16))
    return _AS_JSON.get(text) or (text if text[1] in '"\\/bfnrtu' else f"\\{text}")


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def _representable(text: str) -> float:
    """A hash such as 12e4567 is spelled as a number, but a client would read infinity."""
    number = float(text)
    if math.isinf(number) or (not number and text.lower().partition("e")[0].strip("-0.")):
        raise ValueError(text)
    return number


decoder = json.JSONDecoder(parse_constant=_refuse, parse_float=_representable)


class MarkupReader:
    """One call's. A value that the rest of the call must type holds back all that follows it."""

    def __init__(self, stream: Stream, style: Style, tool: Tool, write: Write) -> None:
        self._stream = stream
        self._style = style
        self._tool = tool
        self._out = write
        self._written: list[str] = []
        self._held: list[list[str]] = []  # each part with the texts that it may be
        self._quotes = [quotes for quotes in style.quotes if quotes.opener]

    def read(self, tail: str) -> Reading[None]:
        """Up to the end of `tail`, or of its own closing brace."""
        if self._style.enclosed:
            yield from self._stream.take(one_of("~{"))
        yield from self._members((), (self._style.member,), "}" if self._style.enclosed else tail)
        self.flush()

    def flush(self) -> None:
        """Hand on the values that were held back."""
        if self._held:
            self._out(self._settled())
            self._held = []

    def read_item(self) -> Reading[None]:
        """One item of an array, on its own."""
        assert self._style.item
        _, head = yield from self._stream.take(one_of(self._style.item[0]))
        yield from self._value((0,), self._style.item[1], head[1] if head.lastindex else None)

    def read_container(self, path: Path, kind: Type, closer: str) -> Reading[None]:
        """An array or object in elements, up to the end of the closer around it."""
        style = self._style
        if kind is Type.ARRAY:
            yield from self._items(path, closer)
        else:
            yield from self._members(path, style.nested or (style.member,), closer)

    def _write(self, text: str) -> None:
        if self._held:
            self._held.append([text])
        else:
            self._written.append(text)
            self._out(text)

    def _write_text(self, text: str) -> None:
        self._write(encode_basestring(text)[1:-1])

    def _write_lines(self, text: str) -> None:
        self._write(text.translate(_LINE_ENDS))

    def _settled(self) -> str:
        """The likeliest typing that the schema takes: with the fewest second choices, or all."""
        start, held = "".join(self._written), self._held
        places = [index for index, part in enumerate(held) if len(part) > 1]
        ways = (way for n in range(len(places) + 1) for way in itertools.combinations(places, n))
        texts = (
            "".join(part[-1 if index in way else 0] for index, part in enumerate(held))
            for way in map(set, (*itertools.islice(ways, _MAX_TRIES), places))
        )
        valid = (text for text in texts if self._tool.types.holds(json.loads(start + text)))
        return next(valid, None) or "".join(part[0] for part in held)

    def _members(self, path: Path, members: tuple[Member, ...], end: str) -> Reading[None]:
        stream, separator = self._stream, self._style.separator
        self._write("{")
        for index in itertools.count():
            if (yield from stream.skip(one_of(f"~{end}"))) is not None:
                break
            if index and separator:
                yield from stream.take(one_of(f"~{separator}"))
                if (
                    self._style.like_source
                    and (yield from stream.skip(one_of(f"~{end}"))) is not None
                ):
                    break
            found, _ = yield from stream.take(one_of(*(f"~{each.opener}" for each in members)))
            member, parts = members[found], list[str]()
            if member.quoted:
                yield from _escaped(stream, member.opener, parts.append)
                key = json.loads(f'"{"".join(parts)}"', strict=False)
            else:
                yield from stream.until(one_of(member.key_end[0]), parts.append)
                key = "".join(parts)
            _, head = yield from stream.take(one_of(member.key_end))
            self._write(f"{', ' if index else ''}{encode_basestring(key)}: ")
            yield from self._value((*path, key), member.closer, head[1] if head.lastindex else None)
        self._write("}")

    def _items(self, path: Path, end: str) -> Reading[None]:
        stream, style = self._stream, self._style
        assert style.item
        self._write("[")
        for index in itertools.count():
            if (yield from stream.skip(one_of(f"~{end}"))) is not None:
                break
            _, head = yield from stream.take(
                one_of(f"~{style.separator}~" if index and style.separator else f"~{style.item[0]}")
            )
            if style.like_source and (yield from stream.skip(one_of(end))) is not None:
                break
            self._write(", " if index else "")
            yield from self._value(
                (*path, index), style.item[1], head[1] if head.lastindex else None
            )
        self._write("]")

    def _value(self, path: Path, closer: str, type_name: str | None) -> Reading[None]:
        """With its closer."""
        stream, style = self._stream, self._style
        if self._quotes:
            found = yield from stream.skip(one_of(*(quotes.opener for quotes in self._quotes)))
            if found is not None:
                quotes = self._quotes[found]
                if style.enclosed and style.literals and len(path) == 1 and not found:
                    yield from self._raw(path, quotes.closer, self._tool.types.kinds(path))
                else:
                    yield from self._string(quotes)
                if closer:
                    yield from stream.take(one_of(closer))
                return
        if style.brackets:
            yield from self._bracketed(path)
            return
        stated = next((kind for kind, names in style.types.items() if type_name in names), None)
        kinds = _STATED[stated] if stated else self._tool.types.kinds(path)
        if style.item and not style.types:
            inner = one_of(f"~{style.item[0]}", f"~{style.member.opener}", f"~{closer}")
            found_inner = yield from stream.peek(inner)
            if found_inner and found_inner[0] < 2:
                is_array = found_inner[0] == 0 and Kind.ARRAY in (kinds.stated or kinds.allowed)
                stated = Type.ARRAY if is_array else Type.OBJECT
        if style.item and stated in (Type.ARRAY, Type.OBJECT):
            yield from self.read_container(path, stated, closer)
        else:
            yield from self._raw(path, closer, kinds)

    def _string(self, quotes: Quotes) -> Reading[None]:
        self._write('"')
        if quotes.escapes:
            write = self._write_lines if quotes.raw_lines else self._write
            yield from _escaped(self._stream, quotes.closer, write)
        else:
            yield from self._stream.until(one_of(quotes.closer), self._write_text)
        self._stream.at += len(quotes.closer)
        if quotes.closer in _TRIPLE:  # Of more than three quotes, the last three close it.
            more = yield from self._stream.skip(one_of(quotes.closer[:1], quotes.closer[:2]))
            self._write_text("" if more is None else quotes.closer[: more + 1])
        self._write('"')

    def _bracketed(self, path: Path) -> Reading[None]:
        """A value that is no string, where the markup tells each type."""
        style, parts = self._style, list[str]()
        bracket = yield from self._stream.skip(one_of("[", "{", "("))
        if bracket in (0, 2):
            yield from self._items(path, ")" if bracket else "]")
        elif bracket == 1:
            yield from self._members(path, style.nested or (style.member,), "}")
        else:
            yield from self._stream.until(_WORD_END, parts.append)
            if not (found := self._other_than_text("".join(parts))):
                raise MismatchError
            self._write(found[0])

    def _raw(self, path: Path, closer: str, kinds: Kinds) -> Reading[None]:
        """A value without quotes. It streams from where its type is sure."""
        stream, parts = self._stream, list[str]()
        end = one_of(closer)
        if self._style.trims_newlines:
            yield from stream.skip(one_of("\n"))
            end = one_of(f"\n{closer}", closer)
        literals = Kind.STRING not in kinds.allowed and self._style.literals
        if literals and (yield from stream.peek(one_of(*_OPENS))):
            yield from MarkupReader(stream, literals, _UNTYPED, self._write).read_item()
            yield from stream.take(end)
            return
        write: Write | None = None
        size = 0

        def take(text: str) -> None:
            nonlocal write, size
            if write:
                write(text)
                return
            parts.append(text)
            before, size = size, size + len(text)
            sure = before < _HEAD <= size or (not before and kinds.stated == _STRING)
            if sure and (write := self._begin(text := "".join(parts), kinds)):
                write(text)

        yield from stream.until(end, take)
        yield from stream.take(end)
        if write is None:
            self._whole(path, "".join(parts), kinds)
        elif write == self._write_text:
            self._write('"')

    def _begin(self, head: str, kinds: Kinds) -> Write | None:
        """How to hand on a value that starts so, if that tells its type."""
        kind = Kind.NUMBER if _NUMBER_SO_FAR.fullmatch(head[:_HEAD]) else _OPENS.get(head[0])
        if self._style.nests_elements and kind is not Kind.NUMBER:
            if not head.strip():
                return None
            kind = None
        if kind is None or kind not in (kinds.stated or kinds.allowed):
            self._write('"')
            return self._write_text
        return None if Kind.STRING in kinds.allowed else self._write

    def _other_than_text(self, text: str) -> tuple[str, Any] | None:
        """The value as JSON text and decoded, if it can be something else than a string."""
        literals = self._style.literals
        text = (literals or self._style).words.get(text, text)
        if text != text.strip() or text[:1] == '"':
            return None
        try:
            if literals and text[:1] in _OPENS:
                text = _as_json(literals, _UNTYPED, text, MarkupReader.read_item, whole=True)
            return text, decoder.decode(text)
        except (ValueError, RecursionError):
            return None

    def _whole(self, path: Path, text: str, kinds: Kinds) -> None:
        """Where the schema allows both, `7` is the number and `null` is null, but for in quotes."""
        options = list(filter(None, [self._other_than_text(text)]))
        if self._style.nests_elements:
            options = [each for each in options if not isinstance(each[1], list | dict)]
        options.insert(0 if self._style.brackets else 1, (encode_basestring(text), text))
        if self._style.nests_elements and not text.strip():
            options += [("[]", []), ("{}", {})]
        options = [
            o for o in options if kind_of(o[1]) in (kinds.stated or kinds.allowed)
        ] or options
        if len(options) > 1 and not self._style.types:
            options = [o for o in options if self._tool.types.fits(path, o[1])] or options
        if len(options) > 1 and kinds.depends:
            self._held.append([option[0] for option in options])
        else:
            self._write(options[0][0])


def item_as_json(style: Style, text: str) -> str:
    """Raises `ValueError` unless the text starts with a whole item."""
    return _as_json(style, _UNTYPED, f"{text},", MarkupReader.read_item)


def container_as_json(style: Style, tool: Tool, path: Path, kind: Type, end: str, text: str) -> str:
    return _as_json(style, tool, text, lambda reader: reader.read_container(path, kind, end))


def arguments_as_json(style: Style, tool: Tool, tail: str, text: str) -> str:
    return _as_json(style, tool, text, lambda reader: reader.read(tail))


def _as_json(
    style: Style,
    tool: Tool,
    text: str,
    read: Callable[[MarkupReader], Reading[None]],
    whole: bool = False,
) -> str:
    stream, parts = Stream(), list[str]()
    stream.add(text, final=True)
    try:
        next(read(reader := MarkupReader(stream, style, tool, parts.append)), None)
    except (CutOffError, MismatchError):
        raise ValueError(text) from None
    if whole and stream.at < len(text):
        raise ValueError(text)
    reader.flush()
    return "".join(parts)
