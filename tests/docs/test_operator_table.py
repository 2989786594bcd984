"""docs/operators.md says what the code does."""

import itertools
import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from catalogue import CATALOGUE
from harness import DEVICE, ROOT, explain, ids, logged, outcome, rand, served

import restride
from restride.ops import OPERATORS

DOCS = ROOT / "docs"
ROWS = [
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in (DOCS / "operators.md").read_text().splitlines()
    if line.startswith("| `")
]
aten = torch.ops.aten


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def expanded(pattern):
    parts = [part.split(",") for part in re.split(r"[{}]", pattern)]
    return map("".join, itertools.product(*parts))


SERVED = {quoted(row[0])[0]: row[1:] for row in ROWS if not row[1].startswith("through")}
ARRIVING = {name: quoted(row[1]) for row in ROWS if row[1].startswith("through") for name in quoted(row[0])}


def test_it_lists_every_operator_with_its_overloads():
    patterns = {name: quoted(row[0].partition(", only")[0]) for name, row in SERVED.items()}
    listed = {name: {overload for pattern in own for overload in expanded(pattern)} for name, own in patterns.items()}
    assert listed == {name: set(operator.overloads) for name, operator in OPERATORS.items()}
    assert all(("only if" in SERVED[name][0]) == operator.opt_in for name, operator in OPERATORS.items())
    aliases = {alias: [op.name] for op in OPERATORS.values() for alias in op.aliases if not alias.endswith("_")}
    assert aliases == {name: through for name, through in ARRIVING.items() if name.isidentifier()}


def test_only_the_overloads_with_a_gradient_of_ours_are_composites():
    for operator in OPERATORS.values():
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        found = [
            name for name in operator.overloads if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)
        ]
        assert tuple(found) == (operator.above_autograd if operator.is_composite else ())


ARRIVALS = {
    "take_along_dim": lambda x, i: x.take_along_dim(i[None], 1),
    "embedding": lambda x, i: F.embedding(i, x),
    "x[i]": lambda x, i: x[i],
    "x[mask]": lambda x, i: x[x > 0],
    "gather_backward": lambda x, i: aten.gather_backward(x, x, 0, i.expand(4, 4), False),
    "x[i] = v": lambda x, i: x.__setitem__(i, x.new_ones(x.shape[1])),
    "tile": lambda x, i: x.tile(2),
    "x.repeat_interleave(counts)": lambda x, i: x.repeat_interleave(i + 1, 0),
    "x.repeat_interleave(number)": lambda x, i: x.repeat_interleave(2, 0),
    "rot90": lambda x, i: x.rot90(),
    "contiguous": lambda x, i: x.T.contiguous(),
    "reshape": lambda x, i: x.T.reshape(-1),
}


@pytest.mark.parametrize("name", ARRIVING)
def test_what_arrives_through_another(name):
    function, arguments = ARRIVALS.get(name) or (lambda x, i: getattr(torch, name)([x, x])), (rand(4, 4), ids(4, 4))
    with restride.use(min_bytes=0), logged(copies=True) as lines:
        function(*arguments)
    assert [line.partition(":")[0] for line in lines] == ARRIVING[name]
    assert not any("pytorch" in line for line in lines)


def index(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="meta")


