"""What closing does with its budget: nothing while it is ample, and then the least harm."""

import json
import random
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from math import inf
from typing import Annotated
from uuid import UUID

import pydantic as p
import pytest

from benchmarks import contenders, llama3
from benchmarks.judge import judge_of
from structgen import GuidedDecodingParams, compile_grammar
from structgen.grammar.compiler import Compiler
from structgen.grammar.positions import closing, prices
from structgen.grammar.positions.growth import Growth
from structgen.limits import Limits
from structgen.schema.pydantic import schema_of
from tests import toy
from tests.cursor.support import TEXT, const, of_schema, tag, triggered, whole
from tests.grammar.examples import BOOLEAN, INTEGER, SCHEMAS, STRING, array, record
from tests.grammar.test_masks import satisfiable_cases
from tests.walks import draw_token, walk

AMPLE = 4000
PROSE = " ".join(["the quick brown fox jumps over the lazy dog and runs far away"] * 30)
DATE = {**STRING, "format": "date"}


def pattern(source):
    return {"type": "regex", "pattern": source}


def in_turn(*formats):
    return {"structural_tag": whole({"type": "sequence", "elements": list(formats)})}


def calls(schema, **more):
    call = tag("<f>", of_schema(schema, **more), "</f>")
    return {"structural_tag": whole(triggered(call, triggers=["<f>"]))}


