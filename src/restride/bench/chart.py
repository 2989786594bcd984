"""A benchmark run as a picture."""

from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from restride.bench.report import ModelResult, Report, Result

# Names, and colours that stay apart for colour-blind readers.
STYLES = {
    "restride": ("restride", "#0072b2"),
    "eager": ("eager PyTorch", "#8c8c8c"),
    "compile": ("torch.compile", "#e69f00"),
    "flaggems": ("FlagGems", "#cc79a7"),
    "sparse": ("sparse product", "#009e73"),
}
GROUP_WIDTH = 0.84  # of the step from one group of bars to the next
# By whether a step is compiled.
BASELINES = {False: ("beside eager PyTorch", "#0072b2"), True: ("compiled, beside torch.compile alone", "#e69f00")}


def draw(report: Report, path: Path) -> None:
    figure = _steps(report) if report.models else _calls(report)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)


def _steps(report: Report) -> Figure:
    """Each step's speed and peak memory, over those that it has without restride."""
    models = sorted(report.models, key=lambda model: (_is_compiled(model), -model.speedups[1]))
    figure = Figure(figsize=(10, 1.2 + 0.17 * len(models)), layout="constrained")
    speed, memory = figure.subplots(ncols=2, sharey=True, width_ratios=(3, 2))
    for place, model in enumerate(models):
        assert model.restride_peak_bytes and model.stock_peak_bytes
        (low, median, high), colour = model.speedups, BASELINES[_is_compiled(model)][1]
        bars = speed.barh(place, median, xerr=[[median - low], [high - median]], color=colour, error_kw={"lw": 0.8})
        speed.bar_label(bars, [f"{median:.2f}x"], padding=3, fontsize=8)
        bars = memory.barh(place, model.restride_peak_bytes / model.stock_peak_bytes, color=colour)
        label = f"{model.restride_peak_bytes / 1e9:.1f} of {model.stock_peak_bytes / 1e9:.1f} GB"
        memory.bar_label(bars, [label], padding=3, fontsize=8, bbox={"fc": "white", "lw": 0, "pad": 1})
    speed.set_yticks(range(len(models)), [model.name for model in models])
    speed.set_ylim(len(models) - 0.4, -0.6)
    titles = "speed with restride, and its quartiles (more is better)", "peak memory (less is better)"
    for axes, title, margin in zip((speed, memory), titles, (0.1, 0.35), strict=True):
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
        axes.set_xmargin(margin)
        axes.set_title(title, fontsize=9)
        axes.tick_params(labelsize=8)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Whole steps. {report.title}", fontsize=8)
    kinds = (BASELINES[kind] for kind in sorted(set(map(_is_compiled, models))))
    handles = [Patch(label=name, color=colour) for name, colour in kinds]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def _is_compiled(model: ModelResult) -> bool:
    return model.name.startswith(("compiled.", "by_hand."))


def _calls(report: Report) -> Figure:
    """Each contender's time over the floor, by family of cases."""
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
    return figure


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
