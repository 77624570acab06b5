"""Run a file of prompts. Memory holds only the rows that are in flight."""

import argparse
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from tqdm import tqdm

from structgen.commands.files import InputError
from structgen.commands.requests import (
    Engine,
    Framing,
    doubtful_keys,
    has_measured_temperature,
    media_digest,
    misspelt_keys,
    prompt_of,
)
from structgen.commands.results import Done, Results
from structgen.commands.rows import Row, read_rows, without_waiting
from structgen.commands.templates import Template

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
    """What a command does with each row. `settings` are those that decide its results."""

    settings: dict[str, Any]

    def objection(self, record: Mapping[str, Any], fields: Mapping[str, Any]) -> str | None:
        """Why this task cannot have made the record, of a row that did not fail."""

    def request(self, prompt: dict[str, Any], fields: Mapping[str, Any]) -> R:
        """Raises `ValueError` or `TypeError` for a row that cannot be used."""

    def run(self, llm: Engine, requests: Iterable[R | None]) -> Iterator[tuple[int, Outcome]]:
        """Each request's position and outcome, in any order. None is a pause in the input."""


def run_batch(
    arguments: argparse.Namespace,
    template: Template | None,
    framing: Framing,
    task: Task[Any],
    job: Mapping[str, Any],
    start: Callable[[], Engine],
) -> int:
    """0 if every row has a usable result, counting those of earlier runs, and otherwise 1."""
    source, target = arguments.input, arguments.output if arguments.output != "-" else None
    on_disk = source != "-" and os.path.isfile(source)
    if on_disk and target and os.path.exists(target) and os.path.samefile(source, target):
        raise InputError("--input and --output are the same file")

    read = partial(read_rows, source, template, arguments.encoding, arguments.header_line)
    rows = read() if on_disk else without_waiting(read())
    # Before the output is touched, to leave none behind an input that cannot be used.
    first = next(filter(None, rows))
    with Results(target, job, arguments.retry_failed) as results:
        batch = _Batch(task, framing, results, target)
        total = batch.survey(read(), template is not None) if on_disk else None
        with tqdm(total=total, unit="row", disable=arguments.no_progress) as progress:
            batch.run(itertools.chain([first], rows), start, progress)

    counts = [f"{batch.num_rows} rows", f"{batch.num_failed} failed"]
    if batch.num_steered:
        counts.append(f"{batch.num_steered} with values that may be cut to fit the token limit")
    if batch.num_earlier:
        counts.append(f"{batch.num_earlier} done in an earlier run")
    print(f"structgen: {', '.join(counts)}", file=sys.stderr)
    return int(batch.num_failed > 0)


class _Batch:
    def __init__(
        self, task: Task[Any], framing: Framing, results: Results, target: str | None
    ) -> None:
        self.num_rows = self.num_failed = self.num_steered = self.num_earlier = 0
        self._task = task
        self._framing = framing
        self._results = results
        self._target = target
        self._in_flight: dict[int, Row] = {}
        self._notes: set[str] = set()
        self._surveyed = self._temperature_is_data = False

    def survey(self, rows: Iterable[Row], has_template: bool) -> int:
        """Check what takes the whole input to tell, before anything is run. Counts the rows."""
        count = num_found = num_changed = 0
        for row in rows:
            count += 1
            self._temperature_is_data |= has_measured_temperature(row)
            if not self._results.has_format_1:
                continue
            if done := self._results.find(row, claim=False):
                self._check(row, done)
                num_found += not row.error
            else:
                num_changed += self._results.has_id(row)
        if has_template and num_changed and not num_found:
            raise self._another_job("no row has the prompt that its id had then")
        self._surveyed = True
        return count

    def run(self, rows: Iterable[Row | None], start: Callable[[], Engine], progress: Any) -> None:
        self._progress = progress
        llm = None
        if self._results.has_format_1:
            llm = start()  # Of the model, all that can be checked is that there is one.
            note = f"{self._target} does not say which model and flags its older results are from"
            self._note(note, f"warning: {note}; they are kept")
        self._results.drop_retried()
        unfinished = self._unfinished(rows)
        if (first := next(filter(None, unfinished), None)) is None:
            return
        llm = llm or start()
        requests = self._requests(itertools.chain([first], unfinished), llm)
        for position, outcome in self._task.run(llm, requests):
            self._write(self._in_flight.pop(position), *outcome)

    def _check(self, row: Row, done: Done) -> None:
        if done.record is None or done.failed:
            return
        if objection := self._task.objection(done.record, self._settled(row).fields):
            raise self._another_job(f"the result for line {row.line} {objection}")

    def _another_job(self, evidence: str) -> InputError:
        return InputError(
            f"{self._target} holds the results of another job: {evidence}; choose another --output"
        )

    def _settled(self, row: Row) -> Row:
        """The row without a "temperature" that is data, as it is in all rows if it is in one."""
        self._temperature_is_data |= has_measured_temperature(row)
        if not self._temperature_is_data or "temperature" not in row.fields.keys() - row.in_body:
            return row
        fields = {key: value for key, value in row.fields.items() if key != "temperature"}
        note = "'temperature' is taken for data and ignored, since a row has one outside 0 to 2"
        return replace(row, fields=fields, warning=note)

    def _unfinished(self, rows: Iterable[Row | None]) -> Iterator[Row | None]:
        for row in rows:
            if row is None:
                yield None
                continue
            if media := media_digest(row, self._framing.folders):
                row = replace(row, media=media)
            if done := self._results.find(row, claim=True):
                if not self._surveyed:
                    self._check(row, done)
                self.num_earlier += 1
                self._count(done.failed, done.steered)
            elif row.error:
                self._write(row, *Outcome.failed(row.error))
            else:
                yield self._settled(row)

    def _requests(self, rows: Iterable[Row | None], llm: Engine) -> Iterator[Any]:
        positions = itertools.count()
        for row in rows:
            if row is None:
                yield None
                continue
            for note in filter(
                None, (row.warning, *misspelt_keys(row.fields), *doubtful_keys(row))
            ):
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
        self._count(bool(failure), bool(fields.get("steered")))

    def _count(self, failed: bool, steered: bool) -> None:
        self.num_rows += 1
        self.num_steered += steered
        self.num_failed += failed
        if failed:
            self._progress.set_postfix(failed=self.num_failed, refresh=False)
        self._progress.update()

    def _note(self, kind: str, message: str) -> None:
        """The first few kinds of trouble, once each. The output file has them all."""
        if kind not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.add(kind)
            tqdm.write(f"structgen: {message}", file=sys.stderr)