def optional(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


SUM = 'start: t ("+" t)*\nt: INT | "(" start ")"\n%import common (INT, WS)\n%ignore WS'
QUERY = """root ::= "a " name (" b " name "=" value)? ";"
name ::= [a-b]+ ("." [a-b]+)?
value ::= [0-9]+ | "(" root ")"
"""
LARGE = record(**{f"field number {i}": DATE for i in range(6)})
CONSTRAINTS = {
    **{name: {"json": schema} for name, schema in SCHEMAS.items()},
    "large options": {"json": optional(a=LARGE, b=array(LARGE), ab={"anyOf": [LARGE, INTEGER]})},
    "deep": {"json": optional(a={"$ref": "#"}, b=record(long_name=DATE, a={"$ref": "#"}))},
    "spaced": {"json": optional(a=LARGE, b=STRING), "whitespace_pattern": " {3}"},
    "wide characters": {"json": optional(a={**STRING, "pattern": "^🦉{30}$"}, b=STRING)},
    "quote": {"json": record(a={**STRING, "x-quote": True}, b=INTEGER), "source": "ab ba é" * 3},
    "regex": {"regex": r"a+(b[0-9]{60}|-(?=.*1)[a1]{9})?"},
    "unbounded": {
        "json": array({**STRING, "x-quote": True, "pattern": "b"}, uniqueItems=True, minItems=2),
        "source": "ab ba é" * 3,
    },
    "periods": {"regex": r"(?=(.{13})*$)(a{17})*"},
    "negation": {"json": {**STRING, "pattern": "^b*a*$", "not": {"pattern": "^b+a{0,30}$"}}},
    "email": {"json": optional(a={**STRING, "format": "email"})},
    "choice": {"choice": ["a", "ab" * 40, "b"]},
    "spans": in_turn(pattern("[a-c]+"), pattern("[0-9]+")),
    "three spans": in_turn(pattern("a*"), pattern("[ab]*1"), TEXT, const("."), pattern("b+")),
    "calls": calls(SCHEMAS["person"]),
    "markup": calls(optional(["a"], a=STRING, b=LARGE, ab=INTEGER), style="qwen_xml"),
    "nested markup": calls(optional(a=array(SCHEMAS["person"]), b=LARGE), style="cohere_xml"),
    "lark": {"grammar": SUM},
    "gbnf": {"grammar": QUERY},
}


@pytest.fixture(scope="module")
def compiler():
    return Compiler(toy.vocabulary(), Limits())


def without_bound(compiler, options):
    """A new grammar that takes no step on trust, but prices every token of every mask."""
    compiler.store.clear()
    constraint = GuidedDecodingParams(**options, close_on_limit=True).constraint()
    grammar = compiler.compile(constraint)
    grammar._closing().growth = Growth(inf, inf)
    return grammar


def assert_same_masks(one, other, seed, steps):
    rng, token_ids = random.Random(seed), []
    while len(token_ids) < steps and not one.is_terminated():
        assert toy.allowed(one) == toy.allowed(other), toy.vocabulary().decode(token_ids)
        token_id = draw_token(one.mask().words, toy.vocabulary(), rng, 0.03)
        if token_id is None:
            break
        token_ids.append(token_id)
        assert one.accept_token(token_id) and other.accept_token(token_id)


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_with_an_ample_budget_each_mask_is_the_plain_one(name, compiler):
    options = CONSTRAINTS[name]
    plain = toy.compiled(options.get("json"), **{k: v for k, v in options.items() if k != "json"})
    params = GuidedDecodingParams(**options, close_on_limit=True)
    for grammar in (compile_grammar(params, toy.vocabulary()), without_bound(compiler, options)):
        for seed in (0, 0, 1):  # cold, the same again, and another with warm caches
            matcher = grammar.matcher(AMPLE)
            assert_same_masks(matcher, plain.matcher(), seed, 30)
            assert not matcher.steered and matcher.steered_values == ()


def test_so_it_is_for_generated_schemas():
    for seed, (schema, options) in enumerate(satisfiable_cases(range(300, 340))):
        grammar = toy.compiled(schema, close_on_limit=True, **options)
        for _ in range(2):
            plain = toy.compiled(schema, **options).matcher()
            assert_same_masks(grammar.matcher(100_000), plain, seed, 30)


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_the_completion_never_outgrows_its_bound(name):
    params = GuidedDecodingParams(**CONSTRAINTS[name], close_on_limit=True)
    grammar = compile_grammar(params, toy.vocabulary())
    once, per_token, _ = grammar._closing().growth
    pricer = grammar.compiled.pricer(frozenset())
    for seed in range(6):
        matcher, rng, lengths = grammar.matcher(), random.Random(seed), []
        while len(lengths) < 60 and not matcher.is_terminated():
            length = pricer.cost(matcher._recognizer.state.completion(), inf, exact=True)
            for steps, earlier in enumerate(reversed(lengths), 1):
                assert length <= earlier + once + steps * per_token + 12  # the rest of an escape
            lengths.append(length)
            assert matcher.accept_token(draw_token(matcher.mask().words, toy.vocabulary(), rng, 0))


TREE = record(name={"enum": ["a"]}, children={"type": "array", "items": {"$ref": "#"}})


@pytest.mark.parametrize(
    ("schema", "level"), [({}, b"["), ({}, b'{"a":'), (TREE, b'{"name":"a","children":[')]
)
def test_an_output_that_only_nests_is_closed_in_time(schema, level):
    grammar, judge = toy.compiled(schema, close_on_limit=True), judge_of(schema)
    for budget in (None, 400, 400, 300):  # The later ones meet the steps that others have shared.
        matcher, token_ids = grammar.matcher(budget), []
        for token_id in toy.tokenize(level * 400)[:400]:
            if token_id not in matcher.mask():
                break
            assert matcher.accept_token(token_id)
            token_ids.append(token_id)
        if budget:
            rest = walk(matcher, toy.vocabulary(), random.Random(0), budget - len(token_ids))
            assert rest.outcome == "stop"
            assert judge(toy.vocabulary().decode(token_ids) + rest.data) == ("valid", "")


def test_recursion_that_is_not_used_leaves_closing_nothing_to_do():
    matcher = toy.compiled({}, close_on_limit=True).matcher(1000)
    assert all(map(matcher.accept_token, b'{"a":[1,{"b":2}],'))
    assert matcher._recognizer.plain_until > 700


def written(options, text, max_tokens):
    """A model that writes the text, and where a token is banned skips to the next that is not."""
    vocabulary = llama3.vocabulary()
    params = GuidedDecodingParams(**options, close_on_limit=True)
    matcher = compile_grammar(params, vocabulary).matcher(max_tokens)
    wanted = [*contenders.encoding().encode(text), *vocabulary.eos_token_ids]
    token_ids, rng, cut = [], random.Random(0), False
    while not matcher.is_terminated():
        mask = matcher.mask()
        # Once a value is cut, the model goes on with what comes after it.
        ahead = (i for i, t in enumerate(wanted) if t in mask and (not i or _is_mark(t)))
        index = next(ahead, None)
        cut |= index != 0
        token_id = draw_token(mask.words, vocabulary, rng, 1) if index is None else wanted[index]
        wanted = wanted if index is None else wanted[index + 1 :]
        assert matcher.accept_token(token_id)
        token_ids.append(token_id)
    assert len(token_ids) <= max_tokens
    assert matcher.steered == bool(matcher.steered_values) and matcher.steered >= cut
    return vocabulary.decode(token_ids).decode(), matcher.steered_values


def _is_mark(token_id):
    text = llama3.vocabulary().tokens[token_id]
    return text is None or text.startswith((b'"', b"]", b"}", b"<", b" </"))


VALUES = {
    "amount": (INTEGER, 48250),
    "price": ({"type": "number"}, -1234.56),
    "stamp": (INTEGER, 1735689600123),
    "when": ({**STRING, "format": "date-time"}, "2025-03-17T15:42:07.123+05:30"),
    "id": ({**STRING, "format": "uuid"}, "3f2b8c1e-9d4a-4e7b-a1c5-7e9f0b2d6a84"),
    "mail": ({**STRING, "format": "email"}, "ada.lovelace@analytical-engines.org"),
    "level": (
        {"enum": ["no", "needs a second look by the board"]},
        "needs a second look by the board",
    ),
    "paid": (BOOLEAN, False),
    "count": ({"type": ["null", "integer"]}, 7654321),
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("names", [*([name] for name in VALUES), list(VALUES)], ids="-".join)
def test_the_loss_falls_on_free_text(names, indent):
    schema = record(note=STRING, **{name: VALUES[name][0] for name in names})
    values = {name: VALUES[name][1] for name in names}
    text = json.dumps({"note": PROSE, **values}, indent=indent)
    output, steered = written({"json": schema}, text, 250)
    document = json.loads(output)
    note = document.pop("note")
    assert document == values
    assert len(note) > 150 and PROSE.startswith(note)
    assert steered[0] == "/note"


@pytest.mark.parametrize(
    "note", [STRING, {**STRING, "pattern": "^[a-z ]+$"}, {**STRING, "maxLength": 5000}]
)
@pytest.mark.parametrize("required", [["note"], ["note", "amount"]])
def test_any_free_text_yields_to_any_number(note, required):
    schema = optional(required, note=note, amount=INTEGER)
    output, steered = written({"json": schema}, json.dumps({"note": PROSE, "amount": 48250}), 60)
    assert json.loads(output)["amount"] == 48250
    assert steered == ("/note",)


TYPED = [
    (timedelta, "PT1H30M15S"),
    (Annotated[timedelta, p.Field(le=timedelta(days=2))], "1 day, 2:30:00"),
    (Annotated[datetime, p.Field(ge=datetime(2020, 1, 1))], "2025-03-17 15:42:07+05:30"),
    (date, "2025-03-17"),
    (time, "15:42:07.25"),
    (p.HttpUrl, "https://example.com/docs/page?id=7"),
    (p.AnyUrl, "mailto:ada@example.com"),
    (p.PostgresDsn, "postgres://ada:secret@db:5432/shop"),
    (p.EmailStr, "ada.lovelace@example.com"),
    (p.NameEmail, "Ada Lovelace <ada@example.com>"),
    (p.IPvAnyInterface, "192.168.10.200/255.255.255.0"),
    (p.IPvAnyNetwork, "2001:db8:85a3::/48"),
    (p.ByteSize, "150.5 MiB"),
    (p.Base64Bytes, "c3RydWN0dXJlZA=="),
    (UUID, "3f2b8c1e-9d4a-4e7b-a1c5-7e9f0b2d6a84"),
    (Decimal, "19999.99"),
    (Fraction, "355/113"),
    (complex, "1.5-2.25j"),
    (re.Pattern, "^[a-z]+ [0-9]+$"),
]


@pytest.mark.parametrize(("annotation", "value"), TYPED, ids=[value for _, value in TYPED])
def test_room_is_kept_for_each_pydantic_type_with_a_syntax(annotation, value):
    model = p.create_model("Noted", note=(str, ...), value=(annotation, ...))
    output, steered = written({"json": model}, json.dumps({"note": PROSE, "value": value}), 150)
    assert json.loads(output)["value"] == value
    assert steered[0] == "/note"


def test_a_call_in_markup_keeps_room_for_its_url():
    options = calls(record(note=STRING, link=schema_of(p.HttpUrl)), style="qwen_xml")
    output, _ = written(options, xml(note=PROSE, link="https://example.com/docs/page"), 150)
    assert "<parameter=link>https://example.com/docs/page</parameter>" in output


def test_a_list_loses_items_and_no_item_its_number():
    schema = record(lines=array(record(what=STRING, cost=INTEGER)), total=INTEGER)
    text = json.dumps({"lines": [{"what": "tea", "cost": 48250}] * 40, "total": 1930000})
    for max_tokens in range(70, 85):
        output, steered = written({"json": schema}, text, max_tokens)
        document = json.loads(output)
        assert {line["cost"] for line in document["lines"]} == {48250}
        assert "/lines" in steered and "/total" not in steered


def test_numbers_alone_may_use_the_whole_budget():
    text = json.dumps({"a": 48250, "b": 5, "c": 1234567})
    budget = len(contenders.encoding().encode(text)) + 1
    assert written({"json": record(a=INTEGER, b=INTEGER, c=INTEGER)}, text, budget)[0] == text


def xml(**arguments):
    members = (f"<parameter={key}>{value}</parameter>" for key, value in arguments.items())
    return f"<f>{''.join(members)}</f>"


def test_a_call_in_markup_keeps_room_for_its_number():
    options = calls(record(note=STRING, amount=INTEGER), style="qwen_xml")
    output, steered = written(options, xml(note=PROSE, amount=48250), 80)
    assert "<parameter=amount>48250</parameter>" in output
    assert steered[0] == "/0/note" and "/0/amount" not in steered


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"grammar": SUM}, "1 + (2 + 3)"),
        (in_turn(pattern("[a-c]+"), pattern("[0-9]+")), "abcab123"),
        ({"grammar": QUERY.replace("a-b", "a-z")}, "a users b users.age=(a other;);"),
    ],
)
def test_a_span_goes_on_where_another_could_begin(options, text):
    for _ in range(2):
        assert written(options, text, AMPLE) == (text, ())


