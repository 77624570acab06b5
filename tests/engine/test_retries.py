import asyncio
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ValidationError

from structgen.engine.prompts import PromptEncoder
from tests.engine.models import tokenizer
from tests.engine.support import guided, output

pytestmark = pytest.mark.filterwarnings("ignore:.*may refuse the output")

CHAT = [{"role": "user", "content": "The quick brown fox jumps over the lazy dog. " * 3}]


def refusing(times, error=ValueError):
    """A model whose validator refuses so many answers, and the list of all that it has seen."""
    seen = []

    def check(value):
        seen.append(value)
        if len(seen) <= times:
            raise error(f"objection {len(seen)}")
        return value

    class Answer(BaseModel):
        team: Annotated[Literal["red", "green"], AfterValidator(check)]

    return Answer, seen


@pytest.fixture
def sent(monkeypatch):
    """The token ids of each prompt that goes to the engine."""
    prompts, encode = [], PromptEncoder.encode

    def spy(*arguments):
        prompts.append((encoded := encode(*arguments)).token_ids)
        return encoded

    monkeypatch.setattr(PromptEncoder, "encode", spy)
    return prompts


@pytest.mark.parametrize(
    "prompt",
    [{"messages": CHAT, "describe": True}, "Ada is", [20, 30]],
    ids=["chat", "text", "ids"],
)
def test_the_model_is_shown_its_answer_and_the_objection(llm, sent, prompt):
    model, seen = refusing(2)
    result = output(llm, prompt, guided(json=model, sampling={"retries": 5}))
    assert result.tries == len(seen) == 3 and result.parsed.team == seen[-1] and len(seen) == 3
    first, second, third = map(tokenizer().decode, sent)
    assert second.startswith(first) and third.startswith(second)
    assert seen[0] in second[len(first) :] and "team: objection 1" in second
    assert "objection 2" in third


def test_retries_end(llm):
    model, _ = refusing(99)
    result = output(llm, "Ada", guided(json=model, sampling={"retries": 2}))
    with pytest.raises(ValidationError):
        _ = result.parsed
    assert result.tries == 3
    # So they do where the context has no room for another, and for what the model cannot mend.
    crowded = output(llm, [20] * 470, guided(json=model, sampling={"retries": 2}))
    assert crowded.complete and crowded.tries == 1
    assert (
        output(llm, "Ada", guided(json=refusing(9, KeyError)[0], sampling={"retries": 2})).tries
        == 1
    )
    assert output(llm, "Ada", guided(2, json=model, sampling={"retries": 2})).tries == 1
    with pytest.raises(ValueError, match="stream"):
        next(llm.stream("Ada", guided(json=model, sampling={"retries": 2})))


def test_each_output_has_its_own_tries_and_other_rows_do_not_wait(llm):
    params = guided(json=refusing(2)[0], sampling={"retries": 1, "n": 3})
    (result,) = asyncio.run(llm.agenerate("Ada", params))
    assert [each.index for each in result.outputs] == [0, 1, 2]
    assert sorted(each.tries for each in result.outputs) == [1, 2, 2]

    slow = guided(json=refusing(3)[0], sampling={"retries": 3})
    results = llm.as_completed([("Ada", slow), ("Ada", guided(json=refusing(0)[0]))])
    assert [position for position, _ in results] == [1, 0]
