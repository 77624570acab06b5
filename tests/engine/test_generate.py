import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel, field_validator

from structgen.engine import LLM
from structgen.errors import ConstraintError, ConstraintWarning, IncompleteOutputError
from structgen.params import GuidedDecodingParams
from structgen.sampling_params import SamplingParams
from tests.engine.support import (
    TAGS,
    Person,
    assert_valid,
    greedy,
    guided,
    mixed_requests,
    output,
    outputs,
)
from tests.tokenizers import sentencepiece

REMOTE = {"type": "object", "properties": {"a": {"$ref": "other.json"}}, "required": ["a"]}


def test_64_mixed_requests_are_valid_and_as_they_are_alone(llm):
    prompts, params = mixed_requests()
    results = llm.generate(prompts, params, use_tqdm=False)
    assert [result.prompt for result in results] == prompts
    together = [result.outputs[0] for result in results]
    assert {each.error for each in together} == {None}
    assert {each.finish_reason for each in together} == {"stop", "length"}
    assert len({len(each.token_ids) for each in together}) > 15
    valid = 0
    for prompt, each, batched in zip(prompts, params, together, strict=True):
        assert output(llm, prompt, each) == batched
        if each.guided_decoding and batched.finish_reason == "stop":
            assert_valid(batched.text, each)
            valid += 1
    assert valid >= 48


def test_a_real_model_fills_a_pydantic_model(smollm2):
    messages = [{"role": "user", "content": "Ada is 36 and on the red team. Write her as JSON."}]
    answer = smollm2.chat(messages, guided(json=Person), use_tqdm=False)[0].outputs[0]
    assert answer.finish_reason == "stop"
    assert answer.parsed == Person.model_validate_json(answer.text)
    assert answer.parsed.name == "Ada"


def test_parsed_for_each_kind(llm):
    class Local(BaseModel):
        open: bool

    params = [guided(json=Local), guided(json=TAGS), guided(choice=["é", "ü"]), greedy()]
    local, plain, choice, free = outputs(llm, ["Ada"] * 4, params)
    assert isinstance(local.parsed, Local)
    assert list(plain.parsed) == ["tags", "open"]
    assert choice.parsed in ("é", "ü")
    assert free.parsed is None


def test_a_validator_that_objects_keeps_the_text(llm):
    class Picky(BaseModel):
        open: bool

        @field_validator("open")
        @classmethod
        def never(cls, value):
            raise ValueError("never good enough")

    answer = output(llm, "Ada", guided(json=Picky))
    with pytest.raises(ValueError, match="never good enough"):
        _ = answer.parsed
    assert answer.finish_reason == "stop" and '"open"' in answer.text


def test_results_can_be_pickled(llm):
    (result,) = llm.generate("Ada", guided(json=Person), use_tqdm=False)
    assert pickle.loads(pickle.dumps(result)).outputs[0].parsed == result.outputs[0].parsed


def test_a_refusal_is_raised_when_nothing_can_run(llm):
    with pytest.raises(ConstraintError) as caught:
        outputs(llm, ["Ada", "Bob"], guided(json=REMOTE))
    assert caught.value.pointer == "/properties/a/$ref"


def test_a_refusal_in_a_batch_is_that_rows_error(llm):
    prompts = ["Ada", "Bob", "x y " * 600, {"prompt_token_ids": [10**6]}, "\ud800", 7]
    params = [greedy(), guided(json=REMOTE), *[greedy()] * 4]
    good, refused, *unusable = outputs(llm, prompts, params)
    assert good == output(llm, "Ada", greedy())
    assert refused.finish_reason == "error" and "/properties/a/$ref" in refused.error
    with pytest.raises(IncompleteOutputError, match=r"\$ref"):
        _ = refused.parsed
    causes = ["max_model_len 512", "token id 1000000", "not valid Unicode", "not int"]
    for each, cause in zip(unusable, causes, strict=True):
        assert each.finish_reason == "error" and cause in each.error


