import pytest
import torch
from harness import DTYPES, LAYOUTS, WRITABLE, assert_same, check_move, ids, rand, served

import restride

pytestmark = pytest.mark.profiles


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    source = rand(5, 40, 6, dtype=dtype)
    check_move(torch.index_select, source, 1, ids(40, 33, dtype=torch.int32))
    check_move(torch.gather, source, 1, ids(40, 4, 50, 6))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.float32, torch.complex32])
def test_any_bit_pattern_survives(dtype):
    raw, index = rand(64, 64, dtype=torch.uint8), ids(64, 100)
    with served():
        assert_same(restride.index_select(raw.view(dtype), 0, index).view(torch.uint8), raw[index])


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_source_and_index(layout, dim):
    source, arrange = rand(34, 3, 36), LAYOUTS[layout]
    bound = source.shape[dim]
    check_move(torch.index_select, arrange(source), dim, arrange(ids(bound, 21)))
    check_move(torch.gather, arrange(source), dim, ids(bound, 20, 3, 33))
    check_move(torch.gather, source, dim, arrange(ids(bound, 20, 3, 33, dtype=torch.int32)))


@pytest.mark.parametrize("layout", WRITABLE)
@pytest.mark.parametrize("function", [torch.index_select, torch.gather])
def test_out_is_written_in_place_and_nothing_around_it(function, layout):
    source, index = rand(40, 48), ids(40, 24) if function is torch.index_select else ids(40, 24, 48)
    got, want = (LAYOUTS[layout](source.new_ones(24, 48)) for _ in range(2))
    function(source, 0, index, out=want)
    with restride.use(min_bytes=0), served():
        assert function(source, 0, index, out=got) is got
    assert_same(*(out if out._base is None else out._base for out in (got, want)))


def test_out_of_another_shape_is_resized():
    source, index = rand(4, 5), ids(4, 3)
    with served():
        assert_same(restride.index_select(source, 0, index, out=rand(0)), source[index])
        with pytest.warns(UserWarning, match="was resized"):
            assert_same(restride.index_select(source, 0, index, out=rand(7, 2).T), source[index])


@pytest.mark.parametrize(
    ("shape", "dim", "index_shape"),
    [
        ((3, 0, 3), 0, (5,)),
        ((4, 3), 1, (0,)),
        ((4, 3), 0, ()),
        ((4,), 0, ()),
        ((), 0, ()),
        ((), -1, (1,)),
        ((1, 1), 0, (9,)),
    ],
)
def test_index_select_on_empty_and_0d(shape, dim, index_shape):
    check_move(torch.index_select, rand(*shape), dim, ids(shape[dim] if shape else 1, *index_shape))


@pytest.mark.parametrize(("shape", "index_shape"), [((), ()), ((), (3,)), ((3,), ()), ((3,), (0, 2)), ((1, 4), (5, 1))])
def test_gather_on_empty_and_0d(shape, index_shape):
    check_move(torch.gather, rand(*shape), 0, ids(shape[0] if shape else 1, *index_shape))


def test_selecting_from_an_empty_axis_raises():
    with pytest.raises(IndexError, match="length 0"):
        restride.index_select(rand(0, 3), 0, ids(1, 2))
    with restride.use(min_bytes=0), pytest.raises(RuntimeError, match="length 0"):
        rand(0, 3).gather(0, ids(1, 2, 3))


def test_eight_axes_that_do_not_merge():
    source = LAYOUTS["stepped"](rand(2, 3, 2, 2, 3, 2, 2, 2))
    check_move(torch.index_select, source, 4, ids(3, 4))
    check_move(torch.gather, source, 1, ids(3, *source.shape))


def test_an_expanded_index_moves_whole_rows():
    check_move(torch.gather, rand(9, 256), 0, ids(9, 30, 1).expand(-1, 256), schedule="row_gather")


@pytest.mark.parametrize(
    ("bound", "count", "schedule"), [(31, 40, "flat_move"), (32, 8, "shared_memory_gather"), (33, 8, "flat_move")]
)
def test_both_sides_of_the_staging_thresholds(bound, count, schedule):
    check_move(torch.index_select, rand(6, bound), 1, ids(bound, count), schedule=schedule)


@pytest.mark.parametrize("bound", [16384, 16385])
def test_the_longest_staged_row_and_the_next(bound):
    schedule = "shared_memory_gather" if bound == 16384 else "flat_move"
    check_move(torch.index_select, rand(2, bound), 1, ids(bound, 5000), schedule=schedule)
