"""The share of real texts' tokens that a grammar forces, and that jump-forward's drafts get right.

It needs no GPU. The vocabulary is Llama 3's, and the texts are those of `benchmarks.jumps`.
"""

import argparse
import tempfile
import warnings
from itertools import islice
from pathlib import Path

from benchmarks import workloads
from benchmarks.jumps import SPACED, requests_of
from benchmarks.replay import model
from benchmarks.report import print_table
from structgen import ConstraintWarning, GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.vocabulary import encoder_of

STREAMS = {
    "MaskBench documents": ("new-schemas", True),
    "Hermes calls, keys in any order": (workloads.SERVED, False),
    "Hermes calls, keys as declared": ("new-tools-json", False),
}


def counts(matcher, trace: list[int], encode, slots: int) -> tuple[int, int, int]:
    """Tokens in all, those that are forced, and those that are accepted as drafts."""
    forced, accepted, drafts = 0, 0, []
    for token_id in trace:
        forced += matcher.forced_tokens(encode, 1) == [token_id]
        if drafts[:1] == [token_id]:
            accepted, drafts = accepted + 1, drafts[1:]
        else:
            drafts = [*matcher._drafts(encode).get(token_id, ())][:slots]
        matcher.accept_token(token_id)
    return len(trace), forced, accepted


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the file that benchmarks.workloads wrote")
    parser.add_argument("--requests", type=int, default=300, help="of each kind")
    parser.add_argument("--drafts", type=int, default=7, help="slots a step")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConstraintWarning)
    with tempfile.TemporaryDirectory() as folder:
        model.write_tokenizer(Path(folder))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    vocabulary, encode = Vocabulary.from_tokenizer(tokenizer), encoder_of(tokenizer)
    streams, rows = workloads.streams(arguments.path), []
    for title, (name, is_whole) in STREAMS.items():
        for spelling, options in (("Default", {}), ("spaced", SPACED)):
            requests = requests_of(streams[name], is_whole, options, tokenizer.backend_tokenizer)
            found = []
            for request in islice(requests, arguments.requests):
                params = GuidedDecodingParams(**request.constraint, **request.options)
                matcher = compile_grammar(params, vocabulary).matcher()
                if matcher.validate_tokens(request.trace) == len(request.trace):
                    found.append(counts(matcher, request.trace, encode, arguments.drafts))
            tokens, *parts = map(sum, zip(*found, strict=True))
            rows.append([title, spelling, str(len(found)), *(f"{n / tokens:.0%}" for n in parts)])
    print_table("Tokens", ["Texts", "Whitespace", "Counted", "Forced", "Drafted rightly"], rows)


if __name__ == "__main__":
    main()
