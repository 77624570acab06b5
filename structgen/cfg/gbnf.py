"""GBNF, read into rules and written back in a form that leaves no room for interpretation."""

import re

from structgen.cfg import rules as ast
from structgen.cfg.rules import Chars, Expr, Ref, Rules
from structgen.errors import ConstraintError
from structgen.limits import tick

_HEAD = re.compile(r"(?:\s|#[^\r\n]*+)*+[\w.-]++\s*+::=")
_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\r\n]*)
      | (?P<head>[\w-][\w.-]*+\s*+::=)
      | (?P<name>[\w-][\w.-]*+)
      | (?P<literal>"(?:[^"\\]|\\.)*+")
      | (?P<set>\[(?:[^\]\\]|\\.)*+\])
      | (?P<quantifier>[*+?]|\{\s*+(?:[0-9]{1,9}\s*+(?:,\s*+[0-9]{0,9})?|,\s*+[0-9]{1,9})\s*+\})
      | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."
_CHARACTERS = re.compile(_CHARACTER, re.DOTALL)
_RANGES = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_OPENERS = ('"', "[")
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


class GbnfSyntaxError(ConstraintError):
    """The text is not plain GBNF, though a backend may know it as an extension."""


def is_gbnf(text: str) -> bool:
    """Whether it opens with a GBNF rule. A `::=` inside a Lark literal does not count."""
    return _HEAD.match(text) is not None


def parse(text: str) -> Rules:
    """The rules that matter, starting from "root"."""
    rules: Rules = {}
    first_use: dict[str, int] = {}
    name, offset = "", 0
    groups: list[list[list[Expr]]] = [[[]]]
    try:
        for match in _TOKEN.finditer(text + "\nend ::="):
            kind, token, offset = match.lastgroup, match[0], min(match.start(), len(text))
            parts = groups[-1][-1]
            tick()
            if kind == "blank":
                continue
            if kind == "head":
                if len(groups) > 1:
                    raise ValueError(f"a '(' in rule {name!r} is not closed")
                if name:
                    rules[name] = ast.either(map(ast.concat, groups[0]))
                name, groups = token[:-3].strip(), [[[]]]
                if name in rules and offset < len(text):
                    raise ValueError(f"rule {name!r} is defined twice")
            elif not name:
                raise ValueError("expected a rule, such as root ::= ...")
            elif kind == "name":
                first_use.setdefault(token, offset)
                parts.append(Ref(token))
            elif kind == "literal":
                spelled = []
                for character in _CHARACTERS.finditer(token, 1, len(token) - 1):
                    tick()
                    spelled.append(ast.literal(_unescape(character[0])))
                parts.append(ast.concat(spelled))
            elif kind == "set":
                parts.append(_class(token[1:-1]))
            elif kind == "quantifier" and parts:
                least, most = ast.bounds_of(token)
                if most is not None and most < least:
                    raise ValueError(f"the bounds of {token} are the wrong way round")
                parts[-1] = ast.repeat(parts[-1], least, most)
            elif token == ".":
                parts.append(ast.chars([], negated=True))
            elif token == "(":
                groups.append([[]])
            elif token == "|":
                groups[-1].append([])
            elif token == ")" and len(groups) > 1:
                group = ast.either(map(ast.concat, groups.pop()))
                groups[-1][-1].append(group)
            else:
                raise ValueError(
                    f"{token!r} is not {'closed' if token in _OPENERS else 'expected'}"
                )
        for name in first_use:
            if name not in rules:
                offset = first_use[name]
                raise ValueError(f"rule {name!r} is not defined")
    except ConstraintError:
        raise
    except ValueError as error:
        line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
        raise GbnfSyntaxError(f"GBNF line {line}, column {column}: {error}") from None
    if "root" not in rules:
        raise ConstraintError("the GBNF grammar has no rule named 'root'")
    rules = ast.trim(rules)
    if rules["root"] == ast.NOTHING:
        raise ConstraintError("no text matches the GBNF grammar: rule 'root' can never finish")
    return rules


def _unescape(character: str) -> str:
    if len(character) == 1:
        return character
    if len(character) > 2:
        if int(character[2:], 16) > 0x10FFFF:
            raise ValueError(f"{character} is not a character")
        return chr(int(character[2:], 16))
    if character[1].isalnum() and character[1] not in _ESCAPES:
        raise ValueError(f"{character} is not an escape that GBNF has")
    return _ESCAPES.get(character[1], character[1])


def _class(body: str) -> Expr:
    ranges = []
    for low, high in _RANGES.findall(body.removeprefix("^")):
        ranges.append((ord(_unescape(low)), ord(_unescape(high or low))))
        if ranges[-1][0] > ranges[-1][1]:
            raise ValueError(f"the range {low}-{high} runs backwards")
    return ast.chars(ranges, negated=body.startswith("^"))


def write(rules: Rules) -> str:
    """Every character as a positive class: xgrammar ends a literal at NUL, and lets encoded
    surrogates through a negated class."""
    names = {name: f"r{index}" for index, name in enumerate(rules)} | {"root": "root"}

    def leaf(expr: Expr) -> str | None:
        if isinstance(expr, Chars):
            return ast.class_text(expr)
        return names[expr.name] if isinstance(expr, Ref) else None

    return "".join(f"{names[name]} ::= {ast.grammar_text(rules[name], leaf)}\n" for name in rules)
