"""Draws docs/throughput.svg from the vLLM table of docs/performance.md."""

import argparse
import re
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| `[\w-]+` \| ([^|]+) \|" + 2 * r" (\d+)% \|", re.MULTILINE)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = ROW.findall((DOCS / "performance.md").read_text())
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "structgen"})
    figure = Figure(figsize=(9, 0.5 * len(rows) + 1.4), layout="constrained")
    axes = figure.subplots()
    series = (("structgen", -0.2, "#1f6fb2"), ("stock vLLM", 0.2, "#b0b0b0"))
    for column, (label, shift, colour) in enumerate(series, 1):
        shares = [int(row[column]) for row in rows]
        places = [index + shift for index in range(len(rows))]
        axes.bar_label(axes.barh(places, shares, 0.4, label=label, color=colour), fmt=" %d%%")
    axes.set(xlim=(0, 105), xticks=range(0, 101, 25))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    figure.supxlabel("Tokens a second with constraints, as a share of without", size="medium")
    figure.legend(handles=axes.containers, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(DOCS / "throughput.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
