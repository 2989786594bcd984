"""Timing and checking the steps of a training workload, with restride and without."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from restride.bench import steps
from restride.bench.inputs import BF16, device
from restride.bench.measure import switched_on, wall_us
from restride.bench.models import Switch
from restride.bench.report import ModelResult
from restride.bench.trainings import Batch, Forward, Training

FIRST_STEPS = 30  # in which most kernels are compiled
ROUND_MS, MOST_STEPS = 50, 6  # between two waits for the device
AS_NEAR = 2  # under autocast, a more accurate sum may undo an error that happened to offset another operator's


@dataclass
class Trainer:
    """One contender. Both train the same weights."""

    training: Training
    forward: Forward
    optimizers: list[torch.optim.Optimizer]
    switch: Switch

    def step(self, batch: Batch) -> None:
        _backward(self.training, self.training.model, self.forward, batch)
        for optimizer in self.optimizers:
            optimizer.step()

    def first_steps(self, count: int) -> list[float]:
        """The seconds of each, after those that it took to switch on."""
        with contextlib.ExitStack() as stack:
            switching = wall_us(lambda: stack.enter_context(self.switch()))
            times = [wall_us(partial(self.step, self.training.batch())) for _ in range(count)]
        return [us / 1e6 for us in (switching, *times)]

    def milliseconds(self, count: int) -> float:
        """For each of so many steps, after one that is not timed. Nor is the making of batches."""
        batches = iter([self.training.batch() for _ in range(1 + count)])
        with self.switch():
            self.step(next(batches))
            return wall_us(lambda: self.step(next(batches)), count) / 1e3

    def gradients(self, batch: Batch) -> list[Tensor]:
        """Without the loss, which can be thousands of times as large, and would hide their errors."""
        with self.switch():
            _backward(self.training, self.training.model, self.forward, batch)
        return steps.gradients(self.training.model)


@contextlib.contextmanager
def trainers(build: Callable[[bool], Training], min_bytes: int | None, tiny: bool) -> Iterator[tuple[Trainer, Trainer]]:
    """Eager PyTorch's and restride's, with matrix products in TF32, as is usual in training."""
    torch.manual_seed(0)
    training = build(tiny)
    model = training.model.to(device())
    tables = [weight for name, weight in model.named_parameters() if name.startswith("tables.")]
    others = [weight for name, weight in model.named_parameters() if not name.startswith("tables.")]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(others, 1e-4, fused=True)]
    optimizers += [training.table_optimizer(tables, 1e-3)] if training.table_optimizer else []
    stock: Forward = model
    ours: Forward = model
    if training.compile_options is not None:
        torch.compiler.reset()
        stock = torch.compile(model, **training.compile_options)
        # An option at its default is enough for Dynamo to keep the two contenders' graphs apart.
        ours = training.rewritten(model) if training.rewritten else model
        ours = torch.compile(ours, options={"trace.enabled": False}, **training.compile_options)
    with tf32():
        yield (
            Trainer(training, stock, optimizers, contextlib.nullcontext),
            Trainer(training, ours, optimizers, partial(switched_on, min_bytes=min_bytes, fuse=not training.rewritten)),
        )


@contextlib.contextmanager
def tf32() -> Iterator[None]:
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def compare(name: str, build: Callable[[bool], Training], min_bytes: int | None, tiny: bool = False) -> ModelResult:
    with trainers(build, min_bytes, tiny) as (stock, ours):
        training, batch = stock.training, stock.training.batch()
        exact = partial(_in_float64, training, batch)
        result = steps.checked(name, partial(stock.gradients, batch), partial(ours.gradients, batch), exact, AS_NEAR)
        if tiny:
            return result
        for trainer in (stock, ours):
            trainer.first_steps(FIRST_STEPS)
        count = max(1, min(int(ROUND_MS / stock.milliseconds(1)), MOST_STEPS))
        times = steps.rounds(partial(stock.milliseconds, count), partial(ours.milliseconds, count))
        peaks = [steps.peak_bytes(partial(trainer.step, batch), trainer.switch) for trainer in (stock, ours)]
    return steps.with_costs(result, times, peaks)


def _backward(training: Training, model: nn.Module, forward: Forward, batch: Batch) -> None:
    model.zero_grad()
    with torch.autocast(device(), BF16, enabled=training.autocast):
        loss = training.loss(forward, *batch)
    loss.backward()


def _in_float64(training: Training, batch: Batch) -> list[Tensor]:
    """Which autocast leaves alone."""
    model = copy.deepcopy(training.model).double()
    wide = tuple(x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in batch)
    _backward(training, model, model, wide)
    return steps.gradients(model)
