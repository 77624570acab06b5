"""The engine on a GPU, with random weights."""

import pytest
import torch
import transformers

from structgen.engine import LLM
from structgen.params import GuidedDecodingParams
from tests.engine.models import save_tiny
from tests.engine.parity import Case, check_parity, close_until_they_part
from tests.engine.support import (
    Person,
    assert_valid,
    greedy,
    guided,
    mixed_requests,
    output,
    outputs,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CASES = [
    Case("The quick brown fox jumps over the lazy dog, xqzzy. " * 12, 30),
    Case("Ada is", 150),
    Case("A person:", 40, GuidedDecodingParams(json=Person)),
]


def graphs_of(llm):
    return llm.collective_rpc(lambda worker: len(worker.model_runner.graphs.recorded))[0]


@pytest.fixture(scope="module")
def gpu_llm(tiny_model):
    torch.ones(1, device="cuda")  # A fork would now be unable to use CUDA.
    with LLM(tiny_model, dtype="float32") as engine:
        yield engine


def test_64_mixed_requests_are_valid_and_as_they_are_alone(gpu_llm):
    prompts, params = mixed_requests()
    together = outputs(gpu_llm, prompts, params)
    assert {each.error for each in together} == {None}
    assert {each.finish_reason for each in together} == {"stop", "length"}
    for prompt, each, batched in zip(prompts, params, together, strict=True):
        assert output(gpu_llm, prompt, each) == batched
        if each.guided_decoding and batched.finish_reason == "stop":
            assert_valid(batched.text, each)
    assert graphs_of(gpu_llm) > 1
    assert gpu_llm.collective_rpc(lambda worker: worker.model_runner.graphs.paged) == [True]


def test_sampling_repeats_with_a_seed(gpu_llm):
    params = guided(200, 1.0, {"n": 8, "seed": 1, "top_p": 0.9, "top_k": 80}, json=Person)
    first, second = gpu_llm.generate(["Ada"] * 2, params, use_tqdm=False)
    assert first.outputs == second.outputs
    assert len({each.parsed.name for each in first.outputs}) > 1


def test_tensors_come_back_from_the_gpu(gpu_llm, tiny_model):
    ((parameter, half),) = gpu_llm.apply_model(
        lambda model: (model.lm_head.weight, [model.lm_head.weight.bfloat16()])
    )
    weight = transformers.AutoModelForCausalLM.from_pretrained(tiny_model).lm_head.weight
    assert isinstance(parameter, torch.nn.Parameter) and parameter.is_cuda
    assert torch.equal(parameter.cpu(), weight) and torch.equal(half[0].cpu(), weight.bfloat16())


def test_hooks_are_not_passed_by(tiny_model):
    with LLM(tiny_model, in_process=True) as llm:
        calls = []
        llm.apply_model(lambda model: model.register_forward_hook(lambda *_: calls.append(1)))
        output(llm, "Ada", greedy(9, ignore_eos=True))
    assert len(calls) == 9


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"sliding_window": 6}),
        ("gpt2", {"head_dim": ...}),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
        ("bloom", {"head_dim": ...}),
    ],
)
def test_parity(model_type, changes, tmp_path):
    folder = save_tiny(tmp_path, model_type, **changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with LLM(folder, in_process=True) as llm:
        check_parity(llm, model.cuda(), CASES)


def test_parity_in_bfloat16(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype="bfloat16")
    with LLM(tiny_model, dtype="bfloat16", in_process=True) as llm:
        check_parity(llm, model.cuda(), CASES[:2], compare=close_until_they_part)
        assert graphs_of(llm) > 0
