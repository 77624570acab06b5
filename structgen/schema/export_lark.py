"""The rewritten tree as a Lark grammar, for JSON that has to run inside a backend's grammar.

A backend's own reading of JSON Schema cannot be given our whitespace or key order, and some
let invalid documents through. This grammar walks the same forms as the cursor.

It is safe under a greedy lexer: a string is one terminal that ends at its quote, a number is
read digit by digit, and no run of whitespace stands next to another.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from structgen.constraint import Constraint
from structgen.cursor.spacing import whitespace_of
from structgen.errors import ConstraintError
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.regex.render import render
from structgen.regex.terms import EMPTY
from structgen.schema.array_form import ArrayForm, Hits
from structgen.schema.export import Gaps, portable
from structgen.schema.export_strings import Strings, quote
from structgen.schema.forms import Form, Node, NumberForm, ScalarForm, WordsForm
from structgen.schema.numbers import FRACTION_DIGITS, WHOLE_DIGITS
from structgen.schema.object_form import ObjectForm, bits_of
from structgen.schema.shapes import Interval
from structgen.schema.tree import Tree

State = TypeVar("State", bound=Hashable)
# What may end the value in a state, if anything, and the text that leads to each next state.
Ways = tuple[str | None, Iterable[tuple[str, State]]]

_MAX_STATES = 3000
_MAX_ORDERS = 600  # States of an object whose keys may come in more than one order.

_INTEGER = f'"-"? ("0" | /[1-9]/ /[0-9]/{{0,{WHOLE_DIGITS - 1}}})'
_NUMBER = f'{_INTEGER} ("." /[0-9]/{{1,{FRACTION_DIGITS}}})? (/[eE]/ /[+-]/? /[0-9]/{{1,2}})?'


def export_lark(tree: Tree, constraint: Constraint, gaps: Gaps, *, intersections: bool) -> str:
    """With `intersections`, terminals may use llguidance's `&` and `~`."""
    return _Writer(constraint, gaps, intersections).write(tree.root)


