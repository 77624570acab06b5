"""Outputs that pass the commonest lexemes, whose masks all schemas share."""

import json
import logging

from structgen.constraint import Constraint
from structgen.errors import printable
from structgen.grammar.compiler import Compiler

logger = logging.getLogger("structgen")

_VALUES = {"a": -10.5, "b": 10, "c": "é\n", "d": [True, None], "e": {"f": "a"}}
_TYPES = {"a": "number", "b": "integer", "c": "string"}
_SCHEMA = {"type": "object", "properties": {key: {"type": name} for key, name in _TYPES.items()}}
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
_DOCUMENT = json.dumps(_VALUES, ensure_ascii=False)
_GRAMMAR = """
start: (CNAME | NUMBER | ESCAPED_STRING | /'[^']*'/ | "(" start ")" | "," | "." | "=")+
%import common (CNAME, NUMBER, ESCAPED_STRING, WS, SH_COMMENT)
%ignore WS
%ignore SH_COMMENT
"""

SAMPLES = {
    Constraint("grammar", _GRAMMAR): b"ab (\"c\" 'd' 1) # e",
    Constraint("json", json.dumps(_SCHEMA), extra_keys=True): _DOCUMENT.encode(),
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
    except Exception as error:  # The host starts anyway. A request that meets it is told why.
        logger.warning("The warm-up failed: %s", printable(repr(error)))
