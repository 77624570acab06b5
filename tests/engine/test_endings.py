"""Token limits, closing in time, and the ways to stop beside a constraint."""

import json
import re

import pytest

from structgen import CompletionOutput, GuidedDecodingParams
from structgen.errors import ConstraintError, IncompleteOutputError
from tests.engine.support import STORY, Person, assert_valid, greedy, guided, output, outputs


def least_budget(llm, prompt, **constraint):
    with pytest.raises(ConstraintError) as caught:
        output(llm, prompt, guided(1, close_on_limit=True, **constraint))
    return max(map(int, re.findall(r"\d+", str(caught.value))))


def test_a_real_model_closes_at_every_budget(smollm2):
    prompt = "Write a very long story, as JSON:"
    least = least_budget(smollm2, prompt, json=STORY)
    with pytest.raises(ConstraintError, match=str(least)):
        output(smollm2, prompt, guided(least - 1, json=STORY, close_on_limit=True))

    params = [
        guided(budget, 1.0, {"seed": budget}, json=STORY, close_on_limit=True)
        for budget in range(least, 65)
    ]
    answers = outputs(smollm2, [prompt] * len(params), params)
    for each, answer in zip(params, answers, strict=True):
        assert len(answer.token_ids) <= each.max_tokens
        assert_valid(answer.text, each)
        assert answer.parsed == json.loads(answer.text)
    assert answers[0].finish_reason == "length"


@pytest.mark.parametrize("jump_forward", [True, False])
@pytest.mark.parametrize(
    "constraint",
    [{"json": Person}, {"regex": r"[a-z]{4,}@[a-z]+\.org"}, {"choice": ["xq", "zzzzqqqqxxxx"]}],
    ids=["json", "regex", "choice"],
)
def test_each_kind_closes(llm, constraint, jump_forward):
    least = least_budget(llm, "Ada", **constraint)
    sampling = {"seed": 1, "jump_forward": jump_forward}
    params = [
        guided(budget, 1.0, sampling, close_on_limit=True, **constraint)
        for budget in range(least, least + 20)
    ]
    for each, answer in zip(params, outputs(llm, ["Ada"] * 20, params), strict=True):
        assert answer.complete and len(answer.token_ids) <= each.max_tokens
        assert_valid(answer.text, each)


def test_the_context_that_is_left_is_the_budget(llm):
    params = guided(400, 50.0, {"seed": 0}, regex="[ -z]+~", close_on_limit=True)
    answer = output(llm, [5] * 500, params)
    assert (answer.finish_reason, len(answer.token_ids), answer.parsed[-1]) == ("length", 12, "~")
    with pytest.raises(ConstraintError, match="budget is 12"):
        output(llm, [5] * 500, guided(400, regex="q{20}", close_on_limit=True))
    assert len(output(llm, [5] * 500, greedy(None, ignore_eos=True)).token_ids) == 12


def test_an_output_that_was_not_steered_says_stop(llm):
    free, closing = outputs(
        llm, ["Ada"] * 2, [guided(json=Person), guided(json=Person, close_on_limit=True)]
    )
    assert closing == free and closing.finish_reason == "stop"


def test_parsed_names_the_cut(llm):
    params = [guided(5, json=Person), guided(3, regex="[0-9]{2,}x?"), guided(json=Person)]
    params[1].min_tokens = 3
    cut, digits, whole = outputs(llm, ["Ada"] * 3, params)
    assert cut.finish_reason == "length" and len(cut.token_ids) == 5
    with pytest.raises(IncompleteOutputError, match=r"cut off.*max_tokens.*close_on_limit"):
        _ = cut.parsed
    assert digits.complete == digits.text.endswith("x")
    assert isinstance(whole.parsed, Person)


def test_a_document_that_only_lacks_its_end_token_is_parsed(llm):
    answer = output(llm, "Ada", guided(1, choice=["x", "y"]))
    assert (answer.finish_reason, answer.parsed) == ("length", answer.text)


