"""The seams in the process that takes requests and returns replies."""

from dataclasses import replace

from structgen.vllm.seams.seam import Seam

_INPUTS = "v1.engine.input_processor:InputProcessor"
_OUTPUTS = "v1.engine.output_processor:OutputProcessor"
_DETOKENIZER = "v1.engine.detokenizer:BaseIncrementalDetokenizer"
_RESPONSES = "entrypoints.openai.responses.serving:OpenAIServingResponses"
_REQUEST_STATE = "v1.engine.output_processor:RequestState"
_PARSER = "parser.abstract_parser:DelegatingParser"
_PROCESS_OUTPUTS = Seam(
    f"{_OUTPUTS}.process_outputs",
    "self engine_core_outputs engine_core_timestamp iteration_stats weight_version",
    wrapper="front_end.outputs:wrap_process_outputs",
    reason="a grammar has no say in a finish reason, and no way to send a message",
)
_RENDER_CHAT = Seam(
    "renderers.online_renderer:OnlineRenderer.render_chat",
    wrapper="front_end.http:wrap_render_chat",
    reason="structgen_describe adds to the messages",
)

SEAMS = (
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
    replace(_PROCESS_OUTPUTS, until=(0, 35)),
    replace(
        _PROCESS_OUTPUTS,
        parameters=f"{_PROCESS_OUTPUTS.parameters} packed_logprobs first_output_idx",
        since=(0, 36),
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
    Seam("exceptions:VLLMValidationError", "message parameter value"),
    Seam("exceptions:GenerationError"),
    Seam("entrypoints.serve.exception_handling.error_response:create_error_response"),
    Seam("entrypoints.generate.base.protocol:DeltaMessage"),
    Seam(_PARSER, attributes="tool_parser", record="front_end.documents:Reply"),
    Seam("outputs:RequestError", "code message retryable"),
    Seam(
        "parser.parser_manager:ParserManager.get_parser",
        "tool_parser_name reasoning_parser_name enable_auto_tools model_name is_harmony "
        "tool_strict_level tokenizer",
    ),
    Seam("envs", attributes="VLLM_USE_RUST_FRONTEND"),
    Seam("config:ModelConfig", attributes="get_vocab_size try_get_generation_config is_diffusion"),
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
