"""The engine's front end."""

import itertools
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from structgen.engine.client import Client, InProcessClient
from structgen.engine.config import EngineConfig
from structgen.engine.messages import Setup
from structgen.engine.outputs import EngineDeadError, EngineStats, RequestOutput
from structgen.engine.processes import ProcessClient
from structgen.engine.prompts import Prompt, PromptEncoder, is_conversation
from structgen.engine.session import Session, Update
from structgen.engine.stream import Stream
from structgen.sampling_params import SamplingParams
from structgen.vocabulary import Vocabulary, encoder_of

T = TypeVar("T")
Conversation = Sequence[Mapping[str, Any]]
Requests = Iterable[tuple[Prompt, SamplingParams] | None]

# How long prompts are prepared before they are sent and finished outputs are looked at.
_SUBMIT_SECONDS = 0.1
_STARVED_SECONDS = 0.02


class LLM:
    """A transformers model behind a scheduler. docs/engine.md explains the arguments.

    Any number of threads may call it, and their requests share batches. The engine ends at
    `close`, with the last reference to it, or with this process.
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
        mm_processor_kwargs: Mapping[str, Any] | None = None,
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
        )
        self._max_in_flight = 2 * max_num_seqs
        self._client: Client = (InProcessClient if in_process else ProcessClient)(config)
        self._finalizer = weakref.finalize(self, self._client.close)
        try:
            self._start(config, tokenizer, dict(mm_processor_kwargs or {}))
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
        batch = _as_batch(prompts)
        params = _one_each(sampling_params, len(batch))
        results: list[RequestOutput | None] = [None] * len(batch)
        refusals = {}
        progress = tqdm(total=len(batch), desc="Generating", unit="prompt", disable=not use_tqdm)
        try:
            with progress, closing(self._run(zip(batch, params, strict=True))) as updates:
                for update in updates:
                    results[update.position] = update.result
                    if update.refusal is not None:
                        refusals[update.position] = update.refusal
                    progress.update()
        except EngineDeadError as error:
            error.outputs = results
            raise
        if batch and len(refusals) == len(batch):
            raise refusals[0]
        return [result for result in results if result is not None]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the chat template."""
        template_options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **({"chat_template": chat_template} if chat_template else {}),
            **(chat_template_kwargs or {}),
        }
        options = {
            "tools": tools,
            "chat_template_kwargs": template_options,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        single = isinstance(messages, str | Mapping) or is_conversation(messages)
        conversations: Sequence[Any] = [messages] if single else messages
        prompts = [{"messages": conversation, **options} for conversation in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> Stream:
        """Start one prompt or conversation, and iterate over its deltas."""
        session = self._session()
        stream = Stream(session, self)
        session.submit([(0, prompt, sampling_params or SamplingParams())], stream=True)
        return stream

    def as_completed(self, requests: Requests) -> Generator[tuple[int, RequestOutput], None, None]:
        """Each request's position and result, as it finishes. Refusals are "error" outputs.

        Only a bounded number of requests is read ahead, so there may be any number of them.
        A slow source yields None while it has no request, to let results through meanwhile.
        """
        with closing(self._run(requests)) as updates:
            for update in updates:
                assert update.result is not None
                yield update.position, update.result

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

    def get_tokenizer(self) -> Any:
        return self._tokenizer

    def close(self) -> None:
        """Abort what is running, and end the engine's processes."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, config: EngineConfig, tokenizer: Any, options: dict[str, Any]) -> None:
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
        self._encoder = PromptEncoder(tokenizer, model, source, options)
        vocabulary = Vocabulary.from_tokenizer(tokenizer, model.logits_width, model.eos_token_ids)
        self._client.start(Setup(config, model, vocabulary, encoder_of(tokenizer)))

    def _session(self) -> Session:
        return Session(self._client, self._encoder, self._model.logits_width)

    def _run(self, requests: Requests) -> Generator[Update, None, None]:
        """An update for each request that has finished."""
        unread = iter(requests)
        positions = itertools.count()
        exhausted = starved = False

        def read_some(room: int) -> Iterator[tuple[int, Prompt, SamplingParams]]:
            nonlocal exhausted, starved
            deadline = time.monotonic() + _SUBMIT_SECONDS
            for request in unread:
                if request is None:
                    starved = True
                    return
                yield next(positions), *request
                room -= 1
                if not room or time.monotonic() > deadline:
                    return
            exhausted = True

        with closing(self._session()) as session:
            while len(session) or not exhausted:
                room = self._max_in_flight - len(session)
                if room and not (exhausted or starved or session.has_news()):
                    session.submit(read_some(room))
                    continue
                update = session.receive(_STARVED_SECONDS if starved else None)
                starved = False
                if update and update.result:
                    yield update


def _apply_to_model(worker: Any, func: Callable[[Any], T]) -> T:
    return func(worker.model)


def _as_batch(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts)
    single = is_conversation(batch) or (batch and isinstance(batch[0], Integral))
    return [batch] if single else batch


def _one_each(params: Any, count: int) -> list[SamplingParams]:
    if not isinstance(params, Sequence):
        return [SamplingParams() if params is None else params] * count
    if len(params) != count:
        raise ValueError(f"there are {count} prompts and {len(params)} SamplingParams")
    return list(params)