def test_min_tokens_holds_back_the_end_only_while_something_else_is_allowed(llm):
    for jump_forward in (True, False):
        sampling = {"min_tokens": 40, "jump_forward": jump_forward}
        short = output(llm, "Ada", guided(choice=["on", "off"], sampling=sampling))
        assert short.finish_reason == "stop" and short.text in ("on", "off")
    sampled = {"n": 8, "seed": 0}
    for least in (0, 12):
        params = guided(40, 50.0, {**sampled, "min_tokens": least}, regex="[xq]+")
        (result,) = llm.generate("Ada", params, use_tqdm=False)
        assert (min(len(each.text) for each in result.outputs) >= 12) == (least == 12)


def test_ignore_eos(llm):
    answer = output(llm, "Ada", guided(json=Person, sampling={"ignore_eos": True}))
    assert answer.finish_reason == "stop" and isinstance(answer.parsed, Person)


def test_ignore_eos_and_min_tokens_without_a_constraint(smollm2):
    chat = [{"role": "user", "content": "Say yes."}]
    params = [greedy(30), greedy(30, ignore_eos=True), greedy(30, min_tokens=25)]
    plain, ignoring, held = outputs(smollm2, [chat] * 3, params)
    end = plain.token_ids[-1]
    assert plain.finish_reason == "stop" and len(plain.token_ids) < 25
    assert len(ignoring.token_ids) == 30 and end in ignoring.token_ids
    assert len(held.token_ids) > 25 and end not in held.token_ids[:25]


def test_stop_strings_and_ids_without_a_constraint(smollm2):
    prompt = "one, two, three,"
    whole, cut, kept = outputs(
        smollm2,
        [prompt] * 3,
        [
            greedy(),
            greedy(stop=["never", "e, si"]),
            greedy(stop="e, si", include_stop_str_in_output=True),
        ],
    )
    assert whole.text.startswith(" four, five, six")
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (" four, fiv", "stop", "e, si")
    assert kept.text == " four, five, si"
    five = whole.token_ids[2]
    by_id = output(smollm2, prompt, greedy(stop_token_ids=[five]))
    assert (by_id.text, by_id.stop_reason, by_id.token_ids[-1]) == (" four,", five, five)


def test_a_stop_string_inside_a_json_value_is_ordinary_text(llm):
    schema = {"type": "array", "prefixItems": [{"const": "a END b"}], "items": False, "minItems": 1}
    answer = output(llm, "Ada", guided(json=schema, sampling={"stop": ["END", "]"]}))
    assert (answer.finish_reason, answer.stop_reason, answer.parsed) == ("stop", None, ["a END b"])


def test_a_stop_string_ends_where_the_text_is_valid(llm):
    answer = output(
        llm, "Ada", guided(regex="a;b(;c;d)?|a;b;c;e", sampling={"stop": ";", "min_tokens": 3})
    )
    assert (answer.text, answer.finish_reason) == ("a;b", "stop")


def test_a_stop_id_is_allowed_only_where_the_constraint_is_complete(llm):
    (stop,) = llm.get_tokenizer().encode("q")
    params = guided(40, 50.0, {"n": 12, "seed": 0, "stop_token_ids": [stop]}, regex="[xq]{5}x*")
    (result,) = llm.generate("Ada", params, use_tqdm=False)
    assert all(re.fullmatch("x{5,}", each.text) for each in result.outputs)
    assert stop in {each.stop_reason for each in result.outputs}
    with pytest.raises(ValueError, match="stop_token_ids has 99999"):
        output(llm, "Ada", greedy(stop_token_ids=[99999]))


def test_an_output_that_blanks_cut_off_names_the_option_against_them():
    guided = GuidedDecodingParams(json_object=True)
    output = CompletionOutput(0, '{"a":' + "\t" * 9, [0] * 12, "length", _guided=guided)
    with pytest.raises(IncompleteOutputError, match="disable_any_whitespace"):
        _ = output.parsed
