"""One caller's requests in flight: submits them, and puts their events back together."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from queue import Empty
from typing import NamedTuple

from structgen.constraint import Constraint
from structgen.engine.client import Client, Mailbox
from structgen.engine.config import ModelInfo
from structgen.engine.messages import Abort, Progress, Refused, Request, Submit, Warned
from structgen.engine.outputs import CompletionOutput, Delta, RequestOutput
from structgen.engine.prompts import Encoded, Prompt, PromptEncoder
from structgen.engine.weights import tokens_of
from structgen.errors import ConstraintWarning
from structgen.fields.partial import GrowingText
from structgen.fields.pieces import Pieces
from structgen.grammar.cache import check_text
from structgen.limits import Limits
from structgen.params import GuidedDecodingParams
from structgen.sampling_params import SamplingParams


class Update(NamedTuple):
    """News of the request at `position`. A refused one has a `result` of error outputs."""

    position: int
    delta: Delta | None = None
    result: RequestOutput | None = None
    refusal: Exception | None = None


@dataclass
class _Pending:
    position: int
    n: int
    guided: GuidedDecodingParams | None
    prompt: Encoded
    constraint: Constraint | None = None
    confidence: bool = False
    num_cached_tokens: int = 0
    texts: dict[int, GrowingText] = field(default_factory=dict)
    outputs: list[CompletionOutput] = field(default_factory=list)


class Session:
    """`close` aborts what is unfinished. Only it and `abort` may be called from another thread.

    With `continuations`, each request scores those in place of sampling.
    """

    def __init__(
        self,
        client: Client,
        encoder: PromptEncoder,
        model: ModelInfo,
        pieces: Pieces,
        *,
        stream: bool = False,
        continuations: Sequence[Sequence[int]] = (),
    ) -> None:
        self._client = client
        self._encoder = encoder
        self._model = model
        self._pieces = pieces
        self._stream = stream
        self._continuations = continuations
        self._mailbox = Mailbox(client)
        self._pending: dict[int, _Pending] = {}
        self._warned: set[str] = set()
        self._closed = False

    def __len__(self) -> int:
        return len(self._pending)

    def submit(self, items: Iterable[tuple[int, Prompt, SamplingParams]]) -> None:
        """Send the requests as one message. One that is not fit to send comes back refused."""
        requests, limits = [], Limits.from_environment()
        constraints: dict[int, tuple[GuidedDecodingParams, Constraint]] = {}
        for position, prompt, params in items:
            if not isinstance(params, SamplingParams):
                raise TypeError(f"expected SamplingParams, not {type(params).__name__}")
            guided = params.guided_decoding
            unread = Encoded(prompt if isinstance(prompt, str) else None, [])
            request_id = self._client.subscribe(self._mailbox)
            pending = self._pending[request_id] = _Pending(position, params.n, guided, unread)
            try:
                plain = self._plain(params)
                if guided is not None and id(guided) not in constraints:
                    constraints[id(guided)] = guided, guided.constraint()
                constraint = None if guided is None else constraints[id(guided)][1]
                if constraint is not None:
                    check_text(constraint, limits)  # before it is copied to the scheduler
                encoded = self._encoder.encode(prompt, constraint)
                self._check_room(encoded)
            except Exception as error:
                self._mailbox.put(Refused(request_id, error))
                continue
            requests.append(
                Request(
                    id=request_id,
                    prompt_token_ids=encoded.token_ids,
                    params=plain,
                    constraint=constraint,
                    media=encoded.media,
                    thinking_off=encoded.thinking_off,
                    stream=self._stream,
                    continuations=self._continuations,
                )
            )
            pending.prompt = Encoded(encoded.text, list(encoded.token_ids))
            pending.constraint, pending.confidence = constraint, plain.confidence
        if requests:
            self._client.send(Submit(requests))
        if self._closed:
            # Another thread closed it meanwhile, and its abort may have come first.
            self._client.send(Abort([request.id for request in requests]))
            self.close()

    def has_news(self) -> bool:
        return self._mailbox.has_news()

    async def wait(self) -> None:
        """Until `receive` will not block."""
        await self._mailbox.wait()

    def receive(self, timeout: float | None = None) -> Update | None:
        """Wait for one event. None if it was only a warning, or none came in time."""
        try:
            event = self._mailbox.get(timeout)
        except Empty:
            return None
        if (pending := self._pending.get(event.id)) is None:
            return None  # closed meanwhile
        if isinstance(event, Warned):
            self._warn(event.warnings)
            return None
        if isinstance(event, Refused):
            message = str(event.error) or type(event.error).__name__
            pending.outputs = [
                CompletionOutput(index, "", [], "error", error=message)
                for index in range(pending.n if isinstance(pending.n, int) else 1)
            ]
            return Update(pending.position, result=self._finish(event.id), refusal=event.error)
        assert isinstance(event, Progress)
        delta = event.delta
        if self._stream:
            if (text := pending.texts.get(delta.index)) is None:
                text = pending.texts[delta.index] = GrowingText(pending.constraint)
            text.pieces.append(delta.text)
            delta = dataclasses.replace(delta, _so_far=(text, len(text.pieces)))
        if delta.index == 0:
            pending.num_cached_tokens = event.num_cached_tokens
        if (output := delta.output) is not None:
            output._guided, output._constraint = pending.guided, pending.constraint
            if pending.confidence:
                output._tokens = tokens_of(output.token_ids, output._weights or {}, self._pieces)
            output._weights = None
            pending.outputs.append(output)
        done = len(pending.outputs) == pending.n
        return Update(pending.position, delta, self._finish(event.id) if done else None)

    def abort(self) -> None:
        if request_ids := list(self._pending.copy()):
            self._client.send(Abort(request_ids))

    def close(self) -> None:
        self._closed = True
        self.abort()
        for request_id in self._pending.copy():
            self._pending.pop(request_id, None)
            self._client.unsubscribe(request_id)
            self._mailbox.put(Warned(request_id, ()))  # wakes whoever waits for it

    def _plain(self, params: SamplingParams) -> SamplingParams:
        """A checked copy that holds none of the caller's classes."""
        values = {
            each.name: getattr(params, each.name) for each in dataclasses.fields(SamplingParams)
        }
        plain = SamplingParams(**values)
        plain.guided_decoding = None
        if plain.retries and self._stream:
            raise ValueError("a stream cannot take its text back, so retries need generate or chat")
        for name, token_ids in (
            ("stop_token_ids", plain.stop_token_ids),
            ("logit_bias", plain.logit_bias),
            ("a label's spelling", [each for row in self._continuations for each in row]),
        ):
            if (highest := max(token_ids or [0])) >= (width := self._model.logits_width):
                raise ValueError(f"{name} has {highest}, and the model has {width} logits")
        return plain

    def _check_room(self, prompt: Encoded) -> None:
        longest = max(map(len, self._continuations), default=0)
        if len(prompt.token_ids) + longest >= self._model.max_model_len:
            raise ValueError(
                f"the prompt has {len(prompt.token_ids)} tokens, which leaves no room "
                f"{'for the longest label' if longest else 'to generate'} "
                f"within max_model_len {self._model.max_model_len}"
            )

    def _finish(self, request_id: int) -> RequestOutput:
        self._client.unsubscribe(request_id)
        pending = self._pending.pop(request_id)
        return RequestOutput(
            request_id=str(request_id),
            prompt=pending.prompt.text,
            prompt_token_ids=pending.prompt.token_ids,
            outputs=sorted(pending.outputs, key=lambda output: output.index),
            num_cached_tokens=pending.num_cached_tokens,
        )

    def _warn(self, messages: Iterable[str]) -> None:
        level, frame = 1, inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith("structgen."):
            level, frame = level + 1, frame.f_back
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, ConstraintWarning, stacklevel=level)
