"""The patches in the scheduler's process. Two run for every request at every step."""

from functools import partial
from typing import Any

from structgen.vllm import logger, settings
from structgen.vllm.front_end import options
from structgen.vllm.scheduler.host import Host
from structgen.vllm.seams import NAME


def wrap_init(original: Any) -> Any:
    def __init__(self: Any, vllm_config: Any) -> None:
        original(self, vllm_config)
        vocabulary = settings.vocabulary_for(vllm_config, getattr(self, "tokenizer", None))
        if vocabulary is None:
            return
        if settings.has_rust_front_end():
            logger.warning("Requests through the Rust front end bypass structgen.")
        if settings.wants_jump_forward(vllm_config):
            from structgen.vllm import jump_forward

            jump_forward.check(vllm_config, serving=True)
        self.backends[NAME] = host = Host(self, vocabulary)
        self._structgen_accept = host.manager.accept

    return __init__


def wrap_grammar_init(original: Any) -> Any:
    def grammar_init(self: Any, request: Any) -> None:
        structured = request.structured_output_request
        if structured is not None and options.is_attached(request.sampling_params):
            structured.grammar = self.backends[NAME].start(request)
        else:
            original(self, request)

    return grammar_init


def wrap_grammar_bitmask(original: Any) -> Any:
    def grammar_bitmask(
        self: Any,
        requests: dict[str, Any],
        structured_output_request_ids: list[str],
        scheduled_spec_decode_tokens: dict[str, list[int]],
    ) -> Any:
        def fill(request_ids: list[str]) -> Any:
            return original(self, requests, request_ids, scheduled_spec_decode_tokens)

        host = self.backends.get(NAME)
        if host is None or not structured_output_request_ids:
            return fill(structured_output_request_ids)
        return host.step_masks(
            requests, structured_output_request_ids, scheduled_spec_decode_tokens, fill
        )

    return grammar_bitmask


def wrap_accept_tokens(original: Any) -> Any:
    def accept_tokens(self: Any, request: Any, new_token_ids: list[int]) -> Any:
        if request.structured_output_request is None:
            return True
        matcher = getattr(request, "_structgen_plain", None)
        if matcher is not None:
            accepted = self._structgen_accept(matcher, new_token_ids)
            return accepted or request._structgen.refuse(request, new_token_ids)
        grammar = getattr(request, "_structgen", None)
        if grammar is None:
            return original(self, request, new_token_ids)
        return grammar.commit(request, new_token_ids, partial(original, self))

    return accept_tokens


def wrap_finish_requests(original: Any) -> Any:
    def finish_requests(self: Any, request_ids: Any, finished_status: Any) -> Any:
        finished = original(self, request_ids, finished_status)
        for request in finished:
            if compiled := getattr(request, "_structgen_compile", None):
                compiled.cancel()
        return finished

    return finish_requests
