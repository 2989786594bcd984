"""Cases drawn from a seed, so that no rule can be fitted to them. Each is timed by the wall clock, beside eager."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from restride.bench.case import Case
from restride.bench.sweep import grouped, indexing
from restride.bench.sweep.draws import DTYPES, LAYOUTS, Draw

FAMILIES = (indexing.OPERATORS, 400), (grouped.OPERATORS, 200)  # and how many cases each has
CASES = sum(count for _, count in FAMILIES)
OPERATORS = indexing.OPERATORS | grouped.OPERATORS
INDEXED = {*indexing.INDEXED, *grouped.INDEXED}
BY_ROWS = {*indexing.BY_ROWS, *grouped.BY_ROWS}
OF_FLOATS = {"embedding_backward", *grouped.OPERATORS}

LEAST_BYTES, MOST_BYTES, MOST_WIDTH = 1 << 16, 1 << 31, 8192
ID_BYTES = 8
LEAST_POOLED_BYTES = 32  # that a row counts as, or eager would take seconds over so many
DTYPE_WEIGHTS = (1, 1, 2, 3, 0.5, 0.5)  # roughly as models use them
LAYOUT_WEIGHTS = (3, 1, 1, 1)  # half are contiguous
SKEWS = ("uniform", "zipf", "sorted")
PLACES_PER_ID = (1 / 256, 1 / 16, 1 / 4, 1, 4, 16)  # from a histogram to a sparse scatter
PARTS = (2, 3, 4, 8, 24)  # the last is more than one launch of a concat takes
DETERMINISTIC_SHARE = 0.15  # of the scatters


def _draw(generator: random.Random, operators: Sequence[str]) -> Draw:
    """Sizes and widths are even on a log scale. Half of the widths are rounded up to a multiple of 8."""
    operator = generator.choice(operators)
    dtype = generator.choices(list(DTYPES), DTYPE_WEIGHTS)[0]
    dtype = "fp32" if operator in OF_FLOATS and not DTYPES[dtype].is_floating_point else dtype
    size = LEAST_BYTES * (MOST_BYTES / LEAST_BYTES) ** generator.random()
    width = int((MOST_WIDTH + 1) ** generator.random())
    width += -width % generator.choice((1, 8))
    layout = generator.choices(list(LAYOUTS), LAYOUT_WEIGHTS)[0]
    per_element = operator in indexing.PER_ELEMENT
    held = width + 8 * (layout == "sliced" or operator == "pad")
    row_bytes = max(held * max(DTYPES[dtype].itemsize, ID_BYTES * per_element), ID_BYTES * (operator in INDEXED))
    row_bytes = max(row_bytes, LEAST_POOLED_BYTES * (operator in grouped.INDEXED))
    return Draw(
        operator,
        dtype,
        max(int(size / row_bytes), 1),
        width,
        generator.randrange(2) * (operator not in BY_ROWS),
        layout,
        generator.choice(SKEWS),
        generator.choice(PLACES_PER_ID),
        generator.choice(PARTS),
        operator in indexing.SCATTERS and generator.random() < 0.5,
        operator in indexing.SCATTERS and generator.random() < DETERMINISTIC_SHARE,
    )


def _draws(generator: random.Random) -> Iterator[Draw]:
    for operators, count in FAMILIES:
        yield from (_draw(generator, list(operators)) for _ in range(count))


def _name(draw: Draw) -> str:
    words = [draw.operator + "_" * draw.in_place, draw.dtype, f"{draw.rows}x{draw.width}", f"dim{draw.dim}"]
    words += [draw.layout, *[draw.skew] * (draw.operator in INDEXED)]
    words += [f"by{draw.parts}"] * (draw.operator not in INDEXED or draw.operator in grouped.POOLED)
    return ".".join(words + ["deterministic"] * draw.deterministic)


def build(draw: Draw) -> Case:
    return replace(OPERATORS[draw.operator](draw), peers=("eager",))


def cases(seed: int) -> dict[str, Callable[[], Case]]:
    draws = enumerate(_draws(random.Random(seed)))
    return {f"sweep.{number}.{_name(draw)}": partial(build, draw) for number, draw in draws}
