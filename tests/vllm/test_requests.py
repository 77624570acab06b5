"""What the front end makes of a request. No engine runs."""

import json
import re

import pytest

from tests.vllm.engines import PERMUTATION, input_processor, processed
from tests.vllm.processes import ROOT

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SLOPPY = {"type": "object", "properties": {"a": "string", "b": None}, "required": True}


def tool(name, parameters=NUMBER, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


class FrontEnd:
    """Takes a chat request the way that a server does, as far as its constraint."""

    def __init__(self, model, **server):
        self.processor = input_processor(model, additional_config={"structgen": server})

    def parser(self, name, request, level="parameter"):
        from vllm.parser.parser_manager import ParserManager

        parser = ParserManager.get_parser(name, enable_auto_tools=True, tool_strict_level=level)
        return parser(self.processor.tokenizer, request.tools)

    def constraint(self, parser=None, **body):
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        from structgen.vllm import attachment

        request = ChatCompletionRequest(messages=[], **body)
        if parser:
            request = self.parser(parser, request).adjust_request(request)
        self.params = processed(self.processor, request.to_sampling_params(100, {}))
        return attachment.attached(self.params)

    def accepts(self, constraint, text):
        import structgen

        vocabulary = self.processor._structgen.vocabulary
        return structgen.compile_grammar(constraint, vocabulary).accepts(text.encode())


def marks(constraint):
    root = json.loads(constraint.text)["format"]
    return [(each["name"], each["strict"], root["any_order"]) for each in root["tools"]]


def test_each_tool_keeps_its_strict_mark_and_an_order_that_is_asked_for(fresh, tiny_model):
    def case():
        front_end, tools = FrontEnd(tiny_model), [tool("name", strict=True), tool("get")]
        constraint = front_end.constraint("glm47", tools=tools, tool_choice="required")
        assert marks(constraint) == [("name", True, True), ("get", False, True)]
        declared = {"structgen_key_order": "declared"}
        constraint = front_end.constraint("hermes", tools=tools[1:], vllm_xargs=declared)
        assert marks(constraint) == [("get", False, False)]
        front_end = FrontEnd(tiny_model, key_order="declared")
        assert marks(front_end.constraint("hermes", tools=tools[1:])) == [("get", False, False)]

    fresh(case)


def test_tools_stay_callable_beside_a_format_that_xgrammar_dislikes(fresh, tiny_model):
    def case():
        front_end = FrontEnd(tiny_model)
        body = {"tools": [tool("f")], "response_format": schema_format(PERMUTATION)}
        constraint = front_end.constraint("hermes", **body)
        call = '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'
        texts = (call, '["d", "b", "c", "a"]', '["a", "a", "b", "c"]', "Hello")
        assert [front_end.accepts(constraint, text) for text in texts] == [True, True, False, False]

    fresh(case)


def test_a_format_beside_tools_has_its_own_pointers_and_may_spell_a_marker(fresh, tiny_model):
    def case():
        def beside_tools(schema):
            body = {"tools": [tool("f")], "response_format": schema_format(schema)}
            return front_end.constraint("hermes", **body)

        front_end = FrontEnd(tiny_model)
        strings = beside_tools({"type": "string"})
        assert front_end.accepts(strings, '"a <tool_call> b"')
        with pytest.raises(ValueError, match=r"^at /items/minLength: "):
            front_end.accepts(beside_tools({"items": {"minLength": -1}}), "[]")

    fresh(case)


def test_a_tools_name_stays_text(fresh, tiny_model):
    def case():
        front_end = FrontEnd(tiny_model)
        for parser, key, around in (
            ("hermes", "arguments", "<tool_call>\n{}\n</tool_call>"),
            ("llama3_json", "parameters", "{}"),
            ("pythonic", "parameters", "[{}]"),
        ):
            for name in ('a"b', "a\\nb", "é.*"):
                made = front_end.constraint(parser, tools=[tool(name)], tool_choice="required")
                call = json.dumps({"name": name, key: {"n": 1}}, ensure_ascii=False)
                assert front_end.accepts(made, around.format(call)), (parser, name)
        with pytest.raises(ValueError, match=r"name of tool 'a\\ud800' holds a lone surrogate"):
            front_end.constraint("hermes", tools=[tool("f"), tool("a\ud800")])
        odd = [tool("f", {"properties": {"a\ud800": {}}})]
        assert front_end.accepts(front_end.constraint("hermes", tools=odd), "No.")

    fresh(case)


def test_a_sloppy_tool_is_refused_only_if_strict(fresh, tiny_model):
    def case():
        front_end, call = FrontEnd(tiny_model), "<tool_call>f</tool_call>"
        assert front_end.accepts(front_end.constraint("glm47", tools=[tool("f", SLOPPY)]), call)
        strict = front_end.constraint("glm47", tools=[tool("f", SLOPPY, strict=True)])
        with pytest.raises(ValueError, match="tool 'f'"):
            front_end.accepts(strict, call)

    fresh(case)


def test_a_clients_own_tag_for_the_calls_holds_alone(fresh, tiny_model):
    def case():
        def beside_tools(begin):
            tag = {"structures": [{"begin": begin, "schema": {"const": 1}, "end": "!"}]}
            tag |= {"type": "structural_tag", "triggers": [begin]}
            return front_end.constraint("hermes", tools=[tool("f")], response_format=tag)

        front_end = FrontEnd(tiny_model)
        call = '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'
        own, other = beside_tools("<tool_call>"), beside_tools("<n>")
        assert front_end.accepts(own, "<tool_call>1!") and not front_end.accepts(own, call)
        assert front_end.accepts(other, "<n>1!") and front_end.accepts(other, call)

    fresh(case)


def test_an_old_field_may_stand_beside_a_new_one_that_agrees(fresh, tiny_model):
    def case():
        front_end, reordered = FrontEnd(tiny_model), dict(reversed(NUMBER.items()))
        for body in (
            {"guided_json": NUMBER, "response_format": schema_format(NUMBER)},
            {"guided_json": json.dumps(reordered), "response_format": schema_format(NUMBER)},
            {"guided_json": NUMBER, "response_format": {"type": "json_object"}},
            {"guided_json": NUMBER, "structured_outputs": {"json": NUMBER}},
            {"guided_json_object": True, "response_format": schema_format(NUMBER)},
        ):
            assert json.loads(front_end.constraint(**body).text) == NUMBER, body
        assert front_end.constraint(guided_regex="a", structured_outputs={"regex": "a"}).text == "a"
        with pytest.raises(Exception, match="one constraint"):
            front_end.constraint(guided_json=PERMUTATION, response_format=schema_format(NUMBER))

    fresh(case)


def test_a_bare_name_whose_value_means_nothing_to_us_is_left_alone(fresh, tiny_model):
    def case():
        from structgen.constraint import Constraint

        front_end = FrontEnd(tiny_model)
        theirs = {"backend": "redis", "strict": "paranoid", "key_order": 3, "describe": 1}
        theirs |= {"extra_keys": ["a"], "whitespace_pattern": 2, "source": "web"}
        assert front_end.constraint(guided_regex="a", vllm_xargs=theirs) == Constraint("regex", "a")
        assert front_end.params.extra_args == theirs
        assert not front_end.constraint(guided_regex="a", vllm_xargs={"strict": False}).strict

    fresh(case)


def test_what_cannot_be_sent_to_the_scheduler_is_refused_here(fresh, tiny_model):
    def case():
        import os

        os.environ["STRUCTGEN_CONSTRAINT_BYTES"] = "1000"
        front_end = FrontEnd(tiny_model)
        for constraint, words in (
            ({"regex": "ab\ud800"}, r"regex holds a lone surrogate, \\ud800, at position 2"),
            ({"choice": ["a", "\udc00"]}, "at /1: "),
            ({"json": "[" * 1001}, "have the server's STRUCTGEN_CONSTRAINT_BYTES raised"),
        ):
            with pytest.raises(ValueError, match=words):
                front_end.constraint(structured_outputs=constraint)

    fresh(case)


def nested(depth):
    return '{"type": "array", "items": ' * depth + "{}" + "}" * depth


def tag_of(content):
    return json.dumps({"type": "structural_tag", "format": content})


def in_tag(schema):
    return tag_of({"type": "json_schema", "json_schema": schema})


def string(**keywords):
    return {"json": {"type": "string", **keywords}}


ALIKE = [
    {"json": NUMBER},
    {"json": json.dumps(NUMBER)},
    {"json": {}},
    {"json": ""},
    {"json": "{"},
    {"json": "[1]"},
    {"json": nested(20)},
    {"json": nested(600)},
    {"json_object": True},
    {"json_object": False},
    {"json": {"$ref": "#/$defs/missing"}},
    {"json": {"type": "array", "items": {"$ref": "#"}}},
    {"json": {"type": "nothing"}},
    {"json": {"enum": []}},
    {"json": {"enum": [1, "a", None, [1], {"a": 1}]}},
    {"json": {"type": "integer", "multipleOf": 3}},
    {"json": {"type": "integer", "minimum": 3, "maximum": 2}},
    {"json": {"type": "number", "exclusiveMinimum": 0.5}},
    {"json": {"type": ["string", "null"], "x-custom": 1, "title": "T"}},
    {"json": {"type": "object", "patternProperties": {"^a": {"type": "null"}}}},
    {"json": {"type": "object", "propertyNames": {"pattern": "^a+$"}}},
    {"json": {"type": "object", "minProperties": 1, "maxProperties": 2}},
    {"json": {"type": "array", "prefixItems": [{"type": "null"}], "items": False}},
    {"json": {"allOf": [NUMBER, {"required": ["n"]}]}},
    {"json": {"oneOf": [{"type": "string"}, {"type": "integer"}]}},
    {"json": {"type": "integer", "not": {"const": 1}}},
    {"json": NUMBER | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}},
    {"json": NUMBER | {"dependentRequired": {"n": ["m"]}}},
    {"json": NUMBER | {"unevaluatedProperties": False}},
    {"json": NUMBER | {"required": True}},
    {"json": {"type": "string", "pattern": "^a$", "minLength": 2}},
    string(format="date-time"),
    string(pattern="("),
    string(pattern=r"^(?=.*\d).{4}$"),
    string(pattern=r"^(a)\1$"),
    {"json": NUMBER, "whitespace_pattern": " ?"},
    {"json": NUMBER, "whitespace_pattern": " ", "disable_any_whitespace": True},
    {"regex": "a", "disable_any_whitespace": True, "disable_additional_properties": True},
    {"regex": ""},
    {"regex": r"^\d{2}-\w+$"},
    {"regex": r"\p{L}+é"},
    {"regex": "(?i)yes|no"},
    {"regex": "a+?b"},
    {"regex": "(a"},
    {"regex": r"(a)\1"},
    {"choice": ["a", "b", "a", 'c"\n']},
    {"choice": [""]},
    {"choice": []},
    {"grammar": 'root ::= "(" root ")" | "x"'},
    {"grammar": 'root ::= root "a" | "a"'},
    {"grammar": 'start: "a" NUMBER\n%import common.NUMBER'},
    {"grammar": 'start: %json {"type": "integer"}'},
    {"grammar": "root ::= missing"},
    {"grammar": 'other ::= "a"'},
    {"grammar": " "},
    {"structural_tag": in_tag(NUMBER)},
    {"structural_tag": in_tag(PERMUTATION)},
    {"structural_tag": in_tag(string(pattern=r"^(a)\1$")["json"])},
    {"structural_tag": tag_of({"type": "any_text", "excludes": ["a"]})},
    {"structural_tag": tag_of({"type": "grammar", "grammar": 'root ::= "(" root? ")"'})},
    {"structural_tag": tag_of({"type": "unknown"})},
    {
        "structural_tag": json.dumps(
            {"structures": [{"begin": "<", "schema": {}, "end": ">"}], "triggers": ["<"]}
        )
    },
    {"structural_tag": "{}"},
    {"structural_tag": ""},
]
# Each with its row in docs/vllm.md.
DIFFERENT = [
    ("The schema `true`", {"json": "true"}),
    ("Nesting deeper than 64 levels", {"json": nested(100)}),
    ("A `$ref` to another document", {"json": {"$ref": "other.json"}}),
    ("`uniqueItems`, `contains`", {"json": PERMUTATION}),
    ("`uniqueItems`, `contains`", {"json": {"type": "array", "contains": {"const": 1}}}),
    ("An unknown `format`", string(format="no-such-format")),
    ("A keyword with an impossible value", string(minLength=-1)),
    (
        "A `whitespace_pattern` that matches more than whitespace",
        {"json": NUMBER, "whitespace_pattern": "x"},
    ),
    ("A look-ahead, `\\b` or NUL in a regex", {"regex": "(?!a)[a-z]"}),
    ("A look-ahead, `\\b` or NUL in a regex", {"regex": r"\bword\b"}),
    ("A look-ahead, `\\b` or NUL in a regex", {"regex": "a\0"}),
    ("A regex that nothing matches", {"regex": r"[^\s\S]"}),
]
CASES = [*((None, constraint) for constraint in ALIKE), *DIFFERENT]


