"""Refuses a request that needs structgen where structgen does not serve.

On a release that the plugin does not fit, any name of vLLM's may have moved. So the HTTP routes
are guarded through FastAPI, and vLLM's own classes wherever they can still be found.
"""

import importlib.util
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from structgen.runtime import dialects
from structgen.seams import resolve
from structgen.vllm import patching, seams
from structgen.vllm.front_end.validators import Body, Validate, before_validation

_DRIFT = "structgen does not fit this server's release of vLLM, as `structgen doctor` shows"
_STANDARD = ("structured_outputs", "response_format", "text.format", "output_config.format")


@cache
def guard() -> None:
    patching.apply_those_that_fit(seams.UNSERVED)
    if importlib.util.find_spec("fastapi") is not None:
        _guard_routes()


def _guard_routes() -> None:
    from fastapi.responses import JSONResponse
    from fastapi.routing import APIRoute

    original = APIRoute.get_route_handler

    def get_route_handler(self: APIRoute) -> Any:
        handler = original(self)
        if not getattr(self.endpoint, "__module__", "").startswith("vllm."):
            return handler

        async def guarded(request: Any) -> Any:
            body = None
            if "json" in request.headers.get("content-type", ""):
                with suppress(ValueError, RecursionError):  # Those are vLLM's to tell.
                    body = await request.json()
            if (field := _needs_structgen(body)) is None:
                return await handler(request)
            error = {"message": _message(field, _DRIFT), "type": "BadRequestError", "param": field}
            return JSONResponse({"error": error | {"code": 400}}, 400)

        return guarded

    APIRoute.get_route_handler = get_route_handler  # type: ignore[method-assign]


def guard_model(model: Any) -> None:
    """For requests that come by no route, such as those of `vllm run-batch`."""

    def read(body: Body, validate: Validate) -> Any:
        if (field := _needs_structgen(body)) is not None:
            raise _refusal(field, _DRIFT)
        return validate(body)

    before_validation(model, read)


def wrap_process_inputs(original: Any) -> Any:
    def process_inputs(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            refuse_options(argument, _DRIFT)
        return original(*args, **kwargs)

    return process_inputs


def refuse_options(params: Any, cause: str) -> None:
    for name in filter(dialects.is_ours, getattr(params, "extra_args", None) or ()):
        raise _refusal(name, cause)


def _needs_structgen(body: Any) -> str | None:
    """The first field that vLLM alone would ignore."""
    if not isinstance(body, Mapping):
        return None
    fields = [each.field for each in dialects.constraints(body) if each.field not in _STANDARD]
    fields += [name for name in body if name.startswith("guided_") and body[name] is not None]
    fields += [name for name, _ in dialects.options(body) if dialects.is_ours(name)]
    if isinstance(extra := body.get("vllm_xargs"), Mapping):
        fields += filter(dialects.is_ours, extra)
    return fields[0] if fields else None


def _message(field: str, cause: str) -> str:
    return (
        f"{field} needs structgen, and {cause}. vLLM's own backends serve response_format and "
        "structured_outputs, without structgen's options"
    )


def _refusal(field: str, cause: str) -> Exception:
    error_class: type[Exception] = ValueError
    with suppress(ImportError, AttributeError):
        error_class = resolve("vllm.exceptions:VLLMValidationError")
    return error_class(_message(field, cause))
