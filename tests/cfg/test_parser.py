"""The parser takes a grammar's texts, and its masks hold exactly the tokens that it takes."""

import json
import random

import lark
import pytest

from structgen import ConstraintError, GuidedDecodingParams
from structgen.cfg import gbnf
from structgen.cursor.grammars import grammar_format
from structgen.cursor.state import END
from structgen.cursor.tags.context import Context
from structgen.grammar.compiler import Compiler
from structgen.grammar.recursive import suffixes
from structgen.limits import Limits
from structgen.regex.spellings import Spelling
from structgen.vocabulary import Vocabulary
from tests.backends.support import accepted, grammar_of, mask_ids, small_vocabulary
from tests.cfg.support import NoTokens, language_of, parses, random_gbnf, random_lark, texts_over


@pytest.fixture(scope="module")
def crossing():
    """Every short text is a token, so most tokens cross several terminals."""
    texts = [text.encode() for text in texts_over("abc# ") if 1 < len(text) < 4]
    longer = [text.encode() for text in random.Random(0).sample(texts_over("abc# "), 150)]
    tokens = [b"<end>", *(bytes([byte]) for byte in range(256)), *texts, *longer]
    return Vocabulary(tokens, [0], {"<end>": 0})


def walk(grammar, vocabulary, rng, steps, budget=None):
    """Checks each mask against the matcher's own verdicts. Returns the text if it ended."""
    matcher, taken = grammar.matcher(budget), []
    for _ in range(steps):
        ids = mask_ids(matcher)
        assert ids, f"dead end after {vocabulary.decode(taken)}"
        if budget is None:
            every = range(len(vocabulary.tokens))
            assert ids == {i for i in every if matcher.validate_tokens([i])}, vocabulary.decode(
                taken
            )
        token_id = rng.choice(sorted(ids))
        assert matcher.accept_token(token_id)
        if matcher.is_terminated():
            return vocabulary.decode(taken).decode()
        taken.append(token_id)
    return None


def test_lark_has_all_that_earley_parses_and_nothing_that_it_cannot(crossing):
    rng, texts = random.Random(1), [text for text in texts_over("ab# ") if len(text) < 5]
    exact = 0
    for _ in range(30):
        text = random_lark(rng)
        try:
            usual, complete = (
                lark.Lark(text, lexer=name, ambiguity="forest")
                for name in ("dynamic", "dynamic_complete")
            )
            language = set(accepted(grammar_of(crossing, grammar=text), texts))
        except (lark.GrammarError, ConstraintError):
            continue
        differing = [each for each in texts if parses(usual, each) != (each in language)]
        assert all(each in language and parses(complete, each) for each in differing), text
        exact += not differing
    assert exact > 15


def random_grammars(rng, count):
    for _ in range(count):
        yield random_gbnf(rng)[0]
        yield random_lark(rng)


@pytest.mark.parametrize("few", [3, 100], ids=["arrays", "loops"])
def test_masks_are_exact(crossing, monkeypatch, few, count=12, seed=0):
    monkeypatch.setattr(suffixes, "_FEW", few)
    vocabulary = Vocabulary(crossing.tokens[:-few], [0], {"<end>": 0})  # with caches of its own
    rng, walked = random.Random(seed + few), 0
    for text in random_grammars(rng, count):
        inside = {"type": "grammar", "grammar": text, "syntax": "ebnf" if "::=" in text else "lark"}
        tag = {"format": {"type": "tag", "begin": "c", "content": inside, "end": "b#"}}
        for params in ({"grammar": text}, {"structural_tag": tag}):
            try:
                grammar = grammar_of(vocabulary, **params)
            except ConstraintError:
                continue
            walk(grammar, vocabulary, rng, 4)
            walked += 1
    assert walked > 3 * count


def test_closing_ends_in_time(crossing, count=15, seed=0):
    rng, closed = random.Random(seed), 0
    for text in random_grammars(rng, count):
        try:
            grammar = grammar_of(crossing, grammar=text, close_on_limit=True)
        except ConstraintError:
            continue
        for spare in (0, 2, 8):
            budget = grammar.min_tokens() + spare
            output = walk(grammar, crossing, rng, budget, budget)
            assert output is not None and grammar.accepts(output.encode()), text
            closed += 1
    assert closed > 4 * count


