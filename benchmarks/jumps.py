"""Jump-forward through real vLLM on a GPU: how much sooner a request ends than with no constraint.

As in `benchmarks.replay`, the weights are random and each request's text is replayed, so a draft is
accepted if it is the text's next token. The baseline is an engine with no drafts, which writes the
same texts with no constraint. All engines use async scheduling and CUDA graphs, and run in turn.
No text comes twice. The figure is the ratio of the requests' mean times, from submission to end.

The options are the defaults, so the few documents with keys that their schema does not list are
not written whole. They count on neither side.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path

from benchmarks import workloads
from benchmarks.replay import model
from benchmarks.replay.engines import Engine
from benchmarks.replay.hosts import Request
from benchmarks.report import print_table
from structgen.tool_formats import Tool, ToolUse

SEATS = 32
CALL = "<tool_call>"
SPACED = {"whitespace_pattern": "spaced"}
# A title, the stream that it is from, whether the words before a call stay, and the options.
WORKLOADS = [
    ("A call, 20 known tools", workloads.SERVED, False, {}),
    ("The same, spaced", workloads.SERVED, False, SPACED),
    ("Words, then a call", workloads.SERVED, True, {}),
    ("A call, new sets of tools", "new-tools-json", False, {}),
    ("32 known schemas", "32-schemas", True, {}),
    ("New schemas", "new-schemas", True, {}),
]


def keywords_of(name: str, drafts: int) -> dict:
    keywords: dict = {"max_num_seqs": SEATS, "kv_cache_memory_bytes": 1 << 30}
    if name != "plain":
        drafter = {"method": name.partition("+")[0], "num_speculative_tokens": drafts}
        keywords["speculative_config"] = drafter
        keywords["additional_config"] = {"structgen": {"jump_forward": name.endswith("+jumps")}}
    if not os.environ.get("CPU_HARNESS"):
        sizes = {1, 2, 4, 8, 16, 32, 64} | {(1 + drafts) * n for n in (1, 2, 4, 8, 12, 16)}
        keywords["compilation_config"] = {
            "custom_ops": ["none"],
            "mode": 0,
            "cudagraph_mode": "FULL",
            "cudagraph_capture_sizes": sorted(sizes),
        }
    return keywords


def requests_of(stream, keeps_words: bool, options: dict, tokenizer) -> Iterator[Request]:
    prompt = tokenizer.encode("Answer:", add_special_tokens=False).ids
    for constraint, text in stream:
        if tools := constraint.get("tools"):  # as the chat route makes a tag of them
            offered = [
                Tool(each["function"]["name"], each["function"]["parameters"]) for each in tools
            ]
            constraint = {"structural_tag": ToolUse("hermes", offered).structural_tag()}
        text = text if keeps_words else text[text.index(CALL) :]
        trace = tokenizer.encode(f"{text}<|end_of_text|>", add_special_tokens=False).ids
        yield Request(constraint, trace, prompt, options | {"extra_keys": False})


def timed(host, requests: list[Request], at_once: int) -> dict[int, tuple[float, int]]:
    """The seconds and the steps of each request that was written whole, by its place."""
    waiting, live, steps, done = enumerate(requests), {}, [0] * len(requests), {}
    while True:
        for place, request in islice(waiting, at_once - len(live)):
            began = time.monotonic()
            live[host.submit(request)] = place, began
        if not live:
            return done
        for key, _, reason in host.poll():
            place, began = live.pop(key) if reason else live[key]
            steps[place] += 1
            if reason == "stop":
                done[place] = time.monotonic() - began, steps[place]


def run_on(engines: dict[str, Engine], name: str, requests: list[Request], at_once: int) -> dict:
    if name == "plain":
        requests = [each._replace(constraint=None) for each in requests]
    return engines[name].call("", timed, requests, at_once, timeout=600)


def compare(engines: dict[str, Engine], requests: list[Request], at_once: int) -> dict[str, tuple]:
    """For each drafting engine: how many times as soon, tokens a step, and requests not whole."""
    runs = {name: run_on(engines, name, requests, at_once) for name in engines}
    plain, found = runs.pop("plain"), {}
    for name, run in runs.items():
        if not run:
            raise SystemExit(f"{name} wrote no request whole")
        seconds, steps = map(sum, zip(*run.values(), strict=True))
        before, tokens = map(sum, zip(*map(plain.get, run), strict=True))
        found[name] = before / seconds, tokens / steps, len(requests) - len(run), before / tokens
    return found


def measure(engines: dict[str, Engine], tokenizer, arguments) -> list[list[str]]:
    streams = {name: iter(each) for name, each in workloads.streams(arguments.path).items()}
    chosen = [
        (title, requests_of(streams[name], words, options, tokenizer))
        for title, name, words, options in WORKLOADS[: arguments.workloads]
    ]
    rounds: dict[tuple[str, int, str], list[tuple]] = {}
    for number, (_, requests) in enumerate(chosen):
        # Kernels compile, and known constraints become known.
        batch = [*islice(requests, arguments.warm_up)]
        for name in engines.keys() - {"plain"} if number else engines:
            run_on(engines, name, batch, 15)
    ends = time.monotonic() + arguments.seconds
    for number in count():
        for title, requests in chosen:
            for at_once in arguments.sequences:
                if number and time.monotonic() > ends:
                    return [row_of(key, figures) for key, figures in rounds.items()]
                batch = [*islice(requests, 2 * at_once + 1)]
                for name, figures in compare(engines, batch, at_once).items():
                    rounds.setdefault((title, at_once, name), []).append(figures)
                    print(
                        "ROUND", *row_of((title, at_once, name), [figures]), sep=" | ", flush=True
                    )
    raise AssertionError


def row_of(key: tuple, rounds: list[tuple]) -> list[str]:
    sooner, per_step, failed, step_seconds = zip(*rounds, strict=True)
    return [
        *map(str, key),
        f"{statistics.median(sooner):.2f}",
        " ".join(f"{each:.2f}" for each in sooner),
        f"{statistics.mean(per_step):.2f}",
        f"{1000 * statistics.mean(step_seconds):.1f}",
        str(sum(failed)),
    ]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    add, drafters = parser.add_argument, ["structgen", "suffix", "suffix+jumps"]
    add("path", type=Path, help="the file that benchmarks.workloads wrote")
    add("--shape", choices=model.SHAPES, default="8B", help="of the Llama model")
    add("--engines", nargs="+", choices=drafters, default=drafters[:1], help="by their drafts")
    add("--drafts", type=int, default=7, help="slots a step")
    add("--sequences", nargs="+", type=int, default=[1, 8], help="at once")
    add("--workloads", type=int, default=len(WORKLOADS), help="only the first so many")
    add("--warm-up", type=int, default=60, help="requests of each workload that are not timed")
    add("--seconds", type=float, default=50, help="after which no further round is timed")
    add("--ranks", type=Path, help="Llama 3's tokenizer.model, if llama-models is not installed")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as temporary:
        folder, engines = Path(temporary), {}
        try:
            for name in ("plain", *arguments.engines):
                (folder / name).mkdir()
                engines[name] = Engine("plain", True, folder / name)
            model.write_model(folder, arguments.shape, arguments.ranks)

            def start(name: str) -> None:
                keywords = keywords_of(name, arguments.drafts)
                engines[name].start(folder, keywords, time.monotonic() + 600)

            with ThreadPoolExecutor(len(engines)) as pool:
                list(pool.map(start, engines))
            rows = measure(engines, Tokenizer.from_file(str(folder / "tokenizer.json")), arguments)
        finally:
            for engine in engines.values():
                engine.stop()
    header = ["Workload", "At once", "Drafts", "Times as soon", "By round", "Tokens a step"]
    header += ["Baseline, ms a token", "Not whole"]
    print_table(f"The {arguments.shape} shape, {arguments.drafts} draft slots", header, rows)


if __name__ == "__main__":
    main()
