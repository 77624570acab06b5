"""Every name of vLLM's that the plugin patches or relies on, and the means to check them.

This module imports vLLM only by name, so that it can describe one that does not match.
"""

import importlib
import inspect
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce, update_wrapper
from typing import Any

NAME = "structgen"
SUPPORTED = "0.35"


class DriftError(RuntimeError):
    """The installed vLLM is not one that the plugin fits."""


@dataclass(frozen=True)
class Seam:
    """`target` is "module:qualified.name", under `vllm`.

    `parameters` are a function's, all of them and in order. `attributes` are those that a
    class or its instances must have. `wrapper` names a function of this package that takes
    the original and returns what replaces it; `setup` names one that is called with it.
    """

    target: str
    parameters: str | None = None
    attributes: str = ""
    wrapper: str = ""
    setup: str = ""
    reason: str = ""

    def problem(self) -> str | None:
        try:
            found = _resolve(f"vllm.{self.target}")
            if self.parameters is not None:
                actual = " ".join(inspect.signature(found).parameters)
                if actual != self.parameters:
                    return f"takes ({actual}), not ({self.parameters})"
        except Exception as error:
            return f"cannot be loaded: {error!r}"
        missing = [name for name in self.attributes.split() if not _has(found, name)]
        return f"has no {', '.join(missing)}" if missing else None


_INPUTS = "v1.engine.input_processor:InputProcessor"
_OUTPUTS = "v1.engine.output_processor:OutputProcessor"
_DETOKENIZER = "v1.engine.detokenizer:BaseIncrementalDetokenizer"
_MANAGER = "v1.structured_output:StructuredOutputManager"
_GPU_MASKS = "v1.worker.gpu.structured_outputs:StructuredOutputsWorker"
_CPU_MASKS = "v1.worker.cpu.structured_outputs:CPUStructuredOutputsWorker"
_APPLY = "self logits input_batch grammar_req_ids grammar_bitmask"
_SPECULATION = "v1.worker.gpu.spec_decode"