LINES = 'start: ("(" NL? start ")" | "a") NL\nNL: "\\n"\n%ignore " "\n%ignore /#[^\\n]*/'


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        'start: /a\\b/ x | "(" start ")"\nx: "b" | "+("',
        'start: "(" start ")" | %json {"type": "array"} | <|call|> "a"\n%ignore " "',
        'root ::= "(" root ")" | [^()]{2,6} "é" | [a-c] root [a-c]',
        'start: "(" start ")" | /\\w+/ ("春" | "é"i)?\n%ignore " "',
    ],
)
def test_no_mask_leads_to_a_dead_end(text):
    rng, vocabulary = random.Random(0), small_vocabulary()
    grammar = grammar_of(grammar=text, close_on_limit=True)
    for _ in range(3):
        walk(grammar, vocabulary, rng, 8)
    for budget in 4 * [grammar.min_tokens() + 5]:
        assert walk(grammar, vocabulary, rng, budget, budget) is not None


def test_what_stands_only_in_loops_is_known_from_the_start():
    grammar = grammar_of(grammar='root ::= ([a-z]+ | ")" root "+" | <|call|>)*')
    assert list(grammar.special_tokens.values()) == [b"<|call|>"]
    assert small_vocabulary().tokens.index(b"a)") in mask_ids(grammar.matcher())


def test_a_terminal_bans_nothing_past_the_grammar_s_end(crossing):
    inside = {"type": "grammar", "grammar": 'start: /[ab]+/ | "(" start ")"', "syntax": "lark"}
    tag = {"format": {"type": "tag", "begin": "c", "content": inside, "end": "b#"}}
    matcher = grammar_of(crossing, structural_tag=tag).matcher()
    assert matcher.accept_bytes(b"c")
    assert crossing.tokens.index(b"ab#") in mask_ids(matcher)


def test_a_long_list_of_words(crossing):
    rng = random.Random(0)
    words = " | ".join(f'"{word}"' for word in rng.sample(texts_over("abc")[1:], 210))
    text = f'root ::= " "? word ("#" root)* | "#" root "#"\nword ::= {words}'
    grammar = grammar_of(crossing, grammar=text, close_on_limit=True)
    for _ in range(3):
        walk(grammar, crossing, rng, 4)
        assert walk(grammar, crossing, rng, 4, budget=4)


def test_a_comment_may_begin_only_where_its_line_may_end():
    matcher = grammar_of(grammar=LINES).matcher()
    assert not matcher.accept_bytes(b"#")
    assert matcher.accept_bytes(b"(# x\na # y\n")
    assert not matcher.accept_bytes(b"#")


@pytest.mark.parametrize(
    "text",
    [
        'root ::= x root "a" | "b"\nx ::= ("c" x "c")?',
        'root ::= x? y "a" | "b"\nx ::= "c" x y\ny ::= x* root y "b" | x x | ""',
        'root ::= x\nx ::= y "a" x "a" | "c"\ny ::= x "b" y "b" | "c"? y "a" x "c" | "b"',
        'root ::= "a" x | "c"\nx ::= "b" root | root "b" | y\ny ::= x | "c" "c" y?',
    ],
)
def test_hidden_and_mutual_recursion(text):
    language = language_of(gbnf.read(text).rules, "abc")
    assert set(accepted(grammar_of(grammar=text), texts_over("abc"))) == language


@pytest.mark.parametrize(("low", "high"), [(0, 300), (129, 129), (131, 400), (257, "")])
def test_large_counts(low, high):
    grammar = grammar_of(grammar=f'root ::= x{{{low},{high}}}\nx ::= "a" | "(" x ")"')
    matcher = grammar.matcher()
    for count in range(402):
        assert matcher.is_complete() == (count >= low)
        if not matcher.accept_bytes(b"(a)"):
            break
    assert count == (high or 401)


def test_right_recursion_through_several_rules_keeps_the_stack_flat():
    grammar = grammar_of(grammar='root ::= "a" x | "(" root ")"\nx ::= "," root | ""')
    recognizer, positions = grammar.compiled.start(), set()
    for _ in range(20):
        assert recognizer.advance_bytes(b"a,")
        positions.add(recognizer.state.format)
    assert len(positions) == 1


