"""A `vllm.LLM` in another process, and a tiny random model for it."""

import json
import os
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.vllm.processes import Remote, environment

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "count": {"type": "integer", "minimum": 1, "maximum": 99},
        "state": {"enum": ["open", "paid"]},
    },
    "required": ["name", "count", "state"],
    "additionalProperties": False,
}
# None of vLLM's own backends can enforce this, so a valid output shows who served it.
PERMUTATION = {
    "type": "array",
    "items": {"enum": ["a", "b", "c", "d"]},
    "uniqueItems": True,
    "minItems": 4,
}

slow = pytest.mark.skipif(
    not os.environ.get("STRUCTGEN_SLOW_TESTS"), reason="set STRUCTGEN_SLOW_TESTS=1"
)

_llm = None


def write_tiny_model(folder):
    """Two layers and some 400 tokens, with logits wider than the tokenizer and not 32-aligned."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    records = [{"name": "café", "count": n, "state": s} for n in (1, 20) for s in ("open", "paid")]
    corpus = [json.dumps(records, indent=indent, ensure_ascii=False) for indent in (None, 2)]
    corpus.append("the quick brown fox jumps over the lazy dog; customer reference number: end")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet
    )
    inner.train_from_iterator(corpus, trainer)
    inner.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "\n<function="])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}{{ opening }}"
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(tokenizer) // 32 * 32 + 45,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=1,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)


def write_lora(folder):
    """An adapter for the tiny model that is strong enough to change what it writes."""
    import torch
    from safetensors.torch import save_file

    folder.mkdir()
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    generator = torch.Generator().manual_seed(0)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight": torch.randn(
            shape, generator=generator
        )
        for layer in range(2)
        for side, shape in (("A", (8, 64)), ("B", (64, 8)))
    }
    save_file(weights, folder / "adapter_model.safetensors")


@dataclass
class Output:
    text: str
    token_ids: list[int]
    finish_reason: str
    stop_reason: int | str | None


def request(prompt="Record:", *, options=None, **settings):
    """Keywords of `StructuredOutputsParams` and `SamplingParams`, mixed. Greedy unless seeded."""
    names = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
    names += ("disable_any_whitespace", "whitespace_pattern")
    constraint = {name: settings.pop(name) for name in names if name in settings}
    defaults = {"max_tokens": 200, "temperature": 1.0 if "seed" in settings else 0}
    if options:
        settings["extra_args"] = {f"structgen_{name}": value for name, value in options.items()}
    return prompt, constraint, defaults | settings


def sampling_params(constraint, settings):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    structured = StructuredOutputsParams(**constraint) if constraint else None
    return SamplingParams(structured_outputs=structured, **settings)


def input_processor(model, **settings):
    from vllm import EngineArgs
    from vllm.v1.engine.input_processor import InputProcessor

    arguments = EngineArgs(model, dtype="float32", enforce_eager=True, **settings)
    return InputProcessor(arguments.create_engine_config())


def processed(processor, params):
    prompt = {"type": "token", "prompt_token_ids": [5]}
    return processor.process_inputs("0", prompt, params, ("generate",)).sampling_params


def generate(llm, requests):
    prompts = [prompt for prompt, *_ in requests]
    params = [sampling_params(*rest) for _, *rest in requests]
    return [
        Output(output.text, list(output.token_ids), output.finish_reason, output.stop_reason)
        for result in llm.generate(prompts, params, use_tqdm=False)
        for output in result.outputs
    ]


def metric(llm, name):
    return sum(found.value for found in llm.get_metrics() if found.name == name)


def _start(model, settings):
    global _llm
    from vllm import LLM

    defaults = {"dtype": "float32", "enforce_eager": True, "max_model_len": 512}
    defaults |= {"max_num_seqs": 16, "disable_log_stats": False}
    _llm = LLM(model, **defaults | settings)


def _with_llm(function, *args):
    return function(_llm, *args)


class Engine(Remote):
    def run(self, function, *args):
        """`function(llm, *args)`, in the engine's front-end process."""
        return self.call(_with_llm, function, *args)

    def generate(self, *requests):
        return self.run(generate, requests)

    def token_id(self, text):
        return self.run(lambda llm: llm.get_tokenizer().convert_tokens_to_ids(text))


@contextmanager
def start_engine(model, log_path, env=None, **settings):
    with Engine(log_path, env or environment()) as engine:
        engine.call(_start, model, settings)
        yield engine
