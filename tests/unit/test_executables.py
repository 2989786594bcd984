"""`compile` answers with plain data, which for any sizes that pass its guards is what it would answer for those."""

import ast
import pickle
import random
from pathlib import Path
from unittest import mock

import pytest
import torch
from catalogue import CATALOGUE
from harness import explain, forget_plans

import restride
from restride.backends import detect, shipped
from restride.bench import host, inputs
from restride.codegen import emitter
from restride.compiler import pipeline
from restride.compiler.executable import Executable, Fallback
from restride.errors import BadIndex, Declined, Invalid, Refused
from restride.ir.arithmetic import ceil_div, division_constants
from restride.ops import OPERATORS
from restride.ops.operand import Operand
from restride.runtime import signature
from restride.symbolic.tracer import Trace, gcd, largest, settled, smallest


def traced(function, sizes):
    trace = Trace(sizes)
    registers = [trace.register(value) for value in function(*trace.sizes)]
    formula = trace.formula()
    return lambda *others: (values := formula.run(others)) and tuple(values[register] for register in registers)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a + b, a * 2 - b, -a // b, 7 % b, a * a & b | 1, 1 << b >> a, abs(a - b), a.bit_length()),
        lambda a, b: (max(a, b), largest(a, b, 3), smallest(a, b), gcd(a, b), a * 0, 1 * b + 0, a and b, a - a),
        lambda a, b: (ord("abcdefghij"[a]), len(range(b)), len(f"{b}"), ceil_div(a, b), *division_constants(b)),
        lambda a, b: (a in {2, 3}, len({a, b}), {1: 5}.get(b, 0), (a, 1) < (b, 2), a + b if a == 3 else a != b),
        lambda a, b: (a <= b, a >= 2, 1 < b < 5, a != 4, b == 1, settled((a, (b,)))[0], a == "3"),
        lambda a, b: ((a << 62) * b % 7, a * 2**70 > b),
    ],
)
def test_a_formula_gives_what_its_function_does_or_nothing(function):
    pairs = [(a, b) for a in range(6) for b in range(1, 6)]
    for sizes in pairs:
        formula = traced(function, sizes)
        assert formula(*sizes) == function(*sizes)
        assert all(formula(*pair) in (None, function(*pair)) for pair in pairs)


def test_a_formula_holds_until_a_branch_goes_the_other_way_or_a_number_outgrows_64_bits():
    formula = traced(lambda a, b: (largest(a, b) * 2 if a > 3 else 0,), (5, 9))
    assert [formula(100, 7), formula(4, 4), formula(3, 9), formula(2**62, 1)] == [(200,), (8,), None, None]


def test_a_float_is_no_size():
    with pytest.raises(TypeError):
        traced(lambda a: (a < 0.5,), (3,))


def compiled(rows, ids, index_dtype=torch.int64):
    args = [Operand(1, (rows, 256), (256, 1), torch.float32), 0, Operand(2, (ids,), (1,), index_dtype)]
    config = pipeline.Config(shipped("nvidia"), min_bytes=1 << 20)
    return pipeline.compile(OPERATORS["index_select"], args, None, config), pipeline.sizes_of(args, None)


def test_both_answers_are_plain_data_with_guards():
    (served, large), (declined, small) = compiled(5000, 3000), compiled(5000, 30)
    assert (type(served), type(declined)) == (Executable, Fallback)
    assert pickle.loads(pickle.dumps((served, declined))) == (served, declined)
    assert served.bind(small) is declined.bind(large) is None
    assert served.bind(compiled(5001, 3001)[1]).results[0].shape == (3001, 256)
    assert isinstance(declined.bind(compiled(77, 31)[1]), Declined)
    assert compiled(5000, 3000, torch.float32)[0][1:] == (Invalid, "the index is neither int32 nor int64")


