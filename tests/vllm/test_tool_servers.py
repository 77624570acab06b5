"""`vllm serve` with a tool parser and a reasoning parser, driven by the `openai` client.

The model is random, so whatever is valid here is the masks' doing. `logit_bias` stands in for
its will to call a tool or to end.
"""

import json
import re
import time
import urllib.request

import jsonschema
import pytest

from structgen.grammar.cache import _MAX_ON_TRIAL
from tests.vllm.engines import PERMUTATION, write_lora
from tests.vllm.processes import client_of, environment, serve

openai = pytest.importorskip("openai")
prometheus = pytest.importorskip("prometheus_client.parser")

END = 1
MESSAGES = [{"role": "user", "content": "Go."}]
ORDER = {
    "type": "object",
    "properties": {
        "size": {"$ref": "#/$defs/Size"},
        "note": {"type": "string", "minLength": 1, "maxLength": 4},
    },
    "required": ["size", "note"],
    "additionalProperties": False,
    "$defs": {"Size": {"type": "integer", "minimum": 5, "maximum": 95, "multipleOf": 5}},
}
SORT = {"type": "object", "properties": {"keys": PERMUTATION}, "required": ["keys"]}
SCHEMAS = {"order": ORDER, "sort": SORT}
TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": ORDER, "strict": True}},
    {"type": "function", "function": {"name": "sort", "parameters": SORT}},
]
WARM = {"enum": ["warm"]}


@pytest.fixture(scope="class")
def server(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-16")
    options = {"close_on_limit": True, "disable_any_whitespace": True}
    options["warm_start"] = [str(folder / "tools.json"), WARM]
    options["warm_start"] += [{"enum": [number]} for number in range(_MAX_ON_TRIAL)]
    arguments = ["--max-model-len=512", "--max-num-seqs=8", "--served-model-name=tiny"]
    arguments += ["--enable-auto-tool-choice", "--tool-strict-level=parameter"]
    arguments += ["--reasoning-parser=deepseek_r1", *request.cls.arguments(folder)]
    arguments += ["--additional-config", json.dumps({"structgen": options})]
    with serve(tiny_model, arguments, folder / "log", environment()) as running:
        yield running


@pytest.fixture(scope="class")
def client(server):
    with client_of(server) as connected:
        yield connected


@pytest.fixture(scope="module")
def ids(tiny_model):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(f"{tiny_model}/tokenizer.json").get_vocab()


def chat(client, stream=False, model="tiny", **body):
    """The model reasons for three tokens, and then wants to end."""
    body = {"seed": 0, "max_tokens": 200, "min_tokens": 3, "logit_bias": {END: 50}} | body
    reply = client.chat.completions.create(
        model=model, messages=MESSAGES, stream=stream, extra_body=body
    )
    return reply if stream else reply.choices[0]


def calls_of(client, stream, **body):
    """The names of the calls, which must be valid, and the finish reason."""
    if stream:
        choices = [chunk.choices[0] for chunk in chat(client, stream=True, **body)]
        reasoning = "".join(choice.delta.model_extra.get("reasoning") or "" for choice in choices)
        calls = {}
        for part in (part for choice in choices for part in choice.delta.tool_calls or ()):
            name, arguments = calls.get(part.index, (part.function.name, ""))
            calls[part.index] = name, arguments + (part.function.arguments or "")
        calls, choice = list(calls.values()), choices[-1]
    else:
        choice = chat(client, **body)
        reasoning = choice.message.reasoning
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
    assert reasoning and calls, choice
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS.get(name, {"type": "object"}))
    return [name for name, _ in calls], choice.finish_reason


def metric(server, name, **labels):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.url}/metrics", timeout=60) as reply:
        families = prometheus.text_string_to_metric_families(reply.read().decode())
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def reaches(server, value, name, **labels):
    """A count may be on its way to another API server."""
    for _ in range(100):
        if (found := metric(server, name, **labels)) >= value:
            break
        time.sleep(0.1)
    return found == value


def complete(client, **body):
    body = {"max_tokens": 100, "temperature": 0, "structured_outputs": {"regex": "[0-9]{2}"}} | body
    return client.completions.create(model="tiny", prompt="Go:", extra_body=body).choices[0]


