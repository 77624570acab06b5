"""What a client gets of a real server: under the overlap scheduler, on two ranks, with drafts."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest
from jsonschema import validate

from tests.bad_requests import moody_grammar
from tests.runtime.cases import CASES, END, NOTE
from tests.sglang.servers import serve
from tests.vllm.scripted import CHAT, COMPLETIONS, RESPONSES, RefusedError

SERVERS = {
    "overlap": (),
    "two ranks": ("--tp-size=2", "--disable-overlap-schedule"),
    "drafts": ("--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=6"),
}
DAYS = {"type": "integer", "minimum": 1, "maximum": 7}
WEATHER = {"name": "weather", "parameters": {"properties": {"days": DAYS}, "required": ["days"]}}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "now"})]


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    with serve(*SERVERS[request.param]) as started:
        yield started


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
    with pytest.raises(RefusedError, match=r"^400 .*stop_regex"):
        server.generate("", json_schema=schema, stop_regex="a")


def test_the_native_route_names_the_values_that_closing_cut(server):
    options = {"json_schema": json.dumps(NOTE), "custom_params": {"close_on_limit": True}}
    writes = '{"note": "' + "word " * 40
    reply = server.generate(writes, max_new_tokens=12, skip_special_tokens=False, **options)
    validate(json.loads(reply["text"]), NOTE)
    reason = reply["meta_info"]["finish_reason"]
    assert (reason["type"], reason["structgen"]) == ("length", {"steered": ["/note"]})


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
