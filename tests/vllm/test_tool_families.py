import json

import pytest

from tests.vllm import families

TOOLS = [{"type": "function", "function": {"name": "note"}}]
AS_JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def results(fresh):
    return fresh(lambda: families.results(walks=2))


@pytest.mark.parametrize("parser", families.PARSERS)
def test_the_parser_returns_valid_calls_streamed_or_not(results, parser):
    replies, faults = results[parser]
    if parser == "llama3_json":  # Under "auto", it takes calls with text after them for text.
        faults["whole"] = [fault for fault in faults["whole"] if fault[0] != "auto"]
    assert replies == 12
    assert faults == {"whole": [], "streamed": []}


def contents_of(text, body, kind, tokenizer, cached):
    """What a client gets of the text: whole, and streamed."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    request = ChatCompletionRequest(model="m", messages=[], **body)
    request = kind(cached, request.tools).adjust_request(request)
    whole = kind(cached, request.tools).parse(text, request, True)[1]
    deltas = families.deltas(kind(cached, request.tools), request, text, tokenizer)
    return whole, "".join(delta.content or "" for delta in deltas)


def changed_documents():
    """Those that a parser does not return as they were written, and the number tried."""
    classes, tokenizer, cached = families.set_up()
    bodies = [AS_JSON, {"structured_outputs": {"regex": ".*"}}]
    bodies += [AS_JSON | {"tools": TOOLS, "tool_choice": choice} for choice in ("none", "auto")]
    changed, tried = [], 0
    for name, kind in classes.items():
        required = next(families.requests())
        tag = json.loads(families.tag_of(kind(cached, required.tools), required))
        markers = families.texts_in(tag, {"value", "begin", "end"})
        text = json.dumps({"a": " ".join(markers)}, ensure_ascii=False)
        # Under "auto", Llama's document may be a call, and GLM's masks escape its markers.
        for body in bodies[:3] if name in ("llama3_json", "glm47") else bodies:
            whole, streamed = contents_of(text, body, kind, tokenizer, cached)
            tried += 1
            if not whole == streamed == text:
                changed.append((name, body, text, whole, streamed))
    return changed, tried


def test_a_document_that_spells_a_calls_markers_is_returned_whole(fresh):
    assert fresh(changed_documents) == ([], 4 * len(families.PARSERS) - 2)


def test_an_end_token_stays_out_of_a_document(fresh):
    def contents():
        classes, tokenizer, cached = families.set_up()
        body = AS_JSON | {"tools": TOOLS, "include_stop_str_in_output": True}
        text = "{}" + tokenizer.eos_token
        return contents_of(text, body, classes["qwen3_coder"], tokenizer, cached)

    assert fresh(contents) == ("{}", "{}")
