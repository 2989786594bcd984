"""The text that depends on how an update combines its entries. Templates call these as `r`."""

from typing import Any

from restride.ir.dtypes import word
from restride.ir.reduction import EXTREMES, identity, identity_bits
from restride.kernels.addressing import Addressing, converted, triton_type
from restride.kernels.structure import Structure

COMBINE = {
    "write": "{1}",
    "sum": "{0} + {1}",
    "mean": "{0} + {1}",
    "prod": "{0} * {1}",
    "amax": "larger({0}, {1})",
    "amin": "smaller({0}, {1})",
}
FOLD = {"prod": "multiply", "amax": "larger", "amin": "smaller"}


class Reducing:
    """A running `total` starts, absorbs terms, and is finished into an element of the target."""

    def __init__(self, structure: Structure, addressing: Addressing) -> None:
        assert structure.update is not None
        self._addressing, self._views = addressing, dict(structure.views)
        self._numbers, self._blank = dict(structure.numbers), "blank" in dict(structure.options)
        self.reduction, self.include_self, _ = structure.update
        self._accumulator, self.type = structure.accumulator, f"tl.{structure.accumulator.name}"
        self.orders = self.reduction in EXTREMES
        self.identity = repr(identity(self.reduction, structure.accumulator)).replace("inf", 'float("inf")')
        self.fresh = f"tl.full((1, 1), {self.identity}, {self.type})"  # without the target, PyTorch starts at +0.0

    def full(self, height: int, width: int) -> str:
        """Totals of nothing, which change no bit of what they are combined with."""
        if self.reduction not in ("sum", "mean") or not self._accumulator.is_float:
            return f"tl.full(({height}, {width}), {self.identity}, {self.type})"
        # By its bits, since `tl.full` drops a zero's sign.
        bits, integer = identity_bits(self.reduction, self._accumulator), word(self._accumulator.size).name
        return f"tl.full(({height}, {width}), {bits}, tl.{integer}).to({self.type}, bitcast=True)"

    def combine(self, left: str, right: str) -> str:
        return COMBINE[self.reduction].format(left, right)

    def fold(self, lanes: str) -> str:
        """The totals of several lanes, down the tile's rows, as one."""
        if function := FOLD.get(self.reduction):
            return f"tl.reduce({lanes}, 0, {function})[None, :]"
        return f"tl.sum({lanes}, 0, keep_dims=True)"

    def scaled(self, loaded: str) -> str:
        """Values of the source, as the total takes them."""
        if self.orders and "float" in self._views["source"].dtype and "float" not in self.type:
            return f"to_ordered({loaded}, nan_is_top={self.reduction == 'amax'})"
        return self.widened(loaded, "source") + " * scalar" * ("scalar_bits" in self._numbers)

    def widened(self, loaded: str, view: str) -> str:
        return converted(loaded, self._views[view].dtype, self.type)

    def terms(self, mask: str, **where: Any) -> str:
        """The source's values. `where` is as for `Addressing.offset`."""
        if "source" not in self._views:
            return "scalar"
        offset = self._addressing.offset("source", **where)
        terms = self.scaled(self._addressing.load("source", offset, mask, streamed=bool(self._addressing.streamed)))
        if "imaginary_bits" not in self._numbers:
            return terms
        other_halves = self.widened(self._addressing.load("source", f"({offset} ^ 1)", mask), "source")
        return f"({terms} + times_i({offset}, {other_halves}) * imaginary)"

    def absorb(self, terms: str, mask: str, total: str = "total") -> str:
        """Masked lanes keep their bits."""
        return f"{total} = tl.where({mask}, {self.combine(total, terms)}, {total})"

    def start(self, mask: str, touched: str | None = None, masks_touched: bool = True, **where: Any) -> str:
        """What a total starts as. Where `touched` is given and false, it also ends so.

        `masks_touched` skips the loads that are not needed, and should be off if that would split vectors.
        """
        if touched is None and not self.include_self:
            return self.fresh
        view = "base" if "base" in self._views else "target"
        mask = f"{mask} & ~{touched}" if masks_touched and not self.include_self else mask
        held = self.widened(self._addressing.load(view, self._addressing.offset(view, **where), mask), view)
        held = f"tl.zeros((1, 1), {self.type})" if self._blank else held
        return held if self.include_self else f"tl.where({touched}, {self.fresh}, {held})"

    def finish(self, total: str, count: str) -> str:
        if self.reduction == "mean":
            stored = triton_type(self._views["target"].dtype)
            total = f"average({total}, {count}{' + 1' * self.include_self}, tl.{stored})"
        return self._addressing.as_target(total, self.type)

    def atomic(self, pointers: str, terms: str, mask: str) -> str:
        """Relaxed, since only the end of the kernel has to see the result."""
        name = self.reduction[1:] if self.orders else "add"
        return f'tl.atomic_{name}({pointers}, {terms}, mask={mask}, sem="relaxed")'
