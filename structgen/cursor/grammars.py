"""A GBNF or Lark grammar as a format."""

import json
from math import inf

from structgen.cfg import regular, rules
from structgen.cfg.lexer import Opaque
from structgen.cfg.reader import NO_TEXT, Syntax, read_grammar, within_depth
from structgen.cfg.rules import ROOT, Either, EndName, Expr, Json, Leaf, Terminal, Tokens
from structgen.cfg.simplify import as_term
from structgen.cfg.syntax import Cfg, GrammarSyntaxError
from structgen.cursor.parser import Parser
from structgen.cursor.tags.context import Context, NeedsBackendError
from structgen.cursor.tags.formats import NOTHING, EndMarker, Format
from structgen.cursor.tags.schemas import Setting
from structgen.cursor.tags.spans import span
from structgen.errors import ConstraintError
from structgen.limits import tick
from structgen.regex import terms
from structgen.regex.spellings import AnySpelling, Spelling
from structgen.regex.terms import Term

_BARE_JSON = Setting(
    None, (), (), any_order=False, max_whitespace=inf, is_tool=False, lenient=False
)
_MAX_TOKEN_ID = 1 << 21
_MAX_SPAN_SIZE = 400
_BYTES_A_CHARACTER = 100  # of a grammar's text, in its rules and their automata


def grammar_format(
    context: Context,
    text: str,
    syntax: Syntax | None = None,
    *,
    spelling: AnySpelling = Spelling.BARE,
    banned: str = "",
) -> Format:
    """Unless the `spelling` is bare, the text is the inside of a string. It never holds `banned`.

    Raises `NeedsBackendError` for a grammar that only a backend might read, unless it is for
    such a value, which no backend can run.
    """
    is_value = spelling is not Spelling.BARE or bool(banned)
    try:
        cfg = read_grammar(text, syntax)
    except GrammarSyntaxError as error:
        if is_value:
            raise ConstraintError(error.reason, hint=error.hint) from None
        raise NeedsBackendError from error
    context.held_bytes += _BYTES_A_CHARACTER * len(text)
    with within_depth():
        cfg = _settle_look_around(context, cfg)
        names_end = not is_value and _name_tokens(context, cfg)
        root = cfg.rules[ROOT]
        is_small = regular.extent(root).size <= _MAX_SPAN_SIZE
        if isinstance(root, Term) and is_small and not (is_value or names_end or cfg.ignored):
            return _checked(context.keep(span(root)))
        leaves = _Leaves(context, is_value)
        return _checked(Parser(cfg, leaves.format, spelling=spelling, banned=banned.encode()))


def _checked(format: Format) -> Format:
    if format is NOTHING or format.cost == inf:
        raise ConstraintError(NO_TEXT)
    return format


def _settle_look_around(context: Context, cfg: Cfg) -> Cfg:
    """Look-around sees only its own term, so a grammar that needs more becomes one term."""
    if not cfg.looks_outside():
        return cfg
    if (whole := as_term(cfg)) is not None:
        return Cfg({ROOT: whole}, cfg.literals)
    context.notes.refuse(
        "",
        f"the look-around in {', '.join(cfg.looking[:5]) or 'a terminal'} sees text beside the "
        "terminal in a way that cannot be followed beside nesting, tokens or %json",
        "match the neighbouring text in the rule",
    )

    def freed(leaf: Leaf) -> Leaf:
        if isinstance(leaf, Terminal) and isinstance(leaf.leaf, Term):
            leaf.leaf = regular.without_looking_outside(leaf.leaf)
        return regular.without_looking_outside(leaf) if isinstance(leaf, Term) else leaf

    for terminal in cfg.ignored:
        freed(terminal)
    cfg.rules = {name: rules.map_leaves(body, freed) for name, body in cfg.rules.items()}
    return cfg


def _name_tokens(context: Context, cfg: Cfg) -> bool:
    """Let special tokens stand for their names in literals, and say whether one ends the output.

    The output may end before the name of an end-of-sequence token, so that becomes a leaf.
    """
    fixed_text = "\0".join(cfg.literals)
    context.literals.append(fixed_text)
    names = [name for name in context.tokens.ends.values() if name and name in fixed_text]

    def with_ends(leaf: Leaf) -> Expr:
        term = leaf.leaf if isinstance(leaf, Terminal) else leaf
        options: list[Expr] = [leaf]
        for name in names if isinstance(term, Term) and term.plain else ():
            assert isinstance(term, Term)
            if (head := regular.before_suffix(term, name)) is not terms.NOTHING:
                before = Terminal(head) if isinstance(leaf, Terminal) else head
                options.append(rules.concat([before, EndName(name)]))
        return Either(tuple(options)) if options[1:] else leaf

    if names:
        cfg.rules = {name: rules.map_leaves(body, with_ends) for name, body in cfg.rules.items()}
    return bool(names)


class _Leaves:
    """Formats for the leaves that are not text."""

    def __init__(self, context: Context, is_value: bool) -> None:
        self._context = context
        self._is_value = is_value

    def format(self, leaf: Opaque) -> Format:
        if self._is_value:
            raise ConstraintError("the grammar of a string's value cannot hold tokens or %json")
        if isinstance(leaf, EndName):
            return EndMarker(leaf.name.encode())
        return self._token(leaf) if isinstance(leaf, Tokens) else self._json(leaf)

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
