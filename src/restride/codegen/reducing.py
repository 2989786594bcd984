"""What kernels call for all that depends on a node's outputs. See Note [Kernels]: each method expands in place.

With several outputs, these take and give a tuple of tiles, one for each. A kernel passes them along unopened.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec

from restride.codegen.addressing import Array, Coordinates, Value, triton_type
from restride.ir.dtypes import FLOAT32, INT32, DType, accumulator, bits_of, word
from restride.ir.nodes import numbered_name
from restride.ir.reduction import EXTREMES, JOINT, Reduction, identity, identity_bits
from restride.ir.terms import Apply, IsPadding, Read, ReadTimesI, Real, RowNumber, Scalar, Term, Whole, value_of

Rest = ParamSpec("Rest")

OPERATIONS = {
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "log", "sin", "cos", "erf")},
    **{name: f"{name}_of({{0}})" for name in ("sqrt", "expm1", "log1p", "tanh")},
    "cast": "{0}",
    "add": "({0} + {1})",
    "sub": "({0} - {1})",
    "mul": "({0} * {1})",
    "div": "quotient_of({0}, {1})",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "equal": "({0} == {1}).to({type})",
    "less": "({0} < {1}).to({type})",
    "at_most": "({0} <= {1}).to({type})",
    "where": "tl.where({0} != 0, {1}, {2})",
}
COMBINED = {
    "write": "{1}",
    "sum": "{0} + {1}",
    "prod": "{0} * {1}",
    "amax": "larger({0}, {1})",
    "amin": "smaller({0}, {1})",
}
COMBINERS = {"prod": "multiply", "amax": "larger", "amin": "smaller"}


class Accumulator(NamedTuple):
    """One output."""

    target: Array
    base: Array | None
    term: Term
    reduction: Reduction
    include_self: bool
    number: int

    @property
    def dtype(self) -> DType:
        return accumulator(self.target.dtype)

    @property
    def combining(self) -> str:
        return "sum" if self.reduction == "mean" else self.reduction

    @property
    def identity(self) -> str:
        own = JOINT[self.reduction][self.number] if self.reduction in JOINT else identity(self.reduction, self.dtype)
        return repr(own).replace("inf", 'float("inf")')


def _from_bits(bits: int, dtype: DType, height: int, width: int) -> str:
    """A tile of one float. `tl.full` would drop a zero's sign."""
    words = f"tl.full(({height}, {width}), {bits}, {triton_type(word(dtype.size))})"
    return f"{words}.to({triton_type(dtype)}, bitcast=True)"


def _for_each_output(
    method: Callable[Concatenate[Any, Accumulator, Rest], Any],
) -> Callable[Concatenate[Any, Rest], Any]:
    def for_each(self: Any, /, *args: Any, **named: Any) -> Any:
        results = tuple(
            method(self, output, *(arg[n] if isinstance(arg, tuple) else arg for arg in args), **named)
            for n, output in enumerate(self._outputs)
        )
        return results if len(results) > 1 else results[0]

    return for_each


