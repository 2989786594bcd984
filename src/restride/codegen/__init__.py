"""From a step to Triton source: a schedule's kernel, specialized for ranks, strides and types."""

from restride.codegen.addressing import Array, Coordinates, Ids, WindowAxis
from restride.codegen.reducing import Reducer, Terms
from restride.codegen.specializer import kernel
from restride.codegen.step import Step, Tiling

__all__ = ["Array", "Coordinates", "Ids", "Reducer", "Step", "Terms", "Tiling", "WindowAxis", "kernel"]
