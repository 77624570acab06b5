"""Lark that only a backend can read: what is settled before it does."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from structgen.cfg.syntax import TOKEN
from structgen.errors import ConstraintError

# Literals, regexes and comments are matched only so that nothing inside them is touched.
_PIECE = re.compile(
    rf"""(?P<single>'(?:[^'\\\n]|\\.)*+')
       | (?P<token>{TOKEN})
       | (?P<json>%json\s*+)
       | "(?:[^"\\\n]|\\.)*+"? | (?://|\#)[^\n]*+ | /(?:[^/\\]|\\.)*+/? | ['<][^\s'<"/]*+""",
    re.VERBOSE,
)
_RULE = re.compile(
    r"^[ \t]*+[?!]?+([a-z_][\w-]*+)(?:\.-?\d++|\[[^\]\n]*+\])?[ \t]*+:", re.MULTILINE
)
_IDS = re.compile(r"<\[(\^?[0-9]{1,9}(?:[,-][0-9]{1,9})*|\*)\]>")
_HARMLESS = {"type", "title", "description", "default", "examples", "$schema", "$comment"}


def prepare(text: str, by_name: Callable[[str], int], by_ids: Callable[[str], str]) -> str:
    """Turn each `<name>` token into `<[id]>`, pass the inside of each `<[ids]>` through
    `by_ids`, and take the liberties that vLLM takes: single quotes, and no `start` rule.

    A schema that the backend might not enforce is refused.
    """

    def replace(match: re.Match[str]) -> str:
        if match["single"]:
            return '"' + re.sub(r'\\.|"', _requote, match[0][1:-1]) + '"'
        if not match["token"]:
            return match[0]
        ids = _IDS.fullmatch(match[0])
        return f"<[{by_ids(ids[1]) if ids else by_name(match[0])}]>"

    _refuse_inexact_schemas(text)
    text = _PIECE.sub(replace, text)
    names = _RULE.findall(text)
    return text if "start" in names or not names else f"{text}\nstart: {names[0]}\n"


def _requote(match: re.Match[str]) -> str:
    return {'"': '\\"', "\\'": "'"}.get(match[0], match[0])


def _refuse_inexact_schemas(text: str) -> None:
    try:
        keyword = next((word for schema in _schemas_in(text) for word in _risky(schema)), None)
    except ValueError:
        return  # The backend refuses it too, and can tell more.
    if keyword:
        raise ConstraintError(
            f"only a backend can read this grammar, and none is known to enforce {keyword!r} "
            "in its %json",
            hint="leave out the backend's extensions, such as max_tokens= and stop=",
        )


def _risky(schema: Any) -> Iterator[str]:
    """The keywords of a schema, but for those that say only what shape a value has."""
    if not isinstance(schema, dict):
        return
    properties = schema.get("properties")
    properties = properties if isinstance(properties, dict) else {}
    for keyword, value in schema.items():
        match keyword, value:
            case "properties", _:
                yield from (word for each in properties.values() for word in _risky(each))
            case ("items", dict()) | ("additionalProperties", False):
                yield from _risky(value)
            case "required", list() if all(isinstance(k, str) and k in properties for k in value):
                pass
            case ("enum", list()) if _are_strings(value, schema):
                pass
            case "const", _ if _are_strings([value], schema):
                pass
            case _ if keyword not in _HARMLESS:
                yield keyword


def _are_strings(values: list[Any], schema: dict[str, Any]) -> bool:
    alone = schema.get("type", "string") == "string" and not {"enum", "const"} <= schema.keys()
    return alone and all(isinstance(value, str) for value in values)


def _schemas_in(text: str) -> Iterator[Any]:
    """Those after `%json`, and those of llguidance's list of grammars. Raises `ValueError`."""
    if text.lstrip().startswith("{"):
        document = json.loads(text)
        grammars = document.get("grammars")
        for grammar in grammars if isinstance(grammars, list) else [document]:
            if isinstance(grammar, dict) and isinstance(grammar.get("lark_grammar"), str):
                yield from _schemas_in(grammar["lark_grammar"])
            elif isinstance(grammar, dict):
                yield grammar.get("json_schema", grammar)
        return
    for match in _PIECE.finditer(text):
        if match["json"]:
            yield json.JSONDecoder().raw_decode(text, match.end())[0]