NOTE = record(n=INTEGER, note=STRING)


@pytest.mark.parametrize(
    ("options", "text", "pointers"),
    [
        ({"json": STRING}, json.dumps(PROSE), [""]),
        ({"regex": "[a-z ]+"}, PROSE, [""]),
        ({"grammar": 'root ::= [a-z ]+ "<"'}, PROSE + "<", [""]),
        ({"json": NOTE}, json.dumps({"n": 1, "note": PROSE}), ["/note"]),
        (
            {"json": record(**{"a/~é": array(NOTE, maxItems=2)})},
            json.dumps(
                {"a/~é": [{"n": 1, "note": '"]'}, {"n": 2, "note": PROSE}]}, ensure_ascii=False
            ),
            ["/a~1~0é/1/note"],
        ),
        (
            {"json": optional(["a"], a=STRING, b=STRING)},
            json.dumps({"a": PROSE, "b": "x"}),
            ["/a", ""],
        ),
        ({"json": record(a=array(LARGE))}, '{"a": [{"field number 0": "2025"}]}', ["/a"]),
        (calls(NOTE), PROSE, [""]),
        (
            calls(NOTE),
            f'{{"n": <f>{{"n": 1, "note": "a"}}</f><f>{{"n": 2, "note": "{PROSE}"}}</f>',
            ["/1/note", ""],
        ),
        (
            calls(NOTE, style="qwen_xml"),
            f"So {xml(n=1, note='a')}{xml(n=2, note=PROSE)}",
            ["/1/note", ""],
        ),
    ],
)
def test_an_output_names_its_steered_values(options, text, pointers):
    steered = written(options, text, 120 if "structural_tag" in options else 50)[1]
    assert set(steered) - {""} == set(pointers) - {""}
    assert "structural_tag" in options or list(steered) == pointers


