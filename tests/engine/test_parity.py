import dataclasses
import json

import pytest
import transformers

from structgen.engine import LLM
from structgen.params import GuidedDecodingParams
from tests.engine.models import GPT2, SMOLLM2, save_tiny
from tests.engine.parity import Case, check_parity, close_until_they_part
from tests.engine.support import Person, greedy, guided, output, outputs

LONG = "The quick brown fox jumps over the lazy dog, and xqzzy then it rests by the river. " * 2
CASES = [
    Case(LONG, 14),
    Case("Ada is", 20),
    Case("A person, as JSON:", 24, GuidedDecodingParams(json=Person)),
    Case("Her phone number is ", 10, GuidedDecodingParams(regex=r"[0-9]{3}-[0-9]{4}")),
]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "mistral": ("PackedRunner", {"sliding_window": 6}),
    "gemma2": ("PackedRunner", {"sliding_window": 6, "attn_logit_softcapping": 2.0}),
    "gpt_oss": ("PackedRunner", {**EXPERTS, "sliding_window": 6}),
    "llama4_text": (
        "PackedRunner",
        {**EXPERTS, "attention_chunk_size": 8, "intermediate_size_mlp": 32},
    ),
    "bloom": ("PlainRunner", {"head_dim": ...}),
    "lfm2": ("PlainRunner", {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("PlainRunner", {}),
    "rwkv": ("PlainRunner", {}),
}


def reference(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, **{"dtype": "float32", **options}
    )


def test_smollm2(smollm2):
    tokenizer = smollm2.get_tokenizer()

    def prepare(prompt):
        if isinstance(prompt, str):
            return tokenizer(prompt, return_tensors="pt")
        return tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )

    chat = Case([{"role": "user", "content": "Name the capital of France."}], 12)
    check_parity(smollm2, reference(SMOLLM2), [*CASES, chat], prepare)


def test_gpt2():
    with LLM(GPT2, device="cpu", in_process=True) as llm:
        check_parity(llm, reference(GPT2), CASES)
        with pytest.raises(ValueError, match="no chat template"):
            llm.chat([{"role": "user", "content": "Hi"}], use_tqdm=False)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_tiny_architectures_with_prompts_read_in_chunks(model_type, tmp_path):
    runner, changes = ARCHITECTURES[model_type]
    folder = save_tiny(tmp_path, model_type, **changes)
    with LLM(folder, device="cpu", in_process=True, max_num_batched_tokens=16) as llm:
        assert llm.collective_rpc(lambda worker: type(worker.model_runner).__name__) == [runner]
        check_parity(llm, reference(folder, attn_implementation="eager"), CASES)


def test_a_hybrid_model_runs_in_cohorts(tmp_path):
    folder = save_tiny(tmp_path, "lfm2", **ARCHITECTURES["lfm2"][1])
    prompts = [LONG[: 3 + 7 * index] for index in range(12)]
    params = [greedy(9 + index) if index % 2 else guided(json=Person) for index in range(12)]
    with LLM(folder, device="cpu", in_process=True, max_num_seqs=8) as llm:
        alone = [output(llm, *request) for request in zip(prompts, params, strict=True)]
        sizes = []
        llm.apply_model(
            lambda model: model.register_forward_hook(
                lambda _, __, out: sizes.append(len(out.logits))
            )
        )
        assert outputs(llm, prompts, params) == alone
    assert sum(sizes) > 2 * len(sizes)


def test_bfloat16_with_a_looser_comparator(tiny_model):
    with LLM(tiny_model, device="cpu", dtype="bfloat16", in_process=True) as llm:
        model = reference(tiny_model, dtype="bfloat16")
        check_parity(llm, model, CASES[:2], compare=close_until_they_part)


def test_outputs_can_be_post_processed(llm, tiny_model):
    seen = []

    def compare(ours, theirs):
        seen.append(ours.text)
        assert ours.text == theirs.text

    check_parity(
        llm,
        reference(tiny_model),
        [Case("Ada", 200, GuidedDecodingParams(json=Person, disable_any_whitespace=True))],
        postprocess=lambda run: dataclasses.replace(run, text=json.loads(run.text)),
        compare=compare,
    )
    assert list(seen[0]) == ["name", "age", "team"]


def test_the_harness_notices_another_model(llm, tiny_model):
    model = reference(tiny_model)
    model.model.layers[0].self_attn.k_proj.weight.data *= 1.05
    with pytest.raises(AssertionError):
        check_parity(llm, model, CASES[:1])
