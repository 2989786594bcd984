"""Specializing a kernel: working out, before Triton sees it, all that depends on structure alone.

Note [Kernels]
A kernel is Triton, with one liberty: beside pointers, integers and `tl.constexpr`s, it may take the objects of
`addressing.py` and `reducing.py`, and tuples. Triton 3.0 has neither, and in later ones a tuple argument defeats
`do_not_specialize`, so a jit function cannot be handed one stride for each axis. Their methods are therefore expanded
in place, and branches on constants are folded, as Triton itself would. For a source with strides (n, 1),

    values = source.at(ids).load(row, column, mask) if source is not None else 0

becomes

    values = load_tile(source + (ids * source_stride0 + column), mask=mask, other=None)

A parameter that a step does not provide is None.
"""

import ast
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

OPERATORS: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.FloorDiv: ("//", operator.floordiv),
    ast.Mod: ("%", operator.mod),
    ast.LShift: ("<<", operator.lshift),
    ast.RShift: (">>", operator.rshift),
    ast.BitAnd: ("&", operator.and_),
    ast.BitXor: ("^", operator.xor),
    ast.BitOr: ("|", operator.or_),
    ast.Eq: ("==", operator.eq),
    ast.NotEq: ("!=", operator.ne),
    ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge),
    ast.Is: ("is", operator.is_),
    ast.IsNot: ("is not", operator.is_not),
    ast.USub: ("-", operator.neg),
    ast.Invert: ("~", operator.invert),
    ast.Not: ("not ", operator.not_),
}


class Code(str):
    """Source text, which stands for a value that is known only when the kernel runs."""

    def __repr__(self) -> str:
        return self


class KernelSource:
    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self.name = function, function.__name__

    @cached_property
    def tree(self) -> ast.FunctionDef:
        [tree] = ast.parse(textwrap.dedent(inspect.getsource(self.function))).body
        assert isinstance(tree, ast.FunctionDef)
        return tree


kernel = KernelSource  # as a decorator; see Note [Kernels]


