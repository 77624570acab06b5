"""The results file, which has a JSON object for each round, and its tables."""

import json
import statistics
import sys
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.replay.settings import SETTINGS
from benchmarks.report import print_table

OURS = "structgen"
Cells = dict[tuple[str, str], dict[str, list[dict]]]


def read(paths: list[Path]) -> Cells:
    """Rounds by setting and workload, and then by contender. A later run replaces an earlier."""
    cells: Cells = defaultdict(dict)
    for path in paths:
        for row in map(json.loads, path.read_text().splitlines()):
            rounds = cells[row["setting"], row["workload"]].setdefault(row["contender"], [])
            rounds[:] = [*(each for each in rounds if each["run"] == row["run"]), row]
    return dict(sorted(cells.items(), key=lambda cell: list(SETTINGS).index(cell[0][0])))


def kept(rounds: list[dict]) -> float:
    return statistics.median(row["kept"] for row in rounds)


def best_stock(contenders: dict[str, list[dict]]) -> str | None:
    stock = [name for name in contenders if name != OURS]
    return max(stock, key=lambda name: kept(contenders[name]), default=None)


def _median(rounds: list[dict], side: str, name: str, scale: float = 1) -> str:
    values = [row[side][name] for row in rounds if row[side][name] is not None]
    return f"{scale * statistics.median(values):.0f}" if values else "-"


def _row(contenders: dict[str, list[dict]]) -> list[str]:
    row = [""] * 6
    if rounds := contenders.get(OURS):
        endings = sum((Counter(each["bound"]["endings"]) for each in rounds), Counter())
        row = [
            f"{kept(rounds):.0%}",
            " ".join(f"{100 * each['kept']:.0f}" for each in rounds),
            f"{endings['stop'] / endings.total():.0%}" if endings else "-",
            _median(rounds, "free", "rate"),
            *(
                f"{_median(rounds, 'bound', name, 1000)} ({_median(rounds, 'free', name, 1000)})"
                for name in ("first", "gap")
            ),
        ]
    stock = best_stock(contenders)
    return [*row, f"{kept(contenders[stock]):.0%} {stock}" if stock else ""]


def show(cells: Cells) -> None:
    shares, firsts = [], []
    for (setting, workload), contenders in cells.items():
        if any("kept" in rounds[0] for rounds in contenders.values()):
            shares.append([setting, workload, *_row(contenders)])
            continue
        for name, rounds in contenders.items():
            times = (f"{t:.2f}" if isinstance(t, float) else t for t in rounds[0]["times"])
            firsts.append([workload, name, " ".join(times)])
    header = ["Setting", "Workload", "Kept", "By round", "Whole", "Free/s", "First, ms", "p99, ms"]
    if shares:
        title = "Throughput kept; the first token and the gap between tokens, (without constraints)"
        print_table(title, [*header, "Stock"], shares)
    if firsts:
        title = "Seconds to the first token of a new constraint, on a busy engine"
        print_table(title, ["Constraint", "Contender", "Each request"], firsts)


if __name__ == "__main__":
    show(read([Path(name) for name in sys.argv[1:]]))
