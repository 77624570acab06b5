"""Where an engine's processes spend their time, as sampled by py-spy."""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

RATE, LINES = 200, 25  # samples a second; functions listed for each process, beside ours


@contextlib.contextmanager
def sampled(pid: int, title: str, report: Path):
    """Appends to `report` the busiest functions of the process and its descendants."""
    with tempfile.TemporaryDirectory() as folder:
        stacks = Path(folder, "stacks")
        options = f"--pid {pid} --subprocesses --nonblocking --function --rate {RATE} --format raw"
        spy = subprocess.Popen(
            ["py-spy", "record", *options.split(), "--output", stacks], stdout=subprocess.DEVNULL
        )
        try:
            yield
        finally:
            spy.send_signal(signal.SIGINT)
            try:
                spy.wait(10)
                with report.open("a") as file:
                    print(
                        f"\n# {title}",
                        *_summary(stacks.read_text(errors="replace")),
                        sep="\n",
                        file=file,
                    )
            except Exception as error:  # No profile is worth the rest of a run.
                spy.kill()
                print(f"no profile of {title}: {error}", file=sys.stderr)


def _summary(stacks: str):
    totals, own, within = Counter(), defaultdict(Counter), defaultdict(Counter)
    for stack, count in re.findall(r"^(process .*) (\d+)$", stacks, re.MULTILINE):
        *_, process, frames = ["", "", *re.split(r'(process \d+:".*?")(?:;|$)', stack)]
        # A forked process has its parent's frames below its own.
        functions = frames.rpartition("BaseProcess.run ")[2].split(";")
        totals[process] += int(count)
        own[process][functions[-1]] += int(count)
        within[process].update(dict.fromkeys(functions, int(count)))
    for process, total in totals.most_common(4):
        yield f"\n## {process:.80}: busy for {total / RATE:.1f} s\n  own  with callees"
        listed = dict(own[process].most_common(LINES)) | dict(within[process].most_common(LINES))
        for function, count in within[process].items():
            if "(structgen" in function and count > 0.003 * total:
                listed[function] = count
        for function in sorted(listed, key=within[process].get, reverse=True):
            shares = (counts[process][function] / total for counts in (own, within))
            yield "{:6.1%} {:6.1%}  {}".format(*shares, function)
