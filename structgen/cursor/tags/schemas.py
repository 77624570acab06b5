"""A schema inside a tag. Each is built once, so that a new set of old tools costs little."""

import json
import marshal
import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

from structgen.constraint import Constraint, may_quote
from structgen.cursor.spacing import spacing_of, whitespace_of
from structgen.cursor.tags.formats import Format
from structgen.cursor.tags.markup import Markup
from structgen.cursor.tags.values import json_value
from structgen.errors import ConstraintError
from structgen.lazy import interned
from structgen.limits import Limits, tick
from structgen.memo import memoized
from structgen.regex import terms
from structgen.regex.spellings import ESCAPED
from structgen.regex.strings import Text
from structgen.schema.bans import Bans
from structgen.schema.forms import Form
from structgen.schema.notes import Notes
from structgen.schema.object_form import ObjectForm
from structgen.schema.tree import build_tree
from structgen.tool_formats.request import Tool
from structgen.tool_formats.styles import Style

_MAX_OMISSIONS = 64  # from one tool's schema; past that, its arguments are any object
_ONE_LINE_END = Constraint("json", "", whitespace_pattern=r"\n?")
_ONE_BLANK = Constraint("json", "", whitespace_pattern=r"[ \n]?")


class Setting(NamedTuple):
    """Where a schema stands. `closers` are markers at which a parser would cut the value short."""

    style: Style | None
    closers: tuple[str, ...]
    excludes: tuple[str, ...]
    any_order: bool
    max_whitespace: float
    is_tool: bool
    lenient: bool
    tail: str = ""  # the pattern that follows markup, and is taken with it


@dataclass(frozen=True, eq=False)
class Body:
    format: Format
    texts: dict[Text, None]
    notes: Notes
    size_bytes: int


class _Recent:
    """The bodies that were used last, beyond those that some grammar keeps alive."""

    def __init__(self) -> None:
        self._bodies: OrderedDict[Body, None] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def keep(self, body: Body, limit: int) -> None:
        with self._lock:
            self._size_bytes += 0 if body in self._bodies else body.size_bytes
            self._bodies[body] = None
            self._bodies.move_to_end(body)
            while self._size_bytes > limit:
                self._size_bytes -= self._bodies.popitem(last=False)[0].size_bytes


_recent = _Recent()


def options_of(constraint: Constraint) -> Constraint:
    """Those of a request's options that bear on a schema's tree."""
    return replace(
        constraint,
        kind="json",
        text="",
        backend="auto",
        close_on_limit=False,
        close_if_possible=False,
    )


def body_of(schema: Any, options: Constraint, setting: Setting, limits: Limits) -> Body:
    """Raises `ConstraintError`, with a pointer into the schema."""
    if options.source is not None and not may_quote(json.dumps(schema)):
        options = replace(options, source=None)
    # A key that keeps order and types as JSON text does, and is several times as quick to make.
    body = _body_of(marshal.dumps(schema, 2), options, setting, limits)
    _recent.keep(body, limits.grammar_cache_bytes // 4)
    return body


@interned
def _body_of(schema: bytes, options: Constraint, setting: Setting, limits: Limits) -> Body:
    constraint = replace(options, text=json.dumps(marshal.loads(schema)))
    if setting.any_order:
        constraint = replace(constraint, key_order="any")
    most = setting.max_whitespace
    if most < inf and not (constraint.disable_any_whitespace or constraint.whitespace_pattern):
        constraint = replace(constraint, whitespace_pattern=rf"[ \t\n\r]{{0,{most}}}")
    return (_lenient if setting.lenient else _build)(constraint, setting, limits)


def _build(constraint: Constraint, setting: Setting, limits: Limits) -> Body:
    space = spacing_of(constraint)
    tree = build_tree(constraint, limits, _bans(setting))
    objects: list[Form] = [form for form in tree.root.forms if isinstance(form, ObjectForm)]
    if setting.is_tool and not objects:
        raise ConstraintError("a tool's arguments are an object, and this schema allows none")
    if setting.style is None:
        forms = objects if setting.is_tool else tree.root.forms
        return Body(
            json_value(forms, space), dict.fromkeys(tree.texts), tree.notes, tree.size_bytes
        )
    # JSON's whitespace options would ban the line ends that the model's template writes.
    blank = space.elsewhere.start
    fixed = constraint.disable_any_whitespace or not (blank.accepting and blank.step(10))
    least = _ONE_BLANK if setting.style.spaces_keys else _ONE_LINE_END
    gap = whitespace_of(least) if fixed else space.elsewhere
    tool = Tool("", json.loads(constraint.text) or True)
    markup = Markup(setting.style, gap, space, tree.notes)
    format = markup.format(tree.root, tool, setting.tail)
    return Body(format, dict.fromkeys(tree.texts) | markup.texts, tree.notes, 2 * tree.size_bytes)


def _lenient(constraint: Constraint, setting: Setting, limits: Limits) -> Body:
    """Never refuses: each part that is refused is left out, with a warning."""
    constraint, notes = replace(constraint, strict=False), Notes()
    schema = json.loads(constraint.text)
    while True:
        tick()
        try:
            body = _build(replace(constraint, text=json.dumps(schema)), setting, limits)
        except (ConstraintError, RecursionError) as error:
            refusal = (
                error if isinstance(error, ConstraintError) else ConstraintError("it is too deep")
            )
            pointer = refusal.pointer
            if len(notes.warnings) >= _MAX_OMISSIONS or not _omit(schema, pointer):
                if schema is True:
                    raise
                pointer, schema = "", True
            notes.warn(pointer, f"not enforced: {refusal.reason}")
        else:
            notes.warnings.update(body.notes.warnings)
            return replace(body, notes=notes)


def _omit(schema: Any, pointer: str) -> bool:
    """Take out the keyword, or else the nearest subschema, that the pointer leads to."""
    steps = [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]
    path: list[tuple[Any, Any]] = []
    with suppress(LookupError, TypeError, ValueError):
        for step in steps:
            key = int(step) if isinstance(schema, list) else step
            schema, path = schema[key], [*path, (schema, key)]
    for depth, (parent, key) in reversed(list(enumerate(path))):
        is_member = depth > 0 and path[depth - 1][1] in ("properties", "$defs", "definitions")
        if (is_member or isinstance(parent, list)) and parent[key] is not True:
            parent[key] = True
            return True
        if isinstance(parent, dict):
            del parent[key]
            return True
    return False


@memoized(64)
def _bans(setting: Setting) -> Bans:
    cuts = [terms.words((*setting.closers, *setting.excludes))]
    if closer := setting.style and setting.style.banned:
        cuts.append(terms.words([closer]))
    for text in setting.excludes:
        cuts.append(terms.words(_spelled_into(text)))
    # JSON has another spelling for a closer, but `excludes` are to be kept from the reader too.
    return Bans(terms.alt(cuts), escapable=not setting.excludes)


def _spelled_into(text: str) -> list[str]:
    """Other strings that hold the text once JSON's escapes are written."""
    found = []
    for code, data in ESCAPED.items():
        escape = data.decode()
        found += [chr(code)] * (text in escape)
        found += [chr(code) + text[n:] for n in range(1, len(text)) if escape.endswith(text[:n])]
    with suppress(ValueError):
        found.append(json.loads(f'"{text}"'))
    return found