class Terms:
    """The outputs' terms, each in its accumulator's type."""

    def __init__(self, outputs: Sequence[Accumulator], sources: Sequence[Array], tile: Coordinates) -> None:
        self._outputs, self._sources, self._tile = outputs, sources, tile
        first, self._rows = outputs[0], tile.structure.rows
        # If masked loads of the first source give the identity, and of the others 1, so may the term.
        neutral = [identity(first.reduction, first.dtype), *[1] * len(sources)]
        is_neutral = len(outputs) == 1 and value_of(first.term, neutral) == neutral[0]
        self.masks_itself = is_neutral and bool(self._rows) and sources[0].dtype.is_float

    def load(self, row: Value, column: Value, mask: Value, at: Value = None, streaming: bool = False) -> Value:
        """With every source read at the same entry."""
        sources = [source.at(at) for source in self._sources]
        values = [source.load(row, column, mask, streaming=streaming) for source in sources]
        return self._evaluated(values, lambda number: self._times_i(sources[number], row, column, mask))

    def gather(
        self,
        row: Value,
        column: Value,
        live: Value,
        mask: Value,
        entry: Value,
        position: Value,
        key: Value,
        neighbour: Value,
        streaming: bool = False,
    ) -> Value:
        """At sorted entries, with each source read at its own kind of row; see `OverSegments`."""
        if self._rows is None:
            return self.load(entry, column, mask, streaming=streaming)
        rows: dict[str | int, Value] = {"entry": entry, "position": position, "key": key, "neighbour": neighbour}
        for number in sorted({kind for kind in self._rows if isinstance(kind, int)}):
            ids = self._sources[number].at(rows[self._rows[number]]).load(row, None, live, "0")
            rows[number] = self._tile.body.assign("ids", ids)
        values = []
        for number, (source, kind) in enumerate(zip(self._sources, self._rows, strict=True)):
            other = self._outputs[0].identity if self.masks_itself and not number else "1"
            other = "1.0" if other == "1" and source.dtype.is_float else other  # an integer is bits to the interpreter
            values.append(source.at(rows[kind]).load(row, column, mask if source.spans_columns() else live, other))
        return self._evaluated(values, rows=rows)

    def of(self, *values: Value) -> Value:
        """From the sources' elements."""
        return self._evaluated(values)

    def _evaluated(
        self, values: Sequence[Value], times_i: Callable[[int], str] | None = None, rows: Mapping[Any, Value] = {}
    ) -> Value:
        tile = self._tile
        if len(values) > 1 or len(self._outputs) > 1:
            values = [tile.body.assign("operand", value) for value in values]

        def typed(term: Term) -> tuple[str, DType]:
            match term:
                case Read(source):
                    return values[source], self._sources[source].dtype
                case ReadTimesI(source) if times_i:
                    return times_i(source), self._outputs[0].dtype
                case Scalar(number):
                    return numbered_name("scalar", number), self._outputs[0].dtype
                case Whole(value):
                    return f"tl.full((1, 1), {value}, tl.int32)", INT32
                case Real(text, dtype):
                    return _from_bits(bits_of(float(text), dtype), dtype, 1, 1), dtype
                case RowNumber(row):
                    return f"{rows[row]}.to(tl.int32)", INT32
                case IsPadding():
                    return f"({rows['neighbour']} == padding).to(tl.int32)", INT32
                case Apply(operation, dtype, operands):
                    converted = (tile.convert(*typed(operand), dtype) for operand in operands)
                    return OPERATIONS[operation].format(*converted, type=triton_type(dtype)), dtype
            raise NotImplementedError(f"{term} needs its source's addresses")

        results = []
        for output in self._outputs:
            text, dtype = typed(output.term)
            if output.reduction in EXTREMES and dtype.is_float and not output.dtype.is_float:  # for atomics
                floats = tile.convert(text, dtype, dtype if dtype.size == 8 else FLOAT32)
                results.append(f"to_ordered({floats}, nan_is_top={output.reduction == 'amax'})")
            else:
                results.append(tile.convert(text, dtype, output.dtype))
        return tuple(results) if len(results) > 1 else results[0]

    def _times_i(self, source: Array, row: Value, column: Value, mask: Value) -> str:
        offset = source.offset(row, column)
        other_halves = source.load_from(f"{source} + ({offset} ^ 1)", mask)
        return f"times_i({offset}, {self._tile.convert(other_halves, source.dtype, self._outputs[0].dtype)})"


