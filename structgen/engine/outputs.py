"""What the engine hands back."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from structgen.constraint import Constraint
from structgen.errors import IncompleteOutputError
from structgen.fields import FieldInfo, Token, fields_of
from structgen.fields.partial import GrowingText
from structgen.params import GuidedDecodingParams

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model itself, before any mask or temperature."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    """One generated sequence.

    `text` is the answer alone. `token_ids` and `logprobs` cover all that was generated: the
    reasoning, the answer and the end token. `complete` says that the text is a whole
    document of its constraint. `steered` has the JSON pointers of the values that `close_on_limit`
    may have cut or changed. `tries` is above 1 if the model was asked again.
    """

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: str | int | None = None
    error: str | None = None
    complete: bool = False
    reasoning: str | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    steered: tuple[str, ...] = ()
    tries: int = 1
    _guided: GuidedDecodingParams | None = field(default=None, repr=False, compare=False)
    _constraint: Constraint | None = field(default=None, repr=False, compare=False)
    # The scheduler sends `_weights`, by the token's index, and the caller's side makes `_tokens`.
    _weights: dict[int, bytes] | None = field(default=None, repr=False, compare=False)
    _tokens: list[Token] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def fields(self) -> dict[str, FieldInfo]:
        """By JSON pointer, each finished value's probability, rivals and place in the source.

        Other text than JSON is one value, at "". Probabilities need `confidence`.
        """
        if self.finish_reason == "error":
            return {}
        is_whole = self.complete or self._constraint is None
        return fields_of(self._constraint, self.text, is_whole, self._tokens)

    @cached_property
    def parsed(self) -> Any:
        """The Pydantic object, the plain data of a plain schema, or the text for other kinds.

        Raises `IncompleteOutputError` unless the output is complete, and whatever a custom
        validator raises. None for a request without a constraint.
        """
        if self.finish_reason == "error":
            raise IncompleteOutputError(f'the request ended in an "error": {self.error}')
        if self._guided is None:
            return None
        if self.complete:
            return self._guided.parse(self.text)
        if self.finish_reason == "abort":
            raise IncompleteOutputError('the output is incomplete: finish_reason is "abort"')
        remedy = "raise max_tokens"
        if self.reasoning and not self.text:
            remedy += ", or set thinking_token_budget"
        elif self._guided.grammar is None and self._guided.structural_tag is None:
            remedy += ", or set close_on_limit=True"
            is_json = self._guided.regex is None and self._guided.choice is None
            if is_json and _mostly_blank(self.text):
                remedy += "; much of it is whitespace, which disable_any_whitespace=True prevents"
        raise IncompleteOutputError(
            f"the output was cut off at the limit of {len(self.token_ids)} tokens "
            f'(finish_reason "length"); {remedy}'
        )


def _mostly_blank(text: str) -> bool:
    return 2 * sum(map(str.isspace, text)) > len(text)


@dataclass
class RequestOutput:
    """One prompt's `n` outputs, by index. `num_cached_tokens` of the prompt were not read again."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0


@dataclass
class Classification:
    """The likeliest label, and each label's share. After an `error` there are neither."""

    label: str | None
    probabilities: dict[str, float]
    error: str | None = None


@dataclass(frozen=True)
class Delta:
    """What output `index` has gained. Its last delta also carries the whole `output`."""

    index: int
    text: str
    reasoning: str
    token_ids: list[int]
    output: CompletionOutput | None = None
    _so_far: tuple[GrowingText, int] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def partial(self) -> Any:
        """The output's JSON up to this delta as plain data, or None before there is any.

        A value is left out until it is whole, except for free text.
        """
        if self._so_far is None:
            return None
        text, num_pieces = self._so_far
        return text.parse(num_pieces, is_whole=self.output is not None and self.output.complete)


@dataclass(frozen=True)
class EngineStats:
    """Sequences in each stage now, and totals since the engine started."""

    num_compiling: int
    num_waiting: int
    num_running: int
    forward_passes: int
    generated_tokens: int
    jumped_tokens: int
    preemptions: int


class EngineDeadError(RuntimeError):
    """The engine was closed, or one of its processes died.

    From `generate` and `chat`, `outputs` holds one entry a prompt: its result if it had
    finished by then, and otherwise None.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.outputs: list[RequestOutput | None] = []
