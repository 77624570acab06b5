import pickle
import re
from copy import deepcopy

import pytest
import torch
import transformers

from structgen.errors import ConstraintError, ConstraintWarning
from structgen.params import GuidedDecodingParams
from structgen.processor import LogitsProcessor
from structgen.vocabulary import Vocabulary
from tests.engine.models import tiny_config, tokenizer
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
        {"num_beams": 4, "min_new_tokens": 16},
        {"num_beams": 4, "min_new_tokens": 150, "length_penalty": 0.0},
        {"num_beams": 3, "do_sample": True, "min_new_tokens": 16},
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


def test_a_prompt_that_goes_on_from_the_last_is_a_new_one(generate):
    processor = LogitsProcessor(GuidedDecodingParams(regex="[0-9]{3}"), tokenizer())
    for prompt in ("Room 1", "Room 12", "Room 12?", "Room 1"):
        assert re.fullmatch("[0-9]{3}", generate([prompt], processor)[0])
        assert processor.errors == [None]


def test_a_loop_of_ones_own_is_told_where_its_ids_are_ambiguous():
    processor = LogitsProcessor(GuidedDecodingParams(regex="[0-9]{3}"), tokenizer())
    (digit,), scores = tokenizer().encode("1"), torch.zeros(1, len(tokenizer()))
    for length in (1, 2, 3, 1, 2, 3):
        assert processor(torch.tensor([[digit] * length]), scores)[0, digit] == 0
    with pytest.raises(ValueError, match=r"reset\(\)"):
        processor(torch.tensor([[digit] * 2]), scores)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_a_row_that_is_cut_off_is_told(generate, options):
    params = [GuidedDecodingParams(regex=pattern) for pattern in ("[#-&]{20}", "[#-&]{2}")]
    processor = LogitsProcessor(params, tokenizer())
    with pytest.warns(ConstraintWarning, match="cut off"):
        generate(PROMPTS[:2], processor, 8, **options)
    assert "max_new_tokens" in processor.errors[0]
    assert options or processor.errors[1] is None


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


@pytest.mark.filterwarnings("error::structgen.ConstraintWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 0.5},
        {"do_sample": True, "temperature": 0.5, "remove_invalid_values": True},
        {"num_beams": 3},
    ],
    ids=str,
)
def test_a_ban_gives_way_where_it_leaves_the_constraint_no_token(generate, options):
    params = [GuidedDecodingParams(regex=pattern) for pattern in ("(7#){6}", "[#-&]{6}", "7")]
    processor = LogitsProcessor(params, tokenizer())
    pairs, signs, seven = generate(PROMPTS, processor, no_repeat_ngram_size=1, **options)
    assert (pairs, seven) == ("7#" * 6, "7")
    assert len(signs) == 6 and sorted(signs[:4]) == list("#$%&")
    assert not any(processor.errors)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
def test_an_end_that_is_forced_too_early_is_told(generate, options):
    params = [GuidedDecodingParams(regex=pattern) for pattern in ("[#-&]{20}", "[#-&]{5,20}")]
    processor = LogitsProcessor(params, tokenizer())
    with pytest.warns(ConstraintWarning, match="forced_eos_token_id"):
        _, signs = generate(PROMPTS[:2], processor, 8, forced_eos_token_id=0, **options)
    assert re.fullmatch("[#-&]{5,7}", signs)
    assert processor.errors[0] and processor.errors[-1] is None


def test_a_forced_opening_token_is_not_part_of_the_output():
    config = transformers.BartConfig(
        vocab_size=len(tokenizer()), d_model=16, encoder_layers=1, decoder_layers=1, eos_token_id=0
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    processor = LogitsProcessor(GuidedDecodingParams(choice=["yes"]), tokenizer())
    for _ in range(2):
        (row,) = model.generate(
            torch.tensor([[9]]), logits_processor=[processor], forced_bos_token_id=1, max_length=9
        )
        assert tokenizer().decode(row[1:]) == "<|turn|>yes<|end|>"


def assistant(**changes):
    torch.manual_seed(1)
    return transformers.AutoModelForCausalLM.from_config(tiny_config(**changes))


def test_an_assistant_with_the_same_tokenizer_changes_nothing(generate):
    processor = LogitsProcessor(PERSON, tokenizer())
    drafted = generate(["Ada"], processor, assistant_model=assistant())
    assert drafted == generate(["Ada"], processor)


@pytest.mark.parametrize("do_sample", [False, True])
def test_an_assistant_with_another_tokenizer_is_refused(generate, do_sample):
    other = tokenizer().train_new_from_iterator(["quite another corpus"] * 9, 270)
    options = {"tokenizer": tokenizer(), "assistant_tokenizer": other, "do_sample": do_sample}
    options["assistant_model"] = assistant(vocab_size=len(other))
    processor = LogitsProcessor(PERSON, tokenizer())
    with pytest.raises(ConstraintError, match="an assistant model must have the main model's"):
        generate(PROMPTS[1:2], processor, **options)


def test_models_of_two_widths_may_use_it_one_after_the_other(generate):
    processor = LogitsProcessor(GuidedDecodingParams(choice=["yes"]), tokenizer())
    wider, inputs = assistant(vocab_size=500), tokenizer()(["Ada"], return_tensors="pt")
    for _ in range(2):
        assert generate(["Ada"], processor) == ["yes"]
        (row,) = wider.generate(**inputs, logits_processor=[processor], max_new_tokens=9)
        assert tokenizer().decode(row) == "Adayes<|end|>"


def test_whisper_is_held_to_a_list_of_commands():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    listener = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    # Whisper's generation config suppresses "#", which the last command needs.
    commands = [[" Lights on.", " Lights off.", " Stop."], [" Play track #2."]]
    processor = LogitsProcessor(
        [GuidedDecodingParams(choice=each) for each in commands], listener.tokenizer
    )
    hum = torch.arange(16_000).mul(0.1).sin().numpy()
    features = listener([hum, -hum], sampling_rate=16_000, return_tensors="pt").input_features
    for num_beams in (1, 2):
        rows = model.generate(
            features, language="en", num_beams=num_beams, logits_processor=[processor]
        )
        texts = listener.batch_decode(rows, skip_special_tokens=True)
        assert texts[0] in commands[0] and texts[1] in commands[1]


@pytest.mark.parametrize("pattern", ["yes|no", "[#-&]{3}", "The quick brown fox"])
def test_beams_end_where_the_constraint_must_despite_min_new_tokens(generate, pattern):
    processor = LogitsProcessor(GuidedDecodingParams(regex=pattern), tokenizer())
    texts = generate(PROMPTS, processor, 40, num_beams=4, min_new_tokens=16)
    assert all(re.fullmatch(pattern, text) for text in texts) and not any(processor.errors)


def test_processors_share_a_vocabulary_until_the_tokenizer_changes(monkeypatch):
    own, reads = deepcopy(tokenizer()), []
    width, read = len(own) + 1, Vocabulary.from_tokenizer
    monkeypatch.setattr(
        Vocabulary, "from_tokenizer", lambda *given: reads.append(1) or read(*given)
    )

    def allows_the_last_id():
        scores = torch.zeros(1, width)
        processor = LogitsProcessor(GuidedDecodingParams(choice=["zyxw"]), own)
        masked = processor(torch.tensor([[5]]), scores)
        assert not scores.any()
        return bool(masked[0, -1].isfinite())

    assert not allows_the_last_id() and not allows_the_last_id()
    assert len(reads) == 1
    own.add_tokens(["zyxw"])
    assert allows_the_last_id()
