"""The tag type `tool_calls`: a reply with calls in a family's format, built from its row."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from math import inf

from structgen.constraint import Constraint
from structgen.cursor.grammars import grammar_format
from structgen.cursor.spacing import SPACED, whitespace_of
from structgen.cursor.tags import free_text
from structgen.cursor.tags.context import Context, NeedsBackendError
from structgen.cursor.tags.fields import Fields
from structgen.cursor.tags.formats import (
    EMPTY,
    Deferred,
    Format,
    choice,
    optional,
    repeat,
    sequence,
)
from structgen.cursor.tags.patterns import pattern_format, placeholder, plain, spaced
from structgen.cursor.tags.schemas import Setting
from structgen.cursor.tags.spans import Span
from structgen.errors import ConstraintError, printable
from structgen.limits import tick
from structgen.regex import terms
from structgen.regex.patterns import Dialect, PatternError, pattern_of
from structgen.regex.spellings import AnySpelling, PythonString, Spelling
from structgen.regex.strings import containing, text_of
from structgen.regex.terms import ANYTHING, NOTHING, Term
from structgen.schema.forms import ScalarForm
from structgen.tool_formats import FAMILIES, family_of
from structgen.tool_formats.family import PLACEHOLDERS, Family, Group, Opens, Patterns, split
from structgen.tool_formats.request import INPUT
from structgen.tool_formats.styles import Quotes, Style, Type


def _blanks(pattern: str) -> Span:
    space = whitespace_of(Constraint("json", "", whitespace_pattern=pattern))
    return Span(ScalarForm(space, False), narrow=True)


# Both are short, since a model that is denied its text takes all the blanks that it can get.
_GAP = _blanks(r" {0,16}(?:\r?\n){0,2}[ \t]{0,12}")
_AROUND_CALLS = _blanks(r" ?\n{0,2}")
_MAX_WRAPPINGS = 8  # pieces of framing or thoughts in a row, where the model may not chat


def read_calls(context: Context, fields: Fields, answer_of: Callable[[Fields], Format]) -> Format:
    try:
        family = family_of(name := fields.text("family"))
    except KeyError:
        raise fields.error("family", f"{name!r} is not one of: {', '.join(FAMILIES)}") from None
    builder = _Builder(context, family, fields)
    try:
        if fields.flag("required"):
            reply = builder.calls_alone(_AROUND_CALLS)
        elif fields.get("answer", dict, None) is None:
            reply = builder.text_with_calls()
        else:
            # Blanks must not commit the model to a call.
            gap = _AROUND_CALLS if "json_schema" in fields.child("answer").keys else EMPTY
            reply = builder.calls_alone(gap, answer_of(fields.child("answer")))
    except NeedsBackendError as error:
        reason = f"beside tools, a grammar must be plain GBNF or Lark: {error.__cause__}"
        raise ConstraintError(reason) from None
    return builder.after_thought(reply) if fields.flag("thinking") and family.thought else reply


class _Builder:
    def __init__(self, context: Context, family: Family, fields: Fields) -> None:
        self._context = context
        self._family = family
        self._any_order = fields.flag("any_order", True)
        self._parallel = fields.flag("parallel", True)
        is_spaced = context.constraint.whitespace_pattern == SPACED and not family.style
        self._respell: Callable[[str], str] = spaced if is_spaced else str
        if family.style:
            context.literals.append(family.style.markers)
        tools = fields.children("tools")
        self._call = self._any_call(tools)
        self._names = frozenset(t.get("name", str) for t in tools if family.looks_like_code)
        self._groups = {group: self._group(group) for group in family.groups}
        self._framing = self._one_of(family.framing)

    def _pattern(self, pattern: str) -> Format:
        for name in ("WORD", "RANDOM"):
            if name in pattern:
                self._context.keep(placeholder(name))
        return pattern_format(self._respell(pattern), _GAP, self._context.literal)

    def _one_of(self, patterns: Iterable[str]) -> Format:
        return choice(map(self._pattern, patterns))

    def _any_call(self, tools: list[Fields]) -> Format:
        family, tail = self._family, self._pattern(self._family.tail)
        rests: dict[str, Format] = {}
        for tool in tools:
            tick()
            name = tool.get("name", str)
            if name != printable(name):
                raise ConstraintError(f"the name of tool {name!r} holds a lone surrogate")
            if not family.carries(name):
                raise ConstraintError(f"this model's calls have no way to write the name {name!r}")
            if (spelled := family.spell(name)) not in rests:
                rests[spelled] = self._rest(tool, name, tail)
        heads = []
        least = min((len(name.encode()) + rest.cost for name, rest in rests.items()), default=inf)
        for head in dict.fromkeys(map(self._respell, family.heads)):
            before, after = map(self._pattern, head.split("NAME"))
            named = Deferred(partial(_named, rests, after), least + after.cost)
            heads.append(sequence(before, named))
        return choice(heads if least < inf else ())

    def _rest(self, tool: Fields, name: str, tail: Format) -> Format:
        """A call from its arguments on."""
        if tool.get("grammar", dict, None) is not None:
            try:
                return sequence(self._text_argument(tool.child("grammar")), tail)
            except (ConstraintError, PatternError) as error:
                raise ConstraintError(f"in the grammar of tool {name!r}: {error}") from None
        style, lenient = self._family.style, not tool.flag("strict")
        taken_tail = self._family.tail if style else ""
        setting = Setting(style, (), (), self._any_order, inf, True, lenient, taken_tail)
        arguments = self._context.parameters(tool.get("parameters", object, True), setting, name)
        return arguments if style else sequence(arguments, tail)

    def _text_argument(self, grammar: Fields) -> Format:
        """The arguments of a tool that takes one string, which follows the grammar."""
        style = self._family.style
        if style is None:
            text = self._grammar_text(grammar, Spelling.COMMON_ESCAPES, "")
            return sequence(self._pattern(f'{{~"{INPUT}"~:~"'), text, self._pattern('"~}'))
        member, pad = style.member, "\n" * style.trims_newlines
        key_end = member.key_end.replace("TYPE", style.types.get(Type.STRING, ("",))[0])
        before = f"{'{' * style.enclosed}~{member.opener}{INPUT}{key_end}{pad}"
        after = f"{pad}{member.closer.replace('KEY', INPUT)}~{'}' * style.enclosed}"
        after_last = ("", ",~") if style.like_source else ("",)

        def quoted(quotes: Quotes) -> Format:
            text = self._grammar_text(grammar, *_inside(style, quotes))
            return sequence(self._pattern(quotes.opener), text, self._pattern(quotes.closer))

        values = [quoted(style.quotes[0])]
        for quotes in style.quotes[1:]:
            with suppress(ConstraintError):  # Quotes without escapes cannot hold every text.
                values.append(quoted(quotes))
        ends = self._one_of(after + comma for comma in after_last)
        return sequence(self._pattern(before), choice(values), ends)

    def _grammar_text(self, grammar: Fields, spelling: AnySpelling, banned: str) -> Format:
        definition, context = grammar.text("definition"), self._context
        if (syntax := grammar.text("syntax")) == "lark":
            text = grammar_format(context, definition, "lark", spelling=spelling, banned=banned)
        elif syntax == "regex":
            is_cut = banned and spelling is Spelling.BARE
            avoided = containing(terms.words([banned])) if is_cut else NOTHING
            term = pattern_of(definition, search=False, dialect=Dialect.PYTHON).narrow
            text = context.keep(Span(ScalarForm(text_of(term, spelling, avoided), False)))
        else:
            raise ConstraintError(f"the syntax {syntax!r} is not one of: lark, regex")
        if text.cost == inf:
            raise ConstraintError("no text satisfies it")
        return text

    def _group(self, group: Group) -> Format:
        more: Format = EMPTY
        if group.separator and self._parallel:
            more = repeat(sequence(self._one_of(group.separator), self._call), 0, inf)
        return sequence(self._pattern(group.begin), self._call, more, self._one_of(group.end))

    def _groups_that_open(self, *ways: Opens) -> Format:
        return choice(format for group, format in self._groups.items() if group.opens in ways)

    def _thinking(self) -> Format:
        """The text of a thought, which holds no trigger if a call may end it."""
        assert self._family.thought
        ends = self._family.thought.end
        stops = frozenset(filter(None, ends)).union(self._family.triggers if "" in ends else ())
        return self._context.keep(free_text.free_text(stops))

    def _thought(self) -> Format:
        if (thought := self._family.thought) is None:
            return choice(())
        ends = self._one_of(filter(None, thought.end))
        return sequence(self._one_of(thought.begin), self._thinking(), ends)

    def _calls_in_thought(self, begun: bool = False) -> Format:
        thought = self._family.thought
        if thought is None or "" not in thought.end:
            return choice(())
        begin = EMPTY if begun else self._one_of(thought.begin)
        return sequence(begin, self._thinking(), self._groups_that_open(Opens.MARKER))

    def after_thought(self, reply: Format) -> Format:
        assert self._family.thought
        ends = self._one_of(filter(None, self._family.thought.end))
        closed = sequence(self._thinking(), ends, reply)
        return choice([closed, sequence(self._calls_in_thought(begun=True), self._trailer())])

    def _trailer(self) -> Format:
        """Some templates end a line after the last call. That must not commit to another."""
        return sequence(
            _AROUND_CALLS, repeat(sequence(self._framing, _AROUND_CALLS), 0, _MAX_WRAPPINGS)
        )

    def calls_alone(self, gap: Format, answer: Format | None = None) -> Format:
        later = self._groups_that_open(Opens.MARKER, Opens.HEAD)
        # Only where no reasoning parser is waited for does the model get to think first.
        thinks = self._family.whole_turn
        wrapping = choice([self._framing, self._thought()]) if thinks else self._framing
        lead = repeat(sequence(wrapping, gap), 0, _MAX_WRAPPINGS)
        more = repeat(sequence(_GAP, lead, later), 0, inf) if self._parallel else EMPTY
        first = self._groups_that_open(Opens.FIRST)
        calls = sequence(choice([later, self._calls_in_thought()]) if thinks else later, more)
        first, rest = sequence(first, more, self._trailer()), sequence(calls, self._trailer())
        if answer:
            rest = choice([rest, sequence(answer, repeat(self._framing, 0, _MAX_WRAPPINGS))])
        return sequence(gap, choice([first, sequence(lead, rest)]))

    def text_with_calls(self) -> Format:
        family, keep = self._family, self._context.keep
        thought, first = self._thought(), self._groups_that_open(Opens.FIRST)
        text = keep(_text(family, (), self._names))
        calls = choice([self._groups_that_open(Opens.MARKER, Opens.HEAD), self._calls_in_thought()])
        firsts = tuple(f"~{begin}" for begin in family.openings(Opens.FIRST))
        opening = keep(_text(family, firsts, self._names))
        first = sequence(_GAP, first)
        if not self._parallel:
            thoughts = repeat(sequence(thought, text), 0, inf)
            last = optional(sequence(calls, self._trailer()))
            return choice([sequence(first, self._trailer()), sequence(opening, thoughts, last)])
        # Where a group has no end, text that goes on as another call would is taken for one.
        endless = (g.separator for g in family.groups if "" in g.end)
        separators = tuple(dict.fromkeys(t for each in endless for t in each))
        after = keep(_text(family, separators, self._names))
        more = repeat(choice([sequence(calls, after), sequence(thought, text)]), 0, inf)
        return sequence(choice([opening, sequence(first, after)]), more)


def _inside(style: Style, quotes: Quotes) -> tuple[AnySpelling, str]:
    """How a grammar's text is spelled between the quotes, and what may not stand there."""
    if quotes.escapes:
        # A run of three quotes may span terminals.
        return PythonString(quotes.closer, quotes.raw_lines), quotes.closer * (
            len(quotes.closer) > 1
        )
    # With no quotes, it must not look like the start of the style's others.
    return Spelling.BARE, quotes.closer or style.quotes[0].opener[:1] or style.banned