# Calls on one tensor of four axes. Between them and the inputs below they reach all that the operator can.
SWEEPS = {
    "gather": [lambda x, d=d: x.gather(d, index(*x.shape)) for d in (0, 3)]
    + [lambda x: x.gather(2, index(*x.shape[:3], 1).expand(x.shape))]
    + [lambda x: x[0, 0].gather(0, index(4 * x.shape[2], 1).expand(-1, x.shape[3]))],
    "index_select": [lambda x, d=d: x.index_select(d, index(4 * x.shape[d])) for d in (0, 2, 3)],
    "index": [
        lambda x: x[:, :, index(4 * x.shape[2])],
        lambda x: x[..., index(999)],
        lambda x: x[index(*x.shape, dtype=torch.bool)],
    ],
    "take": [lambda x: x.take(index(*x.shape)), lambda x: x[0, 0, 0].take(index(99, 999)[:, 1:])],
    "masked_select": [lambda x: x.masked_select(index(1, dtype=torch.bool))],
    "masked_scatter": [lambda x: x.masked_scatter(index(1, dtype=torch.bool), x[0, 0, 0])],
    "cat": [lambda x, n=n, d=d: torch.cat([x] * n, d) for n in (1, 2, 40) for d in (0, 3)],
    "repeat": [lambda x: x.repeat(2, 1, 1, 1)],
    "repeat_interleave": [lambda x: torch.repeat_interleave(index(99), output_size=9)],
    "flip": [lambda x, d=d: x.flip(d) for d in (0, 3)],
    "roll": [lambda x, d=d: x.roll(1, d) for d in (0, 3)],
    "pixel_shuffle": [lambda x, n=n: torch.pixel_shuffle(x, n) for n in (1, 2)],
    "pixel_unshuffle": [lambda x, n=n: torch.pixel_unshuffle(x[..., :2, :2] if n > 1 else x, n) for n in (1, 2)],
    "channel_shuffle": [lambda x: torch.channel_shuffle(x, 2)],
    "pad": [lambda x, mode=mode: F.pad(x, (1, 1, 0, 0), mode) for mode in ("constant", "reflect")],
    "pad_backward": [lambda x, n=n: aten.replication_pad2d_backward(x, x[:, :, n:], (0, 0, n, 0)) for n in (1, 40)],
    "clone": [lambda x, n=n: x.expand(n, *x.shape).contiguous() for n in (1, 2)],
    "copy_": [lambda x, n=n: x.new_empty(n, *x.shape).copy_(x) for n in (1, 2)],
    "slice_scatter": [lambda x, d=d: x.new_empty(x.shape).slice_scatter(x.narrow(d, 0, 2), d, 0, 2) for d in (0, 3)],
    "select_scatter": [
        lambda x: x.new_empty(3, *x.shape).select_scatter(x, 0, 1),
        lambda x: x.new_empty(x.shape).select_scatter(x[:, 0], 1, 1),
    ],
    "slice_backward": [lambda x: aten.slice_backward(x, [*x.shape[:3], x.shape[3] + 1], 3, 1, 2**62, 1)],
    "select_backward": [lambda x, d=d: aten.select_backward(x, [*x.shape[:d], 3, *x.shape[d:]], d, 1) for d in (0, 4)],
    "im2col": [lambda x, n=n, pad=pad: F.unfold(x, n, 1, pad, n) for n, pad in ((1, 0), (2, 0), (2, 1))],
}


def sparse(*shape, dtype=torch.float32):
    return torch.sparse_coo_tensor(ids(2, len(shape), 9), rand(9, dtype=dtype), shape, check_invariants=True)


def bag_gradient(count, mode="sum", weighted=False):
    table, weights = rand(9, 4).requires_grad_(not weighted), rand(count).requires_grad_() if weighted else None
    pooled = F.embedding_bag(
        ids(9, count),
        table,
        torch.tensor([0, count], device=DEVICE),
        mode=mode,
        per_sample_weights=weights,
        include_last_offset=True,
    )
    return torch.autograd.grad(pooled.sum(), weights if weighted else table)


def segment_gradient(reduce, rows=4):
    x, lengths = rand(rows, 2), ids(1, 2) + rows // 2
    reduced = torch.segment_reduce(x, reduce, lengths=lengths)
    return aten._segment_reduce_backward(reduced, reduced, x, reduce, lengths=lengths)


def inlaid(name, base, *options):
    view, _, kind = name.partition("_")
    options = options or {"slice": (0, 0, 2, 1), "select": (1, 0), "diagonal": (0, 0, 1)}[view]
    part = getattr(aten, view)(base, *options)
    return getattr(aten, name)(*((base, part) if kind == "scatter" else (part, base.shape)), *options)


