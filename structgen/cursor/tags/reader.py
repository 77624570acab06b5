"""A structural tag's JSON as formats. XGrammar defines the formats and their fields."""

import json
import re
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from structgen.cursor.grammars import grammar_format
from structgen.cursor.tags import free_text
from structgen.cursor.tags.calls import read_calls
from structgen.cursor.tags.context import Context
from structgen.cursor.tags.fields import Fields
from structgen.cursor.tags.formats import EMPTY, Format, choice, optional, repeat, sequence
from structgen.cursor.tags.schemas import Setting
from structgen.cursor.tags.spans import span
from structgen.cursor.tags.tokens import Token
from structgen.errors import ConstraintError
from structgen.limits import tick
from structgen.memo import memoized
from structgen.regex.patterns import Dialect, PatternError, pattern_of
from structgen.tool_formats.styles import QWEN, STYLES

# What a parser looks for, such as `</tool_call>` and `<|tool_call_end|>`, and not a bare bracket.
_MARKER = re.compile(r"<[^<>\n]{2,}>|\[/?[A-Z_]{3,}\]")

Strings = tuple[str, ...]


class _Around(NamedTuple):
    """What the enclosing tags mean for a format."""

    begin: str = ""  # of the nearest
    ends: tuple[str, ...] = ()  # of the nearest, which free text must not hold
    end_token: tuple[int, ...] = ()
    closers: tuple[str, ...] = ()  # the markers in the ends of all, which no value may hold
    depth: int = 0
    placed: bool = True  # pointers lead through the tag, and do not start at the schema


def read_tag(context: Context) -> Format:
    try:
        document = json.loads(context.constraint.text)
    except ValueError as error:
        raise ConstraintError(f"the structural tag is not JSON: {error}") from None
    if not isinstance(document, dict) or not document.keys() & {"format", "structures"}:
        raise ConstraintError(
            "a structural tag is an object with 'format', or with 'structures' and 'triggers'"
        )
    reader, fields = _Reader(context), Fields(document, "")
    if document.get("structures") is None:
        return reader.format(fields.child("format"), _Around())
    return reader.triggered(fields, _Around(), "structures", reader.structure)


