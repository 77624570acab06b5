"""What a client gets of a real server: under the overlap scheduler, on two ranks, with drafts."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version

import pytest
from jsonschema import validate

from tests.bad_requests import moody_grammar
from tests.runtime.cases import CASES, END, NOTE
from tests.sglang.servers import serve
from tests.tool_formats.support import record
from tests.vllm.scripted import BODIES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, SAID, RefusedError

SERVERS = {
    "overlap": (),
    "two ranks": ("--tp-size=2", "--disable-overlap-schedule"),
    "drafts": ("--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=6"),
}
DAYS = {"type": "integer", "minimum": 1, "maximum": 7}
WEATHER = {"name": "weather", "parameters": record(days=DAYS)}
MISSPELLED = record(note={"type": "string", "maxlength": 9})
WRITE = {"name": "write", "parameters": NOTE}
ROUTES = (CHAT, RESPONSES, MESSAGES)
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "now"})]


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    with serve(*SERVERS[request.param]) as started:
        yield started


@pytest.fixture(scope="module")
def front_end(server):
    """What happens in the routes alone is the same on every server."""
    if server.flags:
        pytest.skip("the first server shows it")
    return server


def asking_for(route, schema):
    form = {"type": "json_schema", "schema": schema}
    if route == RESPONSES:
        return {"text": {"format": form | {"name": "answer"}}}
    if route == MESSAGES:
        return {"output_config": {"format": form}}
    return {"response_format": as_format(schema)}


def offering(route, *functions):
    if route == MESSAGES:
        return [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    return [{"type": "function", **({"function": f} if route == CHAT else f)} for f in functions]


def thinking(route):
    if route == MESSAGES:
        return {"thinking": {"type": "adaptive"}}
    return {"chat_template_kwargs": {"thinking": True}}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def ask(server, case):
    options = dict(case.constraint)
    if "json" in options:
        body = {"response_format": as_format(options.pop("json"))}
    else:
        body = {"regex": options.pop("regex", None) or "|".join(options.pop("choice"))}
    body["chat_template_kwargs"] = {"thinking": case.reasoning is not None}
    body["custom_params"] = {"structgen": options}
    return server.ask_both_ways(case.writes, **body, **case.settings)


@pytest.mark.parametrize("name", CASES)
def test_a_case_of_every_host(server, name):
    if (case := CASES[name]).refused:
        with pytest.raises(RefusedError, match=f"^400 .*{case.refused}"):
            ask(server, case)
    elif case.steered:
        reply = ask(server, case)
        assert reply.cut and re.fullmatch(case.text, reply.text, re.DOTALL)
        assert reply.reasoning.startswith(case.reasoning or "")
    else:
        reply = ask(server, case)
        assert (reply.reasoning, reply.text, reply.cut) == (case.reasoning or "", case.text, False)


def test_each_kind_on_the_native_route(server):
    structure = {"begin": "<n>", "schema": DAYS, "end": "</n>"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["<n>"]}
    for kind, writes, pattern in [
        ({"json_schema": json.dumps(DAYS)}, "9", "[1-7]"),
        ({"json_schema": "$$ANY$$"}, "[1]", r"\[1\]"),
        ({"regex": "[a-c]{2}"}, "abc", "ab"),
        ({"ebnf": 'root ::= "(" root ")" | "x"'}, "((x)))", r"\(\(x\)\)"),
        ({"structural_tag": json.dumps(tag)}, "So <n>3</n>.", r"So <n>3</n>\."),
    ]:
        reply = server.generate(writes, **kind)
        assert re.fullmatch(pattern, reply["text"]), kind
        assert reply["meta_info"]["finish_reason"]["type"] == "stop"


def test_the_other_openai_routes(server):
    assert server.ask_both_ways("abc", COMPLETIONS, regex="[a-c]{2}").text == "ab"
    text = {"format": {"type": "json_schema", "name": "answer", "schema": NOTE}}
    assert server.ask_both_ways('{"note": "a"}', RESPONSES, text=text).text == '{"note": "a"}'
    tools = [{"type": "function", **WEATHER}]
    reply = server.ask_both_ways(call("weather", '{"days": 3}'), RESPONSES, tools=tools)
    assert reply.parsed_calls() == [("weather", {"days": 3})]


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_is_a_400_with_its_pointer(server, stream):
    schema = {"properties": {"a": {"$ref": "other.json"}}}
    with pytest.raises(RefusedError, match=r"^400 .*/properties/a/\$ref"):
        server.ask("", CHAT, stream, response_format=as_format(schema))


def test_options(server):
    schema, writes = json.dumps(NOTE), '{"note": "a", "b": 1}'
    more = {"structgen": {"extra_keys": True}}
    assert server.generate(writes, json_schema=schema, custom_params=more)["text"] == writes
    assert json.loads(server.generate(writes, json_schema=schema)["text"]) == {"note": "a"}
    with pytest.raises(RefusedError, match=r"^400 .*no option 'extra'"):
        server.generate("", json_schema=schema, custom_params={"structgen": {"extra": True}})
    with pytest.raises(RefusedError, match=r"^400 .*'confidence' does not work"):
        server.generate("", json_schema=schema, custom_params={"structgen_confidence": True})


@pytest.mark.parametrize("route", [*ROUTES, COMPLETIONS])
def test_no_field_of_another_server_is_ignored(front_end, route):
    ask, writes = partial(front_end.ask, route=route), '{"note": "a", "b": 1}'
    for body in (
        {"guided_json": NOTE},
        {"json_schema": json.dumps(NOTE), "response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_object", "schema": NOTE}},
    ):
        assert ask(writes, **body).text == '{"note": "a"}'
    for options in ({"vllm_xargs": {"structgen_extra_keys": True}}, {"extra_keys": True}):
        assert ask(writes, structured_outputs={"json": NOTE}, **options).text == writes
    assert ask("abc", regex="[a-c]{2}").text == "ab"
    assert ask("a (b.) c", structured_outputs={"choice": ["a (b.)", "+"]}).text == "a (b.)"
    assert ask("a", guided_choice=[""]).text == ""
    for body, reason in [
        ({"guided_json": DAYS, **asking_for(route, NOTE)}, "takes one constraint"),
        ({"extra_body": {"guided_json": NOTE}}, "belongs at the top level"),
        ({"guided_choice": "a"}, "must be a list"),
        ({"functions": [WEATHER]}, "use tools"),
    ]:
        with pytest.raises(RefusedError, match=f"^400 .*{reason}"):
            ask("", **body)


def test_a_constraint_is_served_as_it_was_written(front_end):
    schema = record(strict={"const": 2**70 + 1})
    writes = json.dumps(value := {"strict": 2**70 + 1})
    for form in (as_format(schema), {"type": "json_schema", "schema": schema}):
        reply = front_end.ask(writes, response_format=form)
        assert (reply.text, reply.told) == (writes, None)
    for route in ROUTES:
        tools = offering(route, {"name": "big", "parameters": schema})
        reply = front_end.ask(call("big", writes), route, tools=tools)
        assert reply.parsed_calls() == [("big", value)]
    tag = {"type": "structural_tag", "triggers": ["<n>"], "stop_after_first": True}
    tag["structures"] = [{"begin": "<n>", "schema": DAYS, "end": "</n>"}]
    assert front_end.ask("<n>1</n><n>2</n>", response_format=tag).text == "<n>1</n>"


def test_a_special_token_that_the_constraint_names_stays_in_the_text(server):
    text = "a<|im_start|>b"
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": text}}
    assert server.ask_both_ways(text, response_format=tag).text == text
    assert server.generate(text, ebnf='root ::= "a" <|im_start|> "b"')["text"] == text


def test_a_stop_string_that_closes_a_call_ends_the_reply_after_it(server):
    body = {"tools": TOOLS, "stop": ["</tool_call>"]}
    reply = server.ask_both_ways(call("now", "{}") + " And so on.", **body)
    assert (reply.text, reply.parsed_calls()) == ("", [("now", {})])
    assert server.ask_both_ways("No call.", **body).text == "No call."


def test_a_stop_regex_counts_only_at_a_valid_end(server):
    body = {"regex": r"\(.*\)[a-z0-9 ]*"}
    assert server.ask_both_ways("(a 1) b 2 c", stop_regex=r"\d", **body).text == "(a 1) b 2"
    assert server.ask_both_ways("(a b) c b d", stop_regex="b", **body).text == "(a b) c "
    assert server.ask_both_ways("So 1 and 2", stop_regex=r"\d", tools=TOOLS).text == "So 1"
    reply = server.ask_both_ways(call("weather", '{"days": 3}'), stop_regex=r"\d", tools=TOOLS)
    assert reply.parsed_calls() == [("weather", {"days": 3})]


def test_the_native_route_names_the_values_that_closing_cut(server):
    options = {"json_schema": json.dumps(NOTE), "custom_params": {"close_on_limit": True}}
    writes = '{"note": "' + "word " * 40
    reply = server.generate(writes, max_new_tokens=12, skip_special_tokens=False, **options)
    validate(json.loads(reply["text"]), NOTE)
    assert reply["meta_info"]["finish_reason"]["type"] == "length"
    assert reply["meta_info"]["structgen"] == {"steered": ["/note"]}


def test_each_of_several_choices_is_closed_and_named(server):
    body = {"response_format": as_format(NOTE), "structgen": {"close_on_limit": True}}
    reply = server.ask_both_ways('{"note": "' + "word " * 40, n=2, max_tokens=12, **body)
    validate(json.loads(reply.text), NOTE)
    assert reply.told == {"choices": [{"index": i, "steered": ["/note"]} for i in (0, 1)]}


def test_a_stop_string_of_several_tokens(server):
    body = {"regex": "a;;;b[a-z; ]*", "stop": ["; then", ";;;"]}
    assert server.ask_both_ways("a;;;bc; then d", **body).text == "a;;;bc"
    assert server.ask_both_ways("a;;;bc; then d", no_stop_trim=True, **body).text == "a;;;bc; then"
    assert server.ask_both_ways("; then d", regex="[a-z; ]*", stop=[";"]).text == ""


def test_tools_that_are_not_strict_are_enforced_under_auto(server):
    reply = server.ask_both_ways("Hm. " + call("weather", '{"days": 35}'), tools=TOOLS)
    assert reply.text.startswith("Hm.") and reply.parsed_calls() == [("weather", {"days": 3})]
    assert server.ask_both_ways("No call.", tools=TOOLS).text == "No call."


def test_parallel_required_and_named_calls(server):
    both = call("weather", '{"days": 3}') + "\n" + call("now", "{}")
    expected = [("weather", {"days": 3}), ("now", {})]
    for body, calls in [
        ({}, expected),
        ({"tool_choice": "required"}, expected),
        ({"parallel_tool_calls": False}, expected[:1]),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, expected[:1]),
    ]:
        assert server.ask_both_ways(both, tools=TOOLS, **body).parsed_calls() == calls


def test_a_call_after_reasoning(server):
    body = {"tools": TOOLS, "tool_choice": "required", "chat_template_kwargs": {"thinking": True}}
    for between in (END, f"{END}\n\n", ""):
        reply = server.ask_both_ways(f"Hm.{between}{call('now', '{}')}", **body)
        assert (reply.reasoning, reply.parsed_calls()) == ("Hm.", [("now", {})])


def test_reasoning_may_mention_a_call(server):
    thought = "I need no <tool_call> for this one."
    reply = server.ask_both_ways(f"{thought}{END}No.", tools=TOOLS, **thinking(CHAT))
    assert (reply.reasoning, reply.text, reply.calls) == (thought, "No.", [])


def test_ignore_eos_holds_in_free_text_beside_tools(front_end):
    assert front_end.ask("No.", tools=TOOLS, ignore_eos=True, max_tokens=8).cut
    assert front_end.ask("ab", regex="ab?", ignore_eos=True).text == "ab"


def test_a_fault_on_one_rank_ends_only_its_request(server):
    """The others in the batch cannot write the word that plants it."""
    writes = "so FAULT" + " and on" * 9
    with ThreadPoolExecutor() as pool:
        server.script.write_text(writes)

        def generate(**params):
            body = {"text": "Go on.", "sampling_params": {"temperature": 0} | params}
            return pool.submit(lambda: json.loads(server.fetch("/generate", body)))

        others = [generate(regex="[a-z]{80}", max_new_tokens=99), generate(max_new_tokens=30)]
        with pytest.raises(RefusedError, match=r"^500 .*the matcher failed"):
            generate(regex="[A-Za-z ]+").result()
        constrained, free = (each.result() for each in others)
    assert re.fullmatch("[a-z]{80}", constrained["text"])
    assert free["meta_info"]["finish_reason"]["type"] != "abort"
    assert server.generate("ab", regex="ab")["text"] == "ab"


@pytest.mark.parametrize("mood", ["NAP", "HANG", "ABORT"])
def test_masks_that_are_slow_or_never_come_end_their_request(server, mood):
    options = {"structgen": {"backend": "moody"}}
    with pytest.raises(RefusedError, match=r"^500 .*the matcher failed"):
        server.generate("a1" * 99, ebnf=moody_grammar(mood), custom_params=options)
    assert server.generate("ab", regex="ab")["text"] == "ab"


def test_drafts_are_taken(server):
    writes = json.dumps({"note": "one two three four five six seven eight"})
    reply = server.generate(writes, json_schema=json.dumps(NOTE))
    assert reply["text"] == writes
    if steps := reply["meta_info"].get("spec_verify_ct"):
        assert reply["meta_info"]["completion_tokens"] > 3 * steps


def test_random_samples_are_valid(server):
    schema = {"type": "array", "items": DAYS, "uniqueItems": True, "minItems": 3}
    body = {"model": "scripted", "prompt": "Go on.", "n": 6, "max_tokens": 200, "stop": [","]}
    server.script.write_text("")
    reply = json.loads(server.fetch("/v1/completions", body | {"json_schema": json.dumps(schema)}))
    for choice in reply["choices"]:
        validate(json.loads(choice["text"]), schema)
    assert len(reply["choices"]) == 6


def test_a_backend_that_is_too_old_beside_sglang_says_so(server):
    if not version("outlines-core").startswith("0.1."):
        pytest.skip("outlines-core is not SGLang's")
    with pytest.raises(RefusedError, match=r"^400 .*needs outlines-core 0\.2\.14"):
        server.generate("", regex="a+", custom_params={"structgen": {"backend": "outlines"}})


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("thought", ["", "Hm, é."])
def test_an_answer_that_spells_markers_comes_whole(server, route, thought):
    value = {"note": f"é <think>a{END}b <tool_call>"}
    text, before = json.dumps(value, ensure_ascii=False), thought and f"{thought}{END}\n\n"
    body = thinking(route) if thought else {}
    for tools in ({}, {"tools": offering(route, WRITE)}):
        reply = server.ask_both_ways(before + text, route, **asking_for(route, NOTE) | body | tools)
        assert (reply.reasoning, reply.text, reply.calls) == (thought, text, [])
    reply = server.ask_both_ways(before + call("write", text), route, **body | tools)
    assert (reply.reasoning, reply.text, reply.parsed_calls()) == (thought, "", [("write", value)])


def test_a_thought_that_was_not_asked_for_is_still_reasoning(front_end):
    reply = front_end.ask_both_ways(f"<think>Hm.{END}{call('now', '{}')}", tools=TOOLS)
    assert (reply.reasoning, reply.parsed_calls()) == ("Hm.", [("now", {})])
    assert front_end.ask_both_ways("<", tools=TOOLS).text == "<"


def test_the_native_route_says_where_the_answer_starts(server):
    server.script.write_text(f"Hm.{END}\n\nab")
    params = {"temperature": 0, "regex": "ab"}
    body = {"text": "Go on.", "require_reasoning": True, "sampling_params": params}
    reply = json.loads(server.fetch("/generate", body))
    assert reply["text"][reply["meta_info"]["structgen"]["answer_start"] :] == "ab"


@pytest.mark.parametrize("route", [*ROUTES, COMPLETIONS])
def test_every_route_takes_options_and_tells_what_is_not_enforced(front_end, route):
    writes, body = '{"note": "a", "b": 1}', asking_for(route, MISSPELLED)
    for options in ({"custom_params": {"extra_keys": True}}, {"structgen": {"extra_keys": True}}):
        reply = front_end.ask_both_ways(writes, route, **body, **options)
        assert (
            reply.text == writes
            and "/properties/note/maxlength: not enforced" in reply.told["warnings"][0]
        )
    limit = {"max_output_tokens" if route == RESPONSES else "max_tokens": 2}
    cut = front_end.ask_both_ways(writes, route, **body, **limit)
    assert cut.cut and cut.told == reply.told
    assert front_end.ask_both_ways(writes, route, **asking_for(route, NOTE)).told is None
    with pytest.raises(RefusedError, match=r"^400 .*no option 'extra'"):
        front_end.ask("", route, structgen_extra=True, **body)


def test_a_stored_response_keeps_its_warnings(front_end):
    body = {"model": "scripted"} | BODIES[RESPONSES] | asking_for(RESPONSES, MISSPELLED)
    reply = json.loads(front_end.fetch("/v1/responses", body | {"max_output_tokens": 3}))
    stored = json.loads(front_end.fetch(f"/v1/responses/{reply['id']}"))
    assert stored["structgen"] == reply["structgen"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_call_may_stand_beside_a_response_format(front_end, route):
    body = {"tools": offering(route, WEATHER), **asking_for(route, NOTE)}
    forced = {"tool_choice": {"type": "any"} if route == MESSAGES else "required"}
    for choice in ({}, forced):
        reply = front_end.ask_both_ways(call("weather", '{"days": 3}'), route, **body, **choice)
        assert (reply.text, reply.parsed_calls()) == ("", [("weather", {"days": 3})])
    assert front_end.ask_both_ways('{"note": "a", "b": 1}', route, **body).text == '{"note": "a"}'


def test_a_call_may_stand_beside_a_regex_or_a_grammar(front_end):
    for kind in ({"regex": "[a-c]{2}"}, {"ebnf": 'root ::= "ab"'}):
        assert front_end.ask_both_ways("abc", tools=TOOLS, **kind).text == "ab"
        assert front_end.ask_both_ways(call("now", "{}"), tools=TOOLS, **kind).calls


@pytest.mark.parametrize("route", ROUTES)
def test_options_and_warnings_of_tools(front_end, route):
    pair = {"name": "pair", "parameters": record(a=DAYS, b={"type": "integer", "max": 3})}
    writes, tools = call("pair", '{"b": 1, "a": 2}'), offering(route, pair)
    reply = front_end.ask_both_ways(writes, route, tools=tools)
    assert reply.calls == [["pair", '{"b": 1, "a": 2}']]
    assert re.search("'pair'.*/properties/b/max", reply.told["warnings"][0])
    reply = front_end.ask_both_ways(writes, route, tools=tools, structgen_key_order="declared")
    assert list(reply.parsed_calls()[0][1]) == ["a", "b"]


def test_a_custom_tool_keeps_to_its_grammar(front_end):
    form = {"type": "grammar", "syntax": "regex", "definition": "[a-c]{2}"}
    tools = [{"type": "custom", "name": "code", "format": form}]
    reply = front_end.ask_both_ways(call("code", '{"input": "abc"}'), RESPONSES, tools=tools)
    assert reply.parsed_calls() == [("code", "ab")]


def test_calls_that_no_row_holds_are_checked(front_end):
    structure = {"begin": "<n>", "schema": DAYS, "end": "</n>"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["<n>"]}
    writes = call("weather", '{"days": 35}')
    reply = front_end.ask_both_ways(writes, tools=TOOLS, response_format=tag)
    assert "'weather' was called with arguments that do not" in reply.told["warnings"][0]


def test_a_call_that_is_cut_off_is_told(front_end):
    for stream in (False, True):
        writes = call("write", '{"note": "' + "word " * 40)
        reply = front_end.ask(writes, CHAT, stream, tools=offering(CHAT, WRITE), max_tokens=25)
        assert reply.cut and "ends inside a tool call" in reply.told["warnings"][0]


def test_describe_adds_to_the_prompt(front_end):
    def prompt_tokens(path, **more):
        body = {"model": "scripted", "max_tokens": 1, "response_format": as_format(NOTE)}
        return json.loads(front_end.fetch(path, body | more))["usage"]["prompt_tokens"]

    chat = partial(prompt_tokens, "/v1/chat/completions", messages=SAID)
    assert chat(custom_params={"structgen": {"describe": True}}) > chat() + 5
    with pytest.raises(RefusedError, match=r"^400 .*'describe' works only on"):
        prompt_tokens("/v1/completions", prompt="Go on.", structgen_describe=True)
    body = {"tools": offering(MESSAGES, WEATHER), **asking_for(MESSAGES, NOTE)}
    writes = call("weather", '{"days": 3}')
    reply = front_end.ask_both_ways(writes, MESSAGES, structgen_describe=True, **body)
    assert (reply.parsed_calls(), reply.told) == ([("weather", {"days": 3})], None)


def test_the_format_of_ollamas_routes_is_enforced(front_end):
    front_end.script.write_text('{"note": "a", "b": 1}')
    body = {
        "model": "scripted",
        "format": MISSPELLED,
        "options": {"temperature": 0, "num_predict": 50},
    }
    reply = json.loads(front_end.fetch("/api/chat", body | {"messages": SAID, "stream": False}))
    assert reply["message"]["content"] == '{"note": "a"}' and reply["structgen"]["warnings"]
    lines = front_end.fetch("/api/generate", body | {"prompt": "Go on."}).splitlines()
    assert "".join(json.loads(line)["response"] for line in lines) == '{"note": "a"}'
    body |= {"prompt": "Go on.", "options": {"num_predict": 2}}
    assert "cut off by num_predict" in front_end.fetch("/api/generate", body)


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES, COMPLETIONS])
def test_a_refusal_on_the_other_routes_has_its_pointer(front_end, route):
    body = asking_for(route, {"type": "object", "properties": {"a": {"$ref": "other.json"}}})
    with pytest.raises(
        RefusedError, match=r"^400 .*/properties/a/\$ref.*structgen.strict to false"
    ):
        front_end.ask("", route, **body)
    try:  # A stream that has begun can only end with an error.
        events = front_end.fetch(
            f"/v1/{route}", BODIES[route] | body | {"model": "scripted", "stream": True}
        )
    except RefusedError as error:
        events = str(error)
    assert "at /properties/a/$ref" in events