# Real calls of the operators that have no sweep. Each takes a length, which may be 0.
CALLS = {
    "embedding_bag": bag_gradient,
    "embedding_bag_backward": bag_gradient,
    "embedding_bag_weights_backward": partial(bag_gradient, weighted=True),
    "segment_reduce": lambda n: segment_gradient("max", n),
    "segment_reduce_backward": lambda n: segment_gradient("max", n),
    "coalesce": lambda n: sparse(n, n).coalesce(),
    "sparse_add": lambda n: rand(n, n) + sparse(n, n),
    "sparse_mm": lambda n: sparse(n, n) @ rand(n, 2),
    "bincount": lambda n: ids(9, n).bincount(),
    "unique": lambda n: ids(9, n).unique(),
    "nonzero": lambda n: ids(9, n).nonzero(),
    "diagonal_scatter": lambda n: inlaid("diagonal_scatter", rand(n, 3)),
    "diagonal_backward": lambda n: inlaid("diagonal_backward", rand(n, 3)),
    "tril": lambda n: rand(n, 3).tril(),
    "triu": lambda n: rand(n, 3).triu(),
    "col2im": lambda n: F.fold(rand(n, 4, 4), 3, 2),
    "unfold_backward": lambda n: aten.unfold_backward(rand(n, 2, 2), [n, 3], 1, 2, 1),
}
EMPTY = {
    "channel_shuffle": lambda n: torch.channel_shuffle(rand(n, 4, 2), 2),
    "im2col": lambda n: F.unfold(rand(n, 1, 3, 3), 2),
}
OF_OTHER_BACK_ENDS = ("row_loop_gather", "tiled_gather", "tiled_atomic_scatter", "persistent_move")
STEPS = {"block_sort_ids": "", "mask_count": "", "mask_scan": "", "realigned_transpose": "tiled_transpose"}
STEPS |= dict.fromkeys(("check_offsets", "segment_keys", "permute_ids"), "")


def inputs():
    for shape, dtype in itertools.product(
        [(8, 4, 128, 127), (4, 8, 200_000, 512), (8, 4, 64, 3)], [torch.uint8, torch.float32, torch.complex128]
    ):
        x = torch.empty(shape, dtype=dtype, device="meta")
        yield from (
            x,
            x.mT.contiguous().mT,
            x.contiguous(memory_format=torch.channels_last),
            x[..., 1:],
            x[:1].expand(shape),
        )


@pytest.mark.parametrize("name", SERVED)
def test_the_schedules(name):
    listed = SERVED[name][1]
    found = {step for entry in CATALOGUE.values() if entry.operator == name for step in entry.schedule.split("+")}
    with restride.use(include=name), mock.patch.object(explain, "_described", lambda *_: ()):
        for function, x in itertools.product(SWEEPS.get(name, ()), inputs()):
            if (name, x.dtype) not in [
                ("pad_backward", torch.uint8),
                ("im2col", torch.uint8),
                ("im2col", torch.complex128),
            ]:
                found |= set(
                    "+".join(
                        re.findall(rf"^(?:{name}: |  if served +)([\w+]+)$", restride.explain(function, x), re.M)
                    ).split("+")
                )
    if name in CALLS:
        with restride.use(include=name, min_bytes=0), served() as lines:
            CALLS[name](4)
        found |= {step for line in lines for step in line.split(": ")[1].split("+")}
    found = {STEPS.get(step, step) for step in found} - {"", *OF_OTHER_BACK_ENDS}
    if "scatters" in listed:
        of_scatters = quoted(
            (DOCS / "architecture.md").read_text().partition("All scatters share")[2].partition("## ")[0]
        )
        assert found & set(of_scatters)
        found -= {*of_scatters, "flat_move"}  # which copies the base
    assert found == set(quoted(listed))


def complex_product(name):
    z, i = rand(4, dtype=torch.complex64), ids(4, 4)
    return z.scatter(0, i, z, reduce="multiply") if name == "scatter" else getattr(z, name)(0, i, z, "prod")


def copying(name, source, target=None):
    return source.clone() if name == "clone" else (torch.empty_like(source) if target is None else target).copy_(source)


