"""Faults that users reported against other engines, restated as small model-written inputs."""

import json
import random
from pathlib import Path

import pytest

from tests import toy
from tests.walks import walk

_LINES = Path(__file__).with_name("reported_faults.jsonl").read_text(encoding="utf-8").splitlines()
FAULTS = [json.loads(line) for line in _LINES]


def cases(wanted=lambda fault: True):
    return pytest.mark.parametrize(
        "fault",
        list(filter(wanted, FAULTS)),
        ids=lambda fault: f"{fault['kind']}-{'-'.join(fault['url'].split('/')[-3::2])}",
    )


def compiled(fault, **options):
    constraint = dict(fault["constraint"])
    pattern = fault.get("request", {}).get("whitespace_pattern")
    schema = constraint.pop("json", None)
    return toy.compiled(schema, **constraint, whitespace_pattern=pattern, **options)


def generable(grammar, texts):
    return [text for text in texts if toy.under_masks(grammar, text.encode())]


@pytest.mark.parametrize("extra_keys", [True, False])
@cases()
def test_accept_and_reject(fault, extra_keys):
    grammar = compiled(fault, extra_keys=extra_keys)
    assert generable(grammar, fault["accept"] + fault["reject"]) == fault["accept"]


@cases(lambda fault: "policy_reject" in fault)
def test_valid_text_that_the_options_shut_out(fault):
    assert generable(compiled(fault), fault["policy_reject"]) == []


@cases(lambda fault: fault["kind"] == "property_order")
def test_any_key_order_lets_in_only_what_is_valid(fault):
    valid = fault["accept"] + fault.get("policy_accept", []) + fault.get("policy_reject", [])
    assert generable(compiled(fault, key_order="any"), valid + fault["reject"]) == valid


@cases(lambda fault: "policy_accept" in fault)
def test_a_declared_key_out_of_order_is_no_trap(fault):
    matcher = toy.after(compiled(fault, key_order="declared"), '{"zip":"1","city')
    assert ord('"') not in matcher.mask()
    assert walk(matcher, toy.vocabulary(), random.Random(0)).outcome == "stop"


@cases(lambda fault: "max_tokens" in fault.get("request", {}))
def test_the_output_closes_in_time(fault):
    grammar = compiled(fault, close_on_limit=True)
    budget = max(fault["request"]["max_tokens"], grammar.min_tokens() + 3)
    result = walk(grammar.matcher(budget), toy.vocabulary(), random.Random(0), budget, closing=0)
    assert list(json.loads(result.text)) == fault["constraint"]["json"]["required"]
