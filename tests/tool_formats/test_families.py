"""Each row's masks and its reader agree."""

import random

import pytest

from structgen.cursor.tags.free_text import overlap
from structgen.tool_formats import FAMILIES, ReplyReader, Tool, ToolUse
from structgen.tool_formats.family import Opens
from tests.tool_formats.support import (
    TOOLS,
    grammar_for,
    phrases_of,
    record,
    streamed,
    walk_faults,
    whole,
    written,
)

ROWS = sorted({family: name for name, family in reversed(FAMILIES.items())}.values())
CALLS = [
    ("find", {"v": "42", "by": "code"}),
    ("find", {"v": 42, "by": "row"}),
    ("now", {}),
    ("count", {"apples": 3, "b-2": -1}),
    ("stock", {"code": "AB-1", "size": "7", "boxes": 8}),
    ("tag", {"names": ["b", "a"], "owner": None}),
    ("move", {"fast": True, "to": {"name": "null"}}),
]
TEXTS = ["", "007", "null", '{"k": 1}', "\n a\n\n", "é\\ \"b\" 'c' &amp; <p>", "a]", "f(x)}"]


@pytest.mark.parametrize("name", ROWS)
def test_random_replies_come_back_valid(name):
    rng = random.Random(name)
    free = walk_faults(ToolUse(name, TOOLS), 2, rng)
    forced = walk_faults(ToolUse(name, TOOLS, required=True), 1, rng)
    assert free[1] == forced[1] == []


@pytest.mark.parametrize("name", ROWS)
def test_calls_come_back_as_they_were_written(name):
    use, family = ToolUse(name, TOOLS), FAMILIES[name]
    grammar, banned = grammar_for(use), family.style and family.style.banned
    openers, closers = phrases_of(name)
    texts = [*TEXTS, *(t for t in (openers[-1], *closers) if not (banned and banned in t))]
    notes = [("note", {"title": "t", "body": f"{text} {text}"}) for text in dict.fromkeys(texts)]
    notes += [("note", {"body": text, "title": ""}) for text in TEXTS]
    replies = [(calls, written(name, calls)) for calls in (CALLS, notes)]
    for index, group in enumerate(family.groups):
        calls = CALLS[: 1 if group.opens is Opens.FIRST and not group.separator else 2]
        replies += [(calls, written(name, calls, index, i)) for i in range(len(family.heads))]
    for calls, text in replies:
        assert grammar.accepts(text.encode()), text
        assert whole(use, text) == streamed(use, text, 2) == ("", "", calls), text


@pytest.mark.parametrize("name", ROWS)
def test_a_call_that_is_cut_off_is_never_a_finished_one(name):
    use, calls = ToolUse(name, TOOLS), [("now", {}), ("note", {"title": "a", "body": "b c"})]
    text = written(name, calls)
    found = [whole(use, text[:end])[2] for end in range(len(text) + 1)]
    assert all(each == calls[: len(each)] for each in found)
    assert [len(each) for each in found] == sorted(map(len, found))
    assert found[text.index("b c") + 3] == calls[:1]


@pytest.mark.parametrize("name", ROWS)
def test_text_stays_text_and_an_unknown_tool_is_no_call(name):
    use, family = ToolUse(name, TOOLS), FAMILIES[name]
    grammar = grammar_for(use)
    assert not overlap(family.triggers, family.triggers)
    for text in ("#include <functional>\n", '{"name": "Ada"}', "[a](b) ```json\n[1]\n```", " "):
        assert grammar.accepts(text.encode())
        assert whole(use, text) == streamed(use, text) == ("", text, [])
    for index, group in enumerate(family.groups):
        invalid = written(name, [("now", {}), ("stock", {"code": "x"})], index)
        assert not grammar.accepts(invalid.encode())
        unknown = written(name, [("other", {})], index)
        is_text = family.looks_like_code and group.opens is not Opens.MARKER
        assert grammar.accepts(unknown.encode()) == is_text
        assert not whole(use, unknown)[2]
        if group.opens is not Opens.FIRST:
            text = f"I will.{written(name, CALLS[:1], index)}"
            assert grammar.accepts(text.encode())
            assert streamed(use, text) == ("", "I will.", CALLS[:1])


@pytest.mark.parametrize("name", ROWS)
def test_a_long_argument_streams_as_it_is_written(name):
    use = ToolUse(name, [Tool("put", record(body={"type": ["string", "null"]}))])
    text = written(name, [("put", {"body": "no " * 20 + "END"})])
    piece = ReplyReader(use).feed(text[: text.index("END")])
    assert [(call.name, call.arguments.strip()) for call in piece.calls] == [
        ("put", '{"body": "' + " ".join(["no"] * 20))
    ]