class _Reader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._regexes = 0
        self._endings: dict[Strings, Format] = {}

    def format(self, fields: Fields, around: _Around) -> Format:
        tick()
        kind = fields.get("type", str)
        if kind not in _READERS:
            raise fields.error("type", f"{kind!r} is not one of: {', '.join(sorted(_READERS))}")
        if around.depth >= (limit := self._context.limits.nesting):
            reason = f"formats are nested deeper than the limit of {limit}"
            raise ConstraintError(reason, pointer=fields.pointer)
        return _READERS[kind](self, fields, around._replace(depth=around.depth + 1))

    def const_string(self, fields: Fields, around: _Around) -> Format:
        return self._context.literal(fields.text("value"))

    def regex(self, fields: Fields, around: _Around) -> Format:
        source = fields.text("pattern")
        self._regexes += 1
        self._context.literals.append(source.replace("\\", ""))
        try:
            return self._context.keep(
                span(pattern_of(source, search=False, dialect=Dialect.PYTHON).narrow)
            )
        except PatternError as error:
            self._context.notes.refuse(
                f"{fields.pointer}/pattern", f"the regex is refused: {error}"
            )
            return self._text(around.ends)

    def grammar(self, fields: Fields, around: _Around) -> Format:
        syntax = fields.get("syntax", str, "ebnf")
        if syntax not in ("ebnf", "lark"):
            raise fields.error("syntax", f"{syntax!r} is not one of: ebnf, lark")
        text = fields.text("grammar")
        try:
            return grammar_format(self._context, text, "lark" if syntax == "lark" else None)
        except ConstraintError as error:
            raise fields.error("grammar", error.reason, error.hint) from None

    def any_text(self, fields: Fields, around: _Around) -> Format:
        chars, tokens = fields.count("max_chars", inf), fields.count("max_tokens", inf)
        self._context.counts_tokens |= tokens < inf
        stops = (*fields.markers("excludes", []), *around.ends)
        return self._text(stops, chars, tokens) if chars and tokens else EMPTY

    def _text(self, stops: tuple[str, ...], chars: float = inf, tokens: float = inf) -> Format:
        return self._context.keep(free_text.free_text(frozenset(stops), chars, tokens))

    def sequence(self, fields: Fields, around: _Around) -> Format:
        return sequence(*(self.format(each, around) for each in fields.children("elements")))

    def choice(self, fields: Fields, around: _Around) -> Format:
        return choice(self.format(each, around) for each in fields.children("elements"))

    def optional(self, fields: Fields, around: _Around) -> Format:
        return optional(self.format(fields.child("content"), around))

    def star(self, fields: Fields, around: _Around) -> Format:
        return self._loop(fields, around, 0, inf)

    def plus(self, fields: Fields, around: _Around) -> Format:
        return self._loop(fields, around, 1, inf)

    def repeat(self, fields: Fields, around: _Around) -> Format:
        low = int(fields.count("min"))
        high = inf if fields.get("max", int) == -1 else fields.count("max")
        if high < low:
            raise fields.error("max", f"it is below 'min', which is {low}")
        return self._loop(fields, around, low, high)

    def _loop(self, fields: Fields, around: _Around, low: int, high: float) -> Format:
        """A loop over regexes is one lexeme, or else each token could go round it in many ways."""
        before = self._regexes
        loop = repeat(self.format(fields.child("content"), around), low, high)
        term = loop.as_term() if self._regexes > before else None
        return self._context.keep(span(term)) if term else loop

    def tag(self, fields: Fields, around: _Around, skipped: int = 0) -> Format:
        """Without the first `skipped` characters of its beginning."""
        if (kind := fields.get("type", str, "tag")) != "tag":
            raise fields.error("type", f"{kind!r} is not one of: tag")
        literal, begin = self._context.literal, ""
        if isinstance(fields.get("begin", (str, dict)), str):
            begin = fields.text("begin")
            head = literal(begin[skipped:])
        else:
            head = self.token(fields.child("begin"), around)
        if isinstance(fields.get("end", (str, list, dict)), dict):
            token = self.token(fields.child("end"), around)
            tail: Format = token
            inner = _Around(begin, (), tuple(token.ids), around.closers, around.depth)
        else:
            ends = fields.texts("end")
            tail, inner = self._ending(*ends), _inside(around, begin, ends)
        return sequence(head, self.format(fields.child("content"), inner), tail)

    def _ending(self, *ends: str) -> Format:
        """The tools of a tag have few ends among them."""
        if ends not in self._endings:
            self._endings[ends] = choice(map(self._context.literal, ends))
        return self._endings[ends]

    def structure(self, fields: Fields, around: _Around, skipped: int = 0) -> Format:
        """A tag of the old form."""
        begin, end = fields.text("begin"), fields.text("end")
        schema = fields.get("schema", dict | bool | str, True)
        if isinstance(schema, str):
            try:
                schema = json.loads(schema)
            except ValueError as error:
                raise fields.error("schema", f"not JSON: {error}") from None
        content = self._schema(fields, "schema", schema, "json", _inside(around, begin, [end]))
        literal = self._context.literal
        return sequence(literal(begin[skipped:]), content, literal(end))

    def tags_with_separator(self, fields: Fields, around: _Around) -> Format:
        calls = choice(self.tag(each, around) for each in fields.children("tags"))
        more = sequence(self._context.literal(fields.text("separator")), calls)
        if not fields.flag("stop_after_first"):
            calls = sequence(calls, repeat(more, 0, inf))
        return calls if fields.flag("at_least_one") else optional(calls)

    def triggered_tags(self, fields: Fields, around: _Around) -> Format:
        return self.triggered(fields, around, "tags", self.tag)

    def triggered(
        self, fields: Fields, around: _Around, key: str, read: Callable[..., Format]
    ) -> Format:
        tags, triggers = fields.children(key), dict.fromkeys(fields.markers("triggers"))
        whole = choice([read(tag, around) for tag in tags])
        by_trigger: dict[str, list[Fields]] = {trigger: [] for trigger in triggers}
        for tag in tags:
            begin = tag.text("begin")
            calls = [trigger for trigger in triggers if begin.startswith(trigger)]
            if len(calls) != 1:
                reason = f"{begin!r} must start with exactly one of the triggers, not {len(calls)}"
                raise tag.error("begin", reason)
            by_trigger[calls[0]].append(tag)

        def rests(trigger: str) -> Format:
            return choice(read(tag, around, len(trigger)) for tag in by_trigger[trigger])

        loop = not fields.flag("stop_after_first")
        return _counted(fields, whole, self._until(fields, around, triggers, whole, rests, loop))

    def dispatch(self, fields: Fields, around: _Around) -> Format:
        rules: dict[str, list[Format]] = {}
        for rule in fields.pairs("rules"):
            rules.setdefault(rule.marker("0"), []).append(self.format(rule.child("1"), around))
        rests = {trigger: choice(formats) for trigger, formats in rules.items()}
        whole = choice(sequence(self._context.literal(t), rest) for t, rest in rests.items())
        loop = fields.flag("loop", True)
        # Unlike other free text, this may hold the end of the tag around it.
        return self._until(fields, around._replace(ends=()), rests, whole, rests.__getitem__, loop)

    def _until(
        self,
        fields: Fields,
        around: _Around,
        triggers: dict[str, Any],
        calls: Format,
        rests: Callable[[str], Format],
        loop: bool,
    ) -> Format:
        """Free text with calls in it. `rests` gives the calls of one trigger, without it."""
        stops = (*triggers, *fields.markers("excludes", []), *around.ends)
        if not free_text.overlap(triggers, stops):
            return free_text.text_then_calls(self._text(stops), calls, loop=loop)
        after = {trigger: rests(trigger) for trigger in triggers}
        keep = self._context.keep
        return free_text.overlapping_calls(self._text(stops), after, stops, keep, loop=loop)

    def token(self, fields: Fields, around: _Around) -> Token:
        return self._context.token([self._token_id(fields, "token")])

    def _token_id(self, fields: Fields, key: str, wanted: bool = True) -> int:
        token = fields.get(key, str | int)
        try:
            return self._context.tokens.token(token, wanted=wanted)
        except ConstraintError as error:
            raise fields.error(key, error.reason) from None

    def _token_ids(self, fields: Fields, key: str, wanted: bool) -> list[int]:
        items = fields.items(key, None if wanted else [])
        return [self._token_id(items, index, wanted) for index in items.keys]

    def exclude_token(self, fields: Fields, around: _Around, *more: int) -> Format:
        excluded = (*self._token_ids(fields, "exclude_tokens", False), *around.end_token, *more)
        return self._context.token(excluded, negated=True)

    def any_tokens(self, fields: Fields, around: _Around) -> Format:
        return repeat(self.exclude_token(fields, around), 0, fields.count("max_tokens", inf))

    def token_triggered_tags(self, fields: Fields, around: _Around) -> Format:
        triggers, tags = self._token_ids(fields, "trigger_tokens", True), fields.children("tags")
        for tag in tags:
            if self._token_id(tag.child("begin"), "token") not in triggers:
                raise tag.error("begin", "it must be one of the trigger tokens")
        calls = choice([self.tag(tag, around) for tag in tags])
        text = repeat(self.exclude_token(fields, around, *triggers), 0, inf)
        loop = not fields.flag("stop_after_first")
        return _counted(fields, calls, free_text.text_then_calls(text, calls, loop=loop))

    def token_dispatch(self, fields: Fields, around: _Around) -> Format:
        rules = [(self._token_id(rule, "0"), rule.child("1")) for rule in fields.pairs("rules")]
        calls = choice(
            sequence(self._context.token([trigger]), self.format(rest, around))
            for trigger, rest in rules
        )
        text = repeat(self.exclude_token(fields, around, *(each for each, _ in rules)), 0, inf)
        return free_text.text_then_calls(text, calls, loop=fields.flag("loop", True))

    def json_schema(self, fields: Fields, around: _Around, style: str = "json") -> Format:
        style = fields.get("style", str, style)
        if style != "json" and style not in STYLES:
            raise fields.error("style", f"{style!r} is not one of: json, {', '.join(STYLES)}")
        schema = fields.get("json_schema", (dict, bool))
        return self._schema(fields, "json_schema", schema, style, around)

    def qwen_xml_parameter(self, fields: Fields, around: _Around) -> Format:
        return self.json_schema(fields, around, "qwen_xml")

    def _schema(self, fields: Fields, key: str, schema: Any, name: str, around: _Around) -> Format:
        context, style = self._context, STYLES.get(name)
        if style:
            context.literals.append(style.markers)
        if name == "qwen_xml" and (around.begin.endswith("\n") or not around.begin):
            style = QWEN
        tool = fields.child("tool") if fields.get("tool", dict, None) else None
        setting = Setting(
            style,
            around.closers,
            tuple(fields.markers("excludes", [])),
            fields.flag("any_order"),
            fields.count("max_whitespace_cnt", inf),
            tool is not None,
            tool is not None and not tool.flag("strict", True),
        )
        if tool:
            return context.parameters(schema, setting, tool.get("name", str))
        place = f"{fields.pointer}/{key}" if around.placed else ""
        try:
            return context.add_body(context.body(schema, setting), place)
        except ConstraintError as error:
            pointer = place + error.pointer
            raise ConstraintError(error.reason, pointer=pointer, hint=error.hint) from None

    def tool_calls(self, fields: Fields, around: _Around) -> Format:
        def answer(answer: Fields) -> Format:
            return self.format(answer, around._replace(placed="json_schema" not in answer.keys))

        return read_calls(self._context, fields, answer)


