"""`structgen check` on one real schema and on many, beside scripts that ask its peers the same.

Each is a whole command, with its start. llguidance validates each schema, and xgrammar converts
each to a grammar. Neither needs a vocabulary for that, and neither says what it leaves unenforced.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import print_table

PEER = """
import sys, {0}
for path in sys.argv[1:]:
    schema = open(path, encoding="utf-8").read()
    try:
        {1}
    except Exception as error:
        print(error)
"""
VALIDATE = 'print(llguidance.LLMatcher.validate_grammar(llguidance.grammar_from("json", schema)))'
COMMANDS = {
    "structgen check": ["-c", "from structgen.cli import main; main()", "check"],
    "llguidance": ["-c", PEER.format("llguidance", VALIDATE)],
    "xgrammar": [
        "-c",
        PEER.format("xgrammar", "print(bool(xgrammar.Grammar.from_json_schema(schema)))"),
    ],
}


def timed(command: list) -> str:
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    result = subprocess.run([sys.executable, *command], capture_output=True, check=False)
    seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    if result.returncode < 0 or b"Traceback" in result.stderr or not result.stdout:
        return "crashed"
    return f"{sum(after[:2]) - sum(before[:2]):.2f} ({seconds:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maskbench", type=Path, help="a folder of MaskBench's JSON files")
    parser.add_argument("--schemas", type=int, default=1000)
    arguments = parser.parse_args()
    cases = random.Random(0).sample(sorted(arguments.maskbench.glob("*.json")), arguments.schemas)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, case.name) for case in cases]
        for case, path in zip(cases, paths, strict=True):
            path.write_text(json.dumps(json.loads(case.read_bytes())["schema"]))
        by_size = sorted(paths, key=lambda path: path.stat().st_size)
        inputs = {"The median schema": [by_size[len(paths) // 2]], "The largest": by_size[-1:]}
        rows = [
            [
                f"{name}, {sum(path.stat().st_size for path in files) / 1000:,.0f} kB",
                *(timed([*command, *files]) for command in COMMANDS.values()),
            ]
            for name, files in (inputs | {f"All {len(paths):,}": paths}).items()
        ]
    print_table("Processor seconds (and on the clock)", ["Input", *COMMANDS], rows)


if __name__ == "__main__":
    main()
