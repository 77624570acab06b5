"""An OpenAI-compatible server, in the place of the bundled engine."""

import asyncio
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Self

from structgen.commands import openai_api
from structgen.commands.files import InputError
from structgen.engine import CompletionOutput, EngineDeadError, RequestOutput
from structgen.engine.retries import objection_to, reasked
from structgen.sampling_params import SamplingParams

_KEY_VARIABLE = "OPENAI_API_KEY"
_MAX_RETRIES = 5  # The client backs off: about 15 seconds in all, unless the server asks for more.
_MAX_FAULTS_IN_A_ROW = 20
_STARVED_SECONDS = 0.02

_Request = tuple[Mapping[str, Any], SamplingParams]


class Unanswered(CompletionOutput):
    """The server was busy or at fault, so the row is to be tried again by the next run."""


class _NoLogprobsError(InputError):
    """Every row would fail, so the job stops."""


class Server:
    """Has those methods of `LLM` that a job needs. Its requests run while a result is awaited."""

    has_chat_template = takes_media = True

    def __init__(
        self, base_url: str, model: str, max_in_flight: int, extras: Mapping[str, Any]
    ) -> None:
        """`extras` go in the body of every request."""
        try:
            import openai
        except ImportError:
            raise InputError('--base-url needs structgen\'s "openai" extra') from None
        self._openai = openai
        self._key = os.environ.get(_KEY_VARIABLE)
        self._client = openai.AsyncOpenAI(
            base_url=base_url, api_key=self._key or "none", max_retries=_MAX_RETRIES
        )
        self._base_url = base_url
        self._extras = {"model": model, **extras}
        self._max_in_flight = max_in_flight
        self._runner = asyncio.Runner()
        self._is_vllm = self._runs_structgen = self._gives_logprobs = False
        self._num_replies = self._num_faults = 0
        self._fault: BaseException | None = None  # what ends the job

    def __enter__(self) -> Self:
        try:
            if (cause := self._runner.run(self._probe())) is not None:
                raise InputError(f"cannot reach {self._base_url}: {cause}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with self._runner:
            self._runner.run(self._client.close())

    def as_completed(
        self, requests: Iterable[_Request | None]
    ) -> Iterator[tuple[int, RequestOutput]]:
        """As `LLM.as_completed`. If the server goes away, all that it had answered comes first."""
        unread, positions, loop = iter(requests), count(), self._runner.get_loop()
        running: dict[asyncio.Task[CompletionOutput], int] = {}
        exhausted = False
        try:
            while running or not (exhausted or self._fault):
                timeout = None
                while len(running) < self._max_in_flight and not (
                    exhausted or self._fault or timeout
                ):
                    if (request := next(unread, ...)) is ...:
                        exhausted = True
                    elif request is None:
                        timeout = _STARVED_SECONDS
                    else:
                        running[loop.create_task(self._answer(*request))] = next(positions)
                if not running:
                    continue
                waiting = asyncio.wait(
                    running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED
                )
                for task in self._runner.run(waiting)[0]:
                    position = running.pop(task)
                    if error := task.exception():
                        self._fault = self._fault or error
                    else:
                        yield position, RequestOutput(str(position), None, [], [task.result()])
        finally:
            for task in running:
                task.cancel()
        if self._fault:
            raise self._fault

    async def _probe(self) -> str | None:
        """Why the server cannot be reached, if it cannot."""
        try:
            models = await self._client.with_options(max_retries=1, timeout=30).models.list()
            self._is_vllm = any(each.owned_by == "vllm" for each in models.data)
        except self._openai.APIConnectionError as error:
            return _cause_of(error)
        except (self._openai.APIError, ValueError, AttributeError, TypeError):
            pass  # Not every server lists its models. A request will show what is wrong.
        return None

    async def _answer(self, prompt: Mapping[str, Any], params: SamplingParams) -> CompletionOutput:
        output = await self._ask(prompt, params)
        while output.tries <= params.retries and (objection := _objection_to(output)):
            prompt = reasked(prompt, output.text, objection)
            again = await self._ask(prompt, params)
            if not (again.complete or _objection_to(again) or isinstance(again, Unanswered)):
                return dataclasses.replace(output, tries=output.tries + 1)
            again.tries, output = output.tries + 1, again
        return output

    async def _ask(self, prompt: Mapping[str, Any], params: SamplingParams) -> CompletionOutput:
        openai, num_replies = self._openai, self._num_replies
        try:
            constraint = params.guided_decoding.constraint() if params.guided_decoding else None
            body = self._extras | openai_api.body_of(prompt, params, constraint)
            if params.confidence and constraint and self._is_vllm:
                body.setdefault("vllm_xargs", {})["structgen_confidence"] = True
            if params.confidence and not (constraint and self._runs_structgen):
                openai_api.ask_for_logprobs(body)
            route = "/chat/completions" if "messages" in body else "/completions"
            # As bytes: the client's own classes take longer to build than a reply to check.
            data = await self._client.post(route, cast_to=bytes, body=body)
            output = self._read(data, params, constraint)
        except openai.APIConnectionError as error:
            cause = _cause_of(error)
            if await self._probe() is not None:
                raise self._gone(cause) from None
            output = _unanswered(f"the server does not answer this request: {cause}")
        except openai.APIStatusError as error:
            output = self._refused(error.status_code, error.body or error.message)
        except _NoLogprobsError:
            raise
        except ValueError as error:
            return CompletionOutput(0, "", [], "error", error=str(error))
        if not isinstance(output, Unanswered):
            self._num_replies, self._num_faults = self._num_replies + 1, 0
        elif self._num_replies == num_replies:  # No other row was answered meanwhile either.
            self._num_faults += 1
            if self._num_faults >= _MAX_FAULTS_IN_A_ROW:
                self._fault = self._fault or self._gone(str(output.error))
        return output

    def _read(self, data: bytes, params: SamplingParams, constraint: Any) -> CompletionOutput:
        try:
            reply = json.loads(data)
            self._runs_structgen |= "fields" in openai_api.own_report(reply)
            output = openai_api.output_of(reply, params, constraint)
        except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError, AttributeError):
            shown = f"{self._masked(data.decode(errors='replace'))!r:.200}"
            what = f"a body that is no completion: {shown}" if data.strip() else "an empty body"
            return _unanswered(f"the server reports success, but sends {what}")
        if output.error != openai_api.NO_LOGPROBS:
            self._gives_logprobs |= bool(output._tokens) or self._runs_structgen
            return output
        if self._gives_logprobs:
            return _unanswered(output.error)
        raise _NoLogprobsError(f"{output.error}; leave that flag out for {self._base_url}")

    def _refused(self, status: int, detail: Any) -> CompletionOutput:
        """Raises for a status that is about the whole job, and not about this row."""
        text = str(detail.get("message", detail) if isinstance(detail, dict) else detail)
        cause = f"status {status}: {self._masked(text):.1000}"
        if status in (401, 403, 404):
            hint = "check --base-url and --model" if status == 404 else f"set {_KEY_VARIABLE}"
            raise InputError(f"{self._base_url} answers with {cause}; {hint}")
        kind = Unanswered if status >= 500 or status in (408, 409, 429) else CompletionOutput
        return kind(0, "", [], "error", error=f"the server answers with {cause}")

    def _masked(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text

    def _gone(self, cause: str) -> EngineDeadError:
        return EngineDeadError(
            f"{self._base_url} no longer answers ({cause}); with --output, run the same command "
            "again for the rows that are left"
        )


def _unanswered(error: str) -> Unanswered:
    return Unanswered(0, "", [], "error", error=error)


def _cause_of(error: Exception) -> str:
    return str(error.__cause__ or "") or str(error)


def _objection_to(output: CompletionOutput) -> str | None:
    """A server that enforces less than structgen may be asked again for that too."""
    if output.error and output.error.startswith(openai_api.INVALID):
        return output.error
    return objection_to(output)