class EitherFormat:
    def test_a_warm_start_leaves_nothing_to_compile(self, client, server):
        ended = metric(server, "structgen:requests_total")
        compiles = metric(server, "structgen:compile_seconds_count")
        assert chat(client, structured_outputs={"json": WARM}).message.content == '"warm"'
        for tool_choice in ("auto", "required"):
            chat(client, tools=TOOLS, tool_choice=tool_choice)
        chat(client, structured_outputs={"json": {"enum": ["cold"]}})
        assert reaches(server, ended + 4, "structgen:requests_total")
        assert metric(server, "structgen:compile_seconds_count") == compiles + 1

    @pytest.mark.parametrize("stream", [False, True])
    def test_required_and_named_calls_after_reasoning(self, client, stream):
        names, finish_reason = calls_of(client, stream, tools=TOOLS, tool_choice="required")
        assert names and finish_reason == "tool_calls"
        for name in SCHEMAS:
            choice = {"type": "function", "function": {"name": name}}
            assert calls_of(client, stream, tools=TOOLS, tool_choice=choice) == ([name], "stop")

    @pytest.mark.parametrize("stream", [False, True])
    def test_calls_of_the_models_own_accord_are_closed_within_the_budget(self, client, ids, stream):
        opener, *rest = self.TRIGGER
        bias = {END: 40, ids[opener]: 55} | {ids[piece]: 70 for piece in rest}
        # The rest of the trigger may follow only its opener.
        before = ("</think>", "</tool_call>", *rest)
        out_of_turn = [opener * 2, *(other + piece for other in before for piece in rest)]
        eager = {"logit_bias": bias, "bad_words": out_of_turn, "thinking_token_budget": 3}
        eager |= {"tools": TOOLS, "tool_choice": "auto", "max_tokens": 300, "close_on_limit": True}
        eager["chat_template_kwargs"] = {"opening": "<think>"}
        names, finish_reason = calls_of(client, stream, **eager)
        assert len(names) > 1 and finish_reason == "length"
        names, _ = calls_of(client, stream, parallel_tool_calls=False, **eager)
        assert len(names) == 1

    def test_a_tool_is_refused_only_if_it_is_marked_strict(self, client, server):
        schema = {"type": "object", "properties": {"a": {"$ref": "other.json"}}}
        function = {"name": "lookup", "parameters": schema}
        body = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
        for options in ({}, {}, {"structgen_close_on_limit": False}):
            chat(client, max_tokens=8, vllm_xargs=options, **body)
        (line,) = [line for line in server.log().splitlines() if "other.json" in line]
        assert "lookup" in line and "chatcmpl-" in line
        function["strict"] = True
        with pytest.raises(openai.BadRequestError) as refused:
            chat(client, **body)
        message = refused.value.body["message"]
        assert "lookup" in message and "at /properties/a/$ref" in message
        assert "vllm_xargs.structgen_strict" in message and not re.search("--|=False", message)

    def test_a_quote_comes_from_the_requests_source(self, client):
        source = 'The "ferry" left Oban at noon.'
        quote = {"type": "string", "x-quote": True, "minLength": 6}
        schema = {"type": "object", "properties": {"quote": quote}, "required": ["quote"]}
        options = {"structgen_source": source}
        answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        tools = [{"type": "function", "function": {"name": "cite", "parameters": schema}}]
        plain = chat(client, response_format=answer, vllm_xargs=options).message
        called = chat(client, tools=tools, tool_choice="required", vllm_xargs=options).message
        for text in (plain.content, called.tool_calls[0].function.arguments):
            assert len(found := json.loads(text)["quote"]) >= 6 and found in source

    def test_the_anthropic_route(self, client):
        def messages(**body):
            body |= {"model": "tiny", "messages": MESSAGES, "max_tokens": 150, "temperature": 0}
            return client.post("/messages", body=body, cast_to=object)["content"][-1]

        # This model would reason for ever, and is moved on when only the answer still fits.
        tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
        call = messages(
            tools=tools, tool_choice={"type": "tool", "name": "order"}, close_on_limit=True
        )
        jsonschema.validate(call["input"], ORDER)
        answer = messages(output_config={"format": {"type": "json_schema", "schema": PERMUTATION}})
        jsonschema.validate(json.loads(answer["text"]), PERMUTATION)

    def test_the_metrics(self, client, server):
        def count(outcome):
            return metric(server, "structgen:requests_total", kind="choice", outcome=outcome)

        def choose(*choices, **body):
            # A connection of its own, which either API server may take.
            with client_of(server) as another:
                return chat(another, structured_outputs={"choice": choices}, **body)

        failures = metric(server, "vllm:request_success_total", finished_reason="error")
        steered = metric(server, "structgen:steered_outputs_total")
        for _ in range(4):
            choose("a", "b")
        assert choose("a" * 9, max_tokens=20, logit_bias={END: -50}).stop_reason == "close_on_limit"
        with pytest.raises(openai.BadRequestError):
            choose()
        with pytest.raises(openai.BadRequestError):
            choose("a", vllm_xargs={"structgen_backend": "nobody"})
        with pytest.raises(openai.InternalServerError, match="allowed_token_ids"):
            choose("a", allowed_token_ids=[END, 5], chat_template_kwargs={"opening": "</think>"})
        assert reaches(server, 8, "structgen:requests_total", kind="choice")
        assert [count(outcome) for outcome in ("stop", "steered", "refused", "error")] == [
            4,
            1,
            2,
            1,
        ]
        assert metric(server, "structgen:refusals_total", kind="choice") == 2
        assert metric(server, "structgen:steered_outputs_total") == steered + 1
        assert reaches(server, failures + 1, "vllm:request_success_total", finished_reason="error")
        assert metric(server, "structgen:mask_seconds_sum") > 0
        for cache in ("grammar", "mask"):
            assert metric(server, "structgen:cache_hits_total", cache=cache) > 0
            assert metric(server, "structgen:cache_bytes", cache=cache) > 0


