"""The seams in the scheduler's process and in the workers."""

from dataclasses import replace

from structgen.vllm.seams.seam import Seam

_MANAGER = "v1.structured_output:StructuredOutputManager"
_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_GPU_MASKS = "v1.worker.gpu.structured_outputs:StructuredOutputsWorker"
_CPU_MASKS = "v1.worker.cpu.structured_outputs:CPUStructuredOutputsWorker"
_ASYNC_OUTPUT = "v1.worker.gpu.async_utils:AsyncOutput"
_APPLY = "self logits input_batch grammar_req_ids grammar_bitmask"
_SPECULATION = "v1.worker.gpu.spec_decode"
_MASKS_INIT = Seam(
    f"{_GPU_MASKS}.__init__",
    wrapper="worker:wrap_init",
    reason="our kernel would compile at the first request, and not during vLLM's warm-up",
)

SEAMS = (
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
        reason="our worker processes must end with the engine",
    ),
    Seam(
        f"{_SCHEDULER}.__init__",
        wrapper="scheduler.patches:wrap_scheduler_init",
        reason="the next six are wrapped on each scheduler, whose class may be a platform's",
    ),
    Seam(
        f"{_SCHEDULER}.add_request",
        "self request",
        reason="a request that is turned away after `grammar_init` must leave no work behind",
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
        reason="the scheduler takes a step's tokens too late for our workers to work beside it",
    ),
    Seam(
        f"{_SPECULATION}.utils:DraftTokensHandler.__init__",
        wrapper="foresight:wrap_drafts_init",
        reason="the same holds for its drafts",
    ),
    Seam(f"{_SPECULATION}.utils:DraftTokensHandler", attributes="copy_stream get_draft_tokens"),
    replace(
        _MASKS_INIT, parameters="self max_num_logits vocab_size device mask_stride", until=(0, 35)
    ),
    replace(_MASKS_INIT, parameters="self vocab_size mask_stride", since=(0, 36)),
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
    Seam(
        "config.reasoning:ReasoningConfig", attributes="reasoning_end_token_ids reasoning_end_str"
    ),
    Seam(
        "reasoning.abs_reasoning_parsers:ReasoningParser",
        attributes="reasoning_start_str reasoning_end_str reasoning_end_token_ids "
        "implicit_reasoning_end_token_ids",
    ),
    Seam(
        "reasoning.basic_parsers:BaseThinkingReasoningParser",
        attributes="is_reasoning_end_streaming end_token_id",
    ),
    Seam("sampling_params:SamplingParams", attributes="eos_token_id _eos_token_id"),
    Seam("platforms.interface:Platform", attributes="is_cuda_alike is_cpu is_out_of_tree"),
    Seam("config:VllmConfig", attributes="additional_config device_config num_speculative_tokens"),
    Seam("config:VllmConfig", attributes="num_spec_tokens_for_verification", since=(0, 36)),
    Seam("config:get_current_vllm_config_or_none", ""),
    Seam(
        "config:ParallelConfig",
        attributes="enable_batch_sharded_sampling enable_fault_tolerance data_parallel_index "
        "data_parallel_size_local world_size distributed_executor_backend",
    ),
    Seam("config:SpeculativeConfig", attributes="custom_method enable_adaptive_verification"),
    Seam(
        "v1.request:Request",
        attributes="structured_output_request max_tokens num_prompt_tokens num_output_tokens "
        "next_decode_eligible_step num_in_flight_tokens num_stale_output_tokens drop_stale_output "
        "is_prefill_chunk spec_token_ids resumable num_computed_tokens num_output_placeholders "
        "num_tokens prefill_token_ids",
        record="scheduler.request_grammar:RequestGrammar",
    ),
    Seam(
        _SCHEDULER,
        attributes="requests running current_step structured_output_manager kv_cache_manager "
        "has_mamba_layers is_encoder_decoder aux_output_connector model_uses_mrope",
    ),
    Seam(f"{_SCHEDULER}._preempt_request", "self request timestamp drop_stale_output"),
    Seam(
        "v1.core.sched.output:SchedulerOutput",
        attributes="total_num_scheduled_tokens num_scheduled_tokens scheduled_new_reqs "
        "scheduled_cached_reqs",
    ),
    Seam("v1.core.sched.output:NewRequestData", attributes="from_request num_computed_tokens"),
    Seam("v1.core.sched.output:CachedRequestData", attributes="req_ids num_computed_tokens"),
    Seam("v1.core.kv_cache_manager:KVCacheManager.get_block_ids", "self request_id"),
    Seam(
        _ASYNC_OUTPUT,
        attributes="copy_event sampled_token_ids num_sampled_tokens_np model_runner_output",
    ),
    Seam("v1.outputs:ModelRunnerOutput", attributes="req_ids sampled_token_ids logprobs"),
    Seam("v1.outputs:LogprobsLists.slice_request", "self req_idx num_positions"),
    Seam(f"{_MANAGER}._get_constraint_bounds", "self request spec_tokens spec_tokens_committed"),
    Seam(f"{_MANAGER}._get_reasoner", "self request"),
    Seam("v1.structured_output.utils:strip_speculative_padding", "token_ids"),
    Seam(
        _MANAGER,
        attributes="tokenizer reasoner_cls enable_in_reasoning _use_async_grammar_compilation",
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
        f"{_SCHEDULER}.get_grammar_bitmask",
        "self scheduler_output",
        reason="the worker must find the next drafts before the scheduler has seen the last token",
    ),
    Seam(
        "v1.worker.gpu.model_runner:GPUModelRunner.sample_tokens",
        "self grammar_output",
        wrapper="jump_forward:wrap_sample_tokens",
        reason="a speculator is told nothing of the grammar",
    ),
    Seam(_SCHEDULER, attributes="dynamic_sd_lookup"),
    Seam("v1.core.sched.output:SchedulerOutput", attributes="num_spec_tokens_to_schedule"),
    Seam(
        "v1.core.sched.output:GrammarOutput",
        attributes="structured_output_request_ids grammar_bitmask",
    ),
    Seam(
        "config:SpeculativeConfig",
        attributes="draft_sample_method num_speculative_tokens_per_batch_size",
    ),
    Seam("v1.worker.gpu.input_batch:InputBatch", attributes="idx_mapping num_reqs"),
    Seam("utils.torch_utils:async_tensor_h2d"),
    Seam(f"{_SPECULATION}.speculator:BaseSpeculator", attributes="propose capture"),
    Seam(f"{_SPECULATION}.speculator_config:SpeculatorConfig", attributes="speculator_class"),
)
