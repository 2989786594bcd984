"""`record`, and what the dispatcher tells the records that are open."""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from restride.backends import detect
from restride.diagnostics import tally
from restride.diagnostics.rerun import Rerun, users_line
from restride.diagnostics.tally import Difference, Tally
from restride.diagnostics.verify import Expectation
from restride.log import logger
from restride.runtime import fast_path
from restride.runtime.call import Call
from restride.runtime.locks import Lock


class Record(Mapping[str, Tally]):
    """Each operator's `Tally`, by name. Printed, it is a table."""

    def __init__(self, verify: bool, compare: bool) -> None:
        self.difference: Difference | None = None
        self.layers: dict[str, dict[str, int]] = defaultdict(Counter)  # calls that were "fused", and others by reason
        self._numbers: dict[str, dict[object, int]] = defaultdict(dict)  # of each class's layers
        self._verify, self._compare = verify, compare
        self._tallies: dict[str, Tally] = defaultdict(Tally)
        self._fast_counts: dict[fast_path.Verdict, tuple[int, int]] | None = fast_path.counts()  # until it is closed

    def __getitem__(self, name: str) -> Tally:
        return self._snapshot()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._snapshot())

    def __len__(self) -> int:
        return len(self._snapshot())

    def __repr__(self) -> str:
        tallies = self._snapshot()
        if not (tallies or self.layers):
            return "No call reached restride: it was off, or no tensor of its operators was on its device."
        lines = list(tally.table(tallies, self._verify, self._compare) if tallies else ())
        lines += tally.layer_table(self.layers)
        if self._compare:
            stock = sum(one.stock_seconds for one in tallies.values())
            saved = sum(one.saved_seconds for one in tallies.values())
            gain = f"{'saved' if saved >= 0 else 'LOST'} {tally.milliseconds(abs(saved))}"
            lines.append(f"restride {gain} of the {tally.milliseconds(stock)} that PyTorch takes for the served calls.")
        if self._verify:
            verified = sum(one.verified for one in tallies.values())
            lines.append(
                f"First difference: {self.difference}" if self.difference else f"No difference in {verified:,} calls."
            )
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        return tally.as_json(self._snapshot(), self.layers, self.difference)

    def _snapshot(self) -> dict[str, Tally]:
        """Those that moved most come first."""
        with _lock:
            if self._fast_counts is not None:
                before, self._fast_counts = self._fast_counts, fast_path.counts()
                for verdict, (calls, moved) in self._fast_counts.items():
                    old_calls, old_moved = before.get(verdict, (0, 0))
                    if calls > old_calls:
                        self._tallies[verdict.operator].add(
                            verdict.served, verdict.detail, calls - old_calls, moved - old_moved
                        )
            return dict(sorted(deepcopy(self._tallies).items(), key=lambda item: (-item[1].bytes, item[0])))


class _Thread(threading.local):
    bypassed = False  # calls are the record's own: they go to PyTorch, and are not counted


OPEN: list[Record] = []
thread = _Thread()
_lock = Lock()


@contextlib.contextmanager
def record(*, verify: bool = False, compare: bool = False) -> Iterator[Record]:
    """Count what restride serves and hands back during the block, on every thread. It does not turn restride on.

    Args:
        verify: also run PyTorch on each served call, and keep the first difference.
        compare: also time each served call both ways.
    """
    calls = Record(verify, compare)
    with _lock:
        OPEN.append(calls)
    if verify or compare:
        fast_path.forget()
    try:
        yield calls
    finally:
        with _lock:
            OPEN[:] = [other for other in OPEN if other is not calls]
            calls._snapshot()
            calls._fast_counts = None


def reruns() -> bool:
    """Then the fast path must let every call through, or it would count those that the record makes."""
    return any(calls._verify or calls._compare for calls in OPEN)


@contextlib.contextmanager
def bypass() -> Iterator[None]:
    before, thread.bypassed = thread.bypassed, True
    try:
        with torch.no_grad():
            yield
    finally:
        thread.bypassed = before


def handed_back(name: str, reason: str) -> None:
    with _lock:
        for calls in OPEN:
            calls._tallies[name].add(False, reason)


def layer_called(identity: object, kind: str, method: str, outcome: str) -> None:
    """Layers of one class are numbered as they first run."""
    with _lock:
        for calls in OPEN:
            numbers = calls._numbers[kind]
            calls.layers[f"{kind}#{numbers.setdefault(identity, len(numbers) + 1)}.{method}"][outcome] += 1


def served(call: Call, run: Callable[[], Tensor], rerun: Rerun | None) -> Tensor:
    """`run` the call, and whatever the open records want beside it."""
    if thread.bypassed:
        return run()
    records, job, name = list(OPEN), call.launcher.job, call.operator.name
    verify, compare = (any(getattr(calls, want) for calls in records) for want in ("_verify", "_compare"))
    expectation = seconds = difference = None
    if rerun and (verify or compare) and not detect.is_capturing(call.launcher.device):
        with _trying(name):
            if verify:
                expectation = Expectation(call, rerun)
            if compare:
                seconds = rerun.seconds(call.launcher.device)
    result, verified = run(), False
    if rerun and expectation:
        with _trying(name):
            problem, verified = expectation.problem(rerun.assembled(result)), True
            difference = problem and Difference(name, job.schedule, rerun.described(), problem, users_line())
    with _lock:
        for calls in records:
            own = calls._tallies[name]
            own.add(True, job.schedule, 1, job.least_bytes)
            if calls._compare and seconds:
                own.compared += 1
                own.stock_seconds += seconds[0]
                own.restride_seconds += seconds[1]
            own.verified += calls._verify and verified
            if calls._verify and difference:
                own.differed += 1
                if not calls.difference:  # said at once, since the program may not live to print its table
                    calls.difference = difference
                    logger.warning("restride: %s", difference)
    return result


@contextlib.contextmanager
def _trying(name: str) -> Iterator[None]:
    """PyTorch may lack the kernel, refuse it in deterministic mode, or run out of memory. The program goes on."""
    try:
        with bypass():
            yield
    except (RuntimeError, IndexError) as error:
        logger.info("%s could not be run on the side: %s", name, error)
