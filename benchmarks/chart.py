"""Draws docs/throughput.svg from the results of `benchmarks.replay`."""

import argparse
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.replay import results
from benchmarks.replay.settings import SETTINGS
from benchmarks.workloads import SERVED

PANELS = {
    "Known schemas": ("32-schemas",),
    "Known tools": ("20-tools-json", SERVED),
    "New sets of tools": ("new-tools-json",),
    "New schemas": ("new-schemas",),
}
OURS, STOCK = "#1f6fb2", "#b0b0b0"


def draw_bar(axes, place: float, rounds: list[dict], colour: str) -> None:
    """The median of the rounds, and a line over their range."""
    shares, median = [100 * row["kept"] for row in rounds], 100 * results.kept(rounds)
    axes.barh(place, median, 0.4, color=colour)
    axes.hlines(place, min(shares), max(shares), color="black", linewidth=0.8)
    axes.text(max(shares) + 2, place, f"{median:.0f}%", va="center", size="small")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="later runs replace earlier ones")
    default = Path(__file__).parent.parent / "docs" / "throughput.svg"
    parser.add_argument("--out", type=Path, default=default)
    arguments = parser.parse_args()
    cells = results.read(arguments.results)
    cells = {key: cell for key, cell in cells.items() if not SETTINGS[key[0]].sampled}
    settings = list(dict.fromkeys(setting for setting, _ in cells))

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "structgen"})
    figure = Figure(figsize=(10, 0.45 * len(settings) + 1.4), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharex=True, sharey=True)
    for axes, (title, workloads) in zip(panels, PANELS.items(), strict=True):
        for (setting, workload), contenders in cells.items():
            if workload in workloads:
                bars = (results.OURS, -0.2, OURS), (results.best_stock(contenders), 0.2, STOCK)
                for name, shift, colour in bars:
                    if name in contenders:
                        draw_bar(axes, settings.index(setting) + shift, contenders[name], colour)
        axes.set_title(title, size="medium")
        axes.set(xlim=(0, 125), xticks=(0, 50, 100))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(settings)), [SETTINGS[name].title for name in settings])
    panels[0].invert_yaxis()
    figure.supxlabel("Tokens a second with constraints, as a share of without", size="medium")
    handles = [Patch(color=OURS, label="structgen"), Patch(color=STOCK, label="stock vLLM")]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(arguments.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
