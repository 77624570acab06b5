"""The reply's `structgen` key, which tells a client what was not enforced and what was steered."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from functools import cache
from typing import Any

from pydantic import BaseModel, create_model

from structgen.errors import ConstraintError, printable
from structgen.vllm.front_end import metrics
from structgen.vllm.seams import NAME

# An engine's request id, and the index among that request's `n` outputs.
ChoiceId = tuple[str, int]


class Report:
    """What one client's request is told. It has `news` until a stream has passed that on.

    A reply that `is_raw` is plain text, with no place for reasoning apart from the answer.
    """

    def __init__(self, is_raw: bool = False) -> None:
        self.is_raw = is_raw
        self.news = False
        self._warnings: dict[str, None] = {}
        self._choices: dict[ChoiceId, dict[str, Any]] = {}
        self._later: list[tuple[ChoiceId, Callable[[], dict[str, Any]]]] = []

    def warn(self, *warnings: str) -> None:
        known = len(self._warnings)
        self._warnings |= dict.fromkeys(map(printable, warnings))
        if len(self._warnings) > known:
            self.news = True
            if not known:
                metrics.count_warned()

    def expect(self, choice: ChoiceId) -> None:
        self._choices.setdefault(choice, {})

    def tell(self, choice: ChoiceId, **facts: Any) -> None:
        self._choices[choice] |= facts
        self.news = True

    def tell_later(self, choice: ChoiceId, find_facts: Callable[[], dict[str, Any]]) -> None:
        """For facts that are too slow to find on the event loop. `settle` finds them."""
        self._later.append((choice, find_facts))
        self.news = True

    async def settle(self) -> None:
        while self._later:
            choice, find_facts = self._later.pop()
            try:
                self.tell(choice, **await asyncio.to_thread(find_facts))
            except ConstraintError as error:
                self.warn(f"structgen_confidence was not worked out: {error}")

    def as_json(self) -> dict[str, Any]:
        """Empty where there is nothing to tell."""
        in_order = sorted(self._choices, key=lambda choice: (_prompt_index(choice[0]), choice[1]))
        choices = [
            {"index": index, **facts}
            for index, choice in enumerate(in_order)
            if (facts := self._choices[choice])
        ]
        told = {"warnings": list(self._warnings), "choices": choices}
        return {key: value for key, value in told.items() if value}


def _prompt_index(request_id: str) -> int:
    """A route that takes several prompts ends each one's request id in its number."""
    number = re.search(r"[-_](\d{1,9})$", request_id)
    return int(number[1]) if number else 0


# Set while a route works on a request, up to the reply's last event.
current: ContextVar[Report | None] = ContextVar(NAME, default=None)


def warn(warning: str) -> None:
    """Tell the client of the request at hand, if there is one."""
    if (report := current.get()) is not None:
        report.warn(warning)


def wrap_route(original: Any) -> Any:
    async def route(*args: Any, **kwargs: Any) -> Any:
        if current.get() is not None:  # Some routes are built on the chat route.
            return await original(*args, **kwargs)
        token = current.set(report := Report(is_raw=original.__name__ == "create_completion"))
        try:
            reply = await original(*args, **kwargs)
        finally:
            current.reset(token)
        if isinstance(reply, AsyncGenerator):
            return _stream(reply, report)
        return await _with_report(reply, report)

    return route


def wrap_final_response(original: Any) -> Any:
    async def responses_full_generator(*args: Any, **kwargs: Any) -> Any:
        response, report = await original(*args, **kwargs), current.get()
        return response if report is None else await _with_report(response, report)

    return responses_full_generator


async def _stream(events: AsyncGenerator[Any, None], report: Report) -> AsyncGenerator[Any, None]:
    """The first event after any news has the whole report."""
    async with aclosing(events):
        while True:
            # Set for each event, since a stream with keep-alives asks for each from a new task.
            token = current.set(report)
            try:
                event = await anext(events, None)
            finally:
                current.reset(token)
            if event is None:
                return
            if report.news and (not isinstance(event, str) or event.endswith("}\n\n")):
                event = await _with_report(event, report)
                report.news = False
            yield event


async def _with_report(reply: Any, report: Report) -> Any:
    """`reply` is a Pydantic model, or the text of a server-sent event whose data is an object."""
    await report.settle()
    if not (told := report.as_json()):
        return reply
    if isinstance(reply, str):
        return f'{reply[:-3]},"{NAME}":{json.dumps(told)}}}\n\n'
    if not isinstance(reply, BaseModel):
        return reply
    if reply.model_config.get("extra") == "allow":
        setattr(reply, NAME, told)
        return reply
    given = {*reply.model_fields_set, NAME}
    return _with_our_field(type(reply)).model_construct(given, **dict(reply), **{NAME: told})


@cache
def _with_our_field(model: Any) -> Any:
    fields: dict[str, Any] = {NAME: (dict[str, Any], ...)}
    return create_model(model.__name__, __base__=model, **fields)
