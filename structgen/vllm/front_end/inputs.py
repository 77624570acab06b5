"""Takes a request for structgen. This runs on the server's event loop, and compiles nothing."""

import copy
from dataclasses import dataclass
from typing import Any

from structgen.backend import registry
from structgen.errors import ConstraintError
from structgen.params import GuidedDecodingParams
from structgen.vllm import logger, settings
from structgen.vllm.front_end import http, options
from structgen.vocabulary import Vocabulary


@dataclass(frozen=True)
class FrontEnd:
    vocabulary: Vocabulary
    server_options: dict[str, Any]

    def guided_params(self, params: Any) -> GuidedDecodingParams | None:
        """The request's constraint, unless it has none or vLLM is going to refuse it anyway."""
        structured = getattr(params, "structured_outputs", None)
        if structured is None or params.trace_decode_token_ids:
            return None
        return options.guided_params(structured, params.extra_args, self.server_options)


def front_end_of(input_processor: Any) -> FrontEnd | None:
    return getattr(input_processor, "_structgen", None)


def wrap_init(original: Any) -> Any:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        config = self.vllm_config
        vocabulary = settings.vocabulary_for(config, self.tokenizer)
        if settings.wants_jump_forward(config):
            from structgen.vllm import jump_forward

            jump_forward.check(config, serving=vocabulary is not None)
        if vocabulary is None:
            return
        self._structgen = FrontEnd(vocabulary, options.server_options(config))
        if (backend := self._structgen.server_options.get("backend", "auto")) != "auto":
            registry.load(backend)
        http.leave_tags_to_the_scheduler()
        logger.info(
            "structgen serves structured outputs (backend=%s); STRUCTGEN_VLLM=0 turns it off.",
            config.structured_outputs_config.backend,
        )

    return __init__


def wrap_process_inputs(original: Any) -> Any:
    def process_inputs(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        front_end = front_end_of(self)
        try:
            guided = front_end.guided_params(params) if front_end else None
            constraint = guided.constraint() if guided else None
        except ConstraintError as error:
            raise options.RefusalError.of(error) from None
        if constraint is None:
            return original(self, request_id, prompt, params, *args, **kwargs)
        # The caller's object stays as it is, and vLLM neither parses nor deep-copies the schema.
        params = copy.copy(params)
        params.structured_outputs = None
        params.ignore_eos = False
        request = original(self, request_id, prompt, params, *args, **kwargs)
        options.attach(constraint, request.sampling_params)
        return request

    return process_inputs