def _inside(around: _Around, begin: str, ends: list[str]) -> _Around:
    return _Around(begin, *_enclosed(around.closers, *ends), around.depth)


@memoized(64)
def _enclosed(closers: Strings, *ends: str) -> tuple[Strings, tuple[()], Strings]:
    found = dict.fromkeys((*closers, *_MARKER.findall("\n".join(ends))))
    return tuple(filter(None, ends)), (), tuple(found)


def _counted(fields: Fields, calls: Format, text_with_calls: Format) -> Format:
    """`at_least_one` allows no text before the first call."""
    if not fields.flag("at_least_one"):
        return text_with_calls
    return calls if fields.flag("stop_after_first") else sequence(calls, text_with_calls)


_READERS: dict[str, Callable[[_Reader, Fields, _Around], Format]] = {
    "any_text": _Reader.any_text,
    "any_tokens": _Reader.any_tokens,
    "const_string": _Reader.const_string,
    "dispatch": _Reader.dispatch,
    "exclude_token": _Reader.exclude_token,
    "grammar": _Reader.grammar,
    "json_schema": _Reader.json_schema,
    "optional": _Reader.optional,
    "or": _Reader.choice,
    "plus": _Reader.plus,
    "qwen_xml_parameter": _Reader.qwen_xml_parameter,
    "regex": _Reader.regex,
    "repeat": _Reader.repeat,
    "sequence": _Reader.sequence,
    "star": _Reader.star,
    "tag": _Reader.tag,
    "tags_with_separator": _Reader.tags_with_separator,
    "token": _Reader.token,
    "token_dispatch": _Reader.token_dispatch,
    "token_triggered_tags": _Reader.token_triggered_tags,
    "tool_calls": _Reader.tool_calls,
    "triggered_tags": _Reader.triggered_tags,
}
