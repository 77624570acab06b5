"""vLLM's parser classes with the plugin in front of them, in one process and with no server."""

import json

from tests.tool_formats.support import record, written
from tests.vllm import families
from tests.vllm.families import CALLS, ORDINARY, Parsers, request_with, without_ids

AS_JSON = {"response_format": {"type": "json_object"}}


def test_every_parser_has_a_row_and_agrees_with_it_on_ordinary_calls(fresh):
    results = fresh(lambda: families.results(walks=0))
    unknown = {name for name, result in results.items() if result is None and "cohere" not in name}
    assert unknown == {"beam", "hf", "openai"}
    assert [result[1] for result in results.values() if result and result[1]] == []


def test_random_replies_come_back_through_vllms_classes(fresh):
    def case():
        parsers = Parsers()
        return [families.walk(parsers, name, 1, 0) for name in ("kimi_k3", "mistral", "inkling")]

    assert all(counts["whole"] == counts["streamed"] == 3 for counts in fresh(case))


def test_a_document_that_spells_a_call_is_returned_whole(fresh):
    def case():
        parsers = Parsers()
        for name in ("hermes", "qwen3_coder", "glm47", "llama3_json", "gemma4"):
            kind, text = parsers.kind(name), json.dumps({"a": written(name, CALLS)})
            for tools, more in ((ORDINARY, {}), (ORDINARY, {"tool_choice": "none"}), ({}, {})):
                request = parsers.adjusted(kind, request_with(tools, **AS_JSON, **more))
                streamed = parsers.streamed(kind, request, parsers.pieces(text))
                assert parsers.whole(kind, request, text) == streamed == (text, []), name
        request = request_with(ORDINARY, include_stop_str_in_output=True, **AS_JSON)
        request, text = parsers.adjusted(kind, request), "{}" + parsers.raw.eos_token
        streamed = parsers.streamed(kind, request, parsers.pieces(text))
        assert parsers.whole(kind, request, text) == streamed == ("{}", [])

    fresh(case)


def test_a_parser_with_no_row_keeps_vllms_tag_and_its_client_is_told(fresh):
    def case():
        from vllm.tool_parsers import ToolParserManager

        from structgen.vllm.front_end import replies

        parsers = Parsers()
        for base in ("hermes", "pythonic"):
            own = type("Own", (ToolParserManager.get_tool_parser(base),), {"__module__": "plugin"})
            ToolParserManager.register_module(f"own_{base}", module=own)
        named = type("Named", (own,), {"__module__": "plugin", "structgen_family": "lfm2"})
        ToolParserManager.register_module("named", module=named)
        request = parsers.adjusted(parsers.kind("named"), request_with(ORDINARY))
        assert request._structgen.tool_use.family == "lfm2"
        kind = parsers.kind("own_hermes")
        tag = parsers.adjusted(kind, request_with(ORDINARY)).structured_outputs.structural_tag
        assert "triggered_tags" in tag and '"tool": {"name": "now", "strict": false}' in tag
        kind = parsers.kind("own_pythonic")
        request, text = parsers.adjusted(kind, request_with(ORDINARY)), "[weather(), now(), g()]"
        for read, reply in ((parsers.whole, text), (parsers.streamed, parsers.pieces(text))):
            replies.current.set(report := replies.Report())
            assert len(read(kind, request, reply)[1]) == 3
            invalid, unknown = report.as_json()["warnings"]
            assert "'weather'" in invalid and "'g'" in unknown
        request = parsers.adjusted(kind, request_with(ORDINARY, tool_choice="required"))
        assert without_ids(parsers.whole(kind, request, written("json", CALLS))) == ("", CALLS)

    fresh(case)


def test_a_name_that_a_family_cannot_write_gets_no_request_refused(fresh):
    def case():
        from structgen.vllm.front_end import replies

        parsers, tools = Parsers(), {"a b": record(), "now": record()}
        replies.current.set(report := replies.Report())
        kind = parsers.kind("pythonic")
        use = parsers.adjusted(kind, request_with(tools))._structgen.tool_use
        assert [tool.name for tool in use.tools] == ["now"]
        assert "'a b' cannot be called" in report.as_json()["warnings"][0]
        use = parsers.adjusted(
            kind, request_with(tools, tool_choice="required")
        )._structgen.tool_use
        assert use.family == "json" and len(use.tools) == 2

    fresh(case)