def test_rules_that_double_at_each_level():
    text = "root ::= r0\n" + "".join(f"r{i} ::= r{i + 1} r{i + 1}?\n" for i in range(60))
    assert accepted(grammar_of(grammar=text + 'r60 ::= "a" | "bc"'), ["abca", "b"]) == ["abca"]


def test_the_limit_on_a_mask_ends_an_ambiguous_grammar(crossing):
    text = 'r0: "ab" | r2? r0 | "b"\nr1: r2* r1 | r0* | " "\nr2: r1+ | "\\n" | ","'
    compiler = Compiler(crossing, Limits(mask_seconds=0.005))
    matcher = compiler.compile(GuidedDecodingParams(grammar=text).constraint()).matcher()
    with pytest.raises(TimeoutError, match="STRUCTGEN_MASK_SECONDS"):
        for _ in range(200):
            matcher.mask()
            assert matcher.accept_bytes(b"b")


def test_outputs_go_on_when_the_caches_are_dropped(crossing):
    text = 'start: "c" start "c" | /[ab]+/ ("#" start)?\n%ignore " "'
    compiler = Compiler(crossing, Limits(mask_cache_bytes=100_000))
    grammar = compiler.compile(GuidedDecodingParams(grammar=text).constraint())
    parser = grammar.compiled.parsed.start().format
    first = parser.start()
    for seed in range(3):
        walk(grammar, crossing, random.Random(seed), 8)
    assert parser.start() is not first


def value_format(text, **options):
    context = Context(GuidedDecodingParams(grammar=text).constraint(), Limits(), NoTokens(None))
    return grammar_format(context, text, **options)


def takes(format, data):
    state = format.enter(END).feed(data)
    return bool(state and state.complete)


def test_a_grammar_inside_a_json_string():
    text = 'start: (ESCAPED_STRING | "(" start ")" | "\\\\") "\\n"\n%ignore /[ \\t]/\n'
    format = value_format(text + "%import common.ESCAPED_STRING", spelling=Spelling.COMMON_ESCAPES)
    for value, is_valid in [('(\t"é\\"" \n)\n', True), ("\\\n", True), ('"a"', False)]:
        assert takes(format, json.dumps(value, ensure_ascii=False)[1:-1].encode()) == is_valid
        assert takes(format, json.dumps(value)[1:-1].encode()) == is_valid
        assert not takes(format, value.encode())


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder"])
def test_masks_are_exact_in_a_custom_tool(family):
    text = 'start: ("<" /[a-z\\/"é]+/ ">" | "(" start ")" | "\\n")+\n%ignore " "'
    tools = [{"name": "f", "grammar": {"syntax": "lark", "definition": text}}]
    calls = {"type": "tool_calls", "family": family, "tools": tools, "required": True}
    grammar, rng = grammar_of(structural_tag={"format": calls}), random.Random(0)
    opening = {
        "hermes": b'<tool_call>\n{"name": "f", "arguments": {"input": "',
        "qwen3_coder": b"<tool_call>\n<function=f>\n<parameter=input>\n",
    }[family]
    for written in (b"", b"<a", b"(<a>", b"</parameter", b"<a>"):
        matcher = grammar.matcher()
        assert matcher.accept_bytes(opening + written)
        for _ in range(3):
            ids = mask_ids(matcher)
            every = range(len(small_vocabulary().tokens))
            assert ids == {i for i in every if matcher.validate_tokens([i])}
            assert matcher.accept_token(rng.choice(sorted(ids)))


def test_a_value_never_holds_its_closer_even_across_terminals():
    format = value_format('start: ("<" | /[a-z\\/]+/ | ">" | "(" start ")")+', banned="</f>")
    assert takes(format, b"(</g></f)>")
    assert not takes(format, b"(<</f>)")


@pytest.mark.parametrize(
    ("text", "message"),
    [("start: %json {}", "cannot hold tokens"), ('start: "a" (', "line 1, column 13")],
)
def test_what_a_value_cannot_have_is_refused(text, message):
    with pytest.raises(ConstraintError, match=message):
        value_format(text, spelling=Spelling.COMMON_ESCAPES)
