"""Processor time for grammars, beside llguidance and xgrammar.

    python -m benchmarks.grammars [--contenders structgen llguidance] [--only WORD] [--runs 3]
    python -m benchmarks.grammars --wordings

The first form times real languages, and the second small grammars that are worded to be slow.
"Cold" is the compile and the masks of a first text. Before each, structgen's masks are dropped and
it is warmed up as under vLLM. "Warm" is a token of a second, different text.
"""

import argparse
import gc
import itertools
import json
import random
import time
from statistics import median
from typing import NamedTuple

from benchmarks import contenders, languages, llama3
from benchmarks.contenders import RefusedError, count_generable, token_ids_of
from structgen import GuidedDecodingParams, compile_grammar

PATIENCE_SECONDS = 3
SPARE_TOKENS = 20  # of the budget under close_on_limit, so that the last masks are narrowed
WORDS = "the quick brown fox jumps over a lazy dog while seven old owls watch from their tree"

JSON_BY_RECURSION = r"""
root     ::= value
value    ::= object | array | string | number | "true" | "false" | "null"
object   ::= "{" ws "}" | "{" members "}"
members  ::= member | member "," members
member   ::= ws string ws ":" element
array    ::= "[" ws "]" | "[" elements "]"
elements ::= element | element "," elements
element  ::= ws value ws
string   ::= "\"" chars "\""
chars    ::= "" | char chars
char     ::= [^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4})
number   ::= "-"? digits ("." digits)?
digits   ::= [0-9] | [0-9] digits
ws       ::= "" | [ \t\n] ws
"""
JSON_IN_LARK = """
?start: value
?value: object | array | ESCAPED_STRING | SIGNED_NUMBER | "true" | "false" | "null"
array: "[" [value ("," value)*] "]"
object: "{" [pair ("," pair)*] "}"
pair: ESCAPED_STRING ":" value
%import common (ESCAPED_STRING, SIGNED_NUMBER, WS)
%ignore WS
"""
PROGRAM_IN_LARK = """
start: statement+
statement: "let" NAME "=" sum ";" | "if" sum "then" "{" statement* "}" | "say" ESCAPED_STRING ";"
sum: product | sum ("+" | "-") product
product: atom | product ("*" | "/") atom
atom: NAME | INT | "(" sum ")"
%import common.CNAME -> NAME
%import common (INT, ESCAPED_STRING, WS, SH_COMMENT)
%ignore WS
%ignore SH_COMMENT
"""


def prose(rng, count=400):
    return " ".join(rng.choices(WORDS.split(), k=count))


def bracketed(rng):
    return " ".join(f"{prose(rng, 40)} ({prose(rng, 9)} ({prose(rng, 5)}))" for _ in range(8))


def records(rng):
    rows = [
        {"id": rng.randrange(9999), "note": prose(rng, 20), "tags": prose(rng, 3).split()}
        for _ in range(12)
    ]
    return json.dumps(rows)


def program(rng):
    def line():
        a, b, c = prose(rng, 3).split()
        return rng.choice(
            [
                f"let {a} = ({b} + {rng.randrange(99)}) * {c};\n",
                f'if {a} - {b} then {{ say "{prose(rng, 8)}"; }}\n',
                f"# {prose(rng, 6)}\n",
            ]
        )

    return "".join(line() for _ in range(36)) + "let a = 1;"


def until(marker):
    """Any text up to the marker, with a rule for each of its letters."""
    lines = ["root ::= s0", f's{len(marker)} ::= ""']
    for index, letter in enumerate(marker):
        restart = f' | "{marker[0]}" s1' if index else ""
        lines.append(f's{index} ::= "{letter}" s{index + 1} | [^{letter}{marker[0]}] s0{restart}')
    return "\n".join(lines)


CASES = {
    "ambiguous loop": (
        'root ::= item+\nitem ::= word | "(" root ")"\nword ::= [a-z ]+',
        bracketed,
    ),
    "ambiguous loop, spaced": (
        'root ::= (item ws)+\nitem ::= word | "(" ws root ")"\nword ::= [a-z]+\nws ::= " "*',
        bracketed,
    ),
    "ambiguous loop, by recursion": (
        'root ::= root root | [^()]+ | "(" root ")"',
        bracketed,
    ),
    "ambiguous loop, counted": (
        'root ::= item{1,100}\nitem ::= [a-z ]+ | "(" root ")"',
        bracketed,
    ),
    "ambiguous loop, Lark": (
        'start: item+\nitem: WORD | "(" start ")"\nWORD: /[a-z ]+/',
        bracketed,
    ),
    "ambiguous loop, regular": ('root ::= (word " "?)+\nword ::= [a-z]+', prose),
    "right recursion": ('root ::= text\ntext ::= [^\\n] text | "\\n"', lambda r: prose(r) + "\n"),
    "right recursion, nested": (
        'root ::= [^()] root | "(" root ")" root | ""',
        bracketed,
    ),
    "right recursion, JSON": (JSON_BY_RECURSION, records),
    "right recursion, a state machine": (
        until("</thinking_process>"),
        lambda r: prose(r) + "</thinking_process>",
    ),
    "right recursion, padded": (
        'root ::= ws item ws ("," root ws)?\nitem ::= [a-z]+ | "(" root ")"\nws ::= " "*',
        lambda r: bracketed(r).replace(" ", ", "),
    ),
    "a table, regular": (
        'root ::= (cell "|" cell "|" [0-9]{1,4} "\\n")+\ncell ::= [^|\\n]{1,120}',
        lambda r: "".join(f"{prose(r, 3)}|{prose(r, 15)}|{r.randrange(999)}\n" for _ in range(20)),
    ),
    "JSON, Lark": (JSON_IN_LARK, records),
    "a program, Lark": (PROGRAM_IN_LARK, program),
}


