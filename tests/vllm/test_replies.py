"""What a client gets from a server with default flags, when the model follows a script."""

import json
import re

import pytest

from tests.vllm.scripted import CHAT, COMPLETIONS, MESSAGES, RESPONSES, SAID, RefusedError

HERMES = ("--enable-auto-tool-choice", "--tool-call-parser=hermes")
TOOL_ROUTES = (CHAT, RESPONSES, MESSAGES)
MODE = {
    "type": "object",
    "properties": {"mode": {"enum": ["read"]}},
    "required": ["mode"],
    "additionalProperties": False,
}
READ = {"mode": "read"}
WORD = {"const": "ok"}
QUOTED = {"type": "string", "x-quote": True, "minLength": 3}
UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "string", "pattern": r"(.)\1"}}}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tools(route=CHAT, **schemas):
    """As each route's clients send them by default: not marked strict."""
    if route == MESSAGES:
        return [{"name": name, "input_schema": schema} for name, schema in schemas.items()]
    functions = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    if route == RESPONSES:
        return [{"type": "function", "strict": None, **function} for function in functions]
    return [{"type": "function", "function": function} for function in functions]


def formatted(route, schema):
    if route == MESSAGES:
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    if route == RESPONSES:
        return {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    return {"response_format": form}


@pytest.fixture(scope="module")
def server(launcher):
    with launcher.serve(*HERMES) as running:
        yield running


@pytest.mark.parametrize("route", TOOL_ROUTES)
def test_a_tool_that_is_not_strict_is_enforced(server, route):
    for wanted in (call("act", {"mode": "erase"}), call("invented", READ)):
        reply = server.ask_both_ways(wanted, route, tools=tools(route, act=MODE))
        assert reply.parsed_calls() == [("act", READ)] and reply.told is None


@pytest.mark.parametrize("route", TOOL_ROUTES)
def test_tools_stay_callable_beside_a_format(server, route):
    body = {"tools": tools(route, act=MODE)} | formatted(route, WORD)
    assert server.ask_both_ways(call("act", READ), route, **body).parsed_calls() == [("act", READ)]
    assert json.loads(server.ask_both_ways("Prose.", route, **body).text) == "ok"


@pytest.mark.parametrize(
    "schema", [None, {}, {"type": "object", "properties": {}, "title": "now", "required": []}]
)
def test_a_tool_with_no_arguments_gets_none(server, schema):
    for choice in ("auto", {"type": "function", "function": {"name": "now"}}):
        body = {"tools": tools(now=schema), "tool_choice": choice}
        reply = server.ask_both_ways(call("now", {"zone": "CET"}), **body)
        assert reply.parsed_calls() == [("now", {})]


@pytest.mark.parametrize("route", TOOL_ROUTES)
def test_a_calls_closer_as_a_stop_string_ends_the_reply(server, route):
    body = {"stop_sequences" if route == MESSAGES else "stop": ["</tool_call>"]}
    writes = call("act", READ) + "\nObservation: invented"
    reply = server.ask_both_ways(writes, route, tools=tools(route, act=MODE), **body)
    assert (reply.parsed_calls(), reply.text) == ([("act", READ)], "")


def test_a_tools_schema_may_stand_under_its_mcp_name(server):
    offered = [{"type": "function", "function": {"name": "act", "input_schema": MODE}}]
    assert server.ask(call("act", READ), tools=offered).parsed_calls() == [("act", READ)]


def test_an_object_that_says_it_is_free_stays_free(server):
    empty = {"type": "object", "properties": {}}
    for schema, arguments in (
        ({"type": "object", "properties": {"more": empty}}, {"more": {"a": 1}}),
        (empty | {"additionalProperties": True}, {"a": 1}),
    ):
        reply = server.ask(call("act", arguments), tools=tools(act=schema))
        assert reply.parsed_calls() == [("act", arguments)]


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_allowed_tools(server, route):
    def ask(writes, mode, name="act"):
        choice = {"mode": mode, "tools": [{"type": "function", "name": name}]}
        if route == CHAT:
            choice["tools"] = [{"type": "function", "function": {"name": name}}]
            choice = {"allowed_tools": choice}
        body = {"tools": tools(route, other=MODE, act=MODE)}
        return server.ask(writes, route, tool_choice={"type": "allowed_tools", **choice}, **body)

    for mode in ("auto", "required"):
        assert ask(call("other", READ), mode).parsed_calls() == [("act", READ)]
    assert ask("I would rather chat.", "auto").text == "I would rather chat."
    assert ask("No.", "required").parsed_calls() == [("act", READ)]
    with pytest.raises(RefusedError, match=r"^400 .*'missing', which is not among the tools"):
        ask("", "auto", "missing")


SPELLINGS = [
    {"guided_json": WORD},
    {"guided_choice": ['"ok"']},
    {"json_schema": WORD},
    {"grammar": r'root ::= "\"ok\""'},
    {"ebnf": r'root ::= "\"ok\""'},
    {"regex": '"ok"'},
    {"format": WORD},
    {"structural_tag": json.dumps({"format": {"type": "json_schema", "json_schema": WORD}})},
    {"response_format": {"type": "json_object", "schema": WORD}},
    {"response_format": {"type": "json_object", "value": WORD}},
    {"response_format": {"type": "json_object"}, "structured_outputs": {"json": WORD}},
    {"output_format": {"type": "json_schema", "schema": WORD}},
    *(formatted(route, WORD) for route in TOOL_ROUTES),
]


@pytest.mark.parametrize("route", [*TOOL_ROUTES, COMPLETIONS])
def test_a_constraint_is_served_in_any_servers_spelling(server, route):
    for body in SPELLINGS:
        if route == MESSAGES and "const" not in str(body).replace(r'"const\"', ""):
            with pytest.raises(RefusedError, match=r"^400 .*output_config\.format"):
                server.ask("Prose.", route, **body)
        elif route != MESSAGES or "structural_tag" not in body:
            assert server.ask("Prose.", route, **body).text.strip() == '"ok"', body


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (CHAT, {"functions": [{"name": "f"}]}, "use tools and tool_choice"),
        (CHAT, {"functions": [{"name": "f"}], "function_call": {"name": "f"}}, "tool_choice"),
        (CHAT, {"use_beam_search": True, "guided_regex": "a"}, "beam search"),
        (CHAT, {"use_beam_search": True, "tools": tools(act=MODE)}, "beam search"),
        (COMPLETIONS, {"use_beam_search": True, **formatted(CHAT, WORD)}, "beam search"),
        (COMPLETIONS, {"tools": tools(act=MODE), "tool_choice": "required"}, "/v1/chat/"),
        (CHAT, {"extra_body": {"guided_json": WORD}}, "top level"),
        (CHAT, {"structured_outputs": {"json": MODE}, **formatted(CHAT, WORD)}, "one constraint"),
        (CHAT, {"grammar": {"type": "json"}}, "grammar: .*string"),
        (CHAT, {"regex": "a", "key_order": "up"}, "key_order"),
        (CHAT, {"regex": "a", "structgen_colour": 1}, "no option 'colour'"),
        (RESPONSES, {"tool_choice": {"type": "web_search_preview"}}, "cannot be forced"),
    ],
)
def test_what_is_not_served_is_refused_with_a_way_forward(server, route, body, words):
    with pytest.raises(RefusedError, match=f"^400 .*{words}"):
        server.ask("Prose.", route, **body)


