"""A GBNF or Lark grammar as formats."""

import json
from math import inf

from structgen.cfg import loops, regular, rules, seams
from structgen.cfg.reader import Syntax, looks_outside, read_grammar, within_depth
from structgen.cfg.rules import ROOT, Concat, Either, Expr, Json, Leaf, Ref, Repeat, Rules, Tokens
from structgen.cfg.syntax import GrammarSyntaxError
from structgen.cursor.tags.context import Context, NeedsBackendError
from structgen.cursor.tags.formats import Format, Rule, choice, repeat, sequence
from structgen.cursor.tags.schemas import Setting
from structgen.cursor.tags.spans import span
from structgen.errors import ConstraintError
from structgen.limits import tick
from structgen.regex import terms
from structgen.regex.terms import Op, Term

_BARE_JSON = Setting(
    None, (), (), any_order=False, max_whitespace=inf, is_tool=False, lenient=False
)
_MAX_LITERALS = 64
_MAX_TOKEN_ID = 1 << 21
_UNSETTLED = 1e12  # Not infinite, since a repeat multiplies it by zero.


def grammar_format(context: Context, text: str, syntax: Syntax | None = None) -> Format:
    """Raises `NeedsBackendError` for a text that only a backend might read."""
    try:
        cfg = read_grammar(text, syntax)
    except GrammarSyntaxError as error:
        raise NeedsBackendError from error
    context.literals += cfg.literals
    with within_depth():
        if looks_outside(cfg.rules):
            context.notes.refuse(
                "",
                "beside nesting, tokens or %json, look-around cannot see past its terminal's text",
                "match the neighbouring text in the rule",
            )
        grammar = cfg.rules
        if not isinstance(grammar[ROOT], Term):
            grammar = loops.without_left_recursion(seams.for_cursor(grammar))
        return _Builder(context, grammar).root()


class _Builder:
    def __init__(self, context: Context, grammar: Rules) -> None:
        self._context = context
        self._grammar = grammar
        fixed_text = "\0".join(context.literals)
        self._ends = tuple(n for n in context.tokens.ends.values() if n and n in fixed_text)
        self._leaves: dict[Leaf, Format] = {}

    def root(self) -> Format:
        """A format's cost comes from its parts', so the rules' costs are settled first."""
        grammar, users = self._grammar, rules.users_of(self._grammar)
        stand_ins = {name: Rule(_UNSETTLED, nullable=False) for name in grammar}
        self._leaves |= {Ref(name): rule for name, rule in stand_ins.items()}
        wave = set(grammar)
        while wave:
            changed = []
            for name in wave:
                rule = stand_ins[name]
                body = rule.body = self._format(grammar[name])
                found = min(body.cost, _UNSETTLED), body.nullable, body.ends
                if found != (rule.cost, rule.nullable, rule.ends):
                    rule.cost, rule.nullable, rule.ends = found
                    changed.append(name)
            wave = {user for name in changed for user in users[name]}
        return stand_ins[ROOT].body

    def _format(self, expr: Expr) -> Format:
        tick()
        match expr:
            case Concat(parts):
                return sequence(*map(self._format, parts))
            case Either(parts):
                return choice(map(self._format, parts))
            case Repeat(part, low, high):
                return repeat(self._format(part), low, high)
        if expr not in self._leaves:
            self._leaves[expr] = self._leaf(expr)
        return self._leaves[expr]

    def _leaf(self, leaf: Leaf) -> Format:
        if isinstance(leaf, Term):
            return self._regular(leaf)
        if isinstance(leaf, Tokens):
            return self._token(leaf)
        assert isinstance(leaf, Json)
        return self._json(leaf)

    def _regular(self, term: Term) -> Format:
        """An end-of-sequence token ends the output only as a literal, so it is taken out."""
        if term.op is Op.CHARS and term.ranges[0][0] == term.ranges[-1][1]:
            return self._context.literal(chr(term.ranges[0][0]))
        if term.op is Op.WORDS and (len(term.words) <= _MAX_LITERALS or self._names_end(term)):
            return choice(map(self._context.literal, term.words))
        if self._ends and term.plain and self._names_end(term):
            return self._format(regular.parts_of(term))
        return self._context.keep(span(term))

    def _names_end(self, term: Term) -> bool:
        if term.op is Op.WORDS:
            return any(word.endswith(self._ends) for word in term.words)
        return any(map(self._names_end, terms.sequence(term) if term.op is Op.CAT else term.parts))

    def _token(self, tokens: Tokens) -> Format:
        ids = []
        for member in tokens.members:
            if isinstance(member, range) and member[-1] > _MAX_TOKEN_ID:
                raise ConstraintError(f"no vocabulary has a token {member[-1]}")
            for token in [member] if isinstance(member, str) else member:
                tick()
                ids.append(self._context.tokens.token(token, wanted=not tokens.negated))
        return self._context.token(ids, negated=tokens.negated)

    def _json(self, leaf: Json) -> Format:
        context = self._context
        try:
            body = context.body(json.loads(leaf.schema), _BARE_JSON)
        except ConstraintError as error:
            reason = f"{leaf.place}: in %json, at {error.pointer or '/'}: {error.reason}"
            raise ConstraintError(reason, hint=error.hint) from None
        return context.add_body(body, "")
