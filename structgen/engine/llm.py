"""The engine's front end."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from numbers import Integral
from typing import Any, Self, TypeVar, Unpack

from structgen.engine.chat import ChatOptions, chat_prompts, is_conversation
from structgen.engine.client import Client, InProcessClient
from structgen.engine.config import EngineConfig
from structgen.engine.feed import Feed, Requests, gathering
from structgen.engine.labels import Labels
from structgen.engine.media.processing import MediaProcessor, checked_limits
from structgen.engine.media.sources import Modality
from structgen.engine.messages import Setup
from structgen.engine.outputs import Classification, EngineStats, RequestOutput
from structgen.engine.processes import ProcessClient
from structgen.engine.prompts import Prompt, PromptEncoder
from structgen.engine.session import Session
from structgen.engine.stream import AsyncStream, Stream
from structgen.fields.pieces import Pieces
from structgen.sampling_params import SamplingParams
from structgen.vocabulary import Vocabulary, encoder_of

T = TypeVar("T")
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A transformers model behind a scheduler. docs/engine.md explains the arguments.

    Any number of threads and tasks may call it, and their requests share batches. The engine ends
    at `close`, with the last reference to it, or with this process.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: Any = None,
        dtype: Any = "auto",
        device: Any = "auto",
        revision: str | None = None,
        trust_remote_code: bool = False,
        hf_overrides: Mapping[str, Any] | None = None,
        load_format: str = "auto",
        seed: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 128,
        max_num_batched_tokens: int = 2048,
        gpu_memory_utilization: float = 0.9,
        kv_cache_memory_bytes: int | None = None,
        enforce_eager: bool = False,
        enable_prefix_caching: bool = True,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        in_process: bool = False,
    ) -> None:
        config = EngineConfig(
            model=os.path.expanduser(model),
            dtype=str(dtype).removeprefix("torch."),
            device=str(device),
            revision=revision,
            trust_remote_code=trust_remote_code,
            hf_overrides=dict(hf_overrides or {}),
            load_format=load_format,
            seed=seed,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            enforce_eager=enforce_eager,
            enable_prefix_caching=enable_prefix_caching,
        )
        limits = checked_limits(limit_mm_per_prompt or {})
        self._max_in_flight = 2 * max_num_seqs
        self._client: Client = (InProcessClient if in_process else ProcessClient)(config)
        self._finalizer = weakref.finalize(self, self._client.close)
        try:
            self._start(config, tokenizer, dict(mm_processor_kwargs or {}), limits)
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One result a prompt, in the prompts' order.

        A refused constraint or an unusable prompt ends that request as "error", and the others
        run. If no request at all could start, the first refusal is raised.
        """
        requests = _paired(prompts, sampling_params)
        feed = self._feed(requests)
        with gathering(len(requests), use_tqdm) as gathered, closing(feed.updates()) as updates:
            for update in updates:
                gathered.add(update)
        return gathered.results()

    async def agenerate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """`generate` that leaves the event loop free. Cancelling it aborts its requests."""
        requests = _paired(prompts, sampling_params)
        feed = self._feed(requests)
        with gathering(len(requests), use_tqdm) as gathered:
            async with aclosing(feed.aupdates()) as updates:
                async for update in updates:
                    gathered.add(update)
        return gathered.results()

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the chat template."""
        return self.generate(chat_prompts(messages, **options), sampling_params, use_tqdm=use_tqdm)

    async def achat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        prompts = chat_prompts(messages, **options)
        return await self.agenerate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> Stream:
        """Start one prompt or conversation, and iterate over its deltas."""
        session = self._session(stream=True)
        stream = Stream(session, self)
        session.submit([(0, prompt, sampling_params or SamplingParams())])
        return stream

    def astream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> AsyncStream:
        """`stream` for `async for`."""
        params = sampling_params or SamplingParams()
        return AsyncStream(self._session(stream=True), self, prompt, params)

    def as_completed(self, requests: Requests) -> Generator[tuple[int, RequestOutput], None, None]:
        """Each request's position and result, as it finishes. Refusals are "error" outputs.

        Only a bounded number of requests is read ahead, so there may be any number of them.
        A slow source yields None while it has no request, to let results through meanwhile.
        """
        with closing(self._feed(requests).updates()) as updates:
            for update in updates:
                assert update.result is not None
                yield update.position, update.result

    def classify(
        self, prompts: Prompt | Iterable[Prompt], labels: Iterable[str], *, use_tqdm: bool = True
    ) -> list[Classification]:
        """For each prompt, how likely each label is as the model's whole answer.

        An unusable prompt is that result's `error`, or is raised if all are, as in `generate`.
        """
        known, batch = Labels(labels, self._encode), _as_batch(prompts)
        feed = self._scoring([(prompt, known.params) for prompt in batch], known)
        with gathering(len(batch), use_tqdm) as gathered, closing(feed.updates()) as updates:
            for update in updates:
                gathered.add(update)
        return list(map(known.classification, gathered.results()))

    def classify_as_completed(
        self, prompts: Iterable[Prompt | None], labels: Iterable[str]
    ) -> Generator[tuple[int, Classification], None, None]:
        """What `as_completed` is to `generate`."""
        known = Labels(labels, self._encode)
        requests = (None if prompt is None else (prompt, known.params) for prompt in prompts)
        with closing(self._scoring(requests, known).updates()) as updates:
            for update in updates:
                assert update.result is not None
                yield update.position, known.classification(update.result)

    def apply_model(self, func: Callable[[Any], T]) -> list[T]:
        """Run `func(model)` in the worker, between two steps. One result a worker."""
        return self.collective_rpc(_apply_to_model, args=(func,))

    def collective_rpc(
        self,
        method: str | Callable[..., T],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[T]:
        """Run the worker's method of that name, or `method(worker, ...)`. One result a worker."""
        return [self._client.call(method, args, kwargs or {}, timeout)]

    def stats(self) -> EngineStats:
        stats: EngineStats = self._client.ask(None)
        return stats

    @property
    def has_chat_template(self) -> bool:
        return self._encoder.has_chat_template

    @property
    def takes_media(self) -> bool:
        return self._model.takes_media

    def get_tokenizer(self) -> Any:
        return self._tokenizer

    def close(self) -> None:
        """Abort what is running, and end the engine's processes."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(
        self,
        config: EngineConfig,
        tokenizer: Any,
        options: dict[str, Any],
        limits: dict[Modality, int],
    ) -> None:
        from transformers import AutoTokenizer

        source = {
            "pretrained_model_name_or_path": config.model,
            "revision": config.revision,
            "trust_remote_code": config.trust_remote_code,
        }
        # A wrong model name is best explained by the attempt to load the model.
        self._model = model = self._client.model_info()
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(**source)
        elif isinstance(tokenizer, str | os.PathLike):
            tokenizer = AutoTokenizer.from_pretrained(
                tokenizer, trust_remote_code=config.trust_remote_code
            )
        self._tokenizer = tokenizer
        self._encoder = PromptEncoder(
            tokenizer, model, MediaProcessor(model, source, options, limits)
        )
        self._encode = encoder_of(tokenizer)
        vocabulary = Vocabulary.from_tokenizer(tokenizer, model.logits_width, model.eos_token_ids)
        self._pieces = Pieces(vocabulary)
        self._client.start(Setup(config, model, vocabulary, self._encode))

    def _session(self, **options: Any) -> Session:
        return Session(self._client, self._encoder, self._model, self._pieces, **options)

    def _feed(self, requests: Requests) -> Feed:
        return Feed(self._session(), requests, self._max_in_flight, self._encode)

    def _scoring(self, requests: Requests, labels: Labels) -> Feed:
        max_in_flight = 1 + max(1, self._max_in_flight // len(labels.spellings))
        session = self._session(continuations=labels.spellings)
        return Feed(session, requests, max_in_flight, self._encode)


def _apply_to_model(worker: Any, func: Callable[[Any], T]) -> T:
    return func(worker.model)


def _as_batch(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts)
    single = is_conversation(batch) or (batch and isinstance(batch[0], Integral))
    return [batch] if single else batch


def _paired(prompts: Any, params: Any) -> list[tuple[Prompt, SamplingParams]]:
    batch = _as_batch(prompts)
    if not isinstance(params, Sequence):
        params = [SamplingParams() if params is None else params] * len(batch)
    if len(params) != len(batch):
        raise ValueError(f"there are {len(batch)} prompts and {len(params)} SamplingParams")
    return list(zip(batch, params, strict=True))
