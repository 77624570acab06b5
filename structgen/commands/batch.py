"""Run a file of prompts. Memory holds only the rows that are in flight."""

import argparse
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from structgen.commands.files import InputError, open_text
from structgen.commands.results import Results, failure_of
from structgen.commands.rows import (
    Defaults,
    Row,
    holds_a_row,
    misspelt_keys,
    params_of,
    prompt_of,
    read_piped_rows,
    read_rows,
)
from structgen.engine import LLM, CompletionOutput
from structgen.engine.prompts import Prompt
from structgen.sampling_params import SamplingParams

_MAX_NOTES = 10


def run_batch(arguments: argparse.Namespace, defaults: Defaults, start: Callable[[], LLM]) -> int:
    """0 if every row has a usable result, counting those of earlier runs, and otherwise 1."""
    source, target = arguments.input, arguments.output if arguments.output != "-" else None
    on_disk = source != "-" and os.path.isfile(source)
    if on_disk and target and os.path.exists(target) and os.path.samefile(source, target):
        raise InputError("--input and --output are the same file")

    rows = read_rows(source) if on_disk else read_piped_rows(source)
    # Before the output is touched, to leave none behind an input that cannot be used.
    first = next(filter(None, rows))
    total = None
    if on_disk and not arguments.no_progress:
        with open_text(source) as file:
            total = sum(map(holds_a_row, file))
    with (
        Results(target, arguments.retry_failed) as results,
        tqdm(total=total, unit="row", disable=arguments.no_progress) as progress,
    ):
        batch = _Batch(defaults, results, progress, os.path.dirname(source))
        batch.run(itertools.chain([first], rows), start)

    summary = f"{batch.num_rows} rows, {batch.num_failed} failed"
    earlier = f", {batch.num_earlier} done in an earlier run" if batch.num_earlier else ""
    print(f"structgen: {summary}{earlier}", file=sys.stderr)
    return int(batch.num_failed > 0)


class _Batch:
    def __init__(self, defaults: Defaults, results: Results, progress: Any, folder: str) -> None:
        self.num_rows = self.num_failed = self.num_earlier = 0
        self._defaults = defaults
        self._results = results
        self._progress = progress
        self._folder = folder
        self._in_flight: dict[int, tuple[Row, SamplingParams]] = {}
        self._notes: set[str] = set()

    def run(self, rows: Iterable[Row | None], start: Callable[[], LLM]) -> None:
        unfinished = self._unfinished(rows)
        if (first := next(filter(None, unfinished), None)) is None:
            return
        llm = start()
        requests = self._requests(itertools.chain([first], unfinished), llm)
        for position, result in llm.as_completed(requests):
            self._finish(*self._in_flight.pop(position), result.outputs[0])

    def _unfinished(self, rows: Iterable[Row | None]) -> Iterator[Row | None]:
        for row in rows:
            if row is None:
                yield None
            elif (failed := self._results.claim(row)) is not None:
                self.num_earlier += 1
                self._count(failed)
            elif row.error:
                self._reject(row, row.error)
            else:
                yield row

    def _requests(
        self, rows: Iterable[Row | None], llm: LLM
    ) -> Iterator[tuple[Prompt, SamplingParams] | None]:
        positions = itertools.count()
        for row in rows:
            if row is None:
                yield None
                continue
            for note in misspelt_keys(row.fields):
                self._note(note, f"warning: line {row.line}: {note}")
            try:
                prompt = prompt_of(row.fields, self._defaults, llm, self._folder)
                params = params_of(row.fields, self._defaults)
            except (ValueError, TypeError) as error:
                self._reject(row, str(error))
                continue
            self._in_flight[next(positions)] = row, params
            yield prompt, params

    def _finish(self, row: Row, params: SamplingParams, output: CompletionOutput) -> None:
        fields: dict[str, Any] = {"text": output.text}
        failure = failure_of(output)
        guided = params.guided_decoding
        if guided is not None and not failure:
            fields["parsed"] = _data(output.text) if _is_json(guided) else output.text
        if output.reasoning is not None:
            fields["reasoning"] = output.reasoning
        self._write(row, failure, **fields, finish_reason=output.finish_reason)

    def _reject(self, row: Row, problem: str) -> None:
        self._write(row, problem, text="", finish_reason="error")

    def _write(self, row: Row, failure: str | None, **fields: Any) -> None:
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


def _is_json(guided: Any) -> bool:
    return guided.json is not None or bool(guided.json_object)


def _data(text: str) -> Any:
    """A number beyond a float stays text, as Infinity is not JSON."""

    def number(literal: str) -> float | str:
        return literal if abs(value := float(literal)) == float("inf") else value

    return json.loads(text, parse_float=number)
