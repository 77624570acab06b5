"""`structgen generate`: one prompt to standard output, or a file of them to a file."""

import argparse
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from structgen.commands import constraints, jobs
from structgen.commands.batch import Outcome
from structgen.commands.files import InputError, read_text
from structgen.commands.requests import Engine, params_of
from structgen.commands.server import Unanswered
from structgen.commands.verdicts import find_violation, has_extra_keys
from structgen.constraint import QUOTE
from structgen.engine import LLM, CompletionOutput
from structgen.errors import ConstraintError
from structgen.grammar import check_constraint
from structgen.params import GuidedDecodingParams
from structgen.sampling_params import SamplingParams

_SAMPLING = ["max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop"]
_SAMPLING += ["repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"]
_SAMPLING += ["bad_words", "reasoning_end", "thinking_token_budget", "confidence"]

_Request = tuple[dict[str, Any], SamplingParams]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    constraints.add_arguments(parser)
    parser.add_argument("--describe", action="store_true", help="show the model its constraint")
    add = parser.add_argument
    add("--confidence", action="store_true", help="give each value's probability")
    add("--retries", type=int, default=0, metavar="N", help="ask again if a validator refuses")
    add("--base-url", metavar="URL", help="run on an OpenAI-compatible server, with OPENAI_API_KEY")
    add = parser.add_argument_group("quotes").add_mutually_exclusive_group().add_argument
    add("--source-file", metavar="FILE", help="the text that x-quote strings must come from")
    add("--source-column", metavar="NAME", help="the column that holds it for each row")
    jobs.add_arguments(parser)

    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=int, default=1024, metavar="N", help="default: %(default)s")
    add("--min-tokens", type=int, metavar="N")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, metavar="P")
    add("--top-k", type=int, metavar="K")
    add("--min-p", type=float, metavar="P")
    add("--repetition-penalty", type=float, metavar="X")
    add("--presence-penalty", type=float, metavar="X")
    add("--frequency-penalty", type=float, metavar="X")
    add("--logit-bias", type=jobs.json_object, metavar="JSON", help='by token id, as {"42": -5}')
    add("--bad-words", action="append", metavar="TEXT", help="a word to avoid; repeat it for each")
    add("--seed", type=int, metavar="N")
    add("--stop", action="append", metavar="TEXT", help="a stop string; repeat it for each")
    add("--reasoning-end", metavar="TEXT", help="think freely up to this marker, as </think>")
    add("--thinking-token-budget", type=int, metavar="N")


def run(arguments: argparse.Namespace) -> int:
    task = _Generating(arguments)
    return jobs.run(arguments, task, task.answer, arguments.source_column)


