"""A step's tokens, before vLLM asks for them.

With one device, the scheduler and the worker share a process, which prepares the next forward pass
before it takes the last one's tokens. Our workers can find the next masks meanwhile.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

_latest: WeakValueDictionary[str, Any] = WeakValueDictionary()


def _keep_latest(name: str, original: Any) -> Any:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _latest[name] = self

    return __init__


wrap_output_init = partial(_keep_latest, "output")
wrap_drafts_init = partial(_keep_latest, "drafts")


def drafts() -> dict[str, list[int]]:
    """The likely drafts of the next step, as far as this process has them. It never waits."""
    handler = _latest.get("drafts")
    if handler is None or not handler.copy_stream.query():
        return {}
    found = handler.get_draft_tokens()
    return dict(zip(found.req_ids, found.draft_token_ids, strict=True)) if found else {}


def sampled() -> Iterable[tuple[str, list[int]]] | None:
    """Each request's tokens, if this process has them already. It never waits for the device."""
    output = _latest.get("output")
    # On a CPU the event is a placeholder, and nothing is ever under way.
    if output is None or not getattr(output.copy_event, "query", lambda: True)():
        return None
    forget()
    rows = zip(
        output.sampled_token_ids.tolist(), output.num_sampled_tokens_np.tolist(), strict=True
    )
    token_ids = [row[:count] for row, count in rows]
    return zip(output.model_runner_output.req_ids, token_ids, strict=False)


def forget() -> None:
    _latest.pop("output", None)