@pytest.mark.parametrize(
    "name", ["person", "order", "email", "tree", "anything", "calls", "markup"]
)
def test_far_from_the_limit_a_new_constraint_takes_the_plain_masks(name, monkeypatch):
    monkeypatch.setattr(closing, "Narrowing", None)
    monkeypatch.setattr(closing, "shortest_plan", None)
    params = GuidedDecodingParams(**CONSTRAINTS[name], close_on_limit=True)
    grammar = Compiler(toy.vocabulary(), Limits()).compile(params.constraint())
    matcher, plain, rng = grammar.matcher(1000), grammar.matcher(), random.Random(0)
    for _ in range(40):
        assert matcher.mask().id == plain.mask().id
        token_id = draw_token(plain.mask().words, toy.vocabulary(), rng, 0.05)
        assert matcher.accept_token(token_id) and plain.accept_token(token_id)


def test_a_long_form_is_priced_once_and_in_tokens(monkeypatch):
    calls = {"Narrowing": 0, "_extend": 0}

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments):
            calls[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(closing, "Narrowing")
    count(prices.Pricer, "_extend")
    document = {f"description_of_the_part_{i}": "a few words" for i in range(50)}
    options, text = {"json": record(**dict.fromkeys(document, STRING))}, json.dumps(document)
    budget = len(contenders.encoding().encode(text)) + 150
    assert budget < len(text) / 2
    assert written(options, text, budget) == (text, ())
    assert calls["Narrowing"] == 0
    assert calls["_extend"] < 10 * len(document)
