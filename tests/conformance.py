"""Runs PyTorch's own samples of each covered operator with and without the drop-in, and counts where they went.

It is a program, because importing the samples changes torch's global settings. The exit status is 1 for a difference.
"""

import argparse
import json
import random
import re
import sys
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).with_name("support")))

if not torch.cuda.is_available():
    import conftest  # noqa: F401, which sets up the interpreter

from harness import DEVICE, assert_same, bits, exact, logged, outcome
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import restride
from restride.errors import BadIndex

MOVES = """gather take_along_dim index_select __getitem__ take masked_select masked_scatter index_fill index_copy
    cat stack vstack hstack dstack column_stack repeat tile repeat_interleave flip fliplr flipud rot90 roll
    clone contiguous reshape constant_pad_nd pad embedding pixel_shuffle pixel_unshuffle channel_shuffle
    slice_scatter select_scatter diagonal_scatter select diagonal narrow unfold tril triu nonzero unique"""
UPDATES = "index_add index_reduce scatter scatter_add scatter_reduce index_put put"
SUMS = "embedding_bag _segment_reduce bincount"
MAIN_DTYPES = {torch.float32, torch.bfloat16, torch.int64}
KERNEL = "reached a kernel"


def short_name(op):
    return op.name.removeprefix("nn.functional.")


def arguments_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def copied(arguments):
    """With the same strides, in memory of their own."""

    def copy(tensor):
        storage = tensor.untyped_storage().clone()
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return tree_map_only(torch.Tensor, copy, arguments)


def result(function, arguments):
    args, kwargs = arguments
    return tree_leaves(function(*args, **kwargs))


def gradients(function, arguments):
    inputs = [one for one in tree_leaves(arguments) if torch.is_tensor(one) and is_inexact(one)]
    for tensor in inputs:
        tensor.requires_grad_()
    output, *_ = result(function, arguments)
    if not output.requires_grad:
        return []
    grad = torch.randint(-4, 5, output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return [one.to_dense() for one in torch.autograd.grad(output, inputs, grad, materialize_grads=True)]


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def assert_as_accurate(got, stock, true):
    assert (got.shape, got.stride(), got.dtype) == (stock.shape, stock.stride(), stock.dtype)
    ours, theirs = ((exact(one) - true).abs().nan_to_num(torch.inf).max() for one in (got, stock))
    assert ours <= theirs + 4 * torch.finfo(got.dtype).eps * true.abs().max(), f"off by {ours}; PyTorch by {theirs}"


def compare(run, arguments, adds):
    """Where the call went. It must give PyTorch's bits or, if it `adds`, be as near to float64."""
    ours, theirs = copied(arguments), copied(arguments)
    if isinstance(stock := outcome(run, theirs), Exception):
        return "PyTorch itself raises"
    with restride.use(min_bytes=0), logged() as lines:
        got = run(ours)
    for number, (one, other) in enumerate(zip(got, stock, strict=True)):
        if adds and is_inexact(one) and (one != other).any():
            true = run(tree_map_only(torch.Tensor, exact, arguments))[number]
            assert_as_accurate(one.detach(), other.detach(), true.detach())
        else:
            assert_same(one.detach(), other.detach())
    if not any(one.numel() for one in got):
        return "the result is empty"
    if handed_back := [line for line in lines if ": pytorch" in line]:
        return handed_back[0].replace(": pytorch (", " handed back: ").removesuffix(")")
    return KERNEL if lines else "a view, a plain copy, or an operator that is not covered"


def compare_errors(op, sample):
    call = partial(result, op, arguments_of(sample))  # not copied: some are wrong for the memory that they share
    stock = outcome(call)
    with restride.use(min_bytes=0):
        got = outcome(call)
    assert isinstance(stock, Exception) and isinstance(got, type(stock)), (got, stock)
    if isinstance(got, BadIndex):
        return "a kernel found the bad index"
    assert (type(got), str(got)) == (type(stock), str(stock))
    return "PyTorch's own error"


def adds(op, sample):
    name, options = short_name(op), (*sample.args, *sample.kwargs.values())
    if name in ("index_put", "put"):
        return any(option is True for option in options)
    reductions = {option for option in options if isinstance(option, str)}
    return name in ("index_add", "scatter_add", *SUMS.split()) or (
        name in UPDATES.split() and bool(reductions - {"amax", "amin"})
    )


def content(sample):
    def of_tensor(one):
        return one.shape, one.stride(), one.storage_offset(), one.dtype, one.device, bits(one).numpy().tobytes()

    return repr(tree_map_only(torch.Tensor, of_tensor, arguments_of(sample)))


def trials(op, dtypes, most):
    """Each one's kind, its sample, and what runs it."""
    for dtype in sorted(op.supported_dtypes(DEVICE) & (dtypes or op.supported_dtypes(DEVICE)), key=str):
        samples = [*op.sample_inputs(DEVICE, dtype)]
        samples += op.reference_inputs(DEVICE, dtype) if op.reference_inputs_func else ()
        samples = list({content(sample): sample for sample in samples}.values())  # some are in both lists
        for sample in random.Random(0).sample(samples, min(most, len(samples))):
            for form in filter(None, (op, op.inplace_variant)):
                yield "results", sample, partial(compare, partial(result, form), arguments_of(sample), adds(op, sample))
            if dtype in op.supported_backward_dtypes(DEVICE):
                yield "gradients", sample, partial(compare, partial(gradients, op), arguments_of(sample), True)
    for error in op.error_inputs(DEVICE) if op.error_inputs_func else ():
        yield "errors", error.sample_input, partial(compare_errors, op, error.sample_input)


def main(options):
    names = {*MOVES.split(), *UPDATES.split(), *SUMS.split()}
    chosen = [op for op in op_db if short_name(op) in names]
    assert set(map(short_name, chosen)) == names
    counts, failed = {}, False
    chosen = [op for op in chosen if re.search(options.only, short_name(op))]
    for op in chosen[options.part :: options.parts]:
        own = counts[op.full_name] = Counter()
        for kind, sample, trial in trials(op, MAIN_DTYPES if options.main_dtypes else None, options.most):
            try:
                own[f"{kind}: {trial()}"] += 1
            except Exception:
                failed = True
                print(op.full_name, kind, sample.summary(), traceback.format_exc(-2), file=sys.stderr)
    print(json.dumps({"all": dict(sorted(sum(counts.values(), Counter()).items())), "operators": counts}, indent=1))
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--main-dtypes", action="store_true", help="only float32, bfloat16 and int64")
    parser.add_argument("--most", type=int, default=sys.maxsize, help="samples of one operator and dtype")
    parser.add_argument("--only", default="", metavar="REGEX", help="the operators whose names match")
    parser.add_argument("--parts", type=int, default=1, help="split the operators into so many")
    parser.add_argument("--part", type=int, default=0, help="and run this one")
    warnings.simplefilter("ignore", UserWarning)
    sys.exit(main(parser.parse_args()))
