"""Takes repeated work out of Triton's interpreter, where the suite would otherwise spend most of its time."""

import numpy
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

patch_language, numpy_type = interpreter._patch_lang, interpreter._get_np_dtype
launch = interpreter.GridExecutor.__call__
make_block_type, make_tensor = tl.block_type.__init__, tl.tensor.__init__
broadcast = TritonSemantic.broadcast_impl_value
patched, numpy_types, block_types, tensors = set(), {}, {}, {}


def launch_afresh(self, *args, **kwargs):
    patched.clear()
    return launch(self, *args, **kwargs)


def patch_once(function):
    """Every call of a jit helper would patch all of the language again."""
    if (module := function.__globals__["__name__"]) not in patched:
        patched.add(module)
        return patch_language(function)


def remembered_type(dtype):
    name = dtype.scalar.name
    return numpy_types[name] if name in numpy_types else numpy_types.setdefault(name, numpy_type(dtype))


def remembered_block_type(self, element_ty, shape):
    key = element_ty.name, *map(int, shape)
    if key not in block_types:
        make_block_type(self, element_ty, shape)
        block_types[key] = dict(vars(self))
    vars(self).update(block_types[key])


def remembered_tensor(self, handle, type):
    if type.name not in tensors:
        make_tensor(self, None, type)
        tensors[type.name] = dict(vars(self))
    vars(self).update(tensors[type.name], handle=handle, type=type)


def broadcast_if_unlike(self, left, right):
    if left.type.is_block() and right.type.is_block() and left.type.shape.values == right.type.shape.values:
        return left, right
    return broadcast(self, left, right)


def combined(operation, inputs, left, right):
    """The combining function on whole arrays, and not an element at a time."""
    sides = (
        operation.to_tensor(part, one.dtype) for side in (left, right) for part, one in zip(side, inputs, strict=True)
    )
    results = operation.combine_fn.fn(*sides)
    return [one.handle.data for one in (results if isinstance(results, tuple | tl.tuple) else (results,))]


def reduce_by_halves(self, inputs):
    arrays = [numpy.moveaxis(one.handle.data, self.axis, 0) for one in inputs]
    while len(arrays[0]) > 1:
        arrays = combined(self, inputs, [array[::2] for array in arrays], [array[1::2] for array in arrays])
    arrays = [numpy.moveaxis(array, 0, self.axis) if self.keep_dims else array[0] for array in arrays]
    return [self.to_tensor(array, one.dtype) for array, one in zip(arrays, inputs, strict=True)]


def scan_by_doubling(self, inputs):
    arrays, step = [numpy.moveaxis(one.handle.data, self.axis, 0) for one in inputs], 1
    while step < len(arrays[0]):
        earlier = [numpy.roll(array, step, 0) for array in arrays]
        sums = combined(self, inputs, earlier, arrays)
        arrays = [numpy.concatenate([old[:step], new[step:]]) for old, new in zip(arrays, sums, strict=True)]
        step *= 2
    return [
        self.to_tensor(numpy.moveaxis(array, 0, self.axis), one.dtype)
        for array, one in zip(arrays, inputs, strict=True)
    ]


def install():
    tl.block_type.__init__, tl.tensor.__init__ = remembered_block_type, remembered_tensor
    TritonSemantic.broadcast_impl_value = broadcast_if_unlike
    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter._patch_lang, interpreter._get_np_dtype = patch_once, remembered_type
    interpreter.ReduceOps.generic_reduce, interpreter.ScanOps.generic_scan = reduce_by_halves, scan_by_doubling
