"""Client libraries, each with its default settings, against a server: `python clients.py URL`.

Retries are off, so that each result is the server's first. `.ci/test_clients` runs this in an
environment of its own, since the libraries pin other versions than vLLM does.
"""

import json
import sys
from typing import Literal

import anthropic
import instructor
import jsonschema
import openai
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

URL = sys.argv[1]
OPENAI = {"base_url": f"{URL}/v1", "api_key": "none"}
MODEL = openai.OpenAI(**OPENAI).models.list().data[0].id
PROMPT = "Ada is 36 and lives in Oslo. Describe her."
ASKED = {"model": MODEL, "messages": [{"role": "user", "content": PROMPT}]}


class Home(BaseModel):
    city: Literal["Oslo", "Rome"]


class Person(BaseModel):
    """A person."""

    name: str = Field(max_length=12)
    age: int = Field(ge=0, le=130)
    home: Home


SCHEMA = Person.model_json_schema()
FUNCTION = {"name": "Person", "description": "A person.", "parameters": SCHEMA}


@tool
def now() -> str:
    """The time."""
    return "noon"


def gpt():
    return openai.OpenAI(**OPENAI, max_retries=0)


def claude():
    return anthropic.Anthropic(base_url=URL, api_key="none", max_retries=0)


def openai_parse():
    return gpt().chat.completions.parse(**ASKED, response_format=Person).choices[0].message.parsed


def openai_streamed_call():
    tools = [{"type": "function", "function": FUNCTION}]
    with gpt().chat.completions.stream(**ASKED, tools=tools, tool_choice="required") as stream:
        call = stream.get_final_completion().choices[0].message.tool_calls[0]
    return json.loads(call.function.arguments)


def openai_responses_parse():
    return gpt().responses.parse(model=MODEL, input=PROMPT, text_format=Person).output_parsed


def anthropic_parse():
    return claude().messages.parse(**ASKED, max_tokens=300, output_format=Person).parsed_output


def anthropic_streamed_call():
    tools = [{"name": "Person", "input_schema": SCHEMA}]
    body = {"max_tokens": 300, "tools": tools, "tool_choice": {"type": "tool", "name": "Person"}}
    with claude().messages.stream(**ASKED, **body) as stream:
        return stream.get_final_message().content[-1].input


def instructor_in(mode):
    def ask():
        client = instructor.from_openai(gpt(), mode=instructor.Mode[mode])
        return client.create(**ASKED, response_model=Person, max_retries=1)

    return ask


def instructor_on_anthropic():
    client = instructor.from_anthropic(claude())
    return client.create(**ASKED, response_model=Person, max_tokens=300, max_retries=1)


def pydantic_ai_with(model_class, output_type):
    def ask():
        model = model_class(MODEL, provider=OpenAIProvider(**OPENAI))
        return Agent(model, output_type=output_type, retries=0).run_sync(PROMPT).output

    return ask


def langchain_with(**method):
    def ask():
        model = ChatOpenAI(model=MODEL, max_retries=0, **OPENAI)
        return model.with_structured_output(Person, **method).invoke(PROMPT)

    return ask


def langchain_on_anthropic():
    model = ChatAnthropic(model=MODEL, base_url=URL, api_key="none", max_tokens=300, max_retries=0)
    return model.with_structured_output(Person).invoke(PROMPT)


def langchain_tool_with_no_arguments():
    model = ChatOpenAI(model=MODEL, max_retries=0, **OPENAI).bind_tools([now], tool_choice="now")
    return model.invoke("What time is it in Oslo?").tool_calls[0]["args"]


CASES = {
    "openai: parse": openai_parse,
    "openai: a streamed call": openai_streamed_call,
    "openai: responses.parse": openai_responses_parse,
    "anthropic: parse": anthropic_parse,
    "anthropic: a streamed call": anthropic_streamed_call,
    **{
        f"instructor: {mode}": instructor_in(mode)
        for mode in ("TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS")
    },
    "instructor: on anthropic": instructor_on_anthropic,
    "pydantic-ai: chat": pydantic_ai_with(OpenAIChatModel, Person),
    "pydantic-ai: responses": pydantic_ai_with(OpenAIResponsesModel, Person),
    "pydantic-ai: native output": pydantic_ai_with(OpenAIChatModel, NativeOutput(Person)),
    "LangChain: structured output": langchain_with(),
    "LangChain: function calling": langchain_with(method="function_calling"),
    "LangChain: on anthropic": langchain_on_anthropic,
    "LangChain: no arguments": langchain_tool_with_no_arguments,
}


def main():
    failures = 0
    for name, ask in CASES.items():
        schema = {"const": {}} if ask is langchain_tool_with_no_arguments else SCHEMA
        try:
            result = ask()
            data = result.model_dump() if isinstance(result, BaseModel) else result
            jsonschema.validate(data, schema)
            print(f"ok     {name}: {data}", flush=True)
        except Exception as error:
            failures += 1
            print(f"FAILED {name}: {error!r:.600}", flush=True)
    print(f"{len(CASES) - failures} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
