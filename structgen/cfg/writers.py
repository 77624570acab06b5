"""Rules as plain GBNF and plain Lark, which leave a backend no room for interpretation."""

from collections.abc import Callable
from math import inf

from structgen.cfg.regular import parts_of
from structgen.cfg.rules import ROOT, Concat, Either, Expr, Ref, Repeat, Rules, Tokens
from structgen.limits import tick
from structgen.regex.terms import EMPTY, Op, Term

TokenIds = Callable[[Tokens], str]
"""What stands between `<[` and `]>` for the tokens."""


def as_gbnf(grammar: Rules, token_ids: TokenIds | None = None) -> str:
    """Every character as a positive class: XGrammar ends a literal at NUL, and lets encoded
    surrogates through a negated class."""
    return "".join(f"{n} ::= {body}\n" for n, body in _bodies(grammar, ROOT, "{}", token_ids))


def as_lark(grammar: Rules, token_ids: TokenIds | None = None) -> str:
    """Every terminal is one character, so the language is the same under a greedy lexer."""
    return "".join(f"{n}: {body}\n" for n, body in _bodies(grammar, "start", "/{}/", token_ids))


def _bodies(
    grammar: Rules, start: str, class_format: str, token_ids: TokenIds | None
) -> list[tuple[str, str]]:
    names = {name: f"r{index}" for index, name in enumerate(grammar)} | {ROOT: start}

    def text(expr: Expr) -> str:
        tick()
        match expr:
            case Term():
                return _simple(expr, class_format.format) or text(parts_of(expr))
            case Ref(name):
                return names[name]
            case Tokens() if token_ids:
                return f"<[{token_ids(expr)}]>"
            case Concat(parts):
                return " ".join(map(text, parts))
            case Either(parts):
                options = " | ".join(text(part) for part in parts if part is not EMPTY)
                return f"({options})" + "?" * any(part is EMPTY for part in parts)
            case Repeat(part, low, high):
                short = {(0, inf): "*", (1, inf): "+", (0, 1): "?"}.get((low, high))
                count = short or f"{{{low},{'' if high == inf else int(high)}}}"
                return f"({text(part)}){count}"
        raise AssertionError(f"{expr} cannot be written for a backend")

    return [(names[name], text(body)) for name, body in grammar.items()]


def _simple(term: Term, as_class: Callable[[str], str]) -> str:
    """The term's text, or "" if it is to be written as its parts."""
    match term.op:
        case Op.EMPTY:
            return '""'
        case Op.CHARS:
            spans = (dict.fromkeys(map(_escape, span)) for span in term.ranges)
            return as_class(f"[{''.join(map('-'.join, spans))}]")
        case Op.WORDS:
            words = (" ".join(as_class(f"[{_escape(ord(c))}]") for c in w) for w in term.words)
            return f"({' | '.join(words)})"
        case Op.REPEAT if term.parts[0].op is Op.CHARS and term.low < 2 and term.high == inf:
            # With `+`, XGrammar can allow a token whose end does not fit what follows.
            return " ".join([_simple(term.parts[0], as_class)] * (term.low + 1)) + "*"
    return ""


def _escape(code: int) -> str:
    """Never `\\x`, which XGrammar reads on for as long as there are digits."""
    if code < 0x80 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"
