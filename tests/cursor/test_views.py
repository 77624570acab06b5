"""Tags share the masks of states that no token can tell apart, and only those."""

import json

import pytest

from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.tool_formats import Tool, ToolUse
from tests.tool_formats.support import grammar_for, record, written

# Each reaches across markup into what differs between the grammars.
LONG = [
    b"\n</parameter>\n<parameter=b",
    b">\n1",
    b">\nx",
    b"a>\n1",
    b'"f',
    b'"g"',
    b"}}<",
    b"=f>",
    b"1}}",
]
TOKENS = [*(bytes([byte]) for byte in range(256)), *LONG, None, None, None]
END = len(TOKENS) - 3
VOCABULARY = Vocabulary(TOKENS, [END], {"<tool_call>": END + 1, "<note>": END + 2})
NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
CALLS = [
    ("f", record(a=NUMBER), {"a": 1}),
    ("g", record(a=TEXT), {"a": "x"}),
    ("f", record(a=TEXT | {"maxLength": 2}, b=NUMBER), {"a": "x", "b": 1}),
    ("g", record(a=TEXT, c=NUMBER), {"a": "x", "c": 1}),
    ("f", {"additionalProperties": NUMBER}, {"ab": 1, "a": 1, "ac": 1}),
    ("f", {"additionalProperties": {"enum": ["x"]}}, {"a": "x", "b": "x"}),
]


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "glm47", "minimax_m3", "pythonic"])
def test_each_mask_holds_just_what_its_own_grammar_takes(family):
    for name, schema, arguments in CALLS:
        matcher = grammar_for(ToolUse(family, [Tool(name, schema)]), VOCABULARY).matcher()
        for byte in written(family, [(name, arguments)]).encode():
            mask = matcher.mask()
            for token_id in (*b'\n"<>1abcfgx', *range(256, len(TOKENS))):
                assert (token_id in mask) == bool(matcher.validate_tokens([token_id]))
            assert matcher.accept_token(byte)


def test_free_text_takes_only_the_special_tokens_of_its_own_tag():
    def mask(ending):
        parts = [{"type": "any_text"}, {"type": "const_string", "value": f"and then {ending}"}]
        tag = json.dumps({"format": {"type": "sequence", "elements": parts}})
        return (
            compile_grammar(GuidedDecodingParams(structural_tag=tag), VOCABULARY).matcher().mask()
        )

    assert END + 2 in mask("<note>") and END + 2 not in mask("none")


def test_sets_of_tools_share_the_key_of_their_free_text():
    uses = (ToolUse("qwen3_coder", [Tool(name, schema)]) for name, schema, _ in CALLS)
    assert len({grammar_for(use).compiled.start().state.key for use in uses}) == 1
