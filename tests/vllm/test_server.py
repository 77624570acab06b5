"""`vllm serve` with a real model and a spawned engine, driven by the `openai` client."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from tests.vllm.engines import PERMUTATION
from tests.vllm.processes import client_of, environment, is_healthy, serve

openai = pytest.importorskip("openai")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Name the capital of France."}]
LETTERS = "root ::= [a-z]+"


class City(BaseModel):
    city: str = Field(max_length=12)
    size: Literal["big", "small"]


VISIT = {"name": "visit", "parameters": City.model_json_schema(), "strict": True}
TOOLS = [{"type": "function", "function": VISIT}]


@pytest.fixture(scope="module")
def server(log_path):
    arguments = ["--max-model-len=512", "--max-num-seqs=8"]
    arguments += ["--structured-outputs-config.backend=structgen"]
    arguments += ["--additional-config", '{"structgen": {"disable_any_whitespace": true}}']
    arguments += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    env = environment(VLLM_WORKER_MULTIPROC_METHOD="spawn", STRUCTGEN_COMPILE_SECONDS="600")
    with serve(MODEL, arguments, log_path, env) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as connected:
        yield connected


def chat(client, stream=False, **body):
    body = {"temperature": 0, "max_tokens": 60} | body
    reply = client.chat.completions.create(
        model=MODEL, messages=MESSAGES, stream=stream, extra_body=body
    )
    return reply if stream else reply.choices[0]


def complete(client, **body):
    body = {"temperature": 0, "max_tokens": 60} | body
    return client.completions.create(model=MODEL, prompt="Answer:", extra_body=body).choices[0]


def streamed(chunks):
    choices = [chunk.choices[0] for chunk in chunks]
    return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_parse_with_a_pydantic_model(client):
    reply = client.chat.completions.parse(
        model=MODEL, messages=MESSAGES, response_format=City, temperature=0, max_tokens=60
    )
    assert isinstance(reply.choices[0].message.parsed, City)


def test_structgen_serves_with_the_servers_options(client, server):
    choice = chat(client, response_format=schema_format(PERMUTATION))
    assert sorted(json.loads(choice.message.content)) == list("abcd")
    assert " " not in choice.message.content
    assert server.log().count("structgen serves structured outputs (backend=structgen)") == 1


def test_responses_route(client):
    reply = client.responses.parse(
        model=MODEL, input=MESSAGES, text_format=City, temperature=0, max_output_tokens=60
    )
    assert isinstance(reply.output_parsed, City)


def test_json_object_closed_through_vllm_xargs(client):
    choice = chat(
        client,
        response_format={"type": "json_object"},
        max_tokens=6,
        min_tokens=6,
        vllm_xargs={"structgen_close_on_limit": True},
    )
    assert isinstance(json.loads(choice.message.content), dict)
    assert (choice.finish_reason, choice.stop_reason) == ("length", "close_on_limit")


def test_a_real_model_closes_on_every_budget(client):
    schema = {"type": "array", "items": {"type": "string", "minLength": 2}, "minItems": 2}

    def close(budget):
        options = {"structgen_close_on_limit": True}
        return complete(client, guided_json=schema, max_tokens=budget, vllm_xargs=options)

    with pytest.raises(openai.BadRequestError) as refused:
        close(1)
    least = max(map(int, re.findall(r"\d+", refused.value.body["message"])))
    with ThreadPoolExecutor(8) as pool:
        for choice in pool.map(close, [*range(least, least + 6), 16, 32]):
            jsonschema.validate(json.loads(choice.text), schema)


def test_structural_tag(client):
    content = {"type": "json_schema", "json_schema": {"enum": ["a", "b"]}}
    tag = {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}
    choice = chat(client, response_format={"type": "structural_tag", "format": tag})
    assert re.fullmatch(r'<f>\s*"[ab]"\s*</f>', choice.message.content)


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "visit"}}]
)
def test_tool_calls(client, tool_choice):
    choice = chat(client, tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False)
    assert choice.message.tool_calls, choice
    (call,) = choice.message.tool_calls
    assert call.function.name == "visit"
    City.model_validate_json(call.function.arguments)


def test_streaming_with_n(client):
    texts = ["", ""]
    body = {"structured_outputs": {"json": PERMUTATION}, "n": 2, "temperature": 1, "seed": 0}
    for chunk in chat(client, stream=True, **body):
        for choice in chunk.choices:
            texts[choice.index] += choice.delta.content or ""
    assert [sorted(json.loads(text)) for text in texts] == [list("abcd")] * 2


def test_a_stream_holds_back_a_stop_string(client):
    no_end = {"2": -100}
    body = {"guided_regex": "a 1 2 b( 1 2 c)?", "stop": " 1 2", "logit_bias": no_end}
    chunks = chat(client, stream=True, **body)
    assert streamed(chunks) == ("a 1 2 b", "stop")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": {"enum": [[True, None]]}}, r"\[true,null\]"),
        ({"guided_json": '{"const": [null]}', "guided_whitespace_pattern": " "}, r"\[ null \]"),
        ({"guided_regex": "[0-9]{2}"}, "[0-9]{2}"),
        ({"guided_choice": ["left", "right"]}, "left|right"),
        ({"guided_grammar": 'root ::= "x" [01]', "guided_decoding_backend": "xgrammar"}, "x[01]"),
    ],
)
def test_guided_fields(client, server, fields, pattern):
    assert re.fullmatch(pattern, chat(client, **fields).message.content)
    assert re.fullmatch(pattern, complete(client, **fields).text)
    assert "NOT be constrained" not in server.log()


OUTSIDE = {"properties": {"a": {"$ref": "other.json"}}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"response_format": schema_format(OUTSIDE)}, "/properties/a/$ref"),
        ({"guided_json": OUTSIDE, "n": 2, "temperature": 1}, "/properties/a/$ref"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex and guided_choice"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "one constraint"),
        ({"guided_choice": "a"}, "guided_choice"),
        ({"guided_json_object": True, "guided_regex": "a"}, "guided_regex and guided_json_object"),
        ({"guided_decoding": {"regex": "a"}}, "use structured_outputs"),
        ({"guided_regex": "a", "guided_decoding_backend": "nobody"}, "nobody"),
        ({"guided_regex": "a", "vllm_xargs": {"structgen_colour": 1}}, "colour"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "tag"),
        ({"guided_grammar": LETTERS, "guided_decoding_backend": "crashes"}, "crash"),
    ],
)
def test_a_refusal_is_a_400_with_the_cause(client, body, words):
    with pytest.raises(openai.BadRequestError, match=re.escape(words)):
        chat(client, **body)


def test_a_refusal_in_the_responses_route(client):
    text = {"format": {"type": "json_schema", "name": "answer", "schema": OUTSIDE}}
    with pytest.raises(openai.BadRequestError, match=re.escape("/properties/a/$ref")):
        client.responses.create(model=MODEL, input=MESSAGES, text=text)


def test_a_refusal_in_a_stream(client):
    with pytest.raises(openai.APIError, match=re.escape("/properties/a/$ref")) as refused:
        streamed(chat(client, stream=True, guided_json=OUTSIDE))
    assert refused.value.body["code"] == 400


@pytest.mark.parametrize(
    ("constraint", "code", "words"),
    [
        ({"json": OUTSIDE}, "400", "/properties/a/$ref"),
        ({"grammar": LETTERS}, "500", "matcher"),
    ],
)
def test_an_error_is_the_last_event_of_a_streamed_response(client, constraint, code, words):
    body = {"structured_outputs": constraint, "logit_bias": {"2": -100}}
    body["vllm_xargs"] = {"structgen_backend": "raises"}
    *_, last = client.responses.create(model=MODEL, input=MESSAGES, stream=True, extra_body=body)
    assert (last.type, last.code) == ("error", code) and words in last.message


def test_a_matcher_fault_is_a_500_with_its_message(client, server):
    with pytest.raises(openai.InternalServerError, match="matcher"):
        chat(client, guided_grammar=LETTERS, guided_decoding_backend="raises", min_tokens=40)
    assert is_healthy(server)


def test_the_server_answers_while_a_compile_hangs(client, server):
    body = {"guided_grammar": LETTERS, "guided_decoding_backend": "hangs"}
    with chat(client, stream=True, **body):
        time.sleep(1)
        assert is_healthy(server)
        assert re.fullmatch("[0-9]{3}", complete(client, guided_regex="[0-9]{3}").text)
    assert complete(client, guided_choice=["after"]).text == "after"
