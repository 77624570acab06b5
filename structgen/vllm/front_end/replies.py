"""Gives each route's request a report, and its reply the `structgen` key."""

import re
from collections.abc import AsyncGenerator
from typing import Any

from structgen.runtime import replies
from structgen.runtime.replies import current, warn
from structgen.vllm.front_end import metrics

__all__ = ["Report", "current", "warn", "wrap_final_response", "wrap_route"]


class Report(replies.Report):
    """A reply that `is_raw` is plain text, with no place for reasoning apart from the answer."""

    def __init__(self, is_raw: bool = False) -> None:
        super().__init__()
        self.is_raw = is_raw

    def warn(self, *warnings: str) -> None:
        if warnings and not self.warnings:
            metrics.count_warned()
        super().warn(*warnings)

    def rank(self, choice: tuple[str, int]) -> tuple[int, int]:
        """A choice is an engine's request id, and the index among that request's `n` outputs.

        A route that takes several prompts ends each one's request id in its number.
        """
        number = re.search(r"[-_](\d{1,9})$", choice[0])
        return int(number[1]) if number else 0, choice[1]


def wrap_route(original: Any) -> Any:
    async def route(*args: Any, **kwargs: Any) -> Any:
        if current.get() is not None:  # Some routes are built on the chat route.
            return await original(*args, **kwargs)
        report = Report(is_raw=original.__name__ == "create_completion")
        with report.as_current():
            reply = await original(*args, **kwargs)
        if isinstance(reply, AsyncGenerator):
            return report.added_to_stream(reply)
        return await report.added_to(reply)

    return route


def wrap_final_response(original: Any) -> Any:
    async def responses_full_generator(*args: Any, **kwargs: Any) -> Any:
        response, report = await original(*args, **kwargs), current.get()
        return response if report is None else await report.added_to(response)

    return responses_full_generator