# A backend registry upstream would retire the patches of the configuration, of the input
# processor, of `grammar_init` and of beam search.
SERVING = (
    Seam(
        "config.structured_outputs:StructuredOutputsConfig",
        attributes="backend __pydantic_fields__",
        setup="settings:add_backend_name",
        reason="the backend names are a closed list",
    ),
    Seam(
        f"{_INPUTS}.__init__",
        "self vllm_config renderer mm_registry",
        wrapper="front_end.inputs:wrap_init",
        reason="a plugin sees no configuration, and bad settings must stop start-up early",
    ),
    Seam(
        f"{_INPUTS}.process_inputs",
        "self request_id prompt params supported_tasks arrival_time lora_request "
        "tokenization_kwargs trace_headers priority data_parallel_rank resumable session_id "
        "kv_hints",
        wrapper="front_end.inputs:wrap_process_inputs",
        reason="vLLM's validator picks one of its own backends, and parses on the event loop",
    ),
    Seam(
        "v1.engine.llm_engine:LLMEngine.add_request",
        "self request_id prompt params arrival_time lora_request tokenization_kwargs "
        "trace_headers priority session_id prompt_text kv_hints",
        wrapper="front_end.offline:wrap_add_request",
        reason="offline, a refusal by the scheduler raises nothing",
    ),
    Seam(
        "entrypoints.generate.beam_search.offline:"
        "BeamSearchOfflineMixin._init_beam_search_structured_output",
        "self structured_outputs tokenizer",
        wrapper="front_end.offline:wrap_beam_search",
        reason="beam search builds its own backend, from the closed list",
    ),
    Seam(
        f"{_DETOKENIZER}.__init__",
        "self request",
        wrapper="front_end.outputs:wrap_detokenizer_init",
        reason="the detokenizer would end a request at a stop string inside a value",
    ),
    Seam(
        f"{_OUTPUTS}.process_outputs",
        "self engine_core_outputs engine_core_timestamp iteration_stats weight_version",
        wrapper="front_end.outputs:wrap_process_outputs",
        reason="a grammar has no say in a finish reason, and no way to send a message",
    ),
    Seam(
        "outputs:CompletionOutput",
        attributes="text finish_reason stop_reason",
        setup="front_end.outputs:add_parsed",
        reason="outputs have no .parsed",
    ),
    *(
        Seam(
            f"entrypoints.openai.{request}.extract_structured_outputs",
            "self",
            wrapper="front_end.http:wrap_extract",
            reason="the guided_* fields are ignored",
        )
        for request in (
            "chat_completion.protocol:ChatCompletionRequest",
            "completion.protocol:CompletionRequest",
        )
    ),
    Seam(
        "entrypoints.serve.engine.protocol:logger",
        attributes="addFilter",
        setup="front_end.http:drop_ignored_warning",
        reason="its warning that the guided_* fields are ignored is no longer true",
    ),
    Seam(
        "entrypoints.generate.base.protocol:validate_structural_tag_payload",
        "payload parameter",
        wrapper="front_end.http:wrap_validate_tag",
        reason="it runs xgrammar on the event loop, where a hang or a crash takes the server",
    ),
    Seam(
        f"{_MANAGER}.__init__",
        "self vllm_config",
        wrapper="scheduler.patches:wrap_init",
        reason="a backend is built on first use, while every arriving request waits",
    ),
    Seam(
        f"{_MANAGER}.grammar_init",
        "self request",
        wrapper="scheduler.patches:wrap_grammar_init",
        reason="a backend is told neither options nor budget, and slow compiles fill vLLM's pool",
    ),
    Seam(
        f"{_MANAGER}.grammar_bitmask",
        "self requests structured_output_request_ids scheduled_spec_decode_tokens",
        wrapper="scheduler.patches:wrap_grammar_bitmask",
        reason="it copies and sends a whole row where a mask's id will do",
    ),
    Seam(
        f"{_MANAGER}.accept_tokens",
        "self request new_token_ids",
        wrapper="scheduler.patches:wrap_accept_tokens",
        reason="a grammar cannot tell sampled tokens from drafts, nor reach its request",
    ),
    Seam(
        "v1.core.sched.scheduler:Scheduler.finish_requests",
        "self request_ids finished_status",
        wrapper="scheduler.patches:wrap_finish_requests",
        reason="an abort leaves its compile running",
    ),
    Seam(
        f"{_GPU_MASKS}.__init__",
        "self max_num_logits vocab_size device mask_stride",
        wrapper="worker:wrap_init",
        reason="our kernel would compile at the first request, and not during vLLM's warm-up",
    ),
    *(
        Seam(
            f"{worker}.apply_grammar_bitmask",
            _APPLY,
            wrapper="worker:wrap_apply",
            reason="it takes rows, and our masks arrive as ids into a table on the device",
        )
        for worker in (_GPU_MASKS, _CPU_MASKS)
    ),
    Seam(
        f"{_SPECULATION}.speculator_config:register_speculative_method",
        "name config_cls",
        setup="settings:add_speculative_method",
        reason="jump-forward is a speculative method (a public hook)",
    ),
    Seam("exceptions:VLLMValidationError", "message parameter value"),
    Seam("outputs:RequestError", "code message retryable"),
    Seam("envs", attributes="VLLM_USE_RUST_FRONTEND"),
    Seam("platforms.interface:Platform", attributes="is_cuda_alike is_cpu is_out_of_tree"),
    Seam("config:VllmConfig", attributes="additional_config num_speculative_tokens"),
    Seam("config:get_current_vllm_config_or_none", ""),
    Seam("config:ModelConfig", attributes="get_vocab_size try_get_generation_config is_diffusion"),
    Seam(
        "config:ParallelConfig",
        attributes="enable_batch_sharded_sampling enable_fault_tolerance",
    ),
    Seam("config:SpeculativeConfig", attributes="custom_method enable_adaptive_verification"),
    Seam(
        "sampling_params:SamplingParams",
        attributes="structured_outputs extra_args ignore_eos stop min_tokens all_stop_token_ids "
        "include_stop_str_in_output num_logprobs allowed_token_ids bad_words "
        "trace_decode_token_ids",
    ),
    Seam(
        "sampling_params:StructuredOutputsParams",
        attributes="json json_object regex choice grammar structural_tag whitespace_pattern "
        "disable_any_whitespace disable_additional_properties _backend",
    ),
    Seam("v1.engine:EngineCoreOutput", attributes="finish_reason stop_reason error"),
    Seam("v1.engine:FinishReason", attributes="LENGTH ERROR"),
    Seam(_OUTPUTS, attributes="request_states external_req_ids"),
    Seam("v1.engine.output_processor:RequestState", attributes="detokenizer external_req_id"),
    Seam(_DETOKENIZER, attributes="stop output_text"),
    Seam(f"{_DETOKENIZER}.update", "self new_token_ids stop_terminated"),
    Seam(
        "v1.request:Request",
        attributes="structured_output_request stop_reason max_tokens num_prompt_tokens "
        "num_output_tokens",
    ),
    Seam(
        _MANAGER,
        attributes="backends executor tokenizer reasoner_cls enable_in_reasoning "
        "_use_async_grammar_compilation",
    ),
    Seam(
        "v1.structured_output.request:StructuredOutputRequest",
        attributes="params grammar reasoning_ended masked_reasoning_end_ids",
    ),
    Seam(
        "v1.structured_output.backend_types:StructuredOutputGrammar",
        attributes="accept_tokens validate_tokens rollback fill_bitmask is_terminated",
    ),
    Seam("v1.worker.gpu.input_batch:InputBatch", attributes="req_ids cu_num_logits_np"),
    Seam("v1.worker.cpu.input_batch:InputBatch", attributes="req_ids cu_num_logits_np"),
)

