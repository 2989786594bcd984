"""Plain writes: scatter, index_copy and index_fill."""

import pytest
import torch
from catalogue import QUEUED
from harness import DTYPES, LAYOUTS, WRITABLE, assert_same, check_move, check_write, ids, profile, rand, served

import restride

pytestmark = pytest.mark.profiles


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    check_write(torch.index_copy, rand(9, 24, dtype=dtype), 0, ids(9, 7), rand(7, 24, dtype=dtype))
    check_write(torch.scatter, rand(4, 9, dtype=dtype), 1, ids(9, 3, 7), rand(3, 7, dtype=dtype))
    check_move(torch.scatter, rand(4, 9, dtype=dtype), 0, ids(4, 3, 7), 2 - 3j if dtype.is_complex else -3)
    check_move(torch.index_fill, rand(9, 24, dtype=dtype), 0, ids(9, 7), rand(dtype=dtype))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.bfloat16, 0.1),
        (torch.float16, -torch.inf),
        (torch.float32, -0.0),
        (torch.float64, 0.1),
        (torch.int64, 2**62 + 1),
        (torch.int32, -2.7),
        (torch.bool, 0.5),
        (torch.uint8, True),
        (torch.complex128, 0.1),
    ],
)
def test_a_number_is_rounded_as_pytorch_does(dtype, value):
    check_move(torch.index_fill, rand(5, 16, dtype=dtype), 0, ids(5, 3), value)
    check_move(torch.scatter, rand(5, 16, dtype=dtype), 1, ids(16, 5, 3), value)


def test_any_bit_pattern_survives():
    source, index = rand(6, 16, dtype=torch.uint8), torch.randperm(6).to(rand().device)
    for dtype in (torch.float8_e4m3fn, torch.bfloat16, torch.float32):
        got = restride.index_copy(torch.empty_like(source).view(dtype), 0, index, source.view(dtype))
        assert torch.equal(got.view(torch.uint8)[index], source)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout):
    arrange = LAYOUTS[layout]
    check_write(torch.index_copy, arrange(rand(2, 9, 8)), 1, arrange(ids(9, 6)), arrange(rand(2, 6, 8)))
    check_write(torch.scatter, arrange(rand(9, 8)), 0, arrange(ids(9, 6, 8)), arrange(rand(6, 8)))
    check_move(torch.index_fill, arrange(rand(2, 9, 8)), 1, arrange(ids(9, 6)), 1.5)


@pytest.mark.parametrize("layout", WRITABLE)
def test_in_place_and_out_write_nothing_else(layout):
    base, index, source = rand(9, 8), torch.randperm(9)[:4].to(rand().device), rand(4, 8)
    calls = [
        lambda x: x.index_copy_(0, index, source),
        lambda x: x.index_fill_(0, index, 2.0),
        lambda x: x.scatter_(0, index[:, None].expand(4, 7), source),
        lambda x: torch.scatter(base * 2, 0, index[:, None], 2.0, out=x),
        lambda x: torch.index_copy(base * 2, 0, index, source, out=x),
    ]
    for call in calls:
        want, got = call(LAYOUTS[layout](base)), LAYOUTS[layout](base)
        with restride.use(min_bytes=0), served():
            assert call(got) is got
        assert_same(*(x if x._base is None else x._base for x in (got, want)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.complex128])
def test_the_last_write_wins_in_deterministic_mode(dtype, route):
    torch.use_deterministic_algorithms(True)
    check_write(torch.index_copy, rand(5, 8, dtype=dtype), 0, ids(4, 30), rand(30, 8, dtype=dtype), last_wins=True)
    check_write(torch.index_copy, rand(16, 5, dtype=dtype), 1, ids(4, 30), rand(16, 30, dtype=dtype), last_wins=True)
    check_write(torch.scatter, rand(3, 5, dtype=dtype), 1, ids(4, 3, 30), rand(3, 30, dtype=dtype), last_wins=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_racing_writes_never_mix_the_halves_of_a_complex_number(dtype):
    check_write(torch.scatter, rand(20_000, dtype=dtype), 0, ids(20_000, 10**6), rand(10**6, dtype=dtype))


def test_a_busy_row_is_written_by_one_entry():
    source, index = rand(300, 40), ids(2, 300) * ids(50, 300)
    with profile(**QUEUED), served("flat_move+sample_hot_lines+scatter_store"):
        got = restride.index_copy(rand(50, 40), 0, index, source)
    assert (got[0] == source[index == 0]).all(1).any()


def test_index_fill_wraps_negative_ids_and_casts_a_tensor():
    check_move(torch.index_fill, rand(5, 3), 0, ids(5, 3) - 5, ids(9))
    check_move(torch.index_fill, rand(5, 3), -1, ids(3), torch.tensor(2.5))


def test_empty_and_0d():
    check_move(torch.scatter, rand(4, 3), 0, ids(4, 0), 1.0)
    check_move(torch.scatter, rand(), 0, ids(1), rand())
    check_move(torch.index_fill, rand(), 0, ids(1, 2), 1.0)
    check_move(torch.index_fill, rand(3, 0), 0, ids(3, 2), 1.0)
    check_move(torch.index_copy, rand(4, 3), 0, ids(4, 0), rand(0, 3))
    check_move(torch.index_copy, rand(4), 0, ids(4, 1), rand())
    check_move(torch.index_copy, rand(), 0, ids(1), rand(1))


def test_a_direct_scatter_takes_src_or_value():
    base, index = rand(3), ids(3, 2)
    assert_same(restride.scatter(base, 0, index, value=2), base.scatter(0, index, 2))
    with pytest.raises(TypeError, match="either src or value"):
        restride.scatter(base, 0, index, base, value=2)
