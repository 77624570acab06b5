"""Outputs that pass the commonest lexemes, whose masks all schemas share."""

import json
import logging
import string
from typing import Any

from structgen.constraint import Constraint
from structgen.errors import printable
from structgen.grammar.compiler import Compiler
from structgen.tool_formats import Tool, ToolUse

logger = logging.getLogger("structgen")

# Each value with its schema. Its text is walked byte by byte.
_MEMBERS: list[tuple[Any, dict[str, Any]]] = [
    (-10.5, {"type": "number"}),
    *((value, {"type": "number"}) for value in (0.12345678, 4.5678, 45.6789012, 456.78, 4567.89)),
    (4567890123456, {"type": "integer"}),
    (1234, {"type": "integer", "minimum": 0}),
    (1234, {"type": "integer", "minimum": 1}),
    (12.25, {"type": "number", "minimum": 0}),
    ("é\n", {"type": "string"}),
    ("ab", {"type": "string", "minLength": 1, "maxLength": 50}),
    ("ab", {"enum": ["ab", "cd"]}),
    ([{"f": "a"}, {}], {"type": "array", "items": {"type": "object"}}),
    (["a", "b"], {"type": "array", "items": {"type": "string"}}),
    ([True, None], {}),
]
_VALUES = {f"k{index}": value for index, (value, _) in enumerate(_MEMBERS)}
_PROPERTIES = {f"k{index}": schema for index, (_, schema) in enumerate(_MEMBERS)}
_SCHEMA = {"type": "object", "properties": _PROPERTIES}
_CALL = {"type": "json_schema", "json_schema": _SCHEMA}
_TAG = {
    "type": "triggered_tags",
    "triggers": ["<tool_call>"],
    "tags": [{"begin": "<tool_call>\n", "content": _CALL, "end": "\n</tool_call>"}],
}
_BY_FORMAT = {
    "date-time": "2020-11-12T10:30:00.5Z",
    "date": "2020-11-12",
    "uri": "https://www.example.com/a?b=c",
    "email": "first.last@example.com",
    "uuid": "01234567-89ab-4def-8123-456789abcdef",
}
_FORMATS = {"properties": {name: {"type": "string", "format": name} for name in _BY_FORMAT}}
_DOCUMENT = json.dumps(_VALUES | {"other": 1}, ensure_ascii=False)
_NAME_BYTES = (string.ascii_letters + "_").encode()
_GRAMMAR = """
start: (CNAME | NUMBER | ESCAPED_STRING | /'[^']*'/ | "(" start ")" | "," | "." | "=")+
%import common (CNAME, NUMBER, ESCAPED_STRING, WS, SH_COMMENT)
%ignore WS
%ignore SH_COMMENT
"""

_SCALARS = {"a": {"type": "number"}, "b": {"type": "integer"}, "c": {"type": "string"}}
_NESTED = {"e": {"type": "object", "properties": _SCALARS}}
_TOOLS = [Tool("f", {"properties": {**_SCALARS, **_FORMATS["properties"], **_NESTED}})]
_ARGUMENTS = {"a": -10.5, "b": 10, "c": "é", **_BY_FORMAT, "e": '{"a": 1.5, "c": "a"}'}
_MARKUP = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in _ARGUMENTS.items())
# The two commonest formats of calls.
_CALLS = {
    "hermes": '{"name": "f", "arguments": {"a": 1}}',
    "qwen3_coder": f"<function=f>\n{_MARKUP}</function>",
}

SAMPLES = {
    **{
        Constraint("structural_tag", ToolUse(family, _TOOLS).structural_tag(), extra_keys=True): (
            f"a\n<tool_call>\n{call}\n</tool_call>".encode()
        )
        for family, call in _CALLS.items()
    },
    Constraint("grammar", _GRAMMAR): b"ab (\"c\" 'd' 1) # e",
    Constraint("json", json.dumps(_SCHEMA), extra_keys=True): _DOCUMENT.encode(),
    Constraint("json", json.dumps(_SCHEMA)): json.dumps(_VALUES, indent=2).encode(),
    Constraint("json", json.dumps(_FORMATS)): json.dumps(_BY_FORMAT).encode(),
    Constraint("structural_tag", json.dumps({"format": _TAG}), extra_keys=True): (
        f"a<tool_call>\n{_DOCUMENT}\n</tool_call>".encode()
    ),
}


def warm_up(compiler: Compiler) -> None:
    """Build the default backend and the commonest masks now, while no request can wait."""
    try:
        for constraint, output in SAMPLES.items():
            matcher = compiler.compile(constraint).matcher()
            for byte in output:
                matcher.mask()
                matcher.accept_bytes(bytes((byte,)))
        compiler.store.index.trie.expand(_NAME_BYTES, 3)
    except Exception as error:  # The host starts anyway. A request that meets it is told why.
        logger.warning("The warm-up failed: %s", printable(repr(error)))
