import itertools
import random

import pytest
import torch
from harness import DTYPES, LAYOUTS, WRITABLE, assert_same, check_move, is_forced, profile, rand, served

import restride
from restride.ops import OPERATORS
from restride.ops.operand import Operand

pytestmark = pytest.mark.profiles


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype, count):
    check_move(torch.cat, [rand(3, n % 4 + 1, 2, dtype=dtype) for n in range(count)], 1)


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, dim, count):
    check_move(torch.cat, [LAYOUTS[layout](rand(4, 3, 8)) for _ in range(count)], dim)


def test_each_input_in_another_layout():
    check_move(torch.vstack, [arrange(rand(9, 12)) for arrange in LAYOUTS.values()])


@pytest.mark.own_profile
@pytest.mark.parametrize("count", [1, 8, 9, 300, pytest.param(20_000, marks=pytest.mark.slow)])
def test_one_launch_for_any_number_of_inputs(count):
    rows = list(rand(count, 5))
    assert restride.explain(torch.vstack, rows).count("\nstep ") == 1
    check_move(torch.vstack, rows)


@pytest.mark.parametrize(
    ("width", "count", "schedule"), [(31, 9, "interleaved_concat"), (31, 8, "flat_concat"), (32, 9, "batched_concat")]
)
def test_inputs_take_a_table_only_past_a_launchs_arguments(width, count, schedule):
    check_move(torch.cat, [rand(9, width) for _ in range(count)], 1, schedule=schedule)