class TestJsonFormatWithTwoApiServers(EitherFormat):
    TRIGGER = ("<tool_call>",)

    @staticmethod
    def arguments(folder):
        return ["--tool-call-parser=hermes", "--api-server-count=2"]

    def test_a_long_constraint_is_refused_by_its_size_alone(self, client):
        long = "x" * (17 << 20)
        with pytest.raises(openai.BadRequestError, match=r"response_format is \d+ bytes long"):
            chat(client, response_format={"type": "no such type", "padding": long})
        assert chat(client, guided_choice=["a"], user=long).message.content == "a"

    @pytest.mark.parametrize(
        "constraint",
        [{"json": '{"properties":{"\\ud800":{"minLength":-1}}}'}, {"regex": "a\ud800"}],
    )
    def test_a_lone_surrogate_comes_back_as_an_escape(self, client, constraint):
        body = {"model": "tiny", "prompt": "Go:", "structured_outputs": constraint}
        with pytest.raises(openai.BadRequestError) as refused:
            client.post("/completions", content=json.dumps(body).encode(), cast_to=object)
        assert "\\ud800" in refused.value.body["message"]

    def test_the_responses_route_calls_tools(self, client):
        tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
        body = {"seed": 0, "logit_bias": {END: 50}}
        reply = client.responses.create(
            model="tiny", input=MESSAGES, tools=tools, tool_choice="required", extra_body=body
        )
        calls = [item for item in reply.output if item.type == "function_call"]
        assert calls
        for call in calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


class TestXmlFormatWithLora(EitherFormat):
    TRIGGER = ("<tool_call>", "\n<function=")

    @staticmethod
    def arguments(folder):
        write_lora(folder / "lora")
        adapter = f"--lora-modules=adapted={folder / 'lora'}"
        return ["--tool-call-parser=qwen3_coder", "--enable-lora", adapter]

    def test_a_lora_adapter(self, client, server):
        body = {"structured_outputs": {"regex": "[a-z]{20}"}, "temperature": 0}
        texts = {chat(client, model=model, **body).message.content for model in ("tiny", "adapted")}
        assert len(texts) == 2 and all(re.fullmatch("[a-z]{20}", text) for text in texts)

    def test_a_completion_whose_prompt_opens_reasoning_ends_with_its_answer(self, client, ids):
        ended = complete(client, prompt="<think>", logit_bias={END: 100}, logprobs=1)
        assert re.fullmatch("</think>[0-9]{2}", ended.text) and ended.finish_reason == "stop"
        assert ended.logprobs.tokens[0] == "</think>"
        stopped = complete(client, prompt="<think>", logit_bias={ids[";"]: 100}, stop=";")
        assert re.fullmatch(";+</think>[0-9]{2}", stopped.text)
        marker = ids["</think>"]
        with pytest.raises(openai.InternalServerError, match="still reasoning"):
            complete(client, prompt="<think>", logit_bias={END: 100}, stop_token_ids=[marker])

    def test_only_a_requests_own_close_on_limit_has_it_refused_for_its_budget(self, client):
        assert complete(client, max_tokens=1).finish_reason == "length"
        own = {"max_tokens": 1, "vllm_xargs": {"structgen_close_on_limit": True}}
        with pytest.raises(openai.BadRequestError, match="budget"):
            complete(client, **own)
        prefill = complete(client, kv_transfer_params={"do_remote_decode": True}, **own)
        assert prefill.finish_reason == "length"

    def test_describe_shows_the_model_its_constraint(self, client):
        def prompt(**options):
            schema = {"enum": ["a"], "description": "the lazy dog"}
            body = {"structured_outputs": {"json": schema}, "vllm_xargs": options, "max_tokens": 1}
            reply = client.chat.completions.create(
                model="tiny", messages=MESSAGES, extra_body=body | {"return_token_ids": True}
            )
            body = {"tokens": reply.prompt_token_ids}
            return client.post(f"{client.base_url}../detokenize", body=body, cast_to=object)[
                "prompt"
            ]

        assert prompt() == prompt(structgen_describe=False) == "Go.\n"
        assert re.search(r"(?s)the lazy dog.*Go\.\n$", prompt(structgen_describe=True))
        with pytest.raises(openai.BadRequestError, match="chat/completions"):
            complete(client, vllm_xargs={"structgen_describe": True})