def test_what_is_not_enforced_is_a_warning_at_the_call(llm):
    with pytest.warns(ConstraintWarning, match=r"/properties/a/\$ref") as caught:
        llm.generate(["Ada", "Bob"], guided(8, json=REMOTE, strict=False), use_tqdm=False)
    assert [warning.filename for warning in caught] == [__file__]


def test_seeds_and_n(llm):
    params = SamplingParams(n=3, seed=5, max_tokens=12, top_k=50, top_p=0.9, ignore_eos=True)
    (alone,) = llm.generate("Ada", params, use_tqdm=False)
    assert [each.index for each in alone.outputs] == [0, 1, 2]
    assert len({each.text for each in alone.outputs}) == 3
    unseeded = SamplingParams(max_tokens=12, ignore_eos=True)
    first, among, last = llm.generate(["Ada"] * 3, [unseeded, params, unseeded], use_tqdm=False)
    assert among.outputs == alone.outputs
    assert first.outputs[0].token_ids != last.outputs[0].token_ids


def test_padding_ids_are_never_sampled_under_a_constraint(llm):
    params = guided(30, 100.0, {"n": 16, "seed": 0}, regex=r"[\s\S]{20}")
    (result,) = llm.generate("Ada", params, use_tqdm=False)
    assert max(max(each.token_ids) for each in result.outputs) < len(llm.get_tokenizer())


