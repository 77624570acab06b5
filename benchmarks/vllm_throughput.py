"""Tokens a second of real vLLM on a GPU, with and without a schema: structgen beside stock.

The model has Llama 3.2 1B's shape and vocabulary, and random weights. A bias towards closing
tokens keeps strings and numbers short, so that outputs have a real record's mix. Each engine
has a process of its own. They start together and are measured in turn, and each is compared
with its own unconstrained rate, since that differs between processes.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import llama3

TOKENS = 128
FIELDS = {
    "item": {"type": "string"},
    "count": {"type": "integer"},
    "state": {"enum": ["open", "paid"]},
}
LINE = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": LINE, "minItems": 20}  # never complete within TOKENS
CLOSERS = {'",': 10.0, ",": 6.0, '{"': 6.0, '":': 6.0, ' "': 6.0, '"},': 6.0}
NATIVE_OPS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")


def write_model(folder: str, ranks: Path) -> dict[int, float]:
    """Returns the logit bias."""
    from transformers import LlamaConfig, PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(str(ranks), llama3.SPLIT, extra_special_tokens=llama3.SPECIAL)
    begin, end = llama3.SPECIAL[:2]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=converter.converted(), bos_token=begin, eos_token=end
    )
    tokenizer.save_pretrained(folder)
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        bos_token_id=128000,
        eos_token_id=128001,
        dtype="bfloat16",
    ).save_pretrained(folder)
    return {
        tokenizer.encode(text, add_special_tokens=False)[0]: push for text, push in CLOSERS.items()
    }


class Engine:
    """`name` is "structgen", or one of vLLM's own backends, which runs without the plugin."""

    def __init__(self, name: str, folder: str, bias: dict[int, float]) -> None:
        os.environ["STRUCTGEN_VLLM"] = "1" if name == "structgen" else "0"
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        from vllm import LLM

        self._bias = bias
        self._llm = LLM(
            folder,
            load_format="dummy",
            attention_backend="TRITON_ATTN",
            max_model_len=512,
            max_num_seqs=256,
            gpu_memory_utilization=0.2,
            kv_cache_memory_bytes=8 << 30,
            compilation_config={
                "custom_ops": ["none"],
                "mode": 0,
                "cudagraph_mode": "FULL_DECODE_ONLY",
            },
            kernel_config={"ir_op_priority": {op: ["native"] for op in NATIVE_OPS}},
            structured_outputs_config={"backend": "auto" if name == "structgen" else name},
        )

    def close(self) -> None:
        """A child of multiprocessing would otherwise wait at its exit for vLLM's processes."""
        self._llm.llm_engine.engine_core.shutdown()

    def _params(self, schemas: list[dict | None], max_tokens: int, first_seed: int = 0) -> list:
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        return [
            SamplingParams(
                max_tokens=max_tokens,
                seed=seed,
                logit_bias=self._bias,
                ignore_eos=schema is None,
                structured_outputs=schema and StructuredOutputsParams(json=json.dumps(schema)),
            )
            for seed, schema in enumerate(schemas, first_seed)
        ]

    def _generate(self, params: list) -> list:
        results = self._llm.generate(["List:"] * len(params), params, use_tqdm=False)
        return [result.outputs[0] for result in results]

    def rate(self, schemas: list[dict | None], first_seed: int = 0) -> float:
        params = self._params(schemas, TOKENS, first_seed)
        began = time.perf_counter()
        outputs = self._generate(params)
        seconds = time.perf_counter() - began
        if any(len(output.token_ids) != TOKENS for output in outputs):
            raise RuntimeError(f"an output ended early: {[o.stop_reason for o in outputs]}")
        return len(outputs) * TOKENS / seconds

    def count_valid(self, count: int) -> int:
        """Whole documents of several schemas, judged by an independent validator."""
        import jsonschema

        line = LINE | {
            "properties": FIELDS
            | {
                "item": {"type": "string", "maxLength": 30},
                "count": {"type": "integer", "minimum": 0, "maximum": 999},
            }
        }
        kinds = [
            line,
            {"type": "array", "items": line, "minItems": 2, "maxItems": 2},
            {"type": "array", "items": {"enum": [*"abcd"]}, "minItems": 3, "uniqueItems": True},
            {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
        ]
        schemas = [kinds[index % len(kinds)] for index in range(count)]
        outputs = self._generate(self._params(schemas, 500))
        return sum(
            output.finish_reason == "stop"
            and jsonschema.Draft202012Validator(schema).is_valid(json.loads(output.text))
            for schema, output in zip(schemas, outputs, strict=True)
        )


def serve(pipe, *arguments) -> None:
    engine = Engine(*arguments)
    try:
        pipe.send(None)
        for method, *args in iter(pipe.recv, None):
            pipe.send(getattr(engine, method)(*args))
    finally:
        engine.close()


def ask(pipe, *request):
    pipe.send(request)
    return pipe.recv()


def distinct_schemas(batch: int, round_: int) -> list[dict]:
    """The same record, under keys that no earlier request has had."""
    schemas = []
    for index in range(batch):
        fields = {f"{name}_{batch}_{round_}_{index}": value for name, value in FIELDS.items()}
        schemas.append(SCHEMA | {"items": LINE | {"properties": fields, "required": list(fields)}})
    return schemas


def measure(pipes: dict, batch: int, rounds: int, case: str) -> None:
    runs = {name: [] for name in pipes}
    for round_ in range(1 + rounds):
        schemas = distinct_schemas(batch, round_) if case == "new-schemas" else [SCHEMA] * batch
        seed = 0 if case == "repeated" else (1 + round_) * 1000 + batch * 100_000
        for name, pipe in pipes.items():
            runs[name].append((ask(pipe, "rate", [None] * batch), ask(pipe, "rate", schemas, seed)))
    for name, (_, *timed) in runs.items():
        free, bound = (statistics.median(rates) for rates in zip(*timed, strict=True))
        shares = [with_schema / without for without, with_schema in timed]
        print(
            f"RESULT {case:<11} batch {batch:<3} {name:<9} {free:7.0f} free, "
            f"{bound:7.0f} with a schema: {bound / free:4.0%} "
            f"(rounds {min(shares):.0%} to {max(shares):.0%})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["structgen", "xgrammar", "guidance"])
    parser.add_argument("--batches", nargs="+", type=int, default=[16, 64, 256])
    parser.add_argument("--rounds", type=int, default=5, help="timed, after one that is not")
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=["repeated", "new-seeds", "new-schemas"],
        default=["repeated"],
        help="each round has the same requests, other documents, or a new schema a request",
    )
    parser.add_argument("--ranks", type=Path, help="Llama 3's tokenizer.model (llama-models')")
    arguments = parser.parse_args()
    if importlib.util.find_spec("vllm") is None:
        raise SystemExit('this benchmark needs a GPU and vLLM: pip install ".[vllm]"')

    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        bias = write_model(folder, arguments.ranks or llama3.ranks_path())
        pipes, processes = {}, []
        for name in arguments.engines:
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(theirs, name, folder, bias)))
            processes[-1].start()
            theirs.close()
        try:
            for pipe in pipes.values():
                pipe.recv()
            if "structgen" in pipes:
                print(f"RESULT {ask(pipes['structgen'], 'count_valid', 64)} of 64 outputs valid")
            for case in arguments.cases:
                for batch in arguments.batches:
                    measure(pipes, batch, arguments.rounds, case)
            for pipe in pipes.values():
                pipe.send(None)
        finally:
            for pipe in pipes.values():
                pipe.close()
            for process in processes:
                process.join()


if __name__ == "__main__":
    main()
