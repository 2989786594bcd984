"""How a node sees memory: buffers through strides, ids, and windows on axes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from restride.ir.arithmetic import ceil_div, power_dividing
from restride.ir.dtypes import DType
from restride.symbolic.tracer import largest

VECTOR_BYTES = 16  # the widest access of one thread, and so the most alignment worth knowing

# A view's slot says which buffer it lies in. A call's tensors count from 1.
RESULT, SCRATCH = 0, -1
ZEROS = -2  # no buffer: a base that is known to be zero, or a target that nobody wants
SECOND_RESULT = -3  # and further ones below it
SCRATCH_ALIGNMENT = 256  # no two scratch arrays share a cache line

WindowMode = Literal["constant", "reflect", "replicate", "circular", "reversed"]


class View(NamedTuple):
    """A buffer seen through strides, one for each axis of a node. With no strides it is a plain array."""

    slot: int
    dtype: DType
    strides: tuple[int, ...] = ()  # in elements
    alignment: int = VECTOR_BYTES  # bytes that divide the address of the first element
    offset: int = 0  # bytes from the buffer's address to the first element

    def strided(self, strides: Iterable[int]) -> "View":
        return View(self.slot, self.dtype, tuple(strides), self.alignment, self.offset)

    def advanced(self, elements: int) -> "View":
        step = elements * self.dtype.size
        return self._replace(alignment=power_dividing(self.alignment, step), offset=self.offset + step)


@dataclass(kw_only=True)
class Scratch:
    """Memory that lives for the length of a call."""

    scratch_bytes: int = 0

    def scratch(self, dtype: DType, length: int, strides: tuple[int, ...] = ()) -> View:
        view = View(SCRATCH, dtype, strides, offset=self.scratch_bytes)
        self.scratch_bytes += ceil_div(length * dtype.size, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return view


class Span(NamedTuple):
    """A stretch of an axis."""

    start: int
    length: int


class Index(NamedTuple):
    """A tensor of ids, and where on the indexed axis they lead.

    Ids count over `lengths` in row-major order, and each digit is worth its step. Only `put` and `take` have
    more than one digit, and only several indices together have steps other than 1.
    """

    view: View
    lengths: tuple[int, ...]
    steps: tuple[int, ...] = (1,)
    wraps: bool = False  # a negative id counts from the end
    trusted: bool = False  # an earlier call has checked the ids, and nothing else can write to them
    ignored: int | None = None  # an id whose entries a scatter leaves out, even if it is out of range
    ascends: bool = False  # by the caller's word, so they need no sort


class Segments(NamedTuple):
    """Entries in the order of their keys, as plain arrays.

    The keys [2, 0, 2, 0] below 3 give `keys` [0, 0, 2, 2], `order` [1, 3, 0, 2] and `offsets` [0, 2, 2, 4].
    """

    keys: View  # in the slot ZEROS if they are not stored
    order: View | None  # the entry at each sorted position; None if that is the position itself
    offsets: View  # dense: where each key's segment starts, and the last ends; else where the one starting here ends

    def arrays(self) -> dict[str, View]:
        return {name: view for name, view in self._asdict().items() if view and view.slot != ZEROS}

    def unsorted(self, ids: View) -> "Segments":
        """The entries as they lie, with their `ids` for keys. The offsets still tell each key's count."""
        return self._replace(keys=ids.strided(()), order=None)


class Window(NamedTuple):
    """Where the source's axis lies on an axis of the node, and what is seen past its ends."""

    mode: WindowMode  # "reversed" fills the axis, back to front
    start: int
    length: int
    per_word: int = 1  # elements that were packed into each word, and are reversed within it too

    @property
    def is_shift(self) -> bool:
        """Whether neighbours stay neighbours, in order, so that they may travel together."""
        return self.mode in ("constant", "circular")

    def copies(self, length: int) -> int:
        """In a `WindowSum` onto an axis of `length`: how many places of the source one element may have to add up."""
        before, after = largest(self.start, 0), largest(self.length - self.start - length, 0)
        if self.mode == "replicate":
            return 1 + (largest(before, after) if length > 1 else before + after)
        borders_meet = before + after > length - 2 * (self.mode == "reflect")
        return 3 if before and after and borders_meet else 2
