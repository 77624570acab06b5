"""The seams in the process that takes requests and returns replies."""

from dataclasses import replace

from structgen.vllm.seams.seam import Seam

_INPUTS = "v1.engine.input_processor:InputProcessor"
_OUTPUTS = "v1.engine.output_processor:OutputProcessor"
_DETOKENIZER = "v1.engine.detokenizer:BaseIncrementalDetokenizer"
_RESPONSES = "entrypoints.openai.responses.serving:OpenAIServingResponses"
_REQUEST_STATE = "v1.engine.output_processor:RequestState"
_PARSER = "parser.abstract_parser:DelegatingParser"
# Each route's request, with what reads it and the package that it needs.
_REQUESTS = {
    "openai.chat_completion.protocol:ChatCompletionRequest": ("read_chat", ""),
    "openai.chat_completion.protocol:BatchChatCompletionRequest": ("read_batch", ""),
    "openai.completion.protocol:CompletionRequest": ("read_completion", ""),
    "openai.responses.protocol:ResponsesRequest": ("read_chat", ""),
    "anthropic.protocol:AnthropicMessagesRequest": ("read_anthropic", "uvicorn"),
    "cohere.protocol:CohereChatV2Request": ("read_cohere", "cohere"),
    "scale_out.token_in_token_out.protocol:GenerateRequest": ("read_token_request", "uvicorn"),
}
_ROUTES = (
    "openai.chat_completion.serving:OpenAIServingChat.create_chat_completion",
    "openai.chat_completion.batch_serving:OpenAIServingChatBatch.create_batch_chat_completion",
    "openai.completion.serving:OpenAIServingCompletion.create_completion",
    "openai.responses.serving:OpenAIServingResponses.create_responses",
    "anthropic.serving:AnthropicServingMessages.create_messages",
    "cohere.serving:CohereServingChatV2.create_chat_v2",
    "scale_out.token_in_token_out.serving:ServingTokens.serve_tokens",
)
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
    Seam(
        f"{_OUTPUTS}.add_request",
        "self request prompt parent_req request_index queue",
        wrapper="front_end.outputs:wrap_add_request",
        reason="an output does not know which client's reply it is for",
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
        setup="front_end.outputs:add_properties",
        reason="outputs have no .parsed or .steered",
    ),
    *(
        Seam(
            f"entrypoints.{model}",
            attributes="__pydantic_decorators__",
            setup=f"front_end.requests:{reader}",
            reason="a constraint or an option in a field that vLLM does not know is ignored",
            needs=needs,
        )
        for model, (reader, needs) in _REQUESTS.items()
    ),
    *(
        Seam(
            f"entrypoints.{route}",
            wrapper="front_end.replies:wrap_route",
            reason="a reply has no place for what was not enforced",
            needs="cohere" if route.startswith("cohere") else "uvicorn",
        )
        for route in _ROUTES
    ),
    Seam(
        "renderers.online_renderer:OnlineRenderer.render_responses",
        wrapper="front_end.http:wrap_render_responses",
        reason="with no tool parser, a required call is answered with free text",
    ),
    Seam(
        "entrypoints.openai.chat_completion.protocol:ChatCompletionRequest.resolve_reasoning_ended",
        "self parser prompt_token_ids",
        wrapper="front_end.http:wrap_reasoning_ended",
        reason="include_reasoning=false, which only hides the reasoning, would forbid it",
        until=(0, 35),
    ),
    Seam("renderers.online_renderer:OnlineRenderer", attributes="parser use_harmony"),
    Seam(
        "parser.mistral:MistralParser.adjust_request",
        "self request",
        wrapper="front_end.parsers:wrap_mistral",
        reason="its grammar holds a response_format to its schema only if that is strict",
        needs="mistral_common",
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
        f"{_RESPONSES}.responses_full_generator",
        wrapper="front_end.replies:wrap_final_response",
        reason="a response that is stored, or that ends a stream, is made outside the route",
    ),
    Seam(
        "parser.parser_manager:ParserManager.get_parser",
        "tool_parser_name reasoning_parser_name enable_auto_tools model_name is_harmony "
        "tool_strict_level tokenizer",
        wrapper="front_end.parsers:wrap_get_parser",
        reason="parsers cut an answer that spells a marker, and enforce only strict tools",
    ),
    Seam(f"{_PARSER}.parse", "self model_output request enable_auto_tools model_output_token_ids"),
    Seam(
        f"{_PARSER}.parse_delta",
        "self delta_text delta_token_ids request prompt_token_ids finished",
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
    Seam(_PARSER, attributes="tool_parser reasoning_parser tool_strict_level"),
    Seam("outputs:RequestError", "code message retryable"),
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
        attributes="detokenizer external_req_id request_index queue logprobs_processor",
        record="front_end.outputs:Record",
    ),
    Seam(f"{_REQUEST_STATE}._new_completion_output", "self token_ids finish_reason stop_reason"),
    Seam(
        "v1.engine.logprobs:LogprobsProcessor",
        attributes="tokenizer logprobs cumulative_logprob num_logprobs update_from_output "
        "prompt_logprobs",
    ),
    Seam("logprobs:create_sample_logprobs", "flat_logprobs"),
    Seam(_DETOKENIZER, attributes="stop output_text _last_output_text_offset num_output_tokens"),
    Seam(f"{_DETOKENIZER}.decode_next", "self next_token_id"),
    Seam(f"{_DETOKENIZER}.get_next_output_text", "self finished delta"),
    Seam(f"{_DETOKENIZER}.update", "self new_token_ids stop_terminated"),
)

# Where the seams above do not all match, each of these that does is patched.
UNSERVED = (
    *(Seam(f"entrypoints.{model}", setup="front_end.unserved:guard_model") for model in _REQUESTS),
    Seam(f"{_INPUTS}.process_inputs", wrapper="front_end.unserved:wrap_process_inputs"),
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
