import pickle

import pytest
import torch
import transformers

from structgen.errors import ConstraintError, ConstraintWarning
from structgen.params import GuidedDecodingParams
from structgen.processor import LogitsProcessor
from tests.engine.models import tokenizer
from tests.engine.support import FAULT_BACKENDS, STORY, TAGS, Person, assert_valid, guided

PERSON = guided(json=Person).guided_decoding
PROMPTS = ["Ada", "The quick brown fox jumps", "total amount"]


@pytest.fixture(scope="module")
def generate(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)

    def run(prompts, processor, max_new_tokens=200, **options):
        torch.manual_seed(0)
        inputs = tokenizer()(prompts, return_tensors="pt", padding=True, padding_side="left")
        rows = model.generate(
            **inputs,
            logits_processor=[processor] if processor else [],
            max_new_tokens=max_new_tokens,
            **options,
        )
        generated = rows[:, inputs["input_ids"].shape[1] :]
        return tokenizer().batch_decode(generated, skip_special_tokens=True)

    return run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 0.3, "num_return_sequences": 3},
        {"do_sample": True, "min_new_tokens": 150},
        {"num_beams": 3, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_a_batch_with_a_constraint_for_each_prompt(generate, options):
    params = [guided(json=Person), guided(json=TAGS), guided(choice=["yes", "né"])]
    processor = LogitsProcessor([each.guided_decoding for each in params], tokenizer())
    texts = generate(PROMPTS, processor, **options)
    for index, text in enumerate(texts):
        assert_valid(text, params[index * len(params) // len(texts)])


def test_a_row_without_a_constraint_is_untouched(generate):
    processor = LogitsProcessor([None, GuidedDecodingParams(regex="[0-9]{3}")], tokenizer())
    free, digits = generate(PROMPTS[:2], processor, 12)
    assert free == generate(PROMPTS[:2], None, 12)[0]
    assert digits.isdigit() and processor.errors == [None, None]
    with pytest.raises(ValueError, match="2 constraints for 3 rows"):
        generate(PROMPTS, processor)


def test_it_pickles_and_serves_one_generate_after_another(generate):
    class Local(Person):
        pass

    processor = LogitsProcessor(guided(json=Local).guided_decoding, tokenizer())
    copy = pickle.loads(pickle.dumps(processor))
    first = generate(["Ada"], processor)
    for prompt in ("Ada", "Ada is", "Ada,", "Ada" + first[0] + " and then", "Bob"):
        Person.model_validate_json(generate([prompt], processor)[0])
    assert generate(["Ada"], copy) == generate(["Ada"], pickle.loads(pickle.dumps(copy))) == first


def test_drafts_that_are_turned_down(generate):
    processor = LogitsProcessor(PERSON, tokenizer())
    prompt = ['{"name": "Ada", "age": 36, "team": "red"} {"name": "Bob", "age": 7}']
    assert generate(prompt, processor, prompt_lookup_num_tokens=4) == generate(prompt, processor)


def test_close_on_limit(generate):
    params = guided(json=STORY, close_on_limit=True)
    processor = LogitsProcessor(params.guided_decoding, tokenizer(), max_new_tokens=32)
    for text in generate(PROMPTS, processor, 32):
        assert_valid(text, params)
    with pytest.raises(ConstraintError, match="max_new_tokens"):
        LogitsProcessor(params.guided_decoding, tokenizer())


def test_a_refusal_comes_at_once():
    with pytest.raises(ConstraintError):
        LogitsProcessor(GuidedDecodingParams(json={"$ref": "other.json"}), tokenizer())


@pytest.mark.parametrize("backend", ["raises", "empty"])
def test_a_faulty_matcher_ends_its_row_alone(generate, monkeypatch, backend):
    monkeypatch.syspath_prepend(FAULT_BACKENDS)
    faulty = GuidedDecodingParams(grammar="root ::= [a-z]+", backend=backend)
    processor = LogitsProcessor([faulty, PERSON], tokenizer())
    with pytest.warns(ConstraintWarning, match="ended before it was valid"):
        _, person = generate(PROMPTS[:2], processor)
    Person.model_validate_json(person)
    assert processor.errors[0] and processor.errors[1] is None
