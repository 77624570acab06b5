"""The rewritten tree as a plain JSON Schema, for a backend that writes values in its own style.

It uses only the keywords that every backend has. What they cannot say becomes a warning.
"""

import json
from collections import Counter
from math import inf
from typing import Any

from structgen.limits import tick
from structgen.regex.render import render
from structgen.regex.strings import Text
from structgen.regex.terms import EMPTY
from structgen.schema.array_form import ArrayForm
from structgen.schema.forms import Form, Node, NumberForm, Option, ScalarForm, WordsForm
from structgen.schema.object_form import ObjectForm
from structgen.schema.shapes import Exact
from structgen.schema.tree import Tree

Schema = dict[str, Any]


class Gaps:
    """What a backend is not made to enforce, by pointer from `base`."""

    def __init__(self, tree: Tree, base: str) -> None:
        self._base = base
        guarded = (guard.rpartition(": ")[0] for guard in tree.notes.guards)
        self._unique = [pointer for pointer in guarded if pointer.endswith("/uniqueItems")]
        notes = (
            warning.removeprefix("/") if warning[1] == ":" else warning
            for warning in tree.notes.warnings
        )
        self.warnings = dict.fromkeys(base + warning for warning in notes)

    def note(self, pointer: str, what: str) -> None:
        self.warnings[f"{self._base}{pointer}: {what}"] = None

    def unenforced(self, pointer: str, what: str) -> None:
        self.note(pointer, f"not enforced inside a structural tag: {what}")

    def guards_of(self, node: Node, form: Form) -> None:
        """A tag has no cursor, and so no guard."""
        for check in form.checks:
            self.unenforced(check.pointer or node.pointer, "a subschema too large to rewrite")
        if isinstance(form, ArrayForm) and form.unique and form.high > 1:
            for pointer in self._unique or [node.pointer]:
                self.unenforced(pointer, "that items differ")
        if isinstance(form, ObjectForm) and form.usable_extras:
            self.unenforced(node.pointer, "that a key which the schema does not name comes once")


def portable(regex: str) -> str:
    r"""XGrammar reads the `a` of `\x22a` as a third digit."""
    return regex.replace("\\x", "\\u00")


def export_schema(tree: Tree, gaps: Gaps) -> Schema:
    exporter = _Exporter(tree.root, gaps)
    schema = exporter.body(tree.root)
    definitions = {}
    for node in exporter.shared:
        definitions[exporter.names[node]] = exporter.body(node)
    return schema | {"$defs": definitions} if definitions else schema


class _Exporter:
    def __init__(self, root: Node, gaps: Gaps) -> None:
        self._gaps = gaps
        self.shared: list[Node] = []
        self.names: dict[Node, str] = {}
        self._uses = Counter([root])
        nodes = [root]
        for node in nodes:
            for child in (child for form in node.forms for child in form.children()):
                self._uses[child] += 1
                if self._uses[child] == 1:
                    nodes.append(child)

    def body(self, node: Node) -> Schema:
        tick()
        if node.anything:
            return {}
        options = []
        for form in node.forms:
            self._gaps.guards_of(node, form)
            options += self._form(node, form)
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _use(self, node: Node) -> Schema:
        """Scalars stay in place, since a style writes a string differently from other values."""
        nested = any(isinstance(form, ArrayForm | ObjectForm) for form in node.forms)
        if not nested or self._uses[node] == 1 or node.anything:
            return self.body(node)
        if node not in self.names:
            self.names[node] = f"n{len(self.names)}"
            self.shared.append(node)
        return {"$ref": f"#/$defs/{self.names[node]}"}

    def _either(self, options: list[Option]) -> Schema | None:
        usable = [self._use(option.node) for option in options if option.node.cost < inf]
        return {"anyOf": usable} if len(usable) > 1 else usable[0] if usable else None

    def _form(self, node: Node, form: Form) -> list[Schema]:
        match form:
            case WordsForm():
                return _words([json.loads(text) for text in form.texts])
            case NumberForm():
                return self._number(node, form)
            case ScalarForm():
                return [self._string(node, form)]
            case ArrayForm():
                return [self._array(node, form)]
        assert isinstance(form, ObjectForm)
        return [self._object(node, form)]

    def _number(self, node: Node, form: NumberForm) -> list[Schema]:
        shape = form.shape
        if shape.not_multiple_of or shape.multiple_of not in (None, 1):
            self._gaps.unenforced(node.pointer, "multipleOf")
        options: list[Schema] = []
        for (low, low_open), (high, high_open) in shape.intervals:
            schema: Schema = {
                "type": "integer" if shape.multiple_of == 1 or shape.integer else "number"
            }
            if low > -inf:
                schema["exclusiveMinimum" if low_open else "minimum"] = _plain_number(low)
            if high < inf:
                schema["exclusiveMaximum" if high_open else "maximum"] = _plain_number(high)
            options.append({"const": _plain_number(low)} if low == high else schema)
        return options

    def _string(self, node: Node, form: ScalarForm) -> Schema:
        assert isinstance(form.lexeme, Text)
        term = form.lexeme.term
        schema: Schema = {"type": "string"}
        if term is EMPTY:
            return schema | {"const": ""}
        if term.plain and not form.lexeme.free:
            if form.counted:
                self._gaps.unenforced(node.pointer, "a length beside a pattern")
            return schema | {"pattern": f"^{portable(render(term, escaped=False))}$"}
        if not form.lexeme.free:
            self._gaps.unenforced(
                node.pointer, "a pattern that looks around, is negated or meets another"
            )
        return schema | _counts("Length", form.low, form.high)

    def _array(self, node: Node, form: ArrayForm) -> Schema:
        if form.contains:
            self._gaps.unenforced(f"{node.pointer}/contains", "contains")
        slots = [self._either(slot) for slot in form.slots]
        high = min(form.high, slots.index(None)) if None in slots else form.high
        schema: Schema = {"type": "array", "items": False if None in slots else slots[-1]}
        if prefix := slots[: int(min(high, len(slots) - 1))]:
            schema["prefixItems"] = prefix
        return schema | _counts("Items", form.low, high)

    def _object(self, node: Node, form: ObjectForm) -> Schema:
        members = zip(form.names, map(self._either, form.members), strict=True)
        properties = {name: value for name, value in members if value is not None}
        required = [name for index, name in enumerate(form.names) if form.required >> index & 1]
        schema: Schema = {"type": "object", "properties": properties, "required": required}
        others = self._either([extra.option for extra in form.usable_extras])
        schema["additionalProperties"] = False if others is None else others or True
        keys = (extra.key for extra in form.usable_extras)
        if any(key.counted or not key.endless for key in keys) or (
            others is not None and len(properties) < len(form.names)
        ):
            self._gaps.unenforced(node.pointer, "which keys that are not listed may appear")
        if form.all_owed:
            self._gaps.unenforced(node.pointer, "that some member fails a negated subschema")
        return schema | _counts("Properties", form.low, form.high)


def _words(values: list[Any]) -> list[Schema]:
    options: list[Schema] = []
    if strings := [value for value in values if isinstance(value, str)]:
        options.append({"type": "string", "enum": strings})
    if flags := [value for value in values if isinstance(value, bool)]:
        options.append({"type": "boolean"} if len(flags) == 2 else {"const": flags[0]})
    return options + [{"type": "null"}] * (None in values)


def _counts(of: str, low: float, high: float) -> Schema:
    bounds = {f"min{of}": low or inf, f"max{of}": high}
    return {keyword: int(bound) for keyword, bound in bounds.items() if bound < inf}


def _plain_number(value: Exact) -> int | float:
    return int(value) if value == int(value) else float(value)
