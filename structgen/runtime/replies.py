"""The reply's `structgen` key, under any server: what was not enforced, and what was steered."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from pydantic import BaseModel, create_model

from structgen.errors import ConstraintError, printable
from structgen.runtime.options import NAME
from structgen.tool_formats import ReplyReader, Tool


class Report:
    """What one client's request is told. It has `news` until a stream has passed that on.

    A choice is named by any value that `rank` puts in the order of the reply's choices.
    """

    def __init__(self) -> None:
        self.news = False
        self.warnings: dict[str, None] = {}
        self._choices: dict[Any, dict[str, Any]] = {}
        self._later: list[tuple[Any, Callable[[], dict[str, Any]]]] = []

    def rank(self, choice: Any) -> Any:
        return choice

    def warn(self, *warnings: str) -> None:
        known = len(self.warnings)
        self.warnings |= dict.fromkeys(map(printable, warnings))
        self.news |= len(self.warnings) > known

    def expect(self, choice: Any) -> None:
        self._choices.setdefault(choice, {})

    def tell(self, choice: Any, **facts: Any) -> None:
        self._choices[choice] |= facts
        self.news = True

    def tell_later(self, choice: Any, find_facts: Callable[[], dict[str, Any]]) -> None:
        """For facts that are too slow to find on the event loop."""
        self._later.append((choice, find_facts))
        self.news = True

    def as_json(self) -> dict[str, Any]:
        """Empty where there is nothing to tell."""
        choices = [
            {"index": index, **facts}
            for index, choice in enumerate(sorted(self._choices, key=self.rank))
            if (facts := self._choices[choice])
        ]
        told = {"warnings": list(self.warnings), "choices": choices}
        return {key: value for key, value in told.items() if value}

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    async def added_to(self, reply: Any) -> Any:
        """`reply` is a Pydantic model, or text or bytes that end with a JSON object."""
        while self._later:
            choice, find_facts = self._later.pop()
            try:
                self.tell(choice, **await asyncio.to_thread(find_facts))
            except ConstraintError as error:
                self.warn(f"structgen_confidence was not worked out: {error}")
        if not (told := self.as_json()) or not _has_room(reply):
            return reply
        if isinstance(reply, str | bytes):
            text = reply if isinstance(reply, str) else reply.decode()
            members, _, blanks = text.rpartition("}")
            text = f'{members},"{NAME}":{json.dumps(told)}}}{blanks}'
            return text if isinstance(reply, str) else text.encode()
        if reply.model_config.get("extra") == "allow" or NAME in type(reply).model_fields:
            setattr(reply, NAME, told)
            return reply
        given, model = {*reply.model_fields_set, NAME}, reply.__class__
        return _with_our_field(model).model_construct(given, **dict(reply), **{NAME: told})

    async def added_to_stream(self, events: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """The first event after any news has the whole report."""
        async with aclosing(events):
            while True:
                # Set for each event, since a stream with keep-alives asks for each from a new task.
                token = current.set(self)
                try:
                    event = await anext(events, None)
                finally:
                    current.reset(token)
                if event is None:
                    return
                if self.news and _has_room(event):
                    event = await self.added_to(event)
                    self.news = False
                yield event


# Set while a route works on a request, up to the reply's last event.
current: ContextVar[Any] = ContextVar(NAME, default=None)


def warn(*warnings: str) -> None:
    if (report := current.get()) is not None:
        report.warn(*warnings)


def check_reading(reader: ReplyReader) -> None:
    """Warn of the calls that a row's reader has not passed on, once it has had the whole reply."""
    if reader.in_call:
        warn("the reply ends inside a tool call, which is not finished")
    for name in reader.invalid:
        warn(f"a call of tool {name!r} is left as text, since it may not be valid")


class StreamedCalls:
    """Joins the parts of a stream's calls, for `check_calls`."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._arguments: dict[int, list[str]] = {}

    def add(self, index: int, name: str | None, arguments: str | None) -> None:
        self._names[index] = self._names.get(index, "") + (name or "")
        self._arguments.setdefault(index, []).append(arguments or "")

    def joined(self) -> list[tuple[str, str]]:
        return [(name, "".join(self._arguments[index])) for index, name in self._names.items()]


def check_calls(tools: Iterable[Tool], calls: Iterable[tuple[str, str]]) -> None:
    """Warn of each call that is not valid. For names and arguments that no mask has held."""
    offered = {tool.name: tool for tool in reversed(list(tools))}
    for name, arguments in calls:
        try:
            fails = name in offered and offered[name].types.fails(json.loads(arguments))
        except (ValueError, RecursionError):
            fails = True
        if name not in offered:
            warn(f"tool {name!r} was called, and is not on offer")
        elif fails:
            warn(f"tool {name!r} was called with arguments that do not satisfy its parameters")


def all_reasoning(reasoning: str | None, content: str | None) -> str | None:
    """Before the answer all is reasoning, even what the server's parser takes for content."""
    return (reasoning or "") + (content if content and not content.isspace() else "") or None


def _has_room(reply: Any) -> bool:
    if isinstance(reply, str | bytes):
        return reply.rstrip()[-1:] in ("}", b"}")
    return isinstance(reply, BaseModel)


@cache
def _with_our_field(model: Any) -> Any:
    fields: dict[str, Any] = {NAME: (dict[str, Any], ...)}
    return create_model(model.__name__, __base__=model, **fields)
