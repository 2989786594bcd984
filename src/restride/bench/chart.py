"""A benchmark run as a picture: each case's time over its floor."""

from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from restride.bench.report import Report

# Colours that stay apart for colour-blind readers, each with a shape of its own.
STYLES = {
    "restride": ("#0072b2", "o"),
    "eager": ("#555555", "s"),
    "compile": ("#e69f00", "^"),
    "flaggems": ("#cc79a7", "D"),
    "sparse": ("#009e73", "v"),
}


def draw(report: Report, path: Path) -> None:
    # Small cases have no floor. If they are all there is, they are drawn in microseconds.
    floored = [case for case in report.workloads or report.cases if case.floor_us]
    cases = floored or report.cases
    figure = Figure(figsize=(8.5, 1.6 + 0.24 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for contender in report.contenders:
        points = [(us / (case.floor_us or 1), row) for row, case in enumerate(cases) if (us := case.us(contender))]
        if points:
            values, rows = zip(*points, strict=True)
            colour, marker = STYLES[contender]
            label = f"{contender} {geometric_mean(values):.2f}" + ("x" if floored else " µs")
            axes.scatter(values, rows, c=colour, marker=marker, s=28, label=label, zorder=4 if marker == "o" else 3)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [tick for power in range(6) for step in (1, 2, 5) if low <= (tick := step * 10**power) <= high]
    axes.set_xticks(ticks, [f"{tick}x" if floored else str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(("time over the memory floor" if floored else "µs per call") + " (less is better)")
    axes.set_yticks(range(len(cases)), [case.name for case in cases], fontsize=8)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.grid(color="#e6e6e6")
    axes.set_title(report.title, fontsize=8)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, title="geometric mean")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)
