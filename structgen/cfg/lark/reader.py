"""Lark's definitions as rules: names looked up, templates filled in, ignored text let in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from structgen.cfg import regular, rules, states
from structgen.cfg.lark import terminals
from structgen.cfg.lark.borders import settle_borders
from structgen.cfg.lark.greed import apply_greed
from structgen.cfg.lark.parser import (
    Choice,
    Definition,
    Loop,
    Module,
    Name,
    Node,
    Regex,
    Sequence,
    parse,
)
from structgen.cfg.rules import ROOT, Either, Expr, Json, Leaf, Ref, Rules, Terminal, Tokens
from structgen.cfg.syntax import Cfg
from structgen.errors import ConstraintError
from structgen.limits import tick
from structgen.regex import terms
from structgen.regex.patterns import PatternError
from structgen.regex.terms import Op, Term

_MAX_TEMPLATE_USES = 300


def read(text: str) -> Cfg:
    return _Reader(parse(text)).grammar()


class _Reader:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._lazy: set[Terminal] = set()
        self._refs: dict[Name, Ref] = {}
        self._unread: list[tuple[Ref, Definition, tuple[Node, ...]]] = []
        self._template_uses = 0
        self._folded: dict[Name, Node | None] = {}
        self._terms: dict[Node, Term] = {}
        self._written: dict[Terminal, Node] = {}

    def grammar(self) -> Cfg:
        self._refs[start := self._start()] = Ref(ROOT)
        self._unread.append((Ref(ROOT), _definition_of(start), ()))
        found: Rules = {}
        for ref, definition, arguments in self._unread:
            with _blaming(definition):
                found[ref.name] = self._body(definition, arguments)
        cfg = Cfg(found, self._module.literals)
        for definition in self._module.ignored:
            with _blaming(definition):
                cfg.ignored.append(self._terminal(_body_of(definition)))
        apply_greed(cfg, self._lazy)
        cfg.looking = list(dict.fromkeys(map(self._described, settle_borders(cfg))))
        if not cfg.ignored:
            cfg.rules = {
                name: rules.map_leaves(body, _joinable) for name, body in cfg.rules.items()
            }
        return cfg

    def _start(self) -> Name:
        """As in vLLM, the first rule will do if none is named `start`."""
        own = (each.name for each in self._module.definitions.values())
        names = [name for name in own if name.module is self._module and not name.is_terminal]
        if not names:
            raise ConstraintError(
                "the Lark grammar has no rule", hint="begin with start: in lower case"
            )
        return next((name for name in names if name.text == "start"), names[0])

    def _ref(self, name: Name) -> Ref:
        if name not in self._refs:
            definition = _definition_of(name)
            self._template_uses += bool(name.arguments)
            if self._template_uses > _MAX_TEMPLATE_USES:
                raise name.error(f"templates are filled in over {_MAX_TEMPLATE_USES} ways")
            self._refs[name] = Ref(f"{name.text} {len(self._refs)}")
            self._unread.append((self._refs[name], definition, name.arguments))
        return self._refs[name]

    def _body(self, definition: Definition, arguments: tuple[Node, ...]) -> Expr:
        if not definition.lazy:
            bound = dict(zip(definition.parameters, arguments, strict=True))
            return self._expr(_body_of(definition), bound)
        terminal = Terminal(
            states.plain(regular.shortest_matches(self._term(_body_of(definition))))
        )
        self._lazy.add(terminal)
        return terminal

    def _expr(self, node: Node, bound: dict[str, Node]) -> Expr:
        tick()
        match _filled_in(node, bound):
            case Sequence(parts):
                return rules.concat([self._expr(part, bound) for part in parts])
            case Choice(parts):
                return _choice([self._expr(part, bound) for part in parts])
            case Loop(part, low, high):
                return rules.repeat(self._expr(part, bound), low, high)
            case Name() as name if not name.is_terminal:
                return self._ref(name)
            case Tokens() | Json() as leaf:
                return Terminal(leaf)
            case terminal:
                return self._terminal(terminal)

    def _terminal(self, node: Node) -> Terminal:
        self._written[terminal := Terminal(self._term(node))] = node
        return terminal

    def _described(self, terminal: Terminal) -> str:
        """Its name or regex, and where it is defined or, if it is imported, used."""
        match self._written.get(terminal):
            case Name() as name:
                if (defined := _definition_of(name).name).module is self._module:
                    name = defined
                scanner, piece = name.module.scanner, name.piece
            case Regex(scanner=scanner, piece=piece):
                pass
            case _:
                return "%ignore"
        own = scanner is self._module.scanner
        return f"{piece.text:.40} ({scanner.place(piece.offset) if own else 'imported'})"

    def _term(self, node: Node) -> Term:
        if node not in self._terms:
            self._terms[node] = terminals.term_of(terminals.folded(node, self._look_up))
        return self._terms[node]

    def _look_up(self, name: Name) -> Node:
        if name not in self._folded:
            definition = _definition_of(name)
            if not name.is_terminal:
                raise name.error(f"rule {name.text!r} cannot stand inside a terminal")
            self._folded[name] = None
            with _blaming(definition):
                self._folded[name] = terminals.folded(_body_of(definition), self._look_up)
        if (node := self._folded[name]) is None:
            raise name.error(f"terminal {name.text!r} holds itself, which only a rule can")
        return node


def _choice(options: list[Expr]) -> Expr:
    """Literals become one terminal."""
    literals: list[Term] = []
    others: list[Expr] = []
    for option in options:
        leaf = option.leaf if isinstance(option, Terminal) else None
        if isinstance(leaf, Term) and _is_literal(leaf):
            literals.append(leaf)
        else:
            others.append(option)
    if literals:
        others.append(Terminal(rules.union(literals) if literals[1:] else literals[0]))
    return Either(tuple(others)) if others[1:] else others[0]


def _is_literal(term: Term) -> bool:
    """In one case or in any."""
    if term.op is not Op.CAT:
        return term.op in (Op.CHARS, Op.WORDS)
    return all(
        part.op is Op.CHARS and len(part.ranges) <= 2 and all(a == b for a, b in part.ranges)
        for part in terms.sequence(term)
    )


def _joinable(leaf: Leaf) -> Leaf:
    """With nothing ignored, a terminal that bans nothing is a plain part of its rule."""
    return leaf.leaf if isinstance(leaf, Terminal) and not leaf.banned else leaf


def _filled_in(node: Node, bound: dict[str, Node]) -> Node:
    if not isinstance(node, Name) or not bound:
        return node
    arguments = tuple(_filled_in(argument, bound) for argument in node.arguments)
    node = bound.get(node.text, node)
    return replace(node, arguments=arguments) if arguments and isinstance(node, Name) else node


def _definition_of(name: Name) -> Definition:
    definition = name.module.definitions.get(name.text)
    if definition is None:
        raise name.undefined()
    if len(definition.parameters) != len(name.arguments):
        count = len(definition.parameters)
        raise name.error(f"{name.text!r} takes {count} arguments, not {len(name.arguments)}")
    return definition


def _body_of(definition: Definition) -> Node:
    if definition.body is None:
        raise definition.name.error(
            f"{definition.name.text!r} is declared, and has no text: terminals that a postlexer "
            "makes, as for indentation, cannot be enforced"
        )
    return definition.body


@contextmanager
def _blaming(definition: Definition) -> Iterator[None]:
    """A backend may yet take the regex: it may be Rust's, or large only when made plain."""
    try:
        yield
    except PatternError as error:
        name = definition.name
        scanner, piece = name.module.scanner, name.piece
        if isinstance(error, terminals.RegexError):
            scanner, piece = error.regex.scanner, error.regex.piece
        raise scanner.error(piece, f"in {name.text}, {error}") from None