def test_each_difference_from_stock_validation_stands_in_the_docs(fresh, tiny_model):
    def verdicts(switch):
        import os
        import warnings

        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        import structgen

        os.environ["STRUCTGEN_VLLM"] = switch
        warnings.simplefilter("ignore")
        processor = input_processor(tiny_model)

        def verdict(constraint):
            try:
                structured = StructuredOutputsParams(**constraint)
                params = processed(processor, SamplingParams(structured_outputs=structured))
                if front_end := getattr(processor, "_structgen", None):
                    from structgen.vllm import attachment

                    structgen.compile_grammar(attachment.attached(params), front_end.vocabulary)
            except Exception:
                return "refuses"
            return "takes"

        return [verdict(constraint) for _, constraint in CASES]

    stock, ours = fresh(lambda: verdicts("0")), fresh(lambda: verdicts("1"))
    differences = {
        (row or str(constraint)[:200], theirs, own)
        for (row, constraint), theirs, own in zip(CASES, stock, ours, strict=True)
        if theirs != own
    }
    section = (ROOT / "docs/vllm.md").read_text().partition("## Differences from stock vLLM")[2]
    rows = re.findall(r"^\| (.+?) \| (takes|refuses)\b.*? \| (takes|refuses)\b", section, re.M)
    assert differences == set(rows)