def between_devices(name):
    if DEVICE == "cpu":
        pytest.skip("the interpreter has one device")
    return torch.empty(4, device=DEVICE).copy_(torch.rand(8)[::2])


def emptied(name):
    x = rand(2, 3)
    return F.pad(x, (-2, -1)) if name == "pad" else aten.reflection_pad1d_backward(x[:, :0], x, (-2, -1))


def by_bytes(name):
    x, mask = rand(4), [ids(2, 4).byte()]
    return aten.index(x, mask) if name == "index" else x.index_put(mask, x[0])


REFUSALS = {
    "a uint8 mask": by_bytes,
    "`out=` with a mask that is packed": lambda _: aten.index.Tensor_out(rand(4), [rand(4) > 0], out=rand(0)),
    "`out=`": lambda _: torch.masked_select(rand(4), rand(4) > 0, out=rand(0)),
    "a complex product": complex_product,
    "one CPU value under a mask, which is `masked_fill`": lambda _: rand(4).index_put_([rand(4) > 0], torch.ones(())),
    "a conversion to or from a storage-only dtype, such as an 8-bit float": lambda _: torch.cat(
        [rand(4)], out=rand(4).to(torch.float8_e5m2)
    ),
    "no counts, or an `output_size` of 0": lambda _: torch.repeat_interleave(ids(1, 3), output_size=0),
    "an empty tensor": lambda name: (CALLS | EMPTY).get(name, lambda n: inlaid(name, rand(n, 3)))(0),
    "a product": lambda _: segment_gradient("prod"),
    "complex or bool values": lambda _: sparse(4, dtype=torch.complex64).coalesce(),
    "a sum into a sparse tensor": lambda _: sparse(4) + sparse(4),
    "values that are not real floats": lambda name: (
        torch.add if name == "sparse_add" else lambda x, matrix: matrix @ x
    )(rand(2, 2, dtype=torch.complex64), sparse(2, 2, dtype=torch.complex64)),
    "anything but one COO, CSR or CSC matrix times a dense one": lambda _: torch.addmm(
        rand(2, 2), sparse(2, 2), rand(2, 2)
    ),
    "values that are not integers": lambda _: rand(4).unique(),
    "ids that span more than 31 bits": lambda _: (torch.arange(2, device=DEVICE) << 40).unique(),
    "float64 or complex values": lambda _: rand(4, dtype=torch.float64).nonzero(),
    "a step other than 1": lambda name: inlaid(name, rand(4, 3), 0, 0, 4, 2),
    "a base that is only a part of its storage": lambda name: inlaid(name, rand(5, 3)[1:]),
    "a shuffle that moves nothing": lambda _: torch.channel_shuffle(rand(3, 4, 2), 4),
    "a pad that empties an axis": emptied,
    "circular padding under a transform or a dispatch mode": lambda _: torch.func.grad(
        lambda x: F.pad(x, (1, 1), "circular").sum()
    )(rand(2, 3)),
    "a plain copy": lambda name: copying(name, rand(4, 3).T),
    "a lazily conjugated or negated tensor": lambda name: copying(name, rand(8, dtype=torch.complex64).conj()[::2]),
    "a copy between devices": between_devices,
    "a cast from floats to integers, to bool, or between real and complex": lambda name: copying(
        name, rand(8)[::2], ids(2, 4)
    ),
}


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name, row in SERVED.items() for case in row[2].split("; ") if case]
)
def test_what_goes_back(name, case):
    want = outcome(lambda: torch.manual_seed(0) and REFUSALS[case](name))  # PyTorch lacks some of these on some devices
    with restride.use(min_bytes=0, include=name), logged(copies=True) as lines:
        got = outcome(lambda: torch.manual_seed(0) and REFUSALS[case](name))
    own = [line for line in lines if line.startswith(f"{name}: ")]
    if case == "`out=`":  # an overload that has no override
        assert not own and torch.equal(got, want)
    else:
        assert own and all(": pytorch" in line for line in own) and type(got) is type(want)


def test_no_refusal_is_left_out():
    assert {case for row in SERVED.values() for case in row[2].split("; ") if case} == set(REFUSALS)
