"""Running integer code once, on numbers that take notes, to get a quick function that does the same for others.

Note [Recipes]
Lowering and planning walk many objects to do a little arithmetic on sizes. A `Symbol` stands in for a size, and notes
each operation on it. Whatever lets its value out, such as a comparison, a hash or a use as an index, becomes a guard.
The notes are then compiled to a recipe: straight-line code that gives the same result for any sizes that pass the same
guards, and None for the rest. A symbol is no `int`, so nothing can read it unnoticed; only `isinstance` can tell.

Code that is traced needs no care to be right. To be reused widely, it should not branch on what it does not care
about: `largest` does not ask which of its arguments won, as `max` does.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])


class Trace:
    def __init__(self) -> None:
        self.notes: dict[str, tuple[Symbol | None, Sequence[Any]]] = {}  # by their text: what is set, from what
        self.constants: dict[str, Any] = {"new": tuple.__new__}

    def compute(self, text: str, value: Any, *operands: Any) -> "Symbol":
        if text not in self.notes:
            self.notes[text] = Symbol(self, f"n{len(self.notes)}", value), operands
        return cast(Symbol, self.notes[text][0])

    def guard(self, test: str, passed: bool, *operands: Any) -> bool:
        self.notes.setdefault(f"if {'not ' * passed}{test}: return", (None, operands))
        return passed

    def text(self, value: Any) -> str:
        if type(value) is Symbol:
            return value.name
        if type(value) is int:
            return f"({value})"
        name = f"constant{id(value)}"
        self.constants[name] = value
        return name

    def compiled(self, inputs: Sequence["Symbol"], result: Any) -> Callable[..., Any]:
        used: list[Any] = []
        lines = [f"return {self._built(result, used) or self.text(result)}"]
        needed = set(map(id, used))
        for text, (symbol, operands) in reversed(self.notes.items()):
            if symbol is None or id(symbol) in needed:
                lines.append(text if symbol is None else f"{symbol.name} = {text}")
                needed.update(map(id, operands))
        lines.append(f"def recipe({', '.join(symbol.name for symbol in inputs)}):")
        exec("\n ".join(reversed(lines)), self.constants)
        return cast(Callable[..., Any], self.constants.pop("recipe"))

    def _built(self, value: Any, used: list[Any]) -> str | None:
        """The text that makes nested tuples, if there is a symbol in them."""
        if type(value) is Symbol:
            used.append(value)
            return value.name
        parts = [self._built(item, used) for item in value] if isinstance(value, tuple) else []
        if not any(parts):
            return None
        items = "".join(f"{part or self.text(item)}, " for part, item in zip(parts, value, strict=True))
        return f"({items})" if type(value) is tuple else f"new({self.text(type(value))}, ({items}))"


def _arithmetic(sign: str, apply: Callable[[Any, Any], Any], neutral: int | None = None, swapped: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        other = _free(other)
        if not isinstance(other, (Symbol, int, float)):
            return NotImplemented
        if self.pinned:
            return apply(other, self.value) if swapped else apply(self.value, other)
        if type(other) is int and (other == neutral or (sign == "*" and other == 0 and type(self.value) is int)):
            return self if other == neutral else 0
        left, right = (other, self) if swapped else (self, other)
        text = self.trace.text
        return self.trace.compute(f"{text(left)} {sign} {text(right)}", apply(_held(left), _held(right)), left, right)

    return method


def _comparison(sign: str, apply: Callable[[Any, Any], bool]) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        other = _free(other)
        if not isinstance(other, (Symbol, int, float)):
            return NotImplemented
        if self is other or self.pinned:
            return apply(self.value, self.value if self is other else other)
        passed = self.trace.guard(
            f"{self.name} {sign} {self.trace.text(other)}", apply(self.value, _held(other)), self, other
        )
        self.pinned = type(other) is int and sign == ("==" if passed else "!=")
        return passed

    return method


class Symbol:
    __slots__ = ("name", "pinned", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value
        self.pinned = False  # a guard has fixed its value

    def settle(self) -> Any:
        if not self.pinned:
            self.pinned = self.trace.guard(f"{self.name} == {self.trace.text(self.value)}", True, self)
        return self.value

    def bit_length(self) -> int:
        return opaque(int.bit_length)(cast(int, self))

    def __abs__(self) -> Any:
        return opaque(abs)(self)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.settle())

    def __repr__(self) -> str:
        return repr(self.settle())

    def __format__(self, spec: str) -> str:
        return format(self.settle(), spec)

    __index__ = settle
    __add__, __radd__ = _arithmetic("+", operator.add, 0), _arithmetic("+", operator.add, 0, swapped=True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0), _arithmetic("-", operator.sub, swapped=True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1), _arithmetic("*", operator.mul, 1, swapped=True)
    __floordiv__, __rfloordiv__ = (_arithmetic("//", operator.floordiv, swapped=swapped) for swapped in (False, True))
    __truediv__, __rtruediv__ = (_arithmetic("/", operator.truediv, swapped=swapped) for swapped in (False, True))
    __mod__, __rmod__ = (_arithmetic("%", operator.mod, swapped=swapped) for swapped in (False, True))
    __lshift__, __rlshift__ = (_arithmetic("<<", operator.lshift, swapped=swapped) for swapped in (False, True))
    __rshift__, __rrshift__ = (_arithmetic(">>", operator.rshift, swapped=swapped) for swapped in (False, True))
    __pow__, __rpow__ = (_arithmetic("**", operator.pow, swapped=swapped) for swapped in (False, True))
    __and__ = __rand__ = _arithmetic("&", operator.and_)
    __or__ = __ror__ = _arithmetic("|", operator.or_, 0)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)


def _held(value: Any) -> Any:
    return value.value if type(value) is Symbol else value


def _free(value: Any) -> Any:
    """A pinned symbol is as good as a number."""
    return value.value if type(value) is Symbol and value.pinned else value


def opaque(function: Function) -> Function:
    """A pure function from numbers to a number, which a recipe calls without a look inside."""

    def call(*args: Any) -> Any:
        if Symbol in map(type, args):
            args = tuple(map(_free, args))
            if trace := next((arg.trace for arg in args if type(arg) is Symbol), None):
                text = f"{trace.text(function)}({', '.join(map(trace.text, args))})"
                return trace.compute(text, function(*map(_held, args)), *args)
        return function(*args)

    return cast(Function, call)


largest, gcd = opaque(max), opaque(math.gcd)


def settled(value: Value) -> Value:
    """Nested tuples with plain numbers for their symbols: for what will outlive the trace."""
    if isinstance(value, Symbol):
        return cast(Value, value.settle())
    return tuple.__new__(type(value), map(settled, value)) if isinstance(value, tuple) else value


def recipe_of(function: Callable[[Sequence[int]], Value], numbers: Sequence[int]) -> Callable[..., Value | None]:
    """`function` must be pure, and keep what depends on its numbers in nested tuples. See Note [Recipes]."""
    trace = Trace()
    inputs = [Symbol(trace, f"given{place}", number) for place, number in enumerate(numbers)]
    return trace.compiled(inputs, function(cast(list[int], inputs)))
