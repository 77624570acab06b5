"""Lark's text as a tree of definitions. Nothing is looked up yet."""

import json
import re
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from math import inf

from structgen.cfg import rules
from structgen.cfg.rules import Json, Tokens
from structgen.cfg.syntax import QUANTIFIER, TOKEN, ExtensionError, Piece, Scanner, tokens_of
from structgen.errors import ConstraintError
from structgen.regex import charsets, terms
from structgen.regex.terms import Term

_PIECE = re.compile(
    rf"""(?P<blank>[^\S\n]+|\ufeff|(?://|\#)[^\n]*|\\[ \r]*\n)
       | (?P<newline>\n)
       | (?P<name>[A-Za-z_](?:\w|-(?!>))*+)
       | (?P<number>-?[0-9]{{1,9}})
       | (?P<literal>(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')(?:i\b)?)
       | (?P<regex>/(?:[^/\\]|\\.)*+/(?:[imslux]+\b)?)
       | (?P<token>{TOKEN})
       | (?P<directive>%\w+)
       | (?P<quantifier>{QUANTIFIER})
       | (?P<mark>->|\.\.|.)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(
    r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U00(?:0[0-9A-Fa-f]|10)[0-9A-Fa-f]{4}|.)"
)
_ESCAPES = dict(zip('nftr\\"', '\n\f\t\r\\"', strict=True))
_LIBRARIES = ("common", "unicode", "python", "lark")
_IDLE_OPTIONS = {"no_forcing", "allow_initial_skip"}
_CLASS = re.compile(r"\[(?:\^.|\\|\w*\w-\w)")
_CLASS_HINT = "a character class goes between slashes, as in /[a-z]/"


@dataclass(frozen=True)
class Name:
    text: str
    arguments: tuple["Node", ...]
    module: "Module"
    piece: Piece = field(compare=False)

    @property
    def is_terminal(self) -> bool:
        return _is_terminal(self.text)

    def error(self, reason: str) -> ConstraintError:
        return self.module.scanner.error(self.piece, reason, ConstraintError)

    def undefined(self) -> ConstraintError:
        reason = f"{self.text!r} is not defined"
        if self.text in _library("common").definitions:
            reason += f"; add %import common.{self.text}"
        elif _is_in_class(self.module.scanner.text, self.piece):
            reason += f"; {_CLASS_HINT}"
        return self.error(reason)


@dataclass(frozen=True)
class Regex:
    source: str
    flags: str
    scanner: Scanner = field(compare=False)
    piece: Piece = field(compare=False)


@dataclass(frozen=True)
class Sequence:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Loop:
    part: "Node"
    low: int
    high: float
    lazy: bool = False


@dataclass(frozen=True)
class Both:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Not:
    part: "Node"


Node = Term | Tokens | Json | Name | Regex | Sequence | Choice | Loop | Both | Not


@dataclass
class Definition:
    """A `lazy` rule is a terminal that ends at its first match."""

    name: Name
    body: Node | None  # None after %declare
    parameters: tuple[str, ...] = ()
    lazy: bool = False


@dataclass(eq=False)
class Module:
    scanner: Scanner
    definitions: dict[str, Definition] = field(default_factory=dict)
    ignored: list[Definition] = field(default_factory=list)
    literals: list[str] = field(default_factory=list)


def parse(text: str) -> Module:
    return _Parser(text).module()


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _is_in_class(text: str, piece: Piece) -> bool:
    """Whether it follows a bracket that was meant as in a regex, and not as an option."""
    return piece.offset > 0 and bool(_CLASS.match(text, piece.offset - 1))


@cache
def _library(name: str) -> Module:
    return parse((files("lark") / "grammars" / f"{name}.lark").read_text(encoding="utf-8"))


class _Parser:
    def __init__(self, text: str) -> None:
        self._scanner = Scanner("Lark", _PIECE, text)
        self._module = Module(self._scanner)
        self._brackets = 0
        self._line_ended = False
        self._changes: list[tuple[Definition, bool]] = []

    def module(self) -> Module:
        scanner = self._scanner
        if scanner.next.text == "{":
            raise scanner.error(scanner.next, "llguidance's JSON form", ExtensionError)
        while scanner.next.kind != "end":
            self._line_ended = False
            if scanner.skip("\n"):
                continue
            if scanner.next.kind == "directive":
                self._directive(scanner.take())
            else:
                self._define(self._definition())
            if not self._line_ended and scanner.next.kind not in ("newline", "end"):
                raise scanner.unexpected(scanner.next, "the end of the line")
        for definition, extends in self._changes:
            self._change(definition, extends)
        return self._module

    def _define(self, definition: Definition, name: Name | None = None) -> None:
        name = name or definition.name
        if self._module.definitions.setdefault(name.text, definition) is not definition:
            raise name.error(f"{name.text!r} is defined twice")

    def _change(self, new: Definition, extends: bool) -> None:
        old = self._module.definitions.get(new.name.text)
        if old is None:
            raise new.name.error(f"{new.name.text!r} is not defined, so it cannot be changed")
        if extends and old.body and new.body:
            new.body = Choice((old.body, new.body))
        self._module.definitions[new.name.text] = new

    def _name(self) -> Name:
        piece = self._scanner.take()
        if piece.kind != "name":
            raise self._scanner.unexpected(piece, "a name")
        return Name(piece.text, (), self._module, piece)

    def _names(self, closer: str) -> list[Name]:
        names = [self._name()]
        while self._scanner.skip(","):
            names.append(self._name())
        self._scanner.expect(closer)
        return names

    def _number(self) -> int:
        piece = self._scanner.take()
        if piece.kind != "number":
            raise self._scanner.unexpected(piece, "a number")
        return int(piece.text)

    def _directive(self, piece: Piece) -> None:
        scanner = self._scanner
        match piece.text:
            case "%ignore":
                name = Name("%ignore", (), self._module, piece)
                self._module.ignored.append(Definition(name, self._choice()))
            case "%import":
                self._import(piece)
            case "%declare":
                while scanner.next.kind == "name":
                    self._define(Definition(self._name(), None))
            case "%override" | "%extend":
                self._changes.append((self._definition(), piece.text == "%extend"))
            case "%llguidance" | "%grammar_options":
                options = json.loads(self._json(piece))
                if not isinstance(options, dict) or options.keys() - _IDLE_OPTIONS:
                    raise scanner.error(piece, f"{piece.text} sets options", ExtensionError)
            case _:
                raise scanner.error(piece, f"there is no directive {piece.text}")

    def _import(self, piece: Piece) -> None:
        scanner = self._scanner
        library = scanner.take().text
        if library not in _LIBRARIES:
            reason = f"no file is read for a grammar; %import takes {', '.join(_LIBRARIES)}"
            raise scanner.error(piece, reason, ConstraintError)
        if scanner.skip("("):
            aliases = [(name, name) for name in self._names(")")]
        else:
            scanner.expect(".")
            name = self._name()
            aliases = [(name, self._name() if scanner.skip("->") else name)]
        for name, alias in aliases:
            if (definition := _library(library).definitions.get(name.text)) is None:
                raise name.error(f"{library} has no {name.text!r}")
            self._define(definition, alias)

    def _json(self, directive: Piece) -> str:
        scanner = self._scanner
        while scanner.skip("\n"):
            pass
        start = scanner.next.offset
        try:
            end = json.JSONDecoder().raw_decode(scanner.text, start)[1]
        except ValueError as error:
            reason = f"{directive.text} is not followed by JSON: {error}"
            raise scanner.error(directive, reason, ConstraintError) from None
        scanner.seek(end)
        return scanner.text[start:end]

    def _definition(self) -> Definition:
        scanner = self._scanner
        while scanner.skip("?") or scanner.skip("!"):
            pass
        definition = Definition(self._name(), None)
        if scanner.skip("{"):
            definition.parameters = tuple(name.text for name in self._names("}"))
        if scanner.skip("."):
            self._number()  # A priority picks among the parses of a text, and bans no text.
        suffix = self._options(definition) if scanner.skip("[") else []
        scanner.expect(":")
        definition.body = Sequence((self._choice(), *suffix))
        return definition

    def _options(self, definition: Definition) -> list[Node]:
        """llguidance's options for a rule. Returns the suffix, if there is one."""
        scanner, suffix = self._scanner, []
        while not scanner.skip("]"):
            option = self._name()
            if option.text not in ("lazy", "suffix", "capture", "stop_capture"):
                raise scanner.error(option.piece, f"a rule has {option.text}=", ExtensionError)
            value = [self._atom()] if scanner.skip("=") else []
            suffix += value if option.text == "suffix" else []
            definition.lazy |= option.text in ("lazy", "suffix")
            scanner.skip(",")
        return suffix

    def _choice(self) -> Node:
        scanner, options = self._scanner, []
        while True:
            sides = [self._sequence()]
            while not self._line_ended and scanner.skip("&"):
                sides.append(self._sequence())
            options.append(sides[0] if len(sides) == 1 else Both(tuple(sides)))
            if not self._line_ended and scanner.skip("->"):
                self._name()
                self._skip_newlines()
            if not scanner.skip("|"):
                return options[0] if len(options) == 1 else Choice(tuple(options))
            self._line_ended = False

    def _skip_newlines(self) -> None:
        while self._scanner.skip("\n"):
            self._line_ended = not self._brackets

    def _sequence(self) -> Node:
        scanner = self._scanner
        parts: list[Node] = []
        while True:
            self._skip_newlines()
            if self._line_ended or scanner.next.text in ("", "|", "&", ")", "]", "->"):
                return parts[0] if len(parts) == 1 else Sequence(tuple(parts))
            if parts and scanner.next.kind == "quantifier":
                parts[-1] = Loop(parts[-1], *scanner.bounds(scanner.take()))
            elif not scanner.skip("~"):
                parts.append(self._atom())
            elif parts and scanner.next.kind == "number":
                parts[-1] = Loop(parts[-1], *self._count())
            else:
                parts.append(Not(self._atom()))

    def _count(self) -> tuple[int, int]:
        piece = self._scanner.next
        low = self._number()
        high = self._number() if self._scanner.skip("..") else low
        if not 0 <= low <= high < inf:
            raise self._scanner.error(piece, f"{low}..{high} is no range of counts")
        return low, high

    def _atom(self) -> Node:
        scanner = self._scanner
        piece = scanner.take()
        match piece.kind, piece.text:
            case "name", _:
                arguments = []
                if scanner.skip("{"):
                    arguments.append(self._atom())
                    while scanner.skip(","):
                        arguments.append(self._atom())
                    scanner.expect("}")
                return Name(piece.text, tuple(arguments), self._module, piece)
            case "literal", _:
                return self._range(piece) if scanner.skip("..") else self._literal(piece)
            case "regex", text:
                source, _, flags = text[1:].rpartition("/")
                return Regex(source, flags, scanner, piece)
            case "token", text:
                return tokens_of(text)
            case _, "%json":
                return Json(self._json(piece), scanner.place(piece.offset))
            case _, "(" | "[" as opener:
                self._brackets += 1
                inner = self._choice()
                self._brackets -= 1
                scanner.expect(")" if opener == "(" else "]")
                return inner if opener == "(" else Loop(inner, 0, 1)
            case ("directive", _) | (_, "@"):
                raise scanner.error(piece, f"{piece.text} is a backend's", ExtensionError)
            case _, '"' | "'" | "/":
                raise scanner.error(piece, f"{piece.text!r} is not closed")
        if _is_in_class(scanner.text, piece):
            raise scanner.error(piece, _CLASS_HINT)
        raise scanner.unexpected(piece, "a name, a literal or a group")

    def _literal(self, piece: Piece) -> Node:
        text = _unquote(piece.text)
        if piece.text.endswith("i"):
            return (
                terms.cat(*map(_any_case, text))
                if text.isascii()
                else Regex(re.escape(text), "i", self._scanner, piece)
            )
        self._module.literals.append(text)
        return rules.literal(text)

    def _range(self, first: Piece) -> Term:
        last = self._scanner.take()
        low, high = _unquote(first.text), _unquote(last.text) if last.kind == "literal" else ""
        if len(low) != 1 or len(high) != 1 or low > high:
            raise self._scanner.error(first, "a range runs from one character up to another")
        return terms.chars(charsets.union([(ord(low), ord(high))]))


@cache
def _any_case(character: str) -> Term:
    """For an ASCII character."""
    return terms.chars(charsets.of(character.lower() + character.upper()))


def _unquote(literal: str) -> str:
    """As in Lark, an escape that means nothing keeps its backslash."""

    def character(match: re.Match[str]) -> str:
        letter, digits = match[0][1], match[0][2:]
        if digits:
            return chr(int(digits, 16))
        return letter if letter == literal[0] else _ESCAPES.get(letter, match[0])

    return _ESCAPE.sub(character, literal.removesuffix("i")[1:-1])
