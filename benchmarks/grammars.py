"""The time for a token of a grammar, as a ratio to llguidance's for a token of plain JSON.

    python -m benchmarks.grammars [--backend NAME] [--only WORD]

Each text is walked twice, with the Llama 3 vocabulary: as a grammar's first output, and then a
different text as its second. Growth is the last quarter's time over the second quarter's.
"""

import argparse
import json
import random
import time
from functools import partial

import llguidance
import llguidance.hf
import numpy as np

from benchmarks import llama3
from structgen import GuidedDecodingParams, compile_grammar
from structgen.vocabulary.mask import num_words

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


def steps_of(token_ids, fill, accept, clock=time.thread_time):
    times = []
    for token_id in token_ids:
        began = clock()
        fill()
        assert accept(token_id)
        times.append(clock() - began)
    return np.array(times)


def plain_json_seconds(encode, bitmask):
    tokenizer = llguidance.hf.from_tokenizer(llama3.tokenizer())
    strings = {"type": "array", "items": {"type": "string"}}
    properties = {"id": {"type": "integer"}, "note": {"type": "string"}, "tags": strings}
    row = {"type": "object", "properties": properties, "required": list(properties)}
    schema = {"type": "array", "items": row | {"additionalProperties": False}}
    matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_json_schema(schema))
    return steps_of(
        encode(records(random.Random(0))),
        lambda: matcher.unsafe_compute_mask_ptr(bitmask.ctypes.data, bitmask.nbytes),
        matcher.consume_token,
    ).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    vocabulary = llama3.vocabulary()
    bitmask = np.zeros((1, num_words(vocabulary.logits_width)), dtype=np.int32)

    def encode(text):
        return llama3.tokenizer().encode(text, add_special_tokens=False)

    def walk(grammar, text):
        matcher = grammar.matcher()
        # The other backends work in a helper process, which only the wall clock sees.
        clock = time.thread_time if grammar.backend == "guidance" else time.perf_counter
        fill = partial(matcher.fill_bitmask, bitmask, 0)
        return steps_of(encode(text), fill, matcher.accept_token, clock)

    unit = plain_json_seconds(encode, bitmask)
    walk(compile_grammar(GuidedDecodingParams(json=True), vocabulary), records(random.Random(0)))
    print(f"llguidance, plain JSON: {unit * 1e6:.0f} µs a token\n")
    print("| Grammar | Runs on | Compile, ms | First output | Second | Growth |")
    print("|---|---|---|---|---|---|")
    for name, (text, write) in CASES.items():
        if options.only.lower() not in name.lower():
            continue
        began = time.perf_counter()
        params = GuidedDecodingParams(grammar=text, backend=options.backend)
        grammar = compile_grammar(params, vocabulary)
        compiling = time.perf_counter() - began
        first, second = (walk(grammar, write(random.Random(seed))) for seed in (1, 2))
        quarters = [part.mean() for part in np.array_split(second, 4)]
        where = "cursor" if hasattr(grammar.compiled, "parsed") else grammar.backend
        print(
            f"| {name} | {where} | {compiling * 1e3:.0f} | {first.mean() / unit:.1f}x "
            f"| {second.mean() / unit:.1f}x | {quarters[3] / quarters[1]:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
