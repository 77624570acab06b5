"""Every name of vLLM's that the plugin patches or relies on, and the releases that have them.

All that depends on vLLM's version is here. docs/vllm.md says how to add a release.
"""

from dataclasses import dataclass, replace

NAME = "structgen"
# Oldest first. The plugin's tests pass on each.
RELEASES = ((0, 34), (0, 35))


@dataclass(frozen=True)
class Seam:
    """`target` is "module:qualified.name", under `vllm`.

    `parameters` are a function's, all of them and in order. `attributes` are those that a
    class or its instances must have. `wrapper` names a function of this package that takes
    the original and returns what replaces it; `setup` names one that is called with it.
    `record` names the type of what a class's instances hold as `_structgen`, or else None: the
    plugin hangs nothing else on them. The seam is there from release `since` to release `until`,
    and only if the package that it `needs` is installed.
    """

    target: str
    parameters: str | None = None
    attributes: str = ""
    wrapper: str = ""
    setup: str = ""
    record: str = ""
    reason: str = ""
    needs: str = ""
    since: tuple[int, int] = RELEASES[0]
    until: tuple[int, int] = RELEASES[-1]


_INPUTS = "v1.engine.input_processor:InputProcessor"
_OUTPUTS = "v1.engine.output_processor:OutputProcessor"
_DETOKENIZER = "v1.engine.detokenizer:BaseIncrementalDetokenizer"
_MANAGER = "v1.structured_output:StructuredOutputManager"
_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_RESPONSES = "entrypoints.openai.responses.serving:OpenAIServingResponses"
_REQUEST_STATE = "v1.engine.output_processor:RequestState"
_GPU_MASKS = "v1.worker.gpu.structured_outputs:StructuredOutputsWorker"
_CPU_MASKS = "v1.worker.cpu.structured_outputs:CPUStructuredOutputsWorker"
_PARSER = "parser.abstract_parser:DelegatingParser"
_ASYNC_OUTPUT = "v1.worker.gpu.async_utils:AsyncOutput"
_APPLY = "self logits input_batch grammar_req_ids grammar_bitmask"
_SPECULATION = "v1.worker.gpu.spec_decode"
_RENDER_CHAT = Seam(
    "renderers.online_renderer:OnlineRenderer.render_chat",
    wrapper="front_end.http:wrap_render_chat",
    reason="structgen_describe adds to the messages",
)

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
        "entrypoints.launchers.app:init_entrypoints_middleware",
        "args app supported_tasks",
        wrapper="front_end.body_size:wrap_init_middleware",
        reason="a schema of any size is parsed on the event loop",
        needs="uvicorn",  # An offline engine runs without it.
    ),
    replace(_RENDER_CHAT, parameters="self request skip_mm_cache", until=(0, 34)),
    replace(_RENDER_CHAT, parameters="self request skip_mm_cache tok_params", since=(0, 35)),
    Seam(
        "entrypoints.generate.base.serving:GenerateBaseServing._raise_if_error",
        "self finish_reason request_id",
        wrapper="front_end.http:wrap_raise_if_error",
        reason='every failure would read "Internal server error"',
    ),
    Seam(
        f"{_RESPONSES}._convert_generation_error_to_streaming_response",
        "self e",
        wrapper="front_end.http:wrap_responses_failure",
        reason="it makes an event that the stream's own types reject",
    ),
    Seam(
        f"{_RESPONSES}.responses_stream_generator",
        wrapper="front_end.http:wrap_responses_stream",
        reason="an error in that stream drops the connection",
    ),
    *(
        Seam(
            f"parser.{parser}.adjust_request",
            "self request",
            wrapper="front_end.tools:wrap_adjust_request",
            reason="a tag does not say which of its schemas is which tool's, nor if that is strict",
        )
        for parser in (
            "abstract_parser:DelegatingParser",
            "response_template:ResponseTemplateParser",
        )
    ),
    Seam(
        "tool_parsers.abstract_tool_parser:ToolParser.adjust_request",
        "self request",
        wrapper="front_end.tools:wrap_plain_json",
        reason="a parser with no tag merges the tools' schemas into one",
    ),
    Seam(
        "tool_parsers.structural_tag_registry:get_model_structural_tag",
        "model tools tool_choice reasoning token_suffix strict_level",
        wrapper="front_end.tools:wrap_model_tag",
        reason="some builders raise on a sloppy schema, and Llama's allows what its parser drops",
    ),
    *(
        Seam(
            f"parser.{module}:_xgrammar_supports",
            "structured_outputs",
            wrapper="front_end.tools:wrap_xgrammar_supports",
            reason="tools are dropped beside a format that XGrammar cannot take",
        )
        for module in ("abstract_parser", "beam")
    ),
    Seam(
        f"{_PARSER}._extract_tool_calls",
        "self content request enable_auto_tools",
        wrapper="front_end.documents:wrap_extract_calls",
        reason="a tool parser cuts a document at a string that spells a call's marker",
    ),
    Seam(
        f"{_PARSER}._extract_tool_calls_streaming",
        "self previous_text current_text delta_text previous_token_ids current_token_ids "
        "delta_token_ids request tool_call_idx tool_call_id_type function_name_returned",
        wrapper="front_end.documents:wrap_stream_calls",
        reason="it does so in a stream too",
    ),
    Seam(
        "parser.engine.parser_engine:find_tool_properties",
        "tools tool_name",
        wrapper="front_end.argument_types:wrap_find_properties",
        reason="parsers follow no $ref, and return such an argument as a string",
    ),
    Seam(
        "engine.arg_utils:EngineArgs",
        attributes="from_cli_args additional_config",
        setup="front_end.warm_start:pass_on_the_tool_parser",
        reason="the scheduler, which compiles a warm start's tools, is not told their format",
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
        wrapper="scheduler.patches:wrap_manager_init",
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
        f"{_MANAGER}.clear_backend",
        "self",
        wrapper="scheduler.patches:wrap_clear_backend",
        reason="our helper processes must end with the engine",
    ),
    Seam(
        f"{_SCHEDULER}.__init__",
        wrapper="scheduler.patches:wrap_scheduler_init",
        reason="the next five are wrapped on each scheduler, whose class may be a platform's",
    ),
    Seam(
        f"{_SCHEDULER}.schedule",
        "self throttle_prefills",
        reason="a request whose mask is late would hold up the step",
    ),
    Seam(
        f"{_SCHEDULER}.update_from_output",
        "self scheduler_output model_runner_output",
        reason="a grammar can neither take a token back nor send the front end a message",
    ),
    Seam(
        f"{_SCHEDULER}._handle_stopped_request",
        "self request",
        reason="a grammar has no say in a finish reason",
    ),
    Seam(
        f"{_SCHEDULER}._update_request_as_session",
        "self session update",
        reason="each turn of streaming input would go on with the last one's grammar",
    ),
    Seam(
        f"{_SCHEDULER}.finish_requests",
        "self request_ids finished_status",
        reason="an abort leaves its compile running",
    ),
    Seam(
        f"{_ASYNC_OUTPUT}.__init__",
        wrapper="foresight:wrap_output_init",
        reason="the scheduler takes a step's tokens too late for deputies to work beside it",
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
    Seam("exceptions:GenerationError"),
    Seam("entrypoints.serve.exception_handling.error_response:create_error_response"),
    Seam("entrypoints.generate.base.protocol:DeltaMessage"),
    Seam(_PARSER, attributes="tool_parser", record="front_end.documents:Reply"),
    Seam("outputs:RequestError", "code message retryable"),
    Seam("tool_parsers.utils:get_function_tools", "tools"),
    Seam("tool_parsers.utils:require_function_tools", "tools"),
    Seam(
        "parser.parser_manager:ParserManager.get_parser",
        "tool_parser_name reasoning_parser_name enable_auto_tools model_name is_harmony "
        "tool_strict_level tokenizer",
    ),
    Seam("config.reasoning:ReasoningConfig", attributes="reasoning_end_token_ids"),
    Seam("envs", attributes="VLLM_USE_RUST_FRONTEND"),
    Seam("platforms.interface:Platform", attributes="is_cuda_alike is_cpu is_out_of_tree"),
    Seam("config:VllmConfig", attributes="additional_config num_speculative_tokens"),
    Seam("config:get_current_vllm_config_or_none", ""),
    Seam("config:ModelConfig", attributes="get_vocab_size try_get_generation_config is_diffusion"),
    Seam(
        "config:ParallelConfig",
        attributes="enable_batch_sharded_sampling enable_fault_tolerance data_parallel_index "
        "data_parallel_size_local world_size",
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
        "disable_any_whitespace disable_additional_properties _backend "
        "all_non_structural_tag_constraints_none",
    ),
    Seam("v1.engine:EngineCoreOutput", attributes="finish_reason stop_reason error"),
    Seam("v1.engine:FinishReason", attributes="LENGTH ERROR"),
    Seam(_OUTPUTS, attributes="request_states external_req_ids"),
    Seam(_INPUTS, record="front_end.inputs:FrontEnd"),
    Seam(
        _REQUEST_STATE,
        attributes="detokenizer external_req_id queue",
        record="front_end.options:GuidedDecodingParams",
    ),
    Seam(f"{_REQUEST_STATE}._new_completion_output", "self token_ids finish_reason stop_reason"),
    Seam(_DETOKENIZER, attributes="stop output_text"),
    Seam(f"{_DETOKENIZER}.update", "self new_token_ids stop_terminated"),
    Seam(
        "v1.request:Request",
        attributes="structured_output_request max_tokens num_prompt_tokens num_output_tokens "
        "next_decode_eligible_step num_in_flight_tokens num_stale_output_tokens drop_stale_output "
        "is_prefill_chunk spec_token_ids resumable",
        record="scheduler.request_grammar:RequestGrammar",
    ),
    Seam(_SCHEDULER, attributes="requests running current_step structured_output_manager"),
    Seam(f"{_SCHEDULER}._preempt_request", "self request timestamp drop_stale_output"),
    Seam("v1.core.sched.output:SchedulerOutput", attributes="total_num_scheduled_tokens"),
    Seam(
        _ASYNC_OUTPUT,
        attributes="copy_event sampled_token_ids num_sampled_tokens_np model_runner_output",
    ),
    Seam("v1.outputs:ModelRunnerOutput", attributes="req_ids sampled_token_ids"),
    Seam(f"{_MANAGER}._get_constraint_bounds", "self request spec_tokens spec_tokens_committed"),
    Seam(f"{_MANAGER}._masked_reasoning_ends", "self request"),
    Seam("v1.structured_output.utils:strip_speculative_padding", "token_ids"),
    Seam(
        _MANAGER,
        attributes="executor tokenizer reasoner_cls enable_in_reasoning "
        "_use_async_grammar_compilation",
        record="scheduler.host:Host",
    ),
    Seam(
        "v1.structured_output.request:StructuredOutputRequest",
        attributes="params grammar reasoning_ended from_sampling_params",
    ),
    Seam(
        "v1.structured_output.backend_types:StructuredOutputGrammar",
        attributes="validate_tokens is_terminated",
    ),
    *(Seam(worker, record="worker:WorkerMasks") for worker in (_GPU_MASKS, _CPU_MASKS)),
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

# On a release newer than the last, this is all that is patched until structgen is named.
WAITING_TO_BE_NAMED = (
    Seam(
        "config.structured_outputs:StructuredOutputsConfig",
        attributes="backend __pydantic_fields__",
        setup="settings:add_backend_name_that_loads",
        reason="the backend names are a closed list",
    ),
)
