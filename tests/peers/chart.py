#!/usr/bin/env python3
"""Draw the ratios in the output of `compare.py --json` as one chart. It needs matplotlib."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import tables
from measure import PEERS, Results

# Each panel's row of the table, its title, and the value at which its bars start.
PANELS = (
    ("warm_over_torch", "Cost of a warm operation\nover PyTorch's", 0),
    ("first_over_torch", "Driver calls in the first pass\nover PyTorch's", 0),
    ("peak_held", "Memory held\nover peak live bytes", 1),
    ("smallest", "Smallest device that completes\nover peak live bytes", 1),
)
OURS, THEIRS = "#1a73e8", "#b6bcc4"


def draw(axes: Axes, results: Results, row: str, start: int) -> None:
    """A bar for each allocator's geometric mean, and a tick for each trace."""
    for place, name in enumerate(results):
        ratios = [it for it in tables.figures_of(results, name)[row].values() if it]
        label = "takes the whole device"
        if ratios:
            mean = geometric_mean(ratios)
            label = f"{mean:.3f}, worst {max(ratios):.2f}"
            axes.barh(place, mean - start, 0.4, start, color=THEIRS if name in PEERS else OURS)
            axes.plot(ratios, [place] * len(ratios), "|", color="black", alpha=0.6, markersize=6)
        weight = "normal" if name in PEERS else "bold"
        axes.annotate(
            label, (start, place - 0.26), (4, 0), textcoords="offset points", weight=weight
        )
    if row == "first_over_torch":
        axes.set_xlim(right=4)
    axes.set_xlim(left=start)
    axes.set_ylim(len(results) - 0.5, -0.7)
    axes.set_yticks(range(len(results)), list(results))
    axes.spines[["top", "right"]].set_visible(False)


def chart(results: Results) -> Figure:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, (row, title, start) in zip(figure.subplots(1, 4, sharey=True), PANELS, strict=True):
        draw(axes, results, row, start)
        axes.set_title(title)
    count = len(next(iter(results.values())))
    figure.supxlabel(
        f"Less is better. Bars are geometric means, and ticks are the {count} traces. "
        "The drivers are stand-ins, not GPUs, and their calls are priced by a model.",
        fontsize="medium",
    )
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="what compare.py --json wrote")
    parser.add_argument("chart", type=Path, help="the file to write, such as ratios.svg")
    options = parser.parse_args()
    with rc_context({"font.size": 9, "svg.hashsalt": "stowmem", "text.parse_math": False}):
        try:
            chart(json.loads(options.runs.read_bytes())["runs"]).savefig(options.chart)
        except (OSError, ValueError, KeyError) as failure:
            parser.error(f"can't draw {options.runs}: {failure!r}")
