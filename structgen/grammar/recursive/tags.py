"""Structural tags: checked, brought to one format, and with their schemas rewritten."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from structgen.cfg import gbnf, lark
from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.recursive.named_tokens import TokenNames
from structgen.limits import Limits, tick
from structgen.schema.export import Gaps, export_schema
from structgen.schema.export_lark import export_lark
from structgen.schema.tree import build_tree

Format = dict[str, Any]

_BLANKS = 64

# The fields that each format must have. XGrammar defines them, and checks the optional ones.
_REQUIRED: dict[str, dict[str, Any]] = {
    "any_text": {},
    "any_tokens": {},
    "const_string": {"value": str},
    "dispatch": {"rules": list},
    "exclude_token": {},
    "grammar": {"grammar": str},
    "json_schema": {"json_schema": dict | bool},
    "optional": {"content": dict},
    "or": {"elements": list},
    "plus": {"content": dict},
    "qwen_xml_parameter": {"json_schema": dict | bool},
    "regex": {"pattern": str},
    "repeat": {"content": dict, "min": int, "max": int},
    "sequence": {"elements": list},
    "star": {"content": dict},
    "tag": {"begin": str | dict, "content": dict, "end": str | list | dict},
    "tags_with_separator": {"tags": list, "separator": str},
    "token": {"token": str | int},
    "token_dispatch": {"rules": list},
    "token_triggered_tags": {"trigger_tokens": list, "tags": list},
    "triggered_tags": {"triggers": list, "tags": list},
}
# Markers that a style writes around values, and that some models have as special tokens.
_STYLE_MARKERS = {
    "cohere_xml": "<cofl:value </cofl:value>",
    "deepseek_v4_1_xml": "｜DSML｜",
    "deepseek_xml": "｜DSML｜",
    "gemma": '<|"|>',
    "glm_xml": "<arg_key></arg_key><arg_value></arg_value>",
    "kimi_k3_xml": "<|open|><|sep|><|close|>",
    "minimax_m3_xml": "]<]minimax[>[",
}


@dataclass
class Source:
    """What a backend is handed: a tag in XGrammar's format, with every token an id.

    `literals` is its fixed text, in which special tokens may be named.
    """

    text: str = ""
    literals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def prepare(
    constraint: Constraint, names: TokenNames, limits: Limits, intersections: bool
) -> Source:
    """`intersections` says whether the backend's Lark has `&` and `~`."""
    try:
        return _Reader(constraint, names, limits, intersections).read(json.loads(constraint.text))
    except RecursionError:
        raise ConstraintError("the structural tag is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ConstraintError(f"the structural tag is not JSON: {error}") from None


def _field(owner: Any, key: str, types: Any, pointer: str) -> Any:
    if not isinstance(owner, dict):
        raise ConstraintError("expected an object", pointer=pointer)
    if key not in owner:
        raise ConstraintError(f"{key!r} is missing", pointer=pointer)
    if not isinstance(owner[key], types):
        reason = f"{key!r} cannot be {json.dumps(owner[key])[:60]}"
        raise ConstraintError(reason, pointer=f"{pointer}/{key}")
    return owner[key]


def _each(owner: Any, key: str, pointer: str, read: Callable[[Any, str], Any]) -> list[Any]:
    items = _field(owner, key, list, pointer)
    return [read(item, f"{pointer}/{key}/{index}") for index, item in enumerate(items)]


def _string(value: Any, pointer: str) -> str:
    if not isinstance(value, str):
        raise ConstraintError("expected a string", pointer=pointer)
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise ConstraintError("a lone surrogate is not text", pointer=pointer)
    return value


def _marker(value: Any, pointer: str) -> str:
    if not _string(value, pointer):
        raise ConstraintError("expected a string that is not empty", pointer=pointer)
    return str(value)


class _Reader:
    def __init__(
        self, constraint: Constraint, names: TokenNames, limits: Limits, intersections: bool
    ) -> None:
        self._constraint = constraint
        self._names = names
        self._limits = limits
        self._intersections = intersections
        self._source = Source()
        self._depth = 0

    def read(self, document: Any) -> Source:
        if not isinstance(document, dict) or not document.keys() & {"format", "structures"}:
            raise ConstraintError(
                "a structural tag is an object with 'format', or with 'structures' and 'triggers'"
            )
        if document.get("structures") is None:
            root = self._format(_field(document, "format", dict, ""), "/format")
        else:
            tags = _each(document, "structures", "", self._structure)
            root = {"type": "triggered_tags", "triggers": _each(document, "triggers", "", _marker)}
            self._match_triggers(root["triggers"], tags, "/structures")
            root = root | {"tags": tags} if tags else {"type": "any_text"}
        self._source.text = json.dumps(
            {"type": "structural_tag", "format": root}, ensure_ascii=False
        )
        return self._source

    def _structure(self, structure: Any, pointer: str) -> Format:
        begin, end = (
            self._literal(_field(structure, key, str, pointer), f"{pointer}/{key}")
            for key in ("begin", "end")
        )
        schema = _field(structure, "schema", dict | bool | str | None, pointer)
        if isinstance(schema, str):
            try:
                schema = json.loads(schema)
            except ValueError as error:
                raise ConstraintError(f"not JSON: {error}", pointer=f"{pointer}/schema") from None
        content = {"type": "json_schema", "json_schema": True if schema is None else schema}
        content = self._schema(content, f"{pointer}/schema")
        return {"type": "tag", "begin": begin, "content": content, "end": end}

    def _format(self, source: Any, pointer: str, default: str | None = None) -> Format:
        tick()
        if default and isinstance(source, dict):
            source = {"type": default} | source
        kind = _field(source, "type", str, pointer)
        if kind not in _REQUIRED or kind != (default or kind):
            known = default or ", ".join(_REQUIRED)
            raise ConstraintError(f"{kind!r} is not one of: {known}", pointer=f"{pointer}/type")
        if self._depth >= self._limits.nesting:
            reason = f"formats are nested deeper than the limit of {self._limits.nesting}"
            raise ConstraintError(reason, pointer=pointer)
        for key, types in _REQUIRED[kind].items():
            _field(source, key, types, pointer)
        self._depth += 1
        result = {
            key: self._value(source, key, pointer) for key in source if source[key] is not None
        }
        self._depth -= 1
        if kind == "triggered_tags":
            self._match_triggers(result["triggers"], result["tags"], f"{pointer}/tags")
        elif kind == "grammar":
            result["grammar"] = self._grammar(result, f"{pointer}/grammar")
        elif kind == "qwen_xml_parameter":
            result |= {"type": "json_schema", "style": "qwen_xml"}
        if result["type"] == "json_schema":
            return self._schema(result, f"{pointer}/json_schema")
        return result

    def _value(self, source: Format, key: str, pointer: str) -> Any:
        value, here = source[key], f"{pointer}/{key}"
        match key:
            case "content":
                return self._format(value, here)
            case "elements":
                return _each(source, key, pointer, self._format)
            case "tags":
                return _each(source, key, pointer, lambda tag, at: self._format(tag, at, "tag"))
            case "begin" | "end" if isinstance(value, dict):
                return self._format(value, here, "token")
            case "end" if isinstance(value, list):
                return _each(source, key, pointer, self._literal)
            case "begin" | "end" | "value" | "separator":
                return self._literal(value, here)
            case "pattern":
                self._source.literals.append(_string(value, here).replace("\\", ""))
            case "triggers" | "excludes":
                return _each(source, key, pointer, _marker)
            case "token":
                return self._token(value, here)
            case "trigger_tokens":
                return _each(source, key, pointer, self._token)
            case "exclude_tokens":
                return _each(source, key, pointer, lambda token, at: self._token(token, at, False))
            case "rules":
                first = self._token if source["type"] == "token_dispatch" else self._literal
                return _each(source, key, pointer, lambda rule, at: self._rule(rule, at, first))
            case "style":
                self._source.literals.append(_STYLE_MARKERS.get(_string(value, here), ""))
        return value

    def _rule(self, rule: Any, pointer: str, first: Callable[[Any, str], Any]) -> list[Any]:
        if not (isinstance(rule, list) and len(rule) == 2):
            raise ConstraintError("expected a pattern and a format", pointer=pointer)
        return [first(rule[0], f"{pointer}/0"), self._format(rule[1], f"{pointer}/1")]

    def _literal(self, value: Any, pointer: str) -> str:
        self._source.literals.append(_string(value, pointer))
        return str(value)

    def _token(self, token: Any, pointer: str, wanted: bool = True) -> int:
        if isinstance(token, bool) or not isinstance(token, str | int):
            raise ConstraintError("expected a token's id or its text", pointer=pointer)
        try:
            return self._names.token(token, wanted=wanted)
        except ConstraintError as error:
            raise ConstraintError(error.reason, pointer=pointer) from None

    def _grammar(self, source: Format, pointer: str) -> str:
        text = _string(source["grammar"], pointer)
        self._source.literals.append(text)
        try:
            if source.get("syntax") == "lark":
                return lark.prepare(text, self._names.token, self._names.ranges)
            return gbnf.write(gbnf.parse(text))
        except gbnf.GbnfSyntaxError:
            return text  # It may use XGrammar's extensions. If not, XGrammar refuses it.
        except ConstraintError as error:
            raise ConstraintError(error.reason, pointer=pointer, hint=error.hint) from None

    def _match_triggers(self, triggers: list[str], tags: list[Format], pointer: str) -> None:
        for index, tag in enumerate(tags):
            tick()
            begin = tag["begin"] if isinstance(tag["begin"], str) else ""
            if (count := sum(map(begin.startswith, triggers))) != 1:
                raise ConstraintError(
                    f"{tag['begin']!r} must start with exactly one of the triggers, not {count}",
                    pointer=f"{pointer}/{index}/begin",
                )

    def _schema(self, source: Format, pointer: str) -> Format:
        """Plain JSON becomes a grammar. Another style is the backend's to write, from a schema."""
        constraint = replace(self._constraint, kind="json", text=json.dumps(source["json_schema"]))
        if source.get("any_order"):
            constraint = replace(constraint, key_order="any")
        most = source.get("max_whitespace_cnt")
        if most is not None and (type(most) is not int or most < 0):
            place = pointer.removesuffix("json_schema") + "max_whitespace_cnt"
            raise ConstraintError("expected a number of characters", pointer=place)
        try:
            if source.get("style", "json") == "json" and not source.get("excludes"):
                if most is not None and not constraint.disable_any_whitespace:
                    pattern = constraint.whitespace_pattern or rf"[ \t\n\r]{{0,{most}}}"
                    constraint = replace(constraint, whitespace_pattern=pattern)
                return self._as_grammar(constraint, pointer)
            return source | self._as_schema(constraint, pointer, most)
        except ConstraintError as error:
            place = pointer + error.pointer
            raise ConstraintError(error.reason, pointer=place, hint=error.hint) from None

    def _as_grammar(self, constraint: Constraint, pointer: str) -> Format:
        tree = build_tree(constraint, self._limits)
        gaps = Gaps(tree, pointer)
        grammar = export_lark(tree, constraint, gaps, intersections=self._intersections)
        self._source.warnings += gaps.warnings
        return {"type": "grammar", "syntax": "lark", "grammar": grammar}

    def _as_schema(self, constraint: Constraint, pointer: str, most: int | None) -> Format:
        # XGrammar's any_order would let required keys go missing, and others repeat.
        tree = build_tree(replace(constraint, key_order="declared"), self._limits)
        gaps = Gaps(tree, pointer)
        if constraint.key_order == "any":
            gaps.note("", "in this style, keys keep their declared order")
        if constraint.whitespace_pattern is not None or constraint.disable_any_whitespace:
            gaps.note("", "in this style, whitespace is bounded and follows no pattern")
            most = most or 1
        schema = export_schema(tree, gaps) or True
        self._source.warnings += gaps.warnings
        return {"json_schema": schema, "any_order": False, "max_whitespace_cnt": most or _BLANKS}
