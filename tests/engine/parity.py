"""Runs the same inputs through the engine and through plain transformers, and compares them.

It knows no modality: a case is a prompt for the engine, and `prepare` turns that prompt into
the model's inputs for transformers.
"""

from dataclasses import dataclass
from typing import Any

import pytest
import torch
import transformers

from structgen.params import GuidedDecodingParams
from structgen.processor import LogitsProcessor
from structgen.sampling_params import SamplingParams


@dataclass
class Case:
    prompt: Any
    max_tokens: int = 12
    guided: GuidedDecodingParams | None = None


@dataclass
class Run:
    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str
    logprobs: list[dict[int, float]]


def multimodal_reference(folder, **options):
    """The model and `prepare` for prompts with `multi_modal_data`, which holds plain arrays."""
    model = transformers.AutoModelForMultimodalLM.from_pretrained(folder, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    arguments = {"image": "images", "audio": "audio", "video": "videos"}

    def prepare(prompt):
        media = {arguments[key]: each for key, each in prompt.get("multi_modal_data", {}).items()}
        return processor(
            text=prompt["prompt"], return_tensors="pt", **media, **(options if media else {})
        )

    return model, prepare


def same_tokens_and_logprobs(ours, theirs, tolerance=2e-3):
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert ours.token_ids == theirs.token_ids
    assert ours.text == theirs.text
    for own, other in zip(ours.logprobs, theirs.logprobs, strict=True):
        # Two near-equal tokens may swap at the edge of the top k, so compare the values too.
        assert sorted(own.values()) == pytest.approx(sorted(other.values()), abs=tolerance)
        assert len(own.keys() - other.keys()) <= 1
        for token_id in own.keys() & other.keys():
            assert own[token_id] == pytest.approx(other[token_id], abs=tolerance)


def close_until_they_part(ours, theirs):
    """For half precision: where the two part, each one's token is in the other's top k."""
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    for step, (own, other) in enumerate(zip(ours.token_ids, theirs.token_ids, strict=False)):
        if own != other:
            assert own in theirs.logprobs[step] and other in ours.logprobs[step]
            return


def check_parity(
    llm,
    model,
    cases,
    prepare=None,
    postprocess=lambda run: run,
    compare=same_tokens_and_logprobs,
    top_k=5,
):
    """The engine takes all cases as one batch, and transformers takes each alone."""
    tokenizer = llm.get_tokenizer()
    prepare = prepare or (lambda prompt: tokenizer(prompt, return_tensors="pt"))
    params = [
        SamplingParams(
            temperature=0, max_tokens=case.max_tokens, logprobs=top_k, guided_decoding=case.guided
        )
        for case in cases
    ]
    results = llm.generate([case.prompt for case in cases], params, use_tqdm=False)
    for case, result in zip(cases, results, strict=True):
        theirs = _transformers_run(model, tokenizer, prepare(case.prompt), case, top_k)
        compare(postprocess(_engine_run(result)), postprocess(theirs))
    return results


def _engine_run(result):
    (output,) = result.outputs
    assert output.error is None
    logprobs = [{token: each.logprob for token, each in step.items()} for step in output.logprobs]
    return Run(result.prompt_token_ids, output.token_ids, output.text, logprobs)


def _transformers_run(model, tokenizer, inputs, case, top_k):
    processors = []
    if case.guided is not None:
        ends = model.generation_config.eos_token_id
        processors.append(LogitsProcessor(case.guided, tokenizer, eos_token_ids=ends))
    generated = model.generate(
        **inputs.to(model.device),
        do_sample=False,
        max_new_tokens=case.max_tokens,
        logits_processor=processors,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt = inputs["input_ids"][0].tolist()
    token_ids = generated.sequences[0, len(prompt) :].tolist()
    logprobs = []
    for token_id, logits in zip(token_ids, generated.logits, strict=True):
        row = torch.log_softmax(logits[0].float(), -1)
        logprobs.append({i: row[i].item() for i in [token_id, *row.topk(top_k).indices.tolist()]})
    text = tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return Run(prompt, token_ids, text, logprobs)
