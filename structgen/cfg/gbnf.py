"""GBNF as llama.cpp and XGrammar write it, read into rules."""

import re
from dataclasses import replace

from structgen.cfg import rules, states
from structgen.cfg.rules import ROOT, Expr, Ref, Tokens
from structgen.cfg.syntax import QUANTIFIER, TOKEN, Cfg, ExtensionError, Piece, Scanner, tokens_of
from structgen.errors import ConstraintError
from structgen.regex import charsets, terms
from structgen.regex.patterns import PatternError, pattern_of
from structgen.regex.render import render
from structgen.regex.terms import EMPTY, NOTHING, Term

_NAME = r"[\w-][\w.-]*+"
_STRING = r'"(?:[^"\\]|\\.)*+"'
_HEAD = rf"""{_NAME}(?:[ \t]*+\[\s*+[a-z_]{{4,}}+\s*+(?:[=,](?:{_STRING}|[^\]"])*+)?\])?\s*+::="""
_OPENING = re.compile(rf"\ufeff?(?:\s|#[^\r\n]*+)*+{_HEAD}")
_PIECE = re.compile(
    rf"""(?P<blank>[\s\ufeff]+|\#[^\r\n]*)
       | (?P<head>{_HEAD})
       | (?P<macro>(?:Regex|Token|ExcludeToken|Substring|TagDispatch|TokenTagDispatch)\()
       | (?P<name>{_NAME})
       | (?P<literal>{_STRING})
       | (?P<set>\[(?:[^\]\\]|\\.)*+\])
       | (?P<token>!?{TOKEN})
       | (?P<quantifier>{QUANTIFIER})
       | (?P<mark>\(=|.)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\."
_ESCAPED = re.compile(_ESCAPE, re.DOTALL)
_RANGES = re.compile(f"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


def is_gbnf(text: str) -> bool:
    """Whether it opens with a GBNF rule. A `::=` inside a Lark literal does not count."""
    return _OPENING.match(text) is not None


def read(text: str) -> Cfg:
    return _Reader(text).grammar()


class _Reader:
    def __init__(self, text: str) -> None:
        self._scanner = Scanner("GBNF", _PIECE, text)
        self._cfg = Cfg({})
        self._first_use: dict[str, Piece] = {}

    def grammar(self) -> Cfg:
        scanner, defined = self._scanner, self._cfg.rules
        while (head := scanner.take()).kind != "end":
            if head.kind != "head":
                raise scanner.unexpected(head, "a rule, such as root ::= ...")
            name = head.text[:-3].strip()
            if "[" in name:
                raise scanner.error(head, "a rule has options", ExtensionError)
            if name in defined:
                raise scanner.error(head, f"rule {name!r} is defined twice", ConstraintError)
            defined[name] = self._choice()
        for name, use in self._first_use.items():
            if name not in defined:
                raise scanner.error(use, f"rule {name!r} is not defined", ConstraintError)
        if ROOT not in defined:
            raise ConstraintError(f"the GBNF grammar has no rule named {ROOT!r}")
        return self._cfg

    def _choice(self) -> Expr:
        scanner = self._scanner
        options: list[list[Expr]] = [[]]
        while scanner.next.kind not in ("head", "end") and scanner.next.text != ")":
            piece, parts = scanner.take(), options[-1]
            if piece.text == "|":
                options.append([])
            elif piece.kind == "quantifier" and parts:
                parts[-1] = rules.repeat(parts[-1], *scanner.bounds(piece))
            else:
                parts.append(self._atom(piece))
        return rules.either(map(rules.concat, options))

    def _atom(self, piece: Piece) -> Expr:
        scanner, text = self._scanner, piece.text
        match piece.kind, text:
            case "name", _:
                self._first_use.setdefault(text, piece)
                return Ref(text)
            case "literal", _:
                self._cfg.literals.append(self._unescape(text[1:-1], piece))
                return rules.literal(self._cfg.literals[-1])
            case "set", _:
                return self._class(piece)
            case "token", _:
                tokens = tokens_of(text.removeprefix("!"))
                return replace(tokens, negated=not tokens.negated) if text[0] == "!" else tokens
            case "macro", _:
                return self._macro(piece)
            case _, ".":
                return terms.ANY
            case _, "(" | "(=":
                group = self._choice()
                if not scanner.skip(")"):
                    raise scanner.error(piece, "'(' is not closed")
                # XGrammar's look-ahead is a hint for its cache, and changes no verdict.
                return group if text == "(" else EMPTY
        fault = "closed" if text in '["' else "expected"
        raise scanner.error(piece, f"{text!r} is not {fault}")

    def _class(self, piece: Piece) -> Term:
        body, ranges = piece.text[1:-1], []
        for low, high in _RANGES.findall(body.removeprefix("^")):
            ranges.append(
                (ord(self._unescape(low, piece)), ord(self._unescape(high or low, piece)))
            )
            if ranges[-1][0] > ranges[-1][1]:
                raise self._scanner.error(piece, f"the range {low}-{high} runs backwards")
        members = charsets.union(ranges)
        return terms.chars(charsets.complement(members) if body.startswith("^") else members)

    def _unescape(self, text: str, piece: Piece) -> str:
        def character(match: re.Match[str]) -> str:
            letter, digits = match[0][1], match[0][2:]
            if digits and int(digits, 16) > charsets.LAST:
                raise self._scanner.error(piece, f"{match[0]} is not a character")
            if not digits and letter.isalnum() and letter not in _ESCAPES:
                raise self._scanner.error(piece, f"{match[0]} is not an escape that GBNF has")
            return chr(int(digits, 16)) if digits else _ESCAPES.get(letter, letter)

        return _ESCAPED.sub(character, text)

    def _macro(self, macro: Piece) -> Expr:
        scanner, arguments = self._scanner, []
        while (piece := scanner.take()).kind != "end" and piece.text != ")":
            arguments += [] if piece.text == "," else [piece]
        texts = [argument.text for argument in arguments]
        if piece.kind == "end":
            raise scanner.error(macro, "'(' is not closed")
        if macro.text in ("Token(", "ExcludeToken(") and re.fullmatch(
            "[0-9]{1,9}( [0-9]{1,9})*", " ".join(texts)
        ):
            ids = tuple(range(int(text), int(text) + 1) for text in texts)
            return Tokens(ids, negated=macro.text != "Token(")
        options = "".join(texts[1:])
        known = options in ("", "json_string=false", "json_string=true")
        if macro.text == "Regex(" and known and texts and arguments[0].kind == "literal":
            return self._regex(arguments[0], in_json=options.endswith("true"))
        raise scanner.error(macro, f"{macro.text}...) is XGrammar's", ExtensionError)

    def _regex(self, piece: Piece, in_json: bool) -> Term:
        source = self._unescape(piece.text[1:-1], piece)
        try:
            term = states.plain(pattern_of(source, search=False).narrow)
            if in_json and term is not EMPTY and term is not NOTHING:
                term = pattern_of(render(term, escaped=True), search=False).narrow
        except PatternError as error:
            raise self._scanner.error(piece, f"the regex is refused: {error}") from None
        return term
