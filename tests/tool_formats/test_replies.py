"""What the rows do beyond ordinary calls: types, grammars, answers, thoughts and templates."""

import ast
import json
import random
import re

import pytest

from structgen import ConstraintError, Vocabulary
from structgen.tool_formats import Grammar, ReplyReader, Tool, ToolUse, family_for
from structgen.vocabulary.mask import token_ids_of
from tests.backends.support import small_vocabulary
from tests.cursor.support import checked_walk
from tests.tool_formats.support import TOOLS, grammar_for, record, streamed, whole, written

ANY = [Tool("f", {"type": "object", "additionalProperties": True})]
TYPED = [
    Tool("f", record(s={"type": "string"}, n={"type": ["array", "null"]}, b={"type": "boolean"}))
]
VALUES = {"s": "x y", "n": [1, {"k": "v"}], "b": True}
JSON = json.dumps(VALUES)
M3 = "]<]minimax[>["
# As the families' chat templates write this call, with their whitespace.
TEMPLATES = {
    "hermes": f'<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>\n',
    "llama3_json": f'{{"name": "f", "parameters": {JSON}}}',
    "llama4_json": f'<|python_start|><|python_end|>{{"name": "f", "parameters": {JSON}}}',
    "internlm": f'<|action_start|><|plugin|>\n{{"name": "f", "arguments": {JSON}}}<|action_end|>',
    "hunyuan_a13b": f'<tool_calls>[{{"name": "f", "arguments": {JSON}}}]</tool_calls>',
    "phi4_mini_json": f'functools[{{"name": "f", "arguments": {JSON}}}]',
    "granite": "<|tool_call|>" + json.dumps([{"name": "f", "arguments": VALUES}], indent=4),
    "granite-20b-fc": f'<function_call> {{"name": "f", "arguments": {JSON}}}',
    "mistral_v3": f'[TOOL_CALLS] [{{"name": "f", "arguments": {JSON}}}]',
    "deepseek_v31": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>"
    f"{JSON}<｜tool▁call▁end｜>\n    <｜tool▁calls▁end｜>",
    "cohere_command3": '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "f", '
    f'"parameters": {JSON}}}\n]<|END_ACTION|>',
    "pythonic": "[f(s='x y', n=[1, {'k': 'v'}], b=True)]",
    "llama4_pythonic": '[f(s="x y", n=[1, {"k": "v"}], b=true)]',
    "olmo3": '<function_calls>f(s="x y", n=[1, {"k": "v"}], b=true)</function_calls>',
    "qwen3_coder": "\n\n<tool_call>\n<function=f>\n<parameter=s>\nx y\n</parameter>\n"
    '<parameter=n>\n[1, {"k": "v"}]\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n'
    "</function>\n</tool_call>",
    "glm45": "\n<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>x y</arg_value>\n"
    '<arg_key>n</arg_key>\n<arg_value>[1, {"k": "v"}]</arg_value>\n'
    "<arg_key>b</arg_key>\n<arg_value>true</arg_value>\n</tool_call>",
    "gemma4": '<|tool_call>call:f{b:true,n:[1,{k:<|"|>v<|"|>}],s:<|"|>x y<|"|>}<tool_call|>',
    "functiongemma": '<start_function_call>call:f{s:<escape>x y<escape>,n:[1, {"k": "v"}],b:true}'
    "<end_function_call>\n",
    "minicpm5": '<function name="f"><param name="s"><![CDATA[x y]]></param><param name="n">'
    '[1, {"k": "v"}]</param><param name="b">true</param></function>',
    "minimax_m3": '^<tool_call>\n^<invoke name="f">^<s>x y^</s>^<n>^<item>1^</item>^<item>'
    "^<k>v^</k>^</item>^</n>^<b>true^</b>^</invoke>\n^</tool_call>".replace("^", M3),
    "muse_glimmer": ' to=f<|message|><atem:function_calls>\n<atem:invoke name="f">\n'
    '<atem:parameter name="s">x y</atem:parameter>\n'
    '<atem:parameter name="n">[1, {"k": "v"}]</atem:parameter>\n'
    '<atem:parameter name="b">true</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
}
# Other forms that real templates write, by `benchmarks.tool_templates`.
SEED = "<seed:tool_call>\n<function=f>\n%s</function>\n</seed:tool_call>"
DEEPSEEK = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{}\n```<｜tool▁call▁end｜>"
INKLING = 'f<|content_invoke_tool_json|>{"name":"f","args":{}}<|end_message|>'
NESTED = {"n": [1, {"k": "it's", "z": None}], "b": True}
REPR = repr(NESTED["n"])
FORMS = [
    (
        "seed_oss",
        SEED % f"<parameter=n>{REPR}</parameter>\n<parameter=b>True</parameter>\n",
        [NESTED],
    ),
    (
        "seed_oss",
        SEED % "<parameter=u>['a']</parameter><parameter=s>['a']</parameter>",
        [{"u": ["a"], "s": "['a']"}],
    ),
    ("seed_oss", SEED % "<parameter=u>['a'] or so</parameter>", [{"u": "['a'] or so"}]),
    ("minicpm5", '<function name="f"><param name="n">None</param></function>', [{"n": None}]),
    (
        "minicpm5",
        f'<function name="f"><param name="n">{REPR}</param></function>',
        [{"n": NESTED["n"]}],
    ),
    ("gemma4", "<|tool_call>call:f{n:[None]}<tool_call|><|tool_response>", [{"n": [None]}]),
    (
        "functiongemma",
        f"<start_function_call>call:f{{n:<escape>{REPR}<escape>,b:<escape>True<escape>,"
        "u:<escape>7<escape>}<end_function_call>",
        [NESTED | {"u": "7"}],
    ),
    ("lfm2", "<|tool_call_start|>[f(s='a\n\tb')]<|tool_call_end|>", [{"s": "a\n\tb"}]),
    ("mistral", "[TOOL_CALLS]f[CALL_ID]abcdefgh0[ARGS]{}" * 2, [{}, {}]),
    (
        "mistral_v3",
        "[TOOL_CALLS] " + json.dumps([{"name": "f", "arguments": {}, "id": "abcdefgh0"}] * 2),
        [{}, {}],
    ),
    ("deepseek_v3", f"<｜tool▁calls▁begin｜>{DEEPSEEK}", [{}]),
    (
        "deepseek_v3",
        f"<｜tool▁calls▁begin｜>{DEEPSEEK}{' ' * 16}\n{DEEPSEEK}<｜tool▁calls▁end｜>",
        [{}, {}],
    ),
    ("inkling", f"{INKLING}<|message_model|>{INKLING}<|content_model_end_sampling|>", [{}, {}]),
    ("qwen3_coder", "\n<tool_call>\n<function=f>\n</function>\n</tool_call>\n", [{}]),
    ("llama4_json", '{"name": "f", "parameters": {}}\n', [{}]),
    ("gigachat3", '<|function_call|>{"name": "f", "arguments": {}}<|message_sep|>\n\n', [{}]),
]


def read(use, text):
    assert grammar_for(use).accepts(text.encode()), text
    assert whole(use, text) == streamed(use, text)
    return whole(use, text)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templates_own_form_is_generable(name):
    assert read(ToolUse(name, TYPED), TEMPLATES[name]) == ("", "", [("f", VALUES)])
    forced = ToolUse(name, TYPED, required=True)
    assert read(forced, TEMPLATES[name]) == ("", "", [("f", VALUES)])


@pytest.mark.parametrize(("name", "text", "calls"), FORMS, ids=[form[0] for form in FORMS])
def test_so_are_its_other_forms(name, text, calls):
    tools = [Tool("f", {"properties": TYPED[0].parameters["properties"] | {"u": {}}})]
    for required, parallel in ((False, True), (True, True), (False, len(calls) > 1)):
        use = ToolUse(name, tools, required, parallel)
        assert read(use, text) == ("", "", [("f", each) for each in calls])


def test_a_mistral_id_may_have_lost_its_marker():
    assert whole(ToolUse("mistral", ANY), "[TOOL_CALLS]fabcdefgh0[ARGS]{}")[2] == [("f", {})]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("llama3_json", '{"parameters": %s, "name": "f"}'),
        ("llama3_json", ' {"name": "f", "id": 1, "arguments": %s}'),
        ("llama3_json", '<|python_tag|>{"type": "function", "parameters": %s, "name": "f"}'),
        ("llama4_json", '<|python_start|>{"parameters": %s, "name": "f"}<|python_end|>'),
        ("xlam", '```json\n[{"arguments": %s, "name": "f"}]\n```'),
    ],
)
def test_a_call_that_the_masks_took_for_text_counts_if_it_is_valid(name, form):
    use = ToolUse(name, TYPED)
    assert read(use, form % JSON) == ("", "", [("f", VALUES)])
    for text in (form % '{"s": 1}', (form % JSON).replace('"f"', '"g"'), (form % JSON)[:40]):
        assert read(use, text) == ("", text, [])
    for text in (
        form % JSON.replace("x y", value) for value in (r"\ud83d", 'x", "z": 1e999, "y": "')
    ):
        assert read(use, text) == ("", text, [])
    reader = ReplyReader(use)
    assert not reader.read(form % "{}").calls and reader.invalid == ["f"]


def test_such_calls_may_stand_beside_others():
    usual, other = (
        f'{{"name": "f", "parameters": {JSON}}}',
        f'{{"parameters": {JSON}, "name": "f"}}',
    )
    use = ToolUse("llama3_json", TYPED)
    for text in (f"{usual}; {other}", f"{other}; {usual}"):
        assert read(use, f"{text} Done.") == ("", " Done.", [("f", VALUES)] * 2)
    text = f'{other}; {{"name": "f", "parameters": {{}}}}'
    assert read(use, text) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_json", "<|python_tag|>print(1)"),
        ("llama3_json", '<|python_tag|>brave_search.call(query="a")'),
        ("llama4_json", "<|python_start|>print(1)<|python_end|>"),
        ("llama4_pythonic", "<|python_start|>[1, 2]<|python_end|>"),
    ],
)
def test_code_after_llamas_marker_is_text(name, text):
    assert read(ToolUse(name, TYPED), text) == ("", text, [])


LOOKALIKES = [
    *("[str(x) for x in y]", "[dict(a=x) for x in y]", "[list() for _ in y]", "[int(x==1)]"),
    *(
        "[time.time()]",
        "[dict(a=1)]",
        "[fn(1), f]",
        "[f",
        "[1, 2]",
        "[]",
        "[note](url)",
        '["f(", 1]',
    ),
    *("print(x)", "main() runs first.", "sorted(a, key=len)\nsorts it", "f", "f (x)"),
    *('{"name": "f"}', '{"name": "Ada", "age": 3}', '{"type": "function"}', "{}", '{"name'),
    *('[{"name": "f", "size": 1}, {"name": "g"}]', '```json\n[{"name": "Ada"}]\n```\nOK'),
    *("<|python_start|>[str(x) for x in y]<|python_end|>", '<|python_tag|>{"a": 1}'),
]


@pytest.mark.parametrize(
    "name", ["pythonic", "llama4_pythonic", "olmo3", "llama3_json", "llama4_json", "xlam", "json"]
)
def test_text_that_begins_like_a_call_comes_back_whole(name):
    use = ToolUse(name, TYPED)
    for text in LOOKALIKES:
        assert read(use, text) == ("", text, [])


def test_a_tools_name_and_a_parenthesis_begin_a_call():
    grammar = grammar_for(ToolUse("pythonic", TYPED))
    for text in (b"[f(1", b" [ f(x"):
        assert not grammar.matcher().accept_bytes(text)


def test_text_after_a_call_with_no_closer_is_kept():
    for text in ("Done", "print(x)"):
        _, content, calls = read(ToolUse("olmo3", TOOLS), f"now()\n{text}")
        assert (content.strip(), calls) == (text, [("now", {})])


def test_the_blank_line_after_reasoning_is_no_content():
    for after_reasoning, content in ((True, "    a"), (False, "\n\n    a")):
        reader = ReplyReader(ToolUse("hermes", TYPED), after_reasoning=after_reasoning)
        assert reader.read("\n\n    a").content == content


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({}, "3", 3),
        ({}, "007", "007"),
        ({}, '"a"', '"a"'),
        ({}, '{"a": [1, 2]}', {"a": [1, 2]}),
        ({}, '{"a": [1, 2]', '{"a": [1, 2]'),
        ({}, "NaN", "NaN"),
        ({}, "12e4567", "12e4567"),
        ({}, "[1e999]", "[1e999]"),
        ({}, "0e5", 0),
        ({"type": ["string", "integer"]}, "12e4567", "12e4567"),
        ({"type": ["string", "number"]}, "1e-999", "1e-999"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, "12345678", 12345678),
        ({"type": ["string", "integer"], "minimum": 10}, "7", "7"),
        ({"anyOf": [{"type": "string"}, record(a={})]}, '{"b": 1000}', '{"b": 1000}'),
        ({"items": {"type": "string"}, "type": "array"}, '["01234"]', ["01234"]),
        ({"type": "array"}, r'["\u00f6\u003c/parameter>"]', ["ö</parameter>"]),
    ],
)
def test_a_value_in_markup_gets_a_type_that_the_schema_allows(schema, text, value):
    call = f"<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>"
    assert read(ToolUse("qwen3_coder", [Tool("f", record(v=schema))]), call)[2] == [
        ("f", {"v": value})
    ]


def test_python_strings_in_either_quotes():
    value = {"a": 'say "hi"\n', "b": "it's \\ \x01 é", "c": {"it's": None, "New York": -1.5}}
    value["d"] = "' and \""
    call = f"[f({', '.join(f'{key}={each!r}' for key, each in value.items() if key != 'c')}, "
    call += """c={"it's": None, "New York": -1.5})]"""
    assert read(ToolUse("pythonic", ANY), call)[2] == [("f", value)]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize(
    "source",
    [
        r'"\d+\.py \U0001f600 \a\v\\d"',
        r'r"\d\n"',
        """r'"\\w'""",
        '"""a\n "b" ""c\\n"""',
        "'''it's\n\t\"'''",
        '""',
        "[1, 2,]",
        "(1, ('a',), (), {'k': 1, },\n)",
        repr({"a": 1, "it's": 2, "b": 3}),
    ],
)
def test_python_as_models_write_it(source):
    value = json.loads(json.dumps(ast.literal_eval(source)))
    tools = [Tool("f", record(["w"], v={}, w={}))]
    for end in ("", ",", ",\n"):
        assert read(ToolUse("pythonic", tools), f"[f(v={source}{end})]")[2] == [("f", {"v": value})]
    assert not grammar_for(ToolUse("pythonic", tools)).matcher().accept_bytes(b"[f(w=1,)")


SOURCES = [
    *(r'"it\'s"', r"'it\'s'", r"""'a"b'""", r"""'\'a\' "b"'""", r"'a\"b'", r"'\x1b\a\n\u00e9'"),
    r"'\033[0m'",
    *(r'"\U0001f600\xa0é"', r'"\d+\.py"', r"'a\d'", r'r"\d\n"', '"""a\n "b"\n""c\\n"""'),
    *("'''it's\n\t\"'''", 'r"""a\n"\\d"."""', r'"""\"\"\"a"""'),
]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("source", SOURCES)
def test_a_python_string_with_a_constraint_is_written_as_a_free_one(source):
    value = ast.literal_eval(source)
    size, regex = len(value), re.escape(value)

    def takes(schema, text=source, **more):
        use = ToolUse("pythonic", [Tool("f", record(input=schema), strict=True, **more)])
        return (
            grammar_for(use).accepts(f"[f(input={text})]".encode())
            and read(use, f"[f(input={text})]")[2][0][1]["input"]
        )

    for schema in ({}, {"minLength": size, "maxLength": size}, {"pattern": f"^{regex}$"}):
        assert takes({"type": "string", **schema}) == value
    for schema in ({"minLength": size + 1}, {"maxLength": size - 1}, {"pattern": "^z"}):
        assert not takes({"type": "string", **schema})
    lark = 'start: /[^\\n]*/ ("\\n" /[^\\n]*/)*'
    for grammar in (Grammar("regex", regex), Grammar("lark", lark)):
        assert takes({"type": "string"}, grammar=grammar) == value
    assert not takes({"type": "string"}, grammar=Grammar("lark", 'start: "z"+'))
    if source[0] != "r" and source[0] != source[1] and source != r"'a\"b'":
        unique = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
        assert takes(unique, f"['z', {source}]") == ["z", value]
        assert not takes(unique, f"[{value!r}, {source}]")


@pytest.mark.parametrize("value", ["it's", 'a"b', "'a' \"b\"", "\x1b\xa0é😀\\"])
def test_so_is_a_word_of_an_enum(value):
    use = ToolUse("pythonic", [Tool("f", record(v={"enum": [value, "z"]}))])
    escaped = value.encode("unicode_escape").decode().replace("'", r"\'").replace('"', r"\"")
    for source in (repr(value), ascii(value), json.dumps(value), f"'{escaped}'", f'"{escaped}"'):
        assert read(use, f"[f(v={source})]")[2] == [("f", {"v": value})]


def test_a_quote_from_the_source_takes_pythons_escapes():
    use = ToolUse("pythonic", [Tool("f", record(v={"type": "string", "x-quote": True}))])
    grammar = grammar_for(use, source='So it\'s "é" now')
    for source in (r"""'it\'s "é"'""", r'"it\'s \"\xe9\""'):
        assert grammar.accepts(f"[f(v={source})]".encode())
    assert not grammar.accepts(b"[f(v='it's')]")


def test_a_tools_text_may_stand_in_each_of_the_styles_quotes():
    tools = [Tool("f", record(input={"type": "string"}), grammar=Grammar("lark", "start: /.+/"))]
    for name, text, value in (
        ("minicpm5", '<function name="f"><param name="input">a</param></function>', "a"),
        ("pythonic", "[f(\n  input='a',\n)]", "a"),
        ("pythonic", '[f(input="""a "b"""")]', 'a "b"'),
    ):
        assert read(ToolUse(name, tools), text)[2] == [("f", {"input": value})]


@pytest.mark.parametrize(
    ("schema", "grammar"),
    [
        ({"type": "string", "minLength": 3, "maxLength": 5}, None),
        ({"type": "string", "pattern": r"""^[a-d'"\\é]{2,}$"""}, None),
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, None),
        ({"type": "string"}, Grammar("lark", 'start: /[^b]+/ ("b" start)?')),
    ],
)
def test_masks_in_a_python_string_hold_just_what_the_matcher_takes(schema, grammar):
    texts = [
        r"\x61",
        r"\x62",
        "x61",
        r"\d",
        r"\e",
        r"\'",
        "d'",
        "a'",
        "')",
        '")',
        '"""',
        '""',
        "'s'",
    ]
    texts += [
        r"\U0001f600",
        r"\\d",
        "abcd",
        "abc",
        "d",
        "1'",
        "27",
        "a\n",
        "é",
        "\\é",
        "s']",
        r"\"'",
    ]
    tokens = [*dict.fromkeys([*(bytes([b]) for b in range(256)), *map(str.encode, texts)]), None]
    use = ToolUse("pythonic", [Tool("f", record(input=schema), grammar=grammar)], required=True)
    compiled = grammar_for(use, Vocabulary(tokens, [len(tokens) - 1]))
    sources = [r"'a\d\x61\''", r'"\d\"\xe9"', '"""a""\\d"""']
    if schema["type"] == "array":
        sources = [
            r"""["a's", 'a\d', 'a\x27s', 'a\'s']""",
            r"""['a\\d', 'a\d']""",
            r"['a', '\x61']",
        ]
    for source in sources:
        matcher = compiled.matcher()
        assert matcher.accept_bytes(b"[f(input=")
        for byte in source.encode():
            taken = [i for i in range(len(tokens)) if matcher.validate_tokens([i])]
            assert token_ids_of(matcher.mask().words).tolist() == taken
            if not matcher.accept_token(byte):
                break


def test_no_token_after_a_comma_leads_into_a_repeat():
    tokens = [*(bytes([byte]) for byte in range(256)), b"'a", b"'z", None]
    schema = record(v={"type": "array", "items": {"enum": ["ab", "z"]}, "uniqueItems": True})
    grammar = grammar_for(ToolUse("pythonic", [Tool("f", schema)]), Vocabulary(tokens, [258]))
    matcher = grammar.matcher()
    assert matcher.accept_bytes(b"[f(v=['ab',")
    assert 256 not in matcher.mask() and 257 in matcher.mask()


def test_a_call_may_spell_another_after_it():
    use = ToolUse("llama3_json", TOOLS)
    first = '{"name": "now", "parameters": {}}'
    assert read(use, f"{first} Done.") == ("", " Done.", [("now", {})])
    assert not grammar_for(use).accepts(f'{first}; {{"name": "now", "parameters": 1}}'.encode())


def test_a_required_call_leaves_no_room_to_chat():
    grammar, call = grammar_for(ToolUse("gemma4", TOOLS, required=True)), TEMPLATES["gemma4"]
    for start in ("No.", "\n\n\n", "<|channel>thought\n"):
        assert not grammar.matcher().accept_bytes(start.encode())
    assert grammar.matcher().accept_bytes(f"\n\n{call[:17]}".encode())


def test_one_call_at_most():
    for required in (False, True):
        grammar = grammar_for(ToolUse("qwen3_coder", TOOLS, required, parallel=False))
        texts = ["No.", *(written("qwen3_coder", [("now", {})] * count) for count in (1, 2))]
        assert [grammar.accepts(text.encode()) for text in texts] == [not required, True, False]


PATCH = Grammar("lark", 'start: "BEGIN\\n" line+ "END"\nline: /[+-][^\\n]*\\n/ | "(" line ")"')


@pytest.mark.parametrize("grammar", [PATCH, Grammar("regex", r"BEGIN\n(\(?[+-].*\n\)?)+END")])
@pytest.mark.parametrize(
    "name", ["hermes", "qwen3_coder", "deepseek_v4", "gemma4", "pythonic", "minimax_m3"]
)
def test_a_tool_that_takes_text_follows_its_grammar(name, grammar):
    use = ToolUse(name, [Tool("patch", record(input={"type": "string"}), grammar=grammar)])
    calls = [("patch", {"input": 'BEGIN\n+say "hi"\n(-C:\\old\n)END'})]
    assert read(use, written(name, calls))[2] == calls
    for text in ("???", "BEGIN\nEND", "BEGIN\n+a\nEND\n"):
        assert not grammar_for(use).accepts(written(name, [("patch", {"input": text})]).encode())
    closer = written(name, [("patch", {"input": "BEGIN\n+</parameter>\nEND"})])
    assert grammar_for(use).accepts(closer.encode()) == (name != "qwen3_coder")


def test_a_fault_names_its_tool():
    for tool, words in (
        (Tool("f", grammar=Grammar("lark", "start: (")), "grammar of tool 'f'"),
        (Tool("f", grammar=Grammar("regex", "(")), "grammar of tool 'f'"),
        (Tool("f", {"type": "string"}, strict=True), "tool 'f': .* an object"),
        (Tool("a>b"), "no way to write the name 'a>b'"),
    ):
        with pytest.raises(ConstraintError, match=words):
            grammar_for(ToolUse("qwen3_coder", [tool]))


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "qwen3_coder", "kimi_k3", "pythonic"])
def test_beside_a_format_the_reply_is_calls_or_the_answer(name):
    use = ToolUse(name, TOOLS, answer={"type": "json_schema", "json_schema": True})
    call = written(name, [("now", {})])
    assert read(use, f"\n{call}") == ("", "", [("now", {})])
    for answer in ({"a": f"{call} <|close|>response<|sep|>"}, {"name": "stock", "parameters": {}}):
        assert read(use, text := json.dumps(answer)) == ("", text, [])
    assert not grammar_for(use).accepts(b"Hello.")


def test_thoughts_and_framing_are_no_content():
    call = TEMPLATES["muse_glimmer"]
    thought = " to=self<|message|>Say <atem:invoke name=1.<|eom|><|start|>assistant"
    said = " to=user<|message|>One moment.<|eom|><|start|>assistant"
    calls = [("f", VALUES)] * 2
    text = f"{thought}{said}{call}<|eom|><|start|>assistant{call}"
    assert read(ToolUse("muse", TYPED), text) == ("Say <atem:invoke name=1.", "One moment.", calls)
    assert read(ToolUse("muse", TYPED, required=True), text.replace(said, ""))[2] == calls
    begun = ToolUse("cohere_command4", TYPED, required=True, thinking=True)
    text = f"Hm.<|END_THINKING|>{TEMPLATES['cohere_command3']}"
    assert read(begun, text) == ("Hm.", "", calls[:1])
    assert read(ToolUse("mistral", TYPED), f"[THINK]Hm.[TOOL_CALLS]f[ARGS]{JSON}")[0] == "Hm."


def test_ids_have_the_form_that_a_template_needs():
    def ids(name):
        reply = ReplyReader(ToolUse(name, TOOLS)).read(written(name, [("now", {})] * 2))
        return [call.id for call in reply.calls]

    assert ids("kimi_k2") == ["functions.now:0", "functions.now:1"]
    assert ids("hermes") == [None, None]
    assert all(len(each) == 9 and each.isalnum() for each in ids("mistral"))


def test_the_row_follows_the_models_tokens_and_options():
    assert family_for("mistral", {"[TOOL_CALLS]"}, {}) == "mistral_v3"
    assert family_for("k2_horizon", (), {"tool_call_format": "json"}) == "k2_horizon_json"
    name = family_for("hy_v4", {"<tool_calls:ab1>"}, {})
    text = written(name, [("f", VALUES)])
    assert "<arg_key:ab1>" in text and read(ToolUse(name, TYPED), text)[2] == [("f", VALUES)]


def test_text_that_no_mask_held_loses_nothing_before_a_call():
    text = 'a <tool_call>{"name": "other", "arguments": {}}</tool_call> b <tool_call> c'
    assert whole(ToolUse("hermes", TOOLS), text) == ("", text, [])
    reader = ReplyReader(ToolUse("pythonic", TOOLS))
    assert not reader.read("[note(body=word)]").calls and reader.invalid == ["note"]


def test_special_tokens_stand_for_markers():
    names = ["<|tool_call>", "<tool_call|>", '<|"|>']
    tokens = [*(bytes([byte]) for byte in range(256)), None, None, None, None]
    vocabulary = Vocabulary(tokens, [256], dict(zip(names, (257, 258, 259), strict=True)))
    matcher = grammar_for(ToolUse("gemma4", TOOLS), vocabulary).matcher()
    start = [257, *b"call:tag{owner:null,names:[", 259, *b"a", 259, *b",", 259]
    assert all(map(matcher.accept_token, start)) and not matcher.accept_token(ord("a"))
    assert all(map(matcher.accept_token, [*b"b", 259, *b"]}", 258, 256]))


@pytest.mark.parametrize("name", ["llama3_json", "qwen3_coder", "pythonic", "gemma4", "muse"])
def test_masks_hold_just_what_the_matcher_takes(name):
    grammar = grammar_for(ToolUse(name, TOOLS[1:4]), small_vocabulary())
    rng = random.Random(0)
    text = written(name, [("tag", {"names": ["a", "b"], "owner": None})]).encode()
    for end in range(0, len(text), 5):
        matcher = grammar.matcher()
        assert matcher.accept_bytes(text[:end])
        checked_walk(grammar, matcher, rng, 3)
