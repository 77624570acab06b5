"""A schema from a JSON or YAML file, an API request's wrapper, or a Python class."""

import importlib
import importlib.util
import json
import os
import re
import sys
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar

import yaml

from structgen.commands.files import InputError, name_of, parse_json, read_text

_CLASS_PATH = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>[\w.]+)")
_FENCED = re.compile(r"(\s*)```\w*[ \t]*(\n.*\n)```\s*", re.DOTALL)
_SCHEMA_KEYWORDS = {"$schema", "$ref", "properties", "items", "enum", "const"}
_SCHEMA_KEYWORDS |= {"allOf", "anyOf", "oneOf"}
_WRAPPER_LABELS = {"name", "description", "strict"}
_WRAPPER_TYPES = ("json_schema", "function", "custom", None)
_ANSWER_KEYS = ["response_format", "text", "format", "json_schema", "guided_json"]
_WRAPPER_KEYS = [*_ANSWER_KEYS, "schema"]
_WRAPPER_KEYS += ["tools", "functions", "function", "parameters", "input_schema", "inputSchema"]


def load_schema(source: str) -> Any:
    """From a file, `module:Class`, `file.py:Class` or JSON text."""
    if match := _class_path(source):
        return _import(match["module"], match["name"])
    return unwrap(*_document(source))


def load_schemas(source: str) -> list[tuple[str | None, Any]]:
    """The same, or all that a list of tools or a request holds, each with its tool's name."""
    if _class_path(source):
        return [(None, load_schema(source))]
    document, place = _document(source)
    tools = document
    found: list[tuple[str | None, Any]] = []
    if _inner(document) is not None:
        tools = document.get("tools") or document.get("functions")
        answer = {key: document[key] for key in _ANSWER_KEYS if key in document}
        if tools and _inner(answer) is not None and answer != {"response_format": {"type": "text"}}:
            found.append((None, unwrap(answer, place)))
    if not isinstance(tools, list) or len(tools) + len(found) < 2:
        return [(None, unwrap(document, place))]
    return [*found, *(_tool(tool, place, index) for index, tool in enumerate(tools))]


def _tool(tool: Any, place: str, index: int) -> tuple[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise InputError(f"{place} holds a list, and item {index + 1} is no tool with a name")
    schema = _inner(function)
    return name, {"type": "object"} if schema is None else unwrap(schema, f"{place}, tool {name}")


def _class_path(source: str) -> re.Match[str] | None:
    return None if os.path.exists(source) else _CLASS_PATH.fullmatch(source)


def _document(source: str) -> tuple[Any, str]:
    """With the name by which a message points to it."""
    if source.lstrip().startswith("{") and not os.path.exists(source):
        return _from_json(source, "the schema"), "the schema"
    if source.endswith(".py"):
        raise InputError(f"name the class too, as in {source}:Person")
    return load_document(source), name_of(source)


def load_document(path: str) -> Any:
    """JSON or YAML. What looks like JSON must be JSON, since YAML would misread its faults."""
    text = read_text(path)
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1] + fenced[2]
    looks_like_json = re.match(r'\s*(?:[{\["]|/[/*])', text) is not None
    if looks_like_json and Path(path).suffix.lower() not in (".yaml", ".yml"):
        return _from_json(text, name_of(path))
    return _from_yaml(text, name_of(path))


def unwrap(document: Any, place: str) -> Any:
    """The schema inside a `response_format`, a tool, or a request that holds one of them."""
    if isinstance(document, list):
        if len(document) == 1 and _inner(document[0]) is not None:
            return unwrap(document[0], place)
        raise InputError(f"{place} holds a list of {len(document)}, not one schema or one tool")
    if isinstance(document, str) and document.lstrip().startswith("{"):
        return unwrap(_from_json(document, place), place)
    if isinstance(document, bool):
        return document
    if not isinstance(document, dict):
        hint = "; for a grammar, use --grammar" if "::=" in str(document) else ""
        raise InputError(f"{place} holds {document!r:.60}, and a schema is an object{hint}")
    if document == {"type": "json_object"}:
        return {"type": "object"}
    if (inner := _inner(document)) is not None:
        return unwrap(inner, place)
    # Read as a schema, an empty wrapper would allow any JSON at all.
    named = isinstance(document.get("name"), str) and document.keys() <= _WRAPPER_LABELS
    if named or document.get("type") in ("json_schema", "function"):
        raise InputError(f'{place} holds a wrapper with no "schema" or "parameters" in it')
    return document


def _inner(document: Any) -> Any:
    if not isinstance(document, dict) or document.keys() & _SCHEMA_KEYWORDS:
        return None
    if document.get("type") not in _WRAPPER_TYPES:
        return None
    for key in _WRAPPER_KEYS:
        value = document.get(key)
        if isinstance(value, dict | list) or (isinstance(value, str) and value.startswith("{")):
            return value
    return None


def _from_json(text: str, place: str) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}"
        ) from None


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars. Under 1.1, `no`, `on`, `12:30` and `2024-01-01` would not be text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen and not hasattr(node, "merged"):
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if any(key.tag.endswith(":merge") for key, _ in node.value):
            node.merged = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)


for _tag, _pattern in (
    ("null", r"~|null|Null|NULL|"),
    ("bool", r"true|True|TRUE|false|False|FALSE"),
    ("int", r"[-+]?(0|[1-9][0-9]*)"),
    ("float", r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?"),
    ("merge", r"<<"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def _from_yaml(text: str, place: str) -> Any:
    try:
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{place}{line}: not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise InputError(f"{place}, line {number}: not valid YAML: {error.reason}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not valid YAML: {error}") from None
    if len(documents) != 1:
        raise InputError(f"{place} holds {len(documents)} YAML documents, not one")
    return documents[0]


def _import(module_name: str, name: str) -> Any:
    # As `python -m` would. A console script has its own folder there instead.
    folder = os.path.dirname(module_name) if module_name.endswith(".py") else ""
    if (entry := os.path.abspath(folder)) not in sys.path:
        sys.path.insert(0, entry)
    try:
        module = _load_file(module_name) if module_name.endswith(".py") else None
        module = module or importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"cannot import {module_name}: {type(error).__name__}: {error}") from None
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{module_name} has no {name}") from None


def _load_file(path: str) -> Any:
    name = Path(path).stem
    name = f"_schema_{name}" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    # Pydantic looks there to resolve annotations that are strings.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
