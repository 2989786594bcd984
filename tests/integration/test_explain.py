import ast

import pytest
import torch
from harness import assert_same, ids, logged, rand

import restride


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_it_gives_axes_schedule_tile_bytes_and_source():
    text = restride.explain(torch.gather, meta(4, 8, 512), 2, meta(4, 8, 256, dtype=torch.int64))
    assert text.startswith("gather: shared_memory_gather\n")
    assert "Gather       (32, 256), along axis 1" in text
    assert f"bytes        {32 * 256 * (4 + 4 + 8):,} to move, 0 of scratch" in text
    assert "tile         4 x 256" in text
    assert ast.parse(text[text.index('"""') :]).body[-1].name == "restride_shared_memory_gather_rank2"


def test_it_names_the_schedule_that_then_runs_and_writes_nothing():
    base, index, source = rand(5, 8, dtype=torch.bfloat16), ids(5, 9), rand(9, 8, dtype=torch.bfloat16)
    before = base.clone()
    with restride.use(), logged() as lines:
        texts = {
            restride.explain(f, base, 0, index, source, alpha=2) for f in (torch.Tensor.index_add_, restride.index_add_)
        }
        assert_same(base, before)
        base.index_add_(0, index, source, alpha=2)
    assert [text.splitlines()[0] for text in texts] == lines


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [torch.vstack, torch.stack, restride.vstack, lambda rows: torch.hstack(rows) + 1])
def test_it_follows_operators_to_the_one_they_arrive_as(function, mode):
    with mode():
        assert restride.explain(function, [rand(3), rand(3)]).startswith("cat: flat_concat")


def test_it_says_when_a_call_is_not_ours():
    assert "reaches none of restride's operators" in restride.explain(torch.sin, rand(3))
    with restride.use(min_bytes=100):
        assert "below min_bytes" in restride.explain(torch.Tensor.repeat, rand(3), 2)
    with pytest.raises(IndexError):
        restride.explain(torch.gather, rand(3), 1, ids(3, 3))


@pytest.mark.parametrize(("rows", "bits"), [(32768, 32), (32769, 64)])
def test_the_strided_extent_decides_the_offset_width(rows, bits):
    table = meta(rows, 65536, dtype=torch.uint8)[:, :3]
    assert f"{bits}-bit offsets" in restride.explain(torch.index_select, table, 0, meta(2, dtype=torch.int32))


def test_sizes_never_reach_the_source():
    def source(length):
        text = restride.explain(torch.cat, [meta(2, 8, length, 128), meta(2, 8, 1, 128)], 2)
        return text[text.index('"""') :]

    assert len({source(length) for length in range(2, 200)}) == 1


def test_new_lengths_of_a_sorted_index_reuse_their_kernels():
    def sources(count):
        arguments = meta(1000, 256), [meta(count, dtype=torch.int64)], meta(count, 256), True
        return tuple(
            step.partition('"""')[2] for step in restride.explain(restride.index_put, *arguments).split("\nstep ")
        )

    assert len({sources(count) for count in range(20_000, 20_016)}) == 1


def test_scratch_follows_the_index_and_not_the_source_or_the_target():
    def scratch(function, targets, entries, width=256):
        text = restride.explain(
            function, meta(targets, width), 0, meta(entries, dtype=torch.int64), meta(entries, width)
        )
        return int(text.split("to move, ")[1].split()[0].replace(",", ""))

    assert 0 < scratch(torch.index_add, 10**5, 10**6) < 5 * 8 * 10**6
    assert 0 < scratch(torch.Tensor.index_add_, 10**8, 10**6) < 6 * 8 * 10**6
    assert 0 < scratch(torch.index_add, 10**5, 10**6, width=8192) < 7 * 8 * 10**6


def test_an_expanded_index_is_planned_as_the_smaller_one():
    base, index, source = meta(10**5, 256), meta(10**6, dtype=torch.int64), meta(10**6, 256)
    wide = restride.explain(restride.scatter_reduce, base, 0, index[:, None].expand_as(source), source, "amax")
    narrow = restride.explain(restride.index_reduce, base, 0, index, source, "amax")
    assert wide.removeprefix("scatter") == narrow.removeprefix("index")


def test_several_indices_are_read_in_place():
    rows, columns = meta(3000, 1, dtype=torch.int64), meta(3000, dtype=torch.int64)
    text = restride.explain(restride.index_put_, meta(10**4, 10**4), [rows, columns], meta())
    assert int(text.split("to move, ")[1].split()[0].replace(",", "")) < 20_000


def test_of_two_reasons_to_hand_back_it_gives_the_drop_ins():
    call = torch.channel_shuffle, rand(0, 4, 2), 2
    with restride.use(min_bytes=1), logged() as lines:
        text = restride.explain(*call)
        call[0](*call[1:])
    assert text == lines[0] == "channel_shuffle: pytorch (below min_bytes)"