def test_fields_that_ask_for_nothing_change_nothing(server):
    body = {"grammar": "", "json_schema": None, "functions": [], "extra_body": {}, "format": "x"}
    body |= {"backend": "redis", "source": {"app": 1}, "strict": "paranoid"}
    assert server.ask("Prose.", **body).text == "Prose."
    assert server.ask("Prose.", use_beam_search=True, max_tokens=2).cut


def test_an_option_counts_wherever_it_stands(server):
    quoted = formatted(CHAT, QUOTED)
    for route, body in (
        (CHAT, quoted | {"source": "abc"}),
        (CHAT, quoted | {"structgen": {"source": "abc"}}),
        (COMPLETIONS, quoted | {"structgen_source": "abc"}),
        (RESPONSES, {"structured_outputs": {"json": QUOTED, "source": "abc"}}),
        (MESSAGES, formatted(MESSAGES, QUOTED) | {"source": "abc"}),
    ):
        assert json.loads(server.ask('"xyz"', route, **body).text) == "abc", body
    told = server.ask('"ok"', confidence=True, **formatted(CHAT, WORD)).told
    assert told["choices"][0]["fields"][""]["probability"] == pytest.approx(1)
    batch = {"messages": [SAID], "structured_outputs": {"json": QUOTED, "source": "abc"}}
    reply = json.loads(server.fetch("/v1/chat/completions/batch", batch))
    assert json.loads(reply["choices"][0]["message"]["content"]) == "abc"