def _named(rests: dict[str, Format], after: Format) -> Format:
    return choice(sequence(plain(name), after, rest) for name, rest in rests.items())


@lru_cache(maxsize=256)
def _text(family: Family, not_first: Patterns, names: frozenset[str]) -> Span:
    """Free text in which no call or thought begins. Nor does a call after one of `not_first`.

    Where calls look like code, only the tools' `names` begin one, so `[str(x) for x in y]` is text.
    """
    heads = terms.words(f"{name}(" for name in names) if names else _term(family, family.heads)
    thoughts = family.thought.begin if family.thought else ()
    stops = [terms.words((*family.triggers, *thoughts))]
    stops.append(terms.cat(_term(family, family.openings(Opens.HEAD)), heads))
    avoided = containing(terms.alt(stops)), terms.cat(_term(family, not_first), heads, ANYTHING)
    lexeme = text_of(ANYTHING, Spelling.BARE, terms.alt(avoided))
    return Span(ScalarForm(lexeme, False), markers=True)


def _term(family: Family, patterns: Patterns) -> Term:
    """At least what the reader takes for one of them."""
    regexes = {"~": r"[ \t\r\n]*", "NAME": f"{family.name_chars}+"}
    regexes |= dict.fromkeys(PLACEHOLDERS, r"[\w.\-]+")
    return terms.alt(
        terms.cat(
            *(
                pattern_of(regexes[part], search=False).wide if index % 2 else terms.words([part])
                for index, part in enumerate(split(pattern))
            )
        )
        for pattern in patterns
    )
