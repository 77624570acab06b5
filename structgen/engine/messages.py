"""What the front end, the scheduler and the worker say to each other.

All of it is plain data. Tensors and users' functions travel as pickled bytes, which the
scheduler passes on unread.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from structgen.constraint import Constraint
from structgen.engine.config import EngineConfig, ModelInfo
from structgen.engine.outputs import Delta, EngineStats
from structgen.engine.weights import Weights
from structgen.masks import MaskUpdate
from structgen.sampling_params import SamplingParams
from structgen.vocabulary import Vocabulary

# Front end to scheduler.


@dataclass(frozen=True)
class Setup:
    config: EngineConfig
    model: ModelInfo
    vocabulary: Vocabulary
    encode: Callable[[str], list[int]]


@dataclass(frozen=True)
class Media:
    """A prompt's pictures, sounds and videos, as the model's pickled arguments.

    `digest` is of the media alone. From position `end` on, the prompt is ordinary text.
    """

    inputs: bytes
    digest: bytes
    end: int


@dataclass(frozen=True)
class Request:
    """`params.guided_decoding` is None: it may hold classes that only the caller can import.

    With `continuations`, nothing is sampled: output i is the i-th of them, scored with its end.
    """

    id: int
    prompt_token_ids: list[int]
    params: SamplingParams
    constraint: Constraint | None = None
    media: Media | None = None
    thinking_off: bool = False
    stream: bool = False
    continuations: Sequence[Sequence[int]] = ()


@dataclass(frozen=True)
class Submit:
    requests: list[Request]


@dataclass(frozen=True)
class Abort:
    request_ids: list[int]


Payload = bytes | Callable[[Any], None]
"""A pickled call. Within one process, a function that is simply given the worker."""


@dataclass(frozen=True)
class Call:
    """A function for the worker to run, or with no payload, a request for `EngineStats`."""

    id: int
    payload: Payload | None


class Shutdown:
    pass


Command = Submit | Abort | Call | Shutdown

# Scheduler to front end. Each event carries the id of the request or call that it answers.


@dataclass(frozen=True)
class Progress:
    id: int
    delta: Delta
    num_cached_tokens: int = 0


@dataclass(frozen=True)
class Refused:
    """Nothing was generated for the request, and nothing follows."""

    id: int
    error: Exception


@dataclass(frozen=True)
class Warned:
    id: int
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Returned:
    id: int
    value: bytes | EngineStats


Event = Progress | Refused | Warned | Returned

# Scheduler to worker, and back.


class Row(NamedTuple):
    """Tokens of one sequence for the model to read, from position `start` on.

    A row with `media_inputs` is exactly the prompt. Only a row with `sample` needs logits.
    One with no tokens has been read before, and the worker holds its logits.
    `blocks` hold the sequence's cache. Block `source` is first copied to the one at `start`.
    """

    sequence_id: int
    start: int
    token_ids: list[int]
    sample: bool = True
    media_inputs: bytes | None = None
    blocks: Sequence[int] = ()
    source: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Penalties(NamedTuple):
    """Changes to a row's logits, in order: add `bias`, scale the `seen`, subtract `costs`."""

    bias: Mapping[int, float]
    seen: Sequence[int]
    repetition: float
    costs: Mapping[int, float]


class Sampling(NamedTuple):
    """How to pick one row's token. `uniform` is the request's own random draw, in [0, 1).

    The log-probabilities of the `scored` tokens are reported, whichever is picked.
    With `weigh`, so are the likeliest tokens under the mask.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    uniform: float = 0.0
    banned: tuple[int, ...] = ()
    logprobs: int | None = None
    min_p: float = 0.0
    penalties: Penalties | None = None
    scored: tuple[int, ...] = ()
    weigh: bool = False


Ranked = list[tuple[int, float, int]]
"""Token id, log-probability and rank: of the sampled or scored tokens, then of the likeliest."""


@dataclass(frozen=True)
class Sample:
    """One entry for each row of the last forward pass that had `sample` set.

    The `late` sequences have no mask yet: the worker holds their logits for a later step.
    """

    masks: MaskUpdate
    samplings: list[Sampling]
    late: Sequence[int] = ()


@dataclass(frozen=True)
class Sampled:
    """`errors` goes by sequence id. The token of a row that is in it means nothing.

    `weights` goes by row.
    """

    token_ids: list[int]
    logprobs: list[Ranked | None]
    errors: dict[int, str]
    weights: dict[int, Weights] = field(default_factory=dict)
