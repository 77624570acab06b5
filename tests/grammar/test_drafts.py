"""The tables of drafts, as the steps in which a model would write a text."""

import json

import pytest

from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.tool_formats import Tool, ToolUse
from structgen.vocabulary import encoder_of
from tests import tokenizers
from tests.grammar.examples import BOOLEAN, INTEGER, STRING, record

ORDER = record(customer_name=STRING, number_of_orders=INTEGER, is_member=BOOLEAN, note=STRING)
DOCUMENT = {"customer_name": "Ann", "number_of_orders": 7, "is_member": True, "note": "soon"}


@pytest.fixture(scope="module")
def steps():
    """The text that each step gives: its accepted drafts, and one token more."""
    tokenizer = tokenizers.smollm2()
    vocabulary, encode = Vocabulary.from_tokenizer(tokenizer), encoder_of(tokenizer)

    def of(text, **options):
        matcher = compile_grammar(GuidedDecodingParams(**options), vocabulary).matcher()
        found, drafts = [""], []
        for token_id in encode(text):
            table = matcher._drafts(encode)
            assert all(matcher.validate_tokens([t, *d]) == 1 + len(d) for t, d in table.items())
            assert matcher.accept_token(token_id)
            found[-1] += vocabulary.decode([token_id]).decode()
            if drafts[:1] == [token_id]:
                del drafts[0]
            else:
                drafts = list(table.get(token_id, ()))
                found.append("")
        return "|".join(filter(None, found))

    return of


@pytest.mark.parametrize("whitespace", [None, " ?", "spaced"])
def test_only_a_value_and_its_end_take_steps(steps, whitespace):
    assert steps(json.dumps(DOCUMENT), json=ORDER, whitespace_pattern=whitespace) == (
        '{"|customer_name": "Ann|",| "number_of_orders": 7|,| "is_member": true|, "note": "soon|"}'
    )


def test_indentation_is_left_to_the_model(steps):
    assert '|\n | "|number_of_orders": 7|' in steps(json.dumps(DOCUMENT, indent=2), json=ORDER)


def test_a_choice_costs_one_step_and_its_rest_is_drafted(steps):
    tools = [Tool(name, record(customer_name=STRING)) for name in ("place_an_order", "cancel_all")]
    tag = ToolUse("hermes", tools, required=True).structural_tag()
    call = json.dumps({"name": "place_an_order", "arguments": {"customer_name": "Ann"}})
    written = steps(f"<tool_call>\n{call}\n</tool_call>", structural_tag=tag)
    assert '{"name": "place|_an_order", "arguments": {"customer_name": "Ann|' in written


@pytest.mark.parametrize("backend", ["auto", "guidance"])
def test_a_grammars_forced_text_is_drafted(steps, backend):
    grammar = 'root ::= "the quick brown fox jumps " ("(" root ")" | "1")'
    assert steps("the quick brown fox jumps 1", grammar=grammar, backend=backend).count("|") <= 2