# Applied only in an engine that asks for jump-forward.
JUMP_FORWARD = (
    Seam(
        f"{_MANAGER}.trim_spec_tokens",
        "self request spec_tokens",
        wrapper="jump_forward:wrap_trim",
        reason="drafts come from the worker, and only the scheduler knows what is forced",
    ),
    Seam(
        "v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs",
        "self scheduler_output batch_req_state batch_desc num_active_loras",
        wrapper="jump_forward:wrap_prepare_inputs",
        reason="the runner takes only the number of drafts from the scheduler",
    ),
    Seam("v1.worker.gpu.states:RequestState", attributes="draft_tokens req_id_to_index"),
    Seam("utils.torch_utils:async_tensor_h2d"),
    Seam(f"{_SPECULATION}.speculator:BaseSpeculator", attributes="propose capture"),
    Seam(f"{_SPECULATION}.speculator_config:SpeculatorConfig", attributes="speculator_class"),
)

# Used only by `install`.
OLD_INTERFACE = (
    Seam(
        "sampling_params:SamplingParams",
        attributes="from_optional structured_outputs __reduce__",
        reason="it has no guided_decoding, and msgspec lets no one change its constructor",
    ),
    Seam(
        "entrypoints.llm:LLM.__init__",
        wrapper="front_end.guided_decoding:wrap_llm_init",
        reason="it no longer takes guided_decoding_backend and the keywords beside it",
    ),
    Seam("engine.arg_utils:EngineArgs", attributes="additional_config"),
    Seam("sampling_params:StructuredOutputsParams", attributes="disable_additional_properties"),
)

_applied: set[Seam] = set()


def switched_off() -> bool:
    return os.environ.get("STRUCTGEN_VLLM", "").strip().lower() in ("0", "false", "no", "off")


def version_problem() -> str | None:
    version = importlib.import_module("vllm").__version__
    if version.split(".")[:2] != SUPPORTED.split("."):
        return f"vLLM is {version}, and structgen supports {SUPPORTED}.x"
    return None


def apply(seams: Iterable[Seam]) -> None:
    """Patch all that are not patched yet, or raise `DriftError` and patch none."""
    pending = [seam for seam in seams if seam not in _applied]
    if not pending:
        return
    if problem := version_problem():
        problems = [problem]
    else:
        problems = [f"{seam.target} {why}" for seam in pending if (why := seam.problem())]
    if problems:
        raise DriftError(
            "structgen does not fit this vLLM, and has patched nothing:\n  "
            + "\n  ".join(problems)
            + f"\nInstall vllm=={SUPPORTED}.*; `structgen doctor` lists every seam."
        )
    # Our own imports come first too, so that a failure in one leaves vLLM whole.
    patches = [
        (seam, _resolve(f"{__package__}.{seam.wrapper or seam.setup}"))
        for seam in pending
        if seam.wrapper or seam.setup
    ]
    for seam, function in patches:
        original = _resolve(f"vllm.{seam.target}")
        if seam.setup:
            function(original)
        else:
            module, _, path = seam.target.partition(":")
            owner, _, name = path.rpartition(".")
            wrapper = update_wrapper(function(original), original)
            setattr(_resolve(f"vllm.{module}:{owner}"), name, wrapper)
    _applied.update(pending)


def _resolve(target: str) -> Any:
    module, _, path = target.partition(":")
    return reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))


def _has(owner: Any, name: str) -> bool:
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    # What a constructor assigns shows among the names in its code.
    code = getattr(inspect.unwrap(owner.__init__), "__code__", None)
    return code is not None and name in code.co_names
