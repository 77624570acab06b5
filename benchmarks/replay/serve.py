"""vLLM's command line, with a request's trace taken from its `vllm_xargs`."""

import functools


def prepare_vllm() -> None:
    """vLLM refuses a trace beside a constraint, so it goes on after validation.

    Its warm-up also leaves out the sampler's options, which are slow to compile and not used.
    """
    from vllm import SamplingParams
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
    from vllm.v1.engine.input_processor import InputProcessor

    SamplingParams.for_sampler_warmup = staticmethod(SamplingParams)
    JitWarmupRegistry.warmup = lambda self: None  # top-k and top-p
    original = InputProcessor.process_inputs

    @functools.wraps(original)
    def process_inputs(*args, **kwargs):
        request = original(*args, **kwargs)
        params = request.sampling_params
        params.extra_args = dict(params.extra_args or {})
        params.trace_decode_token_ids = params.extra_args.pop("trace", None)
        return request

    InputProcessor.process_inputs = process_inputs


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    prepare_vllm()
    main()
