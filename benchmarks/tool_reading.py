"""Processor time to read a reply with one long argument, beside vLLM's own parser.

Both run behind vLLM's parser interface in one process, and get the same pieces, a token each.
"""

import argparse
import itertools
import time

from benchmarks.report import print_table
from tests.tool_formats.support import record, written
from tests.vllm.families import FRAMES, Parsers, request_with

PARSERS = ["hermes", "llama3_json", "kimi_k2", "qwen3_coder", "glm47", "deepseek_v4", "gemma4"]
TOOLS = {"write": record(path={"type": "string"}, body={"type": "string"})}
LINES = ['def add(a, b):\n    """Return a < b or {a}."""\n', "    return [a + b]  # sum\n"]


def seconds(read, *arguments) -> float:
    """The least of several runs, or one that is long."""
    times = []
    while len(times) < 30 and sum(times) < 0.3:
        began = time.process_time()
        read(*arguments)
        times.append(time.process_time() - began)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", default=PARSERS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[20, 2000, 20000])
    arguments = parser.parse_args()
    parsers, rows = Parsers(), []
    source = list(itertools.islice(itertools.cycle(parsers.pieces("".join(LINES))), 100_000))
    for name, tokens in itertools.product(arguments.parsers, arguments.tokens):
        ours = parsers.kind(name)
        request = parsers.adjusted(ours, request_with(TOOLS))
        theirs = parsers.kind(name, plugin=False)
        body = "".join(text for text, _ in source[:tokens])
        text = written(request._structgen.tool_use.family, [("write", {"path": "a", "body": body})])
        text = FRAMES.get(name, ("",))[0] + text
        pieces = parsers.pieces(text)
        token_ids, row = [i for _, ids in pieces for i in ids], [name, tokens]

        def streamed(kind, request, pieces=pieces):
            reader = kind(parsers.tokenizer, request.tools)
            for number, piece in enumerate(pieces, 1):
                reader.parse_delta(*piece, request, [], finished=number == len(pieces))

        def whole(kind, request, text=text, token_ids=token_ids):
            kind(parsers.tokenizer, request.tools).parse(text, request, True, token_ids)

        for read in (streamed, whole):
            times = seconds(read, ours, request), seconds(read, theirs, request_with(TOOLS))
            row += [f"{1e6 * times[0] / len(pieces):.2f}", f"{times[0] / times[1]:.2f}x"]
        rows.append(row)
    header = ["Parser", "Tokens", "Streamed", "Of vLLM's", "Whole", "Of vLLM's"]
    print_table("Reading a reply, in µs a token", header, rows)


if __name__ == "__main__":
    main()
