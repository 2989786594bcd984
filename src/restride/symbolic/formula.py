"""`Formula`: guards and arithmetic on int64 sizes, as a list of instructions, and the loop that runs one."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def _magic(divisor: int, shift: int) -> int:
    """See `division_constants`. It is one operation because its product outgrows 64 bits."""
    return ((((1 << shift) - divisor) << 32) // divisor + 1 + 2**31) % 2**32 - 2**31


# Division rounds down, as in Python.
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "ceil_div": lambda dividend, divisor: -(-dividend // divisor),
    "mod": operator.mod,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    "eq": lambda left, right: int(left == right),
    "min": min,
    "max": max,
    "gcd": math.gcd,
    "bit_length": lambda value, _: value.bit_length(),
    "magic": _magic,
}

# Plain tuples, which the loop unpacks much sooner than named ones. Ranges include their ends.
Guard = tuple[int, int, int]  # a register, and the range that it must lie in
Instruction = tuple[int, str, int, int, int, int]  # `register = operation(left, right)` by number, and such a range


class Formula(NamedTuple):
    registers: tuple[int, ...]  # as they start, after those that hold the sizes: constants, and zeros to be overwritten
    guards: tuple[Guard, ...]  # on the sizes
    instructions: tuple[Instruction, ...]

    def run(self, sizes: Sequence[int]) -> list[int] | None:
        """Every register's value, or None if these sizes fail a guard."""
        for register, low, high in self.guards:
            if not low <= sizes[register] <= high:
                return None
        values = [*sizes, *self.registers]
        for register, operation, left, right, low, high in self.instructions:
            values[register] = value = OPERATIONS[operation](values[left], values[right])
            if not low <= value <= high:
                return None
        return values

    def __str__(self) -> str:
        computed = {register for register, *_ in self.instructions}
        first = len(self.guards)

        def name(register: int) -> str:
            return f"r{register}" if register < first or register in computed else str(self.registers[register - first])

        lines = [f"r{register} = size {register}{_condition(low, high)}" for register, low, high in self.guards]
        for register, operation, left, right, low, high in self.instructions:
            lines.append(f"r{register} = {operation}({name(left)}, {name(right)}){_condition(low, high)}")
        return "\n".join(lines)


def _condition(low: int, high: int) -> str:
    limits = [f">= {low}"] * (low > INT64_MIN) + [f"<= {high}"] * (high < INT64_MAX)
    return f", must be {low if low == high else ' and '.join(limits)}" if limits else ""
