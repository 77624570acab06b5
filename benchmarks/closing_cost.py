"""What `close_on_limit` adds to the processor time of a valid document that fits its budget.

Each MaskBench schema is compiled and its first valid document is masked token by token, three
times, without closing and with it. The two have caches of their own, and take turns to go first.
"""

import argparse
import gc
import json
import statistics
import time
import warnings

import numpy as np

from benchmarks import contenders, harness, llama3
from benchmarks.report import print_table
from structgen import ConstraintError, GuidedDecodingParams
from structgen.grammar.compiler import Compiler
from structgen.limits import Limits
from structgen.vocabulary.mask import num_words

OUTPUTS = ("First, with the compile", "Second", "Third")
WARM_UP = 10  # schemas that are not counted


def seconds(compiler: Compiler, constraint, token_ids: list[int], budget: int) -> float | None:
    """None if a token is refused."""
    bitmask = np.zeros((1, num_words(llama3.vocabulary().logits_width)), dtype=np.int32)
    began = time.process_time()
    matcher = compiler.compile(constraint).matcher(budget)
    for token_id in token_ids:
        matcher.fill_bitmask(bitmask, 0)
        if not matcher.accept_token(token_id):
            return None
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    harness.add_maskbench(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spare", type=int, default=500, help="tokens beyond the document")
    arguments = parser.parse_args()
    if not arguments.maskbench:
        parser.error("--maskbench is required")

    warnings.simplefilter("ignore")
    gc.disable()  # Its pauses would fall on either side by chance.
    compilers = {closing: Compiler(llama3.vocabulary(), Limits()) for closing in (False, True)}
    rows, lost = [], 0
    for path in harness.maskbench_paths(arguments):
        entry = json.loads(path.read_bytes())
        if not (documents := harness.valid_documents(entry)):
            continue
        token_ids, row = contenders.token_ids_of(documents[0]), {}
        try:
            for closing in (False, True)[:: 1 if len(rows) % 2 else -1]:
                params = GuidedDecodingParams(json=entry["schema"], close_on_limit=closing)
                work = compilers[closing], params.constraint(), token_ids
                row[closing] = [seconds(*work, len(token_ids) + arguments.spare) for _ in OUTPUTS]
        except ConstraintError:
            continue
        if None not in row[False]:
            lost += None in row[True]
            rows += [] if None in row[True] else [row]
        gc.collect(0)
    rows, table = rows[WARM_UP:], []
    for index, name in enumerate(OUTPUTS):
        plain, closed = ([row[closing][index] for row in rows] for closing in (False, True))
        median = statistics.median(map(float.__truediv__, closed, plain))
        means = (f"{1000 * statistics.mean(times):.2f}" for times in (plain, closed))
        table.append([name, *means, f"{sum(closed) / sum(plain):.2f}x", f"{median:.2f}x"])
    print_table(
        f"{len(rows)} schemas, {arguments.spare} tokens to spare; closing cut {lost} more",
        ["Output", "Plain, ms", "Closing, ms", "In all", "Median"],
        table,
    )


if __name__ == "__main__":
    main()
