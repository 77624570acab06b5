import re
from collections import Counter

import pytest
import torch
import transformers

from tests.engine.support import (
    TAGS,
    Person,
    assert_valid,
    greedy,
    guided,
    output,
    outputs,
)

PROMPT = "The quick brown fox jumps over the lazy dog"


def test_tokens_are_those_of_transformers_with_the_same_rules(llm, tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    prompt = torch.tensor([llm.get_tokenizer().encode(PROMPT)])

    def openai(presence, frequency):
        def process(input_ids, scores):
            for token, count in Counter(input_ids[0, prompt.shape[1] :].tolist()).items():
                scores[0, token] -= presence + count * frequency
            return scores

        return {"logits_processor": [process]}

    bias = {70: 4.0, 300: 3.0}
    rules = [
        ({}, {}),
        ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"presence_penalty": 2}, openai(2, 0)),
        ({"presence_penalty": 1, "frequency_penalty": -1.5}, openai(1, -1.5)),
        (
            {"logit_bias": bias, "repetition_penalty": 1.2},
            {"sequence_bias": {(k,): v for k, v in bias.items()}, "repetition_penalty": 1.2},
        ),
    ]
    ours = outputs(llm, [PROMPT] * len(rules), [greedy(60, **own) for own, _ in rules])
    for answer, (_, options) in zip(ours, rules, strict=True):
        theirs = model.generate(prompt, max_new_tokens=60, do_sample=False, **options)
        assert answer.token_ids == theirs[0, prompt.shape[1] :].tolist()
    assert len({answer.text for answer in ours}) == len(rules)


@pytest.mark.parametrize(
    "sampling",
    [
        {"min_p": 1},
        {"repetition_penalty": 1e300, "presence_penalty": 2, "frequency_penalty": 2},
        {"repetition_penalty": 1e-300},
        {"logit_bias": {0: float("inf"), 1: 100, 440: 100}},
        {"logit_bias": dict.fromkeys(range(447), float("-inf"))},
        {"bad_words": ["name", "red", "green", '"', "}", "true", "false"]},
    ],
    ids=lambda sampling: str(sampling)[:40],
)
@pytest.mark.parametrize("jump_forward", [True, False])
def test_none_lets_an_invalid_output_through(llm, sampling, jump_forward):
    sampling = {**sampling, "seed": 0, "jump_forward": jump_forward}
    params = [guided(200, 1.0, sampling, json=schema) for schema in (Person, TAGS)]
    for answer, each in zip(outputs(llm, [PROMPT] * 2, params), params, strict=True):
        assert answer.finish_reason == "stop"
        assert_valid(answer.text, each)


def test_a_bad_word_is_avoided_however_it_is_spelled(llm):
    def words(**sampling):
        params = guided(60, 5.0, {"n": 20, "seed": 0, **sampling}, regex="( ?[tr][he][ed] ){8}")
        (result,) = llm.generate(PROMPT, params, use_tqdm=False)
        return {word for each in result.outputs for word in re.findall(r"\w+", each.text)}

    assert words() - words(bad_words=["the", "red"]) == {"the", "red"}


def test_a_choice_that_is_a_bad_word_is_not_begun(llm):
    for bad, other in (("yes", "no"), ("no", "yes")):
        schema = {"properties": {"a": {"enum": ["yes", "no"]}}, "required": ["a"], "type": "object"}
        sampling = {"bad_words": [bad]}
        assert output(llm, PROMPT, guided(choice=["yes", "no"], sampling=sampling)).text == other
        assert output(llm, PROMPT, guided(json=schema, sampling=sampling)).parsed == {"a": other}


def test_a_bias_for_a_token_that_the_model_lacks_fails_alone(llm):
    good, bad = outputs(llm, [PROMPT] * 2, [greedy(), greedy(logit_bias={10**6: 1})])
    assert good.error is None and "logit_bias has 1000000" in bad.error
