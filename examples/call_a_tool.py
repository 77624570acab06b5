"""Have the model pick a Python function and its arguments, and then call it."""

from typing import Annotated, Literal

from pydantic import Field

from structgen import LLM, SamplingParams, tool_call


def get_weather(city: Annotated[str, Field(max_length=30)]) -> str:
    """Today's weather in a city."""
    return f"It is sunny in {city}."


def set_light(state: Literal["on", "off"]) -> str:
    """Turn the light on or off."""
    return f"The light is {state}."


# SmolLM2's chat template has no place for tools. With one that has, pass `tools=` to `chat`.
messages = [
    {"role": "system", "content": "Call get_weather(city) or set_light(state), in JSON."},
    {"role": "user", "content": "Get the weather in Oslo."},
]
params = SamplingParams(temperature=0, guided_decoding=tool_call([get_weather, set_light]))

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    call = llm.chat(messages, params)[0].outputs[0].parsed
    print(call.name, call.arguments, "->", call())
