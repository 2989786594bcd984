"""What a record holds, as data and as a table."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT_VERSION = 1
ORDER_OF_COLUMNS = ("operator", "served", "bytes", "verified", "saved", "schedules", "handed back")

Layers = Mapping[str, Mapping[str, int]]


@dataclass
class Tally:
    """One operator's calls."""

    served: int = 0
    bytes: int = 0  # the least that the served calls had to move
    schedules: dict[str, int] = field(default_factory=Counter)
    handed_back: dict[str, int] = field(default_factory=Counter)  # by reason
    verified: int = 0
    differed: int = 0
    compared: int = 0
    stock_seconds: float = 0.0  # of the compared calls
    restride_seconds: float = 0.0

    def add(self, served: bool, detail: str, calls: int = 1, moved: int = 0) -> None:
        (self.schedules if served else self.handed_back)[detail] += calls
        self.served += calls * served
        self.bytes += moved

    @property
    def saved_seconds(self) -> float:
        return self.stock_seconds - self.restride_seconds


@dataclass(frozen=True)
class Difference:
    """A served call whose result was not PyTorch's."""

    operator: str
    schedule: str
    arguments: list[str]
    problem: str
    line: str

    def __str__(self) -> str:
        details = "".join(f"\n    {argument}" for argument in self.arguments)
        return (
            f"{self.operator} ({self.schedule}) differs from PyTorch: {self.problem}\n  at {self.line}\n  with{details}"
        )


def as_json(tallies: Mapping[str, Tally], layers: Layers, difference: Difference | None) -> dict[str, Any]:
    operators = {
        name: {key: dict(value) if isinstance(value, dict) else value for key, value in vars(tally).items()}
        for name, tally in tallies.items()
    }
    found = {"format_version": FORMAT_VERSION, "operators": operators, "difference": difference and asdict(difference)}
    return found | ({"layers": {name: dict(own) for name, own in layers.items()}} if layers else {})


def table(tallies: Mapping[str, Tally], verify: bool, compare: bool) -> Iterator[str]:
    """Plain lines that are never wrapped, since they mostly end up in logs."""
    rows = [_cells(name, tally) for name, tally in tallies.items()]
    shown = [name for name in ORDER_OF_COLUMNS if {"verified": verify, "saved": compare}.get(name, True)]
    widths = {name: max(len(text) for row in rows for text in (name, *row[name])) for name in shown}
    for row in ({name: [name] for name in shown}, *rows):
        for line in range(max(map(len, row.values()))):
            texts = {name: row[name][line] if line < len(row[name]) else "" for name in shown}
            aligned = (
                f"{text:{'>' if name in ORDER_OF_COLUMNS[1:5] else '<'}{widths[name]}}" for name, text in texts.items()
            )
            yield "  ".join(aligned).rstrip()


def layer_table(layers: Layers) -> Iterator[str]:
    width = max(map(len, layers), default=0)
    if layers:
        yield from ("", f"{'layer':<{width}}  calls")
    for name, outcomes in layers.items():
        for line, (outcome, count) in enumerate(Counter(outcomes).most_common()):
            yield f"{'' if line else name:<{width}}  {count:,} {'' if outcome == 'fused' else 'left alone: '}{outcome}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _cells(name: str, tally: Tally) -> dict[str, list[str]]:
    def counted(counts: Mapping[str, int]) -> list[str]:
        return [f"{count:,} {text}" for text, count in Counter(counts).most_common()]

    power = min(max(len(str(tally.bytes)) - 1, 0) // 3, 5)
    size = f"{tally.bytes / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{tally.bytes} B"
    return {
        "operator": [name],
        "served": [f"{tally.served:,}"],
        "bytes": [size] if tally.served else [],
        "verified": [f"{tally.verified:,}", *([f"{tally.differed:,} DIFFER"] if tally.differed else [])],
        "saved": [milliseconds(tally.saved_seconds)] if tally.compared else [],
        "schedules": counted(tally.schedules),
        "handed back": counted(tally.handed_back),
    }