def test_logprobs(llm):
    answer = output(llm, "Ada", guided(choice=["yes", "no"], sampling={"logprobs": 2}))
    assert len(answer.logprobs) == len(answer.token_ids)
    own = [step[token] for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
    assert "".join(each.decoded_token for each in own) == answer.text + "<|end|>"
    assert answer.cumulative_logprob == pytest.approx(sum(each.logprob for each in own))
    assert max(each.rank for each in own) > 2
    assert all({1, 2} <= {each.rank for each in step.values()} for step in answer.logprobs)


def test_jump_forward_saves_forward_passes_unless_logprobs_are_asked_for(llm):
    keys = ["customer identification number", "shipping address", "total amount"]
    schema = {
        "type": "object",
        "properties": {key: {"type": "boolean"} for key in keys},
        "required": keys,
    }

    def run(**sampling):
        before = llm.stats().forward_passes
        params = guided(json=schema, disable_any_whitespace=True, sampling=sampling)
        answer = output(llm, "Ada", params)
        assert list(answer.parsed) == keys
        return llm.stats().forward_passes - before, answer

    passes, answer = run()
    assert passes < 0.7 * len(answer.token_ids)
    for sampling in ({"logprobs": 0}, {"jump_forward": False}):
        passes, answer = run(**sampling)
        assert passes == len(answer.token_ids)


def test_forced_text_is_tokenised_as_the_model_would(llm):
    text = "The quick brown fox jumps over the lazy dog"
    answer = output(llm, "Ada", guided(choice=[text]))
    assert answer.token_ids == [*llm.get_tokenizer().encode(text), 0]


def test_forms_of_prompt(llm):
    token_ids = llm.get_tokenizer().encode("Ada is")
    forms = ["Ada is", {"prompt": "Ada is"}, {"prompt_token_ids": token_ids}, token_ids]
    assert len({each.text for each in outputs(llm, iter(forms), greedy())}) == 1
    assert len(llm.generate(token_ids, greedy(), use_tqdm=False)) == 1
    assert llm.generate([], use_tqdm=False) == []
    with pytest.raises(ValueError, match="2 prompts and 1 SamplingParams"):
        llm.generate(["a", "b"], [greedy()])
    with pytest.raises(ValueError, match="'multimodal' does not go with 'prompt'"):
        output(llm, {"prompt": "a", "multimodal": 1}, greedy())
    with pytest.raises(ValueError, match="prompt is empty"):
        output(llm, "", greedy())


def test_chat_takes_one_conversation_or_many(llm):
    plain = [{"role": "user", "content": "Hi"}]
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    (one,) = llm.chat(plain, greedy(), use_tqdm=False)
    assert one.prompt == "<|turn|>user\nHi\n<|turn|>assistant\n"
    many = llm.chat([plain, in_parts], greedy(), use_tqdm=False)
    assert [result.outputs for result in many] == [one.outputs] * 2
    with pytest.raises(ValueError, match="messages must be a list"):
        llm.chat("Hi", use_tqdm=False)


def test_describe_shows_the_model_each_requests_constraint(llm):
    messages = [{"role": "user", "content": "Hi"}]
    params = [guided(choice=["maple", "birch"]), guided(json=Person), greedy()]
    choice, person, free = llm.chat([messages] * 3, params, describe=True, use_tqdm=False)
    assert "birch" in choice.prompt and '"team"' in person.prompt
    (plain,) = llm.chat(messages, params[0], use_tqdm=False)
    assert free.prompt == plain.prompt and messages == [{"role": "user", "content": "Hi"}]
    (text,) = llm.generate({"prompt": "Hi", "describe": True}, params[0], use_tqdm=False)
    assert text.prompt.endswith("birch\n\nHi")


def test_a_sentencepiece_tokenizer_narrower_than_the_logits(tiny_model):
    tokenizer = sentencepiece()
    sizes = {"vocab_size": len(tokenizer) + 5, "eos_token_id": tokenizer.eos_token_id}
    messages = [{"role": "user", "content": "Hi"}]
    with LLM(
        tiny_model, tokenizer=tokenizer, load_format="dummy", hf_overrides=sizes, in_process=True
    ) as llm:
        (result,) = llm.chat(messages, guided(choice=[" né 🦀"]), use_tqdm=False)
    assert result.prompt_token_ids == tokenizer.apply_chat_template(messages, return_dict=False)
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == (" né 🦀", "stop")


def test_the_progress_bar(llm, capsys):
    llm.generate(["Ada", "Bob"], greedy())
    assert "2/2" in capsys.readouterr().err


def test_threads_share_the_engine(llm):
    prompts = [f"Request {index}" for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        apart = list(pool.map(lambda prompt: output(llm, prompt, greedy()), prompts))
    assert apart == outputs(llm, prompts, greedy())


def test_as_completed_reads_only_a_little_ahead(llm):
    read = 0

    def requests():
        nonlocal read
        for read in range(1, 301):
            yield f"Request {read}", greedy(2)

    positions = []
    for position, result in llm.as_completed(requests()):
        positions.append(position)
        assert result.prompt == f"Request {position + 1}"
        assert read - len(positions) <= 2 * 24
    assert sorted(positions) == list(range(300))


def test_a_full_cache_preempts_and_changes_nothing(llm, tiny_model):
    prompts = [f"Request {index}" for index in range(8)]
    params = [greedy(70, ignore_eos=True), guided(70, regex="[a-z ]{60}")] * 4
    bytes_a_token = 2 * 2 * 2 * 8 * 4
    with LLM(
        tiny_model, device="cpu", in_process=True, kv_cache_memory_bytes=160 * bytes_a_token
    ) as small:
        assert outputs(small, prompts, params) == outputs(llm, prompts, params)
        assert small.stats().preemptions > 0


@pytest.mark.parametrize(
    "bad",
    [
        {"n": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
        {"frequency_penalty": "high"},
        {"logit_bias": {"cat": 1}},
        {"logit_bias": {1: float("nan")}},
        {"bad_words": "one"},
        {"max_tokens": 0},
        {"max_tokens": 4, "min_tokens": 5},
        {"stop": [""]},
        {"stop_token_ids": [-1]},
        {"guided_decoding": {"json": {}}},
        {"thinking_token_budget": 4},
    ],
    ids=str,
)
def test_bad_sampling_params_are_named(bad):
    with pytest.raises(ValueError, match=list(bad)[-1]):
        SamplingParams(**bad)


def test_params_that_were_changed_are_checked_again(llm):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["a"]))
    params.top_p = 7
    with pytest.raises(ValueError, match="top_p"):
        output(llm, "Ada", params)