@pytest.mark.parametrize("layout", ["contiguous", "sliced", "transposed"])
def test_a_device_without_pointer_tables_takes_inputs_in_groups(layout):
    with profile(pointer_tables=False):
        check_move(torch.cat, [LAYOUTS[layout](rand(3, n // 10 % 3 * 4)) for n in range(70)], 1)


@pytest.mark.parametrize("count", [1, 2, 4, 5, 8, 9, 70])
@pytest.mark.parametrize("steps", [(1,), (3,), (1, 3)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_a_large_stack_of_single_columns(dtype, steps, count):
    columns = [rand(900, dtype=dtype)[1 :: steps[n % len(steps)]][:299] for n in range(count)]
    with profile(min_stack_bytes=0):
        check_move(torch.stack, columns, 1)


@pytest.mark.parametrize("rows", [7, 8, 100])
@pytest.mark.parametrize("most", [2, 30])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.complex128])
def test_many_narrow_slices(dtype, most, rows):
    """Their rows fold into a tile's width, or take several tiles."""
    wide, chance = rand(rows, 40, dtype=dtype), random.Random(0)
    inputs = [wide[:, (first := chance.randrange(9)) : first + chance.randrange(most + 1)] for _ in range(33)]
    check_move(torch.cat, inputs, 1)


@pytest.mark.parametrize("vstack", [torch.vstack, restride.vstack])
@pytest.mark.parametrize("shapes", [[(), ()], [(3,), (2, 3)], [(), (1,), (4, 1)], [(0,), (0,)], [(0, 3), (3,)]])
def test_vstack_of_0d_and_1d(shapes, vstack):
    inputs = [rand(*shape) for shape in shapes]
    want = torch.vstack(inputs)
    with restride.use(min_bytes=0), served():
        assert_same(vstack(inputs), want)


@pytest.mark.parametrize("shapes", [[(0,), (2, 3)], [(2, 3), (0,), (2, 0), (2, 1)], [(0,), (0,)], [(0, 2), (0, 3)]])
def test_empty_inputs(shapes):
    check_move(torch.cat, [rand(*shape) for shape in shapes], 1)


def test_an_empty_input_counts_for_the_dtype():
    check_move(torch.cat, [rand(3, dtype=torch.int64), rand(0)])


@pytest.mark.parametrize("first", DTYPES)
def test_every_pair_of_dtypes(first):
    for second in DTYPES[DTYPES.index(first) + 1 :]:
        check_move(torch.cat, [rand(3, 5, dtype=first), rand(2, 5, dtype=second)])


def test_neighbours_of_one_layout_share_a_launch_among_mixed_dtypes():
    inputs = [rand(2, 8, dtype=dtype) for dtype in (torch.float16, torch.bool, torch.bfloat16) for _ in range(8)]
    assert is_forced() or restride.explain(torch.vstack, inputs).count("\nstep ") == 3
    check_move(torch.vstack, inputs, schedule="flat_move")


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("layout", WRITABLE)
def test_out_of_another_layout_and_dtype(layout, count):
    inputs = [rand(2, 8) for _ in range(count)]
    got, want = (LAYOUTS[layout](rand(2 * count, 8, dtype=torch.bfloat16)) for _ in range(2))
    torch.vstack(inputs, out=want)
    with served():
        assert restride.vstack(inputs, out=got) is got
    assert_same(*(out if out._base is None else out._base for out in (got, want)))


@pytest.mark.parametrize("dim", [0, 1, 3])
def test_channels_last_inputs_give_a_channels_last_result(dim):
    inputs = [rand(2, 4, 3, 5).contiguous(memory_format=torch.channels_last) for _ in range(2)]
    check_move(torch.cat, inputs, dim)
    check_move(torch.cat, [*inputs, rand(2, 4, 3, 5)], dim)
    check_move(lambda parts: torch.cat(parts, dim, out=rand(0)), inputs)


def test_the_result_strides_are_pytorchs_for_any_input_strides():
    chance = random.Random(0)
    for _ in range(3000):
        rank = chance.choice([4, 5])
        shape = [chance.choice([0, 1, 1, 1, 2, 2, 3, 3]) for _ in range(rank)]
        formats = [torch.channels_last if rank == 4 else torch.channels_last_3d] * 3 + [torch.contiguous_format]
        padded = torch.empty([n + chance.choice([0, 0, 1]) for n in shape], memory_format=chance.choice(formats))
        inputs, dim = [padded[tuple(map(slice, shape))]] * 2, chance.randrange(rank)
        operands = [Operand(slot, tuple(shape), padded.stride(), padded.dtype, padded.device) for slot in (1, 2)]
        assert OPERATORS["cat"].lower(None, operands, dim).result.strides == torch.cat(inputs, dim).stride()


@pytest.mark.parametrize("function", [torch.hstack, torch.dstack, lambda inputs: torch.stack(inputs, -1)])
def test_other_joins_arrive_as_cat(function):
    check_move(function, [rand(5, 4, dtype=torch.bfloat16)[:, :3] for _ in range(2)])


@pytest.mark.gpu
def test_a_graph_of_many_inputs_replays():
    inputs, graph = [rand(3, 8) for _ in range(50)], torch.cuda.CUDAGraph()
    restride.vstack(inputs)
    with served(), torch.cuda.graph(graph):
        joined = restride.vstack(inputs)
    for piece in inputs:
        piece.normal_()
    restride.vstack(inputs[::-1])
    graph.replay()
    assert_same(joined, torch.vstack(inputs))


@pytest.mark.own_profile
@pytest.mark.parametrize("count", [2, 4, 5, 8, 9, 70])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.complex128])
def test_interleaving_any_layouts_takes_one_launch(dtype, count):
    arrange = itertools.cycle(LAYOUTS.values())
    planes = [next(arrange)(rand(5, 7, dtype=dtype)) for _ in range(count)]
    columns = [rand(9, dtype=dtype) if n % 2 else next(arrange)(rand(9, 3, dtype=dtype)) for n in range(count)]
    for function, inputs in ((torch.dstack, planes), (torch.column_stack, columns)):
        text = restride.explain(function, inputs)
        assert text.count("\nstep ") == 1
        check_move(function, inputs)


@pytest.mark.own_profile
@pytest.mark.parametrize("count", [3, 12])
def test_narrow_channels_last_inputs_take_one_launch(count):
    inputs = [rand(2, n % 3 + 2, 4, 5).contiguous(memory_format=torch.channels_last) for n in range(count)]
    assert restride.explain(torch.cat, inputs, 1).count("\nstep ") == 1
    check_move(torch.cat, inputs, 1)


def test_an_empty_input_at_the_end_of_its_storage_does_not_grow_it():
    x, nothing = rand(6), rand(0)
    check_move(lambda: torch.cat([x[:2], x[6:], nothing, x[2:]]))
    assert (x.untyped_storage().nbytes(), nothing.untyped_storage().nbytes()) == (x.nbytes, 0)
