"""What Triton is given of a kernel: no branch on structure, and on a GPU nothing that only the interpreter needs."""

import ast
import textwrap

import pytest
from catalogue import CATALOGUE, FUSED
from harness import launches_of

from restride.backends import shipped
from restride.codegen.specializer import Body, Code, Specializer


def specialized(source, **known):
    Specializer(body := Body(), known).block(ast.parse(textwrap.dedent(source)).body)
    return ast.unparse(ast.parse("\n".join(body.lines)))


def test_branches_and_loops_on_constants_are_folded_and_others_stay():
    source = """
        for n in tl.static_range(len(parts)):
            if mask is not None and n > 0:
                total += parts[n] * (SCALE << n)
        if total > 0:
            total = -total
    """
    parts, tail = (Code("a"), Code("b")), "if total > 0:\n    total = -total"
    assert specialized(source, parts=parts, SCALE=3) == f"total = total + b * 6\n{tail}"
    assert specialized(source, parts=parts, SCALE=3, mask=None) == tail


def test_a_condition_may_end_with_what_only_the_kernel_knows():
    source = "if flags is not None and alarm > 0:\n    x = y"
    assert (specialized(source, flags=Code("flags")), specialized(source, flags=None)) == (
        "if alarm > 0:\n    x = y",
        "",
    )


def test_a_list_of_tiles_is_a_variable_for_each():
    source = "own = []\nfor n in tl.static_range(2):\n    own += [load(n)]\nx = own[1]"
    assert specialized(source) == "own_of0, = (load(0),)\nown_of1, = (load(1),)\nx = own_of1"


@pytest.mark.parametrize("source", ["x = a if b > 0 else c", "x = a and b", "return", "x = [a for a in b]"])
def test_what_cannot_be_worked_out_is_named(source):
    with pytest.raises(NotImplementedError, match="`"):
        specialized(source)


def test_only_the_interpreter_gets_its_workarounds():
    def sources(backend):
        for entry in (CATALOGUE | FUSED).values():
            launches = launches_of(entry.function, entry.arguments(device="meta"), backend.updated(**entry.limits))
            yield from (launch.kernel.source for launch in launches)

    on_gpu = list(sources(shipped("nvidia")))
    assert sum(".to(tl.bfloat16)" in source for source in on_gpu) > 10
    assert not any("cast_by_bits" in source or "ptx_twins" in source for source in on_gpu)
    assert any("cast_by_bits" in source for source in sources(shipped("nvidia").updated(device_type="cpu")))
