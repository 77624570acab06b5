"""Whether every mask from the position cache is bit-equal to one that is worked out afresh.

Each MaskBench schema gets its valid documents and some random walks, with rollbacks, under one of
six sets of options. So do calls of each three schemas as tools, in JSON and in markup. All share
one cache, and later outputs reuse the masks of earlier ones. The fresh masks come from the plain
walk, with none of the short cuts that schemas share, and under closing every token is priced
however large the budget. Exits with 1 on a difference.
"""

import argparse
import itertools
import json
import random
import sys
from collections import Counter
from functools import partial
from math import inf

import numpy as np

from benchmarks import contenders, harness, llama3
from benchmarks.report import print_table
from structgen import ConstraintError, GuidedDecodingParams
from structgen.cursor.state import StateTable
from structgen.grammar.compiler import Compiler
from structgen.grammar.positions.growth import Growth
from structgen.grammar.positions.state_cache import StateCache
from structgen.grammar.positions.walk import Walk
from structgen.limits import Limits
from tests.walks import draw_token

OPTIONS = [
    {"extra_keys": order == "any", "key_order": order, "close_on_limit": closing}
    for order, closing in itertools.product(("flexible", "declared", "any"), (False, True))
]
STYLES = ["json", "qwen_xml", "json", "glm_xml", "json", "deepseek_xml", "minimax_m3_xml"]
_unique = itertools.count(1 << 60)


class NoTwoAlike(StateTable):
    """Gives every position a key of its own, so that none takes another's mask."""

    def key(self, state):
        if state.key is None:
            state.key = next(_unique)
        return state.key


def plain_mask(compiled, cache, state):
    store, by_id = compiled.store, compiled.by_id
    walk = Walk(store, compiled.lexemes)
    walk.visit(state, store.index.trie)
    walk.parts += (tokens for tokens, _ in by_id.options(state))
    banned = [i for i in {*walk.suspects, *by_id.suspects()} if by_id.take(state, i) is None]
    return cache.keep(state.key, store.combine(walk.parts, banned))


def cases(paths):
    """A name, a constraint and valid outputs."""
    entries, styles = [], itertools.cycle(STYLES)
    for path in paths:
        entry = json.loads(path.read_bytes())
        yield path.name, {"json": entry["schema"]}, harness.valid_documents(entry)
        entries.append(entry)
        if len(entries) == 3:
            yield f"the tools up to {path.name}", *as_tools(entries, next(styles))
            entries = entries[-1:]  # Tags share a tool's tree.


def as_tools(entries, style):
    tags, outputs = [], []
    for index, entry in enumerate(entries):
        mark, begin = {"name": str(index), "strict": False}, f"<call={index}>\n"
        body = {"type": "json_schema", "json_schema": entry["schema"], "style": style, "tool": mark}
        tags.append({"type": "tag", "begin": begin, "content": body, "end": "</call>"})
        documents = harness.valid_documents(entry)[:1] if style == "json" else []
        outputs += [f"{begin}{text}</call> Done." for text in documents]
    root = {"type": "triggered_tags", "triggers": ["<call="], "tags": tags, "at_least_one": True}
    return {"structural_tag": {"format": root}}, outputs


def compare(cached, fresh, budget, token_ids, rng, counts):
    """Follow the tokens, or walk at random for as long as the budget lasts."""
    store, parsed = fresh.compiled.store, fresh.compiled.parsed
    fresh.compiled.state_cache = lambda: StateCache(
        store, NoTwoAlike(store.index, {}), parsed.start()
    )
    fresh.compiled.mask_at = partial(plain_mask, fresh.compiled)
    if fresh.closes:
        fresh._closing().growth = Growth(inf, inf)
    matchers, steps = (cached.matcher(budget), fresh.matcher(budget)), 0
    for token_id in token_ids or [None] * budget:
        first, second = (matcher.mask().words for matcher in matchers)
        counts["masks"] += 1
        counts["different"] += not np.array_equal(first, second)
        if token_id is None and steps > 2 and rng.random() < 0.05:
            for matcher in matchers:
                matcher.rollback(2)
            steps -= 2
            counts["rollbacks"] += 1
            continue
        if token_id is None:
            token_id = draw_token(first, llama3.vocabulary(), rng)
        if token_id is None or not all(matcher.accept_token(token_id) for matcher in matchers):
            break
        steps += 1
        if matchers[0].is_terminated():
            break
    counts["steered outputs"] += matchers[0].steered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    harness.add_maskbench(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--walks", type=int, default=2, help="walks a schema")
    parser.add_argument("--tokens", type=int, default=40, help="beyond the shortest document")
    arguments = parser.parse_args()
    if not arguments.maskbench:
        parser.error("--maskbench is required")

    compilers = [Compiler(llama3.vocabulary(), Limits()) for _ in range(2)]
    counts = Counter(dict.fromkeys(["schemas", "tags", "masks", "rollbacks", "different"], 0))
    for name, kind, texts in cases(harness.maskbench_paths(arguments)):
        rng = random.Random(f"{arguments.seed} {name}")
        options = rng.choice(OPTIONS)
        constraint = GuidedDecodingParams(**kind, **options).constraint()
        documents = [contenders.token_ids_of(text) for text in texts]
        before = counts["different"]
        try:
            grammars = [compiler.compile(constraint) for compiler in compilers]
            budget = arguments.tokens
            if grammars[0].closes:  # Some start far from their limit.
                budget = grammars[0].min_tokens() + budget * rng.choice((1, 4))
            for token_ids in [*documents, *[None] * arguments.walks]:
                compare(*grammars, budget, token_ids and token_ids[:300], rng, counts)
        except ConstraintError:
            continue
        except TimeoutError:
            counts["over time"] += 1
            print(f"{name} has a mask past the time limit under {options}")
        counts["schemas" if "json" in kind else "tags"] += 1
        counts["with a guard"] += bool(grammars[0].compiled.parsed.notes.guards)
        if counts["different"] > before:
            print(f"{name} differs under {options}")
    print_table("Cached masks against fresh ones", list(counts), [counts.values()])
    sys.exit(bool(counts["different"]))


if __name__ == "__main__":
    main()
