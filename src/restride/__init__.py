"""Triton kernels that replace PyTorch's indexing and data-movement operators.

The names below are the public interface; the subpackages are not.
"""

from restride.dispatch.direct import (
    cat,
    embedding_dense_backward,
    gather,
    gather_backward,
    index_add,
    index_add_,
    index_copy,
    index_copy_,
    index_fill,
    index_fill_,
    index_put,
    index_put_,
    index_reduce,
    index_reduce_,
    index_select,
    put,
    put_,
    repeat,
    scatter,
    scatter_,
    scatter_add,
    scatter_add_,
    scatter_reduce,
    scatter_reduce_,
    vstack,
)
from restride.dispatch.explain import explain
from restride.dispatch.switch import disable, enable, use

__version__ = "0.1.0"

__all__ = [
    "cat",
    "disable",
    "embedding_dense_backward",
    "enable",
    "explain",
    "gather",
    "gather_backward",
    "index_add",
    "index_add_",
    "index_copy",
    "index_copy_",
    "index_fill",
    "index_fill_",
    "index_put",
    "index_put_",
    "index_reduce",
    "index_reduce_",
    "index_select",
    "put",
    "put_",
    "repeat",
    "scatter",
    "scatter_",
    "scatter_add",
    "scatter_add_",
    "scatter_reduce",
    "scatter_reduce_",
    "use",
    "vstack",
]