class UnmeasuredError(Exception):
    pass


class Case(NamedTuple):
    grammar: str
    texts: list[str]


def columns(count):
    """A GBNF grammar for queries of one table."""
    rng = random.Random(count)
    tokens = (token.strip() for token in llama3.vocabulary().tokens[1000:30_000])
    words = [token.decode().lower() for token in tokens if token.isalpha()]
    names = ["_".join(rng.sample(words, 2)) for _ in range(count)]
    grammar = f"""
root      ::= "SELECT " column (", " column)* " FROM owls" (" WHERE " condition)? ";"
condition ::= test ((" AND " | " OR ") test)*
test      ::= column (" = " | " < " | " > ") value | "(" condition ")"
value     ::= [0-9]+ | "'" [^']* "'"
column    ::= {" | ".join(map(json.dumps, names))}
"""
    query = "SELECT {}, {}, {} FROM owls WHERE ({} > 12 OR {} = 'a lazy dog') AND {} < 3;"
    return Case(grammar, [query.format(*rng.sample(names, 6)) for _ in range(2)])


def real_languages():
    for name, syntax in itertools.product(languages.NAMES, ("lark", "gbnf")):
        yield f"{name}.{syntax}", Case(languages.grammar(name, syntax), languages.samples(name))
    yield "sql.lark, ten times", Case(languages.tenfold("sql"), languages.samples("sql"))
    for count in (100, 1000):
        yield f"{count:,} columns", columns(count)


def wordings():
    for name, (text, write) in CASES.items():
        yield name, Case(text, [write(random.Random(seed)) for seed in (1, 2)])


def plain(case):
    return {"grammar": case.grammar}, {}, case.texts


def closing(case):
    return {"grammar": case.grammar}, {"close_on_limit": True}, case.texts


def in_tag(case):
    syntax = "ebnf" if "::=" in case.grammar else "lark"
    content = {"type": "grammar", "grammar": case.grammar, "syntax": syntax}
    tag = {"type": "tag", "begin": "<code>", "content": content, "end": "</code>"}
    texts = [f"<code>{text}</code>" for text in case.texts]
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": tag})}, {}, texts


def in_tool(case):
    """As a custom tool's input, which is a JSON string and takes only Lark."""
    if "::=" in case.grammar:
        raise RefusedError
    tools = [{"name": "run", "grammar": {"syntax": "lark", "definition": case.grammar}}]
    calls = {"type": "tool_calls", "family": "hermes", "tools": tools, "required": True}
    bodies = (json.dumps({"name": "run", "arguments": {"input": text}}) for text in case.texts)
    texts = [f"<tool_call>\n{body}\n</tool_call>" for body in bodies]
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": calls})}, {}, texts


def known_terminals(case):
    """A new grammar, after another that has the same terminals."""
    return plain(case)


SETTINGS = {
    "with known terminals": known_terminals,
    "with close_on_limit": closing,
    "in a tag": in_tag,
    "in a custom tool": in_tool,
}
_numbers = itertools.count()


def measure(contender, setting, case):
    """Milliseconds to compile, for that and the first text, and for a token of the second."""
    if isinstance(contender, contenders.Structgen) and setting is not known_terminals:
        nothing = compile_grammar(GuidedDecodingParams(regex="a"), llama3.vocabulary())
        nothing.compiled.store.clear()
    contender.warm_up()
    gc.collect()
    gc.freeze()  # as vLLM does once it has started
    unseen = case._replace(grammar=case.grammar + "\n" * next(_numbers))
    constraint, options, texts = setting(unseen)
    outputs = list(map(token_ids_of, texts))
    marks = [time.process_time()]
    start = contender.compile(constraint, **options)
    marks.append(time.process_time())
    for token_ids in outputs:
        matcher = start(len(token_ids) + SPARE_TOKENS)
        for done in range(0, len(token_ids), 8):
            if (spent := time.process_time() - marks[-1]) > PATIENCE_SECONDS:
                raise UnmeasuredError(f"Over {1e3 * spent:,.0f}, by token {done}")
            if count_generable(matcher, some := token_ids[done : done + 8]) < len(some):
                raise UnmeasuredError("Loses a text")
        marks.append(time.process_time())
    began, compiled, first, second = (1e3 * mark for mark in marks)
    return compiled - began, first - began, (second - first) / len(outputs[1])


def cells(contender, setting, case, runs):
    try:
        results = [measure(contender, setting, case) for _ in range(runs)]
    except (RefusedError, UnmeasuredError) as error:
        return "Refused" if isinstance(error, RefusedError) else str(error)
    compiling, cold, warm = map(median, zip(*results, strict=True))
    return f"{cold:,.0f} ({compiling:,.0f}); {warm:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", default=contenders.DEFAULT)
    parser.add_argument("--wordings", action="store_true")
    parser.add_argument("--only", default="")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    entries = []
    for name in options.contenders:
        entries.append((name, contender := contenders.load(name), plain))
        if name == "structgen" and not options.wordings:
            entries += [(title, contender, setting) for title, setting in SETTINGS.items()]
    print("Each cell, in ms: cold (of which the compile); a warm token.\n")
    print("| Grammar | Tokens |", " | ".join(title for title, _, _ in entries), "|")
    print("|---" * (2 + len(entries)) + "|")
    for name, case in wordings() if options.wordings else real_languages():
        if options.only.lower() in name.lower():
            row = (cells(each, setting, case, options.runs) for _, each, setting in entries)
            count = len(token_ids_of(case.texts[0]))
            print(f"| {name} | {count} |", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
