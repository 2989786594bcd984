"""`record`, and what the dispatcher tells the records that are open."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from restride.engine.call import Call, is_capturing, lower
from restride.log import logger
from restride.runtime import gate
from restride.runtime.locks import Lock
from restride.watch import tally
from restride.watch.rerun import Rerun, users_line
from restride.watch.tally import Difference, Tally
from restride.watch.verify import Expectation


class Record(Mapping[str, Tally]):
    """Each operator's `Tally`, by name. Printed, it is a table."""

    def __init__(self, verify: bool, compare: bool) -> None:
        self.difference: Difference | None = None
        self._verify, self._compare = verify, compare
        self._tallies: dict[str, Tally] = defaultdict(Tally)
        self._gate_counts: dict[gate.Verdict, tuple[int, int]] | None = gate.counts()  # None once it is closed

    def __getitem__(self, name: str) -> Tally:
        return self._snapshot()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._snapshot())

    def __len__(self) -> int:
        return len(self._snapshot())

    def __repr__(self) -> str:
        tallies = self._snapshot()
        if not tallies:
            return "No call reached restride: it was off, or no tensor of its operators was on its device."
        lines = list(tally.table(tallies, self._verify, self._compare))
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
        return tally.as_json(self._snapshot(), self.difference)

    def _snapshot(self) -> dict[str, Tally]:
        """Those that moved most come first."""
        with _lock:
            if self._gate_counts is not None:
                before, self._gate_counts = self._gate_counts, gate.counts()
                for verdict, (calls, moved) in self._gate_counts.items():
                    old_calls, old_moved = before.get(verdict, (0, 0))
                    if calls > old_calls:
                        self._tallies[verdict.operator].add(
                            verdict.served, verdict.detail, calls - old_calls, moved - old_moved
                        )
            return dict(sorted(deepcopy(self._tallies).items(), key=lambda item: (-item[1].bytes, item[0])))


class _Thread(threading.local):
    aside = False  # calls are the record's own: they go to PyTorch, and are not counted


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
    gate.forget()  # it has not been told the bytes of what it serves
    try:
        yield calls
    finally:
        with _lock:
            OPEN[:] = [other for other in OPEN if other is not calls]
            calls._snapshot()
            calls._gate_counts = None


def reruns() -> bool:
    """Then the gate must let every call through, or it would count those that the record makes."""
    return any(calls._verify or calls._compare for calls in OPEN)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    before, thread.aside = thread.aside, True
    try:
        with torch.no_grad():
            yield
    finally:
        thread.aside = before


def handed_back(name: str, reason: str) -> None:
    with _lock:
        for calls in OPEN:
            calls._tallies[name].add(False, reason)


def served(call: Call, run: Callable[[], Tensor], rerun: Rerun | None) -> Tensor:
    """`run` the call, and whatever the open records want beside it."""
    if thread.aside:
        return run()
    records, program, name = list(OPEN), call.program, call.operator.name
    verify, compare = (any(getattr(calls, want) for calls in records) for want in ("_verify", "_compare"))
    if program.least_bytes is None:
        program.least_bytes = lower(call.operator, call.args, call.out).least_bytes()
    expectation = seconds = difference = None
    if rerun and (verify or compare) and not is_capturing(program.device):
        with _trying(name):
            if verify:
                expectation = Expectation(call, lower(call.operator, call.args, call.out).transfers, rerun)
            if compare:
                seconds = rerun.seconds(program.device)
    result, verified = run(), False
    if rerun and expectation:
        with _trying(name):
            problem, verified = expectation.problem(result.detach()), True
            difference = problem and Difference(name, program.schedule, rerun.described(), problem, users_line())
    with _lock:
        for calls in records:
            own = calls._tallies[name]
            own.add(True, program.schedule, 1, program.least_bytes)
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
        with aside():
            yield
    except (RuntimeError, IndexError) as error:
        logger.info("%s could not be run on the side: %s", name, error)
