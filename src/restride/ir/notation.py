"""A term as text, which is how an operator in a graph carries one.

It is postfix, and `#n` reads a source: `0.5 * (a + b)` in fp32 is "0.5:float32 #0 #1 add:float32 mul:float32".
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, get_args

from restride.ir.dtypes import FLOATS
from restride.ir.terms import Apply, Binary, Read, Real, Term, Unary

ARITIES = dict.fromkeys(get_args(Unary), 1) | dict.fromkeys(get_args(Binary), 2) | {"where": 3}


def written(term: Term, numbers: Mapping[int, int]) -> str:
    """With these `numbers` for its sources."""
    match term:
        case Read(source):
            return f"#{numbers[source]}"
        case Real(text, dtype):
            return f"{text}:{dtype.name}"
        case Apply(operation, dtype, operands):
            return " ".join([*(written(operand, numbers) for operand in operands), f"{operation}:{dtype.name}"])
    raise TypeError(f"{term} has no notation")


@lru_cache(maxsize=1024)
def parsed(text: str, sources: int) -> Term:
    """Only known words and numbers get into the term, and so into a kernel."""
    stack: list[Term] = []
    reads = {f"#{number}": Read(number) for number in range(sources)}
    for word in text.split():
        name: Any
        name, _, dtype = word.partition(":")
        if word in reads:
            stack.append(reads[word])
        elif dtype not in FLOATS or len(stack) < ARITIES.get(name, 0):
            raise ValueError(f"{word!r} has no meaning in the term {text!r}")
        elif arity := ARITIES.get(name):
            stack[-arity:] = [Apply(name, FLOATS[dtype], tuple(stack[-arity:]))]
        else:
            stack.append(Real(repr(float(name)), FLOATS[dtype]))
    if len(stack) != 1:
        raise ValueError(f"{text!r} is not one term")
    return stack[0]
