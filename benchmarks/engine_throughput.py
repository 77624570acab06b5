"""The bundled engine beside `transformers.generate` with xgrammar's logits processor.

Both decode the same requests greedily, as one batch, with no whitespace. Prompts and outputs
have mixed lengths. A first pass, which is not timed, compiles the grammars and warms both up.
"""

import argparse
import json
import random
import statistics
import time

import jsonschema
import transformers
import xgrammar
from xgrammar.contrib.hf import LogitsProcessor

from benchmarks import engine_models
from benchmarks.report import print_table
from structgen import LLM, GuidedDecodingParams, SamplingParams

MAX_TOKENS = 400
COMPACT = {"any_whitespace": False, "separators": (",", ":")}
ITEM = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Za-z ]{1,16}$"},
        "quantity": {"type": "integer", "minimum": 1, "maximum": 99},
        "unit": {"enum": ["box", "crate", "pallet"]},
    },
    "required": ["name", "quantity", "unit"],
    "additionalProperties": False,
}
GOODS = ["apples", "nails", "paper", "tiles", "lamps", "rope", "paint", "glue"]


def workload(count: int) -> tuple[list[str], list[dict]]:
    """Orders of one to six items."""
    draw = random.Random(0)
    prompts, schemas = [], []
    for _ in range(count):
        goods = draw.sample(GOODS, size := draw.randint(1, 6))
        lines = " ".join(f"We need {draw.randint(1, 99)} boxes of {name}." for name in goods)
        prompts.append(f"{lines} The order as a JSON list:")
        schemas.append({"type": "array", "items": ITEM, "minItems": size, "maxItems": size})
    return prompts, schemas


def with_transformers(folder, arguments, prompts, schemas):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=engine_models.dtype(arguments)
    ).to(arguments.device)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    compiler = xgrammar.GrammarCompiler(info)

    def run(max_tokens):
        grammars = [compiler.compile_json_schema(each, **COMPACT) for each in schemas]
        inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(model.device)
        rows = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max_tokens,
            logits_processor=[LogitsProcessor(grammars)],
            pad_token_id=tokenizer.eos_token_id,
        )[:, inputs["input_ids"].shape[1] :]
        num_tokens = int((rows != tokenizer.eos_token_id).sum()) + len(rows)
        return tokenizer.batch_decode(rows, skip_special_tokens=True), num_tokens

    return run


def with_structgen(llm, prompts, schemas, jump_forward):
    def run(max_tokens):
        params = [
            SamplingParams(
                temperature=0,
                max_tokens=max_tokens,
                jump_forward=jump_forward,
                guided_decoding=GuidedDecodingParams(json=schema, disable_any_whitespace=True),
            )
            for schema in schemas
        ]
        results = llm.generate(prompts, params, use_tqdm=False)
        outputs = [result.outputs[0] for result in results]
        return [each.text for each in outputs], sum(len(each.token_ids) for each in outputs)

    return run


def is_valid(text, schema):
    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    engine_models.add_arguments(parser)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument(
        "--warm-up", type=int, default=MAX_TOKENS, help="max_tokens of the first pass"
    )
    arguments = parser.parse_args()
    prompts, schemas = workload(arguments.requests)

    with (
        engine_models.model_folder(arguments) as folder,
        LLM(folder, device=arguments.device, dtype=engine_models.dtype(arguments)) as llm,
    ):
        runs = {
            "transformers + xgrammar": with_transformers(folder, arguments, prompts, schemas),
            "structgen": with_structgen(llm, prompts, schemas, True),
            "structgen, no jump-forward": with_structgen(llm, prompts, schemas, False),
        }
        seconds = {name: [] for name in runs}
        results = {}
        for max_tokens in [arguments.warm_up, *[MAX_TOKENS] * arguments.repeats]:
            for name, run in runs.items():
                start = time.perf_counter()
                results[name] = run(max_tokens)
                seconds[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    rates = {name: results[name][1] / medians[name] for name in runs}
    peer = next(iter(runs))
    print_table(
        f"{len(prompts)} requests; {engine_models.describe(arguments)}",
        ["Engine", "Valid", "Tokens", "First pass, s", "Seconds", "Speed-up", "Tokens/s", "Ratio"],
        (
            [
                name,
                sum(map(is_valid, texts, schemas)),
                num_tokens,
                f"{seconds[name][0]:.2f}",
                f"{medians[name]:.2f}",
                f"{medians[peer] / medians[name]:.2f}x",
                f"{rates[name]:.0f}",
                f"{rates[name] / rates[peer]:.2f}x",
            ]
            for name, (texts, num_tokens) in results.items()
        ),
    )


if __name__ == "__main__":
    main()
