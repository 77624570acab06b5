"""Refuses a constraint that is too long before the server parses the request that holds it.

Parsing tens of megabytes of JSON holds the event loop for seconds. Stepping over them does not.
"""

from contextlib import suppress
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from structgen.runtime.options import TOO_LONG
from structgen.vllm.front_end import metrics, options
from structgen.vllm.front_end.refusals import RefusalError, for_a_client

_ROUTES = ("/completions", "/responses", "/messages")
# The fields that may hold a constraint, each with its usual kind.
_FIELDS = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_FIELDS |= dict.fromkeys(("response_format", "structured_outputs", "text", "output_config"), "json")
_FIELDS["tools"] = "structural_tag"
_Body = msgspec.defstruct("_Body", [(name, msgspec.Raw, msgspec.Raw()) for name in _FIELDS])


def wrap_init_middleware(original: Any) -> Any:
    def init_entrypoints_middleware(args: Any, app: Any, *rest: Any, **keywords: Any) -> None:
        if options.serving is not None:
            # The first to be added is the last to run, so a request has been authenticated.
            app.add_middleware(_RefuseBySize, limit=options.serving.limits.constraint_bytes)
        original(args, app, *rest, **keywords)

    return init_entrypoints_middleware


class _RefuseBySize:
    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._may_be_too_long(scope):
            return await self._app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        if refusal := self._refusal(body):
            reply = JSONResponse(create_error_response(refusal).model_dump(), 400)
            return await reply(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)

    def _may_be_too_long(self, scope: Scope) -> bool:
        if scope["type"] != "http" or not scope["path"].endswith(_ROUTES):
            return False
        length = Request(scope).headers.get("content-length", "")
        return not length.isdecimal() or int(length) > self._limit

    def _refusal(self, body: bytes) -> RefusalError | None:
        with suppress(msgspec.DecodeError, RecursionError):  # Those are vLLM's to tell.
            fields = msgspec.json.decode(body, type=_Body)
            for name, kind in _FIELDS.items():
                if (size := len(getattr(fields, name))) > self._limit:
                    metrics.count(kind, "refused")
                    reason = f"{name} is {size} bytes long, and the limit is {self._limit}"
                    return RefusalError(reason, hint=for_a_client(TOO_LONG))
        return None
