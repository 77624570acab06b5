import pickle

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from structgen import Vocabulary, compile_grammar
from tests.engine.models import tokenizer
from tests.engine.support import Person, greedy, guided, output, outputs


def test_probabilities_are_those_under_the_mask(llm, tiny_model):
    """Each digit is one token here, so the value's probability is the product of theirs."""
    sampling = {"confidence": True, "seed": 1, "repetition_penalty": 2}
    params = guided(temperature=3, regex="[0-24-5]{3}", sampling=sampling)
    own = outputs(llm, ["Bob", "Ada"], [greedy(), params])[1]

    model, prompt = AutoModelForCausalLM.from_pretrained(tiny_model), tokenizer().encode("Ada")
    with torch.no_grad():
        logits = model(torch.tensor([prompt + own.token_ids])).logits[0, len(prompt) - 1 :]
    vocabulary = Vocabulary.from_tokenizer(tokenizer(), logits.shape[1])
    matcher, expected = compile_grammar(params.guided_decoding, vocabulary).matcher(), 1.0
    for row, token_id in zip(logits, own.token_ids, strict=False):
        allowed = [each for each in range(len(row)) if each in matcher.mask()]
        expected *= float(row[allowed].softmax(0)[allowed.index(token_id)])
        matcher.accept_token(token_id)
    assert own.fields[""].probability == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("jump_forward", [True, False])
def test_confidence_changes_no_text_and_covers_every_value(llm, jump_forward):
    plain = output(llm, "Ada", guided(json=Person, sampling={"jump_forward": jump_forward}))
    sampling = {"confidence": True, "jump_forward": jump_forward}
    weighed = pickle.loads(pickle.dumps(output(llm, "Ada", guided(json=Person, sampling=sampling))))
    assert weighed == plain and list(weighed.fields) == list(plain.fields)
    assert [info.probability for info in plain.fields.values()] == [None] * 3
    assert all(0 < info.probability < 1 for info in weighed.fields.values())
    team = weighed.fields["/team"]
    assert {plain.parsed.team, *team.rivals} == {"red", "green"}
    assert team.probability + sum(team.rivals.values()) == pytest.approx(1)


def test_a_choice_is_sampled_as_often_as_its_probability_says(llm):
    sampling = {"confidence": True, "n": 300, "seed": 0}
    params = guided(temperature=1, choice=["red", "green", "Ada"], sampling=sampling)
    drawn = llm.generate("The quick", params, use_tqdm=False)[0].outputs
    info = drawn[0].fields[""]
    for choice, share in {drawn[0].text: info.probability, **info.rivals}.items():
        assert np.mean([each.text == choice for each in drawn]) == pytest.approx(share, abs=0.08)
