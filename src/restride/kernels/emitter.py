"""Writes a launch's kernel from its template, and lists the arguments that the kernel takes."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import resources
from itertools import chain
from textwrap import indent
from typing import Any, NamedTuple

import jinja2

from restride.ir.symbols import settled
from restride.ir.transfer import View
from restride.kernels.addressing import Addressing, triton_type
from restride.kernels.reducing import Reducing
from restride.kernels.structure import Arguments, Number, Structure
from restride.planner.plan import Launch

Place = tuple[int, int]  # a slot, and an offset in bytes


class Kernel(NamedTuple):
    name: str
    source: str
    pointers: tuple[str, ...]
    scalars: tuple[str, ...]
    function: Any = None  # a back end's own, which has no source here


class BoundKernel(NamedTuple):
    """A kernel with all that a launch needs except the buffers' addresses."""

    kernel: Kernel
    programs: int
    warps: int
    pointers: tuple[Place, ...]
    types: tuple[str, ...]  # theirs
    scalars: tuple[int, ...]
    pieces: tuple[Place, ...] = ()  # sources whose addresses head the table
    table: tuple[int, ...] = ()  # the rest of it


def bind(launch: Launch, max_programs: int) -> BoundKernel:
    if own := launch.kernel:
        views = [view for view, _ in launch.transfer.extents]
        kernel = Kernel(launch.schedule, "", (), (), own.function)
        return BoundKernel(kernel, own.programs, own.warps, *_pointers(views), tuple(own.numbers))
    arguments = Arguments(launch)
    kernel = emit(settled(arguments.structure(max_programs)))
    return BoundKernel(
        kernel,
        min(arguments.tile_count, max_programs),
        launch.tiling.warps,
        *_pointers([arguments.pointers[name] for name in kernel.pointers]),
        tuple(arguments.values[name] for name in kernel.scalars),
        tuple((view.slot, view.offset) for view in launch.transfer.sources) if launch.from_table else (),
        tuple(chain.from_iterable(arguments.table.values())),
    )


@lru_cache(maxsize=4096)
def emit(structure: Structure) -> Kernel:
    """See Note [Structure]."""
    numbers, views = dict(structure.numbers), dict(structure.views)
    context = {
        **structure._asdict(),
        **structure.tiling._asdict(),
        "options": dict(structure.options),
        "views": views,
        "numbers": numbers,
        "counter_type": _integer_type(structure.wide_counts),
        "offset_type": _integer_type(structure.wide_offsets),
    }
    template = _templates().get_template(f"{structure.template}.jinja")
    addressing = Addressing(structure)
    reducing = structure.update and Reducing(structure, addressing)
    body = _tidy(template.render(context, a=addressing, r=reducing))
    if structure.peeled:
        full = _tidy(template.render(context, a=Addressing(structure, full_tile=True), r=reducing))
        body = f"if tile + 1 < tile_count:\n{indent(full, '    ')}\nelse:\n{indent(body, '    ')}"
    scan_step = reducing.combine("left", "right") if reducing and "within_runs" in body else ""
    mentioned = set(re.findall(r"\w+", re.sub(r"#.*", "", f"{scan_step} {body}")))
    mentioned |= {"tile_count"} if structure.loops else set()
    mentioned |= {f"{name}_bits" for name in mentioned & {"scalar", "imaginary"}}
    buffers = ("target", "table") if structure.per_piece else views  # a table holds its sources' addresses
    pointers = [name for name in buffers if name in mentioned]
    scalars = {
        name: number for name, number in numbers.items() if name in mentioned and name not in structure.per_piece
    }
    mentioned |= {"multiple_of"} if any(number.multiple > 1 for number in scalars.values()) else set()
    name = f"restride_{structure.schedule}_rank{structure.rank}"
    helpers = [helper for helper in _helpers() if helper in mentioned]
    frame = _templates().get_template("kernel.jinja")
    source = frame.render(
        context, name=name, body=body, pointers=pointers, scalars=scalars, helpers=helpers, scan_step=scan_step
    )
    return Kernel(name, source, tuple(pointers), tuple(scalars))


def _pointers(views: Sequence[View]) -> tuple[tuple[Place, ...], tuple[str, ...]]:
    return tuple((view.slot, view.offset) for view in views), tuple(view.dtype.name for view in views)


def _integer_type(wide: bool) -> str:
    return "tl.int64" if wide else "tl.int32"


def _known(text: str, number: Number) -> str:
    """`text`, with the divisibility of the number that it stands for made known."""
    return f"multiple_of({text}, {number.multiple})" if number.multiple > 1 else text


def _tidy(body: str) -> str:
    """Drop the lines that came out empty."""
    return "\n".join(line for line in body.splitlines() if line.strip())


@cache
def _helpers() -> list[str]:
    """The helpers' names. Read and not imported, since planning and explaining need no Triton."""
    text = resources.files("restride.kernels").joinpath("helpers.py").read_text(encoding="utf-8")
    return sorted(re.findall(r"^def (\w+)", text, re.MULTILINE))


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("restride.kernels"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals.update(integer_type=_integer_type, triton_type=triton_type, known=_known)
    return environment
