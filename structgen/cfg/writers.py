"""Rules as plain GBNF and plain Lark, which leave a backend no room for interpretation."""

from collections.abc import Callable
from math import inf

from structgen.cfg.lexemes import Lexemes
from structgen.cfg.regular import is_wide_class, parts_of
from structgen.cfg.rules import ROOT, Concat, Either, Expr, Ref, Repeat, Rules, Tokens, repeat
from structgen.limits import tick
from structgen.regex.render import render
from structgen.regex.terms import EMPTY, Op, Term

TokenIds = Callable[[Tokens], str]
"""What stands between `<[` and `]>` for the tokens."""


def as_gbnf(grammar: Rules, token_ids: TokenIds | None = None) -> str:
    """Every character as a positive class: XGrammar ends a literal at NUL, and lets encoded
    surrogates through a negated class."""

    def regular(term: Term) -> str | Expr:
        match term.op:
            case Op.CHARS:
                spans = (dict.fromkeys(map(_escape, span)) for span in term.ranges)
                return f"[{''.join(map('-'.join, spans))}]"
            case Op.WORDS:
                words = (" ".join(f"[{_escape(ord(c))}]" for c in word) for word in term.words)
                return f"({' | '.join(words)})"
            case Op.REPEAT if term.parts[0].op is Op.CHARS and term.low < 2 and term.high == inf:
                # With `+`, XGrammar can allow a token whose end does not fit what follows.
                return " ".join([str(regular(term.parts[0]))] * (term.low + 1)) + "*"
        return parts_of(term)

    writer = _Writer(
        {name: _in_runs(body) for name, body in grammar.items()}, ROOT, regular, token_ids
    )
    return "".join(f"{name} ::= {body}\n" for name, body in writer.rules())


def _in_runs(expr: Expr) -> Expr:
    """`(a | x)*` as `(a+ | x)*`: XGrammar is quick inside a run of one class, and only there."""
    match expr:
        case Concat(parts) | Either(parts):
            return type(expr)(tuple(map(_in_runs, parts)))
        case Repeat(Either(parts), low, high) if high == inf:
            runs = (repeat(p, 1, inf) if is_wide_class(p) else _in_runs(p) for p in parts)
            return Repeat(Either(tuple(runs)), low, high)
        case Repeat(part, low, high):
            return Repeat(_in_runs(part), low, high)
    return expr


def as_lark(grammar: Rules, lexemes: Lexemes, token_ids: TokenIds | None = None) -> str:
    """The language is the same under a greedy lexer as with none."""
    names: dict[Term, str] = {}

    def regular(term: Term) -> str | Expr:
        opened = lexemes.opened(term)
        return names.setdefault(term, f"T{len(names)}") if opened is term else opened

    lines = _Writer(grammar, "start", regular, token_ids).rules()
    lines += [(name, f"/{render(term, escaped=False)}/") for term, name in names.items()]
    return "".join(f"{name}: {body}\n" for name, body in lines)


def _escape(code: int) -> str:
    """Never `\\x`, which XGrammar reads on for as long as there are digits."""
    if code < 0x80 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"


class _Writer:
    """`regular` gives a term's text, or the parts to write in its place."""

    def __init__(
        self,
        grammar: Rules,
        start: str,
        regular: Callable[[Term], str | Expr],
        token_ids: TokenIds | None,
    ) -> None:
        self._grammar = grammar
        self._names = {name: f"r{index}" for index, name in enumerate(grammar)} | {ROOT: start}
        self._regular = regular
        self._token_ids = token_ids

    def rules(self) -> list[tuple[str, str]]:
        return [(self._names[name], self._text(body)) for name, body in self._grammar.items()]

    def _text(self, expr: Expr | str) -> str:
        tick()
        match expr:
            case str():
                return expr
            case Term():
                return '""' if expr is EMPTY else self._text(self._regular(expr))
            case Ref(name):
                return self._names[name]
            case Tokens() if self._token_ids:
                return f"<[{self._token_ids(expr)}]>"
            case Concat(parts):
                return " ".join(map(self._text, parts))
            case Either(parts):
                options = " | ".join(self._text(part) for part in parts if part is not EMPTY)
                return f"({options})" + "?" * any(part is EMPTY for part in parts)
            case Repeat(part, low, high):
                short = {(0, inf): "*", (1, inf): "+", (0, 1): "?"}.get((low, high))
                count = short or f"{{{low},{'' if high == inf else int(high)}}}"
                return f"({self._text(part)}){count}"
        raise AssertionError(f"{expr} cannot be written for a backend")
