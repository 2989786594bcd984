"""A benchmark run as data."""

from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT_VERSION = 1
NOISE_SHARE, NOISE_US = 0.05, 4  # within the first of eager's time, or by the wall clock either, a call is no slower


@dataclass
class Timing:
    us: float | None = None
    error: float | None = None
    problem: str | None = None


@dataclass
class Result:
    name: str
    floor_us: float | None  # None where the wall clock is the measure
    schedule: str = ""
    extra_bytes: int | None = None  # restride's peak memory beyond the output
    timings: dict[str, Timing] = field(default_factory=dict)

    def us(self, contender: str) -> float | None:
        return self.timings.get(contender, Timing()).us

    def over_floor(self, contender: str) -> float | None:
        microseconds = self.us(contender)
        return microseconds / self.floor_us if microseconds and self.floor_us else None

    @property
    def is_slower(self) -> bool:
        """Than eager."""
        ours, eager = self.us("restride"), self.us("eager")
        return bool(ours and eager and ours - eager > max(NOISE_SHARE * eager, 0 if self.floor_us else NOISE_US))


@dataclass
class ModelResult:
    name: str
    served: int  # calls in one step
    handed_back: int
    error: float  # of the outputs and gradients, from PyTorch's
    noise: float  # the same between two runs of PyTorch
    float64_errors: dict[str, float] | None = None
    problem: str | None = None
    rounds: int = 0
    stock_ms: float | None = None
    restride_ms: float | None = None
    speedups: list[float] = field(default_factory=list)  # the quartiles over the rounds
    stock_peak_bytes: int | None = None
    restride_peak_bytes: int | None = None


@dataclass
class ShapesResult:
    name: str
    shapes: int
    kernels: int
    median_planning_us: float
    mean_planning_us: float
    first_call_us: float  # the whole of it
    second_call_us: float
    handed_back_us: float | None = None  # at a new size, with no threshold low enough; a 16-bit sum is still served
    stock_us: float | None = None


@dataclass
class StartUpResult:
    name: str
    stock_cold_s: float
    restride_cold_s: float
    stock_warm_s: float
    restride_warm_s: float
    longest_stall_s: float  # restride's longest step with empty caches, or its switching on


@dataclass
class Report:
    device: str
    versions: dict[str, str]
    copy_tb_per_s: float
    min_bytes: int | None
    cases: list[Result] = field(default_factory=list)
    models: list[ModelResult] = field(default_factory=list)
    new_shapes: list[ShapesResult] = field(default_factory=list)
    first_calls: dict[str, dict[str, float]] = field(default_factory=dict)
    backend: str = ""
    sweep_seed: int | None = None
    start_ups: list[StartUpResult] = field(default_factory=list)
    growth: dict[str, int] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.cases or self.models or self.new_shapes or self.first_calls or self.start_ups or self.growth)

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(contender for case in self.cases for contender in case.timings))

    @property
    def title(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.device}, back end {self.backend}, {versions}, copy {self.copy_tb_per_s:.2f} TB/s"

    @property
    def workloads(self) -> list[Result]:
        """Not the families that have a table of their own."""
        return [case for case in self.cases if not case.name.startswith(("skew.", "pair.", "scale.", "sweep."))]

    def grouped(self, family: str) -> dict[tuple[str, str], dict[str, Result]]:
        """A family's cases by the two middle parts of their names, and then by the last."""
        found: dict[tuple[str, str], dict[str, Result]] = {}
        for case in self.cases:
            if case.name.startswith(f"{family}."):
                _, first, second, last = case.name.split(".")
                found.setdefault((first, second), {})[last] = case
        return found

    def ratios(self, contender: str) -> list[float]:
        return [ratio for case in self.workloads if (ratio := case.over_floor(contender))]

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}
