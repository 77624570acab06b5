"""More faults that users reported against other engines, mostly in tool calls and grammars.

They hold under the default options, for text as the Llama 3 tokenizer splits it.
"""

import json
from pathlib import Path

import pytest

from benchmarks import contenders, llama3
from structgen import GuidedDecodingParams, compile_grammar

pytestmark = pytest.mark.filterwarnings("ignore::structgen.ConstraintWarning")

_LINES = Path(__file__).with_name("more_reported_faults.jsonl").read_bytes().splitlines()
FAULTS = [json.loads(line) for line in _LINES]


def generable(grammar, text):
    token_ids = contenders.encoding().encode(text, allowed_special="all")
    token_ids.append(llama3.vocabulary().eos_token_ids[0])
    return contenders.count_generable(grammar.matcher(), token_ids) == len(token_ids)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault['kind']}-{fault['id']}")
def test_accept_and_reject(fault):
    params = GuidedDecodingParams(**fault["constraint"], **fault.get("options", {}))
    grammar = compile_grammar(params, llama3.vocabulary())
    texts = fault["accept"] + fault["reject"]
    assert [text for text in texts if generable(grammar, text)] == fault["accept"]
