"""A job whose rows share their instructions, with and without prefix caching.

The engine runs in this process. On a CPU the times are processor time.
"""

import argparse
import random
import time

from benchmarks import engine_models
from benchmarks.report import print_table
from structgen import LLM, SamplingParams


def run(folder, arguments, prompts, caching):
    clock = time.process_time if arguments.device == "cpu" else time.perf_counter
    params = SamplingParams(temperature=0, max_tokens=arguments.output_tokens, ignore_eos=True)
    options = {"device": arguments.device, "dtype": engine_models.dtype(arguments)}
    with LLM(folder, enable_prefix_caching=caching, in_process=True, **options) as llm:
        llm.generate([1, 2, 3], params, use_tqdm=False)
        start = clock()
        results = llm.generate(prompts, params, use_tqdm=False)
        return clock() - start, results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    engine_models.add_arguments(parser)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--shared-tokens", type=int, default=1000)
    parser.add_argument("--own-tokens", type=int, default=50)
    parser.add_argument("--output-tokens", type=int, default=32)
    arguments = parser.parse_args()

    draw = random.Random(0)
    shared = draw.choices(range(1000, 30000), k=arguments.shared_tokens)
    prompts = [
        shared + draw.choices(range(1000, 30000), k=arguments.own_tokens)
        for _ in range(arguments.rows)
    ]
    with engine_models.model_folder(arguments) as folder:
        runs = {caching: run(folder, arguments, prompts, caching) for caching in (False, True)}
    plain_seconds, plain = runs[False]
    print_table(
        f"{arguments.rows} rows of {arguments.shared_tokens} shared tokens, {arguments.own_tokens} "
        f"of their own and {arguments.output_tokens} of output; "
        f"{engine_models.describe(arguments)}",
        ["Prefix caching", "Seconds", "Speed", "Cached tokens", "Outputs as without"],
        [
            [
                "on" if caching else "off",
                f"{seconds:.1f}",
                f"{plain_seconds / seconds:.1f}x",
                sum(result.num_cached_tokens for result in results),
                sum(a.outputs == b.outputs for a, b in zip(results, plain, strict=True)),
            ]
            for caching, (seconds, results) in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
