"""What a back end's own schedule is shown, and what it answers. Unlike the nodes, these are public and stay so."""

from typing import Any, Literal, NamedTuple


class Array(NamedTuple):
    dtype: str  # torch's name; a copy or a lookup moves integers, whatever the tensors hold
    strides: tuple[int, ...]  # in elements, one for each axis of the work
    alignment: int  # bytes that divide its address, up to 16


class Work(NamedTuple):
    """At each point of `shape`, an element of the source goes to the target.

    In a "lookup", the ids give the source's coordinate on `axis`. In a "sum" they give the target's, and the element
    is added to what is there, in any order.
    """

    kind: Literal["copy", "lookup", "sum"]
    shape: tuple[int, ...]
    target: Array
    source: Array
    ids: Array | None = None
    axis: int | None = None
    bound: int = 0  # ids must be below it
    wraps: bool = False  # a negative id counts from the end


class Kernel(NamedTuple):
    """One launch of a `@triton.jit` function. It gets the target, the source, any ids, and then the `numbers`."""

    function: Any
    programs: int
    numbers: tuple[int, ...] = ()
    warps: int = 4
