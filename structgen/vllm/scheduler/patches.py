"""The patches in the scheduler's process. Two run for every request at every step."""

import time
from typing import Any

from structgen.vllm import settings
from structgen.vllm.scheduler.host import Host


def wrap_manager_init(original: Any) -> Any:
    def __init__(self: Any, vllm_config: Any) -> None:
        original(self, vllm_config)
        vocabulary = settings.vocabulary_for(vllm_config, getattr(self, "tokenizer", None))
        if vocabulary is None:
            return
        if settings.wants_jump_forward(vllm_config):
            from structgen.vllm import jump_forward

            jump_forward.check(vllm_config, serving=True)
        self._structgen = host = Host(self, vocabulary)
        if settings.table_of(vllm_config).get("warm_start"):
            from structgen.vllm.front_end import warm_start

            host.admission.warm_start(warm_start.constraints(vllm_config, self.tokenizer))

    return __init__


def wrap_scheduler_init(original: Any) -> Any:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        host: Host | None = self.structured_output_manager._structgen
        if host is not None:
            host.join(self)

    return __init__


def wrap_grammar_init(original: Any) -> Any:
    def grammar_init(self: Any, request: Any) -> None:
        host: Host | None = self._structgen
        if host is not None and host.admission.takes(request):
            host.admission.prepare(request)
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

        host: Host | None = self._structgen
        if host is None or not structured_output_request_ids:
            return fill(structured_output_request_ids)
        began = time.perf_counter()
        masks = host.masks(
            requests, structured_output_request_ids, scheduled_spec_decode_tokens, fill
        )
        host.tallies.mask_seconds.append(time.perf_counter() - began)
        return masks

    return grammar_bitmask


def wrap_accept_tokens(original: Any) -> Any:
    def accept_tokens(self: Any, request: Any, new_token_ids: list[int]) -> Any:
        if request._structgen is None:
            free = request.structured_output_request is None
            return free or original(self, request, new_token_ids)
        host = self._structgen
        nodes = host.nodes
        if node := nodes.get(request.request_id):
            for token_id in new_token_ids:  # `Node.following`, without a call
                classes = node.classes
                node = node.after.get(token_id if classes is None else classes[token_id])
                if node is None:
                    break
            else:
                nodes[request.request_id] = node
                return True
        return host.unconfirmed.pop(request.request_id, False) or host.confirm(
            request, new_token_ids
        )

    return accept_tokens


def wrap_clear_backend(original: Any) -> Any:
    def clear_backend(self: Any) -> None:
        if self._structgen is not None:
            self._structgen.manager.close()
        original(self)

    return clear_backend
