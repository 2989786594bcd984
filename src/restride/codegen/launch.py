"""What is left of a step once its kernel is written: plain data."""

from collections.abc import Callable
from typing import Any, NamedTuple

Place = tuple[int, int]  # a slot, and an offset in bytes


class Kernel(NamedTuple):
    """All that Triton compiles in."""

    name: str
    source: str
    warps: int
    types: tuple[str, ...]  # of the pointers, by torch's names
    aligned: tuple[bool, ...]  # whether each lies at a multiple of a vector
    function: Any = None  # a back end's own, which has no source here


class Launch(NamedTuple):
    """A kernel with all that it needs except the buffers' addresses."""

    kernel: Kernel
    programs: int
    pointers: tuple[Place, ...]
    scalars: tuple[int, ...]

    def mapped(self, change: Callable[[int], int]) -> "Launch":
        """With `change` applied to every number that may depend on a size."""
        kernel, programs, pointers, scalars = self
        pointers = tuple([(slot, change(offset)) for slot, offset in pointers])
        return Launch(kernel, change(programs), pointers, tuple(map(change, scalars)))
