"""Constrained replies under each of vLLM's reasoning parsers, with thinking on and off."""

import json

import pytest

from tests.vllm.engines import slow
from tests.vllm.reasoners import NOT_RUN, REASONERS
from tests.vllm.scripted import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.vllm.test_replies import HERMES, call, formatted, tools

NOTE = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
ALWAYS = ("qwen3", "deepseek_v3", "minimax_m3", "mistral")


def test_the_table_has_every_parser(fresh):
    def names():
        from vllm.reasoning import ReasoningParserManager

        return ReasoningParserManager.list_registered()

    assert set(fresh(names)) <= {*REASONERS, *NOT_RUN}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in ALWAYS else slow) for name in REASONERS],
)
def model(request, launcher):
    name, reasoner = request.param, REASONERS[request.param]
    flags = (f"--reasoning-parser={name}", *reasoner.flags, *HERMES * (name == "qwen3"))
    with launcher.serve(*flags, write=reasoner.write) as server:
        yield Model(name, reasoner, server)


class Model:
    def __init__(self, name, reasoner, server):
        self.name, self.reasoner, self.server = name, reasoner, server
        self.answer = json.dumps({"note": f"from {reasoner.start} to {reasoner.end} here"})

    def thinks(self, rest, route=CHAT, **body):
        """The model thinks "Hm.", and then wants to write the rest."""
        reasoner = self.reasoner
        if not reasoner.thinks:
            pytest.skip("a constraint holds from this model's first token")
        opening, start = (reasoner.start, "") if reasoner.opens else ("", reasoner.start)
        return self._ask(f"{start}Hm.{rest}", reasoner.on, opening, route, body)

    def answers(self, text, route=CHAT, **body):
        reasoner = self.reasoner
        closed = reasoner.start + reasoner.end if reasoner.closed is None else reasoner.closed
        return self._ask(reasoner.lead + text, reasoner.off, closed, route, body)

    def _ask(self, writes, settings, opening, route, body):
        if settings := settings | ({"opening": opening} if opening else {}):
            body["chat_template_kwargs"] = settings
        if body.keys().isdisjoint({"tools", "guided_regex", "guided_json"}):
            body |= formatted(route, NOTE)
        ask = self.server.ask if "stream" in body else self.server.ask_both_ways
        return ask(writes, route, **body)


def test_an_answer_may_spell_the_markers(model):
    reply = model.thinks(model.reasoner.end + model.answer)
    assert reply.text == model.answer and not reply.cut
    assert reply.reasoning.removeprefix(model.reasoner.start).startswith("Hm.")


def test_a_blank_line_after_the_reasoning_is_no_part_of_the_answer(model):
    for stream in (False, True):
        rest = f"{model.reasoner.end}\n\nyes"
        assert model.thinks(rest, guided_regex="no|yes", stream=stream).text == "yes"


def test_with_thinking_off_the_first_token_is_constrained(model):
    reply = model.answers(model.answer)
    assert reply.text == model.answer and reply.reasoning in ("", model.reasoner.lead.strip())
    assert model.answers("Prose.", guided_regex="fine").text == "fine"


def test_a_model_that_would_end_while_it_reasons_still_answers(model):
    assert model.thinks("", guided_json={"const": 7}).text.strip() == "7"


def test_hiding_the_reasoning_keeps_the_answer(model):
    reply = model.thinks(model.reasoner.end + model.answer, include_reasoning=False)
    assert (reply.text, reply.reasoning) == (model.answer, "")


def test_the_other_routes_and_tool_calls(model):
    if model.name != "qwen3":
        pytest.skip("one parser will do")
    arguments = json.loads(model.answer)
    for route in (CHAT, RESPONSES, MESSAGES):
        reply = model.thinks(f"</think>\n\n{model.answer}", route)
        assert (reply.text, reply.reasoning) == (model.answer, "Hm.")
        offered = tools(route, act=NOTE)
        for before in ("</think>\n\n", "</think>", ""):
            reply = model.thinks(before + call("act", arguments), route, tools=offered)
            assert reply.parsed_calls() == [("act", arguments)] and reply.reasoning == "Hm."
        reply = model.answers(call("act", arguments), route, tools=offered)
        assert reply.parsed_calls() == [("act", arguments)]
    assert model.thinks("</think>\nyes", guided_regex=r"\nyes").text == "\nyes"


def test_a_completion_reasons_only_if_its_prompt_or_the_model_begins_to(model):
    if model.name != "qwen3":
        pytest.skip("one parser will do")

    def complete(writes, **body):
        reply = model.server.ask_both_ways(writes, COMPLETIONS, guided_regex="yes|no", **body)
        return reply.text, reply.told and reply.told["choices"][0]["answer_start"]

    assert complete("yes") == ("yes", None)
    assert complete("<think>Hm.</think>\n\nno") == ("<think>Hm.</think>\n\nno", 20)
    assert complete("Hm.</think>no", prompt="Go. <think>So,") == ("Hm.</think>no", 11)


def test_mistrals_parser_keeps_to_a_schema_that_is_not_strict(model):
    if model.name != "mistral":
        pytest.skip("only its parser writes a grammar")
    for body in ({}, {"tools": tools(act=NOTE)}):
        schema = {"const": {"a": 2}}
        for constraint in ({"guided_json": schema}, formatted(CHAT, schema)):
            reply = model.server.ask_both_ways('{"a": 1}', **body, **constraint)
            assert json.loads(reply.text) == {"a": 2}
