"""Run a file of prompts. Memory holds only the rows that are in flight."""

import argparse
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from tqdm import tqdm

from structgen.commands.files import InputError
from structgen.commands.requests import Framing, misspelt_keys, prompt_of
from structgen.commands.results import Results
from structgen.commands.rows import Row, read_piped_rows, read_rows
from structgen.commands.templates import Template
from structgen.engine import LLM

R = TypeVar("R")

_MAX_NOTES = 10


class Outcome(NamedTuple):
    """The fields of a row's record, and why it is of no use, if it is not."""

    fields: dict[str, Any]
    failure: str | None = None

    @classmethod
    def failed(cls, failure: str) -> Self:
        return cls({"text": "", "finish_reason": "error"}, failure)


class Task(Protocol[R]):
    """What a command does with each row."""

    def request(self, prompt: dict[str, Any], fields: Mapping[str, Any]) -> R:
        """Raises `ValueError` or `TypeError` for a row that cannot be used."""

    def run(self, llm: LLM, requests: Iterable[R | None]) -> Iterator[tuple[int, Outcome]]:
        """Each request's position and outcome, in any order. None is a pause in the input."""


def run_batch(
    arguments: argparse.Namespace,
    template: Template | None,
    framing: Framing,
    task: Task[Any],
    start: Callable[[], LLM],
) -> int:
    """0 if every row has a usable result, counting those of earlier runs, and otherwise 1."""
    source, target = arguments.input, arguments.output if arguments.output != "-" else None
    on_disk = source != "-" and os.path.isfile(source)
    if on_disk and target and os.path.exists(target) and os.path.samefile(source, target):
        raise InputError("--input and --output are the same file")

    rows = read_rows(source, template) if on_disk else read_piped_rows(source, template)
    # Before the output is touched, to leave none behind an input that cannot be used.
    first = next(filter(None, rows))
    total = None
    if on_disk and not arguments.no_progress:
        total = sum(1 for _ in read_rows(source, template))
    with (
        Results(target, arguments.retry_failed) as results,
        tqdm(total=total, unit="row", disable=arguments.no_progress) as progress,
    ):
        batch = _Batch(task, framing, results, progress)
        batch.run(itertools.chain([first], rows), start)

    summary = f"{batch.num_rows} rows, {batch.num_failed} failed"
    earlier = f", {batch.num_earlier} done in an earlier run" if batch.num_earlier else ""
    print(f"structgen: {summary}{earlier}", file=sys.stderr)
    return int(batch.num_failed > 0)


class _Batch:
    def __init__(self, task: Task[Any], framing: Framing, results: Results, progress: Any) -> None:
        self.num_rows = self.num_failed = self.num_earlier = 0
        self._task = task
        self._framing = framing
        self._results = results
        self._progress = progress
        self._in_flight: dict[int, Row] = {}
        self._notes: set[str] = set()

    def run(self, rows: Iterable[Row | None], start: Callable[[], LLM]) -> None:
        unfinished = self._unfinished(rows)
        if (first := next(filter(None, unfinished), None)) is None:
            return
        llm = start()
        requests = self._requests(itertools.chain([first], unfinished), llm)
        for position, outcome in self._task.run(llm, requests):
            self._write(self._in_flight.pop(position), *outcome)

    def _unfinished(self, rows: Iterable[Row | None]) -> Iterator[Row | None]:
        for row in rows:
            if row is None:
                yield None
            elif (failed := self._results.claim(row)) is not None:
                self.num_earlier += 1
                self._count(failed)
            elif row.error:
                self._write(row, *Outcome.failed(row.error))
            else:
                yield row

    def _requests(self, rows: Iterable[Row | None], llm: LLM) -> Iterator[Any]:
        positions = itertools.count()
        for row in rows:
            if row is None:
                yield None
                continue
            for note in [row.warning] if row.warning else misspelt_keys(row.fields):
                self._note(note, f"warning: line {row.line}: {note}")
            fields = row.fields | row.attachments if llm.takes_media else row.fields
            try:
                request = self._task.request(prompt_of(fields, self._framing, llm), fields)
            except (ValueError, TypeError) as error:
                self._write(row, *Outcome.failed(str(error)))
                continue
            self._in_flight[next(positions)] = row
            yield request

    def _write(self, row: Row, fields: dict[str, Any], failure: str | None) -> None:
        if failure:
            fields["error"] = message = f"line {row.line}: {failure}"
            self._note(failure, f"error: {message}")
        self._results.write(row, **fields)
        self._count(bool(failure))

    def _count(self, failed: bool) -> None:
        self.num_rows += 1
        self.num_failed += failed
        if failed:
            self._progress.set_postfix(failed=self.num_failed, refresh=False)
        self._progress.update()

    def _note(self, kind: str, message: str) -> None:
        """The first few kinds of trouble, once each. The output file has them all."""
        if kind not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.add(kind)
            tqdm.write(f"structgen: {message}", file=sys.stderr)