def test_counting_tokens_still_takes_tools(server):
    body = {"model": "scripted", "messages": SAID, "tools": tools(MESSAGES, act=MODE)}
    assert json.loads(server.fetch("/v1/messages/count_tokens", body))["input_tokens"] > 0


def warned(server):
    return float(
        re.search(r"^structgen:warned_replies_total\S* (.*)", server.fetch("/metrics"), re.M)[1]
    )


@pytest.mark.parametrize("route", TOOL_ROUTES)
def test_each_client_is_told_what_was_not_enforced(server, route):
    before = warned(server)
    reply = server.ask_both_ways(call("act", {}), route, tools=tools(route, act=UNENFORCEABLE))
    (warning,) = reply.told["warnings"]
    assert "'act'" in warning and "/properties/a/pattern" in warning
    assert warned(server) == before + 2


@pytest.mark.parametrize("route", [*TOOL_ROUTES, COMPLETIONS])
def test_a_client_is_told_which_values_were_steered(server, route):
    schema = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
    body = formatted(route, schema) | {"close_on_limit": True}
    body["max_output_tokens" if route == RESPONSES else "max_tokens"] = 12
    reply = server.ask_both_ways(json.dumps({"note": "and so on " * 9}), route, **body)
    assert reply.cut and json.loads(reply.text)["note"].startswith("and so")
    assert reply.told == {"choices": [{"index": 0, "steered": ["/note"]}]}


class TestWithFlags:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, launcher):
        closing = json.dumps({"structgen": {"close_on_limit": True}})
        flags = (*HERMES, "--tool-strict-level=auto", "--additional-config", closing)
        with launcher.serve(*flags) as running:
            yield running

    def test_an_explicit_strict_level_wins(self, server):
        reply = server.ask(call("act", {"mode": "erase"}), tools=tools(act=MODE))
        assert reply.parsed_calls() == [("act", {"mode": "erase"})]

    def test_a_servers_default_closes_an_answer_and_never_a_call(self, server):
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        arguments = {"path": "/home/ada/project" + "/build/cache" * 9}
        body = {"tools": tools(delete=schema), "tool_choice": "required", "max_tokens": 30}
        cut = server.ask(call("delete", arguments), **body)
        assert cut.cut and not cut.calls
        asked_for = server.ask(call("delete", arguments), close_on_limit=True, **body)
        assert asked_for.cut and asked_for.parsed_calls()[0][0] == "delete"
        answer = server.ask(json.dumps(arguments), max_tokens=15, **formatted(CHAT, schema))
        assert answer.cut and json.loads(answer.text)["path"].startswith("/home")


def test_a_release_that_does_not_fit_never_gives_free_text_for_a_constraint(launcher):
    def drift():
        import vllm
        from vllm.v1.core.sched.scheduler import Scheduler

        vllm.__version__ = "0.99.0"
        original = Scheduler.finish_requests
        Scheduler.finish_requests = lambda self, *args, **kwargs: original(self, *args, **kwargs)

    with launcher.serve(before=drift) as server:
        assert "vLLM's own backends will serve" in server.log()
        assert server.ask("Prose.", **formatted(CHAT, WORD)).text.strip() == '"ok"'
        for route in (*TOOL_ROUTES, COMPLETIONS):
            for body in (
                {"guided_json": WORD},
                formatted(route, WORD) | {"vllm_xargs": {"structgen_close_on_limit": True}},
                {"structured_outputs": {"json": WORD, "structgen_source": "a"}},
            ):
                with pytest.raises(RefusedError, match=r"^400 .*does not fit this server's"):
                    server.ask("Prose.", route, stream=True, **body)
