"""Running integer code once, on numbers that take notes, to get a `Formula` that does the same for others.

Note [Symbols]
Lowering and scheduling walk many objects to do a little arithmetic on sizes. A `Symbol` stands in for a size, and
notes each operation on it. Whatever lets its value out, such as a comparison, a hash or a use as an index, narrows the
range that it must lie in. Traced at n = 100, `ceil_div(n, 32) if n > 64 else 1` becomes:

    r0 = size 0, must be >= 65
    r2 = ceil_div(r0, 32)

A symbol is no `int`, so nothing can read it unnoticed, and it does no arithmetic with floats. Code that is traced
needs no other care to be right. To be reused widely, it should not branch on what it does not care about: `largest`
does not ask which of its arguments won, as `max` does.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar, cast

from restride.symbolic.formula import INT64_MAX, INT64_MIN, OPERATIONS, Formula

Value = TypeVar("Value")

NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "ceil_div": 1, "or": 0, "shl": 0, "shr": 0}  # on the right


class Trace:
    def __init__(self, sizes: Sequence[int], symbolic: bool = True) -> None:
        """Unless it is `symbolic`, its `sizes` are plain numbers, and its formula holds for those alone."""
        self.sizes: Sequence[Any] = [Symbol(self, *size) for size in enumerate(sizes)] if symbolic else sizes
        self._registers: list[int] = []
        self._constants: dict[int, int] = {}
        self._computed: dict[tuple[str, int, int], Symbol] = {}
        self._wanted: set[int] = set()

    def compute(self, operation: str, left: Any, right: Any, value: int) -> "Symbol":
        key = operation, self._number(left), self._number(right)
        if key not in self._computed:
            self._computed[key] = Symbol(self, self._allocate(0), value)
        return self._computed[key]

    def register(self, value: int) -> int:
        """Where the formula will leave this number."""
        self._wanted.add(register := self._number(_free(value)))
        return register

    def formula(self) -> Formula:
        """Of the instructions, only those that lead to a guard or to a wanted register."""
        instructions, wanted = [], set(self._wanted)
        for (operation, left, right), symbol in reversed(self._computed.items()):
            if symbol.register in wanted or (symbol.low, symbol.high) != (INT64_MIN, INT64_MAX):
                instructions.append((symbol.register, operation, left, right, symbol.low, symbol.high))
                wanted |= {left, right}
        ranges = ((size.low, size.high) if type(size) is Symbol else (size, size) for size in self.sizes)
        guards = tuple((register, low, high) for register, (low, high) in enumerate(ranges))
        return Formula(tuple(self._registers), guards, tuple(reversed(instructions)))

    def _number(self, value: Any) -> int:
        if type(value) is Symbol:
            return value.register
        if value not in self._constants:
            self._constants[value] = self._allocate(int(value))
        return self._constants[value]

    def _allocate(self, value: int) -> int:
        self._registers.append(value)
        return len(self.sizes) + len(self._registers) - 1


def apply(operation: str, left: Any, right: Any) -> Any:
    """One of the formula's operations, on numbers or symbols."""
    if type(left) is not Symbol and type(right) is not Symbol:
        return OPERATIONS[operation](left, right)
    if not isinstance(left, (Symbol, int)) or not isinstance(right, (Symbol, int)):
        return NotImplemented
    left, right = _free(left), _free(right)
    if operation in ("add", "mul", "or") and type(left) is not Symbol:
        left, right = right, left
    if type(right) is not Symbol and right == NEUTRAL.get(operation):
        return left
    if (operation == "mul" and type(right) is not Symbol and not right) or (operation == "sub" and left is right):
        return 0
    operands = [one.value if type(one) is Symbol else one for one in (left, right)]
    value, symbols = OPERATIONS[operation](*operands), [one for one in (left, right) if type(one) is Symbol]
    if symbols and all(INT64_MIN <= number <= INT64_MAX for number in (value, *operands)):
        return symbols[0].trace.compute(operation, left, right, value)
    settled(tuple(symbols))  # no register holds it, so it is a constant
    return value


def _operator(operation: str) -> tuple[Any, Any]:
    return (lambda self, other: apply(operation, self, other)), (lambda self, other: apply(operation, other, self))


class Symbol:
    __slots__ = ("high", "low", "register", "trace", "value")

    def __init__(self, trace: Trace, register: int, value: int) -> None:
        self.trace, self.register, self.value = trace, register, value
        self.low, self.high = INT64_MIN, INT64_MAX

    def settle(self) -> int:
        self.low = self.high = self.value
        return self.value

    def bit_length(self) -> Any:
        return apply("bit_length", self, 0)

    def _is_below(self, other: Any, margin: int) -> bool:
        """Whether `self < other + margin`."""
        if type(other := _free(other)) is Symbol:
            return bool(self - other < margin)
        limit = operator.index(other) + margin
        if self.value < limit:
            self.high = min(self.high, limit - 1)
        else:
            self.low = max(self.low, limit)
        return self.value < limit

    def __lt__(self, other: Any) -> bool:
        return self._is_below(other, 0)

    def __le__(self, other: Any) -> bool:
        return self._is_below(other, 1)

    def __gt__(self, other: Any) -> bool:
        return not self._is_below(other, 1)

    def __ge__(self, other: Any) -> bool:
        return not self._is_below(other, 0)

    def __eq__(self, other: Any) -> bool:
        if self is other or not isinstance(other := _free(other), (Symbol, int)):
            return self is other
        # Sizes seldom lie on both sides of 0 or of 1, so there a range will do, which takes no instruction.
        if type(other) is not Symbol and (other in (0, 1, self.value) or not self.low <= other <= self.high):
            return not (self < other or self > other)
        return bool(settled(apply("eq", self, other)))

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return largest(self, -self)

    def __hash__(self) -> int:
        return hash(self.settle())

    def __repr__(self) -> str:
        return repr(self.settle())

    def __format__(self, spec: str) -> str:
        return format(self.settle(), spec)

    __index__ = settle
    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __floordiv__, __rfloordiv__ = _operator("div")
    __mod__, __rmod__ = _operator("mod")
    __lshift__, __rlshift__ = _operator("shl")
    __rshift__, __rrshift__ = _operator("shr")
    __and__, __rand__ = _operator("and")
    __or__, __ror__ = _operator("or")


def _free(value: Any) -> Any:
    """A symbol whose guard fixes its value is as good as a number."""
    return value.value if type(value) is Symbol and value.low == value.high else value


def _over_all(operation: str, plain: Callable[..., int]) -> Callable[..., int]:
    def function(*values: int) -> int:
        return reduce(partial(apply, operation), values) if Symbol in map(type, values) else plain(*values)

    return function


largest = _over_all("max", lambda *values: max(values))
smallest = _over_all("min", lambda *values: min(values))
gcd = _over_all("gcd", math.gcd)


def settled(value: Value) -> Value:
    """Nested tuples with plain numbers for their symbols: for what will outlive the trace."""
    if isinstance(value, Symbol):
        return cast(Value, value.settle())
    return tuple.__new__(type(value), map(settled, value)) if isinstance(value, tuple) else value
