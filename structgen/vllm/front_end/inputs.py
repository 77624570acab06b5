"""Takes a request for structgen. This shares the server's GIL, and compiles nothing."""

import copy
import re
from dataclasses import dataclass
from typing import Any

from structgen.backend import registry
from structgen.errors import ConstraintError
from structgen.fields.pieces import Pieces
from structgen.grammar.compiler import NATIVE_KINDS
from structgen.runtime.options import request_options
from structgen.vllm import attachment, patching, settings
from structgen.vllm.front_end import confidence, metrics, options, tools, unserved, warm_start
from structgen.vllm.front_end.options import ServerOptions
from structgen.vllm.front_end.refusals import RefusalError, for_a_client
from structgen.vllm.log import logger
from structgen.vocabulary import Vocabulary


@dataclass(frozen=True)
class FrontEnd:
    """vLLM's `InputProcessor` holds this as `_structgen`."""

    vocabulary: Vocabulary
    options: ServerOptions
    pieces: Pieces
    # In a tag's or a grammar's text: a special token's name, a token's id, or an escape.
    names_a_token: re.Pattern[str]


def is_constrained(params: Any) -> bool:
    """False too for a request that vLLM is going to refuse anyway."""
    structured = getattr(params, "structured_outputs", None)
    return structured is not None and not params.trace_decode_token_ids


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
        server = ServerOptions.of(config)
        if (backend := server.defaults.get("backend", "auto")) != "auto":
            registry.load(backend)
        warm_start.requests(config)  # A fault in them is told now, before the model loads.
        names = (re.escape(name) for name in vocabulary.special_tokens if name)
        names_a_token = re.compile("|".join([*names, r'tokens?"|<\[|\\[ux]']))
        self._structgen = FrontEnd(vocabulary, server, Pieces(vocabulary), names_a_token)
        options.serving = server
        metrics.start(config)
        logger.info(
            "structgen serves structured outputs (backend=%s); STRUCTGEN_VLLM=0 turns it off.",
            config.structured_outputs_config.backend,
        )
        if problem := patching.version_problem():
            logger.warning("%s. Its seams all match, but it may behave otherwise.", problem)

    return __init__


def wrap_process_inputs(original: Any) -> Any:
    def process_inputs(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        front_end: FrontEnd | None = self._structgen
        if front_end is None:
            unserved.refuse_options(params, "this engine's structured outputs are vLLM's own")
        if front_end is None or not is_constrained(params):
            confidence.warn_if_asked(params)
            return original(self, request_id, prompt, params, *args, **kwargs)
        try:
            _, constraint = front_end.options.resolve(params.structured_outputs, params.extra_args)
        except ConstraintError as error:
            # `vllm.LLM` has raised already, so this is a client's request.
            metrics.count_refusal(params.structured_outputs)
            hint = for_a_client(error.hint)
            raise RefusalError(error.reason, pointer=error.pointer, hint=hint) from None
        is_weighed = request_options(params.extra_args).get("confidence")
        # The caller's object stays as it is, and vLLM neither parses nor deep-copies the schema.
        params = copy.copy(params)
        params.structured_outputs = None
        if constraint.kind in NATIVE_KINDS and front_end.names_a_token.search(constraint.text):
            params.skip_special_tokens = params.spaces_between_special_tokens = False
            params.include_stop_str_in_output &= bool(params.stop)  # or the end token is text
        runs_on, params.ignore_eos = params.ignore_eos and tools.runs_on(constraint), False
        request = original(self, request_id, prompt, params, *args, **kwargs)
        attachment.attach(constraint, request.sampling_params)
        if runs_on:
            params = request.sampling_params
            params.extra_args = {**(params.extra_args or {}), attachment.RUNS_ON: 1}
        if is_weighed:
            confidence.ask(request.sampling_params, front_end.pieces, self.model_config)
        return request

    return process_inputs
