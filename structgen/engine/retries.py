"""Asking again for an output that a Pydantic validator has refused."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from structgen.engine.outputs import CompletionOutput, RequestOutput
from structgen.engine.prompts import Prompt, as_dict
from structgen.engine.session import Update
from structgen.sampling_params import SamplingParams

_MAX_OBJECTIONS = 10


def objection_to(output: CompletionOutput) -> str | None:
    """What the validators say against a complete output, in words for the model."""
    if not output.complete:
        return None
    try:
        _ = output.parsed
    except ValidationError as error:
        return "\n".join(reasons_in(error))
    except Exception:
        pass  # A fault in a validator is not the model's to mend. `.parsed` raises it again.
    return None


def reasons_in(error: ValidationError) -> list[str]:
    return [
        f"{'.'.join(map(str, each['loc']))}: " * bool(each["loc"])
        + each["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
        for each in error.errors()[:_MAX_OBJECTIONS]
    ]


def feedback(objection: str) -> str:
    return f"That answer was refused:\n{objection}\nGive the whole answer again, corrected."


def reasked(prompt: Mapping[str, Any], answer: str, objection: str) -> dict[str, Any]:
    """The text or conversation, then the answer and the objection. Its start stays as it is."""
    if "messages" not in prompt:
        return {**prompt, "prompt": f"{prompt['prompt']}{answer}\n\n{feedback(objection)}\n\n"}
    messages, opening = list(prompt["messages"]), []
    if (prompt.get("chat_template_kwargs") or {}).get("continue_final_message"):
        opening = [messages.pop()]
    turns = [
        {"role": "assistant", "content": answer},
        {"role": "user", "content": feedback(objection)},
    ]
    return {**prompt, "messages": [*messages, *turns, *opening]}


@dataclass
class _Try:
    """A request for output `index` of `result`, or with no result, a prompt's first."""

    prompt: Prompt
    params: SamplingParams
    position: int
    result: RequestOutput | None = None
    index: int = 0


class Retries:
    """Holds back a result while some of its outputs are asked for again.

    Such a request has a negative position, so that it is told from the caller's own.
    """

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._tries: dict[int, _Try] = {}
        self._unsent: deque[int] = deque()
        self._num_open: dict[int, int] = {}
        self._last_position = 0

    def __bool__(self) -> bool:
        """Whether there is a request to `take`."""
        return bool(self._unsent)

    def watch(self, position: int, prompt: Prompt, params: SamplingParams) -> None:
        if getattr(params, "retries", 0):
            self._tries[position] = _Try(prompt, params, position)

    def take(self) -> Iterator[tuple[int, Prompt, SamplingParams]]:
        while self._unsent:
            position = self._unsent.popleft()
            yield position, self._tries[position].prompt, self._tries[position].params

    def review(self, update: Update) -> Update | None:
        """The update for the caller, or None while its request goes on."""
        done = self._tries.pop(update.position, None)
        if done is None or (update.refusal is not None and done.result is None):
            return update
        assert update.result is not None
        result = done.result or update.result
        num_open = self._num_open.pop(done.position, 1) - 1
        for output in update.result.outputs:
            if done.result is not None:
                if not output.complete:  # The answer before says more than one that is cut off.
                    result.outputs[done.index].tries += update.refusal is None
                    continue
                output.index, output.tries = done.index, result.outputs[done.index].tries + 1
                result.outputs[done.index] = output
            if output.tries <= done.params.retries and (objection := objection_to(output)):
                self._ask_again(done, result, output, objection)
                num_open += 1
        if num_open:
            self._num_open[done.position] = num_open
            return None
        return Update(done.position, result=result)

    def _ask_again(
        self, done: _Try, result: RequestOutput, output: CompletionOutput, objection: str
    ) -> None:
        prompt = as_dict(done.prompt)
        if "prompt_token_ids" in prompt:
            added = self._encode(reasked({"prompt": ""}, output.text, objection)["prompt"])
            prompt = {"prompt_token_ids": [*prompt["prompt_token_ids"], *added]}
        else:
            prompt = reasked(prompt, output.text, objection)
        self._last_position -= 1
        params = dataclasses.replace(done.params, n=1)
        self._tries[self._last_position] = _Try(prompt, params, done.position, result, output.index)
        self._unsent.append(self._last_position)
