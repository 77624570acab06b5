import pytest

from structgen.errors import ConstraintError, IncompleteOutputError
from structgen.runtime.marker import Marker
from structgen.vocabulary import Vocabulary, encoder_of
from tests.engine.models import tokenizer
from tests.engine.support import STORY, Person, greedy, guided, output

CHAT = [{"role": "user", "content": "Think, then write </think> and answer."}]


def thinking(budget=None, end="</think>", **sampling):
    return {"reasoning_end": end, "thinking_token_budget": budget, **sampling}


def marker(end="</think>"):
    return Marker(end, Vocabulary.from_tokenizer(tokenizer()), encoder_of(tokenizer()))


@pytest.mark.parametrize("end", ["</think>", "[/THINK]", "\n[/THINK]é"])
def test_a_budget_ends_the_thinking(llm, end):
    free = output(llm, "Ada", greedy(7))
    marker_ids = tokenizer().encode(end)
    for more in ({}, {"logprobs": 1}):
        answer = output(llm, "Ada", guided(json=Person, sampling=thinking(7, end, **more)))
        assert answer.reasoning == free.text
        assert answer.token_ids[: 7 + len(marker_ids)] == free.token_ids + marker_ids
        assert answer.finish_reason == "stop"
        assert answer.parsed == Person.model_validate_json(answer.text)


def test_the_model_ends_its_thinking_with_a_marker_that_spans_tokens(smollm2):
    prompt = "one, two, three,"
    params = guided(choice=["yes", "no"], sampling=thinking(end="five, six"))
    answer = output(smollm2, prompt, params)
    assert answer.reasoning == " four, " and answer.text in ("yes", "no")

    # The token " six" runs past this marker, so its last letters belong to the answer.
    params = guided(regex="ix[0-9]", sampling=thinking(end="five, s"))
    crossed = output(smollm2, prompt, params)
    assert crossed.token_ids[:5] == answer.token_ids[:5]
    assert (crossed.reasoning, crossed.text[:2], crossed.finish_reason) == (" four, ", "ix", "stop")

    params = guided(regex="[0-9]", sampling=thinking(12, end="five, s"))
    barred = output(smollm2, prompt, params)
    assert barred.token_ids[4] != answer.token_ids[4] and barred.text.isdigit()


@pytest.mark.parametrize(
    ("prompt", "closed"),
    [
        ("Q <think>\n\n</think>\n\n", True),
        ("Q</think>", True),
        ("Q <think>hm</think> The answer:", True),
        ("Q <think>", False),
        ("End with </think>. Q", False),
        ("<think>a</think> 1. Q <think>", False),
        ("<|turn|><think>a</think> 1<|turn|>Q<|turn|>assistant\n", False),
    ],
)
def test_whether_the_prompt_has_closed_the_thinking(prompt, closed):
    assert marker().closed_in(tokenizer().encode(prompt)) == closed


@pytest.mark.parametrize("options", [{"close_thinking": True}, {"enable_thinking": False}])
def test_with_thinking_off_the_constraint_starts_at_once(llm, options):
    params = guided(json=Person, sampling=thinking())
    (result,) = llm.chat(CHAT, params, chat_template_kwargs=options, use_tqdm=False)
    assert result.outputs[0].reasoning == "" and isinstance(result.outputs[0].parsed, Person)


def test_thinking_that_never_ends_is_not_a_stop(llm):
    answer = output(llm, "Ada", guided(40, json=Person, sampling=thinking(logit_bias={0: -100})))
    assert (answer.finish_reason, answer.text, len(answer.token_ids)) == ("length", "", 40)
    with pytest.raises(IncompleteOutputError, match="thinking_token_budget"):
        _ = answer.parsed


def test_closing_leaves_room_for_the_answer(llm):
    answer = output(llm, "Ada", guided(60, json=STORY, close_on_limit=True, sampling=thinking()))
    assert answer.finish_reason == "length" and answer.reasoning and len(answer.token_ids) <= 60
    assert set(answer.parsed) == {"story", "done"}
    with pytest.raises(ConstraintError, match="closing the reasoning"):
        output(llm, "Ada", guided(5, choice=["x"], close_on_limit=True, sampling=thinking()))


def test_reasoning_streams_apart_from_the_answer(llm):
    params = guided(json=Person, sampling=thinking(9, jump_forward=False))
    deltas = list(llm.stream("Ada", params))
    whole = deltas[-1].output
    assert "".join(delta.reasoning for delta in deltas) == whole.reasoning != ""
    assert "".join(delta.text for delta in deltas) == whole.text


def test_reasoning_without_a_constraint(llm):
    answer = output(llm, "Ada", greedy(20, ignore_eos=True, **thinking(4)))
    assert answer.reasoning == output(llm, "Ada", greedy(4)).text
    assert answer.text and "</think>" not in answer.text
