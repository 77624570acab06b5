"""What a client gets of calls in markup, on a server that also reasons."""

import importlib.metadata
import json
import re

import pytest

from tests.tool_formats.support import record
from tests.vllm.scripted import CHAT, MESSAGES, RESPONSES
from tests.vllm.test_replies import MODE, TOOL_ROUTES, tools

FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser=qwen3_coder", "--reasoning-parser=qwen3")
THOUGHT = "<think>Hm.</think>\n\n"
TEXT = {"type": "string"}
EITHER = [record(v=TEXT, by={"const": "code"}), record(v={"type": "integer"}, by={"const": "row"})]
# A schema, the values as the model writes them, and as the client must get them.
CASES = [
    (record(), {}, {}),
    ({"additionalProperties": {"type": "integer"}}, {"apples": "3"}, {"apples": 3}),
    ({"oneOf": EITHER}, {"v": "42", "by": "code"}, {"v": "42", "by": "code"}),
    (record(a={"type": "boolean"}, b=TEXT), {"a": "True", "b": "null"}, {"a": True, "b": "null"}),
    (record(a=TEXT), {"a": " </think></tool_call>\n"}, {"a": " </think></tool_call>\n"}),
]
PATCH = 'start: "BEGIN\\n" LINE+ "END"\nLINE: /[+-][^\\n]*\\n/'


def call(values, opener="<tool_call>\n"):
    members = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"{opener}<function=act>\n{members}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def server(launcher):
    with launcher.serve(*FLAGS) as running:
        yield running


@pytest.mark.parametrize("route", TOOL_ROUTES)
def test_values_come_back_as_they_were_written(server, route):
    for schema, values, expected in CASES if route == CHAT else CASES[2::2]:
        text = f"{THOUGHT}I will.\n\n{call(values)}"
        reply = server.ask_both_ways(text, route, tools=tools(route, act=schema))
        assert (reply.reasoning, reply.text.lstrip()) == ("Hm.", "I will.")
        assert reply.parsed_calls() == [("act", expected)] and reply.told is None


def test_with_thinking_off_a_value_may_spell_its_end(server):
    schema, values, expected = CASES[-1]
    off = {"chat_template_kwargs": {"enable_thinking": False, "opening": "<think></think>"}}
    reply = server.ask_both_ways(call(values), tools=tools(act=schema), **off)
    assert (reply.reasoning, reply.parsed_calls()) == ("", [("act", expected)])


@pytest.mark.parametrize(
    "start", [f"{THOUGHT}<tool_call>\n", THOUGHT, "<think>Hm.<tool_call>\n"], ids=str
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_each_way_into_a_call_is_constrained(server, start, choice):
    body = {"tools": tools(act=MODE), "tool_choice": choice}
    reply = server.ask_both_ways(call({"mode": "read"}, start), **body)
    assert (reply.reasoning, reply.parsed_calls()) == ("Hm.", [("act", {"mode": "read"})])
    reply = server.ask(call({"mode": "erase"}, start), **body)
    assert reply.cut or reply.parsed_calls() == [("act", {"mode": "read"})]
    assert "erase" not in str(reply.calls)


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_a_call_that_is_cut_off_is_left_out(server, route):
    text = THOUGHT + call({"a": "one"}) + "\n" + call({"a": "and so on " * 30})
    reply = server.ask(text, route, tools=tools(route, act=record(a=TEXT)), max_tokens=70)
    assert reply.cut and reply.parsed_calls() == [("act", {"a": "one"})]
    assert "not finished" in reply.told["warnings"][0]


def test_a_custom_tool_follows_its_grammar(server):
    if importlib.metadata.version("vllm").startswith(("0.34.", "0.35.")):
        pytest.skip("this vLLM refuses a custom tool's grammar")
    form = {"type": "grammar", "syntax": "lark", "definition": PATCH}
    body = {"tools": [{"type": "custom", "name": "act", "format": form}], "tool_choice": "required"}
    patch = 'BEGIN\n+say "hi"\n-C:\\old\nEND'
    reply = server.ask_both_ways(THOUGHT + call({"input": patch}), RESPONSES, **body)
    assert reply.parsed_calls() == [("act", patch)]
    reply = server.ask(THOUGHT + call({"input": "???"}), RESPONSES, **body)
    assert reply.cut or re.fullmatch(r"BEGIN\n([+-].*\n)+END", json.loads(reply.calls[0][1]))
    cut = THOUGHT + call({"input": "BEGIN\n" + "+and so on\n" * 60})
    reply = server.ask_both_ways(cut, RESPONSES, **body)
    assert reply.cut and not reply.calls and "not finished" in reply.told["warnings"][0]


def test_an_indented_answer_loses_the_blank_line_before_it_as_any_other_does(server):
    for answer in ("No.", "    return 1"):
        assert server.ask_both_ways(THOUGHT + answer, tools=tools(act=MODE)).text == answer


@pytest.mark.parametrize("mention", ["<tool_call>\nor\n\nnot", "<tool_call>"])
def test_reasoning_that_only_mentions_the_opener_starts_no_call(server, mention):
    body, thought = {"tools": tools(act=MODE)}, f"Use {mention}"
    reply = server.ask_both_ways(f"<think>{thought}</think>\n\nNo.", **body)
    assert (reply.reasoning, reply.text, reply.calls) == (thought, "No.", [])
    reply = server.ask_both_ways(f"<think>{thought}.{call({'mode': 'read'})}", **body)
    assert (reply.reasoning, reply.parsed_calls()) == (f"{thought}.", [("act", {"mode": "read"})])


def test_ignore_eos_holds_for_text_beside_tools(server):
    text, body = THOUGHT + call({"mode": "read"}), {"tools": tools(act=MODE), "ignore_eos": True}
    reply = server.ask(text, max_tokens=40, **body)
    assert reply.cut and reply.parsed_calls() == [("act", {"mode": "read"})]
    assert not server.ask(f"{THOUGHT}No. Yes", stop=".", **body).cut
    assert not server.ask(text, tool_choice="required", **body).cut