class Body:
    """The lines that are being written. The objects that a kernel calls add theirs ahead of the calling statement."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.indent = ""
        self.derived: dict[str, str] = {}  # the lines that still hold, each with the variable that it was made from

    def add(self, text: str) -> None:
        self.lines += textwrap.indent(text, self.indent).splitlines()

    def derive(self, text: str, variable: str) -> None:
        """Add lines that depend on one variable, unless they have been since it last changed."""
        if text not in self.derived:
            self.add(text)
            self.derived[text] = variable

    def assign(self, name: str, value: str) -> Code:
        """To a new variable."""
        self.add(f"{name}_{len(self.lines)} = {value}")
        return Code(f"{name}_{len(self.lines) - 1}")

    def forget(self, changed: Iterable[ast.AST]) -> None:
        nodes = (node for tree in changed for node in ast.walk(tree))
        stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        self.derived = {text: variable for text, variable in self.derived.items() if variable not in stored}


class Specializer:
    """`known` has the value of each name that is not an ordinary variable of the kernel."""

    def __init__(self, body: Body, known: Mapping[str, Any]) -> None:
        self._body, self._known = body, dict(known)

    def block(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Constant()):  # the docstring
                pass
            case ast.Expr(call):
                self._body.add("\n".join(_flattened(self._value(call))))
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):  # a tl.constexpr
                self._known[name] = self._value(value)
            case ast.Assign([target], value):
                self._assign(target, self._value(value))
            case ast.AugAssign(ast.Name(name) as target, operation, value):
                self._assign(target, self._value(ast.BinOp(ast.Name(name), operation, value)))
            case ast.If(test, body, otherwise):
                if not isinstance(condition := self._value(test), Code):
                    return self.block(body if condition else otherwise)
                self._nested(f"if {condition}:", body)
                if otherwise:
                    self._nested("else:", otherwise)
            case ast.While(test, body):
                self._nested(f"while {self._value(test)}:", body)
            case ast.For(ast.Name(name), items, body):
                if isinstance(values := self._value(items), Code):
                    return self._nested(f"for {name} in {values}:", body)
                for self._known[name] in values:
                    self.block(body)
            case _:
                raise NotImplementedError(f"a kernel cannot hold `{ast.unparse(statement)}`")

    def _nested(self, header: str, statements: list[ast.stmt]) -> None:
        body, indent = self._body, self._body.indent
        body.forget(statements)
        body.add(header)
        outside, body.indent = dict(body.derived), f"{indent}    "
        lines = len(body.lines)
        self.block(statements)
        if len(body.lines) == lines:  # all of it was folded away
            body.add("pass")
        body.derived, body.indent = outside, indent

    def _assign(self, target: ast.expr, value: Any) -> None:
        self._body.forget([target])
        if isinstance(target, ast.Tuple) and isinstance(value, tuple):
            for pair in zip(target.elts, value, strict=True):  # in turn, so they must not depend on each other
                self._assign(*pair)
        elif isinstance(target, ast.Tuple) or isinstance(value, (Code, int)):
            self._known.pop(ast.unparse(target), None)
            self._body.add(f"{ast.unparse(target)} = {value}")
        elif isinstance(value, (tuple, list)):  # of tiles, which become a variable each
            name = ast.unparse(target)
            self._known[name] = names = type(value)(Code(f"{name}_of{number}") for number in range(len(value)))
            if changed := [pair for pair in zip(names, value, strict=True) if pair[0] != pair[1]]:
                self._body.add("{} = {}".format(*zip(*changed, strict=True)))
        else:
            self._known[ast.unparse(target)] = value

    def _value(self, node: ast.expr | None) -> Any:
        """A Python value if it is known by now, and otherwise `Code`."""
        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._known.get(name, Code(name))
            case ast.Tuple(items) | ast.List(items):
                return (tuple if isinstance(node, ast.Tuple) else list)(map(self._value, items))
            case ast.Attribute(owner, name):
                return Code(f"{base}.{name}") if isinstance(base := self._value(owner), Code) else getattr(base, name)
            case ast.Subscript(owner, place):
                if isinstance(base := self._value(owner), Code):
                    return Code(f"{base}[{ast.unparse(place).strip('()')}]")
                return base[self._value(place)]
            case ast.IfExp(test, chosen, otherwise):
                return self._value(chosen if self._constant(test) else otherwise)
            case ast.BoolOp(operation, [*constants, last]):
                decisive = isinstance(operation, ast.Or)
                if any(bool(self._constant(one)) == decisive for one in constants):
                    return decisive
                return value if isinstance(value := self._value(last), Code) else bool(value)
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                (sign, apply), values = OPERATORS[type(operation)], (self._value(left), self._value(right))
                is_known = sign.startswith("is") or not any(isinstance(value, Code) for value in values)
                return apply(*values) if is_known else Code(f"({values[0]!r} {sign} {values[1]!r})")
            case ast.UnaryOp(operation, operand):
                (sign, apply), value = OPERATORS[type(operation)], self._value(operand)
                return Code(f"({sign}{value})") if isinstance(value, Code) else apply(value)
            case ast.Call(function, args, keywords):
                named = {str(keyword.arg): self._value(keyword.value) for keyword in keywords}
                return _call(self._value(function), list(map(self._value, args)), named)
        raise NotImplementedError(f"a kernel cannot hold `{ast.unparse(node)}`")

    def _constant(self, node: ast.expr) -> Any:
        if isinstance(value := self._value(node), Code):
            raise NotImplementedError(f"`{ast.unparse(node)}` must be known before the kernel runs")
        return value


def _call(function: Any, args: list[Any], named: dict[str, Any]) -> Any:
    if function == "tl.static_range":
        return range(*args)
    if function == "len":
        return len(*args)
    if isinstance(function, Code):
        return Code(f"{function}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in named.items())])})")
    return _as_code(function(*args, **named))


def _as_code(result: Any) -> Any:
    """Text that a method returns is an expression."""
    if isinstance(result, tuple):
        return tuple(map(_as_code, result))
    return Code(result if result.isidentifier() else f"({result})") if isinstance(result, str) else result


def _flattened(calls: Any) -> tuple[str, ...]:
    return calls if isinstance(calls, tuple) else (calls,)