class Reducer:
    """A running total starts, absorbs terms, and is finished into an element of the target."""

    def __init__(self, outputs: Sequence[Accumulator], tile: Coordinates) -> None:
        self._outputs, self._tile = outputs, tile
        first = outputs[0]
        self.reduction, self.include_self, self.has_base = first.reduction, first.include_self, first.base is not None
        self.type, self.is_float_extreme = (
            triton_type(first.dtype),
            first.reduction in EXTREMES and first.dtype.is_float,
        )

    @_for_each_output
    def identity(self, output: Accumulator, height: int, width: int) -> Value:
        """Totals of nothing, which change no bit of what they are combined with."""
        dtype = output.dtype
        if output.combining != "sum" or not dtype.is_float:
            return f"tl.full(({height}, {width}), {output.identity}, {triton_type(dtype)})"
        return _from_bits(identity_bits(output.reduction, dtype), dtype, height, width)

    @_for_each_output
    def fresh(self, output: Accumulator, height: int = 1, width: int = 1) -> Value:
        """What a total that leaves the target out starts as: for a sum +0.0, as in PyTorch."""
        return self._fresh(output, height, width)

    @_for_each_output
    def start(
        self,
        output: Accumulator,
        row: Value,
        column: Value,
        mask: Value,
        touched: Value = None,
        at: Value = None,
        skips_touched: bool = True,
    ) -> Value:
        """What a total starts as. Where `touched` is given and false, it also ends so.

        `skips_touched` leaves out the loads that are not needed, and should be off if that would split vectors.
        """
        if output.reduction in JOINT or (touched is None and not output.include_self):
            return self._fresh(output)
        array = output.base or output.target
        mask = f"{mask} & ~{touched}" if skips_touched and not output.include_self else mask
        if array.is_zeros:
            held = f"tl.zeros((1, 1), {triton_type(output.dtype)})"
        else:
            held = self._tile.convert(array.at(at).load(row, column, mask), array.dtype, output.dtype)
        return held if output.include_self else f"tl.where({touched}, {self._fresh(output)}, {held})"

    @_for_each_output
    def widen(self, output: Accumulator, held: Value) -> Value:
        """Elements of the target, as totals."""
        return self._tile.convert(held, output.target.dtype, output.dtype)

    @_for_each_output
    def spread(self, output: Accumulator, total: Value) -> Value:
        """Over the whole tile, as a loop needs it."""
        return f"tl.broadcast_to({total}, ({self._tile.height}, {self._tile.width}))"

    @_for_each_output
    def where(self, output: Accumulator, mask: Value, total: Value) -> Value:
        """0 elsewhere."""
        return f"tl.where({mask}, {total}, 0)"

    def combine(self, total: Value, terms: Value, mask: Value = None) -> Value:
        """Where `mask` is false, the total keeps its bits."""
        if self.reduction not in JOINT:
            return self._combine(total, terms, mask)
        body, terms = self._tile.body, [self._tile.body.assign("term", term) for term in terms]
        if self.reduction in ("argmax", "argmin"):
            wins = f"{mask} & beats({', '.join([*terms[:2], *total[:2]])}, {self.reduction == 'argmax'})"
            mask = body.assign("wins", wins)
        else:
            joined = [f"{term}_joined" for term in terms]
            body.add(f"{', '.join(joined)} = joined_{self.reduction}({', '.join([*total, *terms])})")
            terms = joined
        return tuple(f"tl.where({mask}, {new}, {old})" for new, old in zip(terms, total, strict=True))

    @_for_each_output
    def _combine(self, output: Accumulator, total: Value, terms: Value, mask: Value) -> Value:
        combined = COMBINED[output.combining].format(total, f"({terms})")
        return combined if mask is None else f"tl.where({mask}, {combined}, {total})"

    @_for_each_output
    def reduce(self, output: Accumulator, totals: Value, axis: int) -> Value:
        """A tile's totals along one of its axes, as one."""
        if combiner := COMBINERS.get(output.combining):
            return f"tl.expand_dims(tl.reduce({totals}, {axis}, {combiner}), {axis})"
        return f"tl.sum({totals}, {axis}, keep_dims=True)"

    @_for_each_output
    def scan(self, output: Accumulator, terms: Value, keys: Value) -> Value:
        """Along each row, starting afresh at each run of equal keys."""
        return f"tl.associative_scan(({terms}, {keys}), 1, segmented_{output.combining})[0]"

    @_for_each_output
    def finish(self, output: Accumulator, total: Value, count: Value) -> Value:
        """The total of `count` terms, as the target holds it."""
        return self._finished(output, total, count)

    @_for_each_output
    def store(
        self,
        output: Accumulator,
        row: Value,
        column: Value,
        total: Value,
        count: Value,
        mask: Value,
        at: Value = None,
        streaming: bool = False,
    ) -> Value:
        if output.target.is_zeros:
            return "pass"
        return output.target.at(at).store(row, column, self._finished(output, total, count), mask, streaming=streaming)

    @_for_each_output
    def load_partial(
        self, output: Accumulator, totals: Any, at: Value, row: Value, column: Value, mask: Value
    ) -> Value:
        return f"tl.load({totals.at(at).pointers(row, column)}, mask={mask})"

    @_for_each_output
    def store_partial(
        self, output: Accumulator, totals: Any, at: Value, row: Value, column: Value, total: Value, mask: Value
    ) -> Value:
        return totals.at(at).store(row, column, total, mask)

    @_for_each_output
    def atomic(self, output: Accumulator, pointers: Value, terms: Value, mask: Value) -> Value:
        """Relaxed, since only the end of the kernel has to see the result."""
        name = {"amax": "max", "amin": "min"}.get(output.reduction, "add")
        return f'tl.atomic_{name}({pointers}, {terms}, mask={mask}, sem="relaxed")'

    def _fresh(self, output: Accumulator, height: int = 1, width: int = 1) -> str:
        return f"tl.full(({height}, {width}), {output.identity}, {triton_type(output.dtype)})"

    def _finished(self, output: Accumulator, total: Value, count: Value) -> Value:
        if output.reduction == "mean":
            total = f"average({total}, {count}{' + 1' * output.include_self}, {output.target.type})"
        return self._tile.convert(total, output.dtype, output.target.dtype)
