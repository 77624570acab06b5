"""Reads a request's constraint and options from its body, as the client wrote it.

SGLang ignores other servers' fields, drops the keys of a tag that it does not know, takes a
property named `strict` out of a schema, and reads an integer past 64 bits as a float.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from sglang.srt.runtime_context import get_server_args

from structgen.errors import ConstraintError
from structgen.params import GuidedDecodingParams
from structgen.runtime import dialects
from structgen.runtime.options import NAME, request_options
from structgen.sglang.requests import KINDS

Body = Mapping[str, Any]


def is_chosen() -> bool:
    """A process may start another engine later, without the flag."""
    return bool(get_server_args().grammar_backend == NAME)


def wrap_json(original: Any) -> Any:
    async def read_json(self: Any) -> Any:
        is_first = not hasattr(self, "_json")
        await original(self)
        if is_first and is_chosen() and b'"tools"' in (data := await self.body()):
            self._json = json.loads(data)
        return self._json

    return read_json


async def body_of(request: Any) -> Body:
    """One with a constraint is read again, since SGLang's validators have changed it."""
    body: Body = await request.json()
    return body if dialects.NAMES.isdisjoint(body) else json.loads(await request.body())


def options_in(body: Body) -> dict[str, Any]:
    """SGLang passes `custom_params` on from only some routes. It has the last word."""
    options: dict[str, Any] = {}
    for table in (body, *map(body.get, ("structured_outputs", "vllm_xargs", "custom_params"))):
        if isinstance(table, Mapping):
            options |= request_options({k: v for k, v in table.items() if v is not None})
    return options


def constraint_in(body: Body) -> dict[str, str]:
    """As a field of SGLang's sampling parameters, or empty."""
    if dialects.has_functions(body):
        raise ConstraintError("functions are not served", hint="use tools and tool_choice")
    found = dialects.only_constraint(body, lambda field, why: ConstraintError(f"{field}: {why}"))
    if found is None:
        return {}
    field, kind, value = found
    GuidedDecodingParams(**{kind: value})
    if kind == "json_object":
        kind, value = "json", {"type": "object"}
    elif kind == "choice":
        kind, value = "regex", "|".join(map(re.escape, value))
    text = value if isinstance(value, str) else json.dumps(value)
    if not text and kind != "regex":
        raise ConstraintError(f"{field} is empty")
    return {KINDS[kind]: text or "(?:)"}  # SGLang takes an empty text for no constraint.