class _Writer:
    def __init__(self, constraint: Constraint, gaps: Gaps, intersections: bool) -> None:
        self._gaps = gaps
        self._strings = Strings(gaps, intersections)
        self._lines: list[str] = []
        self._defined: dict[str, str] = {}
        self._nodes: dict[Node, str] = {}
        self._pending: list[Node] = []
        self._machines = 0
        self._lexemes: dict[Lex, str | None] = {}
        blank = whitespace_of(constraint)
        if blank.term is EMPTY:
            self._ws = ""
        elif blank.term.plain:
            name = self._define("WS", f"/{portable(render(blank.term, escaped=False))}/")
            self._ws = name if blank.term.least else self._define("ws", f"{name}?")
        elif rule := self._lexeme(blank.start):
            self._ws = rule
        else:
            raise ConstraintError("whitespace_pattern is too large for a structural tag")

    def write(self, root: Node) -> str:
        start = self._node(root)
        for node in self._pending:
            tick()
            options = []
            for form in node.forms:
                self._gaps.guards_of(node, form)
                options.append(self._form(node, form))
            self._lines.append(f"{self._nodes[node]}: {' | '.join(options)}")
        return "\n".join([f"start: {start}", *self._lines])

    def _node(self, node: Node) -> str:
        if node not in self._nodes:
            self._nodes[node] = f"node_{len(self._nodes)}"
            self._pending.append(node)
        return self._nodes[node]

    def _define(self, prefix: str, body: str) -> str:
        if body not in self._defined:
            self._defined[body] = f"{prefix}_{len(self._defined)}"
            self._lines.append(f"{self._defined[body]}: {body}")
        return self._defined[body]

    def _form(self, node: Node, form: Form) -> str:
        match form:
            case WordsForm():
                return self._define("WORD", " | ".join(quote(text.decode()) for text in form.texts))
            case NumberForm():
                return self._number(node, form)
            case ScalarForm():
                return self._define("STRING", self._strings.terminal(node.pointer, form))
            case ArrayForm():
                return f'"[" {self._ws} {self._array(node, form)}'
        assert isinstance(form, ObjectForm)
        return f'"{{" {self._ws} {self._object(node, form)}'

    def _number(self, node: Node, form: NumberForm) -> str:
        shape = form.shape
        whole = shape.integer or shape.multiple_of == 1
        stepped = shape.not_multiple_of or shape.multiple_of not in (None, 1)
        if stepped or shape.intervals != (Interval(),):
            # The distinct spellings have no exponents, and so far fewer states.
            if rule := self._lexeme(form.distinct.lexeme.start):
                return rule
            self._gaps.unenforced(node.pointer, "the bounds and the step of this number")
        return self._define("number", _INTEGER if whole else _NUMBER)

    def _lexeme(self, start: Lex) -> str | None:
        """A rule for an ASCII lexeme, unless it has too many states."""

        def ways(state: Lex) -> Ways[Lex]:
            targets: dict[Lex, str] = {}
            for byte in state.first:
                if target := state.step(byte):
                    targets[target] = targets.get(target, "") + f"\\u{byte:04x}"
            edges = ((f"/[{members}]/", target) for target, members in targets.items())
            return '""' if state.accepting else None, edges

        if start not in self._lexemes:
            self._lexemes[start] = self._machine(start, ways, _MAX_STATES)
        return self._lexemes[start]

    def _array(self, node: Node, form: ArrayForm) -> str:
        comma, last = f'"," {self._ws}', len(form.slots) - 1

        def ways(state: tuple[bool, int, Hits]) -> Ways[tuple[bool, int, Hits]]:
            started, count, hits = state
            moves = form.moves(count, hits)
            items = [f"{comma * started} {self._node(move.node)} {self._ws}" for move, _ in moves]
            if items and started and count >= last and not form.contains:
                most = "" if form.high - count >= 1 << 30 else int(form.high - count)
                return f'({items[0]}){{{max(form.low - count, 0)},{most}}} "]"', ()
            after = ((True, form.next_count(count), hits) for _, hits in moves)
            return '"]"' if form.can_close(count, hits) else None, zip(items, after, strict=True)

        return self._shortened(node, (False, 0, (0,) * len(form.contains)), ways)

    def _object(self, node: Node, form: ObjectForm) -> str:
        ws, in_order = self._ws, False
        keys = [quote('"' + text.decode()) for text in form.texts]
        extras = {
            extra: self._define("KEY", self._strings.terminal(node.pointer, extra.key, form.names))
            for extra in form.usable_extras
        }

        def ways(state: tuple[bool, int, int, int]) -> Ways[tuple[bool, int, int, int]]:
            started, gone, count, owed = state
            members = []
            for index in bits_of(form.next_names(gone, count, owed)):
                after = gone | (2 << index) - 1 if in_order else form.passing(gone, index)
                if not form.required & after & ~gone & ~(1 << index):
                    values = form.next_values(index, gone, count, owed)
                    members += [(keys[index], option, after) for option in values]
            members += [(extras[e], e.option, gone) for e in form.next_extras(gone, count, owed)]
            comma, count_after = f'"," {ws}' * started, form.next_count(count)
            return '"}"' if form.can_close(gone, count, owed) else None, [
                (
                    f'{comma} {key} {ws} ":" {ws} {self._node(option.node)} {ws}',
                    (True, after, count_after, owed & ~option.meets),
                )
                for key, option, after in members
            ]

        start = (False, 0, 0, form.all_owed)
        if rule := self._machine(start, ways, _MAX_ORDERS + len(keys)):
            return rule
        in_order = True
        self._gaps.note(node.pointer, "too many orders for a structural tag: keys keep one")
        return self._shortened(node, start, ways, _MAX_STATES + len(keys))

    def _shortened(
        self,
        node: Node,
        start: State,
        ways: Callable[[State], Ways[State]],
        most: int = _MAX_STATES,
    ) -> str:
        """Past the budget, longer values are left out: that narrows, and never widens."""
        if rule := self._machine(start, ways, most, cut=True):
            return rule
        raise ConstraintError(
            "its least count is too large for a structural tag", pointer=node.pointer
        )

    def _machine(
        self, start: State, ways: Callable[[State], Ways[State]], most: int, cut: bool = False
    ) -> str | None:
        """A rule for each state that can reach an end. The start's, if there is one."""
        states, numbers = [start], {start: 0}
        rows: list[tuple[str | None, list[tuple[str, int]]]] = []
        sources: dict[int, list[int]] = {}
        for state in states:
            tick()
            end, edges = ways(state)
            row = []
            for text, target in edges:
                if target not in numbers:
                    if len(states) >= most:
                        if cut:
                            continue
                        return None
                    numbers[target] = len(states)
                    states.append(target)
                row.append((text, numbers[target]))
                sources.setdefault(numbers[target], []).append(len(rows))
            rows.append((end, row))
        pending = [number for number, (end, _) in enumerate(rows) if end]
        alive = set(pending)
        while pending:
            fresh = set(sources.get(pending.pop(), ())) - alive
            alive |= fresh
            pending += fresh
        self._machines += 1
        prefix = f"state_{self._machines}_"
        for number in sorted(alive):
            tick()
            end, row = rows[number]
            options = [f"{text} {prefix}{target}" for text, target in row if target in alive]
            body = self._choice([*options, end] if end else options)
            self._lines.append(f"{prefix}{number}: {body}")
        return f"{prefix}0" if 0 in alive else None

    def _choice(self, options: list[str]) -> str:
        """States share the tails of long lists, or n optional keys would take n² space."""
        if len(options) <= 16:
            return " | ".join(options)
        rest = options[-1]
        for option in reversed(options[:-1]):
            rest = self._define("rest", f"{option} | {rest}")
        return rest
