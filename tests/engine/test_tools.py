import functools
import json
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from structgen.errors import ConstraintError
from structgen.sampling_params import SamplingParams
from structgen.tools import ToolCall, tool_call, tool_spec
from tests.engine.support import Person


def weather(city: Literal["Oslo", "Rome"], days: Annotated[int, Field(ge=1, le=7)] = 2):
    """The forecast for a city."""
    return f"{city} for {days}"


def greet(person: "Person", /, *rest, model_config: bool, _json: bool = False, **more):
    return person.name, model_config


class Door(BaseModel):
    open: bool


def parsed_samples(llm, constraint):
    params = SamplingParams(
        n=24, seed=0, temperature=50, max_tokens=300, guided_decoding=constraint
    )
    (result,) = llm.generate("Ada", params, use_tqdm=False)
    return [(each.parsed, json.loads(each.text)) for each in result.outputs]


def test_generated_calls_can_be_made(llm):
    tools = {"weather": weather, "greet": greet, "Door": Door}
    samples = parsed_samples(llm, tool_call(tools.values(), disable_any_whitespace=True))
    assert {call.name for call, _ in samples} == set(tools)
    for call, data in samples:
        arguments = data["arguments"]
        jsonschema.validate(arguments, tool_spec(tools[call.name])["function"]["parameters"])
        if call.name == "weather":
            assert call() == f"{arguments['city']} for {arguments.get('days', 2)}"
        elif call.name == "greet":
            assert call() == (arguments["person"]["name"], arguments["model_config"])
        else:
            assert call() == Door(**arguments)


def test_a_call_or_an_answer(llm):
    samples = parsed_samples(llm, tool_call([weather], answer=Door, disable_any_whitespace=True))
    assert {type(value) for value, _ in samples} == {ToolCall, Door}


def test_names_and_fixed_arguments():
    name = 'say "hi" (.*)'
    constraint = tool_call({name: functools.partial(weather, days=5)})
    call = constraint.parse(json.dumps({"name": name, "arguments": {"city": "Oslo"}}))
    assert (call.name, call.arguments, call()) == (name, {"city": "Oslo"}, "Oslo for 5")
    assert tool_call([weather]).constraint() == tool_call(weather).constraint()


def test_a_field_as_a_default():
    def repeat(times: int = Field(3, le=5)):
        return times

    assert tool_call([repeat]).parse('{"name": "repeat", "arguments": {}}')() == 3
    assert tool_spec(repeat)["function"]["parameters"]["properties"]["times"]["maximum"] == 5


def test_the_chat_template_is_told_of_the_tools(llm):
    messages = [{"role": "user", "content": "Hi"}]
    params = SamplingParams(max_tokens=1)
    (result,) = llm.chat(messages, params, tools=[weather], use_tqdm=False)
    described = json.loads(result.prompt.splitlines()[0])["function"]
    assert described["description"] == "The forecast for a city."
    assert described["parameters"]["required"] == ["city"]


def unreadable(stream: functools.partial):
    pass


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([], "no tools"),
        ([weather, weather], "two tools are named 'weather'"),
        ([lambda: 1], "has no name"),
        (["weather"], "a tool is a function"),
        ([unreadable], "tool 'unreadable'"),
    ],
)
def test_refusals(tools, cause):
    with pytest.raises(ConstraintError, match=cause):
        tool_call(tools)
