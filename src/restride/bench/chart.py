"""A benchmark run as a picture: each contender's time over the floor, by family of cases."""

from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from restride.bench.report import Report, Result

# Names, and colours that stay apart for colour-blind readers.
STYLES = {
    "restride": ("restride", "#0072b2"),
    "eager": ("eager PyTorch", "#8c8c8c"),
    "compile": ("torch.compile", "#e69f00"),
    "flaggems": ("FlagGems", "#cc79a7"),
    "sparse": ("sparse product", "#009e73"),
}
GROUP_WIDTH = 0.84  # of the step from one group of bars to the next


def draw(report: Report, path: Path) -> None:
    # Small cases have no floor. If they are all there is, they are drawn in microseconds.
    floored = [case for case in report.workloads or report.cases if case.floor_us]
    groups, unit = _groups(floored or report.cases), "x" if floored else " µs"
    figure = Figure(figsize=(max(10, 0.6 * len(groups)), 3.4), layout="constrained")
    axes, width = figure.subplots(), GROUP_WIDTH / len(report.contenders)
    for number, contender in enumerate(report.contenders):
        means = {place: mean for place, cases in enumerate(groups.values()) if (mean := _mean(cases, contender))}
        if means:
            name, colour = STYLES[contender]
            places = [place + (number + 0.5) * width - GROUP_WIDTH / 2 for place in means]
            label = f"{name} {means[len(groups) - 1]:.2f}{unit}"
            bars = axes.bar(places, list(means.values()), width, color=colour, label=label)
            axes.bar_label(bars, fmt=lambda mean: f"{mean:.{1 if mean < 10 else 0}f}", fontsize=7)
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if floored:
        low = min(low, 0.7)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="the floor")
    ticks = [tick for power in range(6) for step in (1, 2, 5) if low <= (tick := step * 10**power) <= high]
    axes.set_yticks(ticks, [f"{tick}{unit}" for tick in ticks])
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylim(low, high * 1.1)
    axes.set_ylabel(f"time{' over the memory floor' * bool(floored)}\n(less is better)")
    axes.set_xticks(range(len(groups)), list(groups), fontsize=9, rotation=45 * (len(groups) > 10))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Geometric means. {report.title}", fontsize=8)
    figure.legend(loc="outside lower center", ncols=len(STYLES) + 1, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)


def _groups(cases: list[Result]) -> dict[str, list[Result]]:
    """By family, or the cases of a single family one by one; then all together."""
    groups: dict[str, list[Result]] = {}
    for case in cases:
        groups.setdefault(case.name.partition(".")[0], []).append(case)
    groups = groups if len(groups) > 1 else {case.name.partition(".")[2]: [case] for case in cases}
    return groups | {f"all {len(cases)}": cases}


def _mean(cases: list[Result], contender: str) -> float | None:
    values = [us / (case.floor_us or 1) for case in cases if (us := case.us(contender))]
    return geometric_mean(values) if values else None