class _Generating:
    """The flags are the defaults, and a row may say otherwise."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        guided = constraints.params_of(arguments)
        self._options = constraints.options_of(arguments)
        if arguments.source_file is not None:
            self._options["source"] = source = read_text(arguments.source_file)
            guided = guided and dataclasses.replace(guided, source=source)
        self._describe = arguments.describe
        self._on_server = arguments.base_url is not None
        if guided is not None:
            _check(guided, arguments)
        elif arguments.input is None and (self._options or self._describe):
            option = min(self._options, default="describe")
            raise InputError(f"the option {option} needs a constraint, such as --schema")
        try:
            self._params = SamplingParams(
                guided_decoding=guided, **jobs.given(arguments, [*_SAMPLING, "retries"])
            )
        except ValueError as error:
            raise InputError(str(error)) from None
        self.settings = self._settings()
        self._positions = itertools.count()
        self._in_flight: dict[int, SamplingParams] = {}

    def _settings(self) -> dict[str, Any]:
        params, plain = self._params, SamplingParams(temperature=0)
        settings = {name: value for name, value in self._options.items() if name != "backend"}
        if guided := params.guided_decoding:
            constraint = guided.constraint()
            kind = "schema" if constraint.kind == "json" else constraint.kind
            settings[kind] = sorted(guided.choice) if guided.choice else constraint.text
        for name in _SAMPLING:
            if getattr(params, name) != getattr(plain, name) or name == "max_tokens":
                settings[name] = getattr(params, name)
        return settings | {"describe": self._describe or None}

    def objection(self, record: Mapping[str, Any], fields: Mapping[str, Any]) -> str | None:
        if not isinstance(record.get("text"), str):
            return "is from structgen classify"
        try:
            guided = params_of(fields, self._params, self._options).guided_decoding
        except (ValueError, TypeError) as error:
            return f"is of a row that this job cannot run ({error})"
        if (guided is None) == ("parsed" in record):
            return "had a constraint" if guided is None else "had no constraint"
        if guided is None:
            return None
        # Quotes are not compared: those of format 1 may begin and end inside a word.
        constraint = dataclasses.replace(guided.constraint(), source=None, strict=False)
        violation = find_violation(constraint, record["text"])
        return violation and f"does not satisfy the constraint ({violation})"

    def request(self, prompt: dict[str, Any], fields: Mapping[str, Any]) -> _Request:
        params = params_of(fields, self._params, self._options)
        self._in_flight[next(self._positions)] = params
        return {**prompt, "describe": self._describe}, params

    def run(
        self, llm: Engine, requests: Iterable[_Request | None]
    ) -> Iterator[tuple[int, Outcome]]:
        for position, result in llm.as_completed(requests):
            yield (
                position,
                _outcome(result.outputs[0], self._in_flight.pop(position), self._on_server),
            )

    def answer(self, llm: Engine, prompt: dict[str, Any]) -> int:
        prompt, params = self.request(prompt, {})
        if isinstance(llm, LLM) and not (params.retries or params.confidence):
            stream = llm.stream(prompt, params)
            for delta in stream:
                print(delta.reasoning, end="", file=sys.stderr, flush=True)
                print(delta.text, end="", flush=True)
            print(flush=True)
            assert stream.result is not None
            output = stream.result.outputs[0]
        else:
            ((_, result),) = llm.as_completed([(prompt, params)])
            output = result.outputs[0]
            if params.confidence:
                print(
                    json.dumps(_outcome(output, params, self._on_server).fields, ensure_ascii=False)
                )
            else:
                print(output.reasoning or "", end="", file=sys.stderr, flush=True)
                print(output.text)

        if failure := _failure_of(output):
            print(f"structgen: error: {failure}", file=sys.stderr)
            return 1
        if output.finish_reason == "length":
            how = "shortened to fit" if output.complete else "cut off at"
            where = f", at {', '.join(output.steered)}" if any(output.steered) else ""
            message = f"the output was {how} the token limit{where}"
            print(f"structgen: warning: {message}", file=sys.stderr)
        return 0


def _check(guided: GuidedDecodingParams, arguments: argparse.Namespace) -> None:
    """Refuse the constraint before the model loads, unless it lacks only the rows' sources."""
    has_template = arguments.template is not None or arguments.template_file is not None
    rows_have_sources = arguments.source_column or (arguments.input and not has_template)
    try:
        check_constraint(guided.constraint())
    except ConstraintError as error:
        if not (rows_have_sources and error.pointer.endswith(f"/{QUOTE}")):
            raise


def _outcome(output: CompletionOutput, params: SamplingParams, on_server: bool) -> Outcome:
    guided = params.guided_decoding
    fields: dict[str, Any] = {"text": output.text}
    failure = _failure_of(output)
    if guided is not None and not failure:
        is_json = guided.json is not None or guided.json_object
        fields["parsed"] = _data(output.text) if is_json else output.text
        by_class = on_server and is_json and output.parsed != fields["parsed"]
        if by_class and has_extra_keys(guided.constraint(), output.text):
            with suppress(ValueError):  # A validator may give what has no form in JSON.
                fields["parsed"] = TypeAdapter(Any).dump_python(
                    output.parsed, mode="json", by_alias=True, exclude_unset=True
                )
    if params.confidence or (output._constraint and output._constraint.source is not None):
        known = {pointer: each.as_json() for pointer, each in output.fields.items()}
        fields["fields"] = {pointer: each for pointer, each in known.items() if each}
    if params.retries:
        fields["tries"] = output.tries
    if isinstance(output, Unanswered):
        fields["transient"] = True
    if output.steered:
        fields["steered"] = list(output.steered)
    if output.reasoning is not None:
        fields["reasoning"] = output.reasoning
    return Outcome({**fields, "finish_reason": output.finish_reason}, failure)


def _failure_of(output: CompletionOutput) -> str | None:
    """Why the output is of no use: an error, a document cut off, or a validator's objection."""
    if output.finish_reason in ("error", "abort"):
        return output.error or "the request was aborted"
    try:
        _ = output.parsed
    except Exception as error:
        return str(error)
    return None


def _data(text: str) -> Any:
    """A number beyond a float stays text, as Infinity is not JSON."""

    def number(literal: str) -> float | str:
        return literal if abs(value := float(literal)) == float("inf") else value

    return json.loads(text, parse_float=number)
