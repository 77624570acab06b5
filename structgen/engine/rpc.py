"""Carry a user's function to the worker, and its result or exception back."""

import io
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

Method = str | Callable[..., Any]


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in the worker. Its text is the traceback there."""


class _NotImportable(Exception):
    """The worker cannot import the module of this name, which the call refers to."""


def call(
    send: Callable[[bytes], bytes],
    method: Method,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """The caller's side: `send` takes a payload to `run`, and brings its reply back."""
    by_value: list[str] = []
    while True:
        payload = _pack((method, tuple(args), dict(kwargs)), by_value)
        try:
            return unpack(send(pickle.dumps((sys.path, payload))))
        except _NotImportable as missing:
            # A module that was loaded from a file, as test runners and notebooks do.
            name = str(missing)
            if name in by_value or name not in sys.modules:
                raise ModuleNotFoundError(f"the worker cannot import {name}", name=name) from None
            by_value.append(name)


def run(worker: object, payload: bytes) -> bytes:
    """The worker's side. Never raises."""
    try:
        path, pickled = pickle.loads(payload)
        sys.path += [entry for entry in path if entry not in sys.path]
        try:
            method, args, kwargs = pickle.loads(pickled)
        except ModuleNotFoundError as error:
            raise _NotImportable(error.name) from None
        result = invoke(worker, method, args, kwargs)
        try:
            return pack_result(result)
        except Exception as error:
            raise pickle.PicklingError(f"the result cannot be pickled: {error}") from error
    except BaseException as error:
        return pack_error(error)


def invoke(worker: object, method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if isinstance(method, str):
        return getattr(worker, method)(*args, **kwargs)
    return method(worker, *args, **kwargs)


def pack_result(result: object) -> bytes:
    return pickle.dumps((_dumps(result), None))


def pack_error(error: BaseException) -> bytes:
    text = "".join(traceback.format_exception(error))
    summary = "".join(traceback.format_exception_only(error)).strip()
    try:
        # SystemExit must not end the caller.
        pickled = _dumps(error) if isinstance(error, Exception) else b""
    except Exception:
        pickled = b""
    return pickle.dumps((pickled, (summary, text)))


def unpack(reply: bytes) -> Any:
    """Return the result in a reply, or raise its exception."""
    pickled, failure = pickle.loads(reply)
    if failure is None:
        return pickle.loads(pickled)
    summary, text = failure
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(summary)
    raise error from WorkerTraceback(f"\n{text}")


def _pack(value: object, by_value: Sequence[str]) -> bytes:
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in by_value if name not in already]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return _dumps(value)
    except Exception as error:
        message = f"the function or its arguments cannot be pickled for the worker: {error}"
        raise pickle.PicklingError(message) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Send a slice of a tensor without the whole storage behind it."""
        torch = sys.modules.get("torch")
        if (
            torch is not None
            and type(value) is torch.Tensor
            and value.layout == torch.strided
            and value.untyped_storage().nbytes() > value.nbytes
        ):
            copy = value.detach().clone().requires_grad_(value.requires_grad)
            return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)