def test_only_a_kernels_source_is_ever_executed():
    paths = Path(restride.__file__).parent.rglob("*.py")
    nodes = ((path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text())))
    users = {name for name, node in nodes if isinstance(node, ast.Name) and node.id in ("exec", "eval")}
    assert users == {"compiling.py", "run.py"}  # the second runs the user's program


@pytest.fixture
def planned(monkeypatch):
    """Plans what a function does with meta tensors, as for a GPU, both by the cache and afresh. Gives the kernels."""
    variants, answer_for = {}, signature.answer_for
    monkeypatch.setattr(inputs, "device", lambda: "meta")
    forget_plans()

    def plan(function, args, **limits):
        backend, found = variants.setdefault(repr(limits), shipped("nvidia").updated(**limits)), set()

        def both_ways(operator, arguments, key):
            bound, given = answer_for(operator, arguments, key), signature.operands(operator, arguments, key)
            assert bound.job == pipeline.compile(operator, *given, key.config, False).bind(pipeline.sizes_of(*given))
            found.update(launch.kernel for launch in bound.job.launches)
            return bound

        with (
            mock.patch.object(detect, "for_planning", lambda: backend),
            mock.patch.object(signature, "answer_for", both_ways),
            mock.patch.object(explain, "_described", lambda *_: ()),
            mock.patch.object(restride.runtime.settings, "active", restride.runtime.settings.Settings(min_bytes=0)),
        ):
            restride.explain(function, *args)
        return found

    yield plan
    forget_plans()


def resizing(draw, choices):
    """Makes meta tensors in which each length has become another, the same one wherever it occurs."""
    lengths = {}

    def tensor(*shape, dtype=torch.float32):
        for n in shape:
            lengths.setdefault(
                n, draw.choice([n, n, n + draw.randrange(9), 2 * n, n * draw.randrange(1, 300)][:choices])
            )
        return torch.empty([lengths[n] for n in shape], dtype=dtype, device="meta")

    return tensor


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_schedule_at_other_sizes(name, planned):
    entry, draw, kernels = CATALOGUE[name], random.Random(0), set()
    torch.use_deterministic_algorithms(entry.deterministic)
    for attempt in range(16):
        tensor = resizing(draw, 1 + attempt // 2)
        try:
            arguments = entry.build(
                tensor, lambda _, *shape, dtype=torch.int64, tensor=tensor: tensor(*shape, dtype=dtype)
            )
            kernels |= planned(entry.function, arguments, **entry.limits)
        except (RuntimeError, ValueError, IndexError, Refused, BadIndex):
            assert attempt > 1  # only other sizes may make the call invalid
    assert kernels


@pytest.mark.parametrize("name", host.GROWING | host.RANDOM)
def test_many_sizes_take_few_kernels_and_few_executables(name, planned):
    sizes = (
        [*range(1, 40), *range(40, 1001, 31)] if name in host.GROWING else random.Random(0).sample(range(1, 8193), 70)
    )
    with mock.patch.object(pipeline, "Trace", wraps=Trace) as traces:
        kernels = set().union(*(planned(function, args) for function, *args in map(host.SEQUENCES[name], sizes)))
    assert 1 <= len(kernels) <= 8 and 1 <= sum(one.args[1] for one in traces.call_args_list) <= 8


def test_a_scalar_that_always_changes_is_not_traced_each_time(planned):
    base, index = torch.empty(9, 8, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    with mock.patch.object(pipeline, "Trace", wraps=Trace) as traces:
        for value in range(20):
            planned(torch.index_fill, (base, 0, index, value / 7))
    assert sum(one.args[1] for one in traces.call_args_list) == 1


def test_no_symbol_outlives_its_trace(planned):
    with mock.patch.object(emitter, "emit", wraps=emitter.emit) as emit:
        planned(
            torch.gather, (torch.empty(64, 48, device="meta"), 1, torch.empty(64, 48, dtype=torch.int64, device="meta"))
        )
    assert emit.call_args_list and all(type(one.args[0].tiling.width) is int for one in emit.call_args_list)
