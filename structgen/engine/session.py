"""One caller's requests in flight: submits them, and puts their events back together."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from queue import Empty
from typing import NamedTuple

from structgen.constraint import Constraint
from structgen.engine.client import Client, Mailbox
from structgen.engine.messages import Abort, Progress, Refused, Request, Submit, Warned
from structgen.engine.outputs import CompletionOutput, Delta, RequestOutput
from structgen.engine.prompts import Encoded, Prompt, PromptEncoder
from structgen.errors import ConstraintWarning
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
    outputs: list[CompletionOutput] = field(default_factory=list)


class Session:
    """`close` aborts what is unfinished. Only `abort` may be called from another thread."""

    def __init__(self, client: Client, encoder: PromptEncoder, logits_width: int) -> None:
        self._client = client
        self._encoder = encoder
        self._logits_width = logits_width
        self._mailbox = Mailbox(client)
        self._pending: dict[int, _Pending] = {}
        self._warned: set[str] = set()

    def __len__(self) -> int:
        return len(self._pending)

    def submit(
        self, items: Iterable[tuple[int, Prompt, SamplingParams]], stream: bool = False
    ) -> None:
        """Send the requests as one message. One that is not fit to send comes back refused."""
        requests = []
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
                pending.prompt = encoded = self._encoder.encode(prompt)
            except Exception as error:
                self._mailbox.queue.put(Refused(request_id, error))
                continue
            requests.append(
                Request(
                    id=request_id,
                    prompt_token_ids=encoded.token_ids,
                    params=plain,
                    constraint=None if guided is None else constraints[id(guided)][1],
                    image_inputs=encoded.image_inputs,
                    thinking_off=encoded.thinking_off,
                    stream=stream,
                )
            )
            pending.prompt = Encoded(encoded.text, list(encoded.token_ids))
        if requests:
            self._client.send(Submit(requests))

    def has_news(self) -> bool:
        return not self._mailbox.queue.empty()

    def receive(self, timeout: float | None = None) -> Update | None:
        """Wait for one event. None if it was only a warning, or none came in time."""
        try:
            event = self._mailbox.get(timeout)
        except Empty:
            return None
        pending = self._pending[event.id]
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
        if (output := event.delta.output) is not None:
            output._guided = pending.guided
            pending.outputs.append(output)
        done = len(pending.outputs) == pending.n
        return Update(pending.position, event.delta, self._finish(event.id) if done else None)

    def abort(self) -> None:
        if request_ids := list(self._pending.copy()):
            self._client.send(Abort(request_ids))

    def close(self) -> None:
        self.abort()
        while self._pending:
            self._client.unsubscribe(self._pending.popitem()[0])

    def _plain(self, params: SamplingParams) -> SamplingParams:
        """A checked copy that holds none of the caller's classes."""
        values = {
            each.name: getattr(params, each.name) for each in dataclasses.fields(SamplingParams)
        }
        plain = SamplingParams(**values)
        plain.guided_decoding = None
        if (highest := max(plain.stop_token_ids or [0])) >= self._logits_width:
            raise ValueError(
                f"stop_token_ids has {highest}, and the model has {self._logits_width} logits"
            )
        return plain

    def _finish(self, request_id: int) -> RequestOutput:
        self._client.unsubscribe(request_id)
        pending = self._pending.pop(request_id)
        outputs = sorted(pending.outputs, key=lambda output: output.index)
        return RequestOutput(
            str(request_id), pending.prompt.text, pending.prompt.token_ids, outputs
        )

    def _warn(self, messages: Iterable[str]) -> None:
        level, frame = 1, inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith("structgen."):
            level, frame = level + 1, frame.f_back
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, ConstraintWarning, stacklevel=level)
